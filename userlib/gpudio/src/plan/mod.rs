//! The planner: a pure function from the [`Facts`] of a request to its [`Piece`]s. It is the one
//! place that chooses routes; a route that fails only falls back to a fixed later one.

#[cfg(test)]
mod tests;
mod tuning;

use std::ops::Range;

use serde::Serialize;
use smallvec::SmallVec;

use crate::types::{Direction, Reason, Route};

pub(crate) use tuning::Tuning;

/// The largest page of any host. A buffer's partial first and last pages are no longer.
const MAX_PAGE: u64 = 64 << 10;

/// A range of a request, and the route that it takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Piece {
    /// Where the piece starts, counted from the start of the request.
    pub offset: u64,
    /// The piece's length in bytes.
    pub len: u64,
    /// The route.
    pub route: Route,
    /// Why the route is not `direct`. It is `None` for `direct` and `host`.
    pub reason: Option<Reason>,
}

pub(crate) type Pieces = SmallVec<[Piece; 1]>;

/// The alignments that the module demands for a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct DmaAlignment {
    /// The alignment of the file offset and of the length.
    pub block: u64,
    /// The alignment of the GPU address.
    pub memory: u64,
}

/// All that the planner knows about a request.
#[derive(Clone, Debug)]
pub(crate) struct Facts<'a> {
    pub direction: Direction,
    pub file_offset: u64,
    /// The length. That of a read has been cut to end within `file_size`.
    pub len: u64,
    /// The buffer's address on a GPU, or `None` for host memory.
    pub gpu_address: Option<u64>,
    pub file_size: Option<u64>,
    /// The alignments on which this file and this GPU go peer to peer, or why they do not.
    pub dma: Result<DmaAlignment, Reason>,
    /// The buffer's addresses that the module has mapped for DMA, or why there are none.
    pub dma_range: Result<Range<u64>, Reason>,
    /// Whether samples show the range to be in the page cache. It is false if nobody has asked.
    pub cached: bool,
    /// Whether the GPU can copy from this file's page cache, and whether that is fast.
    pub mappable: bool,
    pub maps_quickly: bool,
    /// The route that the request or the settings force.
    pub forced: Option<Route>,
    pub tuning: &'a Tuning,
}

impl Piece {
    /// The piece's reason, if `allow_compat_mode` is off and so forbids its route. Holes, the end of
    /// a file and the edges of a write are never forbidden: no disk can move those by DMA, and
    /// refusing them would make ordinary files unusable.
    pub(crate) fn forbidden_by(&self, tuning: &Tuning, direction: Direction) -> Option<Reason> {
        match (self.reason?, direction) {
            _ if tuning.allow_compat || self.route.is_peer_to_peer() => None,
            (Reason::Hole | Reason::EndOfFile, _) | (Reason::UnalignedEdge, Direction::Write) => {
                None
            }
            (reason, _) => Some(reason),
        }
    }
}

/// Returns pieces that cover the request in order. Fails if they would break `allow_compat_mode`.
pub(crate) fn plan(facts: &Facts) -> Result<Pieces, Reason> {
    let (pieces, end) = (Pieces::new(), facts.file_offset + facts.len);
    let mut plan = Plan { facts, pieces };
    match (facts.gpu_address, dma_if_better(facts)) {
        (None, _) => plan.add(end, Route::Host, None),
        (Some(address), Ok(alignment)) => plan.peer_to_peer(address, alignment),
        (Some(_), Err(reason)) => plan.add(end, route_through_host(facts), Some(reason)),
    }
    let forbidden = |piece: &Piece| piece.forbidden_by(facts.tuning, facts.direction);
    let obstacle = plan.pieces.iter().find_map(forbidden);
    obstacle.map_or(Ok(plan.pieces), Err)
}

/// The alignments for DMA, unless DMA is impossible or would be slower.
fn dma_if_better(facts: &Facts) -> Result<DmaAlignment, Reason> {
    let (alignment, tuning) = (facts.dma?, facts.tuning);
    let free_to_choose = facts.forced.is_none() && tuning.allow_compat;
    if free_to_choose && facts.cached {
        Err(Reason::Cached)
    } else if free_to_choose && facts.len < tuning.direct_min {
        Err(Reason::SmallRequest)
    } else {
        Ok(alignment)
    }
}

fn route_through_host(facts: &Facts) -> Route {
    let tuning = facts.tuning;
    let mapping_pays =
        facts.cached && facts.maps_quickly && tuning.saves_cpu && facts.len >= tuning.mapped_min;
    let wants_mapped = match facts.forced {
        Some(Route::Mapped) => true,
        Some(Route::Staged | Route::Host) => false,
        _ => mapping_pays,
    };
    match facts.direction {
        Direction::Read if wants_mapped && facts.mappable => Route::Mapped,
        _ => Route::Staged,
    }
}

/// A plan that is being made, from the start of the request on.
struct Plan<'a> {
    facts: &'a Facts<'a>,
    pieces: Pieces,
}

impl Plan<'_> {
    /// Adds the piece from where the last one ended up to the file offset `end`, unless it is empty.
    fn add(&mut self, end: u64, route: Route, reason: Option<Reason>) {
        let offset = self.pieces.last().map_or(0, |last| last.offset + last.len);
        let len = end.saturating_sub(self.facts.file_offset + offset);
        if len > 0 {
            self.pieces.push(Piece {
                offset,
                len,
                route,
                reason,
            });
        }
    }

    fn add_relay(&mut self, end: u64, reason: Reason) {
        if self.facts.tuning.has_relay {
            self.add(end, Route::Relay, Some(reason));
        } else {
            self.add(end, Route::Staged, Some(Reason::NoRelayMemory));
        }
    }

    /// Plans a *body* of whole blocks, with an unaligned edge before it and another after it.
    fn peer_to_peer(&mut self, address: u64, alignment: DmaAlignment) {
        let (facts, block) = (self.facts, alignment.block);
        let end = facts.file_offset + facts.len;
        // In the file's last, partial block, the disk would fill memory past the end of the file.
        let dma_end = match (facts.direction, facts.file_size) {
            (Direction::Read, Some(size)) => end.min(size - size % block),
            _ => end,
        };
        let body_start = facts.file_offset.next_multiple_of(block).min(dma_end);
        let body = body_start..(dma_end - dma_end % block).max(body_start);
        let body_address = address + body_start.saturating_sub(facts.file_offset);
        let body = self.without_partial_pages(body, body_address, alignment);
        let body_address = body_address + (body.start - body_start);
        let obstacle = self.obstacle_to_direct(body.end - body.start, body_address, alignment);

        match (facts.direction, obstacle) {
            // A relay buffer takes whole blocks, so the edges need no pieces of their own.
            (Direction::Read, Some(reason)) => self.add_relay(dma_end, reason),
            (Direction::Read, None) => {
                self.add_relay(body.start, Reason::UnalignedEdge);
                self.add(body.end, Route::Direct, None);
                self.add_relay(dma_end, Reason::UnalignedEdge);
            }
            // Writing part of a block means reading it first, which only the page cache does safely.
            (Direction::Write, obstacle) => {
                self.add(body.start, Route::Staged, Some(Reason::UnalignedEdge));
                match obstacle {
                    Some(reason) => self.add_relay(body.end, reason),
                    None => self.add(body.end, Route::Direct, None),
                }
                self.add(end, Route::Staged, Some(Reason::UnalignedEdge));
            }
        }
        self.add(end, Route::Staged, Some(Reason::EndOfFile));
    }

    /// Takes from the body the blocks that lie in the buffer's partial first and last pages. Those
    /// pages cannot be exported, and should not cost the rest its direct route.
    fn without_partial_pages(
        &self,
        body: Range<u64>,
        address: u64,
        alignment: DmaAlignment,
    ) -> Range<u64> {
        let (Ok(mapped), len) = (&self.facts.dma_range, body.end - body.start) else {
            return body;
        };
        let blocks = |bytes: u64| bytes.next_multiple_of(alignment.block);
        let before = blocks(mapped.start.saturating_sub(address));
        let after = blocks((address + len).saturating_sub(mapped.end));
        let only_edges = before.max(after) <= blocks(MAX_PAGE) && before + after < len;
        if only_edges && address % alignment.memory == 0 {
            return body.start + before..body.end - after;
        }
        body
    }

    fn obstacle_to_direct(
        &self,
        len: u64,
        address: u64,
        alignment: DmaAlignment,
    ) -> Option<Reason> {
        match &self.facts.dma_range {
            _ if self.facts.forced == Some(Route::Relay) => Some(Reason::Forced),
            Err(reason) => Some(*reason),
            Ok(_) if len == 0 => Some(Reason::UnalignedEdge),
            Ok(mapped) => {
                let is_inside = mapped.start <= address && address + len <= mapped.end;
                (!is_inside || address % alignment.memory != 0).then_some(Reason::UnalignedBuffer)
            }
        }
    }
}

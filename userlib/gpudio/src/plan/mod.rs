//! The planner: a pure function from the [`Facts`] of a request to its [`Piece`]s. It is the one
//! place that chooses routes; a route that fails only falls back to a fixed later one.

mod gather;
#[cfg(test)]
mod tests;
mod tuning;

use std::ops::Range;

use derive_more::From;
use serde::Serialize;
use smallvec::SmallVec;

use crate::types::{Direction, Reason, Route};

pub(crate) use gather::{GatherFacts, SMALL_RANGE, Source, joins, plan_gather};
pub(crate) use tuning::{MIN_THREADS_TO_DEMOTE, Tuning};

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

/// What cutting a request for NVIDIA's library needs.
#[derive(Clone, Copy, Debug)]
pub(crate) struct NvidiaLayout {
    /// The unit in which the file is written safely.
    pub block: u64,
    /// For a read, the file's size. Unlike [`Facts::file_size`], it may be stale.
    pub file_size: Option<u64>,
}

/// Why a request cannot take the `nvidia` route.
#[derive(Clone, Copy, Debug, PartialEq, Eq, From)]
pub(crate) enum NvidiaObstacle {
    /// There is nothing to gain, so the reason that counts is why gpudio's own routes are closed.
    NoDirectPath,
    #[from]
    Blocked(Reason),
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
    /// Whether NVIDIA's library can take the file. It matters only if `dma` is an error.
    pub nvidia: Result<NvidiaLayout, NvidiaObstacle>,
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
    /// refusing them would make ordinary files unusable. Nor is a last block that had to wait.
    pub(crate) fn forbidden_by(&self, tuning: &Tuning, direction: Direction) -> Option<Reason> {
        match (self.reason?, direction) {
            _ if tuning.allow_compat || self.route.is_peer_to_peer() => None,
            (Reason::Hole | Reason::EndOfFile | Reason::LastBlock, _) => None,
            (Reason::UnalignedEdge, Direction::Write) => None,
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
        (Some(_), Err(obstacle)) => match nvidia_if_better(facts, obstacle) {
            Ok(layout) => plan.hand_over(layout, obstacle),
            Err(reason) => plan.add(end, route_through_host(facts), Some(reason)),
        },
    }
    let forbidden = |piece: &Piece| piece.forbidden_by(facts.tuning, facts.direction);
    let obstacle = plan.pieces.iter().find_map(forbidden);
    obstacle.map_or(Ok(plan.pieces), Err)
}

/// Whether any piece takes the `nvidia` route.
pub(crate) fn uses_nvidia(pieces: &[Piece]) -> bool {
    pieces.iter().any(|piece| piece.route == Route::Nvidia)
}

/// The alignments for DMA, unless DMA is impossible or would be slower.
fn dma_if_better(facts: &Facts) -> Result<DmaAlignment, Reason> {
    let alignment = facts.dma?;
    why_host_is_faster(facts).map_or(Ok(alignment), Err)
}

/// The layout for NVIDIA's library, if that has a direct path which gpudio lacks because of
/// `obstacle`, and if the path would be faster than a host route.
fn nvidia_if_better(facts: &Facts, obstacle: Reason) -> Result<NvidiaLayout, Reason> {
    let is_wanted = facts.dma.is_err() && matches!(facts.forced, None | Some(Route::Nvidia));
    match facts.nvidia {
        Ok(layout) if is_wanted => why_host_is_faster(facts).map_or(Ok(layout), Err),
        Err(NvidiaObstacle::Blocked(reason)) if is_wanted => Err(reason),
        _ => Err(obstacle),
    }
}

/// Why a host route beats going peer to peer, if it does and the settings leave the choice.
fn why_host_is_faster(facts: &Facts) -> Option<Reason> {
    let tuning = facts.tuning;
    let free_to_choose = facts.forced.is_none() && tuning.allow_compat;
    if free_to_choose && facts.cached {
        Some(Reason::Cached)
    } else if free_to_choose && facts.len < tuning.direct_min {
        Some(Reason::SmallRequest)
    } else {
        None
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

    /// Gives NVIDIA's library all that it moves safely, with the `obstacle` to gpudio's own routes
    /// as the reason.
    fn hand_over(&mut self, NvidiaLayout { block, file_size }: NvidiaLayout, obstacle: Reason) {
        let (start, end) = (
            self.facts.file_offset,
            self.facts.file_offset + self.facts.len,
        );
        match self.facts.direction {
            // In the file's last, partial block, the disk would fill memory past the end of the file.
            Direction::Read => {
                let whole_blocks = file_size.map_or(end, |size| size - size % block);
                self.add(end.min(whole_blocks), Route::Nvidia, Some(obstacle));
                self.add(end, Route::Staged, Some(Reason::EndOfFile));
            }
            // The library may rewrite the whole block around an edge, over a neighbour's bytes.
            Direction::Write => {
                let body = start.next_multiple_of(block)..end - end % block;
                if !body.is_empty() {
                    self.add(body.start, Route::Staged, Some(Reason::UnalignedEdge));
                    self.add(body.end, Route::Nvidia, Some(obstacle));
                }
                self.add(end, Route::Staged, Some(Reason::UnalignedEdge));
            }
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

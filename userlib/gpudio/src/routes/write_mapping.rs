//! Large writes by several threads.
//!
//! Buffered writes to one file take turns on its lock, but page faults do not, so these go through
//! a shared mapping where that is faster. Direct writes take the lock only while they extend the
//! file or fill a hole, so their blocks are allocated first.

use std::io;
use std::sync::OnceLock;

use crate::exec::Task;
use crate::file::{Access, Descriptor, Filesystem};
use crate::process::Process;
use crate::sys::{self, io::Span, map::Map, page_size};
use crate::{Direction, Route};

/// Below this, setting up costs more than it saves.
const LEAST_BYTES: u64 = 8 << 20;

/// What a job does to its file before its first host write.
#[derive(Default)]
pub(crate) struct WriteMapping {
    /// The range that the job writes, if it is large.
    range: Option<(u64, u64)>,
    wanted: bool,
    /// Faults that must reserve their blocks take turns too. On tmpfs, though, allocating is most
    /// of the work, which one thread should not do alone.
    allocates: bool,
    prepared: OnceLock<Option<Map>>,
}

/// Whether the range can be mapped without reading from the disk what is about to be overwritten.
fn faults_cheaply(descriptor: &Descriptor, filesystem: Filesystem, start: u64, end: u64) -> bool {
    let is_new = |stat: libc::stat| {
        start >= stat.st_size as u64 || stat.st_blocks as u64 * 512 < (end - start) / 64
    };
    match filesystem {
        Filesystem::Tmpfs => true,
        Filesystem::Ext4 | Filesystem::Xfs if descriptor.access() == Access::Cached => {
            sys::io::stat(descriptor.fd).is_ok_and(is_new)
                || descriptor.is_cached(start, end - start)
        }
        _ => false,
    }
}

impl WriteMapping {
    /// The tasks have one direction, and for writes one file.
    pub(crate) fn for_tasks(tasks: &[Task]) -> WriteMapping {
        let (first, facts) = (&tasks[0].request, tasks[0].request.file.facts());
        if first.direction == Direction::Read || !facts.filesystem.is_local() {
            return WriteMapping::default();
        }
        let through_host = tasks.iter().flat_map(|task| &task.pieces);
        let through_host =
            through_host.filter(|piece| matches!(piece.route, Route::Staged | Route::Host));
        let bytes: u64 = through_host.map(|piece| piece.len).sum();
        let start = tasks
            .iter()
            .map(|task| task.request.file_offset)
            .min()
            .unwrap_or(0);
        let end = (tasks
            .iter()
            .map(|task| task.request.file_offset + task.len())
            .max())
        .unwrap_or(0);
        // Allocating the gaps between scattered writes would fill a sparse file.
        let dense = bytes >= LEAST_BYTES && end - start <= bytes + bytes / 64;
        WriteMapping {
            range: dense.then_some((start, end)),
            wanted: dense
                && faults_cheaply(tasks[0].descriptor(), facts.filesystem, start, end)
                && facts.readable
                && !facts.synchronous
                && first.file.0.tuning.threads > 2,
            allocates: facts.filesystem != Filesystem::Tmpfs,
            prepared: OnceLock::new(),
        }
    }

    /// How many threads can write at once. More would only burn CPU.
    pub(crate) fn writers(&self) -> usize {
        match (self.wanted, self.allocates) {
            (false, _) => 1,
            (true, false) => 8,
            (true, true) => 16,
        }
    }

    /// Every step may fail: the plain writes that follow give the true error.
    fn prepare(&self, descriptor: &Descriptor, (start, end): (u64, u64)) -> Option<Map> {
        let fd = descriptor.fd;
        if !sys::may_grow_files_to(end) {
            return None;
        }
        if !self.wanted {
            if descriptor.access() == Access::Uncached {
                let _ = sys::io::allocate(fd, start, end - start);
            }
            return None;
        }
        // Unlike `ftruncate`, this cannot shrink a file that another writer has just extended.
        let first = if self.allocates { start } else { end - 1 };
        sys::io::allocate(fd, first, end - first).ok()?;
        let first_page = start - start % page_size();
        Map::file(fd, first_page, (end - first_page) as usize, true).ok()
    }

    /// Writes all of a span of the job.
    pub(super) fn write(&self, descriptor: &Descriptor, mut span: Span) -> io::Result<()> {
        if let Some(range) = self.range {
            if let Some(map) = self
                .prepared
                .get_or_init(|| self.prepare(descriptor, range))
            {
                let _pass = Process::get()
                    .write_gates
                    .enter(descriptor.gate, Access::Cached);
                let at = span.offset - (range.0 - range.0 % page_size());
                span = span.after(map.store(at as usize, span.address, span.len).unwrap_or(0));
            }
        }
        descriptor.write(span)
    }
}

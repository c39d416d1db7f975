//! gpudio's one kernel, acted out: each block copies what the host posts in its slot.

use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::SeqCst};

use crate::copy::{self, Side, Span, Transfer};
use crate::knobs::die;
use crate::memory::READ_WRITE;
use crate::queue::Backoff;
use crate::status::*;
use crate::stream::Stream;

pub const NAME: &std::ffi::CStr = c"gpudio_copy";

#[repr(C, align(64))]
struct CommandSlot {
    posted: AtomicU32,
    to: AtomicU64,
    from: AtomicU64,
    len: AtomicU64,
    finished: AtomicU32,
}

/// Runs until every block has been told to exit. What would fault on a GPU ends the process.
pub fn run(address: u64, blocks: u32, stream: &Stream) {
    let len = u64::from(blocks) * size_of::<CommandSlot>() as u64;
    let memory = Span::new(address, len, Side::Device, READ_WRITE).ok();
    let Some(memory) = memory.filter(|memory| memory.gpu().is_none() && address % 64 == 0) else {
        die("the copy kernel's slots are not aligned, or not in pinned memory")
    };
    // SAFETY: the span is aligned host memory that the caller keeps while its kernel runs.
    let slots = unsafe { std::slice::from_raw_parts(memory.seen(0).cast(), blocks as usize) };
    let mut running: Vec<(&CommandSlot, u32)> = slots.iter().map(|each| (each, 1)).collect();
    running
        .iter()
        .for_each(|(slot, _)| slot.finished.store(1, SeqCst));

    let mut backoff = Backoff::new();
    while !running.is_empty() {
        backoff.sleep();
        running.retain_mut(|(slot, finished)| {
            let posted = slot.posted.load(SeqCst);
            if posted == *finished {
                return true;
            }
            let [to, from, len] = [&slot.to, &slot.from, &slot.len].map(|field| field.load(SeqCst));
            if len > 0 && copy(to, from, len, stream).is_err() {
                die(&format!(
                    "the copy kernel faults: {len} bytes from {from:#x} to {to:#x}"
                ));
            }
            *finished = posted;
            slot.finished.store(posted, SeqCst);
            backoff = Backoff::new();
            len > 0
        });
    }
}

fn copy(to: u64, from: u64, len: u64, stream: &Stream) -> Result {
    if from != 0 {
        return Transfer::new((to, Side::Device), (from, Side::Device), len)?.run_in_kernel(stream);
    }
    let to = Span::new(to, len, Side::Device, READ_WRITE)?;
    require(to.is_near(stream), ILLEGAL_ADDRESS)?;
    copy::fill_now(&to, [0]);
    Ok(())
}

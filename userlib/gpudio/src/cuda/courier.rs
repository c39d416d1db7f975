//! The courier: a small kernel that holds the caller's stream and does a request's copies there.
//!
//! While a stream waits for us we must not call CUDA. `cudaFree` and a kernel's first launch wait
//! for that stream while they block every other thread's calls, and streams share hardware queues,
//! so a copy on another one can sit behind the wait. The courier takes its orders through pinned
//! memory instead: each of its blocks serves one mailbox, an order at a time.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::sync::{Mutex, OnceLock};
use std::time::{Duration, Instant};

use super::driver::{Error, Handle, OUT_OF_MEMORY};
use super::{Context, Entered, RawStream};
use crate::sync::{back_off, lock};
use crate::sys::map::Map;

const PTX: &str = concat!(include_str!("courier.ptx"), "\0");
const THREADS: u32 = 512;
/// Enough to fill a PCIe 5 link.
const MOST_BLOCKS: usize = 16;
const PAGE_LEN: usize = 64 << 10;
/// A courier that is silent for this long has died of a fault in its context.
const PATIENCE: Duration = Duration::from_secs(120);
const SPIN: Duration = Duration::from_micros(100);
/// A courier that is silent for this long is worth asking the driver about.
const SUSPICIOUS: Duration = Duration::from_millis(200);
const TIMEOUT: i32 = 702;
const CONTEXT_IS_DESTROYED: i32 = 709;

/// The layout is the kernel's. The block is idle while `finished` equals `posted`, and sets it to
/// 1 when it starts.
#[repr(C, align(64))]
struct Mailbox {
    posted: AtomicU32,
    to: AtomicU64,
    /// 0 stands for zeros.
    from: AtomicU64,
    /// 0 dismisses the block.
    len: AtomicU64,
    finished: AtomicU32,
}

impl Mailbox {
    fn is_idle(&self) -> bool {
        // Either may read as zero because the context has ended, which `poll` must then see.
        self.finished.load(Acquire) == self.posted.load(Acquire)
    }

    fn post(&self, to: u64, from: u64, len: u64) -> u32 {
        self.to.store(to, Relaxed);
        self.from.store(from, Relaxed);
        self.len.store(len, Relaxed);
        self.posted.fetch_add(1, SeqCst).wrapping_add(1)
    }
}

/// The mailboxes of one launch.
#[derive(Clone, Copy)]
struct Rack {
    mailboxes: &'static [Mailbox],
    device_address: u64,
}

/// A context's kernel and mailboxes.
#[derive(Default)]
pub(super) struct Depot {
    /// A failure to load it is not kept, since it may be for want of memory.
    kernel: OnceLock<Handle>,
    loading: Mutex<()>,
    /// The pages that hold the racks.
    pages: Mutex<Vec<&'static Map>>,
    /// Oldest first. A rack is free once all its blocks have seen their dismissal.
    racks: Mutex<VecDeque<Rack>>,
}

/// One launch of the kernel. It runs until it is [dismissed](Self::dismiss).
pub(crate) struct Courier {
    pub context: &'static Context,
    rack: Rack,
    blocks: usize,
    /// Held while posting. True once dismissed.
    closed: Mutex<bool>,
}

/// An order that was posted.
pub(crate) struct Ticket {
    context: &'static Context,
    mailbox: &'static Mailbox,
    number: u32,
}

impl Depot {
    /// Frees the memory of a context that has ended. Late writers find the addresses still mapped.
    pub(super) fn release(&self) {
        *lock(&self.racks) = VecDeque::new();
        lock(&self.pages).drain(..).for_each(Map::discard);
    }
}

impl Entered {
    /// The first call in a context waits for its running work, as any kernel's first launch does.
    pub(crate) fn load_courier(&self) -> Result<Handle, Error> {
        let (driver, loaded) = (self.context.driver, &self.context.depot.kernel);
        if let Some(&kernel) = loaded.get() {
            return Ok(kernel);
        }
        // A second load would wait for the requests that the first has let through.
        let _alone = lock(&self.context.depot.loading);
        if let Some(&kernel) = loaded.get() {
            return Ok(kernel);
        }
        let (mut module, mut kernel) = (0, 0);
        // SAFETY: both strings end in a zero, and the other pointers are to locals.
        unsafe {
            driver.cuModuleLoadData(&mut module, PTX.as_ptr().cast())?;
            driver.cuModuleGetFunction(&mut kernel, module, c"gpudio_courier".as_ptr())?;
        }
        Ok(*loaded.get_or_init(|| kernel))
    }

    /// A courier of `blocks` blocks, not yet launched.
    pub(crate) fn courier(&self, blocks: usize) -> Result<Courier, Error> {
        let (rack, blocks) = (self.free_rack()?, blocks.clamp(1, MOST_BLOCKS));
        for (index, mailbox) in rack.mailboxes.iter().enumerate() {
            mailbox.posted.store(1, Relaxed);
            mailbox.finished.store((index >= blocks).into(), SeqCst);
        }
        Ok(Courier {
            context: self.context,
            rack,
            blocks,
            closed: Mutex::new(false),
        })
    }

    fn free_rack(&self) -> Result<Rack, Error> {
        let mut racks = lock(&self.context.depot.racks);
        let free = racks
            .iter()
            .position(|rack| rack.mailboxes.iter().all(Mailbox::is_idle));
        if let Some(rack) = free.and_then(|index| racks.remove(index)) {
            return Ok(rack);
        }
        // Workers return racks under this lock, so it must not be held in a CUDA call.
        drop(racks);
        let page = Map::anonymous(PAGE_LEN, None).map_err(|_| Error::Call {
            call: "mmap",
            code: OUT_OF_MEMORY,
        })?;
        // SAFETY: on success the page is leaked below.
        let seen_at = unsafe { self.pin(page.address(), PAGE_LEN) }?;
        let (first, count) = (
            page.address() as *const Mailbox,
            PAGE_LEN / size_of::<Mailbox>(),
        );
        self.context.health.canary.get_or_init(|| page.address());
        lock(&self.context.depot.pages).push(Box::leak(Box::new(page)));
        // SAFETY: the page is zeroed and aligned, and is never unmapped.
        let mailboxes = unsafe { std::slice::from_raw_parts(first, count) };
        let rack = |index: usize| Rack {
            mailboxes: &mailboxes[index * MOST_BLOCKS..][..MOST_BLOCKS],
            device_address: seen_at + (index * MOST_BLOCKS * size_of::<Mailbox>()) as u64,
        };
        lock(&self.context.depot.racks).extend((1..count / MOST_BLOCKS).map(rack));
        Ok(rack(0))
    }
}

impl Courier {
    /// Queues the kernel.
    ///
    /// # Safety
    ///
    /// `stream` must be live, and belong to the entered context, which is the courier's.
    pub(crate) unsafe fn launch(&self, entered: &Entered, stream: RawStream) -> Result<(), Error> {
        let (kernel, blocks) = (entered.load_courier()?, self.blocks as u32);
        let arguments: [*const c_void; 1] = [(&raw const self.rack.device_address).cast()];
        let (arguments, none) = (arguments.as_ptr(), std::ptr::null());
        // SAFETY: the kernel has this one argument, and its mailboxes stay pinned with the context.
        unsafe {
            (entered.context.driver).cuLaunchKernel(
                kernel,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream.handle(),
                arguments,
                none,
            )
        }
    }

    fn mailboxes(&self) -> &'static [Mailbox] {
        &self.rack.mailboxes[..self.blocks]
    }

    /// Waits until the kernel runs, which may take as long as the kernels before it. False if it
    /// never will, because it has been withdrawn or its context has ended.
    pub(crate) fn await_start(&self) -> bool {
        let is_decided = || {
            let closed = lock(&self.closed);
            (*closed || self.mailboxes().iter().any(Mailbox::is_idle)).then_some(!*closed)
        };
        poll(self.context, SPIN, Duration::MAX, is_decided).unwrap_or(false)
    }

    /// Hands a copy to a block that is running and idle. A `from` of 0 stands for zeros.
    ///
    /// # Safety
    ///
    /// The GPU must reach both ranges, which stay valid until the ticket has been waited for.
    pub(crate) unsafe fn post(
        &self,
        to: u64,
        from: u64,
        len: u64,
    ) -> Result<Option<Ticket>, Error> {
        if len == 0 {
            return Ok(None);
        }
        poll(self.context, SPIN, PATIENCE, || {
            let _posting = Some(lock(&self.closed)).filter(|closed| !**closed)?;
            let mailbox = self.mailboxes().iter().find(|mailbox| mailbox.is_idle())?;
            let number = mailbox.post(to, from, len);
            let context = self.context;
            Some(Some(Ticket {
                context,
                mailbox,
                number,
            }))
        })
    }

    /// Lets the kernel end, and the stream go on. Every ticket has been waited for.
    pub(crate) fn dismiss(&self) {
        self.close(|mailbox| _ = mailbox.post(0, 0, 0));
    }

    /// Gives up a courier that has not been launched, and will not be.
    pub(crate) fn withdraw(&self) {
        self.close(|mailbox| mailbox.finished.store(1, SeqCst));
    }

    fn close(&self, close_mailbox: impl Fn(&Mailbox)) {
        let mut closed = lock(&self.closed);
        if !std::mem::replace(&mut *closed, true) {
            self.mailboxes().iter().for_each(close_mailbox);
            lock(&self.context.depot.racks).push_back(self.rack);
        }
    }
}

impl Ticket {
    pub(crate) fn wait(self, spin: Duration) -> Result<(), Error> {
        let reached = || {
            self.mailbox
                .finished
                .load(Acquire)
                .wrapping_sub(self.number) as i32
                >= 0
        };
        poll(self.context, spin, PATIENCE, || reached().then_some(()))
    }
}

/// Repeats `attempt` until it succeeds, the context runs no more work, or `patience` is up.
fn poll<T>(
    context: &'static Context,
    spin: Duration,
    patience: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> Result<T, Error> {
    let (start, call) = (Instant::now(), "the kernel that copies for a stream");
    loop {
        let value = attempt();
        // After the attempt, because the mailboxes of a context that has ended read as zeros.
        if context.is_halted() {
            let code = CONTEXT_IS_DESTROYED;
            return Err(Error::Call { call, code });
        }
        if let Some(value) = value {
            return Ok(value);
        }
        let waited = start.elapsed();
        if waited >= patience {
            let code = TIMEOUT;
            return Err(Error::Call { call, code });
        }
        if waited >= SUSPICIOUS {
            context.check_in_background();
        }
        back_off(start, spin);
    }
}

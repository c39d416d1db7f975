//! The copy kernel, which holds the program's stream and does a stream request's copies there.
//!
//! While a stream waits for us, we must not call CUDA. `cudaFree` and a kernel's first launch wait
//! for that stream while they block every other thread's calls. Streams also share hardware queues,
//! so a copy on another stream can sit behind the wait. The kernel therefore takes its commands
//! through pinned memory: each thread block polls one [`CommandSlot`]. See `copy_kernel.cu`.
//!
//! A [`CopyKernel`] is *reserved*, then *launched*, *running* and *closed*. These races are allowed:
//! - The kernel may start, and its request run, before the launch call has returned.
//! - Its blocks start one by one. Commands go only to blocks that have started.
//! - It may be closed before some blocks have started. They find their last command on arrival,
//!   and the slots are used again only once every block has seen it.
//! - The context may end at any time. The slots then read as zeros, and all waits fail.

use std::collections::VecDeque;
use std::ffi::c_void;
use std::marker::PhantomData;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, AtomicU64, Ordering::*};
use std::time::{Duration, Instant};

use super::abi::{Handle, status};
use super::memcpy::Kind;
use super::{BorrowedStream, Context, ContextGuard, Error, Memcpy, PinnedMap};
use crate::sys::sync::{self, lock};

const PTX: &str = concat!(include_str!("copy_kernel.ptx"), "\0");
const THREADS: u32 = 512;
/// Enough thread blocks to fill a PCIe 5 link.
const MAX_BLOCKS: usize = 16;
/// Command slots are pinned in pages of this size.
const PAGE_LEN: u64 = 64 << 10;
const SPIN: Duration = Duration::from_micros(100);
/// When the kernel has been silent for this long, we ask whether its context still exists.
const SUSPECT_AFTER: Duration = Duration::from_millis(200);
/// When the kernel has been silent for this long, it has died of a fault in its context.
const TIMEOUT: Duration = Duration::from_secs(120);

/// One thread block's command, laid out as in `copy_kernel.cu`.
///
/// The block is idle while `finished` equals `posted`. It sets `finished` to 1 when it starts.
#[repr(C, align(64))]
struct CommandSlot {
    posted: AtomicU32,
    to: AtomicU64,
    /// The source; 0 stands for zeros.
    from: AtomicU64,
    /// The length; 0 tells the block to exit.
    len: AtomicU64,
    finished: AtomicU32,
}

impl CommandSlot {
    fn is_idle(&self) -> bool {
        // Both loads acquire: if they read zeros because the context has ended, `poll` must see that.
        self.finished.load(Acquire) == self.posted.load(Acquire)
    }

    /// Returns the command's number.
    fn post(&self, to: u64, from: u64, len: u64) -> u32 {
        self.to.store(to, Relaxed);
        self.from.store(from, Relaxed);
        self.len.store(len, Relaxed);
        self.posted.fetch_add(1, SeqCst).wrapping_add(1)
    }
}

/// The slots of one launch, and the address at which the kernel sees them.
#[derive(Clone, Copy)]
struct CommandSlots {
    slots: &'static [CommandSlot],
    device_address: u64,
}

/// One context's loaded kernel, and its pinned command slots.
#[derive(Default)]
pub(super) struct KernelCache {
    /// A failure to load the kernel is not kept, since it may be for want of memory.
    function: Mutex<Option<Handle>>,
    pages: Mutex<Vec<&'static PinnedMap>>,
    /// The slots of closed kernels, oldest first. Their blocks may not all have exited yet.
    returned: Mutex<VecDeque<CommandSlots>>,
}

impl KernelCache {
    /// Frees the memory of a context that has ended. Late writers find the addresses still mapped.
    pub(super) fn release(&self) {
        *lock(&self.returned) = VecDeque::new();
        lock(&self.pages).drain(..).for_each(PinnedMap::discard);
    }

    /// Slots that no thread block uses.
    fn take_slots(&self, guard: &ContextGuard) -> Result<CommandSlots, Error> {
        let mut returned = lock(&self.returned);
        let is_free = |one: &CommandSlots| one.slots.iter().all(CommandSlot::is_idle);
        let place = returned.iter().position(is_free);
        if let Some(slots) = place.and_then(|place| returned.remove(place)) {
            return Ok(slots);
        }
        // Stream requests return slots under this lock, so it must not be held in a CUDA call.
        drop(returned);
        let page = &*Box::leak(Box::new(PinnedMap::allocate(guard, PAGE_LEN)?));
        lock(&self.pages).push(page);
        let address = page.span().address();
        guard.context.health.canary.get_or_init(|| address);
        let count = PAGE_LEN as usize / size_of::<CommandSlot>();
        // SAFETY: the page is zeroed and aligned, and is never unmapped.
        let all = unsafe { std::slice::from_raw_parts(address as *const CommandSlot, count) };
        let group = |first: usize| CommandSlots {
            slots: &all[first..][..MAX_BLOCKS],
            device_address: page.device_address + size_of_val(&all[..first]) as u64,
        };
        lock(&self.returned).extend((MAX_BLOCKS..count).step_by(MAX_BLOCKS).map(group));
        Ok(group(0))
    }
}

/// One launch of the kernel. It holds its stream until it is [stopped](Self::stop).
pub(crate) struct CopyKernel {
    pub context: &'static Context,
    commands: CommandSlots,
    blocks: usize,
    /// This lock is held while a command is posted.
    is_closed: Mutex<bool>,
}

/// A copy that a thread block has been given. Dropping this waits for it.
pub(crate) struct PostedCopy<'a> {
    context: &'static Context,
    /// The slot and the command's number, until the copy has been waited for.
    command: Option<(&'static CommandSlot, u32)>,
    _spans: PhantomData<Memcpy<'a>>,
}

impl CopyKernel {
    /// Loads the kernel into a context, once. That waits for the context's running work, as any
    /// kernel's first launch does.
    pub(crate) fn load(guard: &ContextGuard) -> Result<Handle, Error> {
        // The lock is held throughout: a second load would wait for the first one's requests.
        let (driver, mut loaded) = (guard.driver(), lock(&guard.context.kernel_cache.function));
        if let Some(function) = *loaded {
            return Ok(function);
        }
        let (mut module, mut function) = (0, 0);
        // SAFETY: both strings end in a zero, and the other pointers are to locals.
        unsafe {
            driver.cuModuleLoadData(&mut module, PTX.as_ptr().cast())?;
            driver.cuModuleGetFunction(&mut function, module, c"gpudio_copy".as_ptr())?;
        }
        Ok(*loaded.insert(function))
    }

    /// Reserves a kernel of up to `blocks` thread blocks, to be launched or cancelled.
    pub(crate) fn reserve(guard: &ContextGuard, blocks: usize) -> Result<CopyKernel, Error> {
        CopyKernel::load(guard)?;
        let commands = guard.context.kernel_cache.take_slots(guard)?;
        let blocks = blocks.clamp(1, MAX_BLOCKS);
        for (index, slot) in commands.slots.iter().enumerate() {
            slot.posted.store(1, Relaxed);
            slot.finished.store((index >= blocks).into(), SeqCst);
        }
        Ok(CopyKernel {
            context: guard.context,
            commands,
            blocks,
            is_closed: Mutex::new(false),
        })
    }

    /// Queues the kernel on a stream of its own context.
    pub(crate) fn launch(&self, guard: &ContextGuard, stream: BorrowedStream) -> Result<(), Error> {
        let (driver, kernel) = (guard.driver(), CopyKernel::load(guard)?);
        let arguments: [*const c_void; 1] = [(&raw const self.commands.device_address).cast()];
        let (blocks, stream) = (self.blocks as u32, stream.raw().0);
        let (args, extra) = (arguments.as_ptr(), std::ptr::null());
        // SAFETY: the kernel has this one argument, and its slots stay pinned with the context.
        unsafe {
            driver.cuLaunchKernel(kernel, blocks, 1, 1, THREADS, 1, 1, 0, stream, args, extra)
        }
    }

    fn slots(&self) -> &'static [CommandSlot] {
        &self.commands.slots[..self.blocks]
    }

    /// Waits until the kernel runs, which may take as long as the kernels before it. Returns false
    /// if it never will, because it has been cancelled or its context has ended.
    pub(crate) fn await_start(&self) -> bool {
        let has_started = || {
            let is_closed = lock(&self.is_closed);
            (*is_closed || self.slots().iter().any(CommandSlot::is_idle)).then_some(!*is_closed)
        };
        poll(self.context, SPIN, Duration::MAX, has_started).unwrap_or(false)
    }

    /// Hands a copy to an idle thread block, and waits for one if need be. The blocks keep no order
    /// among themselves.
    pub(crate) fn post<'a>(&self, copy: &Memcpy<'a>) -> Result<PostedCopy<'a>, Error> {
        let (to, from) = match copy.kind {
            Kind::ToDevice => (copy.to, copy.from.wrapping_add(copy.host_shift)),
            Kind::ToHost => (copy.to.wrapping_add(copy.host_shift), copy.from),
            Kind::OnDevice | Kind::Zero => (copy.to, copy.from),
        };
        let try_post = || {
            let _posting = Some(lock(&self.is_closed)).filter(|is_closed| !**is_closed)?;
            let slot = self.slots().iter().find(|slot| slot.is_idle())?;
            Some((slot, slot.post(to, from, copy.len)))
        };
        // A length of 0 would tell the block to exit.
        let command = (copy.len > 0).then(|| poll(self.context, SPIN, TIMEOUT, try_post));
        Ok(PostedCopy {
            context: self.context,
            command: command.transpose()?,
            _spans: PhantomData,
        })
    }

    /// Lets the kernel exit, and the stream go on. Every copy has been waited for.
    pub(crate) fn stop(&self) {
        self.close(|slot| _ = slot.post(0, 0, 0));
    }

    /// Gives up a kernel that has not been launched, and will not be.
    pub(crate) fn cancel(&self) {
        self.close(|slot| slot.finished.store(1, SeqCst));
    }

    fn close(&self, close_slot: impl Fn(&CommandSlot)) {
        let mut is_closed = lock(&self.is_closed);
        if !std::mem::replace(&mut *is_closed, true) {
            self.slots().iter().for_each(close_slot);
            lock(&self.context.kernel_cache.returned).push_back(self.commands);
        }
    }
}

impl PostedCopy<'_> {
    /// Waits for the copy: it spins for `spin`, and then naps.
    pub(crate) fn wait(&mut self, spin: Duration) -> Result<(), Error> {
        let Some((slot, number)) = self.command.take() else {
            return Ok(());
        };
        let is_done = || slot.finished.load(Acquire).wrapping_sub(number) as i32 >= 0;
        poll(self.context, spin, TIMEOUT, || is_done().then_some(()))
    }
}

impl Drop for PostedCopy<'_> {
    fn drop(&mut self) {
        let _ = self.wait(Duration::ZERO);
    }
}

/// Repeats `attempt` until it succeeds, the context runs no more work, or `timeout` is up.
fn poll<T>(
    context: &'static Context,
    spin: Duration,
    timeout: Duration,
    mut attempt: impl FnMut() -> Option<T>,
) -> Result<T, Error> {
    let (start, call) = (Instant::now(), "the kernel that copies for a stream");
    let outcome = sync::poll(spin, timeout, || {
        let value = attempt();
        // This test follows the attempt, because the slots of an ended context read as zeros.
        if context.is_halted() {
            return Some(Err(Error::call(call, status::CONTEXT_IS_DESTROYED)));
        }
        if value.is_none() && start.elapsed() >= SUSPECT_AFTER {
            context.check_in_background();
        }
        value.map(Ok)
    });
    outcome.unwrap_or(Err(Error::call(call, status::LAUNCH_TIMEOUT)))
}

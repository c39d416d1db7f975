//! Contexts, primary contexts, and each thread's stack of current ones.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use crate::gpu::Gpu;
use crate::knobs::Gauge;
use crate::status::*;
use crate::stream::{self, Lanes};
use crate::{memory, unique};

pub struct Context {
    pub handle: u64,
    /// Unlike a primary context's handle, this never comes back.
    pub id: u64,
    pub gpu: &'static Gpu,
    pub lanes: Lanes,
    /// Host functions run one at a time, as on the driver's one callback thread.
    pub callback_turn: Mutex<()>,
}

/// `None` marks a context that has been destroyed.
static CONTEXTS: Mutex<BTreeMap<u64, Option<Arc<Context>>>> = Mutex::new(BTreeMap::new());
/// The handle and reference count of each GPU's primary context.
static PRIMARIES: Mutex<BTreeMap<usize, (u64, u32)>> = Mutex::new(BTreeMap::new());

pub fn create(gpu: &'static Gpu, handle: u64) {
    let context = Context {
        handle,
        id: unique(),
        gpu,
        lanes: Lanes::new(),
        callback_turn: Mutex::new(()),
    };
    CONTEXTS
        .lock()
        .unwrap()
        .insert(handle, Some(Arc::new(context)));
    Gauge::Contexts.add(gpu.ordinal, 1);
    Gauge::ContextsCreated.add(gpu.ordinal, 1);
}

/// Waits for the context's work, then ends its streams, events and memory.
pub fn destroy(handle: u64) -> Result {
    let context = CONTEXTS
        .lock()
        .unwrap()
        .get_mut(&handle)
        .and_then(Option::take);
    let context = context.ok_or(INVALID_CONTEXT)?;
    context.lanes.synchronize();
    stream::forget_context(&context);
    memory::space().forget_context(handle);
    Gauge::Contexts.add(context.gpu.ordinal, -1);
    Ok(())
}

pub fn get(handle: u64) -> Result<Arc<Context>> {
    CONTEXTS
        .lock()
        .unwrap()
        .get(&handle)
        .ok_or(INVALID_CONTEXT)?
        .clone()
        .ok_or(CONTEXT_IS_DESTROYED)
}

pub fn current() -> Result<Arc<Context>> {
    get(current_handle())
}

pub fn get_or_current(handle: u64) -> Result<Arc<Context>> {
    if handle == 0 { current() } else { get(handle) }
}

/// Waits for all work on one GPU, or on all.
pub fn synchronize_all(gpu: Option<usize>) {
    let contexts: Vec<_> = CONTEXTS
        .lock()
        .unwrap()
        .values()
        .flatten()
        .cloned()
        .collect();
    for context in contexts {
        if gpu.is_none_or(|gpu| gpu == context.gpu.ordinal) {
            context.lanes.synchronize();
        }
    }
}

pub fn retain_primary(gpu: &'static Gpu) -> u64 {
    let mut primaries = PRIMARIES.lock().unwrap();
    let (handle, references) = primaries
        .entry(gpu.ordinal)
        .or_insert_with(|| (unique(), 0));
    *references += 1;
    if get(*handle).is_err() {
        create(gpu, *handle);
    }
    *handle
}

pub fn release_primary(gpu: &Gpu) -> Result {
    let mut primaries = PRIMARIES.lock().unwrap();
    let (handle, references) = primaries.get_mut(&gpu.ordinal).ok_or(INVALID_CONTEXT)?;
    *references = references.checked_sub(1).ok_or(INVALID_CONTEXT)?;
    let (handle, last) = (*handle, *references == 0);
    drop(primaries);
    if last {
        // A reset may have destroyed it already.
        let _ = destroy(handle);
    }
    Ok(())
}

/// The handle of the GPU's primary context, if that is active.
pub fn primary(gpu: &Gpu) -> Option<u64> {
    let (handle, _) = *PRIMARIES.lock().unwrap().get(&gpu.ordinal)?;
    get(handle).is_ok().then_some(handle)
}

/// It has no destructor, so that calls work while a thread ends.
struct Stack {
    handles: [u64; 64],
    depth: usize,
}

thread_local! {
    static STACK: RefCell<Stack> = const { RefCell::new(Stack { handles: [0; 64], depth: 0 }) };
}

pub fn current_handle() -> u64 {
    STACK.with_borrow(|stack| stack.handles[..stack.depth].last().copied().unwrap_or(0))
}

pub fn push(handle: u64) -> Result {
    require(
        CONTEXTS.lock().unwrap().contains_key(&handle),
        INVALID_CONTEXT,
    )?;
    STACK.with_borrow_mut(|stack| {
        *stack.handles.get_mut(stack.depth).ok_or(OUT_OF_MEMORY)? = handle;
        stack.depth += 1;
        Ok(())
    })
}

pub fn pop() -> Result<u64> {
    STACK.with_borrow_mut(|stack| {
        stack.depth = stack.depth.checked_sub(1).ok_or(INVALID_CONTEXT)?;
        Ok(stack.handles[stack.depth])
    })
}

/// Replaces the top of the stack; null pops it.
pub fn set_current(handle: u64) -> Result {
    require(
        handle == 0 || CONTEXTS.lock().unwrap().contains_key(&handle),
        INVALID_CONTEXT,
    )?;
    let _ = pop();
    if handle == 0 { Ok(()) } else { push(handle) }
}

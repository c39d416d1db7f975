//! Events.

use super::{Out, put};
use crate::gate::call;
use crate::knobs::{self, Gauge};
use crate::queue::Fence;
use crate::status::*;
use crate::stream::{EVENTS, Event, Stream};
use crate::{context, unique};

fn recorded(event: u64) -> Result<Vec<Fence>> {
    Ok(EVENTS
        .lock()
        .unwrap()
        .get(&event)
        .ok_or(INVALID_HANDLE)?
        .recorded
        .clone())
}

fn record(event: u64, context_id: u64, mark: impl FnOnce() -> Vec<Fence>) -> Result {
    let mut events = EVENTS.lock().unwrap();
    let event = events
        .get_mut(&event)
        .filter(|event| event.context_id == context_id);
    event.ok_or(INVALID_HANDLE)?.recorded = mark();
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cuEventCreate(event: Out<u64>, flags: u32) -> Status {
    call("cuEventCreate", || {
        require(flags < 8, INVALID_VALUE)?;
        put(event, || {
            let (context, handle) = (context::current()?, unique());
            let _counted = Gauge::Events.raise(context.gpu.ordinal, 1);
            EVENTS.lock().unwrap().insert(
                handle,
                Event {
                    context_id: context.id,
                    recorded: Vec::new(),
                    _counted,
                },
            );
            Ok(handle)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventDestroy_v2(event: u64) -> Status {
    call("cuEventDestroy", || {
        EVENTS
            .lock()
            .unwrap()
            .remove(&event)
            .map(drop)
            .ok_or(INVALID_HANDLE)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventRecord(event: u64, stream: u64) -> Status {
    call("cuEventRecord", || {
        let stream = Stream::for_work(stream)?;
        record(event, stream.context.id, || vec![stream.mark()])
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventQuery(event: u64) -> Status {
    call("cuEventQuery", || {
        require(recorded(event)?.iter().all(Fence::poll), NOT_READY)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuEventSynchronize(event: u64) -> Status {
    call("cuEventSynchronize", || {
        recorded(event).map(|fences| fences.iter().for_each(Fence::wait))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) -> Status {
    call("cuStreamWaitEvent", || {
        let stream = Stream::for_work(stream)?;
        let fences = recorded(event)?;
        stream.enqueue(move || fences.iter().for_each(Fence::wait));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuCtxRecordEvent(context: u64, event: u64) -> Status {
    call("cuCtxRecordEvent", || {
        require(knobs::DRIVER_VERSION.get() >= 12050, NOT_SUPPORTED)?;
        let context = context::get_or_current(context)?;
        require(!context.lanes.cancel_captures(), STREAM_CAPTURE_UNSUPPORTED)?;
        record(event, context.id, || context.lanes.tails())
    })
}

//! Events.

use super::{Out, put};
use crate::gate::call;
use crate::knobs::Gauge;
use crate::queue::Fence;
use crate::status::*;
use crate::stream::{EVENTS, Event, Stream};
use crate::{context, unique};

fn recorded(event: u64) -> Result<Option<Fence>> {
    Ok(EVENTS
        .lock()
        .unwrap()
        .get(&event)
        .ok_or(INVALID_HANDLE)?
        .recorded
        .clone())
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
                    recorded: None,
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
        let mut events = EVENTS.lock().unwrap();
        let event = events
            .get_mut(&event)
            .filter(|event| event.context_id == stream.context.id);
        event.ok_or(INVALID_HANDLE)?.recorded = Some(stream.mark());
        Ok(())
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
        recorded(event).map(|fence| fence.iter().for_each(Fence::wait))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitEvent(stream: u64, event: u64, _flags: u32) -> Status {
    call("cuStreamWaitEvent", || {
        let stream = Stream::for_work(stream)?;
        if let Some(fence) = recorded(event)? {
            stream.enqueue(move || fence.wait());
        }
        Ok(())
    })
}

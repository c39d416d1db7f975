//! Streams, host functions, waits on memory, and capture.

use std::cell::Cell;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use super::context::GREATEST_PRIORITY;
use super::{Out, put, put_optional};
use crate::copy::{Side, Span};
use crate::gate::{self, call};
use crate::memory::{READ, READ_WRITE};
use crate::queue::{Backoff, Fence};
use crate::status::*;
use crate::stream::Stream;

const NON_BLOCKING: u32 = 1;

fn create(stream: Out<u64>, flags: u32, priority: i32) -> Result {
    require(flags <= NON_BLOCKING, INVALID_VALUE)?;
    put(stream, || {
        Stream::create(flags != NON_BLOCKING, priority.clamp(GREATEST_PRIORITY, 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreate(stream: Out<u64>, flags: u32) -> Status {
    call("cuStreamCreate", || create(stream, flags, 0))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamCreateWithPriority(stream: Out<u64>, flags: u32, priority: i32) -> Status {
    call("cuStreamCreateWithPriority", || {
        create(stream, flags, priority)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamDestroy_v2(stream: u64) -> Status {
    call("cuStreamDestroy", || Stream::destroy(stream))
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamQuery(stream: u64) -> Status {
    call("cuStreamQuery", || {
        require(
            Stream::get(stream)?.outstanding()?.iter().all(Fence::poll),
            NOT_READY,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamSynchronize(stream: u64) -> Status {
    call("cuStreamSynchronize", || Stream::get(stream)?.synchronize())
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx(stream: u64, context: Out<u64>) -> Status {
    call("cuStreamGetCtx", || {
        put(context, || Ok(Stream::get(stream)?.context.handle))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetCtx_v2(stream: u64, context: Out<u64>, green: Out<u64>) -> Status {
    put_optional(green, 0);
    cuStreamGetCtx(stream, context)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetDevice(stream: u64, device: Out<i32>) -> Status {
    call("cuStreamGetDevice", || {
        put(device, || {
            Ok(Stream::get(stream)?.context.gpu.ordinal as i32)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetId(stream: u64, id: Out<u64>) -> Status {
    call("cuStreamGetId", || {
        put(id, || Ok(Stream::get(stream)?.lane.id))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetFlags(stream: u64, flags: Out<u32>) -> Status {
    call("cuStreamGetFlags", || {
        put(flags, || Ok((!Stream::get(stream)?.lane.blocking).into()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamGetPriority(stream: u64, priority: Out<i32>) -> Status {
    call("cuStreamGetPriority", || {
        put(priority, || Ok(Stream::get(stream)?.lane.priority))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuLaunchHostFunc(
    stream: u64,
    function: Option<extern "C" fn(u64)>,
    data: u64,
) -> Status {
    call("cuLaunchHostFunc", || {
        let (stream, function) = (Stream::for_work(stream)?, function.ok_or(INVALID_VALUE)?);
        let context = stream.context.clone();
        stream.enqueue(move || {
            let _turn = context.callback_turn.lock().unwrap();
            gate::as_callback(|| function(data));
        });
        Ok(())
    })
}

fn word(address: u64, access: u32) -> Result<Span> {
    require(address % 4 == 0, INVALID_VALUE)?;
    Span::new(address, 4, Side::Device, access)
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWriteValue32_v2(
    stream: u64,
    address: u64,
    value: u32,
    _flags: u32,
) -> Status {
    call("cuStreamWriteValue32", || {
        let (stream, word) = (Stream::for_work(stream)?, word(address, READ_WRITE)?);
        // SAFETY: the word is aligned and kept alive.
        let store =
            move |to: *mut u8| unsafe { AtomicU32::from_ptr(to.cast()) }.store(value, SeqCst);
        stream.enqueue(move || word.write(0, 4, store));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamWaitValue32_v2(stream: u64, address: u64, value: u32, flags: u32) -> Status {
    call("cuStreamWaitValue32", || {
        let (stream, word) = (Stream::for_work(stream)?, word(address, READ)?);
        let is_met: fn(u32, u32) -> bool = match flags {
            0 => |found, value| found.wrapping_sub(value) as i32 >= 0,
            1 => |found, value| found == value,
            2 => |found, value| found & value != 0,
            3 => |found, value| found | value != u32::MAX,
            _ => return Err(INVALID_VALUE),
        };
        stream.enqueue(move || {
            // SAFETY: the word is aligned and kept alive.
            let word = unsafe { AtomicU32::from_ptr(word.seen(0).cast()) };
            let mut backoff = Backoff::new();
            while !is_met(word.load(SeqCst), value) {
                backoff.sleep();
            }
        });
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamIsCapturing(stream: u64, status: Out<i32>) -> Status {
    call("cuStreamIsCapturing", || {
        put(status, || {
            Ok(Stream::get(stream)?.lane.capturing.load(SeqCst).into())
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamBeginCapture_v2(stream: u64, _mode: i32) -> Status {
    call("cuStreamBeginCapture", || {
        require(stream > 1, STREAM_CAPTURE_UNSUPPORTED)?;
        require(
            !Stream::get(stream)?.lane.capturing.swap(true, SeqCst),
            ILLEGAL_STATE,
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuStreamEndCapture(stream: u64, graph: Out<u64>) -> Status {
    call("cuStreamEndCapture", || {
        put_optional(graph, 0);
        require(
            Stream::get(stream)?.lane.capturing.swap(false, SeqCst),
            ILLEGAL_STATE,
        )
    })
}

thread_local! {
    static CAPTURE_MODE: Cell<i32> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
extern "C" fn cuThreadExchangeStreamCaptureMode(mode: Option<&mut i32>) -> Status {
    call("cuThreadExchangeStreamCaptureMode", || {
        let mode = mode
            .filter(|mode| matches!(mode, 0..=2))
            .ok_or(INVALID_VALUE)?;
        *mode = CAPTURE_MODE.replace(*mode);
        Ok(())
    })
}

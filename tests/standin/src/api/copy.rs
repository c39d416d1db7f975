//! Copies and fills.

use super::{Out, items, put_optional};
use crate::copy::Side::{self, Any, Device, Host};
use crate::copy::{self, Transfer};
use crate::gate::call;
use crate::knobs;
use crate::status::*;
use crate::stream::Stream;

/// With no stream, it is the call without `Async`.
fn transfer(to: (u64, Side), from: (u64, Side), len: u64, stream: Option<u64>) -> Result {
    let submit = if stream.is_some() {
        Transfer::submit
    } else {
        Transfer::submit_plainly
    };
    let stream = Stream::for_work(stream.unwrap_or(0))?;
    if len == 0 {
        Ok(())
    } else {
        submit(Transfer::new(to, from, len)?, &stream)
    }
}

fn fill<const N: usize>(to: u64, pattern: [u8; N], count: u64, stream: Option<u64>) -> Result {
    let on = Stream::for_work(stream.unwrap_or(0))?;
    let must_wait = copy::fill(to, pattern, count, &on)?;
    if must_wait && stream.is_none() {
        on.synchronize()
    } else {
        Ok(())
    }
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpy(to: u64, from: u64, len: u64) -> Status {
    call("cuMemcpy", || transfer((to, Any), (from, Any), len, None))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyAsync(to: u64, from: u64, len: u64, stream: u64) -> Status {
    call("cuMemcpyAsync", || {
        transfer((to, Any), (from, Any), len, Some(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoD_v2(to: u64, from: u64, len: u64) -> Status {
    call("cuMemcpyHtoD", || {
        transfer((to, Device), (from, Host), len, None)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyHtoDAsync_v2(to: u64, from: u64, len: u64, stream: u64) -> Status {
    call("cuMemcpyHtoDAsync", || {
        transfer((to, Device), (from, Host), len, Some(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoH_v2(to: u64, from: u64, len: u64) -> Status {
    call("cuMemcpyDtoH", || {
        transfer((to, Host), (from, Device), len, None)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoHAsync_v2(to: u64, from: u64, len: u64, stream: u64) -> Status {
    call("cuMemcpyDtoHAsync", || {
        transfer((to, Host), (from, Device), len, Some(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoD_v2(to: u64, from: u64, len: u64) -> Status {
    call("cuMemcpyDtoD", || {
        transfer((to, Device), (from, Device), len, None)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemcpyDtoDAsync_v2(to: u64, from: u64, len: u64, stream: u64) -> Status {
    call("cuMemcpyDtoDAsync", || {
        transfer((to, Device), (from, Device), len, Some(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8_v2(to: u64, value: u8, count: u64) -> Status {
    call("cuMemsetD8", || fill(to, value.to_ne_bytes(), count, None))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD8Async(to: u64, value: u8, count: u64, stream: u64) -> Status {
    call("cuMemsetD8Async", || {
        fill(to, value.to_ne_bytes(), count, Some(stream))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32_v2(to: u64, value: u32, count: u64) -> Status {
    call("cuMemsetD32", || fill(to, value.to_ne_bytes(), count, None))
}

#[unsafe(no_mangle)]
extern "C" fn cuMemsetD32Async(to: u64, value: u32, count: u64, stream: u64) -> Status {
    call("cuMemsetD32Async", || {
        fill(to, value.to_ne_bytes(), count, Some(stream))
    })
}

/// `CUmemcpyAttributes`.
#[repr(C)]
struct BatchAttributes {
    source_order: i32,
    hints_and_flags: [i32; 5],
}

const READ_DURING_CALL: i32 = 2;

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyBatchAsync_v2(
    to: *const u64,
    from: *const u64,
    lens: *const u64,
    count: usize,
    attributes: *const BatchAttributes,
    starts: *const usize,
    attribute_count: usize,
    stream: u64,
) -> Status {
    call("cuMemcpyBatchAsync", || {
        require(knobs::DRIVER_VERSION.get() >= 12080, NOT_SUPPORTED)?;
        require(stream > 1, INVALID_VALUE)?;
        let stream = Stream::for_work(stream)?;
        // SAFETY: the caller gives the arrays' length.
        let (to, from, lens) =
            unsafe { (items(to, count)?, items(from, count)?, items(lens, count)?) };
        // SAFETY: the same.
        let (attributes, starts) = unsafe {
            (
                items(attributes, attribute_count)?,
                items(starts, attribute_count)?,
            )
        };
        require(
            starts[0] == 0
                && starts.is_sorted_by(|a, b| a < b)
                && starts[attribute_count - 1] < count,
            INVALID_VALUE,
        )?;
        require(
            attributes
                .iter()
                .all(|each| matches!(each.source_order, 1..=3)),
            INVALID_VALUE,
        )?;
        require(!lens.contains(&0), INVALID_VALUE)?;
        let check = |index: usize| Transfer::new((to[index], Any), (from[index], Any), lens[index]);
        let transfers = (0..count).map(check).collect::<Result<Vec<_>>>()?;
        // A batch promises no order, so it gets the least expected one.
        for (index, transfer) in transfers.into_iter().enumerate().rev() {
            match attributes[starts.partition_point(|&start| start <= index) - 1].source_order {
                READ_DURING_CALL => transfer.submit_staged(&stream)?,
                _ => transfer.submit_in_order(&stream),
            }
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn cuMemcpyBatchAsync(
    to: *const u64,
    from: *const u64,
    lens: *const u64,
    count: usize,
    attributes: *const BatchAttributes,
    starts: *const usize,
    attribute_count: usize,
    failed: Out<usize>,
    stream: u64,
) -> Status {
    put_optional(failed, usize::MAX);
    // SAFETY: the same arguments, with the same meaning.
    unsafe {
        cuMemcpyBatchAsync_v2(
            to,
            from,
            lens,
            count,
            attributes,
            starts,
            attribute_count,
            stream,
        )
    }
}

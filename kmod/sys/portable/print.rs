// SPDX-License-Identifier: GPL-2.0

//! The kernel's log, and panics.

use core::fmt;

use crate::bindings;
use crate::ffi::c_int;

/// Logs a line, with the module's name before it.
#[macro_export]
macro_rules! pr_info {
    ($($words:tt)*) => { $crate::print::log(false, format_args!($($words)*)) };
}

/// Logs a line as [`pr_info`] does, at the level of a warning.
#[macro_export]
macro_rules! pr_warn {
    ($($words:tt)*) => { $crate::print::log(true, format_args!($($words)*)) };
}

/// A formatted message, cut to the size of its buffer.
struct Line {
    bytes: [u8; 256],
    len: usize,
}

impl Line {
    fn new(message: fmt::Arguments<'_>) -> Self {
        let mut line = Self {
            bytes: [0; 256],
            len: 0,
        };
        // A value that fails to format only cuts the line short.
        let _ = fmt::write(&mut line, message);
        line
    }
}

impl fmt::Write for Line {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for (to, from) in self.bytes.iter_mut().skip(self.len).zip(text.bytes()) {
            *to = from;
            self.len += 1;
        }
        Ok(())
    }
}

/// Logs a message. Call it through [`pr_info`] or [`pr_warn`].
// Inlining this would put the line's buffer in the stack frame of every caller.
#[inline(never)]
pub fn log(warning: bool, message: fmt::Arguments<'_>) {
    let line = Line::new(message);
    // SAFETY: the line has that many bytes.
    unsafe { bindings::gpudio_log(warning, line.bytes.as_ptr(), line.len as c_int) }
}

#[cfg(not(test))]
#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    let line = Line::new(format_args!("{info}"));
    // `gpudio_bug` does not return, but is declared as if it did. objtool has a fixed list of the
    // external functions that never return, and warns about a function that ends with any other.
    loop {
        // SAFETY: the line has that many bytes.
        unsafe { bindings::gpudio_bug(line.bytes.as_ptr(), line.len as c_int) }
    }
}

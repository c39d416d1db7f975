//! An io_uring that reads many spans in one system call.

use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use io_uring::{IoUring, opcode, types::Fd};
use once_cell::race::OnceBool;

use super::retry;
use crate::types::FileSpan;

pub(crate) struct Ring(IoUring);

impl Ring {
    /// The most spans in one call.
    pub(crate) const DEPTH: usize = 256;

    /// Whether this process may use io_uring, which many containers forbid.
    pub(crate) fn is_allowed() -> bool {
        static KNOWN: OnceBool = OnceBool::new();
        // The test is a call that can only fail. Closing a real ring would interrupt the calling
        // thread's next wait with `EINTR`.
        // SAFETY: the kernel answers the null pointer with `EFAULT`.
        let setup = || unsafe { libc::syscall(libc::SYS_io_uring_setup, 1, 0usize) };
        let is_efault = |error: std::io::Error| error.raw_os_error() == Some(libc::EFAULT);
        KNOWN.get_or_init(|| retry(setup).is_err_and(is_efault))
    }

    pub(crate) fn new() -> Option<Ring> {
        let ring = IoUring::builder().dontfork().build(Self::DEPTH as u32);
        ring.ok().map(Ring)
    }

    /// Tries each read once. Returns the bytes of each, which are 0 for one that failed, and the
    /// ring itself unless it is broken.
    pub(crate) fn read(
        mut self,
        reads: &[(BorrowedFd<'_>, FileSpan<'_>)],
    ) -> (Vec<u64>, Option<Ring>) {
        let mut counts = vec![0; reads.len()];
        let mut queued = 0;
        for (index, (fd, span)) in reads.iter().enumerate() {
            let into = span.memory.address() as *mut u8;
            let read = opcode::Read::new(Fd(fd.as_raw_fd()), into, span.len() as u32);
            let entry = read.offset(span.offset).build().user_data(index as u64);
            // SAFETY: the span's memory is lent for I/O, and we wait below for each read that starts.
            queued += usize::from(unsafe { self.0.submission().push(&entry) }.is_ok());
        }
        let mut finished = 0;
        while finished < queued {
            let entered = self.0.submit_and_wait(queued - finished);
            for completion in self.0.completion() {
                counts[completion.user_data() as usize] = completion.result().max(0) as u64;
                finished += 1;
            }
            let errno = entered.err().and_then(|error| error.raw_os_error());
            if errno.is_some_and(|errno| errno != libc::EINTR) {
                if finished + self.0.submission().len() == queued {
                    // The program has closed the ring's descriptor, and may have reused its number.
                    if matches!(errno, Some(libc::EBADF | libc::EOPNOTSUPP)) {
                        std::mem::forget(self);
                    }
                    return (counts, None);
                }
                std::thread::sleep(Duration::from_millis(1));
            }
        }
        (counts, Some(self))
    }
}

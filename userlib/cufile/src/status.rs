//! cuFile's error codes, and the wrappers that keep panics on this side of the boundary.

use std::collections::TryReserveError;
use std::ffi::c_int;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use gpudio::{Error, log};

/// The values of `CUfileOpError` that this library returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    NotOpen = 5001,
    InvalidSettings = 5002,
    IoNotSupported = 5008,
    CudaDriver = 5011,
    PastAllocation = 5014,
    InvalidFileType = 5018,
    InvalidOpenFlag = 5019,
    InvalidValue = 5022,
    MemoryAlreadyRegistered = 5023,
    MemoryNotRegistered = 5024,
    PermissionDenied = 5025,
    AlreadyOpen = 5026,
    HandleNotRegistered = 5027,
    HandleAlreadyRegistered = 5028,
    DeviceNotFound = 5029,
    Internal = 5030,
    BatchFull = 5037,
    StreamRefused = 5038,
    NoMemory = 5043,
    Io = 5044,
}

impl Code {
    /// Fails with this code if the condition does not hold.
    #[inline]
    pub fn unless(self, condition: bool) -> Result<()> {
        if condition { Ok(()) } else { Err(self.into()) }
    }
}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    Code(Code),
    /// A CUDA call failed with this `CUresult`.
    Cuda(c_int),
    /// A system call failed with this `errno`.
    System(c_int),
}

pub type Result<T> = std::result::Result<T, Failure>;

impl From<Code> for Failure {
    fn from(code: Code) -> Self {
        Failure::Code(code)
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        Failure::System(error.raw_os_error().unwrap_or(libc::EIO))
    }
}

impl From<TryReserveError> for Failure {
    fn from(_: TryReserveError) -> Self {
        Failure::System(libc::ENOMEM)
    }
}

impl From<Error> for Failure {
    #[cold]
    fn from(error: Error) -> Self {
        // The code cannot carry the cause and its fix, so the log does.
        log!(Error, "{error}");
        match error {
            Error::Io(error) => error.into(),
            Error::Cuda(error) => Failure::Cuda(error.code()),
            Error::AlreadyRegistered => Code::MemoryAlreadyRegistered.into(),
            Error::NotRegistered => Code::MemoryNotRegistered.into(),
            Error::OutOfRange => Code::PastAllocation.into(),
            Error::InvalidSize => Code::InvalidValue.into(),
            Error::UnsupportedFile => Code::InvalidFileType.into(),
            Error::AppendOnly => Code::InvalidOpenFlag.into(),
            Error::StreamCapturing => Code::StreamRefused.into(),
            Error::CompatModeOff(_) => Code::IoNotSupported.into(),
            _ => Code::Internal.into(),
        }
    }
}

impl Failure {
    fn code(self) -> Code {
        match self {
            Failure::Code(code) => code,
            Failure::Cuda(_) => Code::CudaDriver,
            Failure::System(libc::EACCES | libc::EPERM | libc::EROFS) => Code::PermissionDenied,
            Failure::System(libc::EBADF | libc::EINVAL | libc::EFAULT) => Code::InvalidValue,
            Failure::System(libc::ENOMEM) => Code::NoMemory,
            Failure::System(_) => Code::Io,
        }
    }

    /// What stands in place of a byte count: -1 for a system error, else minus the code.
    pub fn as_count(self) -> isize {
        match self {
            Failure::System(_) => -1,
            other => -(other.code() as isize),
        }
    }
}

/// `CUfileError_t`.
#[repr(C)]
#[derive(Default)]
pub struct Status {
    err: c_int,
    cu_err: c_int,
}

/// Runs the body of an exported function. A panic is logged, not printed, and becomes an error.
#[inline]
fn contain<T>(function: &str, body: impl FnOnce() -> Result<T>) -> Result<T> {
    static HAS_HOOK: AtomicBool = AtomicBool::new(false);
    if !HAS_HOOK.load(Relaxed) && !HAS_HOOK.swap(true, Relaxed) {
        // This library has its own copy of Rust's runtime, so no other code's hook is replaced.
        std::panic::set_hook(Box::new(|panic| log!(Error, "{panic}")));
    }
    let result = catch_unwind(AssertUnwindSafe(body)).unwrap_or(Err(Code::Internal.into()));
    result.inspect_err(|failure| log!(Error, "{function} failed: {failure:?}"))
}

/// Runs the body of a function that returns `CUfileError_t`.
#[inline]
pub fn status(function: &str, body: impl FnOnce() -> Result<()>) -> Status {
    let Err(failure) = contain(function, body) else {
        return Status::default();
    };
    Status {
        err: failure.code() as c_int,
        cu_err: match failure {
            Failure::Cuda(result) => result,
            _ => 0,
        },
    }
}

/// Runs the body of a function that returns a count, and sets `errno` for a system error.
#[inline]
pub fn count(function: &str, body: impl FnOnce() -> Result<u64>) -> isize {
    match contain(function, body) {
        Ok(count) => count as isize,
        Err(failure) => {
            if let Failure::System(errno) = failure {
                // SAFETY: the location is this thread's own errno.
                unsafe { *libc::__errno_location() = errno };
            }
            failure.as_count()
        }
    }
}

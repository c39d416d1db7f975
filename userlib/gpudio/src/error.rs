//! The engine's one error type.

use std::collections::TryReserveError;
use std::io;

use crate::cuda;
use crate::settings::SettingsError;
use crate::types::Reason;

/// The result of the engine's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failed call. After a failed read or write, the destination range holds unspecified bytes.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The file or its storage failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The CUDA driver failed.
    #[error(transparent)]
    Cuda(#[from] cuda::Error),
    /// A setting is wrong.
    #[error(transparent)]
    Settings(#[from] SettingsError),
    /// The same address was registered twice.
    #[error("this address is already registered; deregister it first")]
    AlreadyRegistered,
    /// An unknown address was deregistered.
    #[error("this address is not registered; pass the one that was registered")]
    NotRegistered,
    /// A range leaves its buffer. Nothing was touched.
    #[error("the range goes past the end of the buffer or of its registration")]
    OutOfRange,
    /// A registration is empty, or an offset lies beyond what a file can have.
    #[error("the size or offset is invalid: a registration needs bytes, and a file ends at 2^63")]
    InvalidSize,
    /// The file is a directory, pipe, socket or character device.
    #[error("only regular files and block devices can be read and written")]
    UnsupportedFile,
    /// The descriptor has `O_APPEND`, which would ignore a write's offset.
    #[error("cannot write at an offset through O_APPEND; open the file without it")]
    AppendOnly,
    /// The data cannot go peer to peer, and the settings forbid the other routes.
    #[error("allow_compat_mode is off, and {0}; {fix}", fix = .0.fix())]
    CompatModeOff(Reason),
    /// File I/O cannot be part of a CUDA graph.
    #[error("the stream is being captured into a graph; do file I/O outside the capture")]
    StreamCapturing,
    /// The request's flag was raised before all of it had started.
    #[error("the request was cancelled")]
    Cancelled,
    /// There is a fault in gpudio itself.
    #[error("internal error in gpudio; please report it")]
    Internal,
}

impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        Error::errno(libc::ENOMEM)
    }
}

impl From<rustix::io::Errno> for Error {
    fn from(errno: rustix::io::Errno) -> Self {
        Error::Io(errno.into())
    }
}

impl Error {
    pub(crate) fn errno(code: i32) -> Error {
        io::Error::from_raw_os_error(code).into()
    }
}

//! The exit statuses that scripts can rely on.

use std::fmt;
use std::process::ExitCode;

/// The table that `--help` and the man page show.
pub const HELP: &str = "\
Exit status:
  0  done; whatever was checked holds
  1  the answer is no: a proof, a verification or --require failed
  2  the command line or a job file is wrong
  3  the work could not be done; the message says why
`gpudio run` exits with its command's status.";

/// How a command ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Status(pub u8);

impl Status {
    pub const DONE: Status = Status(0);
    pub const NO: Status = Status(1);
    pub const USAGE: Status = Status(2);
    pub const FAILED: Status = Status(3);

    /// Returns `DONE` if what was checked holds, and `NO` otherwise.
    pub fn holds(holds: bool) -> Status {
        if holds { Status::DONE } else { Status::NO }
    }

    /// The status that an error ends the process with.
    pub fn of(error: &anyhow::Error) -> Status {
        error
            .downcast_ref::<StatusError>()
            .map_or(Status::FAILED, |error| error.status)
    }

    /// An error that ends the process with this status.
    pub fn because(self, message: impl fmt::Display) -> anyhow::Error {
        anyhow::Error::new(StatusError {
            status: self,
            message: message.to_string(),
        })
    }
}

impl From<Status> for ExitCode {
    fn from(status: Status) -> ExitCode {
        ExitCode::from(status.0)
    }
}

/// An error that carries its own exit status.
#[derive(Debug)]
struct StatusError {
    status: Status,
    message: String,
}

impl fmt::Display for StatusError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for StatusError {}

//! The public types. They move no data themselves: requests go to `submit`.

mod buffer;
mod engine;
mod explain;
mod file;
#[allow(unsafe_code, reason = "this is where callers lend us their memory")]
mod raw;
mod request;

pub use buffer::{Placement, Registered};
pub use engine::Engine;
pub use explain::Explanation;
pub use file::File;
pub use raw::Buffer;
pub use request::{Extent, Request, StreamOp};

//! Moves file data to and from GPU memory.

pub mod kernel;
pub mod logging;
mod route;
pub mod settings;

pub use route::{Direction, Route, UnknownRoute};

//! Moves file data to and from GPU memory.

pub mod logging;
mod route;
pub mod settings;

pub use route::{Direction, Route, UnknownRoute};

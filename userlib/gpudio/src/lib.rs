//! Moves file data to and from GPU memory.

mod route;

pub use route::{Direction, Route, UnknownRoute};

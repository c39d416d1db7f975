//! Moves file data to and from GPU memory.

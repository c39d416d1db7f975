//! Safe wrappers of the system calls that `std` and `rustix` offer only as `unsafe`, or not at all.

#![allow(unsafe_code)]

pub mod device_mapper;
pub mod fiemap;
pub mod signals;

//! Tests of `gpudio.ko` at its ioctls and sysfs files. `run` boots the guests that they need.

#![cfg(test)]

mod extras;
mod faults;
mod files;
mod fuzz;
mod interface;
mod merging;
mod nvidia;
mod operator;
mod reach;
mod rig;
mod stacks;
mod transfers;
mod users;

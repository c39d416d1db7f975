//! One module for each subcommand: its flags, its work and its report.

pub mod bench;
pub mod check;
pub mod config;
pub mod cp;
pub mod disable;
pub mod enable;
pub mod explain;
pub mod load;
pub mod manual;
pub mod run;
pub mod stats;
pub mod topology;
pub mod tune;
pub mod watch;

// SPDX-License-Identifier: GPL-2.0

//! gpudio: peer-to-peer DMA between files on NVMe and GPU memory.
//!
//! A [`client`] is an open `/dev/gpudio`. It registers dma-bufs as [`region`]s, whose addresses
//! [`bar`] turns into pages. A [`request`] passes the checks on its file ([`target`]), on the
//! [`volume`] under that, whose drives must [`reach`] the GPU, and on root's verdict ([`pair`]). It
//! is cut to what DMA can do ([`plan`]), and goes to the file system as direct I/O. The operator learns
//! of verdicts through [`events`], and of traffic through [`stats`] and [`usage`].
//!
//! # Lock order
//!
//! 1. `Gpus::entries`, then `Gpu::pairs`. Both are held while sysfs files are removed, so no
//!    read-only file takes them.
//! 2. `Gpu::bar_lock`, then the GPU's device lock, which is only ever tried.
//!
//! Every other lock of ours is a leaf. None is held while touching user memory, calling a file
//! system or an exporter, or waiting for I/O, and the exporter's callback takes none.

#![deny(unsafe_code)]

mod account;
mod bar;
mod client;
mod completions;
mod control;
mod events;
mod flags;
mod gpu;
mod outcome;
mod pair;
mod plan;
mod query;
mod reach;
mod refusal;
mod region;
mod request;
mod state;
mod stats;
mod storage;
#[allow(unsafe_code)]
mod sys;
mod target;
mod usage;

use kernel::prelude::*;
use kernel::sync::Arc;

use account::Accounts;
use gpu::Gpus;
use state::Driver;
use stats::Stats;
use sys::fault::gfp;
use sys::node::Node;
use sys::sysfs::{Dir, Files};
use sys::ticker::Ticker;

module! {
    type: Gpudio,
    name: "gpudio",
    description: "Peer-to-peer DMA between files on NVMe and GPU memory",
    license: "GPL",
}

struct Gpudio {
    _watch: Ticker,
    _node: Node<client::Client>,
    _files: Files,
}

impl kernel::Module for Gpudio {
    fn init(_: &'static ThisModule) -> Result<Self> {
        let dir = Dir::top("gpudio")?;
        let gpus = dir.dir("gpus")?;
        let stats = Stats::new()?;
        let driver = Driver {
            gpus: Gpus::new(gpus, stats.verdicts.clone())?,
            stats,
            accounts: Accounts::new()?,
        };
        let driver = Arc::new(driver, gfp()?)?;
        let watched = driver.clone();
        Ok(Self {
            // md and device-mapper tell no one of a change, so an idle volume must be looked at.
            _watch: Ticker::start(move || watched.gpus.find_lapses())?,
            _files: control::publish(&dir, &driver)?,
            _node: Node::register("gpudio", driver)?,
        })
    }
}

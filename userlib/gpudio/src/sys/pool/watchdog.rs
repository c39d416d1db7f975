//! A thread that looks after the pools, and lives as long as any of their threads.
//!
//! It does two things that those threads cannot do while they are stuck or asleep:
//! - It finds a thread for work that is queued behind stuck storage.
//! - It ends the process once the program's last thread has left by `pthread_exit`. The C library
//!   does so only when no thread at all remains, and it counts ours.

use std::sync::Mutex;
use std::time::Duration;

use super::Pool;
use crate::sys::PerProcess;
use crate::sys::sync::lock;
use crate::sys::thread::{self, Role};

const TICK: Duration = Duration::from_millis(250);

static WATCHDOG: PerProcess<Mutex<Watchdog>> = PerProcess::new();

#[derive(Default)]
struct Watchdog {
    pools: Vec<&'static Pool>,
    is_running: bool,
}

/// Watches a pool that has just started and counted a thread. The caller holds no lock, and has
/// the program's descriptor table.
pub(super) fn watch(pool: &'static Pool) {
    let mut watchdog = lock(WATCHDOG.get());
    if !watchdog
        .pools
        .iter()
        .any(|known| std::ptr::eq(*known, pool))
    {
        watchdog.pools.push(pool);
    }
    watchdog.is_running = watchdog.is_running || thread::spawn(Role::Watchdog, run).is_ok();
}

fn run() {
    loop {
        std::thread::sleep(TICK);
        let pools = lock(WATCHDOG.get()).pools.clone();
        pools.iter().for_each(|pool| pool.relieve_stall());
        if pools.iter().all(|pool| pool.is_idle()) && thread::only_ours_remain() {
            std::process::exit(0);
        }
        let mut watchdog = lock(WATCHDOG.get());
        watchdog.is_running = watchdog.pools.iter().any(|pool| pool.keeps_threads());
        if !watchdog.is_running {
            return;
        }
    }
}

//! What every call passes through: the driver's life cycle, call counts and injected failures.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, Once};

use crate::status::*;
use crate::{gpu, knobs};

static INITIALISED: AtomicBool = AtomicBool::new(false);
static FORKED: AtomicBool = AtomicBool::new(false);
/// How many calls are in [`blocking_others`].
static BLOCKERS: Mutex<u32> = Mutex::new(0);
static UNBLOCKED: Condvar = Condvar::new();

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Calls `first..end` of a function fail, counted from 1.
struct Fault {
    call: String,
    first: u64,
    end: u64,
    status: Status,
}

#[derive(Default)]
pub struct Ledger {
    counts: BTreeMap<&'static str, u64>,
    faults: Vec<Fault>,
    total: u64,
    pub injected: i64,
    pub refused_in_callbacks: i64,
}

impl Ledger {
    pub fn count(&self, call: &str) -> u64 {
        match plain_name(call) {
            "*" => self.total,
            call => self.counts.get(call).copied().unwrap_or(0),
        }
    }

    /// Fails the `nth` call from now and `times - 1` more; with `times` 0, all the rest.
    pub fn fail(&mut self, call: &str, nth: u64, times: u64, status: Status) -> Option<()> {
        let call = plain_name(call);
        let exists = call == "*" || crate::api::exists(call);
        (exists && nth > 0 && status != 0).then_some(())?;
        let first = self.count(call).saturating_add(nth);
        let end = if times == 0 {
            u64::MAX
        } else {
            first.saturating_add(times)
        };
        self.faults.push(Fault {
            call: call.to_owned(),
            first,
            end,
            status,
        });
        Some(())
    }

    pub fn clear_faults(&mut self) {
        self.faults.clear();
    }

    /// Parses `CALL[:NTH[+][:STATUS]]`.
    fn fail_as_written(&mut self, rule: &str) -> Option<()> {
        let mut fields = rule.split(':');
        let call = fields.next()?;
        let nth = fields.next().unwrap_or("1+");
        let (nth, times) = nth.strip_suffix('+').map_or((nth, 1), |nth| (nth, 0));
        let status = fields.next().map_or(Ok(UNKNOWN), str::parse).ok()?;
        self.fail(call, nth.parse().ok()?, times, status)
    }

    fn record(&mut self, call: &'static str) -> Result {
        *self.counts.entry(call).or_default() += 1;
        self.total += 1;
        let due = self.faults.iter().find(|fault| {
            (fault.call == call || fault.call == "*")
                && (fault.first..fault.end).contains(&self.count(&fault.call))
        });
        let Some(fault) = due else { return Ok(()) };
        self.injected += 1;
        Err(fault.status)
    }
}

fn plain_name(call: &str) -> &str {
    call.split_once("_v").map_or(call, |(name, _)| name)
}

pub fn ledger() -> MutexGuard<'static, Ledger> {
    static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(|| {
        let mut ledger = Ledger::default();
        let rules = std::env::var("CUDA_STANDIN_FAIL").unwrap_or_default();
        for rule in rules.split(',').filter(|rule| !rule.is_empty()) {
            if ledger.fail_as_written(rule).is_none() {
                knobs::die(&format!(
                    "CUDA_STANDIN_FAIL: {rule:?} is not CALL[:NTH[+][:STATUS]]"
                ));
            }
        }
        Mutex::new(ledger)
    });
    LEDGER.lock().unwrap()
}

/// Runs a call that needs `cuInit` first.
pub fn call(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    early_call(name, || {
        require(INITIALISED.load(SeqCst), NOT_INITIALIZED)?;
        body()
    })
}

/// Runs a call that also works before `cuInit`.
pub fn early_call(name: &'static str, body: impl FnOnce() -> Result) -> Status {
    // Before any lock: in a child, its holder may be gone.
    if FORKED.load(SeqCst) {
        return NOT_INITIALIZED;
    }
    let status = admit(name).and_then(|()| body()).err().unwrap_or(0);
    if knobs::TRACE.is_on() {
        eprintln!("CUDA stand-in: {name} = {status}");
    }
    status
}

fn admit(name: &'static str) -> Result {
    let mut ledger = ledger();
    ledger.record(name)?;
    if IN_CALLBACK.get() {
        ledger.refused_in_callbacks += 1;
        return Err(NOT_PERMITTED);
    }
    drop(ledger);
    require(!knobs::SHUT_DOWN.is_on(), DEINITIALIZED)?;
    drop(UNBLOCKED.wait_while(BLOCKERS.lock().unwrap(), |blockers| *blockers > 0));
    Ok(())
}

pub fn initialise() -> Result {
    extern "C" fn in_child() {
        FORKED.store(true, SeqCst);
        gpu::leave_server();
    }
    extern "C" fn at_exit() {
        knobs::SHUT_DOWN.set(1);
    }
    static HOOKS: Once = Once::new();

    gpu::discover()?;
    // SAFETY: both hooks stay loaded (NODELETE), and the child's is async-signal-safe.
    HOOKS.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(in_child));
        libc::atexit(at_exit);
    });
    INITIALISED.store(true, SeqCst);
    Ok(())
}

/// Runs a stream's host function, inside which every call is refused.
pub fn as_callback(function: impl FnOnce()) {
    IN_CALLBACK.set(true);
    function();
    IN_CALLBACK.set(false);
}

/// Runs a wait during which the real driver lets no other thread's call begin.
pub fn blocking_others(wait: impl FnOnce()) {
    *BLOCKERS.lock().unwrap() += 1;
    wait();
    *BLOCKERS.lock().unwrap() -= 1;
    UNBLOCKED.notify_all();
}

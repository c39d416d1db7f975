// SPDX-License-Identifier: GPL-2.0

//! Tests of the portable run time, which compare it with `std` on the host. Functions in this file
//! stand in for those of `runtime.c`. `tests/module/runtime` runs the tests.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::AtomicBool;
use std::thread;

use crate::error::{from_err_ptr, from_result, to_result};
use crate::prelude::*;
use crate::sync::atomic::{Atomic, Full, Relaxed};
use crate::sync::Arc;
use crate::{bindings, new_mutex};

const GFP: crate::alloc::Flags = GFP_KERNEL_ACCOUNT;

thread_local! {
    /// What this thread has allocated, less what it has freed.
    static LIVE: Cell<isize> = const { Cell::new(0) };
    static OUT_OF_MEMORY: Cell<bool> = const { Cell::new(false) };
    static LOGGED: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

extern "C" {
    fn malloc(size: usize) -> *mut c_void;
    fn free(memory: *mut c_void);
}

#[no_mangle]
extern "C" fn gpudio_alloc(size: usize) -> *mut c_void {
    assert_ne!(size, 0);
    if OUT_OF_MEMORY.get() {
        return std::ptr::null_mut();
    }
    LIVE.set(LIVE.get() + 1);
    // SAFETY: the function accepts any size.
    unsafe { malloc(size) }
}

#[no_mangle]
unsafe extern "C" fn gpudio_free(memory: *mut c_void) {
    LIVE.set(LIVE.get() - 1);
    // SAFETY: the memory came from `gpudio_alloc`.
    unsafe { free(memory) }
}

/// Like the kernel's mutex, this one points to itself, and so must not move.
#[repr(C)]
struct FakeMutex {
    home: *const FakeMutex,
    locked: AtomicBool,
}

#[no_mangle]
unsafe extern "C" fn gpudio_mutex_init(
    mutex: *mut FakeMutex,
    _: *const c_char,
    _: *mut bindings::gpudio_lock_class,
) {
    let (home, locked) = (mutex.cast_const(), AtomicBool::new(false));
    // SAFETY: `gpudio_mutex` is larger than the value that is written.
    unsafe { mutex.write(FakeMutex { home, locked }) }
}

#[no_mangle]
extern "C" fn gpudio_mutex_lock(mutex: &FakeMutex) {
    assert!(std::ptr::eq(mutex.home, mutex));
    while mutex.locked.swap(true, Full) {
        thread::yield_now();
    }
}

#[no_mangle]
extern "C" fn gpudio_mutex_unlock(mutex: &FakeMutex) {
    assert!(mutex.locked.swap(false, Full));
}

#[no_mangle]
unsafe extern "C" fn gpudio_log(_warning: bool, text: *const u8, len: c_int) {
    // SAFETY: the text has that many bytes.
    LOGGED.set(unsafe { std::slice::from_raw_parts(text, len as usize) }.to_vec());
}

#[test]
fn a_vector_acts_as_stds_and_drops_each_value_once() {
    let mut seed = 1u64;
    let mut random = |below: usize| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1);
        (seed >> 33) as usize % below
    };
    let token = Rc::new(());
    let (mut ours, mut theirs) = (KVec::new(), Vec::new());
    for step in 0..20_000 {
        OUT_OF_MEMORY.set(random(8) == 0);
        let number = |value: (usize, Rc<()>)| value.0;
        match random(20) {
            0..=11 => match ours.push((step, token.clone()), GFP) {
                Ok(()) => theirs.push(step),
                Err(_) => assert!(OUT_OF_MEMORY.get()),
            },
            12..=14 => assert_eq!(ours.pop().map(number), theirs.pop()),
            15..=17 => {
                let index = random(theirs.len() + 2);
                let removed = (index < theirs.len()).then(|| theirs.remove(index));
                assert_eq!(ours.remove(index).ok().map(number), removed);
            }
            18 => {
                let divisor = 1 + random(9);
                ours.retain(|value| value.0 % divisor != 0);
                theirs.retain(|value| value % divisor != 0);
            }
            _ if random(4) == 0 => (ours, theirs) = (KVec::new(), Vec::new()),
            _ => {}
        }
        assert!(ours.iter().map(|value| &value.0).eq(&theirs));
        assert_eq!(Rc::strong_count(&token), 1 + theirs.len());
    }
    drop(ours);
    assert_eq!((Rc::strong_count(&token), LIVE.get()), (1, 0));
}

#[test]
fn reserved_room_needs_no_more_memory_and_outlasts_removal() {
    let mut values = KVec::with_capacity(3, GFP).unwrap();
    OUT_OF_MEMORY.set(true);
    for _ in 0..2 {
        assert!((0..3u64).all(|value| values.push_within_capacity(value).is_ok()));
        assert_eq!(values.push_within_capacity(7).unwrap_err().0, 7);
        values.clear();
    }
    OUT_OF_MEMORY.set(false);
    values.push(1, GFP).unwrap();
    assert!(values.reserve(usize::MAX, GFP).is_err());
    assert!(values.reserve(usize::MAX / 4, GFP).is_err());
    assert_eq!(*values, [1]);
}

#[test]
fn boxes_drop_their_value_once_whatever_its_size() {
    let token = Rc::new(());
    let held = token.clone();
    let closure: KBox<dyn Fn() -> usize> = KBox::new(move || Rc::strong_count(&held), GFP).unwrap();
    let empty = KBox::into_raw(KBox::new((), GFP).unwrap());
    assert_eq!((closure(), LIVE.get()), (2, 2));
    // SAFETY: the pointer is from `into_raw`.
    drop((closure, unsafe { KBox::from_raw(empty) }));

    OUT_OF_MEMORY.set(true);
    assert!(KBox::new(token.clone(), GFP).is_err() && Arc::new(token.clone(), GFP).is_err());
    assert!(KBox::pin_init(new_mutex!(token.clone()), GFP).is_err());
    assert_eq!((Rc::strong_count(&token), LIVE.get()), (1, 0));
}

#[test]
fn an_arc_drops_its_value_with_its_last_owner() {
    let token = Rc::new(());
    let first = Arc::new((1u8, token.clone()), GFP).unwrap();
    let raw = first.clone().into_raw();
    assert_eq!(raw, Arc::as_ptr(&first));
    drop(first);
    // SAFETY: the pointer has a count.
    let second = unsafe { Arc::from_raw(raw) };
    assert_eq!((second.0, Rc::strong_count(&token)), (1, 2));
    drop(second);
    assert_eq!((Rc::strong_count(&token), LIVE.get()), (1, 0));
}

#[test]
fn threads_lose_no_update_of_a_mutex_an_atomic_or_a_count() {
    let mutex = KBox::pin_init(new_mutex!(0), GFP).unwrap();
    let shared = Arc::new((mutex, Atomic::new(u32::MAX)), GFP).unwrap();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..10_000 {
                    let own = shared.clone();
                    *own.0.lock() += 1;
                    own.1.add(1, Relaxed);
                }
            });
        }
    });
    assert_eq!(*shared.0.lock(), 40_000);
    assert_eq!(shared.1.cmpxchg(0, 1, Full), Err(39_999));
    assert_eq!(shared.1.cmpxchg(39_999, 0, Full), Ok(39_999));
    assert_eq!(shared.1.fetch_sub(1, Full), 0);
    assert_eq!(shared.1.load(Relaxed), u32::MAX);
    drop(shared);
    assert_eq!(LIVE.get(), 0);
}

#[test]
fn errnos_cross_to_c_and_back() {
    assert_eq!((to_result(7), to_result(-12)), (Ok(()), Err(ENOMEM)));
    assert_eq!([0, 5, -4096].map(Error::from_errno), [EINVAL; 3]);
    assert_eq!(from_result(|| Err::<c_int, _>(ERESTARTSYS)), -512);
    let decode = |address: isize| from_err_ptr(address as *mut u8).map_err(Error::to_errno);
    assert_eq!([decode(-1), decode(-4095)], [Err(-1), Err(-4095)]);
    assert!(decode(0).is_ok() && decode(-4096).is_ok());
}

#[test]
fn a_long_log_line_is_cut() {
    pr_info!("{} {}\n", "a", 1);
    assert_eq!(LOGGED.take(), b"a 1\n");
    pr_info!("{:x<1000}", "");
    assert_eq!(LOGGED.take(), [b'x'; 256]);
}

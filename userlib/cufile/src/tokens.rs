//! Objects behind the opaque handles that callers hold.
//!
//! A handle is a number, never an address, so a stale or invented one is merely not found. A
//! look-up takes no lock and writes no memory that threads share.

use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};

use arc_swap::{ArcSwapOption, Guard};
use gpudio::internal::lock;

use crate::status::{Code, Result};

const INDEX_BITS: u32 = 24;
const INDEX_MASK: usize = (1 << INDEX_BITS) - 1;

/// This counter outlives every table and survives a fork, so that no token is given out twice.
static NEXT_SERIAL: AtomicUsize = AtomicUsize::new(1);

/// `CUfileHandle_t` or `CUfileBatchHandle_t`: a serial number above the index of a slot.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Token(usize);

impl Token {
    pub fn is_null(self) -> bool {
        self.0 == 0
    }
}

/// A value in a [`TokenTable`], with its token.
pub struct Entry<T> {
    pub token: Token,
    value: T,
}

impl<T> Deref for Entry<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

/// The value of an [`ArcSwapOption`], borrowed without touching its count of references.
pub struct Borrowed<T>(Guard<Option<Arc<T>>>);

impl<T> Borrowed<T> {
    #[inline]
    pub fn from(slot: &ArcSwapOption<T>) -> Option<Self> {
        let guard = slot.load();
        guard.is_some().then_some(Borrowed(guard))
    }
}

impl<T> Deref for Borrowed<T> {
    type Target = Arc<T>;

    #[inline]
    fn deref(&self) -> &Arc<T> {
        self.0.as_ref().expect("it was not empty when loaded")
    }
}

type Slot<T> = ArcSwapOption<Entry<T>>;

/// Values by token. A look-up that races with a removal finds the value or does not; the remover
/// gets an `Arc` from which it can tell when the last finder has let go.
pub struct TokenTable<T> {
    /// Segment `n` holds the indices from `2^n` up to `2^(n+1)`, so slots never move.
    segments: [OnceLock<Box<[Slot<T>]>>; INDEX_BITS as usize],
    indices: Mutex<Indices>,
}

#[derive(Default)]
struct Indices {
    highest: usize,
    free: Vec<usize>,
}

impl<T> Default for TokenTable<T> {
    fn default() -> Self {
        TokenTable {
            segments: Default::default(),
            indices: Mutex::default(),
        }
    }
}

impl<T> TokenTable<T> {
    pub fn insert(&self, value: T) -> Result<Token> {
        let mut indices = lock(&self.indices);
        let index = indices.free.pop().unwrap_or(indices.highest + 1);
        Code::NoMemory.unless(index <= INDEX_MASK)?;
        indices.highest = indices.highest.max(index);

        let token = Token((NEXT_SERIAL.fetch_add(1, Ordering::Relaxed) << INDEX_BITS) | index);
        let order = index.ilog2() as usize;
        let segment =
            self.segments[order].get_or_init(|| (0..1 << order).map(|_| Slot::empty()).collect());
        segment[index - (1 << order)].store(Some(Arc::new(Entry { token, value })));
        Ok(token)
    }

    #[inline]
    pub fn get(&self, token: Token) -> Option<Borrowed<Entry<T>>> {
        Borrowed::from(self.slot(token)?).filter(|entry| entry.token == token)
    }

    pub fn remove(&self, token: Token) -> Option<Arc<Entry<T>>> {
        let mut indices = lock(&self.indices);
        self.get(token)?;
        indices.free.push(token.0 & INDEX_MASK);
        self.slot(token)?.swap(None)
    }

    #[inline]
    fn slot(&self, token: Token) -> Option<&Slot<T>> {
        let index = token.0 & INDEX_MASK;
        let order = index.checked_ilog2()? as usize;
        self.segments[order].get()?.get(index - (1 << order))
    }
}

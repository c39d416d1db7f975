// SPDX-License-Identifier: GPL-2.0

//! Counts each user's regions, registered bytes and requests against the limits that root has set.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

use crate::refusal::Refusal;
use crate::sys::fault::gfp;
use crate::sys::limit::Limit;
use crate::sys::wait::{try_mutex, Mutex};

/// A resource of which each user may hold only a limited amount.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Regions,
    Bytes,
    Requests,
}

impl Resource {
    fn limit(self) -> Limit {
        match self {
            Self::Regions => Limit::Regions,
            Self::Bytes => Limit::RegisteredBytes,
            Self::Requests => Limit::Requests,
        }
    }

    fn refusal(self) -> Refusal {
        match self {
            Self::Regions => Refusal::RegionLimit,
            Self::Bytes => Refusal::BytesLimit,
            Self::Requests => Refusal::RequestLimit,
        }
    }
}

/// The resources that one user holds through all its clients, so that opening the device again does
/// not raise its limits.
///
/// # States
///
/// - In use: it has a client or a charge. A charge can outlive its client for a moment.
/// - Idle: it has neither. The next [`Accounts::open`] by any user frees it.
///
/// # Races
///
/// - Charges take no lock. A compare-and-exchange keeps two of them from passing a limit together.
/// - A charge that races with the lowering of a limit may be checked against the old limit.
/// - An idle account cannot come into use while it is being freed: a charge needs a client, and
///   clients are added only under the lock of [`Accounts`].
pub(crate) struct Account {
    user: u32,
    clients: Atomic<u64>,
    used: [Atomic<u64>; 3],
}

impl Account {
    fn is_in_use(&self) -> bool {
        self.clients.load(Relaxed) != 0 || self.used.iter().any(|used| used.load(Relaxed) != 0)
    }
}

/// A client's reference to its user's account.
pub(crate) struct AccountRef(Arc<Account>);

impl AccountRef {
    /// Takes `amount` of a resource, or refuses if the user would then exceed the limit.
    pub(crate) fn charge(&self, resource: Resource, amount: u64) -> Result<Charge, Refusal> {
        let used = &self.0.used[resource as usize];
        let mut before = used.load(Relaxed);
        loop {
            let after = before.checked_add(amount);
            let allowed = after.filter(|&after| after <= resource.limit().get());
            match used.cmpxchg(before, allowed.ok_or(resource.refusal())?, Relaxed) {
                Ok(_) => break,
                Err(now) => before = now,
            }
        }
        Ok(Charge {
            account: self.0.clone(),
            resource,
            amount,
        })
    }
}

impl Drop for AccountRef {
    fn drop(&mut self) {
        self.0.clients.fetch_sub(1, Relaxed);
    }
}

/// An amount of a resource that counts against its limit until this value is dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    resource: Resource,
    amount: u64,
}

impl Drop for Charge {
    fn drop(&mut self) {
        let used = &self.account.used[self.resource as usize];
        used.fetch_sub(self.amount, Relaxed);
    }
}

/// The accounts of all users.
pub(crate) struct Accounts {
    all: Mutex<KVVec<Arc<Account>>>,
}

impl Accounts {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            all: try_mutex!(KVVec::new()),
        })
    }

    /// Finds or makes the account of a user, for a new client.
    pub(crate) fn open(&self, user: u32) -> Result<AccountRef> {
        let mut all = self.all.lock();
        all.retain(|account| account.is_in_use());
        if let Some(account) = all.iter().find(|account| account.user == user) {
            account.clients.add(1, Relaxed);
            return Ok(AccountRef(account.clone()));
        }
        let account = Account {
            user,
            clients: Atomic::new(1),
            used: [0; 3].map(Atomic::new),
        };
        let account = Arc::new(account, gfp()?)?;
        all.push(account.clone(), gfp()?)?;
        Ok(AccountRef(account))
    }
}

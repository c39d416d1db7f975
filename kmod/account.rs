// SPDX-License-Identifier: GPL-2.0

//! What each user holds against the caps.

use kernel::prelude::*;
use kernel::sync::atomic::{Atomic, Relaxed};
use kernel::sync::Arc;

use crate::refusal::Refusal;
use crate::sys::fault::gfp;
use crate::sys::limit::Limit;
use crate::sys::wait::{try_mutex, Mutex};

/// What a user can run out of.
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

/// One user's holdings over all its clients, so that opening the node again gains nothing.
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

/// A client's hold on its user's account.
pub(crate) struct AccountRef(Arc<Account>);

impl AccountRef {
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

/// An amount held against a cap until this is dropped.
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

pub(crate) struct Accounts {
    all: Mutex<KVVec<Arc<Account>>>,
}

impl Accounts {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self {
            all: try_mutex!(KVVec::new()),
        })
    }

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

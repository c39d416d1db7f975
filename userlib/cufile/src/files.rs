//! The files that are registered in a session.

use std::collections::HashMap;
use std::os::fd::RawFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use gpudio::File;
use gpudio::internal::lock;

use crate::status::{Code, Result};
use crate::tokens::{Borrowed, Entry, Token, TokenTable};

pub struct RegisteredFile {
    pub file: File,
    fd: RawFd,
}

/// Running I/O holds a strong reference to its handle, and deregistering waits for those.
pub type Handle = Entry<RegisteredFile>;

#[derive(Default)]
pub struct Files {
    by_token: TokenTable<RegisteredFile>,
    by_fd: Mutex<HashMap<RawFd, Token>>,
}

impl Files {
    #[inline]
    pub fn get(&self, token: Token) -> Result<Borrowed<Handle>> {
        Ok(self.by_token.get(token).ok_or(Code::HandleNotRegistered)?)
    }

    pub fn insert(&self, file: File, fd: RawFd) -> Result<Token> {
        let mut by_fd = lock(&self.by_fd);
        Code::HandleAlreadyRegistered.unless(!by_fd.contains_key(&fd))?;
        let token = self.by_token.insert(RegisteredFile { file, fd })?;
        by_fd.insert(fd, token);
        Ok(token)
    }

    /// Deregisters a file, and returns once nothing uses its descriptor, whose number may soon mean
    /// another file.
    pub fn remove(&self, token: Token) -> Result<()> {
        let mut handle = self
            .by_token
            .remove(token)
            .ok_or(Code::HandleNotRegistered)?;
        lock(&self.by_fd).remove(&handle.fd);
        handle.file.wait_for_stream_writes();
        let mut pause = Duration::from_micros(10);
        while let Err(in_use) = Arc::try_unwrap(handle) {
            handle = in_use;
            std::thread::sleep(pause);
            pause = Duration::from_millis(2).min(pause * 2);
        }
        Ok(())
    }

    pub fn remove_all(&self) {
        let tokens: Vec<_> = lock(&self.by_fd).values().copied().collect();
        for token in tokens {
            // Another thread may have come first.
            let _ = self.remove(token);
        }
    }
}

//! Messages between the library and the lab's server: a line of text, and perhaps a descriptor.
//!
//! | request | reply |
//! |---|---|
//! | `count` | `ok GPUS` |
//! | `open GPU` | `ok PCI_ADDRESS MMAP_OFFSET SIZE`, with a descriptor that maps the BAR |
//! | `available GPU` | `ok BYTES` |
//! | `alloc GPU LEN` | `ok OFFSET` |
//! | `free GPU OFFSET` | `ok` |
//! | `export GPU OUTSIDE_BAR OFFSET LEN [OFFSET LEN]..` | `ok`, with a dma-buf |
//!
//! Any request may get `error TEXT`.

use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;

pub fn socket_path() -> PathBuf {
    std::env::var_os("CUDA_STANDIN_SERVER").map_or("/run/standin/socket".into(), PathBuf::from)
}

#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    fd: libc::c_int,
}

impl Rights {
    fn new(fd: libc::c_int) -> Self {
        let header = libc::cmsghdr {
            cmsg_len: size_of::<libc::cmsghdr>() + size_of::<libc::c_int>(),
            cmsg_level: libc::SOL_SOCKET,
            cmsg_type: libc::SCM_RIGHTS,
        };
        Self { header, fd }
    }
}

/// Hands `system_call` a message over `data`, again after a signal, and gives its byte count.
fn transfer(
    data: &mut [u8],
    rights: Option<&mut Rights>,
    system_call: impl Fn(&mut libc::msghdr) -> isize,
) -> io::Result<usize> {
    let mut part = libc::iovec {
        iov_base: data.as_mut_ptr().cast(),
        iov_len: data.len(),
    };
    // SAFETY: all zeroes is an empty message.
    let mut message: libc::msghdr = unsafe { std::mem::zeroed() };
    message.msg_iov = &mut part;
    message.msg_iovlen = 1;
    if let Some(rights) = rights {
        message.msg_control = std::ptr::from_mut(rights).cast();
        message.msg_controllen = size_of::<Rights>();
    }
    loop {
        match system_call(&mut message) {
            0 => return Err(ErrorKind::UnexpectedEof.into()),
            count @ 1.. => return Ok(count as usize),
            _ if io::Error::last_os_error().kind() == ErrorKind::Interrupted => {}
            _ => return Err(io::Error::last_os_error()),
        }
    }
}

pub fn send(socket: &UnixStream, text: &str, fd: Option<&OwnedFd>) -> io::Result<()> {
    let mut line = format!("{text}\n").into_bytes();
    let mut rights = fd.map(|fd| Rights::new(fd.as_raw_fd()));
    let mut sent = 0;
    while sent < line.len() {
        sent += transfer(&mut line[sent..], rights.take().as_mut(), |message| {
            // SAFETY: the message's buffers outlive the call.
            unsafe { libc::sendmsg(socket.as_raw_fd(), message, libc::MSG_NOSIGNAL) }
        })?;
    }
    Ok(())
}

pub fn receive(socket: &UnixStream) -> io::Result<(String, Option<OwnedFd>)> {
    let (mut line, mut fd) = (Vec::new(), None);
    while line.last() != Some(&b'\n') {
        let (mut data, mut rights) = ([0; 256], Rights::new(-1));
        let count = transfer(&mut data, Some(&mut rights), |message| {
            // SAFETY: the message's buffers outlive the call.
            unsafe { libc::recvmsg(socket.as_raw_fd(), message, libc::MSG_CMSG_CLOEXEC) }
        })?;
        line.extend(&data[..count]);
        if rights.fd >= 0 {
            // SAFETY: the kernel has just made this descriptor for us.
            fd = Some(unsafe { OwnedFd::from_raw_fd(rights.fd) });
        }
    }
    Ok((String::from_utf8_lossy(&line).trim_end().to_owned(), fd))
}

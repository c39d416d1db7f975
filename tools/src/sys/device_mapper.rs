//! Device-mapper's `DM_TABLE_STATUS` ioctl, which returns the table of a device.

use std::fs::File;
use std::io;

use gpudio_host::DeviceNumber;
use linux_raw_sys::ioctl::DM_TABLE_STATUS;
use rustix::ioctl::{Updater, ioctl};

/// This leaves room for a table of several thousand segments.
pub const MAX_REPLY_BYTES: usize = 256 << 10;
const HEADER_BYTES: usize = size_of::<TableStatus>() - MAX_REPLY_BYTES;
const _: () = assert!(HEADER_BYTES == 312, "the size of `struct dm_ioctl`");

const STATUS_TABLE_FLAG: u32 = 1 << 4;
const BUFFER_FULL_FLAG: u32 = 1 << 8;
/// The table of a dm-crypt device holds its key. This flag makes the kernel wipe its own copy.
const SECURE_DATA_FLAG: u32 = 1 << 15;

/// The kernel's `struct dm_ioctl`, with room for the reply behind it.
#[repr(C)]
pub struct TableStatus {
    version: [u32; 3],
    data_size: u32,
    data_start: u32,
    pub target_count: u32,
    open_count: i32,
    flags: u32,
    event_nr: u32,
    padding: u32,
    dev: u64,
    name_and_uuid: [u8; 264],
    reply: [u8; MAX_REPLY_BYTES],
}

impl TableStatus {
    /// Asks for the live table of `device`. `control` is the open `/dev/mapper/control`.
    pub fn read(control: &File, device: DeviceNumber) -> io::Result<Box<TableStatus>> {
        let mut status = Box::new(TableStatus {
            version: [4, 0, 0],
            data_size: size_of::<TableStatus>() as u32,
            data_start: HEADER_BYTES as u32,
            target_count: 0,
            open_count: 0,
            flags: STATUS_TABLE_FLAG | SECURE_DATA_FLAG,
            event_nr: 0,
            padding: 0,
            dev: rustix::fs::makedev(device.major, device.minor),
            name_and_uuid: [0; 264],
            reply: [0; MAX_REPLY_BYTES],
        });
        // SAFETY: the kernel reads and writes at most `data_size` bytes, the size of the argument.
        unsafe { ioctl(control, Updater::<DM_TABLE_STATUS, _>::new(&mut *status)) }?;
        Ok(status)
    }

    /// Whether the table did not fit into [`MAX_REPLY_BYTES`].
    pub fn is_truncated(&self) -> bool {
        self.flags & BUFFER_FULL_FLAG != 0
    }

    /// The bytes of the table's `struct dm_target_spec` records.
    pub fn records(&self) -> Option<&[u8]> {
        let start = (self.data_start as usize).checked_sub(HEADER_BYTES)?;
        self.reply.get(start..)
    }
}

//! cuFile's statistics structs, as of version 1.19. `include/cufile.h` explains the fields.

pub const MAX_GPUS: usize = 16;
pub const SIZE_CLASSES: usize = 32;

/// `CUfileOpCounter_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Calls {
    pub ok: u64,
    pub err: u64,
}

impl Calls {
    pub fn count(&mut self, ok: bool) {
        self.ok += u64::from(ok);
        self.err += u64::from(!ok);
    }
}

/// Fields that come in pairs are arrays, indexed by direction: reads, then writes.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub bytes: [u64; 2],
    pub bytes_per_sec: [u64; 2],
    pub lat_avg_us: [u64; 2],
    pub ops_per_sec: [u64; 2],
    pub lat_sum_us: [u64; 2],
}

/// `CUfileStatsLevel1_t`, without the vectored calls.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Basic {
    pub io_ops: [Calls; 2],
    pub hdl_register_ops: Calls,
    pub hdl_deregister_ops: Calls,
    pub buf_register_ops: Calls,
    pub buf_deregister_ops: Calls,
    pub io: Rates,
    pub batch_submit_ops: Calls,
    pub batch_complete_ops: Calls,
    pub batch_setup_ops: Calls,
    pub batch_cancel_ops: Calls,
    pub batch_destroy_ops: Calls,
    pub batch_enqueued_ops: Calls,
    pub batch_posix_enqueued_ops: Calls,
    pub batch_processed_ops: Calls,
    pub batch_posix_processed_ops: Calls,
    pub batch_nvfs_submit_ops: Calls,
    pub batch_p2p_submit_ops: Calls,
    pub batch_aio_submit_ops: Calls,
    pub batch_iouring_submit_ops: Calls,
    pub batch_mixed_io_submit_ops: Calls,
    pub batch_total_submit_ops: Calls,
    /// Its latencies and operations are those of submits, then of completions.
    pub batch: Rates,
    pub last_batch_bytes: [u64; 2],
}

/// What version 1.19 appended to `CUfileStatsLevel1_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Vectored {
    pub ops: [Calls; 2],
    pub rates: Rates,
}

/// The part of `CUfilePerGpuStats_t` that reads and writes have in common.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct GpuTraffic {
    pub bytes: u64,
    pub bytes_per_sec: u64,
    pub utilization: u64,
    pub duration_us: u64,
    pub total: u64,
    pub p2p: u64,
    pub nvfs: u64,
    pub posix: u64,
    pub unaligned: u64,
    pub dynamically_routed: u64,
}

/// `CUfilePerGpuStats_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct PerGpu {
    pub uuid: [u8; 16],
    pub reads: GpuTraffic,
    pub sparse_regions: u64,
    pub inline_regions: u64,
    pub read_errors: u64,
    pub writes: GpuTraffic,
    pub write_errors: u64,
    pub registrations: u64,
    pub registered: Calls,
    pub deregistrations: u64,
    pub registered_bytes: u64,
}

/// `CUfileStatsLevel3_t`; the lower levels are its beginnings.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Counters {
    pub basic: Basic,
    pub vectored: Vectored,
    pub size_histogram: [[u64; SIZE_CLASSES]; 2],
    pub gpu_count: u32,
    padding: u32,
    pub gpus: [PerGpu; MAX_GPUS],
}

const WORDS: usize = size_of::<Counters>() / 8;

impl Counters {
    pub fn words(&mut self) -> &mut [u64; WORDS] {
        // SAFETY: the struct is aligned to 8 and holds integers only, with no hidden padding.
        unsafe { &mut *(&raw mut *self).cast() }
    }

    /// The struct of one level, with or without the fields for vectored calls.
    pub fn export(&mut self, level: u8, with_vectored: bool) -> Vec<u64> {
        use std::mem::offset_of;
        let vectored = offset_of!(Counters, vectored) / 8..offset_of!(Counters, size_histogram) / 8;
        let end = match level {
            1 => vectored.end,
            2 => offset_of!(Counters, gpu_count) / 8,
            _ => WORDS,
        };
        let mut words = self.words()[..end].to_vec();
        if !with_vectored {
            words.drain(vectored);
        }
        words
    }
}

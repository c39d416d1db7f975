//! The engine, which opens files, registers buffers and runs requests.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

use super::{File, Request};
use crate::cuda::{Gpu, RawStream};
use crate::error::Result;
use crate::file::{Callbacks, OpenFile};
use crate::logging::configure_log;
use crate::peer::Peer;
use crate::plan::Tuning;
use crate::settings::Settings;
use crate::stats::{Snapshot, Transfer, published::process_snapshot};
use crate::submit::{self, QUEUED, batch};
use crate::sys::sync::report_each;

/// Settings and registered buffers. Clones are cheap, and share them.
///
/// Making an engine starts no thread and calls no CUDA function. Threads and pinned memory belong
/// to the process, and grow with the work.
#[derive(Clone, derive_more::Debug)]
#[debug("Engine({settings:?})")]
pub struct Engine {
    settings: Arc<Settings>,
    /// The number of CPUs that the affinity mask and the cgroup's quota allow.
    cpus: usize,
    peer: Arc<Peer>,
}

impl Engine {
    /// An engine with these settings.
    pub fn new(settings: Settings) -> Engine {
        Engine {
            cpus: std::thread::available_parallelism().map_or(1, usize::from),
            peer: Arc::new(Peer::new(&settings)),
            settings: Arc::new(settings),
        }
    }

    /// An engine with the settings of the environment and of `cufile.json`.
    ///
    /// It starts the log file that those name, if any. Messages also go to the program's `tracing`
    /// subscriber; the engine never installs one of its own.
    pub fn from_env() -> Result<Engine> {
        let settings = Settings::load()?.settings;
        configure_log(&settings.log);
        Ok(Engine::new(settings))
    }

    /// The engine's settings.
    pub fn settings(&self) -> &Settings {
        &self.settings
    }

    /// The settings as they apply where no mount has its own.
    pub(super) fn tuning(&self) -> Tuning {
        Tuning::new(&self.settings, self.cpus, None)
    }

    /// The counters of the whole process. [`File::stats`] has those of one file.
    pub fn stats(&self) -> Snapshot {
        process_snapshot()
    }

    /// Opens a file for reading.
    pub fn open(&self, path: impl AsRef<Path>) -> Result<File> {
        self.adopt(std::fs::File::open(path)?)
    }

    /// Creates or empties a file, and opens it for reading and writing.
    pub fn create(&self, path: impl AsRef<Path>) -> Result<File> {
        let mut options = std::fs::File::options();
        options.read(true).write(true).create(true).truncate(true);
        self.adopt(options.open(path)?)
    }

    /// Takes over an open file.
    pub fn adopt(&self, file: impl Into<OwnedFd>) -> Result<File> {
        self.file_for(file.into())
    }

    pub(super) fn file_for(&self, fd: impl AsFd + Send + Sync + 'static) -> Result<File> {
        let peer = Arc::clone(&self.peer);
        let file = OpenFile::new(Box::new(fd), &self.settings, self.cpus, peer)?;
        Ok(File(Arc::new(file)))
    }

    pub(super) fn file_for_callbacks(&self, callbacks: Callbacks) -> File {
        let peer = Arc::clone(&self.peer);
        let file = OpenFile::for_callbacks(callbacks, &self.settings, self.cpus, peer);
        File(Arc::new(file))
    }

    /// Registers a buffer, so that its aligned I/O can take the `direct` route. Returns its GPU.
    ///
    /// Memory of any kind can be registered, and ranges may overlap. Where the module cannot map
    /// the buffer, this still succeeds, and requests name the reason. Deregister before freeing:
    /// until then the GPU keeps the memory, though no request reaches it.
    pub fn register(&self, address: u64, len: u64) -> Result<Option<Gpu>> {
        self.peer.registry.register(address, len)
    }

    /// Ends the registration at `address`. No DMA touches the buffer afterwards, though requests
    /// that are under way may finish by another route.
    pub fn deregister(&self, address: u64) -> Result<()> {
        self.peer.registry.deregister(address)
    }

    /// Ends every registration, as [`deregister`](Self::deregister) does.
    pub fn deregister_all(&self) {
        self.peer.registry.deregister_all();
    }

    /// Runs a request, and waits for it.
    ///
    /// The request is not ordered with any CUDA stream. A read is short only at the end of the
    /// file, and leaves the memory past its count untouched.
    pub fn run(&self, request: Request) -> Result<Transfer> {
        submit::run(request.0)
    }

    /// Runs requests side by side, and waits for all. The results are in the same order.
    pub fn run_all(&self, requests: Vec<Request>) -> Vec<Result<Transfer>> {
        let mut results = Vec::with_capacity(requests.len());
        self.run_all_into(requests, &mut results);
        results
    }

    /// As [`run_all`](Self::run_all), but the results replace the contents of a vector. If that has
    /// the room, a lack of memory for a large batch gives errors, and never aborts the process.
    pub fn run_all_into(&self, requests: Vec<Request>, results: &mut Vec<Result<Transfer>>) {
        batch::run_all(requests.into_iter().map(|request| request.0), results);
    }

    /// Starts requests, and returns. `done` gets each one's index and result, once.
    ///
    /// `done` may be called on any thread, this one included, and must neither block nor run
    /// requests. If it panics, the panic goes no further.
    pub fn submit(
        &self,
        requests: Vec<Request>,
        done: impl Fn(usize, Result<Transfer>) + Send + Sync + 'static,
    ) {
        self.submit_grouped(requests, move |results| report_each(results, &done));
    }

    /// As [`submit`](Self::submit), but `done` gets the requests that finish together in one call.
    /// That is faster for small requests, if `done` takes a lock.
    pub fn submit_grouped(
        &self,
        requests: Vec<Request>,
        done: impl Fn(Vec<(usize, Result<Transfer>)>) + Send + Sync + 'static,
    ) {
        let ops = requests.into_iter().map(|request| request.0);
        batch::submit(ops, Arc::new(done));
    }

    /// Waits for the requests that this process has queued on a stream so far, and not for later
    /// work there. The stream may have been destroyed since. If its context has been destroyed or
    /// has faulted, the requests that have not started are dropped.
    pub fn wait_for_stream(&self, stream: RawStream) {
        QUEUED.get().wait_for_stream(stream);
    }
}

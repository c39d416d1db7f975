//! Which cuFile the calling code was built for.
//!
//! Version 1.19 added `cuFileReadv` and, with it, fields in the middle of the statistics, whose
//! functions kept their names. A program or library that holds the new function's name anywhere
//! has seen the longer structs: as an import, as a string for `dlsym`, or as the note that our
//! header leaves. One that does not may be older, and must get the shorter ones.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::Mutex;

use gpudio::internal::{PerProcess, lock};

const NEW_NAME: &[u8] = b"cuFileReadv";
const STATISTICS: &[u8] = b"cuFileGetStatsL";
/// This is more than the frames between a public function and this module, even without inlining.
const FRAMES: usize = 32;
/// Imports and notes come first in an object, and a framework's later gigabytes are kernels.
const MAX_SEARCHED: usize = 16 << 20;

/// An object's address and path, and a name that was looked for in it.
type Search = (usize, CString, &'static [u8]);

/// Whether each search has found its name.
static SEARCHES: PerProcess<Mutex<BTreeMap<Search, bool>>> = PerProcess::new();

/// A program or shared library in this process, while the loader keeps it mapped.
struct Object<'a> {
    base: usize,
    path: &'a CStr,
    /// The segments with its code and constants. The names of its imports lie in the first.
    segments: Vec<&'a [u8]>,
}

impl Object<'_> {
    fn holds(&self, address: usize) -> bool {
        let holds = |segment: &&[u8]| address.wrapping_sub(segment.as_ptr().addr()) < segment.len();
        self.segments.iter().any(holds)
    }

    fn has_name(&self, name: &'static [u8], segments: usize) -> bool {
        let search = |bytes: &&[u8]| {
            memchr::memmem::find(&bytes[..bytes.len().min(MAX_SEARCHED)], name).is_some()
        };
        let mut known = lock(SEARCHES.get());
        *(known.entry((self.base, self.path.to_owned(), name)))
            .or_insert_with(|| self.segments.iter().take(segments).any(search))
    }

    /// Whether the object was built for cuFile 1.19 or later.
    fn is_new(&self) -> bool {
        self.has_name(NEW_NAME, usize::MAX)
    }
}

/// Whether the code that has called us was built for cuFile 1.19 or later.
pub fn knows_vectored_calls() -> bool {
    let mut frames = [std::ptr::null_mut(); FRAMES];
    // SAFETY: the array has the stated length.
    let depth = unsafe { libc::backtrace(frames.as_mut_ptr(), FRAMES as c_int) };
    let own = knows_vectored_calls as fn() -> bool as usize;
    let is_own = |address: &usize| any_object(&|one| one.holds(own) && one.holds(*address));
    // A sanitizer's wrapper of `backtrace` comes before our own frames.
    let frames = frames[..depth as usize].iter().map(|frame| frame.addr());
    let mut from_own = frames.skip_while(|address| !is_own(address));
    let caller = from_own.find(|address| !is_own(address));
    // A tail call leaves no frame, so an older library could be the true caller.
    caller.is_some_and(|caller| any_object(&|one| one.holds(caller) && one.is_new()))
        && !any_object(&|one| one.has_name(STATISTICS, 1) && !one.is_new())
}

type Test<'a> = &'a dyn Fn(&Object) -> bool;

/// Whether any loaded program or library passes the test.
fn any_object(test: Test) -> bool {
    unsafe extern "C" fn visit(
        info: *mut libc::dl_phdr_info,
        _: usize,
        test: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader describes an object, with a name and its headers, and `test` is the
        // argument below.
        let (info, path, headers, test) = unsafe {
            let info = &*info;
            let headers = std::slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            let test = *test.cast::<Test>();
            (info, CStr::from_ptr(info.dlpi_name), headers, test)
        };
        let constant = headers.iter().filter(|header| {
            let access = header.p_flags & (libc::PF_R | libc::PF_W);
            (header.p_type, access) == (libc::PT_LOAD, libc::PF_R)
        });
        let segments = constant.map(|header| {
            let start = info.dlpi_addr.wrapping_add(header.p_vaddr) as *const u8;
            // SAFETY: the segment is readable and never written, and the loader unmaps nothing
            // during this call.
            unsafe { std::slice::from_raw_parts(start, header.p_filesz as usize) }
        });
        c_int::from(test(&Object {
            base: info.dlpi_addr as usize,
            path,
            segments: segments.collect(),
        }))
    }

    // SAFETY: `visit` takes this argument, which outlives the call and is only read.
    unsafe { libc::dl_iterate_phdr(Some(visit), (&raw const test).cast_mut().cast()) != 0 }
}

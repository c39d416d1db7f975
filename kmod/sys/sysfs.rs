// SPDX-License-Identifier: GPL-2.0

//! The module's own directories and files in sysfs. Closures supply the files' contents.

use core::fmt::{self, Display};
use core::ptr::{null_mut, NonNull};

use kernel::error::{from_result, to_result};
use kernel::page::PAGE_SIZE;
use kernel::prelude::*;
use kernel::types::Opaque;

use super::bindings;
use super::fault::{self, gfp};
use super::text::{Cursor, Name};

/// A directory in sysfs. It exists as long as this value, or anything in the directory, does.
///
/// # Invariants
///
/// This value owns a reference to a kobject made by `kobject_create_and_add`.
pub(crate) struct Dir(NonNull<bindings::kobject>);

// SAFETY: kobjects are reference-counted, and sysfs does its own locking.
unsafe impl Send for Dir {}
// SAFETY: the reason given for `Send` holds for shared references too.
unsafe impl Sync for Dir {}

impl Dir {
    /// Makes `/sys/kernel/NAME`.
    pub(crate) fn top(name: &str) -> Result<Self> {
        Self::create(name, null_mut())
    }

    pub(crate) fn dir(&self, name: impl Display) -> Result<Self> {
        Self::create(name, self.0.as_ptr())
    }

    fn create(name: impl Display, parent: *mut bindings::kobject) -> Result<Self> {
        fault::step()?;
        let name: Name = Name::new(name)?;
        // SAFETY: both callers pass null or a live kobject, and the name is copied.
        let raw = unsafe { bindings::gpudio_kobject_create(name.as_ptr(), parent) };
        NonNull::new(raw).map(Self).ok_or(ENOMEM)
    }

    /// Makes a file that anyone may read. It holds what `show` returns, and a newline.
    pub(crate) fn read_only<V: Display>(
        &self,
        name: impl Display,
        show: impl Fn() -> V + Send + Sync + 'static,
    ) -> Result<Attribute> {
        self.attribute(name, 0o444, show, |_| Err(EACCES))
    }

    /// Makes a file that root may write. `store` gets the text without surrounding white space.
    pub(crate) fn write_only(
        &self,
        name: impl Display,
        store: impl Fn(&str) -> Result + Send + Sync + 'static,
    ) -> Result<Attribute> {
        self.attribute(name, 0o200, || "", store)
    }

    /// Makes a file that holds a number, which anyone may read and root may write.
    pub(crate) fn number(
        &self,
        name: impl Display,
        get: impl Fn() -> u64 + Send + Sync + 'static,
        set: impl Fn(u64) + Send + Sync + 'static,
    ) -> Result<Attribute> {
        let store = move |text: &str| text.parse().map(&set).map_err(|_| EINVAL);
        self.attribute(name, 0o644, get, store)
    }

    fn attribute<V: Display>(
        &self,
        name: impl Display,
        mode: u16,
        show: impl Fn() -> V + Send + Sync + 'static,
        store: impl Fn(&str) -> Result + Send + Sync + 'static,
    ) -> Result<Attribute> {
        let show = move |page: &mut dyn fmt::Write| writeln!(page, "{}", show());
        let inner = Inner {
            raw: Opaque::zeroed(),
            name: Name::new(name)?,
            dir: self.clone(),
            show: KBox::new(show, gfp()?)?,
            store: KBox::new(store, gfp()?)?,
        };
        let inner = KBox::pin(inner, gfp()?)?;
        let (dir, raw, name) = (self.0.as_ptr(), inner.raw.get(), inner.name.as_ptr());
        // SAFETY: nothing else sees the attribute yet. It and its name are pinned, and
        // `Attribute::drop` removes the file before they are freed.
        to_result(unsafe {
            bindings::gpudio_attribute_add(
                dir,
                raw,
                name,
                mode,
                Some(Inner::show),
                Some(Inner::store),
            )
        })?;
        Ok(Attribute(inner))
    }
}

impl Clone for Dir {
    fn clone(&self) -> Self {
        // SAFETY: we own a reference.
        unsafe { bindings::gpudio_kobject_get(self.0.as_ptr()) };
        Self(self.0)
    }
}

impl Drop for Dir {
    fn drop(&mut self) {
        // SAFETY: we own a reference.
        unsafe { bindings::gpudio_kobject_put(self.0.as_ptr()) }
    }
}

type Show = dyn Fn(&mut dyn fmt::Write) -> fmt::Result + Send + Sync;
type Store = dyn Fn(&str) -> Result + Send + Sync;

#[repr(C)]
struct Inner {
    /// This field comes first, so that a callback can cast its address to that of the whole.
    raw: Opaque<bindings::gpudio_attribute>,
    name: Name,
    dir: Dir,
    show: KBox<Show>,
    store: KBox<Store>,
}

impl Inner {
    /// # Safety
    ///
    /// Only sysfs may call this, for the attribute of an `Inner`.
    unsafe extern "C" fn show(
        attribute: *mut bindings::gpudio_attribute,
        page: *mut c_char,
    ) -> c_int {
        // SAFETY: removing the file waits for this call, and sysfs lends it a zeroed page.
        let (this, buffer) = unsafe {
            let page = core::slice::from_raw_parts_mut(page, PAGE_SIZE - 1);
            (&*attribute.cast::<Self>(), page)
        };
        let mut cursor = Cursor { buffer, len: 0 };
        from_result(|| {
            (this.show)(&mut cursor).map_err(|_| EFBIG)?;
            Ok(cursor.len as c_int)
        })
    }

    /// # Safety
    ///
    /// The requirements are those of `show`.
    unsafe extern "C" fn store(
        attribute: *mut bindings::gpudio_attribute,
        text: *const c_char,
        len: usize,
    ) -> c_int {
        // SAFETY: removing the file waits for this call, and sysfs lends it `len` bytes, at
        // most a page.
        let (this, bytes) = unsafe {
            let bytes = core::slice::from_raw_parts(text, len);
            (&*attribute.cast::<Self>(), bytes)
        };
        from_result(|| {
            let text = core::str::from_utf8(bytes).map_err(|_| EINVAL)?;
            (this.store)(text.trim_ascii())?;
            Ok(len as c_int)
        })
    }
}

/// A file in sysfs. Its closures may run in several tasks at once. Dropping it removes the file and
/// waits for those calls, so the task that drops it must hold no lock that they take.
pub(crate) struct Attribute(Pin<KBox<Inner>>);

// SAFETY: the file may be removed from any task, and the closures are `Send`.
unsafe impl Send for Attribute {}
// SAFETY: the type has no methods that take `&self`.
unsafe impl Sync for Attribute {}

impl Drop for Attribute {
    fn drop(&mut self) {
        let (dir, raw) = (self.0.dir.0.as_ptr(), self.0.raw.get());
        // SAFETY: the file was created in this directory.
        unsafe { bindings::gpudio_attribute_remove(dir, raw) }
    }
}

/// A set of sysfs files that are removed together.
#[derive(Default)]
pub(crate) struct Files(KVec<Attribute>);

impl Files {
    pub(crate) fn keep(&mut self, file: Result<Attribute>) -> Result {
        Ok(self.0.push(file?, gfp()?)?)
    }
}

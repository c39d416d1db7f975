//! The fix for a reason, made to fit this host.

use std::path::Path;

use gpudio::Reason;

use crate::host::machine::Machine;
use crate::host::sysroot::Node;
use crate::output::{listed, shown};

/// The library's fix, unless it asks for a module that this kernel cannot run.
pub fn fix(reason: Reason) -> String {
    let missing = || Machine::read(&Node::live()).missing_options();
    match (reason == Reason::ModuleNotLoaded).then(missing).flatten() {
        Some(missing) if !missing.is_empty() => format!(
            "boot a kernel that can run it; this one was built without {}",
            listed(missing)
        ),
        _ => reason.fix().into(),
    }
}

/// The same, with the user's path in its command.
pub fn fix_for(reason: Reason, path: &Path) -> String {
    fix(reason).replace(" PATH`", &format!(" {}`", shown(path).quoted()))
}

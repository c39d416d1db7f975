//! Progress bars. They go to standard error, and only when that is a terminal.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A bar that counts bytes.
pub fn bytes(total: u64, label: &str) -> ProgressBar {
    bar(total, label, "{msg} {wide_bar} {bytes}/{total_bytes} {eta}")
}

/// A bar that counts anything else.
pub fn steps(total: u64, label: &str) -> ProgressBar {
    bar(total, label, "{msg} {wide_bar} {percent}% {eta}")
}

fn bar(total: u64, label: &str, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).expect("the templates above are valid");
    ProgressBar::new(total)
        .with_style(style)
        .with_message(label.to_owned())
        .with_finish(ProgressFinish::AndClear)
}

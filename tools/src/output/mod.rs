//! What the command prints: text for people, JSON for programs.

mod escape;
pub mod progress;
pub mod routes;
pub mod table;
pub mod units;

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;

use anstream::AutoStream;
use anstyle::{AnsiColor, Style};
use anyhow::{Context, Result};
use serde::Serialize;
use unicode_width::UnicodeWidthStr;

pub use escape::{Shown, printable, shown};

/// Prose is wrapped at this column, so that output pastes well into a report.
const WIDTH: usize = 100;

/// The result of a command, in both of its forms.
pub trait Report: Serialize {
    fn render(&self, page: &mut Page);
}

/// The form that the user asked for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    Text,
    Json,
}

impl Format {
    /// Prints a report on standard output.
    pub fn print(self, report: &impl Report) -> Result<()> {
        print(&self.render(report)?)
    }

    /// A report as text with colour codes, or as one line of JSON.
    pub fn render(self, report: &impl Report) -> Result<String> {
        match self {
            Format::Json => Ok(escape::json(&serde_json::to_string(report)?) + "\n"),
            Format::Text => {
                let mut page = Page::default();
                report.render(&mut page);
                Ok(page.0)
            }
        }
    }
}

/// Writes to standard output, without the colours unless that is a terminal.
///
/// The text goes out in one write, or `| grep -q` could end us with SIGPIPE after its match.
pub fn print(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    let mut filtered = AutoStream::new(Vec::new(), AutoStream::choice(&out));
    filtered.write_all(text.as_bytes())?;
    out.write_all(&filtered.into_inner())
        .and_then(|()| out.flush())
        .context("cannot write to standard output")
}

/// Writes to standard error. A failure is ignored, since there is nowhere to report it.
pub fn eprint(text: &str) {
    let _ = anstream::stderr().write_all(text.as_bytes());
}

/// Writes a note on standard error, unless that is the same pipe or file as standard output. A
/// script that parses gdsio's or gdscheck's lines after `2>&1` must not get it.
pub fn note(text: &str) {
    let identity = |stream| rustix::fs::fstat(stream).map(|file| (file.st_dev, file.st_ino));
    let (out, err) = (io::stdout(), io::stderr());
    if err.is_terminal() || identity(out.as_fd()) != identity(err.as_fd()) {
        eprint(text);
    }
}

pub fn warn(message: impl Display) {
    let message = printable(&message.to_string());
    eprint(&format!("gpudio: {} {message}\n", caution("warning:")));
}

/// The text of a report, built line by line.
#[derive(Default)]
pub struct Page(String);

impl Page {
    pub fn into_text(self) -> String {
        self.0
    }

    pub fn line(&mut self, text: impl Display) {
        self.0 += text.to_string().trim_end();
        self.0.push('\n');
    }

    /// Adds an empty line, unless the page is empty or already ends with one.
    pub fn gap(&mut self) {
        if !self.0.is_empty() && !self.0.ends_with("\n\n") {
            self.0.push('\n');
        }
    }

    pub fn heading(&mut self, text: impl Display) {
        self.gap();
        self.line(strong(text));
    }

    /// Adds `lead` and then `text`, wrapped with a hanging indent as wide as `lead`.
    pub fn hanging(&mut self, lead: &str, text: &str) {
        let indent = width(lead);
        let mut line = lead.to_owned();
        let mut in_command = false;
        // A `command` stays on one line, so that it can be copied.
        for word in text.split(|c| {
            in_command ^= c == '`';
            c == ' ' && !in_command
        }) {
            if width(&line) > indent {
                if width(&line) + 1 + width(word) > WIDTH {
                    self.line(&line);
                    line = " ".repeat(indent);
                } else {
                    line.push(' ');
                }
            }
            line += word;
        }
        self.line(line);
    }

    pub fn table(&mut self, indent: usize, table: &table::Table) {
        for line in table.lines() {
            self.line(format_args!("{:indent$}{line}", ""));
        }
    }
}

/// The terminal columns that text takes. Colour codes take none, and East Asian characters two.
fn width(text: &str) -> usize {
    anstream::adapter::strip_str(text)
        .map(UnicodeWidthStr::width)
        .sum()
}

fn paint(style: Style, text: impl Display) -> String {
    format!("{style}{text}{style:#}")
}

pub fn strong(text: impl Display) -> String {
    paint(Style::new().bold(), text)
}

pub fn good(text: impl Display) -> String {
    paint(AnsiColor::Green.on_default(), text)
}

pub fn caution(text: impl Display) -> String {
    paint(AnsiColor::Yellow.on_default(), text)
}

pub fn bad(text: impl Display) -> String {
    paint(AnsiColor::Red.on_default().bold(), text)
}

/// Items separated by commas.
pub fn listed<T: Display>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    items.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wrapping_keeps_commands_whole() {
        let mut page = Page::default();
        page.hanging("fix: ", &format!("{} `gpudio load` now", "x".repeat(86)));
        assert!(page.0.ends_with("x\n     `gpudio load` now\n"));
    }
}

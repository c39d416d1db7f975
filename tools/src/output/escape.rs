//! Keeps names from outside as text, for a terminal, for JSON and for a shell.
//!
//! All output passes a filter that strips colour codes. The filter would also swallow whatever
//! follows a stray escape character in a name. So every name must be escaped here first, in every
//! format.

use std::fmt::{self, Display};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use serde::{Serialize, Serializer};

/// Whether a character shows as itself. Controls, bidirectional marks, line separators and
/// invisible characters do not.
fn is_visible(c: char) -> bool {
    if c.is_ascii() {
        return !c.is_ascii_control();
    }
    // The standard library shows its Unicode table only through `escape_debug`. The letter in
    // front keeps it from escaping combining marks, which many scripts need.
    String::from_iter(['a', c]).escape_debug().count() == 2
}

fn replace_invisible(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut safe = String::with_capacity(text.len());
    for c in text.chars() {
        if is_visible(c) {
            safe.push(c);
        } else {
            safe += &escape(c);
        }
    }
    safe
}

/// Escapes untrusted text into one line that cannot control a terminal. Applying it twice changes
/// nothing.
pub fn printable(text: &str) -> String {
    replace_invisible(text, |c| c.escape_default().to_string())
}

/// Rewrites compact JSON so that every invisible character is a `\u` escape. The meaning stays.
pub(super) fn json(compact: &str) -> String {
    replace_invisible(compact, |c| {
        let mut units = [0; 2];
        let escape = |unit: &u16| format!("\\u{unit:04x}");
        c.encode_utf16(&mut units).iter().map(escape).collect()
    })
}

/// A path in a report. Bytes that are not UTF-8 become `\xNN` in text, and U+FFFD in JSON.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shown(PathBuf);

/// Wraps a path so that it is safe to print.
pub fn shown(path: impl AsRef<Path>) -> Shown {
    Shown(path.as_ref().to_owned())
}

impl Shown {
    /// The path as one word of a shell command, which gives the program exactly these bytes.
    pub fn quoted(&self) -> String {
        let bytes = self.0.as_os_str().as_bytes();
        // A path with a leading dash would be taken for a flag.
        let prefix = if bytes.starts_with(b"-") { "./" } else { "" };
        let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-+:@".contains(byte);
        // Advice marks a command with backticks, so the command itself must hold none.
        let may_be_literal = |text: &&str| text.chars().all(|c| is_visible(c) && c != '`');
        match self.0.to_str().filter(may_be_literal) {
            Some(text) if !text.is_empty() && bytes.iter().all(is_plain) => {
                format!("{prefix}{text}")
            }
            Some(text) => format!("'{prefix}{}'", text.replace('\'', r"'\''")),
            None => {
                let escape = |byte: &u8| {
                    if is_plain(byte) {
                        char::from(*byte).to_string()
                    } else {
                        format!("\\{byte:03o}")
                    }
                };
                format!("$'{prefix}{}'", String::from_iter(bytes.iter().map(escape)))
            }
        }
    }
}

impl Display for Shown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let chunks = self.0.as_os_str().as_bytes().utf8_chunks();
        let text = chunks.map(|chunk| {
            format!(
                "{}{}",
                printable(chunk.valid()),
                chunk.invalid().escape_ascii()
            )
        });
        f.pad(&text.collect::<String>())
    }
}

impl Serialize for Shown {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.0.to_string_lossy())
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::OsStr;
    use std::process::Command;

    use super::*;

    #[test]
    fn only_what_cannot_be_seen_is_escaped() {
        let name = OsStr::from_bytes(b"a\x1b[2J\n\x7f\xc2\x9b\xe2\x80\xae\xef\xbf\xbf\xff");
        let expected = r"a\u{1b}[2J\n\u{7f}\u{9b}\u{202e}\u{ffff}\xff";
        assert_eq!(shown(name).to_string(), expected);
        for text in [expected, "模型 e\u{301} हिन्दी \"it's\" 🙂"] {
            assert_eq!(printable(text), text);
        }
    }

    #[test]
    fn json_keeps_its_meaning() {
        let text = "\\\u{7f}\"\u{9b}\u{202e}\u{e0001}\n";
        let escaped = json(&serde_json::to_string(text).unwrap());
        assert!(escaped.bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(serde_json::from_str::<String>(&escaped).unwrap(), text);
    }

    #[test]
    fn a_shell_gives_back_every_byte_of_a_quoted_path() {
        let names: Vec<[u8; 3]> = (1..=255).map(|byte| [b'a', byte, b'7']).collect();
        let words = names
            .iter()
            .map(|name| shown(OsStr::from_bytes(name)).quoted());
        let script = format!(r"printf '%s\0' {}", Vec::from_iter(words).join(" "));
        let printed = Command::new("bash").args(["-c", &script]).output().unwrap();
        assert_eq!(printed.stdout, [names.join(&0), vec![0]].concat());
        assert_eq!(shown("/mnt/nvme").quoted(), "/mnt/nvme");
        assert_eq!(shown("--all").quoted(), "./--all");
    }
}

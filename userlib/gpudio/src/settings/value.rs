//! The types of settings, and how their values are read from text.

use std::fmt;

use gpudio_host::text::parse_flag;
use serde::Serialize;

const UNITS: [(&str, u32); 4] = [("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)];

/// The type and range of a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// True or false.
    Flag,
    /// A whole number between two bounds, both included.
    Count(u64, u64),
    /// Bytes between two bounds, both included; the text may carry a unit.
    Size(u64, u64),
    /// A [`Kind::Size`] in whole pages of 4 KiB.
    Pages(u64, u64),
    /// One of the listed words, in upper or lower case.
    Choice(&'static [&'static str]),
    /// Any text.
    Text,
    /// A list of texts.
    Texts,
    /// A list of whole numbers.
    Counts,
}

/// The value of a setting.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(untagged)]
#[non_exhaustive]
pub enum Value {
    /// The value of a [`Kind::Flag`].
    Flag(bool),
    /// The value of a [`Kind::Count`].
    Count(u64),
    /// The value of a [`Kind::Size`] or [`Kind::Pages`], in bytes.
    Size(u64),
    /// The value of a [`Kind::Text`] or [`Kind::Choice`].
    Text(String),
    /// The value of a [`Kind::Texts`].
    Texts(Vec<String>),
    /// The value of a [`Kind::Counts`].
    Counts(Vec<u64>),
}

impl Kind {
    /// Reads a value; the items of a list are separated by commas.
    pub fn parse(self, text: &str) -> Result<Value, String> {
        let word = text.trim();
        let value = match self {
            Kind::Flag => parse_flag(word).map(Value::Flag),
            Kind::Count(min, max) => parse_count(word)
                .filter(|count| (min..=max).contains(count))
                .map(Value::Count),
            Kind::Size(min, max) => parse_size(word)
                .filter(|size| (min..=max).contains(size))
                .map(Value::Size),
            Kind::Pages(min, max) => parse_size(word)
                .filter(|size| (min..=max).contains(size) && size % 4096 == 0)
                .map(Value::Size),
            Kind::Choice(choices) => choices
                .iter()
                .find(|choice| choice.eq_ignore_ascii_case(&word.replace('_', "-")))
                .map(|&choice| Value::Text(choice.to_owned())),
            Kind::Text => Some(Value::Text(text.to_owned())),
            Kind::Texts | Kind::Counts => return self.parse_list(text.split(',')),
        };
        value.ok_or_else(|| self.mismatch(text))
    }

    pub(super) fn parse_list<'a>(
        self,
        items: impl Iterator<Item = &'a str>,
    ) -> Result<Value, String> {
        let items = items.map(str::trim).filter(|item| !item.is_empty());
        match self {
            Kind::Texts => Ok(Value::Texts(items.map(str::to_owned).collect())),
            Kind::Counts => items
                .map(|item| parse_count(item).ok_or_else(|| self.mismatch(item)))
                .collect::<Result<_, _>>()
                .map(Value::Counts),
            _ => Err(format!("expected {self}, found a list")),
        }
    }

    fn mismatch(self, found: &str) -> String {
        let shown: String = found.chars().take(60).collect();
        format!("expected {self}, found {shown:?}")
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let size = Value::Size;
        match *self {
            Kind::Flag => f.write_str("true or false"),
            Kind::Count(0, u64::MAX) => f.write_str("a whole number"),
            Kind::Count(min, u64::MAX) => write!(f, "a whole number from {min}"),
            Kind::Count(min, max) => write!(f, "a whole number from {min} to {max}"),
            Kind::Size(0, u64::MAX) => f.write_str("a size such as 64MiB"),
            Kind::Size(min, u64::MAX) => write!(f, "a size from {}", size(min)),
            Kind::Size(min, max) => write!(f, "a size from {} to {}", size(min), size(max)),
            Kind::Pages(min, max) => write!(f, "{} in steps of 4KiB", Kind::Size(min, max)),
            Kind::Choice(choices) => write!(f, "one of {}", choices.join(", ")),
            Kind::Text => f.write_str("text"),
            Kind::Texts => f.write_str("a list of names"),
            Kind::Counts => f.write_str("a list of whole numbers"),
        }
    }
}

impl Value {
    /// Whether this is a flag that is set.
    pub fn flag(&self) -> bool {
        *self == Value::Flag(true)
    }

    /// The count or size; 0 for other values.
    pub fn number(&self) -> u64 {
        match self {
            Value::Count(number) | Value::Size(number) => *number,
            _ => 0,
        }
    }

    /// The text; empty for other values.
    pub fn text(&self) -> &str {
        match self {
            Value::Text(text) => text,
            _ => "",
        }
    }

    /// The list of texts; empty for other values.
    pub fn texts(&self) -> &[String] {
        match self {
            Value::Texts(texts) => texts,
            _ => &[],
        }
    }

    /// The list of numbers; empty for other values.
    pub fn counts(&self) -> &[u64] {
        match self {
            Value::Counts(counts) => counts,
            _ => &[],
        }
    }
}

/// Prints a value in a form that [`Kind::parse`] reads back.
impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = match self {
            Value::Flag(flag) => flag.to_string(),
            Value::Count(count) => count.to_string(),
            Value::Size(size) => UNITS
                .iter()
                .find(|(_, shift)| *size != 0 && size.trailing_zeros() >= *shift)
                .map_or(size.to_string(), |(unit, shift)| {
                    format!("{}{unit}", size >> shift)
                }),
            Value::Text(text) => text.clone(),
            Value::Texts(texts) => texts.join(", "),
            Value::Counts(counts) => {
                let texts: Vec<_> = counts.iter().map(u64::to_string).collect();
                texts.join(", ")
            }
        };
        f.pad(&text)
    }
}

fn parse_size(word: &str) -> Option<u64> {
    gpudio_host::size::parse(word)?.try_into().ok()
}

/// A count is written like a size without a unit.
fn parse_count(word: &str) -> Option<u64> {
    parse_size(word).filter(|_| !word.ends_with(char::is_alphabetic))
}

//! One thing that `gpudio check` found, and how much it matters.

use std::fmt::Display;

use serde::Serialize;

use crate::output::{Page, bad, caution, good};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Ok,
    /// The finding is worth knowing, but costs nothing by itself.
    Note,
    Unknown,
    /// I/O works, but is slower than it could be.
    Slower,
    /// Peer-to-peer I/O is possible, once a command has been run.
    Todo,
    /// Peer-to-peer I/O is impossible as things are. The host routes work.
    NoDirect,
    /// No GPU I/O works.
    Broken,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    /// A stable name for the condition.
    pub id: &'static str,
    pub level: Level,
    pub text: String,
    pub fix: Option<String>,
}

impl Level {
    /// A finding of this level, without a fix.
    pub fn says(self, id: &'static str, text: impl Display) -> Finding {
        Finding {
            id,
            level: self,
            text: text.to_string(),
            fix: None,
        }
    }

    fn label(self) -> String {
        let (paint, word): (fn(String) -> String, _) = match self {
            Level::Ok => (good, "ok"),
            Level::Note => (String::from, "note"),
            Level::Unknown => (String::from, "unknown"),
            Level::Slower => (caution, "slower"),
            Level::Todo => (caution, "to do"),
            Level::NoDirect => (bad, "no direct"),
            Level::Broken => (bad, "broken"),
        };
        paint(format!("  {word:<11}"))
    }
}

impl Finding {
    pub fn fix(self, fix: impl Display) -> Finding {
        Finding {
            fix: Some(fix.to_string()),
            ..self
        }
    }

    pub fn render(&self, page: &mut Page) {
        page.hanging(&self.level.label(), &self.text);
        if let Some(fix) = &self.fix {
            page.hanging(&format!("{:13}fix: ", ""), fix);
        }
    }
}

/// Joins the names of things that have the same description, in the order of first appearance.
pub fn grouped<T: PartialEq>(items: impl Iterator<Item = (String, T)>) -> Vec<(String, T)> {
    let mut groups: Vec<(String, T)> = Vec::new();
    for (name, description) in items {
        match groups.iter_mut().find(|(_, own)| *own == description) {
            Some((names, _)) => *names += &format!(", {name}"),
            None => groups.push((name, description)),
        }
    }
    groups
}

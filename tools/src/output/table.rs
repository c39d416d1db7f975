//! Columns of text that line up.

use super::{strong, width};

/// Rows of cells. A heading that starts with `>` aligns its column to the right.
pub struct Table {
    right: Vec<bool>,
    rows: Vec<Vec<String>>,
}

impl Table {
    pub fn new<S: AsRef<str>>(headings: impl IntoIterator<Item = S>) -> Table {
        let (right, headings) = headings
            .into_iter()
            .map(|heading| {
                let heading = heading.as_ref();
                let text = heading.strip_prefix('>');
                (text.is_some(), strong(text.unwrap_or(heading)))
            })
            .unzip();
        Table {
            right,
            rows: vec![headings],
        }
    }

    /// A table without headings.
    pub fn plain() -> Table {
        Table {
            right: Vec::new(),
            rows: Vec::new(),
        }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().collect());
    }

    pub(super) fn lines(&self) -> Vec<String> {
        let mut widths = Vec::new();
        for row in &self.rows {
            widths.resize(widths.len().max(row.len()), 0);
            for (widest, cell) in widths.iter_mut().zip(row) {
                *widest = width(cell).max(*widest);
            }
        }
        let cell = |(column, text): (usize, &String)| {
            let padding = " ".repeat(widths[column] - width(text));
            if self.right.get(column) == Some(&true) {
                format!("{padding}{text}")
            } else {
                format!("{text}{padding}")
            }
        };
        let line = |row: &Vec<String>| row.iter().enumerate().map(cell).collect::<Vec<_>>();
        self.rows.iter().map(|row| line(row).join("  ")).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wide_and_combining_characters_line_up() {
        let mut table = Table::plain();
        for name in ["模型", "e\u{301}", "abc"] {
            table.row([name.into(), "|".into()]);
        }
        assert_eq!(table.lines(), ["模型  |", "e\u{301}     |", "abc   |"]);
    }
}

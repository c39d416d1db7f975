//! A settings file as text and as a tree, in the forms that people and their editors save.

use std::fs::OpenOptions;
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use jsonc_parser::ast::{Object, Value as Json};
use jsonc_parser::errors::ParseError;
use jsonc_parser::tokens::Token;
use jsonc_parser::{Scanner, parse_to_ast};

use super::SettingsError;

const MAX_BYTES: u64 = 1 << 20;
const MAX_DEPTH: usize = 32;
pub(super) const BOM: char = '\u{feff}';

/// The bytes of a settings file, or `None` if there is no such file.
pub(super) fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    // A named pipe with no writer must not hang the caller.
    let opened = OpenOptions::new()
        .read(true)
        .custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY)
        .open(path);
    let file = match opened {
        Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
            return Ok(None);
        }
        other => other?,
    };
    let mut bytes = Vec::new();
    file.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_BYTES {
        return Err(io::Error::other("the file may hold at most 1 MiB"));
    }
    Ok(Some(bytes))
}

pub(super) fn unreadable(path: &Path, error: &io::Error) -> SettingsError {
    SettingsError::in_file(path, None, format!("cannot read the settings: {error}"))
}

/// The text of one settings file.
pub(super) struct Document<'a> {
    pub path: &'a Path,
    text: String,
    line_starts: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn new(path: &'a Path, bytes: &[u8]) -> Self {
        let text = decode(bytes)
            .trim_start_matches(BOM)
            .trim_end_matches(['\0', '\u{1a}'])
            .replace("\r\n", "\n")
            .replace('\r', "\n");
        let breaks = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = [0].into_iter().chain(breaks).collect();
        Document {
            path,
            text,
            line_starts,
        }
    }

    /// The line, from 1, of a byte position.
    pub fn line(&self, position: usize) -> usize {
        self.line_starts.partition_point(|&start| start <= position)
    }

    pub fn error(&self, position: usize, cause: impl std::fmt::Display) -> SettingsError {
        SettingsError::in_file(self.path, Some(self.line(position)), cause)
    }

    /// The outermost object, or `None` for a file with nothing but comments.
    pub fn root(&self) -> Result<Option<Object<'_>>, SettingsError> {
        self.check_depth()?;
        let parsed = parse_to_ast(&self.text, &Default::default(), &Default::default());
        match parsed.map_err(|error| self.syntax_error(&error))?.value {
            None => Ok(None),
            Some(Json::Object(root)) => Ok(Some(root)),
            Some(_) => Err(self.error(0, "the settings must be one object, in { and }")),
        }
    }

    /// The parser recurses, and its caller's stack may be small.
    fn check_depth(&self) -> Result<(), SettingsError> {
        let mut scanner = Scanner::new(&self.text);
        let mut depth = 0usize;
        while let Some(token) = scanner.scan().map_err(|error| self.syntax_error(&error))? {
            match token {
                Token::OpenBrace | Token::OpenBracket => depth += 1,
                Token::CloseBrace | Token::CloseBracket => depth = depth.saturating_sub(1),
                _ => {}
            }
            if depth > MAX_DEPTH {
                let cause = format!("settings may nest at most {MAX_DEPTH} deep");
                return Err(self.error(scanner.token_start(), cause));
            }
        }
        Ok(())
    }

    fn syntax_error(&self, error: &ParseError) -> SettingsError {
        let position = error.range().start;
        let rest = self.text.get(position..).unwrap_or_default();
        let near: String = rest.chars().take_while(|&c| c != '\n').take(30).collect();
        self.error(position, format!("not JSON: {} at {near:?}", error.kind()))
    }
}

/// UTF-8, UTF-16 as Windows saves it, or else Latin-1.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = bytes.chunks_exact(2).map(|b| unit([b[0], b[1]])).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, ..] | [1..=0x7f, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=0x7f, ..] => utf16(u16::from_be_bytes),
        _ => String::from_utf8(bytes.to_vec())
            .unwrap_or_else(|_| bytes.iter().copied().map(char::from).collect()),
    }
}

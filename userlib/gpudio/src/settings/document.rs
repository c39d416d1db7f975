//! Reads a settings file and parses it as JSON with comments, keeping track of line numbers.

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
const NOT_UTF8: &str = "the file is not UTF-8, nor UTF-16 with a byte order mark: save it as UTF-8";

/// The bytes of a settings file, or `None` if there is no such file.
pub(super) fn read(path: &Path) -> io::Result<Option<Vec<u8>>> {
    // With `O_NONBLOCK`, a named pipe that has no writer cannot hang the caller.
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
    path: &'a Path,
    text: String,
    /// Whether some bytes could not be decoded, and stand in `text` as U+FFFD.
    is_malformed: bool,
    /// The offset in `text` at which each line starts.
    line_starts: Vec<usize>,
}

impl<'a> Document<'a> {
    pub fn new(path: &'a Path, bytes: &[u8]) -> Self {
        let (text, is_malformed) = gpudio_host::text::decode(bytes);
        // A crash can leave zeros at the end of a file, and DOS editors put a Ctrl-Z there. In
        // UTF-16, one such byte is half a character, and so becomes U+FFFD.
        let text = text
            .trim_end_matches(['\0', '\u{1a}', '\u{fffd}'])
            .to_owned();
        let breaks = text.match_indices('\n').map(|(at, _)| at + 1);
        let line_starts = [0].into_iter().chain(breaks).collect();
        Document {
            path,
            text,
            is_malformed,
            line_starts,
        }
    }

    /// An error that names the file, and the line of `position`.
    pub fn error(&self, position: usize, cause: impl std::fmt::Display) -> SettingsError {
        let line = self.line_starts.partition_point(|&start| start <= position);
        SettingsError::in_file(self.path, Some(line), cause)
    }

    /// Fails if this part of the text has bytes that could not be decoded. Left unchecked, a
    /// damaged name on the deny list would match nothing.
    pub fn check_encoding(&self, part: &str) -> Result<(), &'static str> {
        if self.is_malformed && part.contains(char::REPLACEMENT_CHARACTER) {
            return Err(NOT_UTF8);
        }
        Ok(())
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

    /// Refuses deep nesting, because the parser recurses and the calling thread's stack may be
    /// small.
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
        // UTF-16 without a byte order mark decodes as text that is full of zeros.
        if near.contains('\0') || self.check_encoding(&near).is_err() {
            return self.error(position, NOT_UTF8);
        }
        self.error(position, format!("not JSON: {} at {near:?}", error.kind()))
    }
}

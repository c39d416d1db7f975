//! Reads the text of a file that a person has written.

/// Decodes UTF-8, or UTF-16 if a byte order mark says so, and ends every line with `\n`.
///
/// Also returns whether any bytes were malformed. Those become U+FFFD, which does no harm in a
/// comment. The caller should refuse a name or a value that holds one.
pub fn decode(bytes: &[u8]) -> (String, bool) {
    let (text, _, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    // Some tools put a second byte order mark in front of the first.
    let text = text.trim_start_matches('\u{feff}');
    (text.replace("\r\n", "\n").replace('\r', "\n"), is_malformed)
}

/// Parses true/false, 1/0, yes/no or on/off, in upper or lower case.
pub fn parse_flag(word: &str) -> Option<bool> {
    match word.to_ascii_lowercase().as_str() {
        "true" | "1" | "yes" | "on" => Some(true),
        "false" | "0" | "no" | "off" => Some(false),
        _ => None,
    }
}

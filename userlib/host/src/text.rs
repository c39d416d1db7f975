//! Turns the bytes of a file that a person has saved into text.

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

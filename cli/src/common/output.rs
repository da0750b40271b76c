//! Formatting that the reports share.

use std::io::{self, Write};

pub fn write_json_line(mut output: impl Write, value: &impl serde::Serialize) -> io::Result<()> {
    output.write_all((serde_json::to_string(value)? + "\n").as_bytes())
}

/// Blanks the control characters in text that may have come from a peer.
pub fn printable(text: &str) -> String {
    text.replace(char::is_control, " ")
}

//! Output of the commands: tables, JSON, CSV, units, and the escaping of strings from the target.

mod escape;
mod limits;
pub mod parse;
mod table;
mod units;

pub use attach_tui::format::format_share;
pub use escape::{escape_for_spreadsheet, escape_for_terminal, shorten_name};
pub use limits::{explain_write_error, find_limit_advice};
pub use table::{Align, Table};
pub use units::{format_bytes, format_call_count, format_count, format_duration};

use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;
use std::io::{self, BufWriter, Write};
use std::os::fd::AsFd;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    Table,
    Json,
    Csv,
}

/// Buffered standard output. Flush it, so that a failed write is noticed.
pub fn stdout() -> impl Write {
    BufWriter::with_capacity(64 << 10, StandardOutput)
}

struct StandardOutput;

impl Write for StandardOutput {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        write_blocking(io::stdout(), bytes)
            .map_err(|error| io::Error::new(error.kind(), format!("cannot write to standard output: {error}")))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// One write, which waits even if the process that shares `file` has made it non-blocking.
pub fn write_blocking(file: impl AsFd, bytes: &[u8]) -> io::Result<usize> {
    loop {
        match nix::unistd::write(&file, bytes) {
            Err(Errno::EAGAIN) => _ = poll(&mut [PollFd::new(file.as_fd(), PollFlags::POLLOUT)], PollTimeout::NONE),
            result => return result.map_err(|errno| explain_write_error(errno.into())),
        }
    }
}

/// Writes `value` as indented JSON that is also safe to print on a terminal.
pub fn write_json(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_string_pretty(value)?;
    // JSON itself escapes only the controls below U+0020. The others can occur only inside strings.
    let mut written_length = 0;
    let is_control =
        |character: char| matches!(escape_for_terminal(character.encode_utf8(&mut [0; 4])), std::borrow::Cow::Owned(_));
    for (offset, character) in json.char_indices().filter(|&(_, character)| character > '~' && is_control(character)) {
        write!(out, "{}\\u{:04x}", &json[written_length..offset], u32::from(character))?;
        written_length = offset + character.len_utf8();
    }
    writeln!(out, "{}", &json[written_length..])
}

/// Prints a diagnostic on standard error, which may be closed. It is escaped, since it may quote the target.
#[macro_export]
macro_rules! print_message {
    ($($message:tt)*) => {{
        use std::io::Write as _;
        for line in format!($($message)*).lines() {
            let line = format!("attach: {}\n", $crate::output::escape_for_terminal(line));
            let _ = std::io::stderr().write_all(line.as_bytes());
        }
    }};
}

#[cfg(test)]
mod tests {
    #[test]
    fn json_escapes_every_control_and_round_trips() {
        let name = "a\u{1b}[2J\u{9b}\u{202e}é";
        let mut out = Vec::new();
        super::write_json(&mut out, &name).unwrap();
        assert_eq!(str::from_utf8(&out).unwrap(), "\"a\\u001b[2J\\u009b\\u202eé\"\n");
        assert_eq!(serde_json::from_slice::<String>(&out).unwrap(), name);
    }
}

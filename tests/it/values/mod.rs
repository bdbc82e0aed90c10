//! `-a` shows a true value or a marker, whatever the compiler, language, calling convention and debug format.

mod debug_formats;
mod differential;
mod generator;
mod languages;
mod types;

use crate::support::*;
use std::path::Path;

/// Runs `executable` with `-a pattern`, and returns the replay.
fn replay_command(executable: &Path, pattern: &str) -> String {
    let directory = tempfile::tempdir().unwrap();
    let trace = directory.path().join("out.trace");
    let trace = trace.to_str().unwrap();
    attach(["-f", pattern, "-a", pattern, "--dump", trace, "--", executable.to_str().unwrap()]);
    attach(["replay", "--no-fold", trace])
}

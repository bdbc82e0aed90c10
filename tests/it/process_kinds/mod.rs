//! Processes that are started, loaded or built in ways that an attach must allow for.

mod during_exec;
mod exec_methods;
mod initializers;
mod moved_text;
mod sanitizers;

use crate::support::*;
use std::ffi::OsStr;
use std::process::Command;
use tempfile::{NamedTempFile, TempPath};

/// Starts `attach OPTIONS --dump FILE -- COMMAND`, where `attach` has no arguments yet.
fn spawn_traced(mut attach: Command, options: &[&str], command: &[impl AsRef<OsStr>]) -> (Child, TempPath) {
    let trace_file = NamedTempFile::new().unwrap().into_temp_path();
    attach.args(options).arg("--dump").arg(&trace_file).arg("--").args(command);
    (Child::spawn(attach), trace_file)
}

#[track_caller]
fn trace_to_end(options: &[&str], command: &[impl AsRef<OsStr>]) -> Report {
    let (mut controller, trace_file) = spawn_traced(Command::new(ATTACH), options, command);
    controller.wait_for_success();
    Report::load(&trace_file)
}

/// For a build of `early_initializers`. musl ignores `.preinit_array`.
#[track_caller]
pub fn assert_early_initializers_are_timed(program: &Program, is_glibc: bool) {
    initializers::assert_initializers_are_timed(&trace_to_end(&["-f", "t_*"], &[build_path(program)]), is_glibc.into());
}

fn build_path(program: &Program) -> String {
    eprintln!("{program:?}");
    program.build().into_os_string().into_string().unwrap()
}

#[track_caller]
fn assert_timed_exactly(report: &Report, name: &str, expected_calls: u64) {
    let function = report.find_function(name).unwrap_or_else(|| panic!("{name} is missing from {report:?}"));
    assert_eq!(
        (function.calls, function.timed_calls, function.calls_exact),
        (expected_calls, expected_calls, true),
        "{name}"
    );
}

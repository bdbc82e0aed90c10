//! Builds and runs the programs in `testprogs/`, and runs `attach` as a user's script would. Every helper panics with
//! the observed output if its expectation fails.

mod child;
mod code;
mod outcomes;
mod program;
mod recording;
mod report;
mod shell;
mod soak;
mod target;

pub use child::{Capability, Child, create_command_without, prepare_command};
pub use code::CodeSnapshot;
pub use nix::sys::signal::Signal;
pub use outcomes::{
    RACE_ATTACH_COUNT, REATTACH_COUNT, assert_attach_fails, assert_attach_succeeds, assert_traced_exactly,
};
pub use program::Program;
pub use recording::{Recording, trace_one_round};
pub use report::{Edge, Function, Report};
pub use shell::Shell;
pub use soak::{Termination, run_soak_test};
pub use target::{Round, Target};

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output};
use std::time::{Duration, Instant};
use std::{env, thread};

pub const ATTACH: &str = env!("CARGO_BIN_EXE_attach");

/// An operation that takes longer is considered hung. The value is generous because tests run concurrently.
pub const HANG_TIMEOUT: Duration = Duration::from_secs(60);

/// The directory into which the script `.ci/install-NAME` installs its files.
pub fn get_cache_directory(name: &str) -> PathBuf {
    let default_directory = || env::home_dir().expect("the user has a home directory").join(".cache");
    env::var_os("XDG_CACHE_HOME").map_or_else(default_directory, PathBuf::from).join("attach-tests").join(name)
}

/// Runs `attach` to completion, regardless of its exit status.
pub fn run_attach<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> Output {
    Command::new(ATTACH).args(arguments).output().expect("attach starts")
}

/// Runs a command that must succeed, and returns its output.
#[track_caller]
pub fn attach<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> String {
    let output = run_attach(arguments);
    assert!(output.status.success(), "attach: {}: {}", output.status, String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).expect("the output is text")
}

/// Runs a command that must fail with status 1, and returns its message.
#[track_caller]
pub fn attach_expecting_failure<S: AsRef<OsStr>>(arguments: impl IntoIterator<Item = S>) -> String {
    let output = run_attach(arguments);
    let message = String::from_utf8_lossy(&output.stderr).into_owned();
    assert_eq!(output.status.code(), Some(1), "stderr of attach: {message}");
    message
}

#[track_caller]
pub fn assert_contains_all(text: &str, words: &[&str]) {
    for word in words {
        assert!(text.contains(word), "{word:?} is missing from: {text}");
    }
}

/// Polls `condition`, for state changes that have no notification.
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + HANG_TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out waiting until {description}");
        thread::sleep(Duration::from_millis(1));
    }
}

/// A field of `/proc/ID/status`, or `None` if that process or thread does not exist.
pub fn read_status_field(id: u32, name: &str) -> Option<String> {
    let status = std::fs::read(format!("/proc/{id}/status")).ok()?;
    let status = String::from_utf8_lossy(&status);
    status.lines().find_map(|line| Some(line.strip_prefix(name)?.strip_prefix(':')?.trim().to_owned()))
}

/// A size field of `/proc/PID/status`, in KiB.
pub fn read_status_kib(pid: u32, field: &str) -> u64 {
    read_status_field(pid, field).unwrap().trim_end_matches(" kB").parse().unwrap()
}

pub fn list_children(parent: u32) -> Vec<u32> {
    let children = attach_injector::process::children::list_children(nix::unistd::Pid::from_raw(parent as i32));
    children.into_iter().map(|child| child.as_raw() as u32).collect()
}

pub fn find_first_child(parent: u32) -> Option<u32> {
    list_children(parent).first().copied()
}

/// Whether a process has exited, even if it has not been reaped.
pub fn has_exited(pid: u32) -> bool {
    read_status_field(pid, "State").is_none_or(|state| state.starts_with(['Z', 'X']))
}

#[track_caller]
pub fn send_signal(pid: u32, signal: Signal) {
    nix::sys::signal::kill(nix::unistd::Pid::from_raw(pid as i32), signal).expect("the process exists");
}

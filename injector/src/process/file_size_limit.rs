//! `RLIMIT_FSIZE`, which also applies to the memfds that hold the agent and its buffers.

use super::Pid;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use std::{fs, io};

/// Raises the ptrace server's own limit as far as it may. The server writes no other file, and starts no program.
pub fn raise_file_size_limit() {
    let _ = setrlimit(Resource::RLIMIT_FSIZE, RLIM_INFINITY, RLIM_INFINITY).or_else(|_| {
        getrlimit(Resource::RLIMIT_FSIZE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_FSIZE, hard, hard))
    });
}

/// The soft limit of `pid`, in bytes. A process that exceeds it gets SIGXFSZ.
pub fn read_file_size_limit(pid: Pid) -> io::Result<u64> {
    let limits = fs::read_to_string(format!("/proc/{pid}/limits"))?;
    match limits.lines().find_map(|line| line.strip_prefix("Max file size")?.split_whitespace().next()) {
        Some("unlimited") => Ok(RLIM_INFINITY),
        limit => limit.and_then(|limit| limit.parse().ok()).ok_or_else(|| io::ErrorKind::InvalidData.into()),
    }
}

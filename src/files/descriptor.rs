//! Paths that name a descriptor, such as `-`, `/dev/stdout` and `/dev/fd/3`.
//!
//! Opening such a path again would lose the descriptor's offset and `O_APPEND`, and fails for a socket or for another
//! user's pipe. So the descriptor is duplicated.

use nix::errno::Errno;
use std::fs::{self, File};
use std::io;
use std::os::fd::{FromRawFd, RawFd};
use std::path::{Path, PathBuf};

/// The kernel's limit.
const MAX_SYMBOLIC_LINKS: usize = 40;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Direction {
    Input,
    Output,
}

/// The directory in `/proc` and the number of the descriptor to which `path` leads.
fn find_descriptor_link(path: &Path) -> Option<(PathBuf, RawFd)> {
    let mut path = std::path::absolute(path).ok()?;
    for _ in 0..MAX_SYMBOLIC_LINKS {
        let directory = path.parent()?.canonicalize().ok()?;
        if directory.starts_with("/proc") && directory.ends_with("fd") {
            return Some((directory, path.file_name()?.to_str()?.parse().ok()?));
        }
        path = directory.join(fs::read_link(&path).ok()?);
    }
    None
}

#[allow(unsafe_code)]
fn duplicate_inherited(descriptor: RawFd, direction: Direction) -> io::Result<File> {
    // SAFETY: these commands take only integers, and fail if `descriptor` is not open.
    let run_command = |command| Errno::result(unsafe { libc::fcntl(descriptor, command, 0) });
    // Every descriptor that we have opened ourselves has `FD_CLOEXEC`, and none that was inherited does.
    if run_command(libc::F_GETFD).ok().is_none_or(|flags| flags & libc::FD_CLOEXEC != 0) {
        return Err(io::Error::other(format!("descriptor {descriptor} is not open")));
    }
    let (wrong_mode, purpose) = match direction {
        Direction::Input => (libc::O_WRONLY, "reading"),
        Direction::Output => (libc::O_RDONLY, "writing"),
    };
    if run_command(libc::F_GETFL)? & libc::O_ACCMODE == wrong_mode {
        return Err(io::Error::other(format!("descriptor {descriptor} is not open for {purpose}")));
    }
    let duplicate = run_command(libc::F_DUPFD_CLOEXEC)?;
    // SAFETY: the kernel has just made this descriptor, and nothing else has it.
    Ok(unsafe { File::from_raw_fd(duplicate) })
}

/// `None` if `path` names no descriptor. An output that is another process's descriptor is appended to.
pub fn open_descriptor(path: &Path, direction: Direction) -> io::Result<Option<File>> {
    let is_output = direction == Direction::Output;
    if path == "-" {
        let descriptor = if is_output { libc::STDOUT_FILENO } else { libc::STDIN_FILENO };
        return duplicate_inherited(descriptor, direction).map(Some);
    }
    match find_descriptor_link(path) {
        None => Ok(None),
        Some((directory, descriptor)) if directory.starts_with(fs::canonicalize("/proc/self")?) => {
            duplicate_inherited(descriptor, direction).map(Some)
        }
        Some(_) => File::options().read(!is_output).append(is_output).open(path).map(Some),
    }
}

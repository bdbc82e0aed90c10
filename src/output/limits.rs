//! Names the limit behind an error of the operating system, and the next step.

use super::format_bytes;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit};
use std::io::{self, ErrorKind};

fn read_soft_limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).ok().map(|(soft, _)| soft).filter(|&limit| limit != RLIM_INFINITY)
}

/// Adds the cause and the next step to the `error` of a write that has hit a limit. Its kind stays the same.
pub fn explain_write_error(error: io::Error) -> io::Error {
    let advice = match (error.kind(), read_soft_limit(Resource::RLIMIT_FSIZE)) {
        // It has been explained already.
        _ if error.raw_os_error().is_none() => return error,
        (ErrorKind::FileTooLarge, Some(limit_bytes)) => {
            &format!("the file size limit (`ulimit -f`) is {}, so raise that", format_bytes(limit_bytes))
        }
        (ErrorKind::FileTooLarge, None) => "the file system allows no larger file, so write to another",
        (ErrorKind::StorageFull, _) => "the file system is full, so free some space or write to another",
        (ErrorKind::QuotaExceeded, _) => {
            "your disk quota is used up, so free some space or write to another file system"
        }
        _ => return error,
    };
    io::Error::new(error.kind(), format!("{error}; {advice}"))
}

/// The advice for a limit on descriptors, threads or memory that `message` reports. It takes text, since these errors
/// arise anywhere, and arrive from the ptrace server and from panics as strings.
pub fn find_limit_advice(message: &str) -> Option<String> {
    let is_reported = |&errno: &i32| {
        let error = io::Error::from_raw_os_error(errno);
        message.contains(&error.to_string()) || message.contains(&format!("{error:?}"))
    };
    let errno = [libc::EMFILE, libc::ENFILE, libc::EAGAIN, libc::ENOMEM].into_iter().find(is_reported)?;
    let describe_count = |option, resource| match read_soft_limit(resource) {
        Some(limit) => format!("`ulimit {option}` (now {limit})"),
        None => format!("`ulimit {option}`"),
    };
    let memory_limits: Vec<_> = [("-v", Resource::RLIMIT_AS), ("-d", Resource::RLIMIT_DATA)]
        .into_iter()
        .filter_map(|(option, resource)| {
            Some(format!("`ulimit {option}` (now {})", format_bytes(read_soft_limit(resource)?)))
        })
        .collect();
    let memory_limits = memory_limits.join(" and ");
    Some(match errno {
        libc::EMFILE => {
            format!("the limit on open files is reached; raise {}", describe_count("-n", Resource::RLIMIT_NOFILE))
        }
        libc::ENFILE => "the system has reached its limit on open files; raise the sysctl fs.file-max".to_owned(),
        libc::ENOMEM if memory_limits.is_empty() => {
            "free some memory, or raise the limit of attach's cgroup".to_owned()
        }
        libc::ENOMEM => format!("the limit on memory is reached; raise {memory_limits}"),
        _ => format!(
            "cannot start another thread or process; raise {}, or the cgroup's pids.max{}{memory_limits}",
            describe_count("-u", Resource::RLIMIT_NPROC),
            if memory_limits.is_empty() { "" } else { ", or for the thread's stack " },
        ),
    })
}

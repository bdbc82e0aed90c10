//! Following a process through `execve` or `execveat`, and holding its new program until it is patched.

use super::event_loop::Server;
use crate::address::TargetAddr;
use crate::arch::Registers;
use crate::ids::ProcessId;
use crate::inject::StartingProcess;
use crate::process::Pid;
use crate::process::memory::Memory;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

const SET_USER_OR_GROUP_ID: u32 = 0o6000;
/// The directories that depend on who looks them up, each with its equivalent in `/proc/TID`.
const CALLER_DIRECTORIES: [(&str, &str); 3] = [("/proc/self", ""), ("/proc/thread-self", ""), ("/dev/fd", "fd")];

impl Server {
    /// `starting` is a thread that has reported from a hook, shortly before its system call.
    pub(super) fn follow_exec(&mut self, mut starting: StartingProcess, parent: ProcessId) {
        let Ok(Some(registers)) = starting.run_to_exec_call() else { return };
        if !may_follow_exec(starting.get_thread(), &registers) {
            return;
        }
        let starting = starting.with_selection(&self.context.options.selection);
        let Ok(Some(started)) = starting.run_to_entry(false, &mut self.context.files) else { return };
        let pid = started.thread.id();
        // The previous program has ended, and must release its lock.
        for previous in self.processes.iter_mut().filter(|traced| traced.process().pid == pid) {
            previous.detect_end(&self.context);
        }
        self.ignored_children.remove(&pid);
        self.attach_child(pid, parent);
        self.report_skipped_initializers(&started);
    }
}

/// Under an ordinary user's ptrace, a program would silently run without the privileges of its file.
fn may_follow_exec(thread: Pid, registers: &Registers) -> bool {
    if nix::unistd::geteuid().is_root() {
        return true;
    }
    let (directory, path) = match (registers.system_call_number(), registers.system_call_arguments()) {
        (libc::SYS_execveat, [directory, path, ..]) => (directory as i32, path),
        (_, [path, ..]) => (libc::AT_FDCWD, path),
    };
    let Ok(memory) = Memory::open(thread) else { return false };
    let bytes = memory.read_up_to(TargetAddr(path), libc::PATH_MAX as usize);
    let path = OsStr::from_bytes(bytes.split(|&byte| byte == 0).next().unwrap_or_default());
    let file = resolve_path(thread, directory, Path::new(path));
    let has_capabilities = xattr::get_deref(&file, "security.capability").is_ok_and(|value| value.is_some());
    file.metadata().is_ok_and(|metadata| !has_capabilities && metadata.mode() & SET_USER_OR_GROUP_ID == 0)
}

/// The path by which we reach the file that `thread` knows as `path`, relative to its descriptor `directory`.
fn resolve_path(thread: Pid, directory: i32, path: &Path) -> PathBuf {
    let base = PathBuf::from(format!("/proc/{thread}"));
    let mut prefixes = CALLER_DIRECTORIES.into_iter().chain([("/", "root")]);
    match prefixes.find_map(|(prefix, entry)| Some(base.join(entry).join(path.strip_prefix(prefix).ok()?))) {
        Some(absolute) => absolute,
        None if directory == libc::AT_FDCWD => base.join("cwd").join(path),
        None if path.as_os_str().is_empty() => base.join(format!("fd/{directory}")),
        None => base.join(format!("fd/{directory}")).join(path),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn path_is_resolved_as_the_thread_sees_it() {
        let cases = [
            (libc::AT_FDCWD, "/bin/su", "/proc/7/root/bin/su"),
            (libc::AT_FDCWD, "su", "/proc/7/cwd/su"),
            (libc::AT_FDCWD, "/proc/self/exe", "/proc/7/exe"),
            (libc::AT_FDCWD, "/dev/fd/3", "/proc/7/fd/3"),
            (3, "", "/proc/7/fd/3"),
            (3, "su", "/proc/7/fd/3/su"),
            (3, "/bin/su", "/proc/7/root/bin/su"),
        ];
        for (directory, path, expected) in cases {
            assert_eq!(resolve_path(Pid::from_raw(7), directory, Path::new(path)).as_os_str(), expected);
        }
    }
}

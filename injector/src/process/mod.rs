//! Access to a live process through procfs and ptrace.

pub mod access;
pub mod activity;
pub mod blocked_call;
pub mod children;
mod descriptor;
pub mod file_size_limit;
pub mod inherited_filter;
pub mod maps;
pub mod memory;
pub mod memory_limit;
pub mod partial_io;
pub mod ptrace;
pub mod resume_points;
pub mod safepoints;
pub mod schedstat;
pub mod scheduling;
pub mod seccomp;
pub mod seize_lock;
pub mod selinux;
mod signal_frames;
pub mod status;
pub mod thread_group;
pub mod tracee;

use nix::sched::{CpuSet, sched_getaffinity};
use nix::time::{ClockId, clock_gettime};
pub use nix::unistd::Pid;
use std::path::PathBuf;
use std::time::Duration;
use std::{fs, io};

/// The threads of a process, the main one first.
pub fn list_threads(pid: Pid) -> io::Result<Vec<Pid>> {
    list_numeric_entries(&format!("/proc/{pid}/task"))
}

/// The threads of `pid`, excluding kernel workers.
pub fn list_user_threads(pid: Pid) -> io::Result<Vec<Pid>> {
    let mut threads = list_threads(pid)?;
    threads.retain(|&thread| !is_kernel_worker(pid, thread));
    Ok(threads)
}

/// Whether `thread` is a kernel worker of the process, for io_uring or vhost. It has no user-mode state, and recent
/// kernels refuse to ptrace it.
pub fn is_kernel_worker(pid: Pid, thread: Pid) -> bool {
    has_worker_flags(pid, thread) && status::Status::read(thread).is_ok_and(|status| status.blocks_all_signals())
}

/// Older kernels use these flags for other purposes, but a worker also blocks every signal that can be blocked.
pub fn has_worker_flags(pid: Pid, thread: Pid) -> bool {
    const FLAGS_FIELD: usize = 9;
    const PF_IO_WORKER: u64 = 0x10;
    const PF_USER_WORKER: u64 = 0x4000;
    thread != pid
        && read_thread_stat_field(pid, thread, FLAGS_FIELD)
            .is_some_and(|flags| flags & (PF_IO_WORKER | PF_USER_WORKER) != 0)
}

/// All processes that are visible in `/proc`.
pub fn list_processes() -> Vec<Pid> {
    list_numeric_entries("/proc").unwrap_or_default()
}

fn list_numeric_entries(directory: &str) -> io::Result<Vec<Pid>> {
    let entries = fs::read_dir(directory)?;
    Ok(entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok()).map(Pid::from_raw).collect())
}

/// A field of `/proc/PID/stat`, by its number in proc(5).
pub fn read_stat_field(pid: Pid, number: usize) -> Option<u64> {
    parse_stat_field(&format!("/proc/{pid}/stat"), number)
}

/// As [`read_stat_field`], but times are those of `thread` alone.
pub fn read_thread_stat_field(pid: Pid, thread: Pid, number: usize) -> Option<u64> {
    parse_stat_field(&format!("/proc/{pid}/task/{thread}/stat"), number)
}

fn parse_stat_field(path: &str, number: usize) -> Option<u64> {
    const FIRST_AFTER_NAME: usize = 3;
    let stat = fs::read(path).ok()?;
    String::from_utf8_lossy(&stat).rsplit_once(')')?.1.split_whitespace().nth(number - FIRST_AFTER_NAME)?.parse().ok()
}

pub fn read_command_line(pid: Pid) -> Vec<String> {
    let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    let words = command.split(|&byte| byte == 0).filter(|word| !word.is_empty());
    words.map(|word| String::from_utf8_lossy(word).into_owned()).collect()
}

/// Raises the tracer's own limit, because each traced process needs several descriptors.
pub fn raise_descriptor_limit() {
    use nix::sys::resource::{Resource, getrlimit, setrlimit};
    let _ = getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard));
}

/// The total of all threads, including exited ones. The time of a running thread lags by up to a scheduler tick.
pub fn get_cpu_time(pid: Pid) -> Option<Duration> {
    ClockId::pid_cpu_clock_id(pid).and_then(clock_gettime).ok().map(Duration::from)
}

/// How many CPUs a thread may run on.
pub fn count_allowed_cpus(thread: Pid) -> usize {
    let count = |cpus: CpuSet| (0..CpuSet::count()).filter(|&cpu| cpus.is_set(cpu) == Ok(true)).count();
    sched_getaffinity(thread).map_or(CpuSet::count(), count).max(1)
}

pub fn get_process_age(pid: Pid) -> Duration {
    const START_TIME_FIELD: usize = 22;
    let started = Duration::from_millis(10 * read_stat_field(pid, START_TIME_FIELD).unwrap_or(0));
    clock_gettime(ClockId::CLOCK_BOOTTIME).map_or(Duration::MAX, |now| Duration::from(now).saturating_sub(started))
}

/// The `/proc` directory of a thread that still has an address space, since the main thread may have exited.
pub fn find_proc_directory(pid: Pid) -> io::Result<PathBuf> {
    let get_directory = |thread: Pid| PathBuf::from(format!("/proc/{thread}"));
    let has_exited = |directory: &PathBuf| {
        fs::read_link(directory.join("exe")).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    };
    if !has_exited(&get_directory(pid)) {
        return Ok(get_directory(pid));
    }
    list_threads(pid)?
        .into_iter()
        .map(get_directory)
        .find(|directory| !has_exited(directory))
        .ok_or(io::ErrorKind::NotFound.into())
}

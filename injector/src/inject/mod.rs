//! Loading the agent into a process, and making remote calls there.

mod agent;
mod buffers;
mod c_runtime;
mod code_cave;
mod counter_pages;
mod hold_stub;
mod image;
mod initializers;
mod load;
mod remote_call;
mod safe_point;
mod sandbox;
mod start;
mod transfer_code;
mod unwinders;

pub use agent::Agent;
pub(crate) use agent::field;
pub use buffers::Buffers;
pub use c_runtime::CRuntime;
pub use code_cave::CodeCave;
pub use counter_pages::DirectCounterPlan;
pub use image::Image;
pub use load::{Loaded, load};
pub use remote_call::{
    RemoteThread, SleepingThread, check_all_threads_asleep, get_poll_interval, stop_if_harmless, with_wait_policy,
};
pub use sandbox::Sandbox;
pub use start::{StartedProcess, StartingProcess};
pub use transfer_code::register_transfer_code_locator;
pub use unwinders::has_unknown_unwinder;

use crate::modules::MappedModule;
use crate::process::Pid;
use crate::process::access::AttachError;
use crate::process::memory::Memory;
use nix::errno::Errno;
use std::io;

/// A process, with a snapshot of its module list.
#[derive(Clone, Copy)]
pub struct Target<'a> {
    pub pid: Pid,
    pub memory: &'a Memory,
    pub modules: &'a [MappedModule],
}

#[derive(Debug, thiserror::Error)]
pub enum InjectError {
    #[error(transparent)]
    Refused(#[from] AttachError),
    #[error(
        "thread {0} is in seccomp's strict mode, where reading the clock would kill it; \
         `attach stacks` still works on this process"
    )]
    StrictSeccomp(Pid),
    #[error(
        "thread {0} runs under a seccomp filter that could kill it for our system calls, and we can neither read nor \
         suspend the filter; run attach with CAP_SYS_ADMIN (sudo), and outside any seccomp sandbox of its own"
    )]
    UnknownSeccomp(Pid),
    #[error(
        "thread {0} runs under a seccomp filter that could kill it for our system calls, and before Linux 5.9 we cannot \
         tell whether that is the filter that attach runs under; run attach outside the container, with sudo"
    )]
    UncomparableSeccomp(Pid),
    #[error(
        "thread {0} has Syscall User Dispatch enabled, which would turn our system calls into SIGSYS, and no other \
         thread is free of it; `attach stacks` still works on this process"
    )]
    SyscallUserDispatch(Pid),
    #[error("the process has disabled its access to the CPU's clock (PR_SET_TSC); `attach stacks` still works on it")]
    ClockForbidden,
    #[error(
        "thread {0} has no thread control block of glibc or musl, so probes could not tell threads apart; \
         `attach stacks` still works on this process"
    )]
    UnknownThreads(Pid),
    #[error("the process's code has no unused bytes for our remote calls; `attach stacks` still works on it")]
    NoCodeCave,
    #[error("no thread of the process can be stopped: all are in uninterruptible sleep; see `attach stacks`")]
    NoThread,
    #[error("{0}; try again when the process is active, or use `attach stacks`")]
    AllThreadsAsleep(SleepingThread),
    #[error("{call} failed inside the process: {}; {}", .errno.desc(), suggest_remedy(*.errno))]
    SystemCall { call: &'static str, errno: Errno },
    #[error(
        "thread {0} is blocked in our remote call, on a lock that another thread holds, and resumes once it gets \
         it; see `attach stacks`"
    )]
    Stuck(Pid),
    #[error(
        "thread {0} faulted during our remote call; its registers were restored, but the call may have left a \
         lock held, so restart the process if it hangs, and please report this"
    )]
    Faulted(Pid),
    #[error(
        "the buffers are an in-memory file of up to 64 MiB, which exceeds the file size limit (`ulimit -f`) of both \
         attach and the process ({} KiB); raise either limit, or use --sample-only",
        .limit_bytes / 1024
    )]
    FileSizeLimit { limit_bytes: u64 },
    #[error("the kernel does not trust the TSC, and the process has no vDSO to read another clock from")]
    NoClock,
    #[error("{0}")]
    Io(#[from] io::Error),
}

impl From<Errno> for InjectError {
    fn from(errno: Errno) -> Self {
        Self::Io(errno.into())
    }
}

fn suggest_remedy(errno: Errno) -> &'static str {
    match errno {
        Errno::ENOMEM | Errno::EAGAIN => "raise its limits on memory or threads (see `prlimit`)",
        Errno::EMFILE | Errno::ENFILE => "raise its limit on open files (see `prlimit`)",
        Errno::EINVAL | Errno::ENOSYS => "attach needs Linux 5.10 or later",
        Errno::EACCES => "look for an SELinux or AppArmor denial in the audit log, such as of `execmem`",
        _ => "look for a sandbox or security policy that forbids it",
    }
}

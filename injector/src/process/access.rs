//! Checks whether a process can be traced, and diagnoses why not. Nothing here modifies or stops it.

use super::memory::Memory;
use super::status::Status;
use super::{Pid, find_proc_directory, list_threads, ptrace};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;

const CAP_SYS_PTRACE: u64 = 1 << 19;
const PF_KTHREAD: u64 = 0x20_0000;

#[derive(Debug, thiserror::Error, PartialEq, Eq)]
pub enum AttachError {
    #[error("there is no process {0}; find the right id with `ps` or `pgrep`")]
    NoSuchProcess(Pid),
    #[error("process {0} has exited and has not been reaped by its parent; specify a running process")]
    Exited(Pid),
    #[error(
        "process {0} keeps executing new programs, and none runs for long enough; start it with \
         `attach --follow -- COMMAND` to trace each of them"
    )]
    KeepsExecuting(Pid),
    #[error("cannot read the state of process {pid}: {cause}")]
    OutOfResources { pid: Pid, cause: String },
    #[error("{thread} is a thread of process {process}; use -p {process}")]
    NotAProcess { thread: Pid, process: Pid },
    #[error("{pid} ({name}) is a kernel thread, which has no program to trace; use perf or bpftrace for the kernel")]
    KernelThread { pid: Pid, name: String },
    #[error("process {0} is attach itself; specify another process")]
    OwnProcess(Pid),
    #[error("process {pid} is a {kind} program; attach traces only 64-bit x86-64 programs")]
    UnsupportedArchitecture { pid: Pid, kind: &'static str },
    #[error("process {pid} is attached to the debugger or tracer {name} ({tracer}); detach that first")]
    AlreadyTraced { pid: Pid, tracer: Pid, name: String },
    #[error("no permission to trace process {pid}: it belongs to user {owner}; run attach as that user or with sudo")]
    OtherUser { pid: Pid, owner: u64 },
    #[error(
        "no permission to trace process {0}: attach lacks the capability CAP_SYS_PTRACE; in a container add it \
         (docker run --cap-add SYS_PTRACE), and otherwise use sudo"
    )]
    MissingCapability(Pid),
    #[error(
        "no permission to trace process {0}: it is not dumpable, as after changing user or calling \
         prctl(PR_SET_DUMPABLE, 0); that requires CAP_SYS_PTRACE, so run attach with sudo"
    )]
    NotDumpable(Pid),
    #[error(
        "no permission to trace process {0}: Yama (kernel.yama.ptrace_scope = 1) lets you trace only programs that \
         you start under attach; use sudo, `attach -- COMMAND`, or have the program call prctl(PR_SET_PTRACER)"
    )]
    YamaDescendantsOnly(Pid),
    #[error(
        "no permission to trace process {0}: Yama (kernel.yama.ptrace_scope = 2) reserves ptrace for \
         CAP_SYS_PTRACE; run attach with sudo"
    )]
    YamaAdminOnly(Pid),
    #[error(
        "no permission to trace process {0}: Yama (kernel.yama.ptrace_scope = 3) has disabled ptrace; \
         lower the setting in /etc/sysctl.d and reboot"
    )]
    YamaDisabled(Pid),
    #[error(
        "no permission to trace process {0}, though its owner and the capabilities of attach allow it; \
         look for an SELinux or AppArmor denial in the audit log, or a seccomp filter on attach"
    )]
    Denied(Pid),
    #[error(transparent)]
    Selinux(#[from] super::selinux::PolicyDenial),
}

/// Opens the process's memory, which requires the same permission as ptrace.
pub fn check_access(pid: Pid) -> Result<Memory, AttachError> {
    let status = Status::read(pid).map_err(|error| explain_error(pid, &error))?;
    if let Some(process) = status.get_pid("Tgid").filter(|&process| process != pid) {
        return Err(AttachError::NotAProcess { thread: pid, process });
    }
    if is_kernel_thread(pid) {
        return Err(AttachError::KernelThread { pid, name: status.name().to_owned() });
    }
    if pid == Pid::this() {
        return Err(AttachError::OwnProcess(pid));
    }
    if status.has_exited() && status.get_number("Threads") <= 1 {
        return Err(AttachError::Exited(pid));
    }
    let memory = Memory::open(pid).map_err(|error| explain_error(pid, &error))?;
    match (find_existing_tracer(pid), detect_unsupported_architecture(pid)) {
        (Some(error), _) => Err(error),
        (_, Some(kind)) => Err(AttachError::UnsupportedArchitecture { pid, kind }),
        _ => Ok(memory),
    }
}

/// Diagnoses an `error` from ptrace or from a file in `/proc/PID`.
pub fn explain_error(pid: Pid, error: &io::Error) -> AttachError {
    if matches!(error.raw_os_error(), Some(libc::EMFILE | libc::ENFILE | libc::ENOMEM)) {
        return AttachError::OutOfResources { pid, cause: error.to_string() };
    }
    let (Ok(target_status), Ok(own_status)) = (Status::read(pid), Status::read(Pid::this())) else {
        return AttachError::NoSuchProcess(pid);
    };
    if error.kind() != io::ErrorKind::PermissionDenied {
        return AttachError::Exited(pid);
    }
    let own_uid = own_status.get_numbers("Uid").nth(1).unwrap_or(0);
    let own_gid = own_status.get_numbers("Gid").nth(1).unwrap_or(0);
    let permissions = Permissions {
        // A set-user-ID program keeps the real id of the user who ran it.
        owner: target_status.get_numbers("Uid").find(|&user| user != own_uid).unwrap_or(own_uid),
        is_tracer_root: own_uid == 0,
        is_same_user: target_status.get_numbers("Uid").all(|user| user == own_uid)
            && target_status.get_numbers("Gid").all(|group| group == own_gid),
        has_ptrace_capability: own_status.get_mask("CapEff") & CAP_SYS_PTRACE != 0,
        has_more_capabilities: target_status.get_mask("CapPrm") & !own_status.get_mask("CapPrm") != 0,
        // The `/proc` files of a process that is not dumpable are owned by root.
        is_dumpable: fs::metadata(format!("/proc/{pid}/mem")).is_ok_and(|file| u64::from(file.uid()) == own_uid),
        yama_scope: fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope")
            .map_or(0, |text| text.trim().parse().unwrap_or(0)),
    };
    find_existing_tracer(pid).unwrap_or_else(|| permissions.diagnose(pid))
}

#[derive(Clone, Copy)]
struct Permissions {
    owner: u64,
    is_tracer_root: bool,
    is_same_user: bool,
    has_ptrace_capability: bool,
    has_more_capabilities: bool,
    is_dumpable: bool,
    yama_scope: u8,
}

impl Permissions {
    fn diagnose(self, pid: Pid) -> AttachError {
        match self {
            Self { yama_scope: 3.., .. } => AttachError::YamaDisabled(pid),
            Self { is_same_user: false, is_tracer_root: false, owner, .. } => AttachError::OtherUser { pid, owner },
            Self { has_ptrace_capability: true, .. } => AttachError::Denied(pid),
            Self { is_tracer_root: true, .. } | Self { has_more_capabilities: true, .. } => {
                AttachError::MissingCapability(pid)
            }
            Self { is_dumpable: false, .. } => AttachError::NotDumpable(pid),
            Self { yama_scope: 2, .. } => AttachError::YamaAdminOnly(pid),
            Self { yama_scope: 1, .. } => AttachError::YamaDescendantsOnly(pid),
            _ => AttachError::Denied(pid),
        }
    }
}

/// Checks every thread, because a debugger may be attached to only one.
fn find_existing_tracer(pid: Pid) -> Option<AttachError> {
    let tracer = list_threads(pid).ok()?.into_iter().find_map(|thread| {
        Status::read(thread).ok()?.get_pid("TracerPid").filter(|&tracer| !ptrace::is_own_thread(tracer))
    })?;
    let name = Status::read(tracer).map(|status| status.name().to_owned()).unwrap_or_default();
    Some(AttachError::AlreadyTraced { pid, tracer, name })
}

fn is_kernel_thread(pid: Pid) -> bool {
    const FLAGS_FIELD: usize = 9;
    super::read_stat_field(pid, FLAGS_FIELD).is_some_and(|flags| flags & PF_KTHREAD != 0)
}

pub fn detect_unsupported_architecture(pid: Pid) -> Option<&'static str> {
    let mut header = [0; 20];
    File::open(find_proc_directory(pid).ok()?.join("exe")).ok()?.read_exact(&mut header).ok()?;
    match (header[libc::EI_CLASS], u16::from_le_bytes([header[18], header[19]])) {
        (libc::ELFCLASS64, crate::arch::ELF_MACHINE) => None,
        (libc::ELFCLASS32, _) => Some("32-bit"),
        _ => Some("foreign"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_missing_permission_has_its_own_error() {
        let pid = Pid::from_raw(7);
        let base = Permissions {
            owner: 1000,
            is_tracer_root: false,
            is_same_user: true,
            has_ptrace_capability: false,
            has_more_capabilities: false,
            is_dumpable: true,
            yama_scope: 0,
        };
        let cases = [
            (Permissions { yama_scope: 1, ..base }, AttachError::YamaDescendantsOnly(pid)),
            (Permissions { yama_scope: 2, ..base }, AttachError::YamaAdminOnly(pid)),
            (Permissions { yama_scope: 3, has_ptrace_capability: true, ..base }, AttachError::YamaDisabled(pid)),
            (Permissions { yama_scope: 1, is_dumpable: false, ..base }, AttachError::NotDumpable(pid)),
            (Permissions { yama_scope: 1, is_same_user: false, ..base }, AttachError::OtherUser { pid, owner: 1000 }),
            (Permissions { is_tracer_root: true, is_same_user: false, ..base }, AttachError::MissingCapability(pid)),
            (Permissions { has_more_capabilities: true, ..base }, AttachError::MissingCapability(pid)),
            (Permissions { yama_scope: 1, has_ptrace_capability: true, ..base }, AttachError::Denied(pid)),
        ];
        for (permissions, error) in cases {
            assert_eq!(permissions.diagnose(pid), error);
        }
    }
}

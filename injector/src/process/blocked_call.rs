//! What a ptrace stop does to the system call that a thread sleeps in. The kernel's waits treat a stop as a signal.

use super::Pid;
use super::descriptor::{FileDescriptor, FileKind, ReceiveLowWaterMark};
use super::maps;
use super::memory::Memory;
use super::seccomp::is_unrestricted;
use super::status::BlockedState;
use crate::address::{PAGE_BYTES, TargetAddr};
use nix::sys::socket::{SockType, getsockopt, sockopt};
use nix::sys::termios::{LocalFlags, SpecialCharacterIndices, tcgetattr};
use nix::sys::time::TimeVal;
use std::os::fd::OwnedFd;
use syscalls::Sysno;

/// The anonymous inodes whose `read` blocks only while it has nothing to return.
const EVENT_FILES: [&str; 4] =
    ["anon_inode:[eventfd]", "anon_inode:[timerfd]", "anon_inode:[signalfd]", "anon_inode:inotify"];
const SOCKET_PROTOCOLS: [&[u8]; 5] = [b"TCP", b"MPTCP", b"UDP", b"UNIX", b"NETLINK"];

/// In increasing order of harm.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StopEffect {
    /// The call restarts with its deadline and result intact.
    Restartable,
    /// The call keeps its result once the tracer has restarted or completed it, but a timeout starts again.
    Repairable,
    /// The call may fail or return early. This includes every call that is not known.
    Unrepairable,
}

use StopEffect::{Repairable, Restartable, Unrepairable};

/// Whether `thread`, which sleeps in `blocked`, keeps its deadline and result across a ptrace stop.
pub fn is_restartable(thread: Pid, blocked: &BlockedState, memory: &Memory) -> bool {
    get_stop_effect(thread, blocked, memory) == Restartable
}

pub fn get_stop_effect(thread: Pid, blocked: &BlockedState, memory: &Memory) -> StopEffect {
    use Sysno::*;
    let Some(number) = blocked.system_call else { return Restartable };
    let Some(call) = Sysno::new(number as usize) else { return Unrepairable };
    let [arg0, arg1, arg2, arg3, arg4, _] = blocked.arguments;
    let file = FileDescriptor::new(thread, arg0);
    let restartable_if = |condition| if condition { Restartable } else { Repairable };
    // A relative timeout keeps its deadline through `restart_syscall`. Where that is forbidden, the call is repeated.
    let unless_filtered = |is_repeatable: bool| restartable_if(is_repeatable || is_unrestricted(thread));
    match call {
        pause | rt_sigsuspend | restart_syscall | wait4 | waitid | vfork | clone | clone3 => Restartable,
        flock | semop | msgrcv | msgsnd => Restartable,
        fcntl if matches!(arg1 as i32, libc::F_SETLKW | libc::F_OFD_SETLKW) => Restartable,
        // These have absolute timeouts.
        futex_waitv | futex_wait | mq_timedreceive | mq_timedsend => Restartable,
        // The kernel writes the remaining time back to the timeout argument, and returns EINTR if that is read-only.
        select | pselect6 => restartable_if(arg4 == 0 || is_writable(thread, blocked.sp, TargetAddr(arg4))),
        ppoll => restartable_if(arg2 == 0 || is_writable(thread, blocked.sp, TargetAddr(arg2))),
        poll => unless_filtered((arg2 as i32) < 0),
        nanosleep => unless_filtered(arg0 == arg1),
        clock_nanosleep => unless_filtered(arg1 as i32 & libc::TIMER_ABSTIME != 0 || arg2 == arg3),
        futex => match arg1 as i32 & libc::FUTEX_CMD_MASK {
            libc::FUTEX_WAIT => unless_filtered(arg3 == 0),
            libc::FUTEX_WAIT_BITSET | libc::FUTEX_LOCK_PI | libc::FUTEX_LOCK_PI2 => Restartable,
            _ => Unrepairable,
        },
        epoll_wait | epoll_pwait => restartable_if((arg3 as i32) < 0),
        epoll_pwait2 | semtimedop => restartable_if(arg3 == 0),
        rt_sigtimedwait => restartable_if(arg2 == 0),
        read | readv | preadv2 => get_read_effect(file),
        accept | accept4 => get_receive_effect(file, 0),
        recvfrom => get_receive_effect(file, arg3 as i32),
        // The remainder of these cannot be expressed as another call.
        recvmsg if arg2 as i32 & libc::MSG_WAITALL != 0 && has_control_buffer(TargetAddr(arg1), memory) => Unrepairable,
        sendmmsg if !is_datagram_socket(file) => Unrepairable,
        recvmsg => get_receive_effect(file, arg2 as i32),
        // A write of up to `PIPE_BUF` bytes is atomic.
        write if file.is_pipe() => restartable_if(arg2 <= libc::PIPE_BUF as u64),
        write | writev | pwritev2 | sendto | sendmsg | sendmmsg | sendfile | recvmmsg if is_pipe_or_socket(file) => {
            Repairable
        }
        splice if is_pipe_or_socket(file) && is_pipe_or_socket(FileDescriptor::new(thread, arg2)) => Repairable,
        // These return early only if they have submitted a request or have some of the completions.
        io_getevents => restartable_if(arg1 == 1 && arg4 == 0),
        io_uring_enter => {
            restartable_if(arg1 as u32 == 0 && arg2 as u32 == 1 && !has_ring_timeout(arg3, TargetAddr(arg4), memory))
        }
        _ => Unrepairable,
    }
}

pub fn get_call_name(number: i64) -> String {
    Sysno::new(number as usize).map_or_else(|| format!("system call {number}"), |call| call.name().to_owned())
}

/// Most addresses are of a local variable near `stack_pointer`, which spares reading all mappings.
fn is_writable(thread: Pid, stack_pointer: TargetAddr, address: TargetAddr) -> bool {
    let is_mapped_writable = |mappings: Vec<_>| maps::find_containing(&mappings, address).is_some_and(|it| it.writable);
    (stack_pointer..stack_pointer + PAGE_BYTES).contains(&address) || maps::read(thread).is_ok_and(is_mapped_writable)
}

fn has_control_buffer(message: TargetAddr, memory: &Memory) -> bool {
    !memory.read_u64(message + std::mem::offset_of!(libc::msghdr, msg_control) as u64).is_ok_and(|address| address == 0)
}

/// On a stream socket, the last message that `sendmmsg` has counted may itself be incomplete.
pub(super) fn is_datagram_socket(file: FileDescriptor) -> bool {
    let kind = file.duplicate().and_then(|socket| getsockopt(&socket, sockopt::SockType).ok());
    kind.is_some_and(|kind| kind != SockType::Stream)
}

/// Whether an `io_uring_enter` with `flags` and the extended `argument` may have a timeout.
fn has_ring_timeout(flags: u64, argument: TargetAddr, memory: &Memory) -> bool {
    const IORING_ENTER_EXT_ARG: u64 = 1 << 3;
    const IORING_ENTER_EXT_ARG_REG: u64 = 1 << 6;
    // The fields `min_wait_usec` and `ts` of `struct io_uring_getevents_arg`.
    let has_no_timeout_field = || memory.read(argument + 12, 12).is_ok_and(|bytes| bytes == [0; 12]);
    flags & IORING_ENTER_EXT_ARG != 0 && (flags & IORING_ENTER_EXT_ARG_REG != 0 || !has_no_timeout_field())
}

fn get_read_effect(file: FileDescriptor) -> StopEffect {
    let is_restartable = match file.get_kind() {
        Some(FileKind::Socket) => return get_receive_effect(file, 0),
        Some(FileKind::Pipe) => true,
        // Consoles, serial ports and pseudoterminals.
        Some(FileKind::CharacterDevice { major: 4 | 5 | 136, .. }) => file.duplicate().is_some_and(returns_first_input),
        _ => file.read_link().is_some_and(|path| EVENT_FILES.iter().any(|name| path.as_os_str() == *name)),
    };
    if is_restartable { Restartable } else { Unrepairable }
}

/// Whether a `read` of `terminal` blocks only while it has read nothing, and without a timer.
fn returns_first_input(terminal: OwnedFd) -> bool {
    tcgetattr(terminal).is_ok_and(|settings| {
        let get_setting = |index: SpecialCharacterIndices| settings.control_chars[index as usize];
        settings.local_flags.contains(LocalFlags::ICANON)
            || get_setting(SpecialCharacterIndices::VMIN) <= 1 && get_setting(SpecialCharacterIndices::VTIME) == 0
    })
}

fn get_receive_effect(file: FileDescriptor, flags: i32) -> StopEffect {
    if !is_known_socket(file) {
        return Unrepairable;
    }
    // Where `pidfd_getfd` is forbidden the options are unknown. A timeout is common, and a low-water mark is not.
    let Some(socket) = file.duplicate() else { return Repairable };
    let waits_for_all = flags & libc::MSG_WAITALL != 0;
    if getsockopt(&socket, ReceiveLowWaterMark) != Ok(1) || waits_for_all && flags & libc::MSG_PEEK != 0 {
        Unrepairable
    } else if waits_for_all || getsockopt(&socket, sockopt::ReceiveTimeout) != Ok(TimeVal::new(0, 0)) {
        Repairable
    } else {
        Restartable
    }
}

fn is_pipe_or_socket(file: FileDescriptor) -> bool {
    file.is_pipe() || is_known_socket(file)
}

fn is_known_socket(file: FileDescriptor) -> bool {
    file.get_kind() == Some(FileKind::Socket) && {
        let protocol = file.get_protocol();
        SOCKET_PROTOCOLS.iter().any(|prefix| protocol.starts_with(prefix))
    }
}

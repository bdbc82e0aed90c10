//! Finds the children and descendants of a process.

use super::status::{BlockedState, Status};
use super::{Pid, get_process_age, list_threads};
use std::fs;
use std::time::Duration;

/// Start times have a resolution of 10 ms.
const AGE_RESOLUTION: Duration = Duration::from_millis(20);

pub fn list_children(pid: Pid) -> Vec<Pid> {
    list_threads(pid).unwrap_or_default().into_iter().flat_map(|thread| list_thread_children(pid, thread)).collect()
}

pub fn list_thread_children(pid: Pid, thread: Pid) -> Vec<Pid> {
    let list = fs::read_to_string(format!("/proc/{pid}/task/{thread}/children")).unwrap_or_default();
    list.split_whitespace().filter_map(|word| word.parse().ok()).map(Pid::from_raw).collect()
}

/// The children that share the memory of `thread`, if there are any and all are blocked in a system call.
///
/// A running one must not be seized: it is about to call `execve`, which under ptrace may drop set-user-ID privileges.
pub fn find_blocked_vfork_children(pid: Pid, thread: Pid) -> Option<Vec<Pid>> {
    let is_blocked = |&child: &Pid| {
        let system_call = BlockedState::read(child).and_then(|blocked| blocked.system_call);
        system_call.is_some_and(|number| ![libc::SYS_execve, libc::SYS_execveat].contains(&number))
            && Status::read(child).is_ok_and(|status| !status.is_uninterruptible())
    };
    let mut children = list_thread_children(pid, thread);
    children.retain(|&child| shares_memory_with_parent(child));
    (!children.is_empty() && children.iter().all(is_blocked)).then_some(children)
}

/// The visible processes that were started within `age`.
pub fn list_recent_processes(age: Duration) -> Vec<Pid> {
    super::list_processes().into_iter().filter(|&pid| get_process_age(pid) <= age + AGE_RESOLUTION).collect()
}

/// Finds the thread of `ancestor` or of its descendants whose id in its own PID namespace is `namespace_id`.
pub fn find_thread(ancestor: Pid, namespace_id: u32) -> Option<(Pid, Status)> {
    let read_if_matching =
        |thread| Some((thread, Status::read(thread).ok().filter(|status| status.get_namespace_id() == namespace_id)?));
    if Status::read(ancestor).map_or(true, |status| status.get_numbers("NSpid").count() <= 1) {
        return read_if_matching(Pid::from_raw(namespace_id as i32));
    }
    let mut pending = vec![ancestor];
    while let Some(pid) = pending.pop() {
        if let Some(thread) = list_threads(pid).unwrap_or_default().into_iter().find_map(read_if_matching) {
            return Some(thread);
        }
        pending.extend(list_children(pid));
    }
    None
}

/// True for a `vfork` child.
#[allow(unsafe_code)]
pub fn shares_memory_with_parent(pid: Pid) -> bool {
    const KCMP_VM: i32 = 1;
    let parent = Status::read(pid).ok().and_then(|status| status.get_pid("PPid"));
    // SAFETY: the call takes no pointers.
    parent.is_some_and(
        |parent| unsafe { libc::syscall(libc::SYS_kcmp, pid.as_raw(), parent.as_raw(), KCMP_VM, 0, 0) } == 0,
    )
}

/// Whether a stopped `thread` was in a futex wait, as in the agent's hooks, rather than running the program's code.
pub fn is_in_futex_wait(thread: Pid) -> bool {
    BlockedState::read(thread).is_some_and(|blocked| blocked.system_call == Some(libc::SYS_futex))
}

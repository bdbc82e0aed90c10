//! The queue of work that waits for a process to wake.

use super::candidate::Candidate;
use crate::ids::{FunctionId, ProcessId};
use crate::process::Pid;
use crate::process::memory::Memory;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A shorter wait is not worth a message.
pub(super) const REPORT_DELAY: Duration = Duration::from_millis(250);

pub(super) enum Task {
    /// Attach to a process that the user has asked for.
    Attach {
        candidate: Candidate,
        needs_functions: bool,
    },
    AttachChild {
        parent: ProcessId,
    },
    ApplyProbeStates(Vec<FunctionId>),
}

pub(super) struct WaitingTask {
    pub pid: Pid,
    pub memory: Arc<Memory>,
    pub task: Task,
    /// `None` once the user has been told.
    pub report_time: Option<Instant>,
}

#[derive(Default)]
pub(super) struct WaitingTasks {
    pub tasks: Vec<WaitingTask>,
    pub next_poll: Option<Instant>,
}

impl WaitingTasks {
    pub fn push(&mut self, pid: Pid, memory: Arc<Memory>, task: Task) {
        self.tasks.push(WaitingTask { pid, memory, task, report_time: Some(Instant::now() + REPORT_DELAY) });
        self.next_poll.get_or_insert_with(Instant::now);
    }

    pub fn is_empty(&self) -> bool {
        self.tasks.is_empty()
    }

    pub fn get_next_poll(&self) -> Option<Instant> {
        self.next_poll
    }

    pub fn has_process(&self, pid: Pid) -> bool {
        self.tasks.iter().any(|waiting| waiting.pid == pid)
    }

    pub fn has_requested_process(&self, filter: impl Fn(Pid) -> bool) -> bool {
        self.tasks.iter().any(|waiting| matches!(waiting.task, Task::Attach { .. }) && filter(waiting.pid))
    }

    pub fn remove_child(&mut self, child: Pid) {
        self.tasks.retain(|waiting| waiting.pid != child || !matches!(waiting.task, Task::AttachChild { .. }));
    }
}

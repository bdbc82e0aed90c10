//! Leaving ptrace to LeakSanitizer, whose check starts a child that stops the program's threads with it.
//!
//! A thread can have one tracer. If we held one, the check would end the program with an error.

use super::event_loop::Server;
use crate::ids::ProcessId;
use crate::process::seize_lock::exclude_sampler;
use crate::process::status::Status;
use crate::process::{Pid, children};
use crate::protocol::ServerMessage;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A check can begin and end between two polls.
const START_TIMEOUT: Duration = Duration::from_secs(1);
const CHECK_TIMEOUT: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

impl Server {
    /// `thread` waits for `resume` before it starts the child. Nothing is stopped or sampled until that has exited.
    pub(super) fn wait_for_leak_check(&mut self, process: ProcessId, thread: Pid, resume: impl FnOnce()) {
        self.update_processes(
            |traced| traced.id == process && traced.instrumenter.supervisor.is_active(),
            |traced, context| {
                context.send_warning(format!(
                    "process {} is not traced from its leak check on, because LeakSanitizer needs ptrace, as \
                     --breakpoints and --counters do; the counts are marked as inexact",
                    traced.process().pid
                ));
                context.registry.send_message(ServerMessage::MissedCalls(None));
                traced.instrumenter.restore()
            },
        );
        let Some(traced) = self.find_process(process) else { return resume() };
        let (pid, memory) = (traced.process().pid, Arc::clone(&traced.process().memory));
        let earlier_children = children::list_thread_children(pid, thread);
        let is_checking = || {
            let is_alive = |child| Status::read(child).is_ok_and(|status| !status.has_exited());
            let current_children = children::list_thread_children(pid, thread);
            current_children.into_iter().any(|child| !earlier_children.contains(&child) && is_alive(child))
        };
        exclude_sampler(|| {
            resume();
            wait_until(START_TIMEOUT, || is_checking() || memory.is_destroyed());
            wait_until(CHECK_TIMEOUT, || !is_checking());
        });
    }
}

fn wait_until(timeout: Duration, condition: impl Fn() -> bool) {
    let deadline = Instant::now() + timeout;
    while !condition() && Instant::now() < deadline {
        std::thread::sleep(POLL_INTERVAL);
    }
}

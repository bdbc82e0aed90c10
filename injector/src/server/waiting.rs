//! Work that needs remote calls in a process whose threads must all be left asleep. It runs once a thread wakes.

use super::candidate::{Candidate, check_patterns};
use super::error::ServerError;
use super::event_loop::Server;
use super::traced_process::TracedProcess;
use super::waiting_tasks::{REPORT_DELAY, Task, WaitingTask};
use crate::inject::{self, SleepingThread};
use crate::modules::{self, ProgramWatch};
use crate::process::Pid;
use crate::protocol::ServerMessage;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

impl Server {
    /// Attaches to a process that the user has asked for, now or once it wakes.
    pub(super) fn attach_requested(&mut self, candidate: Candidate, needs_functions: bool) -> Result<(), ServerError> {
        let (pid, memory) = (candidate.pid, Arc::clone(&candidate.memory));
        if inject::check_all_threads_asleep(pid, &memory).is_some() {
            self.waiting.push(pid, memory, Task::Attach { candidate, needs_functions });
            return Ok(());
        }
        // An attach makes several remote calls. Between them it can wait for as long as it delays no other process.
        let is_only_process = !self.processes.iter().any(TracedProcess::is_alive) && self.waiting.is_empty();
        let (registry, is_ending) = (self.context.registry.clone(), Arc::clone(&self.is_ending));
        let (clock, mut has_reported) = (self.context.options.clock, false);
        let should_wait = move |duration: Duration, sleeper: &SleepingThread| {
            if duration >= REPORT_DELAY && !std::mem::replace(&mut has_reported, true) {
                registry.send_message(describe_wait(pid, sleeper, clock.read_ticks()));
            }
            (is_only_process || duration < REPORT_DELAY) && !is_ending.load(Relaxed)
        };
        let attach = || TracedProcess::attach(candidate, None, needs_functions, &mut self.context);
        match inject::with_wait_policy(should_wait, attach) {
            Ok(traced) => self.processes.push(traced),
            Err(error) if error.is_all_threads_asleep() => {
                let candidate = Candidate::examine(pid, &mut self.context)?;
                self.waiting.push(pid, memory, Task::Attach { candidate, needs_functions });
            }
            // The error describes a program that has ended, and samples of it would be of no use.
            Err(error) if memory.is_destroyed() => return Err(error),
            Err(error) => self.context.fall_back_to_sampling(pid, error)?,
        }
        Ok(())
    }

    /// Polls the processes that tasks wait for, if that is due, and runs the tasks of those that have woken.
    pub(super) fn run_waiting_tasks(&mut self) -> Result<(), ServerError> {
        let now = Instant::now();
        if self.waiting.next_poll.is_none_or(|time| now < time) {
            return Ok(());
        }
        let is_awake = |waiting: &mut WaitingTask| {
            let sleeper = inject::check_all_threads_asleep(waiting.pid, &waiting.memory);
            let Some(sleeper) = sleeper.filter(|_| !waiting.memory.is_destroyed()) else { return true };
            if waiting.report_time.take_if(|time| now >= *time).is_some() {
                let ticks = self.context.options.clock.read_ticks();
                self.context.registry.send_message(describe_wait(waiting.pid, &sleeper, ticks));
            }
            false
        };
        // Only one, because the waits of the others would be too old by the end of its task.
        let woken = self.waiting.tasks.iter_mut().position(is_awake).map(|index| self.waiting.tasks.remove(index));
        let poll_end = Instant::now();
        self.waiting.next_poll =
            (!self.waiting.is_empty()).then(|| poll_end + inject::get_poll_interval(poll_end - now));
        let Some(WaitingTask { pid, memory, task, report_time }) = woken else { return Ok(()) };
        match task {
            Task::Attach { candidate, needs_functions } if !memory.is_destroyed() => {
                self.attach_requested(candidate, needs_functions)?;
                self.complete_start();
            }
            // The process has exited or executed another program. That is an error only if the run has not begun.
            Task::Attach { candidate, needs_functions } => {
                drop(candidate);
                let is_ending = Arc::clone(&self.is_ending);
                let mut files = self.context.files.clone();
                let examine = |_: &ProgramWatch| Candidate::examine(pid, &mut self.context);
                match modules::retry_across_exec(
                    &[pid],
                    modules::EXEC_TIMEOUT,
                    &mut files,
                    || is_ending.load(Relaxed),
                    examine,
                ) {
                    Ok(candidate) => {
                        if needs_functions {
                            check_patterns(std::slice::from_ref(&candidate), &self.context)?;
                        }
                        self.attach_requested(candidate, needs_functions)?;
                    }
                    Err(error) if report_time.is_some() => return Err(error),
                    Err(_) => return Ok(()),
                }
                self.complete_start();
            }
            Task::AttachChild { parent } => {
                self.attach_child(pid, parent);
                self.attach_existing_children();
            }
            Task::ApplyProbeStates(functions) => self.apply_probe_states(Some(pid), &functions),
        }
        Ok(())
    }
}

fn describe_wait(pid: Pid, sleeper: &SleepingThread, ticks: u64) -> ServerMessage {
    ServerMessage::Waiting { ticks, note: format!("process {pid} is traced only once it wakes: {sleeper}") }
}

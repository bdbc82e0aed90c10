//! The children of traced processes: attaching to them, or removing the patches that they inherited.

use super::candidate::Candidate;
use super::error::ServerError;
use super::event_loop::Server;
use super::restore;
use super::traced_process::TracedProcess;
use super::waiting_tasks::Task;
use crate::ids::ProcessId;
use crate::inject::{self, Buffers, InjectError};
use crate::process::memory::Memory;
use crate::process::status::Status;
use crate::process::{Pid, children, find_proc_directory, maps};
use crate::protocol::{ProcessEnd, ServerMessage};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;
use std::time::Duration;

const STOP_TIMEOUT: Duration = Duration::from_secs(1);

impl Server {
    fn is_excluded(&self, pid: Pid) -> bool {
        self.context.options.follow.as_ref().is_none_or(|follow| follow.excludes(pid))
    }

    /// A child that cannot be traced does not end the run.
    pub fn attach_child(&mut self, child: Pid, parent: ProcessId) {
        if self.is_traced(child)
            || self.ignored_children.contains(&child)
            || self.waiting.has_requested_process(|pid| pid == child)
        {
            return;
        }
        self.waiting.remove_child(child);
        let outcome = if self.is_excluded(child) {
            restore::restore_process(child).map(|_| false)
        } else {
            self.start_tracing_child(child, parent).map(|()| true)
        };
        if outcome.as_ref().is_err_and(ServerError::is_all_threads_asleep)
            && !self.is_excluded(child)
            && let Ok(memory) = Memory::open(child)
        {
            return self.waiting.push(child, Arc::new(memory), Task::AttachChild { parent });
        }
        if let Err(error) = &outcome
            && Status::read(child).is_ok_and(|status| !status.has_exited())
        {
            self.context.registry.send_message(ServerMessage::Warning(format!("a child is not traced: {error}")));
            if !self.is_excluded(child) {
                self.context.registry.send_message(ServerMessage::MissedCalls(None));
            }
        }
        if !matches!(outcome, Ok(true)) {
            self.ignored_children.insert(child);
        }
        self.context.registry.describe_new_functions();
    }

    /// For a process that runs a program which no hook has reported, and which has thus made calls without probes.
    fn attach_unreported_program(&mut self, pid: Pid, parent: ProcessId) {
        let is_known = |server: &Self| server.is_traced(pid) || server.waiting.has_process(pid);
        if self.context.options.follow.is_none() || is_known(self) || find_proc_directory(pid).is_err() {
            return;
        }
        let is_followed = !self.ignored_children.contains(&pid) && !self.is_excluded(pid);
        self.attach_child(pid, parent);
        // `attach_child` reports its failures, except with a process that has exited meanwhile.
        if is_followed && (is_known(self) || find_proc_directory(pid).is_err()) {
            self.context.send_warning(format!(
                "process {pid} executed its program by a system call that attach did not intercept, so its first calls \
                 were missed; the counts are marked as inexact"
            ));
            self.context.registry.send_message(ServerMessage::MissedCalls(None));
        }
    }

    /// Reports the programs that have ended, and follows those that another has replaced.
    pub fn detect_ends(&mut self) {
        let mut executed = Vec::new();
        for traced in &mut self.processes {
            if traced.detect_end(&self.context) == Some(ProcessEnd::Executed) && !self.is_finished {
                executed.push((traced.process().pid, traced.id));
            }
        }
        for (pid, previous) in executed {
            self.attach_unreported_program(pid, previous);
        }
    }

    fn start_tracing_child(&mut self, child: Pid, parent: ProcessId) -> Result<(), ServerError> {
        let to_server_error = |error: InjectError| ServerError::from_inject_error(child, error);
        let memory = Arc::new(Memory::open(child).map_err(|error| to_server_error(error.into()))?);
        // The child stays stopped throughout, so that no call is missed.
        let mut stopped = inject::stop_if_harmless(child, &memory, STOP_TIMEOUT).ok().flatten();
        if stopped.is_none()
            && let Some(sleeper) = inject::check_all_threads_asleep(child, &memory)
        {
            return Err(to_server_error(InjectError::AllThreadsAsleep(sleeper)));
        }
        if let Some(original) = self.processes.iter().find(|traced| traced.id == parent)
            && let Some(stopped) = stopped.take_if(|_| original.sync_forked_child(child, &memory))
        {
            let traced = original.attach_forked_child(stopped, memory, &mut self.context).map_err(to_server_error)?;
            self.processes.push(traced);
            return Ok(());
        }
        // Loading the agent may need a lock that another thread holds, or that the stopped thread holds.
        let stopped = stopped.filter(|_| {
            Status::read(child).is_ok_and(|status| status.get_number("Threads") == 1)
                && children::is_in_futex_wait(child)
        });
        // A full attach removes the inherited patches first, and a child that runs meanwhile makes unseen calls.
        if stopped.is_none()
            && self.find_process(parent).is_some_and(|parent| has_inherited(child, &parent.process().buffers))
        {
            self.context.send_warning(format!(
                "child {child} kept running while it was attached, so calls may have been missed; the counts are \
                 marked as inexact"
            ));
            self.context.registry.send_message(ServerMessage::MissedCalls(None));
        }
        let candidate = Candidate::examine(child, &mut self.context)?;
        self.processes.push(TracedProcess::attach(candidate, Some(parent), false, &mut self.context)?);
        Ok(())
    }

    pub fn attach_existing_children(&mut self) {
        if self.context.options.follow.is_none() {
            return;
        }
        // The list grows as children are attached.
        let mut index = 0;
        while let Some(parent) = self.processes.get(index) {
            let parent_id = parent.id;
            for child in children::list_children(parent.process().pid) {
                self.attach_child(child, parent_id);
            }
            index += 1;
        }
    }

    /// Finds the children that have sent no request: those that are not followed, and those that have made no traced
    /// call yet.
    pub fn scan_children(&mut self) {
        let mut found: Vec<(Pid, ProcessId)> = Vec::new();
        let mut executed: Vec<(Pid, ProcessId)> = Vec::new();
        for traced in &mut self.processes {
            if !traced.clones.take_due_scan() {
                continue;
            }
            let is_alive = traced.is_alive();
            let candidates = if is_alive {
                children::list_children(traced.process().pid)
            } else {
                children::list_recent_processes(traced.clones.get_max_child_age())
            };
            for child in candidates {
                if has_inherited(child, &traced.process().buffers) {
                    found.push((child, traced.id));
                } else if is_alive && self.context.options.follow.is_some() {
                    executed.push((child, traced.id));
                }
            }
        }
        for (child, parent) in found {
            self.attach_child(child, parent);
        }
        for (child, parent) in executed {
            // A child that was forked before its parent's `exec` belongs to the previous program.
            let mut ended = self.processes.iter().filter(|traced| !traced.is_alive());
            if !self.is_traced(child)
                && !children::shares_memory_with_parent(child)
                && !ended.any(|traced| has_inherited(child, &traced.process().buffers))
            {
                self.attach_unreported_program(child, parent);
            }
        }
        self.ignored_children.retain(|&child| Status::read(child).is_ok());
    }

    /// At the end of the run, restores every untraced descendant that can be found, also if it was reparented.
    pub fn restore_descendants(&mut self) {
        let ancestors: Vec<_> = self.processes.iter().filter(|traced| traced.clones.has_cloned()).collect();
        let Some(max_age) = ancestors.iter().map(|traced| traced.clones.get_max_child_age()).max() else { return };
        for pid in children::list_recent_processes(max_age).into_iter().filter(|&pid| !self.is_traced(pid)) {
            if ancestors.iter().any(|traced| has_inherited(pid, &traced.process().buffers)) {
                let _ = restore::restore_process(pid);
            }
        }
    }
}

/// Whether the process `pid` maps `buffers`, and thus has a copy of our patches.
fn has_inherited(pid: Pid, buffers: &Buffers) -> bool {
    let Ok(file) = buffers.file().metadata() else { return false };
    let is_ours = |mapping: &maps::Mapping| (mapping.device, mapping.inode) == (file.dev(), file.ino());
    pid != Pid::this()
        && pid != Pid::parent()
        && maps::read(pid).is_ok_and(|mappings| mappings.iter().any(is_ours))
        && !children::shares_memory_with_parent(pid)
}

//! Serving the threads that wait in the agent's hooks.

use super::event_loop::Server;
use crate::address::TargetAddr;
use crate::ids::ProcessId;
use crate::inject::{Buffers, StartingProcess};
use crate::process::children;
use crate::protocol::ServerMessage;
use attach_agent::abi::private::Hook;
use attach_agent::abi::shared::{RequestSlot, RequestState};
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

const ABANDONED_REQUEST: &str = "attach was stopped or too slow when the target forked or loaded code, and calls were \
                                 missed; the counts are marked as inexact";

impl Server {
    pub fn handle_agent_requests(&mut self) {
        let all_buffers: Vec<_> =
            self.processes.iter().map(|traced| (traced.id, Arc::clone(&traced.process().buffers))).collect();
        for (process, buffers) in all_buffers {
            for slot in &buffers.requests {
                // Pairs with the agent's store, which follows those of the other fields.
                let state = RequestState(slot.state.load(Acquire));
                if state.is_posted() {
                    self.handle_agent_request(process, slot, state);
                }
            }
        }
    }

    fn handle_agent_request(&mut self, process: ProcessId, slot: &RequestSlot, state: RequestState) {
        let complete = || {
            let _ = slot.state.compare_exchange(state.0, state.to_next_free().0, Release, Relaxed);
            // Threads that wait for a free slot sleep on the same word.
            Buffers::wake(&slot.state, usize::MAX);
        };
        let value = slot.value.load(Relaxed);
        let thread_id = slot.thread_id.load(Relaxed);
        let find_thread = || children::find_thread(self.find_process(process)?.process().pid, thread_id);
        match Hook::from_number(slot.hook.load(Relaxed)).filter(|_| !self.is_finished) {
            Some(Hook::Forked) if self.context.options.follow.is_some() => {
                if let Some(child) = find_thread().and_then(|(_, status)| status.get_pid("Tgid")) {
                    self.attach_child(child, process);
                }
                complete();
            }
            Some(Hook::Exec) if self.context.options.follow.is_some() => {
                let starting = find_thread().and_then(|(thread, _)| StartingProcess::seize(thread).ok());
                complete();
                if let Some(starting) = starting {
                    self.follow_exec(starting, process);
                }
            }
            Some(Hook::LeakCheck) => match find_thread() {
                Some((thread, _)) => self.wait_for_leak_check(process, thread, complete),
                None => complete(),
            },
            Some(hook) => {
                self.handle_hook(process, hook, value, Some(thread_id));
                complete();
                // A forking server's children all install the same handler, and later ones can inherit its hook.
                if hook == Hook::Sigaction
                    && let Some(child) = self.find_process(process)
                    && let Some(parent) = child.forked_from.and_then(|parent| self.find_process(parent))
                    && parent.shares_code_at(TargetAddr(value), child)
                {
                    self.handle_hook(parent.id, hook, value, None);
                }
            }
            None => complete(),
        }
    }

    /// A thread whose request timed out has run a child, a program or a library without probes.
    pub fn report_abandoned_requests(&mut self) {
        let affected =
            self.processes.iter().filter(|it| it.process().buffers.control.abandoned_requests.swap(0, Relaxed) != 0);
        for process in affected.map(|traced| traced.id).collect::<Vec<_>>() {
            self.context.send_warning(ABANDONED_REQUEST.to_owned());
            self.context.registry.send_message(ServerMessage::MissedCalls(None));
            self.handle_hook(process, Hook::LibrariesChanged, 0, None);
        }
    }

    fn handle_hook(&mut self, process: ProcessId, hook: Hook, value: u64, thread_id: Option<u32>) {
        self.update_processes(
            |traced| traced.id == process,
            |traced, context| traced.handle_hook(hook, value, thread_id, context),
        );
    }
}

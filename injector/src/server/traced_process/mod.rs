//! One traced process and its life cycle.

mod attach;
mod clone_tracker;
mod fork;

use super::context::Context;
use super::instrumenter::Instrumenter;
use super::libraries::LibraryTracker;
use super::lock::ProcessLock;
use super::process_handle::ProcessHandle;
use super::request_listener::RequestListener;
use crate::address::TargetAddr;
use crate::ids::ProcessId;
use crate::inject::{InjectError, field};
use crate::modules::MappedModule;
use crate::process::Pid;
use crate::process::memory::Memory;
use crate::protocol::{ProcessEnd, ServerMessage};
use crate::stacks::{FrameDetail, Snapshot, collect_stacks};
use attach_agent::abi::private::{Hook, TracingState};
use clone_tracker::CloneTracker;
use std::sync::Arc;

/// Dropping it restores the process.
pub struct TracedProcess {
    pub id: ProcessId,
    /// The process whose probes this one has inherited.
    pub forked_from: Option<ProcessId>,
    /// The controller has been told that the program has ended.
    pub has_ended: bool,
    /// The controller will send no more requests about this process.
    pub is_released: bool,
    pub instrumenter: Instrumenter,
    pub clones: CloneTracker,
    libraries: LibraryTracker,
    lock: Option<ProcessLock>,
    _listener: RequestListener,
}

impl TracedProcess {
    fn new(instrumenter: Instrumenter, lock: ProcessLock, listener: RequestListener) -> Self {
        instrumenter.process.image.set_claimed(true);
        Self {
            id: instrumenter.process.image.id,
            forked_from: None,
            has_ended: false,
            is_released: false,
            clones: CloneTracker::new(Arc::clone(&instrumenter.process.buffers)),
            instrumenter,
            libraries: LibraryTracker::default(),
            lock: Some(lock),
            _listener: listener,
        }
    }

    pub fn process(&self) -> &ProcessHandle {
        &self.instrumenter.process
    }

    pub fn is_alive(&self) -> bool {
        !self.has_ended && !self.process().memory.is_destroyed()
    }

    /// If the program has ended, releases the lock and tells the controller. Returns the end only once.
    pub fn detect_end(&mut self, context: &Context) -> Option<ProcessEnd> {
        if self.has_ended || !self.process().memory.is_destroyed() {
            return None;
        }
        let pid = self.process().pid;
        let end = ProcessEnd::detect(pid);
        self.has_ended = true;
        self.lock = None;
        self.instrumenter.deferred_modules.warn_if_any(pid, context);
        context.sampling.release(&self.process().image);
        context.registry.send_message(ServerMessage::Ended(self.id, end));
        Some(end)
    }

    /// The module with code at `address`, which may have been unloaded since.
    pub fn find_module(&self, address: TargetAddr) -> Option<&MappedModule> {
        self.process().modules.iter().chain(self.libraries.list_unloaded()).find(|module| module.has_code_at(address))
    }

    /// `thread_id` is the id of the requesting thread in its own namespace.
    pub fn handle_hook(
        &mut self,
        hook: Hook,
        value: u64,
        thread_id: Option<u32>,
        context: &mut Context,
    ) -> Result<(), InjectError> {
        let Self { instrumenter, libraries, .. } = self;
        match hook {
            Hook::LibrariesChanged => libraries.update(instrumenter, thread_id, context),
            Hook::CopiesChanged => libraries.update(instrumenter, None, context),
            Hook::InitializersReturned => libraries.patch_modules_loaded_by(instrumenter, thread_id, context),
            Hook::Sigaction => {
                instrumenter.supervisor.revoke_counter_pages(&mut instrumenter.process, &instrumenter.probes)?;
                instrumenter.add_fault_handler(TargetAddr(value), context)
            }
            Hook::Counters => {
                let Instrumenter { supervisor, process, probes, .. } = instrumenter;
                supervisor.handle_counter_request(process, probes, value, &context.options)
            }
            _ => Ok(()),
        }
    }

    pub fn check_deferred_modules(&mut self, context: &mut Context) -> Result<(), InjectError> {
        self.libraries.check_deferred_modules(&mut self.instrumenter, context)
    }

    /// Resumes the supervised threads that have stopped. Returns whether there were any.
    pub fn handle_stops(&mut self) -> bool {
        let Instrumenter { supervisor, process, probes, .. } = &mut self.instrumenter;
        supervisor.handle_stops(process, probes)
    }

    pub fn capture_stacks(&self) -> StackCapture {
        let process = &self.instrumenter.process;
        capture_stacks(process.pid, Arc::clone(&process.modules), &process.memory)
    }

    /// Ends the recording at once. The writes can fail only if the process has exited.
    pub fn disable_tracing(&self) {
        let process = self.process();
        let _ = process.write_field(field!(persistent.settings.follows_forks), 0);
        let _ = process.agent.set_tracing_state(&process.memory, TracingState::Disabled);
    }
}

/// Symbolizes stacks that have been captured, which is the slower part.
pub type StackCapture = Box<dyn FnOnce() -> Result<Snapshot, String> + Send>;

pub fn capture_stacks(pid: Pid, modules: Arc<[MappedModule]>, memory: &Memory) -> StackCapture {
    let threads = collect_stacks(pid, &modules, memory).map_err(|error| error.to_string());
    Box::new(move || Ok(Snapshot::symbolize(pid, &threads?, &modules, FrameDetail::Lines)))
}

impl Drop for TracedProcess {
    fn drop(&mut self) {
        // After an explicit `restore`, only the buffers are left. The rest covers early returns and panics.
        self.disable_tracing();
        let _ = self.instrumenter.restore();
        let _ = self.process().buffers.free();
        // After a failed attach, the process may still be sampled.
        self.process().image.set_claimed(self.has_ended);
    }
}

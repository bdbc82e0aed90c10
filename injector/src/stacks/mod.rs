//! A snapshot of the stacks and wait states of all threads of a process. Nothing is injected.
//!
//! [`collect_stacks`] unwinds the stacks, and [`Snapshot::symbolize`] names their frames.

mod collector;
mod frames;
mod futex;
mod locks;
mod system_call;

pub use collector::{RawThreadState, collect_stacks};
pub use frames::{FrameDetail, Stack, StackFrame};
pub use locks::{LockWait, WaitKind};
pub use system_call::SystemCall;

use crate::modules::{self, FileCache, MappedModule, ProgramWatch};
use crate::process::Pid;
use crate::process::access::{self, AttachError};
use crate::process::memory::Memory;
use crate::process::status::Status;
use serde::{Deserialize, Serialize};
use std::time::Duration;

/// A new program that takes longer to load is shown inside its loader, where it may be stuck.
const LOAD_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    pub pid: i32,
    pub name: String,
    /// The main thread first.
    pub threads: Vec<ThreadSnapshot>,
    /// Deduplicated.
    pub stacks: Vec<Stack>,
    /// Cycles of threads, in which each waits without a timeout for the next.
    pub deadlocks: Vec<Vec<i32>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ThreadSnapshot {
    pub id: i32,
    pub name: String,
    /// The kernel's name for the state, such as `running`, `sleeping`, `disk sleep` or `stopped`.
    pub state: String,
    pub system_call: Option<SystemCall>,
    pub waits_for: Option<LockWait>,
    /// An index into [`Snapshot::stacks`].
    pub stack: usize,
    /// How long the thread was stopped. `None` if it was read without a stop.
    pub stopped_ns: Option<u64>,
}

impl ThreadSnapshot {
    /// The state, system call and lock as one phrase. It contains unescaped strings from the target.
    pub fn describe_activity(&self) -> String {
        let call = self.system_call.as_ref().map(|call| format!(" in {call}")).unwrap_or_default();
        let wait = self.waits_for.as_ref().map(|wait| format!(", waits for {wait}")).unwrap_or_default();
        format!("{}{call}{wait}", self.state)
    }
}

impl Snapshot {
    /// A process that is attached to a debugger is read as far as possible without stopping it.
    pub fn take(pid: Pid, detail: FrameDetail) -> Result<Self, AttachError> {
        let explain = |error| access::explain_error(pid, &error);
        let collect = |program: &ProgramWatch| {
            let memory = match access::check_access(pid) {
                Err(AttachError::AlreadyTraced { .. }) => Memory::open(pid).map_err(explain)?,
                checked => checked?,
            };
            let modules = modules::list_modules(pid).map_err(explain)?;
            let samples = collect_stacks(pid, &modules, &memory).map_err(explain)?;
            program.check_unchanged().map(|()| (samples, modules))
        };
        let (samples, modules) =
            modules::retry_across_exec(&[pid], LOAD_TIMEOUT, &mut FileCache::default(), || false, collect)?;
        Ok(Self::symbolize(pid, &samples, &modules, detail))
    }

    /// `modules` must be those that `samples` were collected with.
    pub fn symbolize(pid: Pid, samples: &[RawThreadState], modules: &[MappedModule], detail: FrameDetail) -> Self {
        let (stacks, stack_of_thread) = frames::deduplicate_stacks(samples, modules, detail);
        let by_own_id = samples.iter().map(|sample| (sample.namespace_id, sample)).collect();
        let thread = |(sample, stack): (&RawThreadState, usize)| ThreadSnapshot {
            id: sample.id.as_raw(),
            name: sample.name.clone(),
            state: sample.state.clone(),
            system_call: sample.system_call.clone(),
            waits_for: locks::find_lock_wait(sample, &by_own_id, modules),
            stack,
            stopped_ns: sample.stop_duration.map(|time| time.as_nanos() as u64),
        };
        let threads: Vec<_> = samples.iter().zip(stack_of_thread).map(thread).collect();
        Self {
            pid: pid.as_raw(),
            name: Status::read(pid).map(|status| status.name().to_owned()).unwrap_or_default(),
            deadlocks: locks::find_deadlocks(&threads),
            threads,
            stacks,
        }
    }

    pub fn find_thread(&self, id: i32) -> Option<&ThreadSnapshot> {
        self.threads.iter().find(|thread| thread.id == id)
    }
}

//! Removing the patches and buffers that a dead server left in a process.

use super::error::ServerError;
use super::lock::ProcessLock;
use crate::address::TargetAddr;
use crate::inject::{Agent, Buffers, CodeCave, InjectError, RemoteThread, Sandbox, Target, field};
use crate::modules;
use crate::probes::{Journal, PageCache, PatchChange, apply, get_safepoint_layout};
use crate::process::status::Status;
use crate::process::thread_group::{StopPurpose, ThreadGroup};
use crate::process::{Pid, access};
use crate::unwind::{DwarfRegisters, StackMemory, Unwinder};
use attach_agent::abi::private::TracingState;
use attach_agent::abi::shared::Control;
use std::sync::Arc;
use std::time::{Duration, Instant};

const CAVE_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REMOTE_CALL_STACK_BYTES: usize = 32 * 1024;

/// Returns how many functions were still patched.
pub fn restore_process(pid: Pid) -> Result<usize, ServerError> {
    let _lock = ProcessLock::take(pid)?;
    let memory = Arc::new(access::check_access(pid)?);
    let to_server_error = |error: InjectError| ServerError::from_inject_error(pid, error);
    let modules = modules::list_modules(pid).map_err(|error| to_server_error(error.into()))?;
    let target = Target { pid, memory: &memory, modules: &modules };
    check_not_traced(target, Status::read(pid).map_err(|error| to_server_error(error.into()))?.get_namespace_id())?;
    let restored = remove_patches(target, &mut ThreadGroup::new(pid, Arc::clone(&memory))).map_err(to_server_error)?;
    free_buffers(target).map_err(to_server_error)?;
    Ok(restored)
}

/// `ProcessLock` does not exclude a server that sees another `/proc`, as in a container, so this checks its futex word.
pub fn check_not_traced(target: Target, namespace_pid: u32) -> Result<(), ServerError> {
    let is_traced = |agent: &Agent| {
        let read_word = |offset| agent.read(target.memory, offset).map_or(0, |word| word as u32);
        let server_futex = read_word(field!(shared.control.server_futex));
        server_futex != 0
            && server_futex & Control::OWNER_DIED == 0
            && read_word(field!(shared.control.process_id)) == namespace_pid
    };
    match Agent::find_all(target).iter().any(is_traced) {
        true => Err(ServerError::AlreadyTraced { pid: target.pid, holder: None }),
        false => Ok(()),
    }
}

/// Returns how many functions were still patched. A process without patches is not stopped.
pub fn remove_patches(target: Target, threads: &mut ThreadGroup) -> Result<usize, InjectError> {
    clear_code_caves(target, threads)?;
    let mut restored = 0;
    for agent in Agent::find_all(target) {
        agent.write(target.memory, field!(persistent.settings.follows_forks), 0)?;
        agent.set_tracing_state(target.memory, TracingState::Disabled)?;
        let journal = Journal::read(target.memory, &agent)?;
        let mut pages = PageCache::new(target.memory);
        let is_patched = |record: &&crate::probes::JournalRecord| {
            record.writes.first().is_some_and(|write| pages.contains_bytes(write.address, &write.replacement))
        };
        let changes: Vec<PatchChange> = journal.records.iter().filter(is_patched).map(PatchChange::Restore).collect();
        if !changes.is_empty() {
            Sandbox::restrict_agent_before_stop(Sandbox::inspect(target.pid).ok().as_ref(), &agent, target)?;
        }
        let layout = get_safepoint_layout(
            &agent,
            &journal.arenas,
            modules::MovedCode::find(target.pid, target.modules).writable,
        );
        restored += apply(threads, target.memory, layout, &changes, None)?.iter().flatten().count();
    }
    Ok(restored)
}

fn free_buffers(target: Target) -> Result<(), InjectError> {
    for agent in Agent::find_all(target) {
        // A run that ended normally has zeroed this.
        if agent.read(target.memory, field!(shared.control.process_id))? as u32 != 0 {
            match RemoteThread::acquire_any(target, &Sandbox::inspect(target.pid)?) {
                // The buffers are unused, and the next attach replaces them.
                Err(InjectError::AllThreadsAsleep(_)) => {}
                thread => Buffers::discard(&mut thread?, &agent)?,
            }
        }
    }
    Ok(())
}

/// A thread that was in a remote call when its server died needs the code cave until it has restored itself.
fn clear_code_caves(target: Target, threads: &mut ThreadGroup) -> Result<(), InjectError> {
    let deadline = Instant::now() + CAVE_TIMEOUT;
    for cave in CodeCave::list_candidates(target).filter(|cave| cave.is_filled(target.memory)) {
        threads.run_stops(StopPurpose::Inspect, |series| {
            let mut unwinder = Unwinder::new(target.modules);
            while Instant::now() < deadline {
                let mut stopped = series.stop()?;
                let mut threads = stopped.threads.iter_mut().filter_map(|thread| thread.get_registers().ok());
                let is_in_use = threads.any(|registers| {
                    let walk = unwinder.walk(DwarfRegisters::from(&registers), &mut StackMemory::new(target.memory));
                    walk.frames.iter().any(|frame| cave.range().contains(&frame.pc))
                });
                // Without their registers, the stacks of sleeping threads cannot be unwound for certain.
                let may_be_in_use = stopped.get_sleepers().iter().any(|sleeper| {
                    let stack = target.memory.read_up_to(sleeper.state.sp, MAX_REMOTE_CALL_STACK_BYTES);
                    let words = stack.as_chunks().0.iter().map(|&word| TargetAddr(u64::from_le_bytes(word)));
                    words.chain([sleeper.state.pc]).any(|address| cave.range().contains(&address))
                });
                if !is_in_use && !may_be_in_use && stopped.unstoppable_threads.is_empty() {
                    return cave.clear(target.memory, stopped.get_any_tracee());
                }
                drop(stopped);
                std::thread::sleep(Duration::from_millis(5));
            }
            Ok(())
        })?;
    }
    Ok(())
}

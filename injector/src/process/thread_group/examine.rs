//! Decides for each thread whether it is stopped or left asleep, and keeps track of those that are left asleep.

use super::{SEIZED, Sleeper, Sleepers, StopPurpose};
use crate::address::TargetAddr;
use crate::process::blocked_call::is_restartable;
use crate::process::maps::{self, Mapping};
use crate::process::memory::Memory;
use crate::process::safepoints::Safepoints;
use crate::process::status::{BlockedState, Status};
use crate::process::tracee::Tracee;
use crate::process::{Pid, is_kernel_worker, ptrace};
use nix::unistd::gettid;
use rustc_hash::FxHashSet;
use std::io;
use std::sync::Arc;

/// Handling this many threads one by one lengthens a stop by under a millisecond.
pub(super) const FEW_THREADS: usize = 32;

/// After these a thread does not simply go on at the next instruction. None of them waits interruptibly.
const CONTROL_FLOW_CALLS: [i64; 9] = [
    libc::SYS_clone,
    libc::SYS_clone3,
    libc::SYS_fork,
    libc::SYS_vfork,
    libc::SYS_execve,
    libc::SYS_execveat,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_rt_sigreturn,
];

pub(super) enum Verdict {
    Running,
    /// It sleeps in this call, which restarts after a stop, or it is stopped already.
    MustStop(BlockedState),
    /// It can be left asleep once the planned safepoints are installed.
    NeedsSafepoints,
    /// It is left asleep, or never runs the program's code.
    Done,
}

pub(super) struct ThreadTable<'a> {
    pid: Pid,
    memory: Arc<Memory>,
    pub purpose: StopPurpose<'a>,
    /// The thread of ours that started the series, and may have seized threads itself.
    pub caller: Pid,
    /// Whether the series runs on a thread whose exit releases `seized`.
    is_tracer_temporary: bool,
    pub mappings: Vec<Mapping>,
    pub sleepers: Sleepers,
    /// Kernel workers, and threads that have exited.
    pub ignored: FxHashSet<Pid>,
    /// The threads that we have seized and that are not part of a stop.
    pub seized: FxHashSet<Pid>,
    /// With few threads, stopping those whose calls restart is simpler than safepoints, and shows all their registers.
    has_few_threads: bool,
    /// Otherwise only this one is stopped, for the requests that need some stopped thread.
    delegate: Option<Pid>,
}

impl<'a> ThreadTable<'a> {
    pub fn new(pid: Pid, memory: Arc<Memory>, purpose: StopPurpose<'a>, caller: Pid) -> io::Result<Self> {
        Ok(Self {
            pid,
            memory,
            purpose,
            caller,
            is_tracer_temporary: gettid() != caller,
            mappings: maps::read(pid)?,
            sleepers: Sleepers::default(),
            ignored: FxHashSet::default(),
            seized: FxHashSet::default(),
            has_few_threads: Status::read(pid)?.get_number("Threads") as usize <= FEW_THREADS,
            delegate: None,
        })
    }

    pub fn get_safepoints(&mut self) -> Option<&mut Safepoints<'a>> {
        if let StopPurpose::Patch(safepoints) = &mut self.purpose { Some(safepoints) } else { None }
    }

    /// Removes and returns the sleepers that may have woken since they were examined.
    pub fn take_woken(&mut self) -> io::Result<Vec<Pid>> {
        let StopPurpose::Patch(safepoints) = &mut self.purpose else { return Ok(Vec::new()) };
        Ok(self.sleepers.remove_woken(safepoints.take_changed_counters()?))
    }

    pub fn examine(&mut self, id: Pid) -> io::Result<Verdict> {
        let state = BlockedState::read(id);
        if state.is_none_or(|state| state.pc.0 == 0) && !self.seized.contains(&id) && is_kernel_worker(self.pid, id) {
            self.ignored.insert(id);
            return Ok(Verdict::Done);
        }
        let Some(state) = state else { return Ok(Verdict::Running) };
        if self.prefers_stop(id, &state) {
            return Ok(Verdict::MustStop(state));
        }
        let mut paths = None;
        if let StopPurpose::Patch(safepoints) = &mut self.purpose {
            paths = safepoints.plan(state.pc, state.sp, &self.mappings);
            let is_reserved = |address: &TargetAddr| safepoints.is_reserved(&(*address..*address + 1));
            let has_conflict = paths.as_ref().is_none_or(|paths| paths.instructions.iter().any(is_reserved));
            if has_conflict && is_restartable(id, &state, &self.memory) {
                return Ok(Verdict::MustStop(state));
            }
            if paths.iter().flat_map(|paths| &paths.ends).any(|&(site, _)| !safepoints.is_installed(site)) {
                return Ok(Verdict::NeedsSafepoints);
            }
        }
        if self.is_tracer_temporary && !self.seized.contains(&id) {
            // A signal handler may have started before the thread was seized.
            return if self.seize(id)? { self.examine(id) } else { Ok(Verdict::MustStop(state)) };
        }
        // The state is that of a sleeper also in a ptrace stop, and in a stop by job control.
        if ptrace::peek_stop(id).is_some_and(|stop| stop != ptrace::Stop::Exited || self.is_tracer_temporary) {
            return Ok(Verdict::MustStop(state));
        }
        let stubs = self.get_safepoints().map(|safepoints| safepoints.get_stub_range());
        self.sleepers.insert(Sleeper::read(id, state, paths, stubs, &self.memory, &self.mappings));
        Ok(Verdict::Done)
    }

    fn prefers_stop(&mut self, id: Pid, state: &BlockedState) -> bool {
        if state.system_call.is_none_or(|call| CONTROL_FLOW_CALLS.contains(&call))
            || matches!(self.purpose, StopPurpose::Supervise)
            || self.get_safepoints().is_some_and(|safepoints| safepoints.is_waiting_at(state.pc))
        {
            return true;
        }
        let may_stop = self.has_few_threads || self.delegate.is_none_or(|delegate| delegate == id);
        let is_chosen = may_stop && is_restartable(id, state, &self.memory);
        if may_stop {
            self.delegate = is_chosen.then_some(id);
        }
        is_chosen
    }

    /// Seizes a thread without interrupting it, where it can be released so too. Returns whether it is seized.
    pub fn seize(&mut self, id: Pid) -> io::Result<bool> {
        if self.is_tracer_temporary && !self.seized.contains(&id) {
            let tracee = self.take_tracee(id)?;
            self.seized.extend(tracee.map(Tracee::into_seized));
        }
        Ok(self.seized.contains(&id))
    }

    /// `None` if the thread has exited or is a kernel worker, or if the caller of the series has seized it.
    pub fn take_tracee(&mut self, id: Pid) -> io::Result<Option<Tracee>> {
        if self.seized.remove(&id) {
            return Ok(Some(Tracee::from_seized(id)));
        }
        SEIZED.lock().expect("never poisoned").insert(id);
        let error = match Tracee::seize(id) {
            Ok(tracee) => return Ok(Some(tracee)),
            Err(error) => error,
        };
        match Status::read(id).ok().filter(|status| !status.has_exited() && !is_kernel_worker(self.pid, id)) {
            None => _ = self.ignored.insert(id),
            Some(status) if status.get_pid("TracerPid") == Some(self.caller) => {}
            Some(_) => return Err(error),
        }
        Ok(None)
    }

    /// Takes a seized thread that has stopped or exited by itself, usually for a signal.
    pub fn take_stopped(&mut self) -> Option<Tracee> {
        let id = match self.is_tracer_temporary {
            true => ptrace::find_changed_thread(),
            false => self.seized.iter().copied().find(|&id| ptrace::peek_stop(id).is_some()),
        };
        let id = id.filter(|id| self.seized.remove(id))?;
        self.sleepers.remove(id);
        Some(Tracee::from_seized(id))
    }
}

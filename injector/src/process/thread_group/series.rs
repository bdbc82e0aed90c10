//! A series of stops. The work that grows with the number of sleeping threads is done while the process runs.

use super::examine::{FEW_THREADS, ThreadTable, Verdict};
use super::run_tracker::RunState;
use super::{STOP_DURATIONS, Sleepers, StopPurpose, ThreadGroup};
use crate::process::children::find_blocked_vfork_children;
use crate::process::maps::{self, Mapping};
use crate::process::ptrace::{self, Stop};
use crate::process::status::{BlockedState, Status};
use crate::process::tracee::Tracee;
use crate::process::{Pid, list_threads};
use nix::errno::Errno;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

/// How long to wait for a thread to stop before checking its state.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(2);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);
const RETRY_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_micros(200);
/// How long a stop waits for running threads to sleep, reach a safepoint or turn out to compute. It waits on for one
/// that gets no CPU, which could not stop any sooner.
const SETTLING_TIMEOUT: Duration = Duration::from_millis(250);
/// The same before the stop, so that a computing thread is not paused for it.
const EARLY_SETTLING_TIMEOUT: Duration = Duration::from_millis(10);
const SETTLING_POLL_INTERVAL: Duration = Duration::from_micros(50);
/// How long a series waits for a thread to leave a system call after which no safepoint fits.
const UNGUARDED_TIMEOUT: Duration = Duration::from_secs(1);
const UNGUARDED_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A seized thread that gets a signal waits while this many others are examined.
const THREADS_PER_SIGNAL_CHECK: usize = 128;

pub struct StopSeries<'a> {
    group: &'a mut ThreadGroup,
    table: ThreadTable<'a>,
    unguarded_deadline: Option<Instant>,
}

/// The threads that one stop holds by ptrace.
pub struct HeldThreads {
    pub threads: Vec<Tracee>,
    /// Threads that were interrupted in an uninterruptible sleep, and so stop before they return to user mode, and
    /// `vfork_children`. Their registers cannot be changed.
    pub unstoppable_threads: Vec<BlockedState>,
    /// Other processes that share the address space, and so are stopped too.
    vfork_children: Vec<Tracee>,
    /// Those of `threads` and `unstoppable_threads`.
    ids: FxHashSet<Pid>,
    interrupt_times: FxHashMap<Pid, Instant>,
    start_time: Instant,
    all_stopped: Instant,
}

/// The process is stopped until this is dropped.
pub struct StoppedThreads<'s, 'a> {
    series: &'s mut StopSeries<'a>,
    held: HeldThreads,
}

/// Why an attempt to stop the process must be repeated.
enum Retry {
    /// Too many threads have got safepoints to examine them during the stop.
    NewSafepoints,
    /// The safepoints have opened by themselves, because we were delayed.
    LeaseExpired,
    /// A thread has just gone to sleep where no safepoint fits.
    UnguardedThread,
    RunningVforkChild(Pid),
    /// This kernel lets us write code only through a stopped thread.
    NoStoppedThread,
}

impl<'a> StopSeries<'a> {
    pub(super) fn new(group: &'a mut ThreadGroup, purpose: StopPurpose<'a>, caller: Pid) -> io::Result<Self> {
        let table = ThreadTable::new(group.pid, Arc::clone(&group.memory), purpose, caller)?;
        Ok(Self { group, table, unguarded_deadline: None })
    }

    pub fn stop(&mut self) -> io::Result<StoppedThreads<'_, 'a>> {
        let deadline = Instant::now() + RETRY_TIMEOUT;
        loop {
            let (to_stop, to_guard) = self.examine_threads()?;
            self.watch_running_threads(to_stop.clone());
            let mut held = HeldThreads::new();
            let outcome = self.hold_threads(&mut held, to_stop, to_guard);
            if matches!(outcome, Ok(None)) {
                held.all_stopped = Instant::now();
                return Ok(StoppedThreads { series: self, held });
            }
            self.resume_threads(&mut held);
            let cause = match outcome?.expect("the attempt has failed") {
                Retry::NewSafepoints | Retry::LeaseExpired | Retry::UnguardedThread => {
                    "the process could not be stopped in time"
                }
                Retry::RunningVforkChild(parent) => {
                    self.wait_for_vfork_child(parent, deadline);
                    "a thread keeps waiting for its vfork child"
                }
                Retry::NoStoppedThread => {
                    thread::sleep(RETRY_INTERVAL);
                    "this kernel can write code only through a stopped thread, and all sleep in system calls that a \
                     stop would disturb; try again when the process is active"
                }
            };
            if Instant::now() > deadline {
                return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
            }
        }
    }

    /// Examines all threads while the process runs. Returns those that must stop, and those that need safepoints.
    fn examine_threads(&mut self) -> io::Result<(Vec<Pid>, Vec<Pid>)> {
        let mut previous_count = usize::MAX;
        loop {
            self.release_stopped();
            self.table.take_woken()?;
            self.table.sleepers.remove_unguarded();
            let mut threads = list_threads(self.group.pid)?;
            threads.retain(|id| !self.table.sleepers.contains(*id) && !self.table.ignored.contains(id));
            let (mut to_stop, mut to_guard, mut sleeper_count) = (Vec::new(), Vec::new(), 0);
            for (index, &id) in threads.iter().enumerate() {
                match self.table.examine(id)? {
                    Verdict::Running | Verdict::MustStop(_) => to_stop.push(id),
                    Verdict::NeedsSafepoints => to_guard.push(id),
                    Verdict::Done => sleeper_count += 1,
                }
                if (index + 1).is_multiple_of(THREADS_PER_SIGNAL_CHECK) {
                    self.release_stopped();
                }
            }
            if self.table.get_safepoints().is_none() {
                return Ok((to_stop, to_guard));
            }
            if self.should_wait_for_unguarded() {
                thread::sleep(UNGUARDED_POLL_INTERVAL);
                self.table.mappings = maps::read(self.group.pid)?;
            } else if sleeper_count <= FEW_THREADS || sleeper_count > previous_count / 2 {
                return Ok((to_stop, to_guard));
            }
            // Otherwise all that have woken during a long pass would be examined again during the stop.
            previous_count = sleeper_count;
        }
    }

    /// Waits until each of `threads` has been seen asleep or computing.
    fn watch_running_threads(&mut self, mut threads: Vec<Pid>) {
        let start = Instant::now();
        loop {
            threads.retain(|&id| BlockedState::read(id).is_none() && self.group.runs.poll(id) != RunState::Computing);
            if threads.is_empty() || start.elapsed() > EARLY_SETTLING_TIMEOUT {
                return;
            }
            thread::sleep(RETRY_INTERVAL);
            self.release_stopped();
        }
    }

    fn hold_threads(
        &mut self,
        held: &mut HeldThreads,
        mut queue: Vec<Pid>,
        mut to_guard: Vec<Pid>,
    ) -> io::Result<Option<Retry>> {
        self.extend_lease()?;
        queue.extend(self.table.take_woken()?);
        loop {
            let mut interrupted = Vec::new();
            let outcome = self.interrupt_threads(held, &mut queue, &mut interrupted, &mut to_guard);
            if let Some(retry) = self.wait_for_stops(held, interrupted)?.or(outcome?) {
                return Ok(Some(retry));
            }
            if held.start_time.elapsed() > STOP_TIMEOUT {
                let cause = "the process keeps starting threads, or one of them gets no CPU time";
                return Err(io::Error::new(io::ErrorKind::TimedOut, cause));
            }
            if !queue.is_empty() {
                thread::sleep(SETTLING_POLL_INTERVAL);
                continue;
            }
            if let Some(&id) = to_guard.first() {
                self.table.seize(id)?;
            }
            let tracee = self.get_any_tracee(held);
            if held.threads.is_empty() && !self.can_write_code(tracee) {
                return Ok(Some(Retry::NoStoppedThread));
            }
            self.table.get_safepoints().map_or(Ok(()), |safepoints| safepoints.install_planned(tracee))?;
            if to_guard.len() > FEW_THREADS {
                return Ok(Some(Retry::NewSafepoints));
            }
            queue = match mem::take(&mut to_guard) {
                to_guard if !to_guard.is_empty() => to_guard,
                _ if self.should_wait_for_unguarded() => return Ok(Some(Retry::UnguardedThread)),
                _ if self.has_all_threads(held)? => return Ok(None),
                _ => self.list_missing_threads(held)?,
            };
        }
    }

    /// Examines each thread of `queue` again, and interrupts it at once if it must stop. Those that may be running
    /// inside a blocking call stay in `queue`.
    fn interrupt_threads(
        &mut self,
        held: &mut HeldThreads,
        queue: &mut Vec<Pid>,
        interrupted: &mut Vec<Tracee>,
        to_guard: &mut Vec<Pid>,
    ) -> io::Result<Option<Retry>> {
        for id in mem::take(queue) {
            if !self.extend_lease()? {
                return Ok(Some(Retry::LeaseExpired));
            }
            self.table.seize(id)?;
            let may_wait = held.start_time.elapsed() < SETTLING_TIMEOUT;
            let min_run_state = if may_wait { RunState::Computing } else { RunState::Progressing };
            let may_interrupt = match self.table.examine(id)? {
                Verdict::Done => continue,
                Verdict::NeedsSafepoints => {
                    to_guard.push(id);
                    continue;
                }
                Verdict::MustStop(state) => BlockedState::read_current(id) == Some(state),
                Verdict::Running => {
                    self.group.runs.poll(id) >= min_run_state && BlockedState::read_current(id).is_none()
                }
            };
            if !may_interrupt {
                queue.push(id);
                continue;
            }
            match self.table.take_tracee(id)? {
                Some(tracee) => {
                    tracee.interrupt();
                    held.interrupt_times.insert(id, Instant::now());
                    self.group.runs.record_stop(id);
                    interrupted.push(tracee);
                }
                None if self.table.ignored.contains(&id) => {}
                // The caller has interrupted it, and has given up waiting for the stop.
                None => held.add_unstoppable(id, BlockedState::read(id)),
            }
        }
        Ok(None)
    }

    fn should_wait_for_unguarded(&mut self) -> bool {
        self.table.get_safepoints().is_some()
            && self.table.sleepers.find_unguarded().is_some()
            && Instant::now() < *self.unguarded_deadline.get_or_insert_with(|| Instant::now() + UNGUARDED_TIMEOUT)
    }

    fn wait_for_stops(&mut self, held: &mut HeldThreads, interrupted: Vec<Tracee>) -> io::Result<Option<Retry>> {
        let mut outcome = Ok(None);
        let mut next_poll = Instant::now() + STOP_POLL_INTERVAL;
        for mut tracee in interrupted {
            let id = tracee.id();
            let stop = loop {
                if let Some(stop) = tracee.wait_until(next_poll) {
                    break Some(stop);
                }
                let Ok(status) = Status::read(id) else { break Some(Stop::Exited) };
                if status.has_exited() {
                    self.table.ignored.insert(id);
                    break None;
                }
                if let Some(blocked) = BlockedState::read(id).filter(|_| status.is_uninterruptible()) {
                    let clones = [libc::SYS_vfork, libc::SYS_clone, libc::SYS_clone3];
                    if blocked.system_call.is_some_and(|call| clones.contains(&call))
                        && held.stop_vfork_children(self.group.pid, id).is_none()
                    {
                        outcome = outcome.map(|_| Some(Retry::RunningVforkChild(id)));
                    }
                    held.add_unstoppable(id, Some(blocked));
                    break None;
                }
                if held.start_time.elapsed() > STOP_TIMEOUT {
                    let cause = "a thread does not stop; is its cgroup frozen?";
                    outcome = Err(io::Error::new(io::ErrorKind::TimedOut, cause));
                    break None;
                }
                if !self.extend_lease().unwrap_or(false) {
                    outcome = outcome.map(|retry| retry.or(Some(Retry::LeaseExpired)));
                }
                next_poll = Instant::now() + STOP_POLL_INTERVAL;
            };
            match stop {
                Some(Stop::Exited) => {}
                Some(_) => {
                    held.ids.insert(id);
                    held.threads.push(tracee);
                }
                None if tracee.is_borrowed() => {}
                None => _ = self.table.seized.insert(tracee.into_seized()),
            }
        }
        outcome
    }

    /// Every thread that we know of still exists, so equal counts mean that there is no other.
    fn has_all_threads(&mut self, held: &HeldThreads) -> io::Result<bool> {
        let pid = self.group.pid;
        let count = Status::read(pid)?.get_number("Threads") as usize;
        self.table.ignored.retain(|id| Path::new(&format!("/proc/{pid}/task/{id}")).exists());
        if self.group.memory.is_destroyed() {
            return Err(Errno::ESRCH.into());
        }
        Ok(count == held.ids.len() + self.table.sleepers.iter().len() + self.table.ignored.len())
    }

    fn list_missing_threads(&mut self, held: &HeldThreads) -> io::Result<Vec<Pid>> {
        self.table.sleepers.remove_unguarded();
        let ThreadTable { sleepers, ignored, .. } = &self.table;
        let mut threads = list_threads(self.group.pid)?;
        threads.retain(|id| !held.ids.contains(id) && !sleepers.contains(*id) && !ignored.contains(id));
        Ok(threads)
    }

    /// Returns false if a thread may have left a safepoint since the last call.
    fn extend_lease(&mut self) -> io::Result<bool> {
        self.table.get_safepoints().map_or(Ok(true), |safepoints| safepoints.close())
    }

    fn get_any_tracee(&self, held: &HeldThreads) -> Pid {
        let stopped = held.threads.first().map(Tracee::id);
        stopped.or_else(|| self.table.seized.iter().next().copied()).unwrap_or(self.group.pid)
    }

    /// Whether the series can write its code through `tracee`, which is not stopped.
    fn can_write_code(&self, tracee: Pid) -> bool {
        let address = match &self.table.purpose {
            StopPurpose::Patch(safepoints) => safepoints.get_own_code_address(),
            &StopPurpose::WriteUnreachable(address) => address,
            StopPurpose::Inspect | StopPurpose::Supervise => return true,
        };
        let memory = &self.group.memory;
        memory.write_code_at_once(tracee, address, &memory.read_up_to(address, 1)).is_ok()
    }

    /// The parent stops as soon as its child has exited or called `execve`, and must then be resumed.
    fn wait_for_vfork_child(&mut self, parent: Pid, deadline: Instant) {
        while self.table.seized.contains(&parent)
            && Instant::now() < deadline
            && find_blocked_vfork_children(self.group.pid, parent).is_none()
        {
            ptrace::wait_for_sigchld(STOP_POLL_INTERVAL);
            self.release_stopped();
        }
    }

    fn release_stopped(&mut self) {
        while let Some(tracee) = self.table.take_stopped() {
            drop(tracee);
        }
    }

    fn resume_threads(&mut self, held: &mut HeldThreads) {
        if let Some(safepoints) = self.table.get_safepoints() {
            safepoints.open();
        }
        let mut last = None;
        for tracee in held.threads.drain(..) {
            let was_running = !tracee.is_known_blocked();
            if let Some(observer) = self.group.pause_observer.as_ref().filter(|_| was_running) {
                observer(tracee.id(), held.all_stopped, held.interrupt_times[&tracee.id()].elapsed());
            }
            drop(last.replace(tracee));
        }
        // The last thread may preempt this one as soon as it is detached.
        let pause = held.start_time.elapsed();
        drop(last);
        held.vfork_children.clear();
        self.group.max_pause = self.group.max_pause.max(pause);
        STOP_DURATIONS.lock().expect("never poisoned").push(pause);
        self.release_stopped();
    }
}

impl Drop for StopSeries<'_> {
    fn drop(&mut self) {
        // Safepoints remain only after an error. If this fails too, they stay open until the next series removes them.
        let tracee = self.get_any_tracee(&HeldThreads::new());
        let _ = self.table.get_safepoints().map(|safepoints| safepoints.remove_all(tracee));
        self.release_stopped();
    }
}

impl HeldThreads {
    fn new() -> Self {
        let ((threads, unstoppable_threads, vfork_children, ids, interrupt_times), now) =
            (Default::default(), Instant::now());
        Self { threads, unstoppable_threads, vfork_children, ids, interrupt_times, start_time: now, all_stopped: now }
    }

    /// Without a `state` the thread is on its way to a stop, and is examined again.
    fn add_unstoppable(&mut self, id: Pid, state: Option<BlockedState>) {
        self.ids.extend(state.map(|_| id));
        self.unstoppable_threads.extend(state);
    }

    /// Waiting for a blocked child could deadlock: with `--follow` it waits for the server's reply before its `execve`.
    fn stop_vfork_children(&mut self, pid: Pid, parent: Pid) -> Option<()> {
        for child in find_blocked_vfork_children(pid, parent)? {
            let tracee = Tracee::stop(child, STOP_TIMEOUT).ok()?;
            self.unstoppable_threads.push(BlockedState::read(child)?);
            self.vfork_children.push(tracee);
        }
        Some(())
    }
}

impl StoppedThreads<'_, '_> {
    pub fn elapsed(&self) -> Duration {
        self.held.start_time.elapsed()
    }

    /// Any seized thread, for [`Memory::write_code`](crate::process::memory::Memory::write_code).
    pub fn get_any_tracee(&self) -> Pid {
        self.series.get_any_tracee(&self.held)
    }

    /// As of the start of the series.
    pub fn get_mappings(&self) -> &[Mapping] {
        &self.series.table.mappings
    }

    pub fn get_sleepers(&self) -> &Sleepers {
        &self.series.table.sleepers
    }

    /// For use after the last stop of the series.
    pub fn take_sleepers(&mut self) -> Sleepers {
        mem::take(&mut self.series.table.sleepers)
    }

    /// Must precede each step that relies on the safepoints. If it returns false, a new stop is needed.
    pub fn extend_lease(&mut self) -> io::Result<bool> {
        self.series.extend_lease()
    }

    /// The threads that were interrupted and have not stopped yet. The caller becomes responsible for them.
    pub fn take_pending_stops(&mut self) -> FxHashSet<Pid> {
        mem::take(&mut self.series.table.seized)
    }

    /// Ends the last stop of the series. Safepoints are removed while no thread runs through them.
    pub fn finish(self) -> io::Result<()> {
        let tracee = self.get_any_tracee();
        self.series.table.get_safepoints().map_or(Ok(()), |safepoints| safepoints.remove_all(tracee))
    }
}

impl Deref for StoppedThreads<'_, '_> {
    type Target = HeldThreads;

    fn deref(&self) -> &HeldThreads {
        &self.held
    }
}

impl DerefMut for StoppedThreads<'_, '_> {
    fn deref_mut(&mut self) -> &mut HeldThreads {
        &mut self.held
    }
}

impl Drop for StoppedThreads<'_, '_> {
    fn drop(&mut self) {
        self.series.resume_threads(&mut self.held);
    }
}

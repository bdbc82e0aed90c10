//! Follows threads by polling `/proc`, to tell without a stop what a stop would do to each.

use super::blocked_call::{StopEffect, get_stop_effect};
use super::memory::Memory;
use super::schedstat::Schedstat;
use super::status::{BlockedState, Status};
use super::{Pid, read_thread_stat_field};
use rustc_hash::FxHashMap;
use std::io;
use std::time::{Duration, Instant};

/// A thread can wake many times within one call, as it does for each byte of a terminal read with `VMIN`. After an
/// unrepairable wait, it is taken to have left the call only once it has used this much CPU time without sleeping.
const MIN_RUN_TIME: Duration = Duration::from_millis(1);

#[derive(Clone, Copy, Debug)]
pub enum Activity {
    Running,
    /// It has waited for a CPU since the first poll. It may have been woken by a timeout, which a stop would restart.
    Queued,
    /// Asleep or stopped, or woken and probably still in the call.
    Waiting(Wait),
}

#[derive(Clone, Copy, Debug)]
pub struct Wait {
    pub blocked: BlockedState,
    pub stop_effect: StopEffect,
    /// The thread would stop only once the wait has ended. Not determined for a restartable wait.
    pub is_uninterruptible: bool,
    /// The wait began after this time. `None` if it was in progress at the first poll.
    pub earliest_start: Option<Instant>,
}

impl Wait {
    /// Whether a stop could make the call fail or return early.
    pub fn is_unrepairable(&self) -> bool {
        self.stop_effect == StopEffect::Unrepairable && !self.is_uninterruptible
    }
}

#[derive(Clone, Copy)]
struct Observation {
    time: Instant,
    timeslice_count: u64,
    activity: Activity,
    /// Only after an unrepairable wait.
    run: Option<Run>,
}

/// A period in which a thread has not slept.
#[derive(Clone, Copy)]
pub(super) struct Run {
    pub sleep_count: u64,
    start_cpu_time: Duration,
    pub cpu_time: Duration,
}

impl Run {
    /// The run that `thread` is in now, which continues `previous` unless it has slept since. `None` if it has exited.
    pub fn read(thread: Pid, previous: Option<Self>) -> Option<Self> {
        let (cpu_time, _) = read_scheduler_counts(thread)?;
        let sleep_count = Status::read(thread).ok()?.get_number("voluntary_ctxt_switches");
        let continued = previous.filter(|run| run.sleep_count == sleep_count);
        Some(Self { sleep_count, start_cpu_time: continued.map_or(cpu_time, |run| run.start_cpu_time), cpu_time })
    }

    pub fn is_computing(self) -> bool {
        self.cpu_time >= self.start_cpu_time + MIN_RUN_TIME
    }
}

#[derive(Default)]
pub struct ActivityMonitor {
    observations: FxHashMap<Pid, Observation>,
}

impl ActivityMonitor {
    /// `None` if `thread` no longer exists.
    pub fn poll(&mut self, thread: Pid, memory: &Memory) -> Option<Activity> {
        let time = Instant::now();
        let (_, timeslice_count) = read_scheduler_counts(thread)?;
        let previous = self.observations.get(&thread).copied();
        let has_run = previous.is_none_or(|previous| previous.timeslice_count != timeslice_count);
        let blocked = match previous {
            // A thread that has had no CPU since is in the same call, which spares idle threads a second read.
            Some(Observation { activity: Activity::Waiting(wait), run: None, .. }) if !has_run => Some(wait.blocked),
            _ => BlockedState::read(thread),
        };
        let mut run = None;
        let activity = match (blocked, previous.map(|previous| previous.activity)) {
            (Some(blocked), Some(Activity::Waiting(wait))) if !has_run && wait.blocked == blocked => {
                Activity::Waiting(wait)
            }
            (Some(blocked), _) => {
                Activity::Waiting(classify_wait(thread, blocked, memory, previous.map(|previous| previous.time))?)
            }
            (None, Some(Activity::Waiting(wait))) if wait.is_unrepairable() => {
                let has_left_call = run.insert(Run::read(thread, previous?.run)?).is_computing();
                if has_left_call { Activity::Running } else { Activity::Waiting(wait) }
            }
            (None, Some(Activity::Queued)) if !has_run => Activity::Queued,
            // A thread that is on a CPU has had one more timeslice than it has had context switches.
            (None, None) if timeslice_count <= Status::read(thread).ok()?.count_context_switches() => Activity::Queued,
            (None, _) => Activity::Running,
        };
        self.observations.insert(thread, Observation { time, timeslice_count, activity, run });
        Some(activity)
    }

    /// The start of the next wait that `thread` is seen in will be unknown.
    pub fn remove(&mut self, thread: Pid) {
        self.observations.remove(&thread);
    }

    /// Removes the threads that have not been polled within `max_age`.
    pub fn remove_stale(&mut self, max_age: Duration) {
        let now = Instant::now();
        self.observations.retain(|_, observation| now - observation.time < max_age);
    }
}

/// Waits until `thread` is not [`Activity::Queued`], and returns whether it is then running. It could not have stopped
/// any sooner.
pub fn wait_until_scheduled(thread: Pid, memory: &Memory, timeout: Duration) -> io::Result<bool> {
    const POLL_INTERVAL: Duration = Duration::from_micros(100);
    let (mut monitor, start) = (ActivityMonitor::default(), Instant::now());
    loop {
        match monitor.poll(thread, memory) {
            Some(Activity::Queued) if start.elapsed() > timeout => return Err(io::ErrorKind::TimedOut.into()),
            Some(Activity::Queued) => std::thread::sleep(POLL_INTERVAL),
            activity => return Ok(matches!(activity, Some(Activity::Running))),
        }
    }
}

fn classify_wait(thread: Pid, blocked: BlockedState, memory: &Memory, earliest_start: Option<Instant>) -> Option<Wait> {
    let stop_effect = get_stop_effect(thread, &blocked, memory);
    let mut wait = Wait { blocked, stop_effect, is_uninterruptible: false, earliest_start };
    if stop_effect != StopEffect::Restartable {
        let status = Status::read(thread).ok()?;
        wait.is_uninterruptible = status.is_uninterruptible();
        // The wait may have been uninterruptible, or a ptrace stop. If it was neither, a later poll finds it again.
        if status.is_running() {
            wait.stop_effect = StopEffect::Repairable;
            wait.earliest_start = None;
        }
        // Job control or a tracer has interrupted the call already.
        if status.get_field("State").is_some_and(|state| state.starts_with(['T', 't'])) {
            wait.stop_effect = StopEffect::Restartable;
        }
    }
    Some(wait)
}

/// The CPU time of `thread`, and how often it has been given a CPU.
fn read_scheduler_counts(thread: Pid) -> Option<(Duration, u64)> {
    const USER_TIME_FIELD: usize = 14;
    let times = Schedstat::open_by_id(thread).ok().and_then(|file| file.read());
    if let Some(times) = times.filter(|times| times.timeslice_count > 0) {
        return Some((Duration::from_nanos(times.cpu_ns), times.timeslice_count));
    }
    // The kernel keeps no scheduler statistics, so a runnable thread is taken to have a CPU.
    let status = Status::read(thread).ok()?;
    let user_time = Duration::from_millis(10 * read_thread_stat_field(thread, thread, USER_TIME_FIELD)?);
    Some((user_time, status.count_context_switches() + u64::from(status.is_running())))
}

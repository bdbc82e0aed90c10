//! Keeps all threads of a process from running its code, for a series of short stops.
//!
//! A ptrace stop interrupts a system call as a signal does, so only running threads are stopped. A sleeping thread is
//! only seized, which keeps it out of signal handlers, and is held at a [safepoint](super::safepoints) if it wakes.

mod examine;
mod run_tracker;
mod series;
mod sleepers;

pub use series::{StopSeries, StoppedThreads};
pub use sleepers::{Sleeper, Sleepers};

use super::memory::Memory;
use super::safepoints::Safepoints;
use super::status::Status;
use super::{Pid, list_threads, ptrace, scheduling};
use crate::address::TargetAddr;
use nix::unistd::gettid;
use run_tracker::RunTracker;
use rustc_hash::FxHashSet;
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

const REAPER_INTERVAL: Duration = Duration::from_millis(100);

/// The threads of the series in progress.
static SEIZED: LazyLock<Mutex<FxHashSet<Pid>>> = LazyLock::new(|| {
    thread::spawn(reap_for_exec);
    Mutex::default()
});

/// Of the stops of all processes, also of those that are stopped only once.
static STOP_DURATIONS: Mutex<Vec<Duration>> = Mutex::new(Vec::new());

/// The durations of the stops since the last call.
pub fn take_stop_durations() -> Vec<Duration> {
    std::mem::take(&mut STOP_DURATIONS.lock().expect("never poisoned"))
}

/// The threads of one process, and the state that persists between series of stops.
pub struct ThreadGroup {
    pid: Pid,
    memory: Arc<Memory>,
    runs: RunTracker,
    pub max_pause: Duration,
    pub pause_observer: Option<PauseObserver>,
}

/// Called before a thread that was running is resumed, with its id, the time at which all threads had stopped, and the
/// time since its interrupt.
pub type PauseObserver = Box<dyn Fn(Pid, Instant, Duration) + Send + Sync>;

/// What the stops of a series are for, which decides how they treat sleeping threads.
pub enum StopPurpose<'a> {
    /// Reading the threads' states. A sleeping thread may wake and run.
    Inspect,
    /// Writing code that no thread can reach, of which this is an address. A sleeping thread may wake and run.
    WriteUnreachable(TargetAddr),
    /// Changing code that threads may run.
    Patch(Box<Safepoints<'a>>),
    /// Keeping every thread under ptrace afterwards, for which sleeping ones are interrupted too.
    Supervise,
}

impl ThreadGroup {
    pub fn new(pid: Pid, memory: Arc<Memory>) -> Self {
        ptrace::block_sigchld();
        Self { pid, memory, runs: RunTracker::default(), max_pause: Duration::ZERO, pause_observer: None }
    }

    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Runs `work`, which stops the process any number of times.
    ///
    /// Only the exit of its tracer releases a seized thread without waking it, so `work` gets a thread of its own,
    /// unless the calling one is the tracer of the process.
    pub fn run_stops<T: Send, E: From<io::Error> + Send>(
        &mut self,
        purpose: StopPurpose,
        work: impl FnOnce(&mut StopSeries) -> Result<T, E> + Send,
    ) -> Result<T, E> {
        let caller = gettid();
        let is_inline = matches!(purpose, StopPurpose::Supervise) || self.find_tracer() == Some(caller);
        let run = || work(&mut StopSeries::new(self, purpose, caller)?);
        let result = if is_inline { run() } else { run_on_tracer_thread(run) };
        SEIZED.lock().expect("never poisoned").clear();
        result
    }

    /// The tracer of the first thread that has not exited.
    fn find_tracer(&self) -> Option<Pid> {
        let read_if_alive = |thread| Status::read(thread).ok().filter(|status| !status.has_exited());
        let status =
            read_if_alive(self.pid).or_else(|| list_threads(self.pid).ok()?.into_iter().find_map(read_if_alive));
        status?.get_pid("TracerPid")
    }
}

/// Returns once the kernel has detached the threads that `work` has left seized.
fn run_on_tracer_thread<T: Send>(work: impl FnOnce() -> T + Send) -> T {
    let inherit_scheduling = scheduling::capture_thread_settings();
    let run = || {
        inherit_scheduling();
        (gettid(), work())
    };
    let joined = thread::scope(|scope| scope.spawn(run).join());
    let (tracer, result) = joined.unwrap_or_else(|panic| std::panic::resume_unwind(panic));
    ptrace::wait_for_tracer_exit(tracer);
    result
}

/// A thread that calls `exec` waits until its killed siblings are reaped, while holding a lock that `PTRACE_SEIZE`
/// needs. So a thread other than the seizing one must reap them.
fn reap_for_exec() {
    loop {
        thread::sleep(REAPER_INTERVAL);
        let threads: Vec<Pid> = SEIZED.lock().expect("never poisoned").iter().copied().collect();
        for thread in threads {
            _ = ptrace::peek_stop(thread);
        }
    }
}

//! Tells running threads that compute from those that may be inside a blocking system call.
//!
//! A thread in such a call runs too: as it enters, and when part of its data or its timeout has woken it. But it soon
//! sleeps again, or returns.

use crate::process::Pid;
use crate::process::activity::Run;
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// Since an earlier poll, a thread may have slept for a whole timeout.
const MAX_POLL_AGE: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum RunState {
    /// It has not been seen to use CPU time just now. Its timeout may have woken it, which a stop would restart.
    Queued,
    Progressing,
    /// It has been seen to compute since it last slept, or has exited.
    Computing,
}

#[derive(Default)]
pub(super) struct RunTracker(FxHashMap<Pid, (Run, Instant)>);

impl RunTracker {
    /// For a thread that is runnable.
    pub fn poll(&mut self, id: Pid) -> RunState {
        let previous = self.0.remove(&id);
        let Some(run) = Run::read(id, previous.map(|(run, _)| run)) else { return RunState::Computing };
        self.0.insert(id, (run, Instant::now()));
        match previous {
            _ if run.is_computing() => RunState::Computing,
            Some((earlier, time)) if run.cpu_time > earlier.cpu_time && time.elapsed() < MAX_POLL_AGE => {
                RunState::Progressing
            }
            _ => RunState::Queued,
        }
    }

    /// Our own stop counts as a sleep, and does not end a run.
    pub fn record_stop(&mut self, id: Pid) {
        self.0.entry(id).and_modify(|(run, _)| run.sleep_count += 1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::process::status::BlockedState;
    use nix::unistd::gettid;
    use std::sync::mpsc;

    #[test]
    fn only_a_thread_that_uses_cpu_time_stops_being_queued() {
        let mut tracker = RunTracker::default();
        let (sender, receiver) = mpsc::sync_channel(1);
        let (release_sender, release_receiver) = mpsc::channel::<()>();
        std::thread::spawn(move || sender.send(gettid()).map(|()| release_receiver.recv()));
        let idle_thread = receiver.recv().unwrap();
        while BlockedState::read(idle_thread).is_none_or(|state| state.system_call != Some(libc::SYS_futex)) {
            std::thread::yield_now();
        }
        while tracker.poll(gettid()) != RunState::Computing {
            assert_eq!(tracker.poll(idle_thread), RunState::Queued);
        }
        drop(release_sender);
    }
}

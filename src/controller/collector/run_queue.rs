//! Measures how long the target's threads wait for a CPU, by which `diff` tells preemption from a regression.

use crate::trace::Scheduling;
use attach_injector::process::schedstat::{Schedstat, SchedulerTimes};
use attach_injector::process::{self, Pid};
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// A thread's counters vanish when it exits, so they are read periodically.
const MIN_READ_INTERVAL: Duration = Duration::from_millis(100);
/// With many threads, the interval is this multiple of the time that a read takes.
const READ_COST_FACTOR: u32 = 500;
/// Reading more threads would delay the collector.
const MAX_THREADS: usize = 256;
/// The wait is unknown if threads that exited between two reads used more than this share of the CPU time.
const MAX_UNOBSERVED_CPU_SHARE: f64 = 0.25;
/// The counters of a running thread lag by up to a scheduler tick.
const TICK_NS: f64 = 10e6;

pub struct RunQueueMeter {
    pid: Pid,
    threads: FxHashMap<Pid, Scheduling>,
    /// The increase of all threads' counters since the first read.
    observed: Scheduling,
    /// The process's CPU time at the first and at the last successful read. `None` if the first failed.
    cpu_times: Option<(Duration, Duration)>,
    last_read: Instant,
    next_read: Instant,
}

impl RunQueueMeter {
    pub fn start(pid: Pid) -> Self {
        let now = Instant::now();
        let (threads, cpu_time) = read_counters(pid).unzip();
        Self {
            pid,
            threads: threads.unwrap_or_default(),
            observed: Scheduling::default(),
            cpu_times: cpu_time.map(|time| (time, time)),
            last_read: now,
            next_read: now + MIN_READ_INTERVAL,
        }
    }

    pub fn update_if_due(&mut self, now: Instant) {
        if now >= self.next_read && self.cpu_times.is_some() {
            let start = Instant::now();
            self.update();
            self.next_read =
                start + MIN_READ_INTERVAL.max(READ_COST_FACTOR * start.elapsed()).min(Duration::from_secs(1));
        }
    }

    fn update(&mut self) {
        let Some((threads, cpu_time)) = read_counters(self.pid) else { return };
        for (thread, counters) in &threads {
            let earlier = self.threads.get(thread).copied().unwrap_or_default();
            self.observed.cpu_ns += counters.cpu_ns.saturating_sub(earlier.cpu_ns);
            self.observed.run_queue_ns += counters.run_queue_ns.saturating_sub(earlier.run_queue_ns);
        }
        self.threads = threads;
        self.cpu_times = self.cpu_times.map(|(first, _)| (first, cpu_time));
        self.last_read = Instant::now();
    }

    /// Returns `None` if too much of the process went unobserved.
    pub fn finish(mut self) -> Option<Scheduling> {
        self.update();
        let (first, last) = self.cpu_times?;
        extrapolate(self.observed, last.saturating_sub(first), self.last_read.elapsed())
    }
}

/// Scales `observed` up to the process's `cpu_time`. A process that was reaped before its last read may have waited for
/// all of `unobserved_time`.
fn extrapolate(observed: Scheduling, cpu_time: Duration, unobserved_time: Duration) -> Option<Scheduling> {
    let cpu_ns = (cpu_time.as_nanos() as u64).max(observed.cpu_ns);
    let unobserved_cpu_ns = (cpu_ns - observed.cpu_ns) as f64;
    let factor = (cpu_ns as f64 / observed.cpu_ns.max(1) as f64).min(1.0 / (1.0 - MAX_UNOBSERVED_CPU_SHARE));
    let run_queue_ns = (observed.run_queue_ns as f64 * factor) as u64 + unobserved_time.as_nanos() as u64;
    (unobserved_cpu_ns <= (cpu_ns as f64 * MAX_UNOBSERVED_CPU_SHARE).max(TICK_NS))
        .then_some(Scheduling { cpu_ns, run_queue_ns })
}

/// The counters of each thread, and the CPU time of the process, which includes that of exited threads.
fn read_counters(pid: Pid) -> Option<(FxHashMap<Pid, Scheduling>, Duration)> {
    let read_thread = |thread: Pid| {
        let SchedulerTimes { cpu_ns, run_queue_ns, .. } = Schedstat::open(pid, thread).ok()?.read()?;
        Some((thread, Scheduling { cpu_ns, run_queue_ns }))
    };
    let thread_ids = process::list_threads(pid).ok().filter(|ids| ids.len() <= MAX_THREADS)?;
    let threads: FxHashMap<_, _> = thread_ids.into_iter().filter_map(read_thread).collect();
    (!threads.is_empty()).then_some(threads).zip(process::get_cpu_time(pid))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wait_is_extrapolated_to_exited_threads_or_unknown() {
        let observed = Scheduling { cpu_ns: 800_000_000, run_queue_ns: 400_000_000 };
        let get_wait_ms = |cpu_ms, unobserved_ms| {
            let total = extrapolate(observed, Duration::from_millis(cpu_ms), Duration::from_millis(unobserved_ms));
            total.map(|total| total.run_queue_ns / 1_000_000)
        };
        assert_eq!([get_wait_ms(800, 0), get_wait_ms(1000, 0), get_wait_ms(800, 30)], [400, 500, 430].map(Some));
        assert_eq!(get_wait_ms(2000, 0), None);
    }
}

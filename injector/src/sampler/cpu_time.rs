//! Makes the weights of a thread's samples add up to its CPU time.
//!
//! The clocks are read before the samples that were taken until then are added, so a remainder is never too large.

use crate::process::schedstat::Schedstat;
use crate::process::{self, Pid, list_threads, read_thread_stat_field};
use rustc_hash::FxHashMap;
use std::time::{Duration, Instant};

/// The unit of times in `/proc`, and the longest scheduler tick, by which the clock of a running thread lags.
pub(super) const TICK_NS: u64 = 10_000_000;
const USER_TIME_FIELD: usize = 14;
const SYSTEM_TIME_FIELD: usize = 15;
/// A thread that has not run for this long is checked only when the others do not explain the process's CPU time.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);
/// Reading the clocks of all threads may take one part in this many of our time.
const SCAN_INTERVAL_FACTOR: u32 = 200;

/// `None` if the thread has exited. gVisor has no `schedstat`.
pub(super) fn read_thread_clock(pid: Pid, thread: Pid) -> Option<u64> {
    let read_ticks = |field| read_thread_stat_field(pid, thread, field);
    match Schedstat::open(pid, thread) {
        Ok(file) => Some(file.read()?.cpu_ns),
        Err(_) => Some(TICK_NS * (read_ticks(USER_TIME_FIELD)? + read_ticks(SYSTEM_TIME_FIELD)?)),
    }
}

fn read_process_clock(pid: Pid) -> Option<u64> {
    process::get_cpu_time(pid).map(|time| time.as_nanos() as u64)
}

fn read_system_time(pid: Pid) -> Option<u64> {
    process::read_stat_field(pid, SYSTEM_TIME_FIELD).map(|ticks| TICK_NS * ticks)
}

struct ThreadAccount {
    /// The clock's value when sampling began, plus all weights since.
    accounted_ns: u64,
    clock_ns: u64,
    /// By how much the weights are known to exceed the clock: perf's timer also runs while the hypervisor steals the CPU.
    excess_ns: u64,
    last_active: Instant,
    has_exited: bool,
}

impl ThreadAccount {
    fn new(clock_ns: u64) -> Self {
        Self { accounted_ns: clock_ns, clock_ns, excess_ns: 0, last_active: Instant::now(), has_exited: false }
    }
}

/// The CPU time of one process.
pub(super) struct CpuAccount {
    pid: Pid,
    threads: FxHashMap<Pid, ThreadAccount>,
    /// As in [`ThreadAccount`], for all threads that there have been.
    accounted_ns: u64,
    clock_ns: u64,
    /// The part of `accounted_ns` that belongs to threads that have exited.
    exited_accounted_ns: u64,
    /// Takes the remainder of all threads that have exited, whose clocks cannot be read.
    last_exited_thread: Pid,
    /// Whether the last reading covered every thread.
    has_read_all: bool,
    next_scan: Instant,
    initial_system_ns: u64,
    kernel_remainder_ns: u64,
}

impl CpuAccount {
    /// For a process that was created after sampling began.
    pub fn from_birth(pid: Pid) -> Self {
        Self {
            pid,
            threads: FxHashMap::default(),
            accounted_ns: 0,
            clock_ns: 0,
            exited_accounted_ns: 0,
            last_exited_thread: pid,
            has_read_all: false,
            next_scan: Instant::now(),
            initial_system_ns: 0,
            kernel_remainder_ns: 0,
        }
    }

    pub fn from_now(pid: Pid) -> Self {
        let read = |thread| Some((thread, ThreadAccount::new(read_thread_clock(pid, thread)?)));
        let threads: FxHashMap<_, _> = list_threads(pid).unwrap_or_default().into_iter().filter_map(read).collect();
        let clock_ns = read_process_clock(pid).unwrap_or(0);
        Self {
            accounted_ns: clock_ns,
            clock_ns,
            exited_accounted_ns: clock_ns.saturating_sub(threads.values().map(|thread| thread.clock_ns).sum()),
            threads,
            initial_system_ns: read_system_time(pid).unwrap_or(0),
            ..Self::from_birth(pid)
        }
    }

    pub fn has_thread(&self, thread: Pid) -> bool {
        self.threads.contains_key(&thread)
    }

    pub fn get_thread_count(&self) -> usize {
        self.threads.len()
    }

    pub fn is_idle(&self, thread: Pid, now: Instant) -> bool {
        self.threads.get(&thread).is_some_and(|account| now > account.last_active + IDLE_TIMEOUT)
    }

    pub fn get_unaccounted_ns(&self, thread: Pid, clock_ns: u64) -> u64 {
        clock_ns.saturating_sub(self.threads.get(&thread).map_or(0, |account| account.accounted_ns))
    }

    /// Returns the weight of a sample that is taken after every `period_ns` of CPU time.
    pub fn add_periodic_sample(&mut self, thread: Pid, period_ns: u64) -> u64 {
        self.add_sample(thread, |account| {
            let correction_ns = account.excess_ns.min(period_ns / 2);
            account.excess_ns -= correction_ns;
            period_ns - correction_ns
        })
    }

    /// Returns the weight of a sample that stands for all CPU time up to `clock_ns`.
    pub fn add_sample_at(&mut self, thread: Pid, clock_ns: u64) -> u64 {
        self.add_sample(thread, |account| clock_ns.saturating_sub(account.accounted_ns))
    }

    fn add_sample(&mut self, thread: Pid, get_weight_ns: impl FnOnce(&mut ThreadAccount) -> u64) -> u64 {
        let account = self.threads.entry(thread).or_insert_with(|| ThreadAccount::new(0));
        let weight_ns = get_weight_ns(account);
        account.accounted_ns += weight_ns;
        account.last_active = Instant::now();
        self.accounted_ns += weight_ns;
        weight_ns
    }

    /// `is_final` reads the clock of every thread, whatever that costs.
    pub fn read_clocks(&mut self, is_final: bool) {
        let start = Instant::now();
        self.has_read_all = false;
        // A process that has been reaped has no clock, and one with a reused id may have any.
        let Some(clock_ns) = read_process_clock(self.pid).filter(|&clock_ns| clock_ns >= self.clock_ns) else { return };
        let has_run = std::mem::replace(&mut self.clock_ns, clock_ns) < clock_ns;
        let known_ns = self.exited_accounted_ns + self.threads.values().map(|thread| thread.clock_ns).sum::<u64>();
        self.has_read_all = is_final || clock_ns > known_ns && start >= self.next_scan;
        if self.has_read_all {
            for thread in list_threads(self.pid).unwrap_or_default() {
                self.threads.entry(thread).or_insert_with(|| ThreadAccount::new(0));
            }
        }
        for (&thread, account) in &mut self.threads {
            if !self.has_read_all && !(has_run && start <= account.last_active + IDLE_TIMEOUT) {
                continue;
            }
            let Some(clock_ns) = read_thread_clock(self.pid, thread) else {
                account.has_exited = true;
                continue;
            };
            if std::mem::replace(&mut account.clock_ns, clock_ns) < clock_ns {
                account.last_active = start;
            }
            account.excess_ns = account.accounted_ns.saturating_sub(clock_ns + TICK_NS);
        }
        if self.has_read_all {
            self.next_scan = start + (start.elapsed() * SCAN_INTERVAL_FACTOR).min(IDLE_TIMEOUT);
        }
    }

    /// Returns the CPU time that no sample stands for, of each thread that has at least `min_ns` of it or has exited.
    pub fn take_remainders(&mut self, min_ns: u64) -> Vec<(Pid, u64)> {
        let mut remainders = Vec::new();
        let mut live_ns = 0;
        self.threads.retain(|&thread, account| {
            // A thread may have come and gone unread. Its CPU time is then in the process's clock.
            let is_unread = self.has_read_all && account.clock_ns == 0;
            if account.has_exited || is_unread && read_thread_clock(self.pid, thread).is_none() {
                self.exited_accounted_ns += account.accounted_ns;
                self.last_exited_thread = thread;
                return false;
            }
            live_ns += account.clock_ns;
            let remainder_ns = account.clock_ns.saturating_sub(account.accounted_ns);
            if remainder_ns >= min_ns.max(1) {
                account.accounted_ns += remainder_ns;
                self.accounted_ns += remainder_ns;
                remainders.push((thread, remainder_ns));
            }
            true
        });
        let exited_ns = self.clock_ns.saturating_sub(live_ns + self.exited_accounted_ns);
        let exited_ns = exited_ns.min(self.clock_ns.saturating_sub(self.accounted_ns));
        if self.has_read_all && exited_ns > 0 {
            self.exited_accounted_ns += exited_ns;
            self.accounted_ns += exited_ns;
            remainders.push((self.last_exited_thread, exited_ns));
        }
        remainders
    }

    /// Returns how much of `remainder_ns` is plausibly kernel time. The kernel's own figure is an estimate from its
    /// ticks, so it serves only as a generous bound.
    pub fn take_kernel_time(&mut self, remainder_ns: u64) -> u64 {
        let system_ns = read_system_time(self.pid).map(|total_ns| total_ns.saturating_sub(self.initial_system_ns));
        let bound_ns = system_ns.map_or(u64::MAX, |system_ns| system_ns + system_ns / 4 + 2 * TICK_NS);
        let kernel_ns = remainder_ns.min(bound_ns.saturating_sub(self.kernel_remainder_ns));
        self.kernel_remainder_ns += kernel_ns;
        kernel_ns
    }
}

//! The sample source for where perf events are forbidden. It stops one running thread at a time, to copy its stack.
//!
//! A thread is seized only for its stop, and nothing is left to undo if we die during one: the kernel detaches it.

use super::SamplerStops;
use super::collector::{ACCOUNTING_INTERVAL, Collector, Observation};
use super::cpu_time::{CpuAccount, read_thread_clock};
use super::stack_size::StackSize;
use crate::address::TargetAddr;
use crate::arch::Registers;
use crate::process::activity::{Activity, ActivityMonitor, Wait};
use crate::process::ptrace::{self, Stop};
use crate::process::schedstat::{Schedstat, SchedulerTimes};
use crate::process::seize_lock::{self, SamplerGuard};
use crate::process::status::{BlockedState, Status};
use crate::process::tracee::Tracee;
use crate::process::{self, Pid, partial_io, scheduling};
use crate::unwind::DwarfRegisters;
use nix::time::ClockId;
use rustc_hash::FxHashMap;
use std::collections::VecDeque;
use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

const MAX_STACK_BYTES: u64 = 512 << 10;
/// A thread may need this long to get a CPU and stop. The server cannot stop the process meanwhile.
const STOP_TIMEOUT: Duration = Duration::from_secs(1);
const WATCHDOG_INTERVAL: Duration = Duration::from_millis(250);
/// With many threads the rate falls, so that we use at most one part in this many of a CPU.
const CPU_TIME_FACTOR: u32 = 5;
/// A sample stands for the thread's CPU time since its last, up to this many periods. More is a remainder.
const MAX_PERIODS_PER_SAMPLE: u32 = 20;
/// Beyond this many threads, idle ones are checked only by the accounting.
const MAX_THREADS_ALWAYS_POLLED: usize = 64;
const MAX_WAIT_SITES: usize = 8;
/// A thread is not stopped for this long after it was seen in a call that a stop would end early. It may be in that
/// call again, or still, while it runs.
const UNREPAIRABLE_WAIT_TIMEOUT: Duration = Duration::from_secs(1);
const QUEUED_IN_KERNEL_TIMEOUT: Duration = Duration::from_millis(100);
/// A thread that was queued at most this long before we woke up was preempted by us, at a random instant.
const CONTEXT_SWITCH_TIME: Duration = Duration::from_micros(20);
/// No `mmap` records tell us when a library takes the place of another.
const MODULES_INTERVAL: Duration = Duration::from_secs(1);

/// What polling has shown of a thread's blocking system calls.
#[derive(Default)]
struct WaitHistory {
    /// The numbers and stack pointers of the latest ones.
    sites: VecDeque<(i64, TargetAddr)>,
    last_unrepairable_wait: Option<Instant>,
    /// When it was last found waiting for a CPU at the end of a system call.
    last_queued_in_kernel: Option<Instant>,
}

impl WaitHistory {
    fn add_wait(&mut self, wait: &Wait) {
        let asleep = &wait.blocked;
        let Some(number) = asleep.system_call else { return };
        if wait.is_unrepairable() {
            self.last_unrepairable_wait = Some(Instant::now());
        }
        if !self.sites.contains(&(number, asleep.sp)) {
            self.sites.truncate(MAX_WAIT_SITES - 1);
            self.sites.push_front((number, asleep.sp));
        }
    }

    /// Whether a thread that was waiting for a CPU is where its CPU time goes.
    ///
    /// Threads are queued at the end of system calls, after being woken or after waking others, far more often than their
    /// kernel time warrants. Dropping only those samples would err the other way, so such a thread loses all that find
    /// it queued. For others the timer tick preempts at a random instruction.
    fn is_queued_sample_unbiased(&mut self, is_in_kernel: bool) -> bool {
        if is_in_kernel {
            self.last_queued_in_kernel = Some(Instant::now());
        }
        self.last_queued_in_kernel.is_none_or(|time| time.elapsed() > QUEUED_IN_KERNEL_TIMEOUT)
    }

    fn may_be_in_unrepairable_call(&self) -> bool {
        self.last_unrepairable_wait.is_some_and(|time| time.elapsed() < UNREPAIRABLE_WAIT_TIMEOUT)
    }
}

/// A seized thread that has not stopped. Only the exit of its tracer thread releases it.
struct StuckTracee(SamplerGuard);

struct Capture {
    registers: Registers,
    stack: Vec<u8>,
    ticks: u64,
    /// Before the interrupt, and during the stop.
    times: Option<(SchedulerTimes, SchedulerTimes)>,
    stop_duration: Duration,
    /// It was waiting for a CPU already when we woke up.
    was_queued: bool,
}

pub(super) struct PtraceSource {
    period: Duration,
    collector: Collector,
    stack_size: StackSize,
    histories: FxHashMap<Pid, WaitHistory>,
    monitor: ActivityMonitor,
    /// When the tracer thread last began to run.
    last_wake: Instant,
    next_accounting: Instant,
    next_modules_refresh: Instant,
}

impl PtraceSource {
    pub fn new(period: Duration, collector: Collector) -> Self {
        let (now, stack_size) = (Instant::now(), StackSize::new(MAX_STACK_BYTES));
        Self {
            period,
            collector,
            stack_size,
            histories: FxHashMap::default(),
            monitor: ActivityMonitor::default(),
            last_wake: now,
            next_accounting: now,
            next_modules_refresh: now,
        }
    }

    /// Samples on a tracer thread, which the calling thread watches and replaces when it is stuck.
    pub fn run(mut self, is_stopped: &AtomicBool) {
        loop {
            let (sender, receiver) = mpsc::channel();
            let (tracer, result) = thread::scope(|scope| {
                let source = &mut self;
                let handle = scope.spawn(move || {
                    scheduling::request_short_time_slice();
                    let _ = sender.send(nix::unistd::gettid());
                    source.sample_until(is_stopped)
                });
                let tracer = receiver.recv().expect("the tracer thread starts");
                while receiver.recv_timeout(WATCHDOG_INTERVAL) == Err(mpsc::RecvTimeoutError::Timeout) {
                    ptrace::interrupt_wait(tracer);
                }
                (tracer, handle.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            });
            if result.is_ok() {
                break;
            }
            ptrace::wait_for_tracer_exit(tracer);
        }
        self.account(true);
        self.collector.flush();
    }

    fn sample_until(&mut self, is_stopped: &AtomicBool) -> Result<(), StuckTracee> {
        let read_own_clock = || ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from);
        let mut next_round = Instant::now();
        while !is_stopped.load(Relaxed) {
            if Instant::now() >= next_round {
                let start_cpu_time = read_own_clock();
                self.sample_running_threads(is_stopped)?;
                let min_interval = ((read_own_clock() - start_cpu_time) * CPU_TIME_FACTOR).min(ACCOUNTING_INTERVAL);
                next_round = (next_round + self.period.max(min_interval)).max(Instant::now() + self.period / 2);
            }
            if Instant::now() >= self.next_accounting {
                self.account(false);
                self.collector.flush();
            }
            thread::sleep(next_round.min(self.next_accounting).saturating_duration_since(Instant::now()));
            self.last_wake = Instant::now();
        }
        Ok(())
    }

    fn account(&mut self, is_final: bool) {
        let now = Instant::now();
        self.next_accounting = now + ACCOUNTING_INTERVAL;
        self.collector.add_children(CpuAccount::from_birth);
        self.collector.add_registered_processes();
        self.collector.read_clocks(is_final);
        let min_ns = if is_final { 0 } else { (self.period * MAX_PERIODS_PER_SAMPLE).as_nanos() as u64 };
        self.collector.add_remainders(min_ns, self.collector.calibrator.clock.read_ticks(), |_, _| 0);
        if now >= self.next_modules_refresh {
            self.next_modules_refresh = now + MODULES_INTERVAL;
            self.collector.processes.values_mut().for_each(|process| process.has_stale_modules = true);
            self.histories.retain(|thread, _| Path::new(&format!("/proc/{thread}")).exists());
            self.monitor.remove_stale(MODULES_INTERVAL);
        }
    }

    fn sample_running_threads(&mut self, is_stopped: &AtomicBool) -> Result<(), StuckTracee> {
        for pid in Vec::from_iter(self.collector.processes.keys().copied()) {
            let (cpu, now) = (&self.collector.processes[&pid].cpu, Instant::now());
            let mut threads = process::list_threads(pid).unwrap_or_default();
            if threads.len() > MAX_THREADS_ALWAYS_POLLED {
                threads.retain(|&thread| !cpu.is_idle(thread, now));
            }
            for thread in threads.into_iter().take_while(|_| !is_stopped.load(Relaxed)) {
                self.sample_if_running(pid, thread)?;
            }
        }
        Ok(())
    }

    fn sample_if_running(&mut self, pid: Pid, thread: Pid) -> Result<(), StuckTracee> {
        let history = self.histories.entry(thread).or_default();
        let image = Arc::clone(&self.collector.processes[&pid].image);
        match self.monitor.poll(thread, &image.memory) {
            Some(Activity::Running) if !history.may_be_in_unrepairable_call() => {}
            Some(Activity::Waiting(wait)) => {
                history.add_wait(&wait);
                return Ok(());
            }
            _ => return Ok(()),
        }
        let pause_observer = image.lock_injected_code().pause_observer.clone();
        if process::is_kernel_worker(pid, thread) || image.memory.is_destroyed() {
            return Ok(());
        }
        let schedstat = Schedstat::open(pid, thread).ok();
        let guard = seize_lock::lock_for_sampler();
        let Some(status) = Status::read(thread).ok().filter(Status::is_running) else { return Ok(()) };
        let times_before = schedstat.as_ref().and_then(Schedstat::read);
        // Seizing fails if the server or a debugger holds the thread.
        if BlockedState::read(thread).is_some() || ptrace::seize(thread, 0).is_err() {
            return Ok(());
        }
        let mut tracee = Tracee::from_seized(thread);
        let interrupt_time = Instant::now();
        tracee.interrupt();
        if !wait_for_stop(&mut tracee, interrupt_time + STOP_TIMEOUT) {
            tracee.into_seized();
            return Err(StuckTracee(guard));
        }
        let stop_time = Instant::now();
        let ticks = self.collector.calibrator.clock.read_ticks();
        let Ok(registers) = tracee.get_registers() else { return Ok(()) };
        let registers = partial_io::get_program_registers(&image.memory, registers);
        let stack = image.memory.read_up_to(registers.sp(), self.stack_size.get_bytes() as usize);
        let times = times_before.zip(schedstat.as_ref().and_then(Schedstat::read));
        // The thread would have waited for a CPU anyway, and may take ours as soon as it is detached.
        let queued = Duration::from_nanos(times.map_or(0, |(before, after)| after.run_queue_ns - before.run_queue_ns));
        let was_queued = queued > stop_time - std::mem::replace(&mut self.last_wake, stop_time) + CONTEXT_SWITCH_TIME;
        let stop_duration = interrupt_time.elapsed().saturating_sub(queued).max(stop_time.elapsed());
        if let Some(observe_pause) = pause_observer.filter(|_| !tracee.is_known_blocked()) {
            observe_pause(thread, Instant::now() - stop_duration, stop_duration);
        }
        drop(tracee);
        drop(guard);
        self.collector.set_thread_name(pid, thread, status.name());
        self.add_capture(pid, thread, &Capture { registers, stack, ticks, times, stop_duration, was_queued });
        Ok(())
    }

    fn add_capture(&mut self, pid: Pid, thread: Pid, capture: &Capture) {
        let &Capture { ref registers, ref stack, ticks, times, stop_duration, was_queued } = capture;
        let stop_ns = stop_duration.as_nanos() as u64;
        self.collector.add_stops(SamplerStops { count: 1, total_ns: stop_ns, max_ns: stop_ns });
        let history = self.histories.entry(thread).or_default();
        let Some(clock_ns) = times.map(|(_, after)| after.cpu_ns).or_else(|| read_thread_clock(pid, thread)) else {
            return;
        };
        let cpu = &mut self.collector.processes.get_mut(&pid).expect("it is being sampled").cpu;
        let system_call = registers.system_call_number();
        let was_off_cpu = times.is_some_and(|(before, after)| before.timeslice_count != after.timeslice_count);
        let is_biased = was_queued && !history.is_queued_sample_unbiased(system_call >= 0)
            || was_off_cpu && history.sites.contains(&(system_call, registers.sp()));
        // Its CPU time goes to its next sample. On an overloaded machine, a biased sample is better than none.
        if is_biased
            && cpu.get_unaccounted_ns(thread, clock_ns) < (self.period * MAX_PERIODS_PER_SAMPLE / 2).as_nanos() as u64
        {
            return;
        }
        let weight_ns = cpu.add_sample_at(thread, clock_ns);
        let (registers, is_in_kernel) = (Some(DwarfRegisters::from(registers)), system_call >= 0);
        let observation = Observation { thread, ticks, weight_ns, is_in_kernel, registers, stack };
        if weight_ns > 0
            && let Some(needed_bytes) = self.collector.add_sample(pid, &observation)
        {
            self.stack_size.add_sample(needed_bytes);
        }
    }
}

/// Returns false at `deadline`, and if the thread is gone: it may then be ours under another id, after an `exec`.
///
/// [`Tracee::wait_until`] would consume the SIGCHLD that wakes the server.
fn wait_for_stop(tracee: &mut Tracee, deadline: Instant) -> bool {
    loop {
        ptrace::wait_for_own_tracee();
        match tracee.poll() {
            Some(stop) => return stop != Stop::Exited,
            None if Instant::now() >= deadline => return false,
            None => {}
        }
    }
}

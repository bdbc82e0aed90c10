//! The collector thread: polls the buffers, tells the budget what it has seen, and requests the budget's changes.

use super::collector::{ChunkPool, Collector, PollLimits, PollResult};
use super::controls::SessionControls;
use super::lock;
use super::overhead::{Budget, SamplerCosts, TimedCalls};
use super::samples::SampleSummary;
use super::source_locator::SourceLocator;
use super::supervisor::SessionEvent;
use crate::trace::{Activity, CatalogEntry, FunctionId, Overhead, ProcessId};
use attach_agent::abi::shared::UntimedReason;
use attach_injector::ids::ProbeMode;
use attach_injector::process::Pid;
use attach_injector::protocol::{InstrumentationStatus, ProbeState, Request, TracingStart};
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::time::{Duration, Instant};

const ACCOUNTING_INTERVAL: Duration = Duration::from_micros(250);
/// Without a budget, nothing has to be decided quickly.
const UNLIMITED_ACCOUNTING_INTERVAL: Duration = Duration::from_millis(50);
/// An accounting takes time for each thread, and so does the kernel's sum of their CPU time.
const ACCOUNTING_INTERVAL_PER_THREAD: Duration = Duration::from_micros(1);
/// After a request, the ptrace server needs the CPU more than we do. The first chunks of a busy thread last this long.
const REPLY_TIMEOUT: Duration = Duration::from_millis(2);
const OVERHEAD_REPORT_INTERVAL: Duration = Duration::from_millis(500);

const CLOCK_FORBIDDEN: &str = "the process has forbidden itself the CPU's clock (PR_SET_TSC), so tracing has stopped";

pub enum CollectorCommand {
    AddProcess(ProcessId, Pid),
    AddBuffers {
        id: ProcessId,
        pid: Pid,
        chunk_pool: ChunkPool,
        start: TracingStart,
    },
    RemoveProcess(ProcessId),
    /// A process has become busy while the collector sleeps.
    Wake,
    SetProbeStates(Vec<(FunctionId, ProbeState)>),
    /// The regions of markers, which the budget cannot demote.
    SetRegions(Vec<FunctionId>),
    CompleteModeRequest,
    SetSampler(Option<SamplerCosts>),
    AddSamples(SampleSummary),
    /// The probes are disabled: read the remaining records, and return.
    Finish,
}

pub struct EventLoop {
    collector: Collector,
    budget: Budget,
    session: SessionControls,
    locator: Arc<SourceLocator>,
    events: Sender<SessionEvent>,
    /// Accumulated since the last accounting.
    poll_result: PollResult,
    has_unsafe_caller: FxHashSet<FunctionId>,
    last_accounting: Instant,
    last_overhead_report: Instant,
}

impl EventLoop {
    pub fn new(
        collector: Collector,
        budget: Budget,
        session: SessionControls,
        locator: Arc<SourceLocator>,
        events: Sender<SessionEvent>,
    ) -> Self {
        Self {
            collector,
            budget,
            session,
            locator,
            events,
            poll_result: PollResult::default(),
            has_unsafe_caller: FxHashSet::default(),
            last_accounting: Instant::now(),
            last_overhead_report: Instant::now(),
        }
    }

    pub fn run(mut self, commands: &Receiver<CollectorCommand>) {
        let (limits, accounting_interval) = match self.budget.get_limit() {
            Some(_) => (PollLimits::LOW_LATENCY, ACCOUNTING_INTERVAL),
            None => (PollLimits::HIGH_THROUGHPUT, UNLIMITED_ACCOUNTING_INTERVAL),
        };
        let mut timeout = Duration::MAX;
        loop {
            let first_command = match commands.recv_timeout(timeout) {
                Err(RecvTimeoutError::Disconnected) => Some(CollectorCommand::Finish),
                result => result.ok(),
            };
            for command in first_command.into_iter().chain(commands.try_iter()) {
                let is_last = matches!(command, CollectorCommand::Finish);
                self.handle_command(command);
                if is_last {
                    return;
                }
            }
            timeout = self.collector.poll(limits, &mut self.poll_result);
            let interval = accounting_interval.max(ACCOUNTING_INTERVAL_PER_THREAD * self.collector.count_threads());
            if self.last_accounting.elapsed() >= interval && self.enforce_budget() {
                timeout = REPLY_TIMEOUT;
            }
            if self.last_overhead_report.elapsed() >= OVERHEAD_REPORT_INTERVAL {
                self.report_overhead();
                if self.collector.is_clock_forbidden() {
                    let _ = self.events.send(SessionEvent::Failed(CLOCK_FORBIDDEN.to_owned()));
                }
            }
        }
    }

    fn handle_command(&mut self, command: CollectorCommand) {
        match command {
            CollectorCommand::AddProcess(id, pid) => self.collector.add_process(id, pid),
            CollectorCommand::AddBuffers { id, pid, chunk_pool, start } => {
                self.locator.add_functions(start.running.iter().flat_map(|(_, calls)| calls).map(|call| call.function));
                self.collector.add_buffers(id, pid, chunk_pool, start);
            }
            CollectorCommand::RemoveProcess(id) => {
                self.collector.remove_process(id, &mut self.poll_result);
                self.account_calls();
                // Its call sites can be located only while the ptrace server still knows its modules.
                self.locator.send_request();
                self.session.client.send_request(&Request::Release(id));
            }
            CollectorCommand::Wake => self.collector.reset_backoff(),
            CollectorCommand::SetProbeStates(states) => {
                for (function, ProbeState { mode, is_pinned, status }) in states {
                    let is_fixed = is_pinned || matches!(status, InstrumentationStatus::Skipped(_));
                    self.budget.set_probe_state(function, mode, is_fixed, status == InstrumentationStatus::Timed);
                }
            }
            CollectorCommand::SetRegions(regions) => {
                for region in regions {
                    self.budget.set_probe_state(region, ProbeMode::Timed, true, true);
                }
            }
            CollectorCommand::CompleteModeRequest => self.budget.complete_request(),
            CollectorCommand::SetSampler(costs) => self.budget.meter.set_sampler(costs),
            CollectorCommand::AddSamples(SampleSummary { functions, total_ns, probe_ns, stop_ns }) => {
                self.budget.meter.add_sampler_stops(stop_ns as f64 / 1e9);
                self.budget.add_samples(&functions);
                self.budget.meter.add_samples(functions.len() as u64, total_ns as f64 / 1e9, probe_ns as f64 / 1e9);
            }
            CollectorCommand::Finish => {
                self.budget.meter.add_cpu_time(self.collector.take_cpu_time().as_secs_f64());
                self.collector.finish(&mut self.poll_result);
                self.account_calls();
                self.report_overhead();
            }
        }
    }

    /// Returns whether it has sent a request.
    fn enforce_budget(&mut self) -> bool {
        self.account_calls();
        let cpu_time = self.collector.take_cpu_time();
        let wall_time = std::mem::replace(&mut self.last_accounting, Instant::now()).elapsed();
        let changes = self.budget.advance(wall_time.as_secs_f64(), cpu_time.as_secs_f64());
        changes.map(|changes| self.session.client.send_request(&Request::SetModes(changes))).is_some()
    }

    fn account_calls(&mut self) {
        let result = std::mem::take(&mut self.poll_result);
        let seconds_per_tick = 1.0 / self.session.calibrator.ticks_per_second() as f64;
        let mut timed = Vec::new();
        self.session.recorder.take_activity(|function, activity| timed.push((function, activity)));
        for &(function, Activity { calls, ticks, self_ticks }) in &timed {
            let [total_seconds, self_seconds] = [ticks, self_ticks].map(|ticks| ticks as f64 * seconds_per_tick);
            self.budget.add_timed_calls(function, TimedCalls { count: calls as f64, total_seconds, self_seconds });
        }
        for counted in &result.counted_calls {
            self.budget.add_counted_calls(counted.function, counted.call_count, counted.is_inline);
            if counted.reason == UntimedReason::UnsafeCaller && self.has_unsafe_caller.insert(counted.function) {
                lock(&self.session.functions).mark_unsafe_caller(counted.function);
            }
        }
        self.budget.meter.add_pause(result.pause_ticks as f64 * seconds_per_tick);
        if result.max_thread_activity > 0 {
            self.budget.set_thread_count(result.total_activity as f64 / result.max_thread_activity as f64);
        }
        let counted_functions = result.counted_calls.iter().map(|counted| counted.function);
        self.locator.add_functions(timed.iter().map(|&(function, _)| function).chain(counted_functions));
        self.locator.add_sites(result.new_sites);
        let call_counts = result.counted_calls.iter().map(|counted| counted.call_count);
        self.session.event_count.fetch_add(call_counts.fold(result.record_count, u64::wrapping_add), Relaxed);
    }

    fn report_overhead(&mut self) {
        self.last_overhead_report = Instant::now();
        let to_percent = |fraction: f64| 100.0 * fraction;
        let overhead = Overhead {
            budget_percent: self.budget.get_limit().map(to_percent),
            estimated_percent: self.budget.meter.get_overhead().map(to_percent),
        };
        self.session.recorder.describe([CatalogEntry::Overhead(overhead)]);
    }
}

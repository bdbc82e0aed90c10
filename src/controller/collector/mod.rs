//! The collector: moves records and counts from the shared buffers of every traced process into the recorder.

mod buffer_reader;
mod call_sites;
mod chunk_pool;
mod condition;
mod counter_snapshots;
mod decode;
mod floats;
mod initial_frames;
mod markers;
mod overflow_counters;
mod process;
mod records;
mod run_queue;
mod thread;
mod thread_ids;
mod tracks;
mod values;

pub use chunk_pool::{ChunkPool, MemoryQuota};
pub use values::ValueLayout;

use super::lock;
use super::perf_counters::PerfCounters;
use super::source_locator::CallSite;
use super::thread_registry::ThreadRegistry;
use super::warnings::Warnings;
use crate::trace::{CatalogEntry, FunctionId, ProcessId, Recorder, Scheduling};
use attach_agent::abi::shared::UntimedReason;
use attach_injector::clock::Clock;
use attach_injector::inject::Buffers;
use attach_injector::process::Pid;
use attach_injector::protocol::TracingStart;
use counter_snapshots::CounterGroupFactory;
use markers::MarkerTable;
use process::ProcessCollector;
use run_queue::RunQueueMeter;
use rustc_hash::FxHashMap;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};
use tracks::{ResourceMonitor, TrackRegistry};
use values::ValueLayouts;

const THREAD_SCAN_INTERVAL: Duration = Duration::from_millis(200);
const COUNTER_READ_INTERVAL: Duration = Duration::from_millis(1);
/// With many threads or counters, each of those intervals grows to this multiple of the time that its task takes.
const THREAD_SCAN_COST_FACTOR: u32 = 50;
const COUNTER_READ_COST_FACTOR: u32 = 20;
const MIN_POLL_INTERVAL: Duration = Duration::from_micros(250);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(50);
/// After a poll with fewer records, the interval grows.
const BUSY_RECORD_COUNT: usize = 2048;
const WAKEUP_FUTEX_TIMEOUT: Duration = Duration::from_millis(500);

#[derive(Clone, Copy)]
pub struct PollLimits {
    /// For each thread.
    max_records: usize,
    max_new_chunks: usize,
}

impl PollLimits {
    /// No thread's backlog delays the others by more than a millisecond or two.
    pub const HIGH_THROUGHPUT: Self = Self { max_records: 1 << 18, max_new_chunks: usize::MAX };
    /// For a budget, which must learn within a fraction of a millisecond that a function has become hot.
    pub const LOW_LATENCY: Self = Self { max_records: 1 << 14, max_new_chunks: 4 };
}

#[derive(Clone, Copy, Debug)]
pub struct CountedCalls {
    pub function: FunctionId,
    pub call_count: u64,
    pub reason: UntimedReason,
    /// The trampoline counted them, without the agent's slow path.
    pub is_inline: bool,
}

/// What polls have found, besides what went to the recorder.
#[derive(Default)]
pub struct PollResult {
    pub record_count: u64,
    pub counted_calls: Vec<CountedCalls>,
    pub new_sites: Vec<CallSite>,
    /// Summed over the running threads that were stopped.
    pub pause_ticks: u64,
    /// Records and counted calls between two scans of the threads. 0 if there was no scan.
    pub max_thread_activity: u64,
    pub total_activity: u64,
}

/// What all processes share for decoding their records. The dispatcher adds to it.
pub struct SharedTables {
    pub markers: MarkerTable,
    pub threads: Arc<Mutex<ThreadRegistry>>,
    /// Copy-on-write, so that a poll locks it once.
    layouts: Mutex<Arc<ValueLayouts>>,
    tracks: TrackRegistry,
    counter_groups: Option<CounterGroupFactory>,
}

impl SharedTables {
    pub fn new(recorder: &Recorder, clock: Clock, counters: Option<PerfCounters>, warnings: Arc<Warnings>) -> Self {
        recorder.describe(counters.iter().map(|counters| CatalogEntry::Counters(counters.list_names())));
        Self {
            markers: MarkerTable::default(),
            threads: Arc::new(Mutex::new(ThreadRegistry::new(recorder.clone(), clock))),
            layouts: Mutex::default(),
            tracks: TrackRegistry::new(recorder.clone()),
            counter_groups: counters.map(|counters| CounterGroupFactory::new(counters, warnings)),
        }
    }

    pub fn insert_layout(&self, function: FunctionId, layout: ValueLayout) {
        Arc::make_mut(&mut lock(&self.layouts)).insert(function, layout);
    }

    fn get_layouts(&self) -> Arc<ValueLayouts> {
        Arc::clone(&lock(&self.layouts))
    }
}

pub struct Collector {
    recorder: Recorder,
    clock: Clock,
    tables: Arc<SharedTables>,
    /// Called when a process becomes busy during a long poll interval.
    wake: Arc<dyn Fn() + Send + Sync>,
    /// Of all processes, also those without buffers.
    monitors: FxHashMap<ProcessId, ResourceMonitor>,
    run_queue_meters: FxHashMap<ProcessId, RunQueueMeter>,
    /// The sum of the meters that have finished. `None` if one of them had no result.
    scheduling: Option<Scheduling>,
    processes: Vec<ProcessCollector>,
    poll_interval: Duration,
    next_counter_read: Instant,
    next_thread_scan: Instant,
}

impl Collector {
    pub fn new(recorder: Recorder, clock: Clock, tables: Arc<SharedTables>, wake: Arc<dyn Fn() + Send + Sync>) -> Self {
        Self {
            recorder,
            clock,
            tables,
            wake,
            monitors: FxHashMap::default(),
            run_queue_meters: FxHashMap::default(),
            scheduling: Some(Scheduling::default()),
            processes: Vec::new(),
            poll_interval: MIN_POLL_INTERVAL,
            next_counter_read: Instant::now(),
            next_thread_scan: Instant::now(),
        }
    }

    pub fn add_process(&mut self, id: ProcessId, pid: Pid) {
        self.monitors.entry(id).or_insert_with(|| ResourceMonitor::new(id, pid));
        self.run_queue_meters.entry(id).or_insert_with(|| RunQueueMeter::start(pid));
    }

    pub fn add_buffers(&mut self, id: ProcessId, pid: Pid, chunk_pool: ChunkPool, start: TracingStart) {
        let (buffers, wake) = (Arc::downgrade(&chunk_pool.buffers), Arc::clone(&self.wake));
        std::thread::spawn(move || forward_wakeups(&buffers, &*wake));
        let tables = Arc::clone(&self.tables);
        self.processes.push(ProcessCollector::new(id, pid, chunk_pool, start, &self.recorder, self.clock, tables));
        self.reset_backoff();
    }

    /// For a process that has ended.
    pub fn remove_process(&mut self, id: ProcessId, result: &mut PollResult) {
        self.monitors.remove(&id);
        if let Some(meter) = self.run_queue_meters.remove(&id) {
            self.finish_meter(meter);
        }
        self.processes.extract_if(.., |process| process.id == id).for_each(|process| process.finish(true, result));
    }

    fn finish_meter(&mut self, meter: RunQueueMeter) {
        self.scheduling = self.scheduling.zip(meter.finish()).map(|(sum, more)| Scheduling {
            cpu_ns: sum.cpu_ns + more.cpu_ns,
            run_queue_ns: sum.run_queue_ns + more.run_queue_ns,
        });
    }

    /// Reads every process's buffers once. Returns the time until the next poll.
    pub fn poll(&mut self, limits: PollLimits, result: &mut PollResult) -> Duration {
        let record_count: usize = self.processes.iter_mut().map(|process| process.poll(limits, false, result)).sum();
        let start = Instant::now();
        if start >= self.next_counter_read {
            self.processes.iter_mut().for_each(|process| process.read_counters(&mut result.counted_calls));
            self.next_counter_read = start + COUNTER_READ_INTERVAL.max(COUNTER_READ_COST_FACTOR * start.elapsed());
        }
        if start >= self.next_thread_scan {
            self.processes.iter_mut().for_each(|process| process.scan_threads(result));
            self.next_thread_scan = start + THREAD_SCAN_INTERVAL.max(THREAD_SCAN_COST_FACTOR * start.elapsed());
        }
        for (&id, monitor) in self.monitors.iter_mut().filter(|(_, monitor)| monitor.is_due(start)) {
            let buffers = self.processes.iter().find(|process| process.id == id).map(|process| &*process.buffers);
            monitor.update_tracks(self.clock.read_ticks(), buffers, &self.tables.tracks);
        }
        self.run_queue_meters.values_mut().for_each(|meter| meter.update_if_due(start));
        self.set_poll_interval(match record_count {
            ..BUSY_RECORD_COUNT => MAX_POLL_INTERVAL.min(self.poll_interval * 3 / 2),
            _ => MIN_POLL_INTERVAL,
        });
        let has_pending_threads = self.processes.iter().any(ProcessCollector::has_pending_threads);
        if has_pending_threads || record_count >= limits.max_records / 2 { Duration::ZERO } else { self.poll_interval }
    }

    pub fn count_threads(&self) -> u32 {
        self.processes.iter().map(ProcessCollector::count_threads).sum()
    }

    pub fn reset_backoff(&mut self) {
        self.set_poll_interval(MIN_POLL_INTERVAL);
    }

    fn set_poll_interval(&mut self, interval: Duration) {
        self.poll_interval = interval;
        let needs_wakeup = interval > 4 * MIN_POLL_INTERVAL;
        for process in &self.processes {
            process.buffers.control.is_collector_asleep.store(needs_wakeup.into(), Relaxed);
        }
    }

    /// The CPU time that the processes with probes have used since the last call.
    pub fn take_cpu_time(&mut self) -> Duration {
        self.processes.iter_mut().map(ProcessCollector::take_cpu_time).sum()
    }

    /// Whether a process has forbidden itself the clock, which has disabled its probes.
    pub fn is_clock_forbidden(&self) -> bool {
        self.processes.iter().any(|process| process.buffers.control.clock_forbidden.load(Relaxed) != 0)
    }

    /// For when all probes have been disabled.
    pub fn finish(&mut self, result: &mut PollResult) {
        std::mem::take(&mut self.run_queue_meters).into_values().for_each(|meter| self.finish_meter(meter));
        self.recorder.describe(self.scheduling.map(CatalogEntry::Scheduling));
        self.processes.drain(..).for_each(|process| process.finish(false, result));
    }
}

fn forward_wakeups(buffers: &Weak<Buffers>, wake: &dyn Fn()) {
    let mut last_value = 0;
    while let Some(buffers) = buffers.upgrade() {
        Buffers::wait_for_change(&buffers.control.collector_futex, last_value, WAKEUP_FUTEX_TIMEOUT);
        let value = buffers.control.collector_futex.load(Acquire);
        if std::mem::replace(&mut last_value, value) != value {
            wake();
            // The target must not be able to make this thread spin.
            std::thread::sleep(MIN_POLL_INTERVAL);
        }
    }
}

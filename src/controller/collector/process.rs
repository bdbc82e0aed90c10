//! Collects from the buffers of one process, and follows its threads as they start and exit.

use super::call_sites::CallSiteReader;
use super::chunk_pool::ChunkPool;
use super::overflow_counters::OverflowCounters;
use super::records::RecordDecoder;
use super::thread::ThreadCollector;
use super::thread_ids::ThreadIdMap;
use super::values::ValueLayouts;
use super::{CountedCalls, PollLimits, PollResult, SharedTables};
use crate::controller::lock;
use crate::controller::runtimes::go::goroutines::Goroutines;
use crate::controller::thread_registry::{is_thread_alive, read_thread_name};
use crate::trace::{self, ProcessId, Recorder};
use attach_agent::abi::shared::ThreadState;
use attach_injector::address::TargetAddr;
use attach_injector::clock::Clock;
use attach_injector::inject::Buffers;
use attach_injector::process::memory::Memory;
use attach_injector::process::{Pid, get_cpu_time};
use attach_injector::protocol::{RunningCall, TracingStart};
use indexmap::IndexMap;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, Release};
use std::time::{Duration, Instant};

/// Exited threads are looked for early once this many threads have started since the last search.
const MAX_NEW_THREADS: usize = 256;
/// Running threads may be waiting for chunks, so after this long the other exited threads are left for the next poll.
const THREAD_REMOVAL_TIMEOUT: Duration = Duration::from_millis(3);
/// The probes are running already, so a poll creates the contexts of only this many threads that have made no call.
const MAX_IDLE_THREADS_PER_POLL: usize = 64;
/// The target could keep moving its cursors for ever.
const MAX_FINAL_POLLS: usize = 64;

pub struct ProcessCollector {
    pub id: ProcessId,
    pub buffers: Arc<Buffers>,
    pid: Pid,
    clock: Clock,
    tables: Arc<SharedTables>,
    /// For checking initial frames.
    memory: Option<Memory>,
    chunk_pool: ChunkPool,
    call_sites: CallSiteReader,
    overflow_counters: OverflowCounters,
    goroutines: Goroutines,
    thread_ids: ThreadIdMap,
    threads: Vec<ThreadCollector>,
    /// The calls in progress at `start_ticks` by namespace tid, for the threads that are not in `threads` yet. The
    /// next one is last.
    pending_threads: IndexMap<u32, Vec<RunningCall>>,
    new_thread_count: usize,
    next_pause_index: u64,
    start_ticks: u64,
    snapshot_address: TargetAddr,
    last_cpu_time: Duration,
    /// Several threads had a backlog, so the next poll reads them in parallel.
    is_behind: bool,
}

impl ProcessCollector {
    pub fn new(
        id: ProcessId,
        pid: Pid,
        chunk_pool: ChunkPool,
        start: TracingStart,
        recorder: &Recorder,
        clock: Clock,
        tables: Arc<SharedTables>,
    ) -> Self {
        Self {
            id,
            buffers: Arc::clone(&chunk_pool.buffers),
            pid,
            clock,
            tables,
            memory: Memory::open(pid).ok(),
            chunk_pool,
            call_sites: CallSiteReader::new(id, start.signal_restorers),
            overflow_counters: OverflowCounters::new(recorder.clone(), id),
            goroutines: Goroutines::new(recorder.clone(), id),
            thread_ids: ThreadIdMap::new(pid),
            threads: Vec::new(),
            pending_threads: start.running.into_iter().rev().collect(),
            new_thread_count: 0,
            next_pause_index: 0,
            start_ticks: start.ticks,
            snapshot_address: start.snapshot_address,
            last_cpu_time: get_cpu_time(pid).unwrap_or_default(),
            is_behind: false,
        }
    }

    pub fn count_threads(&self) -> u32 {
        self.threads.len() as u32
    }

    pub fn has_pending_threads(&self) -> bool {
        !self.pending_threads.is_empty()
    }

    fn add_pending_threads(&mut self, max_count: usize) {
        for _ in 0..max_count {
            let Some((&namespace_tid, _)) = self.pending_threads.last() else { return };
            self.add_thread(namespace_tid);
        }
    }

    /// Returns its index in `threads`.
    fn add_thread(&mut self, namespace_tid: u32) -> usize {
        let mut thread = self.create_thread(namespace_tid);
        if let Some(running) = self.pending_threads.swap_remove(&namespace_tid) {
            thread.open_initial_frames(running, self.start_ticks);
        }
        self.threads.push(thread);
        self.threads.len() - 1
    }

    fn create_thread(&mut self, namespace_tid: u32) -> ThreadCollector {
        if namespace_tid == ThreadState::RUNTIME_THREAD_ID {
            return ThreadCollector::new(namespace_tid, None, self.goroutines.create_context_for_counts());
        }
        let tid = self.thread_ids.translate_tid(namespace_tid);
        let context = lock(&self.tables.threads).take_context(trace::Thread {
            process: self.id,
            tid: tid.map_or(namespace_tid, |tid| tid.as_raw() as u32),
            name: tid.and_then(|tid| read_thread_name(self.pid, tid)).unwrap_or_default(),
        });
        ThreadCollector::new(namespace_tid, tid, context)
    }

    /// Reads every thread's records once. Returns their number.
    pub fn poll(&mut self, limits: PollLimits, is_final: bool, result: &mut PollResult) -> usize {
        let watermark_ticks = self.clock.read_ticks();
        self.add_pending_threads(if is_final { usize::MAX } else { MAX_IDLE_THREADS_PER_POLL });
        self.add_new_threads();
        self.chunk_pool.refill(limits.max_new_chunks, self.threads.len());
        // Whatever a record depends on was written before the cursor moved past it, so the cursors are loaded first.
        for thread in &mut self.threads {
            thread.load_cursor(&self.buffers, self.memory.as_ref(), self.clock);
        }
        self.read_pauses(result);
        self.call_sites.read_new_sites(&self.buffers, &mut result.new_sites);

        let (layouts, tables) = (self.tables.get_layouts(), Arc::clone(&self.tables));
        let (shared, decoder) = (&**self.buffers, self.create_decoder(&layouts, &tables));
        if let Some(factory) = &tables.counter_groups {
            for thread in &mut self.threads {
                thread.poll_counter_snapshots(shared, self.snapshot_address, factory);
            }
        }
        let read = |thread: &mut ThreadCollector| thread.read_records(shared, decoder, limits.max_records, is_final);
        let active_threads = self.threads.iter_mut().filter(|thread| thread.has_records);
        let record_counts: Vec<usize> = match self.is_behind {
            true => active_threads.collect::<Vec<_>>().into_par_iter().map(read).collect(),
            false => active_threads.map(read).collect(),
        };
        for records in self.threads.iter_mut().filter_map(|thread| thread.go_records.as_mut()) {
            self.goroutines.add_records(records, watermark_ticks);
        }
        self.goroutines.feed(watermark_ticks);

        let record_count = record_counts.iter().sum();
        result.record_count += record_count as u64;
        self.is_behind = record_counts.len() > 1 && record_count >= PollLimits::HIGH_THROUGHPUT.max_records;
        self.buffers.control.collector_heartbeat.fetch_add(1, Release);
        if self.new_thread_count >= MAX_NEW_THREADS {
            self.remove_exited_threads(result);
        }
        record_count
    }

    fn create_decoder<'a>(&self, layouts: &'a ValueLayouts, tables: &'a SharedTables) -> RecordDecoder<'a> {
        let signal_site = self.call_sites.signal_site;
        RecordDecoder { layouts, tables, process: self.id, now_ticks: self.clock.read_ticks(), signal_site }
    }

    /// Must come between loading the cursors and reading the records.
    fn read_pauses(&mut self, result: &mut PollResult) {
        let mut pauses = Vec::new();
        let lost_count = self.buffers.pause_log.read(&mut self.next_pause_index, |pause| pauses.push(pause));
        self.overflow_counters.add_lost_events(lost_count);
        pauses.retain(|pause| pause.start_ticks > self.start_ticks);
        if pauses.is_empty() {
            return;
        }
        self.add_new_threads();
        let mut threads: FxHashMap<Pid, _> = self.threads.iter_mut().filter_map(|it| Some((it.tid?, it))).collect();
        for pause in pauses {
            result.pause_ticks = result.pause_ticks.saturating_add(pause.duration_ticks);
            if let Some(thread) = threads.get_mut(&Pid::from_raw(pause.thread_id.cast_signed())) {
                thread.context.expect_pause(pause.start_ticks, pause.duration_ticks);
            }
        }
    }

    fn add_new_threads(&mut self) {
        let max_count = self.buffers.threads.len();
        let state_indices: Vec<usize> =
            std::iter::from_fn(|| self.buffers.new_threads.take()).take(max_count).collect();
        self.thread_ids.invalidate();
        for state_index in state_indices {
            // Only corrupt buffers announce so many.
            if self.threads.len() >= 2 * max_count {
                break;
            }
            let namespace_tid = self.buffers.threads[state_index].thread_id.load(Relaxed);
            let is_initial = |it: &ThreadCollector| it.state_index.is_none() && it.namespace_tid == namespace_tid;
            let index = self.threads.iter().position(is_initial).unwrap_or_else(|| self.add_thread(namespace_tid));
            self.threads[index].state_index = Some(state_index);
            self.new_thread_count += 1;
        }
    }

    pub fn read_counters(&mut self, counted_calls: &mut Vec<CountedCalls>) {
        self.threads.iter_mut().for_each(|thread| thread.read_counters(&self.buffers, counted_calls));
        self.overflow_counters.read_counters(&self.buffers, counted_calls);
    }

    /// The CPU time that the process has used since the last call.
    pub fn take_cpu_time(&mut self) -> Duration {
        let cpu_time = get_cpu_time(self.pid).unwrap_or(self.last_cpu_time);
        cpu_time.saturating_sub(std::mem::replace(&mut self.last_cpu_time, cpu_time))
    }

    /// Removes the threads that have exited, and updates the names of those that are active.
    pub fn scan_threads(&mut self, result: &mut PollResult) {
        self.remove_exited_threads(result);
        for thread in self.threads.iter_mut().filter(|thread| thread.activity > 0) {
            let activity = std::mem::take(&mut thread.activity);
            result.max_thread_activity = result.max_thread_activity.max(activity);
            result.total_activity = result.total_activity.saturating_add(activity);
            thread.is_frame_check_due = true;
            if let Some(name) = thread.tid.and_then(|tid| read_thread_name(self.pid, tid)) {
                thread.context.rename(name);
            }
        }
    }

    fn remove_exited_threads(&mut self, result: &mut PollResult) {
        self.new_thread_count = 0;
        let has_exited = |it: &ThreadCollector| it.go_records.is_none() && !it.tid.is_some_and(is_thread_alive);
        let mut exited_indices: Vec<usize> =
            (0..self.threads.len()).filter(|&index| has_exited(&self.threads[index])).collect();
        self.read_pauses(result);
        self.call_sites.read_new_sites(&self.buffers, &mut result.new_sites);
        let (layouts, start) = (self.tables.get_layouts(), Instant::now());
        while let Some(index) = exited_indices.pop() {
            if start.elapsed() >= THREAD_REMOVAL_TIMEOUT {
                self.new_thread_count = MAX_NEW_THREADS;
                break;
            }
            let mut thread = self.threads.remove(index);
            thread.load_cursor(&self.buffers, self.memory.as_ref(), self.clock);
            let decoder = self.create_decoder(&layouts, &self.tables);
            result.record_count += thread.read_records(&self.buffers, decoder, usize::MAX, true) as u64;
            thread.read_counters(&self.buffers, &mut result.counted_calls);
            thread.finish(&self.buffers, self.get_end_ticks());
        }
    }

    /// The end of the process, or of its threads, may be noticed long after it has called `_exit`.
    fn get_end_ticks(&self) -> u64 {
        match self.buffers.control.exited_at.load(Relaxed) {
            0 => self.clock.read_ticks(),
            exit_ticks => exit_ticks.min(self.clock.read_ticks()),
        }
    }

    /// Reads the remaining records once the probes are disabled. Open calls stay open unless the process `has_ended`.
    pub fn finish(mut self, has_ended: bool, result: &mut PollResult) {
        for _ in 0..MAX_FINAL_POLLS {
            if self.poll(PollLimits::HIGH_THROUGHPUT, true, result) == 0 {
                break;
            }
        }
        self.read_counters(&mut result.counted_calls);
        if has_ended {
            let end_ticks = self.get_end_ticks();
            self.threads.into_iter().for_each(|thread| thread.context.finish(end_ticks));
            self.goroutines.finish(end_ticks);
        }
    }
}

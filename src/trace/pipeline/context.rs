//! A thread or a goroutine: a call stack with push and pop, whose changes go to an aggregator and an encoder.

use super::aggregator::Aggregator;
use super::call_stack::{CallFrame, CallStack};
use super::context_tree::flag;
use super::encoder::Encoder;
use super::lock::lock;
use super::merge::{MergeQueue, SideEvent};
use super::shared_state::{SharedState, StatsDelta};
use super::slow_call_collector::Candidate;
use super::suspended_stacks::{SuspendedFrame, Suspension};
use crate::trace::codec::{EncodedEvent, OpenCall};
use crate::trace::model::{CallKey, EntryFlags, FunctionId, Outcome, ProcessId, ThreadId};
use crate::trace::profile::RunningFrame;
use crate::trace::stats::DurationCorrection;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// A clock that steps back further than this was reset, and is followed. After a smaller step, time stands still.
const CLOCK_RESET_TICKS: u64 = 1 << 32;
/// Decades after the start of a recording. No sum of two times overflows.
pub(super) const MAX_TIME: u64 = 1 << 61;
/// Addresses further apart than this are on different stacks.
pub(super) const MAX_STACK_BYTES: u64 = 8 << 20;

/// A *time* counts from the start of the recording, and `ticks` are readings of the target's clock.
pub(super) struct Context {
    pub shared: Arc<SharedState>,
    pub process: ProcessId,
    /// The reading at time 0.
    pub origin: u64,
    /// The time up to which the innermost call has been charged.
    pub now: u64,
    /// The part of `now` for which the tracer has delayed the thread.
    delay_ticks: u64,
    pub side_events: MergeQueue,
    pub stack: CallStack,
    pub last_suspension: Suspension,
    pub aggregator: Aggregator,
    pub encoder: Encoder,
    pub correction: DurationCorrection,
    /// The shared state's `revision` that `correction` is from.
    revision: u64,
}

impl Context {
    pub fn new(shared: Arc<SharedState>, thread: ThreadId, process: ProcessId) -> Self {
        let tree = lock(&shared.tree_pool).take_tree();
        Self {
            process,
            origin: shared.origin,
            now: 0,
            delay_ticks: 0,
            side_events: MergeQueue::default(),
            stack: CallStack::default(),
            last_suspension: Suspension::default(),
            aggregator: Aggregator::new(tree),
            encoder: Encoder::new(&shared, thread),
            correction: DurationCorrection::default(),
            revision: 0,
            shared,
        }
    }

    pub fn get_thread(&self) -> ThreadId {
        self.encoder.batch.thread
    }

    /// The time without the tracer's delays.
    pub fn get_busy_ticks(&self) -> u64 {
        self.now.saturating_sub(self.delay_ticks)
    }

    #[inline]
    pub fn refresh_settings(&mut self) {
        // Pairs with the increment after each change.
        let revision = self.shared.revision.load(Acquire);
        if std::mem::replace(&mut self.revision, revision) != revision {
            let catalog = lock(&self.shared.catalog);
            self.correction = DurationCorrection::new(catalog.probe_costs, !catalog.counters.is_empty());
            self.aggregator.overflow_timer.probe_costs = catalog.probe_costs;
            self.aggregator.tree.set_ranking_epoch(self.shared.ranking_epoch.load(Relaxed));
        }
    }

    pub fn has_reached(&self, ticks: u64) -> bool {
        ticks.wrapping_sub(self.origin) <= self.now
    }

    /// `event` is applied before the first call event after `ticks`.
    pub fn schedule(&mut self, ticks: u64, event: SideEvent) {
        match (ticks.wrapping_sub(self.origin), event) {
            (time @ ..=MAX_TIME, _) => self.side_events.insert(time, event),
            (_, SideEvent::InitialFramesEnd(_)) => self.side_events.insert(0, event),
            (_, SideEvent::Delay(_)) => {}
        }
    }

    /// Applies the side events before `ticks` up to the last that changes the stack, so that pairing sees the result.
    #[inline]
    pub fn merge_stack_changes(&mut self, ticks: u64) {
        let time = ticks.wrapping_sub(self.origin);
        if (self.side_events.get_watermark()..=MAX_TIME).contains(&time)
            && let Some(change_time) = self.side_events.find_last_stack_change(time)
        {
            self.advance_to_time((change_time + 1).max(self.now));
        }
    }

    /// Charges the time up to the reading `ticks` to the innermost call, without the delays before it.
    #[inline(always)]
    pub fn advance(&mut self, ticks: u64) {
        let time = ticks.wrapping_sub(self.origin);
        if (self.now..=MAX_TIME).contains(&time) {
            return self.advance_to_time(time);
        }
        std::hint::cold_path();
        if self.now > 0 {
            self.aggregator.losses.clock_steps += 1;
            if let step_ticks @ CLOCK_RESET_TICKS.. = self.now.wrapping_sub(time) {
                self.origin = self.origin.wrapping_sub(step_ticks);
            }
        }
    }

    #[inline(always)]
    fn advance_to_time(&mut self, time: u64) {
        while let Some((event_time, event)) = self.side_events.pop_before(time) {
            self.apply_side_event(event_time, event, time);
        }
        self.charge_until(time);
    }

    #[inline(always)]
    fn charge_until(&mut self, time: u64) {
        self.aggregator.tree.nodes[self.stack.get_top().node as usize].self_ticks += time - self.now;
        self.now = time;
    }

    #[cold]
    fn apply_side_event(&mut self, event_time: u64, event: SideEvent, next_time: u64) {
        self.charge_until(event_time.max(self.now));
        match event {
            SideEvent::Delay(ticks) => {
                let end = event_time.saturating_add(ticks).clamp(self.now, next_time);
                self.encoder.batch.append(self.now, EncodedEvent::Delay(end - self.now));
                self.stack.add_delay(end - self.now);
                self.delay_ticks += end - self.now;
                self.now = end;
            }
            SideEvent::InitialFramesEnd(sp) => self.end_initial_frames(sp),
        }
    }

    fn end_initial_frames(&mut self, sp: u64) {
        let frames = &self.stack.frames;
        let initial_end = 1 + frames[1..].iter().take_while(|frame| frame.flags & flag::INITIAL != 0).count();
        let Some(kept_count) = (1..initial_end).find(|&index| frames[index].sp <= sp) else { return };
        let timed_frames = self.suspend(initial_end);
        self.pop_until(kept_count, Outcome::Unseen);
        self.resume(&timed_frames);
    }

    /// Begins a call at `now`.
    #[inline(always)]
    pub fn push(&mut self, key: CallKey, sp: u64) {
        match self.aggregator.intern_edge(&self.shared.trees, &self.stack, key) {
            Some(edge) => self.push_edge(edge, sp, 0),
            None => self.push_overflow(self.aggregator.get_key(self.stack.get_top()).function, key, sp),
        }
    }

    #[inline(never)]
    pub fn push_overflow(&mut self, caller: FunctionId, key: CallKey, sp: u64) {
        let busy_ticks = self.get_busy_ticks();
        let edge = self.aggregator.enter_overflow(&self.shared.trees, &self.stack, caller, key, busy_ticks);
        self.push_edge(edge, sp, flag::OVERFLOW);
    }

    #[inline(always)]
    fn push_edge(&mut self, edge: u32, sp: u64, extra_flags: u16) {
        let tree = &mut self.aggregator.tree;
        tree.mark_dirty(edge);
        let (hot, cold) = (&mut tree.edges[edge as usize], &tree.cold_edges[edge as usize]);
        hot.calls += 1;
        self.encoder.batch.append(self.now, EncodedEvent::Enter(cold.key_index));
        self.stack.tail_calls += u64::from(cold.flags & flag::TAIL != 0);
        self.stack.frames.push(CallFrame {
            sp,
            start_ticks: self.now,
            position: self.encoder.batch.get_end_position(),
            tail_calls: self.stack.tail_calls,
            node: hot.node,
            edge,
            flags: cold.flags | extra_flags,
        });
    }

    /// Continues a call that had run for `ticks` when it was suspended.
    pub fn push_resumed(&mut self, key: CallKey, sp: u64, ticks: u64) {
        self.push(CallKey { flags: key.flags | EntryFlags::RESUMED, ..key }, sp);
        if self.stack.get_top().flags & flag::RESUMED != 0 {
            self.stack.resumed_ticks.push(ticks);
        }
    }

    /// Marks the innermost frame if it is not on the stack of the frame before it.
    pub fn detect_stack_switch(&mut self) {
        if let [_, .., caller, frame] = &mut self.stack.frames[..]
            && caller.sp.wrapping_sub(frame.sp) > MAX_STACK_BYTES
        {
            frame.flags |= flag::STACK_BASE;
            self.stack.stack_bases.push(self.stack.get_depth());
        }
    }

    /// Ends the innermost call at `now`, and returns its duration.
    pub fn pop(&mut self, outcome: Outcome) -> u64 {
        let Some((frame, delay_ticks)) = self.stack.pop() else { return 0 };
        let batch = &mut self.encoder.batch;
        let delta = batch.advance(self.now);
        let probe_count = frame.count_probes(batch.get_end_position(), self.stack.tail_calls);
        let mut ticks = self.correction.apply(self.now - frame.start_ticks, probe_count).saturating_sub(delay_ticks);
        if frame.flags & flag::OVERFLOW != 0 {
            let busy_ticks = self.get_busy_ticks();
            self.aggregator.exit_overflow(&self.stack, &frame, busy_ticks);
        }
        if frame.flags & flag::RESUMED != 0 {
            ticks = ticks.saturating_add(self.stack.resumed_ticks.pop().unwrap_or(0));
        }
        let outcome = match outcome {
            Outcome::Unwound if frame.flags & (flag::GAP | flag::INITIAL) != 0 => Outcome::Unseen,
            outcome => outcome,
        };
        if matches!(outcome, Outcome::Returned | Outcome::Unwound) && frame.flags & (flag::NO_NODE | flag::INITIAL) == 0
        {
            self.record_duration(&frame, ticks);
            if outcome == Outcome::Unwound {
                self.aggregator.tree.cold_nodes[frame.node as usize].unwound_calls += 1;
            }
        }
        self.encoder.batch.push(delta, EncodedEvent::Exit(outcome));
        ticks
    }

    /// Leaves `frame_count` frames, with the root.
    pub fn pop_until(&mut self, frame_count: usize, outcome: Outcome) {
        while self.stack.frames.len() > frame_count {
            self.pop(outcome);
        }
    }

    #[inline(always)]
    fn record_duration(&mut self, frame: &CallFrame, ticks: u64) {
        let node = &mut self.aggregator.tree.nodes[frame.node as usize];
        node.sum_ticks = node.sum_ticks.wrapping_add(ticks);
        node.histogram.record(ticks);
        if ticks >= node.slow_ticks {
            self.rank_slow_call(frame, ticks);
        }
    }

    #[cold]
    fn rank_slow_call(&mut self, frame: &CallFrame, ticks: u64) {
        let function = self.aggregator.get_key(frame).function;
        let (is_slow, slow_ticks) = lock(&self.shared.ranking).insert(function, ticks);
        self.aggregator.tree.nodes[frame.node as usize].slow_ticks = slow_ticks;
        if is_slow {
            self.encoder.slow_calls.add(Candidate {
                function,
                ticks,
                times: frame.start_ticks..self.now,
                positions: frame.position..self.encoder.batch.get_end_position(),
                depth: self.stack.get_depth(),
                chunks: Vec::new(),
            });
        }
    }

    /// Pops all but `frame_count` frames, and returns them, the outermost first.
    pub fn suspend(&mut self, frame_count: usize) -> Vec<SuspendedFrame> {
        let mut suspended = Vec::new();
        while self.stack.frames.len() > frame_count {
            let frame @ CallFrame { sp, node, .. } = *self.stack.get_top();
            let key = self.aggregator.get_key(&frame);
            suspended.push(SuspendedFrame { sp, node, key, ticks: self.pop(Outcome::Suspended) });
        }
        suspended.reverse();
        suspended
    }

    pub fn resume(&mut self, frames: &[SuspendedFrame]) {
        for frame in frames {
            if !self.stack.is_full() {
                self.push_resumed(frame.key, frame.sp, frame.ticks);
                self.detect_stack_switch();
            }
        }
    }

    pub fn add_gap(&mut self) {
        self.aggregator.losses.gaps += 1;
        self.stack.mark_gap();
        self.encoder.batch.append(self.now, EncodedEvent::Gap);
    }

    /// Comes before an event, so that its details stay in its batch.
    #[inline(always)]
    pub fn seal_if_full(&mut self) {
        if self.encoder.batch.is_full() {
            self.seal();
        }
    }

    #[inline(never)]
    pub fn seal(&mut self) {
        if self.encoder.batch.words.is_empty() {
            return;
        }
        let frames = &self.stack.frames[1..];
        let get_key_index = |frame: &CallFrame| self.aggregator.tree.cold_edges[frame.edge as usize].key_index;
        let open_calls =
            frames.iter().map(|frame| OpenCall { key_index: get_key_index(frame), start_ticks: frame.start_ticks });
        let entry_positions: Vec<u64> =
            frames.iter().filter(|frame| frame.is_timed()).map(|frame| frame.position).collect();
        self.encoder.seal(&self.shared, open_calls.collect(), &entry_positions);
    }

    pub fn take_delta(&mut self) -> StatsDelta {
        let running = self.stack.frames[1..].iter().map(|frame| RunningFrame {
            path: self.aggregator.tree.cold_nodes[frame.node as usize].path,
            function: self.aggregator.get_key(frame).function,
            start_ticks: frame.start_ticks,
            is_initial: frame.flags & flag::INITIAL != 0,
        });
        let mut delta = StatsDelta {
            thread: self.get_thread(),
            process: self.process,
            running: running.collect(),
            accounted_ticks: self.now,
            slow_calls: std::mem::take(&mut self.encoder.slow_calls.sealed),
            ..StatsDelta::default()
        };
        let busy_ticks = self.get_busy_ticks();
        self.aggregator.take_sums(&self.stack, &mut delta, busy_ticks);
        delta
    }
}

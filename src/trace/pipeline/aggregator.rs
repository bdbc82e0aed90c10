//! Adds a context's calls to its tree, and to overflow paths where the tree ends.

use super::call_stack::{CallFrame, CallStack};
use super::context_tree::{ContextTree, TreeTables};
use super::overflow_timer::OverflowTimer;
use super::shared_state::StatsDelta;
use super::tables::MAX_PATH_DEPTH;
use crate::trace::model::{CallKey, FunctionId};
use crate::trace::profile::{CountKey, Losses, OverflowKey};
use rustc_hash::FxHashMap;

#[derive(Default)]
pub(super) struct Aggregator {
    pub tree: ContextTree,
    pub losses: Losses,
    pub overflow_timer: OverflowTimer,
    counts: FxHashMap<CountKey, u64>,
    /// The index of the outermost overflow frame.
    first_overflow: Option<usize>,
    /// How many overflow frames each function has.
    overflow_depths: FxHashMap<FunctionId, u32>,
}

impl Aggregator {
    pub fn new(tree: ContextTree) -> Self {
        Self { tree, ..Self::default() }
    }

    pub fn get_key(&self, frame: &CallFrame) -> CallKey {
        self.tree.cold_edges[frame.edge as usize].key
    }

    pub fn count(&mut self, key: CountKey, count: u64) {
        let sum = self.counts.entry(key).or_default();
        *sum = sum.saturating_add(count);
    }

    /// The edge from the innermost frame, or `None` for a call that is past the limits of the tree.
    #[inline(always)]
    pub fn intern_edge(&mut self, shared: &TreeTables, stack: &CallStack, key: CallKey) -> Option<u32> {
        let parent = stack.get_top().node;
        self.tree.find_edge(parent, key).or_else(|| {
            let is_in_tree = stack.frames.len() <= MAX_PATH_DEPTH && self.first_overflow.is_none();
            is_in_tree.then(|| self.tree.add_edge(shared, parent, key)).flatten()
        })
    }

    /// The edge for a new overflow frame.
    pub fn enter_overflow(
        &mut self,
        shared: &TreeTables,
        stack: &CallStack,
        caller: FunctionId,
        key: CallKey,
        busy_ticks: u64,
    ) -> u32 {
        let first_overflow = *self.first_overflow.get_or_insert(stack.frames.len());
        let is_recursive = self.overflow_depths.contains_key(&key.function)
            || stack.frames[1..first_overflow].iter().any(|frame| self.get_key(frame).function == key.function);
        let edge = self.tree.intern_overflow_edge(shared, OverflowKey { caller, is_recursive }, key);
        *self.overflow_depths.entry(self.tree.cold_edges[edge as usize].key.function).or_default() += 1;
        let node = (!is_recursive && edge != 0).then(|| self.tree.edges[edge as usize].node);
        let parent_node = (first_overflow == stack.frames.len()).then(|| stack.get_top().node);
        self.overflow_timer.enter(key, stack.frames.len(), [node, parent_node], busy_ticks);
        edge
    }

    /// For an overflow frame that has been popped from `stack`.
    pub fn exit_overflow(&mut self, stack: &CallStack, frame: &CallFrame, busy_ticks: u64) {
        let function = self.get_key(frame).function;
        match self.overflow_depths.get_mut(&function) {
            Some(depth @ 2..) => *depth -= 1,
            _ => drop(self.overflow_depths.remove(&function)),
        }
        self.first_overflow.take_if(|index| *index == stack.frames.len());
        self.overflow_timer.exit(&mut self.tree, stack.frames.len(), busy_ticks);
    }

    /// Moves the sums to `delta`.
    pub fn take_sums(&mut self, stack: &CallStack, delta: &mut StatsDelta, busy_ticks: u64) {
        self.overflow_timer.charge_open_frames(&mut self.tree, busy_ticks);
        delta.losses = std::mem::take(&mut self.losses);
        delta.counts.extend(self.counts.drain());
        self.tree.take_sums(delta.process, &mut delta.paths, &mut delta.counts);
        stack.frames[1..].iter().for_each(|frame| self.tree.mark_dirty(frame.edge));
    }
}

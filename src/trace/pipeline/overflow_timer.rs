//! Measures the total times of calls past the limits of the tree, which have no children to derive them from.
//!
//! A call's duration cannot serve: it may never end, and its correction differs from that of self times. So totals are
//! charged as time passes, with the same correction as the self times that they contain.

use super::context_tree::ContextTree;
use crate::trace::model::{CallKey, EntryFlags, ProbeCosts};

/// An open overflow frame whose time belongs to a total.
struct TimedFrame {
    frame_index: usize,
    /// Its own node, unless its function is already on the stack.
    node: Option<u32>,
    /// Its caller's node, if that is in the tree.
    parent_node: Option<u32>,
    charged_until: i64,
}

/// Each `busy_ticks` is the context's time without the tracer's delays.
#[derive(Default)]
pub(super) struct OverflowTimer {
    pub probe_costs: ProbeCosts,
    calls: u64,
    tail_calls: u64,
    frames: Vec<TimedFrame>,
}

impl TimedFrame {
    fn charge_until(&mut self, tree: &mut ContextTree, time: i64) {
        let ticks = time.saturating_sub(self.charged_until).max(0).cast_unsigned();
        self.charged_until = self.charged_until.max(time);
        if let Some(node) = self.node {
            let sum = &mut tree.cold_nodes[node as usize].overflow_total_ticks;
            *sum = sum.saturating_add(ticks);
        }
        if let Some(node) = self.parent_node {
            let sum = &mut tree.cold_nodes[node as usize].overflow_ticks;
            *sum = sum.saturating_add(ticks);
        }
    }
}

impl OverflowTimer {
    /// A clock from which the probes of all overflow calls so far are subtracted.
    fn get_time(&self, busy_ticks: u64) -> i64 {
        busy_ticks.cast_signed().saturating_sub(self.probe_costs.get_total_ticks(self.calls, self.tail_calls) as i64)
    }

    pub fn enter(&mut self, key: CallKey, frame_index: usize, [node, parent_node]: [Option<u32>; 2], busy_ticks: u64) {
        if node.or(parent_node).is_some() {
            self.frames.push(TimedFrame { frame_index, node, parent_node, charged_until: self.get_time(busy_ticks) });
        }
        if key.begins_call() {
            self.calls += 1;
            self.tail_calls += u64::from(key.flags.has(EntryFlags::TAIL));
        }
    }

    pub fn exit(&mut self, tree: &mut ContextTree, frame_index: usize, busy_ticks: u64) {
        if let Some(mut frame) = self.frames.pop_if(|frame| frame.frame_index == frame_index) {
            frame.charge_until(tree, self.get_time(busy_ticks));
        }
    }

    pub fn charge_open_frames(&mut self, tree: &mut ContextTree, busy_ticks: u64) {
        let time = self.get_time(busy_ticks);
        self.frames.iter_mut().for_each(|frame| frame.charge_until(tree, time));
    }
}

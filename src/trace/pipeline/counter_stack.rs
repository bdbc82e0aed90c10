//! Turns snapshots of perf counters around calls into what each call used.
//!
//! A call's *deltas* are those of its counters, followed by its duration.

use super::call_stack::CallFrame;
use super::context::Context;
use crate::trace::codec::op;
use crate::trace::stats::{CounterStats, combine_counters};

struct EntrySnapshot {
    /// With the frame's position, this identifies the call.
    frame_index: usize,
    frame: CallFrame,
    busy_ticks: u64,
    values: Vec<u64>,
    callee_deltas: Vec<u64>,
}

#[derive(Default)]
pub(super) struct CounterStack {
    snapshots: Vec<EntrySnapshot>,
    /// In a replay: the positions and deltas of the ended calls that no ended call contains.
    replayed: Vec<(u64, Vec<u64>)>,
}

fn add_deltas(context: &mut Context, edge: u32, deltas: &[u64], callee_deltas: &[u64]) {
    let mut stats: Vec<_> = (deltas.iter().zip(callee_deltas))
        .map(|(&total, &callees)| CounterStats { total, own: total.saturating_sub(callees) })
        .collect();
    let tree = &mut context.aggregator.tree;
    let node = tree.edges[edge as usize].node;
    let sums = &mut tree.cold_nodes[node as usize];
    sums.counter_ticks.combine(stats.pop().unwrap_or_default(), u64::saturating_add);
    combine_counters(&mut sums.counters, &stats, u64::saturating_add);
    tree.mark_dirty(edge);
}

fn accumulate(sums: &mut [u64], deltas: &[u64]) {
    sums.iter_mut().zip(deltas).for_each(|(sum, delta)| *sum = sum.saturating_add(*delta));
}

impl CounterStack {
    /// Takes the innermost snapshot if its call has ended.
    fn pop_ended(&mut self, context: &Context) -> Option<EntrySnapshot> {
        let frames = &context.stack.frames;
        self.snapshots.pop_if(|it| frames.get(it.frame_index).is_none_or(|frame| frame.position != it.frame.position))
    }

    pub fn add_entry(&mut self, context: &Context, values: &[u64]) {
        while self.pop_ended(context).is_some() {}
        let frame_index = context.stack.get_depth();
        if self.snapshots.last().is_none_or(|snapshot| snapshot.frame_index < frame_index) {
            self.snapshots.push(EntrySnapshot {
                frame_index,
                frame: *context.stack.get_top(),
                busy_ticks: context.get_busy_ticks(),
                values: values.to_vec(),
                callee_deltas: vec![0; values.len() + 1],
            });
        }
    }

    pub fn add_exit(&mut self, context: &mut Context, values: &[u64]) {
        let mut deltas = Vec::new();
        while let Some(snapshot) = self.pop_ended(context) {
            // Scaling for multiplexing can make a value decrease.
            deltas = values.iter().zip(&snapshot.values).map(|(now, before)| now.saturating_sub(*before)).collect();
            // The last word is the call's own exit.
            let exit_position = context.encoder.batch.get_end_position().saturating_sub(1).max(snapshot.frame.position);
            let probe_count = snapshot.frame.count_probes(exit_position, context.stack.tail_calls);
            deltas.push(context.correction.apply(context.get_busy_ticks() - snapshot.busy_ticks, probe_count));
            add_deltas(context, snapshot.frame.edge, &deltas, &snapshot.callee_deltas);
            if let Some(caller) = self.snapshots.last_mut() {
                accumulate(&mut caller.callee_deltas, &deltas);
            }
        }
        if let Some((_, deltas @ [_, ..])) = deltas.split_last() {
            context
                .encoder
                .batch
                .push_payload(op::COUNTERS, 0, |payload| deltas.iter().for_each(|&it| payload.push_integer(it)));
        }
    }

    /// Takes the `deltas` of `frame`, which has just been popped.
    pub fn replay_exit(&mut self, context: &mut Context, frame: &CallFrame, deltas: &[u64]) {
        let mut callee_deltas = vec![0; deltas.len()];
        while let Some((_, callee)) = self.replayed.pop_if(|(position, _)| *position > frame.position) {
            accumulate(&mut callee_deltas, &callee);
        }
        add_deltas(context, frame.edge, deltas, &callee_deltas);
        // Calls with the same caller need not be told apart.
        match self.replayed.last_mut().filter(|(position, _)| *position > context.stack.get_top().position) {
            Some((_, siblings)) => accumulate(siblings, deltas),
            None => self.replayed.push((frame.position, deltas.to_vec())),
        }
    }
}

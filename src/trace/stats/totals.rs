//! The sums for one path of a call tree.

use super::Histogram;
use crate::trace::model::ProbeCosts;

/// Adds or subtracts. Sums from a file may have any value, so both saturate.
pub(in crate::trace) type Combine = fn(u64, u64) -> u64;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CounterStats {
    pub total: u64,
    /// Without what was read around callees.
    pub own: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::trace) struct PathTotals {
    pub calls: u64,
    /// Those of `calls` that were entered by a jump.
    pub tail_calls: u64,
    /// As measured, with the probes' cost.
    pub self_ticks: u64,
    /// The sum of the durations in `histogram`, which are without the probes' cost.
    pub sum_ticks: u64,
    pub histogram: Histogram,
    /// Time in callees that are past the tree's limits.
    pub overflow_ticks: u64,
    /// For an overflow path that is not recursive: its time with callees, without the probes' cost.
    pub overflow_total_ticks: u64,
    pub unwound_calls: u64,
    pub counters: Vec<CounterStats>,
    /// The duration of the calls that `counters` cover, which are those with a reading at both ends.
    pub counter_ticks: CounterStats,
}

impl CounterStats {
    pub(in crate::trace) fn combine(&mut self, other: Self, combine: Combine) {
        *self = Self { total: combine(self.total, other.total), own: combine(self.own, other.own) };
    }

    /// A recursive function's total lacks the calls inside one that has not ended. Its self value has them.
    pub(in crate::trace) fn with_own_in_total(self) -> Self {
        Self { total: self.total.max(self.own), ..self }
    }
}

impl PathTotals {
    fn combine_sums(&mut self, other: &Self, combine: Combine) {
        self.calls = combine(self.calls, other.calls);
        self.tail_calls = combine(self.tail_calls, other.tail_calls);
        self.self_ticks = combine(self.self_ticks, other.self_ticks);
        self.sum_ticks = combine(self.sum_ticks, other.sum_ticks);
        self.overflow_ticks = combine(self.overflow_ticks, other.overflow_ticks);
        self.overflow_total_ticks = combine(self.overflow_total_ticks, other.overflow_total_ticks);
        self.counter_ticks.combine(other.counter_ticks, combine);
        self.unwound_calls = combine(self.unwound_calls, other.unwound_calls);
        combine_counters(&mut self.counters, &other.counters, combine);
    }

    pub fn add(&mut self, other: &Self) {
        self.combine_sums(other, u64::saturating_add);
        self.histogram.merge(&other.histogram);
    }

    /// Adds calls that lie inside calls of `self`, whose counters' totals already include them.
    pub fn add_nested(&mut self, other: &Self) {
        self.add(other);
        self.counter_ticks.total = self.counter_ticks.total.saturating_sub(other.counter_ticks.total);
        for (sum, nested) in self.counters.iter_mut().zip(&other.counters) {
            sum.total = sum.total.saturating_sub(nested.total);
        }
    }

    /// Takes the time of a callee that a filter leaves out. Its overflow time becomes self time if `hides_overflow`.
    pub fn add_hidden_callee(&mut self, callee: &Self, costs: ProbeCosts, hides_overflow: bool) {
        let probe_ticks = costs.get_total_ticks(callee.calls, callee.tail_calls) as u64;
        self.self_ticks = self.self_ticks.saturating_add(callee.self_ticks.saturating_sub(probe_ticks));
        let sum = if hides_overflow { &mut self.self_ticks } else { &mut self.overflow_ticks };
        *sum = sum.saturating_add(callee.overflow_ticks);
    }

    pub fn subtract(&mut self, earlier: &Self) {
        self.combine_sums(earlier, u64::saturating_sub);
        self.histogram.subtract(&earlier.histogram);
    }
}

pub(in crate::trace) fn combine_counters(sums: &mut Vec<CounterStats>, other: &[CounterStats], combine: Combine) {
    sums.resize(sums.len().max(other.len()), CounterStats::default());
    for (sum, other) in sums.iter_mut().zip(other) {
        sum.combine(*other, combine);
    }
}

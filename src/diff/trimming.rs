//! Self time without the segments that preemption or an interrupt may have lengthened.

use super::RunStats;
use super::segments::{Distribution, TrimmedMean};
use std::collections::BTreeSet;

/// A busy CPU interrupts a thread at most about this often, which bounds the share of segments that are hit.
const MIN_INTERRUPT_INTERVAL_NS: f64 = 250_000.0;
/// Segments that are hit more often are long enough for an interrupt not to matter.
const MAX_INTERRUPTED_SHARE: f64 = 0.2;
/// A segment that exceeds the lower quantile by this much may have waited for another task's time slice.
const MIN_PREEMPTION_NS: f64 = 500_000.0;
/// The shortest segments are always kept.
const MIN_KEPT_SHARE: f64 = 0.1;
/// On a busy CPU, even the shortest of longer segments may have been preempted.
const MAX_UNPREEMPTED_NS: f64 = 1_500_000.0;

/// A part of the self time of one call, in the old run and the new.
#[derive(Clone, Copy, Debug, Default)]
pub struct TrimmedPart {
    pub times_ns: [f64; 2],
    /// Of their difference.
    pub squared_error: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TrimmedTimes {
    pub exact: TrimmedPart,
    /// The segments that may still contain preemption or callees.
    pub upper_bound: TrimmedPart,
    /// For each call, in the run that has more.
    pub segment_count: f64,
}

/// Both runs lose the same share of each distribution, so that a change of all segments by some factor changes the result
/// by that factor.
pub fn trim_runs(runs: [&RunStats; 2]) -> TrimmedTimes {
    let mut times = TrimmedTimes::default();
    if runs.iter().all(|run| run.calls == 0 || !run.segments.is_empty()) {
        for key in runs.iter().flat_map(|run| run.segments.keys()).collect::<BTreeSet<_>>() {
            times.add(runs.map(|run| run.segments.get(key)), runs.map(|run| run.timed_calls), false);
        }
    } else {
        // Without events there are only the histograms of whole calls.
        let durations = runs.map(|run| Distribution::from_latency(&run.latency));
        let has_callees = runs.iter().any(|run| run.self_ns < run.total_ns);
        times.add(durations.each_ref().map(Some), runs.map(|run| run.latency.count()), has_callees);
    }
    times
}

impl TrimmedTimes {
    fn add(&mut self, distributions: [Option<&Distribution>; 2], call_counts: [u64; 2], has_callees: bool) {
        let distributions = distributions.map(|distribution| distribution.filter(|it| it.get_count() > 0.0));
        let kept_share = distributions.into_iter().flatten().map(compute_kept_share).fold(1.0, f64::min);
        let means =
            distributions.map(|it| it.map_or_else(TrimmedMean::default, |it| it.compute_trimmed_mean(kept_share)));
        let counts = [0, 1]
            .map(|side| distributions[side].map_or(0.0, Distribution::get_count) / call_counts[side].max(1) as f64);
        let is_upper_bound = has_callees || means.iter().any(|mean| mean.mean_ns > MAX_UNPREEMPTED_NS);
        let part = if is_upper_bound { &mut self.upper_bound } else { &mut self.exact };
        for side in [0, 1] {
            part.times_ns[side] += means[side].mean_ns * counts[side];
            part.squared_error += means[side].squared_error * counts[side].powi(2);
        }
        self.segment_count += counts[0].max(counts[1]);
    }
}

fn compute_kept_share(distribution: &Distribution) -> f64 {
    let count = distribution.get_count();
    let limit_ns = distribution.find_value_at_rank(count * MIN_KEPT_SHARE) + MIN_PREEMPTION_NS;
    let unpreempted = distribution.list_buckets().take_while(|&(ns, _)| ns <= limit_ns);
    let (unpreempted_count, sum_ns) =
        unpreempted.fold((0.0, 0.0), |(total, sum_ns), (ns, count)| (total + count, sum_ns + ns * count));
    let interrupted_share = (sum_ns / unpreempted_count / MIN_INTERRUPT_INTERVAL_NS).min(MAX_INTERRUPTED_SHARE);
    (unpreempted_count / count - interrupted_share).max(MIN_KEPT_SHARE)
}

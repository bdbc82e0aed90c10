//! Estimates a function's self time in two runs, by statistics that preemption does not move.

use super::RunStats;
use super::sampling::SamplingNoise;
use super::significance::{STANDARD_ERRORS, is_mean_significant};
use super::trimming::{TrimmedPart, TrimmedTimes, trim_runs};
use crate::trace::Scheduling;
use serde::Serialize;

/// Measured times are used as they are if the target's whole wait for a CPU is below this share of them.
const MAX_NEGLIGIBLE_WAIT_SHARE: f64 = 0.05;
/// The variation of one call, from the clock's resolution and the probes' cost.
const PROBE_NOISE_NS: f64 = 10.0;
/// The variation that the probes of each callee add to its caller's self time.
const CALLEE_NOISE_NS: f64 = 25.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Statistic {
    /// The measured self time.
    Mean,
    /// The same, with the target's whole wait for a CPU subtracted from the longer side.
    MeanBeyondWait,
    TrimmedMean,
    CpuTime,
}

/// The self time of one call.
#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub statistic: Statistic,
    pub old_ns: f64,
    pub new_ns: f64,
    /// Whether the variation within the runs cannot explain the difference.
    pub is_significant: bool,
}

impl Estimate {
    pub fn get_difference_ns(&self) -> f64 {
        (self.new_ns - self.old_ns).abs()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Estimator {
    /// Of the old run and the new.
    pub scheduling: [Option<Scheduling>; 2],
    /// `None` unless both runs were sampled.
    pub sampling: Option<SamplingNoise>,
    /// The old run's self times together, scaled.
    pub total_ns: f64,
}

impl Estimator {
    /// Each estimate detects changes that the others miss. The first is the best for a function that has not changed.
    pub fn list_estimates(&self, old: &RunStats, new: &RunStats) -> Vec<Estimate> {
        let runs = [old, new];
        let waits_ns = self.scheduling.map(|run| run.map_or(f64::INFINITY, |run| run.run_queue_ns as f64));
        let is_wait_negligible = |side: usize| {
            runs[side].calls == 0 || waits_ns[side] <= runs[side].self_ns as f64 * MAX_NEGLIGIBLE_WAIT_SHARE
        };
        if is_wait_negligible(0) && is_wait_negligible(1) {
            return vec![self.estimate_mean(runs, Statistic::Mean, [0.0; 2])];
        }
        let beyond_wait = self.estimate_mean(runs, Statistic::MeanBeyondWait, waits_ns);
        [self.estimate_trimmed_mean(runs), self.estimate_cpu_time(runs), Some(beyond_wait)]
            .into_iter()
            .flatten()
            .collect()
    }

    /// Finds rare long calls, such as sleeps, which trimming removes and samples do not see.
    fn estimate_mean(&self, runs: [&RunStats; 2], statistic: Statistic, waits_ns: [f64; 2]) -> Estimate {
        let mut means_ns = runs.map(RunStats::self_ns_per_call);
        let longer = usize::from(means_ns[1] > means_ns[0]);
        means_ns[longer] =
            means_ns[1 - longer].max(means_ns[longer] - waits_ns[longer] / runs[longer].calls.max(1) as f64);
        let [old_ns, new_ns] = means_ns;
        let is_significant =
            (new_ns - old_ns).abs() > PROBE_NOISE_NS && is_mean_significant(runs[0], runs[1], self.total_ns);
        Estimate { statistic, old_ns, new_ns, is_significant }
    }

    fn estimate_trimmed_mean(&self, runs: [&RunStats; 2]) -> Option<Estimate> {
        if runs.iter().any(|run| run.has_sampled_callees || run.calls > 0 && run.latency.count() == 0) {
            return None;
        }
        let TrimmedTimes { exact, upper_bound, segment_count } = trim_runs(runs);
        let get_difference_ns = |part: TrimmedPart| part.times_ns[1] - part.times_ns[0];
        let is_significant =
            |difference_ns: f64, part: TrimmedPart| difference_ns.abs() > STANDARD_ERRORS * part.squared_error.sqrt();
        // What the expected wait leaves for the long segments is a second estimate, which must confirm their difference.
        let expected_ns =
            [0, 1].map(|side| (self.subtract_expected_wait(runs[side], side) - exact.times_ns[side]).max(0.0));
        let confirmed_ns = expected_ns[1] - expected_ns[0];
        let long_difference_ns = get_difference_ns(upper_bound).max(confirmed_ns.min(0.0)).min(confirmed_ns.max(0.0));
        let long_difference_ns = if is_significant(long_difference_ns, upper_bound) { long_difference_ns } else { 0.0 };
        let [long_old_ns, long_new_ns] = upper_bound.times_ns;
        let long_ns = long_old_ns.min(long_new_ns - long_difference_ns).min(expected_ns[0]).max(-long_difference_ns);
        let old_ns = exact.times_ns[0] + long_ns;
        let difference_ns = get_difference_ns(exact) + long_difference_ns;
        let probe_noise_ns = PROBE_NOISE_NS + CALLEE_NOISE_NS * (segment_count - 1.0).max(0.0);
        Some(Estimate {
            statistic: Statistic::TrimmedMean,
            old_ns,
            new_ns: old_ns + difference_ns,
            is_significant: is_significant(difference_ns, exact) && difference_ns.abs() > probe_noise_ns,
        })
    }

    /// The mean self time, given that waits for a CPU are proportional to CPU time.
    fn subtract_expected_wait(&self, run: &RunStats, side: usize) -> f64 {
        let wait_ratio = self.scheduling[side].map_or(0.0, |run| run.run_queue_ns as f64 / run.cpu_ns.max(1) as f64);
        let self_ns = run.self_ns as f64;
        let all_cpu_ns = self_ns / (1.0 + wait_ratio);
        let cpu_ns = self.sampling.map_or(all_cpu_ns, |_| all_cpu_ns.min(run.cpu_self_ns as f64));
        (self_ns - cpu_ns * wait_ratio) / run.calls.max(1) as f64
    }

    /// Finds changes in segments that are longer than a time slice.
    fn estimate_cpu_time(&self, [old, new]: [&RunStats; 2]) -> Option<Estimate> {
        let call_ratio = new.calls as f64 / old.calls as f64;
        let has_exact_calls = [old, new].iter().all(|run| run.calls > 0 && !run.has_missed_calls);
        let is_significant =
            has_exact_calls && self.sampling?.is_significant([old.cpu_self_ns, new.cpu_self_ns], call_ratio);
        let [old_ns, new_ns] = [old, new].map(|run| run.cpu_self_ns as f64 / run.calls.max(1) as f64);
        // A change of CPU time is measured against the time in which the function also blocks.
        let blocked_ns = self.scheduling[0].map_or(0.0, |run| {
            old.self_ns.saturating_sub(old.cpu_self_ns).saturating_sub(run.run_queue_ns) as f64
                / old.calls.max(1) as f64
        });
        has_exact_calls.then_some(Estimate {
            statistic: Statistic::CpuTime,
            old_ns: old_ns + blocked_ns,
            new_ns: new_ns + blocked_ns,
            is_significant: is_significant && (new_ns - old_ns).abs() > PROBE_NOISE_NS,
        })
    }
}

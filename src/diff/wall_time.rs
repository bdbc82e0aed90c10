//! The verdict on a function's wall time.

use super::estimate::{Estimate, Estimator};
use super::noise::Noise;
use super::run_stats::RunStats;
use super::significance::{STANDARD_ERRORS, Verdict};

/// Returns the verdict, and the estimate that it rests on. `scale` is the ratio of the new run's work to the old run's.
pub fn classify_change(
    old: &RunStats,
    new: &RunStats,
    scale: f64,
    noise: &Noise,
    estimator: &Estimator,
) -> (Verdict, Estimate) {
    let margins = noise.margins(old, new);
    let estimates = estimator.list_estimates(old, new);
    match (old.calls, new.calls) {
        (0, 0) => return (Verdict::Unfinished, estimates[0]),
        (0, _) if old.total_ns == 0 => return (Verdict::New, estimates[0]),
        (_, 0) if new.total_ns == 0 => return (Verdict::Gone, estimates[0]),
        (0, _) | (_, 0) => return (Verdict::Unfinished, estimates[0]),
        _ => {}
    }
    let changed_estimate = estimates
        .iter()
        .filter(|it| it.is_significant && it.get_difference_ns() > it.old_ns.min(it.new_ns) * margins.time)
        .max_by(|a, b| a.get_difference_ns().total_cmp(&b.get_difference_ns()));
    let estimate = *changed_estimate.unwrap_or(&estimates[0]);
    let expected_calls = old.calls as f64 * scale;
    let calls = new.calls as f64;
    let calls_difference = (calls - expected_calls).abs();
    let poisson_margin = STANDARD_ERRORS * (calls + expected_calls * scale).sqrt();
    let calls_changed = calls_difference > (calls.min(expected_calls) * margins.calls).max(poisson_margin);
    let time_matters_more = estimate.get_difference_ns() * calls >= calls_difference * estimate.old_ns;
    let verdict = match changed_estimate.is_some() && (time_matters_more || !calls_changed) {
        true if estimate.new_ns > estimate.old_ns => Verdict::Slower,
        true => Verdict::Faster,
        false if calls_changed && calls > expected_calls => Verdict::MoreCalls,
        false if calls_changed => Verdict::FewerCalls,
        false => Verdict::Same,
    };
    (verdict, estimate)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::Scheduling;

    /// A leaf function with the given counts and durations of calls.
    fn make_run_stats(calls: &[(u64, u64)]) -> RunStats {
        let mut side = RunStats::default();
        for &(count, ns) in calls {
            (0..count).for_each(|_| side.latency.ticks.record(ns));
            side.segments.entry(None).or_default().record(ns as f64, count as f64);
            side.calls += count;
            side.self_ns += count * ns;
        }
        side.timed_calls = side.calls;
        side.total_ns = side.self_ns;
        side.latency.sum_ticks = side.self_ns;
        side.latency.ns_per_tick = 1.0;
        side
    }

    fn create_estimator(waits_ns: [u64; 2]) -> Estimator {
        let scheduling = waits_ns.map(|run_queue_ns| Some(Scheduling { cpu_ns: 100_000_000, run_queue_ns }));
        Estimator { scheduling, ..Estimator::default() }
    }

    fn classify_with_waits(old: &RunStats, new: &RunStats, waits_ns: [u64; 2]) -> Verdict {
        classify_change(old, new, 1.0, &Noise::MINIMUM, &create_estimator(waits_ns)).0
    }

    #[test]
    fn only_the_outlier_changes_when_all_functions_vary() {
        let pair = |ns| (make_run_stats(&[(1000, 1000)]), make_run_stats(&[(1000, ns)]));
        let functions: Vec<_> = (0..40).map(|step| pair(800 + 10 * step)).chain([pair(2000)]).collect();
        let estimator = create_estimator([0; 2]);
        let noise = Noise::estimate(&Vec::from_iter(&functions), &estimator);
        let changed =
            functions.iter().filter(|(old, new)| classify_change(old, new, 1.0, &noise, &estimator).0.is_change());
        assert_eq!(Vec::from_iter(changed.map(|(_, new)| new.self_ns)), [2_000_000]);
    }

    #[test]
    fn a_steady_change_counts_and_a_small_one_does_not() {
        let old = make_run_stats(&[(1000, 2000)]);
        for waits_ns in [[0; 2], [100_000_000; 2]] {
            let verdicts =
                [2600, 1000, 2100].map(|ns| classify_with_waits(&old, &make_run_stats(&[(1000, ns)]), waits_ns));
            assert_eq!(verdicts, [Verdict::Slower, Verdict::Faster, Verdict::Same]);
        }
    }

    #[test]
    fn a_longer_run_is_no_change_but_more_calls_for_the_same_work_are() {
        let old = make_run_stats(&[(1000, 2000)]);
        let new = make_run_stats(&[(3000, 2000)]);
        let classify = |scale| classify_change(&old, &new, scale, &Noise::MINIMUM, &create_estimator([0; 2])).0;
        assert_eq!([3.0, 1.0].map(classify), [Verdict::Same, Verdict::MoreCalls]);
    }

    #[test]
    fn repeated_stalls_count_unless_the_wait_for_a_cpu_explains_them() {
        let old = make_run_stats(&[(10_000, 1000), (6, 40_000)]);
        let with_stalls = |count, ns| make_run_stats(&[(10_000, 1000), (6, 40_000), (count, ns)]);
        assert_eq!(classify_with_waits(&old, &with_stalls(5, 5_000_000), [0; 2]), Verdict::Slower);
        assert_eq!(classify_with_waits(&old, &with_stalls(5, 5_000_000), [0, 10_000_000]), Verdict::Slower);
        assert_eq!(classify_with_waits(&old, &with_stalls(5, 5_000_000), [0, 25_000_000]), Verdict::Same);
        assert_eq!(classify_with_waits(&old, &with_stalls(1, 9_000_000), [0; 2]), Verdict::Same);
    }

    #[test]
    fn calls_longer_than_a_time_slice_change_only_beyond_their_share_of_the_wait() {
        let old = make_run_stats(&[(10, 10_000_000)]);
        let new = make_run_stats(&[(10, 20_000_000)]);
        assert_eq!(classify_with_waits(&old, &new, [0, 100_000_000]), Verdict::Same);
        assert_eq!(classify_with_waits(&old, &new, [0, 20_000_000]), Verdict::Slower);
    }
}

//! Tests whether a difference in sampled CPU time is statistically significant.

use super::{RunStats, Verdict};

/// The probability that two runs of the same program show any change.
const FALSE_POSITIVE_RATE: f64 = 0.01;
/// Runs differ by this much for other reasons, such as clock speed and memory layout.
const MIN_RELATIVE_CHANGE: f64 = 0.10;

#[derive(Clone, Copy, Debug)]
pub struct SamplingNoise {
    /// The CPU time that one sample stands for, in the old run and in the new.
    periods_ns: [f64; 2],
    /// The number of standard errors above which a difference is significant.
    min_standard_errors: f64,
}

impl SamplingNoise {
    /// The threshold rises with `row_count`, since among many rows some differ by chance (Bonferroni's correction).
    pub fn new(periods_ns: [u64; 2], row_count: usize) -> Self {
        let min_standard_errors = (2.0 * (row_count.max(1) as f64 / FALSE_POSITIVE_RATE).ln()).sqrt();
        Self { periods_ns: periods_ns.map(|ns| ns as f64), min_standard_errors }
    }

    /// `scale` is the ratio of the new run's work to the old run's.
    pub fn classify_change(&self, old: &RunStats, new: &RunStats, scale: f64) -> Verdict {
        let expected_ns = old.self_ns as f64 * scale;
        let new_ns = new.self_ns as f64;
        if (new_ns - expected_ns).abs() <= expected_ns.min(new_ns) * MIN_RELATIVE_CHANGE
            || !self.is_significant([old.self_ns, new.self_ns], scale)
        {
            return Verdict::Same;
        }
        // A change in the exact call count explains the change in time if it accounts for most of it.
        let has_exact_calls = old.calls > 0 && new.calls > 0 && !old.estimated && !new.estimated;
        let call_ratio = if has_exact_calls { new.calls as f64 / (old.calls as f64 * scale) } else { 1.0 };
        let is_from_calls = expected_ns * (call_ratio - 1.0) / (new_ns - expected_ns) > 0.5;
        match (new_ns > expected_ns, is_from_calls) {
            _ if old.calls == 0 && old.total_ns == 0 => Verdict::New,
            _ if new.calls == 0 && new.total_ns == 0 => Verdict::Gone,
            (true, true) => Verdict::MoreCalls,
            (true, false) => Verdict::Slower,
            (false, true) => Verdict::FewerCalls,
            (false, false) => Verdict::Faster,
        }
    }

    /// Without a change, each sample is in the new run with a fixed probability. This is the likelihood ratio test of
    /// that binomial distribution, which unlike the normal approximation also holds for a few samples.
    pub fn is_significant(&self, [old_ns, new_ns]: [u64; 2], scale: f64) -> bool {
        let [old_period_ns, new_period_ns] = self.periods_ns;
        let counts = [old_ns as f64 / old_period_ns, new_ns as f64 / new_period_ns];
        let rates = [1.0 / old_period_ns, scale / new_period_ns];
        let count_per_rate = (counts[0] + counts[1]) / (rates[0] + rates[1]);
        let terms = counts.into_iter().zip(rates).filter(|&(count, _)| count > 0.0);
        let deviance = 2.0 * terms.map(|(count, rate)| count * (count / (rate * count_per_rate)).ln()).sum::<f64>();
        deviance > self.min_standard_errors.powi(2)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: u64 = 1_000_000;

    fn make_run_stats(cpu_ms: u64, calls: u64) -> RunStats {
        RunStats { calls, self_ns: cpu_ms * MS, total_ns: cpu_ms * MS, ..RunStats::default() }
    }

    #[test]
    fn significance_depends_on_the_sample_count() {
        let classify = |period_ns, old_ms, new_ms| {
            SamplingNoise::new([period_ns; 2], 100).classify_change(
                &make_run_stats(old_ms, 0),
                &make_run_stats(new_ms, 0),
                1.0,
            )
        };
        assert_eq!(classify(MS, 5, 15), Verdict::Same);
        assert_eq!(classify(MS, 500, 750), Verdict::Slower);
        assert_eq!(classify(10 * MS, 500, 750), Verdict::Same);
        assert_eq!(classify(MS, 100_000, 105_000), Verdict::Same);
        assert_eq!(
            [classify(MS, 0, 3), classify(MS, 0, 50), classify(MS, 50, 0)],
            [Verdict::Same, Verdict::New, Verdict::Gone]
        );
    }

    #[test]
    fn exact_call_counts_distinguish_more_calls_from_slower_calls() {
        let noise = SamplingNoise::new([MS; 2], 100);
        let classify = |calls| noise.classify_change(&make_run_stats(500, 1000), &make_run_stats(1000, calls), 1.0);
        assert_eq!([classify(2000), classify(1000)], [Verdict::MoreCalls, Verdict::Slower]);
    }

    #[test]
    fn equal_programs_sampled_at_different_rates_show_no_change() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut sample = |count: usize, period_ms: u64| {
            let mut cpu_ms = [0; 300];
            (0..count).for_each(|_| cpu_ms[(random.f64().powi(4) * 300.0) as usize] += period_ms);
            cpu_ms.map(|ms| make_run_stats(ms, 0))
        };
        let noise = SamplingNoise::new([MS, 10 * MS], 300);
        for _ in 0..10 {
            let old = sample(10_000, 1);
            let new = sample(2_000, 10);
            assert!(old.iter().zip(&new).all(|(old, new)| noise.classify_change(old, new, 2.0) == Verdict::Same));
        }
    }
}

//! Tests whether a difference is statistically significant.

use super::run_stats::RunStats;
use serde::Serialize;

/// A difference must be this many standard errors to count.
pub const STANDARD_ERRORS: f64 = 3.0;
/// The lower limit, in standard errors, for stalls that add this share of the total time. Among hundreds of functions,
/// some have smaller stalls by chance.
const LARGE_STALLS: (f64, f64) = (2.0, 0.02);
/// Calls this many times longer than the other run's 99th percentile are stalls.
const STALL_FACTOR: u64 = 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Slower,
    Faster,
    MoreCalls,
    FewerCalls,
    /// Only the new run called it.
    New,
    Gone,
    /// No change that noise would not explain.
    Same,
    /// It was running all the time, so its time is that of the recording.
    Unfinished,
}

impl Verdict {
    pub fn label(self) -> &'static str {
        ["slower", "faster", "more calls", "fewer calls", "new", "gone", "noise", "unfinished"][self as usize]
    }

    pub fn is_change(self) -> bool {
        !matches!(self, Self::Same | Self::Unfinished)
    }
}

impl RunStats {
    /// The squared standard error of a call's self time. Only total durations have a histogram, so their deviations are
    /// scaled by the self time's share, except that a stall may be entirely self time.
    fn squared_error(&self) -> f64 {
        let count = self.latency.count() as f64;
        let mean = self.latency.mean_ns().unwrap_or(0) as f64;
        if count < 2.0 {
            return self.self_ns_per_call().powi(2) / STANDARD_ERRORS.powi(2);
        }
        let self_share = (self.self_ns as f64 / self.total_ns.max(1) as f64).min(1.0);
        let stall_threshold_ns = self.latency.percentile_ns(99.0).unwrap_or(u64::MAX).saturating_mul(STALL_FACTOR);
        let deviations = self.latency.buckets().map(|bucket| {
            let deviation = bucket.low_ns.midpoint(bucket.high_ns) as f64 - mean;
            let self_deviation = if bucket.low_ns > stall_threshold_ns {
                deviation.min(self.self_ns as f64)
            } else {
                deviation * self_share
            };
            bucket.calls as f64 * self_deviation.powi(2)
        });
        deviations.sum::<f64>() / (count - 1.0) / count
    }

    /// A few very long calls inflate the variance as much as the mean, so they get a binomial test: whether this run
    /// has more of them than expected if both runs had the same distribution.
    fn has_more_stalls_than(&self, other: &Self, standard_errors: f64) -> bool {
        let limit_ns = other.latency.percentile_ns(99.0).unwrap_or(u64::MAX).saturating_mul(STALL_FACTOR);
        let share = self.latency.count() as f64 / (self.latency.count() as f64 + other.latency.count() as f64);
        let count_calls_above = |side: &Self, ns| {
            side.latency.buckets().filter(|bucket| bucket.low_ns >= ns).map(|bucket| bucket.calls as f64).sum::<f64>()
        };
        // Interrupts cause short stalls in both runs, so each length is tried as the limit.
        self.latency.buckets().filter(|bucket| bucket.low_ns > limit_ns).any(|bucket| {
            let own_count = count_calls_above(self, bucket.low_ns);
            let other_count = count_calls_above(other, bucket.low_ns);
            let all = own_count + other_count;
            own_count >= 3.0 && own_count - all * share >= standard_errors * (all * share * (1.0 - share)).sqrt()
        })
    }
}

/// Whether the mean self times differ by more than the calls' own variation explains. `total_ns` is the time of all
/// functions.
pub fn is_mean_significant(old: &RunStats, new: &RunStats, total_ns: f64) -> bool {
    let difference_ns = new.self_ns_per_call() - old.self_ns_per_call();
    let (longer, shorter) = if difference_ns > 0.0 { (new, old) } else { (old, new) };
    let (fewer_errors, large_share) = LARGE_STALLS;
    let is_large = difference_ns.abs() * new.calls as f64 >= large_share * total_ns;
    let is_timed = old.latency.count() > 0 && new.latency.count() > 0;
    is_timed
        && (difference_ns.abs() > STANDARD_ERRORS * (old.squared_error() + new.squared_error()).sqrt()
            || longer.has_more_stalls_than(shorter, if is_large { fewer_errors } else { STANDARD_ERRORS }))
}

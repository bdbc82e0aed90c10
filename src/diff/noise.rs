//! Estimates the run-to-run variation.
//!
//! Clock speed and memory layout vary between runs, which no single run reveals. A real change affects few functions,
//! so the dispersion of the others estimates that variation.

use super::RunStats;
use super::estimate::Estimator;

/// The dispersion is unreliable with fewer functions, or for a function with fewer timed calls.
const MIN_FUNCTION_COUNT: usize = 20;
const MIN_TIMED_CALLS: u64 = 30;
/// The variation of shorter calls is dominated by the probes.
const MIN_SELF_NS: f64 = 30.0;
/// A larger difference between exact times is a change, however many functions show it.
const MAX_EXACT_MARGIN: f64 = 0.5;
/// Three standard deviations, in median absolute deviations.
const DEVIATIONS: f64 = 3.0 * 1.4826;

/// The relative difference above which a value has changed.
#[derive(Clone, Copy, Debug)]
pub struct Margins {
    pub time: f64,
    pub calls: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Noise {
    pub exact: Margins,
    pub estimated: Margins,
}

impl Noise {
    pub const MINIMUM: Self =
        Self { exact: Margins { time: 0.10, calls: 0.05 }, estimated: Margins { time: 0.10, calls: 0.20 } };

    /// `functions` have calls in both runs.
    pub fn estimate(functions: &[&(RunStats, RunStats)], estimator: &Estimator) -> Self {
        let margins = |minimum: Margins, estimated: bool| {
            let frequent = functions.iter().filter(|(old, new)| {
                (old.estimated || new.estimated) == estimated
                    && old.latency.count().min(new.latency.count()) >= MIN_TIMED_CALLS
            });
            let (time_ratios, call_ratios): (Vec<_>, Vec<_>) = frequent
                .map(|(old, new)| (estimator.list_estimates(old, new)[0], new.calls as f64 / old.calls as f64))
                .filter(|(time, _)| time.old_ns.min(time.new_ns) >= MIN_SELF_NS)
                .map(|(time, call_ratio)| (time.new_ns / time.old_ns, call_ratio))
                .unzip();
            Margins {
                time: estimate_dispersion(time_ratios)
                    .clamp(minimum.time, if estimated { f64::MAX } else { MAX_EXACT_MARGIN }),
                // An exact count differs for a reason.
                calls: minimum.calls.max(if estimated { estimate_dispersion(call_ratios) } else { 0.0 }),
            }
        };
        Self { exact: margins(Self::MINIMUM.exact, false), estimated: margins(Self::MINIMUM.estimated, true) }
    }

    pub fn margins(&self, old: &RunStats, new: &RunStats) -> Margins {
        if old.estimated || new.estimated { self.estimated } else { self.exact }
    }
}

fn estimate_dispersion(ratios: Vec<f64>) -> f64 {
    let logarithms: Vec<f64> = ratios.into_iter().map(f64::ln).filter(|logarithm| logarithm.is_finite()).collect();
    if logarithms.len() < MIN_FUNCTION_COUNT {
        return 0.0;
    }
    let middle = median(logarithms.clone());
    (DEVIATIONS * median(logarithms.iter().map(|logarithm| (logarithm - middle).abs()).collect())).exp_m1()
}

fn median(mut numbers: Vec<f64>) -> f64 {
    let middle = numbers.len() / 2;
    *numbers.select_nth_unstable_by(middle, f64::total_cmp).1
}

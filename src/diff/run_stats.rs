//! What a diff compares.

use super::segments::Distribution;
use crate::trace::{Latency, Profile, Stats, TimeBasis};
use std::collections::BTreeMap;

/// One run's measurements of a function or a path.
#[derive(Clone, Debug, Default)]
pub struct RunStats {
    pub calls: u64,
    pub samples: u64,
    /// CPU time or wall time, as the diff's time basis says.
    pub self_ns: u64,
    pub total_ns: u64,
    pub latency: Latency,
    pub estimated: bool,
    pub(super) timed_calls: u64,
    pub(super) has_missed_calls: bool,
    pub(super) cpu_self_ns: u64,
    /// Samples have moved some of the self time to callees, so events and histograms do not describe it.
    pub(super) has_sampled_callees: bool,
    /// By the index of the preceding callee among the diff's functions. Empty if the trace lacks events.
    pub(super) segments: BTreeMap<Option<usize>, Distribution>,
}

impl RunStats {
    pub fn add(&mut self, stats: &Stats, profile: &Profile) {
        let time_basis = profile.time_basis;
        let sampling = &profile.catalog.sampling;
        let (self_ns, total_ns) = match time_basis {
            TimeBasis::Cpu => (stats.cpu_self_ns, stats.cpu_total_ns),
            TimeBasis::Wall => (stats.self_ns, stats.total_ns),
        };
        self.calls = self.calls.saturating_add(stats.calls);
        self.timed_calls = self.timed_calls.saturating_add(stats.timed_calls);
        self.has_missed_calls |= !stats.calls_exact;
        self.cpu_self_ns = self.cpu_self_ns.saturating_add(stats.cpu_self_ns);
        self.has_sampled_callees |= sampling.is_whole_program && sampling.sampler.is_some() && !stats.self_exact;
        self.samples = self.samples.saturating_add(stats.samples);
        self.self_ns = self.self_ns.saturating_add(self_ns);
        self.total_ns = self.total_ns.saturating_add(total_ns);
        self.latency.ticks.merge(&stats.latency.ticks);
        self.latency.sum_ticks = self.latency.sum_ticks.saturating_add(stats.latency.sum_ticks);
        self.latency.ns_per_tick = self.latency.ns_per_tick.max(stats.latency.ns_per_tick);
        self.estimated |= match time_basis {
            TimeBasis::Cpu => !stats.calls_exact && stats.calls > 0,
            TimeBasis::Wall => !stats.calls_exact || stats.timed_calls > 0 && !stats.self_exact,
        };
    }

    pub(super) fn add_segments(&mut self, preceding_callee: Option<usize>, durations: &Distribution) {
        self.segments.entry(preceding_callee).or_default().merge(durations);
    }

    pub(super) fn self_ns_per_call(&self) -> f64 {
        self.self_ns as f64 / self.calls.max(1) as f64
    }
}

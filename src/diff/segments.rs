//! The distributions of self time, from the stored events.
//!
//! A segment is the time between two consecutive events of a thread, so it belongs to one function and contains no
//! traced call. Segments that follow the same callee on the same path run the same code, and are usually far shorter than
//! a time slice. The few that were preempted therefore stand out, even in a call that lasts for seconds.

use crate::trace::{CallEvent, EntryFlags, FunctionId, Latency, Profile, ReadError, Selection, TraceFile};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;

/// Sixteen buckets to each doubling.
const FRACTION_BITS: u32 = 4;

#[derive(Clone, Copy, Debug, Default)]
struct Bucket {
    count: f64,
    sum_ns: f64,
}

/// A histogram with an exact sum for each bucket, so that a trimmed mean is not quantized.
#[derive(Clone, Debug, Default)]
pub struct Distribution(BTreeMap<u16, Bucket>);

#[derive(Clone, Copy, Debug, Default)]
pub struct TrimmedMean {
    pub mean_ns: f64,
    pub squared_error: f64,
}

impl Distribution {
    pub fn from_latency(latency: &Latency) -> Self {
        let mut distribution = Self::default();
        for bucket in latency.buckets() {
            distribution.record(bucket.low_ns.midpoint(bucket.high_ns) as f64, bucket.calls as f64);
        }
        distribution
    }

    pub fn record(&mut self, ns: f64, count: f64) {
        // The exponent and the leading mantissa bits of a positive float are a logarithmic scale.
        let index = (ns as f32 + 1.0).to_bits() >> (f32::MANTISSA_DIGITS - 1 - FRACTION_BITS);
        let bucket = self.0.entry(index as u16).or_default();
        bucket.count += count;
        bucket.sum_ns += count * ns;
    }

    pub fn merge(&mut self, other: &Self) {
        other.list_buckets().for_each(|(ns, count)| self.record(ns, count));
    }

    /// The mean and the count of each bucket, the shortest first.
    pub fn list_buckets(&self) -> impl Iterator<Item = (f64, f64)> + Clone {
        self.0.values().map(|bucket| (bucket.sum_ns / bucket.count, bucket.count))
    }

    pub fn get_count(&self) -> f64 {
        self.0.values().map(|bucket| bucket.count).sum()
    }

    /// The mean of the shortest `kept_share` of the values. Its error comes from the winsorized variance, as in Yuen's
    /// test. A single value has an error of a third, so only a doubling is significant.
    pub fn compute_trimmed_mean(&self, kept_share: f64) -> TrimmedMean {
        let count = self.get_count();
        let kept_count = (count * kept_share).floor().max(1.0);
        let kept = self.list_buckets().scan(kept_count, |remaining, (ns, count)| {
            let taken = count.min(*remaining);
            *remaining -= taken;
            (taken > 0.0).then_some((ns, taken))
        });
        let mean_ns = kept.clone().map(|(ns, count)| ns * count).sum::<f64>() / kept_count;
        if count < 2.0 {
            return TrimmedMean { mean_ns, squared_error: (mean_ns / 3.0).powi(2) };
        }
        // With one value kept, the spread is the distance to the next.
        let limit_ns = self.find_value_at_rank(kept_count.max(2.0));
        let winsorized = kept.chain([(limit_ns, count - kept_count)]);
        let center_ns = winsorized.clone().map(|(ns, count)| ns * count).sum::<f64>() / count;
        let squares: f64 = winsorized.map(|(ns, count)| count * (ns - center_ns).powi(2)).sum();
        TrimmedMean { mean_ns, squared_error: squares / (kept_count * (kept_count - 1.0).max(1.0)) }
    }

    /// `rank` counts from 1.
    pub fn find_value_at_rank(&self, mut rank: f64) -> f64 {
        let found = self.list_buckets().find(|&(_, count)| {
            rank -= count;
            rank <= 0.0
        });
        found.map_or(0.0, |(ns, _)| ns)
    }
}

/// Where a segment lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// An index into the profile's nodes. `None` for a call that is past the tree's limits.
    pub node: Option<u32>,
    pub function: FunctionId,
}

#[derive(Debug)]
pub struct Segments {
    pub frame: Frame,
    /// The callee whose return begins these segments, or `None` for the function's entry.
    pub preceding_callee: Option<FunctionId>,
    /// Without the probes' cost.
    pub durations: Distribution,
}

/// Reads every stored event of `trace`, of which `profile` is the wall time profile.
pub fn read_segments(trace: &TraceFile, profile: &Profile) -> Result<Vec<Segments>, ReadError> {
    let nodes = profile.nodes.iter().zip(0..).skip(1);
    let children: FxHashMap<_, u32> = nodes.map(|(node, index)| ((node.parent, node.function), index)).collect();
    let costs = profile.catalog.probe_costs;
    let [entry_cost_ns, return_cost_ns] =
        [costs.inside_ticks, costs.outside_ticks].map(|ticks| ticks * profile.catalog.clock.ns_per_tick());
    let root = Frame { node: Some(0), function: FunctionId::NONE };
    // For each caller and callee, the index of the callee's entry segments. The caller's return segments follow them.
    let mut indices: FxHashMap<(Frame, FunctionId), usize> = FxHashMap::default();
    let mut segments: Vec<Segments> = Vec::new();
    for mut stream in trace.open_streams(&Selection::default()) {
        let mut open_calls: Vec<usize> = Vec::new();
        // The start and the index of the segment in progress.
        let mut current: Option<(u64, usize)> = None;
        while let Some((ns, event)) = stream.read_event()? {
            let next_index = match event {
                CallEvent::Enter { call, .. } => {
                    let caller = open_calls.last().map_or(root, |&index| segments[index].frame);
                    let function = call.function;
                    let index = *indices.entry((caller, function)).or_insert_with(|| {
                        let node = caller.node.and_then(|parent| children.get(&(parent, function)).copied());
                        for (frame, preceding_callee) in [(Frame { node, function }, None), (caller, Some(function))] {
                            segments.push(Segments { frame, preceding_callee, durations: Distribution::default() });
                        }
                        segments.len() - 2
                    });
                    open_calls.push(index);
                    (!call.flags.has(EntryFlags::INITIAL)).then_some(index)
                }
                CallEvent::Exit { .. } => open_calls.pop().filter(|_| !open_calls.is_empty()).map(|index| index + 1),
                CallEvent::Marker { .. } => continue,
                CallEvent::Gap => {
                    current = None;
                    None
                }
            };
            if let Some((start_ns, index)) = current {
                let ended = &mut segments[index];
                let cost_ns = if ended.preceding_callee.is_some() { return_cost_ns } else { entry_cost_ns };
                ended.durations.record((ns.saturating_sub(start_ns) as f64 - cost_ns).max(0.0), 1.0);
            }
            current = next_index.map(|index| (ns, index));
        }
    }
    segments.retain(|segments| !segments.durations.0.is_empty());
    Ok(segments)
}

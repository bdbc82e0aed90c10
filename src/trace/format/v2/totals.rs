//! Totals records.

use super::schema;
use super::tables::encode_record;
use crate::trace::format::container::{Record, kind};
use crate::trace::model::{
    EndReason, FunctionId, MarkerId, ProcessId, SampleTotals, StackId, ThreadId, TrackId, TreeFilter,
};
use crate::trace::profile::{
    CallNode, CountKey, Losses, OverflowKey, PathId, PathKey, RunningFrame, SlowCall, Summary, ThreadTotals,
    TrackSamples,
};
use crate::trace::stats::{CounterStats, Histogram, PathTotals};
use prost::Message;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

pub(in crate::trace) fn encode_totals(summary: &Summary) -> Record {
    let (end_reason, end_status, end_message) = match &summary.end_reason {
        EndReason::Recording => (0, None, ""),
        EndReason::Detached => (1, None, ""),
        EndReason::Exited(status) => (2, *status, ""),
        EndReason::Killed(signal) => (3, Some(*signal), ""),
        EndReason::Executed => (4, None, ""),
        EndReason::Failed(message) => (5, None, message.as_str()),
        EndReason::Cut => (6, None, ""),
    };
    let encode_set =
        |set: &BTreeSet<FunctionId>| schema::FunctionSet { functions: set.iter().map(|id| id.0).collect() };
    let filter = &summary.tree_filter;
    let paths = summary.paths.iter().map(|&(parent, key)| schema::Path {
        parent,
        function: key.function.0,
        is_initial: key.is_initial,
        overflow_caller: key.overflow.map(|overflow| overflow.caller.0),
        is_recursive: key.overflow.is_some_and(|overflow| overflow.is_recursive),
    });
    let tracks = summary.tracks.iter().map(|track| {
        let (times_ns, values) = track.samples.iter().copied().unzip();
        schema::TrackValues { track: track.track.0, times_ns, values }
    });
    let totals = schema::Totals {
        end_reason,
        end_status,
        end_message: end_message.to_owned(),
        start_ticks: summary.start_ticks,
        end_ticks: summary.end_ticks,
        has_all_events: summary.has_all_events,
        dropped_chunks: summary.dropped_chunks,
        filter: Some(schema::TreeFilter {
            under: filter.under.as_ref().map(encode_set),
            only: filter.only.as_ref().map(encode_set),
            excluded: encode_set(&filter.excluded).functions,
            depth: filter.depth,
        }),
        paths: paths.collect(),
        threads: summary.threads.iter().map(|(&id, thread)| encode_thread(id, thread)).collect(),
        slow_calls: summary.slowest.values().flatten().map(|call| encode_slow_call(call)).collect(),
        tracks: tracks.collect(),
    };
    encode_record(kind::TOTALS, &totals)
}

pub(in crate::trace::format) fn decode_totals(content: &[u8]) -> Option<Summary> {
    let totals = schema::Totals::decode(content).ok()?;
    let end_reason = match totals.end_reason {
        0 => EndReason::Recording,
        2 => EndReason::Exited(totals.end_status),
        3 => EndReason::Killed(totals.end_status.unwrap_or(0)),
        4 => EndReason::Executed,
        5 => EndReason::Failed(totals.end_message),
        6 => EndReason::Cut,
        _ => EndReason::Detached,
    };
    let decode_set = |functions: Vec<u32>| functions.into_iter().map(FunctionId).collect();
    let filter = totals.filter.unwrap_or_default();
    let paths =
        totals.paths.into_iter().map(|schema::Path { parent, function, is_initial, overflow_caller, is_recursive }| {
            let overflow = overflow_caller.map(|caller| OverflowKey { caller: FunctionId(caller), is_recursive });
            (parent, PathKey { function: FunctionId(function), is_initial, overflow })
        });
    let mut slowest: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for call in totals.slow_calls {
        slowest.entry(FunctionId(call.function)).or_default().push(Arc::new(decode_slow_call(call)));
    }
    let tracks = totals.tracks.into_iter().map(|schema::TrackValues { track, times_ns, values }| TrackSamples {
        track: TrackId(track),
        samples: times_ns.into_iter().zip(values).collect(),
    });
    Some(Summary {
        end_reason,
        start_ticks: totals.start_ticks,
        end_ticks: totals.end_ticks,
        has_all_events: totals.has_all_events,
        dropped_chunks: totals.dropped_chunks,
        tree_filter: TreeFilter {
            under: filter.under.map(|set| decode_set(set.functions)),
            only: filter.only.map(|set| decode_set(set.functions)),
            excluded: decode_set(filter.excluded),
            depth: filter.depth,
        },
        paths: Arc::new(paths.collect()),
        threads: totals
            .threads
            .into_iter()
            .map(|thread| (ThreadId(thread.thread), Arc::new(decode_thread(thread))))
            .collect(),
        slowest: Arc::new(slowest),
        tracks: tracks.collect(),
        ..Summary::default()
    })
}

fn encode_thread(id: ThreadId, thread: &ThreadTotals) -> schema::ThreadTotals {
    let Losses { lost_events, gaps, unmatched_exits, clock_steps, .. } = thread.losses;
    let running = thread.running.iter().map(|&RunningFrame { path, function, start_ticks, is_initial }| {
        schema::RunningFrame { path, function: function.0, start_ticks, is_initial }
    });
    let mut message = schema::ThreadTotals {
        thread: id.0,
        process: thread.process.0,
        has_ended: thread.has_ended,
        paths: thread.paths.iter().map(|(&path, totals)| encode_path_totals(path, totals)).collect(),
        samples: encode_stack_totals(thread.samples.iter().map(|(&stack, &sums)| (stack, sums)).collect()),
        running: running.collect(),
        accounted_ticks: thread.accounted_ticks,
        lost_events,
        gaps,
        unmatched_exits,
        clock_steps,
        ..schema::ThreadTotals::default()
    };
    for (&key, &count) in &thread.counts {
        match key {
            CountKey::Site { process, caller, key } => {
                let key = Some(key.into());
                message.site_calls.push(schema::SiteCalls { process: process.0, caller: caller.0, key, calls: count });
            }
            CountKey::Untimed(function) => message.untimed_calls.push(schema::Count { id: function.0, count }),
            CountKey::Marker(marker) => message.markers.push(schema::Count { id: marker.0, count }),
        }
    }
    message
}

fn decode_thread(thread: schema::ThreadTotals) -> ThreadTotals {
    let schema::ThreadTotals { lost_events, gaps, unmatched_exits, clock_steps, .. } = thread;
    let site_calls = thread.site_calls.into_iter().map(|schema::SiteCalls { process, caller, key, calls }| {
        (
            CountKey::Site {
                process: ProcessId(process),
                caller: FunctionId(caller),
                key: key.unwrap_or_default().into(),
            },
            calls,
        )
    });
    let untimed_calls = thread.untimed_calls.into_iter().map(|it| (CountKey::Untimed(FunctionId(it.id)), it.count));
    let markers = thread.markers.into_iter().map(|it| (CountKey::Marker(MarkerId(it.id)), it.count));
    let running = thread.running.into_iter().map(|schema::RunningFrame { path, function, start_ticks, is_initial }| {
        RunningFrame { path, function: FunctionId(function), start_ticks, is_initial }
    });
    ThreadTotals {
        process: ProcessId(thread.process),
        has_ended: thread.has_ended,
        paths: thread.paths.into_iter().map(|totals| (totals.path, decode_path_totals(totals))).collect(),
        counts: site_calls.chain(untimed_calls).chain(markers).collect(),
        samples: decode_stack_totals(thread.samples).collect(),
        losses: Losses { lost_events, gaps, unmatched_exits, clock_steps, ..Losses::default() },
        running: running.collect(),
        accounted_ticks: thread.accounted_ticks,
    }
}

fn encode_path_totals(path: PathId, totals: &PathTotals) -> schema::PathTotals {
    let PathTotals { calls, tail_calls, self_ticks, sum_ticks, overflow_ticks, unwound_calls, .. } = *totals;
    let Histogram { min, max, first, ref counts } = totals.histogram;
    let histogram = (min <= max).then(|| schema::Histogram {
        min_ticks: min,
        max_ticks: max,
        first_bucket: first.into(),
        counts: counts.to_vec(),
    });
    let (counter_totals, counter_own) = totals.counters.iter().map(|counter| (counter.total, counter.own)).unzip();
    schema::PathTotals {
        path,
        calls,
        tail_calls,
        self_ticks,
        sum_ticks,
        histogram,
        overflow_ticks,
        unwound_calls,
        counter_totals,
        counter_own,
        overflow_total_ticks: totals.overflow_total_ticks,
        counter_total_ticks: totals.counter_ticks.total,
        counter_own_ticks: totals.counter_ticks.own,
    }
}

fn decode_path_totals(totals: schema::PathTotals) -> PathTotals {
    let schema::PathTotals { calls, tail_calls, self_ticks, sum_ticks, overflow_ticks, unwound_calls, .. } = totals;
    let histogram = totals.histogram.map_or_else(Histogram::default, |it| Histogram {
        min: it.min_ticks,
        max: it.max_ticks,
        first: it.first_bucket as u16,
        counts: it.counts.into(),
    });
    let counters =
        totals.counter_totals.into_iter().zip(totals.counter_own).map(|(total, own)| CounterStats { total, own });
    PathTotals {
        calls,
        tail_calls,
        self_ticks,
        sum_ticks,
        histogram,
        overflow_ticks,
        unwound_calls,
        overflow_total_ticks: totals.overflow_total_ticks,
        counters: counters.collect(),
        counter_ticks: CounterStats { total: totals.counter_total_ticks, own: totals.counter_own_ticks },
    }
}

/// Sorted, which compresses better.
fn encode_stack_totals(samples: BTreeMap<StackId, SampleTotals>) -> Option<schema::StackTotals> {
    let (stacks, (counts, weights_ns)) =
        samples.iter().map(|(stack, sums)| (stack.0, (sums.count, sums.weight_ns))).unzip();
    (!samples.is_empty()).then_some(schema::StackTotals { stacks, counts, weights_ns })
}

fn decode_stack_totals(totals: Option<schema::StackTotals>) -> impl Iterator<Item = (StackId, SampleTotals)> {
    let schema::StackTotals { stacks, counts, weights_ns } = totals.unwrap_or_default();
    let sums = counts.into_iter().zip(weights_ns).map(|(count, weight_ns)| SampleTotals { count, weight_ns });
    stacks.into_iter().map(StackId).zip(sums)
}

fn encode_slow_call(call: &SlowCall) -> schema::SlowCall {
    let tree = call.tree.iter().map(|&CallNode { function, depth, calls, total_ns, self_ns, .. }| schema::CallNode {
        function: function.0,
        depth,
        calls,
        total_ns,
        self_ns,
    });
    schema::SlowCall {
        function: call.function.0,
        thread: call.thread.0,
        start_ns: call.start_ns,
        end_ns: call.end_ns,
        duration_ns: call.duration_ns,
        arguments: call.arguments.clone(),
        results: call.results.clone(),
        tree: tree.collect(),
        is_partial: call.partial,
        samples: encode_stack_totals(call.stack_samples.iter().copied().collect()),
    }
}

fn decode_slow_call(call: schema::SlowCall) -> SlowCall {
    let tree = call.tree.into_iter().map(|schema::CallNode { function, depth, calls, total_ns, self_ns }| CallNode {
        function: FunctionId(function),
        depth,
        calls,
        total_ns,
        self_ns,
        ..CallNode::default()
    });
    SlowCall {
        function: FunctionId(call.function),
        thread: ThreadId(call.thread),
        start_ns: call.start_ns,
        end_ns: call.end_ns,
        duration_ns: call.duration_ns,
        arguments: call.arguments,
        results: call.results,
        tree: tree.collect(),
        partial: call.is_partial,
        stack_samples: decode_stack_totals(call.samples).collect(),
    }
}

//! From the structures of format 1 to the model.

use super::estimator::{WindowEstimator, WindowedThread};
use super::schema::{self, Counted, Entry, INSIDE_ROOT, OUTSIDE_ROOT, ROOT_COUNT, SAMPLED_FLAG};
use crate::trace::model::*;
use crate::trace::profile::{
    CallNode, CountKey, Estimator, Losses, OverflowKey, PathId, PathKey, ROOT_PATH, RunningFrame, SlowCall, Summary,
    ThreadTotals, TrackSamples,
};
use crate::trace::stats::{CallTree, CounterStats, Histogram, PathTotals};
use std::sync::Arc;

pub(in crate::trace::format) fn decode_catalog(content: &[u8]) -> Option<Vec<CatalogEntry>> {
    let host = CatalogEntry::Host(Host { architecture: "x86_64".to_owned(), ..Host::default() });
    postcard::from_bytes::<Vec<Entry>>(content).ok()?.into_iter().map(convert_entry).chain([Some(host)]).collect()
}

fn convert_entry(entry: Entry) -> Option<CatalogEntry> {
    let convert_source = |(file, line)| SourceLine { file, line };
    let convert_parameters =
        |parameters: Vec<_>| parameters.into_iter().map(|(name, type_name)| Parameter { name, type_name }).collect();
    Some(match entry {
        Entry::Clock { ticks_per_second, start_ticks, start_unix_ns, resolution_ticks } => {
            CatalogEntry::Clock(Clock { ticks_per_second, start_ticks, start_unix_ns, resolution_ticks })
        }
        Entry::ProbeCosts { inside_ticks, outside_ticks } => {
            CatalogEntry::ProbeCosts(ProbeCosts { inside_ticks, outside_ticks })
        }
        Entry::Overhead { budget_percent, estimated_percent } => {
            CatalogEntry::Overhead(Overhead { budget_percent, estimated_percent })
        }
        Entry::Process { id, pid, name, command, parent } => {
            CatalogEntry::Process(ProcessId(id), Process { pid, name, command, parent: parent.map(ProcessId) })
        }
        Entry::Thread { id, process, tid, name } => {
            CatalogEntry::Thread(ThreadId(id), Thread { process: ProcessId(process), tid, name })
        }
        Entry::Module { id, name, path, build_id, link_base } => {
            CatalogEntry::Module(ModuleId(id), Module { name, path, build_id, link_base })
        }
        Entry::Function(id, function) => CatalogEntry::Function(
            FunctionId(id),
            Function {
                name: function.name,
                raw_name: function.raw_name,
                aliases: function.aliases,
                module: ModuleId(function.module),
                link_address: function.link_address,
                size: function.size,
                code_hash: function.code_hash,
                source: function.source.map(convert_source),
                kind: match (function.is_region, function.is_inlined) {
                    (true, _) => FrameKind::Region,
                    (_, true) => FrameKind::Inlined,
                    _ => FrameKind::Native,
                },
                probe: *[Probe::Untraced, Probe::Skipped, Probe::Counted, Probe::Sampled, Probe::Timed]
                    .get(function.probe as usize)?,
                reason: function.reason,
                has_missed_calls: function.has_missed_calls,
                parameters: convert_parameters(function.parameters),
            },
        ),
        Entry::Site { process, id, module, return_address, source } => {
            let site = Site { module: module.map(ModuleId), return_address, source: source.map(convert_source) };
            CatalogEntry::Site(ProcessId(process), SiteId(id), site)
        }
        Entry::Marker { id, name, parameters } => {
            CatalogEntry::Marker(MarkerId(id), Marker { name, parameters: convert_parameters(parameters) })
        }
        Entry::Track { id, process, name, unit } => {
            CatalogEntry::Track(TrackId(id), Track { process: ProcessId(process), name, unit })
        }
        Entry::Counters(names) => CatalogEntry::Counters(names),
    })
}

fn convert_symbol(schema::Symbol { function, site, flags }: schema::Symbol) -> CallKey {
    CallKey { function, site: SiteId(site), flags: EntryFlags(flags & !SAMPLED_FLAG) }
}

pub(in crate::trace::format) fn decode_call_keys(content: &[u8]) -> Option<(u32, Vec<CallKey>)> {
    let (first_index, symbols): (u32, Vec<schema::Symbol>) = postcard::from_bytes(content).ok()?;
    Some((first_index, symbols.into_iter().map(convert_symbol).collect()))
}

/// Merges the trees inside and outside windows. Returns each old path's new id too, or `None` if a parent is invalid.
fn convert_paths(paths: &[schema::Path]) -> Option<(CallTree<PathKey>, Vec<PathId>)> {
    let is_root = |id: u32| paths.get(id as usize).is_some_and(|path| path.parent == id && path.overflow.is_none());
    let mut tree = CallTree::new(PathKey::ROOT);
    let mut new_ids = (is_root(OUTSIDE_ROOT) && is_root(INSIDE_ROOT)).then(|| vec![ROOT_PATH; ROOT_COUNT])?;
    for path in &paths[ROOT_COUNT..] {
        let overflow = path.overflow.map(|(caller, is_recursive)| OverflowKey { caller, is_recursive });
        let key = PathKey { function: path.function, is_initial: path.is_initial, overflow };
        new_ids.push(tree.intern_child(*new_ids.get(path.parent as usize)?, key));
    }
    Some((tree, new_ids))
}

fn convert_totals(totals: &schema::Totals) -> PathTotals {
    let schema::Totals { calls, tail_calls, self_ticks, sum_ticks, overflow_ticks, unwound_calls, .. } = *totals;
    let (min, max, first, counts) = totals.histogram.clone();
    let counters = totals.counters.iter().map(|&(total, own)| CounterStats { total, own }).collect();
    let histogram = Histogram { min, max, first, counts };
    PathTotals {
        calls,
        tail_calls,
        self_ticks,
        sum_ticks,
        histogram,
        overflow_ticks,
        overflow_total_ticks: sum_ticks,
        unwound_calls,
        counters,
        counter_ticks: CounterStats::default(),
    }
}

fn convert_thread(thread: &schema::ThreadTotals, get_new_id: impl Fn(u32) -> Option<PathId>) -> Option<ThreadTotals> {
    let [lost_events, gaps, unmatched_exits, clock_steps, ..] = thread.losses;
    let convert_frame = |&(path, function, start_ticks, is_initial)| {
        Some(RunningFrame { path: get_new_id(path)?, function, start_ticks, is_initial })
    };
    let mut converted = ThreadTotals {
        process: ProcessId(thread.process),
        has_ended: thread.has_ended,
        losses: Losses { lost_events, gaps, unmatched_exits, clock_steps, ..Losses::default() },
        running: thread.running.iter().map(convert_frame).collect::<Option<_>>()?,
        accounted_ticks: thread.accounted_ticks,
        ..ThreadTotals::default()
    };
    for (&path, totals) in &thread.paths {
        converted.paths.entry(get_new_id(path)?).or_default().add(&convert_totals(totals));
    }
    for frame in &converted.running {
        if let Some(totals) = converted.paths.get_mut(&frame.path) {
            let running_ticks = thread.accounted_ticks.saturating_sub(frame.start_ticks);
            totals.overflow_total_ticks = totals.overflow_total_ticks.saturating_add(running_ticks);
        }
    }
    for (&counted, &count) in &thread.counts {
        let key = match counted {
            Counted::Site { process, caller, symbol } => {
                CountKey::Site { process: ProcessId(process), caller, key: convert_symbol(symbol) }
            }
            Counted::Untimed(function) => CountKey::Untimed(function),
            Counted::Marker(marker) => CountKey::Marker(MarkerId(marker)),
            Counted::Unseen(_) => continue,
        };
        let sum = converted.counts.entry(key).or_default();
        *sum = sum.saturating_add(count);
    }
    Some(converted)
}

/// Keeps the paths of format 1, for the estimator.
fn convert_windowed_thread(thread: &schema::ThreadTotals) -> Option<WindowedThread> {
    let unseen_calls = thread.counts.iter().filter_map(|(counted, &calls)| match *counted {
        Counted::Unseen(function) => Some((function, calls)),
        _ => None,
    });
    Some(WindowedThread {
        totals: convert_thread(thread, Some)?,
        windows: thread.paths.iter().map(|(&path, totals)| (path, totals.window)).collect(),
        unseen_calls: unseen_calls.collect(),
    })
}

fn convert_slow_call(call: schema::SlowCall) -> Arc<SlowCall> {
    let schema::SlowCall { function, thread, start_ns, end_ns, duration_ns, arguments, results, tree, is_partial } =
        call;
    let tree = tree.into_iter().map(|(function, depth, calls, total_ns, self_ns)| CallNode {
        function,
        depth,
        calls,
        total_ns,
        self_ns,
        ..CallNode::default()
    });
    Arc::new(SlowCall {
        function,
        thread: ThreadId(thread),
        start_ns,
        end_ns,
        duration_ns,
        arguments,
        results,
        tree: tree.collect(),
        partial: is_partial,
        stack_samples: Vec::new(),
    })
}

pub(in crate::trace::format) fn decode_totals(content: &[u8]) -> Option<Summary> {
    let summary: schema::Summary = postcard::from_bytes(content).ok()?;
    let (tree, new_ids) = convert_paths(&summary.paths)?;
    let get_new_id = |path: u32| new_ids.get(path as usize).copied();
    let threads =
        summary.threads.iter().map(|(&id, thread)| Some((ThreadId(id), Arc::new(convert_thread(thread, get_new_id)?))));
    let threads = threads.collect::<Option<_>>()?;
    let has_unseen_calls =
        summary.threads.values().flat_map(|thread| thread.counts.keys()).any(|key| matches!(key, Counted::Unseen(_)));
    let estimator = (has_unseen_calls || summary.paths.iter().any(|path| path.is_sampled)).then(|| {
        let threads =
            summary.threads.iter().filter_map(|(&id, thread)| Some((ThreadId(id), convert_windowed_thread(thread)?)));
        Arc::new(WindowEstimator { threads: threads.collect(), paths: summary.paths }) as Arc<dyn Estimator>
    });
    let slowest = summary
        .slowest
        .into_iter()
        .map(|(function, calls)| (function, calls.into_iter().map(convert_slow_call).collect()));
    Some(Summary {
        end_reason: match summary.ending {
            schema::Ending::Recording => EndReason::Recording,
            schema::Ending::Detached => EndReason::Detached,
            schema::Ending::Exited(status) => EndReason::Exited(status),
            schema::Ending::Killed(signal) => EndReason::Killed(signal),
            schema::Ending::Executed => EndReason::Executed,
            schema::Ending::Failed(message) => EndReason::Failed(message),
            schema::Ending::Cut => EndReason::Cut,
        },
        start_ticks: summary.start_ticks,
        end_ticks: summary.end_ticks,
        has_all_events: summary.has_all_events,
        tree_filter: TreeFilter {
            under: summary.under,
            only: summary.only,
            excluded: summary.excluded,
            depth: summary.depth,
        },
        paths: Arc::new(tree.get_nodes().to_vec()),
        threads,
        slowest: Arc::new(slowest.collect()),
        tracks: summary
            .tracks
            .into_iter()
            .map(|(track, samples)| TrackSamples { track: TrackId(track), samples })
            .collect(),
        estimator,
        ..Summary::default()
    })
}

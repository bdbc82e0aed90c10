//! Builds the detail pane's data for the selected function.

use super::escape;
use super::function_table::FunctionTable;
use super::source_cache::SourceCache;
use crate::trace::{self, FrameKind, FunctionId, Probe, Profile, TimeBasis};
use attach_tui::format::format_compact_count;
use attach_tui::model::{CallEdge, Detail, Focus, HistogramBar, RowStats, ViewData};
use rustc_hash::FxHashMap;
use std::cmp::Reverse;

const MAX_SITE_COUNT: usize = 4;

pub fn build_detail(
    profile: &Profile,
    focus: &Focus,
    view_data: ViewData,
    function_table: &mut FunctionTable,
    source_cache: &mut SourceCache,
) -> Detail {
    let id = function_table.get_id(focus.function);
    let function_stats = profile.function(id).map(|row| &row.stats);
    let stats = match focus.path.is_empty() {
        true => function_stats,
        false => find_focused_node(profile, focus, function_table).map(|node| &node.stats),
    };
    let get_cpu_ns = |stats: Option<&trace::Stats>| stats.map_or(0, |stats| stats.cpu_total_ns);
    let buckets = stats.iter().flat_map(|stats| stats.latency.buckets());
    let mut detail = Detail {
        focus: focus.clone(),
        view_data,
        reason: profile
            .catalog
            .function(id)
            .and_then(|function| describe_probe(function, stats))
            .map(|reason| escape(&reason)),
        histogram: buckets
            .map(|bucket| HistogramBar { low_ns: bucket.low_ns, high_ns: bucket.high_ns, calls: bucket.calls })
            .collect(),
        source: source_cache.get_excerpt(profile, id),
        source_covers_other_paths: get_cpu_ns(function_stats) > get_cpu_ns(stats),
        extra_stats: stats.map(|stats| build_extra_stats(stats, &profile.catalog.counters)).unwrap_or_default(),
        ..Detail::default()
    };
    if view_data == ViewData::CallEdges {
        detail.callers =
            build_edges(profile, function_table, source_cache, |caller, callee| (callee == id).then_some(caller));
        detail.callees =
            build_edges(profile, function_table, source_cache, |caller, callee| (caller == id).then_some(callee));
    }
    detail
}

/// `None` if `focus` has no path, or `profile` lacks it.
pub fn find_focused_node<'a>(
    profile: &'a Profile,
    focus: &Focus,
    function_table: &FunctionTable,
) -> Option<&'a trace::Node> {
    let root = profile.nodes.first().filter(|_| !focus.path.is_empty())?;
    focus.path.iter().try_fold(root, |node, &function| {
        let mut children = node.children.iter().map(|&child| &profile.nodes[child as usize]);
        children.find(|child| child.function == function_table.get_id(function))
    })
}

fn describe_probe(function: &trace::Function, stats: Option<&trace::Stats>) -> Option<String> {
    let recorded_reason = function.reason.as_deref();
    let is_sampled = stats.is_some_and(|stats| stats.cpu_total_ns > 0);
    Some(match (function.kind, function.probe) {
        (FrameKind::Kernel, _) => "CPU time in the kernel: system calls, page faults and interrupts.".into(),
        (FrameKind::Overhead, _) => "CPU time in the probes of attach.".into(),
        (FrameKind::Unknown, _) => "CPU time whose stack was not sampled, or could not be unwound.".into(),
        (FrameKind::Inlined, _) | (_, Probe::Untraced) if is_sampled => return None,
        (FrameKind::Inlined, _) => "Inlined into its caller, so it has no entry to trace.".into(),
        (_, Probe::Skipped) => format!("Skipped: {}", recorded_reason?),
        (_, Probe::Counted) => format!("Only counted: {}", recorded_reason.unwrap_or("x times every call.")),
        (_, Probe::Unpatched) => "Called too often for the overhead budget; x times every call anyway.".into(),
        (_, Probe::Sampled) => "This format 1 trace timed it only in short windows.".into(),
        (_, Probe::Untraced) => recorded_reason.unwrap_or("Not traced; x starts timing it.").into(),
        (_, Probe::Timed) if stats?.near_resolution => {
            "Near the clock's resolution: totals are accurate, single durations are not.".into()
        }
        (_, Probe::Timed) => return None,
    })
}

fn build_extra_stats(stats: &trace::Stats, counters: &[String]) -> Vec<(String, String)> {
    let unwound = (stats.unwound_calls > 0).then(|| ("unwound".into(), format_compact_count(stats.unwound_calls)));
    let samples = (stats.samples > 0).then(|| ("self samples".into(), format_compact_count(stats.samples)));
    let counters = counters.iter().zip(&stats.counters).map(|(name, counter)| {
        (escape(name), format!("{} ({} self)", format_compact_count(counter.total), format_compact_count(counter.own)))
    });
    unwound.into_iter().chain(counters).chain(samples).collect()
}

/// `select_endpoint` receives the caller and callee of each edge, and returns the function to list, if any.
fn build_edges(
    profile: &Profile,
    function_table: &mut FunctionTable,
    source_cache: &mut SourceCache,
    select_endpoint: impl Fn(FunctionId, FunctionId) -> Option<FunctionId>,
) -> Vec<CallEdge> {
    let catalog = &profile.catalog;
    let mut sites = FxHashMap::<FunctionId, Vec<_>>::default();
    for calls in &profile.sites {
        if let Some(endpoint) = calls.caller.and_then(|caller| select_endpoint(caller, calls.callee)) {
            sites.entry(endpoint).or_default().push(calls);
        }
    }
    let mut edges = Vec::new();
    for edge in &profile.edges {
        let Some(endpoint) = select_endpoint(edge.caller, edge.callee).filter(|&id| id != FunctionId::NONE) else {
            continue;
        };
        let mut sites = sites.remove(&endpoint).unwrap_or_default();
        sites.sort_by_key(|calls| Reverse(calls.calls));
        let mut labels = Vec::new();
        for calls in sites.iter().take(MAX_SITE_COUNT) {
            let site = catalog.site(calls.process, calls.site);
            let label = if calls.tail {
                Some("tail call".into())
            } else {
                site.map(|site| escape(&source_cache.format_site(catalog, site, edge.caller)))
            };
            labels.extend(label.filter(|label| !labels.contains(label)));
        }
        let stats = RowStats {
            calls: edge.calls,
            total_ns: edge.total_ns,
            cpu_total_ns: edge.cpu_total_ns,
            calls_estimated: !edge.calls_exact,
            times_estimated: profile.function(edge.callee).is_some_and(|callee| !callee.stats.times_exact),
            ..RowStats::default()
        };
        edges.push(CallEdge { function: function_table.get_index(endpoint), stats, sites: labels });
    }
    let get_time_ns =
        |stats: &RowStats| if profile.time_basis == TimeBasis::Cpu { stats.cpu_total_ns } else { stats.total_ns };
    edges.sort_by_key(|edge| (Reverse((get_time_ns(&edge.stats), edge.stats.calls)), edge.function));
    edges
}

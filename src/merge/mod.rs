//! Adds up the profiles of several traces, as if they had been recorded one after another.

mod catalog;

use crate::trace::{
    CallNode, CallTree, Catalog, Edge, FunctionId, FunctionStats, LineStats, MarkerId, Node, Profile, SiteCalls,
    SlowCall, Stats, TimeBasis,
};
use catalog::{CatalogMerger, IdMaps};
use rustc_hash::FxBuildHasher;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

/// The profiles must have the same time basis. Holds only one of the inputs at a time. A single profile comes back unchanged.
pub fn merge<E>(profiles: impl IntoIterator<Item = Result<Profile, E>>) -> Result<Profile, E> {
    let mut profiles = profiles.into_iter().peekable();
    let first = profiles.next().transpose()?.unwrap_or_default();
    if profiles.peek().is_none() {
        return Ok(first);
    }
    let mut sum = ProfileMerger::new(&first);
    for profile in std::iter::once(Ok(first)).chain(profiles) {
        sum.add(profile?);
    }
    Ok(sum.finish())
}

struct ProfileMerger {
    catalog_merger: CatalogMerger,
    profile: Profile,
    /// Its ids are the indices of `profile.nodes`.
    tree: CallTree<FunctionId>,
    lines: BTreeMap<(FunctionId, u32), LineStats>,
    functions: BTreeMap<FunctionId, FunctionStats>,
    edges: BTreeMap<(FunctionId, FunctionId), Edge>,
    markers: BTreeMap<MarkerId, u64>,
}

fn empty_stats() -> Stats {
    Stats { calls_exact: true, times_exact: true, self_exact: true, ..Stats::default() }
}

impl ProfileMerger {
    fn new(first: &Profile) -> Self {
        let mut catalog_merger = CatalogMerger::default();
        catalog_merger.catalog.clock = first.catalog.clock;
        catalog_merger.catalog.sampling = first.catalog.sampling.clone();
        catalog_merger.catalog.stops = Some(Default::default());
        let root = Node { function: FunctionId::NONE, stats: empty_stats(), ..Node::default() };
        Self {
            catalog_merger,
            profile: Profile {
                end_reason: first.end_reason.clone(),
                time_basis: first.time_basis,
                nodes: vec![root],
                ..Profile::default()
            },
            tree: CallTree::new(FunctionId::NONE),
            lines: BTreeMap::new(),
            functions: BTreeMap::new(),
            edges: BTreeMap::new(),
            markers: BTreeMap::new(),
        }
    }

    /// A sum counts as measured only if every trace measured it.
    fn add_sampling(&mut self, other: &Catalog) {
        let Catalog { sampling, stops, .. } = &mut self.catalog_merger.catalog;
        sampling.sampler = other.sampling.sampler.and(sampling.sampler);
        sampling.is_whole_program &= other.sampling.is_whole_program;
        for note in &other.sampling.notes {
            if !sampling.notes.contains(note) {
                sampling.notes.push(note.clone());
            }
        }
        *stops = stops.zip(other.stops).map(|(mut sum, more)| {
            add(&mut sum.count, more.count);
            add(&mut sum.total_ns, more.total_ns);
            sum.max_ns = sum.max_ns.max(more.max_ns);
            sum
        });
    }

    fn add(&mut self, other: Profile) {
        let ids = self.catalog_merger.add(&other.catalog);
        let offset_ns = self.profile.end_ns;
        let shift_time = |ns: u64| offset_ns.saturating_add(ns.saturating_sub(other.start_ns));
        self.profile.end_ns = shift_time(other.end_ns);
        self.add_tree(&other.nodes, &ids);
        self.add_sampling(&other.catalog);
        add(&mut self.profile.cpu_ns, other.cpu_ns);
        add(&mut self.profile.samples, other.samples);
        for &LineStats { function, line, cpu_self_ns, cpu_total_ns } in &other.lines {
            let function = ids.function(function);
            let sum =
                self.lines.entry((function, line)).or_insert(LineStats { function, line, ..LineStats::default() });
            add(&mut sum.cpu_self_ns, cpu_self_ns);
            add(&mut sum.cpu_total_ns, cpu_total_ns);
        }
        for row in &other.functions {
            let function = ids.function(row.function);
            let sum = self.functions.entry(function).or_insert_with(|| FunctionStats {
                function,
                stats: empty_stats(),
                slowest: Vec::new(),
            });
            add_stats(&mut sum.stats, &row.stats, &ids, self.catalog_merger.catalog.clock.ns_per_tick());
            let max_count = sum.slowest.len().max(row.slowest.len());
            sum.slowest.extend(row.slowest.iter().map(|call| {
                Arc::new(SlowCall {
                    function,
                    thread: ids.threads.get(call.thread).unwrap_or_default(),
                    start_ns: shift_time(call.start_ns),
                    end_ns: shift_time(call.end_ns),
                    tree: other
                        .build_call_tree(call)
                        .into_iter()
                        .map(|node| CallNode { function: ids.function(node.function), ..node })
                        .collect(),
                    ..SlowCall::clone(call)
                })
            }));
            sum.slowest.sort_by_key(|call| Reverse(call.duration_ns));
            sum.slowest.truncate(max_count);
        }
        for edge in &other.edges {
            let caller = ids.function(edge.caller);
            let callee = ids.function(edge.callee);
            let sum = self.edges.entry((caller, callee)).or_insert(Edge {
                caller,
                callee,
                calls_exact: true,
                ..Edge::default()
            });
            add(&mut sum.calls, edge.calls);
            add(&mut sum.total_ns, edge.total_ns);
            add(&mut sum.cpu_total_ns, edge.cpu_total_ns);
            sum.calls_exact &= edge.calls_exact;
        }
        for (marker, count) in other.markers.iter().filter_map(|&(id, count)| Some((ids.markers.get(id)?, count))) {
            add(self.markers.entry(marker).or_default(), count);
        }
        self.profile.sites.extend(other.sites.iter().filter_map(|calls| {
            let caller = calls.caller.map(|caller| ids.function(caller));
            let callee = ids.function(calls.callee);
            Some(SiteCalls { process: ids.processes.get(calls.process)?, caller, callee, ..*calls })
        }));
        self.profile.threads.extend(other.threads.into_iter().filter_map(|mut thread| {
            thread.thread = ids.threads.get(thread.thread)?;
            thread.running.iter_mut().for_each(|call| call.function = ids.function(call.function));
            Some(thread)
        }));
        self.profile.tracks.extend(other.tracks.into_iter().filter_map(|mut track| {
            track.track = ids.tracks.get(track.track)?;
            track.samples.iter_mut().for_each(|(ns, _)| *ns = shift_time(*ns));
            Some(track)
        }));
        let losses = &mut self.profile.losses;
        let more = other.losses;
        add(&mut losses.lost_events, more.lost_events);
        add(&mut losses.gaps, more.gaps);
        add(&mut losses.unmatched_exits, more.unmatched_exits);
        add(&mut losses.clock_steps, more.clock_steps);
        add(&mut losses.folded_calls, more.folded_calls);
        add(&mut losses.damaged_chunks, more.damaged_chunks);
    }

    fn add_tree(&mut self, tree: &[Node], ids: &IdMaps) {
        let nodes = &mut self.profile.nodes;
        let mut indices: Vec<u32> = Vec::with_capacity(tree.len());
        for node in tree {
            let index = indices.get(node.parent as usize).map_or(0, |&parent| {
                let function = ids.function(node.function);
                let index = self.tree.intern_child(parent, function);
                if index as usize == nodes.len() {
                    let parent_node = &mut nodes[parent as usize];
                    parent_node.children.push(index);
                    let key = FxBuildHasher.hash_one((parent_node.key, function, true));
                    nodes.push(Node { function, key, parent, stats: empty_stats(), ..Node::default() });
                }
                index
            });
            indices.push(index);
            let sum = &mut nodes[index as usize];
            add_stats(&mut sum.stats, &node.stats, ids, self.catalog_merger.catalog.clock.ns_per_tick());
            add(&mut sum.folded_ns, node.folded_ns);
        }
    }

    fn finish(mut self) -> Profile {
        let is_cpu_time = self.profile.time_basis == TimeBasis::Cpu;
        let get_total_ns = |node: &Node| if is_cpu_time { node.stats.cpu_total_ns } else { node.stats.total_ns };
        let totals: Vec<_> = self.profile.nodes.iter().map(get_total_ns).collect();
        for node in &mut self.profile.nodes {
            node.children.sort_by_key(|&child| Reverse(totals[child as usize]));
        }
        Profile {
            catalog: self.catalog_merger.catalog,
            functions: self.functions.into_values().collect(),
            edges: self.edges.into_values().collect(),
            markers: self.markers.into_iter().collect(),
            lines: self.lines.into_values().collect(),
            ..self.profile
        }
    }
}

/// Saturates, since a file can contain any value.
fn add(sum: &mut u64, more: u64) {
    *sum = sum.saturating_add(more);
}

fn add_stats(sum: &mut Stats, more: &Stats, ids: &IdMaps, ns_per_tick: f64) {
    add(&mut sum.calls, more.calls);
    add(&mut sum.timed_calls, more.timed_calls);
    add(&mut sum.total_ns, more.total_ns);
    add(&mut sum.self_ns, more.self_ns);
    add(&mut sum.counter_ns, more.counter_ns);
    add(&mut sum.samples, more.samples);
    add(&mut sum.cpu_self_ns, more.cpu_self_ns);
    add(&mut sum.cpu_total_ns, more.cpu_total_ns);
    add(&mut sum.unwound_calls, more.unwound_calls);
    sum.calls_exact &= more.calls_exact;
    sum.times_exact &= more.times_exact;
    sum.self_exact &= more.self_exact;
    sum.near_resolution |= more.near_resolution;
    sum.running_calls = sum.running_calls.saturating_add(more.running_calls);
    sum.running_ns = sum.running_ns.max(more.running_ns);
    let factor = more.latency.ns_per_tick / ns_per_tick;
    sum.latency.ticks.merge(&more.latency.ticks.scaled(factor));
    add(&mut sum.latency.sum_ticks, (more.latency.sum_ticks as f64 * factor).round() as u64);
    sum.latency.ns_per_tick = ns_per_tick;
    for (&index, counter) in ids.counters.iter().zip(&more.counters) {
        sum.counters.resize(sum.counters.len().max(index + 1), Default::default());
        add(&mut sum.counters[index].total, counter.total);
        add(&mut sum.counters[index].own, counter.own);
    }
}

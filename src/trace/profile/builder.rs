//! Builds a profile from a summary.

use super::sample_overlay::{Overlay, build_sample_tree, compute_line_stats};
use super::tree::{FlatSums, NodeSums, SumTree};
use super::{
    CountKey, Edge, FunctionStats, Node, Profile, ROOT_PATH, RunningCall, Scope, SiteCalls, SlowCall, Stats, Summary,
    ThreadStats, ThreadTotals, TimeBasis,
};
use crate::trace::model::{Clock, EntryFlags, FunctionId, Probe, SampleTotals, SiteId, StackId, ThreadId, TreeFilter};
use crate::trace::stats::{CounterStats, Latency, PathTotals};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};
use std::collections::BTreeMap;
use std::hash::BuildHasher;
use std::sync::Arc;

/// A mean below this many steps of the clock is marked.
const MIN_RESOLUTION_STEPS: u64 = 2;
/// For each function.
pub(in crate::trace) const MAX_SLOW_CALLS: usize = 5;

impl Summary {
    /// By CPU time if the whole program was sampled, and otherwise by wall time.
    pub fn build_profile(&self, scope: Scope) -> Profile {
        let sampling = &self.catalog.sampling;
        self.build_profile_for(scope, if sampling.is_whole_program { TimeBasis::Cpu } else { TimeBasis::Wall })
    }

    /// A recording without a sampler has only wall time.
    pub fn build_profile_for(&self, scope: Scope, time_basis: TimeBasis) -> Profile {
        if self.tree_filter != TreeFilter::default() {
            let filtered = Self { tree_filter: TreeFilter::default(), ..self.apply_filter(&self.tree_filter) };
            return filtered.build_profile_for(scope, time_basis);
        }
        let threads = self.threads.iter().map(|(&id, thread)| (id, &**thread)).filter(|(id, thread)| match scope {
            Scope::All => true,
            Scope::Process(process) => thread.process == process,
            Scope::Thread(requested) => *id == requested,
        });
        let clock = &self.catalog.clock;
        let mut profile = Profile {
            catalog: self.catalog.clone(),
            start_ns: clock.to_ns(self.start_ticks),
            end_ns: clock.to_ns(self.end_ticks),
            end_reason: self.end_reason.clone(),
            tracks: self.tracks.clone(),
            stacks: self.catalog.sampling.sampler.map(|_| Arc::clone(&self.stacks)),
            time_basis: self.catalog.sampling.sampler.map_or(TimeBasis::Wall, |_| time_basis),
            ..Profile::default()
        };
        profile.losses.damaged_chunks = self.damaged_chunks;
        profile.losses.dropped_chunks = self.dropped_chunks;
        let mut builder =
            Builder { summary: self, scope, threads: threads.collect(), untimed_calls: FxHashMap::default(), profile };
        builder.add_counts();
        builder.add_threads();
        builder.add_calls();
        if let Some(estimator) = &self.estimator {
            estimator.estimate(self, &mut builder.profile);
        }
        builder.profile
    }
}

struct Builder<'a> {
    summary: &'a Summary,
    scope: Scope,
    threads: Vec<(ThreadId, &'a ThreadTotals)>,
    untimed_calls: FxHashMap<FunctionId, u64>,
    profile: Profile,
}

fn to_ns(clock: &Clock, ticks: f64) -> u64 {
    (ticks * clock.ns_per_tick()).round() as u64
}

impl NodeSums {
    /// Marked as exact if `is_exact`.
    pub(in crate::trace) fn into_stats(self, clock: &Clock, is_exact: bool) -> Stats {
        let PathTotals { calls, sum_ticks, histogram, unwound_calls, counters, counter_ticks, .. } = self.timed;
        let mean_ticks = sum_ticks.checked_div(histogram.count());
        // Rounding, and a callee's self time that is held at 0, can leave the sum of the parts above the whole.
        let total_ns = to_ns(clock, self.total_ticks.max(self.self_ticks));
        let counter_ns = match counter_ticks.with_own_in_total().total {
            // Format 1 does not record it.
            0 if self.running_calls == 0 => total_ns,
            0 => clock.to_ns(sum_ticks),
            ticks => clock.to_ns(ticks),
        };
        Stats {
            calls,
            calls_exact: is_exact,
            timed_calls: calls,
            times_exact: is_exact,
            self_exact: is_exact && !self.has_sampled_callees,
            total_ns,
            self_ns: to_ns(clock, self.self_ticks),
            near_resolution: mean_ticks.is_some_and(|mean| mean / MIN_RESOLUTION_STEPS < clock.resolution_ticks),
            latency: Latency { ticks: histogram, sum_ticks, ns_per_tick: clock.ns_per_tick() },
            unwound_calls,
            running_calls: self.running_calls,
            running_ns: clock.to_ns(self.running_ticks),
            counter_ns: if counters.is_empty() { 0 } else { counter_ns.min(total_ns) },
            counters: counters.into_iter().map(CounterStats::with_own_in_total).collect(),
            samples: self.cpu_self.count,
            cpu_self_ns: self.cpu_self.weight_ns,
            cpu_total_ns: self.cpu_total_ns,
        }
    }
}

impl SumTree {
    pub(in crate::trace) fn into_nodes(
        self,
        clock: &Clock,
        time_basis: TimeBasis,
        mut to_stats: impl FnMut(usize, FunctionId, NodeSums) -> Stats,
    ) -> Vec<Node> {
        let children = self.list_children(|sums| {
            (if time_basis == TimeBasis::Cpu { sums.cpu_total_ns } else { 0 }, sums.total_ticks as u64)
        });
        let mut nodes: Vec<Node> = Vec::with_capacity(self.sums.len());
        for ((sums, children), &(parent, function)) in self.sums.into_iter().zip(children).zip(self.paths.get_nodes()) {
            let key =
                nodes.get(parent as usize).map_or(0, |parent| FxBuildHasher.hash_one((parent.key, function, 1u8)));
            let folded_ns = to_ns(clock, sums.timed.overflow_ticks as f64);
            nodes.push(Node {
                function,
                key,
                parent,
                children,
                folded_ns,
                stats: to_stats(nodes.len(), function, sums),
            });
        }
        nodes
    }
}

impl Builder<'_> {
    fn has_missed_calls(&self, function: FunctionId) -> bool {
        self.summary.catalog.function(function).is_some_and(|function| function.has_missed_calls)
    }

    /// Whether all of its calls have events.
    fn is_always_timed(&self, function: FunctionId) -> bool {
        !self.untimed_calls.contains_key(&function) && !self.has_missed_calls(function)
    }

    fn add_counts(&mut self) {
        let (mut sites, mut markers) = (BTreeMap::new(), BTreeMap::new());
        for (&key, &count) in self.threads.iter().flat_map(|(_, thread)| &thread.counts) {
            let sum = match key {
                CountKey::Untimed(function) => self.untimed_calls.entry(function).or_default(),
                CountKey::Marker(marker) => markers.entry(marker).or_default(),
                CountKey::Site { key, .. } if key.site == SiteId::UNKNOWN => continue,
                CountKey::Site { process, caller, key } => {
                    sites.entry((process, key.site, caller, key.function, key.flags.has(EntryFlags::TAIL))).or_default()
                }
            };
            *sum = count.saturating_add(*sum);
        }
        self.profile.markers = markers.into_iter().collect();
        let sites = sites.into_iter().map(|((process, site, caller, callee, tail), calls)| {
            let caller = (caller != FunctionId::NONE).then_some(caller);
            SiteCalls { process, site, caller, callee, tail, calls, calls_exact: self.is_always_timed(callee) }
        });
        self.profile.sites = sites.collect();
    }

    fn add_threads(&mut self) {
        let Summary { paths, end_ticks, catalog, .. } = self.summary;
        for &(id, thread) in &self.threads {
            self.profile.losses.combine(&thread.losses, u64::saturating_add);
            let untimed_calls = thread.counts.iter().filter(|(key, _)| matches!(key, CountKey::Untimed(_)));
            let calls = thread.paths.values().map(|totals| totals.calls).chain(untimed_calls.map(|(_, &calls)| calls));
            let get_own_ticks = |totals: &PathTotals| {
                totals.self_ticks as f64 - catalog.probe_costs.get_total_ticks(totals.calls, totals.tail_calls)
            };
            let in_calls = thread.paths.iter().filter(|&(&path, _)| path != ROOT_PATH);
            let ticks = in_calls.map(|(_, totals)| get_own_ticks(totals)).sum::<f64>()
                + thread.get_running_time(paths, *end_ticks).map(|(_, totals)| totals.self_ticks as f64).sum::<f64>();
            let running = thread.running.iter().map(|frame| RunningCall {
                function: frame.function,
                age_ns: catalog.clock.to_ns(end_ticks.saturating_sub(frame.start_ticks)),
                before_attach: frame.is_initial,
            });
            let mut cpu = SampleTotals::default();
            thread.samples.values().for_each(|&sums| cpu.add(sums));
            self.profile.samples = self.profile.samples.saturating_add(cpu.count);
            self.profile.cpu_ns = self.profile.cpu_ns.saturating_add(cpu.weight_ns);
            self.profile.threads.push(ThreadStats {
                thread: id,
                ended: thread.has_ended,
                calls: calls.fold(0, u64::saturating_add),
                total_ns: to_ns(&catalog.clock, ticks),
                cpu_ns: cpu.weight_ns,
                running: running.collect(),
            });
        }
    }

    /// The sums of all threads for each path in use, with corrected self times.
    fn merge_threads(&self) -> Vec<Option<NodeSums>> {
        let Summary { paths, end_ticks, catalog, .. } = self.summary;
        let mut merged: Vec<Option<NodeSums>> = vec![None; paths.len()];
        for (_, thread) in &self.threads {
            let used = thread.paths.iter().filter(|(_, totals)| {
                totals.calls > 0 || totals.self_ticks > 0 || totals.sum_ticks > 0 || totals.overflow_total_ticks > 0
            });
            for (&path, totals) in used {
                merged[path as usize].get_or_insert_default().timed.add(totals);
            }
            for (path, totals) in thread.get_running_time(paths, *end_ticks) {
                merged[path as usize].get_or_insert_default().timed.add(&totals);
            }
            for frame in thread.running.iter().filter(|frame| paths[frame.path as usize].1.function == frame.function) {
                let sums = merged[frame.path as usize].get_or_insert_default();
                sums.running_calls = sums.running_calls.saturating_add(1);
                sums.running_ticks = sums.running_ticks.max(end_ticks.saturating_sub(frame.start_ticks));
            }
        }
        // Children come first here, so each has added its caller's share of the probes' cost.
        for (id, &(parent, key)) in paths.iter().enumerate().skip(1).rev() {
            let Some(sums) = &mut merged[id] else { continue };
            let PathTotals { calls, tail_calls, self_ticks, .. } = sums.timed;
            let caller_ticks = catalog.probe_costs.get_caller_ticks(calls, tail_calls);
            let own_ticks = catalog.probe_costs.get_callee_ticks(calls) + key.overflow.map_or(0.0, |_| caller_ticks);
            sums.self_ticks = (sums.self_ticks + self_ticks as f64 - own_ticks).max(0.0);
            merged[parent as usize].get_or_insert_default().self_ticks -= caller_ticks;
        }
        merged
    }

    /// The tree of timed calls, and the flat sums of the calls that are past its limits.
    fn build_timed_tree(&mut self) -> (SumTree, FlatSums) {
        let (mut tree, mut overflow) = (SumTree::default(), FlatSums::default());
        let mut nodes = vec![0; self.summary.paths.len()];
        for (id, sums) in self.merge_threads().into_iter().enumerate() {
            let (Some(mut sums), (parent, key)) = (sums, self.summary.paths[id]) else { continue };
            if let Some(overflow_key) = key.overflow {
                sums.total_ticks = sums.timed.overflow_total_ticks as f64;
                self.profile.losses.folded_calls = self.profile.losses.folded_calls.saturating_add(sums.timed.calls);
                overflow.add(overflow_key.caller, key.function, &sums, !overflow_key.is_recursive);
            } else if id == ROOT_PATH as usize {
                tree.sums[0].timed.overflow_ticks = sums.timed.overflow_ticks;
            } else {
                nodes[id] = tree.intern_child(nodes[parent as usize], key.function);
                tree.sums[nodes[id] as usize].add(&sums, true);
            }
        }
        tree.compute_totals();
        (tree, overflow)
    }

    fn add_calls(&mut self) {
        let Summary { stacks, catalog, .. } = self.summary;
        let mut samples: FxHashMap<StackId, SampleTotals> = FxHashMap::default();
        for (&stack, &sums) in self.threads.iter().flat_map(|(_, thread)| &thread.samples) {
            samples.entry(stack).or_default().add(sums);
        }
        self.profile.lines = compute_line_stats(stacks, &samples);
        let sampled = build_sample_tree(stacks, &samples);
        let (mut tree, mut flat) = self.build_timed_tree();
        let has_sampled_rows = self.profile.time_basis == TimeBasis::Cpu
            || catalog.sampling.is_whole_program && catalog.sampling.sampler.is_some();
        if !has_sampled_rows && !samples.is_empty() {
            Overlay::new(&tree, &sampled).attribute_to_calls(&mut tree);
        }
        flat.add_tree(&tree);
        if has_sampled_rows {
            tree = self.merge_samples(&tree, &sampled, &mut flat);
        }
        self.add_rows(tree, flat);
    }

    /// Gives `flat` the CPU times, and the wall times that only samples know. Returns the profile's tree.
    fn merge_samples(&self, timed: &SumTree, sampled: &SumTree, flat: &mut FlatSums) -> SumTree {
        let catalog = &self.summary.catalog;
        let ns_per_tick = catalog.clock.ns_per_tick();
        let mut cpu = FlatSums::default();
        cpu.add_tree(sampled);
        for (&function, cpu) in &cpu.functions {
            let was_timed = flat.functions.contains_key(&function);
            let sums = flat.functions.entry(function).or_default();
            sums.cpu_self = cpu.cpu_self;
            sums.cpu_total_ns = cpu.cpu_total_ns;
            // Of a function that was timed for a while, each source gives a lower bound.
            let cpu_ticks = cpu.cpu_total_ns as f64 / ns_per_tick;
            sums.is_sampled = !was_timed || !self.is_always_timed(function) && cpu_ticks > sums.total_ticks;
            if sums.is_sampled {
                sums.total_ticks = cpu_ticks;
                sums.self_ticks = cpu.cpu_self.weight_ns as f64 / ns_per_tick;
            }
        }
        for (&key, cpu) in &cpu.edges {
            let edge = flat.edges.entry(key).or_default();
            edge.cpu_total_ns = cpu.cpu_total_ns;
            if flat.functions[&key.1].is_sampled {
                edge.total_ticks = cpu.cpu_total_ns as f64 / ns_per_tick;
            }
        }

        let mut wall = timed.remove_functions(|function| flat.functions[&function].is_sampled);
        let overlay = Overlay::new(&wall, sampled);
        overlay.attach_frames(&mut wall, catalog, ns_per_tick);
        // Overflow calls keep their self time.
        for (tree, sign) in [(timed, -1.0), (&wall, 1.0)] {
            for (node, node_sums) in tree.sums.iter().enumerate().skip(1).filter(|(_, sums)| !sums.is_sampled) {
                if let Some(sums) = flat.functions.get_mut(&tree.get_function(node)).filter(|sums| !sums.is_sampled) {
                    sums.self_ticks += sign * node_sums.self_ticks;
                    sums.has_sampled_callees |= node_sums.has_sampled_callees;
                }
            }
        }
        if self.profile.time_basis == TimeBasis::Cpu { overlay.build_cpu_tree(&wall, ns_per_tick) } else { wall }
    }

    fn add_rows(&mut self, tree: SumTree, mut flat: FlatSums) {
        let catalog = &self.summary.catalog;
        for &function in self.untimed_calls.keys() {
            flat.functions.entry(function).or_default();
        }
        // Such a function may have run unseen between any two others.
        let is_demoted = |(&function, sums): (&FunctionId, &NodeSums)| {
            let probe = catalog.function(function).map(|function| function.probe);
            probe == Some(Probe::Unpatched) || sums.timed.calls > 0 && !self.is_always_timed(function)
        };
        let has_demotions = catalog.overhead.budget_percent.is_some() && flat.functions.iter().any(is_demoted);
        let to_stats = |function, sums: NodeSums| {
            let is_exact = !sums.is_sampled && !sums.is_ambiguous && self.is_always_timed(function);
            let stats = sums.into_stats(&catalog.clock, is_exact);
            Stats { self_exact: stats.self_exact && !has_demotions, ..stats }
        };

        let edges = flat.edges.iter().map(|(&(caller, callee), sums)| Edge {
            caller,
            callee,
            calls: sums.calls,
            calls_exact: !has_demotions
                && self.is_always_timed(callee)
                && self.profile.losses.lost_events == 0
                && (sums.calls > 0 || sums.cpu_total_ns == 0),
            total_ns: to_ns(&catalog.clock, sums.total_ticks),
            cpu_total_ns: sums.cpu_total_ns,
        });
        let mut edges: Vec<_> = edges.collect();
        edges.sort_unstable_by_key(|edge| (edge.caller, edge.callee));

        let functions = flat.functions.into_iter().map(|(function, sums)| {
            let untimed_calls = self.untimed_calls.get(&function).copied().unwrap_or(0);
            // No probe has seen a function that only samples name.
            let is_counted = !sums.is_sampled || sums.timed.calls > 0 || untimed_calls > 0;
            let stats = to_stats(function, sums);
            let calls = stats.calls.saturating_add(untimed_calls);
            let stats = Stats { calls, calls_exact: is_counted && !self.has_missed_calls(function), ..stats };
            FunctionStats { function, stats, slowest: self.list_slow_calls(function) }
        });
        let mut functions: Vec<_> = functions.collect();
        functions.sort_unstable_by_key(|row| row.function);

        // Counted calls have no path, unless their function is on a single one.
        let mut seen = FxHashSet::default();
        let keys = tree.paths.get_nodes().iter().map(|&(_, function)| function);
        let repeated: FxHashSet<_> = keys.filter(|&function| !seen.insert(function)).collect();
        self.profile.nodes = tree.into_nodes(&catalog.clock, self.profile.time_basis, |_, function, sums| {
            let has_all_calls = sums.is_sampled && !repeated.contains(&function) && !self.has_missed_calls(function);
            let row = functions.binary_search_by_key(&function, |row| row.function).ok().filter(|_| has_all_calls);
            let stats = to_stats(function, sums);
            Stats { calls: row.map_or(stats.calls, |index| functions[index].stats.calls), ..stats }
        });
        self.profile.functions = functions;
        self.profile.edges = edges;
    }

    fn list_slow_calls(&self, function: FunctionId) -> Vec<Arc<SlowCall>> {
        let is_in_scope = |call: &&Arc<SlowCall>| {
            self.scope == Scope::All || self.threads.binary_search_by_key(&call.thread, |(id, _)| *id).is_ok()
        };
        self.summary
            .slowest
            .get(&function)
            .into_iter()
            .flatten()
            .filter(is_in_scope)
            .take(MAX_SLOW_CALLS)
            .cloned()
            .collect()
    }
}

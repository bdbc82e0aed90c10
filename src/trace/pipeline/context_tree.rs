//! One context's own part of the call tree. It holds what was added since the last delta, and needs no lock.

use super::PackedEvent;
use super::lock::lock;
use super::tables::Tables;
use crate::trace::codec::op;
use crate::trace::model::{CallKey, EntryFlags, FunctionId, ProcessId};
use crate::trace::profile::{CountKey, OverflowKey, PathId, PathKey, ROOT_PATH};
use crate::trace::stats::{CounterStats, Histogram, PathTotals};
use rustc_hash::FxHashMap;
use std::mem::{replace, take};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// For all contexts together. Calls that would need more go to overflow paths.
const MAX_EDGES: usize = 1 << 21;
/// The program's call graph bounds overflow edges. This bounds them when events are garbage.
const MAX_OVERFLOW_EDGES: usize = 1 << 18;
/// The index is this sparse so that the first probe nearly always hits, and the branch is predicted.
const SLOTS_PER_EDGE: usize = 16;

/// Why the exit of a frame needs more than the fast path's work.
pub(super) mod flag {
    pub const ROOT: u16 = 1;
    pub const TAIL: u16 = 2;
    pub const OVERFLOW: u16 = 4;
    /// Even the overflow edges are exhausted, so it has no node.
    pub const NO_NODE: u16 = 8;
    pub const INITIAL: u16 = 16;
    pub const RESUMED: u16 = 32;
    /// The first frame on another stack.
    pub const STACK_BASE: u16 = 64;
    /// Its exit may have been dropped.
    pub const GAP: u16 = 128;
    /// The tracer has delayed its thread during it.
    pub const DELAYED: u16 = 256;
}

#[derive(Debug, Default)]
#[repr(align(64))]
pub(super) struct HotNode {
    pub self_ticks: u64,
    pub sum_ticks: u64,
    pub histogram: Histogram,
    /// A call that takes this long may be among its function's slowest.
    pub slow_ticks: u64,
}

/// What calls of a node seldom touch.
#[derive(Debug, Default)]
pub(super) struct ColdNode {
    pub path: PathId,
    function: FunctionId,
    pub unwound_calls: u64,
    pub overflow_ticks: u64,
    pub overflow_total_ticks: u64,
    pub counters: Vec<CounterStats>,
    pub counter_ticks: CounterStats,
    reported_ticks: u64,
    reported_self_ticks: u64,
}

/// Leads from a node, by one call key, to another node.
#[derive(Debug, Default)]
#[repr(align(32))]
pub(super) struct HotEdge {
    lookup_key: u64,
    pub calls: u64,
    pub node: u32,
    /// Its own index.
    pub id: u32,
    /// The operation of its entries if the fast path may take them: it is dirty, and has no flag but `TAIL`. Otherwise 0.
    pub fast_op: u16,
    pub fast_flags: u16,
}

#[derive(Debug, Default)]
pub(super) struct ColdEdge {
    pub key: CallKey,
    pub key_index: u32,
    pub flags: u16,
    caller: FunctionId,
    is_dirty: bool,
    reported_calls: u64,
}

/// The timed calls of a function in some interval.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Activity {
    pub calls: u64,
    /// Of those that ended, without the probes' cost.
    pub ticks: u64,
    /// With the probes' cost, and the callees that were not timed.
    pub self_ticks: u64,
}

impl Activity {
    pub(super) fn add(&mut self, other: Self) {
        self.calls += other.calls;
        self.ticks = self.ticks.wrapping_add(other.ticks);
        self.self_ticks = self.self_ticks.wrapping_add(other.self_ticks);
    }
}

/// No lookup has this key.
const NO_LOOKUP_KEY: u64 = u64::MAX;
const ENTRY_BITS: u32 = PackedEvent::CODE_BITS + PackedEvent::SITE_BITS;
const _: () = assert!(MAX_EDGES + MAX_OVERFLOW_EDGES < 1 << (63 - ENTRY_BITS));

#[inline(always)]
fn pack_entry((code, site): (u32, u32)) -> u64 {
    u64::from(site) << PackedEvent::CODE_BITS | u64::from(code)
}

#[inline(always)]
fn make_lookup_key(parent: u32, entry: u64) -> u64 {
    u64::from(parent) << ENTRY_BITS | entry
}

#[inline(always)]
fn hash_entry(parent: u32, entry: u64) -> usize {
    // `parent` is known last, so it has the shortest dependency chain.
    (entry.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as usize + 9 * parent as usize
}

/// Open addressing: indices of edges, with 0 for an empty slot. The length is a power of two.
#[derive(Clone, Copy)]
pub(super) struct EdgeIndex<'a>(&'a [u32]);

impl EdgeIndex<'_> {
    #[inline(always)]
    fn find(self, edges: &[HotEdge], parent: u32, entry: u64) -> Option<u32> {
        let mut slot = hash_entry(parent, entry);
        let lookup_key = make_lookup_key(parent, entry);
        loop {
            let edge = *self.0.get(slot & self.0.len().wrapping_sub(1))?;
            if edges.get(edge as usize)?.lookup_key == lookup_key {
                return Some(edge);
            }
            std::hint::cold_path();
            if edge == 0 {
                return None;
            }
            slot += 1;
        }
    }

    #[inline(always)]
    pub fn find_fast_edge(self, edges: &mut [HotEdge], parent: u32, code: u32, site: u32) -> Option<&mut HotEdge> {
        let id = self.find(edges, parent, pack_entry((code, site)))?;
        edges.get_mut(id as usize).filter(|edge| edge.fast_op != 0)
    }
}

/// What the trees of all contexts share.
#[derive(Default)]
pub(super) struct TreeTables {
    pub tables: Mutex<Tables>,
    edge_count: AtomicUsize,
}

#[derive(Debug)]
pub(super) struct ContextTree {
    slots: Vec<u32>,
    pub edges: Vec<HotEdge>,
    pub nodes: Vec<HotNode>,
    pub cold_edges: Vec<ColdEdge>,
    pub cold_nodes: Vec<ColdNode>,
    nodes_by_path: FxHashMap<PathId, u32>,
    /// The edges whose keys have no packed form, and so are not in `slots`.
    unpacked_edges: FxHashMap<(u32, CallKey), u32>,
    overflow_edges: FxHashMap<(OverflowKey, CallKey), u32>,
    /// The edges that may have something for the next delta.
    dirty_edges: Vec<u32>,
    /// How many contexts it has served.
    pub use_count: u32,
    /// The ranking of slow calls that its nodes' `slow_ticks` are from.
    ranking_epoch: u64,
    /// A limit was reached, so no more paths are requested.
    is_full: bool,
    unreported: FxHashMap<FunctionId, Activity>,
}

impl Default for ContextTree {
    fn default() -> Self {
        Self {
            slots: vec![0; 64],
            edges: vec![HotEdge { lookup_key: NO_LOOKUP_KEY, ..HotEdge::default() }],
            nodes: vec![HotNode::default()],
            cold_edges: vec![ColdEdge { key: CallKey::UNKNOWN, flags: flag::NO_NODE, ..ColdEdge::default() }],
            cold_nodes: vec![ColdNode { path: ROOT_PATH, function: FunctionId::NONE, ..ColdNode::default() }],
            nodes_by_path: FxHashMap::default(),
            unpacked_edges: FxHashMap::default(),
            overflow_edges: FxHashMap::default(),
            dirty_edges: Vec::new(),
            use_count: 0,
            ranking_epoch: 0,
            is_full: false,
            unreported: FxHashMap::default(),
        }
    }
}

impl ContextTree {
    #[inline]
    pub fn find_edge(&self, parent: u32, key: CallKey) -> Option<u32> {
        match PackedEvent::pack_key(key) {
            Some(entry) => EdgeIndex(&self.slots).find(&self.edges, parent, pack_entry(entry)),
            None => self.unpacked_edges.get(&(parent, key)).copied(),
        }
    }

    #[inline(always)]
    pub fn get_hot_parts(&mut self) -> (EdgeIndex<'_>, &mut [HotEdge], &mut [HotNode]) {
        (EdgeIndex(&self.slots), &mut self.edges, &mut self.nodes)
    }

    fn push_edge(&mut self, shared: &TreeTables, parent: u32, key: CallKey, path_key: PathKey) -> Option<u32> {
        let ColdNode { path: parent_path, function: caller, .. } = self.cold_nodes[parent as usize];
        let mut tables = lock(&shared.tables);
        let path = tables.intern_path(parent_path, path_key)?;
        let key_index = tables.intern_key(key);
        drop(tables);
        let node = *self.nodes_by_path.entry(path).or_insert_with(|| {
            self.nodes.push(HotNode::default());
            self.cold_nodes.push(ColdNode { path, function: key.function, ..ColdNode::default() });
            self.nodes.len() as u32 - 1
        });
        let implied_flags = [
            (EntryFlags::TAIL, flag::TAIL),
            (EntryFlags::INITIAL, flag::INITIAL),
            (EntryFlags::RESUMED, flag::RESUMED),
        ];
        let flags: u16 = implied_flags.into_iter().filter(|&(it, _)| key.flags.has(it)).map(|(_, flag)| flag).sum();
        let (caller, flags) = path_key.overflow.map_or((caller, flags), |it| (it.caller, flags | flag::OVERFLOW));
        let id = self.edges.len() as u32;
        self.edges.push(HotEdge { lookup_key: NO_LOOKUP_KEY, node, id, ..HotEdge::default() });
        self.cold_edges.push(ColdEdge { key, key_index, flags, caller, ..ColdEdge::default() });
        Some(id)
    }

    fn index_edge(&mut self, edge: u32) {
        let lookup_key = self.edges[edge as usize].lookup_key;
        let mask = self.slots.len() - 1;
        if lookup_key != NO_LOOKUP_KEY {
            let slot = (hash_entry((lookup_key >> ENTRY_BITS) as u32, lookup_key % (1 << ENTRY_BITS))..)
                .find(|slot| self.slots[slot & mask] == 0)
                .expect("the index is sparse");
            self.slots[slot & mask] = edge;
        }
    }

    /// Adds an edge that [`Self::find_edge`] does not find, unless a limit is reached.
    pub fn add_edge(&mut self, shared: &TreeTables, parent: u32, key: CallKey) -> Option<u32> {
        if self.is_full || shared.edge_count.load(Relaxed) >= MAX_EDGES {
            self.is_full = true;
            return None;
        }
        let path_key =
            PathKey { function: key.function, is_initial: key.flags.has(EntryFlags::INITIAL), overflow: None };
        let edge = self.push_edge(shared, parent, key, path_key);
        self.is_full = edge.is_none();
        let edge = edge?;
        shared.edge_count.fetch_add(1, Relaxed);
        match PackedEvent::pack_key(key) {
            Some(entry) => self.edges[edge as usize].lookup_key = make_lookup_key(parent, pack_entry(entry)),
            None => drop(self.unpacked_edges.insert((parent, key), edge)),
        }
        if self.edges.len() * SLOTS_PER_EDGE > self.slots.len() {
            self.slots = vec![0; self.slots.len() * 2];
            (0..edge).for_each(|edge| self.index_edge(edge));
        }
        self.index_edge(edge);
        Some(edge)
    }

    /// The edge of a call that is past the limits of the tree. When these are exhausted too, it is edge 0.
    pub fn intern_overflow_edge(&mut self, shared: &TreeTables, overflow_key: OverflowKey, key: CallKey) -> u32 {
        if let Some(&edge) = self.overflow_edges.get(&(overflow_key, key)) {
            return edge;
        }
        let path_key = PathKey { function: key.function, is_initial: false, overflow: Some(overflow_key) };
        let has_capacity = self.overflow_edges.len() < MAX_OVERFLOW_EDGES;
        let Some(edge) = has_capacity.then(|| self.push_edge(shared, 0, key, path_key)).flatten() else { return 0 };
        self.overflow_edges.insert((overflow_key, key), edge);
        edge
    }

    /// Drops the tree, and returns its edges to the recording's limit.
    pub fn release(self, shared: &TreeTables) {
        shared.edge_count.fetch_sub(self.edges.len() - 1 - self.overflow_edges.len(), Relaxed);
    }

    /// Has the next delta include `edge` and its node.
    #[inline]
    pub fn mark_dirty(&mut self, edge: u32) {
        let cold = &mut self.cold_edges[edge as usize];
        if !replace(&mut cold.is_dirty, true) {
            self.dirty_edges.push(edge);
            let op = u16::try_from(cold.key_index + u32::from(op::FIRST_KEY)).ok();
            let edge = &mut self.edges[edge as usize];
            edge.fast_op = op.filter(|_| cold.flags & !flag::TAIL == 0).unwrap_or(0);
            edge.fast_flags = cold.flags;
        }
    }

    /// After a reset, calls are ranked anew.
    pub fn set_ranking_epoch(&mut self, epoch: u64) {
        if replace(&mut self.ranking_epoch, epoch) != epoch {
            self.nodes.iter_mut().for_each(|node| node.slow_ticks = 0);
        }
    }

    fn report_activity(&mut self, mut report: impl FnMut(FunctionId, Activity)) {
        for &index in &self.dirty_edges {
            let (edge, cold) = (&self.edges[index as usize], &mut self.cold_edges[index as usize]);
            let calls = edge.calls - replace(&mut cold.reported_calls, edge.calls);
            let mut activity =
                Activity { calls: if cold.key.begins_call() { calls } else { 0 }, ..Activity::default() };
            if cold.flags & flag::NO_NODE == 0 {
                let (node, cold) = (&self.nodes[edge.node as usize], &mut self.cold_nodes[edge.node as usize]);
                activity.ticks = node.sum_ticks.wrapping_sub(replace(&mut cold.reported_ticks, node.sum_ticks));
                activity.self_ticks = node.self_ticks - replace(&mut cold.reported_self_ticks, node.self_ticks);
            }
            if activity != Activity::default() {
                report(cold.key.function, activity);
            }
        }
    }

    /// Reports the activity since the last call. A function may be reported more than once.
    pub fn take_activity(&mut self, mut report: impl FnMut(FunctionId, Activity)) {
        self.unreported.drain().for_each(|(function, activity)| report(function, activity));
        self.report_activity(report);
    }

    fn take_node(&mut self, node: u32) -> (PathId, PathTotals) {
        let (hot, cold) = (&mut self.nodes[node as usize], &mut self.cold_nodes[node as usize]);
        cold.reported_ticks = 0;
        cold.reported_self_ticks = 0;
        let totals = PathTotals {
            self_ticks: take(&mut hot.self_ticks),
            sum_ticks: take(&mut hot.sum_ticks),
            histogram: hot.histogram.take(),
            unwound_calls: take(&mut cold.unwound_calls),
            overflow_ticks: take(&mut cold.overflow_ticks),
            overflow_total_ticks: take(&mut cold.overflow_total_ticks),
            counters: take(&mut cold.counters),
            counter_ticks: take(&mut cold.counter_ticks),
            ..PathTotals::default()
        };
        (cold.path, totals)
    }

    /// Moves all sums out. The caller must mark the edges of open frames as dirty again.
    pub fn take_sums(
        &mut self,
        process: ProcessId,
        paths: &mut Vec<(PathId, PathTotals)>,
        counts: &mut Vec<(CountKey, u64)>,
    ) {
        let mut unreported = take(&mut self.unreported);
        self.report_activity(|function, activity| unreported.entry(function).or_default().add(activity));
        self.unreported = unreported;
        paths.push(self.take_node(0));
        let mut indices_by_node = FxHashMap::default();
        for index in take(&mut self.dirty_edges) {
            let (edge, cold) = (&mut self.edges[index as usize], &mut self.cold_edges[index as usize]);
            cold.is_dirty = false;
            cold.reported_calls = 0;
            edge.fast_op = 0;
            let ColdEdge { key, flags, caller, .. } = *cold;
            let node = edge.node;
            let calls = take(&mut edge.calls) * u64::from(key.begins_call());
            if flags & flag::NO_NODE != 0 {
                counts.push((CountKey::Untimed(key.function), calls));
                continue;
            }
            counts.push((CountKey::Site { process, caller, key }, calls));
            // Many edges lead to one node, whose sums the first of them takes.
            let index = *indices_by_node.entry(node).or_insert_with(|| {
                paths.push(self.take_node(node));
                paths.len() - 1
            });
            paths[index].1.calls += calls;
            paths[index].1.tail_calls += if flags & flag::TAIL != 0 { calls } else { 0 };
        }
    }
}

//! All that a recording has added up, before it is corrected and arranged as a profile.
//!
//! Times are in ticks since the start of the recording.

use super::{Losses, Profile, SlowCall, TrackSamples};
use crate::trace::model::{
    CallKey, Catalog, EndReason, FunctionId, MarkerId, ProcessId, SampleTotals, StackId, StackTable, ThreadId,
    TreeFilter,
};
use crate::trace::stats::{Combine, PathTotals};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

/// An index into a recording's paths, which only grow.
pub(in crate::trace) type PathId = u32;
pub(in crate::trace) const ROOT_PATH: PathId = 0;

/// The ended threads of a process share this id, with the process's id added, once there are too many to keep apart.
const ENDED_THREADS: u32 = 1 << 31;
/// The same for the threads of too many processes.
pub(in crate::trace) const ENDED_PROCESSES: ThreadId = ThreadId(u32::MAX);

pub(in crate::trace) fn get_ended_threads_id(process: ProcessId) -> ThreadId {
    ThreadId(ENDED_THREADS | process.0)
}

/// What tells a path from its siblings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::trace) struct PathKey {
    pub function: FunctionId,
    pub is_initial: bool,
    /// Past the limits of the tree, calls are told apart by their caller alone. The parent is then the root.
    pub overflow: Option<OverflowKey>,
}

impl PathKey {
    pub const ROOT: Self = Self { function: FunctionId::NONE, is_initial: false, overflow: None };
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::trace) struct OverflowKey {
    pub caller: FunctionId,
    /// The function was already on the stack.
    pub is_recursive: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(in crate::trace) enum CountKey {
    /// Timed calls from one site.
    Site {
        process: ProcessId,
        caller: FunctionId,
        key: CallKey,
    },
    /// Calls that are in no tree.
    Untimed(FunctionId),
    Marker(MarkerId),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::trace) struct RunningFrame {
    pub path: PathId,
    pub function: FunctionId,
    pub start_ticks: u64,
    pub is_initial: bool,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(in crate::trace) struct ThreadTotals {
    pub process: ProcessId,
    pub has_ended: bool,
    pub paths: FxHashMap<PathId, PathTotals>,
    pub counts: FxHashMap<CountKey, u64>,
    pub samples: FxHashMap<StackId, SampleTotals>,
    pub losses: Losses,
    pub running: Vec<RunningFrame>,
    /// `paths` account for the time up to here.
    pub accounted_ticks: u64,
}

impl Losses {
    pub(in crate::trace) fn combine(&mut self, other: &Self, combine: Combine) {
        self.lost_events = combine(self.lost_events, other.lost_events);
        self.gaps = combine(self.gaps, other.gaps);
        self.unmatched_exits = combine(self.unmatched_exits, other.unmatched_exits);
        self.clock_steps = combine(self.clock_steps, other.clock_steps);
    }
}

impl ThreadTotals {
    fn combine_counts(&mut self, other: &Self, combine: Combine) {
        for (&key, &other_count) in &other.counts {
            let count = self.counts.entry(key).or_default();
            *count = combine(*count, other_count);
        }
        for (&stack, other) in &other.samples {
            let sums = self.samples.entry(stack).or_default();
            *sums = SampleTotals {
                count: combine(sums.count, other.count),
                weight_ns: combine(sums.weight_ns, other.weight_ns),
            };
        }
        self.losses.combine(&other.losses, combine);
    }

    pub fn add(&mut self, other: &Self) {
        for (&path, totals) in &other.paths {
            self.paths.entry(path).or_default().add(totals);
        }
        self.combine_counts(other, u64::saturating_add);
    }

    fn subtract(&mut self, earlier: &Self) {
        for (path, earlier_totals) in &earlier.paths {
            self.paths.entry(*path).and_modify(|totals| totals.subtract(earlier_totals));
        }
        self.combine_counts(earlier, u64::saturating_sub);
        self.counts.retain(|_, count| *count > 0);
        self.samples.retain(|_, sums| *sums != SampleTotals::default());
    }

    /// The time from the thread's last event to `end_ticks`, which belongs to the calls that are running.
    pub fn get_running_time(
        &self,
        paths: &[(PathId, PathKey)],
        end_ticks: u64,
    ) -> impl Iterator<Item = (PathId, PathTotals)> + use<> {
        let self_ticks = end_ticks.saturating_sub(self.accounted_ticks);
        let innermost =
            self.running.last().map(|frame| (frame.path, PathTotals { self_ticks, ..PathTotals::default() }));
        let first_overflow = self.running.iter().position(|frame| paths[frame.path as usize].1.overflow.is_some());
        let overflow_parent = first_overflow.map(|index| {
            let overflow_ticks = end_ticks.saturating_sub(self.running[index].start_ticks.max(self.accounted_ticks));
            let path = index.checked_sub(1).map_or(ROOT_PATH, |index| self.running[index].path);
            (path, PathTotals { overflow_ticks, ..PathTotals::default() })
        });
        let has_total =
            |frame: &&RunningFrame| paths[frame.path as usize].1.overflow.is_some_and(|it| !it.is_recursive);
        let overflow_totals: Vec<_> = (self.running.iter().filter(has_total))
            .map(|frame| (frame.path, PathTotals { overflow_total_ticks: self_ticks, ..PathTotals::default() }))
            .collect();
        innermost.into_iter().chain(overflow_parent).chain(overflow_totals)
    }

    pub fn with_running_time(&self, paths: &[(PathId, PathKey)], end_ticks: u64) -> Self {
        let mut totals = Self { accounted_ticks: end_ticks, ..self.clone() };
        for (path, running_totals) in self.get_running_time(paths, end_ticks) {
            totals.paths.entry(path).or_default().add(&running_totals);
        }
        totals
    }
}

/// Scales up the windows of a format 1 trace, which a [`Summary`] holds unscaled.
pub(in crate::trace) trait Estimator: Debug + Send + Sync {
    /// Follows [`Summary::apply_filter`] on `summary`.
    fn apply_filter(&self, summary: &Summary, filter: &TreeFilter) -> Arc<dyn Estimator>;

    /// Replaces the nodes, functions and edges of `profile`, for the threads that it lists.
    fn estimate(&self, summary: &Summary, profile: &mut Profile);
}

/// The statistics of a recording at one instant. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Summary {
    pub catalog: Catalog,
    pub end_reason: EndReason,
    pub(in crate::trace) start_ticks: u64,
    pub(in crate::trace) end_ticks: u64,
    /// The file that holds this also holds every event that went into it.
    pub(in crate::trace) has_all_events: bool,
    pub(in crate::trace) damaged_chunks: u64,
    pub(in crate::trace) dropped_chunks: u64,
    /// What the recording was asked to leave out. Profiles apply it.
    pub(in crate::trace) tree_filter: TreeFilter,
    /// The nodes of a `CallTree`.
    pub(in crate::trace) paths: Arc<Vec<(PathId, PathKey)>>,
    pub(in crate::trace) stacks: Arc<StackTable>,
    pub(in crate::trace) threads: BTreeMap<ThreadId, Arc<ThreadTotals>>,
    pub(in crate::trace) slowest: Arc<BTreeMap<FunctionId, Vec<Arc<SlowCall>>>>,
    pub(in crate::trace) tracks: Vec<TrackSamples>,
    pub(in crate::trace) estimator: Option<Arc<dyn Estimator>>,
}

impl Default for Summary {
    fn default() -> Self {
        Self {
            catalog: Catalog::default(),
            end_reason: EndReason::Recording,
            start_ticks: 0,
            end_ticks: 0,
            has_all_events: true,
            damaged_chunks: 0,
            dropped_chunks: 0,
            tree_filter: TreeFilter::default(),
            paths: Arc::new(vec![(ROOT_PATH, PathKey::ROOT)]),
            stacks: Arc::default(),
            threads: BTreeMap::new(),
            slowest: Arc::default(),
            tracks: Vec::new(),
            estimator: None,
        }
    }
}

impl Summary {
    /// Whether every path index that came from a file is valid.
    pub(in crate::trace) fn is_valid(&self) -> bool {
        let has_valid_parent = |(id, &(parent, key)): (usize, &(PathId, PathKey))| {
            (parent as usize) < if key.overflow.is_some() { 1 } else { id }
                && self.paths[parent as usize].1.overflow.is_none()
        };
        let has_valid_paths = |thread: &Arc<ThreadTotals>| {
            let mut paths = thread.paths.keys().copied().chain(thread.running.iter().map(|frame| frame.path));
            paths.all(|path| (path as usize) < self.paths.len())
        };
        self.paths.first() == Some(&(ROOT_PATH, PathKey::ROOT))
            && self.paths.iter().enumerate().skip(1).all(has_valid_parent)
            && self.threads.values().all(has_valid_paths)
    }

    pub fn has_all_events(&self) -> bool {
        self.has_all_events
    }

    /// What happened after `earlier`, which is a summary of the same recording.
    pub fn since(&self, earlier: &Self) -> Self {
        let threads =
            self.threads.iter().map(|(&id, thread)| (id, thread.with_running_time(&self.paths, self.end_ticks)));
        let mut threads: BTreeMap<_, _> = threads.collect();
        for (&id, thread) in &earlier.threads {
            let merged_ids = [id, get_ended_threads_id(thread.process), ENDED_PROCESSES];
            if let Some(id) = merged_ids.into_iter().find(|id| threads.contains_key(id)) {
                threads.entry(id).or_default().subtract(&thread.with_running_time(&earlier.paths, earlier.end_ticks));
            }
        }
        let start_ns = self.catalog.clock.to_ns(earlier.end_ticks);
        let mut slowest = BTreeMap::clone(&self.slowest);
        slowest.values_mut().for_each(|calls| calls.retain(|call| call.end_ns >= start_ns));
        Self {
            start_ticks: earlier.end_ticks,
            threads: threads.into_iter().map(|(id, thread)| (id, Arc::new(thread))).collect(),
            slowest: Arc::new(slowest),
            estimator: None,
            ..self.clone()
        }
    }
}

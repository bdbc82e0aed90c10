//! The corrected statistics of a recording, arranged as a tree.
//!
//! Times are in nanoseconds, without the probes' own cost. Instants count from the start of the recording.

use crate::trace::model::{
    Catalog, EndReason, FunctionId, MarkerId, ProcessId, SampleTotals, SiteId, StackId, StackTable, ThreadId, TrackId,
};
use crate::trace::stats::{CounterStats, Latency};
use std::sync::Arc;

/// Whose calls a profile covers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Scope {
    #[default]
    All,
    Process(ProcessId),
    Thread(ThreadId),
}

/// Which time ranks a profile, and so which tree it has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum TimeBasis {
    /// The tree of whole sampled stacks, with the probes' statistics on the nodes that they belong to.
    Cpu,
    /// The tree of timed calls. With no `-f`, sampled frames hang beneath the innermost of them.
    #[default]
    Wall,
}

/// The CPU time of one line in a function's source file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct LineStats {
    pub function: FunctionId,
    pub line: u32,
    pub cpu_self_ns: u64,
    /// With the calls that are made from this line.
    pub cpu_total_ns: u64,
}

#[derive(Clone, Debug, Default)]
pub struct Profile {
    pub catalog: Catalog,
    /// The span that the statistics cover.
    pub start_ns: u64,
    pub end_ns: u64,
    pub end_reason: EndReason,
    /// The root comes first, and each parent before its children.
    pub nodes: Vec<Node>,
    /// Every function that was called or was running, in the order of their ids.
    pub functions: Vec<FunctionStats>,
    pub edges: Vec<Edge>,
    pub sites: Vec<SiteCalls>,
    pub threads: Vec<ThreadStats>,
    pub markers: Vec<(MarkerId, u64)>,
    pub tracks: Vec<TrackSamples>,
    pub losses: Losses,
    pub time_basis: TimeBasis,
    /// The weight of all samples, also of those outside the tree.
    pub cpu_ns: u64,
    pub samples: u64,
    /// Sorted by function and line.
    pub lines: Vec<LineStats>,
    /// For [`Self::build_call_tree`]. `None` if the slow calls' trees are final.
    pub stacks: Option<Arc<StackTable>>,
}

impl Profile {
    pub fn elapsed_ns(&self) -> u64 {
        self.end_ns.saturating_sub(self.start_ns)
    }

    /// What is missing from the statistics, in words.
    pub fn warnings(&self) -> Vec<String> {
        let Losses { lost_events, folded_calls, damaged_chunks, dropped_chunks, .. } = self.losses;
        let mut warnings = Vec::new();
        if self.end_reason == EndReason::Cut {
            warnings.push("the trace was cut short; it is read up to its last whole chunk".to_owned());
        }
        if damaged_chunks > 0 {
            warnings.push(format!("damaged chunks were skipped: {damaged_chunks}"));
        }
        if dropped_chunks > 0 {
            warnings.push(format!(
                "{dropped_chunks} chunks of events were not written, because the output was too slow; the statistics of \
                 the whole recording still cover them"
            ));
        }
        if lost_events > 0 {
            warnings
                .push(format!("{lost_events} events were lost to full buffers; those calls are counted but not timed"));
        }
        if folded_calls > 0 {
            warnings.push(format!(
                "{folded_calls} calls are past the limits of the tree; functions and edges still count them"
            ));
        }
        warnings
    }

    pub fn function(&self, id: FunctionId) -> Option<&FunctionStats> {
        self.functions.binary_search_by_key(&id, |row| row.function).ok().map(|index| &self.functions[index])
    }
}

/// What is known about the calls of one function, or of one path.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stats {
    /// Calls that began during the recording.
    pub calls: u64,
    pub calls_exact: bool,
    /// Those of them whose entry has a time.
    pub timed_calls: u64,
    /// False if the times are estimated, as from samples, or leave out calls that were not timed.
    pub times_exact: bool,
    /// False also if the split between itself and its callees is estimated, though its total is exact.
    pub self_exact: bool,
    /// With callees, and with the time so far of calls that are still running.
    pub total_ns: u64,
    pub self_ns: u64,
    pub latency: Latency,
    /// The typical call is too short for the clock: sums hold, but single durations say little.
    pub near_resolution: bool,
    /// Calls that an exception or a jump ended. Their durations are lower bounds.
    pub unwound_calls: u64,
    pub running_calls: u32,
    /// The age of the oldest running call.
    pub running_ns: u64,
    /// In the order of the catalog's counters; empty where none were read.
    pub counters: Vec<CounterStats>,
    /// The part of `total_ns` that `counters` cover. A call that has not ended has no reading yet.
    pub counter_ns: u64,
    /// The samples that make up `cpu_self_ns`.
    pub samples: u64,
    pub cpu_self_ns: u64,
    pub cpu_total_ns: u64,
}

/// One path of the call tree. The total of the profile's [`TimeBasis`] is the self time, `folded_ns` for wall time, and
/// the children's totals together.
#[derive(Clone, Debug, Default)]
pub struct Node {
    /// [`FunctionId::NONE`] at the root, whose total is its children's.
    pub function: FunctionId,
    /// The same for the same path in every profile of a recording.
    pub key: u64,
    /// An index into the profile's nodes. The root is its own parent.
    pub parent: u32,
    /// The longest first.
    pub children: Vec<u32>,
    pub stats: Stats,
    /// Time in callees that are past the tree's limits. Functions and edges still cover them.
    pub folded_ns: u64,
}

#[derive(Clone, Debug, Default)]
pub struct FunctionStats {
    pub function: FunctionId,
    /// `total_ns` counts recursive calls once.
    pub stats: Stats,
    /// The slowest first.
    pub slowest: Vec<Arc<SlowCall>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Edge {
    /// The nearest traced caller.
    pub caller: FunctionId,
    pub callee: FunctionId,
    pub calls: u64,
    pub calls_exact: bool,
    pub total_ns: u64,
    pub cpu_total_ns: u64,
}

/// The timed calls from one call site, as measured and never scaled.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SiteCalls {
    pub process: ProcessId,
    pub site: SiteId,
    /// The nearest traced caller, if there is one.
    pub caller: Option<FunctionId>,
    pub callee: FunctionId,
    /// The site called another function, which jumped to this one.
    pub tail: bool,
    pub calls: u64,
    pub calls_exact: bool,
}

#[derive(Clone, Debug, Default)]
pub struct ThreadStats {
    pub thread: ThreadId,
    pub ended: bool,
    /// Timed and counted.
    pub calls: u64,
    /// Time spent inside any frame of the tree.
    pub total_ns: u64,
    pub cpu_ns: u64,
    /// Its current stack, the outermost call first.
    pub running: Vec<RunningCall>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RunningCall {
    pub function: FunctionId,
    pub age_ns: u64,
    /// It began before the recording did, so it is older than `age_ns`.
    pub before_attach: bool,
}

/// One of the slowest calls of a function.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SlowCall {
    pub function: FunctionId,
    pub thread: ThreadId,
    pub start_ns: u64,
    pub end_ns: u64,
    pub duration_ns: u64,
    /// As text, in the order of the function's parameters.
    pub arguments: Vec<String>,
    pub results: Vec<String>,
    /// What it called, depth first, beginning with the call itself. Empty if that was not kept.
    pub tree: Vec<CallNode>,
    /// The tree covers only the end of a very long call, or only its largest paths.
    pub partial: bool,
    /// The CPU samples inside it. A profile has merged them into `tree`.
    pub stack_samples: Vec<(StackId, SampleTotals)>,
}

/// One path within a single call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct CallNode {
    pub function: FunctionId,
    /// 0 for the call itself.
    pub depth: u32,
    pub calls: u64,
    pub total_ns: u64,
    pub self_ns: u64,
    /// The samples whose innermost frame this is. A node with no `calls` is known only from samples.
    pub samples: u64,
    /// The part of `self_ns` that is too long to have escaped sampling, and in which the thread was not seen running.
    pub unexplained_ns: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct TrackSamples {
    pub track: TrackId,
    /// Instants and values. A long recording is thinned to a bounded number.
    pub samples: Vec<(u64, f64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Losses {
    /// Entries and exits that should have been timed and were not.
    pub lost_events: u64,
    /// Times that a thread's buffers were full.
    pub gaps: u64,
    /// Exits whose entry was never seen.
    pub unmatched_exits: u64,
    /// Times that a thread's clock stepped back.
    pub clock_steps: u64,
    /// Calls past the limits of the tree, which only functions and edges cover.
    pub folded_calls: u64,
    /// Records of the file that could not be read.
    pub damaged_chunks: u64,
    /// Chunks of events that were not written, because the output was too slow. Statistics still cover them.
    pub dropped_chunks: u64,
}

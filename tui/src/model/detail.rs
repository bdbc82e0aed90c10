//! Data that is computed only for the selected function.

use super::{Focus, FunctionIndex, RowStats, ViewData};
use std::sync::Arc;

#[derive(Clone, Debug, Default)]
pub struct Detail {
    pub focus: Focus,
    pub view_data: ViewData,
    /// Why the function is skipped, only counted or unpatched.
    pub reason: Option<String>,
    /// In order of duration.
    pub histogram: Vec<HistogramBar>,
    /// One point per second, oldest first.
    pub history: Vec<HistoryPoint>,
    pub source: Option<SourceExcerpt>,
    /// The shares in `source` include CPU time on other paths than the selected one.
    pub source_covers_other_paths: bool,
    /// Additional statistics, such as counters, as label and value.
    pub extra_stats: Vec<(String, String)>,
    /// Filled for [`ViewData::CallEdges`], in descending order of time.
    pub callers: Vec<CallEdge>,
    pub callees: Vec<CallEdge>,
    /// Filled for [`ViewData::Slowest`], slowest first.
    pub slowest: Vec<Arc<SlowCallDetail>>,
}

#[derive(Clone, Copy, Debug)]
pub struct HistogramBar {
    pub low_ns: u64,
    pub high_ns: u64,
    pub calls: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HistoryPoint {
    pub calls_per_second: f64,
    pub mean_ns: u64,
}

#[derive(Clone, Debug, Default)]
pub struct SourceExcerpt {
    pub file: String,
    pub line: u32,
    /// In ascending order of line number: the first lines of the function, or its sampled lines with context.
    pub rows: Vec<SourceRow>,
}

#[derive(Clone, Debug, Default)]
pub struct SourceRow {
    pub line: u32,
    /// `None` if the file is unavailable.
    pub text: Option<String>,
    /// The line's share of all CPU time.
    pub cpu_share: f64,
}

/// A caller or callee, with the statistics of the calls between the two.
#[derive(Clone, Debug, Default)]
pub struct CallEdge {
    pub function: FunctionIndex,
    pub stats: RowStats,
    /// The call sites, in descending order of calls.
    pub sites: Vec<String>,
}

#[derive(Clone, Debug, Default)]
pub struct SlowCallDetail {
    /// Since tracing began.
    pub start_ns: u64,
    pub duration_ns: u64,
    pub thread: String,
    pub arguments: String,
    /// The call itself and then its descendants, in preorder.
    pub rows: Vec<SlowCallRow>,
    /// Whether some of its descendants were not retained.
    pub incomplete: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SlowCallRowKind {
    #[default]
    Timed,
    /// Known only from samples, so it has no call count and its time is an estimate.
    Sampled,
    /// The time of `function` that neither a timed callee nor a sample accounts for.
    Unexplained,
}

/// One path within a slow call, beside the same path within a typical call.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SlowCallRow {
    pub depth: usize,
    pub kind: SlowCallRowKind,
    pub function: FunctionIndex,
    pub calls: u64,
    pub total_ns: u64,
    pub typical_calls: f64,
    pub typical_ns: u64,
}

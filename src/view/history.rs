//! The rate and latency of each function and each path over the last minute.

use crate::trace::{FunctionId, Node, Profile, Stats, TimeBasis};
use attach_tui::model::HistoryPoint;
use ringbuf::HeapRb;
use rustc_hash::FxHashMap;

const SECONDS: usize = 60;
const SECOND_NS: u64 = 1_000_000_000;
/// Each series takes 1 KiB. A further path gets one when it is selected.
const MAX_PATH_SERIES: usize = 1 << 14;

#[derive(Default)]
pub struct History {
    functions: FxHashMap<FunctionId, Series>,
    /// By [`Node::key`], in the tree of `time_basis`.
    paths: FxHashMap<u64, Series>,
    time_basis: TimeBasis,
    /// The key of the path whose points were requested last.
    selected_path: Option<u64>,
    /// The end of the last profile that was recorded.
    last_end_ns: Option<u64>,
}

#[derive(Default)]
struct Series {
    /// `None` while there has been no call for a minute.
    points: Option<Box<HeapRb<HistoryPoint>>>,
    idle_seconds: usize,
    calls: u64,
    timed_calls: u64,
    timed_ticks: u64,
}

/// The time since the last profile, and the number of points that stand for it.
#[derive(Clone, Copy)]
struct Interval {
    duration_ns: u64,
    seconds: usize,
}

impl Series {
    /// Takes the totals of `stats`, and returns the point for what they have gained.
    fn advance(&mut self, stats: &Stats, interval: Interval) -> HistoryPoint {
        let advance = |total: &mut u64, now: u64| now.saturating_sub(std::mem::replace(total, now)) as f64;
        let calls = advance(&mut self.calls, stats.calls);
        let timed_ns = advance(&mut self.timed_ticks, stats.latency.sum_ticks) * stats.latency.ns_per_tick;
        let mean_ns = (timed_ns / advance(&mut self.timed_calls, stats.latency.count()).max(1.0)) as u64;
        HistoryPoint { calls_per_second: calls * 1e9 / interval.duration_ns as f64, mean_ns }
    }

    fn push(&mut self, point: HistoryPoint, interval: Interval) {
        let is_idle = point == HistoryPoint::default();
        self.idle_seconds = if is_idle { self.idle_seconds + interval.seconds } else { 0 };
        if is_idle && (self.points.is_none() || self.idle_seconds >= SECONDS) {
            self.points = None;
        } else {
            let points = self.points.get_or_insert_with(|| Box::new(HeapRb::new(SECONDS)));
            points.push_iter_overwrite(std::iter::repeat_n(point, interval.seconds));
        }
    }
}

impl History {
    /// Adds one point for each second that has begun since the last call. `profile` covers the whole recording.
    pub fn record(&mut self, profile: &Profile) {
        if std::mem::replace(&mut self.time_basis, profile.time_basis) != profile.time_basis {
            self.paths.clear();
        }
        let since = self.last_end_ns.unwrap_or(profile.start_ns);
        let seconds = (profile.end_ns / SECOND_NS).saturating_sub(since / SECOND_NS) as usize;
        if seconds == 0 {
            return;
        }
        // An average over a long interval would be misread as a constant rate.
        let seconds = if self.last_end_ns.is_none() && seconds > 2 { 0 } else { seconds.min(SECONDS) };
        let interval = Interval { duration_ns: profile.end_ns - since, seconds };
        self.last_end_ns = Some(profile.end_ns);
        let mut function_rates = FxHashMap::default();
        for row in profile.functions.iter().filter(|row| row.stats.calls > 0) {
            let series = self.functions.entry(row.function).or_default();
            let point = series.advance(&row.stats, interval);
            series.push(point, interval);
            function_rates.insert(row.function, point.calls_per_second);
        }
        self.record_paths(profile, &function_rates, interval);
    }

    fn record_paths(&mut self, profile: &Profile, function_rates: &FxHashMap<FunctionId, f64>, interval: Interval) {
        let mut earlier_paths = std::mem::take(&mut self.paths);
        let mut series_count = earlier_paths.values().filter(|series| series.points.is_some()).count();
        self.paths.reserve(earlier_paths.len());
        for node in profile.nodes.iter().skip(1).filter(|node| node.stats.calls > 0) {
            let mut series = earlier_paths.remove(&node.key).unwrap_or_default();
            let point = series.advance(&node.stats, interval);
            let had_points = series.points.is_some();
            // A path that gains more than its function has taken over earlier calls, as a node of the CPU tree can.
            if function_rates.get(&node.function).is_none_or(|&rate| point.calls_per_second > rate) {
                series.points = None;
            } else if had_points || series_count < MAX_PATH_SERIES || self.selected_path == Some(node.key) {
                series.push(point, interval);
                series_count += usize::from(!had_points && series.points.is_some());
            }
            self.paths.insert(node.key, series);
        }
    }

    /// The points of `node`, or without one those of `function` on all its paths.
    pub fn get_points(&mut self, function: FunctionId, node: Option<&Node>) -> Vec<HistoryPoint> {
        self.selected_path = node.map(|node| node.key);
        let function_series = self.functions.get_mut(&function);
        let series = match self.selected_path.map(|key| self.paths.get_mut(&key)) {
            None => function_series,
            // If the path has every call, the function's series is the same, and may reach further back.
            Some(path) => path.map(|path| function_series.filter(|it| it.calls == path.calls).unwrap_or(path)),
        };
        series
            .and_then(|series| series.points.as_mut())
            .map(|points| points.iter().copied().collect())
            .unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Clock, EntryFlags, Event, EventKind, Recorder, RetentionPolicy, Scope, SiteId, Thread};

    const CALLEE: FunctionId = FunctionId(3);

    /// In each of three seconds, function 1 calls `CALLEE` once for 100 ns, and function 2 calls it four times for 10 ns.
    fn record_two_paths(history: &mut History) -> Profile {
        let recorder = Recorder::new(Clock::default(), None, RetentionPolicy::default());
        let mut context = recorder.create_context(Thread::default());
        let enter = |function, sp, ticks| Event {
            ticks,
            sp,
            kind: EventKind::Enter { function, site: SiteId::UNKNOWN, flags: EntryFlags::NONE },
        };
        let exit = |sp, ticks| Event { ticks, sp, kind: EventKind::Exit };
        let mut profile = Profile::default();
        for second in 0..3 {
            for (index, (caller, duration_ns)) in (0..).zip([(1, 100), (2, 10), (2, 10), (2, 10), (2, 10)]) {
                let start = second * SECOND_NS + index * 1000;
                let entries = [enter(FunctionId(caller), 896, start), enter(CALLEE, 800, start)];
                context.feed(entries.into_iter().chain([exit(800, start + duration_ns), exit(896, start + 500)]));
            }
            profile = recorder.get_summary((second + 1) * SECOND_NS).build_profile(Scope::All);
            history.record(&profile);
        }
        profile
    }

    #[test]
    fn each_path_has_its_own_rate_and_mean() {
        let mut history = History::default();
        let profile = record_two_paths(&mut history);
        let find_node = |caller| {
            let get_caller = |node: &Node| profile.nodes[node.parent as usize].function;
            profile.nodes.iter().find(|node| node.function == CALLEE && get_caller(node) == FunctionId(caller))
        };
        for (node, calls_per_second, mean_ns) in [(find_node(1), 1.0, 100), (find_node(2), 4.0, 10), (None, 5.0, 28)] {
            assert_eq!(history.get_points(CALLEE, node), [HistoryPoint { calls_per_second, mean_ns }; 3]);
        }
    }
}

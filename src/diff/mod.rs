//! What got slower or faster between two profiles.

mod estimate;
mod matching;
mod noise;
pub mod print;
mod run_stats;
mod sampling;
mod segments;
mod significance;
mod trimming;
mod wall_time;

pub use estimate::Statistic;
pub use matching::MatchedBy;
pub use run_stats::RunStats;
pub use significance::Verdict;

use crate::cpu_time::get_sampling_period_ns;
use crate::trace::{CallTree, FunctionId, Profile, ReadError, Scheduling, Scope, TimeBasis, TraceFile};
use attach_injector::select::Pattern;
use estimate::Estimator;
use noise::Noise;
use rustc_hash::FxHashMap;
use sampling::SamplingNoise;
use segments::{Distribution, Segments};

/// One side of a diff.
pub struct Run {
    pub profile: Profile,
    /// Empty unless wall times are compared and the trace has every event.
    segments: Vec<Segments>,
}

impl Run {
    pub fn read(trace: &TraceFile, time_basis: TimeBasis) -> Result<Self, ReadError> {
        let summary = trace.summary()?;
        let profile = summary.build_profile_for(Scope::All, time_basis);
        let needs_segments = time_basis == TimeBasis::Wall && summary.has_all_events() && trace.has_events();
        let segments = if needs_segments { segments::read_segments(trace, &profile)? } else { Vec::new() };
        Ok(Self { profile, segments })
    }

    /// Passes `visit` the node, the group, the preceding callee's group and the durations of each kind of segment.
    fn visit_segments(
        &self,
        group_of: &GroupIndices,
        mut visit: impl FnMut(Option<u32>, usize, Option<usize>, &Distribution),
    ) {
        for Segments { frame, preceding_callee, durations } in &self.segments {
            if let Some(&group) = group_of.get(&frame.function) {
                visit(frame.node, group, preceding_callee.and_then(|callee| group_of.get(&callee).copied()), durations);
            }
        }
    }
}

/// The unit by which runs of different length are normalized.
#[derive(Clone, Debug)]
pub enum Per {
    /// The median function's number of calls or, without exact counts, its CPU time.
    Work,
    Second,
    /// Nothing: totals are compared.
    Run,
    /// The calls of the functions that match.
    Call(Pattern),
}

#[derive(Debug, thiserror::Error)]
pub enum DiffError {
    #[error("no function was called or sampled in both traces; record the same program with the same `-f` patterns")]
    NothingInCommon,
    #[error(
        "`{0}` was not called in both traces; give `--per` one of work, second, run, or a name from `attach report`"
    )]
    NoSuchUnit(String),
}

/// A function or a path in both runs.
#[derive(Clone, Debug)]
pub struct Change {
    pub old: RunStats,
    pub new: RunStats,
    /// The old self time by `statistic`, scaled.
    expected_ns: f64,
    /// The new self time by `statistic`, less `expected_ns`.
    pub change_ns: i64,
    pub statistic: Statistic,
    pub verdict: Verdict,
}

impl Change {
    fn new(old: RunStats, new: RunStats, scale: f64, noise: &NoiseModel) -> Self {
        let (verdict, statistic, old_ns, new_ns) = match noise {
            NoiseModel::Probes(noise, estimator) => {
                let (verdict, estimate) = wall_time::classify_change(&old, &new, scale, noise, estimator);
                let (old_ns, new_ns) = match estimate.statistic {
                    Statistic::Mean => (old.self_ns as f64, new.self_ns as f64),
                    _ => (estimate.old_ns * old.calls as f64, estimate.new_ns * new.calls as f64),
                };
                (verdict, estimate.statistic, old_ns, new_ns)
            }
            NoiseModel::Samples(noise) => {
                (noise.classify_change(&old, &new, scale), Statistic::CpuTime, old.self_ns as f64, new.self_ns as f64)
            }
        };
        let expected_ns = old_ns * scale;
        let change_ns = if verdict == Verdict::Unfinished { 0.0 } else { new_ns - expected_ns };
        Self { old, new, expected_ns, change_ns: change_ns as i64, statistic, verdict }
    }

    /// The change as a percentage of the old self time, if there was any.
    pub fn percent(&self) -> Option<f64> {
        (self.expected_ns > 0.0).then(|| self.change_ns as f64 / self.expected_ns * 100.0)
    }
}

#[derive(Debug)]
pub struct FunctionChange {
    pub name: String,
    /// Its name in the old run, where that differs.
    pub old_name: Option<String>,
    pub module: String,
    pub matched_by: Option<MatchedBy>,
    pub change: Change,
}

#[derive(Debug)]
pub struct PathChange {
    /// Indexes into the paths and the functions of the diff.
    parent: Option<usize>,
    function: usize,
    pub change: Change,
}

#[derive(Debug)]
enum NoiseModel {
    Probes(Noise, Estimator),
    Samples(SamplingNoise),
}

#[derive(Debug)]
pub struct Diff {
    /// The factor that normalizes the old run's statistics.
    pub scale: f64,
    pub time_basis: TimeBasis,
    /// Whether the old run and the new had a sampler.
    is_sampled: [bool; 2],
    scheduling: [Option<Scheduling>; 2],
    noise: NoiseModel,
    /// Unordered; see [`sort_by_regression`].
    pub functions: Vec<FunctionChange>,
    pub paths: Vec<PathChange>,
    /// For each node of the new profile, its path; none for the root.
    path_of_node: Vec<Option<usize>>,
}

impl Diff {
    /// The profiles must have the same time basis.
    pub fn compare(old_run: &Run, new_run: &Run, per: &Per) -> Result<Self, DiffError> {
        let (old, new) = (&old_run.profile, &new_run.profile);
        let time_basis = new.time_basis;
        let is_cpu_time = time_basis == TimeBasis::Cpu;
        let groups = matching::match_functions(old, new);
        let side = |profile: &Profile, ids: &[FunctionId]| {
            let mut side = RunStats::default();
            ids.iter().filter_map(|&id| profile.function(id)).for_each(|row| side.add(&row.stats, profile));
            side
        };
        let name = |profile: &Profile, ids: &[FunctionId]| match ids {
            [] => None,
            [only] => Some(profile.catalog.function_name(*only).into_owned()),
            [first, ..] => Some(matching::format_group_name(&profile.catalog, *first, ids)),
        };
        let mut sides: Vec<_> = groups.iter().map(|group| (side(old, &group.old), side(new, &group.new))).collect();
        let old_groups = index_groups(groups.iter().map(|group| &group.old));
        let new_groups = index_groups(groups.iter().map(|group| &group.new));
        old_run.visit_segments(&old_groups, |_, group, key, durations| sides[group].0.add_segments(key, durations));
        new_run.visit_segments(&new_groups, |_, group, key, durations| sides[group].1.add_segments(key, durations));
        // An unpatched function has only the calls that were seen.
        let has_calls = |side: &RunStats| side.calls > 0 && !(is_cpu_time && side.estimated);
        let called = groups.iter().zip(&sides).filter(|(_, (old, new))| has_calls(old) && has_calls(new));
        let call_ratios =
            called.clone().map(|(_, (old, new))| (new.calls as f64 / old.calls as f64, old.calls.min(new.calls)));
        let sampled = sides.iter().filter(|(old, new)| is_cpu_time && old.self_ns > 0 && new.self_ns > 0);
        let cpu_ratios =
            sampled.map(|(old, new)| (new.self_ns as f64 / old.self_ns as f64, old.samples.min(new.samples)));
        let typical = find_median_ratio(call_ratios)
            .or_else(|| find_median_ratio(cpu_ratios))
            .ok_or(DiffError::NothingInCommon)?;
        let scale = match per {
            Per::Work => typical,
            Per::Second => new.elapsed_ns().max(1) as f64 / old.elapsed_ns().max(1) as f64,
            Per::Run => 1.0,
            Per::Call(unit) => {
                let is_unit = |profile: &Profile, ids: &[FunctionId]| {
                    ids.iter().any(|&id| crate::patterns::matches_function(unit, &profile.catalog, id))
                };
                let units = called.clone().filter(|(group, _)| is_unit(old, &group.old) || is_unit(new, &group.new));
                let calls = units.map(|(_, (old, new))| (old.calls as f64, new.calls as f64));
                let (old_calls, new_calls) = calls
                    .reduce(|sum, more| (sum.0 + more.0, sum.1 + more.1))
                    .ok_or_else(|| DiffError::NoSuchUnit(unit.text().to_owned()))?;
                new_calls / old_calls
            }
        };
        let is_sampled = [old, new].map(|profile| profile.catalog.sampling.sampler.is_some());
        let scheduling = [old, new].map(|profile| profile.catalog.scheduling);
        let build_noise_model = |row_count| {
            let periods_ns = [old, new].map(|profile| get_sampling_period_ns(&profile.catalog));
            let sampling = SamplingNoise::new(periods_ns, row_count);
            if is_cpu_time {
                return NoiseModel::Samples(sampling);
            }
            let functions: Vec<_> = called.clone().map(|(_, sides)| sides).collect();
            let total_ns = functions.iter().map(|(old, _)| old.self_ns as f64 * scale).sum();
            let estimator = Estimator { scheduling, sampling: (is_sampled == [true; 2]).then_some(sampling), total_ns };
            NoiseModel::Probes(Noise::estimate(&functions, &estimator), estimator)
        };
        let mut tree = PathTree::new();
        tree.add(old_run, 0, &old_groups);
        let path_of_node = tree.add(new_run, 1, &new_groups);
        let noise = build_noise_model(sides.len());
        let path_noise = build_noise_model(tree.stats.len());
        let describe = |(group, (old_side, new_side)): (&matching::Group, (RunStats, RunStats))| {
            let (old_name, new_name): (Option<String>, Option<String>) = (name(old, &group.old), name(new, &group.new));
            let (profile, ids) = if group.new.is_empty() { (old, &group.old) } else { (new, &group.new) };
            FunctionChange {
                old_name: old_name.clone().filter(|name| new_name.as_ref().is_some_and(|new_name| new_name != name)),
                name: new_name.or(old_name).unwrap_or_default(),
                module: profile.catalog.module_name(ids[0]).into(),
                matched_by: group.matched_by,
                change: Change::new(old_side, new_side, scale, &noise),
            }
        };
        let functions = groups.iter().zip(sides).map(describe).collect();

        let paths =
            tree.paths.get_nodes().iter().skip(1).zip(tree.stats).map(|(&(parent, function), [old, new])| PathChange {
                parent: (parent as usize).checked_sub(1),
                function,
                change: Change::new(old, new, scale, &path_noise),
            });
        Ok(Self { scale, time_basis, is_sampled, scheduling, noise, functions, paths: paths.collect(), path_of_node })
    }

    /// The names along a path, the outermost first.
    pub fn path_names<'a>(&'a self, path: &'a PathChange) -> Vec<&'a str> {
        let ancestors = std::iter::successors(Some(path), |path| Some(&self.paths[path.parent?]));
        let mut names: Vec<_> = ancestors.map(|path| self.functions[path.function].name.as_str()).collect();
        names.reverse();
        names
    }

    /// The old run's time in calls that can be compared, scaled.
    pub fn old_total_ns(&self) -> f64 {
        let compared = self.functions.iter().filter(|function| function.change.verdict != Verdict::Unfinished);
        compared.map(|function| function.change.expected_ns).sum()
    }
}

/// Sorts from the largest regression to the largest improvement.
pub fn sort_by_regression<T>(items: &[T], change: impl Fn(&T) -> &Change) -> Vec<&T> {
    let mut items: Vec<_> = items.iter().collect();
    items.sort_by_key(|item| std::cmp::Reverse((change(item).change_ns, change(item).verdict.is_change())));
    items
}

/// The weighted median of `ratios`, each with its number of observations. Functions with few, such as timers and
/// initialization, weigh less. A tie selects the lower ratio, so that an increase is a regression and not more work.
fn find_median_ratio(ratios: impl Iterator<Item = (f64, u64)>) -> Option<f64> {
    let mut ratios: Vec<_> = ratios.map(|(ratio, count)| (ratio, (count.min(1000) as f64).sqrt())).collect();
    ratios.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mut half = ratios.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0 - 1e-6;
    let middle = ratios.into_iter().find(|(_, weight)| {
        half -= weight;
        half <= 0.0
    });
    middle.map(|(ratio, _)| ratio)
}

/// For each function of one run, the index of its group.
type GroupIndices = FxHashMap<FunctionId, usize>;

fn index_groups<'a>(groups: impl Iterator<Item = &'a Vec<FunctionId>>) -> GroupIndices {
    groups.enumerate().flat_map(|(group, ids)| ids.iter().map(move |&id| (id, group))).collect()
}

/// The paths of both runs, by parent and group.
struct PathTree {
    paths: CallTree<usize>,
    /// The old and new statistics of each path but the root.
    stats: Vec<[RunStats; 2]>,
}

impl PathTree {
    fn new() -> Self {
        Self { paths: CallTree::new(0), stats: Vec::new() }
    }

    /// Returns the path of each node.
    fn add(&mut self, run: &Run, side: usize, group_of: &GroupIndices) -> Vec<Option<usize>> {
        let profile = &run.profile;
        let mut paths: Vec<Option<usize>> = vec![None];
        for node in profile.nodes.iter().skip(1) {
            let parent = paths[node.parent as usize];
            paths.push(group_of.get(&node.function).map_or(parent, |&group| {
                let parent_id = parent.map_or(CallTree::<usize>::ROOT, |index| index as u32 + 1);
                let index = self.paths.intern_child(parent_id, group) as usize - 1;
                self.stats.resize_with(self.stats.len().max(index + 1), Default::default);
                self.stats[index][side].add(&node.stats, profile);
                Some(index)
            }));
        }
        run.visit_segments(group_of, |node, _, key, durations| {
            if let Some(index) = node.and_then(|node| paths[node as usize]) {
                self.stats[index][side].add_segments(key, durations);
            }
        });
        paths
    }
}

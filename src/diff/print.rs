//! A diff as a table, JSON, CSV or a flame graph.

use super::{Change, Diff, FunctionChange, Noise, NoiseModel, RunStats, Statistic, Verdict, sort_by_regression};
use crate::export::flamegraph::{self, FrameStyle};
use crate::output::shorten_name;
use crate::output::{self, Align, Table, escape_for_terminal, format_count, format_duration};
use crate::trace::{Profile, TimeBasis};
use serde_json::{Map, Value, json};
use std::io::{self, Write};

/// A difference within the noise is still listed above this share of the total time.
const MIN_LISTED_SHARE: f64 = 0.02;
/// Without `--all`, how many of the worst and of the best rows are shown.
const MAX_FUNCTION_ROWS: usize = 15;
const MAX_PATH_ROWS: usize = 5;
const MAX_UNMATCHED_NAMES: usize = 10;

fn format_signed_duration(ns: i64) -> String {
    format!("{}{}", if ns < 0 { "-" } else { "+" }, format_duration(ns.unsigned_abs()))
}

fn format_percent(change: &Change) -> String {
    change.percent().map_or("-".into(), |percent| format!("{percent:+.0}%"))
}

/// Returns the rows to show, and the number omitted by `limit`.
fn select_rows<'a, T>(
    diff: &Diff,
    items: &'a [T],
    change: impl Fn(&T) -> &Change,
    limit: Option<usize>,
) -> (Vec<&'a T>, usize) {
    let mut rows = sort_by_regression(items, &change);
    let Some(limit) = limit else { return (rows, 0) };
    let min_listed_ns = diff.old_total_ns() * MIN_LISTED_SHARE;
    rows.retain(|row| change(row).verdict.is_change() || change(row).change_ns.abs() as f64 > min_listed_ns);
    let hidden = rows.len().saturating_sub(2 * limit);
    if hidden > 0 {
        rows.drain(limit..limit + hidden);
    }
    (rows, hidden)
}

fn build_table<'a>(diff: &Diff, last: &str, rows: impl Iterator<Item = (&'a Change, String)>) -> Table {
    let stats = [
        "change",
        "%",
        "old self",
        "new self",
        "old calls",
        "new calls",
        "old p50",
        "new p50",
        "old p99",
        "new p99",
        "new max",
    ];
    let columns = [("verdict", Align::Left)].into_iter().chain(stats.map(|title| (title, Align::Right)));
    let mut table = Table::new(columns.chain([(last, Align::Left)]));
    for (change, name) in rows {
        let old = &change.old;
        let new = &change.new;
        let mark = |side: &RunStats| if side.estimated { "~" } else { "" };
        let is_cpu_time = diff.time_basis == TimeBasis::Cpu;
        let format_time = |side, ns| format!("{}{}", if is_cpu_time { "" } else { mark(side) }, format_duration(ns));
        let format_calls = |side, calls| {
            if is_cpu_time && calls == 0 { "-".into() } else { format!("{}{}", mark(side), format_count(calls)) }
        };
        let scaled = |value: u64| (value as f64 * diff.scale).round() as u64;
        let percentile =
            |side: &RunStats, percent| side.latency.percentile_ns(percent).map_or("-".into(), format_duration);
        table.add_row([
            change.verdict.label().into(),
            format_signed_duration(change.change_ns),
            format_percent(change),
            format_time(old, scaled(old.self_ns)),
            format_time(new, new.self_ns),
            format_calls(old, scaled(old.calls)),
            format_calls(new, new.calls),
            percentile(old, 50.0),
            percentile(new, 50.0),
            percentile(old, 99.0),
            percentile(new, 99.0),
            percentile(new, 100.0),
            name,
        ]);
    }
    table
}

pub fn write_table(diff: &Diff, all: bool, out: &mut impl Write) -> io::Result<()> {
    let limit = |limit| (!all).then_some(limit);
    let changed = diff.functions.iter().filter(|function| function.change.verdict.is_change()).count();
    write!(out, "{changed} of {} functions changed by more than noise.", diff.functions.len())?;
    if (diff.scale - 1.0).abs() >= 0.0005 {
        write!(out, " Old calls and self times are multiplied by {:.3} to make the runs comparable.", diff.scale)?;
    }
    writeln!(out)?;
    match diff.noise {
        NoiseModel::Samples(_) => {
            writeln!(out, "Self times are CPU time, from samples; `--time wall` compares the probes' times.")?
        }
        NoiseModel::Probes(noise, _) => {
            if diff.functions.iter().any(|function| function.change.statistic != Statistic::Mean) {
                let [old_wait, new_wait] = diff
                    .scheduling
                    .map(|run| run.map_or("an unknown time".into(), |run| format_duration(run.run_queue_ns)));
                writeln!(
                    out,
                    "The target waited for a CPU for {old_wait} in the old run and {new_wait} in the new. \
                     Changes leave that out; self times include it."
                )?;
            }
            let minimum = Noise::MINIMUM;
            for (kind, margins, minimum) in
                [("", noise.exact, minimum.exact), ("estimated ", noise.estimated, minimum.estimated)]
            {
                if margins.time > minimum.time {
                    let factor = 1.0 + margins.time;
                    writeln!(
                        out,
                        "The {kind}times of most functions differ, so a factor below {factor:.2} counts as noise."
                    )?;
                }
            }
        }
    }
    let (functions, hidden) = select_rows(diff, &diff.functions, |function| &function.change, limit(MAX_FUNCTION_ROWS));
    if !functions.is_empty() {
        let name = |function: &FunctionChange| match &function.old_name {
            Some(old_name) => format!("{} (was {old_name})", function.name),
            None => function.name.clone(),
        };
        writeln!(out)?;
        build_table(diff, "function", functions.iter().map(|function| (&function.change, name(function))))
            .write_text(out)?;
    }
    if hidden > 0 {
        writeln!(out, "{hidden} smaller changes are omitted; --all shows them.")?;
    }
    let (paths, _) = select_rows(diff, &diff.paths, |path| &path.change, limit(MAX_PATH_ROWS));
    if !paths.is_empty() {
        let name = |path| {
            let names = diff.path_names(path);
            let skipped = if all { 0 } else { names.len().saturating_sub(4) };
            let kept = names[skipped..].iter().map(|name| shorten_name(name, if all { usize::MAX } else { 32 }));
            (skipped > 0).then(|| "…".to_owned()).into_iter().chain(kept).collect::<Vec<_>>().join(" > ")
        };
        writeln!(out)?;
        build_table(diff, "path", paths.iter().map(|path| (&path.change, name(path)))).write_text(out)?;
    }
    for (side, names) in ["old", "new"].into_iter().zip(find_unmatched(diff)).filter(|(_, names)| !names.is_empty()) {
        let shown = &names[..names.len().min(limit(MAX_UNMATCHED_NAMES).unwrap_or(usize::MAX))];
        let more =
            if shown.len() < names.len() { format!(" and {} more", names.len() - shown.len()) } else { String::new() };
        writeln!(
            out,
            "\nOnly in the {side} trace, by name and by code: {}{more}",
            escape_for_terminal(&shown.join(", "))
        )?;
    }
    Ok(())
}

/// The names that have no match, of the old trace and of the new, the longest running first.
fn find_unmatched(diff: &Diff) -> [Vec<&str>; 2] {
    let mut functions: Vec<_> = diff.functions.iter().filter(|function| function.matched_by.is_none()).collect();
    // A function that has only a few samples is absent from the other run by chance.
    functions.retain(|function| diff.time_basis == TimeBasis::Wall || function.change.verdict.is_change());
    functions.sort_by_key(|function| std::cmp::Reverse(function.change.old.self_ns.max(function.change.new.self_ns)));
    let is_old = |function: &FunctionChange| function.change.old.calls > 0 || function.change.old.total_ns > 0;
    [true, false].map(|old| {
        functions.iter().filter(|function| is_old(function) == old).map(|function| function.name.as_str()).collect()
    })
}

/// The statistics as measured, and the change, which alone is normalized.
fn change_fields(diff: &Diff, change: &Change) -> Vec<(String, Value)> {
    let mut fields = vec![
        ("verdict".into(), json!(change.verdict)),
        ("change_ns".into(), json!(change.change_ns)),
        ("change_percent".into(), json!(change.percent())),
    ];
    for (prefix, side) in [("old", &change.old), ("new", &change.new)] {
        let stats = [
            ("calls", json!(side.calls)),
            ("self_ns", json!(side.self_ns)),
            ("total_ns", json!(side.total_ns)),
            ("p50_ns", json!(side.latency.percentile_ns(50.0))),
            ("p99_ns", json!(side.latency.percentile_ns(99.0))),
            ("max_ns", json!(side.latency.max_ns())),
            ("estimated", json!(side.estimated)),
        ];
        fields.extend(stats.map(|(name, value)| (format!("{prefix}_{name}"), value)));
    }
    for ((name, side), is_sampled) in
        [("old_samples", &change.old), ("new_samples", &change.new)].into_iter().zip(diff.is_sampled)
    {
        fields.push((name.into(), json!(is_sampled.then_some(side.samples))));
    }
    fields.push(("statistic".into(), json!(change.statistic)));
    fields
}

fn function_fields(diff: &Diff, function: &FunctionChange) -> Vec<(String, Value)> {
    let names = [
        ("name", json!(function.name)),
        ("old_name", json!(function.old_name)),
        ("module", json!(function.module)),
        ("matched_by", json!(function.matched_by)),
    ];
    names.into_iter().map(|(name, value)| (name.into(), value)).chain(change_fields(diff, &function.change)).collect()
}

pub fn write_json(diff: &Diff, all: bool, out: &mut impl Write) -> io::Result<()> {
    let functions = sort_by_regression(&diff.functions, |function| &function.change);
    let functions: Vec<_> =
        functions.into_iter().map(|function| Map::from_iter(function_fields(diff, function))).collect();
    let (paths, _) = select_rows(diff, &diff.paths, |path| &path.change, (!all).then_some(500));
    let path = |path| {
        Map::from_iter(
            [("path".into(), json!(diff.path_names(path)))].into_iter().chain(change_fields(diff, &path.change)),
        )
    };
    let paths: Vec<_> = paths.into_iter().map(path).collect();
    let time = if diff.time_basis == TimeBasis::Cpu { "cpu" } else { "wall" };
    let [only_old, only_new] = find_unmatched(diff);
    let [old_wait_ns, new_wait_ns] = diff.scheduling.map(|run| run.map(|run| run.run_queue_ns));
    let document = json!({
        "time": time, "scale": diff.scale, "functions": functions, "paths": paths, "only_old": only_old, "only_new": only_new,
        "old_run_queue_ns": old_wait_ns, "new_run_queue_ns": new_wait_ns,
    });
    output::write_json(out, &document)
}

pub fn write_csv(diff: &Diff, out: &mut impl Write) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    for (index, function) in sort_by_regression(&diff.functions, |function| &function.change).into_iter().enumerate() {
        let (titles, values): (Vec<_>, Vec<_>) = function_fields(diff, function).into_iter().unzip();
        if index == 0 {
            writer.write_record(titles)?;
        }
        writer.write_record(values.into_iter().map(|value| match value {
            Value::Null => String::new(),
            Value::String(text) => crate::output::escape_for_spreadsheet(&text).into_owned(),
            number => number.to_string(),
        }))?;
    }
    writer.flush()
}

/// The new run's flame graph, coloured by how each path's self time changed.
pub fn write_flamegraph(diff: &Diff, new: &Profile, out: &mut dyn Write) -> io::Result<()> {
    let changes = diff.paths.iter().map(|path| &path.change).filter(|change| change.verdict.is_change());
    let largest = changes.map(|change| change.change_ns.unsigned_abs()).fold(1, u64::max);
    let get_style = |node: usize| {
        let Some(change) = diff.path_of_node[node].map(|path| &diff.paths[path].change) else {
            return FrameStyle { colour: [228; 3], note: String::new() };
        };
        let lightness =
            (215.0 - 135.0 * (change.change_ns.unsigned_abs() as f64 / largest as f64).min(1.0).sqrt()) as u8;
        let colour = match change.verdict {
            Verdict::Same | Verdict::Unfinished => [228; 3],
            _ if change.change_ns > 0 => [255, lightness, lightness],
            _ => [lightness, lightness.saturating_add(35), 255],
        };
        FrameStyle {
            colour,
            note: format!(
                "; self {} ({}), {}",
                format_signed_duration(change.change_ns),
                format_percent(change),
                change.verdict.label()
            ),
        }
    };
    flamegraph::draw(
        new,
        "What changed",
        "Widths are the new run's. Self time: red grew, blue shrank, grey is noise.",
        get_style,
        out,
    )
}

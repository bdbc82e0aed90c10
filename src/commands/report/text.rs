//! The report as text.

use super::labels::{format_function_name, format_shared_names};
use super::{Args, Row, Section, counters};
use crate::cpu_time::{get_sampler_name, get_tree_cpu_ns, group_waiting_threads, has_probes};
use crate::output::{
    self, Align, Table, escape_for_terminal, format_count, format_duration, format_share, shorten_name,
};
use crate::trace::{EndReason, Probe, Profile, TimeBasis};
use std::collections::BTreeMap;
use std::io::{self, Write};

/// Deeper paths are indented no further, and show their depth as a number.
const MAX_INDENT_DEPTH: usize = 40;
const MAX_WAITING_GROUPS: usize = 10;
const WAITING_STACK_DEPTH: usize = 4;

pub(super) fn write(
    out: &mut impl Write,
    args: &Args,
    total_profile: &Profile,
    sections: &[Section],
) -> io::Result<()> {
    writeln!(out, "{}", escape_for_terminal(&format_heading(total_profile)))?;
    let mut any_estimate = false;
    let mut any_too_short = false;
    for Section { title, profile } in sections {
        writeln!(out)?;
        if let Some(title) = title {
            writeln!(out, "{}", escape_for_terminal(title))?;
        }
        if let Some(max_count) = args.slow_call_count() {
            super::slowest::write_text(out, profile, max_count)?;
            continue;
        }
        let rows = args.select_rows(profile);
        let is_cpu_time = profile.time_basis == TimeBasis::Cpu;
        any_estimate |= rows.iter().any(|Row { stats, .. }| match is_cpu_time {
            true => stats.calls > 0 && !stats.calls_exact || stats.latency.count() > 0 && !stats.times_exact,
            false => !stats.calls_exact || !stats.self_exact,
        });
        any_too_short |= rows.iter().any(|row| row.stats.near_resolution);
        if rows.is_empty() {
            writeln!(
                out,
                "{}",
                if is_cpu_time { "No CPU time was sampled." } else { "No traced function was called." }
            )?;
        } else {
            build_table(profile, &rows).write_text(out)?;
        }
        if let Some(counters) =
            counters::build_table(&profile.catalog, &rows, |depth| "  ".repeat(depth.min(MAX_INDENT_DEPTH)))
        {
            writeln!(out)?;
            counters.write_text(out)?;
        }
        write_waiting_threads(out, profile)?;
    }
    if !total_profile.markers.is_empty() {
        let mut markers = Table::new([("count", Align::Right), ("marker", Align::Left)]);
        total_profile.markers.iter().for_each(|&(id, times)| {
            markers.add_row([format_count(times), total_profile.catalog.marker_name(id).into()])
        });
        writeln!(out)?;
        markers.write_text(out)?;
    }

    let clock = &total_profile.catalog.clock;
    let mut notes = total_profile.warnings();
    notes.extend(total_profile.catalog.sampling.notes.iter().cloned());
    if any_estimate {
        notes.push("~ estimated or incomplete: not every call was timed".to_owned());
    }
    if total_profile.time_basis == TimeBasis::Wall {
        notes.extend(describe_counted_calls(total_profile));
    }
    if any_too_short {
        notes.push(format!(
            "* too short to time singly: the clock steps by {}",
            format_duration(clock.to_ns(clock.resolution_ticks))
        ));
    }
    if !notes.is_empty() {
        writeln!(out)?;
    }
    notes.iter().try_for_each(|note| writeln!(out, "{}", escape_for_terminal(note)))
}

fn write_waiting_threads(out: &mut impl Write, profile: &Profile) -> io::Result<()> {
    let groups = group_waiting_threads(profile);
    if groups.is_empty() {
        return Ok(());
    }
    let mut table = Table::new([("threads", Align::Right), ("names", Align::Left), ("in", Align::Left)]);
    for group in groups.iter().take(MAX_WAITING_GROUPS) {
        let innermost = &group.stack[group.stack.len().saturating_sub(WAITING_STACK_DEPTH)..];
        let stack: Vec<_> = innermost.iter().map(|&id| shorten_name(&profile.catalog.function_name(id), 40)).collect();
        table.add_row([group.thread_count.to_string(), group.format_names(), stack.join(" > ")]);
    }
    let hint = if has_probes(&profile.catalog) { "; `--time wall --tree` shows their time" } else { "" };
    writeln!(out, "\nMostly waiting{hint}:")?;
    table.write_text(out)?;
    match groups.iter().skip(MAX_WAITING_GROUPS).map(|group| group.thread_count).sum() {
        0usize => Ok(()),
        omitted => writeln!(out, "{omitted:>7}  others"),
    }
}

/// Describes the reason that accounts for the most counted but untimed calls.
fn describe_counted_calls(profile: &Profile) -> Option<String> {
    let mut calls = BTreeMap::<&str, u64>::new();
    for row in &profile.functions {
        let function = profile.catalog.function(row.function).filter(|function| function.probe == Probe::Counted);
        if let Some(reason) = function.and_then(|function| function.reason.as_deref()) {
            let sum = calls.entry(reason).or_default();
            *sum = sum.saturating_add(row.stats.calls);
        }
    }
    let (reason, calls) = calls.into_iter().max_by_key(|&(_, calls)| calls).filter(|&(_, calls)| calls > 0)?;
    Some(format!("- only counted, in the case of {}: {reason}", output::format_call_count(calls)))
}

fn format_heading(profile: &Profile) -> String {
    let catalog = &profile.catalog;
    let mut parts = Vec::new();
    parts.extend(catalog.processes.keys().next().map(|&first| match catalog.processes.len() - 1 {
        0 => catalog.process_title(first),
        others => format!("{} and {others} more", catalog.process_title(first)),
    }));
    let calls = profile.functions.iter().map(|row| row.stats.calls).fold(0, u64::saturating_add);
    let mark = if profile
        .functions
        .iter()
        .all(|row| row.stats.calls_exact || row.stats.calls == 0 && row.stats.cpu_total_ns > 0)
    {
        ""
    } else {
        "~"
    };
    let calls = format!("{mark}{}", output::format_call_count(calls));
    let elapsed = format_duration(profile.elapsed_ns());
    if let Some(sampler) = get_sampler_name(catalog)
        && profile.time_basis == TimeBasis::Cpu
    {
        let usage = format_share(profile.cpu_ns as f64 / profile.elapsed_ns().max(1) as f64);
        parts.push(format!("{} of CPU time in {elapsed} ({usage})", format_duration(profile.cpu_ns)));
        parts.push(format!("{} samples ({sampler}, {} Hz)", format_count(profile.samples), catalog.sampling.rate_hz));
        parts.extend(has_probes(catalog).then_some(calls));
    } else {
        parts.push(format!("{calls} in {elapsed}"));
    }
    let label = if catalog.sampling.sampler.is_some() { "overhead" } else { "estimated overhead" };
    parts.extend(catalog.overhead.estimated_percent.map(|percent| format!("{label} {percent:.1}%")));
    if !matches!(profile.end_reason, EndReason::Detached | EndReason::Cut) {
        parts.push(profile.end_reason.to_string());
    }
    parts.join("; ")
}

fn build_table(profile: &Profile, rows: &[Row]) -> Table {
    let catalog = &profile.catalog;
    let is_cpu_time = profile.time_basis == TimeBasis::Cpu;
    let has_calls = rows.iter().any(|row| row.stats.calls > 0);
    let headings: &[_] = match (is_cpu_time, has_calls) {
        (true, true) => &["self", "total", "CPU time", "calls", "p50", "p99", "max"],
        (true, false) => &["self", "total", "CPU time"],
        (false, _) => &["calls", "total", "self", "mean", "p50", "p99", "max"],
    };
    let mut table =
        Table::new(headings.iter().map(|&heading| (heading, Align::Right)).chain([("function", Align::Left)]));
    let tree_cpu_ns = get_tree_cpu_ns(profile).max(1);
    // The most common module is not printed.
    let mut modules: Vec<_> = profile.functions.iter().map(|row| catalog.module_name(row.function)).collect();
    modules.sort_unstable();
    let common_module = modules.chunk_by(|a, b| a == b).max_by_key(|same| same.len()).map(|same| same[0]);
    for row in rows {
        let stats = row.stats;
        let marked = |exact: bool, text: String| if exact { text } else { format!("~{text}") };
        let has_times = stats.timed_calls > 0 || stats.total_ns > 0;
        let sum = |exact, ns| if has_times { marked(exact, format_duration(ns)) } else { "-".to_owned() };
        let single = |ns: Option<u64>, coarse: bool| {
            let text = |ns| format!("{}{}", if coarse { "*" } else { "" }, format_duration(ns));
            ns.map_or("-".to_owned(), |ns| marked(stats.times_exact, text(ns)))
        };
        let indent = "  ".repeat(row.depth.min(MAX_INDENT_DEPTH));
        let level = if row.depth > MAX_INDENT_DEPTH { format!("[{}] ", row.depth + 1) } else { String::new() };
        let mut name = format!("{indent}{level}{}", format_function_name(catalog, row.function));
        let module = catalog.module_name(row.function);
        if Some(module) != common_module && !module.is_empty() {
            name += &format!(" @{module}");
        }
        name.extend(format_shared_names(catalog, row.function));
        if stats.running_calls > 0 && !is_cpu_time {
            name += &format!("  (running for {})", format_duration(stats.running_ns));
        }
        if row.folded_ns > 0 && !is_cpu_time {
            name += &format!("  (and {} in folded callees)", format_duration(row.folded_ns));
        }
        let is_only_sampled = stats.calls == 0 && stats.cpu_total_ns > 0 && (is_cpu_time || stats.running_calls == 0);
        let calls = if is_only_sampled { "-".into() } else { marked(stats.calls_exact, format_count(stats.calls)) };
        let cpu = |ns: u64, text| if ns > 0 { text } else { "-".to_owned() };
        let cpu_share = |ns: u64| cpu(ns, format_share(ns as f64 / tree_cpu_ns as f64));
        let leading_cells = if is_cpu_time {
            [
                cpu_share(stats.cpu_self_ns),
                cpu_share(stats.cpu_total_ns),
                cpu(stats.cpu_total_ns, format_duration(stats.cpu_total_ns)),
                calls,
            ]
        } else {
            [
                calls,
                sum(stats.times_exact, stats.total_ns),
                sum(stats.self_exact, stats.self_ns),
                single(stats.latency.mean_ns(), false),
            ]
        };
        let percentiles = [
            single(stats.latency.percentile_ns(50.0), stats.near_resolution),
            single(stats.latency.percentile_ns(99.0), stats.near_resolution),
            single(stats.latency.max_ns(), false),
        ];
        table.add_row(leading_cells.into_iter().chain(percentiles).take(headings.len()).chain([name]));
    }
    table
}

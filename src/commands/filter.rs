//! The filter options that report, replay and export share.

use crate::output::parse::parse_duration;
use crate::patterns::find_matching_functions;
use crate::trace::{Catalog, FunctionId, Selection, ThreadId, TreeFilter};
use anyhow::{Result, bail};
use attach_injector::select::Pattern;
use std::collections::BTreeSet;
use std::time::Duration;

#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filter {
    /// Only these functions, as if no others had been traced. May be repeated
    #[arg(short, long = "function", value_name = "PATTERN", value_parser = Pattern::parse)]
    functions: Vec<Pattern>,

    /// Leave these out, as if they had not been traced. May be repeated
    #[arg(short = 'x', long = "exclude", value_name = "PATTERN", value_parser = Pattern::parse)]
    excluded: Vec<Pattern>,

    /// Only these functions' calls and all beneath them. May be repeated
    #[arg(short = 'F', long, value_name = "PATTERN", value_parser = Pattern::parse)]
    under: Vec<Pattern>,

    /// Only calls to this depth
    #[arg(short = 'D', long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    depth: Option<u32>,

    /// Only calls at least this long
    #[arg(short, long, value_name = "TIME", value_parser = parse_duration)]
    threshold: Option<Duration>,

    /// Only from this time after the start of the recording
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    from: Option<Duration>,

    /// Only up to this time after the start of the recording
    #[arg(long, value_name = "TIME", value_parser = parse_duration)]
    to: Option<Duration>,

    /// Only this thread: its id or its name. May be repeated
    #[arg(long = "thread", value_name = "TID|NAME", value_delimiter = ',')]
    threads: Vec<String>,

    /// Only this process. May be repeated
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
}

/// Returns `None` if `patterns` is empty, and an error if one of them matches no function.
pub fn resolve_patterns(patterns: &[Pattern], catalog: &Catalog) -> Result<Option<BTreeSet<FunctionId>>> {
    let mut selected = BTreeSet::new();
    for pattern in patterns {
        let matches = find_matching_functions(pattern, catalog);
        if matches.is_empty() {
            bail!("no function in the trace matches {:?}; `attach report FILE` lists them", pattern.text());
        }
        selected.extend(matches);
    }
    Ok((!patterns.is_empty()).then_some(selected))
}

/// A pattern that matches nothing is only reported, so that one list of exclusions suits several traces.
fn resolve_exclusions(patterns: &[Pattern], catalog: &Catalog) -> BTreeSet<FunctionId> {
    let resolve = |pattern| {
        let matches = find_matching_functions(pattern, catalog);
        if matches.is_empty() {
            crate::print_message!("-x `{}` matches no function in the trace", pattern.text());
        }
        matches
    };
    patterns.iter().flat_map(resolve).collect()
}

impl Filter {
    pub fn select(&self, catalog: &Catalog) -> Result<Selection> {
        let ns = |time: Duration| u64::try_from(time.as_nanos()).unwrap_or(u64::MAX);
        if self.from.zip(self.to).is_some_and(|(from, to)| from > to) {
            return Err(super::usage::usage_error("--from is later than --to"));
        }
        Ok(Selection {
            tree_filter: TreeFilter {
                under: resolve_patterns(&self.under, catalog)?,
                only: resolve_patterns(&self.functions, catalog)?,
                excluded: resolve_exclusions(&self.excluded, catalog),
                depth: self.depth,
            },
            threads: self.select_threads(catalog)?,
            from_ns: self.from.map_or(0, ns),
            to_ns: self.to.map(ns),
            threshold_ns: self.threshold.map_or(0, ns),
        })
    }

    fn select_threads(&self, catalog: &Catalog) -> Result<Option<BTreeSet<ThreadId>>> {
        if self.threads.is_empty() && self.pids.is_empty() {
            return Ok(None);
        }
        let threads = catalog.threads.iter().filter(|(_, thread)| {
            let pid = catalog.processes.get(&thread.process).map(|process| process.pid);
            let is_named = |requested: &String| requested.trim().parse() == Ok(thread.tid) || *requested == thread.name;
            (self.pids.is_empty() || pid.is_some_and(|pid| self.pids.contains(&pid)))
                && (self.threads.is_empty() || self.threads.iter().any(is_named))
        });
        let threads: BTreeSet<_> = threads.map(|(&id, _)| id).collect();
        if threads.is_empty() {
            bail!(
                "the trace has no such thread or process; `attach report FILE --by thread` or `--by process` lists them"
            );
        }
        Ok(Some(threads))
    }
}

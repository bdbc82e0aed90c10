//! `attach report`: the statistics of a trace.

mod counters;
mod data;
mod explain;
mod fit;
mod labels;
mod rows;
mod slowest;
mod text;

use super::filter::{self, Filter};
use super::time_basis::TimeOption;
use crate::files::open_trace;
use crate::merge::merge;
use crate::output::{self, Format};
use crate::trace::{Profile, Scope, TimeBasis};
use attach_injector::select::Pattern;
use rows::{Row, Sort};
use std::collections::BTreeSet;
use std::io::Write;
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Traces that `attach --dump` wrote, or - for standard input. Several are added up
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// List the slowest single calls, each with where its time went
    #[arg(long, conflicts_with_all = ["tree", "by"])]
    slowest: bool,
    /// Fit this function's durations to its counters, to tell what each event costs
    #[arg(long, value_name = "FUNCTION", value_parser = Pattern::parse, conflicts_with_all = ["tree", "by", "slowest"])]
    explain: Option<Pattern>,
    /// Also check every stored event against its checksum
    #[arg(long)]
    verify: bool,
    /// Show each call path instead of each function
    #[arg(long)]
    tree: bool,
    /// What to order by, the largest first [default: self for functions by CPU time, otherwise total]
    #[arg(short, long, value_name = "KEY", ignore_case = true)]
    sort: Option<Sort>,
    #[command(flatten)]
    time: TimeOption,
    /// Show only the first N functions, callees of each path, or slowest calls [default: all, or 5 calls]
    #[arg(short = 'n', long, value_name = "N")]
    top: Option<usize>,
    /// Report on each thread or process by itself
    #[arg(long, value_name = "WHAT", ignore_case = true)]
    by: Option<Split>,
    #[arg(long, value_enum, default_value_t, ignore_case = true)]
    format: Format,
    #[command(flatten)]
    filter: Filter,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Split {
    Thread,
    Process,
}

/// A profile, and the title of its thread or process if the report is split.
struct Section {
    title: Option<String>,
    profile: Profile,
}

impl Args {
    /// Adds the file's sections to `parts`, if the report is split.
    fn read(&self, path: &Path, time_basis: TimeBasis, parts: &mut Vec<Section>) -> anyhow::Result<Profile> {
        let trace = open_trace(path)?;
        let selection = self.filter.select(trace.catalog())?;
        let summary = if self.slowest { trace.select_calls(&selection)? } else { trace.select(&selection)? };
        let mut total_profile = self.time.build_profile(&summary, time_basis, self.files.len());
        if self.verify {
            total_profile.losses.damaged_chunks = trace.verify()?.max(total_profile.losses.damaged_chunks);
        }
        if selection.needs_events() && !summary.has_all_events() {
            crate::print_message!(
                "the recording did not store every call, and these statistics cover only those that it did"
            );
        }
        let catalog = &total_profile.catalog;
        let scopes: Vec<_> = match self.by {
            None => Vec::new(),
            Some(Split::Thread) => total_profile
                .threads
                .iter()
                .map(|row| (Scope::Thread(row.thread), catalog.thread_title(row.thread)))
                .collect(),
            Some(Split::Process) => {
                let processes: BTreeSet<_> = total_profile
                    .threads
                    .iter()
                    .filter_map(|row| Some(catalog.threads.get(&row.thread)?.process))
                    .collect();
                processes.into_iter().map(|id| (Scope::Process(id), catalog.process_title(id))).collect()
            }
        };
        let sections = scopes.into_iter().map(|(scope, title)| Section {
            title: Some(title),
            profile: summary.build_profile_for(scope, total_profile.time_basis),
        });
        parts.extend(sections.filter(|section| !section.profile.functions.is_empty()));
        Ok(total_profile)
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    if let Some(pattern) = &args.explain {
        let [path] = &args.files[..] else {
            return Err(super::usage::usage_error("--explain takes one trace"));
        };
        let trace = open_trace(path)?;
        let functions = filter::resolve_patterns(std::slice::from_ref(pattern), trace.catalog())?.unwrap_or_default();
        let selection = args.filter.select(trace.catalog())?;
        return explain::write(&mut output::stdout(), &trace, &selection, &functions, args.format);
    }
    let time_basis = args.time.resolve(&args.files)?;
    let mut parts = Vec::new();
    let total_profile = merge(args.files.iter().map(|path| args.read(path, time_basis, &mut parts)))?;
    let total_profile = Section { title: None, profile: total_profile };
    let sections = if args.by.is_some() { &parts[..] } else { std::slice::from_ref(&total_profile) };

    let mut out = output::stdout();
    match args.format {
        Format::Table => text::write(&mut out, &args, &total_profile.profile, sections)?,
        Format::Json => data::write_json(&mut out, &args, &total_profile.profile, &parts)?,
        Format::Csv => match args.slow_call_count() {
            Some(max_count) => slowest::write_csv(&mut out, &total_profile.profile, max_count)?,
            None => data::write_csv(&mut out, &args, sections)?,
        },
    }
    out.flush()?;
    if args.format != Format::Table {
        total_profile.profile.warnings().iter().for_each(|warning| crate::print_message!("{warning}"));
    }
    Ok(())
}

//! `attach diff`: what got slower or faster.

use super::time_basis::TimeOption;
use crate::diff::{Diff, Per, Run, print, sort_by_regression};
use crate::export::OutputFile;
use crate::files::open_trace;
use crate::output::{escape_for_terminal, format_duration};
use crate::print_message;
use crate::trace::{EndReason, Profile};
use anyhow::{Context, Result, bail};
use attach_injector::select::{Pattern, PatternError};
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Args {
    old: PathBuf,
    new: PathBuf,

    /// [default: table, or from the extension of -o]
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// Write to this file instead of standard output
    #[arg(short, long, value_name = "FILE", default_value = "-", hide_default_value = true)]
    output: PathBuf,

    /// The unit by which the runs are normalized: `work` (the typical function's calls), `second`, `run` (nothing), or the
    /// calls of the functions that match a pattern
    #[arg(long, value_name = "UNIT", default_value = "work", value_parser = parse_per)]
    per: Per,

    #[command(flatten)]
    time: TimeOption,

    /// List every function and path, also those within the noise
    #[arg(long)]
    all: bool,

    /// Exit with status 1 if a function's self time grew by more than noise, this percentage, and 1% of all the time
    #[arg(long, value_name = "PERCENT", value_parser = parse_growth)]
    fail_above: Option<f64>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Format {
    Table,
    Json,
    Csv,
    /// A differential flame graph (.svg)
    Flamegraph,
}

/// `--fail-above` ignores a regression below this share of the total time.
const MIN_REGRESSION_SHARE: f64 = 0.01;

fn parse_per(string: &str) -> Result<Per, PatternError> {
    Ok(match string {
        "work" => Per::Work,
        "second" => Per::Second,
        "run" => Per::Run,
        pattern => Per::Call(Pattern::parse(pattern)?),
    })
}

fn parse_growth(string: &str) -> Result<f64, String> {
    let percent = string.trim().trim_end_matches('%').trim_end().parse().ok();
    percent
        .filter(|percent: &f64| percent.is_finite() && *percent >= 0.0)
        .ok_or("expected a percentage, such as 20 or 20%".into())
}

pub fn run(args: Args) -> Result<()> {
    let inputs = [args.old, args.new];
    let time_basis = args.time.resolve(&inputs)?;
    let traces = [open_trace(&inputs[0])?, open_trace(&inputs[1])?];
    let (old, new) = rayon::join(|| Run::read(&traces[0], time_basis), || Run::read(&traces[1], time_basis));
    let (old, new) = (old?, new?);
    let profiles = [(&inputs[0], &old.profile), (&inputs[1], &new.profile)];
    for (path, profile) in profiles {
        // Lost events alone need no warning, since the rows that they affect are marked as estimates.
        if profile.end_reason == EndReason::Cut || profile.losses.damaged_chunks > 0 {
            profile.warnings().iter().for_each(|warning| print_message!("{}: {warning}", path.display()));
        }
        if let EndReason::Failed(_) | EndReason::Killed(_) = profile.end_reason {
            print_message!("{}: {}", path.display(), profile.end_reason);
        }
    }
    let diff = Diff::compare(&old, &new, &args.per)?;
    let extension = args.output.extension().unwrap_or_default().to_ascii_lowercase();
    let format = args.format.unwrap_or(match extension.to_str() {
        Some("svg") => Format::Flamegraph,
        Some("json") => Format::Json,
        Some("csv") => Format::Csv,
        _ => Format::Table,
    });
    let mut out = OutputFile::create(&args.output, &inputs)?;
    let written = match format {
        Format::Table => print::write_table(&diff, args.all, &mut out),
        Format::Json => print::write_json(&diff, args.all, &mut out),
        Format::Csv => print::write_csv(&diff, &mut out),
        Format::Flamegraph => print::write_flamegraph(&diff, &new.profile, &mut out),
    };
    let written = written.and_then(|()| out.finish());
    // A reader that stops early, such as `head`, must not turn a failure into a success.
    if let Some(limit_percent) = args.fail_above {
        check_regressions(&diff, limit_percent)?;
        profiles.into_iter().try_for_each(|(path, profile)| check_complete(path, profile))?;
    }
    written.map(drop).with_context(|| format!("cannot write {}", args.output.display()))
}

/// A regression may lie in the part of a trace that is missing.
fn check_complete(path: &Path, profile: &Profile) -> Result<()> {
    if profile.end_reason == EndReason::Cut {
        bail!(
            "{} is truncated, so --fail-above cannot rule out a regression; record it again, or compare without that option",
            path.display()
        );
    }
    Ok(())
}

fn check_regressions(diff: &Diff, limit_percent: f64) -> Result<()> {
    let min_change_ns = diff.old_total_ns() * MIN_REGRESSION_SHARE;
    let mut failures = sort_by_regression(&diff.functions, |function| &function.change);
    failures.retain(|function| {
        let change = &function.change;
        // A new function has no old time, so its change is relative to the total.
        let percent = change.percent().unwrap_or(change.change_ns as f64 / diff.old_total_ns() * 100.0);
        change.verdict.is_change() && change.change_ns as f64 > min_change_ns && percent > limit_percent
    });
    if let Some(worst) = failures.first() {
        let name = escape_for_terminal(&worst.name);
        let more = format_duration(worst.change.change_ns as u64);
        bail!(
            "self time grew by more than {limit_percent}% in {} of the functions; most in {name}, by {more}",
            failures.len()
        );
    }
    Ok(())
}

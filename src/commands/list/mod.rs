//! `attach list`: how each function would be patched, or why not.

mod markers;
mod print;

use crate::output::{self, Format};
use anyhow::{Context, bail};
use attach_injector::arch::{CountOnlyReason, Plan, PlanOptions, SkipReason};
use attach_injector::binary::Binary;
use attach_injector::elf::ElfFunction;
use attach_injector::inject::{CRuntime, has_unknown_unwinder};
use attach_injector::modules::{self, MappedModule};
use attach_injector::process::{Pid, access};
use attach_injector::select::{Pattern, Selection, choose_raw_name};
use rayon::prelude::*;
use serde::Serialize;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Debug, clap::Args)]
#[command(group = clap::ArgGroup::new("target").required(true))]
pub struct Args {
    /// A program or shared library
    #[arg(group = "target")]
    binary: Option<PathBuf>,
    /// A running process, with its libraries
    #[arg(short, long, group = "target", value_parser = crate::commands::usage::parse_pid)]
    pid: Option<i32>,
    /// Only these functions: a glob on the raw or demangled name, with an optional @MODULE
    #[arg(short, long = "function", value_name = "PATTERN")]
    functions: Vec<String>,
    /// Leave these out
    #[arg(short = 'x', long, value_name = "PATTERN")]
    exclude: Vec<String>,
    /// Plan `int3` for functions that cannot take a jump
    #[arg(long)]
    breakpoints: bool,
    /// List only the USDT markers
    #[arg(long, conflicts_with_all = ["functions", "exclude", "lines", "summary"])]
    markers: bool,
    /// Add each function's source line, and whether it was also inlined (the default with -f)
    #[arg(long)]
    lines: bool,
    /// Print one row of totals for each module
    #[arg(long, conflicts_with = "lines")]
    summary: bool,
    #[arg(long, value_enum, default_value_t)]
    format: Format,
}

/// Reading debug information is slow, so without `--lines` it is read for at most this many functions.
const MAX_FUNCTIONS_WITH_LINES: usize = 1000;

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Patch {
    Jump,
    Breakpoint,
    None,
}

#[derive(Serialize)]
struct FunctionEntry<'a> {
    name: String,
    aliases: Vec<String>,
    module: &'a str,
    patch: Patch,
    timed: bool,
    reason: Option<String>,
    symbol: Option<&'a str>,
    address: String,
    size: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    file: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    line: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    also_inlined: Option<bool>,
}

#[derive(Serialize)]
struct ModuleTotals<'a> {
    module: &'a str,
    functions: usize,
    jump: usize,
    breakpoint: usize,
    none: usize,
    timed: usize,
}

#[derive(Serialize)]
struct Listing<'a> {
    #[serde(skip_serializing_if = "Option::is_none")]
    functions: Option<Vec<FunctionEntry<'a>>>,
    modules: Vec<ModuleTotals<'a>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    markers: Vec<markers::Site<'a>>,
}

type Planned<'a> = (ElfFunction<'a>, Result<Plan, SkipReason>);

pub fn run(args: Args) -> anyhow::Result<()> {
    let selection = Selection::new(&args.functions, &args.exclude)?;
    let pid = args.pid.map(Pid::from_raw);
    let modules = match pid {
        Some(pid) => read_process_modules(pid)?,
        None => vec![open(args.binary.as_deref().context("name a file or a process")?)?],
    };
    let options = PlanOptions {
        breakpoints: args.breakpoints,
        recognized_only: selection.is_default(),
        ..PlanOptions::default()
    };
    let mut out = output::stdout();
    if args.markers {
        markers::write(&mut out, &markers::list_sites(&modules, options), args.format)?;
        return Ok(out.flush()?);
    }
    let selected = selection.select_functions(&modules, pid);
    let unmatched: Vec<String> =
        selection.list_unmatched(&selected, &modules).iter().map(ToString::to_string).collect();
    if !unmatched.is_empty() {
        bail!("{}", unmatched.join("; "));
    }

    let is_only_counted = CRuntime::find(&modules).is_some_and(has_unknown_unwinder);
    let with_functions = modules.par_iter().zip(&selected.functions).filter(|(_, indices)| !indices.is_empty());
    let planned: Vec<(&MappedModule, Vec<Planned<'_>>)> = with_functions
        .map(|(module, indices)| {
            let functions = module.elf.functions();
            let mut plans = module.elf.get_planner().plan_functions(indices, options);
            for plan in plans.iter_mut().flatten().filter(|plan| is_only_counted && plan.go.is_none()) {
                plan.count_only.get_or_insert(CountOnlyReason::UnknownUnwinder);
            }
            (module, indices.iter().map(|&index| functions.get(index)).zip(plans).collect())
        })
        .collect();
    let count: usize = planned.iter().map(|(_, functions)| functions.len()).sum();
    let with_lines = args.lines || (!selection.is_default() && count <= MAX_FUNCTIONS_WITH_LINES);
    let all_functions = planned.par_iter().flat_map(|(module, functions)| {
        let patterns: Vec<_> = selection.get_patterns().iter().filter(|it| it.applies_to(module)).cloned().collect();
        functions.par_iter().map(move |planned_function| describe(module, planned_function, &patterns, with_lines))
    });
    let listing = Listing {
        functions: (!args.summary).then(|| all_functions.collect()),
        modules: planned.iter().map(|(module, functions)| ModuleTotals::new(module, functions)).collect(),
        markers: if selection.is_default() && !args.summary {
            markers::list_sites(&modules, options)
        } else {
            Vec::new()
        },
    };

    listing.write(&mut out, args.format)?;
    Ok(out.flush()?)
}

fn read_process_modules(pid: Pid) -> anyhow::Result<Vec<MappedModule>> {
    let read = |program: &modules::ProgramWatch| {
        let modules = read_current_modules(pid)?;
        program.check_unchanged()?;
        Ok(modules)
    };
    modules::retry_across_exec(&[pid], modules::EXEC_TIMEOUT, &mut modules::FileCache::default(), || false, read)
}

fn read_current_modules(pid: Pid) -> anyhow::Result<Vec<MappedModule>> {
    match modules::list_modules(pid) {
        Ok(modules) if modules.iter().any(MappedModule::is_traceable) => Ok(modules),
        // Listing needs less permission than tracing, so the access check runs only to explain a failure.
        unreadable => {
            access::check_access(pid)?;
            unreadable.with_context(|| format!("cannot read the memory map of process {pid}"))?;
            bail!("process {pid} has no code that can be read; `attach list BINARY` works on its file")
        }
    }
}

fn open(path: &Path) -> anyhow::Result<MappedModule> {
    let elf = Binary::open(path).with_context(|| format!("cannot list {}", path.display()))?;
    Ok(MappedModule::from_file(path, Arc::new(elf)))
}

fn describe<'a>(
    module: &'a MappedModule,
    (function, plan): &Planned<'a>,
    patterns: &[Pattern],
    with_lines: bool,
) -> FunctionEntry<'a> {
    let raw_name = choose_raw_name(function, patterns);
    let location = with_lines.then(|| module.elf.debug_info.find_source_line(function.address)).flatten();
    let reason = match plan {
        Ok(Plan { count_only: Some(reason), .. }) => Some(format!("only counted: {reason}")),
        Ok(Plan { is_breakpoint: true, .. }) => Some("no jump fits, so each call stops the thread".into()),
        Ok(_) => None,
        Err(skip) => Some(skip.to_string()),
    };
    FunctionEntry {
        name: function.format_name(raw_name, &module.name),
        aliases: function.list_aliases(raw_name),
        module: &module.name,
        patch: Patch::from_plan(plan),
        timed: is_timed(plan),
        reason,
        symbol: raw_name,
        address: module.bias.to_target(function.address).to_string(),
        size: function.size,
        also_inlined: location.is_some().then(|| module.elf.debug_info.was_also_inlined(function.address)),
        line: location.as_ref().and_then(|location| location.line),
        file: location.and_then(|location| location.file),
    }
}

fn is_timed(plan: &Result<Plan, SkipReason>) -> bool {
    plan.as_ref().is_ok_and(|plan| plan.count_only.is_none())
}

impl Patch {
    fn from_plan(plan: &Result<Plan, SkipReason>) -> Self {
        plan.as_ref().map_or(Self::None, |plan| if plan.is_breakpoint { Self::Breakpoint } else { Self::Jump })
    }

    fn name(self) -> &'static str {
        match self {
            Self::Jump => "jump",
            Self::Breakpoint => "breakpoint",
            Self::None => "none",
        }
    }
}

impl<'a> ModuleTotals<'a> {
    fn new(module: &'a MappedModule, functions: &[Planned<'_>]) -> Self {
        let count = |patch| functions.iter().filter(|(_, plan)| Patch::from_plan(plan) == patch).count();
        Self {
            module: &module.name,
            functions: functions.len(),
            jump: count(Patch::Jump),
            breakpoint: count(Patch::Breakpoint),
            none: count(Patch::None),
            timed: functions.iter().filter(|(_, plan)| is_timed(plan)).count(),
        }
    }
}

//! `attach export`: traces in the formats of other tools.

use super::filter::Filter;
use super::time_basis::TimeOption;
use crate::binaries::{add_sources, open_same_build};
use crate::cpu_time::get_tree_cpu_ns;
use crate::export::chrome::Chrome;
use crate::export::firefox::Firefox;
use crate::export::ordering::{self, CallCounts};
use crate::export::perfetto::Perfetto;
use crate::export::pprof::PprofWriter;
use crate::export::timeline_reader::TimelineReader;
use crate::export::{self, BackgroundWriter, Format, OutputFile, flamegraph, folded};
use crate::files::open_trace;
use crate::merge::merge;
use crate::output::{escape_for_terminal, format_bytes, format_count};
use crate::trace::{Module, ModuleId, Profile, Scope, Selection, TimeBasis};
use anyhow::{Context, Result, bail, ensure};
use attach_injector::binary::Binary;
use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Several are merged, except for the timelines
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,

    /// [default: from the extension of -o]
    #[arg(long, value_enum)]
    format: Option<Format>,

    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,

    /// For bolt and call-graph-order: the program or library to order [default: the one with the most calls]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,

    /// For bolt: write the trace records of newer BOLT, where the code shows the fall-through
    #[arg(long)]
    trace_records: bool,

    #[command(flatten)]
    time: TimeOption,

    #[command(flatten)]
    filter: Filter,
}

const NO_CALLS: &str = "there are no calls or samples to export; relax the filters, and see what `attach report` shows";

pub fn run(args: Args) -> Result<()> {
    let format = args.format.or_else(|| Format::from_extension(&args.output)).with_context(|| {
        let formats = "firefox, perfetto, chrome, pprof, folded, flamegraph, bolt or call-graph-order";
        format!("the name {} has no known extension; add `--format` with {formats}", args.output.display())
    })?;
    ensure!(format == Format::Bolt || !args.trace_records, "`--trace-records` requires `--format bolt`");
    let is_ordering = matches!(format, Format::Bolt | Format::CallGraphOrder);
    ensure!(is_ordering || args.binary.is_none(), "`--binary` requires `--format bolt` or `call-graph-order`");
    let time_basis = match format {
        Format::Bolt => {
            ensure!(
                args.time.get_requested() != Some(TimeBasis::Cpu),
                "`--format bolt` needs call sites, which samples do not have; omit `--time cpu`, or use `--format call-graph-order`"
            );
            TimeBasis::Wall
        }
        _ => args.time.resolve(&args.files)?,
    };
    let size = match format {
        Format::Pprof => export_pprof(&args, time_basis)?,
        _ if format.is_timeline() => export_timeline(&args, format, time_basis)?,
        _ => export_profile(&args, format, time_basis)?,
    };
    if format.viewer_limit_bytes().is_some_and(|limit| size > limit) {
        crate::print_message!(
            "the file is {}, probably more than a browser can open; `-t 10us` drops short calls, and `--from` and `--to` keep a part",
            format_bytes(size)
        );
    }
    Ok(())
}

fn export_timeline(args: &Args, format: Format, time_basis: TimeBasis) -> Result<u64> {
    let [path] = &args.files[..] else {
        bail!("a timeline shows one trace; export each by itself, or merge them with `--format pprof` or `flamegraph`")
    };
    let trace = open_trace(path)?;
    let selection = args.filter.select(trace.catalog())?;
    let profile = args.time.build_profile(&trace.summary()?, time_basis, 1);
    let mut catalog = trace.catalog().clone();
    if format == Format::Firefox {
        add_sources(&mut catalog, profile.functions.iter().map(|row| row.function));
    }
    let mut out = OutputFile::create(&args.output, &args.files)?;
    let failure = out.describe_failure(&args.output);
    let reader = TimelineReader {
        trace: &trace,
        catalog: &catalog,
        selection: &selection,
        tracks: &profile.tracks,
        check_cancelled: &out.cancellation_check(),
    };
    let spill_file = (format == Format::Firefox).then(|| out.create_spill_file()).transpose();
    let has_calls = BackgroundWriter::with(&mut out, |out| match spill_file? {
        Some(spill_file) => reader.write_to(Firefox::new(&catalog, out, spill_file, profile.time_basis)),
        None if format == Format::Perfetto => reader.write_to(Perfetto::new(&catalog, out)),
        None => reader.write_to(Chrome::new(&catalog, out)?),
    });
    if !has_calls.with_context(|| failure.clone())? {
        ensure!(
            trace.has_events() || selection != Selection::default(),
            "{} holds statistics but no single calls; record with `--dump`, or export `pprof` or `flamegraph`",
            path.display()
        );
        bail!(NO_CALLS);
    }
    let size = out.finish().context(failure)?;
    let partial = profile.functions.iter().filter(|row| row.stats.timed_calls < row.stats.calls).count();
    if partial > 0 && profile.time_basis == TimeBasis::Wall {
        crate::print_message!(
            "the timeline lacks the calls that were only counted, of {partial} functions; `--budget off` times them all"
        );
    }
    Ok(size)
}

fn export_pprof(args: &Args, time_basis: TimeBasis) -> Result<u64> {
    let mut has_cpu_values = true;
    for path in &args.files {
        has_cpu_values &= open_trace(path)?.catalog().sampling.sampler.is_some();
    }
    let mut out = OutputFile::create(&args.output, &args.files)?;
    let failure = out.describe_failure(&args.output);
    let mut writer = PprofWriter::new(&mut out, time_basis, has_cpu_values);
    let error_context = || failure.clone();
    let mut has_data = false;
    let mut warning = None;
    for path in &args.files {
        let trace = open_trace(path)?;
        let selection = args.filter.select(trace.catalog())?;
        let summary = trace.select(&selection)?;
        let build_profile = |time_basis| {
            let mut profile = summary.build_profile_for(Scope::All, time_basis);
            add_sources(&mut profile.catalog, profile.functions.iter().map(|row| row.function));
            profile
        };
        let wall_profile = build_profile(TimeBasis::Wall);
        has_data |= !wall_profile.functions.is_empty();
        warning = warning.or(export::describe_estimates(&wall_profile));
        writer.add_wall_profile(&wall_profile).with_context(error_context)?;
        if has_cpu_values {
            let cpu_profile = build_profile(TimeBasis::Cpu);
            has_data |= !cpu_profile.functions.is_empty();
            let (stacks, threads) = trace.read_samples(&selection)?;
            let stored_ns: u128 =
                threads.iter().flat_map(|(_, samples)| samples).map(|sample| u128::from(sample.weight_ns)).sum();
            if stored_ns >= get_tree_cpu_ns(&cpu_profile).into() {
                writer.add_cpu_samples(&cpu_profile.catalog, &stacks, &threads).with_context(error_context)?;
            } else {
                writer.add_cpu_profile(&cpu_profile).with_context(error_context)?;
            }
        }
    }
    ensure!(has_data, NO_CALLS);
    let size = writer.finish().and_then(|()| out.finish()).with_context(error_context)?;
    if let Some(warning) = warning.filter(|_| time_basis == TimeBasis::Wall) {
        crate::print_message!("{warning}");
    }
    Ok(size)
}

fn export_profile(args: &Args, format: Format, time_basis: TimeBasis) -> Result<u64> {
    let selected = |path| {
        let trace = open_trace(path)?;
        anyhow::Ok(args.time.build_profile(
            &trace.select(&args.filter.select(trace.catalog())?)?,
            time_basis,
            args.files.len(),
        ))
    };
    let profile = merge(args.files.iter().map(selected))?;
    ensure!(!profile.functions.is_empty(), NO_CALLS);
    let mut out = OutputFile::create(&args.output, &[&args.files[..], args.binary.as_slice()].concat())?;
    let failure = out.describe_failure(&args.output);
    let wrap_counts = |call_counts: io::Result<CallCounts>| call_counts.map(Some);
    let call_counts = match format {
        Format::Bolt => {
            let (id, module) = select_module(&profile, args.binary.as_deref())?;
            let file = open_binary(args.binary.as_deref().unwrap_or(Path::new(&module.path)), module)?;
            wrap_counts(ordering::write_bolt(&profile, id, &file, args.trace_records, &mut out))
        }
        Format::CallGraphOrder => {
            let (id, _) = select_module(&profile, args.binary.as_deref())?;
            wrap_counts(ordering::write_call_graph(&profile, id, &mut out))
        }
        Format::Flamegraph => flamegraph::write(&profile, &mut out).map(|()| None),
        _ => folded::write(&profile, &mut out).map(|()| None),
    };
    match call_counts.with_context(|| failure.clone())? {
        Some(CallCounts { written: 0, .. }) => {
            bail!(
                "no call between two functions of that binary was recorded; record with `--budget off`, or choose another with `--binary`"
            )
        }
        Some(CallCounts { omitted, written }) if omitted > 0 && profile.time_basis == TimeBasis::Wall => {
            crate::print_message!(
                "wrote {} calls; omitted {} that came from another module or whose call instruction is ambiguous",
                format_count(written),
                format_count(omitted)
            )
        }
        _ => {}
    }
    let size = out.finish().context(failure)?;
    if let Some(warning) = export::describe_estimates(&profile) {
        crate::print_message!("{warning}");
    }
    Ok(size)
}

fn select_module<'a>(profile: &'a Profile, binary: Option<&Path>) -> Result<(ModuleId, &'a Module)> {
    let catalog = &profile.catalog;
    let mut modules = catalog.modules.iter().map(|(&id, module)| (id, &**module));
    let Some(binary) = binary else {
        let module_of = |function| catalog.function(function).map(|function| function.module);
        let inner_calls = |id| {
            let inner = profile
                .edges
                .iter()
                .filter(|edge| module_of(edge.caller) == Some(id) && module_of(edge.callee) == Some(id));
            inner
                .map(|edge| {
                    u128::from(if profile.time_basis == TimeBasis::Cpu { edge.cpu_total_ns } else { edge.calls })
                })
                .sum::<u128>()
        };
        return modules.max_by_key(|&(id, _)| inner_calls(id)).context("the trace names no module");
    };
    let file = Binary::open(binary)?;
    let is_same = |module: &Module| match file.build_id() {
        Some(build_id) => module.build_id == build_id,
        None => module.build_id.is_empty() && binary.file_name().is_some_and(|name| *name == *module.name),
    };
    modules.find(|(_, module)| is_same(module)).with_context(|| {
        format!("{} is not a build that was traced; pass the file that the process ran to `--binary`", binary.display())
    })
}

fn open_binary(path: &Path, module: &Module) -> Result<Binary> {
    open_same_build(path, module).with_context(|| {
        let path = path.to_string_lossy();
        format!(
            "{} is missing or not the build that was traced; name that file with `--binary`",
            escape_for_terminal(&path)
        )
    })
}

//! Tracing, which is what `attach` does when it is given no other command.

mod live_source;
mod messages;
mod options;
mod silent_patterns;

pub use options::Options;

use crate::commands::usage::{ExitWith, parse_pid, usage_error};
use crate::controller::{
    CapturedOutput, EarlyFailure, PerfCounters, Session, SessionConfig, SessionEvent, SuspendedChild, TraceOutput, lock,
};
use crate::{print_message, view};
use anyhow::Result;
use attach_injector::process::Pid;
use attach_injector::protocol::Targets;
use live_source::LiveSource;
use messages::{format_end_message, format_start_message, print_notes, print_untimed_reasons};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1};
use signal_hook::iterator::Signals;
use silent_patterns::RequestedPatterns;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::{Child, Command};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The process to trace. May be repeated
    #[arg(short, long = "pid", value_name = "PID", value_parser = parse_pids)]
    pids: Vec<Pids>,

    #[command(flatten)]
    options: Options,

    /// A program to start and trace from its entry point
    #[arg(last = true, value_name = "COMMAND", conflicts_with = "pids")]
    command: Vec<OsString>,
}

/// As `pidof` and `pgrep` print them, or with commas.
#[derive(Clone, Debug)]
struct Pids(Vec<i32>);

fn parse_pids(string: &str) -> Result<Pids, String> {
    let words: Vec<&str> = string.split([',', ' ', '\n']).filter(|word| !word.is_empty()).collect();
    if words.is_empty() {
        return Err("it is empty, as when `pidof` or `pgrep` has found no such process".to_owned());
    }
    words.into_iter().map(parse_pid).collect::<Result<_, _>>().map(Pids)
}

pub enum TraceTarget {
    Processes(Vec<i32>),
    Command(Command),
    /// A command that ends when we do.
    Demo(Command),
}

pub fn run(Args { pids, options, command }: Args) -> Result<()> {
    match command.split_first() {
        Some((program, arguments)) => {
            let mut command = Command::new(program);
            command.args(arguments);
            trace(TraceTarget::Command(command), options)
        }
        None => trace(TraceTarget::Processes(pids.into_iter().flat_map(|pids| pids.0).collect()), options),
    }
}

pub fn trace(target: TraceTarget, options: Options) -> Result<()> {
    let mut server_options = options.to_server_options()?;
    if options.dump.is_none() {
        view::require_terminal()?;
    } else if matches!(&target, TraceTarget::Processes(pids) if pids.is_empty()) {
        return Err(usage_error("--dump needs a process: give -p PID, or -- COMMAND"));
    }
    let trace_output = options.dump.as_deref().map(TraceOutput::open).transpose()?;
    let named_path = options.dump.as_deref().filter(|_| trace_output.as_ref().is_some_and(TraceOutput::is_named_file));
    let waits_for_command = matches!(target, TraceTarget::Command(_));
    let (mut output, mut suspended_child) = (None, None);
    let targets = match target {
        TraceTarget::Processes(pids) if !pids.is_empty() => {
            Targets::Running(BTreeSet::from_iter(pids).into_iter().collect())
        }
        TraceTarget::Processes(_) => match view::pick_process()? {
            Some(pid) => Targets::Running(vec![pid.as_raw()]),
            None => return Ok(()),
        },
        TraceTarget::Command(mut command) | TraceTarget::Demo(mut command) => {
            output = options.dump.is_none().then(|| CapturedOutput::capture(&mut command)).transpose()?;
            if trace_output.as_ref().is_some_and(TraceOutput::is_standard_output) {
                command.stdout(std::io::stderr());
            }
            Targets::Starting(suspended_child.insert(SuspendedChild::fork(command)?).pid)
        }
    };
    let target_pids = match &targets {
        Targets::Running(pids) => pids.iter().copied().map(Pid::from_raw).collect(),
        Targets::Starting(pid) => vec![Pid::from_raw(*pid)],
    };
    let counters = options.calibrate_counters(server_options.clock, &target_pids)?;
    server_options.direct_counters = counters.as_ref().map(PerfCounters::create_direct_plan).unwrap_or_default();
    let patterns = RequestedPatterns::new(&server_options);
    let config = SessionConfig {
        targets,
        target_pids,
        suspended_child,
        options: server_options,
        budget: options.get_budget(),
        trace_output,
        retention: options.get_retention_policy(),
        counters,
    };
    let (events, event_receiver) = mpsc::channel();
    let is_terminating = forward_signals(events.clone())?;
    let session =
        Session::start(config, (events.clone(), event_receiver)).map_err(|error| match error.downcast_ref() {
            Some(&EarlyFailure(exit_code)) => {
                print_message!("{error:#}");
                ExitWith(exit_code).into()
            }
            None => error,
        })?;
    let (warnings, child) = (Arc::clone(&session.warnings), session.child.clone());
    match &options.dump {
        Some(_) => record_to_file(session, options.duration, named_path, &patterns)?,
        None => {
            let source = LiveSource::new(session.controls.clone(), output.clone(), &is_terminating);
            show_interface(source, session, options.duration, &events, &patterns)?
        }
    }
    warnings.take_lines().iter().for_each(|warning| print_message!("{warning}"));
    output.iter().for_each(CapturedOutput::pass_through);
    child.filter(|_| waits_for_command).map_or(Ok(()), |child| wait_for_command(&child, &is_terminating))
}

/// `path` is `None` for a stream.
fn record_to_file(
    mut session: Session,
    duration: Option<Duration>,
    path: Option<&Path>,
    patterns: &RequestedPatterns,
) -> Result<()> {
    session.wait_until_started();
    let (mut start_counts, mut note_count) = (None, 0);
    // If a process sleeps, the note about that comes first, and the start message when it has woken.
    let mut report_start = |session: &Session| {
        if start_counts.is_some() || session.get_max_pause().is_none() && note_count > 0 {
            return;
        }
        let catalog = session.get_catalog();
        if let Some(max_pause) = session.get_max_pause() {
            let counts = start_counts.insert(session.count_statuses());
            print_message!("{}", format_start_message(&catalog, counts, max_pause));
        }
        print_notes(&catalog.sampling.notes[note_count..]);
        note_count = catalog.sampling.notes.len();
    };
    session.supervise(duration, &mut report_start);
    report_start(&session);
    let counts = start_counts.unwrap_or_else(|| session.count_statuses());
    let summary = session.finish()?;
    print_notes(&summary.catalog.sampling.notes[note_count..]);
    print_untimed_reasons(&summary.catalog, &counts);
    print_notes(&patterns.explain_silent(&summary));
    let next_step = path.map(|path| format!("; read it with `attach report {}`", path.display()));
    print_message!("{}{}", format_end_message(&summary), next_step.unwrap_or_default());
    Ok(())
}

/// We exit with the command's status, unless we are told to quit and it runs on.
fn wait_for_command(child: &Mutex<Child>, is_terminating: &AtomicBool) -> Result<()> {
    const EXIT_GRACE_PERIOD: Duration = Duration::from_millis(500);
    let (mut child, start) = (lock(child), Instant::now());
    let mut has_explained = false;
    loop {
        match child.try_wait()? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => {
                return Err(
                    ExitWith(status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8).into()
                );
            }
            None if start.elapsed() < EXIT_GRACE_PERIOD => {}
            None if is_terminating.load(Relaxed) => return Ok(()),
            None if !std::mem::replace(&mut has_explained, true) => {
                print_message!("the command runs on untraced; waiting for it to end")
            }
            None => {}
        }
        std::thread::sleep((start.elapsed() / 4).clamp(Duration::from_millis(1), Duration::from_millis(50)));
    }
}

fn forward_signals(events: Sender<SessionEvent>) -> Result<Arc<AtomicBool>> {
    let is_terminating = Arc::new(AtomicBool::new(false));
    let (mut signals, flag) = (Signals::new([SIGINT, SIGTERM, SIGHUP, SIGQUIT, SIGUSR1])?, Arc::clone(&is_terminating));
    std::thread::spawn(move || {
        for signal in signals.forever() {
            flag.fetch_or(signal != SIGUSR1, Relaxed);
            let _ = events.send(if signal == SIGUSR1 {
                SessionEvent::SnapshotRequested
            } else {
                SessionEvent::StopRequested
            });
        }
    });
    Ok(is_terminating)
}

/// The data stays on the screen when the target ends, but not when time is up or something fails.
fn show_interface(
    source: LiveSource,
    mut session: Session,
    duration: Option<Duration>,
    events: &Sender<SessionEvent>,
    patterns: &RequestedPatterns,
) -> Result<()> {
    let (view_result, session_result) = std::thread::scope(|scope| {
        let supervisor = scope.spawn(|| {
            let has_ended = session.supervise(duration, |_| {});
            let session_result = session.finish();
            if !has_ended || session_result.is_err() {
                source.close();
            }
            session_result
        });
        // Also when the interface panics.
        let stop_guard = StopOnDrop(events);
        let view_result = view::run(&source);
        drop(stop_guard);
        (view_result, supervisor.join())
    });
    let summary = session_result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?;
    print_notes(&summary.catalog.sampling.notes);
    print_notes(&patterns.explain_silent(&summary));
    view_result
}

struct StopOnDrop<'a>(&'a Sender<SessionEvent>);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        let _ = self.0.send(SessionEvent::StopRequested);
    }
}

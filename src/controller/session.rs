//! One recording: starts the ptrace server and the controller's threads, flushes the trace, and shuts down in order.

use super::busy_children::BusyChildDetector;
use super::calibration::{Calibration, calibrate};
use super::collector::{Collector, SharedTables};
use super::controls::SessionControls;
use super::dispatcher::{Dispatcher, MessageReader, SERVER_DIED};
use super::event_loop::{CollectorCommand, EventLoop};
use super::function_registry::{FunctionRegistry, StatusCounts};
use super::launch::{EarlyFailure, SuspendedChild};
use super::lock;
use super::overhead::Budget;
use super::perf_counters::PerfCounters;
use super::progress::ProgressIndicator;
use super::samples::{SampleRouter, SamplingDescription};
use super::source_locator::SourceLocator;
use super::startup::{Startup, wait_for_start};
use super::supervisor::{SessionEvent, SessionStatus, Supervisor, spawn_supervised};
use super::trace_file::{self, TraceOutput};
use super::warnings::Warnings;
use crate::print_message;
use crate::trace::{self, Catalog, CatalogEntry, EndReason, Recorder, RetentionPolicy, Stops, Summary};
use anyhow::{Context, Result, anyhow};
use attach_injector::clock::ClockCalibrator;
use attach_injector::process::Pid;
use attach_injector::protocol::{Options, Request, RuleKind, Targets};
use attach_injector::server::Client;
use std::io;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::Child;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

const FLUSH_INTERVAL: Duration = Duration::from_millis(100);
const LOCATE_INTERVAL: Duration = Duration::from_secs(1);
const SNAPSHOT_LOCATE_TIMEOUT: Duration = Duration::from_secs(1);
/// A frozen ptrace server must not keep the trace from being finished.
const FINISH_TIMEOUT: Duration = Duration::from_secs(30);

pub struct SessionConfig {
    pub targets: Targets,
    pub target_pids: Vec<Pid>,
    /// The command of [`Targets::Starting`].
    pub suspended_child: Option<SuspendedChild>,
    pub options: Options,
    /// The fraction by which a thread may be slowed.
    pub budget: Option<f64>,
    pub trace_output: Option<TraceOutput>,
    pub retention: RetentionPolicy,
    pub counters: Option<PerfCounters>,
}

pub struct Session {
    pub child: Option<Arc<Mutex<Child>>>,
    pub warnings: Arc<Warnings>,
    pub controls: SessionControls,
    supervisor: Supervisor,
    locator: Arc<SourceLocator>,
    collector_commands: Sender<CollectorCommand>,
    collector_thread: Option<JoinHandle<()>>,
    sampling: Arc<SamplingDescription>,
    /// `None` with `--follow`, and once busy children have been found.
    child_detector: Option<BusyChildDetector>,
    clock: trace::Clock,
    trace_path: Option<PathBuf>,
    snapshot_base: Option<PathBuf>,
}

impl Session {
    /// Returns once there is something to record. `events` lets the caller send [`SessionEvent::StopRequested`] early.
    pub fn start(config: SessionConfig, events: (Sender<SessionEvent>, Receiver<SessionEvent>)) -> Result<Self> {
        let calibrator = ClockCalibrator::start(config.options.clock);
        let rules = config.options.rules.clone();
        let is_whole_program = config.options.selection.is_default();
        // A file is replaced only once start-up can no longer fail. A command does not run until it is patched.
        let starts_with_samples =
            is_whole_program && config.trace_output.is_none() && matches!(config.targets, Targets::Running(_));
        let child_detector = config.options.follow.is_none().then(|| BusyChildDetector::new(config.target_pids));
        let trace_path = config.trace_output.as_ref().map(|output| output.path.clone());
        let snapshot_base = config.trace_output.as_ref().map(TraceOutput::get_snapshot_base);
        let (client, receiver) = Client::spawn().context("cannot start the ptrace server")?;
        client.send_request(&Request::Trace { targets: config.targets, options: Box::new(config.options) });
        let (mut reader, mut child) = (MessageReader::new(receiver), None);
        let result = wait_for_start(&mut reader, config.suspended_child, &mut child, starts_with_samples)
            .and_then(|startup| Ok((startup, config.trace_output.map(TraceOutput::begin_writing).transpose()?)));
        let (Startup { messages, start_ticks }, file) = result.map_err(|error| {
            client.disconnect();
            reader.by_ref().for_each(drop);
            client.wait_for_exit();
            match child.as_mut().and_then(EarlyFailure::from_child) {
                Some(failure) => error.context(failure),
                None => error,
            }
        })?;

        let reads_every_call = rules.iter().any(|rule| rule.kind == RuleKind::Counters);
        let snapshot_ticks = config.counters.as_ref().filter(|_| reads_every_call).map_or(0, |it| it.snapshot_ticks);
        let Calibration { clock, probe_costs, call_costs } = calibrate(&calibrator, start_ticks, snapshot_ticks);
        let recorder = Recorder::new(clock, file, config.retention);
        recorder.describe([
            CatalogEntry::ProbeCosts(probe_costs),
            CatalogEntry::Stops(Stops::default()),
            CatalogEntry::Host(read_host()),
        ]);
        let sampling = Arc::new(SamplingDescription::new(recorder.clone(), is_whole_program));

        let (client, warnings) = (Arc::new(client), Arc::<Warnings>::default());
        let (reply_sender, replies) = mpsc::channel();
        let (collector_commands, command_receiver) = mpsc::channel();
        let locator = Arc::new(SourceLocator::new(Arc::clone(&client)));
        let tables = Arc::new(SharedTables::new(&recorder, calibrator.clock, config.counters, Arc::clone(&warnings)));
        let controls = SessionControls {
            recorder: recorder.clone(),
            client,
            calibrator,
            functions: Arc::new(Mutex::new(FunctionRegistry::new(recorder.clone()))),
            replies: Arc::new(Mutex::new(replies)),
            event_count: Arc::default(),
        };
        let wake_sender = collector_commands.clone();
        let wake = Arc::new(move || _ = wake_sender.send(CollectorCommand::Wake));
        let event_loop = EventLoop::new(
            Collector::new(recorder.clone(), calibrator.clock, Arc::clone(&tables), wake),
            Budget::new(config.budget, call_costs),
            controls.clone(),
            Arc::clone(&locator),
            events.0.clone(),
        );
        let collector_thread =
            spawn_supervised("collector", events.0.clone(), move || event_loop.run(&command_receiver))?;
        let dispatcher = Dispatcher {
            samples: SampleRouter::new(recorder.clone(), Arc::clone(&tables.threads), start_ticks),
            sampling: Arc::clone(&sampling),
            stops: Stops::default(),
            recorder,
            functions: Arc::clone(&controls.functions),
            locator: Arc::clone(&locator),
            tables,
            warnings: Arc::clone(&warnings),
            rules,
            collector: collector_commands.clone(),
            events: events.0.clone(),
            replies: reply_sender,
            processes: Default::default(),
        };
        spawn_supervised("dispatcher", events.0, move || dispatcher.run(messages, reader))?;
        Ok(Self {
            child: child.map(|child| Arc::new(Mutex::new(child))),
            warnings,
            controls,
            supervisor: Supervisor::new(events.1),
            locator,
            collector_commands,
            collector_thread: Some(collector_thread),
            sampling,
            child_detector,
            clock,
            trace_path,
            snapshot_base,
        })
    }

    /// Waits until every process that was asked for is being traced, or tracing waits for one to wake.
    pub fn wait_until_started(&mut self) {
        let has_started = |status: &SessionStatus| status.max_pause.is_some() || status.has_waited;
        self.supervisor.wait_until(Duration::MAX, |status| has_started(status) || status.is_restored);
    }

    /// The longest stop during start-up, once every process that was asked for is being traced.
    pub fn get_max_pause(&self) -> Option<Duration> {
        self.supervisor.status.max_pause
    }

    pub fn get_catalog(&self) -> Catalog {
        self.controls.recorder.get_catalog()
    }

    pub fn count_statuses(&self) -> StatusCounts {
        lock(&self.controls.functions).count_statuses()
    }

    fn get_ticks(&self) -> u64 {
        self.controls.calibrator.clock.read_ticks()
    }

    /// Keeps the trace file up to date until the user stops the session, `duration` has passed, or no process is left.
    /// Returns whether no process is left.
    pub fn supervise(&mut self, duration: Option<Duration>, mut report_progress: impl FnMut(&Self)) -> bool {
        let (start, mut last_locate) = (Instant::now(), Instant::now());
        loop {
            report_progress(self);
            let remaining = duration.map_or(Duration::MAX, |duration| duration.saturating_sub(start.elapsed()));
            let has_stopped = self
                .supervisor
                .wait_until(remaining.min(FLUSH_INTERVAL), |status| status.is_stop_requested || status.is_restored);
            if has_stopped || self.supervisor.status.is_server_disconnected || remaining <= FLUSH_INTERVAL {
                break;
            }
            if last_locate.elapsed() >= LOCATE_INTERVAL && self.locator.has_queued_lookups() {
                last_locate = Instant::now();
                self.refine_clock();
                self.locator.send_request();
            }
            if self.child_detector.as_ref().is_some_and(BusyChildDetector::is_due) {
                self.check_children();
            }
            if std::mem::take(&mut self.supervisor.status.is_snapshot_requested) {
                self.write_snapshot();
            }
            self.check_write(self.controls.recorder.flush(self.get_ticks()));
        }
        // Some of several processes may have ended while the others run on.
        let status = &mut self.supervisor.status;
        status.end_reason.take_if(|_| !status.is_restored);
        status.end_reason.is_some()
    }

    fn check_children(&mut self) {
        if self.child_detector.take_if(|detector| detector.has_busy_children()).is_some() {
            self.sampling.add_note("child processes are busy and not traced; --follow takes them in".to_owned());
        }
    }

    fn check_write(&mut self, result: io::Result<()>) {
        if let (Err(error), Some(path)) = (result, &self.trace_path) {
            self.supervisor.status.fail(trace_file::explain_write_error(path, error));
        }
    }

    fn locate_sources(&mut self, timeout: Duration) {
        self.locator.send_request();
        self.supervisor.wait_until(timeout, |_| !self.locator.has_pending_replies());
        self.refine_clock();
    }

    /// A snapshot that cannot be written does not end the recording.
    fn write_snapshot(&mut self) {
        let Some(snapshot_base) = self.snapshot_base.clone() else { return };
        self.locate_sources(SNAPSHOT_LOCATE_TIMEOUT);
        let result = trace_file::create_numbered(&snapshot_base).and_then(|(path, file)| {
            let result = self.controls.recorder.write_snapshot(self.get_ticks(), file);
            result.map_err(|error| trace_file::explain_write_error(&path, error)).map(|()| path)
        });
        match result {
            Ok(path) => print_message!("wrote the snapshot {}", path.display()),
            Err(error) => print_message!("{error}"),
        }
    }

    /// The clock's rate is known more precisely the longer the session has run.
    fn refine_clock(&self) {
        let clock = trace::Clock { ticks_per_second: self.controls.calibrator.ticks_per_second(), ..self.clock };
        self.controls.recorder.describe([CatalogEntry::Clock(clock)]);
    }

    /// Restores the target, and then finishes the trace.
    pub fn finish(mut self) -> Result<Summary> {
        let progress = ProgressIndicator::new(2, "restoring the target");
        let (end_ticks, end_reason) = (self.get_ticks(), self.supervisor.status.end_reason.clone());
        self.restore_target();
        self.check_children();
        progress.advance("finishing the trace");
        let _ = self.collector_commands.send(CollectorCommand::Finish);
        // A panic arrives as an event.
        let _ = self.collector_thread.take().map(JoinHandle::join);
        let timeout = if self.supervisor.status.is_restored { FINISH_TIMEOUT } else { Duration::ZERO };
        self.locate_sources(timeout);
        self.controls.client.disconnect();
        let end_reason = self.resolve_end_reason(end_reason);
        self.check_write(self.controls.recorder.finish(end_ticks, end_reason));
        if self.supervisor.wait_until(timeout, |status| status.is_server_disconnected) {
            self.controls.client.wait_for_exit();
        }
        match self.supervisor.status {
            SessionStatus { error: Some(error), .. } => Err(error),
            SessionStatus { max_pause: None, has_waited: false, .. } => {
                Err(anyhow!("tracing ended before it had begun"))
            }
            _ => Ok(self.controls.recorder.get_summary(end_ticks)),
        }
    }

    fn restore_target(&mut self) {
        self.controls.client.send_request(&Request::Finish);
        if !self.supervisor.wait_until(FINISH_TIMEOUT, |status| status.is_restored) {
            let status = &mut self.supervisor.status;
            status.fail(match status.is_server_disconnected {
                true => anyhow!(SERVER_DIED),
                false => anyhow!("the ptrace server does not answer; it restores the target when it can"),
            });
        }
    }

    /// `reported` is what the ptrace server saw. Only we know the exit status of our own child.
    fn resolve_end_reason(&self, reported: Option<EndReason>) -> EndReason {
        if let Some(error) = &self.supervisor.status.error {
            return EndReason::Failed(error.to_string());
        }
        let Some(reported) = reported else { return EndReason::Detached };
        match self.child.as_ref().and_then(|child| lock(child).try_wait().ok()?) {
            Some(status) => status.signal().map_or(EndReason::Exited(status.code()), EndReason::Killed),
            None => reported,
        }
    }
}

fn read_host() -> trace::Host {
    let read = |name| std::fs::read_to_string(format!("/proc/sys/kernel/{name}")).unwrap_or_default().trim().to_owned();
    trace::Host {
        architecture: std::env::consts::ARCH.to_owned(),
        name: read("hostname"),
        kernel_release: read("osrelease"),
    }
}

//! The server's main loop.

use super::candidate::{Candidate, check_patterns};
use super::context::Context;
use super::error::ServerError;
use super::lock::ProcessLock;
use super::request_listener::{Event, Waker};
use super::restore;
use super::traced_process::{StackCapture, TracedProcess, capture_stacks};
use super::waiting_tasks::{Task, WaitingTasks};
use crate::address::TargetAddr;
use crate::ids::{FunctionId, ProbeMode, ProcessId};
use crate::inject::{InjectError, StartedProcess, StartingProcess};
use crate::modules::{self, ProgramWatch};
use crate::process::thread_group::take_stop_durations;
use crate::process::tracee::Tracee;
use crate::process::{self, Pid, access, ptrace, scheduling};
use crate::protocol::{self, Request, ServerMessage, Targets};
use nix::sys::signal::{SigSet, Signal, kill};
use rustc_hash::FxHashSet;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{fs, io, thread};

const PERIODIC_TASK_INTERVAL: Duration = Duration::from_millis(50);

/// Serves the controller on standard input and output, until it disconnects or dies.
pub fn serve() {
    // Blocked before any thread starts, so that all inherit the mask.
    let termination_signals: SigSet =
        [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT].into_iter().collect();
    let _ = (termination_signals | Signal::SIGXFSZ).thread_block();
    let _ = nix::sys::prctl::set_name(c"attach-server");
    ptrace::block_sigchld();
    process::raise_descriptor_limit();
    process::file_size_limit::raise_file_size_limit();
    let (waker, events) = mpsc::channel();
    let waker = Waker(waker);
    let is_ending = Arc::new(AtomicBool::new(false));
    let forward_request = {
        let (waker, is_ending) = (waker.clone(), Arc::clone(&is_ending));
        move |event: Event| {
            let is_last = matches!(event, Event::Disconnected | Event::Signal | Event::Request(Request::Finish));
            is_ending.fetch_or(is_last, Relaxed);
            waker.wake(event)
        }
    };
    let forward_signal = forward_request.clone();
    scheduling::request_short_time_slice();
    thread::spawn(move || {
        scheduling::request_short_time_slice();
        let received = std::iter::from_fn(|| protocol::receive(&mut io::stdin().lock()).ok().map(Event::Request));
        received.chain([Event::Disconnected]).all(forward_request)
    });
    thread::spawn(move || termination_signals.wait().is_ok() && forward_signal(Event::Signal));
    // Messages are queued, so that a controller that does not read cannot block the server.
    let (messages, message_queue) = mpsc::channel::<ServerMessage>();
    thread::spawn(move || {
        let mut pipe = fs::File::from(io::stdout().as_fd().try_clone_to_owned()?);
        message_queue.into_iter().try_for_each(|message| protocol::send(&mut pipe, &message))
    });

    match events.recv() {
        Ok(Event::Request(Request::Trace { targets, options })) => {
            Server::new(Context::new(*options, messages, waker), is_ending).run(&targets, &events)
        }
        Ok(Event::Request(Request::Restore { pid })) => {
            scheduling::reset_scheduling_policy();
            let _ = messages.send(match restore::restore_process(Pid::from_raw(pid)) {
                Ok(functions) => ServerMessage::Restored { functions },
                Err(error) => ServerMessage::Failed(error.to_string()),
            });
            events.iter().find(|event| matches!(event, Event::Disconnected));
        }
        _ => {}
    }
}

pub(super) struct Server {
    pub context: Context,
    pub processes: Vec<TracedProcess>,
    /// Children that are not traced, and have been dealt with.
    pub ignored_children: FxHashSet<Pid>,
    pub is_finished: bool,
    /// An event that ends the run has arrived, although the main loop may not have seen it.
    pub is_ending: Arc<AtomicBool>,
    pub waiting: WaitingTasks,
    next_periodic_run: Instant,
    priority: scheduling::PriorityController,
}

impl Server {
    fn new(context: Context, is_ending: Arc<AtomicBool>) -> Self {
        Self {
            priority: scheduling::PriorityController::new(Pid::from_raw(context.options.controller.cast_signed())),
            context,
            processes: Vec::new(),
            ignored_children: FxHashSet::default(),
            is_finished: false,
            is_ending,
            waiting: WaitingTasks::default(),
            next_periodic_run: Instant::now(),
        }
    }

    pub fn find_process(&self, id: ProcessId) -> Option<&TracedProcess> {
        self.processes.iter().find(|traced| traced.id == id)
    }

    pub fn is_traced(&self, pid: Pid) -> bool {
        self.processes.iter().any(|traced| traced.process().pid == pid && traced.is_alive())
    }

    fn run(mut self, targets: &Targets, events: &Receiver<Event>) {
        if let Err(error) = self.start(targets) {
            self.finish(Some(error.to_string()));
        }
        loop {
            let has_handled = self.handle_stopped_threads();
            match events.try_recv() {
                Ok(Event::Disconnected) => break,
                Ok(Event::Signal | Event::Request(Request::Finish)) => self.finish(None),
                Ok(Event::Request(request)) => self.handle_request(request),
                Ok(Event::AgentRequest) => self.handle_agent_requests(),
                Err(_) if has_handled => {}
                Err(_) => {
                    let deadline = self.waiting.get_next_poll().unwrap_or(self.next_periodic_run);
                    ptrace::wait_for_sigchld(deadline.saturating_duration_since(Instant::now()))
                }
            }
            if let Err(error) = self.run_waiting_tasks() {
                self.finish(Some(error.to_string()));
            }
            if Instant::now() >= self.next_periodic_run {
                self.run_periodic_tasks();
                self.next_periodic_run = Instant::now() + PERIODIC_TASK_INTERVAL;
            }
        }
        self.finish(None);
    }

    fn start(&mut self, targets: &Targets) -> Result<(), ServerError> {
        match targets {
            Targets::Running(pids) => {
                let pids = Vec::from_iter(pids.iter().copied().map(Pid::from_raw));
                let is_ending = Arc::clone(&self.is_ending);
                let mut files = self.context.files.clone();
                let attach = |programs: &ProgramWatch| self.attach_all(&pids, programs);
                modules::retry_across_exec(&pids, modules::EXEC_TIMEOUT, &mut files, || is_ending.load(Relaxed), attach)
            }
            &Targets::Starting(pid) => {
                let pid = Pid::from_raw(pid);
                let starting =
                    StartingProcess::seize(pid).map_err(|error| ServerError::from_inject_error(pid, error))?;
                self.context.registry.send_message(ServerMessage::Seized);
                let started = if self.context.is_sample_only() {
                    starting.run_to_exec()
                } else {
                    starting.with_selection(&self.context.options.selection).run_to_entry(true, &mut self.context.files)
                };
                let started = started
                    .map_err(|error| ServerError::from_inject_error(pid, error))?
                    .ok_or(ServerError::NeverStarted)?;
                // A command must not run untraced, unless it has already begun its work.
                self.attach_all(&[pid], &ProgramWatch::default()).inspect_err(|_| {
                    if !started.is_late {
                        _ = kill(pid, Signal::SIGKILL);
                    }
                })?;
                self.report_skipped_initializers(&started);
                Ok(())
            }
        }
    }

    /// Marks the traced functions that may have run in initializers before `started` could be held.
    pub fn report_skipped_initializers(&self, started: &StartedProcess) {
        let pid = started.thread.id();
        let Some(traced) = self.processes.iter().rfind(|traced| traced.process().pid == pid && traced.is_alive())
        else {
            return;
        };
        let functions = traced.instrumenter.find_traced_callees(&started.skipped_initializers);
        if !functions.is_empty() {
            self.context.send_warning(format!(
                "process {pid} has its own malloc, so the agent was loaded only after some initializers; the counts of \
                 {} functions that those can call are marked as inexact",
                functions.len()
            ));
            self.context.registry.send_message(ServerMessage::MissedCalls(Some(functions)));
        }
    }

    /// After an error this may be called again, and then leaves out the processes that it has attached.
    fn attach_all(&mut self, all_pids: &[Pid], programs: &ProgramWatch) -> Result<(), ServerError> {
        let is_pending = |&pid: &Pid| !self.is_traced(pid) && !self.waiting.has_process(pid);
        let pids = &Vec::from_iter(all_pids.iter().copied().filter(is_pending));
        let is_whole_set = pids.len() == all_pids.len();
        // With no pattern that could be mistyped, samples need not wait until the symbols have been read.
        let is_sample_only = self.context.is_sample_only();
        let samples_first = is_sample_only || self.context.options.selection.is_default();
        if samples_first {
            for &pid in pids {
                let _lock = (!is_sample_only).then(|| ProcessLock::take(pid)).transpose()?;
                access::check_access(pid)?;
                self.context.shared_limits.admit_tracer(pid)?;
            }
            self.context.start_sampling(pids)?;
        }
        let mut candidates = Vec::new();
        for &pid in pids.iter().filter(|_| !is_sample_only) {
            match Candidate::examine(pid, &mut self.context) {
                Ok(candidate) => candidates.push(candidate),
                Err(error) => {
                    programs.check_unchanged()?;
                    self.context.fall_back_to_sampling(pid, error)?;
                }
            }
        }
        if is_whole_set {
            check_patterns(&candidates, &self.context)?;
        }
        let needs_functions = is_whole_set
            && candidates.len() == 1
            && !self.context.options.pending
            && self.context.options.follow.is_none();
        if needs_functions
            && candidates[0].selected.functions.iter().all(Vec::is_empty)
            && !self.context.options.selection.is_default()
        {
            return Err(ServerError::NothingToTrace("-x excludes them all".to_owned()));
        }
        programs.check_unchanged()?;
        if !samples_first {
            self.context.start_sampling(pids)?;
        }
        for candidate in candidates {
            self.attach_requested(candidate, needs_functions)?;
        }
        self.complete_start();
        Ok(())
    }

    /// Follows an attach to a process that the user has asked for.
    pub fn complete_start(&mut self) {
        self.attach_existing_children();
        let max_pause =
            self.processes.iter().map(|traced| traced.process().threads.max_pause).max().unwrap_or_default();
        if !self.waiting.has_requested_process(|_| true) {
            self.context.registry.send_message(ServerMessage::Tracing { max_pause });
        }
        self.context.registry.describe_new_functions();
    }

    /// Returns whether any thread had stopped.
    fn handle_stopped_threads(&mut self) -> bool {
        let Some(thread) = ptrace::find_changed_thread() else { return false };
        let mut has_handled = false;
        for traced in &mut self.processes {
            has_handled |= traced.handle_stops();
        }
        // This thread was in an uninterruptible sleep when its stop timed out.
        if !has_handled
            && !self.processes.iter().any(|traced| traced.instrumenter.supervisor.is_active())
            && ptrace::find_changed_thread() == Some(thread)
        {
            drop(Tracee::from_seized(thread));
            has_handled = true;
        }
        has_handled
    }

    fn handle_request(&mut self, request: Request) {
        self.adjust_to_load();
        self.collect_demotions();
        match request {
            Request::SetModes(modes) => self.set_modes(modes),
            Request::PinModes(modes) => self.pin_modes(modes),
            Request::ListCallees(function) => {
                let find_callees = |traced: &TracedProcess| traced.instrumenter.find_callees(function, &self.context);
                let callees = self.processes.iter().flat_map(find_callees).collect();
                self.context.registry.describe_new_functions();
                self.context.registry.send_message(ServerMessage::Callees(callees));
            }
            Request::CaptureStacks => {
                let live = self.processes.iter().filter(|traced| !traced.has_ended);
                let mut captures: Vec<StackCapture> = live.map(|traced| traced.capture_stacks()).collect();
                for image in self.context.sampling.list_untraced() {
                    let modules = modules::list_modules(image.pid).unwrap_or_default().into();
                    captures.push(capture_stacks(image.pid, modules, &image.memory));
                }
                self.context.registry.queue_message(move || {
                    ServerMessage::Stacks(captures.into_iter().map(|symbolize| symbolize()).collect())
                });
            }
            Request::DescribeAllFunctions => {
                let modules = self.processes.iter().flat_map(|traced| traced.process().modules.iter());
                for module in modules.filter(|module| module.is_traceable()) {
                    self.context.registry.register_all_functions(module);
                }
                self.context.registry.describe_new_functions();
            }
            Request::Locate { functions, sites } => self.locate(&functions, sites),
            Request::Release(process) => {
                if let Some(traced) = self.processes.iter_mut().find(|traced| traced.id == process) {
                    traced.is_released = true;
                }
            }
            Request::Trace { .. } | Request::Restore { .. } | Request::Finish => {}
        }
    }

    fn locate(&self, functions: &[FunctionId], sites: Vec<(ProcessId, u32, TargetAddr)>) {
        let registry = &self.context.registry;
        let resolve_site = |(process, site, address)| {
            let module = self.find_process(process).and_then(|traced| traced.find_module(address));
            let in_module = module.map(|module| (registry.get_module(module), module.bias.to_link(address)));
            (process, site, in_module.ok_or(address))
        };
        let sites = sites.into_iter().map(resolve_site).collect();
        registry.describe_new_functions();
        registry.locate(functions, sites);
    }

    fn set_modes(&mut self, modes: Vec<(FunctionId, ProbeMode)>) {
        for &(function, mode) in &modes {
            self.context.probe_states.request_mode(function, mode);
        }
        self.apply_probe_states(None, &Vec::from_iter(modes.iter().map(|&(function, _)| function)));
        self.context.registry.send_message(ServerMessage::ModesSet);
    }

    fn pin_modes(&mut self, modes: Vec<(FunctionId, ProbeMode)>) {
        let functions: Vec<_> = modes.iter().map(|&(function, _)| function).collect();
        let mut unselected = functions.clone();
        unselected.retain(|&function| !self.context.probe_states.is_selected(function));
        if !unselected.is_empty() {
            self.context.registry.send_message(ServerMessage::MissedCalls(Some(unselected)));
        }
        for (function, mode) in modes {
            self.context.probe_states.pin_mode(function, mode);
        }
        self.apply_probe_states(None, &functions);
        self.context.registry.send_message(ServerMessage::ModesPinned);
    }

    /// Applies them to the process `pid`, or to all for `None`.
    pub fn apply_probe_states(&mut self, pid: Option<Pid>, functions: &[FunctionId]) {
        let mut waiting = Vec::new();
        self.update_processes(
            |traced| pid.is_none_or(|pid| traced.process().pid == pid),
            |traced, context| match traced.instrumenter.apply_probe_states(functions, context) {
                Err(InjectError::AllThreadsAsleep(_)) => {
                    waiting.push((traced.process().pid, Arc::clone(&traced.process().memory)));
                    Ok(())
                }
                result => result,
            },
        );
        for (pid, memory) in waiting {
            self.waiting.push(pid, memory, Task::ApplyProbeStates(functions.to_vec()));
        }
        self.context.report_probe_states();
    }

    /// Makes the agents' own demotions part of the probe states, and thus applies them to every process.
    fn collect_demotions(&mut self) {
        let functions: Vec<_> = self
            .processes
            .iter_mut()
            .flat_map(|traced| traced.instrumenter.take_demoted_functions(&self.context))
            .collect();
        if !functions.is_empty() {
            functions.iter().for_each(|&function| self.context.probe_states.record_demotion(function));
            self.apply_probe_states(None, &functions);
        }
    }

    fn report_stops(&self) {
        let durations = take_stop_durations();
        if !durations.is_empty() {
            self.context.registry.send_message(ServerMessage::Stops(durations));
        }
    }

    /// Applies `update` to each live process for which `filter` holds. An error in a process that is not exiting ends
    /// the run, since its numbers would be unreliable.
    pub fn update_processes(
        &mut self,
        filter: impl Fn(&TracedProcess) -> bool,
        mut update: impl FnMut(&mut TracedProcess, &mut Context) -> Result<(), InjectError>,
    ) {
        let mut live = self.processes.iter_mut().filter(|it| !self.is_finished && filter(it) && it.is_alive());
        let error = live.find_map(|traced| {
            let source = update(traced, &mut self.context).err().filter(|_| !traced.process().is_exiting())?;
            let error = ServerError::Inject { pid: traced.process().pid, source };
            if !error.is_all_threads_asleep() {
                return Some(error.to_string());
            }
            self.context.send_warning(format!("some functions were left out: {error}"));
            self.context.registry.send_message(ServerMessage::MissedCalls(None));
            None
        });
        if error.is_some() {
            self.finish(error);
        }
    }

    fn adjust_to_load(&mut self) {
        if self.context.options.max_calls_per_ms.is_some() {
            self.priority.adjust_to_load();
        }
    }

    fn run_periodic_tasks(&mut self) {
        self.adjust_to_load();
        if !self.is_finished {
            self.report_stops();
            self.collect_demotions();
            self.report_abandoned_requests();
            self.scan_children();
            self.update_processes(
                |traced| !traced.instrumenter.deferred_modules.is_empty(),
                TracedProcess::check_deferred_modules,
            );
            if let Err(limit_error) = self.context.shared_limits.check() {
                self.finish(Some(format!("tracing has ended early: {limit_error}")));
            }
        }
        self.detect_ends();
        self.processes.retain(|traced| !traced.is_released || traced.clones.has_unscanned_children());
        if self.context.sampling.has_failed() {
            self.finish(Some("the CPU sampler has crashed; use --sample-rate off, and please report this".to_owned()));
        } else if self.processes.iter().all(|traced| traced.has_ended && !traced.clones.has_unscanned_children())
            && self.context.sampling.list_untraced().is_empty()
            && self.waiting.is_empty()
        {
            self.finish(None);
        }
    }

    fn finish(&mut self, error: Option<String>) {
        if std::mem::replace(&mut self.is_finished, true) {
            return;
        }
        self.waiting = WaitingTasks::default();
        self.processes.iter().for_each(TracedProcess::disable_tracing);
        self.context.sampling.stop();
        for traced in self.processes.iter().filter(|traced| !traced.has_ended) {
            traced.instrumenter.deferred_modules.warn_if_any(traced.process().pid, &self.context);
        }
        self.priority.deprioritize_controller();
        let restore = |traced: &mut TracedProcess| {
            let error = traced.instrumenter.restore().err()?;
            Some(format!(
                "process {0} is unharmed but still patched: {error}; run `attach restore -p {0}`",
                traced.process().pid
            ))
        };
        // Describing functions would take another CPU from the target.
        let paused_jobs = self.context.registry.pause_jobs();
        let errors: Vec<String> = error.into_iter().chain(self.processes.iter_mut().filter_map(restore)).collect();
        drop(paused_jobs);
        self.report_abandoned_requests();
        self.restore_descendants();
        self.priority.restore_defaults();
        self.context.sampling.finish();
        self.report_stops();
        if errors.is_empty() {
            self.context.report_unused_patterns(self.processes.last().map_or(&[], |traced| &traced.process().modules));
        }
        self.context.registry.send_message(if errors.is_empty() {
            ServerMessage::Finished
        } else {
            ServerMessage::Failed(errors.join("\n"))
        });
    }
}

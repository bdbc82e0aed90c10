//! Attaching to a process: loading the agent, patching the selected functions and enabling the probes.

use super::TracedProcess;
use crate::address::{LinkAddr, TargetAddr};
use crate::clock::Clock;
use crate::ids::ProcessId;
use crate::inject::{self, Agent, Buffers, CRuntime, InjectError, Loaded, RemoteThread, Sandbox, Target, field};
use crate::probes::{Journal, ProbeSet};
use crate::process::memory::Memory;
use crate::process::status::Status;
use crate::process::thread_group::{StoppedThreads, ThreadGroup};
use crate::process::{self, Pid};
use crate::protocol::{Options, ProcessInfo, RuleKind, ServerMessage, TracingStart};
use crate::sampler::ProcessImage;
use crate::select::SelectedFunctions;
use crate::server::candidate::Candidate;
use crate::server::context::Context;
use crate::server::error::ServerError;
use crate::server::initial_calls::{self, StackCopies, StackCopy};
use crate::server::instrumenter::{self, Instrumenter};
use crate::server::process_handle::ProcessHandle;
use crate::server::request_listener::RequestListener;
use crate::server::restore;
use crate::server::sampling::describe_process;
use attach_agent::abi::private::{PLAIN_SITES, TracingState};
use attach_agent::abi::shared::MAX_SITES;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use std::io::{self, IoSlice};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

impl TracedProcess {
    /// With `needs_functions`, it is an error if no selected function can be traced.
    pub fn attach(
        mut candidate: Candidate,
        parent: Option<ProcessId>,
        needs_functions: bool,
        context: &mut Context,
    ) -> Result<Self, ServerError> {
        let pid = candidate.pid;
        let selected =
            SelectedFunctions { functions: std::mem::take(&mut candidate.selected.functions), matched: Vec::new() };
        let (mut traced, sandbox) =
            Self::load_agent(candidate, parent, context).map_err(|error| ServerError::from_inject_error(pid, error))?;
        traced.start_tracing(&selected, sandbox, needs_functions, context)?;
        Ok(traced)
    }

    /// Loads and configures the agent, and maps its buffers. Nothing is patched yet.
    fn load_agent(
        candidate: Candidate,
        parent: Option<ProcessId>,
        context: &mut Context,
    ) -> Result<(Self, Sandbox), InjectError> {
        let Candidate { pid, modules, memory, lock, .. } = candidate;
        context.registry.send_message(ServerMessage::Progress("loading the agent".to_owned()));
        let target = Target { pid, memory: &memory, modules: &modules };
        let runtime = CRuntime::find(&modules).expect("a candidate has a C library");
        restore::remove_patches(target, &mut ThreadGroup::new(pid, Arc::clone(&memory)))?;
        let mut sandbox = Sandbox::inspect(pid)?;
        let Loaded { agent, mut thread } = inject::load(target, runtime, &sandbox)?;
        check_clock_access(&mut thread, &agent)?;
        let fault_handlers = instrumenter::list_fault_handlers(&mut thread, &agent)?;
        let buffers = Arc::new(Buffers::install(&mut thread, &agent)?);
        sandbox.record_filters(thread.id());
        drop(thread);
        Sandbox::restrict_agent_before_stop(Some(&sandbox), &agent, target)?;
        let (image, listener) = register_process(pid, parent, &buffers, context)?;
        configure_agent(target, &agent, context)?;
        copy_call_sites(target, &agent, &buffers, 0)?;
        let probes = ProbeSet::new(agent, Journal::read(&memory, &agent)?, context.options.clock.read_ticks());
        let count_only_reason = instrumenter::find_count_only_reason(target, runtime, &agent, &sandbox);
        let process = ProcessHandle::new(image, memory, modules, agent, buffers, context.calibrator);
        Ok((Self::new(Instrumenter::new(process, probes, count_only_reason, fault_handlers), lock, listener), sandbox))
    }

    /// Patches the `selected` functions, and enables all their probes in one stop.
    fn start_tracing(
        &mut self,
        selected: &SelectedFunctions,
        sandbox: Sandbox,
        needs_functions: bool,
        context: &mut Context,
    ) -> Result<(), ServerError> {
        let instrumenter = &mut self.instrumenter;
        let ProcessHandle { pid, agent, .. } = instrumenter.process;
        let modules = Arc::clone(&instrumenter.process.modules);
        let memory = Arc::clone(&instrumenter.process.memory);
        let target = Target { pid, memory: &memory, modules: &modules };
        let to_server_error = |error: InjectError| ServerError::from_inject_error(pid, error);

        context.registry.send_message(ServerMessage::Progress("planning patches".to_owned()));
        instrumenter.publish_safe_callers(context).map_err(to_server_error)?;
        if context.options.selection.is_default() {
            instrumenter.deferred_modules.insert_uninitialized(&mut instrumenter.process).map_err(to_server_error)?;
        }
        let (ready, functions): (Vec<_>, Vec<_>) = (modules.iter().cloned().zip(selected.functions.iter().cloned()))
            .filter(|(module, _)| !instrumenter.deferred_modules.contains(module))
            .unzip();
        let outcome = instrumenter.add_modules(&ready, &functions, context).map_err(to_server_error)?;
        if let Some(limit_error) = outcome.limit_error {
            return Err(limit_error.into());
        }
        if needs_functions
            && instrumenter.deferred_modules.is_empty()
            && let Some(reason) = outcome.into_reason_if_all_skipped()
        {
            return Err(ServerError::NothingToTrace(reason));
        }

        context.registry.send_message(ServerMessage::Progress("patching".to_owned()));
        let sandbox = sandbox.refresh(pid).map_err(to_server_error)?;
        let mut stale_locals = agent.list_used_locals(&memory).map_err(|error| to_server_error(error.into()))?;
        let options = context.options.clone();
        let mut stacks = StackCopies::default();
        let mut start_ticks = 0;
        let mut enable = |stopped: &mut StoppedThreads, limit| {
            while let Some(index) = stale_locals.pop() {
                agent.clear_used_local(&memory, index)?;
                if stopped.elapsed() > limit {
                    return Ok(false);
                }
            }
            stopped.threads.iter_mut().try_for_each(|thread| agent.reset_thread(&memory, thread))?;
            sandbox.restrict_agent_system_calls(
                &agent,
                target,
                &stopped.threads,
                stopped.get_sleepers().iter().len() > 0,
            )?;
            stacks = StackCopies::take(stopped, target);
            start_ticks = enable_tracing(&agent, &memory, &options)?;
            Ok(true)
        };
        instrumenter.commit(context, Some(&mut enable)).map_err(to_server_error)?;
        self.report_start(start_ticks, stacks.into_copies(target), context);

        // Libraries may have been loaded or unloaded before the loader's hook was enabled.
        match self.libraries.update(&mut self.instrumenter, None, context) {
            Err(error) if !self.process().is_exiting() => Err(to_server_error(error)),
            _ => Ok(()),
        }
    }

    /// Tells the controller that the probes have been enabled since `ticks`, and which calls `stacks` were in.
    pub(super) fn report_start<'a>(
        &self,
        ticks: u64,
        stacks: impl IntoIterator<Item = StackCopy<'a>>,
        context: &Context,
    ) {
        let Instrumenter { process, probes, .. } = &self.instrumenter;
        let runtime = CRuntime::find(&process.modules).expect("a traced process has a C library");
        let is_traced = |function| probes.get(function).is_some_and(|probe| probe.function.is_some());
        let is_traced = (!context.options.selection.is_default()).then_some(&is_traced as &dyn Fn(_) -> _);
        let start = TracingStart {
            ticks,
            running: initial_calls::find_running_calls(
                stacks,
                process.as_target(),
                runtime,
                &context.registry,
                is_traced,
            ),
            signal_restorers: context.registry.list_signal_restorers(runtime),
            snapshot_address: process.agent.get_symbol_address("attach_counter_snapshot"),
        };
        context.registry.send_message(ServerMessage::ProbesEnabled(self.id, start));
    }
}

/// Returns the timestamp from which calls are recorded.
pub(super) fn enable_tracing(agent: &Agent, memory: &Memory, options: &Options) -> io::Result<u64> {
    let ticks = options.clock.read_ticks();
    let state = if options.clock == Clock::Tsc { TracingState::Enabled } else { TracingState::EnabledSlowPath };
    agent.set_tracing_state(memory, state)?;
    agent.write(memory, field!(persistent.settings.follows_forks), options.follow.is_some().into())?;
    Ok(ticks)
}

/// Assigns the process its id, passes its `buffers` to the controller, and starts to listen for its requests.
pub(super) fn register_process(
    pid: Pid,
    parent: Option<ProcessId>,
    buffers: &Arc<Buffers>,
    context: &mut Context,
) -> io::Result<(Arc<ProcessImage>, RequestListener)> {
    let status = Status::read(pid)?;
    let image = context.sampling.table.register(pid, parent)?;
    // The process may have been renamed since it was first sampled.
    let command = process::read_command_line(pid);
    let info = ProcessInfo { name: status.name().to_owned(), command, ..describe_process(&image) };
    let descriptors = [buffers.file().as_raw_fd()];
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
    let socket = io::stdin().as_raw_fd();
    sendmsg::<()>(socket, &[IoSlice::new(&[0])], &[ControlMessage::ScmRights(&descriptors)], flags, None)?;
    context.registry.send_message(ServerMessage::Process(image.id, info));
    buffers.control.process_id.store(status.get_namespace_id(), Relaxed);
    Ok((image, RequestListener::start(buffers, &context.waker)))
}

fn check_clock_access(thread: &mut RemoteThread, agent: &Agent) -> Result<(), InjectError> {
    let result = agent.get_field_address(field!(persistent.scratch));
    thread.run_system_call("prctl", libc::SYS_prctl, [libc::PR_GET_TSC as u64, result.0, 0, 0, 0, 0])?;
    match thread.target.memory.read_u64(result)? as i32 {
        libc::PR_TSC_SIGSEGV => Err(InjectError::ClockForbidden),
        _ => Ok(()),
    }
}

/// Writes the settings that depend on the options of this run.
pub(super) fn configure_agent(target: Target, agent: &Agent, context: &Context) -> Result<(), InjectError> {
    let options = &context.options;
    let write = |offset, value| agent.write(target.memory, offset, value);
    let vdso = target.modules.iter().find(|module| module.is_vdso);
    let clock_function = match options.clock {
        Clock::Tsc => TargetAddr(0),
        Clock::Monotonic => {
            vdso.and_then(|vdso| vdso.find_exported_address("__vdso_clock_gettime")).ok_or(InjectError::NoClock)?
        }
    };
    write(field!(persistent.settings.clock_function), clock_function.0)?;
    write(field!(persistent.settings.ticks_per_millisecond), context.calibrator.ticks_per_second() / 1000)?;
    write(field!(persistent.settings.calls_per_millisecond), options.max_calls_per_ms.unwrap_or(0))?;
    write(field!(persistent.settings.cpu_count), process::count_allowed_cpus(target.pid) as u64)?;
    let needs_root = options.rules.iter().any(|rule| rule.kind == RuleKind::Root);
    write(field!(persistent.settings.needs_root), needs_root.into())?;
    if options.reads_counters {
        write(field!(run.direct.sources), options.direct_counters.sources)?;
        // Reading the agent's code maps its pages, so that their faults are not counted in any call.
        let image = agent.bias.to_target(LinkAddr(0));
        target.memory.read_up_to(image, (agent.get_field_address(0) - image) as usize);
    }
    let loader_state = CRuntime::find(target.modules).and_then(|runtime| runtime.find_loader_state());
    Ok(write(field!(persistent.settings.loader_state), loader_state.unwrap_or_default().0)?)
}

/// Copies the call sites of earlier runs or of the parent into `buffers`, each combined with `flag`.
pub(super) fn copy_call_sites(target: Target, agent: &Agent, buffers: &Buffers, flag: u64) -> Result<(), InjectError> {
    let tables = [(field!(persistent.sites_used), 1), (field!(persistent.capture_sites_used), PLAIN_SITES)];
    for (count_field, first_site) in tables {
        let count = (agent.read(target.memory, count_field)? as u32 as usize).min(MAX_SITES - first_site);
        let sites =
            target.memory.read(agent.get_field_address(field!(persistent.sites) + 8 * first_site), 8 * count)?;
        for (copy, &site) in buffers.sites[first_site..].iter().zip(sites.as_chunks::<8>().0) {
            if site != [0; 8] {
                copy.store(u64::from_le_bytes(site) | flag, Relaxed);
            }
        }
    }
    Ok(())
}

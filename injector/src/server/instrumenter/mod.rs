//! Instrumenting a process: probes for the selected functions, and hooks for the agent.

mod callers;
mod faults;
mod go;
mod markers;
mod readers;
mod rules;

pub use callers::find_count_only_reason;
pub use faults::list_fault_handlers;

use super::context::Context;
use super::initializers::{DeferredModules, find_initializer_runner};
use super::memory_limit::{MemoryLimitError, check_memory_for_patches};
use super::process_handle::ProcessHandle;
use super::supervisor::Supervisor;
use crate::address::TargetAddr;
use crate::arch::PlanOptions;
use crate::elf::FunctionIndex;
use crate::ids::{FunctionId, ProbeMode};
use crate::inject::{CRuntime, InjectError, field};
use crate::modules::MappedModule;
use crate::probes::{FinalAction, InstallAccess, PlannedProbe, ProbeRequest, hooks};
use crate::probes::{PatchFailure, ProbeSet, SharedProbeSet};
use crate::process::maps;
use crate::process::thread_group::StoppedThreads;
use crate::protocol::InstrumentationStatus;
use attach_agent::abi::record::MAX_FUNCTIONS;
use rayon::prelude::*;
use readers::find_definitions;
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;

const FUNCTIONS_PER_JOB: usize = 512;

/// The result of instrumenting a set of functions.
#[derive(Default)]
pub struct InstrumentationOutcome {
    traced_count: usize,
    first_skipped: Option<String>,
    pub limit_error: Option<MemoryLimitError>,
}

impl InstrumentationOutcome {
    pub fn into_reason_if_all_skipped(self) -> Option<String> {
        (self.traced_count == 0).then(|| self.first_skipped.unwrap_or_else(|| "-x excludes them all".to_owned()))
    }
}

/// Decides which probes and hooks one process gets, and applies them.
pub struct Instrumenter {
    pub process: ProcessHandle,
    pub probes: SharedProbeSet,
    pub supervisor: Supervisor,
    pub deferred_modules: DeferredModules,
    /// Why no return address in this process may be redirected.
    count_only_reason: Option<&'static str>,
    fault_handlers: Vec<TargetAddr>,
    has_hooked_readers: bool,
}

impl Instrumenter {
    pub fn new(
        process: ProcessHandle,
        probes: ProbeSet,
        count_only_reason: Option<&'static str>,
        fault_handlers: Vec<TargetAddr>,
    ) -> Self {
        Self {
            process,
            probes: probes.into(),
            supervisor: Supervisor::default(),
            deferred_modules: DeferredModules::default(),
            count_only_reason,
            fault_handlers,
            has_hooked_readers: false,
        }
    }

    /// For a forked `child` that has the same patches.
    pub fn clone_for_child(&self, child: ProcessHandle) -> Self {
        Self {
            process: child,
            probes: self.probes.clone(),
            supervisor: Supervisor::default(),
            deferred_modules: self.deferred_modules.clone(),
            fault_handlers: self.fault_handlers.clone(),
            ..*self
        }
    }

    /// For a `module` that has been unloaded.
    pub fn remove_module(&mut self, module: &MappedModule) {
        self.probes.remove_range(&module.range);
        self.deferred_modules.remove(module);
        self.fault_handlers.retain(|handler| !module.range.contains(handler));
    }

    /// Instruments newly loaded `modules`. `selected` has the same order.
    pub fn add_modules(
        &mut self,
        modules: &[MappedModule],
        selected: &[Vec<FunctionIndex>],
        context: &mut Context,
    ) -> Result<InstrumentationOutcome, InjectError> {
        let all = Arc::clone(&self.process.modules);
        let Some(runtime) = CRuntime::find(&all) else { return Ok(InstrumentationOutcome::default()) };
        let markers = self.add_markers(modules, context)?;
        let follows = context.options.follow.is_some();
        let has_pointer_guard = self.process.read_field(field!(persistent.settings.pointer_guard_kind))? != 0;
        let traceable = || modules.par_iter().zip(selected).filter(|(module, _)| module.is_traceable());
        let hooks = traceable().flat_map_iter(|(module, selected)| {
            if !selected.is_empty() {
                module.elf.get_planner();
            }
            let hooks = hooks::list_hooks(module, runtime, !selected.is_empty(), follows, has_pointer_guard);
            hooks.into_iter().map(|(index, hook)| ProbeRequest { hook: Some(hook), ..ProbeRequest::new(module, index) })
        });
        self.add_hooks(&hooks.collect::<Vec<_>>())?;
        if follows {
            let options = self.plan_options();
            let mut hooks: Vec<_> =
                traceable().flat_map_iter(|(module, _)| hooks::plan_exec_hooks(module, options)).collect();
            let mut addresses = FxHashSet::default();
            hooks.retain(|hook| self.probes.get(hook.address).is_none() && addresses.insert(hook.address));
            self.install_hooks(&hooks)?;
        }
        let has_loader = runtime.loader.is_some_and(|loader| modules.iter().any(|it| it.is_same_mapping(loader)));
        if has_loader && context.options.selection.is_default() {
            // Threads then report the end of their initializers. The wrapper's frame needs unwind tables.
            let runner = find_initializer_runner(runtime).filter(|_| self.process.agent.unwinders_know_stubs);
            let request = runner
                .map(|(module, index)| ProbeRequest { runs_initializers: true, ..ProbeRequest::new(module, index) });
            self.add_hooks(request.as_slice())?;
        }
        let requests = traceable()
            .flat_map_iter(|(module, selected)| selected.iter().map(|&index| ProbeRequest::new(module, index)));
        let options = PlanOptions { recognized_only: context.options.selection.is_default(), ..self.plan_options() };
        let mut outcome = self.trace_with_options(&requests.collect::<Vec<_>>(), options, context)?;
        outcome.traced_count += markers;
        self.apply_rules(modules, context)?;
        context.report_probe_states();
        Ok(outcome)
    }

    /// Applies the states of `functions` wherever they are mapped. A pin also instruments a function that was not
    /// selected.
    pub fn apply_probe_states(&mut self, functions: &[FunctionId], context: &mut Context) -> Result<(), InjectError> {
        let modules = Arc::clone(&self.process.modules);
        let mut requests = Vec::new();
        for &function in functions {
            let mode = context.probe_states.get_requested_mode(function);
            let is_pinned = context.probe_states.is_pinned(function);
            for request in find_mapped_copies(function, &modules, context) {
                match self.probes.get_mut(request.address()).filter(|probe| probe.function.is_some()) {
                    Some(probe) => probe.set_mode(mode, is_pinned),
                    None if is_pinned
                        && mode == ProbeMode::Timed
                        && !context.options.selection.excludes(request.module, request.index) =>
                    {
                        requests.push(request)
                    }
                    None => {}
                }
            }
        }
        self.trace(&requests, context)?;
        self.commit(context, None)
    }

    /// Returns the functions that the agent's rate limit has switched to counting since the last call. Their states
    /// must be applied next.
    pub fn take_demoted_functions(&mut self, context: &Context) -> Vec<FunctionId> {
        // Pairs with the agent's store, which follows its update of the bitmap.
        if self.process.buffers.control.has_demotions.swap(0, Acquire) == 0 {
            return Vec::new();
        }
        let indices = self.process.buffers.demoted_functions.drain_below(context.registry.get_function_count());
        let functions: Vec<_> = indices.map(|index| FunctionId(index as u32)).collect();
        for request in
            functions.iter().flat_map(|&function| find_mapped_copies(function, &self.process.modules, context))
        {
            self.probes.record_demotion(request.address());
        }
        functions
    }

    /// The functions that `function` calls directly, in its own module and in others.
    pub fn find_callees(&self, function: FunctionId, context: &Context) -> Vec<FunctionId> {
        let Some((known, index)) = context.registry.look_up(function) else { return Vec::new() };
        let callees = known.elf.get_planner().find_callees(index);
        let imported = callees.imported.iter().filter_map(|name| find_definitions(&self.process.modules, name).next());
        let imported: Vec<_> =
            imported.map(|(module, index)| (context.registry.get_module(module).id, index)).collect();
        let local = callees.local.iter().map(|&index| (known.id, index));
        local.chain(imported).map(|(module, index)| context.registry.get_function_id(module, index)).collect()
    }

    /// The traced functions that are at `roots`, or that those reach by direct calls within their modules.
    pub fn find_traced_callees(&self, roots: &[TargetAddr]) -> Vec<FunctionId> {
        let mut functions = Vec::new();
        for module in self.process.modules.iter() {
            let own_roots = roots.iter().filter(|&&root| module.has_code_at(root));
            let indices =
                own_roots.filter_map(|&root| Some(module.elf.find_function(module.bias.to_link(root))?.index));
            let indices = Vec::from_iter(indices);
            let has_probes =
                || self.probes.iter().any(|(address, it)| it.function.is_some() && module.has_code_at(address));
            if !indices.is_empty() && has_probes() {
                let reached = module.elf.get_planner().find_reachable_functions(&indices).into_iter();
                functions.extend(
                    reached.filter_map(|index| self.probes.get(ProbeRequest::new(module, index).address())?.function),
                );
            }
        }
        functions
    }

    /// For functions that the user has named.
    fn trace(
        &mut self,
        requests: &[ProbeRequest],
        context: &mut Context,
    ) -> Result<InstrumentationOutcome, InjectError> {
        self.trace_with_options(requests, self.plan_options(), context)
    }

    fn trace_with_options(
        &mut self,
        requests: &[ProbeRequest],
        options: PlanOptions,
        context: &mut Context,
    ) -> Result<InstrumentationOutcome, InjectError> {
        let mut results = plan_probes(requests, PlanOptions { breakpoints: context.options.breakpoints, ..options });
        self.prepare_go(requests, &mut results, context)?;
        self.hook_return_address_readers(requests, &mut results, context)?;
        let is_new = |planned: &PlannedProbe| self.probes.get(planned.address).is_none();
        let mut results_by_request: Vec<Result<Option<String>, String>> = Vec::with_capacity(requests.len());
        let mut new = Vec::new();
        let mut new_indices = Vec::new();
        for (index, result) in results.into_iter().enumerate() {
            results_by_request.push(result.as_ref().map(|planned| planned.count_only.clone()).map_err(Clone::clone));
            if let Some(planned) = result.ok().filter(is_new) {
                new.push(planned);
                new_indices.push(index);
            }
        }
        let limit_error = check_memory_for_patches(self.process.pid, &new).err();
        let installed = match &limit_error {
            None => self.install(&new)?,
            Some(limit_error) => vec![Err(limit_error.to_string()); new.len()],
        };
        for (index, installed) in new_indices.into_iter().zip(installed) {
            results_by_request[index] = installed.and(std::mem::replace(&mut results_by_request[index], Ok(None)));
        }
        let mut outcome = InstrumentationOutcome { limit_error, ..InstrumentationOutcome::default() };
        for (request, result) in requests.iter().zip(results_by_request) {
            let (function, status) = self.assign_function(request, result, context);
            match &status {
                InstrumentationStatus::Skipped(reason) => {
                    let name =
                        || request.module.elf.functions().get(request.index).get_display_name(&request.module.name);
                    outcome.first_skipped.get_or_insert_with(|| format!("{}: {reason}", name()));
                }
                _ => outcome.traced_count += 1,
            }
            context.probe_states.set_status(function, status);
        }
        if !requests.is_empty() {
            self.hook_fault_handlers(context)?;
        }
        Ok(outcome)
    }

    /// `result` says why the function is skipped, or else why it can only be counted.
    fn assign_function(
        &mut self,
        request: &ProbeRequest,
        result: Result<Option<String>, String>,
        context: &mut Context,
    ) -> (FunctionId, InstrumentationStatus) {
        let module = context.registry.get_module(request.module).id;
        let function = context.registry.get_function_id(module, request.index);
        let status = match (result, self.probes.get_mut(request.address())) {
            _ if function.0 >= MAX_FUNCTIONS => {
                InstrumentationStatus::Skipped(format!("a run is limited to {MAX_FUNCTIONS} functions"))
            }
            (Err(reason), _) => InstrumentationStatus::Skipped(reason),
            (Ok(_), None) => unreachable!("it was installed"),
            (Ok(count_only), Some(probe)) => {
                let count_only = count_only.or(self.count_only_reason.filter(|_| !probe.is_go).map(str::to_owned));
                probe.function = Some(function);
                probe.set_mode(
                    context.probe_states.get_requested_mode(function),
                    context.probe_states.is_pinned(function),
                );
                probe.is_count_only |= count_only.is_some();
                count_only.map_or(InstrumentationStatus::Timed, InstrumentationStatus::Counted)
            }
        };
        (function, status)
    }

    /// A hook that cannot be patched is omitted, which costs accuracy only in rare cases.
    fn add_hooks(&mut self, requests: &[ProbeRequest]) -> Result<(), InjectError> {
        self.install_hooks(&plan_probes(requests, self.plan_options()).into_iter().flatten().collect::<Vec<_>>())
    }

    fn install_hooks(&mut self, planned: &[PlannedProbe]) -> Result<(), InjectError> {
        self.install(planned)?;
        for planned in planned {
            if let Some(probe) = self.probes.get_mut(planned.address) {
                probe.is_hook = true;
            }
        }
        Ok(())
    }

    fn plan_options(&self) -> PlanOptions {
        PlanOptions { shadow_stack: self.count_only_reason == Some(callers::SHADOW_STACK), ..PlanOptions::default() }
    }

    fn install(&mut self, planned: &[PlannedProbe]) -> Result<Vec<Result<(), String>>, InjectError> {
        let (target, threads) = self.process.split();
        let results = self.probes.add(planned, &mut InstallAccess { target, threads })?;
        self.probes.publish_trampolines(planned, &mut self.process.image.lock_injected_code().trampolines);
        Ok(results)
    }

    /// With `enable`, which starts the tracing, it is an error if a sleeping thread prevents all patches.
    pub fn commit(&mut self, context: &mut Context, enable: Option<FinalAction>) -> Result<(), InjectError> {
        self.remove_unmapped_copies()?;
        if !self.supervisor.is_active() && self.probes.needs_breakpoints() {
            self.supervisor.start(&mut self.process, &self.probes, true)?;
        }
        let is_starting = enable.is_some();
        let failures = self.probes.commit(&mut self.process.threads, &self.process.memory, enable)?;
        let is_unguarded = |failure: &PatchFailure| matches!(failure, PatchFailure::UnguardedSleeper(_));
        if is_starting && let Some(failure) = failures.iter().map(|&(_, failure)| failure).find(is_unguarded) {
            return Err(std::io::Error::other(failure).into());
        }
        self.warn_of_blocked_markers(&failures, context);
        for (address, failure) in failures {
            if let Some(function) = self.probes.get(address).and_then(|probe| probe.function) {
                context.probe_states.set_status(function, InstrumentationStatus::Skipped(failure.to_string()));
            }
        }
        context.report_probe_states();
        Ok(())
    }

    /// No hook reports that V8 has unmapped a copy of its builtins, and other code may be mapped at its address.
    fn remove_unmapped_copies(&mut self) -> Result<(), InjectError> {
        if !self.process.modules.iter().any(|module| module.is_copy) {
            return Ok(());
        }
        let mappings = maps::read(self.process.pid)?;
        let is_mapped = |module: &MappedModule| {
            maps::find_containing(&mappings, module.range.start).is_some_and(|mapping| mapping.inode == module.inode)
        };
        let (kept, unmapped): (Vec<_>, Vec<_>) =
            self.process.modules.iter().cloned().partition(|module| !module.is_copy || is_mapped(module));
        unmapped.iter().for_each(|copy| self.probes.remove_range(&copy.range));
        self.process.modules = kept.into();
        Ok(())
    }

    /// Restores every patched byte, and releases the threads.
    pub fn restore(&mut self) -> Result<(), InjectError> {
        let (target, threads) = self.process.split();
        let mut finished = FxHashSet::default();
        let mut restore_stacks = |stopped: &mut StoppedThreads, limit| {
            Ok(readers::restore_return_addresses(stopped, limit, &mut finished, target))
        };
        let unpatched = if target.memory.is_destroyed() {
            Ok(Vec::new())
        } else {
            self.probes.abandon_all();
            let has_hooked_readers = std::mem::take(&mut self.has_hooked_readers);
            self.probes.commit(threads, target.memory, has_hooked_readers.then_some(&mut restore_stacks))
        };
        let revoked = self.supervisor.revoke_counter_pages(&mut self.process, &self.probes);
        self.supervisor.stop(&self.process, &self.probes);
        unpatched.and(revoked).or_else(|error| if self.process.is_exiting() { Ok(()) } else { Err(error) })
    }
}

fn plan_probes(requests: &[ProbeRequest], options: PlanOptions) -> Vec<Result<PlannedProbe, String>> {
    requests.par_iter().with_min_len(FUNCTIONS_PER_JOB).map(|request| request.plan(options)).collect()
}

/// A request for each mapping of `function`: a library can be mapped more than once.
fn find_mapped_copies<'a>(
    function: FunctionId,
    modules: &'a [MappedModule],
    context: &Context,
) -> impl Iterator<Item = ProbeRequest<'a>> + use<'a> {
    let requests = context.registry.look_up(function).into_iter().flat_map(move |(known, index)| {
        let mapped = modules.iter().filter(move |module| Arc::ptr_eq(&module.elf, &known.elf));
        mapped.map(move |module| ProbeRequest::new(module, index))
    });
    requests.filter(|request| request.module.has_code_at(request.address()))
}

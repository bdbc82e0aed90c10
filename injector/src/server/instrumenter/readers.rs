//! A function that reads its return address must see the true one, even when a timed function tail-calls it.
//!
//! A caller that is known to make such a tail call is only counted. For tail calls through pointers, the readers
//! are hooked instead, and end the caller's timing there.

use super::Instrumenter;
use crate::elf::FunctionIndex;
use crate::inject::{CRuntime, InjectError, Target};
use crate::modules::MappedModule;
use crate::probes::{PlannedProbe, ProbeRequest};
use crate::process::Pid;
use crate::process::thread_group::StoppedThreads;
use crate::server::context::Context;
use crate::unwind::{DwarfRegisters, StackMemory, Unwinder, UnwoundFrame};
use attach_agent::abi::private::Hook;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::time::Duration;

/// The functions of the C library whose behavior depends on their return address.
const C_LIBRARY_READERS: [&str; 5] = ["dlopen", "dlmopen", "dlsym", "dlvsym", "dl_iterate_phdr"];
/// Libraries with more code than this are searched only if a traced function leads into them.
const MAX_ALWAYS_SEARCHED_BYTES: u64 = 1 << 20;

pub fn find_definitions<'a>(
    modules: &'a [MappedModule],
    name: &str,
) -> impl Iterator<Item = (&'a MappedModule, FunctionIndex)> {
    modules.iter().filter(|module| module.is_traceable() && !module.is_copy).filter_map(move |module| {
        let symbol = module.elf.find_exported_symbol(name).filter(|symbol| !symbol.is_ifunc)?;
        Some((module, module.elf.find_function(symbol.address)?.index))
    })
}

impl Instrumenter {
    pub(super) fn hook_return_address_readers(
        &mut self,
        requests: &[ProbeRequest],
        results: &mut [Result<PlannedProbe, String>],
        context: &mut Context,
    ) -> Result<(), InjectError> {
        let modules = Arc::clone(&self.process.modules);
        let options = self.plan_options();
        let timed = || {
            requests.iter().zip(&*results).filter_map(|(request, result)| {
                Some((request, result.as_ref().ok().filter(|planned| planned.count_only.is_none())?))
            })
        };
        let imports: FxHashSet<&Arc<str>> =
            timed().flat_map(|(_, planned)| &planned.plan.imported_tail_calls).collect();
        let callees = imports.par_iter().flat_map_iter(|&name| {
            let plan = move |(module, index): (&'_ MappedModule, _)| {
                Some((Arc::clone(name), module.bias, module.elf.get_planner().plan_function(index, options).ok()?))
            };
            find_definitions(&modules, name).filter_map(plan)
        });
        let callees: Vec<_> = callees.collect();
        let readers: FxHashSet<&str> =
            callees.iter().filter(|(.., plan)| plan.reads_return_address).map(|(name, ..)| &**name).collect();
        let forwarding =
            callees.iter().filter(|(.., plan)| plan.has_indirect_tail_jump || !plan.imported_tail_calls.is_empty());
        let indirect_jumpers =
            timed().filter(|(_, planned)| planned.plan.has_indirect_tail_jump).map(|(request, _)| request.module.bias);
        let reachable_modules: FxHashSet<_> = indirect_jumpers.chain(forwarding.map(|&(_, bias, _)| bias)).collect();
        for planned in results.iter_mut().flatten() {
            if let Some(name) = planned.plan.imported_tail_calls.iter().find(|name| readers.contains(&***name)) {
                planned
                    .count_only
                    .get_or_insert_with(|| format!("it tail-calls {name}, which reads its return address"));
            }
        }
        let Some(runtime) = CRuntime::find(&modules).filter(|_| !reachable_modules.is_empty()) else { return Ok(()) };
        let is_runtime = |module: &MappedModule| {
            runtime.loader.is_some_and(|loader| [loader.bias, runtime.library.bias].contains(&module.bias))
        };
        let is_small = |module: &MappedModule| {
            module.executable_ranges.iter().map(|range| range.end - range.start).sum::<u64>()
                <= MAX_ALWAYS_SEARCHED_BYTES
        };
        let searched = modules.iter().filter(|module| module.is_traceable() && !module.is_copy && !is_runtime(module));
        let searched = searched.filter(|module| !self.deferred_modules.contains(module));
        let searched = searched
            .filter(|module| module.is_executable || reachable_modules.contains(&module.bias) || is_small(module));
        let searched: Vec<_> = searched.map(|module| (module, context.registry.get_module(module))).collect();
        let found = searched
            .par_iter()
            .flat_map_iter(|(module, known)| known.return_address_readers().iter().map(|&index| (*module, index)));
        let named = C_LIBRARY_READERS.iter().flat_map(|name| find_definitions(&modules, name));
        let all = found.collect::<Vec<_>>().into_iter().chain(named);
        let all = all
            .map(|(module, index)| ProbeRequest { hook: Some(Hook::RevealCaller), ..ProbeRequest::new(module, index) });
        let unhooked: Vec<ProbeRequest> =
            all.filter(|request| self.probes.get(request.address()).is_none_or(|probe| !probe.is_hook)).collect();
        self.has_hooked_readers = true;
        self.add_hooks(&unhooked)
    }
}

/// Before the readers' hooks are removed, restores the true return addresses of blocked threads' calls, which may still
/// end in such a tail call. Running threads are not changed, since a probe may have read the word already.
///
/// Returns false at `limit`. `finished` has the threads that earlier stops have handled.
pub(super) fn restore_return_addresses(
    stopped: &mut StoppedThreads,
    limit: Duration,
    finished: &mut FxHashSet<Pid>,
    target: Target,
) -> bool {
    let mut unwinder = Unwinder::new(target.modules);
    // Of the agent's frames, only a stub keeps its return address off the stack.
    let is_stub = |frame: &UnwoundFrame| {
        frame.module.is_some_and(|index| target.modules[index].is_agent)
            && frame.return_slot.is_none()
            && !frame.interrupted_by_signal
    };
    let mut restore = |registers| {
        let walk = unwinder.walk_guessing_registers(registers, &mut StackMemory::new(target.memory));
        // Guessed frames, as in musl, suffice: a stub's address is always equivalent to its return address.
        for [stub, caller] in walk.frames.array_windows() {
            if let Some(slot) = stub.pc_slot.filter(|_| is_stub(stub)) {
                let _ = target.memory.write_u64(slot, caller.pc.0);
            }
        }
    };
    let registers = stopped.threads.iter_mut().filter(|thread| finished.insert(thread.id()));
    let registers = registers.filter_map(|thread| thread.get_registers().ok()).filter(|it| it.will_restart());
    registers.for_each(|registers| restore(DwarfRegisters::from(&registers)));
    for sleeper in stopped.get_sleepers().list_with_stubs().filter(|sleeper| finished.insert(sleeper.id)) {
        restore(DwarfRegisters::from_pc_and_sp(sleeper.state.pc, sleeper.state.sp));
        if stopped.elapsed() > limit {
            return false;
        }
    }
    true
}

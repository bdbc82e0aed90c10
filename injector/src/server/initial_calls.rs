//! The calls that are in progress when the probes are enabled. They become the roots of the call tree.

use super::registry::Registry;
use crate::address::{PAGE_BYTES, TargetAddr};
use crate::inject::{CRuntime, Target};
use crate::process::Pid;
use crate::process::maps::{self, Mapping};
use crate::process::status::Status;
use crate::process::thread_group::{Sleeper, Sleepers, StoppedThreads};
use crate::process::tracee::Tracee;
use crate::protocol::RunningCall;
use crate::unwind::{DwarfRegisters, FoundBy, StackMemory, Unwinder, UnwoundFrame, Walk, WalkEnd};

/// The number of stack bytes that are copied during the stop. Outer frames rarely change before they are read.
const COPIED_BYTES: u64 = 16 * 1024;
const MAX_CALLS: usize = 512;

impl RunningCall {
    /// A call has returned once its return address is overwritten.
    pub fn has_returned(&self, stack: &mut StackMemory) -> bool {
        stack.read_u64(self.return_slot).is_some_and(|word| word != self.return_address.0)
    }
}

pub struct StackCopy<'a> {
    thread: Pid,
    registers: DwarfRegisters,
    memory: StackMemory<'a>,
    /// Only its program counter and stack pointer are known.
    is_asleep: bool,
}

impl StackCopy<'_> {
    pub fn get_thread(&self) -> Pid {
        self.thread
    }

    pub fn walk(&mut self, unwinder: &mut Unwinder) -> Walk {
        if !self.is_asleep {
            return unwinder.walk(self.registers, &mut self.memory);
        }
        let mut walk = unwinder.walk_guessing_registers(self.registers, &mut self.memory);
        // A frame pointer that was inferred for a frame with tables is right if the tables lead on to the end.
        if walk.end == WalkEnd::Outermost {
            for index in 1..walk.frames.len() {
                if walk.frames[index].found_by == FoundBy::FramePointer && walk.frames[index - 1].function.is_some() {
                    walk.frames[index].found_by = FoundBy::Tables;
                }
            }
        }
        walk
    }
}

/// The stacks of all threads, as of the last stop of a series.
#[derive(Default)]
pub struct StackCopies<'a> {
    stopped: Vec<StackCopy<'a>>,
    sleepers: Sleepers,
}

impl<'a> StackCopies<'a> {
    pub fn take(stopped: &mut StoppedThreads, target: Target<'a>) -> Self {
        let mut threads = std::mem::take(&mut stopped.threads);
        let copies = copy_stacks(&mut threads, target, stopped.get_mappings());
        stopped.threads = threads;
        Self { stopped: copies, sleepers: stopped.take_sleepers() }
    }

    /// Takes time for each thread, so it must follow the stop.
    pub fn into_copies(self, target: Target<'a>) -> impl Iterator<Item = StackCopy<'a>> {
        self.stopped.into_iter().chain(self.sleepers.into_values().map(move |Sleeper { id, state, stack, .. }| {
            let mut memory = StackMemory::new(target.memory);
            memory.insert(state.sp.align_down(PAGE_BYTES), &stack);
            let registers = DwarfRegisters::from_pc_and_sp(state.pc, state.sp);
            StackCopy { thread: id, registers, memory, is_asleep: true }
        }))
    }
}

pub fn copy_stacks<'a>(threads: &mut [Tracee], target: Target<'a>, mappings: &[Mapping]) -> Vec<StackCopy<'a>> {
    let copy = |thread: &mut Tracee| {
        let registers = thread.get_registers().ok()?;
        let start = registers.sp();
        let mut memory = StackMemory::new(target.memory);
        memory.copy(
            start,
            maps::find_containing(mappings, start)
                .map_or(COPIED_BYTES, |stack| COPIED_BYTES.min(stack.range.end - start)),
        );
        Some(StackCopy { thread: thread.id(), registers: DwarfRegisters::from(&registers), memory, is_asleep: false })
    };
    threads.iter_mut().filter_map(copy).collect()
}

/// The calls in progress in each thread. A call that began before the attach has no exit probe, so its end shows only
/// when a later call reuses its stack slot. With `is_traced`, that may take long, so only traced functions and each
/// thread's entry function are kept.
pub fn find_running_calls<'a>(
    copies: impl IntoIterator<Item = StackCopy<'a>>,
    target: Target,
    runtime: CRuntime,
    registry: &Registry,
    is_traced: Option<&dyn Fn(TargetAddr) -> bool>,
) -> Vec<(u32, Vec<RunningCall>)> {
    let mut unwinder = Unwinder::new(target.modules);
    let is_nested = Status::read(target.pid).is_ok_and(|status| status.is_in_nested_namespace());
    let find_calls = |mut copy: StackCopy| {
        let walk = copy.walk(&mut unwinder);
        let mut awaits_first_function = walk.is_complete();
        let certain_count =
            walk.frames.iter().position(|frame| frame.is_guess()).map_or(walk.frames.len(), |guess| guess - 1);
        let mut calls = Vec::new();
        for (index, frame) in walk.frames[..certain_count].iter().enumerate().rev() {
            let Some(module) = frame.module.map(|index| &target.modules[index]).filter(|it| it.is_traceable()) else {
                continue;
            };
            let Some(function) = module.elf.find_function(module.bias.to_link(frame.instruction())) else { continue };
            // A leaf that the agent has called uses the return slot of the agent's frame. Stubs have no slot.
            let is_agent = |frame: &&UnwoundFrame| frame.module.is_some_and(|index| target.modules[index].is_agent);
            let wrapped_slot = walk.frames.get(index + 1).filter(is_agent).and_then(|agent| agent.return_slot);
            let Some(return_slot) = wrapped_slot.or(frame.return_slot).filter(|_| !frame.is_signal_trampoline) else {
                continue;
            };
            let Some(return_address) = copy.memory.read_u64(return_slot).map(TargetAddr) else { continue };
            if awaits_first_function && runtime.includes(module) && runtime.loader.is_some() {
                continue;
            }
            let is_first = std::mem::take(&mut awaits_first_function);
            let address = module.bias.to_target(function.address);
            if is_first || is_traced.is_none_or(|is_traced| is_traced(address)) {
                let module_id = registry.get_module(module).id;
                let code_bounds = (address, address + function.size);
                let function = registry.get_function_id(module_id, function.index);
                calls.push(RunningCall {
                    function,
                    return_slot,
                    return_address,
                    code_bounds,
                    is_thread_entry: is_first,
                });
            }
        }
        calls.truncate(MAX_CALLS);
        let id =
            if is_nested { Status::read(copy.thread).ok()?.get_namespace_id() } else { copy.thread.as_raw() as u32 };
        Some((id, calls))
    };
    copies.into_iter().filter_map(find_calls).collect()
}

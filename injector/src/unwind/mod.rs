//! Walks a thread's stack by the `.eh_frame` and `.debug_frame` tables of its modules.
//!
//! Decisions about the target's safety rest on these walks, so a frame that the tables did not yield is marked as a
//! guess, and every walk says why it ended.

mod heuristics;
mod memory;
mod registers;
mod rules;
mod sampled;
mod tables;
#[cfg(test)]
mod tests;
mod trampolines;

pub use memory::{ReadMemory, StackMemory};
pub use registers::DwarfRegisters;
pub use sampled::{ProcessCode, SampledWalk};
pub use trampolines::TrampolineMap;

use crate::address::{LinkAddr, TargetAddr};
use crate::arch::unwinding::{FRAME_POINTER, SIGNAL_RETURN};
use crate::modules::MappedModule;
use gimli::UnwindContext;
use rules::Evaluator;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use std::sync::Arc;
use tables::RuleCache;

/// An 8 MiB stack holds half as many of the smallest frames that call anything.
pub const MAX_FRAMES: usize = 1 << 20;

/// A few frames in a row may share a stack pointer or step back: return stubs, and signals on other stacks.
const MAX_BACKWARD_STEPS: usize = 64;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FoundBy {
    /// The innermost frame.
    Registers,
    Tables,
    /// A guess: the callee seems to keep `rbp` as its frame pointer.
    FramePointer,
    /// A guess: the nearest word on the stack that looks like a return address.
    Scan,
}

impl FoundBy {
    pub fn is_guess(self) -> bool {
        matches!(self, Self::FramePointer | Self::Scan)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum WalkEnd {
    #[error("the outermost frame was reached")]
    Outermost,
    #[error("this code has no unwind tables")]
    NoTables,
    #[error("the unwind tables are malformed")]
    BadTables,
    #[error("unwinding needs a register that is not known")]
    UnknownRegister,
    #[error("the stack cannot be read")]
    UnreadableMemory,
    #[error("the stack is too deep, or its frames form a loop")]
    TooDeep,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct UnwoundFrame {
    /// Where this frame resumes: the next instruction if it was interrupted, and otherwise a return address.
    pub pc: TargetAddr,
    pub sp: TargetAddr,
    /// An index into the unwinder's modules.
    pub module: Option<usize>,
    /// Where the unwind entry that covers `pc` begins, which names a function even in a stripped file.
    pub function: Option<LinkAddr>,
    /// Where `pc` is kept: in the callee's return slot, or in a signal frame. `None` if it is in a register.
    pub pc_slot: Option<TargetAddr>,
    /// Where this frame's return address is kept, which is the stack pointer at its function's entry.
    pub return_slot: Option<TargetAddr>,
    /// Whether a signal handler runs on top of this frame, which may thus be at any instruction.
    pub interrupted_by_signal: bool,
    /// Whether this is the frame that the kernel made for a signal handler to return to.
    pub is_signal_trampoline: bool,
    pub found_by: FoundBy,
}

impl UnwoundFrame {
    /// An address within the instruction that this frame is executing. A call may be the last of its function.
    pub fn instruction(&self) -> TargetAddr {
        if self.interrupted_by_signal || self.found_by == FoundBy::Registers { self.pc } else { self.pc - 1 }
    }

    pub fn is_guess(&self) -> bool {
        self.found_by.is_guess()
    }
}

#[derive(Clone, Debug)]
pub struct Walk {
    /// The innermost first. Frames beyond a guess are as doubtful as that guess.
    pub frames: Vec<UnwoundFrame>,
    pub end: WalkEnd,
}

impl Walk {
    /// Whether the tables alone led to the outermost frame, so that no frame can be missing.
    pub fn is_complete(&self) -> bool {
        self.end == WalkEnd::Outermost && !self.frames.iter().any(UnwoundFrame::is_guess)
    }
}

/// A caller's registers, and where its program counter was found.
struct UnwindStep {
    caller: DwarfRegisters,
    return_slot: Option<TargetAddr>,
}

/// Caches the rules that it has parsed, by file, so one should serve all threads and processes.
#[derive(Default)]
pub struct Unwinder {
    modules: Arc<[MappedModule]>,
    /// By the address of the `Binary`, which the cache keeps alive.
    caches: FxHashMap<usize, RuleCache>,
    context: Box<UnwindContext<usize>>,
    /// Most frames are in the same module as their callee.
    last_module_index: usize,
}

impl Unwinder {
    pub fn new(modules: &[MappedModule]) -> Self {
        Self { modules: modules.into(), ..Self::default() }
    }

    /// The thread must be stopped or asleep, unless `memory` holds a copy of its stack.
    pub fn walk(&mut self, registers: DwarfRegisters, memory: &mut dyn ReadMemory) -> Walk {
        self.walk_with(registers, memory, Self::step)
    }

    /// For a thread that must not be stopped for its registers: guesses those that [`Self::walk`] would lack.
    pub fn walk_guessing_registers(&mut self, registers: DwarfRegisters, memory: &mut dyn ReadMemory) -> Walk {
        self.walk_with(registers, memory, Self::step_guessing_registers)
    }

    fn walk_with(
        &mut self,
        mut registers: DwarfRegisters,
        memory: &mut dyn ReadMemory,
        mut step: impl FnMut(
            &mut Self,
            &mut UnwoundFrame,
            &DwarfRegisters,
            &mut dyn ReadMemory,
        ) -> Result<(UnwindStep, FoundBy), WalkEnd>,
    ) -> Walk {
        let mut frames: Vec<UnwoundFrame> = Vec::new();
        let (mut found_by, mut backward_step_count) = (FoundBy::Registers, 0);
        let end = loop {
            let (Some(pc), Some(sp)) = (registers.pc(), registers.sp()) else { break WalkEnd::UnknownRegister };
            let callee = frames.last();
            let interrupted_by_signal = callee.is_some_and(|callee| callee.is_signal_trampoline);
            if pc.0 == 0 && callee.is_some() && !interrupted_by_signal {
                break WalkEnd::Outermost;
            }
            backward_step_count += usize::from(callee.is_some_and(|callee| sp < callee.sp));
            let is_stuck = frames.len().checked_sub(MAX_BACKWARD_STEPS).is_some_and(|earlier| frames[earlier].sp == sp);
            if frames.len() == MAX_FRAMES || backward_step_count > MAX_BACKWARD_STEPS || is_stuck {
                break WalkEnd::TooDeep;
            }
            let mut frame = UnwoundFrame {
                pc,
                sp,
                module: None,
                function: None,
                pc_slot: callee.and_then(|callee| callee.return_slot),
                return_slot: None,
                interrupted_by_signal,
                is_signal_trampoline: false,
                found_by,
            };
            let step = step(self, &mut frame, &registers, memory);
            frame.return_slot = step.as_ref().ok().and_then(|(step, _)| step.return_slot);
            frames.push(frame);
            match step {
                Ok((step, how)) => (registers, found_by) = (step.caller, how),
                Err(end) => break end,
            }
        };
        Walk { frames, end }
    }

    /// Fills in what the tables say about `frame`, and finds its caller.
    fn step(
        &mut self,
        frame: &mut UnwoundFrame,
        registers: &DwarfRegisters,
        memory: &mut dyn ReadMemory,
    ) -> Result<(UnwindStep, FoundBy), WalkEnd> {
        frame.module = self.find_module(frame.instruction());
        match self.step_by_tables(frame, registers, memory) {
            Err(WalkEnd::NoTables) => self.step_without_tables(frame, registers, memory),
            result => Ok((result?, FoundBy::Tables)),
        }
    }

    /// `frame.module` must be set.
    fn step_by_tables(
        &mut self,
        frame: &mut UnwoundFrame,
        registers: &DwarfRegisters,
        memory: &mut dyn ReadMemory,
    ) -> Result<UnwindStep, WalkEnd> {
        let module = &self.modules[frame.module.ok_or(WalkEnd::NoTables)?];
        let cache = self.caches.entry(Arc::as_ptr(&module.elf).addr());
        let cache = cache.or_insert_with(|| RuleCache::new(Arc::clone(&module.elf)));
        let rules = cache.get_rules(module.bias.to_link(frame.instruction()), &mut self.context)?;
        frame.function = Some(rules.function);
        frame.is_signal_trampoline = rules.is_signal_trampoline;
        Evaluator { rules, module, registers, memory }.step()
    }

    fn step_guessing_registers(
        &mut self,
        frame: &mut UnwoundFrame,
        registers: &DwarfRegisters,
        memory: &mut dyn ReadMemory,
    ) -> Result<(UnwindStep, FoundBy), WalkEnd> {
        match self.step(frame, registers, memory) {
            Err(WalkEnd::UnknownRegister) => {}
            result => return result,
        }
        let function =
            frame.module.zip(frame.function).map(|(module, start)| self.modules[module].bias.to_target(start));
        let mut completed = *registers;
        let frame_pointer = function.and_then(|function| heuristics::infer_frame_pointer(function, frame.sp, memory));
        completed.set(FRAME_POINTER, frame_pointer.map(|address| address.0));
        if let Ok((step, _)) = self.step(frame, &completed, memory) {
            return Ok((step, FoundBy::FramePointer));
        }
        let scanned = heuristics::scan_stack(registers, memory, |pc| self.is_code(pc - 1), None);
        Ok((scanned.or(Err(WalkEnd::UnknownRegister))?, FoundBy::Scan))
    }

    /// For a frame without tables whose frame pointer must not be followed: a signal's, a leaf, or the outermost.
    fn step_from_special_frame(
        &self,
        frame: &mut UnwoundFrame,
        registers: &DwarfRegisters,
        memory: &mut dyn ReadMemory,
    ) -> Option<Result<(UnwindStep, FoundBy), WalkEnd>> {
        if let Some(step) = self.step_from_signal_return(frame, memory) {
            return Some(step.map(|step| (step, FoundBy::Tables)));
        }
        let is_outermost = frame.found_by == FoundBy::FramePointer && registers.get(FRAME_POINTER) == Some(0);
        self.step_from_leaf(frame, registers, memory).map(Ok).or(is_outermost.then_some(Err(WalkEnd::Outermost)))
    }

    fn step_without_tables(
        &self,
        frame: &mut UnwoundFrame,
        registers: &DwarfRegisters,
        memory: &mut dyn ReadMemory,
    ) -> Result<(UnwindStep, FoundBy), WalkEnd> {
        if let Some(result) = self.step_from_special_frame(frame, registers, memory) {
            return result;
        }
        match heuristics::follow_frame_pointer(registers, memory) {
            Ok(step) => Ok((step, FoundBy::FramePointer)),
            // The end of a chain of frame pointers is likelier than a lone frame without one.
            Err(WalkEnd::NoTables) if frame.found_by != FoundBy::FramePointer => {
                Ok((heuristics::scan_stack(registers, memory, |pc| self.is_code(pc - 1), None)?, FoundBy::Scan))
            }
            Err(end) => Err(end),
        }
    }

    /// `None` unless `frame` is the signal trampoline.
    fn step_from_signal_return(
        &self,
        frame: &mut UnwoundFrame,
        memory: &mut dyn ReadMemory,
    ) -> Option<Result<UnwindStep, WalkEnd>> {
        let mut code = [0; SIGNAL_RETURN.len()];
        frame.is_signal_trampoline = memory.read_into(frame.pc, &mut code).is_some() && code == SIGNAL_RETURN;
        frame.is_signal_trampoline.then(|| registers::read_signal_context(frame.sp, memory))
    }

    /// An interrupted leaf, such as a PLT entry or the wrapper of a system call, often has no frame of its own.
    fn step_from_leaf(
        &self,
        frame: &UnwoundFrame,
        registers: &DwarfRegisters,
        memory: &mut dyn ReadMemory,
    ) -> Option<(UnwindStep, FoundBy)> {
        let is_interrupted = frame.instruction() == frame.pc;
        let step =
            is_interrupted.then(|| heuristics::scan_stack(registers, memory, |pc| self.is_code(pc - 1), Some(8)));
        Some((step?.ok()?, FoundBy::Scan))
    }

    fn is_code(&self, address: TargetAddr) -> bool {
        self.modules.iter().any(|module| module.has_code_at(address))
    }

    fn find_module(&mut self, address: TargetAddr) -> Option<usize> {
        if !self.modules.get(self.last_module_index).is_some_and(|module| module.has_code_at(address)) {
            self.last_module_index = self.modules.iter().position(|module| module.has_code_at(address))?;
        }
        Some(self.last_module_index)
    }
}

//! Instruction selection for the patches of Go functions. The runtime identifies each frame by its return address, and
//! each fault by the address of the instruction. So no return address is changed, and no instruction that may fault is
//! displaced.
//!
//! A function gets one patch at its entry and one at each return, each of which displaces a straight-line sequence. No
//! patch uses padding, which the runtime's tables do not describe, so that a signal there would be fatal.

use super::layout::PatchLayout;
use super::relocate::DisplacedCode;
use super::{CountOnlyReason, JUMP_BYTES, PatchError, Plan, SkipReason, crosses_page};
use crate::address::LinkAddr;
use crate::elf::ElfFile;
use attach_agent::go::abi::goroutine;
use iced_x86::{Code, ConstantOffsets, FlowControl, Instruction, Mnemonic, OpKind, Register};
use std::ops::Range;

/// The instruction count of the stack check of the largest frames, including the load of r14.
const MAX_STACK_CHECK_INSTRUCTIONS: usize = 8;

/// The agent's entry points for Go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GoProbe {
    Enter,
    Leave,
    Recovered,
    Ended,
    Resume,
}

/// Where the probes of a patch run, relative to its displaced instructions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GoProbePlacement {
    pub probes_before_displaced: bool,
    /// Set if the displaced instructions are the stack check. The entry probe follows them and resumes at this address.
    pub resume_after_stack_check: Option<LinkAddr>,
    /// The probe that replaces the final `ret` of the displaced instructions.
    pub return_probe: Option<GoProbe>,
    /// Not a patch, but a copy of the code that a failed stack check jumps to. The patch of the preceding return
    /// overwrites the original.
    pub is_stack_growth_copy: bool,
}

#[derive(Clone, Debug)]
pub struct GoPlan {
    /// Ordered so that the function is valid after each one is written.
    pub patches: Vec<(Plan, GoProbePlacement)>,
    /// A probe that runs at the entry whether or not the function is traced.
    pub hook: Option<GoProbe>,
    pub goroutine_number_offset: u32,
}

/// A function's instructions, without its padding.
pub(crate) struct GoFunctionBody<'a> {
    elf: &'a ElfFile,
    range: Range<LinkAddr>,
    instructions: Vec<(Instruction, ConstantOffsets)>,
    /// Sorted.
    jump_targets: Vec<u64>,
    has_jump_table: bool,
}

impl GoPlan {
    /// Wraps `self` in a plan that describes its first patch. `None` if there are no patches.
    pub(crate) fn into_plan(self) -> Option<Plan> {
        let entry = self.patches.first()?.0.clone();
        Some(Plan { go: Some(Box::new(self)), ..entry })
    }

    pub fn is_async_preempt(&self) -> bool {
        self.patches.iter().any(|(_, placement)| placement.return_probe == Some(GoProbe::Resume))
    }
}

type Patches = Vec<(Plan, GoProbePlacement)>;

impl<'a> GoFunctionBody<'a> {
    pub fn decode(elf: &'a ElfFile, range: Range<LinkAddr>) -> Self {
        let mut decoder = elf.decoder(range.clone());
        let mut instructions = Vec::new();
        while decoder.can_decode() {
            let instruction = decoder.decode();
            instructions.push((instruction, decoder.get_constant_offsets(&instruction)));
        }
        while instructions.pop_if(|(last, _)| last.code() == Code::Int3).is_some() {}
        let jumps = instructions.iter().filter(|(instruction, _)| is_direct_jump(instruction));
        let mut jump_targets: Vec<u64> = jumps.map(|(jump, _)| jump.near_branch_target()).collect();
        jump_targets.sort_unstable();
        let has_jump_table = instructions.iter().any(|(instruction, _)| is_table_jump(instruction));
        Self { elf, range, instructions, jump_targets, has_jump_table }
    }

    fn iter_instructions(&self) -> impl Iterator<Item = &Instruction> + Clone {
        self.instructions.iter().map(|(instruction, _)| instruction)
    }

    /// Plans the return of `runtime.asyncPreempt`. `None` for its ABI wrapper, which does not restore the flags.
    pub fn plan_async_preempt(&self) -> Option<Patches> {
        let restores_flags = self.iter_instructions().any(|instruction| instruction.mnemonic() == Mnemonic::Popfq);
        self.plan_returns(0, GoProbe::Resume, None).filter(|_| restores_flags)
    }

    /// `is_in_runtime` is set if the function may run without a goroutine unless it checks the stack.
    /// `preserves_goroutine` tells whether the function at an address returns with the goroutine in r14.
    pub fn plan_compiled(
        &self,
        is_in_runtime: bool,
        preserves_goroutine: impl Fn(LinkAddr) -> bool,
    ) -> Result<(Patches, Option<CountOnlyReason>), SkipReason> {
        if self.iter_instructions().any(Instruction::is_invalid) {
            return Err(SkipReason::NotCode);
        }
        // An ABI wrapper for assembly callers loads the goroutine itself. The load precedes its stack check.
        let mut before_calls =
            self.iter_instructions().take_while(|instruction| instruction.mnemonic() != Mnemonic::Call);
        let loads_goroutine = before_calls
            .any(|instruction| instruction.mnemonic() == Mnemonic::Mov && instruction.op0_register() == Register::R14);
        let (run, placement) = match self.find_stack_check() {
            Some(check) => {
                let resume_after_stack_check = Some(LinkAddr(self.instructions[check + 1].0.next_ip()));
                (check..check + 2, GoProbePlacement { resume_after_stack_check, ..GoProbePlacement::default() })
            }
            None if loads_goroutine => return Err(SkipReason::GoAssembly),
            None if is_in_runtime => return Err(SkipReason::GoRuntime),
            None if self.jump_targets.contains(&self.range.start.0) => {
                return Err(SkipReason::Unpatchable(PatchError::Loop));
            }
            None => {
                let covered = self
                    .iter_instructions()
                    .take_while(|instruction| instruction.ip() < self.range.start.0 + JUMP_BYTES);
                (0..covered.count(), GoProbePlacement { probes_before_displaced: true, ..GoProbePlacement::default() })
            }
        };
        let entry = (self.displace(run.clone(), 0).map_err(SkipReason::Unpatchable)?, placement);
        let may_lose_goroutine = |instruction: &Instruction| {
            instruction.is_call_near() && !preserves_goroutine(LinkAddr(instruction.near_branch_target()))
        };
        let timed = if self.iter_instructions().any(|instruction| self.is_tail_call(instruction)) {
            Err(CountOnlyReason::GoTailCall)
        } else if loads_goroutine && self.iter_instructions().any(may_lose_goroutine) {
            Err(CountOnlyReason::GoCallsAssembly)
        } else {
            self.plan_timing(run, &entry).ok_or(CountOnlyReason::GoReturn)
        };
        Ok(timed.map_or_else(|reason| (vec![entry], Some(reason)), |patches| (patches, None)))
    }

    /// Plans the entry and all returns. A return with no space for a jump may share the entry's patch, or use the first
    /// bytes of the stack growth code that follows it.
    fn plan_timing(&self, run: Range<usize>, entry: &(Plan, GoProbePlacement)) -> Option<Patches> {
        let last = &self.instructions[run.end - 1].0;
        let plan_separate = || {
            let returns = self.plan_returns(run.end, GoProbe::Leave, None).filter(|_| last.code() != Code::Retnq)?;
            Some((vec![entry.clone()], returns))
        };
        let plan_merged = || {
            let end = 1 + self.iter_instructions().position(|instruction| instruction.code() == Code::Retnq)?;
            let placement = GoProbePlacement { return_probe: Some(GoProbe::Leave), ..entry.1 };
            let merged = self.displace(0..end, 0).ok().filter(|_| placement.probes_before_displaced)?;
            Some((vec![(merged, placement)], self.plan_returns(end, GoProbe::Leave, None)?))
        };
        let plan_over_stack_growth = || {
            let (growth, copy) =
                self.copy_stack_growth(entry.1.resume_after_stack_check.map(|_| last.near_branch_target())?)?;
            let first = vec![
                (copy, GoProbePlacement { is_stack_growth_copy: true, ..GoProbePlacement::default() }),
                entry.clone(),
            ];
            Some((first, self.plan_returns(run.end, GoProbe::Leave, Some(growth))?))
        };
        let (first, returns) = plan_separate().or_else(plan_merged).or_else(plan_over_stack_growth)?;
        Some([first, returns].concat())
    }

    /// One patch for each return from the instruction `first` on, or `None` if any fails. The bytes of the instruction
    /// `spare` may be overwritten.
    fn plan_returns(&self, first: usize, probe: GoProbe, spare: Option<usize>) -> Option<Patches> {
        let returns =
            (first..self.instructions.len()).filter(|&index| self.instructions[index].0.code() == Code::Retnq);
        let patch = |last: usize| {
            let spare_bytes = if spare == Some(last + 1) { JUMP_BYTES - 1 } else { 0 };
            let attempts = (first..=last).rev().map(|start| self.displace(start..last + 1, spare_bytes));
            let mut attempts =
                attempts.skip_while(|plan| matches!(plan, Err(PatchError::TooShort | PatchError::PageBoundary)));
            Some((
                attempts.next()?.ok()?,
                GoProbePlacement { return_probe: Some(probe), ..GoProbePlacement::default() },
            ))
        };
        returns.map(patch).collect()
    }

    /// Copies the instructions in the first four bytes at `start`, which only the stack check may jump to, and returns
    /// the index of the first. They save registers and call `morestack`, which still sees the original return address.
    fn copy_stack_growth(&self, start: u64) -> Option<(usize, Plan)> {
        let first = self.iter_instructions().position(|instruction| instruction.ip() == start)?;
        let bytes = start..start + JUMP_BYTES - 1;
        let mut displaced = DisplacedCode::new(LinkAddr(start), LinkAddr(start));
        for (instruction, offsets) in self.instructions[first..].iter().take_while(|(next, _)| next.ip() < bytes.end) {
            displaced.push(instruction, self.get_instruction_bytes(instruction), offsets).ok()?;
        }
        let has_single_predecessor = self.jump_targets.iter().filter(|target| bytes.contains(target)).count() == 1;
        has_single_predecessor.then(|| (first, self.create_plan(LinkAddr(start), displaced)))
    }

    /// After a stack check, Go guarantees 800 bytes below the frame for callees that have none.
    pub fn has_stack_check(&self) -> bool {
        self.find_stack_check().is_some()
    }

    /// The index of the comparison with the stack guard. If it fails, the function restarts on a larger stack.
    fn find_stack_check(&self) -> Option<usize> {
        let first = self
            .iter_instructions()
            .take(MAX_STACK_CHECK_INSTRUCTIONS)
            .take_while(|next| next.mnemonic() != Mnemonic::Call);
        first
            .zip(self.iter_instructions().skip(1))
            .position(|(this, next)| reads_stack_guard(this) && next.mnemonic() == Mnemonic::Jbe)
    }

    fn is_tail_call(&self, instruction: &Instruction) -> bool {
        match instruction.flow_control() {
            FlowControl::IndirectBranch => !is_table_jump(instruction),
            _ => is_direct_jump(instruction) && !self.range.contains(&LinkAddr(instruction.near_branch_target())),
        }
    }

    /// A patch that displaces the instructions with the indices `run`. Control must enter only at the first.
    fn displace(&self, run: Range<usize>, spare_bytes: u64) -> Result<Plan, PatchError> {
        let is_last = run.end == self.instructions.len();
        let run = &self.instructions[run];
        let patch_address = LinkAddr(run.first().ok_or(PatchError::TooShort)?.0.ip());
        let mut displaced = DisplacedCode::new(patch_address, patch_address);
        let mut end = patch_address;
        let mut previous: Option<&Instruction> = None;
        for (instruction, offsets) in run {
            if previous
                .is_some_and(|previous| !displaced.falls_through() || self.may_be_jumped_to(previous, instruction))
            {
                return Err(PatchError::JumpedInto);
            } else if instruction.mnemonic() == Mnemonic::Call {
                return Err(PatchError::ReturnedInto);
            } else if may_fault(instruction) {
                return Err(PatchError::GoFault);
            }
            displaced.push(instruction, self.get_instruction_bytes(instruction), offsets)?;
            previous = Some(instruction);
            end = LinkAddr(instruction.next_ip());
        }
        if patch_address + JUMP_BYTES > if is_last { self.range.end } else { end + spare_bytes } {
            return Err(PatchError::TooShort);
        } else if crosses_page(patch_address, JUMP_BYTES) {
            return Err(PatchError::PageBoundary);
        }
        Ok(self.create_plan(patch_address, displaced))
    }

    fn create_plan(&self, patch_address: LinkAddr, displaced: DisplacedCode) -> Plan {
        let overwritten = self.elf.get_bytes(patch_address, JUMP_BYTES as usize).unwrap_or_default().into();
        let layout = PatchLayout { patch_address, overwritten, slot: None, displaced, redirected: Vec::new() };
        Plan { flags_live_at_entry: false, ..Plan::from_layout(layout) }
    }

    fn get_instruction_bytes(&self, instruction: &Instruction) -> &[u8] {
        self.elf.get_bytes(LinkAddr(instruction.ip()), instruction.len()).unwrap_or_default()
    }

    /// A jump table may target any instruction except in a prologue or an epilogue, which the assembler adds.
    fn may_be_jumped_to(&self, previous: &Instruction, instruction: &Instruction) -> bool {
        let adjusts_frame = |instruction: &Instruction| {
            matches!(instruction.op0_register(), Register::RSP | Register::RBP) || reads_stack_guard(instruction)
        };
        self.jump_targets.binary_search(&instruction.ip()).is_ok() || self.has_jump_table && !adjusts_frame(previous)
    }
}

fn is_direct_jump(instruction: &Instruction) -> bool {
    instruction.op0_kind() == OpKind::NearBranch64 && instruction.mnemonic() != Mnemonic::Call
}

fn is_table_jump(instruction: &Instruction) -> bool {
    instruction.flow_control() == FlowControl::IndirectBranch && instruction.memory_index() != Register::None
}

fn reads_stack_guard(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Cmp
        && matches!(instruction.op0_register(), Register::RSP | Register::R12)
        && (instruction.memory_base(), instruction.memory_index()) == (Register::R14, Register::None)
        && goroutine::STACK_GUARDS.contains(&instruction.memory_displacement64())
}

/// The stack, globals and thread-local variables are always mapped. Any other pointer may be nil.
fn may_fault(instruction: &Instruction) -> bool {
    let is_always_mapped = instruction.memory_index() == Register::None
        && match instruction.memory_base() {
            Register::None => instruction.segment_prefix() == Register::FS,
            base => matches!(base, Register::RSP | Register::RIP) || reads_stack_guard(instruction),
        };
    let has_memory_operand = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
    match instruction.mnemonic() {
        Mnemonic::Lea | Mnemonic::Nop => false,
        Mnemonic::Div | Mnemonic::Idiv | Mnemonic::Ud2 => true,
        _ => instruction.is_string_instruction() || has_memory_operand && !is_always_mapped,
    }
}

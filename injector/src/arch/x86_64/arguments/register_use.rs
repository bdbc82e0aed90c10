//! What a function's code reveals about its arguments and its result, as a check on the calling convention.

use super::super::cfa_rules::{CfaRule, read_cfa_rules};
use super::{ARGUMENT_REGISTERS, CFA_OFFSET_AT_ENTRY, RAX, RDX, ST0, XMM0, get_dwarf_number};
use crate::address::LinkAddr;
use crate::dwarf::location::Slot;
use crate::elf::{ElfFile, ElfFunction, find_containing_range};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use rustc_hash::FxHashSet;
use std::ops::Range;

/// A set of registers, with one bit for each DWARF number.
type RegisterSet = u64;

const RESULT_REGISTERS: RegisterSet = 1 << RAX | 1 << RDX | 0b11 << XMM0 | 0b11 << ST0;
/// rbx, rbp and r12 to r15.
const CALLEE_SAVED_REGISTERS: RegisterSet = 0xf048;

/// How far a caller's code is followed to find a use of the result.
const MAX_CALLER_INSTRUCTION_COUNT: usize = 32;

#[derive(Default)]
pub(crate) struct RegisterUse {
    /// Read at an instruction before which no path writes them.
    read_at_entry: RegisterSet,
    /// By the function, or possibly by its callees.
    written: RegisterSet,
    /// No caller can keep a value of its own in these across the call.
    clobbered: RegisterSet,
    /// The offsets from the return address slot that each instruction refers to.
    stack_offsets: Vec<Option<u32>>,
    instructions: Vec<Instruction>,
    /// What each instruction reads and writes.
    accesses: Vec<(RegisterSet, RegisterSet)>,
    /// Every return has the first argument in `rax`, as it must for a result in memory.
    pub returns_first_argument: bool,
}

/// What is known before an instruction.
#[derive(Clone, Copy, PartialEq)]
struct FlowState {
    written_on_some_path: RegisterSet,
    /// The registers that hold the tracked argument on every path.
    argument_copies: RegisterSet,
}

impl RegisterUse {
    pub fn analyze(elf: &ElfFile, function: &ElfFunction<'_>, first_register: u8) -> Self {
        let instructions: Vec<Instruction> = elf.decoder(function.range()).into_iter().collect();
        let mut factory = InstructionInfoFactory::new();
        let accesses: Vec<_> = instructions.iter().map(|it| list_accesses(it, &mut factory)).collect();
        let states = compute_flow_states(&instructions, &accesses, 1 << first_register, FxHashSet::default());
        let mut result = Self { stack_offsets: list_stack_offsets(elf, function, &instructions), ..Self::default() };
        let code_ranges = elf.list_code_ranges();
        let mut has_return = false;
        let mut has_other_result = false;
        for ((instruction, (read, written)), state) in instructions.iter().zip(accesses.iter().copied()).zip(states) {
            let is_tail_call = instruction.flow_control() == FlowControl::IndirectBranch
                || instruction.op0_kind() == OpKind::NearBranch64
                    && !function.range().contains(&LinkAddr(instruction.near_branch64()));
            result.written |= written | if is_tail_call { RESULT_REGISTERS } else { 0 };
            // gcc knows which registers a callee in the same file leaves alone.
            let target = LinkAddr(instruction.near_branch_target());
            if find_containing_range(&code_ranges, target).is_none() {
                let is_external_jump = is_tail_call && instruction.op0_kind() == OpKind::NearBranch64;
                result.clobbered |= written | if is_external_jump { RESULT_REGISTERS } else { 0 };
            }
            let Some(state) = state else { continue };
            result.read_at_entry |= read & !state.written_on_some_path;
            if instruction.flow_control() == FlowControl::Return {
                has_return = true;
                has_other_result |= state.argument_copies & 1 << RAX == 0;
            }
        }
        result.returns_first_argument = has_return && !has_other_result;
        Self { instructions, accesses, ..result }
    }

    /// The offsets that the function may read through the address that it receives in `pointer`.
    pub fn list_pointee_reads(&self, pointer: Slot) -> Vec<Range<u64>> {
        let references = self.instructions.iter().zip(&self.stack_offsets);
        let stack_slots = references.filter(|(_, offset)| offset.map(Slot::Stack) == Some(pointer));
        let stack_slots = stack_slots.map(|(it, _)| (it.memory_base(), it.memory_displacement64())).collect();
        let registers = pointer.get_register().map_or(0, |number| 1u64.unbounded_shl(number.into()));
        let states = compute_flow_states(&self.instructions, &self.accesses, registers, stack_slots);
        let argument_registers = ARGUMENT_REGISTERS.iter().fold(0, |set, number| set | 1 << number);
        let own_code =
            self.instructions.first().zip(self.instructions.last()).map_or(0..0, |(a, b)| a.ip()..b.next_ip());
        let mut factory = InstructionInfoFactory::new();
        let mut reads = Vec::new();
        for (instruction, state) in self.instructions.iter().zip(states) {
            let Some(FlowState { argument_copies, written_on_some_path }) = state else { continue };
            let is_copy = |register| get_dwarf_number(register).is_some_and(|it| argument_copies & 1 << it != 0);
            let passes_arguments = match instruction.flow_control() {
                FlowControl::Call | FlowControl::IndirectCall => true,
                FlowControl::UnconditionalBranch => !own_code.contains(&instruction.near_branch_target()),
                _ => false,
            };
            let has_variable_offset = instruction.memory_index() != Register::None;
            let is_address_used = is_copy(instruction.memory_base()) || is_copy(instruction.memory_index());
            // A register that the function has not written may only be left over from its own call.
            let escapes = passes_arguments && argument_copies & argument_registers & written_on_some_path != 0
                || is_address_used && (has_variable_offset || instruction.mnemonic() == Mnemonic::Lea)
                || instruction.mnemonic() == Mnemonic::Add && is_copy(instruction.op0_register());
            if escapes {
                reads.push(0..u64::MAX);
            }
            let loads = factory.info(instruction).used_memory().iter().filter(|it| it.access() != OpAccess::Write);
            reads.extend(loads.filter(|load| is_copy(load.base())).map(|load| {
                // A repeated string instruction has no fixed size.
                let size = Some(load.memory_size().size() as u64).filter(|&size| size > 0).unwrap_or(u64::MAX);
                load.displacement()..load.displacement().saturating_add(size)
            }));
        }
        reads
    }

    pub fn is_read_at_entry(&self, register: u8) -> bool {
        self.read_at_entry.unbounded_shr(register.into()) & 1 != 0
    }

    /// By the function or by its callees.
    pub fn may_be_written(&self, register: u8) -> bool {
        self.written.unbounded_shr(register.into()) & 1 != 0
    }

    pub fn is_clobbered(&self, register: u8) -> bool {
        self.clobbered.unbounded_shr(register.into()) & 1 != 0
    }

    /// Whether `slot` is outside the upper part of a vector register, or the code shows that it was compiled for AVX.
    pub fn has_register_byte(&self, slot: Slot) -> bool {
        let is_wide = |it: &Instruction| it.op0_register().is_ymm() || it.op0_register().is_zmm();
        !matches!(slot, Slot::Register { byte: 16.., .. }) || self.instructions.iter().any(is_wide)
    }

    pub fn refers_to_stack(&self, offsets: Range<u32>) -> bool {
        self.stack_offsets.iter().flatten().any(|offset| offsets.contains(offset))
    }
}

/// Whether the code at `return_address` uses `register` as the call has left it.
pub(crate) fn is_read_after_call(elf: &ElfFile, return_address: LinkAddr, register: u8) -> bool {
    const MAX_INSTRUCTION_BYTES: usize = 15;
    let mut factory = InstructionInfoFactory::new();
    let mut address = return_address;
    for _ in 0..MAX_CALLER_INSTRUCTION_COUNT {
        let size = elf.get_bytes_from(address).map_or(0, |bytes| bytes.len().min(MAX_INSTRUCTION_BYTES));
        let instruction = elf.decoder(address..address + size as u64).decode();
        let (read, written) = list_accesses(&instruction, &mut factory);
        if (read | written) & 1 << register != 0 {
            return read & 1 << register != 0;
        }
        address = LinkAddr(match instruction.flow_control() {
            FlowControl::Next | FlowControl::ConditionalBranch => instruction.next_ip(),
            FlowControl::UnconditionalBranch => instruction.near_branch_target(),
            _ => return false,
        });
    }
    false
}

/// The registers whose values `instruction` certainly depends on, and those that it may change.
fn list_accesses(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> (RegisterSet, RegisterSet) {
    use Mnemonic::*;
    // Compilers use these on registers whose contents are undefined.
    let ignores_contents = match instruction.mnemonic() {
        Push | Nop => true,
        Sbb => instruction.op0_register() == instruction.op1_register(),
        // So does the prologue of a `preserve_all` function.
        Movaps | Vmovaps => instruction.op0_kind() == OpKind::Memory,
        And | Or => instruction.try_immediate(1).is_ok_and(|mask| matches!(mask as i32, 0 | -1)),
        _ => false,
    };
    // Many vector instructions merge their last operand into another, whose contents may be undefined.
    let last_operand = instruction.op_count().checked_sub(1).map(|index| instruction.op_register(index));
    let reads_all_vectors = matches!(
        instruction.mnemonic(),
        Addss | Addsd | Subss | Subsd | Mulss | Mulsd | Divss | Divsd | Comiss | Comisd | Ucomiss | Ucomisd
    );
    let is_call = matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall);
    // Code does not read the other registers that a callee may change.
    let (mut read, mut written) = (0, if is_call { RESULT_REGISTERS } else { 0 });
    if instruction.fpu_stack_increment_info().writes_top() {
        written |= 0b11 << ST0;
    }
    for used in factory.info(instruction).used_registers() {
        let register = used.register();
        let Some(number) = get_dwarf_number(register) else { continue };
        let is_source = register.is_gpr() || reads_all_vectors || Some(register) == last_operand;
        if matches!(used.access(), OpAccess::Read | OpAccess::ReadWrite) && is_source && !ignores_contents {
            read |= 1 << number;
        }
        if !matches!(used.access(), OpAccess::Read | OpAccess::CondRead) {
            written |= 1 << number;
        }
    }
    (read, written)
}

/// The state before each instruction, or `None` if it is not reached. At the entry, the tracked argument is in
/// `argument_copies` and `spill_slots`.
fn compute_flow_states(
    instructions: &[Instruction],
    accesses: &[(RegisterSet, RegisterSet)],
    argument_copies: RegisterSet,
    mut spill_slots: FxHashSet<(Register, u64)>,
) -> Vec<Option<FlowState>> {
    let find_target = |instruction: &Instruction| {
        let is_jump = instruction.op0_kind() == OpKind::NearBranch64 && instruction.flow_control() != FlowControl::Call;
        instructions.binary_search_by_key(&instruction.near_branch_target(), Instruction::ip).ok().filter(|_| is_jump)
    };
    let falls_through = |instruction: &Instruction| {
        use FlowControl::*;
        !matches!(instruction.flow_control(), UnconditionalBranch | IndirectBranch | Return | Exception | Interrupt)
    };
    // The cases of a jump table are the blocks that nothing else leads to.
    let targets: FxHashSet<usize> = instructions.iter().filter_map(find_target).collect();
    let is_padding = |index: usize| instructions[index].mnemonic() == Mnemonic::Nop;
    let cases: Vec<usize> = (1..instructions.len())
        .filter(|&index| !falls_through(&instructions[index - 1]))
        .filter_map(|start| (start..instructions.len()).find(|&index| !is_padding(index)))
        .filter(|index| !targets.contains(index))
        .collect();

    let mut states = vec![None; instructions.len()];
    let mut pending = vec![(0, FlowState { written_on_some_path: 0, argument_copies })];
    while let Some((index, incoming)) = pending.pop() {
        let Some(known) = states.get_mut(index) else { continue };
        let mut state = known.map_or(incoming, |known: FlowState| FlowState {
            written_on_some_path: known.written_on_some_path | incoming.written_on_some_path,
            argument_copies: known.argument_copies & incoming.argument_copies,
        });
        if known.replace(state) == Some(state) {
            continue;
        }
        let (instruction, (_, written)) = (&instructions[index], accesses[index]);
        state.written_on_some_path |= written;
        state.argument_copies = track_copies(instruction, state.argument_copies, written, &mut spill_slots);
        pending.extend(find_target(instruction).map(|target| (target, state)));
        if falls_through(instruction) {
            pending.push((index + 1, state));
        } else if instruction.flow_control() == FlowControl::IndirectBranch {
            pending.extend(cases.iter().map(|&case| (case, state)));
        }
    }
    states
}

/// The registers that hold a value after `instruction`, if `copies` and `spill_slots` hold it before.
fn track_copies(
    instruction: &Instruction,
    copies: RegisterSet,
    written: RegisterSet,
    spill_slots: &mut FxHashSet<(Register, u64)>,
) -> RegisterSet {
    if matches!(instruction.flow_control(), FlowControl::Call | FlowControl::IndirectCall) {
        return copies & CALLEE_SAVED_REGISTERS;
    } else if instruction.mnemonic() != Mnemonic::Mov {
        return copies & !written;
    }
    let get_bit =
        |register: Register| get_dwarf_number(register).filter(|_| register.is_gpr64()).map_or(0, |it| 1 << it);
    let is_frame_slot = matches!(instruction.memory_base(), Register::RSP | Register::RBP | Register::RBX);
    let slot = (instruction.memory_base(), instruction.memory_displacement64());
    let is_copy = match instruction.op1_kind() {
        OpKind::Memory => spill_slots.contains(&slot),
        _ => copies & get_bit(instruction.op1_register()) != 0,
    };
    if is_copy && is_frame_slot {
        spill_slots.insert(slot);
    }
    copies & !written | if is_copy { get_bit(instruction.op0_register()) } else { 0 }
}

fn list_stack_offsets(elf: &ElfFile, function: &ElfFunction<'_>, instructions: &[Instruction]) -> Vec<Option<u32>> {
    let rules = read_cfa_rules(elf, function).unwrap_or_default();
    let get_offset = |instruction: &Instruction| {
        let (_, rule) = rules[..rules.partition_point(|(start, _)| start.0 <= instruction.ip())].last()?;
        let cfa_offset = match (rule, instruction.memory_base()) {
            (CfaRule::Rsp(offset), Register::RSP) | (CfaRule::Rbp(offset), Register::RBP) => *offset,
            _ => return None,
        };
        let from_cfa = (instruction.memory_displacement64() as i64).wrapping_sub(cfa_offset);
        u32::try_from(from_cfa.wrapping_add(CFA_OFFSET_AT_ENTRY)).ok()
    };
    instructions.iter().map(get_offset).collect()
}

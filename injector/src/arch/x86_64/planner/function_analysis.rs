//! The analysis of one function, computed in a single pass over its instructions.

use super::return_address::{ReturnAddressOffsets, ReturnAddressTracker};
use super::{CountOnlyReason, ENTRY_ZONE_BYTES, get_patch_address};
use crate::address::LinkAddr;
use crate::arch::x86_64::cfa_rules::CfaRule;
use crate::elf::names::is_mangled;
use crate::elf::{ElfFile, ElfFunction};
use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};

/// A direct jump.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Branch {
    pub address: LinkAddr,
    pub target: LinkAddr,
    pub length: u8,
    pub is_conditional: bool,
}

impl Branch {
    pub fn end(&self) -> LinkAddr {
        self.address + self.length.into()
    }

    /// Whether its displacement is 8 bits.
    pub fn is_short(&self) -> bool {
        self.length < 5
    }
}

#[derive(Debug, Default)]
pub(super) struct FunctionAnalysis {
    pub rule_at_entry: Option<CfaRule>,
    /// The function's jumps into its own entry zone.
    pub entry_jumps: Vec<Branch>,
    /// The function's jumps to other code.
    pub exit_jumps: Vec<Branch>,
    /// The addresses of the pointers that it jumps through, as in `jmp [rip + …]`.
    pub exit_slots: Vec<LinkAddr>,
    /// One bit for each byte of the entry zone that is a target of one of its jump tables.
    pub table_targets: u16,
    pub has_indirect_jump: bool,
    pub has_unknown_computed_jump: bool,
    pub has_indirect_tail_jump: bool,
    pub has_undecodable_bytes: bool,
    pub uses_red_zone: bool,
    /// Execution may continue past its last byte.
    pub falls_through: bool,
    pub count_only: Option<CountOnlyReason>,
    /// The instruction that accesses the return address, if it is the only reason for `count_only`.
    pub only_return_address_use: Option<LinkAddr>,
}

struct AnalysisPass<'a> {
    elf: &'a ElfFile,
    function: &'a ElfFunction<'a>,
    analysis: FunctionAnalysis,
    tracker: ReturnAddressTracker,
    /// One bit for each register whose latest write was arithmetic.
    computed_registers: u16,
    /// One bit for each register that has received a copy of the stack pointer.
    saved_stack_pointers: u16,
    return_address_uses: Vec<LinkAddr>,
    has_register_jump: bool,
    has_computed_jump: bool,
    addresses_taken: Vec<LinkAddr>,
    table_targets: Vec<LinkAddr>,
    /// An instruction that only sets flags has run, and no instruction has read or overwritten them since.
    has_unread_flags: bool,
    max_internal_target: LinkAddr,
    code_end: LinkAddr,
}

impl FunctionAnalysis {
    pub fn compute(elf: &ElfFile, function: &ElfFunction<'_>) -> Self {
        Self::compute_with_table_targets(elf, function).0
    }

    /// Also returns all possible targets of the function's jump tables.
    pub fn compute_with_table_targets(elf: &ElfFile, function: &ElfFunction<'_>) -> (Self, Vec<LinkAddr>) {
        let (tracker, rule_at_entry) = ReturnAddressTracker::new(elf, function);
        let mut pass = AnalysisPass {
            elf,
            function,
            analysis: Self { rule_at_entry, falls_through: true, ..Self::default() },
            tracker,
            computed_registers: 0,
            saved_stack_pointers: 0,
            return_address_uses: Vec::new(),
            has_register_jump: false,
            has_computed_jump: false,
            addresses_taken: Vec::new(),
            table_targets: Vec::new(),
            has_unread_flags: false,
            max_internal_target: function.address,
            code_end: function.address,
        };
        let mut decoder = elf.decoder(function.range());
        let mut instruction = Instruction::default();
        while decoder.can_decode() {
            decoder.decode_out(&mut instruction);
            pass.visit(&instruction);
        }
        pass.finish()
    }
}

impl AnalysisPass<'_> {
    #[inline]
    fn visit(&mut self, instruction: &Instruction) {
        let flow = instruction.flow_control();
        let mnemonic = instruction.mnemonic();
        self.tracker.seek_to(LinkAddr(instruction.ip()));
        let offsets = self.tracker.current;
        if mnemonic != Mnemonic::Nop {
            self.analysis.falls_through = true;
            self.code_end = LinkAddr(instruction.next_ip());
            self.visit_operands(instruction, mnemonic, offsets);
            if flow != FlowControl::Next {
                self.visit_transfer(instruction, flow, offsets);
            } else if mnemonic == Mnemonic::Hlt {
                self.analysis.falls_through = false;
            }
            self.visit_flags(instruction, mnemonic, flow);
        }
        self.tracker.advance(instruction, flow);
    }

    #[inline]
    fn visit_operands(&mut self, instruction: &Instruction, mnemonic: Mnemonic, offsets: ReturnAddressOffsets) {
        match instruction.memory_base() {
            Register::RSP => {
                self.analysis.uses_red_zone |= (instruction.memory_displacement64() as i64) < 0;
                self.visit_stack_access(instruction, offsets.above_rsp);
            }
            Register::RBP => self.visit_stack_access(instruction, offsets.above_rbp),
            Register::RIP if mnemonic == Mnemonic::Lea => {
                self.addresses_taken.push(LinkAddr(instruction.memory_displacement64()));
            }
            _ => {}
        }
        if mnemonic == Mnemonic::Pop && offsets.has_return_address_on_top() {
            self.return_address_uses.push(LinkAddr(instruction.ip()));
        }
        let destination = instruction.op0_register();
        if !destination.is_gpr64() {
            return;
        }
        let bit = |register: Register| if register.is_gpr64() { 1u16 << register.number() } else { 0 };
        let is_computed = match mnemonic {
            Mnemonic::Add | Mnemonic::Sub | Mnemonic::Or => true,
            Mnemonic::Lea => instruction.memory_base() != Register::RIP,
            Mnemonic::Mov => self.computed_registers & bit(instruction.op1_register()) != 0,
            Mnemonic::Pop | Mnemonic::Xchg => false,
            _ => return,
        };
        self.computed_registers =
            self.computed_registers & !bit(destination) | (bit(destination) * u16::from(is_computed));
        let is_adjustment = matches!(mnemonic, Mnemonic::Add | Mnemonic::Sub)
            || (mnemonic == Mnemonic::Lea && instruction.memory_base() == Register::RSP);
        let source = instruction.op1_register();
        if mnemonic == Mnemonic::Mov && source == Register::RSP {
            self.saved_stack_pointers |= bit(destination);
        }
        let is_adjustment = is_adjustment || self.saved_stack_pointers & bit(source) != 0;
        if destination == Register::RSP && !is_adjustment && offsets.above_rsp.is_some() && offsets.above_rbp.is_none()
        {
            self.analysis.count_only.get_or_insert(CountOnlyReason::SwitchesStacks);
        }
    }

    fn visit_stack_access(&mut self, instruction: &Instruction, return_address_offset: Option<i64>) {
        let overlaps = |at: i64| instruction.memory_displacement64().wrapping_sub(at as u64) < 8;
        // `lock or [rsp], 0` is a fence.
        if return_address_offset.is_some_and(overlaps)
            && instruction.memory_index() == Register::None
            && instruction.mnemonic() != Mnemonic::Lea
            && !instruction.has_lock_prefix()
        {
            self.return_address_uses.push(LinkAddr(instruction.ip()));
        }
    }

    fn visit_transfer(&mut self, instruction: &Instruction, flow: FlowControl, offsets: ReturnAddressOffsets) {
        let target = LinkAddr(instruction.near_branch_target());
        let is_inside = self.function.range().contains(&target);
        match flow {
            FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch | FlowControl::XbeginXabortXend
                if instruction.op0_kind() == OpKind::NearBranch64 =>
            {
                let is_conditional = flow != FlowControl::UnconditionalBranch;
                let branch = Branch {
                    address: LinkAddr(instruction.ip()),
                    target,
                    length: instruction.len() as u8,
                    is_conditional,
                };
                if !is_inside {
                    self.analysis.exit_jumps.push(branch);
                } else if target - self.function.address < ENTRY_ZONE_BYTES {
                    self.analysis.entry_jumps.push(branch);
                }
                self.max_internal_target = self.max_internal_target.max(if is_inside { target } else { LinkAddr(0) });
                self.analysis.falls_through = is_conditional;
            }
            FlowControl::Call | FlowControl::IndirectCall if instruction.mnemonic() == Mnemonic::Call => {
                // A retpoline calls a label inside itself and overwrites the pushed return address.
                if is_inside
                    && target > get_patch_address(self.elf, self.function)
                    && offsets.has_return_address_on_top()
                {
                    self.analysis.count_only.get_or_insert(CountOnlyReason::UnbalancedStack);
                }
                // A final call, with a frame still on the stack, does not return.
                self.analysis.falls_through = offsets.has_return_address_on_top();
                self.computed_registers = 0;
            }
            FlowControl::IndirectBranch => {
                self.analysis.has_indirect_jump = true;
                self.visit_indirect_jump(instruction);
                self.analysis.falls_through = false;
            }
            FlowControl::Return => {
                let is_unbalanced =
                    self.tracker.is_exact_at_returns() && offsets.above_rsp.is_some_and(|above| above != 0);
                if is_unbalanced || instruction.code() != Code::Retnq {
                    self.analysis.count_only.get_or_insert(CountOnlyReason::UnbalancedStack);
                } else if self.has_unread_flags && !self.function.list_raw_names().any(is_mangled) {
                    self.analysis.count_only.get_or_insert(CountOnlyReason::ReturnsFlags);
                }
                self.analysis.falls_through = false;
            }
            FlowControl::Exception if instruction.is_invalid() => self.analysis.has_undecodable_bytes = true,
            FlowControl::Exception => self.analysis.falls_through = false,
            FlowControl::Interrupt => self.analysis.falls_through = instruction.code() != Code::Int3,
            _ => {}
        }
        if !self.analysis.falls_through {
            self.computed_registers = 0;
        }
    }

    fn visit_indirect_jump(&mut self, instruction: &Instruction) {
        let register = instruction.op0_register();
        self.has_register_jump |= register.is_gpr64();
        if register.is_gpr64() && self.computed_registers >> register.number() & 1 != 0 {
            self.has_computed_jump = true;
        } else if instruction.is_ip_rel_memory_operand() {
            self.analysis.exit_slots.push(LinkAddr(instruction.ip_rel_memory_address()));
        } else {
            // The data scan finds the entries of an absolute table, like any other pointer.
            let table = (instruction.op0_kind() == OpKind::Memory && instruction.memory_base() == Register::None)
                .then(|| LinkAddr(instruction.memory_displacement64()));
            let first_entry = table.and_then(|table| self.elf.get_bytes_from(table)?.first_chunk());
            let is_own = |entry: &[u8; 8]| self.function.range().contains(&LinkAddr(u64::from_le_bytes(*entry)));
            self.analysis.has_indirect_tail_jump |= !first_entry.is_some_and(is_own);
        }
    }

    #[inline]
    fn visit_flags(&mut self, instruction: &Instruction, mnemonic: Mnemonic, flow: FlowControl) {
        use Mnemonic::{Bt, Clc, Cmc, Cmp, Sahf, Stc, Test};
        if matches!(mnemonic, Cmp | Test | Bt | Stc | Clc | Cmc | Sahf) {
            self.has_unread_flags = true;
        } else if self.has_unread_flags {
            self.has_unread_flags =
                flow == FlowControl::Next && instruction.rflags_read() | instruction.rflags_modified() == 0;
        }
    }

    fn finish(mut self) -> (FunctionAnalysis, Vec<LinkAddr>) {
        if let [first, others @ ..] = &self.return_address_uses[..] {
            let other_reason = self.analysis.count_only.replace(CountOnlyReason::UsesReturnAddress);
            self.analysis.only_return_address_use = (others.is_empty() && other_reason.is_none()).then_some(*first);
        }
        self.analysis.falls_through |= self.max_internal_target >= self.code_end || self.analysis.has_undecodable_bytes;
        if self.has_register_jump {
            self.addresses_taken.sort_unstable();
            self.addresses_taken.dedup();
            let tables = (0..self.addresses_taken.len()).filter(|&index| self.read_table(index)).count();
            // Targets of the form label plus offset, as in `goto *(&&base + offsets[i])`, are not resolved.
            let takes_own_label = self.addresses_taken.iter().any(|at| self.function.range().contains(at));
            self.analysis.has_unknown_computed_jump = self.has_computed_jump && (tables == 0 || takes_own_label);
            self.analysis.has_indirect_tail_jump |= tables == 0;
        }
        (self.analysis, self.table_targets)
    }

    /// Reads `addresses_taken[index]` as a table of 32-bit self-relative offsets, and returns whether it is one. Its
    /// length is unknown, so reading stops when the targets are no longer plausibly in this function or its fragments.
    fn read_table(&mut self, index: usize) -> bool {
        const MAX_EXTERNAL_TARGETS: usize = 64;
        let table = self.addresses_taken[index];
        let max_entry_count = self.addresses_taken.get(index + 1).map_or(u64::MAX, |&next| (next - table) / 4);
        let (entries, _) = self.elf.get_bytes_from(table).unwrap_or_default().as_chunks();
        let mut is_table = false;
        let mut external_target_count = 0;
        let mut previous = table;
        for entry in entries.iter().take(max_entry_count as usize) {
            let target = table + i32::from_le_bytes(*entry) as u64;
            let offset = target - self.function.address;
            if offset < self.function.size {
                is_table = true;
                external_target_count = 0;
                self.analysis.table_targets |= if offset < ENTRY_ZONE_BYTES { 1 << offset } else { 0 };
            } else if target == table || external_target_count == MAX_EXTERNAL_TARGETS || !self.elf.is_code(target) {
                break;
            } else {
                external_target_count += usize::from(target != previous);
            }
            self.table_targets.push(target);
            previous = target;
        }
        is_table
    }
}

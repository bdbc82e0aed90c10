//! ThreadSanitizer makes every function pass its return address to `__tsan_func_entry`, for the stacks in its reports.
//!
//! Such a function can be timed if that call is redirected to a thunk, which replaces a return stub's address with the
//! true one. Only the call's displacement changes.

use super::relocate::{encode_displacement, encode_jump};
use super::tail_calls::BranchTarget;
use super::{CodeWrite, DisplacementOverflow, Planner, crosses_page};
use crate::address::{LinkAddr, LoadBias, TargetAddr};
use crate::elf::ElfFunction;
use attach_agent::abi::shared::MAX_SITES;
use attach_agent::abi::x86_64::STUB_BYTES;
use iced_x86::{Code, FlowControl, Instruction, InstructionInfoFactory, OpAccess, OpKind, Register};

const REPORTING_FUNCTION: &str = "__tsan_func_entry";
const DISPLACEMENT_BYTES: u64 = 4;
/// The registers that may hold a copy of the return address. None is callee-saved, so the call kills them all.
const SCRATCH_REGISTERS: [Register; 5] = [Register::RAX, Register::RCX, Register::RDX, Register::RSI, Register::RDI];

/// A function's call of `__tsan_func_entry`.
#[derive(Clone, Copy, Debug)]
pub struct CallerReport {
    pub(super) call_address: LinkAddr,
    call_end: LinkAddr,
    /// The callee, or with `is_indirect` the slot that holds its address.
    target: LinkAddr,
    is_indirect: bool,
}

impl Planner<'_> {
    /// `None` unless the call is the only use that `function` makes of its return address.
    pub(super) fn find_caller_report(&self, function: &ElfFunction<'_>) -> Option<CallerReport> {
        let load_address = self.get_analysis(function).only_return_address_use?;
        let call = find_consuming_call(self.elf.decoder(load_address..function.end()).into_iter())?;
        let is_indirect = call.is_ip_rel_memory_operand();
        let target = LinkAddr(if is_indirect { call.ip_rel_memory_address() } else { call.near_branch_target() });
        let is_report = match if is_indirect { self.resolve_slot(target) } else { self.resolve_target(target) } {
            BranchTarget::Local(callee) => callee.list_raw_names().any(|name| name == REPORTING_FUNCTION),
            BranchTarget::Imported(import) => &*import.name == REPORTING_FUNCTION,
            BranchTarget::Unknown => false,
        };
        let call_end = LinkAddr(call.next_ip());
        (is_report && !crosses_page(call_end - DISPLACEMENT_BYTES, DISPLACEMENT_BYTES)).then_some(CallerReport {
            call_address: LinkAddr(call.ip()),
            call_end,
            target,
            is_indirect,
        })
    }
}

/// The call whose first argument is the value that the first of `instructions` loads, if nothing else uses that value.
fn find_consuming_call(mut instructions: impl Iterator<Item = Instruction>) -> Option<Instruction> {
    let get_scratch_destination = |instruction: &Instruction| {
        let is_move = matches!(instruction.code(), Code::Mov_r64_rm64 | Code::Mov_rm64_r64);
        Some(instruction.op0_register()).filter(|register| is_move && SCRATCH_REGISTERS.contains(register))
    };
    let mut copies = vec![get_scratch_destination(&instructions.next()?)?];
    let mut factory = InstructionInfoFactory::new();
    for instruction in instructions {
        if instruction.flow_control() != FlowControl::Next {
            let is_call = instruction.is_call_near()
                || instruction.is_call_near_indirect() && instruction.is_ip_rel_memory_operand();
            return (is_call && copies.contains(&Register::RDI)).then_some(instruction);
        }
        if instruction.op1_kind() == OpKind::Register && copies.contains(&instruction.op1_register()) {
            copies.push(get_scratch_destination(&instruction)?);
            continue;
        }
        for used in factory.info(&instruction).used_registers() {
            let register = used.register().full_register();
            if used.access() == OpAccess::Write {
                copies.retain(|&copy| copy != register);
            } else if copies.contains(&register) {
                return None;
            }
        }
    }
    None
}

impl CallerReport {
    pub const MAX_THUNK_BYTES: usize = 64;

    /// The thunk for `address`, and the write that redirects the call to it. `stubs` is the first return stub, and
    /// `sites` the table of their return addresses. Like the callee, the thunk may overwrite r11 and the flags.
    pub fn assemble(
        &self,
        bias: LoadBias,
        address: TargetAddr,
        stubs: TargetAddr,
        sites: TargetAddr,
    ) -> Result<(Vec<u8>, CodeWrite), DisplacementOverflow> {
        // shr r11, log2(STUB_BYTES); movabs rdi, sites; mov rdi, [rdi + 8 * r11]
        let lookup = [
            &[0x49, 0xC1, 0xEB, STUB_BYTES.ilog2() as u8, 0x48, 0xBF][..],
            &sites.0.to_le_bytes(),
            &[0x4A, 0x8B, 0x3C, 0xDF],
        ]
        .concat();
        // movabs r11, -stubs; add r11, rdi; cmp r11, size of all stubs; jae past the lookup
        let mut thunk = [
            &[0x49, 0xBB][..],
            &stubs.0.wrapping_neg().to_le_bytes(),
            &[0x49, 0x01, 0xFB, 0x49, 0x81, 0xFB],
            &(STUB_BYTES as u32 * MAX_SITES as u32).to_le_bytes(),
            &[0x73, lookup.len() as u8],
            &lookup,
        ]
        .concat();
        let target = bias.to_target(self.target);
        let jump_address = address + thunk.len() as u64;
        let new_target = if self.is_indirect {
            // jmp [rip + …], and then a slot for the call to read.
            let slot = jump_address + 2 + DISPLACEMENT_BYTES;
            thunk.extend([&[0xFF, 0x25][..], &encode_displacement(slot, target)?, &address.0.to_le_bytes()].concat());
            slot
        } else {
            thunk.extend(encode_jump(jump_address, target)?.iter());
            address
        };
        let call_end = bias.to_target(self.call_end);
        let write = CodeWrite {
            address: call_end - DISPLACEMENT_BYTES,
            original: encode_displacement(call_end, target)?[..].into(),
            replacement: encode_displacement(call_end, new_target)?[..].into(),
        };
        Ok((thunk, write))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use iced_x86::{Decoder, DecoderOptions};

    #[test]
    fn return_address_may_reach_only_the_first_argument_of_the_call() {
        const LOAD_RAX: &[u8] = b"\x48\x8B\x45\x08";
        const COPY_TO_RDI: &[u8] = b"\x48\x89\xC7";
        const COPY_TO_RBX: &[u8] = b"\x48\x89\xC3";
        const STORE_RAX: &[u8] = b"\x48\x89\x06";
        const CLEAR_RDI: &[u8] = b"\x31\xFF";
        const CALL: &[u8] = b"\xE8\0\0\0\0";
        let is_consumed = |between: &[&[u8]]| {
            let code = [LOAD_RAX, &between.concat(), CALL].concat();
            find_consuming_call(Decoder::new(64, &code, DecoderOptions::NONE).into_iter()).is_some()
        };
        assert!(is_consumed(&[COPY_TO_RDI]));
        assert!(!is_consumed(&[]));
        for other_use in [COPY_TO_RBX, STORE_RAX, CLEAR_RDI] {
            assert!(!is_consumed(&[COPY_TO_RDI, other_use]), "{other_use:02x?}");
        }
    }
}

//! Relocation of displaced instructions, and assembly of a patch once its addresses are known.
//!
//! Planning rewrites each instruction into a form that depends on addresses only through a 32-bit displacement or a
//! 64-bit return address. Assembly copies the bytes and fills in those fields.

use super::{JUMP_BYTES, PatchError, Plan};
use crate::address::{LinkAddr, LoadBias, TargetAddr};
use iced_x86::{Code, ConstantOffsets, FlowControl, Instruction, Mnemonic, OpKind, Register};
use serde::{Deserialize, Serialize};
use std::fmt;
use std::ops::Deref;

const JUMP: u8 = 0xE9;
const SHORT_JUMP: u8 = 0xEB;
const NOP: u8 = 0x90;
const INT3: u8 = 0xCC;

/// Up to five bytes, the length of a jump.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PatchBytes {
    bytes: [u8; JUMP_BYTES as usize],
    length: u8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CodeWrite {
    pub address: TargetAddr,
    pub original: PatchBytes,
    pub replacement: PatchBytes,
}

/// An instruction and its displaced copy. The machine state is equivalent at both addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RelocatedInstruction {
    pub original: TargetAddr,
    pub relocated: TargetAddr,
    pub may_fault: bool,
}

/// A jump in a padding slot. When the patch is removed, a thread at `address` must be moved to `original_address`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PaddingJump {
    pub address: TargetAddr,
    pub original_address: TargetAddr,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Patch {
    /// Once `displaced` has been written, the program is valid after each of these writes. The entry's is the last.
    pub writes: Vec<CodeWrite>,
    /// The code that directly follows the probe.
    pub displaced: Vec<u8>,
    /// In address order. A thread at any but the first must be moved when the entry is written.
    pub relocated_instructions: Vec<RelocatedInstruction>,
    pub padding_jumps: Vec<PaddingJump>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("there is no free memory within 2 GiB of both it and the data that it uses")]
pub struct DisplacementOverflow;

/// Five unreachable bytes that can hold a jump.
#[derive(Clone, Copy, Debug)]
pub(super) struct PaddingSlot {
    pub address: LinkAddr,
    pub original: PatchBytes,
}

#[derive(Clone, Debug)]
pub(super) struct DisplacedCode {
    function_start: LinkAddr,
    /// The address after the last original instruction.
    end: LinkAddr,
    code: Vec<u8>,
    instructions: Vec<DisplacedInstruction>,
    falls_through: bool,
    /// Stored after the code, for an emulated call to push.
    return_address: Option<LinkAddr>,
}

#[derive(Clone, Copy, Debug)]
struct DisplacedInstruction {
    original: LinkAddr,
    offset: u16,
    may_fault: bool,
    displacement: Option<Displacement>,
}

/// A 32-bit field that holds the offset of `target` from the end of its instruction.
#[derive(Clone, Copy, Debug)]
struct Displacement {
    target: LinkAddr,
    field: u16,
    instruction_end: u16,
    /// A jump to a displaced instruction targets the copy, whereas a call or a load targets the original.
    is_jump: bool,
}

impl DisplacedCode {
    pub fn new(function_start: LinkAddr, patch_address: LinkAddr) -> Self {
        let code = Vec::with_capacity(24);
        let instructions = Vec::with_capacity(4);
        Self { function_start, end: patch_address, code, instructions, falls_through: true, return_address: None }
    }

    /// Whether execution can continue after the last instruction.
    pub fn falls_through(&self) -> bool {
        self.falls_through
    }

    pub fn end(&self) -> LinkAddr {
        self.end
    }

    pub fn has_instruction_at(&self, original: LinkAddr) -> bool {
        self.find_offset(original).is_some()
    }

    pub fn push(
        &mut self,
        instruction: &Instruction,
        bytes: &[u8],
        offsets: &ConstantOffsets,
    ) -> Result<(), PatchError> {
        let offset = self.code.len() as u16;
        let flow = instruction.flow_control();
        let target = LinkAddr(instruction.near_branch_target());
        let is_near = instruction.op0_kind() == OpKind::NearBranch64;
        let mut displacement = instruction.is_ip_rel_memory_operand().then(|| Displacement {
            target: LinkAddr(instruction.ip_rel_memory_address()),
            field: offset + offsets.displacement_offset() as u16,
            instruction_end: offset + bytes.len() as u16,
            is_jump: false,
        });
        match flow {
            _ if instruction.is_invalid() || instruction.memory_base() == Register::EIP => {
                return Err(PatchError::Immovable);
            }
            FlowControl::Next | FlowControl::Return | FlowControl::IndirectBranch | FlowControl::Exception => {
                self.code.extend(bytes);
            }
            FlowControl::UnconditionalBranch if is_near => displacement = Some(self.push_branch(&[JUMP], target, true)),
            FlowControl::ConditionalBranch if instruction.is_jcc_short_or_near() => {
                let opcode = bytes[bytes.len() - 1 - if instruction.is_jcc_short() { 1 } else { 4 }];
                displacement = Some(self.push_branch(&[0x0F, 0x80 | opcode & 0xF], target, true));
            }
            // `jrcxz` and `loop` have only a short form, so emit: `loop taken; jmp short next; taken: jmp target`.
            FlowControl::ConditionalBranch if is_near => {
                self.code.extend(&bytes[..bytes.len() - 1]);
                displacement = Some(self.push_branch(&[2, SHORT_JUMP, JUMP_BYTES as u8, JUMP], target, true));
            }
            FlowControl::Call if is_near => {
                self.push_return_address(instruction, JUMP_BYTES as u8);
                displacement = Some(self.push_branch(&[JUMP], target, false));
            }
            FlowControl::IndirectCall if instruction.code() == Code::Call_rm64 => {
                self.emulate_indirect_call(instruction, bytes)?
            }
            FlowControl::Call | FlowControl::Interrupt if instruction.code() != Code::Int3 => {
                return Err(PatchError::SystemCall);
            }
            _ => return Err(PatchError::Immovable),
        }
        self.falls_through = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
        self.end = LinkAddr(instruction.next_ip());
        let original = LinkAddr(instruction.ip());
        self.instructions.push(DisplacedInstruction {
            original,
            offset,
            may_fault: may_fault(instruction),
            displacement,
        });
        Ok(())
    }

    fn push_branch(&mut self, opcode: &[u8], target: LinkAddr, is_jump: bool) -> Displacement {
        self.code.extend(opcode);
        self.code.extend([0; 4]);
        let instruction_end = self.code.len() as u16;
        Displacement { target, field: instruction_end - 4, instruction_end, is_jump }
    }

    /// The callee must return to the original code, which has unwind tables. `push [rip + …]` changes no register.
    fn push_return_address(&mut self, call: &Instruction, bytes_between: u8) {
        self.code.extend([0xFF, 0x35, bytes_between, 0, 0, 0]);
        self.return_address = Some(LinkAddr(call.next_ip()));
    }

    /// The target is read first, by a `push` of the same operand, so that a fault leaves the state unchanged. It is
    /// then stored below the return address in the red zone, which is dead at a call and which signal delivery skips.
    fn emulate_indirect_call(&mut self, call: &Instruction, bytes: &[u8]) -> Result<(), PatchError> {
        const POP_BELOW: [u8; 4] = [0x8F, 0x44, 0x24, 0xF0];
        const JUMP_THROUGH_BELOW: [u8; 4] = [0xFF, 0x64, 0x24, 0xF8];
        let opcode = bytes.iter().position(|&byte| byte == 0xFF).filter(|&at| !bytes[..at].contains(&0x66));
        let modrm = self.code.len() + opcode.ok_or(PatchError::Immovable)? + 1;
        self.code.extend(bytes);
        self.code[modrm] |= 0x20;
        self.code.extend(POP_BELOW);
        self.push_return_address(call, JUMP_THROUGH_BELOW.len() as u8);
        self.code.extend(JUMP_THROUGH_BELOW);
        Ok(())
    }

    fn find_offset(&self, original: LinkAddr) -> Option<u64> {
        let first = self.instructions.first()?.original;
        let original = if original == self.function_start { first } else { original };
        self.instructions
            .iter()
            .find(|instruction_copy| instruction_copy.original == original)
            .map(|instruction_copy| instruction_copy.offset.into())
    }
}

fn may_fault(instruction: &Instruction) -> bool {
    use Mnemonic::{Div, Idiv, Lea, Nop};
    let has_memory_operand =
        instruction.op_kinds().any(|kind| kind == OpKind::Memory) && !matches!(instruction.mnemonic(), Lea | Nop);
    has_memory_operand
        || instruction.is_stack_instruction()
        || instruction.is_string_instruction()
        || instruction.is_privileged()
        || matches!(instruction.flow_control(), FlowControl::Exception | FlowControl::IndirectBranch)
        || matches!(instruction.mnemonic(), Div | Idiv)
        // Vector and x87 instructions can raise floating-point exceptions, or be unsupported by this CPU.
        || instruction.op_kinds().next().is_some() && instruction.op0_register() > Register::GS
}

impl Plan {
    /// Whether the instruction at the address `instruction` is displaced.
    pub fn displaces(&self, instruction: LinkAddr) -> bool {
        self.layout.displaced.has_instruction_at(instruction)
    }

    /// The code that the plan overwrites or displaces.
    pub fn code_range(&self) -> std::ops::Range<LinkAddr> {
        self.address..self.layout.displaced.end().max(self.address + self.layout.overwritten.len() as u64)
    }

    /// Inserts `byte_count` `nop`s before the displaced `marker`, for a probe to overwrite. They start at the
    /// `relocated` address of the marker's [`RelocatedInstruction`].
    pub fn with_probe_space(mut self, marker: LinkAddr, byte_count: u16) -> Self {
        let displaced = &mut self.layout.displaced;
        if let Some(index) =
            displaced.instructions.iter().position(|instruction_copy| instruction_copy.original == marker)
        {
            let at = usize::from(displaced.instructions[index].offset);
            displaced.code.splice(at..at, std::iter::repeat_n(NOP, byte_count.into()));
            for later in &mut displaced.instructions[index + 1..] {
                later.offset += byte_count;
                later.displacement = later.displacement.map(|old| Displacement {
                    field: old.field + byte_count,
                    instruction_end: old.instruction_end + byte_count,
                    ..old
                });
            }
        }
        self
    }

    /// The exact size of [`Patch::displaced`].
    pub fn displaced_size(&self) -> usize {
        let displaced = &self.layout.displaced;
        let trailer_bytes = if displaced.return_address.is_some() {
            8
        } else {
            JUMP_BYTES as usize * usize::from(displaced.falls_through)
        };
        displaced.code.len() + trailer_bytes
    }

    /// The patch for a module loaded with `bias`. The probe starts at `probe_address` and falls through to
    /// `displaced_address`.
    pub fn assemble(
        &self,
        bias: LoadBias,
        probe_address: TargetAddr,
        displaced_address: TargetAddr,
    ) -> Result<Patch, DisplacementOverflow> {
        let layout = &self.layout;
        let displaced = &self.layout.displaced;
        let find_copy = |original: LinkAddr| displaced.find_offset(original).map(|offset| displaced_address + offset);
        let mut patch = Patch { displaced: Vec::with_capacity(self.displaced_size()), ..Patch::default() };
        patch.displaced.extend(&displaced.code);
        for instruction_copy in &displaced.instructions {
            let original = bias.to_target(instruction_copy.original);
            let relocated = displaced_address + instruction_copy.offset.into();
            patch.relocated_instructions.push(RelocatedInstruction {
                original,
                relocated,
                may_fault: instruction_copy.may_fault,
            });
            if let Some(Displacement { target, field, instruction_end, is_jump }) = instruction_copy.displacement {
                let target = find_copy(target).filter(|_| is_jump).unwrap_or(bias.to_target(target));
                patch.displaced[field.into()..][..4]
                    .copy_from_slice(&encode_displacement(displaced_address + instruction_end.into(), target)?);
            }
        }
        if let Some(return_address) = displaced.return_address {
            patch.displaced.extend(bias.to_target(return_address).0.to_le_bytes());
        } else if displaced.falls_through {
            patch.displaced.extend(
                encode_jump(displaced_address + displaced.code.len() as u64, bias.to_target(displaced.end))?.iter(),
            );
        }

        // Writes a jump into `slot`, and returns the 8-bit displacement of the slot.
        let fill_slot = |patch: &mut Patch,
                         slot: PaddingSlot,
                         instruction_end: LinkAddr,
                         to: TargetAddr,
                         original_address: LinkAddr| {
            let at = bias.to_target(slot.address);
            if patch.padding_jumps.iter().all(|filled| filled.address != at) {
                patch.writes.push(CodeWrite {
                    address: at,
                    original: slot.original,
                    replacement: encode_jump(at, to)?,
                });
                patch
                    .padding_jumps
                    .push(PaddingJump { address: at, original_address: bias.to_target(original_address) });
            }
            Ok((slot.address - instruction_end) as u8)
        };
        for branch in &layout.redirected {
            let copy = find_copy(branch.target).unwrap_or(displaced_address);
            let replacement = match branch.slot {
                Some(slot) => [fill_slot(&mut patch, slot, branch.end, copy, branch.target)?][..].into(),
                None => encode_displacement(bias.to_target(branch.end), copy)?[..].into(),
            };
            let at = bias.to_target(branch.end - branch.original_displacement.len() as u64);
            patch.writes.push(CodeWrite { address: at, original: branch.original_displacement, replacement });
        }
        let at = bias.to_target(layout.patch_address);
        let replacement = match layout.slot {
            Some(slot) => [
                SHORT_JUMP,
                fill_slot(&mut patch, slot, layout.patch_address + 2, probe_address, layout.patch_address)?,
            ][..]
                .into(),
            None if self.is_breakpoint => [INT3][..].into(),
            None => encode_jump(at, probe_address)?,
        };
        patch.writes.push(CodeWrite { address: at, original: layout.overwritten, replacement });
        Ok(patch)
    }
}

pub(super) fn encode_displacement(
    instruction_end: TargetAddr,
    to: TargetAddr,
) -> Result<[u8; 4], DisplacementOverflow> {
    i32::try_from((to - instruction_end) as i64).map(i32::to_le_bytes).map_err(|_| DisplacementOverflow)
}

pub(super) fn encode_jump(at: TargetAddr, to: TargetAddr) -> Result<PatchBytes, DisplacementOverflow> {
    let [a, b, c, d] = encode_displacement(at + JUMP_BYTES, to)?;
    Ok([JUMP, a, b, c, d][..].into())
}

impl From<&[u8]> for PatchBytes {
    /// Panics if `source` is longer than five bytes.
    fn from(source: &[u8]) -> Self {
        let mut short = Self { length: source.len() as u8, ..Self::default() };
        short.bytes[..source.len()].copy_from_slice(source);
        short
    }
}

impl Deref for PatchBytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.bytes.len().min(self.length.into())]
    }
}

impl fmt::Debug for PatchBytes {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:02x?}", &**self)
    }
}

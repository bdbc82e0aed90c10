//! Symbolic execution of a function's prologue. Debug information often gives argument locations only for the code
//! after it, especially without optimization, but the probe runs before it.

use super::{ARGUMENT_REGISTERS, RAX, RBP, RSP, ST0, XMM0, get_dwarf_number, microsoft};
use crate::address::LinkAddr;
use crate::dwarf::location::{ByteSource, Slot};
use crate::elf::{ElfFile, ElfFunction};
use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register};
use rustc_hash::FxHashMap;

const MAX_INSTRUCTION_COUNT: usize = 512;

/// A realigned stack pointer has an unknown distance from the entry's. This offset keeps the two frames apart.
const REALIGNED_FRAME_OFFSET: i64 = -1 << 40;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SymbolicAddress {
    /// The offset from the return address slot.
    Frame(i64),
    /// The offset from the address that `pointer` held at the entry.
    Pointee { pointer: Slot, offset: i64 },
}

/// A byte, expressed in terms of the machine state at the function's entry.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SymbolicByte {
    Unknown,
    Known(ByteSource),
    /// The byte at this index of an address.
    Address(SymbolicAddress, u8),
}

/// The least significant byte first. Bytes beyond the end are unknown.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct SymbolicValue(pub Vec<SymbolicByte>);

#[derive(Clone)]
pub(crate) struct PrologueState {
    /// Keyed by DWARF register number.
    registers: FxHashMap<u8, SymbolicValue>,
    /// Keyed by the offset from the return address slot.
    frame: FxHashMap<i64, SymbolicByte>,
    /// The first value that each byte of the frame got, which for the slot of a parameter is the argument.
    first_stores: FxHashMap<i64, SymbolicByte>,
    /// The `long double` values that have been loaded and not changed since.
    x87_stack: Vec<SymbolicValue>,
    has_read_local: bool,
}

impl SymbolicAddress {
    pub fn plus(self, bytes: i64) -> Self {
        match self {
            Self::Frame(offset) => Self::Frame(offset.wrapping_add(bytes)),
            Self::Pointee { pointer, offset } => Self::Pointee { pointer, offset: offset.wrapping_add(bytes) },
        }
    }
}

impl SymbolicValue {
    pub fn from_start(first: ByteSource, size: u32) -> Self {
        Self(
            (0..size)
                .map(|index| first.checked_add(index).map_or(SymbolicByte::Unknown, SymbolicByte::Known))
                .collect(),
        )
    }

    pub fn from_constant(bytes: &[u8]) -> Self {
        Self(bytes.iter().map(|&byte| SymbolicByte::Known(ByteSource::Constant(byte))).collect())
    }

    pub fn from_address(address: SymbolicAddress) -> Self {
        match address {
            SymbolicAddress::Pointee { pointer, offset: 0 } => Self::from_start(ByteSource::Direct(pointer), 8),
            _ => Self((0..8).map(|index| SymbolicByte::Address(address, index)).collect()),
        }
    }

    pub fn to_address(&self) -> Option<SymbolicAddress> {
        let address = match *self.0.first()? {
            SymbolicByte::Known(ByteSource::Direct(pointer)) => SymbolicAddress::Pointee { pointer, offset: 0 },
            SymbolicByte::Address(address, _) => address,
            _ => return None,
        };
        self.0.starts_with(&Self::from_address(address).0).then_some(address)
    }

    /// Truncates the value, or extends it with unknown bytes.
    pub fn resize(mut self, size: usize) -> Self {
        self.0.resize(size, SymbolicByte::Unknown);
        self
    }

    /// Unknown unless `bits` is a whole number of bytes.
    pub fn shift_right(&self, bits: u64) -> Self {
        Self(self.0.get((bits / 8) as usize..).filter(|_| bits.is_multiple_of(8)).unwrap_or_default().to_vec())
    }

    /// Keeps the bytes that `mask` does not change. Compilers normalize a `bool` with a mask of 1.
    pub fn apply_mask(&self, mask: u64) -> Self {
        let bytes = self.0.iter().zip(mask.to_le_bytes()).enumerate().map(|(index, (&byte, mask_byte))| {
            if mask_byte == 0xff || index == 0 && mask == 1 { byte } else { SymbolicByte::Unknown }
        });
        Self(bytes.collect())
    }
}

impl PrologueState {
    /// With `has_any_convention`, arguments may also be in the registers that System V does not use for them.
    pub fn at_entry(has_any_convention: bool) -> Self {
        let others = [RAX].into_iter().chain(10..16).chain(XMM0 + 8..ST0).filter(|_| has_any_convention);
        let registers = ARGUMENT_REGISTERS.into_iter().chain(XMM0..XMM0 + 8).chain(others).map(|number| {
            let size = if number < XMM0 { 8 } else { 64 };
            (number, SymbolicValue::from_start(ByteSource::Direct(Slot::from_register(number)), size))
        });
        Self {
            registers: registers.chain([(RSP, SymbolicValue::from_address(SymbolicAddress::Frame(0)))]).collect(),
            frame: FxHashMap::default(),
            first_stores: FxHashMap::default(),
            x87_stack: Vec::new(),
            has_read_local: false,
        }
    }

    /// The state at `address`, given the one at the entry. `None` if a branch or a call precedes it.
    pub fn advance_to(&self, elf: &ElfFile, function: &ElfFunction<'_>, address: LinkAddr) -> Option<Self> {
        let (state, reached) = self.execute_until(elf, function, address);
        (reached == address).then_some(state)
    }

    /// The state for locations that apply to the whole body, given the one at the entry: that at the first branch or
    /// call, with `rsp` and `rbp` as the prologue leaves them and the first value of each frame slot.
    pub fn advance_to_body(&self, elf: &ElfFile, function: &ElfFunction<'_>) -> Self {
        let instructions: Vec<Instruction> = elf.decoder(function.range()).into_iter().collect();
        let later = &instructions[count_frame_instructions(&instructions)..];
        let end = later.first().map_or(function.end(), |first| LinkAddr(first.ip()));
        let (after_frame_setup, _) = self.execute_until(elf, function, end);
        let (mut state, _) = self.execute_until(elf, function, function.end());
        state.frame = state.first_stores.clone();
        state.set_register(RBP, after_frame_setup.get_register(RBP));
        // A frame that is set up later, on some paths only or by a loop that probes the stack, is not tracked.
        let has_no_frame = after_frame_setup.get_register(RSP) == self.get_register(RSP);
        let completes_frame = |it: &Instruction| match it.mnemonic() {
            Mnemonic::Sub if it.op0_register() == Register::RSP => {
                has_no_frame || !it.try_immediate(1).is_ok_and(|bytes| bytes < attach_agent::abi::PAGE_BYTES as u64)
            }
            mnemonic => has_no_frame && mnemonic == Mnemonic::Push,
        };
        let is_complete = !later.iter().any(completes_frame);
        state.set_register(
            RSP,
            if is_complete { after_frame_setup.get_register(RSP) } else { SymbolicValue::default() },
        );
        state
    }

    pub fn get_register(&self, number: u8) -> SymbolicValue {
        self.registers.get(&number).cloned().unwrap_or_default()
    }

    pub fn load(&self, address: SymbolicAddress, size: usize) -> SymbolicValue {
        let load_byte = |address| match address {
            SymbolicAddress::Frame(offset) => self.frame.get(&offset).copied().or_else(|| {
                let offset = u32::try_from(offset).ok().filter(|&offset| offset >= 8)?;
                Some(SymbolicByte::Known(ByteSource::Direct(Slot::Stack(offset))))
            }),
            SymbolicAddress::Pointee { pointer, offset } => {
                Some(SymbolicByte::Known(ByteSource::Indirect { pointer, offset: offset.try_into().ok()? }))
            }
        };
        let bytes = (0..size as i64).map(|index| load_byte(address.plus(index)).unwrap_or(SymbolicByte::Unknown));
        SymbolicValue(bytes.collect())
    }

    fn store(&mut self, address: Option<SymbolicAddress>, value: &SymbolicValue) {
        let Some(SymbolicAddress::Frame(start)) = address else { return };
        // Any other store above the return address is an assignment to a parameter that was passed there.
        let is_initial = start < 8 || !self.has_read_local && is_home_slot(start, value);
        for (&byte, index) in value.0.iter().zip(0..) {
            self.frame.insert(start.wrapping_add(index), byte);
            if is_initial {
                self.first_stores.entry(start.wrapping_add(index)).or_insert(byte);
            }
        }
    }

    fn execute_until(&self, elf: &ElfFile, function: &ElfFunction<'_>, until: LinkAddr) -> (Self, LinkAddr) {
        let mut state = self.clone();
        let mut reached = function.address;
        let mut factory = InstructionInfoFactory::new();
        for instruction in elf.decoder(function.range()).into_iter().take(MAX_INSTRUCTION_COUNT) {
            let is_straight = instruction.flow_control() == FlowControl::Next && !instruction.is_string_instruction();
            if reached >= until || !is_straight {
                break;
            }
            state.execute(&instruction, &mut factory);
            reached = LinkAddr(instruction.next_ip());
        }
        (state, reached)
    }

    fn compute_address(&self, instruction: &Instruction) -> Option<SymbolicAddress> {
        let is_plain = instruction.memory_index() == Register::None && instruction.segment_prefix() == Register::None;
        let base = get_dwarf_number(instruction.memory_base()).filter(|_| is_plain)?;
        Some(self.get_register(base).to_address()?.plus(instruction.memory_displacement64() as i64))
    }

    fn read_operand(&mut self, instruction: &Instruction, index: u32) -> SymbolicValue {
        let register = instruction.op_register(index);
        match instruction.op_kind(index) {
            OpKind::Memory => self.compute_address(instruction).map_or_default(|address| {
                self.has_read_local |= matches!(address, SymbolicAddress::Frame(..0));
                self.load(address, instruction.memory_size().size())
            }),
            OpKind::Register => get_dwarf_number(register).map_or_default(|number| {
                self.get_register(number).shift_right(8 * u64::from(is_high_byte(register))).resize(register.size())
            }),
            _ => SymbolicValue::default(),
        }
    }

    /// The value of the first operand after `instruction`.
    fn compute_result(&mut self, instruction: &Instruction) -> SymbolicValue {
        use Mnemonic::*;
        let is_stack_pointer = instruction.op0_register() == Register::RSP;
        match (instruction.mnemonic(), instruction.op_count(), instruction.try_immediate(1)) {
            (
                Mov | Movzx | Movsx | Movsxd | Movaps | Movapd | Movups | Movupd | Movdqa | Movdqu | Vmovaps | Vmovapd
                | Vmovups | Vmovupd | Vmovdqa | Vmovdqu,
                2,
                _,
            ) => self.read_operand(instruction, 1),
            (Movd | Vmovd | Movss | Vmovss, 2, _) => self.read_operand(instruction, 1).resize(4),
            (Movq | Vmovq | Movsd | Vmovsd | Movlps | Movlpd | Vmovlps | Vmovlpd, 2, _) => {
                self.read_operand(instruction, 1).resize(8)
            }
            (Pextrw | Vpextrw, 3, _) if instruction.immediate8() == 0 => self.read_operand(instruction, 1).resize(2),
            (Pinsrw, 3, _) if instruction.immediate8() == 0 => self.read_operand(instruction, 1).resize(2),
            (Lea, ..) => self.compute_address(instruction).map_or_default(SymbolicValue::from_address),
            (mnemonic @ (Add | Sub), _, Ok(bytes)) if is_stack_pointer => {
                let distance = if mnemonic == Add { bytes } else { bytes.wrapping_neg() };
                self.offset_stack_pointer(distance as i64).map_or_default(SymbolicValue::from_address)
            }
            (And, _, Ok(_)) if is_stack_pointer => {
                SymbolicValue::from_address(SymbolicAddress::Frame(REALIGNED_FRAME_OFFSET))
            }
            (And, _, Ok(mask)) => self.read_operand(instruction, 0).apply_mask(mask),
            (Shr, _, Ok(bits)) => self.read_operand(instruction, 0).shift_right(bits),
            _ => SymbolicValue::default(),
        }
    }

    fn offset_stack_pointer(&self, bytes: i64) -> Option<SymbolicAddress> {
        Some(self.get_register(RSP).to_address()?.plus(bytes))
    }

    fn execute(&mut self, instruction: &Instruction, factory: &mut InstructionInfoFactory) {
        let address = self.compute_address(instruction);
        let memory_size = instruction.memory_size().size();
        let mut result = self.compute_result(instruction);
        match instruction.mnemonic() {
            Mnemonic::Push => {
                let value = self.read_operand(instruction, 0).resize(8);
                let top = self.offset_stack_pointer(-8);
                // A push may only allocate a slot. What matters is the address that gcc saves when it realigns the stack.
                if matches!(value.to_address(), Some(SymbolicAddress::Frame(_))) {
                    self.store(top, &value);
                }
                return self.set_register(RSP, top.map_or_default(SymbolicValue::from_address));
            }
            Mnemonic::Fld if memory_size == 10 => {
                let value = self.read_operand(instruction, 0);
                return self.x87_stack.push(value);
            }
            Mnemonic::Fstp if memory_size == 10 => result = self.x87_stack.pop().unwrap_or_default(),
            _ if instruction.fpu_stack_increment_info() != Default::default() || instruction.op0_register().is_st() => {
                self.x87_stack.clear()
            }
            _ if is_stack_probe(instruction) => return,
            _ => {}
        }
        let is_written =
            |access| !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::None | OpAccess::NoMemAccess);
        let info = factory.info(instruction);
        for used in info.used_registers().iter().filter(|used| is_written(used.access())) {
            get_dwarf_number(used.register()).inspect(|number| _ = self.registers.remove(number));
        }
        let destination = instruction.op0_register();
        match get_dwarf_number(destination) {
            _ if !is_written(info.op0_access()) || is_high_byte(destination) => {}
            Some(number) => self.set_register(number, result.resize(destination.size())),
            None if instruction.op0_kind() == OpKind::Memory => self.store(address, &result.resize(memory_size)),
            None => {}
        }
    }

    fn set_register(&mut self, number: u8, value: SymbolicValue) {
        self.registers.insert(number, value);
    }
}

fn is_high_byte(register: Register) -> bool {
    matches!(register, Register::AH | Register::BH | Register::CH | Register::DH)
}

/// Whether `offset` is in the Microsoft convention's home area, and `value` is from a register that may be spilled there.
fn is_home_slot(offset: i64, value: &SymbolicValue) -> bool {
    let Some(SymbolicByte::Known(ByteSource::Direct(Slot::Register { number, byte: 0 }))) = value.0.first() else {
        return false;
    };
    let mut registers = microsoft::INTEGER_REGISTERS.into_iter().chain(XMM0..XMM0 + 4);
    (8..40).contains(&offset) && registers.any(|register| register == *number)
}

fn is_stack_probe(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Mov | Mnemonic::Or)
        && instruction.memory_base() == Register::RSP
        && instruction.memory_displacement64() == 0
        && instruction.try_immediate(1).is_ok_and(|value| value == 0)
}

/// The number of leading `instructions` that save registers and allocate the frame. Pushes of the arguments of a first
/// call may follow them directly.
fn count_frame_instructions(instructions: &[Instruction]) -> usize {
    let is_saved = |register: Register| {
        // A push of `rax` allocates a word.
        matches!(register, Register::RAX | Register::RBX | Register::RBP)
            || (Register::R12..=Register::R15).contains(&register)
            || instructions.iter().any(|it| it.mnemonic() == Mnemonic::Pop && it.op0_register() == register)
    };
    let mut is_allocated = false;
    let mut builds_frame = |(index, instruction): (usize, &Instruction)| match instruction.mnemonic() {
        Mnemonic::Endbr64 | Mnemonic::Nop => true,
        Mnemonic::Push => !is_allocated && is_saved(instruction.op0_register()),
        Mnemonic::Sub | Mnemonic::Add | Mnemonic::And if instruction.op0_register() == Register::RSP => {
            let precedes_push = instructions.get(index + 1).is_some_and(|next| next.mnemonic() == Mnemonic::Push);
            let aligns_arguments = precedes_push && instruction.try_immediate(1).is_ok_and(|bytes| bytes == 8);
            is_allocated = instruction.mnemonic() != Mnemonic::And;
            !aligns_arguments
        }
        Mnemonic::Mov if (instruction.op0_register(), instruction.op1_register()) == (Register::RBP, Register::RSP) => {
            true
        }
        _ => is_stack_probe(instruction),
    };
    instructions.iter().enumerate().take_while(|&item| builds_frame(item)).count()
}

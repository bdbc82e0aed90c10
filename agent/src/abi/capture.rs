//! Capture programs, which tell the agent which values to record at an entry, an exit or a marker.
//!
//! A program is a sequence of words in [`super::private::RunState::programs`]. It has one accumulator and no jumps.

use super::x86_64::{is_argument_register, spill};

/// The maximum length of a recorded string.
pub const MAX_STRING_BYTES: usize = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Op {
    /// Loads a register, by DWARF number, into the accumulator.
    Register(u8),
    Constant(i64),
    Add(i64),
    AddScaled {
        register: u8,
        scale: u8,
    },
    ShiftRight(u8),
    /// Loads this many bytes from the address in the accumulator. If they cannot be read, the value is unreadable.
    Load(u8),
    /// An unchecked `Load` of a word that is known to be mapped, such as an argument on the stack.
    LoadFromStack,
    Emit,
    /// `Register` and `Emit` in one.
    EmitRegister(u8),
    /// Saves the accumulator as the length for `EmitString`.
    SaveLength,
    /// Emits the string at the address in the accumulator, up to a NUL or with the saved length.
    EmitString {
        ends_in_nul: bool,
    },
    End,
}

impl Op {
    /// Operands keep their low 56 bits.
    pub const fn encode(self) -> u64 {
        let (kind, operand) = match self {
            Self::End => (0, 0),
            Self::Register(register) => (1, register as i64),
            Self::Constant(value) => (2, value),
            Self::Add(offset) => (3, offset),
            Self::AddScaled { register, scale } => (4, register as i64 | (scale as i64) << 8),
            Self::ShiftRight(bits) => (5, bits as i64),
            Self::Load(bytes) => (6, bytes as i64),
            Self::LoadFromStack => (7, 0),
            Self::Emit => (8, 0),
            // The assembly reads only the second byte.
            Self::EmitRegister(register) => (11, register as i64 | (spill::get_register_slot(register) as i64) << 8),
            Self::SaveLength => (9, 0),
            Self::EmitString { ends_in_nul } => (10, ends_in_nul as i64),
        };
        (operand << 8) as u64 | kind
    }

    #[inline(always)]
    pub const fn decode(word: u64) -> Self {
        let operand = word as i64 >> 8;
        match word as u8 {
            1 => Self::Register(operand as u8),
            2 => Self::Constant(operand),
            3 => Self::Add(operand),
            4 => Self::AddScaled { register: operand as u8, scale: (operand >> 8) as u8 },
            5 => Self::ShiftRight(operand as u8),
            6 => Self::Load(operand as u8),
            7 => Self::LoadFromStack,
            8 => Self::Emit,
            9 => Self::SaveLength,
            10 => Self::EmitString { ends_in_nul: operand != 0 },
            11 => Self::EmitRegister(operand as u8),
            _ => Self::End,
        }
    }
}

/// The capture programs and flags of a probe whose descriptor has [`super::private::Descriptor::HAS_CAPTURE`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CaptureConfig(pub u64);

impl CaptureConfig {
    /// The function is a root: only calls beneath a root are timed.
    pub const ROOT: u64 = 1 << 48;
    /// Take a snapshot of the thread's perf counters at the start, or at the end, of the call or region.
    pub const SNAPSHOT_AT_ENTRY: u64 = 1 << 49;
    pub const SNAPSHOT_AT_EXIT: u64 = 1 << 50;

    /// The top byte is the length of the entry program, if that only emits integer argument registers.
    const REGISTERS_SHIFT: u32 = 56;

    /// The bits that let the assembly run `program` at an entry, or 0 if it needs the slow path.
    pub fn compute_fast_path_bits(program: &[Op]) -> u64 {
        let is_argument = |op: &&Op| matches!(op, Op::EmitRegister(number) if is_argument_register(*number));
        let length = program.iter().take_while(is_argument).count();
        if length <= 8 && program[length..] == [Op::End] { (length as u64) << Self::REGISTERS_SHIFT } else { 0 }
    }

    /// `entry_program` and `exit_program` are the indices of the programs' first words. Index 0 is an empty program.
    pub const fn new(entry_program: u32, exit_program: u32, flags: u64) -> Self {
        Self(entry_program as u64 | (exit_program as u64) << 24 | flags)
    }

    /// A marker has only an entry program. The field of the exit program holds its number.
    pub const fn for_marker(program: u32, site: u32, flags: u64) -> Self {
        Self::new(program, site + 1, flags)
    }

    pub const fn get_marker_number(self) -> Option<u32> {
        (self.get_exit_program() as u32).checked_sub(1)
    }

    pub const fn get_entry_program(self) -> usize {
        self.0 as usize & 0xff_ffff
    }

    pub const fn get_exit_program(self) -> usize {
        (self.0 >> 24) as usize & 0xff_ffff
    }

    pub const fn get_flags(self) -> u64 {
        self.0 & 0xff << 48
    }

    pub const fn get_fast_path_bits(self) -> u64 {
        self.0 & 0xff << Self::REGISTERS_SHIFT
    }

    /// Whether the exit, too, must take the slow path.
    pub const fn affects_exit(self) -> bool {
        self.get_exit_program() != 0 || self.get_flags() != 0
    }
}

/// A flag in the length word that precedes a string's bytes: the string was truncated.
pub const STRING_TRUNCATED: u64 = 1 << 32;
/// A flag in the same word: the address of the string was 0.
pub const STRING_NULL: u64 = 1 << 33;

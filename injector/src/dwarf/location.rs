//! The location of each byte of a value, in terms of the machine state at a function's entry or exit.

use crate::address::LinkAddr;
use crate::signature::{Base, Step, ValueSource};
use attach_agent::abi::x86_64::{NEXT_REGISTER_WORD, RSP};

/// Only the first bytes of a larger value are located.
pub(crate) const MAX_LOCATED_BYTES: u64 = 512;

/// Beyond this offset from the return address the stack is read with fault-safe loads, in case the debug information is
/// wrong.
const MAX_DIRECT_STACK_OFFSET: u32 = 256;

/// One byte of a register or of the stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    Register {
        /// The DWARF number.
        number: u8,
        byte: u8,
    },
    /// The offset from the return address slot.
    Stack(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ByteSource {
    Direct(Slot),
    /// In memory, at `offset` from the address whose first byte is in `pointer`.
    Indirect {
        pointer: Slot,
        offset: u32,
    },
    Constant(u8),
    /// One byte of a constant address in the function's module.
    ModuleAddress {
        address: LinkAddr,
        byte: u8,
    },
}

/// The source of each byte of a value. A byte that is `None` or beyond the end has none.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct ValueLocation(pub Vec<Option<ByteSource>>);

impl Slot {
    pub fn from_register(number: u8) -> Self {
        Self::Register { number, byte: 0 }
    }

    pub fn checked_add(self, bytes: u32) -> Option<Self> {
        Some(match self {
            Self::Register { number, byte } => {
                Self::Register { number, byte: byte.checked_add(bytes.try_into().ok()?)? }
            }
            Self::Stack(offset) => Self::Stack(offset.checked_add(bytes)?),
        })
    }

    pub fn get_register(self) -> Option<u8> {
        if let Self::Register { number, .. } = self { Some(number) } else { None }
    }

    /// How to read up to `size` bytes from here, and how many of them that yields.
    fn read_word(self, size: u8) -> Option<(ValueSource, u8)> {
        let (base, skipped_bytes) = match self {
            Self::Register { number, byte } => {
                (Base::Register(number.checked_add((byte / 8).checked_mul(NEXT_REGISTER_WORD)?)?), byte % 8)
            }
            Self::Stack(offset @ MAX_DIRECT_STACK_OFFSET..) => {
                return Some((ValueSource::register(RSP).then(Step::Add(offset.into())).then(Step::Load(size)), size));
            }
            Self::Stack(offset) => (Base::Stack(offset - offset % 8), (offset % 8) as u8),
        };
        let steps = Vec::from_iter((skipped_bytes > 0).then_some(Step::ShiftRight(8 * skipped_bytes)));
        Some((ValueSource { base, steps }, size.min(8 - skipped_bytes)))
    }
}

impl ByteSource {
    /// The source of the byte that is `bytes` further on in the same storage.
    pub fn checked_add(self, bytes: u32) -> Option<Self> {
        match self {
            Self::Direct(slot) => slot.checked_add(bytes).map(Self::Direct),
            Self::Indirect { pointer, offset } => Some(Self::Indirect { pointer, offset: offset.checked_add(bytes)? }),
            Self::ModuleAddress { address, byte } => {
                Some(Self::ModuleAddress { address, byte: byte.checked_add(bytes.try_into().ok()?)? })
            }
            Self::Constant(_) => None,
        }
    }

    /// Where the byte, or the pointer to it, is passed. `None` for a constant.
    pub fn get_slot(self) -> Option<Slot> {
        match self {
            Self::Direct(slot) | Self::Indirect { pointer: slot, .. } => Some(slot),
            Self::Constant(_) | Self::ModuleAddress { .. } => None,
        }
    }
}

impl ValueLocation {
    /// `size` consecutive bytes.
    pub fn from_start(first: ByteSource, size: u64) -> Self {
        Self((0..size.min(MAX_LOCATED_BYTES) as u32).map(|index| first.checked_add(index)).collect())
    }

    pub fn from_register(number: u8, size: u64) -> Self {
        Self::from_start(ByteSource::Direct(Slot::from_register(number)), size)
    }

    pub fn from_pointer(pointer: Slot, size: u64) -> Self {
        Self::from_start(ByteSource::Indirect { pointer, offset: 0 }, size)
    }

    pub fn get_byte(&self, offset: usize) -> Option<ByteSource> {
        *self.0.get(offset)?
    }

    pub fn is_empty(&self) -> bool {
        self.0.iter().all(Option::is_none)
    }

    pub fn list_slots(&self) -> impl Iterator<Item = Slot> {
        self.0.iter().flatten().filter_map(|source| source.get_slot())
    }

    pub fn list_registers(&self) -> impl Iterator<Item = u8> {
        self.list_slots().filter_map(Slot::get_register)
    }

    /// Forgets each byte for whose offset and source `predicate` is false.
    pub fn retain(&mut self, predicate: impl Fn(usize, ByteSource) -> bool) {
        for (offset, source) in self.0.iter_mut().enumerate() {
            source.take_if(|source| !predicate(offset, *source));
        }
    }

    /// Takes the bytes that have no source from `other`.
    pub fn fill_from(&mut self, other: &Self) {
        self.0.resize(self.0.len().max(other.0.len()), None);
        for (source, other) in self.0.iter_mut().zip(&other.0) {
            *source = source.or(*other);
        }
    }

    /// Whether some byte has different sources in the two.
    pub fn contradicts(&self, other: &Self) -> bool {
        self.0.iter().zip(&other.0).any(|pair| matches!(pair, (Some(left), Some(right)) if left != right))
    }

    /// The words that hold the `size` bytes at `offset`, each with the number of its low bytes that count.
    pub fn split_into_words(&self, offset: u64, size: u64) -> Option<Vec<(ValueSource, u8)>> {
        let mut rest = self.0.get(offset as usize..)?.get(..size as usize)?;
        let mut words = Vec::new();
        while !rest.is_empty() {
            let (source, size) = read_word(&rest[..rest.len().min(8)])?;
            words.push((source, size));
            rest = &rest[size.into()..];
        }
        Some(words)
    }
}

/// How to read the longest prefix of `bytes` that one word holds, and its length.
fn read_word(bytes: &[Option<ByteSource>]) -> Option<(ValueSource, u8)> {
    let first = bytes[0]?;
    let size = bytes.iter().zip(0..).take_while(|&(source, index)| *source == first.checked_add(index)).count() as u8;
    let from_base = |base| ValueSource { base, steps: Vec::new() };
    match first {
        ByteSource::Direct(slot) => slot.read_word(size),
        ByteSource::Indirect { pointer, offset } => {
            let (mut source, _) = pointer.read_word(8)?;
            source.steps.extend((offset > 0).then_some(Step::Add(offset.into())));
            Some((source.then(Step::Load(size)), size))
        }
        ByteSource::ModuleAddress { address, byte } => (byte == 0).then(|| (from_base(Base::Address(address)), size)),
        ByteSource::Constant(_) => {
            let constants = bytes.iter().map_while(|source| match source {
                Some(ByteSource::Constant(byte)) => Some(i64::from(*byte)),
                _ => None,
            });
            let value = constants.clone().zip(0..).fold(0, |value, (byte, index)| value | byte << (8 * index));
            // An operand of a capture program has 56 bits.
            let size = if value << 8 >> 8 == value { constants.count() as u8 } else { 7 };
            Some((from_base(Base::Constant(value << 8 >> 8)), size))
        }
    }
}

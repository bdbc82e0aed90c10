//! The description of the values that a probe records: how each is computed, and how it is formatted.

use crate::address::LinkAddr;
use serde::{Deserialize, Serialize};
use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Signature {
    pub arguments: Vec<Capture>,
    pub results: Vec<Capture>,
    /// Why values are omitted, or recorded as raw registers.
    pub note: Option<String>,
}

/// One value to record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Capture {
    pub name: String,
    pub type_name: Option<String>,
    pub shape: Shape,
}

/// How to compute a 64-bit word. A narrower value is in its low bytes, and the other bytes are ignored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ValueSource {
    pub base: Base,
    pub steps: Vec<Step>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Base {
    /// A DWARF register number. For a wider register it also selects 64 bits. At an entry and at an exit, the stack
    /// pointer points to the return address, and not every callee-saved register is available.
    Register(u8),
    /// It must fit in 56 bits.
    Constant(i64),
    /// An address in the function's module.
    Address(LinkAddr),
    /// The word at this offset from the stack pointer, which is known to be mapped. Cheaper than a `Load`.
    Stack(u32),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Step {
    Add(i64),
    AddScaled {
        register: u8,
        scale: u8,
    },
    ShiftRight(u8),
    /// Loads this many bytes through a system call, which cannot fault.
    Load(u8),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Shape {
    Scalar(ValueSource, Scalar),
    /// The source computes the string's address.
    CString(ValueSource),
    String {
        address: ValueSource,
        length: ValueSource,
    },
    /// A scalar that is not the low bytes of one word: it is wider, is split, or is a bit field.
    Bits {
        /// Words with the number of their low bytes that count, the least significant first. At most 16 bytes in all.
        pieces: Vec<(ValueSource, u8)>,
        bit_range: Range<u8>,
        scalar: Scalar,
    },
    Struct(Vec<Capture>),
    /// A Rust enum. All variants are recorded, and the discriminant selects the one to show.
    Variants {
        discriminant: Box<Shape>,
        /// `None` matches the discriminants that no other variant has.
        variants: Vec<(Option<u64>, Capture)>,
    },
    /// A marker stands in for the value. It takes one word, so that every call of the function has a record of values.
    Omitted(Omission),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Omission {
    OptimizedOut,
    /// The location or the type is not known for certain.
    Unknown,
    /// The remaining members of a large struct.
    Truncated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FloatFormat {
    Half,
    BFloat,
    X87,
    Quad,
}

/// Sizes are in bytes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Scalar {
    Signed(u8),
    Unsigned(u8),
    /// A pointer, or a word that is asked for in hexadecimal.
    Hex,
    /// A register whose type is not known.
    Register,
    /// True unless the low byte is 0.
    Bool,
    /// A `bool` of a program. Only its lowest bit is defined in every calling convention.
    BoolBit,
    Char(u8),
    /// 4 or 8 bytes.
    Float(u8),
    OtherFloat(FloatFormat),
    Enum {
        size: u8,
        is_signed: bool,
        variants: Vec<(i64, String)>,
    },
}

impl ValueSource {
    pub fn register(number: u8) -> Self {
        Self { base: Base::Register(number), steps: Vec::new() }
    }

    pub fn then(mut self, step: Step) -> Self {
        self.steps.push(step);
        self
    }
}

//! The calling conventions that determine the locations of arguments and results from their types.

use super::layout::CallLayout;
use super::{ARGUMENT_REGISTERS, RAX, RDX, ST0, XMM0, microsoft, system_v};
use crate::dwarf::location::{ByteSource, Slot, ValueLocation};
use crate::dwarf::types::Type;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Convention {
    /// DWARF does not say whether the compiler targeted AVX, which passes wider vectors in registers.
    SystemV {
        vector_register_bytes: u64,
    },
    Microsoft,
}

impl Convention {
    pub const SYSTEM_V_VARIANTS: [Self; 3] = [
        Self::SystemV { vector_register_bytes: 16 },
        Self::SystemV { vector_register_bytes: 32 },
        Self::SystemV { vector_register_bytes: 64 },
    ];

    /// A type is `None` if it is unknown. The result of a `void` function has size 0.
    pub fn compute_layout(self, parameters: &[Option<&Type>], result: Option<&Type>) -> CallLayout {
        let parameters = parameters.iter().map_while(|&parameter| parameter);
        let layout = result.and_then(|result| match self {
            Self::SystemV { vector_register_bytes } => {
                system_v::compute_layout(vector_register_bytes, parameters, result)
            }
            Self::Microsoft => microsoft::compute_layout(parameters, result),
        });
        layout.unwrap_or_default()
    }

    pub fn get_integer_registers(self) -> &'static [u8] {
        match self {
            Self::SystemV { .. } => &ARGUMENT_REGISTERS,
            Self::Microsoft => &microsoft::INTEGER_REGISTERS,
        }
    }

    /// The registers that pass arguments in System V but not in this convention.
    pub fn list_excluded_registers(self) -> impl Iterator<Item = u8> {
        ARGUMENT_REGISTERS.into_iter().filter(move |number| !self.get_integer_registers().contains(number))
    }
}

/// The location of a result whose scalar `members`, at the given offsets, each take a register.
pub(crate) fn locate_result_members(members: &[(u64, &Type)]) -> Option<ValueLocation> {
    let (mut integers, mut floats) = ([RAX, RDX].into_iter(), XMM0..XMM0 + 2);
    let mut location = ValueLocation::default();
    for &(offset, member) in members {
        let register = if member.is_floating() { floats.next() } else { integers.next() };
        location.0.resize(offset as usize, None);
        location.0.extend(ValueLocation::from_register(register.filter(|_| member.size <= 8)?, member.size).0);
    }
    Some(location)
}

/// The sequence from which System V allocates `slot`, and its index there. Later arguments have higher indices.
pub(crate) fn get_allocation_order(slot: Slot) -> Option<(usize, u32)> {
    let get_index = |register_index: usize, byte: u8| 256 * register_index as u32 + u32::from(byte);
    Some(match slot {
        Slot::Stack(offset) => (0, offset),
        Slot::Register { number: number @ XMM0.., byte } => (1, get_index((number - XMM0).into(), byte)),
        Slot::Register { number, byte } => {
            (2, get_index(ARGUMENT_REGISTERS.iter().position(|&it| it == number)?, byte))
        }
    })
}

/// Whether the agent can read `source` without executing an instruction that the processor lacks.
pub(crate) fn is_readable(source: ByteSource) -> bool {
    match source {
        ByteSource::Direct(Slot::Register { number: XMM0..ST0, byte: byte @ 16.. }) => {
            byte < 32 && std::arch::is_x86_feature_detected!("avx")
        }
        _ => true,
    }
}

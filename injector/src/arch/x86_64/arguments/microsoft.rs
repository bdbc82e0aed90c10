//! The Microsoft calling convention, which `ms_abi` selects.

use super::layout::CallLayout;
use super::{RAX, RCX, RDX, XMM0};
use crate::dwarf::location::{ByteSource, Slot, ValueLocation};
use crate::dwarf::types::{RecordKind, Type, TypeKind};

pub(super) const INTEGER_REGISTERS: [u8; 4] = [RCX, RDX, 8, 9];

enum Passing {
    Integer,
    Float,
    ByAddress,
}

pub(super) fn compute_layout<'a>(parameters: impl Iterator<Item = &'a Type>, result: &Type) -> Option<CallLayout> {
    let is_wide_register_value =
        result.size == 16 && (is_vector(result) || !result.is_record() && !result.is_floating());
    let (location, hidden_pointer) = match result.size {
        0 => (ValueLocation::default(), None),
        _ if is_wide_register_value => (ValueLocation::from_register(XMM0, result.size), None),
        size => match classify(result)? {
            Passing::Integer => (ValueLocation::from_register(RAX, size), None),
            Passing::Float => (ValueLocation::from_register(XMM0, size), None),
            Passing::ByAddress => (ValueLocation::from_pointer(Slot::from_register(RAX), size), Some(RCX)),
        },
    };
    let indices = usize::from(hidden_pointer.is_some())..;
    let parameters = parameters.zip(indices).map_while(|(parameter, index)| locate_parameter(parameter, index));
    Some(CallLayout { parameters: parameters.collect(), result: Some(location), hidden_pointer })
}

/// Each parameter takes one register or stack slot, which its `index` selects.
fn locate_parameter(parameter: &Type, index: usize) -> Option<ValueLocation> {
    let passing = classify(parameter)?;
    let slot = match (INTEGER_REGISTERS.get(index), &passing) {
        (Some(_), Passing::Float) => Slot::from_register(XMM0 + index as u8),
        (Some(&number), _) => Slot::from_register(number),
        (None, _) => Slot::Stack(8 + 8 * index as u32),
    };
    Some(match passing {
        Passing::ByAddress => ValueLocation::from_pointer(slot, parameter.size),
        _ => ValueLocation::from_start(ByteSource::Direct(slot), parameter.size),
    })
}

/// `None` if compilers disagree.
fn classify(value_type: &Type) -> Option<Passing> {
    match value_type.size {
        _ if value_type.is_nontrivial => Some(Passing::ByAddress),
        _ if value_type.is_irregular || !value_type.build_value_mask().contains(&true) => None,
        4 | 8 if value_type.is_floating() => Some(Passing::Float),
        ..=8 if value_type.is_floating() || is_vector(value_type) => None,
        1 | 2 | 4 | 8 => Some(Passing::Integer),
        _ => Some(Passing::ByAddress),
    }
}

fn is_vector(value_type: &Type) -> bool {
    matches!(value_type.kind, TypeKind::Record { record_kind: RecordKind::Vector, .. })
}

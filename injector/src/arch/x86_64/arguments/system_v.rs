//! The System V calling convention.

use super::layout::CallLayout;
use super::{ARGUMENT_REGISTERS, RAX, RDX, ST0, XMM0};
use crate::dwarf::location::{ByteSource, Slot, ValueLocation};
use crate::dwarf::types::{RecordKind, Type, TypeKind};
use std::ops::Range;

/// The ABI class of an eightbyte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Class {
    Padding,
    Integer,
    Sse,
    SseUp,
    X87,
    X87Up,
    Memory,
}

/// Allocates registers and stack slots to values, in order.
struct Allocator {
    integers: &'static [u8],
    floats: Range<u8>,
    stack_bytes: u64,
}

pub(super) fn compute_layout<'a>(
    vector_register_bytes: u64,
    parameters: impl Iterator<Item = &'a Type>,
    result: &Type,
) -> Option<CallLayout> {
    let in_registers = locate_result_in_registers(result, &classify(result, vector_register_bytes)?);
    let hidden_pointer = in_registers.is_none().then_some(ARGUMENT_REGISTERS[0]);
    let integers = &ARGUMENT_REGISTERS[usize::from(hidden_pointer.is_some())..];
    let mut allocator = Allocator { integers, floats: XMM0..XMM0 + 8, stack_bytes: 0 };
    let parameters = parameters.map_while(|it| allocator.allocate(it, &classify(it, vector_register_bytes)?));
    let result = in_registers.unwrap_or_else(|| ValueLocation::from_pointer(Slot::from_register(RAX), result.size));
    Some(CallLayout { parameters: parameters.collect(), result: Some(result), hidden_pointer })
}

fn locate_result_in_registers(result: &Type, classes: &[Class]) -> Option<ValueLocation> {
    let x87_register_count = match &result.kind {
        TypeKind::Record { members, record_kind: RecordKind::Complex } if members[0].value_type.is_x87() => 2,
        _ if classes == [Class::X87, Class::X87Up] => 1,
        _ => {
            return Allocator { integers: &[RAX, RDX], floats: XMM0..XMM0 + 2, stack_bytes: 0 }.take_registers(classes);
        }
    };
    let registers = ST0..ST0 + x87_register_count;
    Some(ValueLocation(registers.flat_map(|number| ValueLocation::from_register(number, 16).0).collect()))
}

impl Allocator {
    fn allocate(&mut self, parameter: &Type, classes: &[Class]) -> Option<ValueLocation> {
        if parameter.is_nontrivial {
            let pointer = self.integers.split_off_first().map(|&number| Slot::from_register(number));
            return Some(ValueLocation::from_pointer(pointer.or_else(|| self.take_stack(8, 8))?, parameter.size));
        }
        self.take_registers(classes).or_else(|| {
            let slot = self.take_stack(parameter.size, parameter.align)?;
            Some(ValueLocation::from_start(ByteSource::Direct(slot), parameter.size))
        })
    }

    /// A value is passed in registers either entirely or not at all.
    fn take_registers(&mut self, classes: &[Class]) -> Option<ValueLocation> {
        let count = |expected| classes.iter().filter(|&&class| class == expected).count();
        if count(Class::Integer) > self.integers.len()
            || count(Class::Sse) > self.floats.len()
            || count(Class::X87) + count(Class::Memory) > 0
        {
            return None;
        }
        let mut location = ValueLocation::default();
        let mut slot = None;
        for class in classes {
            slot = match class {
                Class::Integer => self.integers.split_off_first().copied().map(Slot::from_register),
                Class::Sse => self.floats.next().map(Slot::from_register),
                Class::SseUp => slot.and_then(|previous: Slot| previous.checked_add(8)),
                _ => None,
            };
            location.0.extend((0..8).map(|byte| slot?.checked_add(byte).map(ByteSource::Direct)));
        }
        Some(location)
    }

    fn take_stack(&mut self, size: u64, align: u64) -> Option<Slot> {
        let offset = self.stack_bytes.next_multiple_of(align.max(8));
        self.stack_bytes = offset + size.next_multiple_of(8);
        Some(Slot::Stack((8 + offset).try_into().ok()?))
    }
}

/// `None` if the debug information does not determine the classes.
fn classify(value_type: &Type, vector_register_bytes: u64) -> Option<Vec<Class>> {
    let memory = Some(vec![Class::Memory]);
    if value_type.is_nontrivial || value_type.size > vector_register_bytes {
        return memory;
    }
    let mut classes = vec![Class::Padding; value_type.size.div_ceil(8) as usize];
    classify_members(value_type, 0, &mut classes);
    let is_one_vector = classes.first() == Some(&Class::Sse) && classes[1..].iter().all(|&it| it == Class::SseUp);
    if classes.contains(&Class::Memory) || classes.len() > 2 && !is_one_vector {
        return memory;
    } else if value_type.is_irregular {
        return None;
    }
    for index in 0..classes.len() {
        match (index.checked_sub(1).map(|previous| classes[previous]), classes[index]) {
            (Some(Class::X87), Class::X87Up) | (Some(Class::Sse | Class::SseUp), Class::SseUp) => {}
            (_, Class::X87Up) => return memory,
            (_, Class::SseUp) => classes[index] = Class::Sse,
            _ => {}
        }
    }
    Some(classes)
}

fn classify_members(value_type: &Type, offset: u64, classes: &mut [Class]) {
    let (first, rest) = match &value_type.kind {
        TypeKind::Record { members, record_kind } if *record_kind != RecordKind::Vector => {
            for member in members {
                let start = offset + member.offset;
                match member.bit_range {
                    Some(_) => merge_classes(classes, start..start + member.get_size(), Class::Integer, Class::Integer),
                    None => classify_members(&member.value_type, start, classes),
                }
            }
            return;
        }
        _ if !offset.is_multiple_of(value_type.size.min(value_type.align).max(1)) => (Class::Memory, Class::Memory),
        _ if value_type.is_x87() => (Class::X87, Class::X87Up),
        _ if value_type.is_floating() || value_type.is_record() => (Class::Sse, Class::SseUp),
        _ => (Class::Integer, Class::Integer),
    };
    merge_classes(classes, offset..offset + value_type.size, first, rest);
}

/// Merges `first` into the first eightbyte of `bytes`, and `rest` into the others.
fn merge_classes(classes: &mut [Class], bytes: Range<u64>, first: Class, rest: Class) {
    let covered = classes.iter_mut().take(bytes.end.div_ceil(8) as usize).skip((bytes.start / 8) as usize);
    for (class, new_class) in covered.zip(std::iter::once(first).chain(std::iter::repeat(rest))) {
        *class = match (*class, new_class) {
            (Class::Padding, _) => new_class,
            _ if *class == new_class => new_class,
            (Class::Memory, _) | (_, Class::Memory) => Class::Memory,
            (Class::Integer, _) | (_, Class::Integer) => Class::Integer,
            (Class::X87 | Class::X87Up, _) | (_, Class::X87 | Class::X87Up) => Class::Memory,
            _ => Class::Sse,
        };
    }
}

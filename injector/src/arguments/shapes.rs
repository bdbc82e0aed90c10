//! Combines the type and the location of a value into the [`Shape`] to record.

use crate::arch::arguments::{FLOAT_RESULT_REGISTER, is_readable};
use crate::dwarf::location::{ByteSource, Slot, ValueLocation};
use crate::dwarf::types::{Member, RecordKind, Type, TypeKind};
use crate::signature::{Base, Capture, Omission, Scalar, Shape, Step, ValueSource};
use std::ops::Range;

/// Only the first members of a larger struct are recorded.
const MAX_MEMBERS_PER_VALUE: usize = 16;

struct ShapeBuilder {
    location: ValueLocation,
    members_left: usize,
}

/// `None` if no part of the value can be recorded.
pub(super) fn build_shape(mut location: ValueLocation, value_type: &Type) -> Option<Shape> {
    location.retain(|_, source| is_readable(source));
    let shape = ShapeBuilder { location, members_left: MAX_MEMBERS_PER_VALUE }.build(0, value_type)?;
    let has_members = value_type.build_value_mask().contains(&true);
    (has_recorded_part(&shape) || !has_members).then_some(shape)
}

fn has_recorded_part(shape: &Shape) -> bool {
    match shape {
        Shape::Struct(fields) => fields.iter().any(|field| has_recorded_part(&field.shape)),
        shape => !matches!(shape, Shape::Omitted(_)),
    }
}

impl ShapeBuilder {
    fn build(&mut self, offset: u64, value_type: &Type) -> Option<Shape> {
        match &value_type.kind {
            TypeKind::Record { record_kind: RecordKind::StringSlice(address, length), .. } => Some(Shape::String {
                address: self.read_word(offset + address)?,
                length: self.read_word(offset + length)?,
            }),
            TypeKind::Record { record_kind: RecordKind::Variants(values), members } => {
                self.build_variants(offset, members, values)
            }
            TypeKind::Record { members, .. } => Some(self.build_struct(offset, members)),
            // With `-mlong-double-128` the type has the same name, but is passed in a vector register.
            _ if value_type.is_x87() && self.is_in_vector_register(offset) => None,
            TypeKind::Scalar(scalar) => {
                self.build_scalar(offset, 0..8 * value_type.get_significant_size() as u8, scalar.clone())
            }
            TypeKind::CString => Some(Shape::CString(self.read_word(offset)?)),
            TypeKind::StringReference => {
                let string = self.read_word(offset)?;
                let length = string.clone().then(Step::Add(8)).then(Step::Load(8));
                Some(Shape::String { address: string.then(Step::Load(8)), length })
            }
            TypeKind::Characters { .. } => {
                let (mut address, _) = self.location.split_into_words(offset, 1)?.pop()?;
                address.steps.pop_if(|step| matches!(step, Step::Load(_)))?;
                let length = ValueSource { base: Base::Constant(value_type.size as i64), steps: Vec::new() };
                Some(Shape::String { address, length })
            }
            TypeKind::Opaque { .. } => None,
        }
    }

    fn build_struct(&mut self, offset: u64, members: &[Member]) -> Shape {
        let mut fields = Vec::new();
        for member in members.iter().filter(|member| member.value_type.build_value_mask().contains(&true)) {
            if self.members_left == 0 {
                fields.push(Capture {
                    name: String::new(),
                    type_name: None,
                    shape: Shape::Omitted(Omission::Truncated),
                });
                break;
            }
            let is_leaf = !matches!(member.value_type.kind, TypeKind::Record { ref record_kind, .. }
                if !matches!(record_kind, RecordKind::StringSlice(..)));
            self.members_left -= usize::from(is_leaf);
            let shape = match (&member.bit_range, &member.value_type.kind) {
                (None, _) => self.build(offset + member.offset, &member.value_type),
                (Some(bits), TypeKind::Scalar(scalar)) => {
                    self.build_bits(offset + member.offset, bits.clone(), scalar.clone())
                }
                (Some(_), _) => None,
            };
            let shape = shape.unwrap_or(Shape::Omitted(Omission::Unknown));
            fields.push(Capture { name: member.name.clone(), type_name: None, shape });
        }
        Shape::Struct(fields)
    }

    fn build_variants(&mut self, offset: u64, members: &[Member], values: &[Option<u64>]) -> Option<Shape> {
        let (tag, variants) = members.split_first()?;
        let size = u8::try_from(tag.value_type.size).ok().filter(|size| (1..=8).contains(size))?;
        self.members_left = self.members_left.saturating_sub(1);
        let discriminant = Box::new(self.build_scalar(offset + tag.offset, 0..8 * size, Scalar::Unsigned(size))?);
        let variants = variants.iter().zip(values).map(|(variant, value)| {
            let shape =
                self.build(offset + variant.offset, &variant.value_type).unwrap_or(Shape::Omitted(Omission::Unknown));
            let value = value.map(|value| value & (u64::MAX >> (64 - 8 * size)));
            (value, Capture { name: variant.name.clone(), type_name: None, shape })
        });
        Some(Shape::Variants { discriminant, variants: variants.collect() })
    }

    fn build_scalar(&self, offset: u64, bit_range: Range<u8>, scalar: Scalar) -> Option<Shape> {
        // The other bytes of a wider `bool` add nothing.
        let bit_range = if scalar == Scalar::BoolBit { 0..8 } else { bit_range };
        Some(match self.build_bits(offset, bit_range, scalar)? {
            Shape::Bits { mut pieces, scalar, .. } if pieces.len() == 1 => Shape::Scalar(pieces.pop()?.0, scalar),
            shape => shape,
        })
    }

    fn build_bits(&self, offset: u64, bit_range: Range<u8>, scalar: Scalar) -> Option<Shape> {
        let size = Some(bit_range.end.div_ceil(8)).filter(|&size| size <= 16)?;
        Some(Shape::Bits { pieces: self.location.split_into_words(offset, size.into())?, bit_range, scalar })
    }

    fn read_word(&self, offset: u64) -> Option<ValueSource> {
        let [(source, _)] = self.location.split_into_words(offset, 8)?.try_into().ok()?;
        Some(source)
    }

    fn is_in_vector_register(&self, offset: u64) -> bool {
        matches!(self.location.get_byte(offset as usize), Some(ByteSource::Direct(Slot::Register { number, .. }))
            if (FLOAT_RESULT_REGISTER..FLOAT_RESULT_REGISTER + 16).contains(&number))
    }
}

//! The bytes that follow some operations: integers as varints, and values as a tag and their content.

use super::FixedVec;
use crate::trace::model::{MarkerId, Value};
use std::borrow::Cow;

mod tag {
    pub const SIGNED: u8 = 0;
    pub const UNSIGNED: u8 = 1;
    pub const HEX: u8 = 2;
    pub const FLOAT: u8 = 3;
    pub const BOOL: u8 = 4;
    pub const TEXT: u8 = 5;
    pub const FORMATTED: u8 = 6;
    pub const UNREADABLE: u8 = 7;
    pub const NULL: u8 = 8;
    pub const OPTIMIZED_OUT: u8 = 9;
    pub const UNKNOWN: u8 = 10;
    pub const NEGATIVE_REGISTER: u8 = 11;
}

const MAX_VARINT_BYTES: usize = 10;

#[inline(always)]
pub(super) fn write_varint(bytes: &mut Vec<u8>, mut number: u64) {
    let mut bytes = FixedVec::with_spare_capacity(bytes, MAX_VARINT_BYTES);
    while number >= 0x80 {
        bytes.push(number as u8 | 0x80);
        number >>= 7;
    }
    bytes.push(number as u8);
}

#[inline]
pub(super) fn read_varint(bytes: &mut &[u8]) -> Option<u64> {
    let (number, rest) = postcard::take_from_bytes(bytes).ok()?;
    *bytes = rest;
    Some(number)
}

pub(in crate::trace) fn decode_integers(mut bytes: &[u8]) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || read_varint(&mut bytes))
}

pub(in crate::trace) fn decode_marker(mut payload: &[u8]) -> (MarkerId, Values<'_>) {
    match read_varint(&mut payload).and_then(|id| id.try_into().ok()) {
        Some(id) => (MarkerId(id), Values(payload)),
        None => (MarkerId(u32::MAX), Values::default()),
    }
}

/// Arguments or results, decoded only on demand.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Values<'a>(pub(in crate::trace) &'a [u8]);

impl<'a> Values<'a> {
    pub fn iter(mut self) -> impl Iterator<Item = Value<'a>> {
        std::iter::from_fn(move || read_value(&mut self.0))
    }
}

fn read_value<'a>(bytes: &mut &'a [u8]) -> Option<Value<'a>> {
    let read_string = |bytes: &mut &'a [u8]| {
        let length = read_varint(bytes)?.try_into().ok()?;
        bytes.split_off(..length)
    };
    Some(match *bytes.split_off_first()? {
        tag::SIGNED => read_varint(bytes).map(|zigzag| Value::Signed((zigzag >> 1) as i64 ^ -((zigzag & 1) as i64)))?,
        tag::UNSIGNED => Value::Unsigned(read_varint(bytes)?),
        tag::HEX => Value::Hex(read_varint(bytes)?),
        tag::FLOAT => Value::Float(f64::from_le_bytes(bytes.split_off(..8)?.try_into().ok()?)),
        tag::BOOL => Value::Bool(*bytes.split_off_first()? != 0),
        tag::TEXT => Value::Text { bytes: Cow::Borrowed(read_string(bytes)?), cut: *bytes.split_off_first()? != 0 },
        tag::FORMATTED => Value::Formatted(String::from_utf8_lossy(read_string(bytes)?)),
        tag::UNREADABLE => Value::Unreadable,
        tag::NULL => Value::Null,
        tag::OPTIMIZED_OUT => Value::OptimizedOut,
        tag::UNKNOWN => Value::Unknown,
        tag::NEGATIVE_REGISTER => Value::NegativeRegister(read_varint(bytes)?),
        _ => return None,
    })
}

/// The payload that is being written. Items past its 16-bit length are left out.
pub struct Payload<'a> {
    bytes: &'a mut Vec<u8>,
    start: usize,
    is_full: bool,
}

impl Payload<'_> {
    /// Appends a length and a payload to `bytes`, unless `fill` returns false.
    #[inline(always)]
    pub(in crate::trace) fn write(bytes: &mut Vec<u8>, fill: impl FnOnce(&mut Payload) -> bool) -> bool {
        bytes.extend([0, 0]);
        let start = bytes.len();
        let is_kept = fill(&mut Payload { bytes, start, is_full: false });
        let length = (bytes.len() - start) as u16;
        if is_kept {
            bytes[start - 2..start].copy_from_slice(&length.to_le_bytes());
        } else {
            bytes.truncate(start - 2);
        }
        is_kept
    }

    pub(in crate::trace) fn push_integer(&mut self, number: u64) {
        let item_start = self.bytes.len();
        write_varint(self.bytes, number);
        self.drop_if_full(item_start);
    }

    #[inline(always)]
    pub fn push_value(&mut self, value: &Value) {
        let item_start = self.bytes.len();
        let (tag, number) = match *value {
            Value::Signed(number) => (tag::SIGNED, (number << 1 ^ number >> 63).cast_unsigned()),
            Value::Unsigned(number) => (tag::UNSIGNED, number),
            Value::Hex(number) => (tag::HEX, number),
            Value::NegativeRegister(word) => (tag::NEGATIVE_REGISTER, word),
            Value::Bool(value) => (tag::BOOL, value.into()),
            _ => return self.push_long_value(value),
        };
        self.bytes.push(tag);
        write_varint(self.bytes, number);
        self.drop_if_full(item_start);
    }

    fn push_long_value(&mut self, value: &Value) {
        let item_start = self.bytes.len();
        let mut push_string = |tag, string: &[u8], suffix: &[u8]| {
            self.bytes.push(tag);
            write_varint(self.bytes, string.len() as u64);
            self.bytes.extend_from_slice(string);
            self.bytes.extend_from_slice(suffix);
        };
        match value {
            Value::Text { bytes, cut } => push_string(tag::TEXT, bytes, &[u8::from(*cut)]),
            Value::Formatted(string) => push_string(tag::FORMATTED, string.as_bytes(), &[]),
            Value::Float(number) => self.bytes.extend([tag::FLOAT].into_iter().chain(number.to_le_bytes())),
            Value::Null => self.bytes.push(tag::NULL),
            Value::OptimizedOut => self.bytes.push(tag::OPTIMIZED_OUT),
            Value::Unknown => self.bytes.push(tag::UNKNOWN),
            _ => self.bytes.push(tag::UNREADABLE),
        }
        self.drop_if_full(item_start);
    }

    #[inline(always)]
    fn drop_if_full(&mut self, item_start: usize) {
        if self.is_full || self.bytes.len() - self.start > u16::MAX.into() {
            self.is_full = true;
            self.bytes.truncate(item_start);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_round_trip() {
        let numbers = (0..64).flat_map(|bits| [(1u64 << bits) - 1, 1 << bits, u64::MAX << bits]);
        let to_values =
            |number: u64| [Value::Signed(number.cast_signed()), Value::Unsigned(number), Value::Hex(number)];
        let text = Value::Text { bytes: b"\xff\0"[..].into(), cut: true };
        let others = [
            Value::Float(-0.5),
            Value::Bool(true),
            text,
            Value::Formatted("é".into()),
            Value::Unreadable,
            Value::Null,
            Value::OptimizedOut,
            Value::Unknown,
            Value::NegativeRegister(u64::MAX),
        ];
        let values: Vec<_> = numbers.flat_map(to_values).chain(others).collect();
        let mut bytes = Vec::new();
        Payload::write(&mut bytes, |payload| values.iter().map(|value| payload.push_value(value)).count() > 0);
        assert_eq!(Values(&bytes[2..]).iter().collect::<Vec<_>>(), values);
    }
}

//! Decodes the words that the agent emitted into values. The words are not trusted.

use super::floats::decode_float;
use crate::trace::Value;
use attach_agent::abi::capture::{MAX_STRING_BYTES, STRING_NULL, STRING_TRUNCATED};
use attach_injector::arguments::{Capture, Omission, Scalar, Shape};

/// `words` has `None` for what could not be read. Returns false if there are too few, as after full buffers.
#[inline(always)]
pub fn decode_values(
    captures: &[Capture],
    words: &mut impl Iterator<Item = Option<u64>>,
    mut emit: impl FnMut(Value<'static>),
) -> bool {
    for capture in captures {
        // Integers are by far the commonest, and are emitted where the compiler knows their kind.
        macro_rules! emit_scalar {
            ($scalar:expr) => {
                match words.next() {
                    Some(Some(word)) => emit(decode_scalar(&$scalar, word)),
                    Some(None) => emit(Value::Unreadable),
                    None => return false,
                }
            };
        }
        match capture.shape {
            Shape::Scalar(_, Scalar::Signed(size)) => emit_scalar!(Scalar::Signed(size)),
            Shape::Scalar(_, Scalar::Unsigned(size)) => emit_scalar!(Scalar::Unsigned(size)),
            Shape::Scalar(_, Scalar::Hex) => emit_scalar!(Scalar::Hex),
            Shape::Scalar(_, Scalar::Register) => emit_scalar!(Scalar::Register),
            ref shape => match decode_value(shape, words) {
                Some(value) => emit(value),
                None => return false,
            },
        }
    }
    true
}

fn decode_value(shape: &Shape, words: &mut impl Iterator<Item = Option<u64>>) -> Option<Value<'static>> {
    Some(match shape {
        Shape::Struct(fields) => {
            let field = |field: &Capture| {
                let value = decode_value(&field.shape, words)?;
                Some(if field.name.is_empty() { value.to_string() } else { format!("{}={value}", field.name) })
            };
            Value::Formatted(format!("{{{}}}", fields.iter().map(field).collect::<Option<Vec<_>>>()?.join(", ")).into())
        }
        Shape::Variants { discriminant, variants } => {
            let discriminant = decode_value(discriminant, words)?;
            let contents: Vec<_> =
                variants.iter().map(|(_, variant)| decode_value(&variant.shape, words)).collect::<Option<_>>()?;
            let Value::Unsigned(number) = discriminant else { return Some(discriminant) };
            let find_variant = |expected| variants.iter().position(|&(value, _)| value == expected);
            let Some(index) = find_variant(Some(number)).or_else(|| find_variant(None)) else {
                return Some(Value::Unknown);
            };
            let (name, fields) = (&variants[index].1.name, contents[index].to_string());
            Value::Formatted(if fields == "{}" { name.clone() } else { format!("{name}{fields}") }.into())
        }
        Shape::Omitted(omission) => {
            words.next()?;
            match omission {
                Omission::OptimizedOut => Value::OptimizedOut,
                Omission::Unknown => Value::Unknown,
                Omission::Truncated => Value::Formatted("…".into()),
            }
        }
        Shape::Bits { pieces, bit_range, scalar } => {
            let mut bits = Some(0u128);
            let mut bit_count = 0;
            for &(_, size) in pieces {
                let piece = words.next()?.map(|word| extend_bits(word.into(), 8 * u32::from(size), false));
                bits = bits.zip(piece).map(|(bits, piece)| bits | piece.unbounded_shl(bit_count));
                bit_count += 8 * u32::from(size);
            }
            let Some(bits) = bits else { return Some(Value::Unreadable) };
            let is_signed = matches!(scalar, Scalar::Signed(_) | Scalar::Enum { is_signed: true, .. });
            let bits = extend_bits(bits.unbounded_shr(bit_range.start.into()), bit_range.len() as u32, is_signed);
            decode_wide_scalar(scalar, bits)
        }
        Shape::Scalar(_, scalar) => words.next()?.map_or(Value::Unreadable, |word| decode_scalar(scalar, word)),
        Shape::CString(_) | Shape::String { .. } => {
            let Some(header) = words.next()? else { return Some(Value::Unreadable) };
            if header & STRING_NULL != 0 {
                return Some(Value::Null);
            }
            let length = (header as u32 as usize).min(MAX_STRING_BYTES);
            let mut bytes = Vec::with_capacity(length + 8);
            while bytes.len() < length {
                bytes.extend(words.next()??.to_le_bytes());
            }
            bytes.truncate(length);
            Value::Text { bytes: bytes.into(), cut: header & STRING_TRUNCATED != 0 }
        }
    })
}

/// Extends the low `bit_count` bits to all 128.
fn extend_bits(bits: u128, bit_count: u32, is_signed: bool) -> u128 {
    let unused_bits = 128 - bit_count.clamp(1, 128);
    if is_signed { ((bits << unused_bits) as i128 >> unused_bits) as u128 } else { bits << unused_bits >> unused_bits }
}

fn decode_wide_scalar(scalar: &Scalar, bits: u128) -> Value<'static> {
    match *scalar {
        Scalar::Signed(_) => i64::try_from(bits as i128)
            .map_or_else(|_| Value::Formatted((bits as i128).to_string().into()), Value::Signed),
        Scalar::Unsigned(_) => {
            u64::try_from(bits).map_or_else(|_| Value::Formatted(bits.to_string().into()), Value::Unsigned)
        }
        Scalar::OtherFloat(format) => decode_float(format, bits),
        _ => decode_scalar(scalar, bits as u64),
    }
}

#[inline(always)]
fn decode_scalar(scalar: &Scalar, word: u64) -> Value<'static> {
    let unused_bits = |size: u8| 64 - 8 * u32::from(size.clamp(1, 8));
    let unsigned = |size| word << unused_bits(size) >> unused_bits(size);
    let signed = |size| (word << unused_bits(size)) as i64 >> unused_bits(size);
    match *scalar {
        Scalar::Signed(size) => Value::Signed(signed(size)),
        Scalar::Unsigned(size) => Value::Unsigned(unsigned(size)),
        Scalar::Hex => Value::Hex(word),
        // Error codes and sentinels are small, and few addresses, sizes or masks look like them.
        Scalar::Register if matches!(word >> 15, 0x1_ffff | 0x1_ffff_ffff_ffff) => Value::NegativeRegister(word),
        Scalar::Register => Value::Hex(word),
        Scalar::Bool => Value::Bool(word as u8 != 0),
        Scalar::BoolBit => Value::Bool(word & 1 != 0),
        Scalar::OtherFloat(format) => decode_float(format, word.into()),
        Scalar::Char(size) => {
            match char::from_u32(unsigned(size) as u32).filter(|character| size > 1 || character.is_ascii()) {
                Some(character) => Value::Formatted(format!("{character:?}").into()),
                None => Value::Unsigned(unsigned(size)),
            }
        }
        // Through its shortest decimal form, or 0.1 would show as 0.10000000149.
        Scalar::Float(4) => Value::Float(f32::from_bits(word as u32).to_string().parse().unwrap_or(f64::NAN)),
        Scalar::Float(_) => Value::Float(f64::from_bits(word)),
        Scalar::Enum { size, is_signed, ref variants } => {
            let number = if is_signed { signed(size) } else { unsigned(size) as i64 };
            let variant = variants.iter().find(|&&(value, _)| value == number);
            let unnamed = if is_signed { Value::Signed(number) } else { Value::Unsigned(number as u64) };
            variant.map_or(unnamed, |(_, name)| Value::Formatted(name.clone().into()))
        }
    }
}

//! Decodes the floating-point formats other than `f32` and `f64`.

use crate::trace::Value;
use attach_injector::arguments::FloatFormat;
use rustc_apfloat::ieee::{BFloat, Double, Half, Quad, X87DoubleExtended};
use rustc_apfloat::{Float, FloatConvert};

/// Enough to tell any two values of the widest format apart.
const MAX_DIGIT_COUNT: usize = 36;

pub fn decode_float(format: FloatFormat, bits: u128) -> Value<'static> {
    match format {
        FloatFormat::Half => decode::<Half>(bits),
        FloatFormat::BFloat => decode::<BFloat>(bits),
        FloatFormat::X87 => decode::<X87DoubleExtended>(bits),
        FloatFormat::Quad => decode::<Quad>(bits),
    }
}

/// An `f64` if its decimal form denotes the same value in the format `F`, and otherwise as many digits as that takes.
fn decode<F: Float + FloatConvert<Double>>(bits: u128) -> Value<'static> {
    let number = F::from_bits(bits & u128::MAX >> (128 - F::BITS));
    let nearest = f64::from_bits(number.convert(&mut false).value.to_bits() as u64);
    let is_exact = |decimal: &str| decimal.parse::<F>().is_ok_and(|parsed| parsed == number);
    if !number.is_finite() || is_exact(&format!("{nearest:e}")) {
        return Value::Float(nearest);
    }
    let format_digits = |digit_count: usize| format!("{number:.digit_count$}");
    let shortest = (f64::DIGITS as usize..MAX_DIGIT_COUNT).map(format_digits).find(|decimal| is_exact(decimal));
    Value::Formatted(
        shortest.unwrap_or_else(|| format_digits(MAX_DIGIT_COUNT)).to_lowercase().replace("e+", "e").into(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_digit_or_exponent_is_lost() {
        for decimal in ["2.5", "-0.1", "0.0", "1.0000000000000000001", "1.5e4000", "-2.5e-4000", "inf"] {
            let x87_bits = decimal.parse::<X87DoubleExtended>().unwrap().to_bits();
            assert_eq!(decode_float(FloatFormat::X87, x87_bits).to_string(), decimal);
            let quad_bits = decimal.parse::<Quad>().unwrap().to_bits();
            assert_eq!(decode_float(FloatFormat::Quad, quad_bits).to_string(), decimal);
        }
        assert_eq!(decode_float(FloatFormat::Half, 0xdead_c100), Value::Float(-2.5));
        assert_eq!(decode_float(FloatFormat::BFloat, 0x4020), Value::Float(2.5));
    }
}

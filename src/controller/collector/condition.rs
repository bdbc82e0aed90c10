//! Evaluates the condition of `-a` on a recorded argument.

use crate::trace::Value;
use attach_injector::arguments::{Comparison, Condition, parse_integer};
use std::cmp::Ordering;

/// An unreadable or omitted value meets no condition.
pub fn evaluate_condition(condition: &Condition, value: &Value) -> bool {
    let compare_integer = |number: i128| parse_integer(&condition.operand).map(|operand| number.cmp(&operand));
    let compare_float = |number: f64| condition.operand.parse().ok().and_then(|operand| number.partial_cmp(&operand));
    let compare_string = |bytes: &[u8]| match condition.comparison {
        Comparison::Contains => memchr::memmem::find(bytes, condition.operand.as_bytes()).map(|_| Ordering::Equal),
        _ => Some(bytes.cmp(condition.operand.as_bytes())),
    };
    let order = match value {
        &Value::Signed(number) => compare_integer(number.into()),
        &(Value::Unsigned(number) | Value::Hex(number)) => compare_integer(number.into()),
        &Value::Bool(flag) => compare_integer(flag.into()).or_else(|| compare_string(flag.to_string().as_bytes())),
        &Value::Float(number) => compare_float(number),
        Value::Text { bytes, cut } => compare_string(bytes).map(|order| {
            if *cut && condition.comparison != Comparison::Contains { order.then(Ordering::Greater) } else { order }
        }),
        // A number that is too wide for the other variants.
        Value::Formatted(shown) if shown.starts_with(|first: char| first == '-' || first.is_ascii_digit()) => {
            match shown.parse() {
                Ok(number) if parse_integer(&condition.operand).is_some() => compare_integer(number),
                _ => shown.parse().ok().and_then(compare_float),
            }
        }
        Value::Formatted(shown) => compare_string(shown.trim_matches('\'').as_bytes()),
        &Value::NegativeRegister(word) if condition.operand.starts_with('-') => compare_integer((word as i32).into()),
        &Value::NegativeRegister(word) => compare_integer(word.into()),
        Value::Null => match condition.comparison {
            Comparison::Equal | Comparison::NotEqual => compare_string(b"NULL"),
            _ => None,
        },
        Value::Unreadable | Value::OptimizedOut | Value::Unknown => None,
    };
    order.is_some_and(|order| match condition.comparison {
        Comparison::Equal | Comparison::Contains => order.is_eq(),
        Comparison::NotEqual => order.is_ne(),
        Comparison::LessOrEqual => order.is_le(),
        Comparison::GreaterOrEqual => order.is_ge(),
        Comparison::Less => order.is_lt(),
        Comparison::Greater => order.is_gt(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use attach_injector::arguments::CaptureRequest;

    fn evaluate(request: &str, value: Value) -> bool {
        evaluate_condition(&CaptureRequest::parse(request).unwrap().condition.unwrap(), &value)
    }

    #[test]
    fn strings_are_searched() {
        let text = |text: &'static str| Value::Text { bytes: text.as_bytes().into(), cut: false };
        let request = "f if text ~ 'a b'";
        assert!(
            evaluate(request, text("xa by")) && !evaluate(request, text("ab")) && !evaluate(request, Value::Unreadable)
        );
    }

    #[test]
    fn null_and_omitted_values_are_not_strings() {
        assert!(evaluate("f if text == NULL", Value::Null) && evaluate("f if text != a", Value::Null));
        assert!(!evaluate("f if text ~ U", Value::Null) && !evaluate("f if n != 1", Value::OptimizedOut));
    }

    #[test]
    fn wide_numbers_and_raw_registers_are_compared_as_numbers() {
        assert!(evaluate("f if n > 9", Value::Formatted("100000000000000000000".into())));
        assert!(evaluate("f if n < 9.5", Value::Formatted("1.0000000000000000001".into())));
        let register = Value::NegativeRegister(0xffff_ffff);
        assert!(evaluate("f if rdi == -1", register.clone()) && evaluate("f if rdi == 0xffffffff", register));
    }

    #[test]
    fn numbers_are_compared_as_numbers() {
        assert!(evaluate("f if n >= 0x10", Value::Unsigned(16)) && evaluate("f if n<-1", Value::Signed(-2)));
        assert!(evaluate("f if n > 9", Value::Float(10.0)) && !evaluate("f if n != true", Value::Bool(true)));
    }
}

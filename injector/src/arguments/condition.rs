//! A condition on one argument, such as `size > 4096` or `path == "/etc/passwd"`.

use super::{Scalar, Shape};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub argument: String,
    pub comparison: Comparison,
    /// The literal without its quotes. The argument's type determines how it is interpreted.
    pub operand: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Comparison {
    Equal,
    NotEqual,
    LessOrEqual,
    GreaterOrEqual,
    Less,
    Greater,
    Contains,
}

/// Each operator precedes those that are a prefix of it.
pub(super) const COMPARISON_OPERATORS: [(&str, Comparison); 8] = [
    ("==", Comparison::Equal),
    ("!=", Comparison::NotEqual),
    ("<=", Comparison::LessOrEqual),
    (">=", Comparison::GreaterOrEqual),
    ("=", Comparison::Equal),
    ("<", Comparison::Less),
    (">", Comparison::Greater),
    ("~", Comparison::Contains),
];

impl Condition {
    /// The error message, if the condition cannot be applied to a value of this `shape`.
    pub fn explain_type_mismatch(&self, shape: &Shape) -> Option<String> {
        let name = &self.argument;
        let operand = self.operand.as_str();
        let is_integer = parse_integer(operand).is_some();
        let is_equality = matches!(self.comparison, Comparison::Equal | Comparison::NotEqual);
        let require =
            |is_valid: bool, expected: &str| (!is_valid).then(|| format!("`{name}` must be compared with {expected}"));
        let scalar = match shape {
            Shape::CString(_) | Shape::String { .. } => return None,
            Shape::Struct(_) | Shape::Variants { .. } => {
                return Some(format!(
                    "`{name}` is a struct, which cannot be compared; record a field with an expression"
                ));
            }
            Shape::Omitted(_) => {
                return Some(format!(
                    "`{name}` is optimized out or its location is unknown; if you know its location, record it with an expression"
                ));
            }
            Shape::Scalar(_, scalar) | Shape::Bits { scalar, .. } => scalar,
        };
        match scalar {
            Scalar::Enum { .. } if self.comparison == Comparison::Contains => None,
            _ if self.comparison == Comparison::Contains => {
                Some(format!("`{name}` is not a string, so `~` does not apply to it"))
            }
            Scalar::Enum { variants, .. } => {
                let is_unnamed =
                    parse_integer(operand).is_some_and(|number| variants.iter().all(|it| i128::from(it.0) != number));
                let names: Vec<&str> = variants.iter().map(|(_, name)| name.as_str()).collect();
                let expected =
                    format!("== or != and an enumerator, such as {}", names[..names.len().min(8)].join(", "));
                require(is_equality && (names.contains(&operand) || is_unnamed), &expected)
            }
            Scalar::Char(_) => require(operand.chars().count() == 1 || operand.starts_with('\\'), "one character"),
            Scalar::Bool | Scalar::BoolBit => {
                require(is_integer || ["true", "false"].contains(&operand), "true or false")
            }
            Scalar::Float(_) | Scalar::OtherFloat(_) => {
                require(operand.parse::<f64>().is_ok(), "a number, such as 0.5")
            }
            _ => require(is_integer, "an integer, such as 4096 or 0x1000"),
        }
    }
}

/// Parses a decimal or `0x` hexadecimal integer with an optional minus sign.
pub fn parse_integer(text: &str) -> Option<i128> {
    let (sign, digits) = text.strip_prefix('-').map_or((1, text), |digits| (-1, digits));
    let magnitude = match digits.strip_prefix("0x").or_else(|| digits.strip_prefix("0X")) {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse(),
    };
    magnitude.ok().map(|magnitude| sign * i128::from(magnitude))
}

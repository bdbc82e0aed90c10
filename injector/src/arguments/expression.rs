//! The parser of `-a`: `PATTERN[: VALUE, …][ if NAME OPERATOR OPERAND]`, where `VALUE` is
//! `[NAME=]BASE[->N|+N|-N]…[/FORMAT]`.

use super::condition::{COMPARISON_OPERATORS, parse_integer};
use super::{Capture, Condition, Scalar, Shape, Signature, Step, ValueSource};
use crate::arch::arguments::{FLOAT_RESULT_REGISTER, parse_operand_name};
use serde::{Deserialize, Serialize};

const MAX_VALUE_COUNT: usize = 16;
const MAX_OFFSET_COUNT: usize = 16;
const EXPECTED_BASE: &str = "expected arg1, arg2, …, a register such as rdi or xmm0, or ret";
const EXPECTED_FORMAT: &str = "expected a format: i8 to i64, u8 to u64, hex, bool, char, f32, f64 or str";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CaptureRequest {
    pub pattern: String,
    /// `None` means that the signature comes from the debug information.
    pub signature: Option<Signature>,
    pub condition: Option<Condition>,
}

/// An error, with its byte offset in the input.
#[derive(Debug, PartialEq, Eq)]
pub struct ParseError {
    pub offset: usize,
    pub message: String,
}

struct Parser<'a> {
    text: &'a str,
    rest: &'a str,
}

impl CaptureRequest {
    pub fn parse(text: &str) -> Result<Self, ParseError> {
        let end = find_pattern_end(text);
        let mut parser = Parser { text, rest: &text[end..] };
        let signature = parser.consume(":").then(|| parser.parse_signature()).transpose()?;
        let condition = parser.consume("if ").then(|| parser.parse_condition(signature.as_ref())).transpose()?;
        if !parser.rest.trim().is_empty() {
            return Err(parser.create_error("expected a comma, `if` or the end"));
        }
        Ok(Self { pattern: text[..end].trim().to_owned(), signature, condition })
    }
}

/// The offset of ` if `, or of a colon that is neither part of `::` nor inside `[abi:cxx11]`.
fn find_pattern_end(text: &str) -> usize {
    let is_end = |&(at, character): &(usize, char)| {
        let (before, after) = text.split_at(at);
        let is_bracketed = before.rfind('[') > before.rfind(']');
        after.starts_with(" if ")
            || character == ':' && !before.ends_with([':', '\\']) && !after.starts_with("::") && !is_bracketed
    };
    text.char_indices().find(is_end).map_or(text.len(), |(at, _)| at)
}

impl<'a> Parser<'a> {
    fn create_error(&self, message: &str) -> ParseError {
        ParseError { offset: self.text.len() - self.rest.trim_start().len(), message: message.to_owned() }
    }

    fn consume(&mut self, token: &str) -> bool {
        self.rest.trim_start().strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    /// Consumes the next word if `parse` accepts it, and otherwise fails with the message `expected`.
    fn parse_word<T>(&mut self, expected: &str, parse: impl FnOnce(&'a str) -> Option<T>) -> Result<T, ParseError> {
        let start = self.rest.trim_start();
        let rest = start.trim_start_matches(|character: char| character.is_alphanumeric() || character == '_');
        let value = parse(&start[..start.len() - rest.len()]).ok_or_else(|| self.create_error(expected))?;
        self.rest = rest;
        Ok(value)
    }

    fn parse_signature(&mut self) -> Result<Signature, ParseError> {
        let mut signature = Signature::default();
        for _ in 0..MAX_VALUE_COUNT {
            let (capture, is_result) = self.parse_value()?;
            if is_result { &mut signature.results } else { &mut signature.arguments }.push(capture);
            if !self.consume(",") {
                return Ok(signature);
            }
        }
        Err(self.create_error(&format!("at most {MAX_VALUE_COUNT} values can be recorded")))
    }

    fn parse_value(&mut self) -> Result<(Capture, bool), ParseError> {
        let start = self.rest;
        let name = self.parse_word("", |word| (!word.is_empty()).then_some(word)).ok().filter(|_| self.consume("="));
        if name.is_none() {
            self.rest = start;
        }
        let (mut source, is_result) =
            self.parse_word(EXPECTED_BASE, |word| parse_operand_name(&word.to_lowercase()))?;
        while let Some(sign) = ["->", "+", "-"].into_iter().find(|sign| self.consume(sign)) {
            let is_negative = sign == "-" || sign == "->" && self.consume("-");
            let offset = self.parse_word("expected an offset in bytes, such as 8 or 0x18", |word| {
                i32::try_from(parse_integer(word)?).ok()
            })?;
            source.steps.push(Step::Add(if is_negative { -i64::from(offset) } else { offset.into() }));
            source.steps.extend((sign == "->").then_some(Step::Load(8)));
            if source.steps.len() > 2 * MAX_OFFSET_COUNT {
                return Err(self.create_error(&format!("at most {MAX_OFFSET_COUNT} offsets can be followed")));
            }
        }
        let default_name = start[..start.len() - self.rest.len()].trim();
        let format = if self.consume("/") {
            self.parse_word(EXPECTED_FORMAT, |word| parse_format(&word.to_lowercase()))?
        } else {
            Some(Scalar::Hex)
        };
        let shape = match format {
            Some(scalar) => Shape::Scalar(narrow_source(source, &scalar, is_result), scalar),
            None => Shape::CString(source),
        };
        Ok((Capture { name: name.unwrap_or(default_name).to_owned(), type_name: None, shape }, is_result))
    }

    fn parse_condition(&mut self, signature: Option<&Signature>) -> Result<Condition, ParseError> {
        let is_known = |name: &str| {
            signature.is_none_or(|signature| signature.arguments.iter().any(|capture| capture.name == name))
        };
        let expected = "expected the name of a recorded argument; name it as in `size=arg2/u64`";
        let argument =
            self.parse_word(expected, |word| (!word.is_empty() && is_known(word)).then(|| word.to_owned()))?;
        let test = COMPARISON_OPERATORS.into_iter().find(|(operator, _)| self.consume(operator));
        let (_, comparison) =
            test.ok_or_else(|| self.create_error("expected one of == != < <= > >= or ~ (contains)"))?;
        let literal = self.rest.trim();
        let unquoted = [('"', '"'), ('\'', '\''), ('“', '”')]
            .into_iter()
            .find_map(|(open, close)| literal.strip_prefix(open)?.strip_suffix(close));
        if unquoted.is_none() && (literal.is_empty() || literal.contains([' ', '"', '\''])) {
            return Err(self.create_error("expected one number or word, or a quoted string"));
        }
        let condition = Condition { argument, comparison, operand: unquoted.unwrap_or(literal).to_owned() };
        let operand_capture =
            signature.and_then(|it| it.arguments.iter().find(|capture| capture.name == condition.argument));
        if let Some(message) = operand_capture.and_then(|capture| condition.explain_type_mismatch(&capture.shape)) {
            return Err(self.create_error(&message));
        }
        self.rest = "";
        Ok(condition)
    }
}

/// `Some(None)` is a C string.
fn parse_format(word: &str) -> Option<Option<Scalar>> {
    let size =
        |prefix| Some(word.strip_prefix(prefix)?.parse::<u8>().ok().filter(|bits| [8, 16, 32, 64].contains(bits))? / 8);
    Some(Some(match word {
        "str" | "s" | "string" => return Some(None),
        "hex" | "x" | "p" | "ptr" => Scalar::Hex,
        "bool" => Scalar::Bool,
        "char" | "c" => Scalar::Char(1),
        "f32" | "float" => Scalar::Float(4),
        "f64" | "double" => Scalar::Float(8),
        "int" => Scalar::Signed(4),
        "long" => Scalar::Signed(8),
        _ => size('i').map(Scalar::Signed).or_else(|| size('u').map(Scalar::Unsigned))?,
    }))
}

/// Narrows the last load to the size of `scalar`, and selects the register of a floating-point result.
fn narrow_source(mut source: ValueSource, scalar: &Scalar, is_result: bool) -> ValueSource {
    let size = match *scalar {
        Scalar::Signed(size)
        | Scalar::Unsigned(size)
        | Scalar::Char(size)
        | Scalar::Float(size)
        | Scalar::Enum { size, .. } => size,
        Scalar::Bool | Scalar::BoolBit => 1,
        Scalar::Hex | Scalar::Register | Scalar::OtherFloat(_) => 8,
    };
    match source.steps.last_mut() {
        Some(Step::Load(bytes)) => *bytes = size,
        None if is_result && matches!(scalar, Scalar::Float(_)) => return ValueSource::register(FLOAT_RESULT_REGISTER),
        _ => {}
    }
    source
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pattern_with_colons_has_no_values() {
        for pattern in ["ns::parse", "f[abi:cxx11](int)", "*Command", "<T as U>::f@lib*"] {
            assert_eq!(
                CaptureRequest::parse(pattern),
                Ok(CaptureRequest { pattern: pattern.into(), signature: None, condition: None })
            );
        }
    }

    #[test]
    fn values_have_names_offsets_and_formats() {
        let request =
            CaptureRequest::parse("ns::f: text = arg1->0x58->-8 + 1/str, RSI->4/i16, ret/f64 if text ~ 'a b'").unwrap();
        let signature = request.signature.unwrap();
        let steps = [Step::Add(0x58), Step::Load(8), Step::Add(-8), Step::Load(8), Step::Add(1)];
        assert_eq!(
            signature.arguments[0].shape,
            Shape::CString(steps.into_iter().fold(ValueSource::register(5), ValueSource::then))
        );
        assert_eq!(signature.arguments[1].name, "RSI->4");
        assert_eq!(
            signature.arguments[1].shape,
            Shape::Scalar(ValueSource::register(4).then(Step::Add(4)).then(Step::Load(2)), Scalar::Signed(2))
        );
        assert_eq!(
            signature.results[0].shape,
            Shape::Scalar(ValueSource::register(FLOAT_RESULT_REGISTER), Scalar::Float(8))
        );
        let condition = Condition {
            argument: "text".into(),
            comparison: super::super::Comparison::Contains,
            operand: "a b".into(),
        };
        assert_eq!(request.condition, Some(condition));
    }

    #[test]
    fn parse_error_has_the_offset_of_the_invalid_token() {
        for (text, at) in [
            ("f: rdx/q32", "q32"),
            ("f: arg0", "arg0"),
            ("f: rdi->x", "x"),
            ("f: rdi rsi", "rsi"),
            ("f: a=rdi if b > 1", "b > 1"),
            ("f if n >", ""),
            ("f: n=rdi/u32 if n > 4k", "4k"),
            ("f: n=rdi/u32 if n ~ 4", "4"),
            ("f:", ""),
        ] {
            assert_eq!(&text[CaptureRequest::parse(text).unwrap_err().offset..], at, "{text}");
        }
    }
}

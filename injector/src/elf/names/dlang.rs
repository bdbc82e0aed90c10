//! The mangling of the D language. Names are printed in the style of `c++filt --format=dlang`.

/// Back references can make the output exponential in the input, or cyclic.
const MAX_STEPS: u32 = 1 << 16;
const MAX_DEPTH: u32 = 200;
const MAX_OUTPUT_BYTES: usize = 1 << 20;

/// For the letters `a` to `w`.
const BASIC_TYPES: &str = "char bool creal double real float byte ubyte int ireal uint long ulong typeof(null) ifloat \
    idouble cfloat cdouble short ushort wchar void dchar";
const CALLING_CONVENTIONS: [(&str, &str); 5] =
    [("F", ""), ("U", "extern(C) "), ("W", "extern(Windows) "), ("R", "extern(C++) "), ("Y", "extern(Objective-C) ")];
#[rustfmt::skip]
const FUNCTION_ATTRIBUTES: [(&str, &str); 10] = [
    ("Na", " pure"), ("Nb", " nothrow"), ("Nc", " ref"), ("Nd", " @property"), ("Ne", " @trusted"), ("Nf", " @safe"),
    ("Ni", " @nogc"), ("Nj", " return"), ("Nl", " scope"), ("Nm", " @live"),
];
const STORAGE_CLASSES: [(&str, &str); 6] =
    [("M", "scope "), ("Nk", "return "), ("I", "in "), ("J", "out "), ("K", "ref "), ("L", "lazy ")];
const TYPE_MODIFIERS: [(&str, &str); 4] = [("x", "const"), ("y", "immutable"), ("O", "shared"), ("Ng", "inout")];

/// One part of a qualified name.
struct Component {
    identifier: String,
    /// Such as `!(int)`, or empty.
    arguments: String,
    /// Such as `(int) const`, or empty.
    signature: String,
}

pub struct Symbol {
    is_thunk: bool,
    components: Vec<Component>,
}

impl Symbol {
    /// `mangled` must have no clone suffix.
    pub fn parse(mangled: &str) -> Option<Self> {
        let mut parser = Parser { input: mangled, offset: 0, step_count: 0, depth: 0 };
        // GDC's thunk precedes a whole name, and LDC's replaces its prefix.
        let thunk_prefix = parser.consume_code(&[("_DTi", "_D"), ("_DThn", "_")]);
        if thunk_prefix.is_some() {
            parser.parse_number()?;
        }
        parser.consume(thunk_prefix.unwrap_or("_D")).then_some(())?;
        let components = parser.parse_symbol()?;
        (parser.offset == mangled.len()).then_some(Self { is_thunk: thunk_prefix.is_some(), components })
    }

    pub fn format_full_name(&self) -> String {
        format!("{}{}", if self.is_thunk { "thunk to " } else { "" }, join_components(&self.components))
    }

    /// The name without its parameters.
    pub fn format_qualified_name(&self) -> String {
        let name = self.format_full_name();
        name[..name.len() - self.components.last().map_or(0, |last| last.signature.len())].to_owned()
    }

    /// The name as in source code: without any arguments or parameters, and with one name for an eponymous template.
    pub fn format_path(&self) -> Option<String> {
        let mut path: Vec<&Component> = self.components.iter().collect();
        path.dedup_by(|member, template| !template.arguments.is_empty() && member.identifier == template.identifier);
        (!self.is_thunk).then(|| Vec::from_iter(path.iter().map(|component| &*component.identifier)).join("."))
    }
}

fn join_components(components: &[Component]) -> String {
    let parts = components.iter().map(|it| format!("{}{}{}", it.identifier, it.arguments, it.signature));
    Vec::from_iter(parts).join(".")
}

/// A function type without its result.
struct Signature {
    convention: &'static str,
    attributes: String,
    parameters: String,
}

struct Parser<'a> {
    input: &'a str,
    offset: usize,
    step_count: u32,
    depth: u32,
}

impl<'a> Parser<'a> {
    fn get_rest(&self) -> &'a str {
        &self.input[self.offset..]
    }

    fn peek(&self) -> u8 {
        self.get_rest().bytes().next().unwrap_or(0)
    }

    fn consume(&mut self, prefix: &str) -> bool {
        let is_present = self.get_rest().starts_with(prefix);
        self.offset += if is_present { prefix.len() } else { 0 };
        is_present
    }

    fn consume_code(&mut self, table: &[(&str, &'static str)]) -> Option<&'static str> {
        table.iter().find(|(code, _)| self.consume(code)).map(|&(_, value)| value)
    }

    fn consume_bytes(&mut self, length: usize) -> Option<&'a str> {
        self.get_rest().get(..length).inspect(|_| self.offset += length)
    }

    fn consume_while(&mut self, predicate: fn(&u8) -> bool) -> &'a str {
        self.consume_bytes(self.get_rest().bytes().take_while(predicate).count()).unwrap_or_default()
    }

    fn parse_number(&mut self) -> Option<usize> {
        self.consume_while(u8::is_ascii_digit).parse().ok()
    }

    /// Every cycle of productions passes through this.
    fn recurse(&mut self, parse: impl FnOnce(&mut Self) -> Option<String>) -> Option<String> {
        self.step_count += 1;
        self.depth += 1;
        let parsed = if self.step_count < MAX_STEPS && self.depth < MAX_DEPTH { parse(self) } else { None };
        self.depth -= 1;
        parsed.filter(|string| string.len() < MAX_OUTPUT_BYTES)
    }

    /// Runs `parse` at the target of the back reference that follows, or here if none does.
    fn follow_reference<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let start = self.offset;
        if !self.consume("Q") {
            return parse(self);
        }
        // Base 26, with a lowercase last digit.
        let length = self.get_rest().bytes().take_while(u8::is_ascii_uppercase).count() + 1;
        let distance = self.consume_bytes(length)?.chars().try_fold(0usize, |distance, digit| {
            distance.checked_mul(26)?.checked_add(digit.to_digit(36)?.checked_sub(10)? as usize)
        })?;
        let target = start.checked_sub(distance).filter(|&target| self.input.is_char_boundary(target))?;
        let end = std::mem::replace(&mut self.offset, target);
        let parsed = parse(self);
        self.offset = end;
        parsed
    }

    /// The first byte of what follows, behind any back reference.
    fn peek_through_reference(&mut self) -> u8 {
        let start = self.offset;
        let byte = self.follow_reference(|parser| Some(parser.peek()));
        self.offset = start;
        byte.unwrap_or(0)
    }

    fn is_at_name(&mut self) -> bool {
        self.peek_through_reference().is_ascii_digit()
            || ["__T", "__U"].iter().any(|id| self.get_rest().starts_with(id))
    }

    /// What follows `_D`. The variable's or result's type is not printed.
    fn parse_symbol(&mut self) -> Option<Vec<Component>> {
        let mut components = self.parse_components()?;
        let start = self.offset;
        let modifiers = self.parse_this_modifiers();
        if CALLING_CONVENTIONS.iter().any(|(code, _)| code.as_bytes() == [self.peek_through_reference()]) {
            let (signature, _) = self.parse_function_type()?;
            components.last_mut()?.signature = format!("({}){modifiers}", signature.parameters);
        } else if self.offset > start || !(self.consume("Z") || self.get_rest().is_empty()) {
            self.parse_type()?;
        }
        Some(components)
    }

    fn parse_components(&mut self) -> Option<Vec<Component>> {
        let mut components = Vec::new();
        loop {
            // An anonymous scope.
            self.consume_while(|&byte| byte == b'0');
            let mut component = self.parse_component()?;
            // A signature belongs to the name only if the name continues, as that of a nested symbol does.
            let start = self.offset;
            let modifiers = self.parse_this_modifiers();
            match self.parse_signature().filter(|_| self.is_at_name()) {
                Some(signature) => component.signature = format!("({}){modifiers}", signature.parameters),
                None => self.offset = start,
            }
            // A number that only tells two local symbols apart.
            if component.identifier.strip_prefix("__S").is_none_or(|number| number.parse::<u32>().is_err()) {
                components.push(component);
            }
            if !self.is_at_name() {
                return Some(components);
            }
        }
    }

    fn parse_component(&mut self) -> Option<Component> {
        // Before back references were introduced, a length preceded a template instance.
        let start = self.offset;
        self.parse_number();
        let is_template = self.consume("__T") || self.consume("__U");
        if !is_template {
            self.offset = start;
        }
        let identifier = match self.follow_reference(Self::parse_identifier)? {
            "__ctor" => "this",
            "__dtor" => "~this",
            identifier => identifier,
        };
        let arguments = if is_template { self.recurse(Self::parse_template_arguments)? } else { String::new() };
        Some(Component { identifier: identifier.to_owned(), arguments, signature: String::new() })
    }

    fn parse_identifier(&mut self) -> Option<&'a str> {
        let length = self.parse_number()?;
        self.consume_bytes(length)
    }

    fn parse_template_arguments(&mut self) -> Option<String> {
        let mut arguments = Vec::new();
        while !self.consume("Z") {
            // The argument matched a specialization.
            self.consume("H");
            arguments.push(match self.consume_bytes(1)? {
                "T" => self.parse_type()?,
                "V" => {
                    let type_code = self.peek_through_reference();
                    let type_name = self.parse_type()?;
                    self.parse_value(type_code, &type_name)?
                }
                "S" if self.consume("_D") => join_components(&self.parse_symbol()?),
                "S" => join_components(&self.parse_components()?),
                "X" => self.parse_identifier()?.to_owned(),
                _ => return None,
            });
        }
        Some(format!("!({})", arguments.join(", ")))
    }

    fn parse_value(&mut self, type_code: u8, type_name: &str) -> Option<String> {
        self.recurse(|parser| {
            let code = if parser.peek().is_ascii_digit() { "i" } else { parser.consume_bytes(1)? };
            Some(match code {
                "n" => "null".to_owned(),
                "i" | "N" => {
                    let sign = if code == "N" { "-" } else { "" };
                    match (type_code, parser.consume_while(u8::is_ascii_digit)) {
                        (b'b', digits) => (digits != "0").to_string(),
                        (b'a' | b'u' | b'w', digits) => {
                            format!("{:?}", char::from_u32(digits.parse().ok()?).unwrap_or('\u{fffd}'))
                        }
                        (b'h' | b't' | b'k', digits) => format!("{digits}u"),
                        (b'l', digits) => format!("{sign}{digits}L"),
                        (b'm', digits) => format!("{sign}{digits}uL"),
                        (_, digits) => format!("{sign}{digits}"),
                    }
                }
                "e" => parser.parse_float()?,
                "c" => format!("{}+{}i", parser.parse_float()?, parser.consume("c").then(|| parser.parse_float())??),
                "a" | "w" | "d" => {
                    let length = parser.parse_number()?;
                    parser.consume("_").then_some(())?;
                    let bytes = (0..length).map(|_| u8::from_str_radix(parser.consume_bytes(2)?, 16).ok());
                    let bytes: Vec<u8> = bytes.collect::<Option<_>>()?;
                    format!("{:?}{}", String::from_utf8_lossy(&bytes), code.trim_start_matches('a'))
                }
                "A" | "S" => {
                    let is_map = code == "A" && type_code == b'H';
                    let elements = (0..parser.parse_number()?).map(|_| {
                        let first = parser.parse_value(0, "")?;
                        Some(if is_map { format!("{first}:{}", parser.parse_value(0, "")?) } else { first })
                    });
                    let elements = elements.collect::<Option<Vec<_>>>()?.join(", ");
                    if code == "A" { format!("[{elements}]") } else { format!("{type_name}({elements})") }
                }
                "f" if parser.consume("_D") => join_components(&parser.parse_symbol()?),
                _ => return None,
            })
        })
    }

    fn parse_float(&mut self) -> Option<String> {
        if let Some(special) = self.consume_code(&[("NAN", "NaN"), ("INF", "Inf"), ("NINF", "-Inf")]) {
            return Some(special.to_owned());
        }
        let sign = self.consume_code(&[("N", "-")]).unwrap_or_default();
        let (whole, fraction) = self.consume_while(u8::is_ascii_hexdigit).split_at_checked(1)?;
        let exponent_sign = self.consume_code(&[("PN", "-"), ("P", "")])?;
        Some(format!("{sign}0x{whole}.{fraction}p{exponent_sign}{}", self.parse_number()?))
    }

    fn parse_this_modifiers(&mut self) -> String {
        if self.consume("M") { self.parse_modifiers() } else { String::new() }
    }

    fn parse_modifiers(&mut self) -> String {
        std::iter::from_fn(|| self.consume_code(&TYPE_MODIFIERS)).flat_map(|modifier| [" ", modifier]).collect()
    }

    fn parse_signature(&mut self) -> Option<Signature> {
        let convention = self.consume_code(&CALLING_CONVENTIONS)?;
        let attributes = std::iter::from_fn(|| self.consume_code(&FUNCTION_ATTRIBUTES)).collect();
        let mut parameters = Vec::new();
        loop {
            let variadic = if parameters.is_empty() { "..." } else { ", ..." };
            if let Some(ellipsis) = self.consume_code(&[("Z", ""), ("X", "..."), ("Y", variadic)]) {
                return Some(Signature { convention, attributes, parameters: parameters.join(", ") + ellipsis });
            }
            parameters.push(self.parse_parameter()?);
        }
    }

    fn parse_parameter(&mut self) -> Option<String> {
        let storage_classes: String = std::iter::from_fn(|| self.consume_code(&STORAGE_CLASSES)).collect();
        Some(storage_classes + &self.parse_type()?)
    }

    /// The signature and the result type.
    fn parse_function_type(&mut self) -> Option<(Signature, String)> {
        self.follow_reference(|parser| Some((parser.parse_signature()?, parser.parse_type()?)))
    }

    fn format_function_type(&mut self, keyword: &str) -> Option<String> {
        let (Signature { convention, attributes, parameters }, result) = self.parse_function_type()?;
        Some(format!("{convention}{result}({parameters}){attributes} {keyword}"))
    }

    fn parse_type(&mut self) -> Option<String> {
        self.recurse(|parser| parser.follow_reference(Self::parse_direct_type))
    }

    fn parse_direct_type(&mut self) -> Option<String> {
        if let Some(modifier) = self.consume_code(&TYPE_MODIFIERS).or_else(|| self.consume_code(&[("Nh", "__vector")]))
        {
            return Some(format!("{modifier}({})", self.parse_type()?));
        }
        if let Some(name) = self.consume_code(&[("Nn", "noreturn"), ("zi", "cent"), ("zk", "ucent")]) {
            return Some(name.to_owned());
        }
        let is_function = |code: u8| CALLING_CONVENTIONS.iter().any(|(convention, _)| convention.as_bytes() == [code]);
        if is_function(self.peek()) {
            return self.format_function_type("function");
        }
        Some(match self.consume_bytes(1)?.as_bytes()[0] {
            b'A' => self.parse_type()? + "[]",
            b'G' => {
                let length = self.parse_number()?;
                format!("{}[{length}]", self.parse_type()?)
            }
            b'H' => {
                let key = self.parse_type()?;
                format!("{}[{key}]", self.parse_type()?)
            }
            b'P' if is_function(self.peek_through_reference()) => self.parse_type()?,
            b'P' => self.parse_type()? + "*",
            b'C' | b'S' | b'E' | b'T' => join_components(&self.parse_components()?),
            b'D' => {
                let modifiers = self.parse_modifiers();
                self.format_function_type("delegate")? + &modifiers
            }
            b'B' => {
                let elements = (0..self.parse_number()?).map(|_| self.parse_parameter());
                format!("Tuple!({})", elements.collect::<Option<Vec<_>>>()?.join(", "))
            }
            code => BASIC_TYPES.split(' ').nth(code.checked_sub(b'a')?.into())?.to_owned(),
        })
    }
}

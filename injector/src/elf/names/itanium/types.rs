//! The productions for types, template parameters and template arguments.

use super::parser::Parser;
use super::tree::{Node, NodeId, Qualifiers};

const EXTENDED_TYPES: [(&str, &str); 11] = [
    ("Da", "auto"),
    ("Dc", "decltype(auto)"),
    ("Dd", "decimal64"),
    ("De", "decimal128"),
    ("Df", "decimal32"),
    ("Dh", "half"),
    ("Di", "char32_t"),
    ("Dn", "decltype(nullptr)"),
    ("Ds", "char16_t"),
    ("Du", "char8_t"),
    ("DF16b", "std::bfloat16_t"),
];

fn get_builtin_type(code: u8) -> Option<&'static str> {
    Some(match code {
        b'a' => "signed char",
        b'b' => "bool",
        b'c' => "char",
        b'd' => "double",
        b'e' => "long double",
        b'f' => "float",
        b'g' => "__float128",
        b'h' => "unsigned char",
        b'i' => "int",
        b'j' => "unsigned int",
        b'l' => "long",
        b'm' => "unsigned long",
        b'n' => "__int128",
        b'o' => "unsigned __int128",
        b's' => "short",
        b't' => "unsigned short",
        b'v' => "void",
        b'w' => "wchar_t",
        b'x' => "long long",
        b'y' => "unsigned long long",
        b'z' => "...",
        _ => return None,
    })
}

impl Parser<'_> {
    pub fn parse_type(&mut self) -> Option<NodeId> {
        if let Some(name) = get_builtin_type(self.peek(0)) {
            self.rest = &self.rest[1..];
            return Some(self.add_text(name));
        }
        match (self.peek(0), self.peek(1)) {
            (b'D', _) if let Some(name) = self.consume_code(&EXTENDED_TYPES) => return Some(self.add_text(name)),
            (b'D', b'F') => {
                self.expect("DF")?;
                let bits = self.consume_digits();
                let bits = self.add_text(bits);
                let format = self.consume_code(&[("_", "_Float@"), ("x", "_Float@x")])?;
                return Some(self.add_format(format, [bits]));
            }
            (b'S', second) if second != b't' => {
                let start = self.rest;
                let substituted = self.parse_substitution()?;
                if !matches!(self.tree[substituted], Node::Module(_)) {
                    if self.peek(0) != b'I'
                        || self.is_in_conversion && matches!(self.tree[substituted], Node::Parameter(_))
                    {
                        return Some(substituted);
                    }
                    let instance = self.parse_optional_arguments(substituted)?;
                    self.substitutions.push(instance);
                    return Some(instance);
                }
                self.rest = start;
            }
            _ => {}
        }
        let parsed = self.recurse(Self::parse_substitutable_type)?;
        self.substitutions.push(parsed);
        Some(parsed)
    }

    fn parse_substitutable_type(&mut self) -> Option<NodeId> {
        let qualifiers = self.parse_qualifiers();
        if matches!((self.peek(0), self.peek(1)), (b'F', _) | (b'D', b'o' | b'O' | b'w' | b'x')) {
            return self.parse_function_type(qualifiers);
        }
        let node = if qualifiers != Qualifiers::default() {
            Node::Qualified(self.parse_type()?, qualifiers)
        } else if self.consume("P") {
            Node::Pointer(self.parse_type()?)
        } else if let Some(is_rvalue) = self.consume_code(&[("R", false), ("O", true)]) {
            Node::Reference { target: self.parse_type()?, is_rvalue }
        } else if matches!(self.peek(0), b'N' | b'Z' | b'S' | b'W' | b'L' | b'0'..=b'9') {
            return self.parse_name();
        } else if self.consume("M") {
            Node::MemberPointer { class: self.parse_type()?, member: self.parse_type()? }
        } else if self.consume("A") {
            Node::Array { length: self.parse_length()?, element: self.parse_type()? }
        } else if self.consume("Dp") {
            Node::Expansion(self.parse_type()?)
        } else if self.consume("Dv") {
            if !self.peek(0).is_ascii_digit() {
                self.consume("_");
            }
            let length = self.parse_length()?;
            Node::Format("@ __vector(@)", vec![self.parse_type()?, length])
        } else if let Some(format) = self.consume_code(&[("C", "@ _Complex"), ("G", "@ _Imaginary")]) {
            Node::Format(format, vec![self.parse_type()?])
        } else if let Some(format) = self.consume_code(&[("DB", "_BitInt(@)"), ("DU", "unsigned _BitInt(@)")]) {
            Node::Format(format, vec![self.parse_length()?])
        } else if let Some(format) = self.consume_code(&[
            ("Dk", "@ auto"),
            ("DK", "@ decltype(auto)"),
            ("Ts", "struct @"),
            ("Tu", "union @"),
            ("Te", "enum @"),
        ]) {
            Node::Format(format, vec![self.parse_name()?])
        } else {
            return self.parse_dependent_or_vendor_type();
        };
        Some(self.tree.add(node))
    }

    fn parse_dependent_or_vendor_type(&mut self) -> Option<NodeId> {
        match (self.peek(0), self.peek(1)) {
            (b'D', _) => self.parse_decltype(),
            (b'T', _) => {
                let parameter = self.parse_template_parameter()?;
                if self.peek(0) != b'I' || self.is_in_conversion {
                    return Some(parameter);
                }
                self.substitutions.push(parameter);
                self.parse_optional_arguments(parameter)
            }
            (b'U', b'l' | b't') => self.parse_name(),
            (b'U', _) => {
                self.expect("U")?;
                let qualifier = self.parse_simple_name()?;
                let qualified = self.parse_type()?;
                Some(self.add_format("@ @", [qualified, qualifier]))
            }
            _ => {
                self.expect("u")?;
                let name = self.parse_source_name()?;
                if !self.consume("I") {
                    return Some(name);
                }
                // A built-in type trait, such as `__decay(T)`.
                let arguments = self.parse_until("E", Self::parse_template_argument)?;
                let arguments = self.tree.add(Node::List(arguments));
                Some(self.add_format("@(@)", [name, arguments]))
            }
        }
    }

    /// A number, an expression or nothing, and then `_`.
    fn parse_length(&mut self) -> Option<NodeId> {
        let digits = self.consume_digits();
        let length = if self.peek(0) == b'_' { self.add_text(digits) } else { self.parse_expression()? };
        self.expect("_").map(|()| length)
    }

    pub fn parse_qualifiers(&mut self) -> Qualifiers {
        let [is_restrict, is_volatile, is_const] = ["r", "V", "K"].map(|code| self.consume(code));
        Qualifiers { is_const, is_volatile, is_restrict, reference: "" }
    }

    fn parse_function_type(&mut self, mut qualifiers: Qualifiers) -> Option<NodeId> {
        let exceptions = if self.consume("Do") {
            Some(self.add_text(" noexcept"))
        } else if self.consume("DO") {
            let condition = self.parse_expression()?;
            self.expect("E")?;
            Some(self.add_format(" noexcept(@)", [condition]))
        } else if self.consume("Dw") {
            let types = self.parse_until("E", Self::parse_type)?;
            let types = self.tree.add(Node::List(types));
            Some(self.add_format(" throw(@)", [types]))
        } else {
            None
        };
        // `transaction_safe` and `extern "C"` are not printed.
        self.consume("Dx");
        self.expect("F")?;
        self.consume("Y");
        let result = self.parse_type()?;
        let parameters = self.parse_parameters()?;
        qualifiers.reference = self.consume_code(&[("E", ""), ("RE", " &"), ("OE", " &&")])?;
        Some(self.tree.add(Node::Function { result, parameters, qualifiers, exceptions }))
    }

    pub fn parse_parameters(&mut self) -> Option<NodeId> {
        let mut types = Vec::new();
        self.consume("v");
        while !matches!((self.peek(0), self.peek(1)), (0 | b'E' | b'Q', _) | (b'R' | b'O', b'E')) {
            types.push(self.parse_type()?);
        }
        Some(self.tree.add(Node::List(types)))
    }

    pub fn parse_decltype(&mut self) -> Option<NodeId> {
        self.consume_code(&[("Dt", ()), ("DT", ())])?;
        let expression = self.parse_expression()?;
        self.expect("E")?;
        Some(self.add_format("decltype (@)", [expression]))
    }

    pub fn parse_template_parameter(&mut self) -> Option<NodeId> {
        self.expect("T")?;
        // Only constraints and the declarations of parameters name a level, and there the innermost is meant.
        if self.consume("L") {
            self.parse_index(10)?;
        }
        let index = self.parse_index(10)?;
        Some(self.tree.add(Node::Parameter(index)))
    }

    /// Returns `name` itself if no template arguments follow.
    pub fn parse_optional_arguments(&mut self, name: NodeId) -> Option<NodeId> {
        if !self.consume("I") {
            return Some(name);
        }
        let was_in_conversion = std::mem::take(&mut self.is_in_conversion);
        let mut arguments = Vec::new();
        while !self.consume("E") {
            arguments.push(self.parse_template_argument()?);
            self.skip_requires_clause()?;
        }
        self.is_in_conversion = was_in_conversion;
        Some(self.tree.add(Node::Template { name, arguments }))
    }

    pub fn parse_template_argument(&mut self) -> Option<NodeId> {
        self.recurse(|parser| {
            if parser.is_at_parameter_declaration() {
                parser.parse_parameter_declaration()?;
            }
            if parser.consume("X") {
                let expression = parser.parse_expression()?;
                parser.expect("E").map(|()| expression)
            } else if parser.consume("J") || parser.consume("I") {
                let elements = parser.parse_until("E", Self::parse_template_argument)?;
                Some(parser.tree.add(Node::Pack(elements)))
            } else if parser.peek(0) == b'L' {
                parser.parse_literal()
            } else {
                parser.parse_type()
            }
        })
    }

    pub fn is_at_parameter_declaration(&self) -> bool {
        matches!((self.peek(0), self.peek(1)), (b'T', b'y' | b'k' | b'n' | b't' | b'p'))
    }

    /// Returns what precedes the name of the template parameter in its declaration.
    pub fn parse_parameter_declaration(&mut self) -> Option<NodeId> {
        self.recurse(|parser| {
            if parser.consume("Ty") {
                Some(parser.add_text("typename"))
            } else if parser.consume("Tk") {
                parser.parse_name()
            } else if parser.consume("Tn") {
                parser.parse_type()
            } else if parser.consume("Tp") {
                let element = parser.parse_parameter_declaration()?;
                Some(parser.add_format("@...", [element]))
            } else {
                parser.expect("Tt")?;
                let mut declarations = Vec::new();
                while !parser.consume("E") {
                    declarations.push(parser.parse_parameter_declaration()?);
                    parser.skip_requires_clause()?;
                }
                let declarations = parser.tree.add(Node::List(declarations));
                Some(parser.add_format("template<@> class", [declarations]))
            }
        })
    }

    pub fn skip_requires_clause(&mut self) -> Option<()> {
        if self.consume("Q") {
            self.parse_expression()?;
        }
        Some(())
    }
}

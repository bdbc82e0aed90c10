//! The productions for operators, literals and expressions.

use super::parser::{Dialect, Parser};
use super::tree::{Node, NodeId};

#[rustfmt::skip]
const BINARY_OPERATORS: [(&str, &str); 33] = [
    ("aa", "&&"), ("an", "&"), ("aN", "&="), ("aS", "="), ("cm", ","), ("ds", ".*"), ("dv", "/"), ("dV", "/="),
    ("eo", "^"), ("eO", "^="), ("eq", "=="), ("ge", ">="), ("gt", ">"), ("le", "<="), ("ls", "<<"), ("lS", "<<="),
    ("lt", "<"), ("mi", "-"), ("mI", "-="), ("ml", "*"), ("mL", "*="), ("ne", "!="), ("oo", "||"), ("or", "|"),
    ("oR", "|="), ("pl", "+"), ("pL", "+="), ("pm", "->*"), ("rm", "%"), ("rM", "%="), ("rs", ">>"), ("rS", ">>="),
    ("ss", "<=>"),
];
const PREFIX_OPERATORS: [(&str, &str); 6] =
    [("ad", "&"), ("co", "~"), ("de", "*"), ("ng", "-"), ("nt", "!"), ("ps", "+")];
#[rustfmt::skip]
const OTHER_OPERATORS: [(&str, &str); 11] = [
    ("aw", " co_await"), ("cl", "()"), ("da", " delete[]"), ("dl", " delete"), ("ix", "[]"), ("mm", "--"),
    ("na", " new[]"), ("nw", " new"), ("pp", "++"), ("pt", "->"), ("qu", "?"),
];

/// Each code has a format and the kinds of its operands: `e` is an expression, `o` one that may need parentheses, `t` a
/// type, `n` an identifier, `l` a list of expressions and `a` a list of template arguments.
#[rustfmt::skip]
const EXPRESSION_FORMS: [(&str, (&str, &str)); 34] = [
    ("at", ("alignof (@)", "t")), ("aw", ("co_await @", "o")), ("az", ("alignof @", "o")),
    ("cc", ("const_cast<@>(@)", "te")), ("cl", ("@(@)", "ol")), ("cp", ("(@)(@)", "el")),
    ("da", ("delete[] @", "o")), ("dc", ("dynamic_cast<@>(@)", "te")), ("di", (".@=@", "no")), ("dl", ("delete @", "o")),
    ("dt", ("@.@", "oe")), ("dx", ("[@]=@", "eo")), ("dX", ("[@ ... @]=@", "eeo")), ("gs", ("::@", "e")),
    ("il", ("{@}", "l")), ("ix", ("@[@]", "oe")), ("mm_", ("--@", "o")), ("mm", ("@--", "o")),
    ("nx", ("noexcept(@)", "e")), ("pp_", ("++@", "o")), ("pp", ("@++", "o")), ("pt", ("@->@", "oe")),
    ("qu", ("@?@ : @", "ooo")), ("rc", ("reinterpret_cast<@>(@)", "te")), ("sc", ("static_cast<@>(@)", "te")),
    ("sP", ("sizeof...(@)", "a")), ("st", ("sizeof (@)", "t")), ("sz", ("sizeof @", "o")), ("sZ", ("sizeof...(@)", "e")),
    ("te", ("typeid (@)", "e")), ("ti", ("typeid (@)", "t")), ("tl", ("@{@}", "tl")), ("tw", ("throw @", "o")),
    ("u", ("@(@)", "na")),
];
const INTEGER_FORMATS: [(&str, &str); 6] =
    [("i", "@"), ("j", "@u"), ("l", "@l"), ("m", "@ul"), ("x", "@ll"), ("y", "@ull")];
const CONSTANTS: [(&str, &str); 4] = [("b0E", "false"), ("b1E", "true"), ("DnE", "nullptr"), ("Dn0E", "nullptr")];

impl Parser<'_> {
    pub fn parse_operator_name(&mut self) -> Option<NodeId> {
        if self.consume("cv") {
            let was_in_conversion = std::mem::replace(&mut self.is_in_conversion, true);
            let target = self.parse_type()?;
            self.is_in_conversion = was_in_conversion;
            let name = self.add_format("operator @", [target]);
            return Some(self.tree.add(Node::SpecialMember(name)));
        }
        if self.consume("li") {
            let suffix = self.parse_source_name()?;
            return Some(self.add_format("operator\"\" @", [suffix]));
        }
        let tables = [&OTHER_OPERATORS[..], &BINARY_OPERATORS, &PREFIX_OPERATORS];
        let symbol = tables.into_iter().find_map(|table| self.consume_code(table))?;
        let symbol = self.add_text(symbol);
        Some(self.add_format("operator@", [symbol]))
    }

    pub fn parse_literal(&mut self) -> Option<NodeId> {
        self.expect("L")?;
        if let Some(constant) = self.consume_code(&CONSTANTS) {
            return Some(self.add_text(constant));
        }
        let literal = if self.consume("_Z") || self.dialect == Dialect::Gcc && self.consume("Z") {
            self.parse_encoding()?
        } else if let Some(format) = self.consume_code(&INTEGER_FORMATS) {
            let value = self.parse_literal_value();
            self.add_format(format, [value])
        } else if self.rest.starts_with("Ul") {
            self.parse_unnamed_type()?
        } else {
            let format = if matches!(self.peek(0), b'd' | b'e' | b'f' | b'g') { "(@)[@]" } else { "(@)@" };
            let literal_type = self.parse_type()?;
            let value = self.parse_literal_value();
            self.add_format(format, [literal_type, value])
        };
        self.expect("E").map(|()| literal)
    }

    fn parse_literal_value(&mut self) -> NodeId {
        let format = if self.consume("n") { "-@" } else { "@" };
        let digits = self.consume_while(|byte| byte != b'E');
        let digits = self.add_text(digits);
        self.add_format(format, [digits])
    }

    fn parse_operand(&mut self) -> Option<NodeId> {
        let expression = self.parse_expression()?;
        Some(self.tree.add(Node::Operand(expression)))
    }

    fn parse_list(&mut self, terminator: &str, parse: fn(&mut Self) -> Option<NodeId>) -> Option<NodeId> {
        let items = self.parse_until(terminator, parse)?;
        Some(self.tree.add(Node::List(items)))
    }

    fn parse_binary_operator(&mut self) -> Option<NodeId> {
        let symbol = self.consume_code(&BINARY_OPERATORS)?;
        Some(self.add_text(symbol))
    }

    pub fn parse_expression(&mut self) -> Option<NodeId> {
        self.recurse(|parser| match (parser.peek(0), parser.peek(1)) {
            (b'L', _) => parser.parse_literal(),
            (b'T', _) => {
                let parameter = parser.parse_template_parameter()?;
                parser.parse_optional_arguments(parameter)
            }
            (b'0'..=b'9', _) | (b'o' | b'd', b'n') => parser.parse_base_name(),
            (b's', b'r') => parser.parse_dependent_name(),
            (b'f', b'p') => parser.parse_function_parameter(),
            (b'f', b'L') if parser.peek(2).is_ascii_digit() => parser.parse_function_parameter(),
            (b'f', _) => parser.parse_fold(),
            (b'r', b'q' | b'Q') => parser.parse_requires_expression(),
            (b'n', b'w' | b'a') => parser.parse_new_expression(),
            (b's', b'o') | (b'm', b'c') => parser.parse_subobject(),
            _ => parser.parse_operation(),
        })
    }

    fn parse_operation(&mut self) -> Option<NodeId> {
        let node = if let Some((format, kinds)) = self.consume_code(&EXPRESSION_FORMS) {
            let operands = kinds.bytes().map(|kind| match kind {
                b'e' => self.parse_expression(),
                b'o' => self.parse_operand(),
                b't' => self.parse_type(),
                b'n' => self.parse_source_name(),
                b'l' => self.parse_list("E", Self::parse_expression),
                _ => self.parse_list("E", Self::parse_template_argument),
            });
            Node::Format(format, operands.collect::<Option<_>>()?)
        } else if let Some(symbol) = self.consume_code(&PREFIX_OPERATORS) {
            Node::Format("@@", vec![self.add_text(symbol), self.parse_operand()?])
        } else if let Some(operator) = self.parse_binary_operator() {
            // A bare `>` would end a list of template arguments.
            let format = if matches!(self.tree[operator], Node::Text(">" | ">>")) { "(@@@)" } else { "@@@" };
            Node::Format(format, vec![self.parse_operand()?, operator, self.parse_operand()?])
        } else if self.consume("sp") {
            Node::Expansion(self.parse_expression()?)
        } else if self.consume("tr") {
            Node::Text("throw")
        } else {
            self.expect("cv")?;
            let target = self.parse_type()?;
            match self.consume("_") {
                true => Node::Format("(@)(@)", vec![target, self.parse_list("E", Self::parse_expression)?]),
                false => Node::Format("(@)@", vec![target, self.parse_operand()?]),
            }
        };
        Some(self.tree.add(node))
    }

    fn parse_function_parameter(&mut self) -> Option<NodeId> {
        if self.consume("fpT") {
            return Some(self.add_text("this"));
        }
        if self.consume_code(&[("fL", true), ("fp", false)])? {
            self.consume_digits();
            self.expect("p")?;
        }
        self.parse_qualifiers();
        let number = self.parse_index(10)? + 1;
        let number = self.tree.add(Node::Number(number));
        Some(self.add_format("{parm#@}", [number]))
    }

    fn parse_fold(&mut self) -> Option<NodeId> {
        let kind = self.consume_code(&[("fl", 'l'), ("fr", 'r'), ("fL", 'b'), ("fR", 'b')])?;
        let operator = self.parse_binary_operator()?;
        let first = self.parse_operand()?;
        Some(match kind {
            'l' => self.add_format("(...@@)", [operator, first]),
            'r' => self.add_format("(@@...)", [first, operator]),
            _ => {
                let second = self.parse_operand()?;
                self.add_format("(@@...@@)", [first, operator, operator, second])
            }
        })
    }

    fn parse_requires_expression(&mut self) -> Option<NodeId> {
        if self.consume_code(&[("rQ", true), ("rq", false)])? {
            self.parse_until("_", Self::parse_type)?;
        }
        let requirements = self.parse_list("E", |parser| {
            if parser.consume("T") {
                return parser.parse_type();
            }
            parser.consume_code(&[("X", ()), ("Q", ())])?;
            let expression = parser.parse_expression()?;
            // `noexcept`, and a constraint on the result.
            parser.consume("N");
            if parser.consume("R") {
                parser.parse_name()?;
            }
            Some(expression)
        })?;
        Some(self.add_format("requires {@}", [requirements]))
    }

    fn parse_new_expression(&mut self) -> Option<NodeId> {
        self.consume_code(&[("nw", ()), ("na", ())])?;
        let placement = self.parse_list("_", Self::parse_expression)?;
        let allocated = self.parse_type()?;
        let initializer = match self.consume("pi") || self.peek(0) == b'E' {
            true => self.parse_list("E", Self::parse_expression)?,
            false => self.parse_expression()?,
        };
        Some(self.add_format("new (@) @(@)", [placement, allocated, initializer]))
    }

    /// A template argument that points into an object, or a converted pointer to a member.
    fn parse_subobject(&mut self) -> Option<NodeId> {
        self.consume_code(&[("so", ()), ("mc", ())])?;
        let subobject_type = self.parse_type()?;
        let object = self.parse_operand()?;
        let offset = self.parse_literal_value();
        self.expect("E")?;
        Some(self.add_format("(@)@+@", [subobject_type, object, offset]))
    }

    pub fn parse_simple_name(&mut self) -> Option<NodeId> {
        let name = self.parse_source_name()?;
        self.parse_optional_arguments(name)
    }

    fn parse_base_name(&mut self) -> Option<NodeId> {
        if self.peek(0).is_ascii_digit() {
            return self.parse_simple_name();
        }
        if self.consume("dn") {
            let class = if self.peek(0).is_ascii_digit() { self.parse_simple_name()? } else { self.parse_type()? };
            return Some(self.add_format("~@", [class]));
        }
        self.consume("on");
        let name = self.parse_operator_name()?;
        self.parse_optional_arguments(name)
    }

    fn parse_dependent_name(&mut self) -> Option<NodeId> {
        self.expect("sr")?;
        let scope = match self.dialect == Dialect::Clang && self.is_at_qualifier_levels() {
            true => {
                let mut scope = if self.consume("N") { self.parse_type()? } else { self.parse_simple_name()? };
                for name in self.parse_until("E", Self::parse_simple_name)? {
                    scope = self.tree.add(Node::Nested { scope, name });
                }
                scope
            }
            false => self.parse_type()?,
        };
        let name = self.parse_base_name()?;
        Some(self.tree.add(Node::Nested { scope, name }))
    }

    /// Clang writes `N` only before a template parameter or a `decltype`. Before a namespace, it is GCC's nested name.
    fn is_at_qualifier_levels(&mut self) -> bool {
        match (self.peek(0), self.peek(1), self.peek(2)) {
            (b'0'..=b'9', ..) | (b'N', b'T' | b'D', _) => true,
            (b'N', b'S', b'0'..=b'9' | b'A'..=b'Z' | b'_') => {
                let start = self.rest;
                self.rest = &start[1..];
                let substituted = self.parse_substitution();
                self.rest = start;
                substituted.is_some_and(|id| matches!(self.tree[id], Node::Parameter(_) | Node::Format(..)))
            }
            _ => false,
        }
    }
}

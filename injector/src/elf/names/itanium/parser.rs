//! The parser's state, and the productions for encodings and names.

use super::tree::{Node, NodeId, Qualifiers, Tree};

/// Bounds the stack that a malformed name can take.
const MAX_DEPTH: u32 = 256;

/// The letter after `S`, the short name, the name as the scope of a constructor, and the class name.
const ABBREVIATIONS: [(&str, &str, &str, &str); 6] = [
    ("a", "std::allocator", "std::allocator", "allocator"),
    ("b", "std::basic_string", "std::basic_string", "basic_string"),
    ("s", "std::string", "std::basic_string<char, std::char_traits<char>, std::allocator<char> >", "basic_string"),
    ("i", "std::istream", "std::basic_istream<char, std::char_traits<char> >", "basic_istream"),
    ("o", "std::ostream", "std::basic_ostream<char, std::char_traits<char> >", "basic_ostream"),
    ("d", "std::iostream", "std::basic_iostream<char, std::char_traits<char> >", "basic_iostream"),
];

const SPECIAL_NAMES_OF_TYPES: [(&str, &str); 4] =
    [("TV", "vtable for @"), ("TT", "VTT for @"), ("TI", "typeinfo for @"), ("TS", "typeinfo name for @")];
const SPECIAL_NAMES_OF_ENCODINGS: [(&str, &str); 6] = [
    ("TH", "TLS init function for @"),
    ("TW", "TLS wrapper function for @"),
    ("GV", "guard variable for @"),
    ("GA", "hidden alias for @"),
    ("GTt", "transaction clone for @"),
    ("GTn", "non-transaction clone for @"),
];

/// The compilers disagree on the scope of a dependent name: GCC mangles it as a type, with substitutions.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    Clang,
    Gcc,
}

pub struct Parser<'a> {
    pub rest: &'a str,
    pub tree: Tree<'a>,
    pub substitutions: Vec<NodeId>,
    pub dialect: Dialect,
    /// Template arguments after the type of a conversion function belong to the function.
    pub is_in_conversion: bool,
    depth: u32,
}

impl<'a> Parser<'a> {
    pub fn parse_symbol(rest: &'a str, dialect: Dialect) -> Option<(Tree<'a>, NodeId)> {
        let (tree, substitutions) = Default::default();
        let mut parser = Self { rest, tree, substitutions, dialect, is_in_conversion: false, depth: 0 };
        let root = parser.parse_encoding()?;
        parser.rest.is_empty().then_some((parser.tree, root))
    }

    /// The byte at `offset`, or 0 past the end.
    pub fn peek(&self, offset: usize) -> u8 {
        self.rest.as_bytes().get(offset).copied().unwrap_or(0)
    }

    pub fn consume(&mut self, prefix: &str) -> bool {
        self.rest.strip_prefix(prefix).inspect(|rest| self.rest = rest).is_some()
    }

    pub fn expect(&mut self, prefix: &str) -> Option<()> {
        self.consume(prefix).then_some(())
    }

    /// Consumes the first code of `table` that the input starts with, and returns its value.
    pub fn consume_code<T: Copy>(&mut self, table: &[(&str, T)]) -> Option<T> {
        table.iter().find(|(code, _)| self.consume(code)).map(|&(_, value)| value)
    }

    pub fn consume_while(&mut self, predicate: impl Fn(u8) -> bool) -> &'a str {
        let length = self.rest.bytes().take_while(|&byte| byte.is_ascii() && predicate(byte)).count();
        let consumed;
        (consumed, self.rest) = self.rest.split_at(length);
        consumed
    }

    pub fn consume_digits(&mut self) -> &'a str {
        self.consume_while(|byte| byte.is_ascii_digit())
    }

    /// `_` is 0, `0_` is 1, and so on.
    pub fn parse_index(&mut self, radix: u32) -> Option<usize> {
        let digits = self.consume_while(|byte| char::from(byte).is_digit(radix));
        self.expect("_")?;
        if digits.is_empty() { Some(0) } else { Some(u32::from_str_radix(digits, radix).ok()? as usize + 1) }
    }

    pub fn add_text(&mut self, text: &'a str) -> NodeId {
        self.tree.add(Node::Text(text))
    }

    pub fn add_format<const N: usize>(&mut self, format: &'static str, children: [NodeId; N]) -> NodeId {
        self.tree.add(Node::Format(format, children.into()))
    }

    /// Every cycle of productions passes through this.
    pub fn recurse<T>(&mut self, parse: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.depth += 1;
        let parsed = if self.depth <= MAX_DEPTH { parse(self) } else { None };
        self.depth -= 1;
        parsed
    }

    pub fn parse_until(&mut self, terminator: &str, parse: fn(&mut Self) -> Option<NodeId>) -> Option<Vec<NodeId>> {
        let mut items = Vec::new();
        while !self.consume(terminator) {
            items.push(parse(self)?);
        }
        Some(items)
    }

    pub fn parse_encoding(&mut self) -> Option<NodeId> {
        self.recurse(|parser| match parser.peek(0) {
            b'T' | b'G' => parser.parse_special_name(),
            _ => parser.parse_function_or_variable(),
        })
    }

    fn parse_function_or_variable(&mut self) -> Option<NodeId> {
        let (name, qualifiers) = self.parse_qualified_name()?;
        if matches!(self.peek(0), 0 | b'E') {
            return Some(name);
        }
        if self.consume("Ua9enable_ifI") {
            self.parse_until("E", Self::parse_template_argument)?;
        }
        let has_result = self.tree.find_template_arguments(name).is_some()
            && !matches!(self.tree[self.tree.find_unqualified_name(name)], Node::SpecialMember(_));
        let result = if has_result { Some(self.parse_type()?) } else { None };
        let parameters = self.parse_parameters()?;
        self.skip_requires_clause()?;
        Some(self.tree.add(Node::Encoding { name, result, parameters, qualifiers }))
    }

    fn parse_special_name(&mut self) -> Option<NodeId> {
        let (format, child) = if let Some(format) = self.consume_code(&SPECIAL_NAMES_OF_TYPES) {
            (format, self.parse_type()?)
        } else if let Some(format) = self.consume_code(&SPECIAL_NAMES_OF_ENCODINGS) {
            (format, self.parse_encoding()?)
        } else if self.consume("TA") {
            ("template parameter object for @", self.parse_template_argument()?)
        } else if self.consume("GI") {
            ("initializer for module @", self.parse_module_name(None)??)
        } else if self.consume("GR") {
            let name = self.parse_name()?;
            self.parse_index(36);
            ("reference temporary for @", name)
        } else if self.consume("TC") {
            let derived = self.parse_type()?;
            self.parse_index(10)?;
            let base = self.parse_type()?;
            return Some(self.add_format("construction vtable for @-in-@", [base, derived]));
        } else if self.consume("Tc") {
            self.skip_call_offset()?;
            self.skip_call_offset()?;
            ("covariant return thunk to @", self.parse_encoding()?)
        } else {
            self.expect("T")?;
            let format = if self.peek(0) == b'v' { "virtual thunk to @" } else { "non-virtual thunk to @" };
            self.skip_call_offset()?;
            (format, self.parse_encoding()?)
        };
        Some(self.add_format(format, [child]))
    }

    fn skip_call_offset(&mut self) -> Option<()> {
        for _ in 0..self.consume_code(&[("h", 1), ("v", 2)])? {
            self.consume("n");
            self.parse_index(10)?;
        }
        Some(())
    }

    pub fn parse_name(&mut self) -> Option<NodeId> {
        self.parse_qualified_name().map(|(name, _)| name)
    }

    /// A name, and the qualifiers of the member function that it names.
    fn parse_qualified_name(&mut self) -> Option<(NodeId, Qualifiers)> {
        self.recurse(|parser| match parser.peek(0) {
            b'N' => parser.parse_nested_name(),
            b'Z' => parser.parse_local_name(),
            _ => Some((parser.parse_unscoped_name()?, Qualifiers::default())),
        })
    }

    fn parse_unscoped_name(&mut self) -> Option<NodeId> {
        let scope = self.consume("St").then(|| self.add_text("std"));
        let mut module = None;
        if self.peek(0) == b'S' {
            let substituted = self.parse_substitution()?;
            if !matches!(self.tree[substituted], Node::Module(_)) {
                return self.parse_optional_arguments(substituted);
            }
            module = Some(substituted);
        }
        let name = self.parse_unqualified_name(scope, module)?;
        if self.peek(0) == b'I' {
            self.substitutions.push(name);
        }
        self.parse_optional_arguments(name)
    }

    fn parse_nested_name(&mut self) -> Option<(NodeId, Qualifiers)> {
        self.expect("N")?;
        // The first parameter is an explicit object parameter.
        self.consume("H");
        let mut qualifiers = self.parse_qualifiers();
        qualifiers.reference = self.consume_code(&[("R", " &"), ("O", " &&")]).unwrap_or_default();
        let mut scope = None;
        while !self.consume("E") {
            let prefix = match (self.peek(0), self.peek(1)) {
                (b'I', _) => self.parse_optional_arguments(scope?)?,
                (b'T', _) => self.parse_template_parameter()?,
                (b'D', b't' | b'T') => self.parse_decltype()?,
                (b'S', _) => {
                    let substituted =
                        if self.consume("St") { self.add_text("std") } else { self.parse_substitution()? };
                    if !matches!(self.tree[substituted], Node::Module(_)) {
                        scope = Some(substituted);
                        self.consume("M");
                        continue;
                    }
                    self.parse_unqualified_name(scope, Some(substituted))?
                }
                _ => self.parse_unqualified_name(scope, None)?,
            };
            scope = Some(prefix);
            // The prefix is a variable whose initializer contains a closure.
            self.consume("M");
            if self.peek(0) != b'E' {
                self.substitutions.push(prefix);
            }
        }
        Some((scope?, qualifiers))
    }

    fn parse_local_name(&mut self) -> Option<(NodeId, Qualifiers)> {
        self.expect("Z")?;
        let mut function = self.parse_encoding()?;
        self.expect("E")?;
        if self.peek(0) == b'd' && matches!(self.peek(1), b'0'..=b'9' | b'_') {
            self.expect("d")?;
            let number = self.parse_index(10)? + 1;
            let number = self.tree.add(Node::Number(number));
            let entity = self.add_format("{default arg#@}", [number]);
            function = self.tree.add(Node::Local { function, entity });
        }
        let (entity, qualifiers) = match self.consume("s") {
            true => (self.add_text("string literal"), Qualifiers::default()),
            false => self.parse_qualified_name()?,
        };
        self.skip_discriminator();
        Some((self.tree.add(Node::Local { function, entity }), qualifiers))
    }

    fn skip_discriminator(&mut self) {
        match (self.peek(0), self.peek(1), self.peek(2)) {
            (b'_', b'0'..=b'9', _) => self.rest = &self.rest[2..],
            (b'_', b'_', b'0'..=b'9') => {
                self.rest = &self.rest[2..];
                self.parse_index(10);
            }
            _ => {}
        }
    }

    /// The outer `None` is an error, and the inner one means that there is no module.
    fn parse_module_name(&mut self, mut module: Option<NodeId>) -> Option<Option<NodeId>> {
        while let Some(format) = self.consume_code(&[("WP", "@:@"), ("W", "@.@")]) {
            let part = self.parse_source_name()?;
            let name = module.map_or(part, |parent| self.add_format(format, [parent, part]));
            let id = self.tree.add(Node::Module(name));
            self.substitutions.push(id);
            module = Some(id);
        }
        Some(module)
    }

    fn parse_unqualified_name(&mut self, scope: Option<NodeId>, module: Option<NodeId>) -> Option<NodeId> {
        let module = self.parse_module_name(module)?;
        // A constrained friend, and internal linkage.
        self.consume("F");
        let is_internal = self.consume("L");
        let mut name = match (self.peek(0), self.peek(1)) {
            (b'0'..=b'9', _) => self.parse_source_name()?,
            (b'U', _) => self.parse_unnamed_type()?,
            (b'D', b'C') => {
                self.expect("DC")?;
                let names = self.parse_until("E", Self::parse_source_name)?;
                let names = self.tree.add(Node::List(names));
                self.add_format("[@]", [names])
            }
            (b'C' | b'D', _) => self.parse_constructor_or_destructor(scope?)?,
            _ => self.parse_operator_name()?,
        };
        if is_internal {
            self.skip_discriminator();
        }
        if let Some(module) = module {
            name = self.tree.add(Node::Attached { name, module });
        }
        name = self.parse_abi_tags(name)?;
        Some(scope.map_or(name, |scope| self.tree.add(Node::Nested { scope, name })))
    }

    fn parse_abi_tags(&mut self, mut name: NodeId) -> Option<NodeId> {
        while self.consume("B") {
            let tag = self.parse_identifier()?;
            name = self.tree.add(Node::AbiTagged { name, tag });
        }
        Some(name)
    }

    fn parse_constructor_or_destructor(&mut self, class: NodeId) -> Option<NodeId> {
        let (format, is_inherited) =
            self.consume_code(&[("CI", ("@", true)), ("C", ("@", false)), ("D", ("~@", false))])?;
        self.rest = self.rest.strip_prefix(|variant: char| variant.is_ascii_digit())?;
        if is_inherited {
            self.parse_type()?;
        }
        let mut class_name = self.tree.find_unqualified_name(class);
        if let Node::Abbreviation { class_name: name, .. } = self.tree[class_name] {
            class_name = self.add_text(name);
        }
        let name = self.add_format(format, [class_name]);
        Some(self.tree.add(Node::SpecialMember(name)))
    }

    pub fn parse_unnamed_type(&mut self) -> Option<NodeId> {
        if self.consume("Ut") {
            let number = self.parse_index(10)? + 1;
            let number = self.tree.add(Node::Number(number));
            return Some(self.add_format("{unnamed type#@}", [number]));
        }
        self.expect("Ul")?;
        let mut declarations = Vec::new();
        while self.is_at_parameter_declaration() {
            declarations.push(self.parse_parameter_declaration()?);
        }
        self.skip_requires_clause()?;
        let parameters = self.parse_parameters()?;
        self.skip_requires_clause()?;
        self.expect("E")?;
        let number = self.parse_index(10)? + 1;
        Some(self.tree.add(Node::Closure { declarations, parameters, number }))
    }

    pub fn parse_identifier(&mut self) -> Option<&'a str> {
        let length = self.consume_digits().parse().ok().filter(|&length| length > 0)?;
        let identifier;
        (identifier, self.rest) = self.rest.split_at_checked(length)?;
        Some(identifier)
    }

    pub fn parse_source_name(&mut self) -> Option<NodeId> {
        let identifier = self.parse_identifier()?;
        Some(self.add_text(if identifier.starts_with("_GLOBAL__N") { "(anonymous namespace)" } else { identifier }))
    }

    pub fn parse_substitution(&mut self) -> Option<NodeId> {
        self.expect("S")?;
        let Some(&(_, short_name, long_name, class_name)) = ABBREVIATIONS.iter().find(|(code, ..)| self.consume(code))
        else {
            let index = self.parse_index(36)?;
            return self.substitutions.get(index).copied();
        };
        let is_class_scope = matches!((self.peek(0), self.peek(1)), (b'C' | b'D', b'0'..=b'9'));
        let name = if is_class_scope { long_name } else { short_name };
        let untagged = self.tree.add(Node::Abbreviation { name, class_name });
        let tagged = self.parse_abi_tags(untagged)?;
        self.substitutions.extend((tagged != untagged).then_some(tagged));
        Some(tagged)
    }
}

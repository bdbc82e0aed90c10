//! The Itanium C++ ABI's mangling, as GCC and clang use it up to C++23. Names are printed in the style of `c++filt`.
//!
//! `cpp_demangle` 0.6 rejects constrained template parameters, requires-expressions and modules, and omits a parameter of
//! many constructor templates. Constraints are parsed here for their substitutions, and are not printed.

mod expressions;
mod parser;
mod printer;
mod tree;
mod types;

use parser::{Dialect, Parser};
use tree::{NodeId, Tree};

pub struct Symbol<'a> {
    tree: Tree<'a>,
    root: NodeId,
}

impl<'a> Symbol<'a> {
    /// `mangled` must have no clone suffix.
    pub fn parse(mangled: &'a str) -> Option<Self> {
        let encoding = mangled.strip_prefix("_Z")?;
        let parse = |dialect| Parser::parse_symbol(encoding, dialect);
        let (tree, root) = parse(Dialect::Clang).or_else(|| parse(Dialect::Gcc))?;
        Some(Self { tree, root })
    }

    pub fn format_full_name(&self) -> Option<String> {
        printer::format_symbol(&self.tree, self.root, true)
    }

    /// The name without its result type, parameters and module.
    pub fn format_qualified_name(&self) -> Option<String> {
        printer::format_symbol(&self.tree, self.root, false)
    }
}

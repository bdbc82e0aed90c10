//! Prints a syntax tree as C++.

use super::tree::{Node, NodeId, Qualifiers, Tree};

/// Substitutions can make the output exponential in the input, and template parameters can make it cyclic.
const MAX_STEPS: u32 = 1 << 19;
const MAX_OUTPUT_BYTES: usize = 1 << 20;
const MAX_DEPTH: u32 = 400;

/// What gives a template parameter its meaning.
#[derive(Clone, Copy, Default)]
struct Context<'t> {
    /// An index into [`Printer::scopes`].
    scope: Option<usize>,
    /// The element that the enclosing pack expansion is at.
    pack_index: Option<usize>,
    /// Within a closure's signature, the declarations of its explicit template parameters.
    closure: Option<&'t [NodeId]>,
}

struct Printer<'t> {
    tree: &'t Tree<'t>,
    output: String,
    /// The template arguments of each function, with the context that they are in.
    scopes: Vec<(&'t [NodeId], Context<'t>)>,
    has_modules: bool,
    step_count: u32,
    depth: u32,
}

pub fn format_symbol(tree: &Tree<'_>, root: NodeId, is_full: bool) -> Option<String> {
    let output = String::with_capacity(128);
    let mut printer = Printer { tree, output, scopes: Vec::new(), has_modules: is_full, step_count: 0, depth: 0 };
    match tree[root] {
        Node::Encoding { name, .. } if !is_full => {
            let context = printer.enter_function(name, Context::default());
            printer.print(name, context)?
        }
        _ => printer.print(root, Context::default())?,
    }
    Some(printer.output)
}

impl<'t> Printer<'t> {
    fn count_step(&mut self) -> Option<()> {
        self.step_count += 1;
        (self.step_count < MAX_STEPS && self.depth < MAX_DEPTH && self.output.len() < MAX_OUTPUT_BYTES).then_some(())
    }

    fn recurse<T>(&mut self, visit: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        self.count_step()?;
        self.depth += 1;
        let result = visit(self);
        self.depth -= 1;
        result
    }

    fn enter_function(&mut self, name: NodeId, context: Context<'t>) -> Context<'t> {
        let Some(arguments) = self.tree.find_template_arguments(name) else { return context };
        self.scopes.push((arguments, context));
        Context { scope: Some(self.scopes.len() - 1), ..Context::default() }
    }

    fn find_argument(&self, index: usize, context: Context<'t>) -> Option<(NodeId, Context<'t>)> {
        let (arguments, outer) = self.scopes[context.scope.filter(|_| context.closure.is_none())?];
        Some((*arguments.get(index)?, outer))
    }

    /// Replaces a template parameter with its argument, if it has one. Each step leads to an outer scope.
    fn resolve(&self, mut id: NodeId, mut context: Context<'t>) -> (NodeId, Context<'t>) {
        while let Node::Parameter(index) = self.tree[id]
            && let Some((argument, outer)) = self.find_argument(index, context)
        {
            id = match (&self.tree[argument], context.pack_index) {
                (Node::Pack(elements), Some(index)) if index < elements.len() => elements[index],
                _ => argument,
            };
            context = outer;
        }
        (id, context)
    }

    /// The length of the first pack that `id` names.
    fn find_pack_length(&mut self, id: NodeId, context: Context<'t>) -> Option<usize> {
        if let Node::Parameter(index) = self.tree[id] {
            let Node::Pack(elements) = &self.tree[self.find_argument(index, context)?.0] else { return None };
            return Some(elements.len());
        }
        self.recurse(|printer| {
            printer
                .tree
                .list_pattern_children(id)
                .into_iter()
                .find_map(|child| printer.find_pack_length(child, context))
        })
    }

    /// The function or array that `id` is, apart from qualifiers. A pointer to either needs parentheses.
    fn find_declarator(&self, id: NodeId, context: Context<'t>) -> Option<&'t Node<'t>> {
        let (mut id, mut context) = self.resolve(id, context);
        while let Node::Qualified(inner, _) = self.tree[id] {
            (id, context) = self.resolve(inner, context);
        }
        Some(&self.tree[id]).filter(|node| matches!(node, Node::Function { .. } | Node::Array { .. }))
    }

    /// The target of a pointer or reference, and its symbol. A reference to a reference collapses.
    fn find_target(&self, id: NodeId, context: Context<'t>) -> Option<(NodeId, Context<'t>, &'static str)> {
        match self.tree[id] {
            Node::Pointer(target) => Some((target, context, "*")),
            Node::MemberPointer { member, .. } => Some((member, context, "::*")),
            Node::Reference { target, mut is_rvalue } => {
                let (mut target, mut context) = self.resolve(target, context);
                while let Node::Reference { target: inner, is_rvalue: is_inner_rvalue } = self.tree[target] {
                    is_rvalue &= is_inner_rvalue;
                    (target, context) = self.resolve(inner, context);
                }
                Some((target, context, if is_rvalue { "&&" } else { "&" }))
            }
            _ => None,
        }
    }

    fn print(&mut self, id: NodeId, context: Context<'t>) -> Option<()> {
        self.print_prefix(id, context)?;
        self.print_suffix(id, context)
    }

    /// An empty pack takes no separator.
    fn print_list(&mut self, items: impl IntoIterator<Item = (NodeId, Context<'t>)>) -> Option<()> {
        let start = self.output.len();
        for (item, context) in items {
            let previous_end = self.output.len();
            if previous_end > start {
                self.output.push_str(", ");
            }
            let item_start = self.output.len();
            self.print(item, context)?;
            if self.output.len() == item_start {
                self.output.truncate(previous_end);
            }
        }
        Some(())
    }

    fn print_between(&mut self, before: &str, id: NodeId, after: &str, context: Context<'t>) -> Option<()> {
        self.output.push_str(before);
        self.print(id, context)?;
        self.output.push_str(after);
        Some(())
    }

    fn print_qualifiers(&mut self, qualifiers: Qualifiers) {
        let Qualifiers { is_const, is_volatile, is_restrict, reference } = qualifiers;
        for (is_present, word) in [(is_const, " const"), (is_volatile, " volatile"), (is_restrict, " restrict")] {
            // A template argument may have the qualifier already.
            if is_present && !self.output.ends_with(word) {
                self.output.push_str(word);
            }
        }
        self.output.push_str(reference);
    }

    /// Prints a result type up to the function's name or declarator.
    fn print_result_prefix(&mut self, result: NodeId, context: Context<'t>) -> Option<()> {
        self.print_prefix(result, context)?;
        let end = self.output.len();
        self.print_suffix(result, context)?;
        let has_suffix = self.output.len() > end;
        self.output.truncate(end);
        self.output.push_str(if has_suffix { "" } else { " " });
        Some(())
    }

    fn print_encoding(&mut self, id: NodeId, context: Context<'t>, has_result: bool) -> Option<()> {
        let Node::Encoding { name, result, parameters, qualifiers } = self.tree[id] else {
            return self.print(id, context);
        };
        let context = self.enter_function(name, context);
        let result = result.filter(|_| has_result);
        result.map_or(Some(()), |result| self.print_result_prefix(result, context))?;
        self.print(name, context)?;
        self.print_between("(", parameters, ")", context)?;
        self.print_qualifiers(qualifiers);
        result.map_or(Some(()), |result| self.print_suffix(result, context))
    }

    fn print_closure(&mut self, declarations: &'t [NodeId], parameters: NodeId, number: usize) -> Option<()> {
        let context = Context { closure: Some(declarations), ..Context::default() };
        self.output.push_str("{lambda");
        for (index, &declaration) in declarations.iter().enumerate() {
            self.print_between(if index == 0 { "<" } else { ", " }, declaration, &format!(" $T{index}"), context)?;
        }
        self.print_between(
            if declarations.is_empty() { "(" } else { ">(" },
            parameters,
            &format!(")#{number}}}"),
            context,
        )
    }

    /// Prints all of a node, except for what follows the name in the declaration of a function or an array.
    fn print_prefix(&mut self, id: NodeId, context: Context<'t>) -> Option<()> {
        let (id, context) = self.resolve(id, context);
        self.recurse(|printer| printer.print_resolved_prefix(id, context))
    }

    fn print_resolved_prefix(&mut self, id: NodeId, context: Context<'t>) -> Option<()> {
        let tree = self.tree;
        match tree[id] {
            Node::Text(text) | Node::Abbreviation { name: text, .. } => self.output.push_str(text),
            Node::Number(number) => self.output.push_str(&number.to_string()),
            Node::Format(format, ref children) => {
                let mut pieces = format.split('@');
                self.output.push_str(pieces.next()?);
                children
                    .iter()
                    .zip(pieces)
                    .try_for_each(|(&child, piece)| self.print_between("", child, piece, context))?;
            }
            Node::List(ref items) | Node::Pack(ref items) => {
                self.print_list(items.iter().map(|&item| (item, context)))?
            }
            Node::Operand(operand) => match tree[operand] {
                Node::Text(_) | Node::Nested { .. } | Node::Format("{parm#@}", _) => self.print(operand, context)?,
                // A function that is called, or whose address is taken.
                Node::Encoding { name, .. } => self.print(name, context)?,
                _ => self.print_between("(", operand, ")", context)?,
            },
            Node::Nested { scope, name } => {
                self.print_between("", scope, "::", context)?;
                self.print(name, context)?;
            }
            Node::Local { function, entity } => {
                self.print_encoding(function, context, false)?;
                self.print_between("::", entity, "", context)?;
            }
            Node::Template { name, ref arguments } => {
                self.print(name, context)?;
                self.output.push_str(if self.output.ends_with('<') { " <" } else { "<" });
                self.print_list(arguments.iter().map(|&argument| (argument, context)))?;
                self.output.push_str(if self.output.ends_with('>') { " >" } else { ">" });
            }
            Node::AbiTagged { name, tag } => {
                self.print(name, context)?;
                self.output.extend(["[abi:", tag, "]"]);
            }
            Node::Module(name) | Node::SpecialMember(name) => self.print(name, context)?,
            Node::Attached { name, module } => {
                self.print(name, context)?;
                if self.has_modules {
                    self.print_between("@", module, "", context)?;
                }
            }
            Node::Closure { ref declarations, parameters, number } => {
                self.print_closure(declarations, parameters, number)?
            }
            Node::Encoding { .. } => self.print_encoding(id, context, true)?,
            Node::Parameter(index) => {
                self.output.push_str(&match index.checked_sub(context.closure.map_or(0, <[_]>::len)) {
                    Some(implicit_index) => format!("auto:{}", implicit_index + 1),
                    None => format!("$T{index}"),
                })
            }
            Node::Expansion(pattern) => match self.find_pack_length(pattern, context) {
                Some(length) => {
                    self.print_list((0..length).map(|index| (pattern, Context { pack_index: Some(index), ..context })))?
                }
                None => self.print_between("", pattern, "...", context)?,
            },
            Node::Qualified(inner, qualifiers) => {
                self.print_prefix(inner, context)?;
                self.print_qualifiers(qualifiers);
            }
            Node::Pointer(_) | Node::Reference { .. } | Node::MemberPointer { .. } => {
                let (target, target_context, symbol) = self.find_target(id, context)?;
                self.print_prefix(target, target_context)?;
                let declarator = self.find_declarator(target, target_context);
                self.output.push_str(match declarator {
                    Some(Node::Array { .. }) => " (",
                    Some(_) => "(",
                    None => "",
                });
                if let Node::MemberPointer { class, .. } = tree[id] {
                    self.print_between(if declarator.is_some() { "" } else { " " }, class, "", context)?;
                }
                self.output.push_str(symbol);
            }
            Node::Array { element, .. } => self.print_prefix(element, context)?,
            Node::Function { result, .. } => self.print_result_prefix(result, context)?,
        }
        Some(())
    }

    fn print_suffix(&mut self, id: NodeId, context: Context<'t>) -> Option<()> {
        let (id, context) = self.resolve(id, context);
        let (inner, context) = match self.tree[id] {
            Node::Qualified(inner, _) => (inner, context),
            Node::Array { element, length } => {
                let bracket = if self.output.ends_with(']') { "[" } else { " [" };
                self.recurse(|printer| printer.print_between(bracket, length, "]", context))?;
                (element, context)
            }
            Node::Function { result, parameters, qualifiers, exceptions } => {
                self.recurse(|printer| printer.print_between("(", parameters, ")", context))?;
                self.print_qualifiers(qualifiers);
                exceptions.map_or(Some(()), |exceptions| self.print(exceptions, context))?;
                (result, context)
            }
            _ => {
                let Some((target, context, _)) = self.find_target(id, context) else { return Some(()) };
                self.output.extend(self.find_declarator(target, context).map(|_| ')'));
                (target, context)
            }
        };
        self.recurse(|printer| printer.print_suffix(inner, context))
    }
}

//! The syntax tree of a mangled name. A substitution shares its node.

use std::ops::Index;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeId(u32);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Qualifiers {
    pub is_const: bool,
    pub is_volatile: bool,
    pub is_restrict: bool,
    /// ` &`, ` &&` or empty.
    pub reference: &'static str,
}

#[derive(Debug)]
pub enum Node<'a> {
    Text(&'a str),
    Number(usize),
    /// Each `@` in the string stands for the next child.
    Format(&'static str, Vec<NodeId>),
    /// Separated by commas.
    List(Vec<NodeId>),
    /// An expression that needs parentheses unless it is a name.
    Operand(NodeId),

    Nested {
        scope: NodeId,
        name: NodeId,
    },
    Local {
        function: NodeId,
        entity: NodeId,
    },
    Template {
        name: NodeId,
        arguments: Vec<NodeId>,
    },
    AbiTagged {
        name: NodeId,
        tag: &'a str,
    },
    /// The name of a C++20 module.
    Module(NodeId),
    Attached {
        name: NodeId,
        module: NodeId,
    },
    /// A constructor, destructor or conversion function, none of which has a result type.
    SpecialMember(NodeId),
    /// An abbreviation such as `Ss`, with the class name for its constructors.
    Abbreviation {
        name: &'static str,
        class_name: &'static str,
    },
    /// `declarations` are those of the explicit template parameters.
    Closure {
        declarations: Vec<NodeId>,
        parameters: NodeId,
        number: usize,
    },
    Encoding {
        name: NodeId,
        result: Option<NodeId>,
        parameters: NodeId,
        qualifiers: Qualifiers,
    },

    /// An index into the template arguments of the enclosing function. It is resolved when it is printed, because a
    /// substitution can repeat it in another function.
    Parameter(usize),
    Pack(Vec<NodeId>),
    Expansion(NodeId),

    Qualified(NodeId, Qualifiers),
    Pointer(NodeId),
    Reference {
        target: NodeId,
        is_rvalue: bool,
    },
    MemberPointer {
        class: NodeId,
        member: NodeId,
    },
    Array {
        element: NodeId,
        length: NodeId,
    },
    Function {
        result: NodeId,
        parameters: NodeId,
        qualifiers: Qualifiers,
        exceptions: Option<NodeId>,
    },
}

#[derive(Default)]
pub struct Tree<'a>(Vec<Node<'a>>);

impl<'a> Index<NodeId> for Tree<'a> {
    type Output = Node<'a>;

    fn index(&self, id: NodeId) -> &Node<'a> {
        &self.0[id.0 as usize]
    }
}

impl<'a> Tree<'a> {
    pub fn add(&mut self, node: Node<'a>) -> NodeId {
        self.0.push(node);
        NodeId(self.0.len() as u32 - 1)
    }

    /// The last component of a name, without its template arguments and tags.
    pub fn find_unqualified_name(&self, mut id: NodeId) -> NodeId {
        while let Node::Nested { name, .. }
        | Node::Local { entity: name, .. }
        | Node::Template { name, .. }
        | Node::AbiTagged { name, .. }
        | Node::Attached { name, .. } = self[id]
        {
            id = name;
        }
        id
    }

    /// The template arguments at the end of a function's name.
    pub fn find_template_arguments(&self, mut id: NodeId) -> Option<&[NodeId]> {
        loop {
            match &self[id] {
                Node::Local { entity, .. } => id = *entity,
                Node::Template { arguments, .. } => return Some(arguments),
                _ => return None,
            }
        }
    }

    /// The children in which a pack expansion looks for its pack.
    pub fn list_pattern_children(&self, id: NodeId) -> Vec<NodeId> {
        match self[id] {
            Node::Format(_, ref children) | Node::List(ref children) | Node::Pack(ref children) => children.clone(),
            Node::Template { name, ref arguments } => [&[name], &arguments[..]].concat(),
            Node::Operand(child)
            | Node::SpecialMember(child)
            | Node::Qualified(child, _)
            | Node::Pointer(child)
            | Node::Reference { target: child, .. } => vec![child],
            Node::Nested { scope: first, name: second }
            | Node::MemberPointer { class: first, member: second }
            | Node::Array { element: first, length: second }
            | Node::Function { result: first, parameters: second, .. } => vec![first, second],
            _ => Vec::new(),
        }
    }
}

//! Random C and C++ types, and random values of them.

use fastrand::Rng;
use std::fmt::Write as _;

pub const DECLARATIONS: &str = "
#include <stdbool.h>
typedef enum { FIRST, SECOND, NEGATIVE = -7 } Choice;
typedef const char *String;
typedef void *Pointer;
typedef int Int2 __attribute__((vector_size(8)));
typedef short Short8 __attribute__((vector_size(16)));
typedef float Float4 __attribute__((vector_size(16)));
typedef double Double2 __attribute__((vector_size(16)));
typedef double Double4 __attribute__((vector_size(32)));
";

#[derive(Clone, Copy, PartialEq)]
pub enum Scalar {
    Integer {
        name: &'static str,
        bits: u32,
        is_signed: bool,
    },
    /// With the suffix of its literals.
    Float(&'static str, &'static str),
    Bool,
    Char,
    Enum,
    Pointer,
    String,
}

const INT: Scalar = Scalar::Integer { name: "int", bits: 32, is_signed: true };
const SHORT: Scalar = Scalar::Integer { name: "short", bits: 16, is_signed: true };
const FLOAT: Scalar = Scalar::Float("float", "f");
const DOUBLE: Scalar = Scalar::Float("double", "");
const LONG_DOUBLE: Scalar = Scalar::Float("long double", "L");

const COMMON_SCALARS: [Scalar; 13] = [
    Scalar::Integer { name: "signed char", bits: 8, is_signed: true },
    Scalar::Integer { name: "unsigned", bits: 32, is_signed: false },
    Scalar::Integer { name: "long", bits: 64, is_signed: true },
    Scalar::Integer { name: "unsigned long", bits: 64, is_signed: false },
    SHORT,
    INT,
    FLOAT,
    DOUBLE,
    Scalar::Bool,
    Scalar::Char,
    Scalar::Enum,
    Scalar::Pointer,
    Scalar::String,
];

const RARE_SCALARS: [Scalar; 5] = [
    Scalar::Integer { name: "__int128", bits: 128, is_signed: true },
    Scalar::Integer { name: "unsigned __int128", bits: 128, is_signed: false },
    LONG_DOUBLE,
    Scalar::Float("_Float16", ""),
    Scalar::Float("__float128", "Q"),
];

const VECTORS: [(&str, Scalar, usize); 5] =
    [("Int2", INT, 2), ("Short8", SHORT, 8), ("Float4", FLOAT, 4), ("Double2", DOUBLE, 2), ("Double4", DOUBLE, 4)];

/// A scalar within a value.
#[derive(Clone)]
pub struct Leaf {
    /// The C expression that selects it, with `$` for the value.
    pub access: String,
    /// The names under which `attach` shows it, each after a dot.
    pub path: String,
    pub scalar: Scalar,
}

#[derive(Clone)]
pub struct Type {
    pub name: String,
    /// Of a union, only those of one member.
    pub leaves: Vec<Leaf>,
    pub has_union: bool,
    pub is_nontrivial: bool,
}

impl Scalar {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Integer { name, .. } | Self::Float(name, _) => name,
            Self::Bool => "bool",
            Self::Char => "char",
            Self::Enum => "Choice",
            Self::Pointer => "Pointer",
            Self::String => "String",
        }
    }

    /// A literal, and how `attach` shows it.
    pub fn generate_value(self, rng: &mut Rng) -> (String, String) {
        let same = |text: String| (text.clone(), text);
        match self {
            Self::Integer { name, bits, is_signed } => {
                let top_bits = rng.u128(..);
                let signed = top_bits as i128 >> (128 - bits);
                let word = if is_signed { signed as u128 } else { top_bits >> (128 - bits) };
                let literal = format!("({name})((unsigned __int128){}UL << 64 | {}UL)", word >> 64, word as u64);
                (literal, if is_signed { signed.to_string() } else { word.to_string() })
            }
            Self::Float(name, suffix) => {
                let shown = format!("{}.{}", rng.i32(-500..500), if name == "_Float16" { 5 } else { 1 });
                (format!("({name}){shown}{suffix}"), shown)
            }
            Self::Bool => same(rng.bool().to_string()),
            Self::Char => same(format!("'{}'", rng.alphabetic())),
            Self::Enum => same(["FIRST", "SECOND", "NEGATIVE"][rng.usize(..3)].into()),
            Self::Pointer => {
                let shown = format!("{:#x}", rng.u64(..));
                (format!("(Pointer){shown}"), shown)
            }
            Self::String if rng.u8(..5) == 0 => ("(String)0".into(), "NULL".into()),
            Self::String => same(format!("\"s{}\"", rng.u32(..))),
        }
    }
}

impl Type {
    fn from_leaves(name: String, leaves: Vec<Leaf>) -> Self {
        Self { name, leaves, has_union: false, is_nontrivial: false }
    }

    fn from_scalar(scalar: Scalar) -> Self {
        Self::from_leaves(scalar.get_name().into(), vec![Leaf { access: "$".into(), path: String::new(), scalar }])
    }

    /// The leaves of this type as the part of another that `access` selects, and that is shown as `name`.
    fn nest_leaves(&self, access: &str, name: &str) -> impl Iterator<Item = Leaf> {
        self.leaves.iter().map(move |leaf| Leaf {
            access: leaf.access.replace('$', access),
            path: format!(".{name}{}", leaf.path),
            scalar: leaf.scalar,
        })
    }
}

pub struct TypeGenerator<'a> {
    pub rng: &'a mut Rng,
    pub is_cpp: bool,
    /// Only common scalars, and plain structs of them.
    pub is_plain: bool,
    /// The definitions of the generated records.
    pub source: &'a mut String,
}

impl TypeGenerator<'_> {
    pub fn generate_type(&mut self, depth: u32) -> Type {
        match self.rng.u32(..20) {
            0..6 if self.is_plain && depth == 0 => self.generate_plain_struct(),
            _ if self.is_plain => Type::from_scalar(self.rng.choice(COMMON_SCALARS).unwrap()),
            0..6 if depth == 0 => self.generate_record(depth),
            0..2 if depth == 1 => self.generate_record(depth),
            6 | 7 => Type::from_scalar(self.rng.choice(RARE_SCALARS).unwrap()),
            8 if self.rng.bool() => {
                let scalar = self.rng.choice([FLOAT, DOUBLE, LONG_DOUBLE]).unwrap();
                let parts = [("__real__ $", ".re"), ("__imag__ $", ".im")];
                let leaves = parts.map(|(access, path)| Leaf { access: access.into(), path: path.into(), scalar });
                Type::from_leaves(format!("_Complex {}", scalar.get_name()), leaves.into())
            }
            8 => {
                let (name, scalar, count) = self.rng.choice(VECTORS).unwrap();
                let leaves = (0..count).map(|it| Leaf { access: format!("$[{it}]"), path: format!(".{it}"), scalar });
                Type::from_leaves(name.into(), leaves.collect())
            }
            _ => Type::from_scalar(self.rng.choice(COMMON_SCALARS).unwrap()),
        }
    }

    fn generate_plain_struct(&mut self) -> Type {
        let mut record = Type::from_leaves(format!("struct Record{}", self.source.len()), Vec::new());
        let mut body = String::new();
        for index in 0..self.rng.usize(1..5) {
            let member = self.generate_type(1);
            write!(body, "{} m{index}; ", member.name).unwrap();
            record.leaves.extend(member.nest_leaves(&format!("$.m{index}"), &format!("m{index}")));
        }
        writeln!(self.source, "{} {{ {body} }};", record.name).unwrap();
        record
    }

    fn generate_record(&mut self, depth: u32) -> Type {
        let is_union = self.rng.u8(..8) == 0;
        let is_packed = self.rng.u8(..6) == 0;
        let mut record = Type { has_union: is_union, ..Type::from_leaves(String::new(), Vec::new()) };
        let mut body = String::new();
        let member_count = self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5]).unwrap();
        for index in 0..member_count {
            let name = format!("m{index}");
            let mut member = self.generate_type(depth + 1);
            let mut declarator = name.clone();
            match (self.rng.u8(..12), member.leaves.first()) {
                _ if member.is_nontrivial && (is_union || is_packed) => continue,
                (0..3, Some(&Leaf { scalar: Scalar::Integer { name, bits, is_signed }, ref path, .. }))
                    if path.is_empty() =>
                {
                    let bits = self.rng.u32(2..=bits.min(64));
                    member = Type::from_scalar(Scalar::Integer { name, bits, is_signed });
                    write!(declarator, " : {bits}").unwrap();
                }
                (3, _) => {
                    let count = self.rng.usize(1..4);
                    let list_leaves =
                        |it: usize| Vec::from_iter(member.nest_leaves(&format!("$[{it}]"), &it.to_string()));
                    member.leaves = (0..count).flat_map(list_leaves).collect();
                    write!(declarator, "[{count}]").unwrap();
                }
                _ => {}
            }
            write!(body, "{} {declarator}; ", member.name).unwrap();
            if self.rng.u8(..30) == 0 {
                write!(body, "int : {}; ", self.rng.choice([0, 8, 32]).unwrap()).unwrap();
            }
            if is_union {
                record.leaves.clear();
            }
            record.leaves.extend(member.nest_leaves(&format!("$.{name}"), &name));
            record.has_union |= member.has_union;
            record.is_nontrivial |= member.is_nontrivial;
        }
        let name = format!("Record{}", self.source.len());
        if self.is_cpp && !is_union && self.rng.u8(..3) == 0 {
            let copy = format!("{name}() = default; {name}(const {name} &other)");
            let (methods, is_nontrivial) = match self.rng.u8(..5) {
                0 => (format!("~{name}() {{}}"), true),
                1 => (format!("{copy} {{ __builtin_memcpy((void *)this, &other, sizeof other); }}"), true),
                2 => ("virtual void run() {}".into(), true),
                3 => (format!("{copy} = default; ~{name}() = default;"), false),
                _ => (format!("static int count; {name}() {{}}"), false),
            };
            body += &methods;
            // A union's member must not have a constructor either.
            record.is_nontrivial |= is_nontrivial || methods.contains("count");
        }
        let attribute = match self.rng.u8(..12) {
            _ if is_packed => "__attribute__((packed))",
            0 => "__attribute__((aligned(16)))",
            1 if self.rng.bool() => "__attribute__((aligned(32)))",
            _ => "",
        };
        let keyword = if is_union { "union" } else { "struct" };
        writeln!(self.source, "{keyword} {attribute} {name} {{ {body} }};").unwrap();
        Type { name: format!("{keyword} {name}"), ..record }
    }
}

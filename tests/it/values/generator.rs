//! Generates a program that calls each of its functions once, with values that are known here.

use super::types::{DECLARATIONS, Type, TypeGenerator};
use fastrand::Rng;
use std::fmt::Write as _;

#[derive(Clone, Copy)]
pub struct Dialect {
    pub is_cpp: bool,
    pub is_clang: bool,
}

/// One scalar that a call passes or returns.
pub struct ExpectedValue {
    /// The parameter's name or `ret`, and the names of the members.
    pub path: String,
    pub text: String,
    /// The program depends on the value, so the optimizer cannot discard it.
    pub is_used: bool,
}

#[derive(Default)]
pub struct ExpectedCall {
    pub values: Vec<ExpectedValue>,
    /// The parameters that contain a union, whose other members are shown too.
    pub union_names: Vec<String>,
}

pub struct GeneratedProgram {
    pub source: String,
    /// By the number in the function's name, `t_NUMBER`.
    pub calls: Vec<ExpectedCall>,
}

struct Generator {
    rng: Rng,
    dialect: Dialect,
    source: String,
}

pub fn generate_program(seed: u64, dialect: Dialect, function_count: usize) -> GeneratedProgram {
    let mut generator = Generator { rng: Rng::with_seed(seed), dialect, source: DECLARATIONS.into() };
    generator.source += "static volatile long clock_value;\n";
    generator.source += "__attribute__((noinline)) void escape(const void *address) { __asm__ volatile(\"\" : : \"r\"(address) : \"memory\"); }\n";
    let calls = (0..function_count).map(|number| generator.generate_call(number)).collect();
    let statements: String = (0..function_count).map(|number| format!("call_{number}(); ")).collect();
    GeneratedProgram { source: format!("{}int main(void) {{ {statements}}}\n", generator.source), calls }
}

impl Generator {
    fn generate_type(&mut self, is_plain: bool) -> Type {
        TypeGenerator { rng: &mut self.rng, is_cpp: self.dialect.is_cpp, is_plain, source: &mut self.source }
            .generate_type(0)
    }

    fn choose_convention(&mut self) -> String {
        const CLANG_CONVENTIONS: [&str; 7] =
            ["ms_abi", "regcall", "vectorcall", "preserve_most", "preserve_all", "preserve_none", "swiftcall"];
        let count = if self.dialect.is_clang { CLANG_CONVENTIONS.len() } else { 1 };
        if self.rng.u8(..4) > 0 { String::new() } else { format!(", {}", CLANG_CONVENTIONS[self.rng.usize(..count)]) }
    }

    /// Statements that declare the variable `name` and give it a random value, which is added to `call`.
    fn define_variable(&mut self, name: &str, value_type: &Type, call: &mut ExpectedCall) -> String {
        let is_constant = self.rng.u8(..5) == 0;
        let mut statements = format!("{} {name}; ", value_type.name);
        for leaf in &value_type.leaves {
            let (literal, text) = leaf.scalar.generate_value(&mut self.rng);
            let (target, scalar) = (leaf.access.replace('$', name), leaf.scalar.get_name());
            let qualifier = if is_constant { "" } else { "volatile" };
            write!(statements, "{{ {qualifier} {scalar} value = {literal}; {target} = value; }} ").unwrap();
            call.values.push(ExpectedValue { path: format!("{name}{}", leaf.path), text, is_used: false });
        }
        call.union_names.extend(value_type.has_union.then(|| name.into()));
        statements
    }

    fn generate_call(&mut self, number: usize) -> ExpectedCall {
        let mut call = ExpectedCall::default();
        let convention = self.choose_convention();
        // clang crashes or miscompiles when these conventions meet unusual types.
        let is_plain = ["regcall", "vectorcall", "swiftcall"].iter().any(|name| convention.contains(name));
        let mut types: Vec<Type> = Vec::new();
        for _ in 0..self.rng.choice([0, 1, 2, 3, 4, 6, 9, 12]).unwrap() {
            let repeated = types.last().filter(|_| self.rng.u8(..5) == 0).cloned();
            types.push(repeated.unwrap_or_else(|| self.generate_type(is_plain)));
        }
        let (mut caller, mut assignments, mut body) = (String::new(), String::new(), String::new());
        let names: Vec<String> = (0..types.len()).map(|index| format!("a{index}")).collect();
        for (index, (name, value_type)) in names.iter().zip(&types).enumerate() {
            let first_value = call.values.len();
            caller += &self.define_variable(name, value_type, &mut call);
            let values = &mut call.values[first_value..];
            let leaves = &value_type.leaves;
            let used_range = match self.rng.u8(..12) {
                0 | 1 => 0..0,
                2 if !leaves.is_empty() => {
                    let chosen = self.rng.usize(..leaves.len());
                    chosen..chosen + 1
                }
                3 => {
                    write!(body, "escape(&{name}); ").unwrap();
                    0..leaves.len()
                }
                // The debug information at the entry may already show the effect of an assignment.
                4 if !leaves.is_empty() => {
                    let leaf = &leaves[self.rng.usize(..leaves.len())];
                    let target = leaf.access.replace('$', name);
                    let value = match index.checked_sub(1) {
                        Some(previous) if types[previous].name == value_type.name => {
                            leaf.access.replace('$', &names[previous])
                        }
                        _ if leaf.scalar.get_name().ends_with("long") => format!("{target} + 5"),
                        _ => leaf.scalar.generate_value(&mut self.rng).0,
                    };
                    write!(assignments, "{target} = {value}; ").unwrap();
                    body += &consume_leaves(name, value_type, 0..leaves.len());
                    0..0
                }
                _ => 0..leaves.len(),
            };
            body += &consume_leaves(name, value_type, used_range.clone());
            values[used_range].iter_mut().for_each(|value| value.is_used = true);
        }
        let mut invocation = format!("t_{number}({});", names.join(", "));
        let mut result_name = "void".to_owned();
        if self.rng.u8(..8) > 0 {
            let result = self.generate_type(is_plain);
            let first_value = call.values.len();
            body += &(self.define_variable("ret", &result, &mut call) + "return ret;");
            if self.rng.u8(..5) > 0 {
                let uses = consume_leaves("result", &result, 0..result.leaves.len());
                invocation = format!("{} result = {invocation} {uses}", result.name);
                call.values[first_value..].iter_mut().for_each(|value| value.is_used = true);
            }
            result_name = result.name;
        }
        let parameters = Vec::from_iter(names.iter().zip(&types).map(|(name, it)| format!("{} {name}", it.name)));
        let parameters = if parameters.is_empty() { "void".into() } else { parameters.join(", ") };
        let linkage = if self.rng.u8(..3) == 0 { "static" } else { "" };
        let cloning = if !self.dialect.is_clang && self.rng.bool() { ", noclone" } else { "" };
        // The label undoes the decoration that some conventions add to the name.
        let declaration =
            format!("{linkage} __attribute__((noinline{cloning}{convention})) {result_name} t_{number}({parameters})");
        writeln!(self.source, "{declaration} __asm__(\"t_{number}\");").unwrap();
        // The store keeps the call from being removed, and the function from being merged with another.
        writeln!(
            self.source,
            "{declaration} {{ {assignments}clock_value = {number}; {body} }}\n\
             __attribute__((noinline)) void call_{number}(void) {{ {caller}{invocation} clock_value = 0; }}"
        )
        .unwrap();
        call
    }
}

/// Statements that depend on the leaves of the variable `name` that have the given `indices`.
fn consume_leaves(name: &str, value_type: &Type, indices: std::ops::Range<usize>) -> String {
    let statements = value_type.leaves[indices].iter().map(|leaf| {
        format!("{{ static volatile {} sink; sink = {}; }} ", leaf.scalar.get_name(), leaf.access.replace('$', name))
    });
    statements.collect()
}

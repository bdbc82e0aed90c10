//! How a function was compiled, as far as that determines where its values are and what its DWARF can be trusted for.

#![allow(non_upper_case_globals, reason = "the constants are spelled as in the DWARF standard")]

use crate::arch::arguments::{Convention, RSP};
use crate::dwarf::DebugEntry;
use crate::elf::ElfFunction;
use gimli::constants::*;

const DW_CC_LLVM_Win64: DwCc = DwCc(0xc1);
const DW_CC_LLVM_X86_64SysV: DwCc = DwCc(0xc2);
const DW_CC_LLVM_PreserveMost: DwCc = DwCc(0xc9);
const DW_CC_LLVM_PreserveAll: DwCc = DwCc(0xca);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Language {
    /// C and Objective-C, in which a function without a prototype receives a `float` as a `double`.
    C,
    Cpp,
    D,
    Fortran,
    Rust,
    /// Assembly and Go, whose debug information does not describe what the probe sees.
    Undescribed,
    Other,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Compiler {
    /// Its locations of single words at the entry are exact. It changes the signature only of clones, and does not record `ms_abi`.
    Gcc,
    /// Its locations at the entry include assignments that took no instruction, and callers do not pass unused
    /// arguments. Unknown compilers are trusted as little.
    Llvm,
}

#[derive(Debug)]
pub(super) struct Compilation {
    pub language: Language,
    pub dwarf_language: DwLang,
    pub compiler: Compiler,
    pub is_external: bool,
    /// The optimizer may have removed or split parameters.
    pub has_changed_parameters: bool,
    /// The optimizer may have removed the result, or parts of it.
    pub has_changed_result: bool,
    /// It is a SIMD variant, or uses the conventions of `f2c`.
    pub has_undeclared_result_type: bool,
    /// Its callers may leave a struct on the stack uninitialized if it never reads it.
    pub may_omit_unread_structs: bool,
    /// Its callers may leave uninitialized the parts that it never reads of a value that they pass by address.
    pub may_omit_unread_pointees: bool,
    /// The conventions that it may follow. Empty if it follows another, such as `regcall`, `vectorcall` or `swiftcall`.
    pub conventions: Vec<Convention>,
}

impl Compilation {
    pub fn identify(function: &ElfFunction<'_>, entry: &DebugEntry<'_>) -> Self {
        // After link-time optimization, only the unit of the origin has the source's language.
        let roots: Vec<_> = entry.list_origins().filter_map(|origin| origin.get_unit_root()).collect();
        let language_code = roots.iter().rev().find_map(|root| root.get_number(DW_AT_language));
        let dwarf_language = DwLang(language_code.unwrap_or(0) as u16);
        let producer = roots.iter().rev().find_map(|root| root.get_string(DW_AT_producer)).unwrap_or_default();
        let compiler = if producer.starts_with("GNU ") { Compiler::Gcc } else { Compiler::Llvm };
        let declared = entry.get_number(DW_AT_calling_convention).map_or(DW_CC_normal, |code| DwCc(code as u8));
        let conventions = match declared {
            _ if compiler == Compiler::Gcc => [&Convention::SYSTEM_V_VARIANTS[..], &[Convention::Microsoft]].concat(),
            DW_CC_normal | DW_CC_nocall | DW_CC_LLVM_X86_64SysV | DW_CC_LLVM_PreserveMost | DW_CC_LLVM_PreserveAll => {
                Convention::SYSTEM_V_VARIANTS.into()
            }
            DW_CC_LLVM_Win64 => vec![Convention::Microsoft],
            _ => Vec::new(),
        };
        let has_suffix = |suffixes: &[&str]| {
            function.list_raw_names().any(|name| name.split('.').skip(1).any(|suffix| suffixes.contains(&suffix)))
        };
        let is_simd_variant = function.list_raw_names().any(|name| name.starts_with("_ZGV"));
        let has_changed_result = declared == DW_CC_nocall || has_suffix(&["isra", "part", "specialized", "retelim"]);
        Self {
            language: classify_language(dwarf_language),
            dwarf_language,
            compiler,
            is_external: entry.has_attribute(DW_AT_external),
            has_changed_parameters: has_changed_result
                || is_simd_variant
                || has_suffix(&["constprop", "argelim", "argprom"]),
            has_changed_result,
            has_undeclared_result_type: is_simd_variant || producer.contains(" -ff2c"),
            may_omit_unread_structs: compiler == Compiler::Llvm && is_optimized_by_llvm(entry),
            may_omit_unread_pointees: compiler == Compiler::Gcc && is_optimized_by_gcc(&producer),
            conventions,
        }
    }

    /// Whether the declared types and a calling convention determine the locations of the arguments.
    pub fn follows_c_abi(&self) -> bool {
        matches!(self.language, Language::C | Language::Cpp) && !self.has_changed_parameters
    }
}

/// clang describes call sites only when it optimizes, and otherwise always keeps a frame pointer.
fn is_optimized_by_llvm(function: &DebugEntry<'_>) -> bool {
    let frame_base = function.get_value(DW_AT_frame_base).and_then(|value| value.exprloc_value());
    [DW_AT_call_all_calls, DW_AT_GNU_all_call_sites].into_iter().any(|name| function.has_attribute(name))
        || frame_base.is_none_or(|expression| expression.0.bytes() == [DW_OP_reg0.0 + RSP])
}

/// gcc lists its options in `producer`, unless told not to.
fn is_optimized_by_gcc(producer: &str) -> bool {
    let level = producer.rsplit(' ').find(|option| option.starts_with("-O"));
    level.map_or(!producer.contains(" -"), |level| level != "-O0")
}

fn classify_language(language: DwLang) -> Language {
    match language {
        DW_LANG_C89 | DW_LANG_C | DW_LANG_C99 | DW_LANG_C11 | DW_LANG_C17 | DW_LANG_C23 | DW_LANG_ObjC => Language::C,
        DW_LANG_C_plus_plus
        | DW_LANG_C_plus_plus_03
        | DW_LANG_C_plus_plus_11
        | DW_LANG_C_plus_plus_14
        | DW_LANG_C_plus_plus_17
        | DW_LANG_C_plus_plus_20
        | DW_LANG_C_plus_plus_23
        | DW_LANG_ObjC_plus_plus => Language::Cpp,
        DW_LANG_D => Language::D,
        DW_LANG_Fortran77 | DW_LANG_Fortran90 | DW_LANG_Fortran95 | DW_LANG_Fortran03 | DW_LANG_Fortran08
        | DW_LANG_Fortran18 | DW_LANG_Fortran23 => Language::Fortran,
        DW_LANG_Rust => Language::Rust,
        DW_LANG_Mips_Assembler | DW_LANG_Assembly | DW_LANG_Go => Language::Undescribed,
        _ => Language::Other,
    }
}

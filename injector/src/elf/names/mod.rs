//! Demangling, and the suffixes that compilers add to symbol names.

mod brackets;
mod dlang;
mod forms;
mod itanium;
mod rust;
#[cfg(test)]
mod tests;

pub(crate) use forms::DemangledForms;
pub use rust::{RustPath, convert_to_legacy_closures};

use std::borrow::Cow;

/// Demangles a C++, Rust or D name. Any other name is returned unchanged.
pub fn demangle(raw: &str) -> Cow<'_, str> {
    Demangled::parse(raw).and_then(|name| name.format_full_name()).map_or(raw.into(), Cow::Owned)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RustScheme {
    Legacy,
    V0,
}

impl RustScheme {
    pub fn detect(raw: &str) -> Option<Self> {
        let scheme = if raw.starts_with("_R") { Self::V0 } else { Self::Legacy };
        parse_rust(raw).map(|_| scheme)
    }
}

/// The legacy scheme is also valid C++ mangling, and differs from it by the hash at the end.
fn parse_rust(raw: &str) -> Option<rustc_demangle::Demangle<'_>> {
    let may_be_rust = raw.starts_with("_R") || raw.starts_with("_ZN") && raw.contains("17h");
    may_be_rust.then(|| rustc_demangle::try_demangle(raw).ok())?
}

pub(crate) enum Demangled<'a> {
    Rust(rustc_demangle::Demangle<'a>),
    Cpp { symbol: itanium::Symbol<'a>, clone_suffix: &'a str },
    D { symbol: dlang::Symbol, clone_suffix: &'a str },
}

impl<'a> Demangled<'a> {
    pub fn parse(raw: &'a str) -> Option<Self> {
        if !may_demangle(raw) {
            return None;
        }
        let (stem, clone_suffix) = raw.split_at(raw.find('.').unwrap_or(raw.len()));
        parse_rust(raw)
            .map(Self::Rust)
            .or_else(|| Some(Self::Cpp { symbol: itanium::Symbol::parse(stem)?, clone_suffix }))
            .or_else(|| Some(Self::D { symbol: dlang::Symbol::parse(stem)?, clone_suffix }))
    }

    pub fn format_full_name(&self) -> Option<String> {
        let (name, clone_suffix) = match self {
            Self::Rust(name) => return Some(format!("{name:#}")),
            Self::Cpp { symbol, clone_suffix } => (symbol.format_full_name()?, clone_suffix),
            Self::D { symbol, clone_suffix } => (symbol.format_full_name(), clone_suffix),
        };
        Some(if clone_suffix.is_empty() { name } else { format!("{name} [clone {clone_suffix}]") })
    }

    /// A pattern for the function, its overloads and its instances.
    pub fn format_path(&self) -> Option<String> {
        match self {
            Self::Rust(name) => {
                Some(brackets::strip_generics(&RustPath::parse(&format!("{name:#}")).format_type_path()))
            }
            Self::Cpp { symbol, .. } => Some(brackets::strip_generics(&symbol.format_qualified_name()?)),
            Self::D { symbol, .. } => symbol.format_path(),
        }
    }
}

/// Whether `raw` has the prefix of a C++ or Rust name.
pub(crate) fn is_mangled(raw: &str) -> bool {
    raw.starts_with("_Z") || raw.starts_with("_R")
}

pub(crate) fn may_demangle(raw: &str) -> bool {
    is_mangled(raw) || raw.starts_with("_D")
}

/// The name of the function that a compiler cloned: `parse` for `parse.isra.0` or `parse.constprop.1.lto_priv.0`.
pub(crate) fn strip_clone_suffix(raw: &str) -> &str {
    const CLONE_SUFFIXES: [&str; 8] =
        ["isra", "constprop", "part", "lto_priv", "llvm", "__uniq", "specialized", "localalias"];
    let starts_suffix = |&dot: &usize| {
        let word = raw[dot + 1..].split('.').next().unwrap_or_default();
        CLONE_SUFFIXES.contains(&word) || (!word.is_empty() && word.bytes().all(|byte| byte.is_ascii_digit()))
    };
    &raw[..memchr::memchr_iter(b'.', raw.as_bytes()).find(starts_suffix).unwrap_or(raw.len())]
}

/// Whether `raw` names a fragment that a compiler or BOLT split off a function.
pub(crate) fn is_fragment(raw: &str) -> bool {
    strip_fragment_suffix(raw).is_some()
}

/// The name of the function that a fragment was split off: `parse.part.0` for `parse.part.0.cold`.
pub(crate) fn strip_fragment_suffix(raw: &str) -> Option<&str> {
    let mut dots = memchr::memchr_iter(b'.', raw.as_bytes()).peekable();
    dots.peek()?;
    // Rust's legacy mangling encodes `::` as `..`.
    let last_segment = raw.rfind("..").map_or(0, |index| index + 2);
    let starts_suffix = |&dot: &usize| {
        dot >= last_segment && matches!(raw[dot + 1..].split('.').next(), Some("cold" | "warm" | "eh" | "__part"))
    };
    Some(&raw[..dots.find(starts_suffix)?])
}

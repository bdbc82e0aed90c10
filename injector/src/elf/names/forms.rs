//! The forms of a function's name that a pattern may match.

use super::brackets::{strip_generics, strip_signature};
use super::rust::{RustPath, convert_to_legacy_closures, find_impl_module};
use super::{Demangled, strip_clone_suffix};

#[derive(Debug, Default)]
pub(crate) struct DemangledForms {
    pub names: Vec<String>,
    /// The name of a standard trait, and a method's path through it. Only a pattern that contains that name may match the
    /// path, since `core::*` does not mean the program's own implementations of `Drop`.
    pub standard_trait_path: Option<(String, String)>,
}

impl DemangledForms {
    pub fn from_mangled(raw: &str) -> Self {
        let mut forms = Self::default();
        let stem = strip_clone_suffix(raw);
        let Some(demangled) = Demangled::parse(stem) else { return forms };
        forms.names.extend(demangled.format_full_name());
        match &demangled {
            Demangled::Rust(name) => forms.add_rust_paths(&format!("{name:#}"), find_impl_module(stem)),
            Demangled::Cpp { symbol, .. } => forms.add_qualified_name(symbol.format_qualified_name()),
            Demangled::D { symbol, .. } => {
                forms.names.extend([symbol.format_qualified_name()].into_iter().chain(symbol.format_path()))
            }
        }
        if stem.len() < raw.len() {
            forms.names.extend(Demangled::parse(raw).and_then(|clone| clone.format_full_name()));
        }
        forms
    }

    /// For an inlined function or an alias in a trace, of which the mangled name was not recorded.
    pub fn from_demangled(name: &str) -> Self {
        let mut forms = Self::default();
        match strip_signature(name) {
            None if name.contains("::") => forms.add_rust_paths(name, None),
            qualified_name => forms.add_qualified_name(qualified_name),
        }
        forms
    }

    fn add_qualified_name(&mut self, name: Option<String>) {
        let Some(name) = name else { return };
        self.names.extend([strip_last_generics(&name), strip_generics(&name), name]);
    }

    fn add_rust_paths(&mut self, name: &str, impl_module: Option<String>) {
        let path = RustPath::parse(name);
        let type_path = path.format_type_path();
        let start = self.names.len();
        self.names.extend([
            strip_last_generics(name),
            strip_last_generics(&type_path),
            strip_generics(&type_path),
            type_path,
        ]);
        self.names.push(path.format_generic_path());
        self.names.extend(impl_module.and_then(|module| path.format_module_path(&module)));
        match (path.find_standard_trait(), path.format_trait_path()) {
            (Some(trait_name), Some(trait_path)) => self.standard_trait_path = Some((trait_name, trait_path)),
            (_, trait_path) => self.names.extend(trait_path),
        }
        if name.contains('#') {
            let legacy_names: Vec<_> =
                self.names[start..].iter().map(|name| convert_to_legacy_closures(name)).collect();
            self.names.extend(legacy_names);
        }
    }
}

/// `ns::Table<int>::get` for `ns::Table<int>::get[abi:cxx11]<char>`.
fn strip_last_generics(name: &str) -> String {
    let mut groups: Vec<&str> = super::brackets::split_groups(name).collect();
    while groups.len() > 1
        && groups.pop_if(|group| group.starts_with(['<', ':', ' ']) || group.starts_with("[abi:")).is_some()
    {}
    groups.concat()
}

//! The paths by which source code names a Rust function, whichever scheme has mangled it.
//!
//! | Function | Legacy scheme | v0 scheme |
//! |---|---|---|
//! | Inherent method | `app::Stack<T>::push` | `<app::Stack<u8>>::push` |
//! | The same, in another module | `app::io::<impl app::Key>::read` | `<app::Key>::read` |
//! | Trait method | `<app::Key as app::Visit>::visit` | The same |
//! | Provided trait method | `app::Visit::walk` | `<app::Key as app::Visit>::walk` |
//! | Closure | `app::run::{{closure}}` | `app::run::<u8>::{closure#0}` |

use super::brackets::{split_groups, strip_generics};

/// A demangled name, split at its `impl`.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct RustPath {
    self_type: Option<String>,
    trait_path: Option<String>,
    /// The rest of the name, which starts with `::` if there is a `self_type`.
    item: String,
}

impl RustPath {
    pub fn parse(name: &str) -> Self {
        let groups: Vec<&str> = split_groups(name).collect();
        let index = groups.iter().rposition(|group| group.starts_with("<impl ")).unwrap_or(0);
        let Some(inner) = groups.get(index).and_then(|group| group.strip_prefix('<')?.strip_suffix('>')) else {
            return Self { item: name.to_owned(), ..Self::default() };
        };
        let words: Vec<&str> = split_groups(inner.strip_prefix("impl ").unwrap_or(inner)).collect();
        let split = |keyword| {
            let index = words.windows(3).position(|window| window == [" ", keyword, " "])?;
            Some((words[..index].concat(), words[index + 3..].concat()))
        };
        let (self_type, trait_path) = match (split("as"), split("for")) {
            (Some((self_type, trait_path)), _) | (None, Some((trait_path, self_type))) => (self_type, Some(trait_path)),
            (None, None) => (words.concat(), None),
        };
        Self { self_type: Some(self_type), trait_path, item: groups[index + 1..].concat() }
    }

    /// `app::Stack<u8>::push`. A reference and a trait object count as their target.
    pub fn format_type_path(&self) -> String {
        let mut self_type = self.self_type.as_deref().unwrap_or_default();
        while let Some(target) = ["&", "*const ", "*", "mut ", "dyn "].iter().find_map(|it| self_type.strip_prefix(it))
        {
            self_type = target;
        }
        format!("{self_type}{}", self.item)
    }

    /// `app::Visit::walk`, without generic arguments.
    pub fn format_trait_path(&self) -> Option<String> {
        Some(strip_generics(&format!("{}{}", self.trait_path.as_ref()?, self.item)))
    }

    /// `<app::Stack as app::Visit>::walk` or `app::Stack::push`, without generic arguments.
    pub fn format_generic_path(&self) -> String {
        match (&self.self_type, &self.trait_path) {
            (Some(self_type), Some(trait_path)) => strip_generics(&format!(
                "<{} as {}>{}",
                strip_generics(self_type),
                strip_generics(trait_path),
                self.item
            )),
            _ => strip_generics(&self.format_type_path()),
        }
    }

    /// The legacy scheme's name for an `impl` in `module`, without generic arguments.
    pub fn format_module_path(&self, module: &str) -> Option<String> {
        let self_type = strip_generics(self.self_type.as_ref()?);
        let trait_prefix = self.trait_path.as_ref().map(|path| strip_generics(path) + " for ").unwrap_or_default();
        Some(format!("{module}::<impl {trait_prefix}{self_type}>{}", strip_generics(&self.item)))
    }

    /// The trait's own name, if a type outside the standard library implements one of its traits.
    pub fn find_standard_trait(&self) -> Option<String> {
        let is_standard = |path: &str| ["core::", "alloc::", "std::"].iter().any(|name| path.starts_with(name));
        let trait_path = self.trait_path.as_ref().filter(|path| is_standard(path))?;
        let type_path = self.format_type_path();
        let is_primitive = !type_path[..type_path.len() - self.item.len()].contains("::");
        (!is_primitive && !is_standard(&type_path)).then(|| strip_generics(trait_path).rsplit("::").take(1).collect())
    }
}

/// Writes v0's `{closure#0}` and `::{shim:vtable#0}` as the legacy scheme does.
pub fn convert_to_legacy_closures(name: &str) -> String {
    let mut converted = String::with_capacity(name.len());
    let mut rest = name;
    while let Some((before, after)) = rest.split_once("::{")
        && let Some((label, after)) = after.split_once('}')
    {
        converted.push_str(before);
        // Debug information names an async function's body and an async block by their kind.
        match label.split_once('#').map(|(kind, _)| kind) {
            Some("closure" | "async_fn" | "async_block") => converted.push_str("::{{closure}}"),
            Some("shim:vtable") => converted.push_str("{{vtable.shim}}"),
            _ => converted.extend(["::{", label, "}"]),
        }
        rest = after;
    }
    converted + rest
}

/// The module that contains the `impl` of a v0 symbol, which `rustc_demangle` does not print.
pub fn find_impl_module(mangled: &str) -> Option<String> {
    fn skip_disambiguator(rest: &str) -> Option<&str> {
        rest.strip_prefix('s').map_or(Some(rest), |number| Some(number.split_once('_')?.1))
    }
    let mut rest = mangled.strip_prefix("_R")?;
    // Generic instances and nested items precede their parent. A namespace is one letter.
    while let Some(parent) = rest.strip_prefix('I').or_else(|| rest.strip_prefix('N')?.get(1..)) {
        rest = parent;
    }
    rest = skip_disambiguator(rest.strip_prefix(['M', 'X'])?)?;
    let mut identifier_count = 1;
    while let Some(parent) = rest.strip_prefix('N') {
        rest = parent.get(1..)?;
        identifier_count += 1;
    }
    rest = rest.strip_prefix('C')?;
    let identifiers = (0..identifier_count).map(|_| {
        rest = skip_disambiguator(rest)?;
        let (length, after) = rest.split_at(rest.find(|digit: char| !digit.is_ascii_digit())?);
        let identifier;
        (identifier, rest) = after.strip_prefix('_').unwrap_or(after).split_at_checked(length.parse().ok()?)?;
        Some(identifier)
    });
    Some(identifiers.collect::<Option<Vec<_>>>()?.join("::"))
}

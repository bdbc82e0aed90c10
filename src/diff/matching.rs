//! Matches the functions of two traces, possibly of different builds.

use crate::trace::{Catalog, FrameKind, Function, FunctionId, Profile};
use attach_injector::elf::{RustPath, RustScheme, convert_to_legacy_closures, demangle};
use serde::Serialize;
use std::collections::{BTreeMap, BTreeSet};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum MatchedBy {
    Name,
    Code,
}

/// Shorter functions are wrappers and getters, whose code is not distinctive.
const MIN_DISTINCTIVE_BYTES: u64 = 16;

/// Functions that count as one. There are several on a side where a compiler made clones or instances.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Group {
    pub old: Vec<FunctionId>,
    pub new: Vec<FunctionId>,
    /// None if one side is empty.
    pub matched_by: Option<MatchedBy>,
}

/// What the functions with equal keys must satisfy to become a group.
#[derive(Clone, Copy)]
enum Requirement {
    None,
    /// There is one on each side.
    Unique,
    /// Within one of Rust's mangling schemes, names that differ are different functions.
    DifferentSchemes,
}

/// What Rust's two mangling schemes have in common, from the most to the least specific.
const RUST_KEYS: [fn(&str) -> String; 3] = [
    // The legacy scheme keeps the type argument of `drop_in_place`.
    |name| name.replace("::<", "<").replace(' ', ""),
    |name| RustPath::parse(name).format_generic_path(),
    // It names no type for a provided method, and a type parameter for a blanket `impl`.
    |name| {
        let path = RustPath::parse(name);
        path.format_trait_path().unwrap_or_else(|| path.format_generic_path())
    },
];

/// Groups every function that has statistics in either profile.
pub fn match_functions(old: &Profile, new: &Profile) -> Vec<Group> {
    let catalogs = [&old.catalog, &new.catalog];
    let mut pending = [old, new].map(|profile| {
        let seen = profile.functions.iter().map(|row| row.function);
        profile.catalog.functions.keys().copied().chain(seen).collect::<BTreeSet<_>>()
    });
    let builds = |catalog: &Catalog, function: &Function| Some(catalog.modules.get(&function.module)?.build_id.clone());
    // Another version of `attach` may have demangled the same symbol differently.
    let named = |function: &Function| match function.kind {
        FrameKind::Native => (!function.raw_name.is_empty()).then(|| normalize_name(&demangle(&function.raw_name))),
        _ => Some(normalize_name(&function.name)),
    };
    let get_scheme = |side: usize, id: FunctionId| RustScheme::detect(&catalogs[side].function(id)?.raw_name);
    let mut groups = Vec::new();
    let mut pass =
        |matched_by, requirement: Requirement, key: &dyn Fn(&Catalog, FunctionId, &Function) -> Option<String>| {
            let mut by_key = BTreeMap::<String, [Vec<FunctionId>; 2]>::new();
            for (side, catalog) in catalogs.into_iter().enumerate() {
                for &id in &pending[side] {
                    if let Some(key) = catalog.function(id).and_then(|function| key(catalog, id, function)) {
                        by_key.entry(key).or_default()[side].push(id);
                    }
                }
            }
            for [old, new] in by_key.into_values() {
                let is_accepted = || match requirement {
                    Requirement::None => true,
                    Requirement::Unique => old.len() + new.len() == 2,
                    Requirement::DifferentSchemes => {
                        get_scheme(0, old[0]).is_none_or(|it| Some(it) != get_scheme(1, new[0]))
                    }
                };
                if !old.is_empty() && !new.is_empty() && is_accepted() {
                    old.iter().for_each(|id| _ = pending[0].remove(id));
                    new.iter().for_each(|id| _ = pending[1].remove(id));
                    groups.push(Group { old, new, matched_by: Some(matched_by) });
                }
            }
        };
    pass(MatchedBy::Name, Requirement::None, &|catalog, id, function| {
        Some(format!("{}\0{}", module_stem(catalog.module_name(id)), named(function)?))
    });
    // The program's own file is often renamed, as in `server-old` and `server-new`.
    pass(MatchedBy::Name, Requirement::None, &|_, _, function| named(function));
    let functions = catalogs.iter().flat_map(|catalog| catalog.functions.values());
    let schemes = functions.filter_map(|function| RustScheme::detect(&function.raw_name));
    if [RustScheme::Legacy, RustScheme::V0].iter().all(|scheme| schemes.clone().any(|found| found == *scheme)) {
        for format_key in RUST_KEYS {
            pass(MatchedBy::Name, Requirement::DifferentSchemes, &|_, _, function| {
                let may_be_rust =
                    function.kind == FrameKind::Inlined || RustScheme::detect(&function.raw_name).is_some();
                may_be_rust.then(|| format_key(&convert_to_legacy_closures(&function.name)))
            });
        }
    }
    pass(MatchedBy::Code, Requirement::Unique, &|catalog, _, function| {
        let build = builds(catalog, function).filter(|build| !build.is_empty())?;
        Some(format!("{build:?} {}", function.link_address))
    });
    pass(MatchedBy::Code, Requirement::Unique, &|_, _, function| {
        (function.code_hash != 0 && function.size >= MIN_DISTINCTIVE_BYTES).then(|| function.code_hash.to_string())
    });
    add_folded_functions(catalogs, &mut groups, &mut pending);
    let [only_old, only_new] = pending;
    groups.extend(only_old.into_iter().map(|id| Group { old: vec![id], ..Group::default() }));
    groups.extend(only_new.into_iter().map(|id| Group { new: vec![id], ..Group::default() }));
    let has_stats = |profile: &Profile, ids: &[FunctionId]| ids.iter().any(|&id| profile.function(id).is_some());
    // The tracer's own time is not a property of either build.
    let is_overhead = |catalog: &Catalog, ids: &[FunctionId]| {
        ids.iter().filter_map(|&id| catalog.function(id)).any(|function| function.kind == FrameKind::Overhead)
    };
    groups.retain(|group| !is_overhead(&old.catalog, &group.old) && !is_overhead(&new.catalog, &group.new));
    groups.retain(|group| has_stats(old, &group.old) || has_stats(new, &group.new));
    groups
}

/// Adds each unmatched function to the group of the one that it shares its code with in the other build.
fn add_folded_functions(catalogs: [&Catalog; 2], groups: &mut [Group], pending: &mut [BTreeSet<FunctionId>; 2]) {
    for side in [0, 1] {
        let other_catalog = catalogs[1 - side];
        let mut group_of_alias = BTreeMap::new();
        for (index, group) in groups.iter().enumerate() {
            let functions = [&group.new, &group.old][side].iter().filter_map(|&id| other_catalog.function(id));
            group_of_alias.extend(functions.flat_map(|function| &function.aliases).map(|alias| (alias, index)));
        }
        pending[side].retain(|&id| {
            let function = catalogs[side].function(id).filter(|function| function.kind == FrameKind::Native);
            let Some(&index) = function.and_then(|function| group_of_alias.get(&function.name)) else { return true };
            let Group { old, new, .. } = &mut groups[index];
            [old, new][side].push(id);
            false
        });
    }
}

/// The name of several functions, of which `first` is one: without generic arguments if they are Rust instances.
pub fn format_group_name(catalog: &Catalog, first: FunctionId, ids: &[FunctionId]) -> String {
    let name = normalize_name(&catalog.function_name(first));
    let is_rust = catalog.function(first).is_some_and(|function| RustScheme::detect(&function.raw_name).is_some());
    let are_instances = is_rust && ids.iter().any(|&id| normalize_name(&catalog.function_name(id)) != name);
    if are_instances { RustPath::parse(&name).format_generic_path() } else { name }
}

/// `libssl` for `libssl.so.3`.
fn module_stem(name: &str) -> &str {
    name.split(".so").next().unwrap_or(name)
}

/// A name without the parts that change from build to build.
pub fn normalize_name(name: &str) -> String {
    const CLONES: [&str; 11] = [
        "isra",
        "constprop",
        "part",
        "cold",
        "llvm",
        "lto_priv",
        "localalias",
        "specialized",
        "__uniq",
        "clone",
        "argprom",
    ];
    let mut name = name.split(" [clone ").next().unwrap_or(name);
    let is_clone = |rest: &str| {
        let word = rest.split('.').next().unwrap_or_default();
        CLONES.contains(&word) || word.parse::<u64>().is_ok()
    };
    if let Some((dot, _)) = name.match_indices('.').find(|&(dot, _)| dot > 0 && is_clone(&name[dot + 1..])) {
        name = &name[..dot];
    }
    let is_hash =
        |string: &str| (12..=16).contains(&string.len()) && string.bytes().all(|byte| byte.is_ascii_hexdigit());
    let name = name.rsplit_once("::h").filter(|(_, hash)| is_hash(hash)).map_or(name, |(path, _)| path);
    // Rust's newer mangling puts a hash in brackets after each crate.
    let mut pieces = name.split('[');
    let first = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(first, |name, piece| match piece.split_once(']') {
        Some((hash, rest)) if is_hash(hash) => name + rest,
        _ => name + "[" + piece,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hashes_and_clone_suffixes_are_dropped() {
        for (name, stable) in [
            ("parse.isra.0.constprop.1", "parse"),
            ("parse.llvm.1234567", "parse"),
            ("db::insert(int) [clone .part.0]", "db::insert(int)"),
            ("app::run::h0123456789abcdef", "app::run"),
            (
                "<app[1a2b3c4d5e6f7a8b]::Key as core[0011223344556677]::From<[u8; 4]>>::from",
                "<app::Key as core::From<[u8; 4]>>::from",
            ),
            ("main.partition", "main.partition"),
            ("app::handle", "app::handle"),
        ] {
            assert_eq!(normalize_name(name), stable);
        }
    }
}

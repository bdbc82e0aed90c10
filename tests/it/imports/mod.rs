//! The layering of the four crates. Items that a parent module defines itself are available to all its children.

mod source_tree;

use source_tree::SourceTree;
use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

/// A crate's source directory, a module in it, and that module's children. Each may import only those before it.
const MODULE_ORDERS: &[(&str, &str, &str)] = &[
    ("agent/src", "", "abi arch runtime go image"),
    (
        "injector/src",
        "",
        "address ids elf signature dwarf arch clock process runtimes binary modules select arguments unwind \
         perf_event sampler stacks inject probes protocol server",
    ),
    (
        "injector/src",
        "server",
        "client memory_limit error lock probe_states registry request_listener sampling context initial_calls \
         restore candidate process_handle supervisor initializers instrumenter libraries traced_process waiting_tasks event_loop \
         waiting children exec leak_check agent_requests",
    ),
    (
        "src",
        "",
        "termination trace output files binaries patterns cpu_time merge export view controller diff commands cli",
    ),
    ("src", "trace", "model stats codec filter profile format pipeline query"),
    ("tui/src", "", "format model motion terminal theme canvas views app picker"),
];

/// At every depth below these modules, siblings must not import each other in a cycle.
const ACYCLIC_SUBTREES: &[(&str, &str)] = &[("agent/src", ""), ("injector/src", ""), ("src", ""), ("tui/src", "")];

/// Names that may appear only in the `arch` module of a crate.
const ARCHITECTURE_NAMES: [&str; 2] = ["iced_x86", "user_regs_struct"];

/// For a pair of siblings, one file in the first that imports the second.
type SiblingImports = BTreeMap<(String, String), String>;

fn parse_crate(source_directory: &str) -> SourceTree {
    SourceTree::parse(&Path::new(env!("CARGO_MANIFEST_DIR")).join(source_directory))
}

fn split_module_path(path: &str) -> Vec<String> {
    path.split_terminator("::").map(str::to_owned).collect()
}

fn list_sibling_imports(tree: &SourceTree, parent: &[String]) -> SiblingImports {
    let get_child = |path: &[String]| path.strip_prefix(parent)?.first().cloned();
    let mut imports = SiblingImports::new();
    for (path, module) in &tree.modules {
        let Some(importer) = get_child(path) else { continue };
        for imported in tree.list_dependencies(path).iter().filter_map(|it| get_child(it)).filter(|it| *it != importer)
        {
            imports.insert((importer.clone(), imported), module.file.display().to_string());
        }
    }
    imports
}

fn find_order_violations(tree: &SourceTree, parent: &[String], order: &str) -> Vec<String> {
    let order: Vec<&str> = order.split_whitespace().collect();
    let listed: BTreeSet<&str> = order.iter().copied().collect();
    let children: BTreeSet<&str> = tree.list_children(parent).collect();
    let mut violations = Vec::new();
    violations.extend(children.difference(&listed).map(|name| format!("`{name}` is not listed")));
    violations.extend(listed.difference(&children).map(|name| format!("`{name}` is listed but does not exist")));
    let get_index = |name: &str| order.iter().position(|listed| *listed == name);
    for ((importer, imported), file) in list_sibling_imports(tree, parent) {
        if get_index(&importer).zip(get_index(&imported)).is_some_and(|(from, to)| from < to) {
            violations.push(format!("`{importer}` imports `{imported}`, which is listed after it, in {file}"));
        }
    }
    violations
}

/// The imports that remain after those from a source or to a sink have been removed repeatedly.
fn find_cyclic_imports(mut imports: SiblingImports) -> SiblingImports {
    loop {
        let (importers, imported): (BTreeSet<String>, BTreeSet<String>) = imports.keys().cloned().unzip();
        let count = imports.len();
        imports.retain(|(from, to), _| imported.contains(from) && importers.contains(to));
        if imports.len() == count {
            return imports;
        }
    }
}

#[test]
fn modules_import_only_modules_listed_before_them() {
    let mut violations = Vec::new();
    for &(source_directory, parent, order) in MODULE_ORDERS {
        let found = find_order_violations(&parse_crate(source_directory), &split_module_path(parent), order);
        violations.extend(found.iter().map(|violation| format!("{source_directory}/{parent}: {violation}")));
    }
    assert!(violations.is_empty(), "violations of MODULE_ORDERS in {}:\n{}", file!(), violations.join("\n"));
}

#[test]
fn nested_modules_have_no_import_cycles() {
    let mut violations = Vec::new();
    for &(source_directory, root) in ACYCLIC_SUBTREES {
        let tree = parse_crate(source_directory);
        for parent in tree.modules.keys().filter(|path| path.starts_with(&split_module_path(root))) {
            let cyclic = find_cyclic_imports(list_sibling_imports(&tree, parent));
            violations.extend(cyclic.iter().map(|((from, to), file)| format!("`{from}` imports `{to}` in {file}")));
        }
    }
    assert!(violations.is_empty(), "these imports form cycles:\n{}", violations.join("\n"));
}

#[test]
fn only_arch_modules_decode_instructions_or_name_registers() {
    let mut violations = BTreeSet::new();
    for source_directory in MODULE_ORDERS.iter().map(|order| order.0).collect::<BTreeSet<_>>() {
        let tree = parse_crate(source_directory);
        for (_, module) in tree.modules.iter().filter(|(path, _)| path.first().is_none_or(|name| name != "arch")) {
            let names = ARCHITECTURE_NAMES.iter().filter(|&&name| module.identifiers.contains(name));
            violations.extend(names.map(|name| format!("{name} in {}", module.file.display())));
        }
    }
    assert!(violations.is_empty(), "these belong under arch/: {violations:#?}");
    let injector = parse_crate("injector/src");
    for name in ARCHITECTURE_NAMES {
        assert!(injector.modules.values().any(|module| module.identifiers.contains(name)), "{name} is never found");
    }
}

#[test]
fn checker_detects_every_form_of_import() {
    let check = |low: &str, order: &str| {
        let directory = tempfile::tempdir().unwrap();
        let root = "mod low; mod high; pub use high::Reexported; pub use high::nested::*;";
        let high = "use crate::low; pub struct Reexported; pub mod nested { pub struct FromGlob; }";
        for (name, source) in [("lib.rs", root), ("low.rs", low), ("high.rs", high)] {
            std::fs::write(directory.path().join(name), source).unwrap();
        }
        let tree = SourceTree::parse(directory.path());
        (find_order_violations(&tree, &[], order).len(), find_cyclic_imports(list_sibling_imports(&tree, &[])).len())
    };
    for low in [
        "use crate::high::Reexported;",
        "use super::high as renamed;",
        "use crate::{\n    low::{self},\n    high::{nested::FromGlob, Reexported},\n};",
        "use super::Reexported;",
        "use crate::FromGlob;",
        "use super::*; struct Wrapper(Reexported);",
        "fn call<'a>() { let _ = ('\"', \"\\\\\", crate::high::Reexported); }",
        "mod inner { use super::super::high; }",
        "#[cfg(test)] mod tests { fn helper() {} } use crate::high;",
    ] {
        assert_eq!(check(low, "low high"), (1, 2), "{low}");
    }
    for low in [
        "// crate::high\n/* crate::high */ const NAMES: [&str; 2] = [\"\\\"crate::high\", r#\"\" crate::high\"#];",
        "#[cfg(test)] mod tests { use crate::high; }",
        "mod high {} mod inner { use super::high; }",
    ] {
        assert_eq!(check(low, "low high"), (0, 0), "{low}");
    }
    assert_eq!(check("", "low"), (1, 0), "`high` is not listed");
    assert_eq!(check("", "low high removed"), (1, 0), "`removed` does not exist");
}

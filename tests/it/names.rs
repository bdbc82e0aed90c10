//! The names of functions, and the patterns that select them.

use crate::support::*;
use serde_json::Value;
use std::path::Path;
use tempfile::{NamedTempFile, TempPath};

fn run_for_json(arguments: &[&str]) -> Value {
    serde_json::from_str(&attach([arguments, &["--format=json"]].concat())).unwrap()
}

fn list_names(document: &Value) -> Vec<String> {
    document["functions"]
        .as_array()
        .unwrap()
        .iter()
        .map(|function| function["name"].as_str().unwrap().to_owned())
        .collect()
}

fn list_matches(program: &Path, pattern: &str) -> Vec<String> {
    list_names(&run_for_json(&["list", program.to_str().unwrap(), "-f", pattern]))
}

/// Returns the trace, and what `attach` printed on standard error.
fn record_command(program: &Path, options: &[&str]) -> (TempPath, String) {
    let trace = NamedTempFile::new().unwrap().into_temp_path();
    let output = run_attach([options, &["--dump", trace.to_str().unwrap(), "--", program.to_str().unwrap()]].concat());
    let messages = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{messages}");
    (trace, messages)
}

#[test]
fn rust_paths_match_in_both_mangling_schemes() {
    for program in Program::list_variants("rust_names") {
        let path = program.build();
        let (trace, _) = record_command(&path, &["-f", "app::*"]);
        for (pattern, expected_count) in [
            ("app::Parser::parse", 1),
            ("app::Parser::parse::*", 1),
            ("app::Parser::parse::{{closure}}", 1),
            ("app::Parser::read", 1),
            ("app::io::*", 2),
            ("app::Parser::visit", 1),
            ("<app::Parser as app::Visit>::visit", 1),
            ("app::Visit::visit", 2),
            ("app::Visit::walk", 1),
            ("app::Parser::drop", 1),
            ("app::Stack::push", 2),
            ("app::apply", 2),
        ] {
            assert_eq!(list_matches(&path, pattern).len(), expected_count, "list -f {pattern} in {program:?}");
            let reported = list_names(&run_for_json(&["report", trace.to_str().unwrap(), "-f", pattern]));
            assert_eq!(reported.len(), expected_count, "report -f {pattern} in {program:?}");
        }
        let has_drop =
            |pattern| list_matches(&path, pattern).iter().any(|name| name.starts_with("<app::Parser as core"));
        assert!(has_drop("core::ops::drop::Drop::drop") && !has_drop("core::*"), "{program:?}");
    }
}

#[test]
fn rust_methods_match_in_the_other_options() {
    let options =
        ["-f", "app::*", "-x", "app::Stack::push", "-a", "app::Parser::read", "--slower", "app::Visit::walk=1s"];
    let (trace, messages) = record_command(&Program::from_name("rust_names").build(), &options);
    let trace = trace.to_str().unwrap();
    let names = list_names(&run_for_json(&["report", trace])).join("\n");
    assert!(names.contains("<app::Parser>::read") && !names.contains("push"), "{names}");
    assert!(!messages.contains("matched"), "{messages}");
    assert_eq!(run_for_json(&["diff", trace, trace, "--per", "app::Parser::parse"])["scale"], 1.0);
}

#[test]
fn diff_matches_functions_across_rust_mangling_schemes() {
    let record = |program: &Program| record_command(&program.build(), &["-f", "app::*"]).0;
    let traces: Vec<_> = Program::list_variants("rust_names").iter().map(record).collect();
    let diff = run_for_json(&["diff", traces[1].to_str().unwrap(), traces[0].to_str().unwrap()]);
    for function in diff["functions"].as_array().unwrap().iter().filter(|function| function["old_calls"] != 0) {
        assert_eq!(function["matched_by"], "name", "{function}");
        assert_eq!(function["old_calls"], function["new_calls"], "{function}");
    }
    assert_contains_all(&list_names(&diff).join("\n"), &["app::Stack::push", "::walk", "::from", "{closure#0}"]);
}

fn check_cxx20_names(program: &Program) {
    let path = program.build();
    let names = list_matches(&path, "*");
    assert!(names.iter().all(|name| !name.starts_with("_Z")), "{names:?}");
    assert_eq!(list_matches(&path, "geo::Box::Box"), ["geo::Box<int>::Box<long>(long, char const (&) [3])"]);
    assert_eq!(list_matches(&path, "geo::twice"), ["long geo::twice<long>(long)"]);
    for name in
        "widen abbreviated with_clause with_requirements sum with_class_argument Box::get Point::operator<=>".split(' ')
    {
        assert_eq!(list_matches(&path, &format!("geo::{name}")).len(), 1, "{name}");
    }
}

#[test]
fn cxx20_names_from_gcc_are_demangled() {
    check_cxx20_names(&Program::from_name("cxx20_names"));
}

#[test]
#[ignore = "extended: needs clang"]
fn cxx20_names_from_clang_are_demangled() {
    check_cxx20_names(&Program::list_extended_variants("cxx20_names")[0]);
}

fn check_shared_code(program: &Program) {
    let path = program.build();
    for (name, alias) in [("count_apples", "count_pears"), ("count_pears", "count_apples")] {
        assert_eq!(list_matches(&path, name), [name]);
        let (trace, _) = record_command(&path, &["-f", name]);
        assert_contains_all(&attach(["report", trace.to_str().unwrap()]), &[&format!("{name}  (also named {alias})")]);
    }
    let separate_path = Program::list_variants("shared_code")[1].build();
    let [old, new] = [&separate_path, &path].map(|path| record_command(path, &["-f", "count_*"]).0);
    let diff = run_for_json(&["diff", old.to_str().unwrap(), new.to_str().unwrap()]);
    assert_eq!((list_names(&diff).len(), &diff["functions"][0]["old_calls"]), (1, &2.into()), "{diff}");
}

#[test]
fn aliased_function_has_the_requested_name() {
    check_shared_code(&Program::from_name("shared_code"));
}

#[test]
#[ignore = "extended: needs clang and lld"]
fn folded_function_has_the_requested_name() {
    check_shared_code(&Program::list_extended_variants("shared_code")[0]);
}

#[test]
fn unnamed_frames_have_the_names_that_list_accepts() {
    let program = Program::from_name("plain").with_build_line("gcc -O2 -fno-pie -no-pie -s -pthread -o $OUT $SRC");
    let target = Target::start(&program);
    let stacks = attach(["stacks", "-p", &target.id()]);
    let name = stacks.split_whitespace().find(|word| word.starts_with("plain+0x")).expect(&stacks);
    assert_eq!(list_matches(&program.build(), name), [name]);
}

#[test]
fn assembly_function_with_two_names_is_not_called_merged() {
    let program = Program::from_name("assembly_alias").build();
    let (trace, messages) = record_command(&program, &["-f", "second_name", "-a", "second_name"]);
    let output = messages + &attach(["report", "--format=json", trace.to_str().unwrap()]);
    assert!(output.contains("does not describe") && !output.contains("linker"), "{output}");
}

#[test]
fn patterns_that_never_matched_are_reported_at_the_end() {
    let program = Program::from_name("shared_code").build();
    for option in ["--follow", "--pending"] {
        let patterns = [
            "-f",
            "count_apples",
            "-f",
            "count_peers",
            "-F",
            "no_root",
            "-x",
            "no_exclusion",
            "--markers",
            "no:marker",
        ];
        let (_, messages) = record_command(&program, &[&[option][..], &patterns].concat());
        let expected = ["`count_peers` during", "mean `count_pears`", "`no_root`", "-x `no_exclusion`", "`no:marker`"];
        assert_contains_all(&messages, &expected);
        assert!(!messages.contains("matched `count_apples`"), "{messages}");
    }
}

#[test]
fn pattern_that_matches_only_in_a_child_is_not_reported() {
    let trace = NamedTempFile::new().unwrap().into_temp_path();
    let program = Program::from_name("shared_code").build();
    let options = ["--follow", "-f", "count_apples", "--dump", trace.to_str().unwrap(), "--", "sh", "-c", "$0; true"];
    let messages = String::from_utf8(run_attach([&options[..], &[program.to_str().unwrap()]].concat()).stderr).unwrap();
    assert!(messages.contains("2 calls") && !messages.contains("count_apples"), "{messages}");
}

#[test]
fn patterns_and_markers_that_never_fired_are_reported_at_the_end() {
    let options = [
        "-f",
        "*_function",
        "-f",
        "unused_function",
        "--markers",
        "mark:*",
        "--markers",
        "unused_*",
        "--markers",
        "used_region",
    ];
    let (_, messages) = record_command(&Program::from_name("unused_code").build(), &options);
    assert_contains_all(&messages, &["`unused_function` matched 1 function, but no call", "`unused_*` never fired"]);
    assert_eq!(messages.matches("never fired").count() + messages.matches("no call").count(), 2, "{messages}");
}

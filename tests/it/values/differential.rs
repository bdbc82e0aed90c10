//! Compares what `-a` shows with what generated programs pass and return.

use super::generator::{Dialect, ExpectedCall, generate_program};
use super::replay_command;
use std::collections::BTreeMap;
use std::ops::Range;
use std::process::Command;
use std::{env, fs};

const FUNCTION_COUNT: usize = 60;

#[derive(Debug, Default)]
struct Counts {
    compared: u32,
    shown: u32,
    omitted: u32,
    /// Of a parameter that the debug information does not list, or of a function that can only be counted.
    absent: u32,
    false_values: u32,
    /// Of the values that the program depends on.
    used: u32,
    used_and_shown: u32,
}

/// Adds the scalars in `text`, such as `{m0=1, m1={re=0.5, im=1.5}}`, to `values` under their paths.
fn flatten_value(path: &str, text: &str, values: &mut BTreeMap<String, String>) {
    let Some(fields) = text.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')) else {
        values.insert(path.trim_start_matches('.').into(), text.into());
        return;
    };
    let mut depth = 0;
    let mut is_quoted = false;
    let mut previous = ' ';
    let is_separator = |character: char| {
        is_quoted ^= character == '"' && previous != '\\';
        previous = character;
        depth += i32::from(character == '{' && !is_quoted) - i32::from(character == '}' && !is_quoted);
        character == ',' && depth == 0 && !is_quoted
    };
    // Another member of a union may be any character.
    let fields = ["','", "'{'", "'}'", "'\"'"].iter().fold(fields.to_owned(), |all, it| all.replace(it, "'?'"));
    for field in fields.split(is_separator).map(str::trim).filter(|field| !field.is_empty()) {
        let (name, value) = field.split_once('=').unwrap_or(("…", field));
        flatten_value(&format!("{path}.{name}"), value, values);
    }
}

/// The number of the function in a line of `attach replay`, and the values shown.
fn parse_call(line: &str) -> Option<(usize, BTreeMap<String, String>)> {
    let (_, call) = line.split_once("t_")?;
    let number = call[..call.find(|character: char| !character.is_ascii_digit()).unwrap_or(call.len())].parse().ok()?;
    let mut values = BTreeMap::new();
    let (call, result) = call.split_once(" = ").map_or((call, None), |(call, result)| (call, Some(result)));
    if let Some(result) = result {
        flatten_value("ret", result, &mut values);
    }
    let first_name = call.find('=').and_then(|index| call[..index].rfind('('));
    if let Some(start) = first_name {
        flatten_value("", &format!("{{{}}}", call[start + 1..].trim_end().strip_suffix(')')?), &mut values);
    }
    Some((number, values))
}

fn get_root_name(path: &str) -> &str {
    path.split_once('.').map_or(path, |(name, _)| name)
}

/// Returns a description of each false value.
fn compare_call(expected: &ExpectedCall, mut shown: BTreeMap<String, String>, counts: &mut Counts) -> Vec<String> {
    let is_marker = |text: &str| ["<optimized out>", "<unknown>", "…", "{}"].contains(&text);
    let names: Vec<String> = shown.keys().map(|path| get_root_name(path).into()).collect();
    let mut errors = Vec::new();
    for value in &expected.values {
        let prefixes = value.path.match_indices('.').map(|(index, _)| &value.path[..index]);
        let mut marked_paths = prefixes.flat_map(|it| [it.to_owned(), format!("{it}.…")]).chain([value.path.clone()]);
        counts.compared += 1;
        counts.used += u32::from(value.is_used);
        if shown.get(&value.path) == Some(&value.text) {
            counts.shown += 1;
            counts.used_and_shown += u32::from(value.is_used);
        } else if marked_paths.any(|path| shown.get(&path).is_some_and(|text| is_marker(text))) {
            counts.omitted += 1;
            continue;
        } else if !names.iter().any(|name| name == get_root_name(&value.path)) {
            counts.absent += 1;
        } else {
            errors.push(format!("{} is {}, not {:?}", value.path, value.text, shown.get(&value.path)));
        }
        shown.remove(&value.path);
    }
    let is_in_union = |path: &str| expected.union_names.iter().any(|name| get_root_name(path) == name);
    let extra = shown.iter().filter(|(path, text)| !is_marker(text) && !is_in_union(path) && !path.contains("_vptr"));
    errors.extend(extra.map(|(path, text)| format!("{path} does not exist, but is shown as {text}")));
    counts.false_values += errors.len() as u32;
    errors
}

/// `VALUE_SEEDS=FIRST..END` replaces the seeds, and `VALUE_FLAGS` adds compiler options.
fn get_seeds() -> Range<u64> {
    // Seed 103 has a `regcall` function that clang marks as `DW_CC_nocall`.
    let Ok(range) = env::var("VALUE_SEEDS") else { return 102..104 };
    let (first, end) = range.split_once("..").expect("VALUE_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

/// `min_percent_shown` applies to the values that the programs use, so that omitting everything does not pass.
fn run_differential_test(compiler: &str, optimization: &str, min_percent_shown: u32) {
    let mut counts = Counts::default();
    let mut errors = Vec::new();
    for seed in get_seeds() {
        let dialect = Dialect { is_cpp: seed % 2 == 1, is_clang: compiler.starts_with("clang") };
        let program = generate_program(seed, dialect, FUNCTION_COUNT);
        let mut directory = tempfile::tempdir().unwrap();
        let source = directory.path().join(if dialect.is_cpp { "generated.cpp" } else { "generated.c" });
        fs::write(&source, &program.source).unwrap();
        let executable = directory.path().join("generated");
        let mut command = Command::new(compiler);
        command.args([optimization, "-g", "-w", "-Wno-psabi", "-o"]).args([&executable, &source]);
        if dialect.is_cpp {
            command.args(["-fno-exceptions", "-fno-rtti"]).args(dialect.is_clang.then_some("-fstandalone-debug"));
        }
        let output = command.args(env::var("VALUE_FLAGS").unwrap_or_default().split_whitespace()).output().unwrap();
        assert!(output.status.success(), "seed {seed}: {}", String::from_utf8_lossy(&output.stderr));

        let replay = replay_command(&executable, "t_*");
        let mut calls: BTreeMap<_, _> = replay.lines().filter_map(parse_call).collect();
        let error_count = errors.len();
        for (number, expected) in program.calls.iter().enumerate() {
            let call_errors = compare_call(expected, calls.remove(&number).unwrap_or_default(), &mut counts);
            errors.extend(
                call_errors.iter().map(|error| format!("seed {seed}, {}, t_{number}: {error}", source.display())),
            );
        }
        directory.disable_cleanup(errors.len() > error_count);
    }
    println!("{compiler} {optimization}: {counts:?}");
    assert!(errors.is_empty(), "{}", errors.join("\n"));
    assert!(100 * counts.used_and_shown >= min_percent_shown * counts.used, "{counts:?}");
}

#[test]
fn gcc_without_optimization_shows_no_false_value() {
    run_differential_test("gcc", "-O0", 90);
}

#[test]
fn gcc_with_optimization_shows_no_false_value() {
    run_differential_test("gcc", "-O2", 80);
}

#[test]
#[ignore = "extended: needs clang"]
fn clang_without_optimization_shows_no_false_value() {
    run_differential_test("clang-19", "-O0", 80);
}

#[test]
#[ignore = "extended: needs clang"]
fn clang_with_optimization_shows_no_false_value() {
    run_differential_test("clang-19", "-O2", 70);
}

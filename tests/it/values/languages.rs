//! Known values in each language, and in the cases that the generated programs do not cover.

use super::replay_command;
use crate::support::*;

/// Each of `calls` must appear in the replay of `source`, built with each of `build_lines`.
#[track_caller]
fn assert_replayed(source: &str, build_lines: &[&str], calls: &[&str]) {
    for build_line in build_lines {
        eprintln!("{build_line}");
        let program = Program::from_source(&format!("values/{source}"), &format!("{build_line} -o $OUT $SRC"));
        let pattern = match source.rsplit_once('.').unwrap() {
            (name, "rs") => &format!("{name}::t_*"),
            (name, _) => &format!("*t_*@{name}"),
        };
        assert_contains_all(&replay_command(&program.build(), pattern), calls);
    }
}

const SPECIAL_CASES: [&str; 8] = [
    "second=2, third=",
    "t_long_double(value=5) = 2.5",
    "t_vector(lanes={0=1.0, 1=2.0, 2=3.0, 3=4.0}) = {0=2.0, 1=4.0, 2=6.0, 3=8.0}",
    "t_wide(value=1267650600228229401496703205376) = -1267650600228229401496703205376",
    "t_pair(pair={left=1, right=-2}, flags={low=5, middle=-9, high=549755813888}) = {left=-2, right=1}",
    "t_null(text=NULL) = -1",
    "t_unprototyped(ratio=1.5) = 3",
    "value=1) = -1",
];

const UNOPTIMIZED_CASES: [&str; 4] = [
    "t_dead_argument(request_id=1001, size=64) = 65",
    "t_dead_struct(unread={a=1, b=2, c=3, d=4, e=5}, size=6) = 6",
    "t_assigned(first=1, second=2, third=3) = 12",
    "t_no_result(unused=7, value=8) = 1008",
];

#[test]
fn gcc_values_are_true_or_marked() {
    assert_replayed("special_cases.c", &["gcc -O0 -g"], &[&SPECIAL_CASES[..], &UNOPTIMIZED_CASES].concat());
    let optimized = [&SPECIAL_CASES[..], &UNOPTIMIZED_CASES[..3], &["(unused=<unknown>, value=8) = <unknown>"]];
    assert_replayed("special_cases.c", &["gcc -O2 -g"], &optimized.concat());
}

#[test]
#[ignore = "extended: needs clang"]
fn clang_values_are_true_or_marked() {
    assert_replayed("special_cases.c", &["clang-19 -w -O0 -g"], &[&SPECIAL_CASES[..], &UNOPTIMIZED_CASES].concat());
    let omitted = [
        "t_dead_argument(request_id=<optimized out>, size=64) = 65",
        "t_dead_struct(unread=<unknown>, size=6) = 6",
        "t_assigned(first=<unknown>, second=2, third=3) = 12",
        "t_no_result(unused=<optimized out>, value=8) = <unknown>",
    ];
    assert_replayed("special_cases.c", &["clang-19 -w -O2 -g"], &[&SPECIAL_CASES[..], &omitted].concat());
}

#[test]
fn negative_int_is_recognizable_without_debug_information() {
    assert_replayed("special_cases.c", &["gcc -O0"], &["t_null(rdi=0x0, ", ") = -1 (int)", ") = 0x41"]);
}

#[test]
fn rust_values_are_true_or_marked() {
    let calls = [
        "t_small_pair(pair={__0=4, __1=5}) = {__0=5, __1=4}",
        "t_options(count=Some{__0=6}, name=None) = Some{__0=6}",
        "value=1) = -1",
        "wide=-1267650600228229401496703205376) = ",
    ];
    let unoptimized = [
        "t_triple(triple={a=1, b=2, c=3}, wide=-1267650600228229401496703205376) = {a=1, b=2, c=3}",
        "t_array(first=7) = {0=7, 1=8}",
        "t_foreign(triple={a=1, b=2, c=3}) = <unknown>",
    ];
    assert_replayed("rust_types.rs", &["rustc -g"], &[&calls[..], &unoptimized].concat());
    assert_replayed("rust_types.rs", &["rustc -g -O"], &[&calls[..], &["(_unused=<optimized out>, "]].concat());
}

#[test]
#[ignore = "extended: needs gfortran"]
fn fortran_arguments_are_dereferenced() {
    let calls = [
        "(count=7, ratio=2.5, is_last=true) = -7",
        "(count=3, ratio=0.5) = 1.5",
        "fixed=\"abc\", assumed=\"defg\", last=2, ",
        "(fixed={1=1, 2=2, 3=3}, shaped=<unknown>, item={left=6, right=0.5}, absent=<unreadable>) = {re=21.0, im=0.5}",
        "(wide=2.5) = {left=1, right=2.5}",
    ];
    let optimized = "gfortran -O2 -g -fno-inline -fno-ipa-cp -fno-ipa-sra";
    assert_replayed("procedures.f90", &["gfortran -O0 -g", optimized], &calls);
}

#[test]
#[ignore = "extended: needs gdc"]
fn d_values_are_true() {
    let calls = [
        "(count=7, ratio=2.5, is_last=true) = -1",
        ", total=0x",
        "text=\"text\") = {left=1, right=0.5}",
        "(owner={id=5}, last=6) = ",
        "(wide=5.0) = 2.5",
    ];
    assert_replayed("functions.d", &["gdc -O0 -g", "gdc -O2 -g"], &calls);
}

#[test]
#[ignore = "extended: needs gobjc and clang"]
fn objective_c_methods_have_their_hidden_parameters() {
    let calls = ["(self=0x", ", _cmd=0x", "size={width=1.5, height=2.5}, factor=2) = {width=3.0, height=5.0}"];
    let link = "-Wl,--no-as-needed -lobjc";
    let build_lines = [format!("gcc -w -O2 -g {link}"), format!("clang-19 -O0 -g -fobjc-runtime=gcc {link}")];
    assert_replayed("methods.m", &build_lines.each_ref().map(String::as_str), &calls);
}

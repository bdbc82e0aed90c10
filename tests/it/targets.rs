//! Programs that are not C on a dynamic glibc: static ones, those on musl, and Go.

use crate::support::*;
use std::collections::BTreeSet;
use std::ffi::OsStr;
use std::process::Command;

/// Every call is timed, not only counted, in each of `attach_count` attaches.
#[track_caller]
pub fn assert_timed_exactly(program: &Program, patterns: &[&str], attach_count: usize) {
    let options: Vec<&str> = patterns.iter().flat_map(|pattern| ["-f", pattern]).collect();
    let mut target = Target::start(program);
    for _ in 0..attach_count {
        let (report, round) = trace_one_round(&mut target, &options);
        report.assert_exact(&round);
        for (name, &calls) in round.calls.iter() {
            assert_eq!(report.get_timed_calls(name), calls, "timed: {name}");
        }
    }
    target.run_round();
    target.finish();
}

#[track_caller]
fn assert_builds_timed_exactly(builds: &[(&str, &str)]) {
    for (name, compiler) in builds {
        let program = Program::from_name(name).with_build_line(&format!("{compiler} -o $OUT $SRC"));
        assert_timed_exactly(&program, &["t_*"], REATTACH_COUNT);
    }
}

#[test]
fn static_programs_are_timed_and_unwind() {
    Program::list_variants("other_libc")
        .iter()
        .for_each(|program| assert_timed_exactly(program, &["t_*"], REATTACH_COUNT));
    assert_builds_timed_exactly(&[
        ("exceptions", "g++ -O2 -static"),
        ("exceptions", "g++ -O2 -static-pie"),
        ("cancel", "gcc -O2 -static -pthread -fexceptions"),
        ("thread_churn", "gcc -O2 -static -pthread"),
        ("rust_panic", "rustc --edition 2021 -O -C target-feature=+crt-static"),
    ]);
}

/// Newer static programs lack the section that identifies an older static glibc.
#[test]
fn stripped_static_program_is_counted_for_each_thread_from_its_start() {
    let build_line = "gcc -O2 -static -pthread -o $OUT $SRC && objcopy --rename-section __libc_atexit=.data.exit $OUT \
                  && strip --wildcard --keep-symbol='t_*' $OUT";
    let program = Program::from_name("other_libc").with_build_line(build_line);
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(ATTACH);
    let trace = directory.path().join("out.trace");
    command.args(["-f", "t_*", "--dump"]).arg(&trace).arg("--").arg(program.build());
    let mut target = Target::spawn(command);
    let round = target.run_round();
    target.finish();
    Report::load(&trace).assert_counts(&round);
    let by_thread = attach(["report", trace.to_str().unwrap(), "--by=thread"]);
    assert_eq!(by_thread.matches("t_sort").count(), 3, "{by_thread}");
}

#[test]
fn hook_accepts_a_misaligned_stack() {
    assert_timed_exactly(&Program::from_name("misaligned_stack"), &["t_*"], 1);
}

#[test]
fn fault_in_a_remote_call_warns_of_held_locks() {
    let target = Target::start(&Program::from_name("faulting_malloc"));
    let mut recording = Recording::spawn(target.pid(), &["-f", "t_*"]);
    assert_eq!(recording.wait().code(), Some(1));
    assert_contains_all(&recording.read_output(), &["faulted", "may have left a lock held", "restart"]);
    target.finish();
}

#[test]
fn longjmp_ends_the_abandoned_calls() {
    for program in Program::list_variants("longjmp_deep_call").iter() {
        assert_timed_exactly(program, &["t_*"], 1);
    }
}

#[test]
fn program_with_no_static_tls_left_is_timed() {
    assert_timed_exactly(&Program::from_name("no_static_tls"), &["t_*"], REATTACH_COUNT);
}

#[test]
fn calls_are_only_counted_with_a_stripped_static_unwinder() {
    let build_line = "g++ -O2 -static -o $OUT $SRC && strip --wildcard --keep-symbol='t_*' $OUT";
    let mut target = Target::start(&Program::from_name("exceptions").with_build_line(build_line));
    let mut recording = Recording::start(target.pid(), &["-f", "t_*"]);
    let round = target.run_round();
    recording.stop();
    recording.load_report().assert_counts(&round);
    assert!(round.calls.keys().all(|name| recording.load_report().get_timed_calls(name) == 0));
    for format in ["--format=json", "--format=table"] {
        assert_contains_all(
            &attach([OsStr::new("report"), recording.trace_path().as_os_str(), OsStr::new(format)]),
            &["unwinder"],
        );
    }
    assert_contains_all(&attach(["list", "-p", &target.id(), "-f", "t_*"]), &["counted", "unwinder"]);
    assert_contains_all(&recording.read_output(), &["only counted", "unwinder"]);
    target.finish();
}

#[test]
#[ignore = "extended: needs musl-tools"]
fn musl_programs_are_timed() {
    Program::list_extended_variants("other_libc")
        .iter()
        .for_each(|program| assert_timed_exactly(program, &["t_*"], REATTACH_COUNT));
    for name in ["cancel", "longjmp", "thread_churn"] {
        assert_builds_timed_exactly(&[(name, "musl-gcc -O2"), (name, "musl-gcc -O2 -static")]);
    }
}

#[test]
#[ignore = "extended: needs musl-tools"]
fn hazard_programs_are_traced_on_musl_and_static_glibc() {
    // musl-gcc has no kernel headers.
    let musl = "musl-gcc -idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu ";
    for compiler in [musl, &format!("{musl}-static "), "gcc -static "] {
        for name in [
            "signals",
            "faults",
            "late_tail_call",
            "forks",
            "raw_clone",
            "smallstack",
            "syscalls",
            "main_exited",
            "full_descriptors",
            "own_malloc",
            "hot_prologues",
        ] {
            let program = Program::from_name(name);
            let build = program.build_line.replace("gcc ", compiler);
            assert_traced_exactly(&program.with_build_line(&build), &[], REATTACH_COUNT);
        }
    }
}

#[test]
#[ignore = "extended: needs musl-tools"]
fn musl_program_whose_threads_all_wait_on_futexes_is_timed() {
    assert_timed_exactly(&Program::from_name("futex_waiters"), &["t_*"], REATTACH_COUNT);
}

#[test]
#[ignore = "extended: needs musl-tools"]
fn calls_are_counted_when_the_musl_loader_is_locked() {
    let mut target = Target::start_with(&Program::from_name("futex_waiters"), &["loading"]);
    let (report, round) = trace_one_round(&mut target, &["-f", "t_*"]);
    report.assert_counts(&round);
    target.run_round();
    target.finish();
}

#[test]
#[ignore = "extended: needs musl-tools"]
fn library_that_musl_loads_later_is_timed() {
    let mut target = Target::start(&Program::from_name("musl_plugin"));
    let (report, round) = trace_one_round(&mut target, &["-f", "t_*"]);
    report.assert_exact(&round);
    target.finish();
}

#[test]
#[ignore = "extended: needs clang-19 and libunwind-19-dev"]
fn static_programs_unwind_through_llvms_libunwind() {
    assert_builds_timed_exactly(&[(
        "exceptions",
        "clang++-19 -O2 -static -pthread -rtlib=compiler-rt -unwindlib=libunwind",
    )]);
}

/// Rust's standard library for musl may not be installed, so this uses a released program that is built on it. It
/// panics when it cannot print, and LLVM's libunwind must then unwind to the handler that encloses `main`.
#[test]
#[ignore = "extended: needs pip and Debian's python3"]
fn static_rust_program_on_musl_is_timed_from_its_start_and_unwinds() {
    let packages = concat!(env!("CARGO_TARGET_TMPDIR"), "/py-spy");
    if !std::path::Path::new(packages).exists() {
        let install = ["-m", "pip", "install", "--quiet", "--only-binary=:all:", "--target", packages, "py-spy==0.4.4"];
        assert!(Command::new("python3").args(install).status().unwrap().success());
    }
    let directory = tempfile::tempdir().unwrap();
    let mut command = Command::new(ATTACH);
    command.args([
        "-f",
        "*",
        "--dump",
        "out.trace",
        "--",
        &format!("{packages}/bin/py-spy"),
        "record",
        "-o",
        "out.svg",
    ]);
    command.args(["--", "/usr/bin/python3", "-c", "import time; time.sleep(1)"]).current_dir(&directory);
    let output = command.stdout(std::fs::File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(101), "{output:?}");
    let trace = directory.path().join("out.trace");
    assert_eq!(Report::load(&trace).get_timed_calls("py_spy::main"), 1);
    assert_contains_all(
        &attach(["replay", trace.to_str().unwrap(), "-f", "py_spy::main"]),
        &["py_spy::main [unwound]"],
    );
}

/// Each variant, as built by the `go` on the path and by the one that `NEWER_GO` names.
pub fn list_go_programs(name: &str) -> Vec<Program> {
    let newer = std::env::var("NEWER_GO").expect("NEWER_GO names the `go` of a recent release");
    let with_both = |program: Program| {
        let line = program.build_line.replace("go build", &format!("CC=gcc CGO_ENABLED=1 '{newer}' build"));
        [program.clone(), program.with_build_line(&line)]
    };
    Program::list_extended_variants(name).into_iter().flat_map(with_both).collect()
}

#[test]
#[ignore = "extended: needs Go and NEWER_GO"]
fn go_is_timed_across_stack_growth_panics_and_many_goroutines() {
    for program in ["go_routines", "go_control"].into_iter().flat_map(list_go_programs) {
        assert_timed_exactly(&program, &["main.[th]_*"], REATTACH_COUNT);
    }
}

#[test]
#[ignore = "extended: needs Go and NEWER_GO"]
fn go_resumes_in_overwritten_instructions() {
    list_go_programs("go_preempted")
        .iter()
        .for_each(|program| assert_timed_exactly(program, &["main.[th]_*"], RACE_ATTACH_COUNT));
}

#[test]
#[ignore = "extended: needs Go and NEWER_GO"]
fn go_and_c_call_each_other() {
    list_go_programs("go_with_c")
        .iter()
        .for_each(|program| assert_timed_exactly(program, &["main.t_*", "t_*"], REATTACH_COUNT));
}

#[test]
#[ignore = "extended: needs Go and NEWER_GO"]
fn go_survives_with_its_runtime_traced() {
    for program in ["go_routines", "go_with_c"].into_iter().flat_map(|name| list_go_programs(name).into_iter().take(2))
    {
        let mut target = Target::start(&program);
        let (report, round) = trace_one_round(&mut target, &["-f", "*"]);
        report.assert_counts(&round);
        assert!(report.get_timed_calls("runtime.mallocgc") > 0);
        assert!(report.get_calls("main.t_worker") == 0 || report.get_calls("runtime.goexit1") > 0);
        assert_eq!(report.get_timed_calls("runtime.goexit1"), 0);
        // Only the deep recursion of `t_worker` is sure to outgrow a stack.
        assert!(report.get_calls("main.t_worker") == 0 || report.get_calls("runtime.newstack") > 0);
        let (report, _) = trace_one_round(&mut target, &[]);
        assert!(report.get_calls("main.t_grow") > 0);
        target.run_round();
        target.finish();
    }
}

#[test]
#[ignore = "extended: needs Go and NEWER_GO"]
fn go_functions_that_are_not_safe_are_listed_with_the_reason() {
    for program in list_go_programs("go_control") {
        let listing = attach([OsStr::new("list"), program.build().as_os_str(), OsStr::new("--format=json")]);
        let listing: serde_json::Value = serde_json::from_str(&listing).unwrap();
        let reason = |name: &str| {
            let function = listing["functions"].as_array().unwrap().iter().find(|function| function["name"] == name);
            function.unwrap_or_else(|| panic!("{name} is listed"))["reason"].as_str().unwrap_or_default().to_owned()
        };
        assert_eq!(reason("main.t_large"), "");
        assert_contains_all(&reason("runtime.memmove"), &["assembly"]);
        assert_contains_all(&reason("runtime.sigtrampgo"), &["without a goroutine"]);
    }
}

#[test]
#[ignore = "extended: needs Go"]
fn each_goroutine_has_its_own_context_and_sleeps_are_timed() {
    let mut target = Target::start(&Program::from_name("go_routines"));
    let mut recording = Recording::start(target.pid(), &["-f", "main.t_worker"]);
    let round = target.run_round();
    recording.stop();
    let replay = attach([OsStr::new("replay"), recording.trace_path().as_os_str()]);
    let contexts =
        replay.lines().filter(|line| line.ends_with("main.t_worker")).map(|line| line.split_whitespace().nth_back(1));
    assert_eq!(contexts.collect::<BTreeSet<_>>().len() as u64, round.calls["main.t_worker"], "{replay}");
    target.finish();

    let mut target = Target::start(&Program::from_name("go_control"));
    let (report, round) = trace_one_round(&mut target, &["-f", "main.t_short_sleep"]);
    let slept = report.find_function("main.t_short_sleep").and_then(|function| function.total_ns).unwrap();
    assert!(slept as f64 >= 0.99 * round.notes["sleep_ns"] as f64, "{slept} ns");
    target.finish();
}

#[test]
#[ignore = "extended: needs Go"]
fn arguments_of_go_functions_are_refused() {
    let target = Target::start(&Program::from_name("go_routines"));
    let mut recording = Recording::spawn(target.pid(), &["-a", "main.t_grow"]);
    assert_eq!(recording.wait().code(), Some(1));
    assert_contains_all(&recording.read_output(), &["main.t_grow", "Go function"]);
    target.finish();
}

#[test]
#[ignore = "extended: needs Go and NEWER_GO"]
fn go_program_is_traced_from_its_start() {
    for program in ["go_control", "go_with_c"].into_iter().flat_map(list_go_programs) {
        let directory = tempfile::tempdir().unwrap();
        let mut command = Command::new(ATTACH);
        command.args(["-f", "main.main", "-f", "main.t_*", "--dump"]).arg(directory.path().join("out.trace"));
        command.arg("--").arg(program.build());
        let mut target = Target::spawn(command);
        let round = target.run_round();
        target.finish();
        let report = Report::load(&directory.path().join("out.trace"));
        assert_eq!(report.get_timed_calls("main.main"), 1, "{program:?}");
        for (name, &calls) in round.calls.iter().filter(|(name, _)| name.starts_with("main.")) {
            assert_eq!(report.get_timed_calls(name), calls, "{name} of {program:?}");
        }
    }
}

#[test]
#[ignore = "extended: needs Go"]
fn go_survives_a_killed_tracer_and_is_restored() {
    let mut target = Target::start(&Program::from_name("go_preempted"));
    let before = CodeSnapshot::capture(target.pid());
    let recording = Recording::start(target.pid(), &["-f", "main.[th]_*"]);
    let server = recording.find_server().unwrap();
    // Both are stopped first, so that neither restores the target when the other dies.
    for signal in [Signal::SIGSTOP, Signal::SIGKILL] {
        for process in [recording.pid(), server] {
            send_signal(process, signal);
        }
    }
    wait_until("the server has ended", || has_exited(server));
    target.run_round();
    attach(["restore", "-p", &target.id()]);
    before.assert_restored(&target);
    target.run_round();
    target.finish();
}

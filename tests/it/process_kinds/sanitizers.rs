//! Programs that are built with a sanitizer. Each fails at its exit if the sanitizer has reported anything.

use super::*;

fn create_variant(compiler: &str, sanitizer: &str) -> Program {
    Program::from_name("sanitized")
        .with_build_line(&format!("{compiler} -g -pthread -fsanitize={sanitizer} -o $OUT $SRC"))
}

#[track_caller]
fn assert_timed_after_attach(program: &Program, modes: &[&str]) {
    for mode in modes {
        let mut target = Target::start_with(program, &[mode]);
        let (report, round) = trace_one_round(&mut target, &["-f", "t_*"]);
        report.assert_exact(&round);
        assert_timed_exactly(&report, "t_work", round.calls["t_work"]);
        target.finish();
    }
}

#[test]
fn programs_with_gcc_sanitizers_are_timed() {
    assert_timed_after_attach(&create_variant("gcc -O2", "address"), &["idle"]);
    assert_timed_after_attach(&create_variant("gcc -O2", "undefined"), &["idle"]);
    assert_timed_after_attach(&create_variant("gcc -O2", "leak"), &["busy"]);
    assert_timed_after_attach(&create_variant("gcc -O2", "thread"), &["idle", "busy"]);
}

#[test]
#[ignore = "extended: needs clang"]
fn programs_with_clang_sanitizers_are_timed() {
    for (sanitizer, mode) in [("address", "idle"), ("memory", "idle"), ("thread", "busy")] {
        assert_timed_after_attach(&create_variant("clang-19 -O2", sanitizer), &[mode]);
    }
}

#[test]
fn initializers_that_follow_the_sanitizers_own_are_timed() {
    for sanitizer in ["address", "thread"] {
        let program = Program::from_name("early_initializers").with_build_line(&format!(
            "gcc -O2 -fsanitize={sanitizer} -shared -fPIC -DLIBRARY -Wl,-init=t_legacy_init -o $OUT.so $SRC && \
             gcc -O2 -fsanitize={sanitizer} -o $OUT $SRC $OUT.so"
        ));
        initializers::assert_initializers_are_timed(&trace_to_end(&["-f", "t_*"], &[build_path(&program)]), 1);
    }
}

#[test]
fn race_report_shows_the_true_callers_of_timed_functions() {
    for compiler in ["gcc -O0", "gcc -O2 -fno-plt"] {
        let mut target = Target::start_with(&create_variant(compiler, "thread"), &["race"]);
        let mut recording = Recording::start(target.pid(), &["-f", "t_*"]);
        target.begin_round();
        assert_contains_all(&target.wait_for_line("    #0"), &["t_write"]);
        assert_contains_all(&target.read_line(), &["#1 t_caller"]);
        assert_contains_all(&target.read_line(), &["#2 run_round"]);
        target.wait_for_line("done");
        recording.stop();
        assert_timed_exactly(&recording.load_report(), "t_write", 2);
    }
}

#[test]
fn recorded_pointers_hide_no_leak() {
    let mut target = Target::start_with(&create_variant("gcc -O2", "leak"), &["leak"]);
    let _recording = Recording::start(target.pid(), &["-a", "t_leaf: arg1"]);
    let leak_count = target.run_round().calls["t_work"];
    target.close_input();
    // "Direct leak of N byte(s) in M object(s)". A stale word on the stack may refer to the last block.
    let reported_count: u64 = target.wait_for_line("Direct leak").split(' ').nth(6).unwrap().parse().unwrap();
    assert!((leak_count - 1..=leak_count).contains(&reported_count), "{reported_count} of {leak_count}");
}

/// The check needs ptrace itself, and fails if `attach` holds a thread.
#[test]
fn leak_check_succeeds_beside_the_ptrace_sampler() {
    for sanitizer in ["leak", "address"] {
        let mut target = Target::start_with(&create_variant("gcc -O2", sanitizer), &["busy"]);
        let mut recording = Recording::start(target.pid(), &["-f", "t_*", "--sampler=ptrace", "--sample-rate=5000"]);
        target.run_round();
        target.finish();
        recording.wait_for_success();
    }
}

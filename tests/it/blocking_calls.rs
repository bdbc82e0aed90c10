//! No thread that is blocked in a system call notices `attach`. The programs check each call's result and timing.

use crate::sampling::get_default_sampler;
use crate::support::*;
use serde_json::Value;
use std::collections::BTreeMap;

const SELECTION: [&str; 2] = ["-f", "[th]_*"];
const PTRACE_SAMPLER: [&str; 2] = ["--sampler=ptrace", "--sample-rate=499"];
const SNAPSHOT_COUNT: usize = 5;

/// The calls are blocked across an attach and a detach, then end while they are traced, and then end after a detach.
pub fn assert_calls_are_undisturbed(program: &Program, arguments: &[&str]) {
    let mut target = Target::start_with(program, arguments);
    Recording::start(target.pid(), &SELECTION).stop();
    let (report, round) = trace_one_round(&mut target, &SELECTION);
    report.assert_exact(&round);
    target.finish();
}

/// For `waking_sleepers`. Only the counts are compared: of so many threads, some may get no buffer for a call.
pub fn assert_woken_threads_are_counted(program: &Program) {
    let mut target = Target::start(program);
    for _ in 0..RACE_ATTACH_COUNT {
        let (report, round) = trace_one_round(&mut target, &SELECTION);
        report.assert_counts(&round);
    }
    target.run_round();
    target.finish();
}

/// Traces a round beside a hot thread, of which `expected_sampler` must take samples.
fn assert_sampling_is_unnoticed(name: &str, arguments: &[&str], options: &[&str], expected_sampler: &str) {
    let mut target = Target::start_with(&Program::from_name(name), &[&["hot"], arguments].concat());
    let before = CodeSnapshot::capture(target.pid());
    let mut recording = Recording::start(target.pid(), options);
    target.run_round();
    recording.stop();
    before.assert_restored(&target);
    target.finish();
    let json = attach(["report", recording.trace_path().to_str().unwrap(), "--format=json"]);
    let report: Value = serde_json::from_str(&json).unwrap();
    assert_eq!(report["sampler"], expected_sampler);
    let hot_function = report["functions"].as_array().unwrap().iter().find(|function| function["name"] == "h_compute");
    assert!(hot_function.is_some_and(|function| function["cpu_self_ns"].as_u64() > Some(0)), "{hot_function:?}");
}

fn assert_snapshots_are_unnoticed(name: &str, arguments: &[&str]) {
    let target = Target::start_with(&Program::from_name(name), arguments);
    for _ in 0..SNAPSHOT_COUNT {
        let stacks = attach(["stacks", "-p", &target.id(), "--no-lines"]);
        assert_contains_all(&stacks, &["h_epoll_wait", "h_read_vtime", "h_close_lingering"]);
    }
    target.finish();
}

/// A round runs with the abandoned patches in place, and `attach restore` then removes them.
fn assert_restore_is_unnoticed(name: &str) {
    let mut target = Target::start(&Program::from_name(name));
    let before = CodeSnapshot::capture(target.pid());
    Recording::start(target.pid(), &SELECTION).kill_controller_and_server();
    assert!(before.find_first_change(target.pid()).is_some(), "the patches should still be there");
    target.run_round();
    attach(["restore", "-p", &target.id()]);
    before.assert_restored(&target);
    target.finish();
}

#[test]
fn selected_functions_leave_calls_undisturbed() {
    for program in Program::list_variants("blocking_calls") {
        assert_calls_are_undisturbed(&program, &[]);
    }
}

#[test]
fn default_mode_leaves_calls_undisturbed() {
    assert_sampling_is_unnoticed("blocking_calls", &[], &[], get_default_sampler());
}

#[test]
fn default_mode_with_the_ptrace_sampler_leaves_calls_undisturbed() {
    assert_sampling_is_unnoticed("blocking_calls", &[], &PTRACE_SAMPLER, "ptrace");
}

#[test]
fn sampling_only_leaves_calls_undisturbed() {
    assert_sampling_is_unnoticed("blocking_calls", &[], &["--sample-only"], get_default_sampler());
}

#[test]
fn sampling_only_with_ptrace_leaves_calls_undisturbed() {
    assert_sampling_is_unnoticed("blocking_calls", &[], &[&["--sample-only"], &PTRACE_SAMPLER[..]].concat(), "ptrace");
}

#[test]
fn stacks_leaves_calls_undisturbed() {
    assert_snapshots_are_unnoticed("blocking_calls", &[]);
}

#[test]
fn restore_after_both_processes_are_killed_leaves_calls_undisturbed() {
    assert_restore_is_unnoticed("blocking_calls");
}

#[test]
fn patching_does_not_shorten_running_transfers() {
    assert_calls_are_undisturbed(&Program::from_name("blocking_calls"), &["transfers"]);
}

#[test]
fn ptrace_sampler_does_not_shorten_running_transfers() {
    let options = [&["--sample-only"], &PTRACE_SAMPLER[..]].concat();
    assert_sampling_is_unnoticed("blocking_calls", &["transfers"], &options, "ptrace");
}

#[test]
fn stacks_does_not_shorten_running_transfers() {
    assert_snapshots_are_unnoticed("blocking_calls", &["transfers"]);
}

#[test]
#[ignore = "extended: needs io_uring, user namespaces and access to /dev/fuse"]
fn io_uring_and_fuse_calls_are_undisturbed() {
    let name = "blocking_calls_extended";
    assert_calls_are_undisturbed(&Program::from_name(name), &[]);
    assert_sampling_is_unnoticed(name, &[], &[], get_default_sampler());
    assert_sampling_is_unnoticed(name, &[], &PTRACE_SAMPLER, "ptrace");
    assert_snapshots_are_unnoticed(name, &[]);
    assert_restore_is_unnoticed(name);
}

#[test]
#[ignore = "extended: needs musl-tools"]
fn musl_calls_are_undisturbed() {
    for program in Program::list_extended_variants("blocking_calls") {
        assert_calls_are_undisturbed(&program, &[]);
    }
    for program in Program::list_extended_variants("waking_sleepers") {
        assert_woken_threads_are_counted(&program);
    }
}

#[test]
fn threads_that_wake_during_patching_compute_correct_results() {
    for program in Program::list_variants("waking_sleepers") {
        assert_woken_threads_are_counted(&program);
    }
}

#[test]
fn threads_that_wake_constantly_survive_random_terminations() {
    run_soak_test(1, 12, &["waking_sleepers"], |cycle| eprintln!("{cycle}"));
}

fn read_idle_thread_switch_counts(target: &Target) -> BTreeMap<u32, String> {
    let threads = target.list_threads().into_iter();
    let idle_threads = threads.filter(|&thread| read_status_field(thread, "Name").is_some_and(|name| name == "idle"));
    idle_threads.map(|thread| (thread, read_status_field(thread, "voluntary_ctxt_switches").unwrap())).collect()
}

#[test]
fn idle_threads_are_never_woken() {
    const IDLE_THREAD_COUNT: usize = 500;
    const MAX_REMOTE_CALL_THREADS: usize = 4;
    for wait_kind in ["futex", "recv"] {
        let arguments = [&IDLE_THREAD_COUNT.to_string(), wait_kind];
        let mut target = Target::start_with(&Program::from_name("idle_threads"), &arguments);
        for options in [&SELECTION[..], &[]] {
            let before = read_idle_thread_switch_counts(&target);
            assert_eq!(before.len(), IDLE_THREAD_COUNT);
            let (report, _) = trace_one_round(&mut target, options);
            assert!(report.get_calls("t_outer") > 0, "nothing was patched with {options:?}");
            let after = read_idle_thread_switch_counts(&target);
            let woken_count = before.iter().filter(|&(thread, count)| after[thread] != *count).count();
            assert!(woken_count <= MAX_REMOTE_CALL_THREADS, "{options:?} woke {woken_count} threads in {wait_kind}");
        }
        target.finish();
    }
}

#[test]
fn short_recording_has_the_running_calls_of_every_idle_thread() {
    const IDLE_THREAD_COUNT: usize = 500;
    let target = Target::start_with(&Program::from_name("idle_threads"), &[&IDLE_THREAD_COUNT.to_string(), "recv"]);
    let mut recording = Recording::start(target.pid(), &SELECTION);
    recording.stop();
    target.finish();
    let json = attach(["report", recording.trace_path().to_str().unwrap(), "--format=json"]);
    let report: Value = serde_json::from_str(&json).unwrap();
    let is_idle = |thread: &&Value| thread["name"] == "idle" && thread["running"][0]["name"] == "sleep_forever";
    assert_eq!(report["threads"].as_array().unwrap().iter().filter(is_idle).count(), IDLE_THREAD_COUNT);
}

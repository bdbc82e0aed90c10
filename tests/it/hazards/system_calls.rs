//! A program's only thread is blocked: it must see no EINTR, no early return and no short transfer.

use crate::support::*;
use attach_injector::process::Pid;
use attach_injector::process::tracee::Tracee;
use serde_json::Value;

const TRANSFERS_THAT_NEVER_SLEEP: [&str; 4] = ["read_zeroes", "preadv2_zeroes", "getrandom", "copy_file_range"];

macro_rules! define_system_call_tests {
    ($mode:literal: $($call:ident)*) => {$(
        #[test]
        fn $call() {
            let arguments = [stringify!($call), $mode];
            assert_traced_exactly(&Program::from_name("single_blocked_thread"), &arguments, REATTACH_COUNT);
        }
    )*};
}

// These are restartable or running, so the attach needs no wake-up.
define_system_call_tests!("": epoll_pwait poll ppoll select pselect sigsuspend futex nanosleep);
define_system_call_tests!("": read_zeroes preadv2_zeroes getrandom copy_file_range);
// These are stopped as they begin to wait, and their timeouts start again.
define_system_call_tests!("waking": epoll_wait recv io_getevents sigtimedwait ppoll_read_only_timeout);
// These have transferred part of their data by then.
define_system_call_tests!("waking": write writev pwritev2 send recv_waitall recvmsg_waitall sendfile splice);
define_system_call_tests!("waking": sendmmsg recvmmsg two_events);

#[test]
#[ignore = "extended: needs io_uring"]
fn io_uring_enter_waits_after_it_has_submitted() {
    assert_traced_exactly(&Program::from_name("single_blocked_thread"), &["io_uring", "waking"], REATTACH_COUNT);
}

#[test]
#[ignore = "extended: needs io_uring"]
fn io_uring_enter_that_only_waits_needs_no_wake_up() {
    assert_traced_exactly(&Program::from_name("single_blocked_thread"), &["io_uring_wait"], REATTACH_COUNT);
}

fn start_blocked_thread(arguments: &[&str]) -> Target {
    Target::start_with(&Program::from_name("single_blocked_thread"), arguments)
}

fn read_switch_count(target: &Target) -> Option<String> {
    read_status_field(target.pid(), "voluntary_ctxt_switches")
}

#[track_caller]
fn wait_for_sleep_note(recording: &mut Recording, target: &Target, system_call: &str) {
    let note = recording.wait_for_line(&format!("attach: process {} is traced only once it wakes", target.pid()));
    assert_contains_all(&note, &[&format!("thread {} sleeps in {system_call},", target.pid())]);
}

fn count_sampler_stops(recording: &Recording) -> u64 {
    let report = attach(["report", recording.trace_path().to_str().unwrap(), "--format=json"]);
    serde_json::from_str::<Value>(&report).unwrap()["stops"]["count"].as_u64().unwrap()
}

#[test]
fn sleeping_process_is_traced_once_it_wakes() {
    for (kind, system_call) in [("epoll_wait", "epoll_wait"), ("write", "write"), ("low_water_mark", "read")] {
        let mut target = start_blocked_thread(&[kind, "waking_after_round"]);
        let switch_count = read_switch_count(&target);
        let mut recording = Recording::spawn(target.pid(), &["-f", "t_*"]);
        wait_for_sleep_note(&mut recording, &target, system_call);
        assert_eq!(read_switch_count(&target), switch_count);
        let first_round = target.run_round();
        recording.wait_until_tracing();
        let round = target.run_round();
        recording.stop();
        // The probes go live before, during or after the round that wakes it.
        let min_calls = round.calls["t_outer"];
        let calls = recording.load_report().get_calls("t_outer");
        assert!((min_calls..=min_calls + first_round.calls["t_outer"]).contains(&calls), "{calls} calls");
        target.finish();
    }
}

#[test]
fn wait_for_a_sleeping_process_ends_at_a_signal_or_the_duration() {
    let mut target = start_blocked_thread(&["epoll_wait"]);
    let switch_count = read_switch_count(&target);
    for selection in [&[][..], &["-f", "t_*"], &["-f", "t_*", "--sample-rate=off"], &["--sampler=ptrace"]] {
        for duration in [&[][..], &["-d", "100ms"]] {
            let mut recording = Recording::spawn(target.pid(), &[selection, duration].concat());
            wait_for_sleep_note(&mut recording, &target, "epoll_wait");
            if duration.is_empty() {
                recording.signal(Signal::SIGINT);
            }
            recording.wait_for_success();
            assert!(!recording.read_output().contains("attach: tracing "));
            assert_eq!(recording.load_report().get_calls("t_outer"), 0);
        }
    }
    assert_eq!(read_switch_count(&target), switch_count);
    target.run_round();
    target.finish();
}

#[test]
fn wait_for_a_sleeping_process_ends_when_it_is_killed() {
    let target = start_blocked_thread(&["epoll_wait"]);
    let mut recording = Recording::spawn(target.pid(), &["-f", "t_*"]);
    wait_for_sleep_note(&mut recording, &target, "epoll_wait");
    target.signal(Signal::SIGKILL);
    recording.wait_for_success();
}

#[test]
fn sleeping_process_does_not_delay_the_tracing_of_another() {
    let sleeper = start_blocked_thread(&["epoll_wait"]);
    let mut target = Target::start(&Program::from_name("plain"));
    let switch_count = read_switch_count(&sleeper);
    let mut recording = Recording::spawn(sleeper.pid(), &["-p", &target.id(), "-f", "t_*"]);
    wait_for_sleep_note(&mut recording, &sleeper, "epoll_wait");
    let round = target.run_round();
    recording.stop();
    recording.load_report().assert_counts(&round);
    assert_eq!(read_switch_count(&sleeper), switch_count);
    target.finish();
    sleeper.finish();
}

#[test]
fn sleeping_child_is_followed_once_it_wakes() {
    let program = Program::from_name("single_blocked_thread").create_command();
    let mut shell = std::process::Command::new("sh");
    shell.args(["-c", "\"$0\" epoll_wait waking_after_round; exit $?"]).arg(program.get_program());
    let mut target = Target::spawn(shell);
    let child = find_first_child(target.pid()).unwrap();
    let read_child_switch_count = || read_status_field(child, "voluntary_ctxt_switches");
    let (switch_count, code) = (read_child_switch_count(), CodeSnapshot::capture(child));
    let mut recording = Recording::start(target.pid(), &["--follow", "-f", "t_*"]);
    assert_eq!(read_child_switch_count(), switch_count);
    wait_until("the trace has calls of the child", || {
        target.run_round();
        let report = run_attach(["report", recording.trace_path().to_str().unwrap(), "--format=json"]);
        serde_json::from_slice::<Report>(&report.stdout).is_ok_and(|report| report.get_calls("t_outer") > 0)
    });
    recording.stop();
    assert_eq!(code.find_first_change(child), None);
    target.finish();
}

#[test]
fn stacks_completes_running_transfers_without_the_agent() {
    for kind in TRANSFERS_THAT_NEVER_SLEEP {
        let mut target = start_blocked_thread(&[kind]);
        for _ in 0..RACE_ATTACH_COUNT {
            assert_contains_all(&attach(["stacks", "-p", &target.id(), "--no-lines"]), &[" main "]);
        }
        target.run_round();
        target.finish();
    }
}

#[test]
fn ptrace_sampler_completes_running_transfers_without_the_agent() {
    for kind in TRANSFERS_THAT_NEVER_SLEEP {
        let mut target = start_blocked_thread(&[kind]);
        let mut recording = Recording::start(target.pid(), &["--sample-only", "--sampler=ptrace", "--sample-rate=999"]);
        let count_switches = || read_switch_count(&target).unwrap().parse::<u64>().unwrap();
        let min_switch_count = count_switches() + 20;
        wait_until("the thread has been stopped 20 times", || count_switches() >= min_switch_count);
        recording.stop();
        assert!(count_sampler_stops(&recording) > 0);
        target.run_round();
        target.finish();
    }
}

#[test]
fn ptrace_sampler_avoids_a_thread_whose_calls_cannot_be_completed() {
    const ROUND_COUNT: usize = 20;
    let mut target = start_blocked_thread(&["low_water_mark"]);
    let mut recording = Recording::start(target.pid(), &["--sample-only", "--sampler=ptrace", "--sample-rate=499"]);
    for _ in 0..ROUND_COUNT {
        target.run_round();
    }
    recording.stop();
    assert_eq!(count_sampler_stops(&recording), 0);
    target.finish();
}

#[test]
fn write_completes_in_a_thread_that_cannot_be_unwound() {
    let program = Program::from_name("single_blocked_thread")
        .with_build_line("gcc -O2 -fno-asynchronous-unwind-tables -o $OUT $SRC");
    let mut target = Target::start_with(&program, &["write", "waking"]);
    let (report, round) = trace_one_round(&mut target, &["-f", "t_*"]);
    report.assert_counts(&round);
    target.finish();
}

#[test]
fn signal_or_cancellation_ends_a_resumed_transfer() {
    attach_injector::inject::register_transfer_code_locator();
    let signalled = ["write", "writev", "send", "sendfile", "recv"].map(|kind| vec![kind]);
    for arguments in signalled.into_iter().chain([vec!["write", "cancel"], vec!["recv", "cancel"]]) {
        for has_agent in [false, true] {
            let mut target = Target::start_with(&Program::from_name("interrupted_transfer"), &arguments);
            if has_agent {
                Recording::start(target.pid(), &["-f", "t_*"]).stop();
            }
            // `attach` makes such a stop only in a race, as a running thread falls asleep.
            let thread = target.list_threads()[1];
            for _ in 0..REATTACH_COUNT {
                wait_until("the thread sleeps", || read_status_field(thread, "State").unwrap().starts_with('S'));
                drop(Tracee::stop(Pid::from_raw(thread as i32), HANG_TIMEOUT).unwrap());
            }
            target.run_round();
            target.finish();
        }
    }
}

//! Tracing leaks no resource in the target, its mappings are private, and the controller does not trust shared memory.

use crate::support::*;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

fn read_proc_file(target: &Target, name: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{name}", target.pid())).unwrap()
}

fn capture_process_state(target: &Target) -> Vec<String> {
    let descriptors = fs::read_dir(format!("/proc/{}/fd", target.pid())).unwrap().map(|entry| entry.unwrap().path());
    let mut state: Vec<_> = descriptors.map(|link| format!("{link:?} {:?}", link.read_link())).collect();
    for thread in target.list_threads() {
        let fields = ["SigBlk", "SigIgn", "SigCgt", "SigPnd", "ShdPnd", "Seccomp", "NoNewPrivs", "Cpus_allowed"];
        state.extend(fields.map(|field| format!("{thread} {field} {:?}", read_status_field(thread, field))));
    }
    state.push(read_proc_file(target, "limits"));
    state
}

#[test]
fn descriptors_threads_and_signal_state_are_unchanged() {
    let mut target = Target::start(&Program::from_name("thread_state"));
    let before = capture_process_state(&target);
    let mut recording = Recording::start(target.pid(), &["-f", "t_*"]);
    assert_eq!(capture_process_state(&target), before, "while tracing");
    target.run_round();
    recording.stop();
    assert_eq!(capture_process_state(&target), before);
    target.finish();
}

#[test]
fn buffer_memory_is_released() {
    let mut target = Target::start(&Program::from_name("callrate"));
    // File pages are excluded, because comparing the code faults them all in.
    let get_resident_kib = |pid| read_status_kib(pid, "RssAnon") + read_status_kib(pid, "RssShmem");
    let before = get_resident_kib(target.pid());
    trace_one_round(&mut target, &["-f", "t_*"]);
    let after = get_resident_kib(target.pid());
    assert!(after < before + 1024, "{before} KiB became {after}");
    target.finish();
}

fn assert_no_growth(cycles: usize) {
    let mut target = Target::start(&Program::from_name("plain"));
    let mut size_after = |cycles| {
        for _ in 0..cycles {
            let mut recording = Recording::start(target.pid(), &["-f", "t_*"]);
            target.run_round();
            recording.stop();
        }
        (
            read_status_kib(target.pid(), "VmSize"),
            read_status_kib(target.pid(), "VmRSS"),
            read_proc_file(&target, "maps").lines().count(),
        )
    };
    let first = size_after(1);
    let last = size_after(cycles);
    assert!(last.0 < first.0 + 1000 && last.1 < first.1 + 1000 && last.2 == first.2, "{first:?} became {last:?}");
    target.finish();
}

#[test]
fn reattaching_adds_no_mappings() {
    assert_no_growth(20);
}

#[test]
#[ignore = "extended: needs several minutes"]
fn target_grows_by_less_than_a_megabyte_in_1000_cycles() {
    assert_no_growth(1000);
}

#[test]
fn injected_mappings_are_anonymous_and_never_writable_and_executable() {
    let target = Target::start(&Program::from_name("plain"));
    let before = read_proc_file(&target, "maps");
    let mut recording = Recording::start(target.pid(), &["-f", "t_*"]);
    let during = read_proc_file(&target, "maps");
    let added: Vec<_> = during.lines().filter(|line| !before.contains(line)).collect();
    assert!(!added.is_empty());
    for line in added {
        let permissions = line.split(' ').nth(1).unwrap();
        assert!(!permissions.contains("wx") && !permissions.contains("xs"), "{line}");
        assert!(!permissions.contains('s') || line.contains("/memfd:") || line.contains("/dev/zero"), "{line}");
    }
    recording.stop();
    assert_eq!(fs::metadata(recording.trace_path()).unwrap().permissions().mode() & 0o777, 0o600);
    target.finish();
}

#[test]
fn corrupt_shared_memory_does_not_crash_the_tracer_or_prevent_restoring() {
    for seed in 1..=5 {
        let mut target = Target::start_with(&Program::from_name("corrupt_shared_memory"), &[&seed.to_string()]);
        let before = CodeSnapshot::capture(target.pid());
        let mut recording = Recording::start(target.pid(), &["-f", "t_*"]);
        assert!(target.run_round().notes["corrupted_words"] > 0);
        recording.signal(Signal::SIGINT);
        assert!(recording.wait().code().is_some_and(|code| code <= 1), "{}", recording.read_output());
        before.assert_restored(&target);
        assert!(recording.load_report().find_function("t_leaf").is_some(), "the trace opens");
        target.finish();
    }
}

/// Runs `check_attach` on a target that locks all its future mappings, and checks that none of ours stays resident.
fn assert_no_memory_stays_locked(mut target: Target, check_attach: impl FnOnce(&mut Target)) {
    let before = read_status_kib(target.pid(), "VmRSS");
    check_attach(&mut target);
    let after = read_status_kib(target.pid(), "VmRSS");
    assert!(after < before + 4096, "{before} KiB became {after}");
    target.finish();
}

#[test]
fn target_at_its_locked_memory_limit_is_rejected() {
    let mut command = create_command_without(Capability::IpcLock, "prlimit");
    command.arg("--memlock=65536").arg(Program::from_name("locked_memory").build());
    assert_no_memory_stays_locked(Target::spawn(command), |target| {
        assert_attach_fails(target, Command::new(ATTACH), &["-f", "t_*"], &["memory", "prlimit"]);
    });
}

#[test]
#[ignore = "extended: needs root"]
fn target_that_may_lock_any_memory_is_traced_and_keeps_no_buffers() {
    assert_no_memory_stays_locked(Target::start(&Program::from_name("locked_memory")), |target| {
        assert_attach_succeeds(target, Command::new(ATTACH), &["-f", "t_*"]);
    });
}

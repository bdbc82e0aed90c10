//! Resource limits and full disks: tracing works where it can, and otherwise the message names the limit.

use crate::support::*;
use std::fs;
use std::process::Command;

#[test]
fn soft_file_size_limit_does_not_prevent_tracing() {
    let shell = Shell::default();
    shell.run("ulimit -S -f 1000; $ATTACH -f t_work --dump out.trace -- $PROGRAM 100", 0);
    assert_eq!(Report::load(&shell.get_path("out.trace")).get_calls("t_work"), 100);
}

/// Runs `attach` under a hard limit of `block_count` blocks of 512 bytes, which it may not raise.
fn create_limited_command(block_count: u32) -> Command {
    let mut command = create_command_without(Capability::SysResource, "sh");
    command.args(["-c", &format!("ulimit -f {block_count}; exec \"$0\" \"$@\""), ATTACH]);
    command
}

#[test]
fn hard_file_size_limit_of_attach_alone_does_not_prevent_tracing() {
    let mut target = Target::start(&Program::from_name("plain"));
    let mut recording = Recording::spawn_command(create_limited_command(1000), target.pid(), &["-f", "t_*"]);
    recording.wait_until_tracing();
    let round = target.run_round();
    recording.stop();
    recording.load_report().assert_exact(&round);
    target.finish();
}

#[test]
fn hard_file_size_limit_of_both_processes_is_named() {
    let mut command = create_limited_command(1000);
    command
        .args(["-f", "t_work", "--dump", "/dev/null", "--"])
        .arg(Program::from_name("prints_and_calls").build())
        .arg("1");
    let mut controller = Child::spawn(command);
    assert_eq!(controller.wait().code(), Some(1));
    assert_contains_all(&controller.read_output(), &["`ulimit -f`", "500 KiB", "--sample-only"]);
}

#[test]
fn output_beyond_the_file_size_limit_names_it() {
    let shell = Shell::default();
    for command in [
        "$ATTACH export $TRACE -o out.chrome.json",
        "$ATTACH export $TRACE -o out.firefox.json",
        "$ATTACH report $TRACE --tree > redirected",
        "cat $TRACE | $ATTACH report -",
        "$ATTACH -f t_work --dump out.trace -- $PROGRAM 100000",
    ] {
        assert_contains_all(&shell.run(&format!("ulimit -S -f 1; {command}"), 1), &["`ulimit -f`", "512 B"]);
    }
    assert_eq!(fs::read_dir(shell.get_directory()).unwrap().count(), 2, "a temporary file was left");
}

#[test]
fn full_disk_is_named_with_the_output() {
    let shell = Shell::default();
    for (command, output) in [
        ("report $TRACE > /dev/full", "standard output"),
        ("report $TRACE --format csv > /dev/full", "standard output"),
        ("replay $TRACE > /dev/full", "standard output"),
        ("manual > /dev/full", "standard output"),
        ("export $TRACE --format pprof -o /dev/full", "/dev/full"),
        ("diff $TRACE $TRACE -o /dev/full", "/dev/full"),
        ("-f t_work --dump /dev/full -- $PROGRAM 1", "/dev/full"),
    ] {
        assert_contains_all(&shell.run(&format!("$ATTACH {command}"), 1), &[output, "the file system is full"]);
    }
}

#[test]
fn descriptor_limit_is_named() {
    for limit in [6, 9, 12] {
        let script = format!("ulimit -n {limit}; exec $ATTACH -f t_work --dump /dev/null -- $PROGRAM 1");
        let output = Shell::default().run(&script, 1);
        assert_contains_all(&output, &[&format!("`ulimit -n` (now {limit})")]);
        assert_eq!(output.lines().count(), 1, "{output}");
    }
}

#[test]
fn failure_to_start_a_thread_names_the_limits() {
    // The limit on threads does not apply to root, so the stack is made too large instead.
    let script = "ulimit -v 2000000; RUST_MIN_STACK=4000000000 exec $ATTACH -f t_work --dump /dev/null -- $PROGRAM 1";
    let output = Shell::default().run(script, 1);
    assert_contains_all(&output, &["cannot start another thread", "`ulimit -u`", "`ulimit -v`"]);
    assert!(!output.contains("panicked"), "{output}");
}

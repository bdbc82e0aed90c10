//! Inputs and outputs that are pipes, FIFOs, inherited descriptors or compressed, and the owners of new files.

use crate::support::*;
use std::fs::{self, File, Permissions};
use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::Command;

const RECORD: &str = "$ATTACH -f t_work --dump";
const EXPORT: &str = "$ATTACH export $TRACE --format folded -o";

fn get_mode(shell: &Shell, name: &str) -> u32 {
    shell.get_path(name).metadata().unwrap().mode() & 0o777
}

#[test]
fn export_and_diff_append_to_an_inherited_descriptor() {
    let shell = Shell::default();
    shell.run("ln -s /dev/stdout link", 0);
    for command in [EXPORT, "$ATTACH diff $TRACE $TRACE -o"] {
        shell.run(&format!("{command} plain"), 0);
        let expected = format!("before\n{}after\n", fs::read_to_string(shell.get_path("plain")).unwrap());
        for output in ["-", "/dev/stdout", "/dev/fd/3 3>&1", "/proc/self/fd/1", "link"] {
            shell.run(&format!("echo before > log; {{ {command} {output}; echo after; }} >> log"), 0);
            assert_eq!(fs::read_to_string(shell.get_path("log")).unwrap(), expected, "{command} {output}");
        }
        shell.run(&format!("{{ echo before; {command} /dev/stdout; echo after; }} > log"), 0);
        assert_eq!(fs::read_to_string(shell.get_path("log")).unwrap(), expected, "{command}");
        shell.run(&format!("echo before > log; exec 3>> log; {command} /proc/$$/fd/3; echo after >&3"), 0);
        assert_eq!(fs::read_to_string(shell.get_path("log")).unwrap(), expected, "{command}");
    }
}

#[test]
fn unusable_descriptor_is_rejected() {
    let shell = Shell::default();
    assert_contains_all(&shell.run(&format!("{EXPORT} /dev/fd/9"), 1), &["descriptor 9 is not open"]);
    assert_contains_all(&shell.run(&format!("echo text > in; {EXPORT} /dev/stdin < in"), 1), &["not open for writing"]);
    let onto_input = "cp $TRACE copy; $ATTACH export copy --format folded -o - >> copy";
    assert_contains_all(&shell.run(onto_input, 1), &["one of the inputs"]);
    assert_eq!(fs::read_to_string(shell.get_path("in")).unwrap(), "text\n");
}

#[test]
fn export_waits_for_a_non_blocking_socket() {
    let arguments = ["export", Shell::TRACE, "--format=chrome", "-o", "/dev/stdout"];
    let (mut reader, mut writer) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    let filler_bytes: usize = std::iter::from_fn(|| writer.write(&[b' '; 4096]).ok()).sum();
    let mut child = Command::new(ATTACH).args(arguments).stdout(OwnedFd::from(writer)).spawn().unwrap();
    let expected = attach(arguments);
    let mut received = String::new();
    reader.read_to_string(&mut received).unwrap();
    assert!(child.wait().unwrap().success());
    assert!(received[filler_bytes..] == expected);
}

#[test]
fn dump_appends_to_a_log_and_keeps_the_commands_output_out_of_the_trace() {
    let shell = Shell::default();
    let output =
        shell.run(&format!("echo before > log; chmod 644 log; {RECORD} /dev/stdout -- $PROGRAM 100 >> log"), 0);
    assert!(output.contains("output of the command") && !output.contains("attach report"), "{output}");
    let log = fs::read(shell.get_path("log")).unwrap();
    fs::write(shell.get_path("out.trace"), log.strip_prefix(b"before\n").unwrap()).unwrap();
    assert_eq!(Report::load(&shell.get_path("out.trace")).get_calls("t_work"), 100);
    assert_eq!(get_mode(&shell, "log"), 0o644);

    shell.run(&format!("{RECORD} /dev/stdout -- $PROGRAM 1 > new.trace"), 0);
    assert_eq!(get_mode(&shell, "new.trace"), 0o600);
}

#[test]
fn dump_can_be_piped_into_report() {
    let script = format!("{RECORD} /dev/stdout -- $PROGRAM 100000 2> /dev/null | $ATTACH report - --format json");
    let report: Report = serde_json::from_str(&Shell::default().run(&script, 0)).unwrap();
    assert_eq!(report.get_calls("t_work"), 100_000);
}

#[test]
fn every_reading_command_takes_a_pipe() {
    let shell = Shell::default();
    for command in [
        "report FILE",
        "report FILE FILE",
        "report FILE --slowest --verify",
        "replay FILE -t 1ms",
        "diff FILE $TRACE",
        "export FILE --format pprof -o - | cksum",
        "export FILE --format perfetto -o - | cksum",
        "export FILE --format folded -o -",
    ] {
        let expected = shell.run(&format!("$ATTACH {}", command.replace("FILE", "$TRACE")), 0);
        let piped = shell.run(&format!("cat $TRACE | $ATTACH {}", command.replace("FILE", "/dev/stdin")), 0);
        assert_eq!(piped, expected, "{command}");
    }
    let expected = shell.run("$ATTACH report $TRACE", 0);
    for script in ["$ATTACH report - < $TRACE", "mkfifo fifo; cat $TRACE > fifo & $ATTACH report fifo"] {
        assert_eq!(shell.run(script, 0), expected, "{script}");
    }
}

#[test]
fn pipe_without_a_trace_is_rejected_at_once() {
    let shell = Shell::default();
    assert_contains_all(&shell.run("$ATTACH report /dev/zero", 1), &["not a trace"]);
    assert_contains_all(&shell.run(": | $ATTACH report -", 1), &["is empty"]);
    assert_contains_all(&shell.run("cat $TRACE | TMPDIR=missing $ATTACH report -", 1), &["missing", "TMPDIR"]);
    assert_contains_all(&shell.run("cat $TRACE $TRACE | $ATTACH report -", 1), &["several traces", "tail -c"]);
}

fn compress_gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn compressed_trace_opens() {
    let shell = Shell::default();
    let trace = fs::read(Shell::TRACE).unwrap();
    let expected = shell.run("$ATTACH report $TRACE", 0);
    let mut xz = Vec::new();
    lzma_rs::xz_compress(&mut &trace[..], &mut xz).unwrap();
    let two_members = [compress_gzip(&trace[..1000]), compress_gzip(&trace[1000..])].concat();
    for compressed in [compress_gzip(&trace), two_members, zstd::encode_all(&trace[..], 1).unwrap(), xz] {
        fs::write(shell.get_path("input"), compressed).unwrap();
        assert_eq!(shell.run("$ATTACH report input", 0), expected);
        assert_eq!(shell.run("cat input | $ATTACH report -", 0), expected);
    }
}

#[test]
fn unreadable_compressed_file_names_its_format() {
    let shell = Shell::default();
    let report = |contents: &[u8], expected_code| {
        fs::write(shell.get_path("input"), contents).unwrap();
        shell.run("$ATTACH report input", expected_code)
    };
    assert_contains_all(&report(b"BZh91AY&SY", 1), &["compressed with bzip2", "bzip2 -dc FILE | attach report -"]);
    assert_contains_all(&report(b"\xfd7zXZ\0 and damage", 1), &["compressed with xz", "xz -dc"]);
    assert_contains_all(&report(&compress_gzip(b"some text"), 1), &["compressed with gzip", "no trace"]);
    let compressed = compress_gzip(&fs::read(Shell::TRACE).unwrap());
    assert_contains_all(&report(&compressed[..compressed.len() * 3 / 4], 0), &["cut short"]);
}

/// Runs `action` with a script that records a new target to a FIFO, and checks that the target is restored.
fn with_fifo_recording(action: impl FnOnce(&Shell, &str)) {
    let mut target = Target::start(&Program::from_name("plain"));
    let code = CodeSnapshot::capture(target.pid());
    let shell = Shell::default();
    shell.run("mkfifo fifo", 0);
    action(&shell, &format!("exec $ATTACH -p {} -f 't_*' --dump fifo", target.pid()));
    code.assert_restored(&target);
    target.run_round();
    target.finish();
}

fn open_non_blocking(shell: &Shell, is_writer: bool) -> File {
    let mut options = File::options();
    options.read(!is_writer).write(is_writer).custom_flags(libc::O_NONBLOCK).open(shell.get_path("fifo")).unwrap()
}

#[test]
fn sigterm_ends_the_wait_for_a_fifos_reader() {
    with_fifo_recording(|shell, script| {
        let mut controller = shell.spawn(script);
        controller.wait_for_line("attach: waiting for a reader");
        controller.signal(Signal::SIGTERM);
        assert_eq!(controller.wait().signal(), Some(libc::SIGTERM));
    });
}

#[test]
fn sigterm_ends_a_dump_whose_reader_has_stalled() {
    with_fifo_recording(|shell, script| {
        let _reader = open_non_blocking(shell, false);
        let mut filler = open_non_blocking(shell, true);
        while filler.write(&[0; 4096]).is_ok() {}
        let mut controller = shell.spawn(script);
        controller.wait_for_line("attach: tracing ");
        controller.signal(Signal::SIGTERM);
        assert_eq!(controller.wait().code(), Some(1));
        assert_contains_all(&controller.read_output(), &["its reader has taken nothing", "cut short"]);
    });
}

#[test]
fn dump_ends_when_its_reader_closes_the_fifo() {
    with_fifo_recording(|shell, script| {
        let reader = open_non_blocking(shell, false);
        let mut controller = shell.spawn(script);
        controller.wait_for_line("attach: tracing ");
        drop(reader);
        assert_eq!(controller.wait().code(), Some(1));
        assert_contains_all(&controller.read_output(), &["its reader has closed it"]);
    });
}

#[test]
fn snapshot_of_a_stream_goes_to_the_current_directory() {
    let target = Target::start(&Program::from_name("plain"));
    let shell = Shell::default();
    let mut controller = shell.spawn(&format!("exec $ATTACH -p {} -f 't_*' --dump /dev/stdout > out", target.pid()));
    controller.wait_for_line("attach: tracing ");
    controller.signal(Signal::SIGUSR1);
    controller.wait_for_line("attach: wrote the snapshot attach.1.trace");
    controller.signal(Signal::SIGTERM);
    controller.wait_for_success();
    assert_eq!(Report::load(&shell.get_path("attach.1.trace")).lost_events, 0);
    target.finish();
}

#[test]
#[ignore = "extended: needs root"]
fn under_sudo_only_new_files_belong_to_the_user() {
    let shell = Shell::default();
    fs::set_permissions(shell.get_directory(), Permissions::from_mode(0o1777)).unwrap();
    let get_owner = |name| shell.get_path(name).metadata().map(|it| (it.uid(), it.gid())).unwrap();
    for write in [format!("{RECORD} $name -- $PROGRAM 1"), format!("{EXPORT} $name")] {
        let setup =
            "rm -f ./*; touch roots others linked; chown 700:701 others; ln -s linked link; ln -s missing dangling";
        let names = "new new roots others link dangling";
        shell.run(&format!("{setup}; export SUDO_UID=500 SUDO_GID=501; for name in {names}; do {write}; done"), 0);
        let owners = ["new", "roots", "others", "linked", "dangling"].map(get_owner);
        assert_eq!(owners, [(500, 501), (0, 0), (700, 701), (0, 0), (0, 0)], "{write}");
        assert_eq!(get_mode(&shell, "new"), 0o600);
    }
}

//! Attaching to a process that has executed a new program, and is still loading it.

use super::*;
use std::fs;
use tempfile::TempDir;

/// A process whose loader waits at a FIFO until `resume`.
struct LoadingProcess {
    target: Target,
    directory: TempDir,
}

impl LoadingProcess {
    fn start() -> Self {
        let directory = TempDir::new().unwrap();
        let fifo = directory.path().join("fifo");
        assert!(Command::new("mkfifo").arg(&fifo).status().unwrap().success());
        let program = build_path(&Program::from_name("moved_text"));
        let mut target = Target::start_with(&Program::from_name("slow_exec"), &[fifo.to_str().unwrap(), &program]);
        target.send_line("go");
        wait_until("the new program is mapped", || read_status_field(target.pid(), "Name").unwrap() == "moved_text");
        Self { target, directory }
    }

    /// Resumes the loader once `reader` has begun to examine the process.
    fn resume_when_read_by(&mut self, mut reader: impl FnMut() -> Option<u32>) {
        let memory = format!("/proc/{}/mem", self.target.pid());
        wait_until("attach has opened the process", || {
            let descriptors = reader().and_then(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok());
            descriptors
                .into_iter()
                .flatten()
                .flatten()
                .any(|it| it.path().read_link().is_ok_and(|path| path == *memory))
        });
        fs::write(self.directory.path().join("fifo"), "").unwrap();
        self.target.wait_for_line("ready");
    }
}

#[test]
fn attach_waits_for_the_new_program() {
    let mut process = LoadingProcess::start();
    let mut recording = Recording::spawn(process.target.pid(), &["-f", "t_work", "-f", "t_library"]);
    process.resume_when_read_by(|| recording.find_server());
    recording.wait_until_tracing();
    let round = process.target.run_round();
    recording.stop();
    recording.load_report().assert_exact(&round);
}

#[test]
fn list_waits_for_the_new_program() {
    let mut process = LoadingProcess::start();
    let mut command = Command::new(ATTACH);
    command.args(["list", "-p", &process.target.id(), "-f", "t_library"]);
    let mut list = Child::spawn(command);
    process.resume_when_read_by(|| Some(list.pid()));
    list.wait_for_success();
    assert_contains_all(&list.read_output(), &["t_library"]);
}

#[test]
fn stacks_show_a_loader_that_is_stuck() {
    let process = LoadingProcess::start();
    assert_contains_all(&attach(["stacks", "-p", &process.target.id()]), &["openat", "ld-linux"]);
}

#[test]
#[ignore = "extended: takes ten seconds"]
fn error_names_a_loader_that_is_stuck() {
    let process = LoadingProcess::start();
    let mut recording = Recording::spawn(process.target.pid(), &["-f", "t_work"]);
    assert_eq!(recording.wait().code(), Some(1));
    assert_contains_all(&recording.read_output(), &["has not finished loading it"]);
}

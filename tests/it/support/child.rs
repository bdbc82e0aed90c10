//! A child process whose output is read line by line, with a timeout.

use super::{HANG_TIMEOUT, Signal, send_signal, wait_until};
use nix::unistd::Pid;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, ExitStatus, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::thread;

/// Runs in its own process group, which is killed on drop. Standard output and error are one stream.
pub struct Child {
    process: process::Child,
    name: String,
    lines: Receiver<String>,
    received_lines: Vec<String>,
}

impl Child {
    #[track_caller]
    pub fn spawn(mut command: Command) -> Self {
        let name = command.get_program().to_string_lossy().into_owned();
        let (output, writer) = io::pipe().unwrap();
        command.stdin(Stdio::piped()).stdout(writer.try_clone().unwrap()).stderr(writer).process_group(0);
        prepare_command(&mut command);
        let process = command.spawn().unwrap_or_else(|error| panic!("cannot start {name}: {error}"));
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
            lines.try_for_each(|line| sender.send(String::from_utf8_lossy(&line).into_owned()))
        });
        Self { process, name, lines, received_lines: Vec::new() }
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// The process id as an argument for a command.
    pub fn id(&self) -> String {
        self.pid().to_string()
    }

    pub fn signal(&self, signal: Signal) {
        send_signal(self.pid(), signal);
    }

    pub fn send_line(&mut self, line: &str) {
        // If the process has exited, the next read reports its status.
        let _ = self.process.stdin.as_mut().expect("input is open").write_all(format!("{line}\n").as_bytes());
    }

    pub fn close_input(&mut self) {
        self.process.stdin = None;
    }

    /// The next line, or `None` at the end of the output.
    #[track_caller]
    pub fn try_read_line(&mut self) -> Option<String> {
        match self.lines.recv_timeout(HANG_TIMEOUT) {
            Ok(line) => {
                self.received_lines.push(line.clone());
                Some(line)
            }
            Err(RecvTimeoutError::Disconnected) => None,
            Err(RecvTimeoutError::Timeout) => panic!("{} hung after: {}", self.name, self.format_recent_lines()),
        }
    }

    #[track_caller]
    pub fn read_line(&mut self) -> String {
        let Some(line) = self.try_read_line() else {
            let status = self.wait();
            panic!("{} ended with {status} after: {}", self.name, self.format_recent_lines());
        };
        line
    }

    /// Skips ahead to a line that begins with `prefix`.
    #[track_caller]
    pub fn wait_for_line(&mut self, prefix: &str) -> String {
        loop {
            let line = self.read_line();
            if line.starts_with(prefix) {
                return line;
            }
        }
    }

    /// The entire output, once the process and its children have closed the stream.
    #[track_caller]
    pub fn read_output(&mut self) -> String {
        while self.try_read_line().is_some() {}
        self.received_lines.join("\n")
    }

    pub fn is_running(&mut self) -> bool {
        self.process.try_wait().unwrap().is_none()
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until(&format!("{} ends", self.name), || !self.is_running());
        self.process.wait().unwrap()
    }

    #[track_caller]
    pub fn wait_for_success(&mut self) {
        let status = self.wait();
        assert!(status.success(), "{} ended with {status} after: {}", self.name.clone(), self.read_output());
    }

    fn format_recent_lines(&self) -> String {
        self.received_lines[self.received_lines.len().saturating_sub(8)..].join(" / ")
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // A target whose own check fails exits, and the test may panic on a consequence before it reads the cause.
        if thread::panicking() {
            for line in self.lines.try_iter().filter(|line| line.starts_with("FAIL")) {
                eprintln!("{}: {line}", self.name);
            }
        }
        if self.is_running() {
            let _ = nix::sys::signal::killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
            let _ = self.process.wait();
        }
    }
}

/// Allows any process to ptrace the command, which Yama's scope 1 otherwise limits to ancestors. Also resets SIGINT,
/// which a shell ignores for its background jobs. Both settings persist across `exec`.
#[expect(unsafe_code)]
pub fn prepare_command(command: &mut Command) {
    // SAFETY: the closure makes two system calls, which take no pointer and are safe between fork and exec.
    // The first fails where there is no Yama, and then is not needed.
    unsafe {
        command.pre_exec(|| {
            libc::prctl(libc::PR_SET_PTRACER, libc::PR_SET_PTRACER_ANY, 0, 0, 0);
            libc::signal(libc::SIGINT, libc::SIG_DFL);
            Ok(())
        });
    }
}

/// The numbers are those of capabilities(7).
#[derive(Clone, Copy)]
pub enum Capability {
    IpcLock = 14,
    SysAdmin = 21,
    SysResource = 24,
}

/// A command that runs `program` without `capability`, whichever user runs the tests.
#[expect(unsafe_code)]
pub fn create_command_without(capability: Capability, program: &str) -> Command {
    let mut command = Command::new(program);
    // SAFETY: the closure makes two system calls, which take no pointer and are safe between fork and exec.
    // The second fails for an ordinary user, who gains no capability from the bounding set.
    unsafe {
        command.pre_exec(move || {
            libc::prctl(libc::PR_CAP_AMBIENT, libc::PR_CAP_AMBIENT_LOWER as u64, capability as u64, 0u64, 0u64);
            libc::prctl(libc::PR_CAPBSET_DROP, capability as u64, 0u64, 0u64, 0u64);
            Ok(())
        });
    }
    command
}

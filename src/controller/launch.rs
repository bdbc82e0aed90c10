//! Starting a command, which waits before its `exec` until the ptrace server has seized it.

use super::lock;
use anyhow::{Context, Result, anyhow};
use ringbuf::HeapRb;
use std::ffi::OsString;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};

const MAX_LINE_COUNT: usize = 1000;
const MAX_LINE_BYTES: u64 = 4096;

/// A child that has been forked, and has not executed its command yet.
pub struct SuspendedChild {
    pub pid: i32,
    program: OsString,
    socket: UnixStream,
    spawn_thread: JoinHandle<io::Result<Child>>,
}

/// The non-zero exit code of a command that has exited before it was patched.
#[derive(Debug, thiserror::Error)]
#[error("exit status {0}")]
pub struct EarlyFailure(pub u8);

impl EarlyFailure {
    pub fn from_child(child: &mut Child) -> Option<Self> {
        let exit_code = child.try_wait().ok()??.code()?;
        (exit_code != 0).then_some(Self(exit_code as u8))
    }
}

/// What a command prints while the interface has the terminal.
#[derive(Clone)]
pub struct CapturedOutput(Arc<Mutex<Option<HeapRb<String>>>>);

impl CapturedOutput {
    pub fn get_lines(&self) -> Vec<String> {
        lock(&self.0).iter_mut().flat_map(|lines| lines.iter().cloned()).collect()
    }

    /// From now on the command's output goes to ours.
    pub fn pass_through(&self) {
        lock(&self.0).take();
    }

    /// Gives the command a pipe for its output, and nothing to read.
    pub fn capture(command: &mut Command) -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        command.stdin(Stdio::null()).stdout(writer.try_clone()?).stderr(writer);
        let output = Self(Arc::new(Mutex::new(Some(HeapRb::new(MAX_LINE_COUNT)))));
        let (lines, mut reader) = (Arc::clone(&output.0), BufReader::new(reader));
        thread::spawn(move || {
            let mut line = Vec::new();
            while reader.by_ref().take(MAX_LINE_BYTES).read_until(b'\n', &mut line).is_ok_and(|length| length > 0) {
                match &mut *lock(&lines) {
                    Some(lines) => _ = lines.push_overwrite(String::from_utf8_lossy(&line).trim_end().to_owned()),
                    None => _ = io::stdout().write_all(&line),
                }
                line.clear();
            }
        });
        Ok(output)
    }
}

impl SuspendedChild {
    #[allow(unsafe_code)]
    pub fn fork(mut command: Command) -> Result<Self> {
        let (mut socket, child_socket) = UnixStream::pair()?;
        let (parent_descriptor, controller_pid, program) =
            (socket.as_raw_fd(), std::process::id(), command.get_program().to_owned());
        let wait_for_server = move || {
            // SAFETY: both take only numbers, and the child has no other use for its copy of our end. Under Yama,
            // the first lets our descendants, of which the ptrace server is one, trace this child.
            unsafe {
                (libc::prctl(libc::PR_SET_PTRACER, libc::c_ulong::from(controller_pid)), libc::close(parent_descriptor))
            };
            (&child_socket).write_all(&std::process::id().to_le_bytes())?;
            if (&child_socket).read_exact(&mut [0]).is_err() {
                // SAFETY: it takes only a number. The controller has given up, so there is nobody to report to.
                unsafe { libc::_exit(1) }
            }
            Ok(())
        };
        // SAFETY: the closure makes only system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(wait_for_server) };
        // `spawn` returns only after the `exec`.
        let spawn_thread = thread::spawn(move || command.spawn());
        let mut pid = [0; 4];
        if let Err(read_error) = socket.read_exact(&mut pid) {
            let spawn_error = spawn_thread.join().expect("spawning does not panic").err();
            return Err(spawn_error.unwrap_or(read_error)).context("cannot start a process");
        }
        Ok(Self { pid: i32::from_le_bytes(pid), program, socket, spawn_thread })
    }

    pub fn resume(mut self) -> Result<Child> {
        self.socket.write_all(&[1])?;
        let result = self.spawn_thread.join().expect("spawning does not panic");
        result.map_err(|error| {
            anyhow!("cannot run {}: {error}; check its name, and that it may be executed", self.program.display())
        })
    }
}

//! Writes the trace to a pipe or a socket, whose reader may stall for ever.

use crate::termination::TerminationSignal;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, poll};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

const POLL_INTERVAL_MS: u8 = 100;
/// After a termination signal, the rest of the trace is given up once the reader has taken nothing for this long.
const STALL_TIMEOUT: Duration = Duration::from_secs(5);

pub struct PipeWriter {
    file: File,
    termination: TerminationSignal,
    stall_deadline: Option<Instant>,
}

impl PipeWriter {
    pub fn new(file: File, termination: TerminationSignal) -> Self {
        Self { file, termination, stall_deadline: None }
    }

    fn check_stall(&mut self) -> io::Result<()> {
        if self.termination.is_raised()
            && *self.stall_deadline.get_or_insert_with(|| Instant::now() + STALL_TIMEOUT) <= Instant::now()
        {
            let message = format!("its reader has taken nothing for {STALL_TIMEOUT:?} after the signal to stop");
            return Err(io::Error::new(io::ErrorKind::TimedOut, message));
        }
        Ok(())
    }
}

impl Write for PipeWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // Others may share the file's flags, so it cannot be made non-blocking. This much fits whenever it is writable.
        let bytes = &bytes[..bytes.len().min(libc::PIPE_BUF)];
        loop {
            let result = match poll(&mut [PollFd::new(self.file.as_fd(), PollFlags::POLLOUT)], POLL_INTERVAL_MS) {
                Ok(0) => Err(Errno::EAGAIN),
                result => result.and_then(|_| nix::unistd::write(&self.file, bytes)),
            };
            if let Err(Errno::EAGAIN | Errno::EINTR) = result {
                self.check_stall()?;
            } else {
                self.stall_deadline = None;
                return Ok(result?);
            }
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

//! One thread under ptrace, stopped and resumed with as few visible side effects as possible.

use super::memory::Memory;
use super::partial_io::ThreadStop;
use super::ptrace::{self, Resume, Stop};
use super::seize_lock::exclude_sampler;
use super::status::{BlockedState, Status};
use super::{Pid, partial_io, seccomp};
use crate::arch::{RESTART_UNLESS_HANDLED, RESTART_WITH_DEADLINE, Registers};
use nix::errno::Errno;
use std::io;
use std::time::{Duration, Instant};

/// Most stops arrive within this time, and sleeping and waking would double it.
const SPIN_DURATION: Duration = Duration::from_micros(25);

/// System calls that fail with EINTR at any stop without side effects, and so can be restarted.
const EINTR_AT_STOP_CALLS: &[i64] = &[
    libc::SYS_select,
    libc::SYS_pselect6,
    libc::SYS_ppoll,
    libc::SYS_epoll_wait,
    libc::SYS_epoll_pwait,
    libc::SYS_epoll_pwait2,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_semop,
    libc::SYS_semtimedop,
    libc::SYS_io_getevents,
    libc::SYS_io_uring_enter,
    libc::SYS_accept,
    libc::SYS_accept4,
    libc::SYS_connect,
    libc::SYS_read,
    libc::SYS_readv,
    libc::SYS_preadv2,
    libc::SYS_recvfrom,
    libc::SYS_recvmsg,
    libc::SYS_recvmmsg,
    libc::SYS_write,
    libc::SYS_writev,
    libc::SYS_pwritev2,
    libc::SYS_sendto,
    libc::SYS_sendmsg,
    libc::SYS_sendmmsg,
    libc::SYS_sendfile,
    libc::SYS_splice,
];

/// A seized thread. Dropping it completes an interrupted transfer, detaches the thread and delivers its pending signal.
#[derive(Debug)]
pub struct Tracee {
    id: Pid,
    stop: Option<Stop>,
    registers: Option<Registers>,
    /// Another part of the tracer owns the thread, and expects it to remain attached.
    is_borrowed: bool,
}

impl Tracee {
    /// The thread keeps running.
    pub fn seize(id: Pid) -> io::Result<Self> {
        ptrace::block_sigchld();
        Self::from_seize_result(id, exclude_sampler(|| ptrace::seize(id, 0)))
    }

    fn from_seize_result(id: Pid, result: nix::Result<()>) -> io::Result<Self> {
        match result {
            Ok(()) => Ok(Self::from_seized(id)),
            Err(Errno::EPERM) if Status::read(id)?.get_pid("TracerPid") == Some(nix::unistd::gettid()) => {
                Ok(Self::from_borrowed(id))
            }
            Err(errno) => Err(errno.into()),
        }
    }

    /// A thread that the kernel attached automatically when a traced thread created it.
    pub fn from_seized(id: Pid) -> Self {
        Self { id, stop: None, registers: None, is_borrowed: false }
    }

    /// A thread that is already attached, and remains so when this is dropped.
    pub fn from_borrowed(id: Pid) -> Self {
        Self { id, stop: None, registers: None, is_borrowed: true }
    }

    pub fn is_borrowed(&self) -> bool {
        self.is_borrowed
    }

    /// Leaves the thread attached, in its current state. [`Self::from_seized`] takes ownership again.
    pub fn into_seized(mut self) -> Pid {
        self.is_borrowed = true;
        self.id
    }

    /// Seizes and stops a thread. One in an uninterruptible sleep times out, and is detached when the tracer exits.
    pub fn stop(id: Pid, timeout: Duration) -> io::Result<Self> {
        Self::seize(id).inspect(Self::interrupt)?.wait_for_stop(timeout)
    }

    /// As [`Self::stop`], but only if `condition` holds. That is checked last, since only a stop can undo a seize.
    pub fn stop_if(id: Pid, timeout: Duration, condition: impl Fn() -> bool) -> io::Result<Option<Self>> {
        ptrace::block_sigchld();
        let is_allowed = || loop {
            let state = BlockedState::read(id);
            let is_allowed = condition();
            if !is_allowed || BlockedState::read_current(id) == state {
                break is_allowed;
            }
        };
        let seize = || is_allowed().then(|| Self::from_seize_result(id, ptrace::seize(id, 0)).inspect(Self::interrupt));
        exclude_sampler(seize).map(|tracee| tracee?.wait_for_stop(timeout)).transpose()
    }

    fn wait_for_stop(mut self, timeout: Duration) -> io::Result<Self> {
        match self.wait_until(Instant::now() + timeout) {
            Some(Stop::Exited) => Err(Errno::ESRCH.into()),
            Some(_) => Ok(self),
            None => Err(io::ErrorKind::TimedOut.into()),
        }
    }

    pub fn id(&self) -> Pid {
        self.id
    }

    /// After this call the thread executes no more user code. It can fail only if the thread has exited.
    pub fn interrupt(&self) {
        // Interrupting a thread that is already stopped would cause a second stop when it resumes.
        if !self.is_borrowed || ptrace::peek_stop(self.id).is_none() {
            let _ = ptrace::interrupt(self.id);
        }
    }

    /// Discards the cached state, for when a borrower may have resumed the thread.
    pub fn invalidate_stop(&mut self) {
        self.stop = None;
        self.registers = None;
    }

    /// The thread's stop, if it has stopped.
    pub fn poll(&mut self) -> Option<Stop> {
        if self.stop.is_none() {
            self.stop = ptrace::peek_stop(self.id);
            if self.stop == Some(Stop::Event(libc::PTRACE_EVENT_EXEC)) && !self.is_borrowed {
                ptrace::acknowledge_exec(self.id);
            }
            if matches!(self.stop, Some(Stop::Interrupted | Stop::Signal(_))) {
                self.restart_interrupted_call();
            }
            // The kernel restarts a system call only on the path to signal delivery or to an interrupt stop.
            if self.is_borrowed && self.stop == Some(Stop::SystemCall) && self.restart_interrupted_call() {
                let _ = ptrace::interrupt(self.id);
            }
        }
        self.stop
    }

    pub fn wait_until(&mut self, deadline: Instant) -> Option<Stop> {
        let spin_deadline = Instant::now() + SPIN_DURATION;
        while self.poll().is_none() {
            let remaining = deadline.checked_duration_since(Instant::now())?;
            if Instant::now() > spin_deadline {
                ptrace::wait_for_sigchld(remaining.min(Duration::from_millis(1)));
            }
        }
        self.stop
    }

    /// Turns an EINTR that the stop caused into a restart. If a signal handler runs, the kernel turns it back into
    /// EINTR.
    fn restart_interrupted_call(&mut self) -> bool {
        let Ok(registers) = self.get_registers() else { return false };
        let call = registers.system_call_number();
        let result = registers.system_call_result();
        let would_fail = result == -i64::from(libc::EINTR) && EINTR_AT_STOP_CALLS.contains(&call);
        // A filter that allows only the program's own system calls may not allow `restart_syscall`.
        let may_violate_filter = result == RESTART_WITH_DEADLINE
            && call >= 0
            && call != libc::SYS_restart_syscall
            && !seccomp::permits(self.id, libc::SYS_restart_syscall, &registers);
        (would_fail || may_violate_filter)
            && self.set_registers(registers.with_system_call_result(RESTART_UNLESS_HANDLED)).is_ok()
    }

    pub fn get_registers(&mut self) -> io::Result<Registers> {
        let registers = self.registers.map_or_else(|| ptrace::get_registers(self.id), Ok)?;
        Ok(*self.registers.insert(registers))
    }

    /// Whether the thread will restart a system call. This is known only after its stop has been polled.
    pub fn is_known_blocked(&self) -> bool {
        self.registers.as_ref().is_some_and(Registers::will_restart)
    }

    pub fn set_registers(&mut self, registers: Registers) -> io::Result<()> {
        ptrace::set_registers(self.id, &registers)?;
        self.registers = Some(registers);
        Ok(())
    }

    /// The signal that the thread is about to receive.
    pub fn signal(&self) -> Option<i32> {
        if let Some(Stop::Signal(signal)) = self.stop { Some(signal) } else { None }
    }

    /// Stopped by `PTRACE_INTERRUPT`, and not by job control, a signal or an event.
    pub fn is_in_interrupt_stop(&self) -> bool {
        self.stop == Some(Stop::Interrupted)
    }

    /// Suppresses the signal of the current stop.
    pub fn discard_signal(&mut self) {
        if self.signal().is_some() {
            self.stop = Some(Stop::Interrupted);
        }
    }

    /// If the stop has interrupted a transfer, makes the thread complete it. The thread must be resumed next.
    pub fn complete_transfer(&mut self) {
        // Job control interrupts transfers in an untraced process too.
        if matches!(self.stop, Some(Stop::Interrupted | Stop::Signal(_) | Stop::SystemCall))
            && self.get_registers().is_ok_and(|registers| partial_io::may_have_partial_result(&registers))
        {
            // A borrower may have changed them.
            self.registers = None;
            // If this fails, the program sees a short count, as it would after any signal.
            if let Ok(Some(registers)) = self.describe_stop().and_then(|stop| partial_io::complete_transfer(&stop)) {
                let _ = self.set_registers(registers);
            }
        }
    }

    /// Whether the stop has interrupted a transfer.
    pub fn has_partial_result(&mut self, memory: &Memory) -> bool {
        self.describe_stop().is_ok_and(|stop| partial_io::has_partial_result(&stop, memory))
    }

    fn describe_stop(&mut self) -> io::Result<ThreadStop> {
        let registers = self.get_registers()?;
        Ok(ThreadStop { id: self.id, registers, signal: self.signal(), is_interrupt: self.is_in_interrupt_stop() })
    }

    /// Resumes a stopped thread, delivering the signal of its stop if there is one.
    pub fn resume(&mut self, mode: Resume) -> io::Result<()> {
        let signal = self.signal().unwrap_or(0);
        self.stop = None;
        self.registers = None;
        Ok(ptrace::resume(self.id, mode, signal)?)
    }

    /// Advances a stopped thread to an interrupt or group stop before its next instruction, delivering pending signals.
    pub fn advance_to_interrupt_stop(&mut self, deadline: Instant) -> io::Result<()> {
        loop {
            match self.wait_until(deadline).ok_or(io::ErrorKind::TimedOut)? {
                Stop::Interrupted | Stop::Group => return Ok(()),
                Stop::Exited => return Err(Errno::ESRCH.into()),
                _ => {
                    ptrace::interrupt(self.id)?;
                    self.resume(Resume::Continue)?;
                }
            }
        }
    }
}

impl Drop for Tracee {
    fn drop(&mut self) {
        if self.is_borrowed {
            return;
        }
        // Only a stopped thread can be detached.
        if self.poll().is_none() {
            self.interrupt();
            self.wait_until(Instant::now() + Duration::from_millis(20));
        }
        self.complete_transfer();
        if self.stop.is_some_and(|stop| stop != Stop::Exited) && self.resume(Resume::Detach).is_err() {
            // It was killed while stopped, and remains a zombie until it is reaped.
            self.wait_until(Instant::now() + Duration::from_millis(20));
        }
    }
}

//! Remote calls: running system calls and library functions in one thread of the target, while the others keep running.
//!
//! The thread executes the agent's `remote_call.s` from a code cave. If the server dies, that code restores the thread.

mod descriptors;
mod mappings;
mod memfd;
mod rseq;
mod thread_selection;

pub(super) use thread_selection::ThreadSelector;
pub use thread_selection::{
    SleepingThread, check_all_threads_asleep, get_poll_interval, stop_if_harmless, with_wait_policy,
};

use super::{CodeCave, InjectError, Sandbox, Target, sandbox};
use crate::address::TargetAddr;
use crate::arch::remote_call::FunctionCall;
use crate::arch::{Registers, SYSTEM_CALL_BYTES};
use crate::process::Pid;
use crate::process::ptrace::{self, Resume, Stop};
use crate::process::tracee::Tracee;
use nix::errno::Errno;
use std::io;
use std::time::{Duration, Instant};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(2);
pub(super) const RETRY_INTERVAL: Duration = Duration::from_micros(100);
const NO_DESCRIPTOR: u64 = u64::MAX;

/// Fault signals stay unblocked: the kernel removes the program's handler when a blocked one is raised.
const BLOCKED_SIGNALS: u64 =
    !(1 << (libc::SIGSEGV - 1) | 1 << (libc::SIGBUS - 1) | 1 << (libc::SIGILL - 1) | 1 << (libc::SIGSYS - 1));

pub struct RemoteThread<'a> {
    pub target: Target<'a>,
    cave: CodeCave,
    tracee: Tracee,
    /// Makes the calls instead of `tracee` while the descriptor table is full.
    helper: Option<Tracee>,
    original: Registers,
    signal_mask: u64,
    descriptor: u64,
    is_stuck: bool,
}

/// A call of a function in the target, on our own stack.
pub(super) struct Call<'a> {
    pub function: TargetAddr,
    pub arguments: [u64; 4],
    /// Aligned to 64 bytes, with a zeroed area for the vector state above it.
    pub stack: TargetAddr,
    pub errno: TargetAddr,
    /// A word that is zero during the call, and restored afterwards.
    pub dlerror_slot: TargetAddr,
    /// Opening this path gives a copy of our descriptor.
    pub virtual_path: Option<&'a [u8]>,
}

impl<'a> RemoteThread<'a> {
    /// Acquires any thread, which suffices for system calls.
    pub fn acquire_any(target: Target<'a>, sandbox: &Sandbox) -> Result<Self, InjectError> {
        let mut selector = ThreadSelector::new(target, sandbox);
        let acquire = |selector: &ThreadSelector, thread| match selector.stop_thread(thread)? {
            Some(tracee) => Self::acquire_unless_dispatching(target, tracee, sandbox),
            None => Ok(None),
        };
        while selector.get_search_duration() < STOP_TIMEOUT && !target.memory.is_destroyed() {
            if let Some(remote) = selector.find_thread(acquire)? {
                return Ok(remote);
            }
            std::thread::sleep(RETRY_INTERVAL);
        }
        Err(InjectError::NoThread)
    }

    /// Acquires `thread`, which the caller has stopped.
    pub fn from_stopped(target: Target<'a>, thread: Pid) -> Result<Self, InjectError> {
        let mut tracee = Tracee::from_borrowed(thread);
        tracee.advance_to_interrupt_stop(Instant::now() + STOP_TIMEOUT)?;
        Self::new(target, tracee)
    }

    /// Before Linux 6.4 only a trial system call shows that a thread uses Syscall User Dispatch. `sandbox` then
    /// remembers it, so that another thread is chosen.
    pub(super) fn acquire_unless_dispatching(
        target: Target<'a>,
        tracee: Tracee,
        sandbox: &Sandbox,
    ) -> Result<Option<Self>, InjectError> {
        let mut thread = Self::new(target, tracee)?;
        if ptrace::dispatches_system_calls(thread.id()).is_err()
            && let Err(error) = thread.run_system_call("getpid", libc::SYS_getpid, [0; 6])
        {
            let InjectError::SyscallUserDispatch(id) = error else { return Err(error) };
            sandbox.record_dispatching_thread(id);
            return Ok(None);
        }
        Ok(Some(thread))
    }

    fn new(target: Target<'a>, mut tracee: Tracee) -> Result<Self, InjectError> {
        sandbox::prepare_for_remote_calls(tracee.id(), 0)?;
        let cave = CodeCave::list_candidates(target)
            .find(|cave| cave.is_free(target.memory))
            .ok_or(InjectError::NoCodeCave)?;
        rseq::abort_critical_section(&mut tracee, target)?;
        let original = tracee.get_registers()?;
        let signal_mask = ptrace::get_signal_mask(tracee.id())?;
        cave.fill(target.memory, tracee.id(), &original.after_restart(), signal_mask)?;
        let helper = None;
        let descriptor = NO_DESCRIPTOR;
        let mut thread = Self { target, cave, tracee, helper, original, signal_mask, descriptor, is_stuck: false };
        // The thread can restore its mask by itself only once it is in the cave, so the mask is changed last.
        let idle = thread.prepare_system_call("attach_remote_system_call", libc::SYS_getpid, [0; 6]);
        thread.tracee.set_registers(idle)?;
        ptrace::set_signal_mask(thread.tracee.id(), signal_mask | BLOCKED_SIGNALS)?;
        Ok(thread)
    }

    pub fn id(&self) -> Pid {
        self.tracee.id()
    }

    pub(super) fn get_original_registers(&self) -> &Registers {
        &self.original
    }

    fn get_active_tracee(&mut self) -> &mut Tracee {
        self.helper.as_mut().unwrap_or(&mut self.tracee)
    }

    fn prepare_entry(&self, entry: &str) -> Registers {
        self.original.for_remote_entry(self.cave.get_symbol_address(entry), self.descriptor, self.helper.is_some())
    }

    fn prepare_system_call(&self, entry: &str, number: i64, arguments: [u64; 6]) -> Registers {
        self.prepare_entry(entry).with_pending_system_call(number, arguments)
    }

    /// Runs to the entry or exit of a system call, or to a ptrace event.
    fn step(&mut self) -> Result<Registers, InjectError> {
        let deadline = Instant::now() + CALL_TIMEOUT;
        loop {
            let runner = self.get_active_tracee();
            runner.resume(Resume::UntilSystemCall)?;
            match runner.wait_until(deadline) {
                Some(Stop::SystemCall | Stop::Event(_)) => return Ok(runner.get_registers()?),
                Some(Stop::Signal(libc::SIGSEGV | libc::SIGBUS | libc::SIGILL))
                    if ptrace::signal_is_fault(runner.id())? =>
                {
                    runner.discard_signal();
                    return Err(InjectError::Faulted(self.id()));
                }
                // Before Linux 6.4 Syscall User Dispatch cannot be queried beforehand.
                Some(Stop::Signal(libc::SIGSYS)) if ptrace::signal_is_fault(runner.id())? => {
                    runner.discard_signal();
                    return Err(InjectError::SyscallUserDispatch(self.id()));
                }
                Some(Stop::Exited) => return Err(Errno::ESRCH.into()),
                Some(_) => {}
                None => {
                    self.is_stuck = true;
                    return Err(InjectError::Stuck(self.id()));
                }
            }
        }
    }

    fn execute_system_call(&mut self, call: &'static str, registers: Registers) -> Result<u64, InjectError> {
        self.get_active_tracee().set_registers(registers)?;
        self.step()?;
        match self.step()?.system_call_result() {
            failure @ -4095..0 => Err(InjectError::SystemCall { call, errno: Errno::from_raw(-failure as i32) }),
            result => Ok(result as u64),
        }
    }

    pub fn run_system_call(
        &mut self,
        name: &'static str,
        number: i64,
        arguments: [u64; 6],
    ) -> Result<u64, InjectError> {
        self.execute_system_call(name, self.prepare_system_call("attach_remote_system_call", number, arguments))
    }

    /// The thread must be at a safe point for the function. Returns its result.
    pub(super) fn call(&mut self, call: &Call) -> Result<u64, InjectError> {
        let memory = self.target.memory;
        let registers = self.prepare_entry("attach_remote_function_call").with_function_call(&FunctionCall {
            function: call.function,
            arguments: call.arguments,
            stack: call.stack,
            errno: (call.errno, memory.read_u64(call.errno)?),
            dlerror: (call.dlerror_slot, memory.read_u64(call.dlerror_slot)?),
        });
        self.get_active_tracee().set_registers(registers)?;
        let end = self.cave.get_symbol_address("attach_remote_system_call") + SYSTEM_CALL_BYTES;
        let mut open_failure = None;
        loop {
            let entry = self.step()?;
            let opens = |path: &[u8]| {
                let name = match entry.system_call_number() {
                    libc::SYS_open => entry.system_call_arguments()[0],
                    libc::SYS_openat => entry.system_call_arguments()[1],
                    _ => return false,
                };
                memory.read_up_to(TargetAddr(name), path.len()) == path
            };
            if call.virtual_path.is_some_and(opens) {
                open_failure = self.redirect_open(entry)?;
            } else {
                self.step()?;
            }
            if entry.pc() == end {
                return open_failure.map_or(Ok(entry.function_call_result()), |errno| {
                    Err(InjectError::SystemCall { call: "open", errno })
                });
            }
        }
    }

    /// Replaces the `open` at `entry` with a duplication of our descriptor. This needs no `/proc` in the target, and
    /// leaves its loader no path that could later name another file.
    fn redirect_open(&mut self, entry: Registers) -> Result<Option<Errno>, InjectError> {
        let [.., fourth, fifth, sixth] = entry.system_call_arguments();
        let arguments = [self.descriptor, libc::F_DUPFD_CLOEXEC as u64, 0, fourth, fifth, sixth];
        self.get_active_tracee().set_registers(entry.with_system_call(libc::SYS_fcntl, arguments))?;
        let result = self.step()?.system_call_result();
        self.get_active_tracee().set_registers(entry.with_system_call_result(result))?;
        Ok((result < 0).then(|| Errno::from_raw(-result as i32)))
    }

    fn restore_state(&mut self) -> io::Result<()> {
        self.tracee.advance_to_interrupt_stop(Instant::now() + STOP_TIMEOUT)?;
        ptrace::set_signal_mask(self.id(), self.signal_mask)?;
        self.tracee.set_registers(self.original)?;
        ptrace::set_options(self.id(), 0)?;
        self.cave.clear(self.target.memory, self.id())
    }
}

impl Drop for RemoteThread<'_> {
    fn drop(&mut self) {
        // If it is stuck inside a call, or this fails, the code in the cave restores the thread.
        if !self.is_stuck {
            let _ = self.restore_state();
        }
    }
}

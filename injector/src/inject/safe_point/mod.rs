//! Finding a thread that can call the loader: one that is not in the middle of the loader or the allocator.

mod checker;

use super::remote_call::{RETRY_INTERVAL, ThreadSelector};
use super::{CRuntime, InjectError, RemoteThread, Sandbox, Target, c_runtime, hold_stub};
use crate::process::status::{BlockedState, Status};
use crate::process::tracee::Tracee;
use crate::process::{Pid, list_threads, partial_io};
use checker::SafePointChecker;
use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

const SEARCH_TIMEOUT: Duration = Duration::from_secs(3);
/// After this long, a stack that cannot be unwound to its end is accepted if its known frames are safe.
const PARTIAL_STACK_DELAY: Duration = Duration::from_millis(200);
const LOCK_TIMEOUT: Duration = Duration::from_millis(500);

/// `None` if the loader cannot safely be called now.
pub(super) fn acquire_at_safe_point<'a>(
    target: Target<'a>,
    runtime: CRuntime<'a>,
    sandbox: &Sandbox,
) -> Result<Option<RemoteThread<'a>>, InjectError> {
    let mut checker = SafePointChecker::new(target, runtime);
    if is_lock_held_indefinitely(target, runtime, &mut checker)? {
        return Ok(None);
    }
    let mut selector = ThreadSelector::new(target, sandbox);
    while selector.get_search_duration() < SEARCH_TIMEOUT && !target.memory.is_destroyed() {
        let accepts_partial_stack = selector.get_search_duration() > PARTIAL_STACK_DELAY;
        let acquired = selector.find_thread(|selector, thread| {
            // A stop of such a wait has a cost, so it is made only if it is likely to be the last.
            let wait = selector.find_unrestartable_wait(thread);
            if wait.is_some_and(|blocked| checker.may_be_blocked_with_lock(&blocked)) {
                return Ok(None);
            }
            let Some(mut tracee) = selector.stop_thread(thread)? else { return Ok(None) };
            let Ok(registers) = tracee.get_registers() else { return Ok(None) };
            let is_costly = wait.is_some() || tracee.has_partial_result(target.memory);
            let registers = partial_io::get_program_registers(target.memory, registers);
            // Unlike glibc's, musl's allocator needs no set-up.
            let is_static_musl = runtime.loader.is_none() && !runtime.is_glibc;
            let is_starting = hold_stub::is_at_hold_point(target.memory, &registers)
                || tracee.is_borrowed() && is_static_musl && c_runtime::is_starting(&registers);
            if is_starting || checker.is_safe(&registers, accepts_partial_stack || is_costly) {
                return RemoteThread::acquire_unless_dispatching(target, tracee, sandbox);
            }
            selector.reject_thread(tracee);
            Ok(None)
        })?;
        if acquired.is_some() || Status::read(target.pid)?.is_stopped() && accepts_partial_stack {
            return Ok(acquired);
        }
        sleep(RETRY_INTERVAL);
    }
    Ok(None)
}

/// Whether a blocked or stopped thread is inside the loader or the C library's allocator. Our call would then deadlock.
fn is_lock_held_indefinitely(target: Target, runtime: CRuntime, checker: &mut SafePointChecker) -> io::Result<bool> {
    let is_stopped = Status::read(target.pid)?.is_stopped();
    let mut suspects: Vec<(Pid, u64)> = Vec::new();
    for thread in list_threads(target.pid)? {
        // The loader calls initializers without its lock while it starts a program.
        let is_held = |blocked: &BlockedState| hold_stub::follows_report(target.memory, blocked.pc);
        let Some(blocked) = BlockedState::read(thread).filter(|blocked| !is_held(blocked)) else { continue };
        let is_suspect = if is_stopped && Status::read(thread).is_ok_and(|status| status.is_stopped()) {
            let registers = Tracee::stop(thread, LOCK_TIMEOUT).and_then(|mut tracee| tracee.get_registers());
            registers.is_ok_and(|registers| checker.is_stopped_with_lock(&registers))
        } else {
            checker.is_blocked_with_lock(&blocked)
        };
        if is_suspect {
            suspects.extend(Status::read(thread).map(|status| (thread, status.count_context_switches())));
        }
    }
    let deadline = Instant::now() + LOCK_TIMEOUT;
    let mut is_loading = runtime.is_loading(target.memory);
    while !is_stopped && (is_loading || !suspects.is_empty()) && Instant::now() < deadline {
        sleep(RETRY_INTERVAL);
        is_loading &= runtime.is_loading(target.memory);
        suspects.retain(|&(thread, switches)| {
            BlockedState::read(thread).is_some()
                && Status::read(thread).is_ok_and(|status| status.count_context_switches() == switches)
        });
    }
    Ok(is_loading || !suspects.is_empty())
}

//! The actions at the entries of hooked functions.

use super::kernel::SignalStack;
use super::state::{disable_tracing, get_data, get_settings, get_shared, is_tracing_enabled};
use super::threads::{self, SlowPathReason};
use super::{call_sites, kernel, probes, requests};
use crate::abi::private::{FAULT_SIGNALS, Hook, PointerGuardKind};
use crate::abi::record::{Code, SIGNAL_STACK_UNIT_BYTES, SITE_BITS};
use crate::abi::x86_64::{UCONTEXT_STACK_POINTER_OFFSET, UNWIND_CONTEXT_CFA, jmp_buf, system_call};
use crate::arch::{self, HookFrame};
use core::sync::atomic::Ordering::Relaxed;

const CLONE_VM: u64 = 0x100;
const CLONE_VFORK: u64 = 0x4000;
const CLONE_SETTLS: u64 = 0x8_0000;
/// `CLONE_VM | CLONE_FS | CLONE_FILES | CLONE_UNTRACED`, with which LeakSanitizer starts its tracer.
const LEAK_TRACER_FLAGS: u32 = 0x80_0700;
const PR_SET_SECCOMP: u32 = 22;
const PR_SET_TSC: u32 = 26;
const PR_SET_SYSCALL_USER_DISPATCH: u32 = 59;
const PR_SYS_DISPATCH_OFF: u32 = 0;
const PR_TSC_SIGSEGV: u32 = 2;
const SECCOMP_MODE_STRICT: u32 = 1;
const SECCOMP_SET_MODE_STRICT: u32 = 0;
const SECCOMP_SET_MODE_FILTER: u32 = 1;

/// A longer `longjmp` probably goes to another stack, whose frames live on.
const MAX_SAME_STACK_JUMP_BYTES: u64 = 32 * 1024;

/// # Safety
/// `frame` was pushed by `attach_hook`, at the entry of a function of the kind that its hook names.
pub unsafe extern "C" fn dispatch(frame: *const HookFrame) {
    let return_slot = HookFrame::get_return_slot(frame);
    // SAFETY: the caller guarantees that `frame` is readable, and `HookFrame` has an alignment of 1.
    let frame = unsafe { &*frame };
    let Some(hook) = Hook::from_number(frame.hook_and_probe & 0xff) else { return };
    let probe = (frame.hook_and_probe >> 8) as u32;
    // SAFETY: each of these reads only what the hooked function is about to read itself.
    unsafe {
        match hook {
            Hook::RevealCaller => reveal_caller(return_slot),
            Hook::Exit if is_tracing_enabled() && threads::get_local().is_some_and(|local| local.may_record()) => {
                get_shared().control.exited_at.store(kernel::read_ticks(), Relaxed)
            }
            Hook::Exit => {}
            _ if !requests::is_tracing() => {}
            Hook::Exec => requests::report_exec(),
            Hook::Forked | Hook::Counters | Hook::InitializersReturned => {}
            Hook::Count => _ = probes::count(probe),
            Hook::LibrariesChanged if is_loader_updating() => {}
            Hook::LibrariesChanged | Hook::CopiesChanged => send_request_if_owner(hook, 0),
            Hook::LeakCheck if frame.get_argument(2) as u32 == LEAK_TRACER_FLAGS => {
                requests::send_request(hook, 0);
                handle_clone(LEAK_TRACER_FLAGS.into(), probe)
            }
            Hook::Clone | Hook::LeakCheck => handle_clone(CLONE_VM | CLONE_VFORK, probe),
            Hook::CloneWithFlags => handle_clone(frame.get_argument(2), probe),
            Hook::SystemCall if frame.get_argument(0) == system_call::RT_SIGACTION => {
                handle_sigaction(frame.get_argument(1) as u32, frame.get_argument(2) as *const u64)
            }
            Hook::SystemCall => handle_system_call(frame, probe),
            Hook::Prctl => handle_prctl(frame.get_argument(0) as u32, frame.get_argument(1) as u32),
            Hook::Sigaction => handle_sigaction(frame.get_argument(0) as u32, frame.get_argument(1) as *const u64),
            Hook::LongJump => handle_long_jump(frame.get_argument(0) as *const u64, return_slot as u64),
            Hook::Landing => handle_landing(frame.get_argument(0), return_slot as u64),
            Hook::SetContext => handle_set_context(frame.get_argument(0) as *const u64, return_slot as u64),
        }
    }
}

/// A timed function has tail-called one that looks at its return address. The timed call ends here.
unsafe fn reveal_caller(return_slot: *mut u64) {
    // SAFETY: at a function's entry this is the top of the stack.
    if let Some(caller) = call_sites::resolve_stub(unsafe { return_slot.read_unaligned() }) {
        // SAFETY: as above; and the stub would have returned to the same address.
        unsafe { return_slot.write_unaligned(caller) };
        probes::close_frames(Code::EXIT, return_slot as u64);
    }
}

/// The loader calls its hook again when it is done.
fn is_loader_updating() -> bool {
    const RT_CONSISTENT: u32 = 0;
    let state = get_settings().loader_state.load(Relaxed) as *const u32;
    // SAFETY: the server set it to a field of the loader's, which is never unloaded.
    !state.is_null() && unsafe { state.read_volatile() } != RT_CONSISTENT
}

fn force_slow_path(reason: SlowPathReason, probe: u32) {
    if let Some(local) = threads::get_local() {
        local.force_slow_path(reason, probe);
    }
}

fn handle_clone(flags: u64, probe: u32) {
    get_shared().control.clone_count.fetch_add(1, Relaxed);
    if flags & (CLONE_VM | CLONE_SETTLS) == CLONE_VM {
        force_slow_path(
            if flags & CLONE_VFORK == 0 { SlowPathReason::SharedWithChild } else { SlowPathReason::UntilParentResumes },
            probe,
        );
    }
}

fn handle_system_call(frame: &HookFrame, probe: u32) {
    match frame.get_argument(0) {
        system_call::CLONE => handle_clone(frame.get_argument(1), probe),
        system_call::FORK => handle_clone(0, probe),
        system_call::VFORK | system_call::CLONE3 => handle_clone(CLONE_VM | CLONE_VFORK, probe),
        system_call::EXECVE | system_call::EXECVEAT => requests::report_exec(),
        system_call::PRCTL => handle_prctl(frame.get_argument(1) as u32, frame.get_argument(2) as u32),
        system_call::SECCOMP if frame.get_argument(1) as u32 == SECCOMP_SET_MODE_FILTER => handle_seccomp(false),
        // Libraries test for the system call by passing flags that strict mode rejects.
        system_call::SECCOMP
            if frame.get_argument(1) as u32 == SECCOMP_SET_MODE_STRICT && frame.get_argument(2) as u32 == 0 =>
        {
            handle_seccomp(true)
        }
        _ => {}
    }
}

fn handle_prctl(option: u32, argument: u32) {
    if option == PR_SET_SECCOMP {
        handle_seccomp(argument == SECCOMP_MODE_STRICT);
    } else if option == PR_SET_SYSCALL_USER_DISPATCH && argument != PR_SYS_DISPATCH_OFF {
        get_settings().system_calls_forbidden.store(1, Relaxed);
    } else if option == PR_SET_TSC && argument == PR_TSC_SIGSEGV {
        // New threads inherit this, so disabling one thread is not enough.
        disable_tracing();
        get_shared().control.clock_forbidden.store(1, Relaxed);
        get_data().run.safepoints.is_clock_disabled.store(1, Relaxed);
    }
}

/// Strict mode also disables the TSC.
fn handle_seccomp(is_strict: bool) {
    get_settings().system_calls_forbidden.store(1, Relaxed);
    if is_strict {
        force_slow_path(SlowPathReason::ClockDisabled, 0);
        get_data().run.safepoints.is_clock_disabled.store(1, Relaxed);
    }
}

unsafe fn handle_sigaction(signal: u32, action: *const u64) {
    const SIG_IGN: u64 = 1;
    let fault_signals = const {
        let mut mask = 0u64;
        let mut index = 0;
        while index < FAULT_SIGNALS.len() {
            mask |= 1 << FAULT_SIGNALS[index];
            index += 1;
        }
        mask
    };
    if fault_signals.unbounded_shr(signal) & 1 == 1 && !action.is_null() {
        // SAFETY: the handler is the first word of the structure, which the C library reads next.
        let handler = unsafe { action.read_unaligned() };
        if handler > SIG_IGN {
            send_request_if_owner(Hook::Sigaction, handler);
        }
    }
}

fn read_pointer_guard() -> Option<u64> {
    let kind = get_settings().pointer_guard_kind.load(Relaxed);
    let location = get_settings().pointer_guard_location.load(Relaxed);
    // SAFETY: the server took the location from glibc's `__sigsetjmp`, which has read the same words for this jump.
    unsafe {
        match kind {
            _ if kind == PointerGuardKind::ThreadOffset as u64 => Some(arch::read_thread_word(location)),
            _ if kind == PointerGuardKind::Direct as u64 => Some((location as *const u64).read_unaligned()),
            _ if kind == PointerGuardKind::Indirect as u64 => {
                Some((location as *const *const u64).read_unaligned().read_unaligned())
            }
            _ => None,
        }
    }
}

unsafe fn handle_long_jump(jump_buffer: *const u64, stack_pointer: u64) {
    // SAFETY: the C library reads the same word next.
    let stored = unsafe { jump_buffer.byte_add(jmp_buf::STACK_POINTER_OFFSET).read_unaligned() };
    let destination = match read_pointer_guard() {
        Some(guard) => stored.rotate_right(jmp_buf::ROTATION_BITS) ^ guard,
        None if get_settings().pointer_guard_kind.load(Relaxed) == PointerGuardKind::Unmangled as u64 => stored,
        None => return,
    };
    if is_near_jump(stack_pointer, destination) || record_handler_exit(stack_pointer, destination) {
        probes::close_frames(Code::UNWOUND, destination.wrapping_sub(8));
    }
}

/// Contexts are mostly fibers, whose frames live on however near their stacks are.
unsafe fn handle_set_context(context: *const u64, stack_pointer: u64) {
    // SAFETY: `setcontext` reads the same word next.
    let destination = unsafe { context.byte_add(UCONTEXT_STACK_POINTER_OFFSET).read_unaligned() };
    if record_handler_exit(stack_pointer, destination) {
        probes::close_frames(Code::UNWOUND, destination.wrapping_sub(8));
    }
}

fn is_near_jump(source: u64, destination: u64) -> bool {
    destination.wrapping_sub(source) < MAX_SAME_STACK_JUMP_BYTES
}

/// Returns whether a jump between these stack pointers is known to leave the alternate signal stack. Addresses alone
/// cannot tell that from a switch to a fiber, after which the source's frames are still the callers.
#[inline(always)]
fn record_handler_exit(source: u64, destination: u64) -> bool {
    let (stack_pointer, size_units) = match kernel::query_signal_stack() {
        SignalStack::Active { end, size } if end.wrapping_sub(destination) > size => {
            (end, (size / SIGNAL_STACK_UNIT_BYTES).min((1 << SITE_BITS) - 1) as u32)
        }
        SignalStack::Unknown if destination < source => (source, 0),
        _ => return false,
    };
    probes::close_frames_at_site(Code::HANDLER_EXIT, stack_pointer, size_units);
    size_units != 0
}

unsafe fn handle_landing(context: u64, stack_pointer: u64) {
    let field = context.wrapping_add(UNWIND_CONTEXT_CFA.into());
    // SAFETY: the server checked the offset against this unwinder's own `_Unwind_GetCFA`.
    let landing_stack_pointer = unsafe { (field as *const u64).read_unaligned() };
    if !is_near_jump(stack_pointer, landing_stack_pointer) {
        record_handler_exit(stack_pointer, landing_stack_pointer);
    }
    probes::close_frames(Code::UNWOUND, landing_stack_pointer.wrapping_sub(8));
}

fn send_request_if_owner(hook: Hook, value: u64) {
    if threads::get_local().is_some_and(|local| local.may_record()) {
        requests::send_request(hook, value);
    }
}

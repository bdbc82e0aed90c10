//! The slow paths of entry and exit probes. The assembly handles only the common case.

use super::capture::ValueWriter;
use super::counter_snapshots::CounterSnapshot;
use super::state::{get_data, get_settings, is_tracing_enabled};
use super::{buffers, call_counts, call_sites, kernel, requests, threads};
use crate::abi::capture::CaptureConfig;
use crate::abi::private::{Descriptor, MAX_PROBES};
use crate::abi::record::{Code, Record, TAIL_CALL_SITE};
use crate::abi::shared::{CounterKey, ThreadLocal, ThreadState, UntimedReason};
use crate::arch::SpilledRegisters;
use core::sync::atomic::Ordering::Relaxed;

/// A call that belongs in the trace.
struct Call {
    local: &'static ThreadLocal,
    thread: &'static ThreadState,
    probe: usize,
    descriptor: Descriptor,
    capture: CaptureConfig,
    function: u32,
}

impl Call {
    /// If no `ThreadState` can be allocated, counts the call and returns `None`.
    #[inline(always)]
    fn begin(probe: u32) -> Option<Self> {
        if !requests::is_tracing() {
            return None;
        }
        let probe = probe as usize % MAX_PROBES;
        let descriptor = Descriptor(get_data().run.descriptors[probe].load(Relaxed));
        let function = descriptor.code().as_entry()?;
        if descriptor.0 & Descriptor::IDLE != 0 {
            return None;
        }
        let local = threads::get_local();
        if local.is_some_and(|local| !local.may_record_at(probe)) {
            return None;
        }
        let (Some(local), Some(thread)) = (local, local.and_then(ThreadLocal::get_state)) else {
            let reason =
                if descriptor.0 & Descriptor::COUNT == 0 { UntimedReason::BuffersFull } else { UntimedReason::ByMode };
            call_counts::count_in_shared_table(CounterKey::new(function, reason));
            return None;
        };
        let has_capture = descriptor.0 & Descriptor::HAS_CAPTURE != 0;
        let capture = CaptureConfig(if has_capture { get_data().run.capture_configs[probe].load(Relaxed) } else { 0 });
        Some(Self { local, thread, probe, descriptor, capture, function })
    }

    #[inline(always)]
    fn count(&self, reason: UntimedReason) {
        // The recording has ended while this call waited for a buffer, so nothing of it is lost.
        if reason == UntimedReason::BuffersFull && !is_tracing_enabled() {
            return;
        }
        call_counts::count(self.local, self.thread, self.probe, self.function, reason);
    }

    /// Whether there are root functions and this call is outside them. The call of a root function starts a root scope.
    #[inline(always)]
    fn is_outside_roots(&self, stack_pointer: u64) -> bool {
        if get_settings().needs_root.load(Relaxed) == 0 {
            return false;
        }
        if stack_pointer > self.thread.root.load(Relaxed) && self.capture.0 & CaptureConfig::ROOT != 0 {
            self.thread.root.store(stack_pointer, Relaxed);
            self.local.counters.store(0, Relaxed);
        }
        self.thread.root.load(Relaxed) == 0
    }

    /// Records the entry, and returns the site whose stub is to call the function, if any.
    ///
    /// # Safety
    /// As for `enter`; and the pointer is aligned.
    #[inline(always)]
    unsafe fn record_entry(&self, return_slot: *const u64) -> Result<Option<u32>, UntimedReason> {
        // SAFETY: it points at the top of this thread's stack.
        let return_address = unsafe { *return_slot };
        let stack_pointer = return_slot as u64;
        let snapshot = (self.capture.0 & CaptureConfig::SNAPSHOT_AT_ENTRY != 0)
            .then(|| CounterSnapshot::before_entry(self.thread));
        let tail_caller = call_sites::resolve_stub(return_address);
        // After a tail call, a stub that knows this function replaces the tail caller's.
        let site = match (tail_caller, self.capture.affects_exit()) {
            (_, true) => {
                Some(call_sites::find_or_add_capture_site(tail_caller.unwrap_or(return_address), self.probe as u32))
            }
            (None, false) => Some(call_sites::find_or_add(return_address)),
            (Some(_), false) => None,
        };
        let site = site.map(|site| site.ok_or(UntimedReason::UnsafeCaller)).transpose()?;
        let recorded_site = site.filter(|_| tail_caller.is_none()).unwrap_or(TAIL_CALL_SITE);
        let writer = ValueWriter { local: self.local, thread: self.thread, stack_pointer };
        if self.capture.get_entry_program() != 0 {
            // SAFETY: the slow path has saved the registers.
            let registers = unsafe { SpilledRegisters::new(return_slot) };
            writer.run(self.capture.get_entry_program(), &registers).ok_or(UntimedReason::BuffersFull)?;
        }
        let slot = match snapshot {
            Some(snapshot) => snapshot.at_entry(&writer),
            None => buffers::reserve(self.local, self.thread),
        };
        let slot = slot.ok_or(UntimedReason::BuffersFull)?;
        slot.write(Record::new(self.descriptor.code(), kernel::read_ticks(), stack_pointer, recorded_site));
        Ok(site)
    }
}

/// Returns the stub that is to call the function, or 0 to leave the stack alone.
///
/// # Safety
/// `return_slot` is the stack pointer at the function's entry, and the caller is the slow path of `probes.s`.
pub unsafe extern "C" fn enter<const HAS_CAPTURE: bool>(probe: u32, return_slot: *const u64) -> u64 {
    let Some(call) = Call::begin(probe) else { return 0 };
    let call = Call { capture: if HAS_CAPTURE { call.capture } else { CaptureConfig(0) }, ..call };
    let timed = if call.is_outside_roots(return_slot as u64) {
        Err(UntimedReason::OutsideRoots)
    } else if call.descriptor.0 & Descriptor::COUNT != 0 {
        Err(UntimedReason::ByMode)
    } else if !return_slot.is_aligned() {
        // A record does not store the low bits of the stack pointer.
        Err(UntimedReason::UnsafeCaller)
    } else {
        // SAFETY: the caller guarantees the same preconditions, and `return_slot` is aligned.
        unsafe { call.record_entry(return_slot) }
    };
    match timed {
        Ok(site) => site.map_or(0, call_sites::get_stub_address),
        Err(reason) => count_instead(probe, return_slot as u64, reason),
    }
}

/// Looks the call up again, so that the deepest paths use less stack. Returns 0, as `enter` does.
#[inline(never)]
fn count_instead(probe: u32, stack_pointer: u64, reason: UntimedReason) -> u64 {
    let Some(call) = Call::begin(probe) else { return 0 };
    if call.capture.0 & CaptureConfig::ROOT != 0 {
        leave_root(call.local, call.thread, stack_pointer);
    }
    call.count(reason);
    0
}

/// The entry of a function whose return address must never be touched. Returns 0, as `enter` would.
pub extern "C" fn count(probe: u32) -> u64 {
    if let Some(call) = Call::begin(probe) {
        let needs_root = get_settings().needs_root.load(Relaxed) != 0 && call.thread.root.load(Relaxed) == 0;
        call.count(if needs_root { UntimedReason::OutsideRoots } else { UntimedReason::ByMode });
    }
    0
}

pub extern "C" fn leave(stack_pointer: u64) {
    close_frames(Code::EXIT, stack_pointer);
}

/// # Safety
/// The caller is the slow path of `probes.s`, which came with `stack_pointer` from the stub of this site.
pub unsafe extern "C" fn leave_with_capture(stack_pointer: *const u64, site: u32) {
    let probe = call_sites::get_capture_probe(site).load(Relaxed) as usize % MAX_PROBES;
    let capture = CaptureConfig(get_data().run.capture_configs[probe].load(Relaxed));
    let needs_snapshot = |_: &ThreadState| capture.0 & CaptureConfig::SNAPSHOT_AT_EXIT != 0;
    close_frames_with(stack_pointer as u64, 0, needs_snapshot, |writer| {
        let function = Descriptor(get_data().run.descriptors[probe].load(Relaxed))
            .code()
            .as_entry()
            .filter(|_| capture.get_exit_program() != 0);
        let Some(function) = function else { return Some(Code::EXIT) };
        // SAFETY: the slow path has saved the registers.
        writer.run(capture.get_exit_program(), &unsafe { SpilledRegisters::new(stack_pointer) })?;
        writer.emit(Some(function.into())).map(|()| Code::EXIT_WITH_VALUES)
    });
}

#[inline(always)]
pub fn close_frames(code: Code, stack_pointer: u64) {
    close_frames_at_site(code, stack_pointer, 0);
}

#[inline(never)]
pub fn close_frames_at_site(code: Code, stack_pointer: u64, site: u32) {
    let needs_snapshot = |thread: &ThreadState| code == Code::UNWOUND && thread.snapshots_taken.load(Relaxed) != 0;
    close_frames_with(stack_pointer, site, needs_snapshot, |_| Some(code));
}

/// `prepare` writes the values that precede the record, and returns the record's code.
#[inline(always)]
fn close_frames_with(
    stack_pointer: u64,
    site: u32,
    needs_snapshot: impl FnOnce(&ThreadState) -> bool,
    prepare: impl FnOnce(&ValueWriter) -> Option<Code>,
) {
    if !requests::is_tracing() {
        return;
    }
    let Some(local) = threads::get_local().filter(|local| local.may_record()) else { return };
    // Read first, so that a wait for a buffer does not lengthen the call.
    let ticks = kernel::read_ticks();
    let Some(thread) = local.get_state() else { return };
    let writer = ValueWriter { local, thread, stack_pointer };
    let snapshot = needs_snapshot(thread).then(|| CounterSnapshot::at_exit(&writer));
    let code = prepare(&writer);
    match code.and_then(|code| Some((code, buffers::reserve(local, thread)?))) {
        Some((code, slot)) => slot.write(Record::new(code, ticks, stack_pointer, site)),
        None if !matches!(code, Some(Code::UNWOUND | Code::HANDLER_EXIT)) && is_tracing_enabled() => {
            _ = thread.lost_exits.fetch_add(1, Relaxed)
        }
        None => {}
    }
    if let Some(snapshot) = snapshot {
        snapshot.after_exit();
    }
    if get_settings().needs_root.load(Relaxed) != 0 {
        leave_root(local, thread, stack_pointer);
    }
}

/// Outside the roots, entries go down the slow path once, and are then counted by their trampolines.
fn leave_root(local: &ThreadLocal, thread: &ThreadState, stack_pointer: u64) {
    if stack_pointer >= thread.root.load(Relaxed) {
        thread.root.store(0, Relaxed);
        local.thread.store(0, Relaxed);
    }
}

//! The clock and the agent's few system calls.

use super::state::{get_settings, get_shared};
use crate::abi::x86_64::system_call;
use crate::arch;
use core::sync::atomic::Ordering::Relaxed;
use core::sync::atomic::{AtomicU32, AtomicU64};

pub const POLL_NANOSECONDS: u32 = 10_000_000;

const FUTEX_WAIT: u64 = 0;
const FUTEX_WAKE: u64 = 1;
const CLOCK_MONOTONIC: i32 = 1;

/// Keeps the compiler from filling the structure through a vector register.
#[repr(C)]
struct Timespec {
    seconds: u64,
    nanoseconds: u64,
}

impl Timespec {
    fn from_nanoseconds(nanoseconds: u64) -> Self {
        Self { seconds: core::hint::black_box(0), nanoseconds }
    }
}

/// Returns `None` where a seccomp filter might reject the call.
///
/// # Safety
/// The arguments must be valid for the call.
unsafe fn make_system_call<const COUNT: usize>(number: u64, arguments: [u64; COUNT]) -> Option<u64> {
    if get_settings().system_calls_forbidden.load(Relaxed) != 0 {
        return None;
    }
    // SAFETY: the caller guarantees valid arguments.
    Some(unsafe { arch::make_system_call(number, arguments) })
}

pub fn get_cached_thread_id() -> u32 {
    // SAFETY: the server found the thread id at this offset.
    match unsafe { arch::read_thread_word(get_settings().thread_id_offset.load(Relaxed)) as u32 } {
        // Before 2.34, glibc stores the first thread's only once libpthread is loaded.
        0 => get_shared().control.process_id.load(Relaxed),
        id => id,
    }
}

/// Copies `length` bytes from an address that may be invalid. Only the kernel can do that without a fault while other
/// threads unmap memory.
///
/// # Safety
/// `to` must be valid for `length` bytes.
pub unsafe fn copy_checked(from: u64, to: *mut u8, length: usize) -> bool {
    let local = [to as u64, length as u64];
    let remote = [from, length as u64];
    let arguments = [get_cached_thread_id().into(), &raw const local as u64, 1, &raw const remote as u64, 1];
    get_settings().memory_reads_forbidden.load(Relaxed) == 0
        // SAFETY: the kernel writes only to `to`, which the caller guarantees to be valid.
        && unsafe { make_system_call(system_call::PROCESS_VM_READV, arguments) } == Some(length as u64)
}

/// Unlike the C library's cached id, this distinguishes a `vfork` child from its parent.
pub fn get_kernel_thread_id() -> Option<u32> {
    // SAFETY: it takes no arguments.
    unsafe { make_system_call(system_call::GETTID, []) }.map(|id| id as u32)
}

/// Where a thread is executing, relative to its alternate signal stack.
pub enum SignalStack {
    Active {
        end: u64,
        size: u64,
    },
    Inactive,
    /// It has none, `SS_AUTODISARM` hides it, or the query is forbidden.
    Unknown,
}

#[inline(always)]
pub fn query_signal_stack() -> SignalStack {
    const SS_ONSTACK: u32 = 1;
    const SS_DISABLE: u32 = 2;
    // Keeps the compiler from filling the structure through a vector register.
    let stack = [
        AtomicU64::new(core::hint::black_box(0)),
        AtomicU64::new(SS_DISABLE.into()),
        AtomicU64::new(core::hint::black_box(0)),
    ];
    let is_read = get_settings().stack_queries_forbidden.load(Relaxed) == 0
        // SAFETY: the kernel writes only to `stack`, which has the size of a `stack_t`.
        && unsafe { make_system_call(system_call::SIGALTSTACK, [0, stack.as_ptr() as u64]) } == Some(0);
    if !is_read {
        return SignalStack::Unknown;
    }
    let [start, flags, size] = &stack;
    let size = size.load(Relaxed);
    match flags.load(Relaxed) as u32 & (SS_ONSTACK | SS_DISABLE) {
        SS_ONSTACK => SignalStack::Active { end: start.load(Relaxed).wrapping_add(size), size },
        0 => SignalStack::Inactive,
        _ => SignalStack::Unknown,
    }
}

/// Returns whether it could fill `buffer`.
#[inline(always)]
pub fn read_thread_usage(buffer: &[AtomicU64; 18]) -> bool {
    const RUSAGE_THREAD: u64 = 1;
    // SAFETY: `buffer` has the size of a `struct rusage`.
    unsafe { make_system_call(system_call::GETRUSAGE, [RUSAGE_THREAD, buffer.as_ptr() as u64]) == Some(0) }
}

#[inline(always)]
pub fn read_thread_cpu_ns(buffer @ [seconds, nanoseconds]: &[AtomicU64; 2]) -> Option<u64> {
    const CLOCK_THREAD_CPUTIME_ID: u64 = 3;
    // SAFETY: `buffer` has the size of a `struct timespec`.
    let result =
        unsafe { make_system_call(system_call::CLOCK_GETTIME, [CLOCK_THREAD_CPUTIME_ID, buffer.as_ptr() as u64]) };
    let ns = || seconds.load(Relaxed).wrapping_mul(1_000_000_000).wrapping_add(nanoseconds.load(Relaxed));
    (result == Some(0)).then(ns)
}

/// Waits until `word` no longer holds `value`, for at most `timeout_ns`, which must be below one second.
pub fn wait_for_change(word: &AtomicU32, value: u32, timeout_ns: u32) {
    let timeout = Timespec::from_nanoseconds(timeout_ns.into());
    // SAFETY: the kernel only reads `word` and `timeout`.
    unsafe {
        make_system_call(
            system_call::FUTEX,
            [word.as_ptr() as u64, FUTEX_WAIT, value.into(), &raw const timeout as u64],
        )
    };
    core::hint::spin_loop();
}

pub fn wake(word: &AtomicU32) {
    // SAFETY: the kernel uses only the address.
    unsafe { make_system_call(system_call::FUTEX, [word.as_ptr() as u64, FUTEX_WAKE, 1, 0]) };
}

pub fn read_ticks() -> u64 {
    read_clock(false)
}

/// For the deepest paths: the vDSO can take 150 bytes of stack, and the system call takes none.
pub fn read_ticks_without_vdso() -> u64 {
    read_clock(true)
}

#[inline(always)]
fn read_clock(avoids_vdso: bool) -> u64 {
    let function = get_settings().clock_function.load(Relaxed);
    if function == 0 {
        return arch::read_cycle_counter();
    }
    let mut time = Timespec::from_nanoseconds(0);
    let is_read = avoids_vdso
        && get_settings().usage_queries_forbidden.load(Relaxed) == 0
        // SAFETY: the kernel writes only to `time`.
        && unsafe { make_system_call(system_call::CLOCK_GETTIME, [CLOCK_MONOTONIC as u64, &raw mut time as u64]) } == Some(0);
    if !is_read {
        // SAFETY: the server set this to the vDSO's `clock_gettime`, which like all kernel code leaves the vector
        // registers alone.
        unsafe {
            core::mem::transmute::<u64, extern "C" fn(i32, *mut Timespec) -> i32>(function)(
                CLOCK_MONOTONIC,
                &raw mut time,
            )
        };
    }
    time.seconds.wrapping_mul(1_000_000_000).wrapping_add(time.nanoseconds)
}

/// The timestamp at which a wait times out.
#[derive(Clone, Copy)]
pub struct Deadline(u64);

impl Deadline {
    pub fn in_milliseconds(milliseconds: u64) -> Self {
        Self::after(read_ticks_without_vdso(), milliseconds)
    }

    pub fn after(start: u64, milliseconds: u64) -> Self {
        Self(start.wrapping_add(milliseconds.wrapping_mul(get_settings().ticks_per_millisecond.load(Relaxed))))
    }

    pub fn has_passed(self) -> bool {
        read_ticks_without_vdso().wrapping_sub(self.0) as i64 >= 0
    }
}

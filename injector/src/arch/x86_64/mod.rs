//! The x86-64 implementation of the architecture interface.

pub(crate) mod arguments;
mod branches;
mod c_library;
mod cfa_rules;
mod code_hash;
mod decode;
pub(crate) mod go_trampoline;
mod planner;
mod pointer_guard;
mod registers;
pub(crate) mod remote_call;
pub(crate) mod safepoint;
pub(crate) mod signal_frames;
pub(crate) mod trampoline;
pub(crate) mod unwinding;

pub use arguments::RSP;
pub use branches::MachineCode;
pub use planner::{
    Callees, CallerReport, CodeWrite, DisplacementOverflow, ExecHookPlan, GoPlan, GoProbe, PaddingJump, Patch,
    PatchBytes, Plan, PlanOptions, Planner, RelocatedInstruction,
};
pub use registers::{RESTART_IF_ALLOWED, RESTART_UNLESS_HANDLED, RESTART_WITH_DEADLINE, Registers, SYSTEM_CALL_BYTES};
pub use unwinding::SIGNAL_RETURN;

pub(crate) use attach_agent::abi::x86_64::{
    RED_ZONE_BYTES, RSEQ_SIGNATURE, RemoteCallHeader, TransferFrame, system_call,
};
pub(crate) use c_library::{
    NONGNU_LIBUNWIND_SYMBOL, THREAD_ID_OFFSETS, find_first_entry_point_return, find_last_entry_point_call,
    has_libgcc_unwinder,
};
pub(crate) use decode::{
    InstructionScanner, list_loaded_addresses, list_system_call_numbers, may_contain_call, violates_c_convention,
};
pub(crate) use planner::{GoFunctionBody, ModuleAnalysis, list_exec_sites};
pub(crate) use pointer_guard::find_pointer_guard;
pub(crate) use registers::SYSTEM_CALL_INSTRUCTION;

pub(crate) const ELF_MACHINE: u16 = libc::EM_X86_64;

/// `AUDIT_ARCH_X86_64`, the value of `seccomp_data.arch`.
pub(crate) const AUDIT_ARCH: u32 = 0xc000_003e;

/// The offset of `tid` in glibc's `struct pthread`.
pub(crate) const GLIBC_THREAD_ID_OFFSET: u64 = 0x2d0;

/// Reads the time stamp counter.
#[inline]
#[allow(unsafe_code)]
pub(crate) fn read_cycle_counter() -> u64 {
    // SAFETY: every x86-64 CPU has the instruction, and it accesses no memory.
    unsafe { std::arch::x86_64::_rdtsc() }
}

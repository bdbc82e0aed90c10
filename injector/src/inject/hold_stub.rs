//! Hold stubs: code that a starting program reaches through a redirected function pointer, and at which we stop it.
//!
//! A stub reports its arrival with `getpid`, which stops a thread that runs under `PTRACE_SYSCALL`, and then jumps to
//! the pointer's original target. Without a tracer it costs only that system call. Stubs stay mapped, since a thread
//! may be inside one.

use super::Target;
use crate::address::TargetAddr;
use crate::arch::SYSTEM_CALL_BYTES;
use crate::arch::remote_call::{HOLD_REPORT, HoldOrder, SYSTEM_CALL_NOP, encode_hold_stub};
use crate::process::memory::Memory;
use std::io;

pub(super) const REPORT_SYSTEM_CALL: i64 = libc::SYS_getpid;
pub(super) const MAX_STUB_BYTES: u64 = 64;

/// A stub that leads to one function of the program's.
#[derive(Clone, Copy)]
pub(super) struct HoldStub {
    /// The address after the stub's `syscall`.
    pub hold_address: TargetAddr,
}

impl HoldStub {
    /// The main thread must be stopped, as for `disable_report`. `address` needs space for [`MAX_STUB_BYTES`].
    pub fn write(target: Target, address: TargetAddr, function: TargetAddr, order: HoldOrder) -> io::Result<Self> {
        let (prefix, suffix) = encode_hold_stub(function, order);
        target.memory.write_code(target.pid, address, &[&prefix, HOLD_REPORT, &suffix].concat())?;
        Ok(Self { hold_address: address + (prefix.len() + HOLD_REPORT.len()) as u64 })
    }

    /// Makes the stub skip its system call, also for a thread that has entered it already.
    pub fn disable_report(&self, target: Target) -> io::Result<()> {
        target.memory.write_code(target.pid, self.hold_address - SYSTEM_CALL_BYTES, SYSTEM_CALL_NOP)
    }
}

/// Whether a thread has just reported from a stub. It can then call whatever a constructor can.
pub(super) fn is_at_hold_point(memory: &Memory, registers: &crate::arch::Registers) -> bool {
    registers.system_call_number() == REPORT_SYSTEM_CALL && follows_report(memory, registers.pc())
}

pub(super) fn follows_report(memory: &Memory, pc: TargetAddr) -> bool {
    memory.read_up_to(pc - HOLD_REPORT.len() as u64, HOLD_REPORT.len()) == HOLD_REPORT
}

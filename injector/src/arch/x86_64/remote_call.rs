//! The register conventions of the agent's `remote_call.s`, and the code of hold stubs.

use super::registers::Registers;
use crate::address::TargetAddr;
use attach_agent::abi::x86_64::RemoteCallHeader;
use libc::user_regs_struct;
use std::mem::offset_of;

/// A function call that `attach_remote_function_call` makes.
pub(crate) struct FunctionCall {
    pub function: TargetAddr,
    pub arguments: [u64; 4],
    pub stack: TargetAddr,
    /// The address of the thread's `errno`, and the value to restore there afterwards.
    pub errno: (TargetAddr, u64),
    /// The same for its pending `dlerror`, which is 0 during the call.
    pub dlerror: (TargetAddr, u64),
}

impl Registers {
    /// For entering the remote call code at `entry`. If the server dies, that code closes `descriptor`, and then
    /// restores the thread or, if `is_helper_thread`, exits.
    pub(crate) fn for_remote_entry(self, entry: TargetAddr, descriptor: u64, is_helper_thread: bool) -> Self {
        Self(user_regs_struct { rip: entry.0, rbx: descriptor, r12: is_helper_thread.into(), ..self.0 })
            .without_system_call()
    }

    /// Loads the operands of a `syscall` instruction that has not run yet.
    pub(crate) fn with_pending_system_call(self, number: i64, [rdi, rsi, rdx, r10, r8, r9]: [u64; 6]) -> Self {
        Self(user_regs_struct { rax: number as u64, rdi, rsi, rdx, r10, r8, r9, ..self.0 })
    }

    pub(crate) fn with_function_call(self, call: &FunctionCall) -> Self {
        let [rdi, rsi, r9, r10] = call.arguments;
        let FunctionCall { errno: (TargetAddr(r15), r14), dlerror: (TargetAddr(rbp), r13), .. } = *call;
        let rcx = is_x86_feature_detected!("xsave").into();
        Self(user_regs_struct {
            r11: call.function.0,
            rsp: call.stack.0,
            rdi,
            rsi,
            r9,
            r10,
            rcx,
            r15,
            r14,
            rbp,
            r13,
            ..self.0
        })
    }

    /// Valid at the system call that follows the return of a [`FunctionCall`].
    pub(crate) fn function_call_result(&self) -> u64 {
        self.0.r8
    }

    /// The first argument of a function call.
    pub(crate) fn first_argument(&self) -> u64 {
        self.0.rdi
    }

    /// The result of the function that has returned to a [`HoldOrder::AtReturn`] stub, at its report.
    pub(crate) fn get_held_result(&self) -> u64 {
        self.0.r10
    }

    pub(crate) fn with_held_result(self, value: u64) -> Self {
        Self(user_regs_struct { r10: value, ..self.0 })
    }

    /// The start of a [`RemoteCallHeader`] that restores these registers and `signal_mask`.
    pub(crate) fn encode_remote_call_header(&self, signal_mask: u64) -> Vec<u8> {
        let user_regs_struct {
            rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip, ..
        } = self.0;
        let registers = [rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, r8, r9, r10, r11, r12, r13, r14, r15, rip];
        const { assert!(offset_of!(RemoteCallHeader, name) == 19 * 8) };
        [RemoteCallHeader::MAGIC].into_iter().chain(registers).chain([signal_mask]).flat_map(u64::to_le_bytes).collect()
    }
}

/// `movabs r11, "attach"; mov eax, SYS_getpid; syscall`, which overwrites rax, rcx and r11. The constant distinguishes a
/// hold stub from the program's own code.
pub(crate) const HOLD_REPORT: &[u8] = b"\x49\xBBattach\0\0\xB8\x27\0\0\0\x0F\x05";

/// A no-op with the length of the `syscall` instruction.
pub(crate) const SYSTEM_CALL_NOP: &[u8] = b"\x66\x90";

/// Where a hold stub reports, relative to the code that the redirected pointer named.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum HoldOrder {
    Before,
    After,
    /// The pointer is a return address.
    AtReturn,
}

/// The code before and after [`HOLD_REPORT`] in a stub that leads to `function`.
pub(crate) fn encode_hold_stub(TargetAddr(function): TargetAddr, order: HoldOrder) -> (Vec<u8>, Vec<u8>) {
    // movabs r11, function
    let load = [&b"\x49\xBB"[..], &function.to_le_bytes()].concat();
    match order {
        // mov r10, rcx; and after the report, mov rcx, r10; jmp r11. rcx may hold an argument.
        HoldOrder::Before => (b"\x49\x89\xCA".to_vec(), [b"\x4C\x89\xD1", &load[..], b"\x41\xFF\xE3"].concat()),
        // push rbp; mov rbp, rsp; call r11; pop rbp; and after the report, ret
        HoldOrder::After => ([b"\x55\x48\x89\xE5", &load[..], b"\x41\xFF\xD3\x5D"].concat(), b"\xC3".to_vec()),
        // mov r10, rax; and after the report, mov rax, r10; jmp r11
        HoldOrder::AtReturn => (b"\x49\x89\xC2".to_vec(), [b"\x4C\x89\xD0", &load[..], b"\x41\xFF\xE3"].concat()),
    }
}

//! The conventions between the agent and the tracer that are specific to x86-64.

pub const RED_ZONE_BYTES: i32 = 128;
pub const STUB_BYTES: u64 = 16;

/// Registers have their DWARF numbers: rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, r8 to r15, from 17 the vector registers,
/// and from 33 the x87 stack.
pub const RSP: u8 = 7;
pub const XMM0: u8 = 17;
pub const ST0: u8 = 33;

/// The number of a wider register selects its low 64 bits. Adding this selects the next 64.
pub const NEXT_REGISTER_WORD: u8 = 64;

/// Whether the DWARF register `number` holds an integer argument.
pub const fn is_argument_register(number: u8) -> bool {
    matches!(number, 1 | 2 | 4 | 5 | 8 | 9)
}

/// The slots in which a trampoline passes values to the agent, as offsets from the stack pointer at the function's
/// entry. The word at -8 stays free for the return address of a stub's `call`.
pub mod spill {
    pub const RAX: i32 = -16;
    pub const PROBE: i32 = -24;
    /// The slot in which `probes.s` saves each register, by DWARF number, in words below that stack pointer. It is 0
    /// for registers that are not saved. r12 to r15 are saved only at an entry that has a capture program.
    pub const REGISTER_SLOTS: [u8; 16] = [2, 6, 5, 0, 7, 8, 10, 0, 11, 12, 13, 14, 15, 16, 17, 18];

    pub const fn get_register_slot(number: u8) -> u8 {
        if (number as usize) < REGISTER_SLOTS.len() { REGISTER_SLOTS[number as usize] } else { 0 }
    }
}

/// How glibc stores the stack pointer in a `jmp_buf`: XORed with the pointer guard, and rotated left.
pub mod jmp_buf {
    pub const STACK_POINTER_OFFSET: usize = 0x30;
    pub const ROTATION_BITS: u32 = 17;
}

/// The offset of the stack pointer in a `ucontext_t`.
pub const UCONTEXT_STACK_POINTER_OFFSET: usize = 0xA0;

/// The offset of the frame's stack pointer in libgcc's `_Unwind_Context`.
pub const UNWIND_CONTEXT_CFA: u32 = 0x90;

/// The abort signature that glibc registers for restartable sequences.
pub const RSEQ_SIGNATURE: u32 = 0x5305_3053;

pub mod system_call {
    // The agent makes these system calls.
    pub const GETRUSAGE: u64 = 98;
    pub const SIGALTSTACK: u64 = 131;
    pub const GETTID: u64 = 186;
    pub const FUTEX: u64 = 202;
    pub const CLOCK_GETTIME: u64 = 228;
    pub const PROCESS_VM_READV: u64 = 310;

    // Its hook on `syscall` recognizes these.
    pub const RT_SIGACTION: u64 = 13;
    pub const CLONE: u64 = 56;
    pub const FORK: u64 = 57;
    pub const VFORK: u64 = 58;
    pub const EXECVE: u64 = 59;
    pub const PRCTL: u64 = 157;
    pub const SECCOMP: u64 = 317;
    pub const EXECVEAT: u64 = 322;
    pub const CLONE3: u64 = 435;
}

/// The data at the start of `remote_call.s`. With it, a thread restores its own state if the server dies during a
/// remote call.
#[repr(C)]
pub struct RemoteCallHeader {
    pub magic: u64,
    /// rax, rbx, rcx, rdx, rsi, rdi, rbp, rsp, r8 to r15, and rip.
    pub registers: [u64; 17],
    pub signal_mask: u64,
    /// The name argument of `memfd_create`.
    pub name: [u8; 16],
}

impl RemoteCallHeader {
    /// Lets a later server identify the code and remove it.
    pub const MAGIC: u64 = u64::from_le_bytes(*b"\x7fattach\x01");
}

/// The stack frame from which `transfers.s` completes a transfer that a ptrace stop has interrupted. The server writes
/// it below the thread's red zone.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct TransferFrame {
    /// The system call to make for each `iovec`, and its arguments for the current one.
    pub system_call: u64,
    pub arguments: [u64; 6],
    /// A `struct pollfd` to wait on before each system call, or 0 for no wait.
    pub poll_descriptor: u64,
    pub transferred_count: u64,
    /// The address of the next `iovec`, and the number that remain.
    pub next_piece: u64,
    pub remaining_piece_count: u64,
    /// The program's values of the six argument registers.
    pub saved_arguments: [u64; 6],
    pub return_address: u64,
}

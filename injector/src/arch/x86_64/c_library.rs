//! Facts about the C library, the loader and the unwinders that come from their machine code or their x86-64 layouts.

use crate::address::LinkAddr;
use crate::elf::ElfFile;
use iced_x86::{FlowControl, Register};

/// The offset of `tid` in the thread control block of glibc, of musl 1.2 and later, and of earlier musl.
pub(crate) const THREAD_ID_OFFSETS: [u64; 3] = [super::GLIBC_THREAD_ID_OFFSET, 0x30, 0x38];

/// A symbol that only the nongnu libunwind exports.
pub(crate) const NONGNU_LIBUNWIND_SYMBOL: &str = "_ULx86_64_step";

const MAX_ENTRY_POINT_BYTES: u64 = 256;

/// The return address of the first call that a loader's entry point makes, if it is the first word that it pushes.
pub(crate) fn find_first_entry_point_return(loader: &ElfFile) -> Option<LinkAddr> {
    let entry_point = loader.entry_point();
    let first = loader.decoder(entry_point..entry_point + MAX_ENTRY_POINT_BYTES).into_iter().find(|it| {
        it.flow_control() != FlowControl::Next || it.is_stack_instruction() || it.op0_register() == Register::RSP
    })?;
    first.is_call_near().then_some(LinkAddr(first.next_ip()))
}

/// The target of the last call that a loader's entry point makes before it jumps to the program.
pub(crate) fn find_last_entry_point_call(loader: &ElfFile) -> Option<LinkAddr> {
    let entry_point = loader.entry_point();
    let code = loader.decoder(entry_point..entry_point + MAX_ENTRY_POINT_BYTES).into_iter();
    let calls = code.take_while(|it| it.flow_control() != FlowControl::IndirectBranch).filter(|it| it.is_call_near());
    Some(LinkAddr(calls.last()?.near_branch_target()))
}

/// Whether `_Unwind_GetCFA` reads the very field that the agent's hook reads.
pub(crate) fn has_libgcc_unwinder(elf: &ElfFile) -> bool {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    // mov rax, [rdi + offset]; ret
    let expected =
        [&[0x48, 0x8b, 0x87][..], &attach_agent::abi::x86_64::UNWIND_CONTEXT_CFA.to_le_bytes(), &[0xc3]].concat();
    let code = elf.find_symbol("_Unwind_GetCFA").and_then(|symbol| elf.get_bytes_from(symbol.address));
    code.is_some_and(|code| code.strip_prefix(ENDBR64).unwrap_or(code).starts_with(&expected))
}

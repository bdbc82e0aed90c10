//! Where glibc keeps the word with which it mangles the stack pointer in a `jmp_buf`, according to its own code.

use crate::address::{LinkAddr, LoadBias};
use crate::elf::ElfFile;
use attach_agent::abi::private::PointerGuardKind;
use attach_agent::abi::x86_64::jmp_buf;
use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, OpKind, Register};

/// The guard's location, as the agent's settings take it. `None` unless `__sigsetjmp` does what the agent undoes.
pub fn find_pointer_guard(library: &ElfFile, bias: LoadBias) -> Option<(PointerGuardKind, u64)> {
    ["__sigsetjmp", "setjmp"].into_iter().find_map(|name| {
        let address = library.find_symbol(name)?.address;
        decode_pointer_guard(library.get_bytes_from(address)?, address, bias)
    })
}

/// Looks for `lea R, [rsp + 8]`, perhaps `mov S, [rip + slot]`, then `xor R, [guard]; rol R, 17; mov [rdi + 0x30], R`.
/// In musl the store follows the `lea` directly.
fn decode_pointer_guard(code: &[u8], address: LinkAddr, bias: LoadBias) -> Option<(PointerGuardKind, u64)> {
    let decoder = Decoder::with_ip(64, code, bias.to_target(address).0, DecoderOptions::NONE);
    let body: Vec<_> = decoder.into_iter().take_while(|it| it.flow_control() == FlowControl::Next).collect();
    let start = body.iter().position(|it| it.code() == Code::Lea_r64_m && has_operand(it, Register::RSP, 8))?;
    let stores_stack_pointer = |store: &Instruction| {
        store.code() == Code::Mov_rm64_r64
            && store.op1_register() == body[start].op0_register()
            && has_operand(store, Register::RDI, jmp_buf::STACK_POINTER_OFFSET as u64)
    };
    let (load, xor, rotate, store) = match &body[start + 1..] {
        [store, ..] if stores_stack_pointer(store) => return Some((PointerGuardKind::Unmangled, 0)),
        [load, xor, rotate, store, ..] if load.code() == Code::Mov_r64_rm64 => (Some(load), xor, rotate, store),
        [xor, rotate, store, ..] => (None, xor, rotate, store),
        _ => return None,
    };
    let is_mangling = [xor.code(), rotate.code()] == [Code::Xor_r64_rm64, Code::Rol_rm64_imm8]
        && [xor.op0_register(), rotate.op0_register()] == [body[start].op0_register(); 2]
        && u32::from(rotate.immediate8()) == jmp_buf::ROTATION_BITS
        && stores_stack_pointer(store);
    let displacement = xor.memory_displacement64();
    match (load, xor.segment_prefix()) {
        _ if !is_mangling => None,
        (None, Register::FS) if has_operand(xor, Register::None, displacement) => {
            Some((PointerGuardKind::ThreadOffset, displacement))
        }
        (None, Register::None) if xor.is_ip_rel_memory_operand() => Some((PointerGuardKind::Direct, displacement)),
        (Some(load), Register::None) if load.is_ip_rel_memory_operand() && has_operand(xor, load.op0_register(), 0) => {
            Some((PointerGuardKind::Indirect, load.memory_displacement64()))
        }
        _ => None,
    }
}

/// Whether the instruction's memory operand is `[base + displacement]`.
fn has_operand(instruction: &Instruction, base: Register, displacement: u64) -> bool {
    instruction.op_kinds().any(|kind| kind == OpKind::Memory)
        && (instruction.memory_base(), instruction.memory_index()) == (base, Register::None)
        && instruction.memory_displacement64() == displacement
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `xor rdx, fs:[0x30]`
    const XOR_THREAD_WORD: &[u8] = b"\x64\x48\x33\x14\x25\x30\0\0\0";

    /// `lea rdx, [rsp + 8]`, the `mangling`, `rol rdx, rotation_bits`, `mov [rdi + 0x30], rdx` and `ret`, at 0x5000.
    fn decode_mangling(mangling: &[u8], rotation_bits: u8) -> Option<(PointerGuardKind, u64)> {
        let parts: [&[u8]; _] =
            [b"\x48\x8D\x54\x24\x08", mangling, b"\x48\xC1\xC2", &[rotation_bits], b"\x48\x89\x57\x30\xC3"];
        decode_pointer_guard(&parts.concat(), LinkAddr(0x1000), LoadBias(0x4000))
    }

    #[test]
    fn each_guard_location_is_decoded() {
        assert_eq!(decode_mangling(XOR_THREAD_WORD, 17), Some((PointerGuardKind::ThreadOffset, 0x30)));
        // xor rdx, [rip + 0x100]
        assert_eq!(decode_mangling(b"\x48\x33\x15\0\x01\0\0", 17), Some((PointerGuardKind::Direct, 0x510C)));
        // mov r11, [rip + 0x100]; xor rdx, [r11]
        let through_slot = b"\x4C\x8B\x1D\0\x01\0\0\x49\x33\x13";
        assert_eq!(decode_mangling(through_slot, 17), Some((PointerGuardKind::Indirect, 0x510C)));
    }

    #[test]
    fn direct_store_of_the_stack_pointer_is_unmangled() {
        let code = b"\x48\x8D\x54\x24\x08\x48\x89\x57\x30\xC3";
        assert_eq!(decode_pointer_guard(code, LinkAddr(0x1000), LoadBias(0)), Some((PointerGuardKind::Unmangled, 0)));
    }

    #[test]
    fn unknown_mangling_gives_no_guard() {
        assert_eq!(decode_mangling(XOR_THREAD_WORD, 13), None);
        assert_eq!(decode_mangling(b"", 17), None);
        // xor rdx, [r11]
        assert_eq!(decode_mangling(b"\x49\x33\x13", 17), None);
    }
}

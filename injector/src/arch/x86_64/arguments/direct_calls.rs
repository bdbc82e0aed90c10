//! The direct calls of each function in a file.

use crate::address::LinkAddr;
use crate::elf::{ElfFile, ElfFunction, Functions};

const CALL_OPCODE: u8 = 0xE8;
const CALL_BYTES: u64 = 5;

/// The target and the address of each byte sequence that looks like a call of a function, sorted.
pub(crate) struct DirectCalls(Vec<(LinkAddr, LinkAddr)>);

impl DirectCalls {
    pub fn scan(elf: &ElfFile, functions: Functions<'_>) -> Self {
        let mut calls = Vec::new();
        for range in elf.list_code_ranges() {
            let bytes = elf.get_range_bytes(&range).unwrap_or_default();
            calls.extend(memchr::memchr_iter(CALL_OPCODE, bytes).filter_map(|offset| {
                let address = range.start + offset as u64;
                let distance = i32::from_le_bytes(*bytes[offset + 1..].first_chunk()?);
                let target = address + CALL_BYTES + distance as u64;
                functions.find_by_start(target).map(|_| (target, address))
            }));
        }
        calls.sort_unstable();
        Self(calls)
    }

    /// The addresses that follow the calls of `function`. Decoding the caller confirms each.
    pub fn list_return_addresses(
        &self,
        elf: &ElfFile,
        functions: Functions<'_>,
        function: &ElfFunction<'_>,
    ) -> impl Iterator<Item = LinkAddr> {
        let calls = &self.0[self.0.partition_point(|&(target, _)| target < function.address)..];
        let addresses =
            calls.iter().take_while(|&&(target, _)| target == function.address).map(|&(_, address)| address);
        let is_instruction = move |address: &LinkAddr| {
            let Some(caller) = functions.find_containing(*address) else { return false };
            let mut starts = elf.decoder(caller.range()).into_iter().map(|instruction| LinkAddr(instruction.ip()));
            starts.find(|start| start >= address) == Some(*address)
        };
        addresses.filter(is_instruction).map(|address| address + CALL_BYTES)
    }
}

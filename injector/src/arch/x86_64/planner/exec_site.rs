//! Finds the instructions that load the number of `execve` or `execveat` for a system call, and plans their hooks.
//!
//! Such an instruction has at least five bytes, so its patch displaces nothing else and no thread can be inside it.

use super::layout::PatchLayout;
use super::relocate::DisplacedCode;
use super::{ENTRY_ZONE_BYTES, JUMP_BYTES, Plan, PlanOptions, Planner, crosses_page};
use crate::address::LinkAddr;
use crate::elf::{ElfFile, FunctionIndex};
use iced_x86::{FlowControl, Mnemonic, Register};

const EXEC_SYSTEM_CALLS: [i64; 2] = [libc::SYS_execve, libc::SYS_execveat];
/// `mov eax, N`, `mov rax, N`, and `mov qword [rsp], N` for Go's stack-based calling convention.
const LOAD_OPCODES: [&[u8]; 3] = [&[0xB8], &[0x48, 0xC7, 0xC0], STACK_LOAD_OPCODE];
const STACK_LOAD_OPCODE: &[u8] = &[0x48, 0xC7, 0x04, 0x24];
const MAX_LOOKAHEAD_INSTRUCTIONS: usize = 24;

/// How to intercept one site.
pub enum ExecHookPlan {
    /// The patch of this function's entry displaces the instruction.
    AtEntry(FunctionIndex),
    AtInstruction(Box<Plan>),
}

/// The addresses whose bytes decode as such an instruction. `is_wrapper` tells whether the function at an address makes
/// the system call whose number is its first argument in Go's conventions.
pub(crate) fn list_exec_sites(elf: &ElfFile, is_wrapper: impl Fn(LinkAddr) -> bool) -> Vec<LinkAddr> {
    let mut sites = Vec::new();
    for range in elf.list_code_ranges() {
        let bytes = elf.get_range_bytes(&range).unwrap_or_default();
        for immediate in EXEC_SYSTEM_CALLS.map(|number| (number as u32).to_le_bytes()) {
            for offset in memchr::memmem::find_iter(bytes, &immediate) {
                let Some(&opcode) = LOAD_OPCODES.iter().find(|opcode| bytes[..offset].ends_with(opcode)) else {
                    continue;
                };
                let site = range.start + (offset - opcode.len()) as u64;
                let is_in_register = opcode != STACK_LOAD_OPCODE;
                let mut following = elf.decoder(site..range.end).into_iter().skip(1).take(MAX_LOOKAHEAD_INSTRUCTIONS);
                let last = following.find(|next| {
                    next.flow_control() != FlowControl::Next
                        || is_in_register && next.op0_register().full_register() == Register::RAX
                });
                let is_site = last.is_some_and(|last| {
                    is_in_register && last.mnemonic() == Mnemonic::Syscall
                        || last.is_call_near() && is_wrapper(LinkAddr(last.near_branch_target()))
                });
                sites.extend(is_site.then_some(site));
            }
        }
    }
    sites
}

impl Planner<'_> {
    /// `None` if `site`, from [`list_exec_sites`], is no instruction of a function or cannot be patched.
    pub fn plan_exec_hook(&self, site: LinkAddr, options: PlanOptions) -> Option<ExecHookPlan> {
        let function = self.functions.find_containing(site)?;
        self.check_not_read_as_data(&function).ok()?;
        let mut decoder = self.elf.decoder(function.range());
        let instruction = decoder.iter().find(|next| next.ip() >= site.0).filter(|next| next.ip() == site.0)?;
        let is_displaced = self.plan_function(function.index, options).is_ok_and(|entry| entry.displaces(site));
        if is_displaced || site - function.address < ENTRY_ZONE_BYTES {
            return Some(ExecHookPlan::AtEntry(function.index));
        }
        // A marker's patch may displace its neighbours.
        let is_near_marker =
            self.elf.list_markers().iter().any(|marker| marker.site.0.abs_diff(site.0) < 4 * JUMP_BYTES);
        if is_near_marker
            || crosses_page(site, JUMP_BYTES)
            || self.elf.has_text_relocations()
            || self.get_analysis(&function).has_undecodable_bytes
        {
            return None;
        }
        let bytes = self.elf.get_bytes(site, instruction.len())?;
        let mut displaced = DisplacedCode::new(site, site);
        displaced.push(&instruction, bytes, &decoder.get_constant_offsets(&instruction)).ok()?;
        let overwritten = bytes[..JUMP_BYTES as usize].into();
        let layout = PatchLayout { patch_address: site, overwritten, slot: None, displaced, redirected: Vec::new() };
        Some(ExecHookPlan::AtInstruction(Box::new(Plan::from_layout(layout))))
    }
}

//! The location of the return address at each instruction of a function, according to its unwind rules.

use crate::address::LinkAddr;
use crate::elf::{ElfFile, ElfFunction};
use gimli::{BaseAddresses, CallFrameInstruction as Op, FrameDescriptionEntry, Reader, UnwindSection, X86_64};

/// How to compute the canonical frame address (CFA), which is just above the return address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CfaRule {
    Rsp(i64),
    Rbp(i64),
    /// Another register, or an expression.
    Other,
    /// The frame has no caller.
    Outermost,
}

impl CfaRule {
    /// The return address is on top of the stack, as after a call.
    pub const AT_CALL: Self = Self::Rsp(8);
}

/// The CFA rules of the FDE that covers `function`, each with the address from which it applies.
pub(super) fn read_cfa_rules(elf: &ElfFile, function: &ElfFunction<'_>) -> Option<Vec<(LinkAddr, CfaRule)>> {
    if let Some(offset) = function.get_fde_offset() {
        let tables = elf.parse_unwind_tables()?;
        return parse_cfa_rules(&tables.parse_fde(offset)?, &tables.section, &tables.bases);
    }
    let table = elf.get_debug_frame()?;
    parse_cfa_rules(&table.find_fde(function.address)?, &table.get_section(), &BaseAddresses::default())
}

fn parse_cfa_rules<R: Reader>(
    fde: &FrameDescriptionEntry<R>,
    section: &impl UnwindSection<R>,
    bases: &BaseAddresses,
) -> Option<Vec<(LinkAddr, CfaRule)>> {
    let cie = fde.cie();
    let scaled = |factored: i64| factored.wrapping_mul(cie.data_alignment_factor());
    let mut rule_address = LinkAddr(fde.initial_address());
    let mut register = None;
    let mut cfa_offset = 0;
    let mut is_outermost = false;
    let mut saved_states = Vec::new();
    let mut rules: Vec<(LinkAddr, CfaRule)> = Vec::with_capacity(16);
    for mut program in [cie.instructions(section, bases), fde.instructions(section, bases)] {
        while let Some(operation) = program.next().ok()? {
            match operation {
                Op::AdvanceLoc { delta } => {
                    rule_address = rule_address + u64::from(delta).wrapping_mul(cie.code_alignment_factor())
                }
                Op::SetLoc { address } => rule_address = LinkAddr(address),
                Op::DefCfa { register: new, offset } => (register, cfa_offset) = (Some(new), offset as i64),
                Op::DefCfaSf { register: new, factored_offset } => {
                    register = Some(new);
                    cfa_offset = scaled(factored_offset);
                }
                Op::DefCfaRegister { register: new } => register = Some(new),
                Op::DefCfaOffset { offset } => cfa_offset = offset as i64,
                Op::DefCfaOffsetSf { factored_offset } => cfa_offset = scaled(factored_offset),
                Op::DefCfaExpression { .. } => register = None,
                Op::Undefined { register: X86_64::RA } => is_outermost = true,
                Op::RememberState => saved_states.push((register, cfa_offset)),
                Op::RestoreState => (register, cfa_offset) = saved_states.pop()?,
                _ => continue,
            }
            let rule = match register {
                _ if is_outermost => CfaRule::Outermost,
                Some(X86_64::RSP) => CfaRule::Rsp(cfa_offset),
                Some(X86_64::RBP) => CfaRule::Rbp(cfa_offset),
                _ => CfaRule::Other,
            };
            match rules.last_mut() {
                Some(last) if last.0 == rule_address => last.1 = rule,
                Some(last) if last.1 == rule => {}
                _ => rules.push((rule_address, rule)),
            }
        }
    }
    Some(rules)
}

//! Follows tail calls, to find every function that sees a function's return address.

use super::references::Import;
use super::{CountOnlyReason, ENDBR64, Planner};
use crate::address::LinkAddr;
use crate::elf::{ElfFile, ElfFunction, FunctionIndex, find_containing_range};
use rustc_hash::FxHashSet;
use std::sync::Arc;

/// If more functions are reachable, the search stops and the first function is only counted.
const MAX_TAIL_CALLED_FUNCTIONS: usize = 2048;

const RETURNS_TWICE_NAMES: [&str; 5] = ["setjmp", "sigsetjmp", "vfork", "getcontext", "savectx"];

/// These use their return address to select a library search path, a link map namespace or a frame.
const RETURN_ADDRESS_READER_NAMES: [&str; 16] = [
    "dlopen",
    "dlmopen",
    "dlsym",
    "dlvsym",
    "dl_iterate_phdr",
    "backtrace",
    "swapcontext",
    "mcount",
    "fentry__",
    "Unwind_Backtrace",
    "Unwind_RaiseException",
    "Unwind_ForcedUnwind",
    "Unwind_Resume",
    "Unwind_Resume_or_Rethrow",
    "unw_getcontext",
    "Ux86_64_getcontext",
];

#[derive(Default)]
pub(super) struct TailCalls {
    pub count_only: Option<CountOnlyReason>,
    pub reads_return_address: bool,
    pub has_indirect_jump: bool,
    pub imports: Vec<Arc<str>>,
}

/// The target of a direct call or jump.
pub(super) enum BranchTarget<'a> {
    Local(ElfFunction<'a>),
    Imported(&'a Import),
    Unknown,
}

impl Planner<'_> {
    /// With `has_caller_report`, the function's own use of its return address does not prevent its timing.
    pub(super) fn follow_tail_calls(&self, function: &ElfFunction<'_>, has_caller_report: bool) -> TailCalls {
        let returns_twice =
            function.list_raw_names().any(|name| RETURNS_TWICE_NAMES.contains(&name.trim_start_matches('_')));
        let mut result =
            TailCalls { count_only: returns_twice.then_some(CountOnlyReason::ReturnsTwice), ..TailCalls::default() };
        let mut seen = FxHashSet::default();
        let mut pending = Vec::new();
        let mut next = Some(function.index);
        while let Some(index) = next {
            let current = self.functions.get(index);
            let analysis = self.get_analysis(&current);
            result.has_indirect_jump |= analysis.has_indirect_tail_jump;
            if let Some(reason) = analysis.count_only {
                result.reads_return_address |= reason == CountOnlyReason::UsesReturnAddress;
                let is_own = index == function.index || self.is_fragment(&current);
                if !(has_caller_report && index == function.index) {
                    result.count_only.get_or_insert(if is_own { reason } else { CountOnlyReason::TailCall });
                }
            }
            for destination in self.list_jump_targets(&current) {
                let local = match destination {
                    BranchTarget::Local(other) => Some(other),
                    BranchTarget::Imported(import) => {
                        result.add_import(import);
                        import.defined_at.and_then(|address| self.functions.find_containing(address))
                    }
                    BranchTarget::Unknown => {
                        result.has_indirect_jump = true;
                        None
                    }
                };
                pending.extend(
                    local.map(|other| other.index).filter(|&other| other != function.index && seen.insert(other)),
                );
            }
            if seen.len() > MAX_TAIL_CALLED_FUNCTIONS {
                result.count_only.get_or_insert(CountOnlyReason::TailCall);
                break;
            }
            next = pending.pop();
        }
        result
    }

    /// Whether the function `index`, or one that it tail-calls, reads the return address.
    pub fn reads_return_address(&self, index: FunctionIndex) -> bool {
        self.follow_tail_calls(&self.functions.get(index), false).reads_return_address
    }

    pub(super) fn list_jump_targets<'a>(
        &'a self,
        function: &ElfFunction<'a>,
    ) -> impl Iterator<Item = BranchTarget<'a>> {
        let analysis = self.get_analysis(function);
        let fall_through = analysis.falls_through.then(|| function.list_following().next()).flatten();
        let by_branch = analysis.exit_jumps.iter().map(|exit| self.resolve_target(exit.target));
        let by_slot = analysis.exit_slots.iter().map(|&slot| self.resolve_slot(slot));
        by_branch.chain(by_slot).chain(fall_through.map(BranchTarget::Local))
    }

    pub(super) fn resolve_target(&self, target: LinkAddr) -> BranchTarget<'_> {
        match find_containing_range(self.code, target).and_then(|_| self.functions.find_containing(target)) {
            Some(function) => BranchTarget::Local(function),
            None => self.elf.find_plt_slot(target).map_or(BranchTarget::Unknown, |slot| self.resolve_slot(slot)),
        }
    }

    pub(super) fn resolve_slot(&self, slot: LinkAddr) -> BranchTarget<'_> {
        self.references.imports.get(&slot).map_or(BranchTarget::Unknown, BranchTarget::Imported)
    }
}

impl ElfFile {
    /// The GOT slot that the PLT entry at `entry` jumps through. mold's entries load `r11` first.
    pub(super) fn find_plt_slot(&self, entry: LinkAddr) -> Option<LinkAddr> {
        let whole = self.get_bytes_from(entry)?;
        let bytes = whole.strip_prefix(&ENDBR64).unwrap_or(whole);
        let ([0x41, 0xBB, _, _, _, _, bytes @ ..] | [0xF2, bytes @ ..] | bytes) = bytes;
        let [0xFF, 0x25, a, b, c, d, ref rest @ ..] = *bytes else { return None };
        Some(entry + (whole.len() - rest.len()) as u64 + i32::from_le_bytes([a, b, c, d]) as u64)
    }
}

impl TailCalls {
    fn add_import(&mut self, import: &Import) {
        let name = import.name.trim_start_matches('_');
        if RETURNS_TWICE_NAMES.contains(&name) || RETURN_ADDRESS_READER_NAMES.contains(&name) {
            self.reads_return_address = true;
            self.count_only.get_or_insert(CountOnlyReason::TailCall);
        }
        if !self.imports.contains(&import.name) {
            self.imports.push(import.name.clone());
        }
    }
}

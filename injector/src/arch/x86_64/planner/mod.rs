//! The patch planner: pure functions from a file's bytes to the plan of each patch.
//!
//! One fast scan of a module finds all possible references to function entries. A function is decoded only when it or a
//! neighbour is planned. No plan depends on which other functions are planned.

mod call_graph;
mod caller_report;
mod entry;
mod exec_site;
mod function_analysis;
mod go;
mod layout;
mod leaf;
mod marker;
mod padding;
mod references;
mod relocate;
mod return_address;
mod tail_calls;
#[cfg(test)]
mod tests;

pub use call_graph::Callees;
pub use caller_report::CallerReport;
pub use exec_site::ExecHookPlan;
pub use go::{GoPlan, GoProbe};
pub use relocate::{CodeWrite, DisplacementOverflow, PaddingJump, Patch, PatchBytes, RelocatedInstruction};

pub(crate) use exec_site::list_exec_sites;
pub(crate) use go::GoFunctionBody;

use crate::address::{LinkAddr, PAGE_BYTES};
use crate::arch::{CountOnlyReason, PatchError, PatchPolicy, Provenance, SkipReason};
use crate::elf::{ElfFile, ElfFunction, FunctionIndex, Functions};
use function_analysis::FunctionAnalysis;
use layout::PatchLayout;
use rayon::prelude::*;
use references::References;
use serde::{Deserialize, Serialize};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

const ENDBR64: [u8; 4] = [0xF3, 0x0F, 0x1E, 0xFA];
const JUMP_BYTES: u64 = 5;
const SHORT_JUMP_BYTES: u64 = 2;
const BREAKPOINT_BYTES: u64 = 1;

/// Slightly more than the range of a short jump.
const SHORT_JUMP_RANGE: u64 = 136;

/// The entry zone: no entry patch overwrites more than `endbr64` and a five-byte jump span.
const ENTRY_ZONE_BYTES: u64 = ENDBR64.len() as u64 + JUMP_BYTES;

/// For fewer functions, waking another thread costs more than it saves.
const FUNCTIONS_PER_JOB: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PlanOptions {
    /// Use `int3` where no jump fits.
    pub breakpoints: bool,
    /// The target checks return addresses against a shadow stack, so no call can be displaced.
    pub shadow_stack: bool,
    /// No pattern selects the function, so it is timed only if its provenance is [`Provenance::Compiler`].
    pub recognized_only: bool,
}

/// How to patch one function, independent of its module's load bias.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The address of the jump or breakpoint: the first byte, or the one after `endbr64`.
    pub address: LinkAddr,
    pub is_breakpoint: bool,
    /// Set if the return address must not be replaced.
    pub count_only: Option<CountOnlyReason>,
    /// The function or one that it tail-calls reads the return address.
    pub reads_return_address: bool,
    /// The call that must be redirected for the function to see its true caller while it is timed.
    pub caller_report: Option<CallerReport>,
    /// It may be called with a stack pointer that is 16 bytes lower.
    pub is_movable_leaf: bool,
    /// The probe must preserve the flags.
    pub flags_live_at_entry: bool,
    /// The function or one that it tail-calls may exit through an indirect jump.
    pub has_indirect_tail_jump: bool,
    /// The imported names that it tail-calls, directly or through other functions of its module.
    pub imported_tail_calls: Vec<Arc<str>>,
    /// A Go function has several patches. The enclosing plan then describes the first of them.
    pub go: Option<Box<GoPlan>>,
    layout: PatchLayout,
}

/// Plans patches and answers call graph queries for one file.
#[derive(Clone, Copy)]
pub struct Planner<'a> {
    elf: &'a ElfFile,
    functions: Functions<'a>,
    policy: &'a dyn PatchPolicy<Plan = Plan>,
    code: &'a [Range<LinkAddr>],
    references: &'a References,
    analyses: &'a [OnceLock<FunctionAnalysis>],
}

/// The results that a [`Planner`] caches for a file.
pub(crate) struct ModuleAnalysis {
    code: Vec<Range<LinkAddr>>,
    references: References,
    analyses: Vec<OnceLock<FunctionAnalysis>>,
}

impl ModuleAnalysis {
    /// Scans all code and data of `elf`, in parallel.
    pub fn scan(elf: &ElfFile, functions: Functions<'_>) -> Self {
        let code = elf.list_code_ranges();
        let references = References::scan(elf, functions, &code);
        let analyses = std::iter::repeat_with(OnceLock::new).take(functions.len()).collect();
        Self { code, references, analyses }
    }
}

impl<'a> Planner<'a> {
    pub(crate) fn new(
        elf: &'a ElfFile,
        functions: Functions<'a>,
        findings: &'a ModuleAnalysis,
        policy: &'a dyn PatchPolicy<Plan = Plan>,
    ) -> Self {
        let ModuleAnalysis { code, references, analyses } = findings;
        Self { elf, functions, policy, code, references, analyses }
    }

    pub fn plan_function(&self, index: FunctionIndex, options: PlanOptions) -> Result<Plan, SkipReason> {
        let function = self.functions.get(index);
        self.check_not_read_as_data(&function)?;
        if let Some(plan) = self.policy.plan_managed_function(function.address) {
            return plan;
        }
        let entry = self.check_entry(&function)?;
        let foreign = match options.recognized_only.then(|| self.policy.get_provenance(&function)) {
            Some(Provenance::Unknown) => return Err(SkipReason::UnknownProvenance),
            Some(Provenance::Foreign) => Some(CountOnlyReason::ForeignCode),
            Some(Provenance::Compiler) | None => None,
        };
        let layout = self.compute_layout(&function, options)?;
        let caller_report =
            self.find_caller_report(&function).filter(|report| report.call_address >= layout.displaced.end());
        let tail = self.follow_tail_calls(&function, caller_report.is_some());
        let count_only = self
            .policy
            .find_runtime(function.address)
            .map(CountOnlyReason::Runtime)
            .or(entry.count_only)
            .or(tail.count_only);
        Ok(Plan {
            address: layout.patch_address,
            is_breakpoint: layout.is_breakpoint(),
            count_only: count_only.or(foreign),
            reads_return_address: tail.reads_return_address,
            caller_report,
            is_movable_leaf: self.is_movable_leaf(&function),
            flags_live_at_entry: entry.flags_are_live || count_only == Some(CountOnlyReason::ReturnsFlags),
            has_indirect_tail_jump: tail.has_indirect_jump,
            imported_tail_calls: tail.imports,
            go: None,
            layout,
        })
    }

    /// [`Self::plan_function`] for many functions, in parallel.
    pub fn plan_functions(&self, indices: &[FunctionIndex], options: PlanOptions) -> Vec<Result<Plan, SkipReason>> {
        indices.par_iter().with_min_len(FUNCTIONS_PER_JOB).map(|&index| self.plan_function(index, options)).collect()
    }

    /// Whether the program hashes any byte of `function` or of the padding after it.
    fn is_integrity_checked(&self, function: &ElfFunction<'_>) -> bool {
        self.policy.is_integrity_checked(function.address..self.get_available_end(function).max(function.end()))
    }

    fn check_not_read_as_data(&self, function: &ElfFunction<'_>) -> Result<(), SkipReason> {
        if self.is_integrity_checked(function) {
            Err(SkipReason::IntegrityChecked)
        } else if self.policy.is_runtime_image() {
            Err(SkipReason::RuntimeImage)
        } else {
            Ok(())
        }
    }

    fn get_analysis(&self, function: &ElfFunction<'_>) -> &FunctionAnalysis {
        self.analyses[function.index.0 as usize].get_or_init(|| FunctionAnalysis::compute(self.elf, function))
    }
}

/// The kernel writes one page at a time, so if the tracer were killed in between, half a patch would remain.
fn crosses_page(at: LinkAddr, bytes: u64) -> bool {
    at.0 % PAGE_BYTES + bytes > PAGE_BYTES
}

fn get_patch_address(elf: &ElfFile, function: &ElfFunction<'_>) -> LinkAddr {
    let has_marker = function.size > 4 && elf.get_bytes(function.address, 4) == Some(&ENDBR64);
    function.address + if has_marker { 4 } else { 0 }
}

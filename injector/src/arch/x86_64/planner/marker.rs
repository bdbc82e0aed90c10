//! Plans the patch of a marker: a one-byte `nop` inside a function, which fits a jump only together with adjacent
//! instructions.

use super::function_analysis::FunctionAnalysis;
use super::layout::{PatchLayout, PatchSite};
use super::references::{ReferenceKind, get_marker_range};
use super::{BREAKPOINT_BYTES, JUMP_BYTES, PatchError, Plan, PlanOptions, Planner, SHORT_JUMP_RANGE, SkipReason};
use crate::address::LinkAddr;
use crate::elf::ElfFunction;
use iced_x86::{FlowControl, Instruction, Mnemonic};

impl Plan {
    pub(super) fn from_layout(layout: PatchLayout) -> Self {
        Self {
            address: layout.patch_address,
            is_breakpoint: layout.is_breakpoint(),
            count_only: None,
            reads_return_address: false,
            caller_report: None,
            is_movable_leaf: false,
            flags_live_at_entry: true,
            has_indirect_tail_jump: false,
            imported_tail_calls: Vec::new(),
            go: None,
            layout,
        }
    }
}

impl Planner<'_> {
    /// Plans the patch of the marker at `marker`. The plan has no probe at its start: reserve space for one with
    /// [`Plan::with_probe_space`], and assemble it with `probe_address` equal to `displaced_address`.
    ///
    /// If a marker's patch conflicts with that of its function or of another marker, their writes overlap. The plan
    /// that [`Plan::displaces`] the marker can then contain its probe as well.
    pub fn plan_marker(&self, marker: LinkAddr, options: PlanOptions) -> Result<Plan, SkipReason> {
        let function = self.functions.find_containing(marker).ok_or(SkipReason::NotCode)?;
        let instructions: Vec<Instruction> = self.elf.decoder(function.range()).into_iter().collect();
        let position = instructions.iter().position(|next| next.ip() == marker.0 && next.mnemonic() == Mnemonic::Nop);
        let position =
            position.filter(|_| !self.get_analysis(&function).has_undecodable_bytes).ok_or(SkipReason::NotCode)?;
        if self.elf.has_text_relocations() {
            return Err(SkipReason::TextRelocations);
        }
        self.check_not_read_as_data(&function)?;
        let entered = self.find_branch_targets_near(marker, &function, &instructions);
        // A marker just before the last `ret` may extend into the padding, unless a neighbour's patch uses that.
        let may_use_padding = function.end() - marker < JUMP_BYTES && self.has_unreachable_padding(&function);
        let end = if may_use_padding { self.get_available_end(&function) } else { function.end() };
        let max_distance = if may_use_padding { function.size + 2 * SHORT_JUMP_RANGE } else { 0 };
        let competitors =
            self.list_neighbours(&function, max_distance).filter(|other| other.end() + 2 * SHORT_JUMP_RANGE > marker);
        let competitors = competitors.chain([function]);
        let competitors: Vec<Plan> =
            competitors.filter_map(|other| self.plan_function(other.index, options).ok()).collect();
        let try_patch = |start: LinkAddr, width| {
            let site = PatchSite::from_interior(
                start,
                end,
                &entered,
                self.get_analysis(&function).has_unknown_computed_jump,
                options,
            );
            // A jump to an address in between would execute the original marker.
            if entered.iter().any(|&at| start < at && at <= marker) {
                return Err(PatchError::JumpedInto);
            }
            let layout = self.try_layout(&site, width, &[], marker + 1)?;
            let plan = Plan::from_layout(layout);
            let has_conflict = competitors.iter().any(|other| other.layout.conflicts_indirectly(&plan.layout));
            if plan.displaces(marker) && !has_conflict { Ok(plan) } else { Err(PatchError::JumpedInto) }
        };
        let falls_through = |earlier: &&Instruction| {
            matches!(earlier.flow_control(), FlowControl::Next | FlowControl::ConditionalBranch)
        };
        let before =
            instructions[..position].iter().rev().take_while(falls_through).map(|earlier| LinkAddr(earlier.ip()));
        let mut before = before.take_while(|start| get_marker_range(marker).contains(start));
        try_patch(marker, JUMP_BYTES).or_else(|error| {
            match (before.find_map(|start| try_patch(start, JUMP_BYTES).ok()), try_patch(marker, BREAKPOINT_BYTES)) {
                (Some(plan), _) => Ok(plan),
                (None, Ok(plan)) if options.breakpoints => Ok(plan),
                (None, Ok(_)) => Err(SkipReason::MarkerNeedsBreakpoint),
                (None, Err(_)) => Err(SkipReason::Unpatchable(error)),
            }
        })
    }

    /// The addresses near `marker` that can be reached other than by falling through.
    fn find_branch_targets_near(
        &self,
        marker: LinkAddr,
        function: &ElfFunction<'_>,
        instructions: &[Instruction],
    ) -> Vec<LinkAddr> {
        let marker_range = get_marker_range(marker);
        let mut entered: Vec<LinkAddr> = instructions.iter().map(|next| LinkAddr(next.near_branch_target())).collect();
        let is_boundary = |address: LinkAddr| instructions.binary_search_by_key(&address.0, Instruction::ip).is_ok();
        let references = self.references.find_into(marker_range.clone()).iter();
        let confirmed = references.filter(|next| {
            if next.kind == ReferenceKind::Pointer { is_boundary(next.target) } else { self.is_confirmed(next) }
        });
        entered.extend(confirmed.map(|reference| reference.target));
        for other in self.list_neighbours(function, marker_range.end - function.address + SHORT_JUMP_RANGE) {
            entered.extend(self.get_analysis(&other).exit_jumps.iter().map(|exit| exit.target));
        }
        // A fragment is also entered through the jump tables of the function that it jumps back to.
        let mut related: Vec<_> = self
            .get_analysis(function)
            .exit_jumps
            .iter()
            .filter_map(|exit| self.functions.find_containing(exit.target))
            .collect();
        related.sort_unstable_by_key(|other| other.index);
        related.dedup_by_key(|other| other.index);
        for other in related.iter().filter(|_| self.is_fragment(function)).chain([function]) {
            entered.extend(
                FunctionAnalysis::compute_with_table_targets(self.elf, other)
                    .1
                    .into_iter()
                    .filter(|&target| is_boundary(target)),
            );
            entered.extend(self.elf.list_landing_pads(other));
        }
        entered.retain(|address| marker_range.contains(address));
        entered
    }
}

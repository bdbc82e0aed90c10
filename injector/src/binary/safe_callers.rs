//! The code whose calls can be timed, because its return addresses may be replaced by return stubs.

use super::Binary;
use crate::address::LinkAddr;
use crate::arch;
use crate::elf::find_containing_range;
use std::ops::Range;

impl Binary {
    /// The sorted, merged ranges in which a return address may be redirected: code that has unwind tables and that no
    /// runtime manages, including the padding between such functions. With `recognized_only`,
    /// [foreign](arch::Provenance::Foreign) code is excluded too.
    pub fn find_safe_caller_ranges(&self, recognized_only: bool) -> Vec<Range<LinkAddr>> {
        /// A longer gap may contain code without unwind tables.
        const MAX_PADDING_BYTES: u64 = 4096;
        let managed = self.managed_code().map(|code| code.range.clone()).unwrap_or_default();
        let foreign = if recognized_only { self.get_foreign_ranges() } else { &[] };
        // The stubs' unwind rules read the code at a return address.
        let is_readable_code = |address| {
            self.segments().iter().any(|it| it.executable && it.readable && address - it.address < it.file_size)
        };
        let mut ranges: Vec<Range<LinkAddr>> = Vec::new();
        // Other languages' runtimes, which may walk their stacks themselves, emit `.debug_frame` too.
        let fde_ranges = if self.get_debug_frame().is_some() && self.is_built_by_compiler() {
            self.list_all_fde_ranges()
        } else {
            self.parse_unwind_tables().map(|tables| tables.list_fde_ranges()).unwrap_or_default()
        };
        for fde in fde_ranges {
            let range = fde.start..fde.start + fde.size;
            let is_managed = range.start < managed.end && managed.start < range.end;
            let is_foreign = find_containing_range(foreign, range.start).is_some();
            if is_managed || is_foreign || fde.is_signal_frame || !is_readable_code(range.start) {
                continue;
            }
            // A gap without a call opcode contains no return address.
            let has_no_call = |from: LinkAddr| {
                let gap = self.get_bytes(from, (range.start - from).min(MAX_PADDING_BYTES + 1) as usize);
                gap.is_some_and(|gap| gap.len() as u64 <= MAX_PADDING_BYTES && !arch::may_contain_call(gap))
            };
            match ranges.last_mut() {
                Some(last) if range.start <= last.end || has_no_call(last.end) => last.end = last.end.max(range.end),
                _ => ranges.push(range),
            }
        }
        ranges
    }
}

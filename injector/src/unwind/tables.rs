//! Finds and caches the unwind rules of one file, parsing no more of its tables than it must.

use super::WalkEnd;
use super::rules::{RuleSection, UnwindRules};
use crate::address::LinkAddr;
use crate::binary::Binary;
use crate::elf::{ElfFile, FdeRange};
use gimli::{BaseAddresses, EhFrame, EhFrameOffset, FrameDescriptionEntry, Reader, UnwindContext, UnwindSection};
use rustc_hash::FxHashMap;
use std::sync::Arc;

pub(super) struct RuleCache {
    elf: Arc<Binary>,
    rules: FxHashMap<LinkAddr, Result<UnwindRules, WalkEnd>>,
    /// The FDEs by start address, for a file without a search table in `.eh_frame_hdr`, such as a static program.
    sorted_entries: Option<Vec<FdeRange>>,
}

impl RuleCache {
    pub fn new(elf: Arc<Binary>) -> Self {
        Self { elf, rules: FxHashMap::default(), sorted_entries: None }
    }

    pub fn get_rules(
        &mut self,
        address: LinkAddr,
        context: &mut UnwindContext<usize>,
    ) -> Result<&UnwindRules, WalkEnd> {
        let parse = || match parse_eh_frame_rules(&self.elf, &mut self.sorted_entries, address, context) {
            Err(WalkEnd::NoTables) => parse_debug_frame_rules(&self.elf, address, context),
            result => result,
        };
        self.rules.entry(address).or_insert_with(parse).as_ref().map_err(|end| *end)
    }
}

fn parse_eh_frame_rules(
    elf: &ElfFile,
    sorted_entries: &mut Option<Vec<FdeRange>>,
    address: LinkAddr,
    context: &mut UnwindContext<usize>,
) -> Result<UnwindRules, WalkEnd> {
    let tables = elf.parse_unwind_tables().ok_or(WalkEnd::NoTables)?;
    let offset = match tables.header.as_ref().and_then(|header| Some((header, header.table()?))) {
        Some((header, search_table)) => {
            let entry = search_table.lookup(address.0, &tables.bases)?.direct()?;
            entry.checked_sub(header.eh_frame_ptr().direct()?).ok_or(WalkEnd::BadTables)? as usize
        }
        None => {
            let entries = sorted_entries.get_or_insert_with(|| tables.list_fde_ranges());
            let end_index = entries.partition_point(|entry| entry.start <= address);
            entries[..end_index].last().ok_or(WalkEnd::NoTables)?.fde_offset.0 as usize
        }
    };
    let entry = tables.section.fde_from_offset(&tables.bases, EhFrameOffset(offset), EhFrame::cie_from_offset)?;
    if !entry.contains(address.0) {
        return Err(WalkEnd::NoTables);
    }
    parse_row(&entry, (RuleSection::EhFrame, &tables.section), &tables.bases, address, context)
}

fn parse_debug_frame_rules(
    elf: &ElfFile,
    address: LinkAddr,
    context: &mut UnwindContext<usize>,
) -> Result<UnwindRules, WalkEnd> {
    let table = elf.get_debug_frame().ok_or(WalkEnd::NoTables)?;
    let entry = table.find_fde(address).ok_or(WalkEnd::NoTables)?;
    parse_row(&entry, (RuleSection::DebugFrame, &table.get_section()), &BaseAddresses::default(), address, context)
}

fn parse_row<R: Reader<Offset = usize>>(
    entry: &FrameDescriptionEntry<R>,
    (section, contents): (RuleSection, &impl UnwindSection<R>),
    bases: &BaseAddresses,
    address: LinkAddr,
    context: &mut UnwindContext<usize>,
) -> Result<UnwindRules, WalkEnd> {
    let row = entry.unwind_info_for_address(contents, bases, context, address.0)?;
    Ok(UnwindRules {
        section,
        function: LinkAddr(entry.initial_address()),
        is_signal_trampoline: entry.is_signal_trampoline(),
        encoding: entry.cie().encoding(),
        cfa: row.cfa().clone(),
        registers: row.registers().cloned().collect(),
    })
}

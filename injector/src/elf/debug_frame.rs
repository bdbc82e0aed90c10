//! `.debug_frame`, which holds the unwind rules of code that was compiled with `-g` but without unwind tables.

use super::unwind_tables::{FdeRange, list_fde_ranges};
use super::{ElfFile, SharedBytes};
use crate::address::LinkAddr;
use gimli::{BaseAddresses, DebugFrame, EndianSlice, FrameDescriptionEntry, LittleEndian, UnwindSection};

type Reader<'a> = EndianSlice<'a, LittleEndian>;

pub(crate) struct DebugFrameTable {
    bytes: SharedBytes,
    /// In address order. The section has no search table of its own.
    pub fde_ranges: Vec<FdeRange>,
}

impl ElfFile {
    /// The section of this file or of its separate debug file. The target's own unwinder never sees it.
    pub(crate) fn get_debug_frame(&self) -> Option<&DebugFrameTable> {
        self.debug_frame.get_or_init(|| self.load_debug_frame()).as_ref()
    }

    fn load_debug_frame(&self) -> Option<DebugFrameTable> {
        const NAME: &str = ".debug_frame";
        // Go's rules do not describe its switches between stacks, so they yield false callers.
        if [".go.buildinfo", ".note.go.buildid"].iter().any(|name| self.find_section(name).is_some()) {
            return None;
        }
        let has_section = |file: &&Self| file.find_section(NAME).is_some();
        let file = Some(self).filter(has_section).or_else(|| self.debug_file().filter(has_section))?;
        let mut table = DebugFrameTable { bytes: file.share_section(Some(NAME)), fde_ranges: Vec::new() };
        let mut fde_ranges = list_fde_ranges(&table.get_section(), &BaseAddresses::default());
        // The linker keeps the FDEs of the functions that it discards, with address 0 or -1.
        fde_ranges.retain(|range| range.start != LinkAddr(0) && self.is_code(range.start));
        table.fde_ranges = fde_ranges;
        Some(table)
    }

    /// The FDEs of `.eh_frame` and of `.debug_frame`, in address order. They may overlap.
    pub(crate) fn list_all_fde_ranges(&self) -> Vec<FdeRange> {
        let mut ranges = self.parse_unwind_tables().map(|tables| tables.list_fde_ranges()).unwrap_or_default();
        if let Some(table) = self.get_debug_frame() {
            ranges.extend(&table.fde_ranges);
            ranges.sort_by_key(|range| range.start);
        }
        ranges
    }
}

impl DebugFrameTable {
    pub fn get_section(&self) -> DebugFrame<Reader<'_>> {
        let mut section = DebugFrame::new(&self.bytes, LittleEndian);
        section.set_address_size(8);
        section
    }

    pub fn find_fde(&self, address: LinkAddr) -> Option<FrameDescriptionEntry<Reader<'_>>> {
        let range = self.fde_ranges[..self.fde_ranges.partition_point(|range| range.start <= address)].last()?;
        let offset = (range.fde_offset.0 as usize).into();
        let fde = self.get_section().fde_from_offset(&BaseAddresses::default(), offset, DebugFrame::cie_from_offset);
        fde.ok().filter(|fde| fde.contains(address.0))
    }
}

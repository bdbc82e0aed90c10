//! Parsing of `.eh_frame`, which consists of frame description entries (FDEs).

use super::ElfFile;
use crate::address::LinkAddr;
use gimli::{
    BaseAddresses, CieOrFde, CommonInformationEntry, EhFrame, EhFrameHdr, EhFrameOffset, EndianSlice,
    FrameDescriptionEntry, LittleEndian, ParsedEhFrameHdr, UnwindOffset, UnwindSection,
};

type Reader<'a> = EndianSlice<'a, LittleEndian>;

pub(crate) struct UnwindTables<'a> {
    pub section: EhFrame<Reader<'a>>,
    pub bases: BaseAddresses,
    pub header: Option<ParsedEhFrameHdr<Reader<'a>>>,
}

/// The range of code that one FDE covers.
#[derive(Clone, Copy)]
pub(crate) struct FdeRange {
    pub start: LinkAddr,
    pub size: u64,
    pub fde_offset: FdeOffset,
    pub is_signal_frame: bool,
}

/// The offset of an FDE in its section.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FdeOffset(pub u32);

impl ElfFile {
    pub(crate) fn parse_unwind_tables(&self) -> Option<UnwindTables<'_>> {
        let by_section = || {
            let section = self.find_section(".eh_frame")?;
            Some((section.address, self.get_bytes(section.address, section.size as usize)?))
        };
        let bases = BaseAddresses::default().set_eh_frame_hdr(self.eh_frame_hdr().unwrap_or_default().0);
        let header = self
            .eh_frame_hdr()
            .and_then(|at| EhFrameHdr::new(self.get_bytes_from(at)?, LittleEndian).parse(&bases, 8).ok());
        let by_header = || {
            let address = LinkAddr(header.as_ref()?.eh_frame_ptr().direct().ok()?);
            Some((address, self.get_bytes_from(address)?))
        };
        let (address, bytes) = by_section().or_else(by_header)?;
        Some(UnwindTables { section: EhFrame::new(bytes, LittleEndian), bases: bases.set_eh_frame(address.0), header })
    }
}

impl<'a> UnwindTables<'a> {
    /// In address order.
    pub fn list_fde_ranges(&self) -> Vec<FdeRange> {
        list_fde_ranges(&self.section, &self.bases)
    }

    /// The start address of the code that the FDE at `offset` covers, and the address of its call site table (LSDA).
    pub fn find_exception_table(&self, offset: FdeOffset) -> Option<(LinkAddr, LinkAddr)> {
        let fde = self.parse_fde(offset)?;
        Some((LinkAddr(fde.initial_address()), LinkAddr(fde.lsda()?.direct().ok()?)))
    }

    pub fn parse_fde(&self, offset: FdeOffset) -> Option<FrameDescriptionEntry<Reader<'a>>> {
        self.section.fde_from_offset(&self.bases, EhFrameOffset(offset.0 as usize), EhFrame::cie_from_offset).ok()
    }
}

/// In address order.
pub(super) fn list_fde_ranges<'a>(section: &impl UnwindSection<Reader<'a>>, bases: &BaseAddresses) -> Vec<FdeRange> {
    let mut ranges = Vec::new();
    let mut last_cie: Option<CommonInformationEntry<_>> = None;
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        let CieOrFde::Fde(partial) = entry else { continue };
        let fde = partial.parse(|section, bases, offset| match &last_cie {
            Some(cie) if cie.offset() == UnwindOffset::into(offset) => Ok(cie.clone()),
            _ => section.cie_from_offset(bases, offset).inspect(|cie| last_cie = Some(cie.clone())),
        });
        ranges.extend(fde.ok().filter(|fde| fde.len() > 0).map(|fde| FdeRange {
            start: LinkAddr(fde.initial_address()),
            size: fde.len().min(u32::MAX.into()),
            fde_offset: FdeOffset(fde.offset() as u32),
            is_signal_frame: fde.is_signal_trampoline(),
        }));
    }
    ranges.sort_by_key(|ranges| ranges.start);
    ranges
}

//! Source files, lines and inlined calls. Each compilation unit is parsed on first use.

use super::units::UnitContexts;
use super::{DebugInfo, Reader, open_section};
use crate::address::LinkAddr;
use crate::elf::{ElfFile, demangle};
use addr2line::{LookupContinuation, LookupResult};
use gimli::{Dwarf, LocationLists, SectionId};
use rustc_hash::FxHashMap;
use std::convert::Infallible;
use std::sync::{Mutex, PoisonError};

/// A source location. A field is `None` if the debug information lacks it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SourceFrame {
    /// Demangled.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

pub(super) struct Lines(Mutex<UnitContexts<Reader>>);

/// The sections that lines, inlined calls and types need.
const SECTIONS: [SectionId; 11] = [
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
    SectionId::DebugTypes,
];

impl DebugInfo {
    /// The inlined calls at `address`, the innermost first, and last the function that contains them. For a return
    /// address, pass the address of the preceding byte.
    pub fn find_source_frames(&self, address: LinkAddr) -> Vec<SourceFrame> {
        let mut frames = Vec::new();
        self.with_unit_contexts(|units| {
            let mut lookup = units.find_context(address)?.find_frames(address.0);
            let mut found = loop {
                match lookup {
                    LookupResult::Output(found) => break found.ok()?,
                    LookupResult::Load { load, continuation } => {
                        let directory = load.comp_dir.as_ref();
                        let name = load.path.as_ref();
                        lookup = continuation.resume(self.load_split_dwarf(&load.parent, load.dwo_id, directory, name));
                    }
                }
            };
            while let Some(frame) = found.next().ok()? {
                let raw_name = frame.function.as_ref().and_then(|function| function.raw_name().ok());
                frames.push(SourceFrame {
                    function: raw_name.map(|raw| demangle(&raw).into_owned()),
                    ..frame.location.map(SourceFrame::from).unwrap_or_default()
                });
            }
            Some(())
        });
        frames
    }

    /// The file and line of `address`, without a function. This reads only line tables, and so is much faster.
    pub fn find_source_line(&self, address: LinkAddr) -> Option<SourceFrame> {
        self.with_unit_contexts(|units| {
            units.find_context(address)?.find_location(address.0).ok()?.map(SourceFrame::from)
        })
    }

    /// These sections are large, so they are decompressed only when a signature needs them.
    pub(super) fn location_lists(&self) -> &LocationLists<Reader> {
        self.location_lists.get_or_init(|| {
            let section =
                |id: SectionId| open_section(self.find_file_with_dwarf().unwrap_or(&self.file), Some(id.name()));
            LocationLists::new(section(SectionId::DebugLoc).into(), section(SectionId::DebugLocLists).into())
        })
    }

    fn find_file_with_dwarf(&self) -> Option<&ElfFile> {
        if self.file.find_section(".debug_info").is_some() { Some(&self.file) } else { self.file.debug_file() }
    }

    pub(super) fn with_unit_contexts<T>(
        &self,
        query: impl FnOnce(&mut UnitContexts<Reader>) -> Option<T>,
    ) -> Option<T> {
        let load = || {
            let file = self.find_file_with_dwarf()?;
            let mut dwarf = load_dwarf(file);
            if let Some(supplement) = file.open_supplementary_file() {
                dwarf.set_sup(load_dwarf(&supplement));
            }
            Some(Lines(Mutex::new(UnitContexts::new(dwarf))))
        };
        query(&mut self.lines.get_or_init(load).as_ref()?.0.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

fn load_dwarf(file: &ElfFile) -> Dwarf<Reader> {
    let load = |&id: &SectionId| (id, open_section(file, Some(id.name())));
    // Not the thread pool: a pool thread that waits here could steal a job that blocks on this initialization.
    let mut sections: FxHashMap<SectionId, Reader> = std::thread::scope(|scope| {
        let [largest, rest @ ..] = &SECTIONS;
        let rest = scope.spawn(|| rest.iter().map(load).collect::<Vec<_>>());
        std::iter::once(load(largest)).chain(rest.join().unwrap_or_default()).collect()
    });
    let Ok(dwarf) =
        Dwarf::load(|id| Ok::<_, Infallible>(sections.remove(&id).unwrap_or_else(|| open_section(file, None))));
    dwarf
}

impl From<addr2line::Location<'_>> for SourceFrame {
    fn from(location: addr2line::Location<'_>) -> Self {
        Self { function: None, file: location.file.map(str::to_owned), line: location.line.filter(|&line| line > 0) }
    }
}

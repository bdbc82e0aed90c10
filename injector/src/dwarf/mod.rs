//! Parsing of DWARF debug information: source lines, inlined calls, parameters and their types.

mod entry;
mod inlining;
mod lines;
pub(crate) mod location;
mod split_dwarf;
pub(crate) mod types;
mod units;

pub use lines::SourceFrame;

pub(crate) use entry::DebugEntry;

use crate::elf::{ElfFile, SharedBytes};
use gimli::{DwarfPackage, EndianReader, LittleEndian, LocationLists};
use rustc_hash::{FxHashMap, FxHashSet};
use std::sync::{Arc, Mutex, OnceLock};

pub(crate) type Reader = EndianReader<LittleEndian, SharedBytes>;

/// The debug information of one ELF file, in the file itself or in separate debug files. It is loaded lazily.
pub struct DebugInfo {
    file: Arc<ElfFile>,
    lines: OnceLock<Option<lines::Lines>>,
    location_lists: OnceLock<LocationLists<Reader>>,
    package: OnceLock<Option<DwarfPackage<Reader>>>,
    /// The type units of the file itself, as opposed to those of its split units.
    type_units: OnceLock<entry::TypeUnits>,
    inlined: OnceLock<FxHashSet<inlining::FunctionIdentity>>,
    /// One entry for each compilation unit that has been queried, keyed by its offset.
    unit_indices: Mutex<FxHashMap<usize, Option<entry::UnitIndex>>>,
}

impl DebugInfo {
    pub fn new(file: Arc<ElfFile>) -> Self {
        Self {
            file,
            lines: OnceLock::new(),
            location_lists: OnceLock::new(),
            package: OnceLock::new(),
            type_units: OnceLock::new(),
            inlined: OnceLock::new(),
            unit_indices: Mutex::default(),
        }
    }
}

/// The reader is empty if `file` has no section `name`.
fn open_section(file: &ElfFile, name: Option<&str>) -> Reader {
    Reader::new(file.share_section(name), LittleEndian)
}

//! Parsing of ELF files: headers, symbols, relocations, notes and unwind tables. No instruction is decoded here.
//!
//! Opening a file reads only its headers and its dynamic section.

mod data;
mod debug_file;
mod debug_frame;
mod dynamic;
mod functions;
mod headers;
mod landing_pads;
mod markers;
pub(crate) mod names;
mod storage;
mod symbols;
mod unwind_tables;

pub use dynamic::{Relocation, RelocationTarget};
pub use functions::{ElfFunction, FunctionIndex, Functions, Ifunc};
pub use headers::{Section, Segment};
pub use markers::{Marker, MarkerKind};
pub use names::{RustPath, RustScheme, convert_to_legacy_closures, demangle};
pub use symbols::Symbol;

pub(crate) use functions::{CodeScanner, FunctionSource, FunctionTable, find_containing_range};
pub(crate) use storage::{SharedBytes, open_regular_file};
pub(crate) use symbols::{RawSymbol, SymbolTable};
pub(crate) use unwind_tables::FdeRange;

use crate::address::{LinkAddr, LoadBias};
use dynamic::Dynamic;
use headers::Headers;
use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{fmt, io};
use storage::Storage;

pub(crate) const LE: object::LittleEndian = object::LittleEndian;

#[derive(Debug, thiserror::Error)]
pub enum ElfError {
    #[error("{0}; check the path and its permissions")]
    Unreadable(io::Error),
    #[error("it is not an ELF file; name a compiled program or shared library")]
    NotElf,
    #[error("it is {0}; only x86-64 programs and shared libraries can be traced")]
    Unsupported(&'static str),
    #[error("it is truncated or malformed ({0}); copy or build it again")]
    Malformed(String),
}

impl From<object::Error> for ElfError {
    fn from(error: object::Error) -> Self {
        Self::Malformed(error.to_string().to_lowercase().replace("elf", "ELF"))
    }
}

/// The location of a file, which determines where its separate debug file is searched for.
#[derive(Clone, Debug, Default)]
pub struct FileOrigin {
    /// The root directory of the process that maps the file, if any.
    pub root: Option<PathBuf>,
    /// The path of the file under `root`.
    pub path: PathBuf,
    /// `path` no longer refers to this file.
    pub is_replaced: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ImageKind {
    File,
    /// Segments without sections, read back from a process.
    LoadedAt(LoadBias),
    /// Sections without segments.
    DebugInformation,
}

/// An x86-64 program or shared library.
pub struct ElfFile {
    storage: Arc<Storage>,
    origin: FileOrigin,
    headers: Headers,
    dynamic: Dynamic,
    debug_file: OnceLock<Option<Box<ElfFile>>>,
    mini_debug_info: OnceLock<Option<Box<ElfFile>>>,
    debug_frame: OnceLock<Option<debug_frame::DebugFrameTable>>,
}

impl ElfFile {
    pub fn open(path: &Path) -> Result<Self, ElfError> {
        let file = storage::open_regular_file(path).map_err(ElfError::Unreadable)?;
        Self::from_file(&file, FileOrigin::from_local_path(path.canonicalize().unwrap_or_else(|_| path.into())))
    }

    pub fn from_file(file: &File, origin: FileOrigin) -> Result<Self, ElfError> {
        Self::parse(Storage::map(file).map_err(ElfError::Unreadable)?, origin, ImageKind::File)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, ElfError> {
        Self::parse(Storage::Owned(bytes), FileOrigin::default(), ImageKind::File)
    }

    pub fn from_static(bytes: &'static [u8]) -> Result<Self, ElfError> {
        Self::parse(Storage::Static(bytes), FileOrigin::default(), ImageKind::File)
    }

    /// A file reconstructed from the segments that a process has loaded. It has no sections.
    pub fn from_loaded_image(bytes: Vec<u8>, bias: LoadBias, origin: FileOrigin) -> Result<Self, ElfError> {
        Self::parse(Storage::Owned(bytes), origin, ImageKind::LoadedAt(bias))
    }

    /// Parses the loadable segments from the first `bytes` of a file.
    pub fn parse_segments(bytes: &[u8]) -> Result<Vec<Segment>, ElfError> {
        headers::parse_segments(bytes)
    }

    fn parse(storage: Storage, origin: FileOrigin, kind: ImageKind) -> Result<Self, ElfError> {
        let headers = Headers::parse(&storage, kind)?;
        let mut file = Self {
            storage: Arc::new(storage),
            origin,
            headers,
            dynamic: Dynamic::default(),
            debug_file: OnceLock::new(),
            mini_debug_info: OnceLock::new(),
            debug_frame: OnceLock::new(),
        };
        file.dynamic = Dynamic::parse(&file, if let ImageKind::LoadedAt(bias) = kind { bias } else { LoadBias(0) });
        Ok(file)
    }

    pub fn origin(&self) -> &FileOrigin {
        &self.origin
    }

    pub fn build_id(&self) -> Option<&[u8]> {
        self.headers.build_id.as_deref()
    }

    /// The dynamic loader that the program requests. A static program has none.
    pub fn interpreter(&self) -> Option<&Path> {
        self.headers.interpreter.as_deref()
    }

    pub fn entry_point(&self) -> LinkAddr {
        self.headers.entry_point
    }

    /// Whether the file can be loaded at any address.
    pub fn is_position_independent(&self) -> bool {
        self.headers.position_independent
    }

    /// The loadable segments, in address order.
    pub fn segments(&self) -> &[Segment] {
        &self.headers.segments
    }

    /// The range from the first loaded byte to the last.
    pub fn extent(&self) -> Range<LinkAddr> {
        let start = self.segments().first().map(|segment| segment.address).unwrap_or_default();
        start..self.segments().iter().map(|segment| segment.range().end).max().unwrap_or(start)
    }

    /// The address of the `PT_GNU_EH_FRAME` segment.
    pub fn eh_frame_hdr(&self) -> Option<LinkAddr> {
        self.headers.eh_frame_hdr
    }

    /// The address of the `PT_DYNAMIC` segment.
    pub fn dynamic_section(&self) -> Option<LinkAddr> {
        self.headers.dynamic
    }

    /// The file's bytes from `address` to the end of its segment.
    pub fn get_bytes_from(&self, address: LinkAddr) -> Option<&[u8]> {
        let segment = self.segments().iter().find(|segment| address - segment.address < segment.file_size)?;
        let whole = self.get_file_bytes(segment.file_offset, segment.file_size)?;
        Some(&whole[(address - segment.address) as usize..])
    }

    pub fn get_bytes(&self, address: LinkAddr, length: usize) -> Option<&[u8]> {
        self.get_bytes_from(address)?.get(..length)
    }

    pub fn is_code(&self, address: LinkAddr) -> bool {
        self.segments().iter().any(|segment| segment.executable && address - segment.address < segment.file_size)
    }

    /// The sorted ranges that may contain functions: the executable sections except the PLT, or else the executable
    /// segments.
    pub(crate) fn list_code_ranges(&self) -> Vec<Range<LinkAddr>> {
        let is_plt = |section: &Section| section.name.starts_with(".plt") || section.name == ".iplt";
        let sections = self.sections().iter().filter(|section| section.executable && !is_plt(section));
        let mut ranges: Vec<_> = sections.map(Section::range).collect();
        if ranges.is_empty() {
            let segments = self.segments().iter().filter(|segment| segment.executable);
            ranges.extend(segments.map(|segment| segment.address..segment.address + segment.file_size));
        }
        ranges.retain(|range| !range.is_empty() && self.is_code(range.start) && self.get_range_bytes(range).is_some());
        ranges.sort_by_key(|range| range.start);
        ranges.dedup_by(|later, earlier| later.start < earlier.end);
        ranges
    }

    pub(crate) fn get_range_bytes(&self, range: &Range<LinkAddr>) -> Option<&[u8]> {
        self.get_bytes(range.start, (range.end - range.start) as usize)
    }

    pub fn sections(&self) -> &[Section] {
        &self.headers.sections
    }

    pub fn find_section(&self, name: &str) -> Option<&Section> {
        self.sections().iter().find(|section| section.name == name)
    }

    /// The contents of the section `name`, decompressed if necessary.
    pub fn read_section(&self, name: &str) -> Option<Cow<'_, [u8]>> {
        self.find_section(name)?.decompress_data(self)
    }

    pub(crate) fn get_file_bytes(&self, offset: u64, length: u64) -> Option<&[u8]> {
        self.storage.get(offset as usize..)?.get(..length as usize)
    }
}

impl fmt::Debug for ElfFile {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("ElfFile").field(&self.origin.path).finish()
    }
}

/// The bytes before the first NUL at `offset` in a string table.
pub(crate) fn get_string(table: &[u8], offset: usize) -> &[u8] {
    let rest = table.get(offset..).unwrap_or_default();
    &rest[..memchr::memchr(0, rest).unwrap_or(0)]
}

/// Interprets `bytes` as an array of `T`, ignoring an incomplete last element.
fn cast_slice<T: object::Pod>(bytes: &[u8]) -> &[T] {
    object::pod::slice_from_bytes(bytes, bytes.len() / size_of::<T>()).map_or(&[], |(cast_slice, _)| cast_slice)
}

//! The file header, the program headers and the section headers.

use super::{ElfError, ElfFile, ImageKind, LE, get_string};
use crate::address::LinkAddr;
use object::elf;
use object::read::elf::{FileHeader as _, ProgramHeader as _, SectionHeader as _};
use object::{CompressedData, CompressionFormat, LittleEndian};
use std::borrow::Cow;
use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

type FileHeader = elf::FileHeader64<LittleEndian>;

/// User space ends here even with five-level paging, so sums of smaller addresses cannot overflow.
const ADDRESS_LIMIT: u64 = 1 << 57;

/// A compressed section that declares a higher ratio is malformed.
const MAX_COMPRESSION_RATIO: u64 = 2000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Segment {
    pub address: LinkAddr,
    pub file_offset: u64,
    pub file_size: u64,
    pub memory_size: u64,
    pub readable: bool,
    pub writable: bool,
    pub executable: bool,
}

impl Segment {
    pub fn range(&self) -> Range<LinkAddr> {
        self.address..self.address + self.memory_size
    }
}

#[derive(Clone, Debug)]
pub struct Section {
    pub name: String,
    pub address: LinkAddr,
    pub size: u64,
    pub executable: bool,
    /// The section is stored as `.zdebug_*`, the GNU format that preceded `SHF_COMPRESSED`.
    has_gnu_compression: bool,
    pub(super) header: elf::SectionHeader64<LittleEndian>,
}

impl Section {
    pub fn range(&self) -> Range<LinkAddr> {
        self.address..self.address + self.size
    }

    pub(super) fn get_stored_bytes<'a>(&self, file: &'a ElfFile) -> Option<&'a [u8]> {
        let (offset, size) = self.header.file_range(LE)?;
        file.get_file_bytes(offset, size)
    }

    pub(super) fn decompress_data<'a>(&self, file: &'a ElfFile) -> Option<Cow<'a, [u8]>> {
        let compressed = if self.has_gnu_compression {
            let (size, data) = self.get_stored_bytes(file)?.strip_prefix(b"ZLIB")?.split_first_chunk()?;
            CompressedData { format: CompressionFormat::Zlib, data, uncompressed_size: u64::from_be_bytes(*size) }
        } else if let Some((header, offset, size)) = self.header.compression(LE, &**file.storage).ok()? {
            let format = match header.ch_type.get(LE) {
                elf::ELFCOMPRESS_ZLIB => CompressionFormat::Zlib,
                elf::ELFCOMPRESS_ZSTD => CompressionFormat::Zstandard,
                _ => return None,
            };
            let data = file.get_file_bytes(offset, size)?;
            CompressedData { format, data, uncompressed_size: header.ch_size.get(LE) }
        } else {
            return self.get_stored_bytes(file).map(Cow::Borrowed);
        };
        if compressed.uncompressed_size / MAX_COMPRESSION_RATIO > compressed.data.len() as u64 {
            return None;
        }
        compressed.decompress().ok()
    }
}

#[derive(Default)]
pub(super) struct Headers {
    pub entry_point: LinkAddr,
    pub position_independent: bool,
    pub segments: Vec<Segment>,
    pub sections: Vec<Section>,
    pub build_id: Option<Box<[u8]>>,
    pub interpreter: Option<PathBuf>,
    pub eh_frame_hdr: Option<LinkAddr>,
    pub dynamic: Option<LinkAddr>,
}

impl Headers {
    pub fn parse(bytes: &[u8], kind: ImageKind) -> Result<Self, ElfError> {
        let has_segments = kind != ImageKind::DebugInformation;
        let header = if has_segments { parse_file_header(bytes)? } else { FileHeader::parse(bytes)? };
        let mut headers = Self {
            entry_point: LinkAddr(header.e_entry(LE)),
            position_independent: header.e_type(LE) == elf::ET_DYN,
            segments: if has_segments { parse_segments(bytes)? } else { Vec::new() },
            sections: if let ImageKind::LoadedAt(_) = kind { Vec::new() } else { parse_sections(header, bytes)? },
            ..Self::default()
        };
        if has_segments && headers.sections.iter().any(|s| s.name == ".text" && s.header.sh_type(LE) == elf::SHT_NOBITS)
        {
            return Err(ElfError::Unsupported("a debug file that holds no code"));
        }
        let is_truncated = |segment: &Segment| segment.file_offset + segment.file_size > bytes.len() as u64;
        if headers.segments.iter().any(|segment| segment.file_size > 0 && is_truncated(segment)) {
            return Err(ElfError::Malformed("a segment ends after the end of the file".into()));
        }
        let program_headers = header.program_headers(LE, bytes)?;
        for segment in program_headers {
            match segment.p_type(LE) {
                elf::PT_GNU_EH_FRAME => headers.eh_frame_hdr = Some(LinkAddr(segment.p_vaddr(LE))),
                elf::PT_DYNAMIC => headers.dynamic = Some(LinkAddr(segment.p_vaddr(LE))),
                elf::PT_INTERP => {
                    let path = segment.interpreter(LE, bytes).ok().flatten();
                    headers.interpreter = path.map(|path| OsStr::from_bytes(path).into());
                }
                _ => {}
            }
        }
        let in_sections = headers.sections.iter().map(|section| section.header.notes(LE, bytes));
        let in_segments = program_headers.iter().map(|segment| segment.notes(LE, bytes));
        let notes = in_sections.chain(in_segments).filter_map(|notes| notes.ok().flatten());
        headers.build_id = notes
            .flat_map(|notes| notes.map_while(Result::ok))
            .find(|note| note.name() == elf::ELF_NOTE_GNU && note.n_type(LE) == elf::NT_GNU_BUILD_ID)
            .map(|note| note.desc().into());
        Ok(headers)
    }
}

fn parse_file_header(bytes: &[u8]) -> Result<&FileHeader, ElfError> {
    match bytes.strip_prefix(&elf::ELFMAG).ok_or(ElfError::NotElf)? {
        [1, ..] => return Err(ElfError::Unsupported("a 32-bit file")),
        [_, 2, ..] => return Err(ElfError::Unsupported("for another kind of processor")),
        _ => {}
    }
    let header = FileHeader::parse(bytes)?;
    match header.e_type(LE) {
        _ if header.e_machine(LE) != elf::EM_X86_64 => Err(ElfError::Unsupported("for another kind of processor")),
        elf::ET_EXEC | elf::ET_DYN => Ok(header),
        elf::ET_REL => Err(ElfError::Unsupported("an object file that has not been linked")),
        elf::ET_CORE => Err(ElfError::Unsupported("a core dump")),
        _ => Err(ElfError::Malformed("unknown file type".into())),
    }
}

pub(super) fn parse_segments(bytes: &[u8]) -> Result<Vec<Segment>, ElfError> {
    let program_headers = parse_file_header(bytes)?.program_headers(LE, bytes)?;
    let mut segments: Vec<Segment> = program_headers
        .iter()
        .filter(|header| header.p_type(LE) == elf::PT_LOAD)
        .map(|header| Segment {
            address: LinkAddr(header.p_vaddr(LE)),
            file_offset: header.p_offset(LE),
            file_size: header.p_filesz(LE),
            memory_size: header.p_memsz(LE),
            readable: header.p_flags(LE).contains(elf::PF_R),
            writable: header.p_flags(LE).contains(elf::PF_W),
            executable: header.p_flags(LE).contains(elf::PF_X),
        })
        .collect();
    segments.sort_by_key(|segment| segment.address);
    let is_out_of_range = |s: &Segment| (s.address.0 | s.file_offset | s.file_size | s.memory_size) >= ADDRESS_LIMIT;
    if segments.is_empty() {
        Err(ElfError::Malformed("it has no loadable segment".into()))
    } else if segments.iter().any(is_out_of_range) {
        Err(ElfError::Malformed("a segment lies outside the address space".into()))
    } else {
        Ok(segments)
    }
}

fn parse_sections(header: &FileHeader, bytes: &[u8]) -> Result<Vec<Section>, ElfError> {
    let headers = header.section_headers(LE, bytes)?;
    let names = header.shstrndx(LE, bytes).ok().and_then(|index| headers.get(index as usize)?.data(LE, bytes).ok());
    let section = |header: &elf::SectionHeader64<LittleEndian>| {
        let name = String::from_utf8_lossy(get_string(names.unwrap_or_default(), header.sh_name(LE) as usize));
        let uncompressed_name = name.strip_prefix(".zdebug_").map(|rest| format!(".debug_{rest}"));
        Section {
            has_gnu_compression: uncompressed_name.is_some(),
            name: uncompressed_name.unwrap_or_else(|| name.into_owned()),
            address: LinkAddr(header.sh_addr(LE) % ADDRESS_LIMIT),
            size: header.sh_size(LE) % ADDRESS_LIMIT,
            executable: header.sh_flags(LE).contains(elf::SHF_EXECINSTR),
            header: *header,
        }
    };
    Ok(headers.iter().map(section).collect())
}

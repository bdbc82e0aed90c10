//! The dynamic section and its tables. They are found through the program headers, so no section headers are needed.

use super::symbols::{RawSymbol, SymbolTable};
use super::{ElfFile, LE, cast_slice, get_string};
use crate::address::{LinkAddr, LoadBias};
use object::read::elf::{GnuHashTable, Rela as _, Sym as _};
use object::{LittleEndian, U16, U32, elf};
use std::ops::Range;

#[derive(Default)]
pub(super) struct Dynamic {
    strings: Table,
    symbols: Table,
    relocations: Table,
    plt_relocations: Table,
    init_array: Table,
    /// The index of the `DT_INIT` entry.
    init_entry_index: Option<usize>,
    gnu_hash: Option<LinkAddr>,
    versions: Option<LinkAddr>,
    soname: Option<usize>,
    needed: Vec<usize>,
    has_text_relocations: bool,
    has_packed_relocations: bool,
}

#[derive(Clone, Copy, Default)]
struct Table {
    address: LinkAddr,
    bytes: usize,
}

/// A word that the loader fills with an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relocation<'a> {
    pub address: LinkAddr,
    pub target: RelocationTarget<'a>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RelocationTarget<'a> {
    /// An address in this file.
    Local(LinkAddr),
    /// The address that `name` binds to. `defined_at` is this file's own definition, if it has one.
    Symbol { name: &'a [u8], defined_at: Option<LinkAddr> },
    /// The result of the ifunc resolver at this address.
    Ifunc(LinkAddr),
}

impl Dynamic {
    /// glibc adds the load bias to some entries in memory; `bias` is zero for a file on disk.
    pub fn parse(file: &ElfFile, bias: LoadBias) -> Self {
        let mut dynamic = Self::default();
        let mut hash = None;
        let entries = file.dynamic_section().and_then(|address| file.get_bytes_from(address)).unwrap_or_default();
        for (index, entry) in cast_slice::<elf::Dyn64<LittleEndian>>(entries).iter().enumerate() {
            let value = entry.d_val.get(LE);
            let address = LinkAddr(value.checked_sub(bias.0).unwrap_or(value));
            match entry.d_tag.get(LE) {
                elf::DT_NULL => break,
                elf::DT_STRTAB => dynamic.strings.address = address,
                elf::DT_STRSZ => dynamic.strings.bytes = value as usize,
                elf::DT_SYMTAB => dynamic.symbols.address = address,
                elf::DT_RELA => dynamic.relocations.address = address,
                elf::DT_RELASZ => dynamic.relocations.bytes = value as usize,
                elf::DT_JMPREL => dynamic.plt_relocations.address = address,
                elf::DT_PLTRELSZ => dynamic.plt_relocations.bytes = value as usize,
                elf::DT_INIT => dynamic.init_entry_index = Some(index),
                elf::DT_INIT_ARRAY => dynamic.init_array.address = address,
                elf::DT_INIT_ARRAYSZ => dynamic.init_array.bytes = value as usize,
                elf::DT_HASH => hash = Some(address),
                elf::DT_GNU_HASH => dynamic.gnu_hash = Some(address),
                elf::DT_VERSYM => dynamic.versions = Some(address),
                elf::DT_SONAME => dynamic.soname = Some(value as usize),
                elf::DT_NEEDED => dynamic.needed.push(value as usize),
                elf::DT_RELR => dynamic.has_packed_relocations = true,
                elf::DT_TEXTREL => dynamic.has_text_relocations = true,
                _ => {}
            }
        }
        let by_section = file.sections().iter().find(|section| section.header.sh_type.get(LE) == elf::SHT_DYNSYM);
        let by_hash = || Some(cast_slice::<U32<LittleEndian>>(file.get_bytes_from(hash?)?).get(1)?.get(LE));
        let by_gnu_hash = || {
            let table =
                GnuHashTable::<elf::FileHeader64<_>>::parse(LE, file.get_bytes_from(dynamic.gnu_hash?)?).ok()?;
            Some(table.symbol_table_length(LE).unwrap_or(table.symbol_base()))
        };
        dynamic.symbols.bytes = match by_section {
            Some(section) => section.size as usize,
            None => by_hash().or_else(by_gnu_hash).unwrap_or(0) as usize * size_of::<RawSymbol>(),
        };
        // A static program has no dynamic section, and applies its ifunc relocations itself.
        if let Some(section) =
            file.find_section(".rela.plt").or(file.find_section(".rela.dyn")).filter(|_| entries.is_empty())
        {
            dynamic.plt_relocations = Table { address: section.address, bytes: section.size as usize };
        }
        if let Some(section) = file.find_section(".init_array").filter(|_| entries.is_empty()) {
            dynamic.init_array = Table { address: section.address, bytes: section.size as usize };
        }
        dynamic
    }
}

impl ElfFile {
    pub fn soname(&self) -> Option<&str> {
        self.get_dynamic_string(self.dynamic.soname?)
    }

    /// The `DT_NEEDED` entries.
    pub fn list_needed_libraries(&self) -> impl Iterator<Item = &str> {
        self.dynamic.needed.iter().filter_map(|&offset| self.get_dynamic_string(offset))
    }

    /// The names of the undefined dynamic symbols, without versions.
    pub fn list_imports(&self) -> impl Iterator<Item = &str> {
        let table = self.get_dynamic_symbols();
        let undefined = table.symbols.iter().filter(|symbol| symbol.is_undefined(LE));
        undefined.filter_map(move |symbol| str::from_utf8(table.name(symbol)).ok()).filter(|name| !name.is_empty())
    }

    /// The word of the dynamic section that holds the link address of the `DT_INIT` function.
    pub fn find_init_function_slot(&self) -> Option<LinkAddr> {
        type Entry = elf::Dyn64<LittleEndian>;
        let offset = self.dynamic.init_entry_index? * size_of::<Entry>() + std::mem::offset_of!(Entry, d_val);
        Some(self.dynamic_section()? + offset as u64)
    }

    /// The range of the constructor pointers, unless it is empty.
    pub fn get_init_array(&self) -> Option<Range<LinkAddr>> {
        let Table { address, bytes } = self.dynamic.init_array;
        (bytes >= size_of::<u64>()).then(|| address..address + bytes as u64)
    }

    /// The range of the pointers to functions that glibc calls before all constructors, unless it is empty.
    pub fn get_preinit_array(&self) -> Option<Range<LinkAddr>> {
        self.find_section(".preinit_array").map(|section| section.range()).filter(|range| !range.is_empty())
    }

    /// Whether the loader relocates code, so that the mapped code differs from the file.
    pub fn has_text_relocations(&self) -> bool {
        self.dynamic.has_text_relocations
    }

    pub(crate) fn has_packed_relocations(&self) -> bool {
        self.dynamic.has_packed_relocations
    }

    /// Excludes relocations packed as `DT_RELR`, whose link-time value is stored in the file.
    pub fn list_relocations(&self) -> impl Iterator<Item = Relocation<'_>> {
        let table = self.get_dynamic_symbols();
        let relocations = [self.dynamic.relocations, self.dynamic.plt_relocations].into_iter();
        let relocations =
            relocations.flat_map(|table| cast_slice::<elf::Rela64<LittleEndian>>(self.get_table_bytes(table)));
        relocations.filter_map(move |relocation| {
            let addend = relocation.r_addend(LE) as u64;
            let target = match relocation.r_type(LE, false) {
                elf::R_X86_64_RELATIVE => RelocationTarget::Local(LinkAddr(addend)),
                elf::R_X86_64_IRELATIVE => RelocationTarget::Ifunc(LinkAddr(addend)),
                elf::R_X86_64_JUMP_SLOT | elf::R_X86_64_GLOB_DAT | elf::R_X86_64_64 => {
                    let symbol = table.symbols.get(relocation.r_sym(LE, false) as usize)?;
                    let defined_at = (!symbol.is_undefined(LE)).then(|| LinkAddr(symbol.st_value(LE)) + addend);
                    RelocationTarget::Symbol { name: table.name(symbol), defined_at }
                }
                _ => return None,
            };
            Some(Relocation { address: LinkAddr(relocation.r_offset(LE)), target })
        })
    }

    pub(crate) fn get_dynamic_symbols(&self) -> SymbolTable<'_> {
        SymbolTable {
            symbols: cast_slice(self.get_table_bytes(self.dynamic.symbols)),
            strings: self.get_table_bytes(self.dynamic.strings),
        }
    }

    /// The definition of `name` in `.dynsym`: the default version, else any.
    pub(super) fn find_dynamic_symbol(&self, name: &[u8]) -> Option<&RawSymbol> {
        let table = self.get_dynamic_symbols();
        let versions = self.dynamic.versions.and_then(|address| self.get_bytes_from(address)).unwrap_or_default();
        let is_hidden = |index: usize| {
            cast_slice::<U16<LittleEndian>>(versions).get(index).is_some_and(|version| version.get(LE) & 0x8000 != 0)
        };
        let candidates = self.find_gnu_hash_chain(name).unwrap_or(0..table.symbols.len());
        candidates
            .filter_map(|index| Some((index, table.symbols.get(index)?)))
            .filter(|(_, symbol)| !symbol.is_undefined(LE) && table.name(symbol) == name)
            .min_by_key(|&(index, _)| is_hidden(index))
            .map(|(_, symbol)| symbol)
    }

    /// The indices of the symbols that share a hash bucket with `name`.
    fn find_gnu_hash_chain(&self, name: &[u8]) -> Option<Range<usize>> {
        let words = cast_slice::<U32<LittleEndian>>(self.get_bytes_from(self.dynamic.gnu_hash?)?);
        let word = |index: usize| words.get(index).map(|word| word.get(LE) as usize);
        let bucket_count = word(0)?;
        let first_hashed = word(1)?;
        let buckets = 4 + 2 * word(2)?;
        let first = word(buckets + (elf::gnu_hash(name) as usize).checked_rem(bucket_count)?)?;
        if first == 0 {
            return Some(0..0);
        }
        let chain = words.get(buckets + bucket_count + first.checked_sub(first_hashed)?..)?;
        Some(first..first + 1 + chain.iter().position(|hash| hash.get(LE) & 1 != 0)?)
    }

    fn get_dynamic_string(&self, offset: usize) -> Option<&str> {
        str::from_utf8(get_string(self.get_table_bytes(self.dynamic.strings), offset)).ok()
    }

    fn get_table_bytes(&self, table: Table) -> &[u8] {
        self.get_bytes(table.address, table.bytes).unwrap_or_default()
    }
}

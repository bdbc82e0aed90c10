//! The function table of a file, built from its symbol tables and unwind tables.

mod build;

pub(crate) use build::CodeScanner;

use super::names::{self, demangle};
use super::unwind_tables::FdeOffset;
use super::{ElfFile, SymbolTable, get_string};
use crate::address::{LinkAddr, PAGE_BYTES};
use serde::{Deserialize, Serialize};
use std::ops::Range;

/// The index of a function in its file's table, which is in address order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct FunctionIndex(pub u32);

/// The source of an entry in the function table, from the most to the least reliable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum FunctionSource {
    FunctionSymbol,
    /// A function, or a fragment of one.
    UnwindTable,
    /// A variable in a code section.
    DataSymbol,
    /// A symbol with no type, which may be anything.
    Label,
}

#[derive(Clone)]
struct TableEntry {
    address: LinkAddr,
    size: u32,
    names: Range<u32>,
    fde_offset: Option<FdeOffset>,
    source: FunctionSource,
    is_signal_frame: bool,
}

#[derive(Clone, Copy)]
struct SymbolName {
    offset: u32,
    is_exported: bool,
    is_local: bool,
    /// Inherited from an ifunc that may resolve to this function.
    is_ifunc_alias: bool,
}

/// A symbol that is resolved to one of several implementations at load time.
pub struct Ifunc {
    pub resolver: LinkAddr,
    /// The functions whose addresses the resolver takes. Each has the ifunc's name as an alias.
    pub candidates: Vec<FunctionIndex>,
    name: SymbolName,
}

pub(crate) struct FunctionTable {
    entries: Vec<TableEntry>,
    names: Vec<SymbolName>,
    ifuncs: Vec<Ifunc>,
}

/// The functions of a file and their split fragments, in address order and without overlap.
#[derive(Clone, Copy)]
pub struct Functions<'a> {
    table: &'a FunctionTable,
    exported_strings: &'a [u8],
    full_strings: &'a [u8],
    base: LinkAddr,
}

/// One function, with all its names.
#[derive(Clone, Copy)]
pub struct ElfFunction<'a> {
    pub index: FunctionIndex,
    pub address: LinkAddr,
    pub size: u64,
    functions: Functions<'a>,
}

impl FunctionTable {
    /// `file` and `get_full_symbols` must be those that the table was built from.
    pub fn view<'a>(&'a self, file: &'a ElfFile, full_symbols: SymbolTable<'a>) -> Functions<'a> {
        Functions {
            table: self,
            exported_strings: file.get_dynamic_symbols().strings,
            full_strings: full_symbols.strings,
            base: file.extent().start.align_down(PAGE_BYTES),
        }
    }
}

impl<'a> Functions<'a> {
    pub fn len(&self) -> usize {
        self.table.entries.len()
    }

    pub fn is_empty(&self) -> bool {
        self.table.entries.is_empty()
    }

    /// Panics if `index` is out of range.
    pub fn get(&self, index: FunctionIndex) -> ElfFunction<'a> {
        let entry = &self.table.entries[index.0 as usize];
        ElfFunction { index, address: entry.address, size: entry.size.into(), functions: *self }
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = ElfFunction<'a>> + use<'a> {
        self.iter_range(0..self.len())
    }

    pub fn find_containing(&self, address: LinkAddr) -> Option<ElfFunction<'a>> {
        self.find_at_or_before(address).filter(|function| address - function.address < function.size)
    }

    pub fn find_by_start(&self, address: LinkAddr) -> Option<ElfFunction<'a>> {
        self.find_at_or_before(address).filter(|function| function.address == address)
    }

    pub fn find_at_or_before(&self, address: LinkAddr) -> Option<ElfFunction<'a>> {
        let after = self.table.entries.partition_point(|entry| entry.address <= address);
        Some(self.get(FunctionIndex(after.checked_sub(1)? as u32)))
    }

    /// `MODULE+0xOFFSET`, with the offset from the module's first page, which is not 0 in a position-dependent program.
    pub fn format_offset(&self, address: LinkAddr, module_name: &str) -> String {
        format!("{module_name}+{:#x}", address - self.base)
    }

    pub fn ifuncs(&self) -> impl Iterator<Item = (&'a str, &'a Ifunc)> + use<'a> {
        let functions = *self;
        self.table.ifuncs.iter().map(move |ifunc| (functions.get_name(ifunc.name), ifunc))
    }

    fn iter_range(&self, indices: Range<usize>) -> impl DoubleEndedIterator<Item = ElfFunction<'a>> + use<'a> {
        let functions = *self;
        indices.map(move |index| functions.get(FunctionIndex(index as u32)))
    }

    /// Strips a version suffix such as `@@GLIBC_2.2.5`.
    fn get_name(&self, name: SymbolName) -> &'a str {
        let strings = if name.is_exported { self.exported_strings } else { self.full_strings };
        let bytes = get_string(strings, name.offset as usize);
        let bytes = &bytes[..memchr::memchr(b'@', bytes).unwrap_or(bytes.len())];
        str::from_utf8(bytes).unwrap_or_else(|_| bytes.utf8_chunks().next().map_or("", |chunk| chunk.valid()))
    }
}

impl<'a> ElfFunction<'a> {
    pub fn end(&self) -> LinkAddr {
        self.address + self.size
    }

    pub fn range(&self) -> Range<LinkAddr> {
        self.address..self.end()
    }

    /// All mangled names, unordered and possibly with duplicates.
    pub fn list_raw_names(&self) -> impl Iterator<Item = &'a str> + use<'a> {
        let functions = self.functions;
        self.names().iter().map(move |&name| functions.get_name(name)).filter(|name| !name.is_empty())
    }

    /// The preferred mangled name: `malloc` rather than `__libc_malloc`.
    pub fn get_raw_name(&self) -> Option<&'a str> {
        self.choose_raw_name(|_| true)
    }

    /// The preferred mangled name among those for which `is_requested` holds, or among all if it holds for none.
    pub fn choose_raw_name(&self, is_requested: impl Fn(&str) -> bool) -> Option<&'a str> {
        let names = self.names().iter().map(|&name| (name, self.functions.get_name(name)));
        let names = names.filter(|(_, string)| !string.is_empty());
        let (_, first) = names.clone().next()?;
        if names.clone().all(|(_, string)| string == first) {
            return Some(first);
        }
        let preferred = names.min_by_key(|&(name, string)| {
            let underscores = string.bytes().take_while(|&byte| byte == b'_').count();
            (!is_requested(string), name.is_local && !name.is_ifunc_alias, underscores, string.len(), string)
        });
        preferred.map(|(_, string)| string)
    }

    /// The demangled name, or `MODULE+0xOFFSET` when there is none.
    pub fn get_display_name(&self, module_name: &str) -> String {
        self.format_name(self.get_raw_name(), module_name)
    }

    /// As [`Self::get_display_name`], for a result of [`Self::choose_raw_name`].
    pub fn format_name(&self, raw_name: Option<&str>, module_name: &str) -> String {
        raw_name
            .map_or_else(|| self.functions.format_offset(self.address, module_name), |raw| demangle(raw).into_owned())
    }

    /// The names other than `raw_name`, demangled and sorted.
    pub fn list_aliases(&self, raw_name: Option<&str>) -> Vec<String> {
        let Some(preferred) = raw_name else { return Vec::new() };
        let mut others: Vec<&str> = self.list_raw_names().filter(|&raw| raw != preferred).collect();
        if others.is_empty() {
            return Vec::new();
        }
        others.sort_unstable();
        others.dedup();
        let preferred = demangle(preferred);
        let mut aliases: Vec<String> = others.into_iter().map(|raw| demangle(raw).into_owned()).collect();
        aliases.retain(|alias| *alias != preferred);
        aliases.sort_unstable();
        aliases.dedup();
        aliases
    }

    pub fn is_unnamed(&self) -> bool {
        self.entry().names.is_empty()
    }

    /// Whether its symbols identify it as data, or as a fragment of a function such as `parse.cold`.
    pub fn is_named_as_fragment(&self) -> bool {
        self.get_source() == FunctionSource::DataSymbol || self.list_raw_names().any(names::is_fragment)
    }

    /// Whether a function or data symbol starts here, rather than only an FDE or an untyped label.
    pub(crate) fn has_typed_symbol(&self) -> bool {
        matches!(self.get_source(), FunctionSource::FunctionSymbol | FunctionSource::DataSymbol)
    }

    pub(crate) fn is_exported(&self) -> bool {
        self.names().iter().any(|name| name.is_exported)
    }

    pub(crate) fn get_source(&self) -> FunctionSource {
        self.entry().source
    }

    pub(crate) fn get_fde_offset(&self) -> Option<FdeOffset> {
        self.entry().fde_offset
    }

    pub(crate) fn is_signal_frame(&self) -> bool {
        self.entry().is_signal_frame
    }

    /// The entries at lower addresses, the nearest first.
    pub(crate) fn list_preceding(&self) -> impl Iterator<Item = ElfFunction<'a>> + use<'a> {
        self.functions.iter_range(0..self.index.0 as usize).rev()
    }

    pub(crate) fn list_following(&self) -> impl Iterator<Item = ElfFunction<'a>> + use<'a> {
        self.functions.iter_range(self.index.0 as usize + 1..self.functions.len())
    }

    fn entry(&self) -> &'a TableEntry {
        &self.functions.table.entries[self.index.0 as usize]
    }

    fn names(&self) -> &'a [SymbolName] {
        let names = &self.entry().names;
        &self.functions.table.names[names.start as usize..names.end as usize]
    }
}

/// The range that contains `address`. `ranges` must be sorted and disjoint.
pub(crate) fn find_containing_range(ranges: &[Range<LinkAddr>], address: LinkAddr) -> Option<&Range<LinkAddr>> {
    ranges.get(ranges.partition_point(|range| range.end <= address)).filter(|range| range.start <= address)
}

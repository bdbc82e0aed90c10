//! Builds the function table from symbols and frame description entries (FDEs).

use super::{FunctionIndex, FunctionSource, FunctionTable, Ifunc, SymbolName, TableEntry, find_containing_range};
use crate::address::LinkAddr;
use crate::elf::symbols::SymbolTable;
use crate::elf::unwind_tables::FdeRange;
use crate::elf::{ElfFile, LE};
use object::elf;
use object::read::elf::Sym as _;
use std::ops::Range;

#[derive(Clone, Copy)]
struct Candidate {
    address: LinkAddr,
    size: u32,
    source: FunctionSource,
    name: Option<SymbolName>,
}

/// The two queries that need instruction decoding, which the architecture module provides.
pub(crate) trait CodeScanner {
    /// The end of the function at `limits.start`, whose symbol has no size. It is at most `limits.end`.
    fn find_function_end(file: &ElfFile, limits: Range<LinkAddr>) -> LinkAddr;

    /// The addresses that the ifunc resolver at `start`, of `size` bytes, may return. False positives are allowed.
    fn list_resolver_results(file: &ElfFile, start: LinkAddr, size: u32) -> impl Iterator<Item = LinkAddr>;
}

impl FunctionTable {
    pub fn build<S: CodeScanner>(file: &ElfFile, full_symbols: SymbolTable<'_>) -> Self {
        let code = file.list_code_ranges();
        let fde_ranges = file.parse_unwind_tables().map(|tables| tables.list_fde_ranges()).unwrap_or_default();
        let mut starts = Vec::new();
        let mut resolvers = Vec::new();
        collect_symbols(file.get_dynamic_symbols(), true, &mut starts, &mut resolvers);
        collect_symbols(full_symbols, false, &mut starts, &mut resolvers);
        starts.sort_unstable_by_key(|start| start.address);
        let from_fde = |fde: &FdeRange| Candidate {
            address: fde.start,
            size: fde.size as u32,
            source: FunctionSource::UnwindTable,
            name: None,
        };
        starts.extend(fde_ranges.iter().map(from_fde));
        starts.extend(file.get_debug_frame().iter().flat_map(|table| &table.fde_ranges).map(from_fde));
        starts.retain(|start| find_containing_range(&code, start.address).is_some());
        // This merges the sorted runs.
        starts.sort_by_key(|start| start.address);

        let mut ifunc_aliases = Vec::new();
        for resolver in &resolvers {
            let is_start = |address: &LinkAddr| starts.binary_search_by_key(address, |start| start.address).is_ok();
            let name = resolver.name.map(|name| SymbolName { is_ifunc_alias: true, ..name });
            let candidates = S::list_resolver_results(file, resolver.address, resolver.size).filter(is_start);
            ifunc_aliases
                .extend(candidates.map(|address| (resolver, Candidate { address, size: 0, name, ..*resolver })));
        }
        if !ifunc_aliases.is_empty() {
            starts.extend(ifunc_aliases.iter().map(|(_, start)| *start));
            starts.sort_by_key(|start| start.address);
        }

        let is_stripped = full_symbols.symbols.is_empty();
        let mut table = Self::from_starts::<S>(file, &starts, &fde_ranges, &code, is_stripped);
        let index_of = |address| table.entries.binary_search_by_key(&address, |entry| entry.address).ok();
        let ifunc = |resolver: &Candidate| {
            let candidates = ifunc_aliases.iter().filter(|(owner, _)| std::ptr::eq(*owner, resolver));
            let candidates = candidates.filter_map(|(_, start)| Some(FunctionIndex(index_of(start.address)? as u32)));
            Some(Ifunc { resolver: resolver.address, candidates: candidates.collect(), name: resolver.name? })
        };
        table.ifuncs = resolvers.iter().filter_map(ifunc).collect();
        table
    }

    fn from_starts<S: CodeScanner>(
        file: &ElfFile,
        starts: &[Candidate],
        fde_ranges: &[FdeRange],
        code: &[Range<LinkAddr>],
        is_stripped: bool,
    ) -> Self {
        let mut table = Self { entries: Vec::with_capacity(fde_ranges.len()), names: Vec::new(), ifuncs: Vec::new() };
        let mut fde_ranges = fde_ranges.iter().peekable();
        let mut sized_end = LinkAddr(0);
        let mut named_end = LinkAddr(0);
        for group in starts.chunk_by(|a, b| a.address == b.address) {
            let address = group[0].address;
            let source = group.iter().map(|start| start.source).min().unwrap_or(FunctionSource::Label);
            let is_local_label = |start: &Candidate| start.name.is_some_and(|name| name.is_local);
            if source == FunctionSource::Label && group.iter().all(is_local_label) && address < sized_end {
                continue;
            }
            // One function may have several FDEs, as `clone` does for the parent and the child.
            if address < named_end && group.iter().all(|start| start.source == FunctionSource::UnwindTable) {
                continue;
            }
            while fde_ranges.next_if(|fde| fde.start + fde.size <= address).is_some() {}
            let enclosing_fde = fde_ranges.peek().filter(|fde| fde.start <= address);
            let section_end = find_containing_range(code, address).map_or(address, |range| range.end);
            // An entry without a size extends to the end of the enclosing one, or else to the next function.
            let end = match group.iter().map(|start| start.size).max().unwrap_or(0) {
                0 if address < sized_end => sized_end,
                0 if is_stripped => S::find_function_end(file, address..section_end),
                0 => section_end,
                size => address + size.into(),
            };
            if group.iter().any(|start| start.size > 0) {
                sized_end = sized_end.max(end);
                named_end = if source == FunctionSource::FunctionSymbol { end } else { named_end };
            }
            if let Some(previous) = table.entries.last_mut() {
                previous.size = u64::from(previous.size).min(address - previous.address) as u32;
            }
            let first_name = table.names.len() as u32;
            let is_best_source = |start: &&Candidate| start.source == source || source == FunctionSource::UnwindTable;
            table.names.extend(group.iter().filter(is_best_source).filter_map(|start| start.name));
            table.entries.push(TableEntry {
                address,
                size: (end.min(section_end) - address).min(u32::MAX.into()) as u32,
                names: first_name..table.names.len() as u32,
                fde_offset: enclosing_fde.map(|fde| fde.fde_offset),
                source,
                is_signal_frame: enclosing_fde.is_some_and(|fde| fde.is_signal_frame),
            });
        }
        table
    }
}

fn collect_symbols(
    table: SymbolTable<'_>,
    is_exported: bool,
    starts: &mut Vec<Candidate>,
    resolvers: &mut Vec<Candidate>,
) {
    for symbol in table.symbols.iter().filter(|symbol| !symbol.is_undefined(LE) && !symbol.is_absolute(LE)) {
        let source = match symbol.st_type() {
            elf::STT_FUNC | elf::STT_GNU_IFUNC => FunctionSource::FunctionSymbol,
            elf::STT_OBJECT => FunctionSource::DataSymbol,
            elf::STT_NOTYPE => FunctionSource::Label,
            _ => continue,
        };
        let name =
            SymbolName { offset: symbol.st_name(LE), is_exported, is_local: symbol.is_local(), is_ifunc_alias: false };
        let size = symbol.st_size(LE).min(u32::MAX.into()) as u32;
        let start = Candidate { address: LinkAddr(symbol.st_value(LE)), size, source, name: Some(name) };
        if symbol.st_type() == elf::STT_GNU_IFUNC {
            resolvers.push(start);
            starts.push(Candidate { name: None, ..start });
        } else {
            starts.push(start);
        }
    }
}

//! Code that a program has replaced with a copy at the same address, usually to put it on huge pages.
//!
//! Its mapping no longer names the file, so the module is identified by its other segments or by the auxiliary vector.

use super::{FileCache, MappedModule, list_load_biases, read_entry_point};
use crate::address::{LoadBias, PAGE_BYTES, TargetAddr};
use crate::elf::{ElfFile, Segment};
use crate::process::maps::{self, Mapping};
use crate::process::{Pid, find_proc_directory};
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

/// Why moved code must not be written.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum UnwritableCode {
    #[error("the program has moved its code to shared memory, where a patch would reach other processes")]
    Shared,
    /// After a `fork`, a write needs a new huge page. If the pool is empty, the kernel takes the children's away.
    #[error("the program has moved its code to hugetlb pages, where a patch could make its children fault")]
    Hugetlb,
}

/// The moved code of a process.
#[derive(Default)]
pub struct MovedCode {
    pub writable: Vec<Range<TargetAddr>>,
    pub unwritable: Vec<(Range<TargetAddr>, UnwritableCode)>,
}

impl MovedCode {
    pub fn find(pid: Pid, modules: &[MappedModule]) -> Self {
        let mut found = Self::default();
        for Mapping { range, shared, inode, .. } in modules.iter().flat_map(|module| module.moved_code.clone()) {
            if shared {
                found.unwritable.push((range, UnwritableCode::Shared));
            } else if inode != 0 && is_hugetlb(pid, range.start) {
                found.unwritable.push((range, UnwritableCode::Hugetlb));
            } else {
                found.writable.push(range);
            }
        }
        found
    }
}

impl MappedModule {
    /// Adds the mappings that have replaced parts of the module's code.
    pub(super) fn add_moved_code(&mut self, mappings: &[Mapping]) {
        for segment in self.elf.segments().iter().filter(|segment| segment.executable) {
            let Range { start, end } = self.to_target(segment.range());
            let first = mappings.partition_point(|mapping| mapping.range.end <= start);
            for mapping in mappings[first..].iter().take_while(|mapping| mapping.range.start < end) {
                // The kernel merges an anonymous mapping with its neighbours.
                let range = mapping.range.start.max(start.align_down(PAGE_BYTES))
                    ..mapping.range.end.min(end.align_up(PAGE_BYTES));
                if mapping.executable && !self.has_code_at(range.start) {
                    self.executable_ranges.push(range.clone());
                    self.moved_code.push(Mapping { range, ..mapping.clone() });
                }
            }
        }
        self.executable_ranges.sort_by_key(|range| range.start);
    }
}

/// Adds the modules of which no code is still mapped from the file.
pub(super) fn add_modules(
    directory: &Path,
    mappings: &[Mapping],
    cache: &mut FileCache,
    modules: &mut Vec<MappedModule>,
) {
    let is_in_module = |modules: &[MappedModule], address: TargetAddr| {
        modules.iter().any(|module| !module.is_copy && module.range.contains(&address))
    };
    let files = Vec::from_iter(mappings.iter().filter(|it| it.inode != 0 && !it.shared && !it.executable));
    let unknown_code = mappings.iter().filter(|it| it.executable && !is_in_module(modules, it.range.end - 1));
    let mut neighbour_indices = Vec::from_iter(unknown_code.flat_map(|code| {
        let next = files.partition_point(|file| file.range.start < code.range.start);
        next.saturating_sub(1)..files.len().min(next + 1)
    }));
    neighbour_indices.sort_unstable();
    neighbour_indices.dedup();
    for neighbour in neighbour_indices.into_iter().map(|index| files[index]) {
        if !is_in_module(modules, neighbour.range.start)
            && let Some(elf) = cache.open(directory, mappings, neighbour)
            && let Some(bias) =
                list_load_biases(&elf, neighbour, false).find(|&it| is_loaded_at(directory, mappings, &elf, it))
        {
            modules.push(MappedModule::from_mapping(neighbour, bias, elf.clone()));
        }
    }
    if let Some(entry) = read_entry_point(directory).filter(|&entry| !is_in_module(modules, entry)) {
        modules.extend(find_executable(directory, mappings, cache, entry));
    }
    // Moved code that begins with the ELF header can pass for a file of its own.
    let copies = Vec::from_iter(modules.extract_if(.., |module| module.is_copy));
    let true_copies = copies.into_iter().filter(|copy| !is_in_module(modules, copy.executable_ranges[0].start));
    modules.extend(Vec::from_iter(true_copies));
}

/// For an executable that has moved all its segments.
fn find_executable(
    directory: &Path,
    mappings: &[Mapping],
    cache: &mut FileCache,
    entry: TargetAddr,
) -> Option<MappedModule> {
    let link = directory.join("exe");
    let metadata = link.metadata().ok()?;
    let file = Mapping {
        range: Range::default(),
        device: metadata.dev(),
        inode: metadata.ino(),
        path: link.read_link().ok()?,
        ..maps::find_containing(mappings, entry)?.clone()
    };
    let elf = cache.open(directory, mappings, &file)?;
    let bias = LoadBias(entry.0.wrapping_sub(elf.entry_point().0));
    is_loaded_at(directory, mappings, &elf, bias).then(|| MappedModule::from_mapping(&file, bias, elf))
}

/// Distinguishes a loaded file from one that is mapped as data beside generated code.
fn is_loaded_at(directory: &Path, mappings: &[Mapping], elf: &ElfFile, bias: LoadBias) -> bool {
    let is_mapped = |segment: &Segment| {
        maps::find_containing(mappings, bias.to_target(segment.address))
            .is_some_and(|mapping| mapping.executable || !segment.executable)
    };
    // Patches, ours among them, change only a minority of the bytes.
    let resembles_file = |segment: &Segment| {
        let expected = elf.get_bytes(segment.address, segment.file_size.min(PAGE_BYTES) as usize).unwrap_or_default();
        let mut actual = vec![0; expected.len()];
        let address = bias.to_target(segment.address);
        File::open(directory.join("mem")).and_then(|memory| memory.read_exact_at(&mut actual, address.0)).is_ok()
            && 2 * expected.iter().zip(&actual).filter(|(one, other)| one == other).count() > expected.len()
    };
    let mut segments = elf.segments().iter().filter(|segment| segment.file_size > 0);
    segments.clone().all(is_mapped) && segments.find(|segment| segment.executable).is_some_and(resembles_file)
}

fn is_hugetlb(pid: Pid, address: TargetAddr) -> bool {
    let smaps = find_proc_directory(pid).and_then(|directory| fs::read(directory.join("smaps"))).unwrap_or_default();
    has_hugetlb_flag(&String::from_utf8_lossy(&smaps), address)
}

fn has_hugetlb_flag(smaps: &str, address: TargetAddr) -> bool {
    let is_header = |line: &str| maps::parse_line(line.as_bytes()).is_some_and(|it| it.range.contains(&address));
    let flags = smaps.lines().skip_while(|line| !is_header(line)).find_map(|line| line.strip_prefix("VmFlags:"));
    flags.is_some_and(|flags| flags.split_whitespace().any(|flag| flag == "ht"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hugetlb_flag_is_read_from_the_containing_mapping() {
        let smaps = "200000-400000 r-xp 00000000 00:10 77 /anon_hugepage (deleted)\nSize: 2048 kB\nVmFlags: rd ex ht\n\
                     400000-401000 r-xp 00000000 00:01 78 /memfd:text (deleted)\nSize: 4 kB\nVmFlags: rd ex\n";
        assert_eq!([0x20_1000, 0x40_0000].map(|address| has_hugetlb_flag(smaps, TargetAddr(address))), [true, false]);
    }
}

//! The programs and libraries that a process has loaded.

mod loading;
mod moved_code;
mod open;

pub use loading::{EXEC_TIMEOUT, ProgramWatch, list_loaded_modules, retry_across_exec};
pub use moved_code::MovedCode;
pub use open::FileCache;

use crate::address::{LinkAddr, LoadBias, PAGE_BYTES, TargetAddr};
use crate::binary::Binary;
use crate::elf::{ElfFile, Segment};
use crate::process::maps::{self, Mapping};
use crate::process::{Pid, find_proc_directory};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

/// The name of the memfd that the agent is loaded from.
pub const AGENT_NAME: &str = "attach-agent";

#[derive(Clone, Debug)]
pub struct MappedModule {
    /// The file name, or the name of the symbolic link through which the program was started.
    pub name: String,
    /// The path that it was mapped from, which may since have been replaced or deleted.
    pub path: PathBuf,
    pub bias: LoadBias,
    pub range: Range<TargetAddr>,
    pub executable_ranges: Vec<Range<TargetAddr>>,
    /// The parts of `executable_ranges` that the program has replaced with other memory.
    moved_code: Vec<Mapping>,
    pub device: u64,
    pub inode: u64,
    /// The main program.
    pub is_executable: bool,
    pub is_vdso: bool,
    pub is_agent: bool,
    /// A second mapping of part of a module's code, such as V8's remapped builtins. It has no data segments.
    pub is_copy: bool,
    pub elf: Arc<Binary>,
}

impl MappedModule {
    /// Describes a file as if it were mapped at its link addresses.
    pub fn from_file(opened_as: &Path, elf: Arc<Binary>) -> Self {
        let mut module = Self::new(&elf.origin().path.clone(), LoadBias(0), elf);
        module.use_link_name(opened_as);
        let code = module.elf.segments().iter().filter(|segment| segment.executable);
        module.executable_ranges = code.map(|segment| module.to_target(segment.range())).collect();
        module.is_executable = true;
        module
    }

    /// `mapping` is any mapping of the file.
    fn from_mapping(mapping: &Mapping, bias: LoadBias, elf: Arc<Binary>) -> Self {
        let (path, _) = parse_mapped_path(mapping);
        Self { device: mapping.device, inode: mapping.inode, ..Self::new(path, bias, elf) }
    }

    fn new(path: &Path, bias: LoadBias, elf: Arc<Binary>) -> Self {
        let name = path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned();
        let extent = elf.extent();
        Self {
            is_vdso: path == Path::new("[vdso]"),
            is_agent: name.strip_prefix("memfd:").is_some_and(|name| name.starts_with(AGENT_NAME)),
            name,
            path: path.into(),
            bias,
            range: bias.to_target(extent.start).align_down(PAGE_BYTES)..bias.to_target(extent.end).align_up(PAGE_BYTES),
            executable_ranges: Vec::new(),
            moved_code: Vec::new(),
            device: 0,
            inode: 0,
            is_executable: false,
            is_copy: false,
            elf,
        }
    }

    /// Debian's `redis-server` is a link to `redis-check-rdb`. A `link` that only omits a version suffix is ignored.
    fn use_link_name(&mut self, link: &Path) {
        if let Some(name) =
            link.file_name().map(|name| name.to_string_lossy()).filter(|name| !self.name.starts_with(&**name))
        {
            self.name = name.into_owned();
        }
    }

    pub fn is_traceable(&self) -> bool {
        !self.is_vdso && !self.is_agent
    }

    /// glibc's or musl's dynamic loader.
    pub fn is_loader(&self) -> bool {
        self.elf.interpreter().is_none()
            && ["_rtld_global", "__dls2b", "__dls3"].iter().any(|name| self.find_exported_address(name).is_some())
    }

    /// For glibc's loader, the return address of the call that maps and relocates the program. It is the word below the
    /// initial stack pointer until the initializers run.
    pub fn find_loader_return_address(&self) -> Option<TargetAddr> {
        self.find_exported_address("_rtld_global")?;
        Some(self.bias.to_target(crate::arch::find_first_entry_point_return(&self.elf)?))
    }

    pub fn is_same_mapping(&self, other: &Self) -> bool {
        self.bias == other.bias && Arc::ptr_eq(&self.elf, &other.elf)
    }

    /// Whether this is the library that the `DT_NEEDED` entry `needed_name` refers to.
    pub fn provides(&self, needed_name: &str) -> bool {
        self.elf.soname() == Some(needed_name) || needed_name.ends_with(&self.name)
    }

    pub fn has_code_at(&self, address: TargetAddr) -> bool {
        self.executable_ranges.iter().any(|range| range.contains(&address))
    }

    /// The target address of [`ElfFile::find_exported_symbol`].
    pub fn find_exported_address(&self, name: &str) -> Option<TargetAddr> {
        self.elf.find_exported_symbol(name).filter(|_| !self.is_copy).map(|symbol| self.bias.to_target(symbol.address))
    }

    pub fn to_target(&self, range: Range<LinkAddr>) -> Range<TargetAddr> {
        self.bias.to_target(range.start)..self.bias.to_target(range.end)
    }
}

/// The modules of a process: the executable first, then in address order, and copies of code last.
pub fn list_modules(pid: Pid) -> io::Result<Vec<MappedModule>> {
    list_mapped_modules(pid, &maps::read(pid)?, &mut FileCache::default())
}

/// Like [`list_modules`], for `mappings` that have already been read. Only files that are not in `cache` are opened.
pub fn list_mapped_modules(pid: Pid, mappings: &[Mapping], cache: &mut FileCache) -> io::Result<Vec<MappedModule>> {
    let directory = find_proc_directory(pid)?;
    let mut modules: Vec<MappedModule> = Vec::new();
    for mapping in mappings.iter().filter(|mapping| mapping.executable && !mapping.shared) {
        let Some(elf) = cache.open(&directory, mappings, mapping) else { continue };
        let Some((bias, is_copy)) = find_load_bias(&elf, mappings, mapping) else { continue };
        if let Some(module) = modules.iter_mut().rfind(|module| module.bias == bias && Arc::ptr_eq(&module.elf, &elf)) {
            module.executable_ranges.push(mapping.range.clone());
            continue;
        }
        let module = MappedModule::from_mapping(mapping, bias, elf);
        modules.push(MappedModule { executable_ranges: vec![mapping.range.clone()], is_copy, ..module });
    }
    moved_code::add_modules(&directory, mappings, cache, &mut modules);
    for module in &mut modules {
        match (module.is_copy, &module.executable_ranges[..]) {
            (true, [first, .., last] | [first @ last]) => module.range = first.start..last.end,
            _ => module.add_moved_code(mappings),
        }
    }
    mark_executable(&directory, &mut modules);
    modules.sort_by_key(|module| (!module.is_executable, module.is_copy));
    Ok(modules)
}

/// The module whose code or data contains `address`.
pub fn find_containing(modules: &[MappedModule], address: TargetAddr) -> Option<&MappedModule> {
    modules.iter().find(|module| module.range.contains(&address))
}

fn parse_mapped_path(mapping: &Mapping) -> (&Path, bool) {
    match mapping.path.as_os_str().as_bytes().strip_suffix(b" (deleted)") {
        Some(path) => (Path::new(std::ffi::OsStr::from_bytes(path)), true),
        None => (&mapping.path, false),
    }
}

/// The load biases at which `mapping` holds a segment that is executable if `is_code`. lld lets segments share a page of
/// the file, so there may be several.
fn list_load_biases(elf: &ElfFile, mapping: &Mapping, is_code: bool) -> impl Iterator<Item = LoadBias> + Clone {
    let Mapping { range, file_offset, .. } = mapping;
    let offsets = *file_offset..file_offset.saturating_add(range.end - range.start);
    let is_mapped = move |segment: &&Segment| {
        segment.executable == is_code
            && segment.file_offset < offsets.end
            && offsets.start < segment.file_offset + segment.file_size
    };
    let get_bias = move |segment: &Segment| {
        LoadBias((range.start - *file_offset + segment.file_offset).0.wrapping_sub(segment.address.0))
    };
    elf.segments().iter().filter(is_mapped).map(get_bias)
}

/// The load bias of the mapping `code`, and whether it is a copy that lacks the file's other segments.
fn find_load_bias(elf: &ElfFile, mappings: &[Mapping], code: &Mapping) -> Option<(LoadBias, bool)> {
    let has_other_segments = |bias: &LoadBias| {
        let mut others = elf.segments().iter().filter(|segment| !segment.executable && segment.file_size > 0);
        let is_at_expected_address = |segment: &Segment| {
            let address = bias.to_target(segment.address);
            maps::find_containing(mappings, address).is_some_and(|mapping| {
                mapping.inode == code.inode
                    && mapping.file_offset.wrapping_add(address - mapping.range.start) == segment.file_offset
            })
        };
        others.clone().next().is_none() || others.any(is_at_expected_address)
    };
    let mut biases = list_load_biases(elf, code, true);
    match biases.clone().find(has_other_segments) {
        Some(bias) => Some((bias, false)),
        None => biases.next().map(|bias| (bias, true)),
    }
}

/// The kinds and values. It is empty if it cannot be read.
fn read_auxiliary_vector(directory: &Path) -> Vec<(u64, u64)> {
    let bytes = fs::read(directory.join("auxv")).unwrap_or_default();
    let (words, _) = bytes.as_chunks::<8>();
    words.as_chunks().0.iter().map(|&[kind, value]| (u64::from_le_bytes(kind), u64::from_le_bytes(value))).collect()
}

fn read_entry_point(directory: &Path) -> Option<TargetAddr> {
    let entry = read_auxiliary_vector(directory).into_iter().find(|&(kind, _)| kind == libc::AT_ENTRY);
    entry.map(|(_, value)| TargetAddr(value))
}

fn mark_executable(directory: &Path, modules: &mut [MappedModule]) {
    let entry = read_entry_point(directory);
    let started = modules.iter().position(|module| entry.is_some_and(|entry| module.range.contains(&entry)));
    // Under `ld.so PROGRAM` the kernel started the loader. A library that can be run has an interpreter too.
    let loaded = || {
        let programs = modules.iter().enumerate().filter(|(_, module)| {
            !module.is_copy
                && module.elf.interpreter().is_some()
                && module.find_exported_address("__libc_start_main").is_none()
        });
        programs.min_by_key(|(_, module)| module.elf.soname().is_some()).map(|(index, _)| index)
    };
    if let Some(index) = started.filter(|&index| !modules[index].is_loader()).or_else(loaded).or(started) {
        let module = &mut modules[index];
        module.is_executable = true;
        let command = fs::read_to_string(directory.join("comm")).unwrap_or_default();
        let link = module.elf.origin().reachable_path().with_file_name(command.trim_end());
        if link.metadata().is_ok_and(|metadata| metadata.ino() == module.inode) {
            module.use_link_name(&link);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn second_code_mapping_is_a_copy_with_its_own_bias() {
        let mut mappings = maps::read(Pid::this()).unwrap();
        let own_function = TargetAddr(list_modules as *const () as u64);
        let code = maps::find_containing(&mappings, own_function).unwrap().clone();
        let copy_address = TargetAddr(0xFFFF_FFFF_FFF0_0000);
        let file_offset = code.file_offset + (own_function.align_down(PAGE_BYTES) - code.range.start);
        mappings.push(Mapping { range: copy_address..copy_address + PAGE_BYTES, file_offset, ..code });
        let modules = list_mapped_modules(Pid::this(), &mappings, &mut FileCache::default()).unwrap();
        let copy = modules.last().unwrap();
        assert!(copy.is_copy && !copy.is_executable && copy.range == (copy_address..copy_address + PAGE_BYTES));
        assert_eq!(
            copy.bias.to_link(copy_address + own_function.0 % PAGE_BYTES),
            modules[0].bias.to_link(own_function)
        );
    }

    #[test]
    fn modules_of_this_process_have_correct_addresses() {
        let modules = list_modules(Pid::this()).unwrap();
        assert!(modules[0].is_executable);
        assert!(modules[0].has_code_at(TargetAddr(list_modules as *const () as u64)));
        assert!(
            modules.iter().any(|module| module.is_vdso && module.elf.find_symbol("__vdso_clock_gettime").is_some())
        );
        let libc = modules.iter().find(|module| module.elf.soname() == Some("libc.so.6")).unwrap();
        assert_eq!(libc.find_exported_address("getpid"), Some(TargetAddr(libc::getpid as *const () as u64)));
        assert!(modules[0].elf.list_imports().any(|name| name == "getpid"));
    }
}

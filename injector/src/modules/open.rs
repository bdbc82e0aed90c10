//! Opens the file that a process has mapped, even if its path has been replaced or deleted.

use super::parse_mapped_path;
use crate::address::{LoadBias, PAGE_BYTES};
use crate::binary::Binary;
use crate::elf::{ElfFile, FileOrigin, open_regular_file};
use crate::process::maps::Mapping;
use rustc_hash::FxHashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

/// A larger module is not reconstructed from memory.
const MAX_IMAGE_BYTES: u64 = 2 << 30;

/// Open files, keyed by device, inode and path. A mapping of the file prevents reuse of its inode number.
/// Clones share their contents.
#[derive(Clone, Debug, Default)]
pub struct FileCache(Arc<Mutex<FxHashMap<FileKey, Arc<Binary>>>>);

type FileKey = (u64, u64, PathBuf);

impl FileCache {
    /// The ELF file that backs the mapping `code`, if there is one.
    pub(super) fn open(&mut self, directory: &Path, mappings: &[Mapping], code: &Mapping) -> Option<Arc<Binary>> {
        let (path, is_replaced) = parse_mapped_path(code);
        let is_vdso = path == Path::new("[vdso]");
        if code.inode == 0 && !is_vdso {
            return None;
        }
        let key = (code.device, code.inode, path.to_path_buf());
        if let Some(elf) = self.0.lock().expect("never poisoned").get(&key) {
            return Some(elf.clone());
        }
        let origin = FileOrigin { root: Some(directory.join("root")), path: path.into(), is_replaced };
        let elf = if is_vdso {
            read_vdso(directory, code)
        } else {
            let on_disk =
                open_file(directory, code, &origin).and_then(|file| ElfFile::from_file(&file, origin.clone()).ok());
            on_disk.or_else(|| read_image(directory, mappings, code, origin))
        };
        Some(self.0.lock().expect("never poisoned").entry(key).or_insert(Arc::new(Binary::new(elf?))).clone())
    }
}

fn open_file(directory: &Path, code: &Mapping, origin: &FileOrigin) -> Option<File> {
    // This requires a capability, but is always the mapped file.
    let mapped = directory.join(format!("map_files/{:x}-{:x}", code.range.start.0, code.range.end.0));
    if let Ok(file) = open_regular_file(&mapped) {
        return Some(file);
    }
    // overlayfs and btrfs report different devices in `maps` and `stat`, so only the inode is compared.
    let is_same = |file: &File| file.metadata().is_ok_and(|metadata| metadata.ino() == code.inode);
    let program = Some(directory.join("exe")).filter(|link| link.read_link().is_ok_and(|path| path == code.path));
    let by_path = [origin.reachable_path(), origin.path.clone()].into_iter().filter(|_| !origin.is_replaced);
    program.into_iter().chain(by_path).filter_map(|path| open_regular_file(&path).ok()).find(is_same)
}

fn read_vdso(directory: &Path, mapping: &Mapping) -> Option<ElfFile> {
    let mut bytes = vec![0; (mapping.range.end - mapping.range.start) as usize];
    File::open(directory.join("mem")).ok()?.read_exact_at(&mut bytes, mapping.range.start.0).ok()?;
    ElfFile::from_bytes(bytes).ok()
}

/// Reconstructs a file by copying its loaded segments to their file offsets.
fn read_image(directory: &Path, mappings: &[Mapping], code: &Mapping, origin: FileOrigin) -> Option<ElfFile> {
    let memory = File::open(directory.join("mem")).ok()?;
    let first = mappings.iter().rfind(|mapping| {
        (mapping.device, mapping.inode, mapping.file_offset) == (code.device, code.inode, 0)
            && mapping.range.start <= code.range.start
    });
    // With lld, the code mapping may also start at offset 0, after the mapping of the headers.
    let first = mappings.iter().rev().skip_while(|&mapping| Some(mapping) != first);
    let start = first.take_while(|mapping| mapping.inode == code.inode && mapping.file_offset == 0).last()?.range.start;
    let mut header = [0; PAGE_BYTES as usize];
    memory.read_exact_at(&mut header, start.0).ok()?;
    // The page contains the build id. Reading the whole agent would make it resident in the target.
    let agent = ElfFile::from_static(attach_agent::IMAGE).ok()?;
    if agent.build_id().is_some_and(|id| memchr::memmem::find(&header, id).is_some()) {
        return Some(agent);
    }
    let segments = ElfFile::parse_segments(&header).ok()?;
    let bias = LoadBias(start.0.wrapping_sub(segments.first()?.address.align_down(PAGE_BYTES).0));
    let size = segments.iter().map(|segment| segment.file_offset + segment.file_size).max()?;
    let mut image = vec![0; Some(size).filter(|&size| size <= MAX_IMAGE_BYTES)? as usize];
    for segment in &segments {
        let destination = &mut image[segment.file_offset as usize..][..segment.file_size as usize];
        memory.read_exact_at(destination, bias.to_target(segment.address).0).ok()?;
    }
    ElfFile::from_loaded_image(image, bias, origin).ok()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::address::TargetAddr;
    use crate::process::Pid;
    use crate::process::maps;

    #[test]
    fn library_reconstructed_from_memory_has_exports_and_unwind_tables() {
        let mappings = maps::read(Pid::this()).unwrap();
        let code = maps::find_containing(&mappings, TargetAddr(libc::getpid as *const () as u64)).unwrap();
        let reconstructed =
            Binary::new(read_image(Path::new("/proc/self"), &mappings, code, FileOrigin::default()).unwrap());
        let on_disk = Binary::open(&code.path).unwrap();
        assert_eq!((reconstructed.soname(), reconstructed.build_id()), (on_disk.soname(), on_disk.build_id()));
        let getpid = on_disk.find_exported_symbol("getpid").unwrap();
        assert_eq!(reconstructed.find_exported_symbol("getpid"), Some(getpid));
        assert_eq!(reconstructed.find_safe_caller_ranges(false), on_disk.find_safe_caller_ranges(false));
        let function = reconstructed.find_function(getpid.address).unwrap();
        assert!(reconstructed.get_planner().plan_function(function.index, Default::default()).is_ok());
    }
}

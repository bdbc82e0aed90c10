//! Finds separate debug files. Nothing is downloaded.

use super::storage::Storage;
use super::{ElfFile, FileOrigin, ImageKind, get_string, open_regular_file};
use gimli::Reader as _;
use std::env;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

const DEBUG_DIRECTORY: &str = "/usr/lib/debug";

/// MiniDebugInfo contains only symbols, so a higher ratio indicates a decompression bomb.
const MAX_MINI_DEBUG_INFO_RATIO: usize = 100;

/// DWARF 5's `.debug_sup`. A file and its supplementary file have the same checksum there.
struct DebugSup {
    is_supplement: bool,
    path: PathBuf,
    checksum: Vec<u8>,
}

impl ElfFile {
    /// The separate debug file, found by build id or debuglink and verified to match this file.
    pub fn debug_file(&self) -> Option<&ElfFile> {
        let find = || self.find_by_build_id(self.build_id().unwrap_or_default()).or_else(|| self.find_by_debuglink());
        self.debug_file.get_or_init(|| find().map(Box::new)).as_deref()
    }

    /// The compressed symbol table in `.gnu_debugdata`.
    pub(super) fn mini_debug_info(&self) -> Option<&ElfFile> {
        let decompress = || {
            let compressed = self.read_section(".gnu_debugdata")?;
            let mut bytes = vec![0; compressed.len() * MAX_MINI_DEBUG_INFO_RATIO];
            let mut output = &mut bytes[..];
            lzma_rs::xz_decompress(&mut &*compressed, &mut output).ok()?;
            let unused = output.len();
            bytes.truncate(bytes.len() - unused);
            Self::parse(Storage::Owned(bytes), FileOrigin::default(), ImageKind::DebugInformation).ok().map(Box::new)
        };
        self.mini_debug_info.get_or_init(decompress).as_deref()
    }

    /// The file into which `dwz` moved the debug information that several files share.
    pub(crate) fn open_supplementary_file(&self) -> Option<ElfFile> {
        let (path, id) = self.read_supplement_link()?;
        // A relative path starts at the real file, to which a path under `.build-id` is a symbolic link.
        let own_path = &self.origin.path;
        let link_target = self.origin.reachable_path().read_link().ok();
        let real_path = link_target.and_then(|target| Some(own_path.parent()?.join(target)));
        let paths = real_path.iter().chain([own_path]).filter_map(|own_path| Some(own_path.parent()?.join(&path)));
        let mut candidates = paths.flat_map(|path| self.open_debug_files(path)).chain(self.open_by_build_id(&id));
        candidates.find(|file| {
            file.build_id() == Some(&id)
                || file.parse_debug_sup().is_some_and(|section| section.is_supplement && section.checksum == id)
        })
    }

    /// The path of the supplementary file, and its build id or checksum.
    fn read_supplement_link(&self) -> Option<(PathBuf, Vec<u8>)> {
        let Some(link) = self.read_section(".gnu_debugaltlink") else {
            let section = self.parse_debug_sup().filter(|section| !section.is_supplement)?;
            return Some((section.path, section.checksum));
        };
        let path = get_string(&link, 0);
        Some((OsStr::from_bytes(path).into(), link.get(path.len() + 1..)?.to_vec()))
    }

    fn parse_debug_sup(&self) -> Option<DebugSup> {
        let section = self.read_section(".debug_sup")?;
        let mut reader = gimli::EndianSlice::new(&section, gimli::LittleEndian);
        let _version = reader.read_u16().ok()?;
        let is_supplement = reader.read_u8().ok()? != 0;
        let path = OsStr::from_bytes(reader.read_null_terminated_slice().ok()?.slice()).into();
        let checksum_bytes = reader.read_uleb128().ok()?;
        Some(DebugSup { is_supplement, path, checksum: reader.get(..checksum_bytes as usize)?.to_vec() })
    }

    fn find_by_build_id(&self, build_id: &[u8]) -> Option<ElfFile> {
        self.open_by_build_id(build_id).find(|file| file.build_id() == Some(build_id))
    }

    /// The files that are installed or cached under `build_id`, unverified.
    fn open_by_build_id(&self, build_id: &[u8]) -> impl Iterator<Item = ElfFile> + use<> {
        let hex: String = build_id.iter().map(|byte| format!("{byte:02x}")).collect();
        let candidates = hex.clone().split_at_checked(2).map(|(directory, rest)| {
            let installed = PathBuf::from(format!("{DEBUG_DIRECTORY}/.build-id/{directory}/{rest}.debug"));
            let cached = list_debuginfod_caches().map(move |cache| cache.join(&hex).join("debuginfo"));
            self.open_debug_files(installed).chain(cached.map(FileOrigin::from_local_path).filter_map(open_debug_file))
        });
        candidates.into_iter().flatten()
    }

    fn find_by_debuglink(&self) -> Option<ElfFile> {
        let link = self.read_section(".gnu_debuglink")?;
        let name = Path::new(OsStr::from_bytes(get_string(&link, 0))).file_name()?;
        let checksum = u32::from_le_bytes(*link.last_chunk()?);
        let directory = self.origin.path.parent()?;
        let is_match = |file: &ElfFile| match (self.build_id(), file.build_id()) {
            (Some(own_id), Some(other)) => own_id == other && file.find_section(".gnu_debuglink").is_none(),
            _ => crc32fast::hash(&file.storage) == checksum,
        };
        [directory.into(), directory.join(".debug"), join_under(Path::new(DEBUG_DIRECTORY), directory)]
            .into_iter()
            .flat_map(|directory: PathBuf| self.open_debug_files(directory.join(name)))
            .find(is_match)
    }

    /// Opens `path` under the target's root directory, and then under the tracer's.
    pub(crate) fn open_debug_files(&self, path: PathBuf) -> impl Iterator<Item = ElfFile> + use<> {
        let other = self
            .origin
            .root
            .clone()
            .map(|root| FileOrigin { root: Some(root), ..FileOrigin::from_local_path(path.clone()) });
        other.into_iter().chain([FileOrigin::from_local_path(path)]).filter_map(open_debug_file)
    }
}

impl FileOrigin {
    pub(super) fn from_local_path(path: PathBuf) -> Self {
        Self { path, ..Self::default() }
    }

    /// The path of the file in the tracer's mount namespace.
    pub fn reachable_path(&self) -> PathBuf {
        self.root.as_ref().map_or_else(|| self.path.clone(), |root| join_under(root, &self.path))
    }
}

fn open_debug_file(origin: FileOrigin) -> Option<ElfFile> {
    let storage = Storage::map(&open_regular_file(&origin.reachable_path()).ok()?).ok()?;
    ElfFile::parse(storage, origin, ImageKind::DebugInformation).ok()
}

fn join_under(root: &Path, path: &Path) -> PathBuf {
    root.join(path.strip_prefix("/").unwrap_or(path))
}

fn list_debuginfod_caches() -> impl Iterator<Item = PathBuf> {
    [
        ("DEBUGINFOD_CACHE_PATH", ""),
        ("XDG_CACHE_HOME", "debuginfod_client"),
        ("HOME", ".cache/debuginfod_client"),
        ("HOME", ".debuginfod_client_cache"),
    ]
    .into_iter()
    .filter_map(|(variable, directory)| Some(PathBuf::from(env::var_os(variable)?).join(directory)))
}

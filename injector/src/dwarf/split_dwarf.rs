//! Split DWARF, in which a file contains only skeleton units. Their entries are in `.dwo` files or in one `.dwp`.

use super::{DebugInfo, Reader, open_section};
use crate::elf::{ElfFile, SharedBytes};
use gimli::{Dwarf, DwarfPackage, DwoId, Reader as _, Section as _, SectionId, Unit, UnitHeader};
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

/// A unit with its entries, and the sections that they refer to.
pub(super) type FullUnit = (Arc<Dwarf<Reader>>, Unit<Reader>);

impl DebugInfo {
    /// Returns the skeleton unit if its split unit is missing.
    pub(super) fn load_full_unit(&self, dwarf: &Arc<Dwarf<Reader>>, header: UnitHeader<Reader>) -> Option<FullUnit> {
        let skeleton = dwarf.unit(header).ok()?;
        let split = || {
            let name = skeleton.dwo_name().ok()?.and_then(|name| dwarf.attr_string(&skeleton, name).ok());
            let id = skeleton.dwo_id?;
            let split = self.load_split_dwarf(dwarf, id, skeleton.comp_dir.as_ref(), name.as_ref())?;
            let mut unit = find_unit_by_id(&split, id)?;
            unit.copy_relocated_attributes(&skeleton);
            Some((split, unit))
        };
        split().or_else(|| Some((dwarf.clone(), skeleton)))
    }

    /// Searches the package, then the compilation directory, then the directory of this file.
    pub(super) fn load_split_dwarf(
        &self,
        parent: &Dwarf<Reader>,
        id: DwoId,
        compilation_directory: Option<&Reader>,
        name: Option<&Reader>,
    ) -> Option<Arc<Dwarf<Reader>>> {
        if let Some(packaged) = self.package().and_then(|package| package.find_cu(id, parent).ok()?) {
            return Some(Arc::new(packaged));
        }
        let name = decode_path(name?)?;
        let file_directory = self.file.origin().path.parent()?;
        let original_path =
            file_directory.join(compilation_directory.and_then(decode_path).unwrap_or_default()).join(&name);
        let files = [original_path, file_directory.join(name.file_name()?)]
            .into_iter()
            .flat_map(|path| self.file.open_debug_files(path));
        let mut candidates = files.filter_map(|file| Dwarf::load(|id| open_split_section(&file, id)).ok());
        candidates.find_map(|mut split| {
            split.make_dwo(parent);
            let offset = find_unit_by_id(&split, id)?.header.offset().0;
            // addr2line takes the first unit, but type units may precede it. They refer to each other by signature.
            if offset > 0 {
                let mut bytes = split.debug_info.reader().bytes().to_vec();
                bytes.rotate_left(offset);
                split.debug_info = Reader::new(SharedBytes::from_vec(bytes), gimli::LittleEndian).into();
            }
            Some(Arc::new(split))
        })
    }

    pub(super) fn package(&self) -> Option<&DwarfPackage<Reader>> {
        let find = || {
            let owners = [Some(&*self.file), self.file.debug_file()].into_iter().flatten();
            let paths = owners.map(|owner| owner.origin().path.with_added_extension("dwp"));
            let file = paths.flat_map(|path| self.file.open_debug_files(path)).next()?;
            DwarfPackage::load(|id| open_split_section(&file, id), open_section(&file, None)).ok()
        };
        self.package.get_or_init(find).as_ref()
    }
}

fn open_split_section(file: &ElfFile, id: SectionId) -> gimli::Result<Reader> {
    Ok(open_section(file, id.dwo_name()))
}

/// Matching `id` rejects a unit from another build.
fn find_unit_by_id(dwarf: &Dwarf<Reader>, id: DwoId) -> Option<Unit<Reader>> {
    let mut units = dwarf.units().map_while(Result::ok).filter_map(|header| dwarf.unit(header).ok());
    units.find(|unit| unit.dwo_id == Some(id))
}

fn decode_path(text: &Reader) -> Option<PathBuf> {
    Some(OsStr::from_bytes(&text.to_slice().ok()?).into())
}

#[cfg(test)]
mod tests {
    use crate::binary::Binary;
    use std::process::Command;

    /// The sampler and `-a` query one file from two threads. Clang emits no `.debug_aranges`.
    #[test]
    fn entries_and_inlined_frames_are_found_in_either_order_without_aranges() {
        let directory = tempfile::tempdir().unwrap();
        let source = "static inline void load(volatile int *x) { *x; *x; } void get(int *x) { load(x); }";
        std::fs::write(directory.path().join("get.c"), source).unwrap();
        let build_line = "gcc -O2 -g -gsplit-dwarf -fcf-protection=none -shared -fPIC -o get.so get.c \
                          && objcopy -R .debug_aranges get.so";
        assert!(Command::new("sh").args(["-c", build_line]).current_dir(&directory).status().unwrap().success());
        for is_entry_first in [false, true] {
            let binary = Binary::open(&directory.path().join("get.so")).unwrap();
            let address = binary.find_symbol("get").unwrap().address;
            let has_entry = || binary.debug_info.find_function_entry(address).is_some();
            assert!(!is_entry_first || has_entry());
            let frames = binary.debug_info.find_source_frames(address);
            assert_eq!(Vec::from_iter(frames.into_iter().flat_map(|frame| frame.function)), ["load", "get"]);
            assert!(has_entry(), "is_entry_first: {is_entry_first}");
        }
    }
}

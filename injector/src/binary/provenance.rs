//! Distinguishes the output of a C-family or Rust compiler from other code.
//!
//! Such code never decodes its own instructions, and finds frames only through an unwinder. Another language's runtime
//! may do either, so by default only code that passes these checks is patched or timed.

use super::Binary;
use crate::address::LinkAddr;
use crate::arch::{self, Provenance};
use crate::elf::{ElfFunction, FunctionIndex, LE, RawSymbol, find_containing_range};
use object::elf;
use object::read::elf::Sym as _;
use rayon::prelude::*;
use std::ops::Range;

const COMPILER_NAMES: [&str; 3] = ["GCC", "clang", "rustc"];

/// A linker keeps each compiler's output contiguous, and some functions of any compiler follow the C calling convention
/// by coincidence. So a function is also classified by this many neighbours on each side.
const NEIGHBOUR_COUNT: usize = 16;
/// A C program has an occasional function that never returns and so saves no register. This threshold tolerates them.
const MIN_FOREIGN_NEIGHBOURS: usize = 4;

const FUNCTIONS_PER_JOB: usize = 2048;

impl Binary {
    pub(super) fn classify_provenance(&self, function: &ElfFunction<'_>) -> Provenance {
        if function.get_fde_offset().is_none()
            && !*self.has_compiler_comment.get_or_init(|| self.is_built_by_compiler())
        {
            Provenance::Unknown
        } else if find_containing_range(self.get_foreign_ranges(), function.address).is_some() {
            Provenance::Foreign
        } else {
            Provenance::Compiler
        }
    }

    /// Whether this library only contains a runtime's ahead-of-time code, such as Mono's. It exports tables but no
    /// function, imports nothing and has no unwind tables, so the runtime links and unwinds it.
    pub(super) fn has_only_data_exports(&self) -> bool {
        let symbols = self.get_dynamic_symbols().symbols.iter().filter(|symbol| symbol.st_bind() == elf::STB_GLOBAL);
        let (imports, exports): (Vec<&RawSymbol>, Vec<&RawSymbol>) =
            symbols.partition(|symbol| symbol.is_undefined(LE));
        imports.is_empty()
            && exports.iter().any(|symbol| symbol.st_type() == elf::STT_OBJECT)
            && !exports.iter().any(|symbol| matches!(symbol.st_type(), elf::STT_FUNC | elf::STT_GNU_IFUNC))
            && self.functions().iter().all(|function| function.get_fde_offset().is_none())
    }

    /// The sorted ranges of [`Provenance::Foreign`] code.
    pub(super) fn get_foreign_ranges(&self) -> &[Range<LinkAddr>] {
        // As in `get_planner`, the parallel work runs outside the lock.
        self.foreign_ranges.get().unwrap_or_else(|| {
            let ranges = self.find_foreign_ranges();
            self.foreign_ranges.get_or_init(|| ranges)
        })
    }

    fn find_foreign_ranges(&self) -> Vec<Range<LinkAddr>> {
        let functions = self.functions();
        let get_function = |index: usize| functions.get(FunctionIndex(index as u32));
        let managed = self.managed_code().map(|code| code.range.clone()).unwrap_or_default();
        let indices = (0..functions.len()).into_par_iter().with_min_len(FUNCTIONS_PER_JOB).map(get_function);
        let violations: Vec<bool> = indices
            .map(|function| !managed.contains(&function.address) && arch::violates_c_convention(self, &function))
            .collect();
        let has_foreign_neighbours = |index: usize| {
            let window = index.saturating_sub(NEIGHBOUR_COUNT)..(index + NEIGHBOUR_COUNT + 1).min(violations.len());
            violations[window].iter().filter(|&&violates| violates).count() >= MIN_FOREIGN_NEIGHBOURS
        };
        let custom_sections =
            self.sections().iter().filter(|section| section.executable && !section.name.contains("text"));
        let custom_sections: Vec<_> = custom_sections.map(|section| section.range()).collect();
        let is_foreign = |index: usize| {
            violations[index]
                || has_foreign_neighbours(index)
                || custom_sections.iter().any(|section| section.contains(&get_function(index).address))
        };
        let foreign: Vec<usize> = (0..functions.len()).filter(|&index| is_foreign(index)).collect();
        let runs = foreign.chunk_by(|earlier, later| earlier + 1 == *later);
        runs.map(|run| get_function(run[0]).address..get_function(run[run.len() - 1]).end()).collect()
    }

    /// musl has no unwind tables, and distributions strip its `.comment`.
    pub(super) fn is_built_by_compiler(&self) -> bool {
        let comments =
            [Some(&*self.file), self.debug_file()].into_iter().flatten().filter_map(|it| it.read_section(".comment"));
        let has_compiler_comment =
            |comment: &[u8]| COMPILER_NAMES.iter().any(|name| memchr::memmem::find(comment, name.as_bytes()).is_some());
        self.find_exported_symbol("__libc_start_main").is_some()
            || comments.into_iter().any(|comment| has_compiler_comment(&comment))
    }
}

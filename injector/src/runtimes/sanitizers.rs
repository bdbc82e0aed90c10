//! The runtimes of AddressSanitizer, ThreadSanitizer, MemorySanitizer and LeakSanitizer.

use crate::elf::ElfFile;

/// The entries that the runtimes put first in `.preinit_array`.
pub const INITIALIZERS: [&str; 3] = ["__asan_init", "__tsan_init", "__lsan_init"];

const NAME_PARTS: [&str; 8] =
    ["__sanitizer", "__interceptor", "__asan", "__tsan", "__msan", "__lsan", "san_thread_start", "sanThreadStart"];

/// Whether `file` contains a runtime that replaces `malloc`: gcc links it as a library, and clang into the program.
pub fn has_runtime(file: &ElfFile) -> bool {
    file.find_symbol("__sanitizer_get_allocated_size").is_some()
}

/// Only an exporter of `malloc` has its full symbol table searched.
pub fn has_leak_checker(file: &ElfFile) -> bool {
    file.find_exported_symbol("malloc").is_some() && file.find_symbol("__lsan_do_leak_check").is_some()
}

/// Tells a runtime's functions from those of the program that it is linked into.
pub fn is_runtime_function(raw_name: &str) -> bool {
    NAME_PARTS.iter().any(|part| raw_name.contains(part))
}

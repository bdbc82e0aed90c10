//! Language runtimes that identify frames by return address, and so must never see a return stub.
//!
//! This applies only to their managed code. V8 and the JVM start a stack walk at the return address from C++ into
//! managed code. That address is in generated code or a builtin, and so in no safe caller range.

pub mod go;
pub(crate) mod sanitizers;
pub(crate) mod v8;

use crate::arch::{ManagedCode, Runtime};
use crate::elf::ElfFile;
use go::GoCode;

const SECTIONS: [(&str, Runtime); 3] = [
    (".svm_heap", Runtime::NativeImage),
    ("__managedcode", Runtime::NativeAot),
    (".dotnet_eh_table", Runtime::NativeAot),
];

const SYMBOLS: [(&str, Runtime); 6] = [
    ("caml_call_gc", Runtime::OCaml),
    ("caml_plugin_header", Runtime::OCaml),
    ("stg_upd_frame_info", Runtime::Haskell),
    ("_kDartIsolateSnapshotInstructions", Runtime::Dart),
    ("graal_create_isolate", Runtime::NativeImage),
    ("_cgo_topofstack", Runtime::Go),
];

/// The code in `file` that a runtime manages, if any. `go_code` is the result of [`GoCode::find`].
pub(crate) fn find_managed_code(file: &ElfFile, go_code: Option<&GoCode>) -> Option<ManagedCode> {
    let find_by_name = || {
        let by_section = SECTIONS.iter().find(|(name, _)| file.find_section(name).is_some());
        let &(_, runtime) = by_section.or_else(|| SYMBOLS.iter().find(|(name, _)| file.find_symbol(name).is_some()))?;
        Some(ManagedCode { runtime, range: file.extent() })
    };
    go::find_managed_code(file, go_code).or_else(find_by_name).or_else(|| v8::find_builtins(file))
}

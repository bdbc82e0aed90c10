//! A program or shared library with everything that is derived from it: its function table, debug information,
//! language runtime and patch planner. Each is computed on first use and cached.

mod initializers;
mod integrity;
mod provenance;
mod safe_callers;

use crate::address::LinkAddr;
use crate::arch::arguments::DirectCalls;
use crate::arch::{
    InstructionScanner, ManagedCode, ModuleAnalysis, PatchPolicy, Plan, Planner, Provenance, Runtime, SkipReason,
};
use crate::dwarf::DebugInfo;
use crate::elf::{ElfError, ElfFile, ElfFunction, FunctionIndex, FunctionTable, Functions, SymbolTable};
use crate::runtimes::go::{GoCode, GoFunction};
use crate::runtimes::{self, v8};
use std::fmt;
use std::ops::{Deref, Range};
use std::path::Path;
use std::sync::{Arc, OnceLock};

/// Dereferences to the parsed file.
pub struct Binary {
    file: Arc<ElfFile>,
    pub debug_info: DebugInfo,
    functions: OnceLock<FunctionTable>,
    findings: OnceLock<ModuleAnalysis>,
    direct_calls: OnceLock<DirectCalls>,
    go_code: OnceLock<Option<GoCode>>,
    managed_code: OnceLock<Option<ManagedCode>>,
    has_v8_copy_hooks: OnceLock<bool>,
    initializers: OnceLock<Vec<FunctionIndex>>,
    has_compiler_comment: OnceLock<bool>,
    is_runtime_image: OnceLock<bool>,
    foreign_ranges: OnceLock<Vec<Range<LinkAddr>>>,
    integrity_checked_ranges: OnceLock<Vec<Range<LinkAddr>>>,
}

impl Binary {
    pub fn new(file: ElfFile) -> Self {
        let file = Arc::new(file);
        Self {
            debug_info: DebugInfo::new(file.clone()),
            file,
            functions: OnceLock::new(),
            findings: OnceLock::new(),
            direct_calls: OnceLock::new(),
            go_code: OnceLock::new(),
            managed_code: OnceLock::new(),
            has_v8_copy_hooks: OnceLock::new(),
            initializers: OnceLock::new(),
            has_compiler_comment: OnceLock::new(),
            is_runtime_image: OnceLock::new(),
            foreign_ranges: OnceLock::new(),
            integrity_checked_ranges: OnceLock::new(),
        }
    }

    pub fn open(path: &Path) -> Result<Self, ElfError> {
        ElfFile::open(path).map(Self::new)
    }

    pub fn from_bytes(bytes: Vec<u8>) -> Result<Self, ElfError> {
        ElfFile::from_bytes(bytes).map(Self::new)
    }

    pub fn functions(&self) -> Functions<'_> {
        let symbols = self.get_function_symbols();
        self.functions.get_or_init(|| FunctionTable::build::<InstructionScanner>(self, symbols)).view(self, symbols)
    }

    /// The addresses that follow the direct calls of `function`.
    pub(crate) fn list_return_addresses(&self, function: &ElfFunction<'_>) -> impl Iterator<Item = LinkAddr> {
        let calls = self.direct_calls.get_or_init(|| DirectCalls::scan(self, self.functions()));
        calls.list_return_addresses(self, self.functions(), function)
    }

    /// The function or fragment that contains `address`.
    pub fn find_function(&self, address: LinkAddr) -> Option<ElfFunction<'_>> {
        self.functions().find_containing(address)
    }

    /// The full symbol table or, in a stripped Go program, the runtime's function table.
    fn get_function_symbols(&self) -> SymbolTable<'_> {
        let symbols = Some(self.get_full_symbols()).filter(|table| !table.symbols.is_empty());
        symbols.or_else(|| self.go_code()?.get_symbol_table(self)).unwrap_or_default()
    }

    /// The first call scans all code and data of the file, in parallel.
    pub fn get_planner(&self) -> Planner<'_> {
        // The scan runs outside the lock: a pool thread that waits for a job may steal one that calls this again.
        let findings = self.findings.get().unwrap_or_else(|| {
            let (findings, _) = rayon::join(
                || ModuleAnalysis::scan(self, self.functions()),
                || (self.managed_code(), self.get_integrity_checked_ranges()),
            );
            self.findings.get_or_init(|| findings)
        });
        Planner::new(self, self.functions(), findings, self)
    }

    /// Whether this entry of the function table is not a function. Only an unnamed one needs the planner.
    pub fn is_fragment(&self, function: &ElfFunction<'_>) -> bool {
        if function.has_typed_symbol() {
            function.is_named_as_fragment()
        } else {
            self.get_planner().is_fragment(function)
        }
    }

    pub fn runtime(&self) -> Option<Runtime> {
        self.managed_code().map(|code| code.runtime)
    }

    fn managed_code(&self) -> Option<&ManagedCode> {
        self.managed_code.get_or_init(|| runtimes::find_managed_code(self, self.go_code())).as_ref()
    }

    /// The names of the functions that V8 calls before and after it copies its builtins.
    pub fn find_v8_copy_hooks(&self) -> Option<[&'static str; 2]> {
        self.runtime().filter(|&runtime| runtime == Runtime::V8).and_then(|_| v8::find_copy_hooks(self))
    }

    /// `None` also for Go code whose tables cannot be parsed.
    pub fn go_code(&self) -> Option<&GoCode> {
        self.go_code.get_or_init(|| GoCode::find(self)).as_ref()
    }

    pub fn is_go(&self, address: LinkAddr) -> bool {
        self.go_code().is_some_and(|code| code.contains(address))
    }

    pub fn is_go_without_cgo(&self) -> bool {
        self.go_code().is_some_and(|code| !code.uses_cgo(self))
    }

    pub fn find_go_functions(&self, name: &str) -> impl Iterator<Item = &GoFunction> {
        self.go_code().into_iter().flat_map(move |code| code.find_by_name(self, name))
    }

    /// Plans the function named [`runtimes::go::GO_ASYNC_PREEMPT`].
    pub fn plan_go_async_preempt(&self, index: FunctionIndex) -> Option<Plan> {
        self.go_code()?.plan_async_preempt(self, self.functions().get(index).address)
    }
}

impl PatchPolicy for Binary {
    type Plan = Plan;

    fn find_runtime(&self, address: LinkAddr) -> Option<Runtime> {
        self.managed_code().filter(|code| code.range.contains(&address)).map(|code| code.runtime)
    }

    fn plan_managed_function(&self, address: LinkAddr) -> Option<Result<Plan, SkipReason>> {
        (self.find_runtime(address) == Some(Runtime::Go))
            .then(|| self.go_code().ok_or(SkipReason::UnknownGo)?.plan_function(self, address))
    }

    fn has_untracked_copies(&self, address: LinkAddr) -> bool {
        self.find_runtime(address) == Some(Runtime::V8)
            && (self.origin().is_replaced
                || !self.has_v8_copy_hooks.get_or_init(|| v8::find_copy_hooks(self).is_some()))
    }

    fn is_integrity_checked(&self, code: Range<LinkAddr>) -> bool {
        self.get_integrity_checked_ranges().iter().any(|range| code.start < range.end && range.start < code.end)
    }

    fn is_runtime_image(&self) -> bool {
        *self.is_runtime_image.get_or_init(|| self.has_only_data_exports())
    }

    fn get_provenance(&self, function: &ElfFunction<'_>) -> Provenance {
        self.classify_provenance(function)
    }
}

impl Deref for Binary {
    type Target = ElfFile;

    fn deref(&self) -> &ElfFile {
        &self.file
    }
}

impl fmt::Debug for Binary {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.file.fmt(formatter)
    }
}

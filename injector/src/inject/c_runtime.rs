//! The target's C library and loader.

use super::agent::{NO_THREAD_ID, is_control_block};
use super::{InjectError, RemoteThread};
use crate::address::TargetAddr;
use crate::arch::THREAD_ID_OFFSETS;
use crate::modules::MappedModule;
use crate::process::memory::Memory;
use crate::process::status::Status;

/// Tells `__libc_dlopen_mode` to behave as `dlopen` does.
const RTLD_DLOPEN: u64 = 0x8000_0000;
const R_DEBUG_STATE_OFFSET: u64 = 24;

#[derive(Clone, Copy)]
pub struct CRuntime<'a> {
    /// The executable, if it is linked statically.
    pub library: &'a MappedModule,
    /// With musl, the same module as the library.
    pub loader: Option<&'a MappedModule>,
    pub is_glibc: bool,
    /// Before 2.34, glibc has a libpthread with its own `vfork`, `sigaction` and return from signal handlers.
    threads: Option<&'a MappedModule>,
}

impl<'a> CRuntime<'a> {
    /// `None` while a new process's loader has not mapped the C library yet.
    pub fn find(modules: &'a [MappedModule]) -> Option<Self> {
        let program = modules.iter().find(|module| module.is_executable)?;
        let find_exporter =
            |name| modules.iter().find(|module| !module.is_executable && module.find_exported_address(name).is_some());
        if let Some(library) = find_exporter("gnu_get_libc_version") {
            let threads = modules.iter().find(|module| {
                module.elf.soname() == Some("libpthread.so.0")
                    && module.find_exported_address("pthread_create").is_some()
            });
            return Some(Self { library, loader: find_exporter("_dl_debug_state"), is_glibc: true, threads });
        }
        if let Some(library) = find_exporter("__dls2b").or_else(|| find_exporter("__dls3")) {
            return Some(Self { library, loader: Some(library), is_glibc: false, threads: None });
        }
        let needs_library =
            program.elf.list_needed_libraries().next().is_some() && find_exporter("__libc_start_main").is_none();
        let is_glibc = ["__libc_atexit", ".note.ABI-tag"].iter().any(|name| program.elf.find_section(name).is_some())
            || program.elf.find_symbol("_dl_relocate_static_pie").is_some();
        (!needs_library).then_some(Self { library: program, loader: None, is_glibc, threads: None })
    }

    /// The modules that make up the C library.
    pub fn list_libraries(&self) -> impl Iterator<Item = &'a MappedModule> + use<'a> {
        std::iter::once(self.library).chain(self.threads)
    }

    pub fn includes(&self, module: &MappedModule) -> bool {
        self.list_libraries().any(|part| part.range == module.range)
    }

    /// The module whose `malloc` the loader calls.
    pub(super) fn find_allocator(&self, modules: &'a [MappedModule]) -> &'a MappedModule {
        let is_glibc_loader = |module: &MappedModule| self.is_glibc && module.is_loader();
        let exporters =
            modules.iter().filter(|it| !is_glibc_loader(it) && it.find_exported_address("malloc").is_some());
        let first = exporters.min_by_key(|module| (module.bias == self.library.bias, !module.is_executable));
        first.unwrap_or(self.library)
    }

    pub fn get_symbol_address(&self, name: &str) -> Option<TargetAddr> {
        let symbol = self.library.elf.find_exported_symbol(name).or_else(|| self.library.elf.find_symbol(name))?;
        Some(self.library.bias.to_target(symbol.address))
    }

    /// The C library's own `dlopen`, bypassing any interposed one, and the mode to pass. Before glibc 2.34, `dlopen` is
    /// in libdl, which may not be loaded, but libc has an internal one.
    pub(super) fn find_dlopen(&self) -> Option<(TargetAddr, u64)> {
        self.loader?;
        let mode = libc::RTLD_NOW as u64;
        let internal =
            self.library.find_exported_address("__libc_dlopen_mode").map(|function| (function, mode | RTLD_DLOPEN));
        internal.or_else(|| Some((self.library.find_exported_address("dlopen")?, mode)))
    }

    pub(super) fn is_dynamic_musl(&self) -> bool {
        !self.is_glibc && self.loader.is_some()
    }

    /// Whether a thread is inside musl's `dlopen`, which its stack cannot show reliably.
    pub(super) fn is_loading(&self, memory: &Memory) -> bool {
        let list = self.library.find_exported_address("_dl_debug_addr").filter(|_| !self.is_glibc);
        let state =
            list.and_then(|list| memory.read_u64(TargetAddr(memory.read_u64(list).ok()?) + R_DEBUG_STATE_OFFSET).ok());
        state.is_some_and(|state| state as u32 != 0)
    }

    /// The address of `r_debug.r_state`, which shows that the loader is changing its list of libraries.
    pub fn find_loader_state(&self) -> Option<TargetAddr> {
        Some(self.loader?.find_exported_address("_r_debug")? + R_DEBUG_STATE_OFFSET)
    }

    /// The address of the thread's pending `dlerror` in glibc, given the address of its `errno`.
    pub(super) fn find_pending_dlerror(&self, errno: TargetAddr) -> Option<TargetAddr> {
        let offset = |name| self.library.elf.find_exported_symbol(name).map(|symbol| symbol.address);
        Some(errno + (offset("__libc_dlerror_result")? - offset("errno")?))
    }
}

pub(super) fn find_thread_id_offset(thread: &RemoteThread, runtime: CRuntime) -> Result<u64, InjectError> {
    if runtime.library.elf.is_go_without_cgo() {
        return Ok(NO_THREAD_ID);
    }
    let target = thread.target;
    let thread_pointer = thread.get_original_registers().thread_pointer();
    let status = Status::read(thread.id())?;
    let has_id_at =
        |id: u32, offset: u64| target.memory.read_u64(thread_pointer + offset).is_ok_and(|word| word as u32 == id);
    // The id is not stored yet in a static program that is stopped at its start, or by an old glibc without libpthread.
    let is_single_threaded = runtime.is_glibc && status.get_number("Threads") == 1;
    let default_offset = Some(THREAD_ID_OFFSETS[usize::from(!runtime.is_glibc)])
        .filter(|&offset| is_starting(thread.get_original_registers()) || is_single_threaded && has_id_at(0, offset));
    let offset =
        THREAD_ID_OFFSETS.into_iter().find(|&offset| has_id_at(status.get_namespace_id(), offset)).or(default_offset);
    offset.filter(|_| is_control_block(target.memory, thread_pointer)).ok_or(InjectError::UnknownThreads(thread.id()))
}

/// Whether a static program has just set its thread pointer. It is stopped there if its initializers cannot be found.
pub(super) fn is_starting(registers: &crate::arch::Registers) -> bool {
    registers.system_call_number() == libc::SYS_set_tid_address
}

//! The function pointers through which a starting program calls its initializers, and which of them to hold it at.

use super::{CRuntime, Target};
use crate::address::{LinkAddr, TargetAddr};
use crate::modules::{self, MappedModule};
use crate::process::memory::Memory;
use crate::runtimes::sanitizers;
use std::io;
use std::ops::Range;

/// Exports of jemalloc, tcmalloc and mimalloc, which initialize themselves in the first call, from the environment.
const LAZY_ALLOCATOR_SYMBOLS: [&str; 3] = ["mallctl", "tc_malloc", "mi_malloc"];

/// A word at `address` that holds the address of a function, minus `base`.
#[derive(Clone, Copy)]
pub(super) struct FunctionSlot {
    pub address: TargetAddr,
    pub base: u64,
}

impl FunctionSlot {
    pub fn absolute(address: TargetAddr) -> Self {
        Self { address, base: 0 }
    }

    /// For a word of `module` that holds a link address.
    pub fn relative(module: &MappedModule, address: LinkAddr) -> Self {
        Self { address: module.bias.to_target(address), base: module.bias.0 }
    }

    pub fn read_function(self, memory: &Memory) -> io::Result<TargetAddr> {
        Ok(TargetAddr(memory.read_u64(self.address)?.wrapping_add(self.base)))
    }

    /// RELRO makes most slots read-only, so the main thread must be stopped.
    pub fn write_function(self, target: Target, function: TargetAddr) -> io::Result<()> {
        target.memory.write_code(target.pid, self.address, &function.0.wrapping_sub(self.base).to_le_bytes())
    }
}

/// Where to hold a program that glibc's loader has relocated, before its entry point.
#[derive(Default)]
pub(super) struct EarlyHold {
    /// It is held at whichever of these it calls first.
    pub slots: Vec<FunctionSlot>,
    /// The initializers that may run before that.
    pub skipped_functions: Vec<TargetAddr>,
}

impl EarlyHold {
    /// Loading the agent calls `malloc`, so the hold follows whatever the program's allocator may depend on.
    pub fn plan(target: Target) -> Self {
        let Some(runtime) = CRuntime::find(target.modules) else { return Self::default() };
        let allocator = runtime.find_allocator(target.modules);
        let program = target.modules.iter().filter(|module| module.is_executable);
        let mut preinitializers =
            Vec::from_iter(program.flat_map(|it| list_array_slots(it, it.elf.get_preinit_array())));
        let starts_sanitizer = preinitializers.first().is_some_and(|&slot| is_sanitizer_initializer(target, slot));
        if starts_sanitizer {
            preinitializers.remove(0);
        }
        let is_ready = starts_sanitizer || allocator.is_same_mapping(runtime.library);
        let is_lazy = LAZY_ALLOCATOR_SYMBOLS.iter().any(|name| allocator.elf.find_symbol(name).is_some());

        let mut hold = Self::default();
        hold.add_initializers(target, &preinitializers, is_ready);
        let is_library = |module: &&MappedModule| {
            module.is_traceable() && !module.is_executable && !module.is_loader() && !runtime.includes(module)
        };
        for library in target.modules.iter().filter(is_library) {
            let function = library.elf.find_init_function_slot().map(|slot| FunctionSlot::relative(library, slot));
            let slots =
                Vec::from_iter(function.into_iter().chain(list_array_slots(library, library.elf.get_init_array())));
            // The C library's own initializer sets `environ`.
            let follows_c_library = library.elf.list_needed_libraries().any(|name| runtime.library.provides(name));
            hold.add_initializers(target, &slots, is_ready || is_lazy && follows_c_library);
        }
        hold
    }

    /// `slots` are in the order of their calls.
    fn add_initializers(&mut self, target: Target, slots: &[FunctionSlot], may_hold: bool) {
        if may_hold {
            self.slots.extend(slots.first());
        } else {
            self.skipped_functions.extend(slots.iter().filter_map(|slot| slot.read_function(target.memory).ok()));
        }
    }
}

fn list_array_slots(module: &MappedModule, array: Option<Range<LinkAddr>>) -> impl Iterator<Item = FunctionSlot> {
    let array = module.to_target(array.unwrap_or_default());
    let addresses = (array.start.0..array.end.0).step_by(size_of::<u64>());
    addresses.map(|address| FunctionSlot::absolute(TargetAddr(address)))
}

fn is_sanitizer_initializer(target: Target, slot: FunctionSlot) -> bool {
    let Ok(function) = slot.read_function(target.memory) else { return false };
    modules::find_containing(target.modules, function).is_some_and(|module| {
        let mut symbols = sanitizers::INITIALIZERS.iter().filter_map(|name| module.elf.find_symbol(name));
        symbols.any(|symbol| module.bias.to_target(symbol.address) == function)
    })
}

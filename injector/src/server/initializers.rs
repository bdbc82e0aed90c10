//! With no `-f`, a module is patched only after its initializers have returned, since they may verify its code.
//!
//! The thread that loads a library reports their return, and waits for the patches. Where no thread will report it, as
//! after an attach during initializers, the stacks are checked periodically.

use super::context::Context;
use super::initial_calls::{StackCopies, StackCopy};
use super::process_handle::ProcessHandle;
use crate::address::TargetAddr;
use crate::arch;
use crate::binary::Binary;
use crate::elf::{ElfFunction, FunctionIndex};
use crate::inject::{CRuntime, InjectError, Target};
use crate::modules::{self, MappedModule};
use crate::process::Pid;
use crate::process::thread_group::StopPurpose;
use crate::unwind::{Unwinder, UnwoundFrame};
use rustc_hash::FxHashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// Each check stops the process, so the interval doubles while an initializer is stuck.
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(100);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(3);

/// The modules that are not patched yet.
#[derive(Clone, Default)]
pub struct DeferredModules {
    modules: Vec<DeferredModule>,
    /// When the stacks are checked next, and the interval before that.
    next_check: Option<(Instant, Duration)>,
}

#[derive(Clone)]
struct DeferredModule {
    module: MappedModule,
    /// The id, in its own namespace, of the thread that will run the initializers.
    loading_thread: Option<u32>,
}

/// Which modules may not be initialized yet, in increasing order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Initializing {
    Nothing,
    LateLibraries,
    WholeProgram,
}

impl DeferredModules {
    pub fn contains(&self, module: &MappedModule) -> bool {
        self.modules.iter().any(|deferred| deferred.module.is_same_mapping(module))
    }

    pub fn insert(&mut self, module: MappedModule, loading_thread: Option<u32>) {
        self.modules.push(DeferredModule { module, loading_thread });
        self.next_check = Some((Instant::now() + MIN_CHECK_INTERVAL, MIN_CHECK_INTERVAL));
    }

    pub fn remove(&mut self, module: &MappedModule) {
        self.modules.retain(|deferred| !deferred.module.is_same_mapping(module));
    }

    pub fn is_empty(&self) -> bool {
        self.modules.is_empty()
    }

    /// At attach, inserts the modules whose initializers may not have returned yet.
    pub fn insert_uninitialized(&mut self, process: &mut ProcessHandle) -> Result<(), InjectError> {
        let modules = Arc::clone(&process.modules);
        let Some(runtime) = CRuntime::find(&modules) else { return Ok(()) };
        let initializing = find_running_initializers(process)?;
        let startup_modules = list_startup_modules(&modules);
        let is_c_library = |module: &MappedModule| {
            !module.is_executable
                && runtime.list_libraries().chain(runtime.loader).any(|part| part.is_same_mapping(module))
        };
        let may_be_uninitialized = |(index, module): &(usize, &MappedModule)| match initializing {
            Initializing::Nothing => false,
            Initializing::LateLibraries => !startup_modules.contains(index),
            Initializing::WholeProgram => !is_c_library(module),
        };
        let candidates = modules.iter().enumerate().filter(|(_, module)| module.is_traceable() && !module.is_copy);
        for (_, module) in candidates.filter(may_be_uninitialized) {
            self.insert(module.clone(), None);
        }
        Ok(())
    }

    pub fn take_loaded_by(&mut self, thread_id: Option<u32>) -> Vec<MappedModule> {
        let is_loaded_by_thread =
            |deferred: &mut DeferredModule| thread_id.is_some() && deferred.loading_thread == thread_id;
        self.modules.extract_if(.., is_loaded_by_thread).map(|deferred| deferred.module).collect()
    }

    /// Takes all modules if a check of the stacks is due and finds no running initializer.
    pub fn take_if_initialized(&mut self, process: &mut ProcessHandle) -> Result<Vec<MappedModule>, InjectError> {
        let is_due = |(due, _): &mut (Instant, Duration)| Instant::now() >= *due;
        let Some((_, interval)) = self.next_check.take_if(is_due) else { return Ok(Vec::new()) };
        if find_running_initializers(process)? == Initializing::Nothing {
            return Ok(self.modules.drain(..).map(|deferred| deferred.module).collect());
        }
        let interval = MAX_CHECK_INTERVAL.min(2 * interval);
        self.next_check = Some((Instant::now() + interval, interval));
        Ok(Vec::new())
    }

    pub fn warn_if_any(&self, pid: Pid, context: &Context) {
        if let Some(DeferredModule { module, .. }) = self.modules.first() {
            context.send_warning(format!(
                "{} modules of process {pid}, such as {}, were not traced because initializers were still running; \
                 use -f to trace those",
                self.modules.len(),
                module.name
            ));
        }
    }
}

fn find_running_initializers(process: &mut ProcessHandle) -> Result<Initializing, InjectError> {
    let (target, threads) = process.split();
    let stacks = threads.run_stops(StopPurpose::Inspect, |series| {
        series.stop().map(|mut stopped| StackCopies::take(&mut stopped, target))
    })?;
    let Some(runtime) = CRuntime::find(target.modules) else { return Ok(Initializing::Nothing) };
    let to_range = |module: &MappedModule, function: ElfFunction| module.to_target(function.range());
    let load_functions =
        target.modules.iter().filter(|module| runtime.includes(module) || module.name.starts_with("libdl"));
    let load_functions = load_functions.flat_map(|module| {
        ["dlopen", "dlmopen"].map(|name| Some(to_range(module, find_exported_function(&module.elf, name)?)))
    });
    let load_functions: Vec<_> = load_functions.flatten().collect();
    let runner =
        find_initializer_runner(runtime).map(|(module, index)| to_range(module, module.elf.functions().get(index)));
    let mut unwinder = Unwinder::new(target.modules);
    let classify = |mut stack: StackCopy| {
        let is_main_thread = stack.get_thread() == target.pid;
        let frames = stack.walk(&mut unwinder).frames;
        // A guess can find the stale frame of a constructor that has long returned.
        let certain_count = frames.iter().position(UnwoundFrame::is_guess).unwrap_or(frames.len());
        // The outermost frame that matches tells why the initializers run.
        frames.iter().enumerate().rev().find_map(|(index, frame)| {
            let address = frame.instruction();
            if load_functions.iter().any(|load| load.contains(&address)) {
                Some(Initializing::LateLibraries)
            } else if runner.as_ref().is_some_and(|runner| runner.contains(&address))
                || index < certain_count && is_in_initializer(target, address)
            {
                Some(if is_main_thread { Initializing::WholeProgram } else { Initializing::LateLibraries })
            } else {
                None
            }
        })
    };
    Ok(stacks.into_copies(target).filter_map(classify).max().unwrap_or(Initializing::Nothing))
}

fn find_exported_function<'a>(elf: &'a Binary, name: &str) -> Option<ElfFunction<'a>> {
    elf.find_function(elf.find_exported_symbol(name)?.address)
}

/// glibc's `_dl_init`, which is the last function that the loader's entry point calls, or musl's `dlopen`.
pub fn find_initializer_runner(runtime: CRuntime<'_>) -> Option<(&MappedModule, FunctionIndex)> {
    let loader = runtime.loader?;
    if !runtime.is_glibc {
        return Some((loader, find_exported_function(&loader.elf, "dlopen")?.index));
    }
    Some((loader, loader.elf.functions().find_by_start(arch::find_last_entry_point_call(&loader.elf)?)?.index))
}

fn is_in_initializer(target: Target, address: TargetAddr) -> bool {
    modules::find_containing(target.modules, address).filter(|module| module.is_executable).is_some_and(|module| {
        let function = module.elf.find_function(module.bias.to_link(address));
        function.is_some_and(|function| module.elf.list_initializers().contains(&function.index))
    })
}

/// The compiler's start-up file adds `frame_dummy` to every module. It calls nothing that is traced.
pub fn has_own_initializers(MappedModule { elf, .. }: &MappedModule) -> bool {
    elf.list_initializers().iter().any(|&index| elf.functions().get(index).get_raw_name() != Some("frame_dummy"))
}

/// The indices of the executable and of all that it needs.
fn list_startup_modules(modules: &[MappedModule]) -> FxHashSet<usize> {
    let mut pending = Vec::from_iter(modules.iter().position(|module| module.is_executable));
    let mut found = FxHashSet::from_iter(pending.iter().copied());
    while let Some(index) = pending.pop() {
        let needed = modules[index]
            .elf
            .list_needed_libraries()
            .filter_map(|name| modules.iter().position(|it| it.provides(name)));
        pending.extend(needed.filter(|&index| found.insert(index)));
    }
    found
}

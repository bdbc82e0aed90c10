//! Assigns ids to modules and functions, and describes them to the controller on a worker thread, so that demangling
//! and debug information never delay the target.

use crate::address::{LinkAddr, TargetAddr};
use crate::binary::Binary;
use crate::elf::FunctionIndex;
use crate::ids::{FunctionId, ModuleId, ProcessId};
use crate::inject::CRuntime;
use crate::modules::MappedModule;
use crate::protocol::{CallSiteInfo, FunctionInfo, FunctionSource, ModuleInfo, ServerMessage};
use crate::sampler::{FunctionKind, SyntheticFunction};
use crate::select::{Pattern, choose_raw_name};
use rustc_hash::FxHashMap;
use std::ops::Range;
use std::sync::mpsc::{self, Sender};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::thread;
use std::time::Duration;

/// Descriptions are sent in batches, so that the first names appear at once.
const FUNCTIONS_PER_MESSAGE: usize = 512;
/// The pause between batches. They coincide with the collector's peak load, and on a small machine two more busy
/// threads would keep the target off the CPUs for longer than any stop.
const BATCH_INTERVAL: Duration = Duration::from_millis(1);

/// An address in a module, or as `Err` one outside all modules.
type SiteAddress = Result<(Arc<KnownModule>, LinkAddr), TargetAddr>;
type Job = Box<dyn FnOnce() -> ServerMessage + Send>;

pub struct KnownModule {
    pub id: ModuleId,
    name: String,
    pub elf: Arc<Binary>,
    /// The user's patterns that apply to it.
    patterns: Vec<Pattern>,
    safe_caller_ranges: OnceLock<Vec<Range<LinkAddr>>>,
    signal_restorers: OnceLock<Vec<LinkAddr>>,
    return_address_readers: OnceLock<Vec<FunctionIndex>>,
}

impl KnownModule {
    /// `recognized_only` must be the same throughout a run.
    pub fn safe_caller_ranges(&self, recognized_only: bool) -> &[Range<LinkAddr>] {
        // Computed outside the lock: rayon could otherwise steal a job that calls this again, and deadlock.
        self.safe_caller_ranges.get().unwrap_or_else(|| {
            let ranges = self.elf.find_safe_caller_ranges(recognized_only);
            self.safe_caller_ranges.get_or_init(|| ranges)
        })
    }

    pub fn return_address_readers(&self) -> &[FunctionIndex] {
        self.return_address_readers.get_or_init(|| self.elf.get_planner().find_return_address_readers())
    }

    fn get_signal_restorers(&self) -> &[LinkAddr] {
        let search_segment = |segment: &crate::elf::Segment| {
            let start = segment.address;
            let bytes = self.elf.get_bytes_from(segment.address).unwrap_or_default();
            memchr::memmem::find_iter(bytes, &crate::arch::SIGNAL_RETURN).map(move |offset| start + offset as u64)
        };
        self.signal_restorers.get_or_init(|| {
            self.elf.segments().iter().filter(|segment| segment.executable).flat_map(search_segment).collect()
        })
    }
}

/// Clones share their state, and any thread may use one.
#[derive(Clone)]
pub struct Registry {
    tables: Arc<Mutex<Tables>>,
    jobs: Sender<Job>,
    /// No job starts while this is locked.
    job_lock: Arc<Mutex<()>>,
    messages: Sender<ServerMessage>,
    /// They choose among the names of a function.
    patterns: Arc<[Pattern]>,
}

#[derive(Default)]
struct Tables {
    modules: Vec<Arc<KnownModule>>,
    /// `None` for inlined functions and pseudo frames.
    functions: Vec<Option<(ModuleId, FunctionIndex)>>,
    /// Of sampled functions.
    source_files: FxHashMap<FunctionId, String>,
    function_ids: FxHashMap<(ModuleId, FunctionIndex), FunctionId>,
    described_count: usize,
}

impl Tables {
    fn look_up(&self, function: FunctionId) -> Option<(Arc<KnownModule>, FunctionIndex)> {
        let (module, index) = (*self.functions.get(function.0 as usize)?)?;
        Some((Arc::clone(&self.modules[module.0 as usize]), index))
    }

    fn resolve(&self, functions: &[FunctionId]) -> Vec<(FunctionId, Arc<KnownModule>, FunctionIndex)> {
        functions.iter().filter_map(|&id| self.look_up(id).map(|(module, index)| (id, module, index))).collect()
    }
}

impl Registry {
    pub fn new(messages: Sender<ServerMessage>, patterns: Arc<[Pattern]>) -> Self {
        let (jobs, queue) = mpsc::channel::<Job>();
        let job_lock = Arc::new(Mutex::new(()));
        let registry = Self {
            tables: Arc::default(),
            jobs,
            job_lock: Arc::clone(&job_lock),
            messages: messages.clone(),
            patterns,
        };
        thread::spawn(move || {
            for job in queue {
                drop(job_lock.lock());
                if messages.send(job()).is_err() {
                    break;
                }
            }
        });
        registry
    }

    fn lock_tables(&self) -> MutexGuard<'_, Tables> {
        self.tables.lock().expect("never poisoned")
    }

    /// Keeps the worker thread from starting a job until the guard is dropped.
    pub fn pause_jobs(&self) -> MutexGuard<'_, ()> {
        self.job_lock.lock().expect("never poisoned")
    }

    /// The message is discarded if the controller has exited.
    pub fn send_message(&self, message: ServerMessage) {
        let _ = self.messages.send(message);
    }

    /// Runs `job` on the worker thread and sends its result, after the descriptions that are already queued.
    pub fn queue_message(&self, job: impl FnOnce() -> ServerMessage + Send + 'static) {
        let _ = self.jobs.send(Box::new(job));
    }

    /// Registers the module if it is new. The file cache gives all mappings of a file the same `Arc`.
    pub fn get_module(&self, mapped: &MappedModule) -> Arc<KnownModule> {
        let mut tables = self.lock_tables();
        if let Some(known) = tables.modules.iter().find(|known| Arc::ptr_eq(&known.elf, &mapped.elf)) {
            return Arc::clone(known);
        }
        let id = ModuleId(tables.modules.len() as u32);
        let info = ModuleInfo {
            name: mapped.name.clone(),
            path: mapped.path.to_string_lossy().into_owned(),
            build_id: mapped.elf.build_id().unwrap_or_default().to_vec(),
            link_base: mapped.elf.extent().start,
        };
        self.send_message(ServerMessage::Module(id, info));
        Arc::clone(tables.modules.push_mut(Arc::new(KnownModule {
            id,
            name: mapped.name.clone(),
            elf: Arc::clone(&mapped.elf),
            patterns: self.patterns.iter().filter(|pattern| pattern.applies_to(mapped)).cloned().collect(),
            safe_caller_ranges: OnceLock::new(),
            signal_restorers: OnceLock::new(),
            return_address_readers: OnceLock::new(),
        })))
    }

    /// The addresses to which the kernel makes signal handlers return.
    pub fn list_signal_restorers(&self, runtime: CRuntime) -> Vec<TargetAddr> {
        let mut restorers = Vec::new();
        for part in runtime.list_libraries() {
            restorers.extend(self.get_module(part).get_signal_restorers().iter().map(|&at| part.bias.to_target(at)));
        }
        restorers
    }

    /// Registers the function if it is new.
    pub fn get_function_id(&self, module: ModuleId, index: FunctionIndex) -> FunctionId {
        let Tables { functions, function_ids, .. } = &mut *self.lock_tables();
        *function_ids.entry((module, index)).or_insert_with(|| {
            functions.push(Some((module, index)));
            FunctionId(functions.len() as u32 - 1)
        })
    }

    /// Describes the function at once, since a sample that refers to it follows.
    pub fn register_sampled_function(
        &self,
        module: &MappedModule,
        index: FunctionIndex,
        source_file: Option<&str>,
    ) -> FunctionId {
        let module = self.get_module(module);
        let id = self.get_function_id(module.id, index);
        let info = FunctionInfo { source_file: source_file.map(str::to_owned), ..describe_function(&module, index) };
        self.lock_tables().source_files.extend(info.source_file.clone().map(|file| (id, file)));
        self.send_message(ServerMessage::Functions(vec![(id, info)]));
        id
    }

    pub fn register_synthetic_function(&self, function: SyntheticFunction) -> FunctionId {
        let info = FunctionInfo {
            kind: function.kind,
            module: function.module.map(|module| self.get_module(module).id),
            source_file: function.source_file.map(str::to_owned),
            address: LinkAddr(0),
            size: 0,
            name: function.name.to_owned(),
            raw_name: function.name.to_owned(),
            aliases: Vec::new(),
        };
        let functions = &mut self.lock_tables().functions;
        let id = FunctionId(functions.len() as u32);
        functions.push(None);
        self.send_message(ServerMessage::Functions(vec![(id, info)]));
        id
    }

    pub fn get_function_count(&self) -> usize {
        self.lock_tables().functions.len()
    }

    pub fn register_all_functions(&self, module: &MappedModule) {
        let module_id = self.get_module(module).id;
        for function in module.elf.functions().iter().filter(|function| !function.is_named_as_fragment()) {
            self.get_function_id(module_id, function.index);
        }
    }

    pub fn look_up(&self, function: FunctionId) -> Option<(Arc<KnownModule>, FunctionIndex)> {
        self.lock_tables().look_up(function)
    }

    /// Queues the descriptions of the functions that have been registered since the last call.
    pub fn describe_new_functions(&self) {
        let mut tables = self.lock_tables();
        let new_ids: Vec<_> =
            (tables.described_count..tables.functions.len()).map(|id| FunctionId(id as u32)).collect();
        tables.described_count = tables.functions.len();
        for (batch_index, batch) in new_ids.chunks(FUNCTIONS_PER_MESSAGE).enumerate() {
            let batch = tables.resolve(batch);
            let shared_tables = Arc::clone(&self.tables);
            self.queue_message(move || {
                thread::sleep(BATCH_INTERVAL * u32::from(batch_index > 0));
                let mut infos: Vec<_> =
                    batch.iter().map(|(id, module, index)| (*id, describe_function(module, *index))).collect();
                let tables = shared_tables.lock().expect("never poisoned");
                infos.iter_mut().for_each(|(id, info)| info.source_file = tables.source_files.get(id).cloned());
                ServerMessage::Functions(infos)
            });
        }
    }

    /// Queues the lookup of the source lines of `functions` and `sites`.
    pub fn locate(&self, functions: &[FunctionId], sites: Vec<(ProcessId, u32, SiteAddress)>) {
        let functions = self.lock_tables().resolve(functions);
        self.queue_message(move || ServerMessage::Located {
            functions: functions
                .iter()
                .map(|(id, module, index)| (*id, locate_function(&module.elf, *index)))
                .collect(),
            sites: sites.into_iter().map(|(process, site, address)| (process, site, locate_site(address))).collect(),
        });
    }
}

fn describe_function(module: &KnownModule, index: FunctionIndex) -> FunctionInfo {
    let function = module.elf.functions().get(index);
    let raw_name = choose_raw_name(&function, &module.patterns);
    FunctionInfo {
        kind: FunctionKind::Native,
        module: Some(module.id),
        source_file: None,
        address: function.address,
        size: function.size,
        name: function.format_name(raw_name, &module.name),
        raw_name: raw_name.unwrap_or_default().to_owned(),
        aliases: function.list_aliases(raw_name),
    }
}

fn locate_function(elf: &Binary, index: FunctionIndex) -> FunctionSource {
    let function = elf.functions().get(index);
    FunctionSource {
        line: find_line(elf, function.address),
        code_hash: elf.hash_function_code(&function),
        is_also_inlined: elf.debug_info.was_also_inlined(function.address),
    }
}

fn locate_site(address: SiteAddress) -> CallSiteInfo {
    match address {
        Ok((module, address)) => CallSiteInfo {
            module: Some(module.id),
            return_address: address.0,
            line: find_line(&module.elf, address - 1),
        },
        Err(address) => CallSiteInfo { module: None, return_address: address.0, line: None },
    }
}

fn find_line(elf: &Binary, address: LinkAddr) -> Option<(String, u32)> {
    let frame = elf.debug_info.find_source_line(address)?;
    Some((frame.file?, frame.line?))
}

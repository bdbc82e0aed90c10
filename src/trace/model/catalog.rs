//! What the ids in events stand for. With its catalog, a trace is self-contained.

use super::{FunctionId, MarkerId, ModuleId, ProcessId, SiteId, ThreadId, TrackId};
use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub name: String,
    pub command: Vec<String>,
    pub parent: Option<ProcessId>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Thread {
    pub process: ProcessId,
    /// 0 for the entry that stands for many ended threads together.
    pub tid: u32,
    pub name: String,
}

impl Thread {
    /// Goroutines get `tid`s from here on, which is above the kernel's limit.
    pub const FIRST_GOROUTINE_TID: u32 = 1_000_000_000;

    pub fn is_goroutine(&self) -> bool {
        self.tid >= Self::FIRST_GOROUTINE_TID
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Module {
    /// The file's name without its directory.
    pub name: String,
    pub path: String,
    pub build_id: Vec<u8>,
    /// The link address of the first loadable segment: 0 unless the file is linked at a fixed address.
    pub link_base: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub struct SourceLine {
    pub file: String,
    pub line: u32,
}

/// What the tracer does about a function's calls.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Probe {
    /// Not chosen. It is in the catalog because it was on a stack, or so that it can be searched for.
    #[default]
    Untraced,
    /// Chosen, but it cannot be patched safely.
    Skipped,
    Counted,
    /// Only in format 1 traces: timed inside short windows, and counted or unpatched between them.
    Sampled,
    Timed,
    /// Too hot for the budget. Its time comes from samples.
    Unpatched,
}

/// What an entry of the function table stands for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum FrameKind {
    #[default]
    Native,
    /// The inlined copies of one function in one module.
    Inlined,
    /// A named region of the marker API.
    Region,
    Kernel,
    /// Trampolines, return stubs and the agent.
    Overhead,
    /// Code outside any function, or the missing part of a truncated stack.
    Unknown,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sampler {
    Perf,
    Ptrace,
}

/// How CPU samples are taken.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Sampling {
    pub sampler: Option<Sampler>,
    pub rate_hz: u32,
    /// No `-f` was given, so sampled frames get rows of their own, and CPU time ranks a profile by default.
    pub is_whole_program: bool,
    /// For the user, such as why the target is only sampled.
    pub notes: Vec<String>,
}

/// How long the threads of all traced processes ran, and how long they were runnable but waited for a CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Scheduling {
    pub cpu_ns: u64,
    pub run_queue_ns: u64,
}

/// The times that all threads of a process were stopped.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stops {
    pub count: u64,
    pub total_ns: u64,
    pub max_ns: u64,
}

/// A recorded argument or result.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Parameter {
    pub name: String,
    pub type_name: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Function {
    /// Demangled.
    pub name: String,
    pub raw_name: String,
    pub aliases: Vec<String>,
    pub module: ModuleId,
    pub link_address: u64,
    pub size: u64,
    /// Of the code without its addresses, to find a renamed function in another build. 0 if unknown.
    pub code_hash: u64,
    pub source: Option<SourceLine>,
    pub kind: FrameKind,
    pub probe: Probe,
    /// Why it is skipped or only counted.
    pub reason: Option<String>,
    /// Some of its calls were neither timed nor counted, as while it was unpatched.
    pub has_missed_calls: bool,
    pub parameters: Vec<Parameter>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Site {
    pub module: Option<ModuleId>,
    /// The return address: as linked, or as mapped when there is no module.
    pub return_address: u64,
    pub source: Option<SourceLine>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Marker {
    /// `provider:name`.
    pub name: String,
    pub parameters: Vec<Parameter>,
}

/// A quantity that is sampled over time, such as resident memory.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Track {
    pub process: ProcessId,
    pub name: String,
    /// `bytes`, `percent`, or empty.
    pub unit: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clock {
    pub ticks_per_second: u64,
    /// When the recording began. Unlike the other fields, it is fixed once the recorder exists.
    pub start_ticks: u64,
    /// The same instant, since the Unix epoch.
    pub start_unix_ns: u64,
    /// The smallest step that the clock takes.
    pub resolution_ticks: u64,
}

impl Default for Clock {
    fn default() -> Self {
        Self { ticks_per_second: 1_000_000_000, start_ticks: 0, start_unix_ns: 0, resolution_ticks: 1 }
    }
}

impl Clock {
    pub fn ns_per_tick(&self) -> f64 {
        1e9 / self.ticks_per_second.max(1) as f64
    }

    pub fn to_ns(&self, ticks: u64) -> u64 {
        (ticks as f64 * self.ns_per_tick() + 0.5) as u64
    }

    pub fn to_ticks(&self, ns: u64) -> u64 {
        (ns as f64 / self.ns_per_tick()).round() as u64
    }
}

/// What the probes of one call add to the times that they measure.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProbeCosts {
    /// Between the call's own two clock reads: the measured duration of an empty function.
    pub inside_ticks: f64,
    /// The rest of a timed call's cost, which falls on its caller.
    pub outside_ticks: f64,
}

/// How much tracing slowed the target, in percent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Overhead {
    pub budget_percent: Option<f64>,
    pub estimated_percent: Option<f64>,
}

/// The machine that was recorded on. Format 1 traces name only the architecture.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Host {
    /// As `uname -m` prints it.
    pub architecture: String,
    pub name: String,
    pub kernel_release: String,
}

/// Adds one item to a catalog, or replaces the one with the same id.
#[derive(Clone, Debug, PartialEq)]
pub enum CatalogEntry {
    Clock(Clock),
    ProbeCosts(ProbeCosts),
    Overhead(Overhead),
    Process(ProcessId, Process),
    Thread(ThreadId, Thread),
    Module(ModuleId, Module),
    Function(FunctionId, Function),
    Site(ProcessId, SiteId, Site),
    Marker(MarkerId, Marker),
    Track(TrackId, Track),
    /// The names of the perf events that are read around calls, in the order of their values.
    Counters(Vec<String>),
    Sampling(Sampling),
    Stops(Stops),
    Scheduling(Scheduling),
    Host(Host),
}

/// Shared until it is changed, so that a catalog is cheap to clone.
pub type CatalogTable<Id, T> = Arc<BTreeMap<Id, Arc<T>>>;

/// Any id may be missing: events can run ahead of their descriptions, and files can be damaged.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Catalog {
    pub clock: Clock,
    pub probe_costs: ProbeCosts,
    pub overhead: Overhead,
    pub processes: CatalogTable<ProcessId, Process>,
    pub threads: CatalogTable<ThreadId, Thread>,
    pub modules: CatalogTable<ModuleId, Module>,
    pub functions: CatalogTable<FunctionId, Function>,
    pub sites: CatalogTable<(ProcessId, SiteId), Site>,
    pub markers: CatalogTable<MarkerId, Marker>,
    pub tracks: CatalogTable<TrackId, Track>,
    pub counters: Vec<String>,
    pub sampling: Sampling,
    pub stops: Option<Stops>,
    pub scheduling: Option<Scheduling>,
    pub host: Host,
}

impl Catalog {
    pub fn apply(&mut self, entry: CatalogEntry) {
        fn insert<Id: Ord + Clone, T>(table: &mut CatalogTable<Id, T>, id: Id, value: T) {
            Arc::make_mut(table).insert(id, Arc::new(value));
        }
        match entry {
            CatalogEntry::Clock(clock) => self.clock = clock,
            CatalogEntry::ProbeCosts(costs) => self.probe_costs = costs,
            CatalogEntry::Overhead(overhead) => self.overhead = overhead,
            CatalogEntry::Process(id, process) => insert(&mut self.processes, id, process),
            CatalogEntry::Thread(id, thread) => insert(&mut self.threads, id, thread),
            CatalogEntry::Module(id, module) => insert(&mut self.modules, id, module),
            CatalogEntry::Function(id, function) => insert(&mut self.functions, id, function),
            CatalogEntry::Site(process, id, site) => insert(&mut self.sites, (process, id), site),
            CatalogEntry::Marker(id, marker) => insert(&mut self.markers, id, marker),
            CatalogEntry::Track(id, track) => insert(&mut self.tracks, id, track),
            CatalogEntry::Counters(names) => self.counters = names,
            CatalogEntry::Sampling(sampling) => self.sampling = sampling,
            CatalogEntry::Stops(stops) => self.stops = Some(stops),
            CatalogEntry::Scheduling(scheduling) => self.scheduling = Some(scheduling),
            CatalogEntry::Host(host) => self.host = host,
        }
    }

    /// The entries that build this catalog.
    pub fn entries(&self) -> impl Iterator<Item = CatalogEntry> {
        fn to_entries<Id: Copy, T: Clone>(
            table: &CatalogTable<Id, T>,
            entry: fn(Id, T) -> CatalogEntry,
        ) -> impl Iterator<Item = CatalogEntry> {
            table.iter().map(move |(&id, value)| entry(id, T::clone(value)))
        }
        [
            CatalogEntry::Clock(self.clock),
            CatalogEntry::ProbeCosts(self.probe_costs),
            CatalogEntry::Overhead(self.overhead),
        ]
        .into_iter()
        .chain([CatalogEntry::Counters(self.counters.clone()), CatalogEntry::Sampling(self.sampling.clone())])
        .chain([CatalogEntry::Host(self.host.clone())])
        .chain(self.stops.map(CatalogEntry::Stops))
        .chain(self.scheduling.map(CatalogEntry::Scheduling))
        .chain(to_entries(&self.processes, CatalogEntry::Process))
        .chain(to_entries(&self.threads, CatalogEntry::Thread))
        .chain(to_entries(&self.modules, CatalogEntry::Module))
        .chain(to_entries(&self.functions, CatalogEntry::Function))
        .chain(to_entries(&self.sites, |(process, id), site| CatalogEntry::Site(process, id, site)))
        .chain(to_entries(&self.markers, CatalogEntry::Marker))
        .chain(to_entries(&self.tracks, CatalogEntry::Track))
    }

    pub fn function(&self, id: FunctionId) -> Option<&Function> {
        self.functions.get(&id).map(Arc::as_ref)
    }

    /// A forked child shares the sites that its parent had at the fork.
    pub fn site(&self, process: ProcessId, id: SiteId) -> Option<&Site> {
        let parent = |child: &ProcessId| self.processes.get(child)?.parent.filter(|parent| parent < child);
        std::iter::successors(Some(process), parent).find_map(|process| Some(&**self.sites.get(&(process, id))?))
    }

    pub fn function_name(&self, id: FunctionId) -> Cow<'_, str> {
        match self.function(id) {
            Some(function) => Cow::Borrowed(&function.name),
            None if id == FunctionId::NONE => Cow::Borrowed("[unknown]"),
            None => Cow::Owned(format!("[function {}]", id.0)),
        }
    }

    /// The name of the function's module, or nothing.
    pub fn module_name(&self, id: FunctionId) -> &str {
        self.function(id).and_then(|function| self.modules.get(&function.module)).map_or("", |module| &module.name)
    }

    /// Such as `parse(text="GET", size=3)`. A demangled name's own parameter list gives way to the values.
    pub fn call_text(&self, id: FunctionId, arguments: &[String]) -> String {
        let name = self.function_name(id);
        if arguments.is_empty() {
            return name.into_owned();
        }
        let mut depth = 0;
        let list_start = name.char_indices().rfind(|&(_, character)| {
            depth += i32::from(character == ')') - i32::from(character == '(');
            character == '(' && depth == 0
        });
        let has_list = name.ends_with(')') || name.ends_with(") const");
        let bare = list_start.filter(|&(start, _)| has_list && start > 0).map_or(&*name, |(start, _)| &name[..start]);
        let parameters = self.function(id).map_or(&[][..], |function| &function.parameters);
        let named = arguments.iter().enumerate().map(|(index, value)| match parameters.get(index) {
            Some(parameter) => format!("{}={value}", parameter.name),
            None => value.clone(),
        });
        format!("{bare}({})", named.collect::<Vec<_>>().join(", "))
    }

    /// Such as `redis-server (4242)`.
    pub fn process_title(&self, id: ProcessId) -> String {
        self.processes
            .get(&id)
            .map_or("[unknown process]".to_owned(), |process| format!("{} ({})", process.name, process.pid))
    }

    /// Such as `worker (4243)`.
    pub fn thread_title(&self, id: ThreadId) -> String {
        match self.threads.get(&id) {
            Some(thread) if thread.tid == 0 => thread.name.clone(),
            Some(thread) => format!("{} ({})", thread.name, thread.tid),
            None => "[unknown thread]".to_owned(),
        }
    }

    pub fn marker_name(&self, id: MarkerId) -> Cow<'_, str> {
        self.markers.get(&id).map_or_else(|| format!("[marker {}]", id.0).into(), |marker| marker.name.as_str().into())
    }
}

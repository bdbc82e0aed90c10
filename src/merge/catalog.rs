//! Merges several catalogs into one, with new ids.

use crate::trace::{
    Catalog, CatalogEntry, FrameKind, Function, FunctionId, MarkerId, ModuleId, ProcessId, Site, Thread, ThreadId,
    Track, TrackId,
};
use rustc_hash::FxHashMap;
use std::hash::Hash;

#[derive(Default)]
pub struct CatalogMerger {
    pub catalog: Catalog,
    modules: FxHashMap<(String, Vec<u8>), ModuleId>,
    functions: FxHashMap<(FunctionKey, usize), FunctionId>,
    markers: FxHashMap<String, MarkerId>,
}

/// The key that matches functions across traces, together with their rank among functions with an equal key.
#[derive(Clone, PartialEq, Eq, Hash)]
struct FunctionKey {
    module: String,
    name: String,
    kind: FrameKind,
    /// A function without a symbol is named by its address, which means something only within one build.
    build: Option<ModuleId>,
}

/// Maps one trace's ids to the merged catalog's.
pub struct IdMap<Id>(FxHashMap<Id, Id>);

impl<Id: Copy + Eq + Hash> IdMap<Id> {
    pub fn get(&self, id: Id) -> Option<Id> {
        self.0.get(&id).copied()
    }
}

impl<Id: Eq + Hash> FromIterator<(Id, Id)> for IdMap<Id> {
    fn from_iter<Pairs: IntoIterator<Item = (Id, Id)>>(pairs: Pairs) -> Self {
        Self(pairs.into_iter().collect())
    }
}

pub struct IdMaps {
    pub processes: IdMap<ProcessId>,
    pub threads: IdMap<ThreadId>,
    pub functions: IdMap<FunctionId>,
    pub markers: IdMap<MarkerId>,
    pub tracks: IdMap<TrackId>,
    /// For each of the trace's counters, its index in the merged catalog.
    pub counters: Vec<usize>,
}

impl IdMaps {
    pub fn function(&self, id: FunctionId) -> FunctionId {
        self.functions.get(id).unwrap_or(FunctionId::NONE)
    }
}

impl CatalogMerger {
    pub fn add(&mut self, other: &Catalog) -> IdMaps {
        let merged = &mut self.catalog;
        let processes: IdMap<_> =
            other.processes.keys().copied().zip((merged.processes.len() as u32..).map(ProcessId)).collect();
        let threads: IdMap<_> =
            other.threads.keys().copied().zip((merged.threads.len() as u32..).map(ThreadId)).collect();
        let tracks: IdMap<_> = other.tracks.keys().copied().zip((merged.tracks.len() as u32..).map(TrackId)).collect();
        let modules = other.modules.iter().map(|(&id, module)| {
            (id, intern(&mut self.modules, (module.name.clone(), module.build_id.clone()), ModuleId))
        });
        let modules: IdMap<_> = modules.collect();
        let markers =
            other.markers.iter().map(|(&id, marker)| (id, intern(&mut self.markers, marker.name.clone(), MarkerId)));
        let markers: IdMap<_> = markers.collect();

        let mut by_address: Vec<_> = other.functions.iter().collect();
        by_address.sort_by_key(|(_, function)| function.link_address);
        let mut key_counts = FxHashMap::<FunctionKey, usize>::default();
        let functions = by_address.into_iter().map(|(&id, function)| {
            let key = FunctionKey {
                module: other.module_name(id).into(),
                name: function.name.clone(),
                kind: function.kind,
                build: modules
                    .get(function.module)
                    .filter(|_| function.kind == FrameKind::Native && function.raw_name.is_empty()),
            };
            let rank = *key_counts.entry(key.clone()).and_modify(|rank| *rank += 1).or_default();
            (id, intern(&mut self.functions, (key, rank), FunctionId))
        });
        let functions: IdMap<_> = functions.collect();

        let renumber = |entry| {
            Some(match entry {
                CatalogEntry::Process(id, mut process) => {
                    process.parent = process.parent.and_then(|parent| processes.get(parent));
                    CatalogEntry::Process(processes.get(id)?, process)
                }
                CatalogEntry::Thread(id, thread) => {
                    CatalogEntry::Thread(threads.get(id)?, Thread { process: processes.get(thread.process)?, ..thread })
                }
                CatalogEntry::Track(id, track) => {
                    CatalogEntry::Track(tracks.get(id)?, Track { process: processes.get(track.process)?, ..track })
                }
                CatalogEntry::Module(id, module) => CatalogEntry::Module(modules.get(id)?, module),
                CatalogEntry::Host(_) | CatalogEntry::Sampling(_) | CatalogEntry::Stops(_) => return None,
                CatalogEntry::Marker(id, marker) => CatalogEntry::Marker(markers.get(id)?, marker),
                CatalogEntry::Site(process, id, site) => CatalogEntry::Site(
                    processes.get(process)?,
                    id,
                    Site { module: site.module.and_then(|module| modules.get(module)), ..site },
                ),
                CatalogEntry::Function(id, function) => CatalogEntry::Function(
                    functions.get(id)?,
                    Function { module: modules.get(function.module)?, ..function },
                ),
                CatalogEntry::Clock(_)
                | CatalogEntry::ProbeCosts(_)
                | CatalogEntry::Overhead(_)
                | CatalogEntry::Scheduling(_)
                | CatalogEntry::Counters(_) => return None,
            })
        };
        for entry in other.entries().filter_map(renumber) {
            // The first trace that has a function describes it.
            if !matches!(&entry, CatalogEntry::Function(id, _) if merged.functions.contains_key(id)) {
                merged.apply(entry);
            }
        }
        let index = |name: &String| {
            merged.counters.iter().position(|known| known == name).unwrap_or_else(|| {
                merged.counters.push(name.clone());
                merged.counters.len() - 1
            })
        };
        let counters = other.counters.iter().map(index).collect();
        IdMaps { processes, threads, functions, markers, tracks, counters }
    }
}

fn intern<Key: Eq + Hash, Id: Copy>(ids: &mut FxHashMap<Key, Id>, key: Key, id: fn(u32) -> Id) -> Id {
    let next = id(ids.len() as u32);
    *ids.entry(key).or_insert(next)
}

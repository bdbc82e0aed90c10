//! Catalog records.

use super::schema;
use super::tables::encode_record;
use crate::trace::format::container::{Record, kind};
use crate::trace::model::*;
use prost::Message;

/// Damage to one record loses at most this many entries.
const MAX_ENTRIES_PER_RECORD: usize = 4096;

// The stored number of each is its index. Values may be appended.
const FRAME_KINDS: [FrameKind; 6] = [
    FrameKind::Unknown,
    FrameKind::Native,
    FrameKind::Inlined,
    FrameKind::Region,
    FrameKind::Kernel,
    FrameKind::Overhead,
];
const PROBES: [Probe; 6] =
    [Probe::Untraced, Probe::Skipped, Probe::Counted, Probe::Sampled, Probe::Timed, Probe::Unpatched];
const SAMPLERS: [Option<Sampler>; 3] = [None, Some(Sampler::Perf), Some(Sampler::Ptrace)];

fn encode_enum<T: PartialEq>(values: &[T], value: T) -> u32 {
    values.iter().position(|other| *other == value).expect("every value is listed") as u32
}

/// A number from a newer writer is read as 0.
fn decode_enum<T: Copy>(values: &[T], number: u32) -> T {
    values.get(number as usize).copied().unwrap_or(values[0])
}

/// Converts both ways between two structs whose fields have the same names and types.
macro_rules! convert_by_name {
    ($($name:ident { $($field:ident),* })*) => {$(
        impl From<$name> for schema::$name {
            fn from($name { $($field),* }: $name) -> Self {
                Self { $($field),* }
            }
        }

        impl From<schema::$name> for $name {
            fn from(schema::$name { $($field),* }: schema::$name) -> Self {
                Self { $($field),* }
            }
        }
    )*};
}

convert_by_name! {
    Clock { ticks_per_second, start_ticks, start_unix_ns, resolution_ticks }
    ProbeCosts { inside_ticks, outside_ticks }
    Overhead { budget_percent, estimated_percent }
    SourceLine { file, line }
    Parameter { name, type_name }
    Stops { count, total_ns, max_ns }
    Scheduling { cpu_ns, run_queue_ns }
    Host { architecture, name, kernel_release }
}

fn convert_all<T, U: From<T>>(items: Vec<T>) -> Vec<U> {
    items.into_iter().map(U::from).collect()
}

pub(in crate::trace) fn encode_catalog(entries: Vec<CatalogEntry>) -> Vec<Record> {
    let mut entries = entries.into_iter().peekable();
    let encode_next = || {
        entries.peek()?;
        let mut catalog = schema::Catalog::default();
        entries.by_ref().take(MAX_ENTRIES_PER_RECORD).for_each(|entry| add_entry(&mut catalog, entry));
        Some(encode_record(kind::CATALOG, &catalog))
    };
    std::iter::from_fn(encode_next).collect()
}

fn add_entry(catalog: &mut schema::Catalog, entry: CatalogEntry) {
    match entry {
        CatalogEntry::Clock(clock) => catalog.clock = Some(clock.into()),
        CatalogEntry::ProbeCosts(costs) => catalog.probe_costs = Some(costs.into()),
        CatalogEntry::Overhead(overhead) => catalog.overhead = Some(overhead.into()),
        CatalogEntry::Scheduling(scheduling) => catalog.scheduling = Some(scheduling.into()),
        CatalogEntry::Stops(stops) => catalog.stops = Some(stops.into()),
        CatalogEntry::Host(host) => catalog.host = Some(host.into()),
        CatalogEntry::Counters(names) => catalog.counters = Some(schema::Counters { names }),
        CatalogEntry::Sampling(Sampling { sampler, rate_hz, is_whole_program, notes }) => {
            catalog.sampling =
                Some(schema::Sampling { sampler: encode_enum(&SAMPLERS, sampler), rate_hz, is_whole_program, notes });
        }
        CatalogEntry::Process(id, Process { pid, name, command, parent }) => {
            catalog.processes.push(schema::Process { id: id.0, pid, name, command, parent: parent.map(|id| id.0) });
        }
        CatalogEntry::Thread(id, Thread { process, tid, name }) => {
            catalog.threads.push(schema::Thread { id: id.0, process: process.0, tid, name });
        }
        CatalogEntry::Module(id, Module { name, path, build_id, link_base }) => {
            catalog.modules.push(schema::Module { id: id.0, name, path, build_id, link_base });
        }
        CatalogEntry::Function(id, function) => catalog.functions.push(schema::Function {
            id: id.0,
            name: function.name,
            raw_name: function.raw_name,
            aliases: function.aliases,
            module: function.module.0,
            link_address: function.link_address,
            size: function.size,
            code_hash: function.code_hash,
            source: function.source.map(Into::into),
            kind: encode_enum(&FRAME_KINDS, function.kind),
            probe: encode_enum(&PROBES, function.probe),
            reason: function.reason,
            has_missed_calls: function.has_missed_calls,
            parameters: convert_all(function.parameters),
        }),
        CatalogEntry::Site(process, id, Site { module, return_address, source }) => {
            let (module, source) = (module.map(|id| id.0), source.map(Into::into));
            catalog.sites.push(schema::Site { process: process.0, id: id.0, module, return_address, source });
        }
        CatalogEntry::Marker(id, Marker { name, parameters }) => {
            catalog.markers.push(schema::Marker { id: id.0, name, parameters: convert_all(parameters) });
        }
        CatalogEntry::Track(id, Track { process, name, unit }) => {
            catalog.tracks.push(schema::Track { id: id.0, process: process.0, name, unit });
        }
    }
}

fn decode_function(function: schema::Function) -> Function {
    Function {
        name: function.name,
        raw_name: function.raw_name,
        aliases: function.aliases,
        module: ModuleId(function.module),
        link_address: function.link_address,
        size: function.size,
        code_hash: function.code_hash,
        source: function.source.map(Into::into),
        kind: decode_enum(&FRAME_KINDS, function.kind),
        probe: decode_enum(&PROBES, function.probe),
        reason: function.reason,
        has_missed_calls: function.has_missed_calls,
        parameters: convert_all(function.parameters),
    }
}

pub(in crate::trace::format) fn decode_catalog(content: &[u8]) -> Option<Vec<CatalogEntry>> {
    let catalog = schema::Catalog::decode(content).ok()?;
    let mut entries = Vec::new();
    entries.extend(catalog.clock.map(|clock| CatalogEntry::Clock(clock.into())));
    entries.extend(catalog.probe_costs.map(|costs| CatalogEntry::ProbeCosts(costs.into())));
    entries.extend(catalog.overhead.map(|overhead| CatalogEntry::Overhead(overhead.into())));
    entries.extend(catalog.stops.map(|stops| CatalogEntry::Stops(stops.into())));
    entries.extend(catalog.scheduling.map(|scheduling| CatalogEntry::Scheduling(scheduling.into())));
    entries.extend(catalog.host.map(|host| CatalogEntry::Host(host.into())));
    entries.extend(catalog.counters.map(|counters| CatalogEntry::Counters(counters.names)));
    entries.extend(catalog.sampling.map(|schema::Sampling { sampler, rate_hz, is_whole_program, notes }| {
        CatalogEntry::Sampling(Sampling { sampler: decode_enum(&SAMPLERS, sampler), rate_hz, is_whole_program, notes })
    }));
    entries.extend(catalog.processes.into_iter().map(|schema::Process { id, pid, name, command, parent }| {
        CatalogEntry::Process(ProcessId(id), Process { pid, name, command, parent: parent.map(ProcessId) })
    }));
    entries.extend(catalog.threads.into_iter().map(|schema::Thread { id, process, tid, name }| {
        CatalogEntry::Thread(ThreadId(id), Thread { process: ProcessId(process), tid, name })
    }));
    entries.extend(catalog.modules.into_iter().map(|schema::Module { id, name, path, build_id, link_base }| {
        CatalogEntry::Module(ModuleId(id), Module { name, path, build_id, link_base })
    }));
    entries
        .extend(catalog.functions.into_iter().map(|it| CatalogEntry::Function(FunctionId(it.id), decode_function(it))));
    entries.extend(catalog.sites.into_iter().map(|schema::Site { process, id, module, return_address, source }| {
        let site = Site { module: module.map(ModuleId), return_address, source: source.map(Into::into) };
        CatalogEntry::Site(ProcessId(process), SiteId(id), site)
    }));
    entries.extend(catalog.markers.into_iter().map(|schema::Marker { id, name, parameters }| {
        CatalogEntry::Marker(MarkerId(id), Marker { name, parameters: convert_all(parameters) })
    }));
    entries.extend(catalog.tracks.into_iter().map(|schema::Track { id, process, name, unit }| {
        CatalogEntry::Track(TrackId(id), Track { process: ProcessId(process), name, unit })
    }));
    Some(entries)
}

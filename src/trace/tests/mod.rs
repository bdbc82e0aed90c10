//! Feeds synthetic events to a recorder, and checks its profiles and files.

mod corrections;
mod counters;
mod files;
mod model;
mod overflow;
mod pairing;
mod retention;
mod samples;

use super::*;
use proptest::test_runner::{Config, RngSeed};
use std::fmt::Write;
use tempfile::NamedTempFile;

fn make_seeded_config(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// Functions are named by letters, and a tick is a nanosecond.
fn id(name: char) -> FunctionId {
    FunctionId(name.into())
}

fn name(function: FunctionId) -> char {
    char::from_u32(function.0).unwrap_or('?')
}

fn enter_with(flags: EntryFlags, function: char, sp: u64, ticks: u64) -> Event {
    let site = if flags.has(EntryFlags::TAIL) { SiteId::UNKNOWN } else { SiteId(function.into()) };
    Event { ticks, sp, kind: EventKind::Enter { function: id(function), site, flags } }
}

fn enter(function: char, sp: u64, ticks: u64) -> Event {
    enter_with(EntryFlags::NONE, function, sp, ticks)
}

fn exit(sp: u64, ticks: u64) -> Event {
    Event { ticks, sp, kind: EventKind::Exit }
}

fn make_delay(from_ticks: u64, ticks: u64) -> Event {
    Event { ticks: from_ticks, sp: 0, kind: EventKind::Delay(ticks) }
}

struct Fixture {
    recorder: Recorder,
    context: ContextRecorder,
    file: NamedTempFile,
}

impl Fixture {
    fn new(policy: RetentionPolicy) -> Self {
        Self::starting_at(0, policy)
    }

    fn starting_at(start_ticks: u64, policy: RetentionPolicy) -> Self {
        let file = NamedTempFile::new().unwrap();
        let recorder =
            Recorder::new(Clock { start_ticks, ..Clock::default() }, Some(Box::new(file.reopen().unwrap())), policy);
        let function = |letter: char| Function { name: letter.into(), raw_name: letter.into(), ..Function::default() };
        recorder.describe(('a'..='z').map(|letter| CatalogEntry::Function(id(letter), function(letter))));
        Self { context: recorder.create_context(Thread { tid: 7, ..Thread::default() }), recorder, file }
    }

    fn feed(&mut self, events: impl IntoIterator<Item = Event>) {
        self.context.feed(events.into_iter());
    }

    fn finish(&self, ticks: u64) -> TraceFile {
        self.recorder.finish(ticks, EndReason::Detached).unwrap();
        TraceFile::open(&self.file).unwrap()
    }
}

fn build_profile(trace: &TraceFile) -> Profile {
    trace.summary().unwrap().build_profile(Scope::All)
}

/// Made from the events, instead of the stored sums.
fn reaggregate(trace: &TraceFile) -> Profile {
    trace.select(&Selection { to_ns: Some(u64::MAX), ..Selection::default() }).unwrap().build_profile(Scope::All)
}

fn replay(events: impl IntoIterator<Item = Event>) -> Profile {
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.feed(events);
    build_profile(&fixture.finish(0))
}

/// Such as `a*1 90(b*2 30)`: calls and total time, with callees by name.
fn tree(profile: &Profile) -> String {
    fn children(profile: &Profile, node: &Node) -> String {
        let mut texts: Vec<_> = (node.children.iter().map(|&child| &profile.nodes[child as usize]))
            .map(|child| {
                let below =
                    if child.children.is_empty() { String::new() } else { format!("({})", children(profile, child)) };
                format!("{}*{} {}{below}", name(child.function), child.stats.calls, child.stats.total_ns)
            })
            .collect();
        texts.sort();
        texts.join(", ")
    }
    children(profile, &profile.nodes[0])
}

fn stats(profile: &Profile, function: char) -> &Stats {
    &profile.function(id(function)).unwrap().stats
}

fn edge(profile: &Profile, caller: char, callee: char) -> u64 {
    profile
        .edges
        .iter()
        .find(|edge| (edge.caller, edge.callee) == (id(caller), id(callee)))
        .map_or(0, |edge| edge.calls)
}

fn format_delay(delay_ns: u64) -> String {
    if delay_ns == 0 { String::new() } else { format!("-{delay_ns}") }
}

/// Such as `a@0(b@10()@30)@90-5`, where `a` waited 5 for buffers.
fn calls(trace: &TraceFile, selection: &Selection) -> String {
    let mut text = String::new();
    for mut stream in trace.open_streams(selection) {
        while let Some((ns, step)) = stream.read_event().unwrap() {
            let shown = |values: Values| values.iter().map(|value| format!("<{value}>")).collect::<String>();
            match step {
                CallEvent::Enter { call, arguments } => {
                    write!(text, "{}{}@{ns}(", name(call.function), shown(arguments))
                }
                CallEvent::Exit { call, results, .. } => {
                    write!(text, "){}@{ns}{}", shown(results), format_delay(call.delay_ns))
                }
                CallEvent::Marker { values, .. } => write!(text, "!{}", shown(values)),
                CallEvent::Gap => write!(text, "~"),
            }
            .unwrap();
        }
    }
    text
}

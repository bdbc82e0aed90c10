//! The thread that reads the ptrace server's messages and passes each to the part that owns its subject.

use super::collector::{ChunkPool, MemoryQuota, SharedTables, ValueLayout};
use super::controls::Reply;
use super::event_loop::CollectorCommand;
use super::function_registry::FunctionRegistry;
use super::lock;
use super::samples::{SampleRouter, SamplingDescription, get_sampler_costs};
use super::source_locator::SourceLocator;
use super::supervisor::SessionEvent;
use super::warnings::Warnings;
use crate::trace::{self, CatalogEntry, EndReason, FunctionId, ProcessId, Recorder, RetentionRule, Stops};
use attach_injector::process::Pid;
use attach_injector::process::status::Status;
use attach_injector::protocol::{
    FunctionRule, ProbeState, ProcessEnd, ProcessInfo, RuleKind, RuleMatch, ServerMessage,
};
use attach_injector::sampler::SamplerStops;
use attach_injector::server::{Client, MessageReceiver};
use rustc_hash::FxHashMap;
use std::sync::mpsc::Sender;
use std::sync::{Arc, Mutex};

pub const SERVER_DIED: &str = "the ptrace server, the process of attach that patches the target, has died; the target is \
                               unharmed, and `attach restore -p PID` removes the patches";
const SERVER_DIED_AND_TARGET_RESTORED: &str = "the ptrace server, the process of attach that patches the target, has \
                                               died, so tracing has ended; the target is restored";

/// The collector locks the function registry too, and must not wait long for it.
const PROBE_STATE_BATCH_SIZE: usize = 1024;

pub struct ReceivedMessage {
    pub message: ServerMessage,
    /// For [`ServerMessage::Process`].
    chunk_pool: Option<ChunkPool>,
}

/// Receives messages, and gives each process its first chunks as soon as its buffers arrive.
pub struct MessageReader {
    receiver: MessageReceiver,
    quota: MemoryQuota,
}

impl MessageReader {
    pub fn new(receiver: MessageReceiver) -> Self {
        Self { receiver, quota: MemoryQuota::default() }
    }
}

impl Iterator for MessageReader {
    type Item = ReceivedMessage;

    fn next(&mut self) -> Option<ReceivedMessage> {
        let (mut message, mut chunk_pool) = (self.receiver.next()?, None);
        if let ServerMessage::Process(_, info) = &message {
            let thread_count = Status::read(Pid::from_raw(info.pid)).map_or(0, |status| status.get_number("Threads"));
            match self.receiver.receive_buffers() {
                Ok(buffers) => chunk_pool = Some(ChunkPool::new(buffers, self.quota.clone(), thread_count as usize)),
                Err(error) => message = ServerMessage::Failed(format!("cannot map the target's buffers: {error}")),
            }
        }
        Some(ReceivedMessage { message, chunk_pool })
    }
}

/// A process that has the agent, and has not been restored.
pub struct InjectedProcess {
    pid: Pid,
    /// The collector gets it when the probes are enabled.
    chunk_pool: Option<ChunkPool>,
}

pub struct Dispatcher {
    pub recorder: Recorder,
    pub functions: Arc<Mutex<FunctionRegistry>>,
    pub locator: Arc<SourceLocator>,
    pub tables: Arc<SharedTables>,
    pub warnings: Arc<Warnings>,
    pub rules: Vec<FunctionRule>,
    pub collector: Sender<CollectorCommand>,
    pub events: Sender<SessionEvent>,
    pub replies: Sender<Reply>,
    pub samples: SampleRouter,
    pub sampling: Arc<SamplingDescription>,
    pub stops: Stops,
    pub processes: FxHashMap<ProcessId, InjectedProcess>,
}

impl Dispatcher {
    /// `startup_messages` precede those of `reader`. The probes may be running already, so the work that grows with the
    /// number of threads or functions waits until the collector has started.
    pub fn run(mut self, mut startup_messages: Vec<ReceivedMessage>, reader: MessageReader) {
        startup_messages.sort_by_key(|received| matches!(received.message, ServerMessage::ProbeStates(_)));
        startup_messages.into_iter().for_each(|received| self.dispatch_message(received));
        self.samples.add_existing_threads();
        for received in reader {
            self.dispatch_message(received);
            self.samples.add_existing_threads();
        }
        // Processes are left only if the server has died. A new one restores them.
        let results: Vec<_> = self.processes.values().map(|process| Client::restore(process.pid.as_raw())).collect();
        if !results.is_empty() && results.iter().all(Result::is_ok) {
            self.send_event(SessionEvent::Failed(SERVER_DIED_AND_TARGET_RESTORED.to_owned()));
        }
        self.send_event(SessionEvent::ServerDisconnected);
    }

    fn send_event(&self, event: SessionEvent) {
        let _ = self.events.send(event);
    }

    fn send_command(&self, command: CollectorCommand) {
        let _ = self.collector.send(command);
    }

    fn dispatch_message(&mut self, ReceivedMessage { message, chunk_pool }: ReceivedMessage) {
        match message {
            ServerMessage::Process(id, info) => {
                self.processes.insert(id, InjectedProcess { pid: Pid::from_raw(info.pid), chunk_pool });
                self.add_process(id, info);
            }
            ServerMessage::ProbesEnabled(id, start) => {
                if let Some(process) = self.processes.get_mut(&id)
                    && let Some(chunk_pool) = process.chunk_pool.take()
                {
                    let pid = process.pid;
                    self.send_command(CollectorCommand::AddBuffers { id, pid, chunk_pool, start });
                }
            }
            ServerMessage::Ended(id, end) => {
                self.processes.remove(&id);
                self.send_command(CollectorCommand::RemoveProcess(id));
                self.send_event(SessionEvent::ProcessEnded(match end {
                    ProcessEnd::Exited => EndReason::Exited(None),
                    ProcessEnd::Executed => EndReason::Executed,
                }));
            }
            ServerMessage::SampledProcess(id, info) => {
                let pid = Pid::from_raw(info.pid);
                self.add_process(id, info);
                self.samples.add_process(id, pid);
            }
            ServerMessage::NotInjected(id, reason) => {
                self.processes.remove(&id);
                let pid = self.recorder.get_catalog().processes.get(&id).map_or(0, |process| process.pid);
                self.sampling.add_note(format!("process {pid} is only sampled: {reason}"));
            }
            ServerMessage::SamplerStatus(status) => {
                self.sampling.set_status(&status);
                self.send_command(CollectorCommand::SetSampler(get_sampler_costs(&status)));
            }
            ServerMessage::Samples(batch) => {
                let SamplerStops { count, total_ns, max_ns } = batch.stops;
                self.add_stops(Stops { count, total_ns, max_ns });
                let summary = self.samples.route_batch(batch, &self.functions);
                self.send_command(CollectorCommand::AddSamples(summary));
            }
            ServerMessage::Stops(durations) => {
                let nanoseconds = durations.iter().map(|duration| duration.as_nanos() as u64);
                let (total_ns, max_ns) = (nanoseconds.clone().sum(), nanoseconds.max().unwrap_or(0));
                self.add_stops(Stops { count: durations.len() as u64, total_ns, max_ns });
            }
            ServerMessage::Module(id, info) => {
                let (name, path, build_id, link_base) = (info.name, info.path, info.build_id, info.link_base.0);
                self.recorder.describe([CatalogEntry::Module(id, trace::Module { name, path, build_id, link_base })]);
            }
            ServerMessage::Functions(functions) => lock(&self.functions).set_infos(functions),
            ServerMessage::ProbeStates(states) => self.set_probe_states(&states),
            ServerMessage::MissedCalls(functions) => lock(&self.functions).mark_missed_calls(functions),
            ServerMessage::Located { functions, sites } => {
                lock(&self.functions).set_sources(functions, sites);
                self.locator.complete_request();
                self.send_event(SessionEvent::SourcesLocated);
            }
            ServerMessage::RuleMatches(matches) => matches.into_iter().for_each(|found| self.apply_rule(found)),
            ServerMessage::Markers(sites) => {
                let regions = self.tables.markers.add_sites(sites, &self.recorder);
                self.send_command(CollectorCommand::SetRegions(regions));
            }
            ServerMessage::ModesSet => self.send_command(CollectorCommand::CompleteModeRequest),
            ServerMessage::Callees(functions) => _ = self.replies.send(Reply::Callees(functions)),
            ServerMessage::ModesPinned => _ = self.replies.send(Reply::ModesPinned),
            ServerMessage::Stacks(stacks) => _ = self.replies.send(Reply::Stacks(stacks)),
            ServerMessage::Tracing { max_pause } => self.send_event(SessionEvent::Started { max_pause }),
            ServerMessage::Waiting { note, .. } => {
                self.sampling.add_note(note);
                self.send_event(SessionEvent::Waiting);
            }
            ServerMessage::Finished => self.report_restored(Ok(())),
            ServerMessage::Failed(message) => self.report_restored(Err(message)),
            ServerMessage::Warning(warning) => self.warnings.insert(warning),
            ServerMessage::UnusedPatterns(messages) => self.warnings.insert_unlimited(messages),
            ServerMessage::Seized | ServerMessage::Progress(_) | ServerMessage::Restored { .. } => {}
        }
    }

    fn add_process(&self, id: ProcessId, info: ProcessInfo) {
        let ProcessInfo { pid, name, command, parent } = info;
        self.recorder.describe([CatalogEntry::Process(id, trace::Process { pid: pid as u32, name, command, parent })]);
        self.send_command(CollectorCommand::AddProcess(id, Pid::from_raw(pid)));
    }

    fn add_stops(&mut self, stops: Stops) {
        if stops.count > 0 {
            self.stops.count += stops.count;
            self.stops.total_ns += stops.total_ns;
            self.stops.max_ns = self.stops.max_ns.max(stops.max_ns);
            self.recorder.describe([CatalogEntry::Stops(self.stops)]);
        }
    }

    fn report_restored(&mut self, result: Result<(), String>) {
        self.processes.clear();
        self.send_event(SessionEvent::Restored(result));
    }

    fn set_probe_states(&self, states: &[(FunctionId, ProbeState)]) {
        for batch in states.chunks(PROBE_STATE_BATCH_SIZE) {
            let changes = lock(&self.functions).set_probe_states(batch);
            if !changes.is_empty() {
                self.send_command(CollectorCommand::SetProbeStates(changes));
            }
        }
    }

    fn apply_rule(&self, RuleMatch { function, rule_index, signature }: RuleMatch) {
        match (&self.rules[rule_index].kind, signature) {
            (RuleKind::Root, _) => self.recorder.add_rule(function, RetentionRule::Root),
            (&RuleKind::Slower(threshold), _) => self.recorder.add_rule(function, RetentionRule::Slower(threshold)),
            (RuleKind::Arguments(request), Some(signature)) => {
                if let Some(note) = &signature.note {
                    self.warnings.insert(format!("for a function that `-a {}` matches, {note}", request.pattern));
                }
                if request.condition.is_some() {
                    self.recorder.add_rule(function, RetentionRule::Conditional);
                }
                lock(&self.functions).set_signature(function, signature.clone());
                self.tables.insert_layout(function, ValueLayout::new(signature, request.condition.clone()));
            }
            (RuleKind::Arguments(_), None) | (RuleKind::Counters, _) => {}
        }
    }
}

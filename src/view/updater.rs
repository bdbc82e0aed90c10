//! The thread that sends updates to the interface and executes its commands.

use super::detail::{build_detail, find_focused_node};
use super::function_table::FunctionTable;
use super::history::History;
use super::slowest::build_slowest_calls;
use super::snapshot::{build_snapshot, convert_end_reason, format_target_label, resolve_scope};
use super::source::{LiveControls, ProfileSource};
use super::source_cache::SourceCache;
use super::threads::get_final_stacks;
use super::{escape, escape_line};
use crate::cpu_time::{get_default_time_basis, get_sampler_name};
use crate::files::give_to_sudo_user;
use crate::output::{explain_write_error, shorten_name};
use crate::trace::{FunctionId, Probe, Profile, Summary, TimeBasis};
use anyhow::{Context, Result};
use attach_tui::model::{
    Command, FunctionIndex, Notification, Phase, ProbeStatus, SamplerLabel, Status, Subscription, Update, ViewData,
};
use ringbuf::HeapRb;
use rustc_hash::FxHashSet;
use std::io::BufWriter;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, SyncSender};
use std::time::{Duration, Instant};

/// The update interval starts at `INITIAL_INTERVAL` and doubles up to `UPDATE_INTERVAL`.
const INITIAL_INTERVAL: Duration = Duration::from_millis(125);
const UPDATE_INTERVAL: Duration = Duration::from_millis(500);
/// Refreshing may use 1/N of a core, where N depends on whether events are arriving.
const BUSY_COST_RATIO: u32 = 8;
const IDLE_COST_RATIO: u32 = 400;
/// Below this rate the target counts as idle, since an idle server still runs its timers.
const IDLE_EVENTS_PER_SECOND: f64 = 20_000.0;
/// In cores.
const IDLE_CPU_USAGE: f64 = 0.05;
const MAX_IDLE_REFRESH_INTERVAL: Duration = Duration::from_secs(2);
/// The recent view covers this many summaries, one second apart.
const RECENT_SUMMARIES: usize = 5;
/// Reading stacks stops each thread for a moment.
const STACKS_INTERVAL: Duration = Duration::from_secs(1);

pub struct Updater<'a> {
    source: &'a dyn ProfileSource,
    send: &'a (dyn Fn(Update) + Sync),
    subscription: Subscription,
    /// The profile on screen, and the summary that it was built from.
    profile: Profile,
    summary: Summary,
    recent_summaries: HeapRb<(Instant, Summary)>,
    function_table: FunctionTable,
    source_cache: SourceCache,
    history: History,
    pinned_functions: FxHashSet<FunctionIndex>,
    status: Status,
    last_refresh: EventCount,
    refresh_cost: Duration,
    /// The start of the interval over which the event rate is measured.
    last_rate_update: EventCount,
    next_stacks_time: Instant,
    stack_requests: Option<SyncSender<StackRequest>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum StackRequest {
    DeadlockCheck,
    ThreadsView,
}

/// The source's event count at an instant.
#[derive(Clone, Copy)]
struct EventCount {
    at: Instant,
    events: u64,
}

impl EventCount {
    fn read(source: &dyn ProfileSource) -> Self {
        Self { at: Instant::now(), events: source.controls().map_or(0, LiveControls::event_count) }
    }
}

impl<'a> Updater<'a> {
    pub fn new(source: &'a dyn ProfileSource, send: &'a (dyn Fn(Update) + Sync)) -> Self {
        let now = EventCount::read(source);
        Self {
            source,
            send,
            subscription: Subscription::default(),
            profile: Profile::default(),
            summary: source.summary(),
            recent_summaries: HeapRb::new(RECENT_SUMMARIES),
            function_table: FunctionTable::default(),
            source_cache: SourceCache::default(),
            history: History::default(),
            pinned_functions: FxHashSet::default(),
            status: Status::default(),
            last_refresh: now,
            refresh_cost: Duration::ZERO,
            last_rate_update: now,
            next_stacks_time: now.at,
            stack_requests: None,
        }
    }

    /// Runs until the command channel closes.
    pub fn run(self, commands: &Receiver<Command>) {
        let source = self.source;
        let send = self.send;
        // The server can take seconds to answer while it is patching, and the statistics must not wait for it.
        let (stack_requests, receiver) = mpsc::sync_channel(1);
        std::thread::scope(|scope| {
            if let Some(controls) = source.controls() {
                scope.spawn(move || serve_stack_requests(controls, &receiver, send));
            }
            self.run_event_loop(commands, stack_requests);
        });
    }

    fn run_event_loop(mut self, commands: &Receiver<Command>, stack_requests: SyncSender<StackRequest>) {
        self.stack_requests = Some(stack_requests);
        self.send_snapshot();
        self.send_status(Duration::ZERO);
        let mut has_checked_deadlock = false;
        let mut interval = INITIAL_INTERVAL;
        let mut deadline = Instant::now() + interval;
        loop {
            match commands.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
                Ok(first) => self.execute_commands(std::iter::once(first).chain(commands.try_iter())),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => return,
            }
            if Instant::now() >= deadline {
                self.run_periodic_update();
                // The first samples take priority over the server's work on stacks.
                if !has_checked_deadlock && interval >= UPDATE_INTERVAL {
                    has_checked_deadlock = true;
                    self.request_stacks(StackRequest::DeadlockCheck);
                }
                interval = (interval * 2).min(if self.is_idle() { 2 * UPDATE_INTERVAL } else { UPDATE_INTERVAL });
                deadline = Instant::now() + interval;
            }
        }
    }

    /// The controls, while tracing is in progress.
    fn controls(&self) -> Option<&'a dyn LiveControls> {
        self.source.controls().filter(|_| self.status.phase == Phase::Live)
    }

    /// Does nothing if a request is already pending.
    fn request_stacks(&self, request: StackRequest) {
        if let Some(requests) = self.stack_requests.as_ref().filter(|_| self.controls().is_some()) {
            let _ = requests.try_send(request);
        }
    }

    fn is_idle(&self) -> bool {
        self.status.events_per_second < IDLE_EVENTS_PER_SECOND
            && self.status.cpu_usage.is_none_or(|usage| usage < IDLE_CPU_USAGE)
    }

    fn run_periodic_update(&mut self) {
        if self.controls().is_some() {
            let now = EventCount::read(self.source);
            let since = now.at - self.last_rate_update.at;
            self.status.events_per_second =
                now.events.saturating_sub(self.last_rate_update.events) as f64 / since.as_secs_f64();
            self.last_rate_update = now;
            let busy = self.refresh_cost * BUSY_COST_RATIO;
            let idle = self.refresh_cost * IDLE_COST_RATIO;
            let min_interval = match self.is_idle() {
                true if now.events == self.last_refresh.events && self.status.sampler.is_none() => idle,
                true => idle.min(MAX_IDLE_REFRESH_INTERVAL).max(busy),
                false => busy,
            };
            if now.at - self.last_refresh.at >= min_interval {
                self.refresh();
            }
            self.send_status(self.last_refresh.at.elapsed());
        }
        self.send_view_data();
    }

    fn refresh(&mut self) {
        self.last_refresh = EventCount::read(self.source);
        let start = get_thread_cpu_time();
        let summary = self.source.summary();
        if self.subscription.paused || self.subscription.recent {
            let totals = self.build_profile(&summary);
            self.record_totals(&totals);
        }
        if !self.subscription.paused {
            let older = std::mem::replace(&mut self.summary, summary);
            let is_due = self.recent_summaries.last().is_none_or(|(kept, _)| kept.elapsed() >= Duration::from_secs(1));
            if self.subscription.recent && is_due {
                self.recent_summaries.push_overwrite((Instant::now(), older));
            }
            self.send_snapshot();
        }
        self.refresh_cost = get_thread_cpu_time().saturating_sub(start);
    }

    /// Builds the subscribed scope of `summary`, on the subscribed time basis.
    fn build_profile(&self, summary: &Summary) -> Profile {
        let is_cpu_time =
            (get_default_time_basis(&summary.catalog) == TimeBasis::Cpu) != self.subscription.other_time_basis;
        let scope = resolve_scope(&summary.catalog, self.subscription.scope);
        summary.build_profile_for(scope, if is_cpu_time { TimeBasis::Cpu } else { TimeBasis::Wall })
    }

    /// Updates the history and the status from `totals`, a profile of the whole recording.
    fn record_totals(&mut self, totals: &Profile) {
        self.history.record(totals);
        let status = &mut self.status;
        status.process = format_target_label(&totals.catalog);
        status.elapsed = Duration::from_nanos(totals.elapsed_ns());
        status.overhead = totals.catalog.overhead.estimated_percent.map(|percent| percent / 100.0);
        let sampling = &totals.catalog.sampling;
        status.overhead_estimated = sampling.sampler.is_none();
        status.sampler =
            get_sampler_name(&totals.catalog).map(|name| SamplerLabel { name: name.into(), rate_hz: sampling.rate_hz });
        status.sample_count = totals.samples;
        status.cpu_usage = sampling.sampler.map(|_| totals.cpu_ns as f64 / totals.elapsed_ns().max(1) as f64);
        status.note = (!sampling.notes.is_empty()).then(|| escape(&sampling.notes.join("; ")));
        status.lost_events = totals.losses.lost_events;
        status.phase =
            if self.source.controls().is_some() { convert_end_reason(&totals.end_reason) } else { Phase::Recorded };
        if status.phase != Phase::Live {
            let events = totals.functions.iter().map(|row| row.stats.calls as f64 + row.stats.timed_calls as f64);
            status.events_per_second = events.sum::<f64>() / status.elapsed.as_secs_f64().max(1e-9);
        }
    }

    /// Sends a snapshot of the subscribed scope of `summary`.
    fn send_snapshot(&mut self) {
        let recent_summary = self
            .recent_summaries
            .first()
            .filter(|_| self.subscription.recent)
            .map(|(_, earlier)| self.summary.since(earlier));
        self.profile = match recent_summary {
            Some(summary) => self.build_profile(&summary),
            None => {
                let totals = self.build_profile(&self.summary);
                if !self.subscription.paused {
                    self.record_totals(&totals);
                }
                totals
            }
        };
        let detail = self.build_detail_update();
        (self.send)(Update::Snapshot(Arc::new(build_snapshot(&self.profile, &mut self.function_table))));
        if let Some(update) = detail {
            (self.send)(update);
        }
    }

    fn build_detail_update(&mut self) -> Option<Update> {
        let focus = self.subscription.focus.as_ref()?;
        let mut detail = build_detail(
            &self.profile,
            focus,
            self.subscription.view_data,
            &mut self.function_table,
            &mut self.source_cache,
        );
        if self.subscription.view_data == ViewData::Slowest {
            let scope = resolve_scope(&self.summary.catalog, self.subscription.scope);
            let id = self.function_table.get_id(focus.function);
            let is_cpu_time = self.profile.time_basis == TimeBasis::Cpu;
            let other_basis = if is_cpu_time { TimeBasis::Wall } else { TimeBasis::Cpu };
            let other =
                self.summary.catalog.sampling.sampler.map(|_| self.summary.build_profile_for(scope, other_basis));
            let other = other.unwrap_or_default();
            let (wall_profile, cpu_profile) =
                if is_cpu_time { (&other, &self.profile) } else { (&self.profile, &other) };
            detail.slowest = build_slowest_calls(wall_profile, cpu_profile, id, &mut self.function_table);
        }
        let id = self.function_table.get_id(focus.function);
        let is_unpatched = self.profile.catalog.function(id).is_some_and(|function| function.probe == Probe::Unpatched);
        let node = find_focused_node(&self.profile, focus, &self.function_table);
        if self.source.controls().is_some() && !is_unpatched && (node.is_some() || focus.path.is_empty()) {
            detail.history = self.history.get_points(id, node);
        }
        Some(Update::Detail(Box::new(detail)))
    }

    /// `age` is that of the newest profile.
    fn send_status(&mut self, age: Duration) {
        (self.send)(Update::Status(Status {
            elapsed: self.status.elapsed + if self.controls().is_some() { age } else { Duration::ZERO },
            timed: self.function_table.count_probes(ProbeStatus::Timed),
            unpatched: self.function_table.count_probes(ProbeStatus::Unpatched),
            counted: self.function_table.count_probes(ProbeStatus::Counted),
            skipped: self.function_table.count_probes(ProbeStatus::Skipped),
            has_output: self.source.controls().and_then(LiveControls::output_lines).is_some(),
            ..self.status.clone()
        }));
    }

    fn send_view_data(&mut self) {
        match (self.subscription.view_data, self.controls()) {
            (ViewData::Output, _) => {
                if let Some(lines) = self.source.controls().and_then(LiveControls::output_lines) {
                    (self.send)(Update::Output(lines.iter().map(|line| escape_line(line)).collect()));
                }
            }
            (ViewData::Threads, _) if Instant::now() < self.next_stacks_time || self.subscription.paused => {}
            (ViewData::Threads, Some(_)) => {
                self.request_stacks(StackRequest::ThreadsView);
                self.next_stacks_time = Instant::now() + STACKS_INTERVAL;
            }
            (ViewData::Threads, None) => {
                let all = (self.subscription.scope != Default::default())
                    .then(|| self.summary.build_profile(Default::default()));
                (self.send)(Update::Threads(get_final_stacks(all.as_ref().unwrap_or(&self.profile))));
                self.next_stacks_time = Instant::now() + Duration::from_secs(3600);
            }
            _ => {}
        }
    }

    /// Of consecutive subscriptions, only the last is applied.
    fn execute_commands(&mut self, commands: impl Iterator<Item = Command>) {
        let mut subscription = None;
        for command in commands {
            let outcome = match self.resolve_toggle(command) {
                Command::Subscription(requested) => {
                    subscription = Some(requested);
                    continue;
                }
                Command::Write => self.write_trace(),
                Command::Reset => self.reset(),
                Command::TimeExactly(function) => self
                    .change_probe(self.function_table.get_id(function), |live, id, name| {
                        live.time_exactly(id).map(|()| format!("Timing every call of {name}."))
                    }),
                Command::StopTracing(function) => self
                    .change_probe(self.function_table.get_id(function), |live, id, name| {
                        live.stop_tracing(id).map(|()| format!("Stopped tracing {name}."))
                    }),
                Command::TraceCallees(function) => {
                    self.change_probe(self.function_table.get_id(function), |live, id, name| {
                        live.trace_callees(id).map(|added| match added {
                            0 => format!("{name} has no further direct callees that can be traced."),
                            _ => format!("Tracing {added} more of the functions that {name} calls."),
                        })
                    })
                }
            };
            (self.send)(Update::Notification(
                outcome.map_or_else(|error| Notification::Failed(escape(&format!("{error:#}"))), Notification::Done),
            ));
        }
        if let Some(subscription) = subscription {
            self.set_subscription(subscription);
        }
    }

    /// The budget can promote a function just before `x` arrives, which would turn that key into a request to stop. So
    /// under a budget, the first `x` always pins the function.
    fn resolve_toggle(&mut self, command: Command) -> Command {
        let has_budget = self.summary.catalog.overhead.budget_percent.is_some();
        match command {
            Command::StopTracing(function) if self.pinned_functions.remove(&function) || !has_budget => command,
            Command::StopTracing(function) | Command::TimeExactly(function) => {
                self.pinned_functions.insert(function);
                Command::TimeExactly(function)
            }
            _ => command,
        }
    }

    fn set_subscription(&mut self, subscription: Subscription) {
        let old = std::mem::replace(&mut self.subscription, subscription);
        if old.scope != self.subscription.scope {
            self.history = History::default();
        }
        if !self.subscription.recent {
            self.recent_summaries.clear();
        }
        if old.recent != self.subscription.recent && self.controls().is_some()
            || old.paused && !self.subscription.paused
        {
            self.refresh();
        } else if old.scope != self.subscription.scope
            || old.recent != self.subscription.recent
            || old.other_time_basis != self.subscription.other_time_basis
        {
            self.send_snapshot();
        } else if let Some(update) = self.build_detail_update() {
            (self.send)(update);
        }
        if old.view_data != self.subscription.view_data {
            self.next_stacks_time = Instant::now();
            self.send_view_data();
        }
    }

    fn reset(&mut self) -> Result<String> {
        self.controls().context("Tracing has ended.")?.reset();
        self.history = History::default();
        self.recent_summaries.clear();
        self.summary = self.source.summary();
        self.send_snapshot();
        Ok("The statistics were reset.".into())
    }

    fn change_probe(
        &mut self,
        id: FunctionId,
        change: impl Fn(&dyn LiveControls, FunctionId, &str) -> Result<String>,
    ) -> Result<String> {
        let name = shorten_name(&self.summary.catalog.function_name(id), 36);
        let done = change(self.controls().context("Tracing has ended.")?, id, &name)?;
        self.refresh();
        Ok(done)
    }

    /// Writes `summary` to a new file in the current directory.
    fn write_trace(&self) -> Result<String> {
        let error_context = "Cannot write a trace in the current directory";
        let mut file = tempfile::Builder::new().prefix(".attach").tempfile_in(".").context(error_context)?;
        self.summary.write(BufWriter::new(file.as_file())).map_err(explain_write_error).context(error_context)?;
        give_to_sudo_user(file.as_file());
        let pid = self.summary.catalog.processes.values().next().map_or(0, |process| process.pid);
        let mut number = 1;
        loop {
            let name = format!("attach-{pid}-{number}.trace");
            match file.persist_noclobber(&name) {
                Ok(_) => return Ok(format!("Wrote {name}; `attach view` opens it.")),
                Err(error) if error.error.kind() == std::io::ErrorKind::AlreadyExists => file = error.file,
                Err(failure) => return Err(failure.error).context(error_context),
            }
            number += 1;
        }
    }
}

/// Runs until `requests` closes. Requests that follow a slow one are dropped, to bound the time spent on stacks.
fn serve_stack_requests(controls: &dyn LiveControls, requests: &Receiver<StackRequest>, send: &dyn Fn(Update)) {
    let mut next_time = Instant::now();
    for request in requests {
        let start = Instant::now();
        if start < next_time {
            continue;
        }
        match controls.capture_stacks() {
            Ok(threads) => send(Update::Threads(threads)),
            Err(_) if request == StackRequest::DeadlockCheck => {}
            Err(error) => {
                send(Update::Notification(Notification::Failed(escape(&format!("Cannot read the stacks: {error:#}")))))
            }
        }
        if request == StackRequest::ThreadsView {
            next_time = start + start.elapsed() * BUSY_COST_RATIO;
        }
    }
}

/// The CPU time of this thread, which unlike wall time does not depend on the machine's load.
fn get_thread_cpu_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::{Clock, Recorder, RetentionPolicy};
    use crate::view::ThreadRow;
    use std::sync::Barrier;

    /// `capture_stacks` blocks from the barrier's first release to its second.
    struct BlockedSource(Summary, Barrier);

    impl ProfileSource for BlockedSource {
        fn summary(&self) -> Summary {
            self.0.clone()
        }

        fn should_close(&self) -> bool {
            false
        }

        fn controls(&self) -> Option<&dyn LiveControls> {
            Some(self)
        }
    }

    impl LiveControls for BlockedSource {
        fn event_count(&self) -> u64 {
            0
        }

        fn reset(&self) {}

        fn time_exactly(&self, _: FunctionId) -> Result<()> {
            unreachable!()
        }

        fn stop_tracing(&self, _: FunctionId) -> Result<()> {
            unreachable!()
        }

        fn trace_callees(&self, _: FunctionId) -> Result<usize> {
            unreachable!()
        }

        fn capture_stacks(&self) -> Result<Vec<ThreadRow>> {
            self.1.wait();
            self.1.wait();
            Ok(Vec::new())
        }

        fn output_lines(&self) -> Option<Vec<String>> {
            None
        }
    }

    #[test]
    fn updates_continue_while_a_stack_capture_blocks() {
        let recorder = Recorder::new(Clock::default(), None, RetentionPolicy::default());
        let source = BlockedSource(recorder.get_summary(0), Barrier::new(2));
        let (update_sender, updates) = mpsc::channel();
        let (command_sender, commands) = mpsc::channel();
        let source = &source;
        std::thread::scope(|scope| {
            scope.spawn(move || Updater::new(source, &|update| _ = update_sender.send(update)).run(&commands));
            source.1.wait();
            updates.try_iter().for_each(drop);
            let update = updates.recv_timeout(Duration::from_secs(60));
            source.1.wait();
            drop(command_sender);
            assert!(update.is_ok());
        });
    }
}

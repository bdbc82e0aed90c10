//! `diff --fail-above` on traces of a simulated scheduler, and on truncated traces.

use crate::support::*;
use attach::trace::{
    CatalogEntry, Clock, EndReason, EntryFlags, Event, EventKind, Function, FunctionId, Module, ModuleId, Probe,
    Recorder, RetentionPolicy, Scheduling, SiteId, Thread,
};
use tempfile::{NamedTempFile, TempPath};

const NAMES: [&str; 4] = ["serve", "request", "parse", "store"];
const REQUEST_COUNT: u64 = 2000;

/// A thread that waits for up to 12 ms after each time slice.
struct SimulatedThread {
    random: fastrand::Rng,
    now_ns: u64,
    slice_end_ns: u64,
    scheduling: Scheduling,
    events: Vec<Event>,
}

impl SimulatedThread {
    fn compute(&mut self, typical_ns: u64) {
        let cpu_ns = typical_ns * self.random.u64(90..=110) / 100;
        self.now_ns += cpu_ns;
        self.scheduling.cpu_ns += cpu_ns;
        if self.scheduling.cpu_ns > self.slice_end_ns {
            let wait_ns = self.random.u64(..12_000_000);
            self.now_ns += wait_ns;
            self.scheduling.run_queue_ns += wait_ns;
            self.slice_end_ns += self.random.u64(500_000..4_000_000);
        }
    }

    fn call(&mut self, function: u32, depth: u64, body: impl FnOnce(&mut Self)) {
        let sp = 0x9000 - 0x100 * depth;
        let kind = EventKind::Enter { function: FunctionId(function), site: SiteId::UNKNOWN, flags: EntryFlags::NONE };
        self.events.push(Event { ticks: self.now_ns, sp, kind });
        body(self);
        self.events.push(Event { ticks: self.now_ns, sp, kind: EventKind::Exit });
    }
}

/// Records one call of `serve`, in which the function `slow_function` has 30% more self time.
fn write_trace(seed: u64, slow_function: Option<usize>) -> TempPath {
    let self_ns: [u64; 4] = std::array::from_fn(|index| if Some(index) == slow_function { 2600 } else { 2000 });
    let random = fastrand::Rng::with_seed(seed);
    let mut thread = SimulatedThread {
        random,
        now_ns: 0,
        slice_end_ns: 1_000_000,
        scheduling: Scheduling::default(),
        events: Vec::new(),
    };
    thread.call(0, 0, |thread| {
        for _ in 0..REQUEST_COUNT {
            thread.compute(self_ns[0]);
            thread.call(1, 1, |thread| {
                thread.call(2, 2, |thread| thread.compute(self_ns[2]));
                thread.compute(self_ns[1]);
                thread.call(3, 2, |thread| thread.compute(self_ns[3]));
            });
        }
    });
    let (file, path) = NamedTempFile::new().unwrap().into_parts();
    let recorder = Recorder::new(Clock::default(), Some(Box::new(file)), RetentionPolicy::default());
    recorder
        .describe([CatalogEntry::Module(ModuleId(0), Module::default()), CatalogEntry::Scheduling(thread.scheduling)]);
    recorder.describe((0..).zip(NAMES).map(|(index, name)| {
        let function =
            Function { name: name.into(), raw_name: name.into(), probe: Probe::Timed, ..Function::default() };
        CatalogEntry::Function(FunctionId(index), function)
    }));
    let mut context = recorder.create_context(Thread::default());
    context.feed(thread.events.into_iter());
    recorder.finish(thread.now_ns, EndReason::Detached).unwrap();
    path
}

#[test]
fn preemption_neither_fails_the_check_nor_hides_a_regression() {
    for seed in 0..8 {
        let slow_function = seed as usize % NAMES.len();
        let traces =
            [write_trace(seed, None), write_trace(seed + 100, None), write_trace(seed + 200, Some(slow_function))];
        let [old, same, slower] = traces.each_ref().map(|path| path.to_str().unwrap());
        assert_contains_all(
            &attach(["diff", old, same, "--fail-above=20%"]),
            &["0 of 4 functions", "waited for a CPU"],
        );
        let message = attach_expecting_failure(["diff", old, slower, "--fail-above=20%"]);
        assert_contains_all(&message, &[&format!("in 1 of the functions; most in {}", NAMES[slow_function])]);
        attach(["diff", old, slower, "--fail-above=40%"]);
    }
}

#[test]
fn truncated_trace_is_reported_and_never_passes_the_check() {
    let traces = [write_trace(1, None), write_trace(1, None)];
    let [whole, truncated] = traces.each_ref().map(|path| path.to_str().unwrap());
    assert_eq!(run_attach(["diff", whole, truncated]).stderr, b"");
    let contents = std::fs::read(truncated).unwrap();
    std::fs::write(truncated, &contents[..contents.len() - 10]).unwrap();
    for [old, new] in [[whole, truncated], [truncated, whole]] {
        let output = run_attach(["diff", old, new]);
        assert!(output.status.success());
        assert_contains_all(
            &String::from_utf8_lossy(&output.stderr),
            &[&format!("{truncated}: the trace was cut short")],
        );
        assert_contains_all(&attach_expecting_failure(["diff", old, new, "--fail-above=20%"]), &["is truncated"]);
    }
}

//! The Protocol Buffers messages of format 2. docs/format.md has the same as a `.proto` file, and a test compares them.
//!
//! A field may be added. None may change its number or its meaning.

macro_rules! define_messages {
    ($($name:ident { $($tag:tt $field:ident: $type:ty = ($($kind:tt)*);)* })*) => {$(
        #[derive(Clone, PartialEq, prost::Message)]
        pub struct $name {
            $(#[prost($($kind)*, tag = $tag)] pub $field: $type,)*
        }
    )*};
}

define_messages! {
    Catalog {
        1 clock: Option<Clock> = (message, optional);
        2 probe_costs: Option<ProbeCosts> = (message, optional);
        3 overhead: Option<Overhead> = (message, optional);
        4 processes: Vec<Process> = (message, repeated);
        5 threads: Vec<Thread> = (message, repeated);
        6 modules: Vec<Module> = (message, repeated);
        7 functions: Vec<Function> = (message, repeated);
        8 sites: Vec<Site> = (message, repeated);
        9 markers: Vec<Marker> = (message, repeated);
        10 tracks: Vec<Track> = (message, repeated);
        11 counters: Option<Counters> = (message, optional);
        12 sampling: Option<Sampling> = (message, optional);
        13 stops: Option<Stops> = (message, optional);
        14 host: Option<Host> = (message, optional);
        15 scheduling: Option<Scheduling> = (message, optional);
    }
    Clock {
        1 ticks_per_second: u64 = (uint64);
        2 start_ticks: u64 = (uint64);
        3 start_unix_ns: u64 = (uint64);
        4 resolution_ticks: u64 = (uint64);
    }
    ProbeCosts {
        1 inside_ticks: f64 = (double);
        2 outside_ticks: f64 = (double);
    }
    Overhead {
        1 budget_percent: Option<f64> = (double, optional);
        2 estimated_percent: Option<f64> = (double, optional);
    }
    Process {
        1 id: u32 = (uint32);
        2 pid: u32 = (uint32);
        3 name: String = (string);
        4 command: Vec<String> = (string, repeated);
        5 parent: Option<u32> = (uint32, optional);
    }
    Thread {
        1 id: u32 = (uint32);
        2 process: u32 = (uint32);
        3 tid: u32 = (uint32);
        4 name: String = (string);
    }
    Module {
        1 id: u32 = (uint32);
        2 name: String = (string);
        3 path: String = (string);
        4 build_id: Vec<u8> = (bytes = "vec");
        5 link_base: u64 = (uint64);
    }
    SourceLine {
        1 file: String = (string);
        2 line: u32 = (uint32);
    }
    Parameter {
        1 name: String = (string);
        2 type_name: Option<String> = (string, optional);
    }
    Function {
        1 id: u32 = (uint32);
        2 name: String = (string);
        3 raw_name: String = (string);
        4 aliases: Vec<String> = (string, repeated);
        5 module: u32 = (uint32);
        6 link_address: u64 = (uint64);
        7 size: u64 = (uint64);
        8 code_hash: u64 = (uint64);
        9 source: Option<SourceLine> = (message, optional);
        10 kind: u32 = (uint32);
        11 probe: u32 = (uint32);
        12 reason: Option<String> = (string, optional);
        13 has_missed_calls: bool = (bool);
        14 parameters: Vec<Parameter> = (message, repeated);
    }
    Site {
        1 process: u32 = (uint32);
        2 id: u32 = (uint32);
        3 module: Option<u32> = (uint32, optional);
        4 return_address: u64 = (uint64);
        5 source: Option<SourceLine> = (message, optional);
    }
    Marker {
        1 id: u32 = (uint32);
        2 name: String = (string);
        3 parameters: Vec<Parameter> = (message, repeated);
    }
    Track {
        1 id: u32 = (uint32);
        2 process: u32 = (uint32);
        3 name: String = (string);
        4 unit: String = (string);
    }
    Counters {
        1 names: Vec<String> = (string, repeated);
    }
    Sampling {
        1 sampler: u32 = (uint32);
        2 rate_hz: u32 = (uint32);
        3 is_whole_program: bool = (bool);
        4 notes: Vec<String> = (string, repeated);
    }
    Stops {
        1 count: u64 = (uint64);
        2 total_ns: u64 = (uint64);
        3 max_ns: u64 = (uint64);
    }
    Scheduling {
        1 cpu_ns: u64 = (uint64);
        2 run_queue_ns: u64 = (uint64);
    }
    Host {
        1 architecture: String = (string);
        2 name: String = (string);
        3 kernel_release: String = (string);
    }
    CallKey {
        1 function: u32 = (uint32);
        2 site: u32 = (uint32);
        3 flags: u32 = (uint32);
    }
    CallKeys {
        1 first_index: u32 = (uint32);
        2 keys: Vec<CallKey> = (message, repeated);
    }
    StackFrames {
        1 first_id: u32 = (uint32);
        2 parent_distances: Vec<u32> = (uint32, repeated);
        3 functions: Vec<u32> = (uint32, repeated);
        4 lines: Vec<u32> = (uint32, repeated);
    }
    Samples {
        1 threads: Vec<u32> = (uint32, repeated);
        2 tick_deltas: Vec<i64> = (sint64, repeated);
        3 stacks: Vec<u32> = (uint32, repeated);
        4 weights_ns: Vec<u64> = (uint64, repeated);
        5 remainders: Vec<bool> = (bool, repeated);
    }
    Totals {
        1 end_reason: u32 = (uint32);
        2 end_status: Option<i32> = (sint32, optional);
        3 end_message: String = (string);
        4 start_ticks: u64 = (uint64);
        5 end_ticks: u64 = (uint64);
        6 has_all_events: bool = (bool);
        7 dropped_chunks: u64 = (uint64);
        8 filter: Option<TreeFilter> = (message, optional);
        9 paths: Vec<Path> = (message, repeated);
        10 threads: Vec<ThreadTotals> = (message, repeated);
        11 slow_calls: Vec<SlowCall> = (message, repeated);
        12 tracks: Vec<TrackValues> = (message, repeated);
    }
    FunctionSet {
        1 functions: Vec<u32> = (uint32, repeated);
    }
    TreeFilter {
        1 under: Option<FunctionSet> = (message, optional);
        2 only: Option<FunctionSet> = (message, optional);
        3 excluded: Vec<u32> = (uint32, repeated);
        4 depth: Option<u32> = (uint32, optional);
    }
    Path {
        1 parent: u32 = (uint32);
        2 function: u32 = (uint32);
        3 is_initial: bool = (bool);
        4 overflow_caller: Option<u32> = (uint32, optional);
        5 is_recursive: bool = (bool);
    }
    ThreadTotals {
        1 thread: u32 = (uint32);
        2 process: u32 = (uint32);
        3 has_ended: bool = (bool);
        4 paths: Vec<PathTotals> = (message, repeated);
        5 site_calls: Vec<SiteCalls> = (message, repeated);
        6 untimed_calls: Vec<Count> = (message, repeated);
        7 markers: Vec<Count> = (message, repeated);
        8 samples: Option<StackTotals> = (message, optional);
        9 running: Vec<RunningFrame> = (message, repeated);
        10 accounted_ticks: u64 = (uint64);
        11 lost_events: u64 = (uint64);
        12 gaps: u64 = (uint64);
        13 unmatched_exits: u64 = (uint64);
        14 clock_steps: u64 = (uint64);
    }
    PathTotals {
        1 path: u32 = (uint32);
        2 calls: u64 = (uint64);
        3 tail_calls: u64 = (uint64);
        4 self_ticks: u64 = (uint64);
        5 sum_ticks: u64 = (uint64);
        6 histogram: Option<Histogram> = (message, optional);
        7 overflow_ticks: u64 = (uint64);
        8 unwound_calls: u64 = (uint64);
        9 counter_totals: Vec<u64> = (uint64, repeated);
        10 counter_own: Vec<u64> = (uint64, repeated);
        11 overflow_total_ticks: u64 = (uint64);
        12 counter_total_ticks: u64 = (uint64);
        13 counter_own_ticks: u64 = (uint64);
    }
    Histogram {
        1 min_ticks: u64 = (uint64);
        2 max_ticks: u64 = (uint64);
        3 first_bucket: u32 = (uint32);
        4 counts: Vec<u64> = (uint64, repeated);
    }
    SiteCalls {
        1 process: u32 = (uint32);
        2 caller: u32 = (uint32);
        3 key: Option<CallKey> = (message, optional);
        4 calls: u64 = (uint64);
    }
    Count {
        1 id: u32 = (uint32);
        2 count: u64 = (uint64);
    }
    StackTotals {
        1 stacks: Vec<u32> = (uint32, repeated);
        2 counts: Vec<u64> = (uint64, repeated);
        3 weights_ns: Vec<u64> = (uint64, repeated);
    }
    RunningFrame {
        1 path: u32 = (uint32);
        2 function: u32 = (uint32);
        3 start_ticks: u64 = (uint64);
        4 is_initial: bool = (bool);
    }
    SlowCall {
        1 function: u32 = (uint32);
        2 thread: u32 = (uint32);
        3 start_ns: u64 = (uint64);
        4 end_ns: u64 = (uint64);
        5 duration_ns: u64 = (uint64);
        6 arguments: Vec<String> = (string, repeated);
        7 results: Vec<String> = (string, repeated);
        8 tree: Vec<CallNode> = (message, repeated);
        9 is_partial: bool = (bool);
        10 samples: Option<StackTotals> = (message, optional);
    }
    CallNode {
        1 function: u32 = (uint32);
        2 depth: u32 = (uint32);
        3 calls: u64 = (uint64);
        4 total_ns: u64 = (uint64);
        5 self_ns: u64 = (uint64);
    }
    TrackValues {
        1 track: u32 = (uint32);
        2 times_ns: Vec<u64> = (uint64, repeated);
        3 values: Vec<f64> = (double, repeated);
    }
}

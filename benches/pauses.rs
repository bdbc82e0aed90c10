//! The longest pause of a busy thread from attach to detach, beside many idle threads. The thread measures the gaps in
//! its own progress, without its time on the run queue. A pause is a gap in which it slept. Other gaps are interrupts and
//! stalls of the machine, which the untraced figure shows for an equal interval.

#[allow(dead_code)]
mod common;

use common::support::{Program, Recording, Target};
use common::{is_part_selected, median, print_row};
use std::thread::sleep;
use std::time::{Duration, Instant};

const RUN_COUNT: usize = 5;
const IDLE_THREAD_COUNTS: [usize; 3] = [0, 1000, 5000];
const TRACING_DURATION: Duration = Duration::from_millis(200);
const PAUSE_GOAL_MS: f64 = 2.0;

struct Measurement {
    pause_ms: f64,
    gap_ms: f64,
    untraced_gap_ms: f64,
    time_to_live_ms: f64,
    lost_event_count: u64,
}

fn main() {
    print_row(
        &format!("Median of {RUN_COUNT} runs; the goal is {PAUSE_GOAL_MS} ms"),
        "Longest pause (worst run); longest gap, untraced; time to live; events lost in all runs",
    );
    for wait_kind in ["futex", "recv"].into_iter().filter(|wait_kind| is_part_selected(wait_kind)) {
        for (mode, options) in [("-f", &["-f", "h_work"][..]), ("no options", &[])] {
            for idle_count in IDLE_THREAD_COUNTS {
                let runs = [(); RUN_COUNT].map(|()| measure_first_attach(idle_count, wait_kind, options));
                let get_median = |get_field: fn(&Measurement) -> f64| median(runs.iter().map(get_field).collect());
                let pause_ms = get_median(|run| run.pause_ms);
                let result = format!(
                    "{pause_ms:.2} ms ({:.2}); {:.2}, {:.2} ms; {:.0} ms; {}{}",
                    runs.iter().map(|run| run.pause_ms).fold(0.0, f64::max),
                    get_median(|run| run.gap_ms),
                    get_median(|run| run.untraced_gap_ms),
                    get_median(|run| run.time_to_live_ms),
                    runs.iter().map(|run| run.lost_event_count).sum::<u64>(),
                    if pause_ms < PAUSE_GOAL_MS { "" } else { "; misses the goal" }
                );
                print_row(&format!("{idle_count} threads in {wait_kind}, {mode}"), result);
            }
        }
    }
}

fn measure_first_attach(idle_count: usize, wait_kind: &str, options: &[&str]) -> Measurement {
    let mut target = Target::start_with(&Program::from_name("idle_threads"), &[&idle_count.to_string(), wait_kind]);
    take_maxima_ms(&mut target);
    let start = Instant::now();
    let mut recording = Recording::start(target.pid(), options);
    let time_to_live_ms = start.elapsed().as_secs_f64() * 1e3;
    sleep(TRACING_DURATION);
    recording.stop();
    let traced_duration = start.elapsed();
    let [pause_ms, gap_ms] = take_maxima_ms(&mut target);
    sleep(traced_duration);
    let [_, untraced_gap_ms] = take_maxima_ms(&mut target);
    target.finish();
    let report = recording.load_report();
    assert!(report.get_calls("h_work") > 0, "h_work was not traced with {options:?}");
    Measurement { pause_ms, gap_ms, untraced_gap_ms, time_to_live_ms, lost_event_count: report.lost_events }
}

/// Returns the longest pause and the longest gap since the previous call.
fn take_maxima_ms(target: &mut Target) -> [f64; 2] {
    let notes = target.run_round().notes;
    ["longest_pause_ns", "longest_gap_ns"].map(|name| notes[name] as f64 / 1e6)
}

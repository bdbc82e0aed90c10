//! How often `attach diff --fail-above 20%` is right on a busy machine. Each round records a workload twice as it is, and
//! once with 30% more work in one function, beside a busy thread for each CPU.

#[path = "../tests/it/support/mod.rs"]
pub mod support;

use clap::Parser;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use support::{Program, attach, run_attach};

const WORKLOADS: [&str; 4] = ["short_calls", "long_calls", "uneven_calls", "word_index"];
/// The traces of a round, each with the percentage of work in the function that regresses.
const TRACES: [(&str, &str); 3] = [("old", "100"), ("same", "100"), ("slower", "130")];

#[derive(Parser)]
struct Options {
    #[arg(value_parser = WORKLOADS, default_values = WORKLOADS)]
    workloads: Vec<String>,
    #[arg(long, default_value_t = 50)]
    rounds: usize,
    /// Keep the traces here, and compare those that exist without recording them again
    #[arg(long)]
    directory: Option<PathBuf>,
    /// [default: one for each CPU]
    #[arg(long)]
    busy_threads: Option<usize>,
    /// Passed to each recording
    #[arg(long, default_value = "999")]
    sample_rate: String,
    /// Passed by `cargo bench`
    #[arg(long, hide = true)]
    bench: bool,
}

fn main() {
    let options = Options::parse();
    let temporary_directory = tempfile::tempdir().unwrap();
    let directory = options.directory.as_deref().unwrap_or(temporary_directory.path());
    std::fs::create_dir_all(directory).unwrap();
    println!("| {:<14} | {:>12} | {:>17} |", "Workload", "False alarms", "Regressions found");
    for workload in &options.workloads {
        let get_paths = |round| TRACES.map(|(name, _)| directory.join(format!("{workload}-{round}-{name}.trace")));
        let rounds: Vec<_> = (0..options.rounds).map(get_paths).collect();
        record_rounds(&options, workload, &rounds);
        let [false_alarms, found] = [1, 2].map(|index| {
            let failure_count = rounds.iter().filter(|paths| reports_regression(&paths[0], &paths[index])).count();
            format!("{failure_count} of {}", rounds.len())
        });
        println!("| {workload:<14} | {false_alarms:>12} | {found:>17} |");
    }
}

fn record_rounds(options: &Options, workload: &str, rounds: &[[PathBuf; 3]]) {
    static IS_RECORDING: AtomicBool = AtomicBool::new(false);
    let program = Program::from_name("diff_workloads").build();
    let thread_count = options.busy_threads.unwrap_or_else(|| thread::available_parallelism().unwrap().get());
    IS_RECORDING.store(true, Relaxed);
    // A loop without `spin_loop`, whose `pause` would leave the core to its other hardware thread.
    let spawn_busy_thread = |_| thread::spawn(|| while std::hint::black_box(IS_RECORDING.load(Relaxed)) {});
    let busy_threads: Vec<_> = (0..thread_count).map(spawn_busy_thread).collect();
    for (path, (_, percent)) in
        rounds.iter().flat_map(|paths| paths.iter().zip(TRACES)).filter(|(path, _)| !path.exists())
    {
        let [path, program] = [path, &program].map(|path| path.to_str().unwrap());
        attach(["-f", "t_*", "--sample-rate", &options.sample_rate, "--dump", path, "--", program, workload, percent]);
    }
    IS_RECORDING.store(false, Relaxed);
    busy_threads.into_iter().for_each(|busy_thread| busy_thread.join().unwrap());
}

fn reports_regression(old: &Path, new: &Path) -> bool {
    let output = run_attach(["diff", "--fail-above=20%", old.to_str().unwrap(), new.to_str().unwrap()]);
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() || message.contains("self time grew"), "attach diff: {message}");
    !output.status.success()
}

//! The self-checking programs against other C libraries than the system's, which `.ci/install-c-libraries` unpacks.
//!
//! The tests named `quick` cover what is known to differ between libraries, and those named `full` the other hazards.

use crate::support::*;
use crate::{blocking_calls, process_kinds, stacks, start_up, targets};
use std::fs;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Linkage {
    Dynamic,
    Static,
}

/// A C library and a way to link it.
struct Toolchain {
    name: &'static str,
    directory: PathBuf,
    version: Vec<u32>,
    linkage: Linkage,
}

impl Toolchain {
    fn open(name: &'static str, linkage: Linkage) -> Self {
        let directory = get_cache_directory("c-libraries").join(name);
        let version = fs::read_to_string(directory.join("version"))
            .unwrap_or_else(|error| panic!("{}: {error}; run .ci/install-c-libraries", directory.display()));
        Self { name, directory, version: version.trim().split('.').map(|it| it.parse().unwrap()).collect(), linkage }
    }

    fn is_glibc(&self) -> bool {
        self.name.starts_with("glibc")
    }

    fn is_glibc_before(&self, minor_version: u32) -> bool {
        self.is_glibc() && self.version[1] < minor_version
    }

    /// The first variant of a program.
    fn build(&self, name: &str) -> Program {
        let program = Program::from_name(name);
        let options = [
            (self.linkage == Linkage::Static, "-static"),
            // musl has no kernel headers.
            (!self.is_glibc(), "-idirafter /usr/include -idirafter /usr/include/x86_64-linux-gnu"),
            (self.is_glibc_before(30), "'-Dgettid()=syscall(186)'"),
            (self.is_glibc_before(34) && ["backtrace", "musl_plugin"].contains(&name), "-Wl,--no-as-needed -ldl"),
        ];
        let options: Vec<_> = options.into_iter().filter_map(|(applies, option)| applies.then_some(option)).collect();
        let mut build_line = program.build_line.replace("musl-gcc ", "gcc ");
        for compiler in ["gcc ", "g++ "] {
            let path = self.directory.join("bin").join(compiler.trim());
            build_line = build_line.replace(compiler, &format!("'{}' {} ", path.display(), options.join(" ")));
        }
        // The version is part of the key under which the build is cached.
        program.with_build_line(&format!("{build_line} # {:?}", self.version))
    }
}

/// Runs every check, so that one failure does not hide the others.
#[derive(Default)]
struct Checks {
    failed_names: Vec<String>,
}

impl Checks {
    fn run(&mut self, name: &str, check: impl FnOnce()) {
        if catch_unwind(AssertUnwindSafe(check)).is_err() {
            self.failed_names.push(name.to_owned());
        }
    }

    /// Every call of each program is timed, in each of `attach_count` attaches.
    fn run_timed(&mut self, toolchain: &Toolchain, names: &[&str], attach_count: usize) {
        for name in names {
            self.run(name, || targets::assert_timed_exactly(&toolchain.build(name), &["[th]_*"], attach_count));
        }
    }

    #[track_caller]
    fn finish(self) {
        assert!(self.failed_names.is_empty(), "failed: {:?}", self.failed_names);
    }
}

/// Exactly one function of the library is skipped because cancellation depends on its addresses.
fn assert_cancellation_point_is_skipped(toolchain: &Toolchain) {
    let target = Target::start(&toolchain.build("cancel"));
    let listing = attach(["list", "-p", &target.id(), "-f", "*", "--format", "csv"]);
    assert_eq!(listing.matches("depends on its instruction addresses").count(), 1);
    target.finish();
}

/// Repeated, because a child that starts a thread before it has been attached is missed only if it wins a race.
fn assert_children_are_followed(program: &Program) {
    let mut target = Target::start(program);
    for _ in 0..RACE_ATTACH_COUNT {
        let (report, round) = trace_one_round(&mut target, &["--follow", "-f", "t_*"]);
        report.assert_exact(&round);
    }
    target.finish();
}

fn assert_counted_exactly(program: &Program, pattern: &str) {
    let mut target = Target::start(program);
    let (report, round) = trace_one_round(&mut target, &["-f", pattern]);
    report.assert_counts(&round);
    target.run_round();
    target.finish();
}

fn run_quick_checks(toolchain: &Toolchain) {
    let mut checks = Checks::default();
    checks.run_timed(toolchain, &["cancel"], 1);
    // In musl and in glibc from 2.41, every call that can be cancelled shares one `syscall` instruction.
    checks.run("blocking calls", || {
        blocking_calls::assert_calls_are_undisturbed(&toolchain.build("blocking_calls"), &[]);
    });
    let constructors = toolchain.build("checking_constructor");
    checks.run("launch with -f", || start_up::assert_constructors_are_timed(&constructors));
    checks.run("launch without -f", || start_up::assert_patched_after_constructors(&constructors, ""));
    if toolchain.linkage == Linkage::Dynamic {
        checks.run("early initializers", || {
            process_kinds::assert_early_initializers_are_timed(
                &toolchain.build("early_initializers"),
                toolchain.is_glibc(),
            );
        });
    }
    if toolchain.is_glibc() {
        checks.run_timed(toolchain, &["longjmp_deep_call"], 1);
        checks.run("stacks", || stacks::assert_lock_owners_are_found(&toolchain.build("blocked_threads")));
    }
    // A stripped musl has neither a name nor unwind tables for the function, so it is never selected.
    if !toolchain.is_glibc_before(41) && (toolchain.is_glibc() || toolchain.linkage == Linkage::Static) {
        checks.run("cancellation point", || assert_cancellation_point_is_skipped(toolchain));
    }
    checks.finish();
}

fn run_full_checks(toolchain: &Toolchain) {
    let mut checks = Checks::default();
    checks.run_timed(toolchain, &["longjmp", "signals", "faults", "forks", "raw_clone", "syscalls"], REATTACH_COUNT);
    checks.run_timed(toolchain, &["thread_churn", "smallstack", "main_exited", "hot_prologues"], REATTACH_COUNT);
    checks.run("waking sleepers", || {
        blocking_calls::assert_woken_threads_are_counted(&toolchain.build("waking_sleepers"))
    });
    checks.run("exec in a constructor", || {
        start_up::assert_patched_after_constructors(&toolchain.build("checking_constructor"), "exec");
    });
    checks.run("follow", || assert_children_are_followed(&toolchain.build("process_tree")));
    checks.run("cancel with -f '*'", || assert_counted_exactly(&toolchain.build("cancel"), "*"));
    if toolchain.is_glibc() {
        checks.run_timed(toolchain, &["exceptions", "fault_throw", "fibers"], REATTACH_COUNT);
        // Calls from TLS destructors. On a busy machine the collector cannot keep up with its 5,000 threads, whose
        // calls are then only counted.
        checks.run("threads", || assert_counted_exactly(&toolchain.build("threads"), "t_*"));
        checks.run("exceptions with -f '*'", || assert_counted_exactly(&toolchain.build("exceptions"), "*"));
    }
    if toolchain.is_glibc() && toolchain.linkage == Linkage::Dynamic {
        checks.run_timed(toolchain, &["lateload", "mallocstorm", "thread_state", "backtrace"], REATTACH_COUNT);
    }
    if toolchain.linkage == Linkage::Dynamic {
        checks.run_timed(toolchain, &["sharedlib"], REATTACH_COUNT);
        checks.run_timed(toolchain, &["musl_plugin"], 1);
    }
    checks.finish();
}

macro_rules! define_matrix {
    ($($module:ident: $name:literal,)*) => {$(
        mod $module {
            use super::*;
            define_matrix!($name, quick_dynamic, run_quick_checks, Dynamic);
            define_matrix!($name, quick_static, run_quick_checks, Static);
            define_matrix!($name, full_dynamic, run_full_checks, Dynamic);
            define_matrix!($name, full_static, run_full_checks, Static);
        }
    )*};
    ($name:literal, $test:ident, $run_checks:ident, $linkage:ident) => {
        #[test]
        #[ignore = "extended: needs .ci/install-c-libraries"]
        fn $test() {
            $run_checks(&Toolchain::open($name, Linkage::$linkage));
        }
    };
}

define_matrix! {
    glibc_2_28: "glibc-2.28",
    glibc_2_34: "glibc-2.34",
    glibc_2_39: "glibc-2.39",
    glibc_trixie: "glibc-trixie",
    glibc_sid: "glibc-sid",
    glibc_experimental: "glibc-experimental",
    musl_sid: "musl-sid",
}

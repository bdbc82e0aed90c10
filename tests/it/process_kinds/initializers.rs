//! Commands whose code runs before their entry point, and commands that are started through the loader.

use super::*;

const GLIBC_LOADER: &str = "/lib64/ld-linux-x86-64.so.2";
const MUSL_LOADER: &str = "/lib/ld-musl-x86_64.so.1";

fn create_variant(library_options: &str, program_options: &str) -> Program {
    Program::from_name("early_initializers").with_build_line(&format!(
        "gcc -O2 -shared -fPIC -DLIBRARY -Wl,-init=t_legacy_init {library_options} -o $OUT.so $SRC && \
         gcc -O2 {program_options} -o $OUT $SRC $OUT.so"
    ))
}

#[track_caller]
pub(super) fn assert_initializers_are_timed(report: &Report, preinit_count: u64) {
    for (name, calls) in [("t_legacy_init", 1), ("t_library_constructor", 1), ("t_library", 3), ("t_main", 1)] {
        assert_timed_exactly(report, name, calls);
    }
    assert_eq!(report.get_timed_calls("t_preinit"), preinit_count);
    assert_eq!(report.count_edge_calls("t_library_constructor", "t_library"), 1);
    assert!(report.edges.iter().all(|edge| edge.callee != "t_main"), "{report:?}");
}

#[test]
fn preinit_array_and_library_initializers_are_timed() {
    for (options, preinit_count) in [("", 1), ("-DNO_PREINIT", 0), ("-no-pie -Wl,-z,norelro", 1)] {
        let path = build_path(&create_variant("", options));
        assert_initializers_are_timed(&trace_to_end(&["-f", "t_*"], &[&path]), preinit_count);
        assert_initializers_are_timed(&trace_to_end(&["-f", "t_*"], &[GLIBC_LOADER, &path]), preinit_count);
    }
}

#[test]
fn library_that_is_initialized_first_is_timed_after_exec() {
    let path = build_path(&create_variant("-Wl,-z,initfirst", ""));
    assert_initializers_are_timed(&trace_to_end(&["--follow", "-f", "t_*"], &["sh", "-c", "exec \"$0\"", &path]), 1);
}

#[test]
fn program_that_the_loader_starts_is_timed_by_default() {
    let path = build_path(&Program::from_name("early_initializers"));
    assert_timed_exactly(&trace_to_end(&[], &[GLIBC_LOADER, "--inhibit-cache", &path]), "t_main", 1);
}

#[test]
#[ignore = "extended: needs musl"]
fn program_that_the_musl_loader_starts_is_timed() {
    let path = build_path(&Program::list_extended_variants("early_initializers")[0]);
    assert_initializers_are_timed(&trace_to_end(&["-f", "t_*"], &[&path]), 0);
    assert_initializers_are_timed(&trace_to_end(&["-f", "t_*"], &[MUSL_LOADER, &path]), 0);
    assert_timed_exactly(&trace_to_end(&[], &[MUSL_LOADER, &path]), "t_main", 1);
}

#[test]
fn unknown_allocator_is_not_called_before_its_constructor() {
    let report = trace_to_end(&["-f", "t_*"], &[build_path(&create_variant("-DALLOCATOR", ""))]);
    assert_timed_exactly(&report, "t_main", 1);
    assert!(!report.find_function("t_library").unwrap().calls_exact);
}

#[test]
fn program_survives_a_killed_tracer_in_a_library_constructor() {
    let path = build_path(&Program::from_name("early_initializers"));
    for options in [&["-f", "t_*"][..], &[]] {
        let mut attach = Command::new(ATTACH);
        attach.env("WAIT", "1");
        let (mut controller, _trace_file) = spawn_traced(attach, options, &[GLIBC_LOADER, &path]);
        controller.wait_for_line("ready");
        let is_server = |&pid: &u32| read_status_field(pid, "Name").is_some_and(|name| name == "attach-server");
        let server = list_children(controller.pid()).into_iter().find(is_server).expect("a server runs");
        send_signal(server, Signal::SIGSTOP);
        controller.signal(Signal::SIGKILL);
        send_signal(server, Signal::SIGKILL);
        wait_until("the server has ended", || has_exited(server));
        controller.send_line("go");
        controller.wait_for_line("finished");
    }
}

//! `--follow` across each way of executing a program.

use super::*;
use attach_agent::abi::private::AgentData;
use attach_injector::inject::{self, Agent};
use attach_injector::modules::list_modules;
use attach_injector::process::memory::Memory;
use attach_injector::process::{Pid, read_command_line};
use std::mem::offset_of;

const CALLS_PER_COPY: u64 = 20;
const METHODS: [&str; 8] =
    ["fexecve", "execveat", "memfd", "syscall_execve", "syscall_execveat", "proc_self", "inline", "retry"];

#[track_caller]
fn assert_each_method_is_followed(program: &Program) {
    let path = build_path(program);
    let report = trace_to_end(&["--follow", "-f", "t_work"], &[&[&*path][..], &METHODS].concat());
    // The copy in a memfd is a module of its own.
    let rows = Vec::from_iter(report.functions.iter().filter(|function| function.name == "t_work"));
    assert_eq!(rows.iter().map(|row| row.timed_calls).sum::<u64>(), CALLS_PER_COPY * METHODS.len() as u64);
    assert!(rows.iter().all(|row| row.calls_exact));
}

#[test]
fn each_way_to_execute_is_followed() {
    Program::list_variants("exec_methods").iter().for_each(assert_each_method_is_followed);
}

#[test]
#[ignore = "extended: needs musl"]
fn each_way_to_execute_is_followed_on_musl() {
    Program::list_extended_variants("exec_methods").iter().for_each(assert_each_method_is_followed);
}

/// Whether a descendant of `ancestor` is a copy that waits for input, and has its probes enabled.
fn has_traced_copy(ancestor: u32) -> bool {
    let is_traced_copy = |pid: Pid| {
        if read_command_line(pid).last().is_none_or(|word| word != "wait") {
            return false;
        }
        let (Ok(memory), Ok(modules)) = (&Memory::open(pid), &list_modules(pid)) else { return false };
        // The top bit of the epoch is set until the server has finished the commit that enables the probes.
        let is_enabled = |agent: &Agent| {
            let read = |offset| agent.read(memory, offset);
            read(offset_of!(AgentData, run.tracing_state)).is_ok_and(|state| state as u32 != 0)
                && read(offset_of!(AgentData, persistent.settings.patch_epoch)).is_ok_and(|epoch| epoch >> 63 == 0)
        };
        Agent::find_all(inject::Target { pid, memory, modules }).iter().any(is_enabled)
    };
    list_children(ancestor)
        .into_iter()
        .any(|child| is_traced_copy(Pid::from_raw(child as i32)) || has_traced_copy(child))
}

#[test]
fn program_that_no_hook_reports_is_attached_late_and_marked() {
    let path = build_path(&Program::from_name("exec_methods"));
    for command in [&[&*path, "computed"][..], &[&path, "in_place", "computed"]] {
        let (mut controller, trace_file) = spawn_traced(Command::new(ATTACH), &["--follow", "-f", "t_work"], command);
        wait_until("the new program is traced", || has_traced_copy(controller.pid()));
        controller.send_line("go");
        controller.wait_for_success();
        assert_contains_all(&controller.read_output(), &["did not intercept", "inexact"]);
        let report = Report::load(&trace_file);
        let function = report.find_function("t_work").unwrap();
        assert_eq!((function.timed_calls, function.calls_exact), (CALLS_PER_COPY, false));
    }
}

#[test]
#[ignore = "extended: needs Go and NEWER_GO"]
fn children_of_go_are_followed() {
    // The older Go's first variant, and the newer one's second.
    for program in crate::targets::list_go_programs("go_children").into_iter().step_by(3) {
        let report = trace_to_end(&["--follow", "-f", "main.t_work", "-f", "syscall.*"], &[build_path(&program)]);
        assert_timed_exactly(&report, "main.t_work", 4 * CALLS_PER_COPY);
    }
}

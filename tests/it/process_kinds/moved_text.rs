//! Code that the program has replaced with a copy at the same address.

use crate::support::*;
use std::process::Command;

#[test]
fn moved_code_is_timed_and_restored() {
    let modes_by_variant = [&["anonymous", "interior", "all_segments"][..], &["memfd"], &["anonymous"]];
    for (program, modes) in Program::list_variants("moved_text").into_iter().zip(modes_by_variant) {
        for mode in modes {
            let mut target = Target::start_with(&program, &[mode]);
            // The second attach skips every function that the first has not restored.
            for _ in 0..REATTACH_COUNT {
                let mut recording = Recording::start(target.pid(), &["-f", "t_*"]);
                let round = target.run_round();
                recording.stop();
                let report = recording.load_report();
                report.assert_exact(&round);
                super::assert_timed_exactly(&report, "t_work", round.calls["t_work"]);
            }
            target.finish();
        }
    }
}

#[test]
fn code_in_shared_memory_is_listed_and_never_written() {
    let mut target = Target::start_with(&Program::from_name("moved_text"), &["shared"]);
    assert_contains_all(&attach(["list", "-p", &target.id()]), &["t_work", "t_library"]);
    assert_attach_fails(&mut target, Command::new(ATTACH), &["-f", "t_*"], &["moved its code to shared memory"]);
    target.finish();
}

//! A handler that leaves its alternate stack by a jump is not the parent of later calls.

use crate::support::*;

fn assert_later_calls_have_their_true_parents(program: &Program) {
    let mut target = Target::start(program);
    let (report, round) = trace_one_round(&mut target, &["-f", "t_*"]);
    report.assert_counts(&round);
    assert_eq!(report.count_edge_calls("t_root", "t_after"), report.get_calls("t_after"), "{program:?}");
    for caller in ["t_handler", "t_in_handler", "t_leave", "t_interrupted", "t_root"] {
        for callee in ["t_after_unrooted", "t_root"] {
            assert_eq!(report.count_edge_calls(caller, callee), 0, "{caller} calls {callee} in {program:?}");
        }
    }
    target.finish();
}

#[test]
fn jump_out_of_a_handler_ends_its_calls() {
    Program::list_variants("signal_jump").iter().for_each(assert_later_calls_have_their_true_parents);
}

#[test]
#[ignore = "extended: needs musl-gcc"]
fn jump_out_of_a_handler_ends_its_calls_on_musl() {
    Program::list_extended_variants("signal_jump").iter().for_each(assert_later_calls_have_their_true_parents);
}

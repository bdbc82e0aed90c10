//! The totals of calls past the limits of the tree.

use super::*;

const STACK: u64 = 0x7fff_0000_0000;

/// A call of `a` at each depth below 300, and then 100 of `b`, with 10 ticks between them.
fn list_deep_entries() -> impl Iterator<Item = Event> {
    (0..400).map(|depth| enter(if depth < 300 { 'a' } else { 'b' }, STACK - 16 * depth, 10 * depth))
}

fn get_times(profile: &Profile) -> [(u64, u64); 2] {
    ['a', 'b'].map(|function| (stats(profile, function).total_ns, stats(profile, function).self_ns))
}

#[test]
fn running_overflow_calls_are_in_the_totals() {
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.feed(list_deep_entries());
    let earlier = fixture.recorder.get_summary(5000);
    assert_eq!(get_times(&earlier.build_profile(Scope::All)), [(5000, 3000), (2000, 2000)]);
    fixture.feed((0..400).rev().map(|depth| exit(STACK - 16 * depth, 6000)));
    let recent = fixture.recorder.get_summary(6000).since(&earlier).build_profile(Scope::All);
    assert_eq!(get_times(&recent), [(1000, 0), (1000, 1000)]);
    let trace = fixture.finish(6000);
    for profile in [build_profile(&trace), reaggregate(&trace)] {
        assert_eq!(get_times(&profile), [(6000, 3000), (3000, 3000)]);
    }
}

#[test]
fn overflow_calls_that_their_thread_never_finishes_are_in_the_totals() {
    let fixture = Fixture::new(RetentionPolicy::default());
    let mut context = fixture.recorder.create_context(Thread::default());
    context.expect_pause(4000, 500);
    context.feed(list_deep_entries());
    context.finish(5000);
    assert_eq!(get_times(&build_profile(&fixture.finish(5000))), [(4500, 3000), (1500, 1500)]);
}

#[test]
fn recursion_past_the_limit_on_open_calls_has_equal_self_and_total_time() {
    const DEPTH: u64 = (1 << 20) + 10_000;
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.recorder.describe([CatalogEntry::ProbeCosts(ProbeCosts { inside_ticks: 7.3, outside_ticks: 11.9 })]);
    fixture.feed((0..DEPTH).map(|index| enter('a', STACK - 16 * index, 50 * index)));
    fixture.feed((0..DEPTH).map(|index| exit(STACK - 16 * (DEPTH - 1 - index), 50 * (DEPTH + index))));
    let profile = fixture.recorder.get_summary(100 * DEPTH).build_profile(Scope::All);
    let Stats { calls, total_ns, self_ns, ref latency, .. } = *stats(&profile, 'a');
    assert!(calls == DEPTH && (self_ns..self_ns + 2).contains(&total_ns), "{calls} {self_ns} {total_ns}");
    assert!(profile.nodes[0].stats.total_ns.abs_diff(self_ns) < 2, "{:?}", profile.nodes[0].stats);
    // A duration's correction is in fixed point.
    assert!(latency.max_ns().unwrap().abs_diff(self_ns) < DEPTH / 100, "{:?} {self_ns}", latency.max_ns());
}

//! One test for each way in which a stack departs from plain calls and returns.

use super::*;

const STACK: u64 = 0x7fff_0000_0000;

#[test]
fn an_exit_without_an_entry_is_only_counted() {
    let profile = replay([exit(900, 5), enter('a', 900, 10), exit(800, 20), exit(900, 30)]);
    assert_eq!((tree(&profile), profile.losses.unmatched_exits), ("a*1 20".into(), 2));
}

#[test]
fn an_entry_without_an_exit_is_running() {
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.feed([enter('a', 900, 10), enter('b', 800, 30)]);
    let profile = build_profile(&fixture.finish(100));
    assert_eq!(tree(&profile), "a*1 90(b*1 70)");
    assert_eq!((stats(&profile, 'b').running_ns, stats(&profile, 'b').latency.max_ns()), (70, None));
}

#[test]
fn abandoned_frames_end_at_the_last_event() {
    let profile = replay([
        enter('a', 900, 0),
        enter('b', 800, 10),
        enter('c', 700, 20),
        enter('d', 800, 500),
        exit(800, 510),
        exit(900, 520),
    ]);
    assert_eq!(tree(&profile), "a*1 520(b*1 10(c*1 0), d*1 10)");
    assert_eq!(stats(&profile, 'b').unwound_calls, 1);
}

#[test]
fn unwind_event_takes_precedence_over_a_deeper_call() {
    let caught = Event { ticks: 30, sp: 800, kind: EventKind::Unwound };
    let profile =
        replay([enter('a', 900, 0), enter('b', 800, 10), caught, enter('c', 100, 40), exit(100, 50), exit(900, 60)]);
    assert_eq!(tree(&profile), "a*1 60(b*1 20, c*1 10)");
}

#[test]
fn a_throw_beneath_a_huge_frame_leaves_nothing_to_resume() {
    let round = |start: u64| {
        let thrown = [enter('a', STACK, start), enter('b', STACK - 50_000, start + 1), exit(STACK, start + 2)];
        thrown.into_iter().chain([
            enter('c', STACK, start + 3),
            enter('d', STACK - 50_100, start + 4),
            exit(STACK - 50_100, start + 5),
            exit(STACK, start + 6),
        ])
    };
    assert_eq!(edge(&replay((0..3).flat_map(|n| round(10 * n))), 'c', 'd'), 3);
}

#[test]
fn handlers_on_other_stacks_leave_the_interrupted_frames_alone() {
    for flags in [EntryFlags::SIGNAL, EntryFlags::NONE] {
        for handler in [STACK + 6_000, STACK + 130_000, STACK - 130_000, 0x5555_0000, STACK + (1 << 30)] {
            let round = |at: u64| {
                let interrupt = |at| {
                    [
                        enter_with(flags, 'h', handler, at),
                        enter('i', handler - 16, at + 1),
                        exit(handler - 16, at + 2),
                        exit(handler, at + 3),
                    ]
                };
                let call = [enter('b', STACK - 16, at + 10)];
                let ends = [exit(STACK - 16, at + 20), exit(STACK, at + 21)];
                [&[enter('a', STACK, at)][..], &interrupt(at + 1), &call, &interrupt(at + 11), &ends].concat()
            };
            let profile = replay((0..3).flat_map(|n| round(100 * n)));
            let found = (
                edge(&profile, 'a', 'b'),
                edge(&profile, 'h', 'i'),
                stats(&profile, 'a').latency.count(),
                profile.losses.unmatched_exits,
            );
            assert_eq!(found, (3, 6, 3, 0), "{flags:?} {handler:#x}");
        }
    }
}

#[test]
fn a_fiber_resumes_on_another_thread() {
    let (fiber, other_stack) = (0x5555_0000, 0x7f00_0000_0000);
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.feed([enter('r', STACK, 0), enter('f', fiber, 10), enter('y', fiber - 32, 20), exit(STACK, 30)]);
    let resumed = [
        enter('r', other_stack, 100),
        enter('l', fiber - 64, 110),
        exit(fiber - 64, 115),
        exit(fiber - 32, 120),
        exit(fiber, 130),
        exit(other_stack, 140),
    ];
    fixture.recorder.create_context(Thread::default()).feed(resumed.into_iter());
    let profile = build_profile(&fixture.finish(140));
    assert_eq!(tree(&profile), "r*2 70(f*1 30(y*1 10(l*1 5)))");
    assert_eq!(stats(&profile, 'f').latency.max_ns(), Some(30));
}

#[test]
fn fibers_that_switch_straight_to_each_other_stay_apart() {
    let (low, high) = (0x5555_0000, 0x5555_8000);
    let mut events = vec![enter('f', low, 0), enter('y', low - 32, 1), enter('g', high, 2), enter('z', high - 32, 3)];
    for at in (10..100).step_by(10) {
        events.extend([
            exit(low - 32, at),
            enter('y', low - 32, at + 1),
            exit(high - 32, at + 2),
            enter('z', high - 32, at + 3),
        ]);
    }
    let profile = replay(events);
    assert_eq!((edge(&profile, 'f', 'y'), edge(&profile, 'g', 'z'), profile.losses.unmatched_exits), (10, 10, 0));
}

#[test]
fn an_endless_tail_chain_is_bounded_and_its_edges_exact() {
    let chain = (1..100_000).map(|n| enter_with(EntryFlags::TAIL, if n % 2 == 0 { 'e' } else { 'o' }, 900, n));
    let profile = replay([enter('e', 900, 0)].into_iter().chain(chain).chain([exit(900, 100_000)]));
    assert_eq!((edge(&profile, 'e', 'o'), edge(&profile, 'o', 'e')), (50_000, 49_999));
    assert_eq!((stats(&profile, 'e').total_ns, stats(&profile, 'e').running_calls), (100_000, 0));
    assert!(profile.nodes.len() < 40);
}

#[test]
fn deep_recursion_overflows_and_is_counted_once() {
    const DEPTH: u64 = 100_000;
    let entries = (0..DEPTH).map(|n| enter('a', STACK - 16 * n, n));
    let leaf = [enter('b', STACK - 16 * DEPTH, DEPTH), exit(STACK - 16 * DEPTH, DEPTH + 1)];
    let profile =
        replay(entries.chain(leaf).chain((0..DEPTH).map(|n| exit(STACK - 16 * (DEPTH - 1 - n), DEPTH + 2 + n))));
    let recursive = stats(&profile, 'a');
    assert_eq!((recursive.calls, recursive.total_ns, recursive.self_ns), (DEPTH, 2 * DEPTH + 1, 2 * DEPTH));
    assert_eq!((edge(&profile, 'a', 'a'), edge(&profile, 'a', 'b'), stats(&profile, 'b').total_ns), (DEPTH - 1, 1, 1));
    assert_eq!((profile.nodes.len(), profile.losses.folded_calls), (257, DEPTH + 1 - 256));
}

#[test]
fn a_clock_that_steps_back_makes_no_huge_time() {
    let profile = replay([enter('a', 900, 100), enter('b', 800, 150), exit(800, 140), exit(900, 200)]);
    assert_eq!((tree(&profile), profile.losses.clock_steps), ("a*1 100(b*1 0)".into(), 1));
}

#[test]
fn calls_in_a_gap_are_counted_and_marked() {
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.feed([enter('a', 900, 0), Event { ticks: 10, sp: 0, kind: EventKind::Gap }]);
    fixture.context.count(id('a'), 3, Untimed::Lost);
    fixture.context.add_lost_events(1);
    fixture.feed([enter('a', 900, 1000), exit(900, 1020)]);
    let profile = build_profile(&fixture.finish(1020));
    let a = stats(&profile, 'a');
    assert_eq!((a.calls, a.calls_exact, a.timed_calls, a.times_exact, a.latency.count()), (5, true, 2, false, 1));
    assert_eq!(profile.losses.lost_events, 7);
}

#[test]
fn initial_frames_root_the_tree_until_they_return() {
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.context.add_initial_frames(
        &[InitialFrame { function: id('m'), sp: 900 }, InitialFrame { function: id('r'), sp: 800 }],
        0,
    );
    fixture.feed([enter('a', 700, 10)]);
    fixture.context.expect_initial_frames_end(800, 10);
    fixture.feed([exit(700, 30)]);
    let profile = build_profile(&fixture.finish(50));
    assert_eq!((stats(&profile, 'a').calls, stats(&profile, 'a').latency.max_ns()), (1, Some(20)));
    assert_eq!((stats(&profile, 'm').calls, stats(&profile, 'm').total_ns, stats(&profile, 'r').total_ns), (0, 50, 10));
    assert_eq!(profile.threads[0].running, [RunningCall { function: id('m'), age_ns: 50, before_attach: true }]);
}

#[test]
fn ended_threads_are_merged_and_nothing_is_lost() {
    let fixture = Fixture::new(RetentionPolicy::default());
    let mut earlier = None;
    for n in 0..2000 {
        let mut context = fixture.recorder.create_context(Thread::default());
        context.feed([enter('a', 900, 10 * n), exit(900, 10 * n + 5)].into_iter());
        context.finish(10 * n + 5);
        if n == 499 {
            earlier = Some(fixture.recorder.get_summary(10 * n + 5));
        }
    }
    let summary = fixture.recorder.get_summary(20_000);
    assert_eq!(tree(&summary.build_profile(Scope::All)), "a*2000 10000");
    assert_eq!(tree(&summary.since(&earlier.unwrap()).build_profile(Scope::All)), "a*1500 7500");
    let first = Selection { threads: Some([ThreadId(1)].into()), ..Selection::default() };
    assert_eq!(tree(&fixture.finish(20_000).select(&first).unwrap().build_profile(Scope::All)), "a*1 5");
    assert!(summary.threads.len() < 300 && summary.catalog.threads.len() < 300);
}

#[test]
fn jump_off_the_signal_stack_ends_the_handler_and_resumes_its_callers() {
    let size = std::num::NonZeroU32::new(64 << 10);
    for top in [STACK + 130_000, STACK + (1 << 30), 0x5555_0000] {
        for flags in [EntryFlags::SIGNAL, EntryFlags::NONE] {
            let profile = replay([
                enter('a', STACK, 0),
                enter('b', STACK - 32, 10),
                enter_with(flags, 'h', top - 4000, 20),
                Event { ticks: 30, sp: top, kind: EventKind::HandlerExit(size) },
                Event { ticks: 30, sp: STACK - 32, kind: EventKind::Unwound },
                enter('c', STACK - 1000, 40),
                exit(STACK - 1000, 50),
                exit(STACK, 60),
            ]);
            let ended = ['a', 'b', 'h'].map(|function| stats(&profile, function).latency.count());
            assert_eq!((edge(&profile, 'a', 'c'), ended), (1, [1; 3]), "{top:#x} {flags:?}");
        }
    }
}

#[test]
fn downward_jump_from_an_unknown_stack_ends_a_timed_handler_but_no_scheduler() {
    for (flags, expected) in
        [(EntryFlags::SIGNAL, "c*1 10, h*1 20(i*1 10)"), (EntryFlags::NONE, "h*1 40(i*1 30(c*1 10))")]
    {
        let profile = replay([
            enter_with(flags, 'h', STACK, 0),
            enter('i', STACK - 32, 10),
            Event { ticks: 20, sp: STACK - 64, kind: EventKind::HandlerExit(None) },
            enter('c', STACK - 130_000, 30),
            exit(STACK - 130_000, 40),
        ]);
        assert_eq!(tree(&profile), expected);
    }
}

//! The time that counters cover.

use super::*;

/// Feeds each event with the reading of one counter.
fn record_readings(readings: &[(Event, u64)], end_ticks: u64) -> TraceFile {
    let mut fixture = Fixture::new(RetentionPolicy::default());
    fixture.recorder.describe([CatalogEntry::Counters(vec!["task-clock".to_owned()])]);
    for &(event, value) in readings {
        let mut context = fixture.context.lock();
        context.feed_one(event);
        context.add_counters(&[value]);
    }
    fixture.finish(end_ticks)
}

#[test]
fn counters_cover_only_the_calls_that_have_ended() {
    let trace = record_readings(&[(enter('a', 900, 0), 0), (exit(900, 100), 30), (enter('a', 900, 200), 40)], 1000);
    for profile in [build_profile(&trace), reaggregate(&trace)] {
        let stats = stats(&profile, 'a');
        assert_eq!((stats.total_ns, stats.counter_ns, stats.counters[0].total), (900, 100, 30));
    }
}

#[test]
fn counters_include_recursive_calls_inside_a_running_one() {
    let trace = record_readings(&[(enter('a', 900, 0), 0), (enter('a', 800, 50), 10), (exit(800, 150), 40)], 1000);
    let profile = build_profile(&trace);
    let stats = stats(&profile, 'a');
    assert_eq!((stats.counter_ns, stats.counters[0]), (100, CounterStats { total: 30, own: 30 }));
}

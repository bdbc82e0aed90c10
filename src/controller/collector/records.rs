//! Decodes the agent's records into the recorder's events.

use super::SharedTables;
use super::buffer_reader::{RecordRun, read_slot};
use super::counter_snapshots::CounterSnapshots;
use super::decode::decode_values;
use super::markers::ThreadMarkers;
use super::values::{PendingWords, ValueLayouts};
use crate::trace::{
    EntryFlags, Event, EventKind, EventSource, FunctionId, LockedContext, PackedEvent, Payload, ProcessId, SiteId,
};
use attach_agent::abi::record::{Code, Record, SIGNAL_STACK_UNIT_BYTES, SITE_BITS, Slot, TAIL_CALL_SITE, TICK_BITS};
use attach_injector::arguments::Capture;
use std::num::NonZeroU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

/// The fast path's source for entries and exits that no values precede.
struct PlainSource<'a> {
    slots: std::slice::Iter<'a, Slot>,
    /// The bits of the clock that records lack. Around a wrap they are wrong, and the fast path rejects the time step.
    high_ticks: u64,
}

impl PlainSource<'_> {
    #[inline(always)]
    fn get_packed_event(&self, index: usize) -> Option<PackedEvent> {
        let slot = self.slots.as_slice().get(index)?;
        // As `buffer_reader::read_slot`. A hole's code is that of no event.
        let (tag, stamp) = (slot.tag.load(Acquire), slot.stamp.load(Relaxed));
        let (record, ticks) = (Record { stamp, tag }, self.high_ticks.wrapping_add(stamp >> SITE_BITS));
        Some(PackedEvent { ticks, sp: record.stack_pointer(), code: record.code().0, site: record.site() })
    }
}

impl EventSource for PlainSource<'_> {
    #[inline(always)]
    fn peek(&self) -> Option<PackedEvent> {
        self.get_packed_event(0)
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.slots.next();
    }
}

/// As `PlainSource`, and also events that directly follow their values, if these are readable and have no condition.
struct ValueSource<'a, 'slots> {
    plain: PlainSource<'slots>,
    layouts: &'a ValueLayouts,
    next: Option<PackedEvent>,
    /// How many words come before the next event, how many of them are its values, and what those are.
    word_count: usize,
    value_word_count: usize,
    captures: &'a [Capture],
}

impl ValueSource<'_, '_> {
    #[inline(always)]
    fn peek_after_values(&mut self) -> Option<PackedEvent> {
        let slots = self.plain.slots.as_slice();
        self.word_count = 0;
        let Some(first) = slots.first().and_then(read_slot).filter(|first| first.code() == Code::VALUE) else {
            return self.plain.peek().filter(|packed| !self.layouts.has_condition(Code(packed.code)));
        };
        self.word_count = slots.iter().take_while(|slot| slot.tag.load(Acquire) == first.tag).count().max(1);
        let mut packed =
            self.plain.get_packed_event(self.word_count).filter(|packed| packed.sp == first.stack_pointer())?;
        self.value_word_count = self.word_count;
        self.captures = match Code(packed.code) {
            Code::EXIT_WITH_VALUES => {
                (packed.code, self.value_word_count) = (PackedEvent::EXIT, self.word_count - 1);
                &self.layouts.get(slots[self.value_word_count].stamp.load(Relaxed) as u32)?.signature.results
            }
            code => &self.layouts.get(code.as_entry()?).filter(|it| it.condition.is_none())?.signature.arguments,
        };
        Some(packed)
    }
}

impl EventSource for ValueSource<'_, '_> {
    const MAY_HAVE_VALUES: bool = true;

    #[inline(always)]
    fn peek(&self) -> Option<PackedEvent> {
        self.next
    }

    #[inline(always)]
    fn advance(&mut self) {
        self.plain.slots.nth(self.word_count);
        self.next = self.peek_after_values();
    }

    #[inline(always)]
    fn has_values(&self) -> bool {
        self.word_count > 0
    }

    #[inline(always)]
    fn write_values(&mut self, payload: &mut Payload) -> bool {
        let mut words = self.plain.slots.clone().take(self.value_word_count).map(|slot| Some(slot.stamp.load(Relaxed)));
        decode_values(
            self.captures,
            &mut words,
            #[inline(always)]
            |value| payload.push_value(&value),
        ) && words.len() == 0
    }
}

fn decode_event(record: Record, now_ticks: u64, signal_site: Option<u32>) -> Event {
    let kind = match (record.code().as_entry(), record.code()) {
        (Some(function), _) => {
            let site = record.site();
            let flag = |is_set: bool, flag: EntryFlags| EntryFlags(u8::from(is_set) * flag.0);
            let flags =
                flag(site == TAIL_CALL_SITE, EntryFlags::TAIL) | flag(Some(site) == signal_site, EntryFlags::SIGNAL);
            let site = if site == TAIL_CALL_SITE { SiteId::UNKNOWN } else { SiteId(site) };
            EventKind::Enter { function: FunctionId(function), site, flags }
        }
        (None, Code::EXIT | Code::EXIT_WITH_VALUES) => EventKind::Exit,
        (None, Code::UNWOUND) => EventKind::Unwound,
        (None, Code::HANDLER_EXIT) => {
            EventKind::HandlerExit(NonZeroU32::new(record.site() * SIGNAL_STACK_UNIT_BYTES as u32))
        }
        (None, Code::DELAY) => EventKind::Delay(record.get_delay_ticks()),
        (None, _) => EventKind::Gap,
    };
    Event { ticks: record.ticks_near(now_ticks), sp: record.stack_pointer(), kind }
}

/// What a thread's earlier records leave for its later ones.
#[derive(Default)]
pub struct DecoderState {
    pending: PendingWords,
    pub markers: ThreadMarkers,
    pub snapshots: CounterSnapshots,
}

/// Valid for one poll of one process.
#[derive(Clone, Copy)]
pub struct RecordDecoder<'a> {
    pub layouts: &'a ValueLayouts,
    pub tables: &'a SharedTables,
    pub process: ProcessId,
    pub now_ticks: u64,
    /// The site of the C library's signal restorer, once a handler has returned to it.
    pub signal_site: Option<u32>,
}

impl RecordDecoder<'_> {
    fn plain<'slots>(self, run: &RecordRun<'slots>) -> PlainSource<'slots> {
        PlainSource { slots: run.slots.iter(), high_ticks: self.now_ticks >> TICK_BITS << TICK_BITS }
    }

    #[inline(never)]
    fn feed_plain(self, run: &mut RecordRun, context: &mut LockedContext) {
        let mut source = self.plain(run);
        context.feed_fast_path(&mut source);
        run.slots = source.slots.as_slice();
    }

    #[inline(never)]
    fn feed_with_values(self, run: &mut RecordRun, context: &mut LockedContext) {
        let mut source = ValueSource {
            plain: self.plain(run),
            layouts: self.layouts,
            next: None,
            word_count: 0,
            value_word_count: 0,
            captures: &[],
        };
        source.next = source.peek_after_values();
        context.feed_fast_path(&mut source);
        run.slots = source.plain.slots.as_slice();
    }

    /// Feeds the records of `run` up to its first hole.
    pub fn feed_run(self, run: &mut RecordRun, state: &mut DecoderState, context: &mut LockedContext) {
        let DecoderState { pending, markers, snapshots } = state;
        let counters = self.tables.counter_groups.as_ref().map(|factory| &factory.counters);
        loop {
            if pending.is_empty() && !snapshots.has_references() {
                if self.layouts.is_empty() {
                    self.feed_plain(run, context)
                } else {
                    self.feed_with_values(run, context)
                }
            }
            let Some(record) = run.next() else { return };
            if record.code() == Code::COUNTER_SNAPSHOT {
                snapshots.push_reference(record);
            } else if record.code() == Code::MARKER {
                markers.feed_record(record, record.ticks_near(self.now_ticks), &self.tables.markers, pending, context);
                snapshots.attach_snapshot(record, counters, context);
            } else if !pending.push(record) {
                context.feed_one(decode_event(record, self.now_ticks, self.signal_site));
                pending.attach_values(record, self.layouts, context);
                snapshots.attach_snapshot(record, counters, context);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use attach_agent::abi::record::MAX_FUNCTIONS;

    #[test]
    fn packed_event_of_a_record_equals_that_of_its_decoded_event() {
        let entries = [0, MAX_FUNCTIONS - 1].map(Code::entry);
        let sites = [TAIL_CALL_SITE, 1, (1 << SITE_BITS) - 1];
        let entries = entries.into_iter().flat_map(|code| sites.map(|site| (code, site)));
        for (code, site) in entries.chain([(Code::EXIT, 0)]) {
            let record = Record::new(code, 77, 0x7000, site);
            let slots = [Slot { stamp: record.stamp.into(), tag: record.tag.into() }];
            assert_eq!(
                PlainSource { slots: slots.iter(), high_ticks: 0 }.peek(),
                PackedEvent::from_event(decode_event(record, 0, None))
            );
        }
    }
}

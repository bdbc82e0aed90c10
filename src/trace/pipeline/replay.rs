//! Feeds stored events to a context. They are paired already, so they go straight to push and pop.

use super::context::{Context, MAX_TIME};
use super::context_recorder::{ContextRecorder, ContextState, LockedContext};
use super::fast_path::run_fast_path;
use super::merge::SideEvent;
use super::packed_event::{EventSource, PackedEvent};
use crate::trace::codec::{
    BatchSource, Cursor, EncodedEvent, RangeCursor, RangeEvent, decode_integers, decode_marker, op,
};
use crate::trace::model::{CallKey, EntryFlags, Outcome};

/// A file's call keys, and the packed code and site of each operation.
pub(in crate::trace) struct PackedKeys<'a> {
    keys: &'a [CallKey],
    /// Empty if no event may take the fast path.
    by_op: Vec<(u32, u32)>,
}

impl<'a> PackedKeys<'a> {
    /// The fast path passes an exit before its counters are seen, so a trace with counters cannot take it.
    pub fn new(keys: &'a [CallKey], has_counters: bool) -> Self {
        let others = (0..op::FIRST_KEY).map(|op| (op == Outcome::Returned as u16).then_some((PackedEvent::EXIT, 0)));
        let by_op = others.chain(keys.iter().map(|&key| PackedEvent::pack_key(key)));
        Self { keys, by_op: by_op.map(Option::unwrap_or_default).take_while(|_| !has_counters).collect() }
    }

    fn get_key(&self, index: u32) -> CallKey {
        self.keys.get(index as usize).copied().unwrap_or(CallKey::UNKNOWN)
    }
}

/// A batch's plain entries and returns, up to `end_ticks`.
struct StoredWords<'a> {
    words: &'a [u32],
    by_op: &'a [(u32, u32)],
    ticks: u64,
    end_ticks: u64,
}

impl EventSource for StoredWords<'_> {
    const IS_PAIRED: bool = true;

    #[inline(always)]
    fn peek(&self) -> Option<PackedEvent> {
        let &word = self.words.first()?;
        let ticks = self.ticks.wrapping_add((word >> 16).into());
        let &(code, site) = self.by_op.get(usize::from(word as u16)).filter(|_| ticks <= self.end_ticks)?;
        Some(PackedEvent { ticks, sp: 0, code, site })
    }

    #[inline(always)]
    fn advance(&mut self) {
        let Some(&word) = self.words.split_off_first() else { return };
        self.ticks = self.ticks.wrapping_add((word >> 16).into());
    }
}

#[inline(never)]
fn replay_words(context: &mut Context, keys: &PackedKeys, words: &[u32], cursor: &mut Cursor, end_ticks: u64) {
    let mut source =
        StoredWords { words: &words[cursor.word_index..], by_op: &keys.by_op, ticks: cursor.ticks, end_ticks };
    run_fast_path(context, &mut source);
    cursor.word_index = words.len() - source.words.len();
    cursor.ticks = source.ticks;
}

impl ContextRecorder {
    /// Calls that are open at `end_ticks` stay so. Without any, the context ends.
    pub(in crate::trace) fn replay<S: BatchSource>(
        mut self,
        mut cursor: RangeCursor<S>,
        keys: &PackedKeys,
        from_ticks: u64,
        end_ticks: u64,
    ) -> Result<(), S::Error> {
        let mut locked = self.lock();
        locked.0.context.now = from_ticks.min(MAX_TIME);
        while let Some(event) = cursor.read_event()? {
            if event == RangeEvent::Exit(Outcome::Unfinished) && cursor.ticks == end_ticks {
                break;
            }
            locked.replay_event(event, &mut cursor, keys);
            cursor.consume_words(|words, cursor, end_ticks| {
                replay_words(&mut locked.0.context, keys, words, cursor, end_ticks)
            });
        }
        let has_open_calls = locked.0.context.stack.get_depth() > 0;
        drop(locked);
        if !has_open_calls {
            self.finish(cursor.ticks);
        }
        Ok(())
    }
}

impl LockedContext<'_> {
    fn replay_event<S: BatchSource>(&mut self, event: RangeEvent, cursor: &mut RangeCursor<S>, keys: &PackedKeys) {
        let ticks = cursor.ticks;
        let ContextState { context, counters, .. } = &mut *self.0;
        match event {
            RangeEvent::Enter(key_index) | RangeEvent::EnterInitial(key_index) => {
                let mut key = keys.get_key(key_index);
                if matches!(event, RangeEvent::EnterInitial(_)) {
                    key.flags = key.flags | EntryFlags::INITIAL;
                }
                context.seal_if_full();
                context.advance(ticks);
                if key.flags.has(EntryFlags::RESUMED) { context.push_resumed(key, 0, 0) } else { context.push(key, 0) }
            }
            RangeEvent::Exit(outcome) => {
                context.advance(ticks);
                let frame = *context.stack.get_top();
                let call_ticks = context.pop(outcome);
                let details = cursor.read_details();
                if !details.results.is_empty() {
                    context.encoder.batch.push(0, EncodedEvent::Payload(op::RESULTS, details.results));
                }
                if !details.counters.is_empty() {
                    let deltas: Vec<_> = decode_integers(details.counters).chain([call_ticks]).collect();
                    counters.replay_exit(context, &frame, &deltas);
                }
            }
            // In a file, a delay follows the exit that it held back, so it can be applied at once.
            RangeEvent::Delay(delay_ticks @ 1..) => {
                context.seal_if_full();
                context.schedule(ticks, SideEvent::Delay(delay_ticks));
                context.advance(ticks.saturating_add(delay_ticks));
                context.encoder.batch.skip_to(context.now);
            }
            RangeEvent::Payload(op @ (op::ARGUMENTS | op::RESULTS)) => {
                context.encoder.batch.push(0, EncodedEvent::Payload(op, cursor.get_payload()));
            }
            RangeEvent::Payload(op::MARKER) => self.add_marker(ticks, decode_marker(cursor.get_payload()).0, &[]),
            RangeEvent::Delay(_) | RangeEvent::Gap | RangeEvent::Payload(_) => {}
        }
    }
}

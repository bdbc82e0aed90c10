//! Pairs entries with exits by their stack pointers, and turns them into pushes and pops.
//!
//! Nearly every event is an entry just below the innermost frame, or that frame's exit. Any other address is located
//! among the open frames. Those that it passes were abandoned if they are near, or suspended if they may lie on another
//! stack. A wrong guess distorts the tree, but never a count of calls.

use super::call_stack::{CallFrame, is_tail_chain_full};
use super::context::{Context, MAX_STACK_BYTES};
use super::context_tree::flag;
use super::lock::lock;
use super::merge::SideEvent;
use super::suspended_stacks::{StackSwitchConfidence, SuspendedFrame, SuspendedStack};
use crate::trace::codec::op;
use crate::trace::model::{CallKey, EntryFlags, Event, EventKind, FunctionId, InitialFrame, Outcome};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

/// Frames closer than this are on one stack: even the smallest signal stack puts more between them.
pub(super) const NEAR_BYTES: u64 = 4 << 10;
/// When a call returns, frames up to this far beneath it were abandoned. Frames that hold a file path are that large.
const LARGE_FRAME_BYTES: u64 = 12 << 10;
/// No ordinary frame is larger.
const MAX_FRAME_BYTES: u64 = 1 << 20;
/// Of stacks that are nested in each other, only the innermost are searched.
const MAX_SEARCHED_STACKS: usize = 16;
/// A handler is searched for among this many of the innermost frames.
const MAX_HANDLER_DEPTH: usize = 64;
/// A region's frame lies this far below the stack pointer of its function, where no return address does. So whatever
/// abandons or suspends the function does the same to its regions.
const REGION_OFFSET_BYTES: u64 = 4;
/// This many open regions in one function have lost their ends.
const MAX_REGION_DEPTH: usize = 64;

/// Where an address falls among the open frames.
#[derive(Clone, Debug)]
struct StackPosition {
    /// The indices of the frames on its stack.
    frames: Range<usize>,
    /// The index of the first of them that is not above it.
    split: usize,
    distance: u64,
}

pub(super) struct Pairer<'a>(pub &'a mut Context);

impl Pairer<'_> {
    #[inline(never)]
    pub fn add_event(&mut self, Event { ticks, sp, kind }: Event) {
        self.0.seal_if_full();
        if let EventKind::Delay(delay_ticks) = kind {
            return self.0.schedule(ticks, SideEvent::Delay(delay_ticks));
        }
        self.0.merge_stack_changes(ticks);
        match kind {
            EventKind::Enter { function, site, flags } => {
                let flags = EntryFlags(flags.0 & (EntryFlags::TAIL | EntryFlags::SIGNAL).0);
                self.enter(ticks, sp, CallKey { function, site, flags });
            }
            EventKind::Exit => self.exit(ticks, sp),
            EventKind::Unwound => {
                self.0.advance(ticks);
                if let Some(position) = self.locate(sp) {
                    self.0.pop_until(position.split, Outcome::Unwound);
                }
            }
            EventKind::HandlerExit(stack_bytes) => {
                self.0.advance(ticks);
                match stack_bytes {
                    Some(bytes) => self.leave_signal_stack(sp.saturating_sub(bytes.get().into())..sp),
                    None => self.leave_timed_handler(sp),
                }
            }
            EventKind::Gap | EventKind::Delay(_) => {
                self.0.advance(ticks);
                self.0.add_gap();
            }
        }
    }

    /// Ends the calls on `signal_stack`, and resumes those that its first call seemed to suspend.
    fn leave_signal_stack(&mut self, signal_stack: Range<u64>) {
        let context = &mut *self.0;
        let frames = &context.stack.frames;
        let handler_frame_count = frames[1..].iter().rev().take_while(|frame| signal_stack.contains(&frame.sp)).count();
        context.pop_until(frames.len() - handler_frame_count, Outcome::Unwound);
        if !signal_stack.contains(&context.last_suspension.cause_sp) {
            return;
        }
        while let Some(outermost_sp) = context.last_suspension.outermost_sps.pop() {
            let mut suspended_stacks = lock(&context.shared.suspended_stacks);
            let interrupted = suspended_stacks.remove(context.process, outermost_sp);
            context.shared.has_suspended_stacks.store(!suspended_stacks.is_empty(), Relaxed);
            drop(suspended_stacks);
            context.resume(&interrupted.map(|stack| stack.frames).unwrap_or_default());
        }
    }

    /// Ends the handler beneath which `sp` lies, if its entry was seen.
    fn leave_timed_handler(&mut self, sp: u64) {
        let context = &mut *self.0;
        let frames = &context.stack.frames;
        let inner_count = (frames[1..].iter().rev().take(MAX_HANDLER_DEPTH))
            .take_while(|frame| frame.sp.wrapping_sub(sp) < MAX_FRAME_BYTES)
            .position(|frame| context.aggregator.get_key(frame).flags.has(EntryFlags::SIGNAL));
        if let Some(inner_count) = inner_count {
            context.pop_until(frames.len() - inner_count - 1, Outcome::Unwound);
        }
    }

    fn locate(&self, sp: u64) -> Option<StackPosition> {
        let frames = &self.0.stack.frames;
        let mut end = frames.len();
        let positions =
            self.0.stack.stack_bases.iter().rev().chain(&[1]).take(MAX_SEARCHED_STACKS).filter_map(|&base| {
                let range = base..std::mem::replace(&mut end, base);
                let split = base + frames[range.clone()].partition_point(|frame| frame.sp > sp);
                let neighbors = &frames[split.saturating_sub(1).max(base)..(split + 1).min(range.end)];
                let distance = neighbors.iter().map(|frame| frame.sp.abs_diff(sp)).min()?;
                Some(StackPosition { frames: range, split, distance })
            });
        positions.min_by_key(|position| position.distance).filter(|position| position.distance <= MAX_STACK_BYTES)
    }

    /// Leaves `frame_count` frames, because of an event at `sp`. The others end at the context's last event.
    fn truncate_stack(&mut self, frame_count: usize, sp: u64, confidence: StackSwitchConfidence) {
        let context = &mut *self.0;
        let min_distance = if confidence == StackSwitchConfidence::Likely { NEAR_BYTES } else { LARGE_FRAME_BYTES };
        let mut is_first_suspension = true;
        while context.stack.frames.len() > frame_count {
            let frames = &context.stack.frames;
            let begins_stack =
                |&index: &usize| frames[index - 1].sp.wrapping_sub(frames[index].sp) >= LARGE_FRAME_BYTES;
            let first = (frame_count + 1..frames.len()).rev().find(begins_stack).unwrap_or(frame_count);
            let distance = frames[first].sp.abs_diff(sp);
            let is_handler = context.aggregator.get_key(&frames[first]).flags.has(EntryFlags::SIGNAL);
            if distance < min_distance || is_handler || !frames[first].is_timed() {
                context.pop_until(first, Outcome::Unwound);
                continue;
            }
            let confidence = if distance > MAX_FRAME_BYTES { StackSwitchConfidence::Certain } else { confidence };
            if std::mem::take(&mut is_first_suspension) {
                context.last_suspension.cause_sp = sp;
                context.last_suspension.outermost_sps.clear();
            }
            context.last_suspension.outermost_sps.push(frames[first].sp);
            let stack = SuspendedStack { frames: context.suspend(first), thread: context.get_thread(), confidence };
            lock(&context.shared.suspended_stacks).insert(context.process, stack);
            context.shared.has_suspended_stacks.store(true, Relaxed);
        }
    }

    /// Takes the suspended frames that an event at `sp` returns to: the entry of `entry`, or else an exit.
    fn take_suspended(
        &self,
        sp: u64,
        entry: Option<CallKey>,
        position: Option<&StackPosition>,
    ) -> Option<Vec<SuspendedFrame>> {
        let Context { shared, process, aggregator, stack, .. } = &*self.0;
        if !shared.has_suspended_stacks.load(Relaxed) || position.is_some_and(|position| position.distance == 0) {
            return None;
        }
        let mut suspended_stacks = lock(&shared.suspended_stacks);
        let suspended = suspended_stacks.find_above(*process, sp)?;
        let call = entry.filter(|key| !key.flags.has(EntryFlags::TAIL));
        let frame_count = suspended.frames.partition_point(|frame| frame.sp > sp || (frame.sp == sp && call.is_none()));
        let is_match = suspended.frames[..frame_count].last().is_none_or(|innermost| {
            let Some(key) = call else { return innermost.sp == sp };
            // A call site has one caller, so where this one was seen before decides a doubtful case.
            let distance = innermost.sp.wrapping_sub(sp);
            let is_known_there =
                suspended.thread == self.0.get_thread() && aggregator.tree.find_edge(innermost.node, key).is_some();
            let is_plausible = match suspended.confidence {
                StackSwitchConfidence::Certain => true,
                StackSwitchConfidence::Likely => aggregator.tree.find_edge(stack.get_top().node, key).is_none(),
                StackSwitchConfidence::Unlikely => false,
            };
            position.is_none_or(|position| distance < position.distance)
                && if is_known_there { distance < MAX_FRAME_BYTES } else { is_plausible && distance < NEAR_BYTES }
        });
        let outermost_sp = is_match.then_some(suspended.frames[0].sp)?;
        let mut frames = suspended_stacks.remove(*process, outermost_sp)?.frames;
        shared.has_suspended_stacks.store(!suspended_stacks.is_empty(), Relaxed);
        frames.truncate(frame_count);
        (frame_count > 0).then_some(frames)
    }

    /// Pops the frames that cannot be callers of an event at `sp`, advances to `ticks`, and resumes those that are.
    #[inline(never)]
    fn resynchronize(&mut self, ticks: u64, sp: u64, entry: Option<CallKey>) {
        let position = self.locate(sp);
        let resumed = self.take_suspended(sp, entry, position.as_ref());
        if let Some(position) = position {
            let frames = &self.0.stack.frames;
            let at_or_below = &frames[position.split..position.frames.end];
            let tail_chain = &at_or_below[..at_or_below.partition_point(|frame| frame.sp == sp)];
            let continues_chain = entry.is_none_or(|key| key.flags.has(EntryFlags::TAIL))
                && position.distance == 0
                && tail_chain.iter().any(CallFrame::is_timed);
            let mut frame_count = position.split + if continues_chain { tail_chain.len() } else { 0 };
            if resumed.is_some() && position.frames.start > 1 && position.distance >= LARGE_FRAME_BYTES {
                // One fiber switched straight to another.
                frame_count = position.frames.start;
            }
            // An initial frame has no exit event, and may have run until now.
            if frames.get(frame_count).is_some_and(|frame| frame.flags & flag::INITIAL != 0) {
                self.0.advance(ticks);
            }
            let is_return = continues_chain && entry.is_none();
            let confidence = if is_return { StackSwitchConfidence::Unlikely } else { StackSwitchConfidence::Likely };
            self.truncate_stack(frame_count, sp, confidence);
        }
        self.0.advance(ticks);
        self.0.resume(&resumed.unwrap_or_default());
    }

    fn enter(&mut self, ticks: u64, sp: u64, mut key: CallKey) {
        let top = self.0.stack.get_top();
        let is_tail = key.flags.has(EntryFlags::TAIL);
        let is_callee =
            if is_tail { top.sp == sp && top.is_timed() } else { top.sp.wrapping_sub(sp).wrapping_sub(1) < NEAR_BYTES };
        let is_interrupt =
            key.flags.has(EntryFlags::SIGNAL) && self.locate(sp).is_none_or(|position| position.distance > 0);
        if is_callee || is_interrupt {
            self.0.advance(ticks)
        } else {
            self.resynchronize(ticks, sp, Some(key))
        }

        let context = &mut *self.0;
        if is_tail && (context.stack.get_depth() == 0 || context.stack.get_top().sp != sp) {
            key.flags.0 &= !EntryFlags::TAIL.0;
        }
        let is_chain_full = key.flags.has(EntryFlags::TAIL) && is_tail_chain_full(&context.stack.frames, sp);
        if is_chain_full || context.stack.is_full() {
            let caller = context.aggregator.get_key(context.stack.get_top()).function;
            context.pop(if is_chain_full { Outcome::Returned } else { Outcome::Unseen });
            // The replaced call's exit has a word now, and another when its probe runs.
            context.stack.tail_calls += u64::from(!is_chain_full);
            context.push_overflow(caller, key, sp);
        } else {
            context.push(key, sp);
        }
        context.detect_stack_switch();
        if context.stack.get_depth() == 1 {
            // The root has no address of its own. This one lets the next outermost call take the fast path.
            context.stack.frames[0].sp = sp.wrapping_add(NEAR_BYTES / 2);
        }
    }

    /// The frame at `sp` returns, and with it those that reached it by tail calls.
    fn exit(&mut self, ticks: u64, sp: u64) {
        if self.0.stack.get_top().sp == sp {
            self.0.advance(ticks)
        } else {
            self.resynchronize(ticks, sp, None)
        }
        let context = &mut *self.0;
        if context.stack.get_top().sp != sp || !context.stack.get_top().is_timed() {
            context.aggregator.losses.unmatched_exits += 1;
            // This word keeps the exit's results from being read as the previous event's.
            let delta = context.encoder.batch.advance(context.now);
            return context.encoder.batch.push_integer(op::ADVANCE, delta, 0);
        }
        loop {
            let is_tail = context.stack.get_top().flags & flag::TAIL != 0;
            context.pop(Outcome::Returned);
            if !is_tail || context.stack.get_depth() == 0 || context.stack.get_top().sp != sp {
                return;
            }
        }
    }

    pub fn add_initial_frames(&mut self, frames: &[InitialFrame], ticks: u64) {
        self.0.advance(ticks);
        for frame in frames {
            if !self.0.stack.is_full() {
                self.0.push(CallKey::new(frame.function, EntryFlags::INITIAL), frame.sp);
                self.0.detect_stack_switch();
            }
        }
    }

    /// `sp` is the stack pointer of the function that the region is in.
    #[inline]
    pub fn begin_region(&mut self, ticks: u64, sp: u64, region: FunctionId) {
        let sp = sp.wrapping_sub(REGION_OFFSET_BYTES);
        let key = CallKey::new(region, EntryFlags::NONE);
        self.0.seal_if_full();
        self.0.merge_stack_changes(ticks);
        let innermost_frames = self.0.stack.frames[1..].iter().rev().take(MAX_REGION_DEPTH);
        let enclosing_count = innermost_frames.take_while(|frame| frame.sp == sp).count();
        if (1..MAX_REGION_DEPTH).contains(&enclosing_count) && !self.0.stack.is_full() {
            self.0.advance(ticks);
            self.0.push(key, sp);
        } else {
            self.enter(ticks, sp, key);
        }
    }

    /// Regions and calls that began inside it end with it.
    #[inline]
    pub fn end_region(&mut self, ticks: u64, sp: u64, region: FunctionId) {
        let sp = sp.wrapping_sub(REGION_OFFSET_BYTES);
        let context = &mut *self.0;
        context.seal_if_full();
        context.merge_stack_changes(ticks);
        let mut innermost_frames = context.stack.frames[1..].iter().rev().take(MAX_REGION_DEPTH);
        match innermost_frames.position(|frame| context.aggregator.get_key(frame).function == region) {
            Some(inner_count) => {
                context.advance(ticks);
                context.pop_until(context.stack.frames.len() - inner_count, Outcome::Unwound);
                context.pop(Outcome::Returned);
            }
            // It began before the recording, inside another that has begun since.
            None if context.stack.get_top().sp == sp => {}
            // It may have been suspended with its fiber.
            None => self.exit(ticks, sp),
        }
    }
}

//! The open calls of a context.

use super::context_tree::flag;
use crate::trace::codec::Batch;

/// After this many tail calls in a row, each replaces the one before.
const MAX_TAIL_CHAIN: usize = 32;

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct CallFrame {
    /// 0 in a context whose events need no pairing.
    pub sp: u64,
    pub start_ticks: u64,
    /// Of the word after its entry.
    pub position: u64,
    /// The context's, up to its entry.
    pub tail_calls: u64,
    pub node: u32,
    pub edge: u32,
    pub flags: u16,
}

impl CallFrame {
    /// Whether its entry was seen.
    #[inline(always)]
    pub fn is_timed(&self) -> bool {
        self.flags & (flag::ROOT | flag::INITIAL) == 0
    }

    /// How many probes have run inside it. The exit of a tail call has a word, but no probe.
    #[inline(always)]
    pub fn count_probes(&self, position: u64, tail_calls: u64) -> u64 {
        (position - self.position).wrapping_sub(tail_calls - self.tail_calls)
    }
}

#[inline(always)]
pub(super) fn is_tail_chain_full(frames: &[CallFrame], sp: u64) -> bool {
    frames.len() > MAX_TAIL_CHAIN && frames[frames.len() - MAX_TAIL_CHAIN].sp == sp
}

pub(super) struct CallStack {
    /// The first is the root, which is never popped.
    pub frames: Vec<CallFrame>,
    /// The calls that have had a word without a probe, which nearly always are tail calls.
    pub tail_calls: u64,
    /// The indices of the frames with `STACK_BASE`. Between them, addresses decrease.
    pub stack_bases: Vec<usize>,
    /// For each frame with `RESUMED`, the ticks that it ran before.
    pub resumed_ticks: Vec<u64>,
    /// For each frame with `DELAYED`. A caller takes over its callee's when that ends.
    delay_ticks: Vec<u64>,
}

impl Default for CallStack {
    fn default() -> Self {
        Self {
            frames: vec![CallFrame { flags: flag::ROOT, ..CallFrame::default() }],
            tail_calls: 0,
            stack_bases: Vec::new(),
            resumed_ticks: Vec::new(),
            delay_ticks: Vec::new(),
        }
    }
}

impl CallStack {
    #[inline(always)]
    pub fn get_top(&self) -> &CallFrame {
        &self.frames[self.frames.len() - 1]
    }

    /// Without the root.
    pub fn get_depth(&self) -> usize {
        self.frames.len() - 1
    }

    pub fn is_full(&self) -> bool {
        self.frames.len() > Batch::MAX_STACK_DEPTH
    }

    /// The innermost frame, and the ticks for which the tracer delayed it.
    #[inline]
    pub fn pop(&mut self) -> Option<(CallFrame, u64)> {
        let frame = self.frames.pop_if(|frame| frame.flags & flag::ROOT == 0)?;
        if frame.flags & flag::STACK_BASE != 0 {
            self.stack_bases.pop();
        }
        let delay_ticks = self.delay_ticks.pop_if(|_| frame.flags & flag::DELAYED != 0);
        delay_ticks.inspect(|&ticks| self.add_delay(ticks));
        Some((frame, delay_ticks.unwrap_or(0)))
    }

    pub fn add_delay(&mut self, ticks: u64) {
        let Some(top) = self.frames[1..].last_mut() else { return };
        let earlier_ticks = self.delay_ticks.pop_if(|_| top.flags & flag::DELAYED != 0);
        self.delay_ticks.push(ticks + earlier_ticks.unwrap_or(0));
        top.flags |= flag::DELAYED;
    }

    pub fn mark_gap(&mut self) {
        // The frames outside one that has the flag got it at the same gap.
        for frame in self.frames.iter_mut().rev().take_while(|frame| frame.flags & flag::GAP == 0) {
            frame.flags |= flag::GAP;
        }
    }
}

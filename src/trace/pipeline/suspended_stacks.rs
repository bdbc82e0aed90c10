//! Frames that a thread left on another stack, kept until an event has their addresses again.

use crate::trace::model::{CallKey, ProcessId, ThreadId};
use std::collections::BTreeMap;

/// Past this many frames, some are evicted, and their calls end where they were suspended.
const MAX_FRAMES: usize = 1 << 18;

#[derive(Clone, Copy, Debug)]
pub(super) struct SuspendedFrame {
    pub sp: u64,
    pub key: CallKey,
    /// How long it has run.
    pub ticks: u64,
    /// In the tree of the thread that suspended it.
    pub node: u32,
}

/// That frames were suspended, and not abandoned by a jump on the same stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum StackSwitchConfidence {
    /// They are far from the stack that the thread continued on.
    Certain,
    /// A call began well above them, as a signal handler on an alternate stack does.
    Likely,
    /// A call returned well above them, as one with a large frame does after a catch.
    Unlikely,
}

#[derive(Debug)]
pub(super) struct SuspendedStack {
    /// Adjacent frames, the outermost first. Never empty.
    pub frames: Vec<SuspendedFrame>,
    pub thread: ThreadId,
    pub confidence: StackSwitchConfidence,
}

/// The stacks that one event made a context suspend.
#[derive(Debug, Default)]
pub(super) struct Suspension {
    pub cause_sp: u64,
    /// Their keys in [`SuspendedStacks`], the innermost stack's first.
    pub outermost_sps: Vec<u64>,
}

/// By the address of their outermost frame. Fibers move between threads, so all contexts share these.
#[derive(Debug, Default)]
pub(super) struct SuspendedStacks {
    stacks: BTreeMap<(ProcessId, u64), SuspendedStack>,
    frame_count: usize,
}

impl SuspendedStacks {
    pub fn is_empty(&self) -> bool {
        self.stacks.is_empty()
    }

    pub fn insert(&mut self, process: ProcessId, stack: SuspendedStack) {
        let (high, low) = (stack.frames[0].sp, stack.frames[stack.frames.len() - 1].sp);
        while let Some((&(_, overwritten), _)) = self.stacks.range((process, low.min(high))..=(process, high)).next() {
            self.remove(process, overwritten);
        }
        self.frame_count += stack.frames.len();
        while self.frame_count > MAX_FRAMES
            && let Some((_, evicted)) = self.stacks.pop_first()
        {
            self.frame_count -= evicted.frames.len();
        }
        self.stacks.insert((process, high), stack);
    }

    /// The nearest stack that begins at or above `sp`.
    pub fn find_above(&self, process: ProcessId, sp: u64) -> Option<&SuspendedStack> {
        self.stacks.range((process, sp)..=(process, u64::MAX)).next().map(|(_, stack)| stack)
    }

    pub fn remove(&mut self, process: ProcessId, outermost_sp: u64) -> Option<SuspendedStack> {
        self.stacks.remove(&(process, outermost_sp)).inspect(|stack| self.frame_count -= stack.frames.len())
    }
}

//! Finds the signal frames on a thread's stacks.

use super::maps::{self, Mapping};
use super::memory::Memory;
use crate::address::{PAGE_BYTES, TargetAddr};
use crate::arch::signal_frames::{self, SignalFrame};

/// How far above a thread's stack pointer a handler's frame is looked for.
const SEARCH_BYTES: u64 = 128 * 1024;
const MAX_NESTED_STACKS: usize = 8;

/// The innermost part of a stack.
pub(super) struct StackTop {
    stack_pointer: TargetAddr,
    /// From the start of the page that holds `stack_pointer`.
    pub pages: Vec<u8>,
}

impl StackTop {
    /// `mappings` may be a little out of date: they only limit the length.
    pub fn read(stack_pointer: TargetAddr, memory: &Memory, mappings: &[Mapping]) -> Self {
        let (start, max_end) = (stack_pointer.align_down(PAGE_BYTES), stack_pointer + SEARCH_BYTES);
        let end = maps::find_containing(mappings, start).map_or(max_end, |stack| max_end.min(stack.range.end));
        Self { stack_pointer, pages: memory.read_up_to(start, (end - start) as usize) }
    }

    /// The bytes from the stack pointer up, with their address.
    pub fn get_used_bytes(&self) -> (TargetAddr, &[u8]) {
        let start = self.stack_pointer.align_down(16);
        (start, self.pages.get((start - start.align_down(PAGE_BYTES)) as usize..).unwrap_or_default())
    }

    pub fn is_whole_stack(&self) -> bool {
        (self.get_used_bytes().1.len() as u64) < SEARCH_BYTES
    }

    /// The signal frames here, and on the stacks of the code that their handlers have interrupted.
    pub fn find_signal_frames(&self, memory: &Memory, mappings: &[Mapping]) -> Vec<SignalFrame> {
        let mut frames = Vec::new();
        let mut next = self.scan(&mut frames);
        for _ in 1..MAX_NESTED_STACKS {
            next = next.and_then(|stack_pointer| Self::read(stack_pointer, memory, mappings).scan(&mut frames));
        }
        frames
    }

    /// Adds the signal frames to `found`. Returns the interrupted stack pointer of the outermost frame, if that is on
    /// another stack.
    fn scan(&self, found: &mut Vec<SignalFrame>) -> Option<TargetAddr> {
        let (start, bytes) = self.get_used_bytes();
        let mut interrupted_stack = None;
        for frame in signal_frames::scan(bytes, start) {
            // The interrupted code's stack must be searched too, even if it lies just above this one.
            interrupted_stack = Some(frame.sp).filter(|&sp| sp - start >= bytes.len() as u64 / 2);
            found.push(frame);
        }
        interrupted_stack
    }
}

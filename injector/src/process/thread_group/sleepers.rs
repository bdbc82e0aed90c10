//! The threads that are left asleep, indexed so that nothing that a stop needs takes time for each of them.

use crate::address::TargetAddr;
use crate::arch::safepoint::WakePaths;
use crate::process::Pid;
use crate::process::maps::Mapping;
use crate::process::memory::Memory;
use crate::process::signal_frames::StackTop;
use crate::process::status::BlockedState;
use attach_agent::abi::private::SafepointState;
use rustc_hash::{FxHashMap, FxHashSet};
use std::ops::Range;

/// The number of stack bytes that are copied. Outer frames rarely change before they are read.
const COPIED_STACK_BYTES: usize = 16 * 1024;

/// A thread that is left asleep in a system call.
pub struct Sleeper {
    pub id: Pid,
    pub state: BlockedState,
    /// The top of its stack, from the start of the page that holds its stack pointer.
    pub stack: Vec<u8>,
    /// `None` if nothing holds it when it wakes.
    paths: Option<WakePaths>,
    /// Where its signal frames keep their program counters.
    signal_pc_slots: Vec<TargetAddr>,
    /// Whether it may be inside a timed call.
    may_have_stub: bool,
}

impl Sleeper {
    /// `stubs` is the range of the agent's return stubs, if they are of interest.
    pub(super) fn read(
        id: Pid,
        state: BlockedState,
        paths: Option<WakePaths>,
        stubs: Option<Range<TargetAddr>>,
        memory: &Memory,
        mappings: &[Mapping],
    ) -> Self {
        let top = StackTop::read(state.sp, memory, mappings);
        let signal_pc_slots =
            Vec::from_iter(top.find_signal_frames(memory, mappings).iter().map(|frame| frame.pc_slot));
        let mut words = top.get_used_bytes().1.as_chunks().0.iter().map(|&word| TargetAddr(u64::from_le_bytes(word)));
        let may_have_stub = stubs.is_some_and(|stubs| {
            !top.is_whole_stack() || !signal_pc_slots.is_empty() || words.any(|word| stubs.contains(&word))
        });
        let mut stack = top.pages;
        stack.truncate(COPIED_STACK_BYTES);
        stack.shrink_to_fit();
        Self { id, state, stack, paths, signal_pc_slots, may_have_stub }
    }

    /// A patch may not begin on the way to a safepoint either, since its trampoline could bypass that.
    fn list_resume_addresses(&self) -> impl Iterator<Item = TargetAddr> {
        let instructions = self.paths.iter().flat_map(|paths| &paths.instructions);
        instructions.flat_map(|&address| [address, address + 1]).chain([self.state.pc])
    }
}

#[derive(Default)]
pub struct Sleepers {
    by_id: FxHashMap<Pid, Sleeper>,
    /// By the index of the safepoint counter that they increment when they wake. Some may have been removed.
    by_counter: FxHashMap<usize, Vec<Pid>>,
    unguarded: FxHashSet<Pid>,
    /// With the number of threads that may resume there.
    resume_addresses: FxHashMap<TargetAddr, usize>,
    with_signal_frames: FxHashSet<Pid>,
    /// Only guarded threads.
    with_stubs: FxHashSet<Pid>,
}

impl Sleepers {
    pub(super) fn insert(&mut self, sleeper: Sleeper) {
        let id = sleeper.id;
        self.remove(id);
        for (_, sp) in sleeper.paths.iter().flat_map(|paths| &paths.ends) {
            self.by_counter.entry(SafepointState::get_counter_index(sp.0)).or_default().push(id);
        }
        self.unguarded.extend(sleeper.paths.is_none().then_some(id));
        self.with_stubs.extend((sleeper.may_have_stub && sleeper.paths.is_some()).then_some(id));
        sleeper.list_resume_addresses().for_each(|address| *self.resume_addresses.entry(address).or_default() += 1);
        self.with_signal_frames.extend((!sleeper.signal_pc_slots.is_empty()).then_some(id));
        self.by_id.insert(id, sleeper);
    }

    /// Returns whether it was present.
    pub(super) fn remove(&mut self, id: Pid) -> bool {
        let Some(sleeper) = self.by_id.remove(&id) else { return false };
        self.unguarded.remove(&id);
        self.with_signal_frames.remove(&id);
        self.with_stubs.remove(&id);
        sleeper.list_resume_addresses().for_each(|address| *self.resume_addresses.entry(address).or_default() -= 1);
        true
    }

    /// Removes and returns the threads that may have incremented one of `counters`.
    pub(super) fn remove_woken(&mut self, counters: Vec<usize>) -> Vec<Pid> {
        let mut woken = Vec::from_iter(counters.iter().filter_map(|index| self.by_counter.remove(index)).flatten());
        woken.retain(|&id| self.remove(id));
        woken
    }

    /// Those may have woken, or exited, at any time.
    pub(super) fn remove_unguarded(&mut self) {
        std::mem::take(&mut self.unguarded).into_iter().for_each(|id| _ = self.remove(id));
    }

    pub(super) fn contains(&self, id: Pid) -> bool {
        self.by_id.contains_key(&id)
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = &Sleeper> {
        self.by_id.values()
    }

    pub fn into_values(self) -> impl Iterator<Item = Sleeper> {
        self.by_id.into_values()
    }

    /// The threads that may be inside a timed call, and that a safepoint holds if they wake.
    pub fn list_with_stubs(&self) -> impl Iterator<Item = &Sleeper> {
        self.with_stubs.iter().map(|id| &self.by_id[id])
    }

    /// A thread that nothing holds if it wakes.
    pub fn find_unguarded(&self) -> Option<Pid> {
        self.unguarded.iter().next().copied()
    }

    /// The instructions that the threads may run before they reach a safepoint.
    pub(in crate::process) fn list_resume_addresses(&self) -> impl Iterator<Item = TargetAddr> {
        self.resume_addresses.iter().filter(|&(_, &count)| count > 0).map(|(&address, _)| address)
    }

    pub(in crate::process) fn list_signal_pc_slots(&self) -> impl Iterator<Item = TargetAddr> {
        self.with_signal_frames.iter().flat_map(|id| &self.by_id[id].signal_pc_slots).copied()
    }
}

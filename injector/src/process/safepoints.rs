//! Temporary patches that hold a sleeping thread if it wakes while we change code, so that it need not be interrupted.
//!
//! Each leads through a *slot*, a small trampoline that also records the patch. Slots are permanent, since a thread may
//! be inside one, and any server can find in them the safepoints that a dead one has left.

use super::maps::{self, Mapping};
use super::memory::Memory;
use super::{Pid, partial_io};
use crate::address::{PAGE_BYTES, TargetAddr};
use crate::arch;
use crate::arch::safepoint::{
    self, CACHE_LINE_BYTES, LOOKAHEAD_BYTES, PATCH_BYTES, SLOT_BYTES, SafepointPatch, SearchContext, Site, SiteBytes,
    WakePaths,
};
use attach_agent::abi::private::SafepointState;
use rustc_hash::FxHashMap;
use std::io;
use std::mem::offset_of;
use std::ops::Range;

/// About a third of a second. Threads wait for at most this long after the server has died or been stopped.
const LEASE_CYCLES: u64 = 1 << 30;

/// Where the parts of the safepoints are in a process.
#[derive(Clone, Debug)]
pub struct SafepointLayout {
    /// The agent's [`SafepointState`].
    pub state: TargetAddr,
    /// The code in which threads wait.
    pub wait_code: Range<TargetAddr>,
    /// The return stubs, which cannot have safepoints: their unwind rules read their instructions.
    pub stubs: Range<TargetAddr>,
    pub tables: Vec<SlotTable>,
    /// Private copies that have replaced the code of files, which count as such code.
    pub moved_code: Vec<Range<TargetAddr>>,
}

/// The slots of one arena.
#[derive(Clone, Copy, Debug)]
pub struct SlotTable {
    pub start: TargetAddr,
    /// The word that holds the address of the agent's `attach_safepoint`.
    pub agent_entry: TargetAddr,
}

impl SlotTable {
    pub const BYTES: u64 = 128 * SLOT_BYTES as u64;
}

struct Slot {
    address: TargetAddr,
    agent_entry: TargetAddr,
    bytes: [u8; SLOT_BYTES],
    is_written: bool,
}

struct Safepoint {
    slot_index: usize,
    patch: SafepointPatch,
    is_installed: bool,
}

/// The safepoints of one series of stops.
pub struct Safepoints<'a> {
    layout: SafepointLayout,
    memory: &'a Memory,
    /// The bytes that the series will change, sorted by their end.
    reserved: Vec<Range<TargetAddr>>,
    slots: Vec<Slot>,
    /// By site.
    safepoints: FxHashMap<TargetAddr, Safepoint>,
    /// The patches that a dead server or a forking parent has left.
    leftovers: Vec<SafepointPatch>,
    /// Without the safepoints' patches.
    code_pages: FxHashMap<TargetAddr, Vec<u8>>,
    counters: Vec<u8>,
    /// The later deadline and its index, while the safepoints are closed.
    lease: Option<(u64, u64)>,
}

impl<'a> Safepoints<'a> {
    pub fn new(layout: SafepointLayout, memory: &'a Memory, mut reserved: Vec<Range<TargetAddr>>) -> io::Result<Self> {
        reserved.sort_by_key(|range| range.end);
        let mut slots = Vec::new();
        for &SlotTable { start, agent_entry } in &layout.tables {
            let table = memory.read(start, SlotTable::BYTES as usize)?;
            slots.extend(table.as_chunks().0.iter().enumerate().map(|(index, &bytes)| Slot {
                address: start + (index * SLOT_BYTES) as u64,
                agent_entry,
                bytes,
                is_written: true,
            }));
        }
        let leftovers = list_present_patches(&slots, memory);
        if memory.read_u64(layout.state + offset_of!(SafepointState, is_clock_disabled) as u64)? != 0 {
            slots.clear();
        }
        let (safepoints, code_pages, counters) = Default::default();
        Ok(Self { layout, memory, reserved, slots, safepoints, leftovers, code_pages, counters, lease: None })
    }

    pub fn has_leftovers(&self) -> bool {
        !self.leftovers.is_empty()
    }

    /// An address in code that nothing else changes.
    pub(super) fn get_own_code_address(&self) -> TargetAddr {
        self.layout.wait_code.start
    }

    pub(super) fn get_stub_range(&self) -> Range<TargetAddr> {
        self.layout.stubs.clone()
    }

    pub(super) fn is_waiting_at(&self, pc: TargetAddr) -> bool {
        self.layout.wait_code.contains(&pc)
    }

    /// Plans the safepoints for a thread that sleeps at `pc` and `sp`. [`Self::install_planned`] writes them.
    pub(super) fn plan(&mut self, pc: TargetAddr, sp: TargetAddr, mappings: &[Mapping]) -> Option<WakePaths> {
        // The code that completes a transfer is never patched, and always returns to the program's own call.
        let (pc, sp) = partial_io::find_interrupted_call(self.memory, pc, sp).unwrap_or((pc, sp));
        let mut search = Search { safepoints: self, mappings, new_sites: Vec::new() };
        let paths = safepoint::find_wake_paths(pc, sp, &mut search);
        if paths.is_none() {
            for site in search.new_sites {
                self.safepoints.remove(&site);
            }
        }
        paths
    }

    pub(super) fn is_installed(&self, site: TargetAddr) -> bool {
        self.safepoints.get(&site).is_some_and(|safepoint| safepoint.is_installed)
    }

    /// `tracee` is any thread that we have seized.
    pub(super) fn install_planned(&mut self, tracee: Pid) -> io::Result<()> {
        remove_patches(&self.leftovers, self.memory, tracee)?;
        self.leftovers.clear();
        for safepoint in self.safepoints.values_mut().filter(|safepoint| !safepoint.is_installed) {
            let slot = &mut self.slots[safepoint.slot_index];
            if !std::mem::replace(&mut slot.is_written, true) {
                self.memory.write_code(tracee, slot.address, &slot.bytes)?;
            }
            let SafepointPatch { site, original, replacement } = safepoint.patch;
            if !replace_bytes(self.memory, tracee, site, original, replacement)? {
                return Err(io::Error::other(format!("the code at {site} has changed while it was being patched")));
            }
            safepoint.is_installed = true;
        }
        Ok(())
    }

    pub(super) fn remove_all(&mut self, tracee: Pid) -> io::Result<()> {
        remove_patches(&self.list_installed().collect::<Vec<_>>(), self.memory, tracee)?;
        self.safepoints.clear();
        self.leftovers.clear();
        Ok(())
    }

    fn list_installed(&self) -> impl Iterator<Item = SafepointPatch> {
        let installed = self.safepoints.values().filter(|safepoint| safepoint.is_installed);
        installed.map(|safepoint| safepoint.patch).chain(self.leftovers.iter().copied())
    }

    /// The indices of the counters that threads have incremented since the last call. This also forgets the code, which
    /// may have been patched meanwhile.
    pub(super) fn take_changed_counters(&mut self) -> io::Result<Vec<usize>> {
        self.code_pages.clear();
        let address = self.layout.state + offset_of!(SafepointState, counters) as u64;
        let counters = self.memory.read(address, SafepointState::COUNTER_COUNT * size_of::<u32>())?;
        let previous = std::mem::replace(&mut self.counters, counters);
        let pairs = previous.as_chunks::<4>().0.iter().zip(self.counters.as_chunks::<4>().0);
        Ok(pairs.enumerate().filter(|(_, (old, new))| old != new).map(|(index, _)| index).collect())
    }

    /// Makes threads wait, or wait longer. Returns false if the last lease has expired, so that some may have gone on.
    pub(super) fn close(&mut self) -> io::Result<bool> {
        let index = self.lease.map_or(0, |(_, index)| 1 - index);
        let deadline = arch::read_cycle_counter() + LEASE_CYCLES;
        self.memory.write_u64(self.get_deadlines_address() + 8 * index, deadline)?;
        let previous = self.lease.replace((deadline, index));
        // The margin covers the skew between the CPUs' counters.
        Ok(previous.is_none_or(|(previous, _)| arch::read_cycle_counter() + LEASE_CYCLES / 2 < previous))
    }

    pub(super) fn open(&mut self) {
        if self.lease.take().is_some() {
            // This fails only if the process has exited.
            let _ = self.memory.write(self.get_deadlines_address(), &[0; 16]);
        }
    }

    fn get_deadlines_address(&self) -> TargetAddr {
        self.layout.state + offset_of!(SafepointState, deadlines) as u64
    }

    fn get_code_page(&mut self, start: TargetAddr) -> &[u8] {
        if !self.code_pages.contains_key(&start) {
            let mut page = self.memory.read_up_to(start, PAGE_BYTES as usize + LOOKAHEAD_BYTES);
            for patch in self.list_installed() {
                if let Some(bytes) = page.get_mut((patch.site - start) as usize..).and_then(<[u8]>::first_chunk_mut) {
                    *bytes = patch.original;
                }
            }
            self.code_pages.insert(start, page);
        }
        &self.code_pages[&start]
    }

    /// Whether the series will change a byte in `range`.
    pub(super) fn is_reserved(&self, range: &Range<TargetAddr>) -> bool {
        let index = self.reserved.partition_point(|reserved| reserved.end <= range.start);
        self.reserved.get(index).is_some_and(|reserved| reserved.start < range.end)
    }

    /// Reuses the slot of an earlier safepoint at `site`, or takes a free one within reach.
    fn allocate_slot(&mut self, site: &Site) -> Option<Safepoint> {
        let start = site.get_range().start;
        let mut candidates = Vec::from_iter(0..self.slots.len());
        let get_site = |index: usize| self.slots[index].bytes.first_chunk().map(|word| u64::from_le_bytes(*word));
        candidates.retain(|&index| [Some(start.0), Some(0)].contains(&get_site(index)));
        candidates.sort_by_key(|&index| get_site(index) == Some(0));
        candidates.into_iter().find_map(|slot_index| {
            let slot = &mut self.slots[slot_index];
            let bytes = site.encode_slot(slot.address, slot.agent_entry)?;
            let patch = SafepointPatch::from_slot(&bytes, slot.address)?;
            if slot.bytes == [0; SLOT_BYTES] {
                (slot.bytes, slot.is_written) = (bytes, false);
            }
            (slot.bytes == bytes).then_some(Safepoint { slot_index, patch, is_installed: false })
        })
    }
}

fn list_present_patches(slots: &[Slot], memory: &Memory) -> Vec<SafepointPatch> {
    let patches = slots.iter().filter_map(|slot| SafepointPatch::from_slot(&slot.bytes, slot.address));
    patches.filter(|patch| memory.read_up_to(patch.site, PATCH_BYTES) == patch.replacement).collect()
}

fn remove_patches(patches: &[SafepointPatch], memory: &Memory, tracee: Pid) -> io::Result<()> {
    patches
        .iter()
        .try_for_each(|patch| replace_bytes(memory, tracee, patch.site, patch.replacement, patch.original).map(drop))
}

/// Writes a whole word, which the kernel copies with one store. Returns false if the site does not hold `expected`.
fn replace_bytes(
    memory: &Memory,
    tracee: Pid,
    site: TargetAddr,
    expected: SiteBytes,
    new: SiteBytes,
) -> io::Result<bool> {
    let mut word = [0; size_of::<u64>()];
    let start = site.min(site.align_down(CACHE_LINE_BYTES) + CACHE_LINE_BYTES - word.len() as u64);
    let is_mapped = memory.read_into(start, &mut word).is_ok();
    let site_bytes = &mut word[(site - start) as usize..][..PATCH_BYTES];
    if !is_mapped || *site_bytes != expected {
        return Ok(false);
    }
    site_bytes.copy_from_slice(&new);
    memory.write_code(tracee, start, &word).map(|()| true)
}

struct Search<'a, 'b> {
    safepoints: &'b mut Safepoints<'a>,
    mappings: &'b [Mapping],
    new_sites: Vec<TargetAddr>,
}

impl SearchContext for Search<'_, '_> {
    fn read_code(&mut self, address: TargetAddr) -> Option<[u8; LOOKAHEAD_BYTES]> {
        let start = address.align_down(PAGE_BYTES);
        let available = self.safepoints.get_code_page(start).get((address - start) as usize..)?;
        available.first_chunk().copied()
    }

    fn read_stack_word(&mut self, address: TargetAddr) -> Option<u64> {
        self.safepoints.memory.read_u64(address).ok()
    }

    fn accept_site(&mut self, site: &Site) -> bool {
        let range = site.get_range();
        if self.safepoints.safepoints.contains_key(&range.start) {
            return true;
        }
        // The program may rewrite other code, and other processes may share it.
        let is_file_code = maps::find_containing(self.mappings, range.start)
            .is_some_and(|mapping| mapping.inode != 0 && mapping.executable && !mapping.writable && !mapping.shared)
            || self.safepoints.layout.moved_code.iter().any(|code| code.contains(&range.start));
        if !is_file_code || self.safepoints.layout.stubs.contains(&range.start) || self.safepoints.is_reserved(&range) {
            return false;
        }
        let Some(safepoint) = self.safepoints.allocate_slot(site) else { return false };
        self.safepoints.safepoints.insert(range.start, safepoint);
        self.new_sites.push(range.start);
        true
    }
}

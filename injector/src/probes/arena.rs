//! Executable memory in the target, within reach of a module's 32-bit displacements.
//!
//! It is never writable for the target, and never unmapped or overwritten: a thread may be in it at any time.

use crate::address::{PAGE_BYTES, TargetAddr};
use crate::arch::trampoline::AgentEntry;
use crate::inject::{Agent, InjectError, RemoteThread, field};
use crate::process::maps::{self, Mapping};
use crate::process::safepoints::{SafepointLayout, SlotTable};
use crate::process::{Pid, find_proc_directory};
use attach_agent::abi::private::LocalStorage;
use attach_agent::abi::shared::MAX_SITES;
use attach_agent::abi::x86_64::STUB_BYTES;
use nix::errno::Errno;
use serde::{Deserialize, Serialize};
use std::fs;
use std::ops::Range;
use std::path::Path;

const MAX_DISTANCE: u64 = (1 << 31) - PAGE_BYTES;
const MIN_ARENA_BYTES: u64 = 256 * 1024;
/// No arena is mapped below this address, so that accesses through null pointers still fault.
const MIN_ADDRESS: TargetAddr = TargetAddr(1 << 20);
const ENTRY_COUNT: usize = 8;
const ENTRY_TABLE_BYTES: u64 = ENTRY_COUNT as u64 * AgentEntry::BYTES;
/// An arena begins with the entry table and the slots of safepoints.
const HEADER_BYTES: u64 = ENTRY_TABLE_BYTES + SlotTable::BYTES;
const MAX_ATTEMPTS: usize = 8;
/// The minimum space that the kernel leaves for the main stack, whatever its limit.
const MIN_STACK_BYTES: u64 = 128 << 20;
/// The size that is assumed for an unlimited stack.
const MAX_STACK_BYTES: u64 = 1 << 40;
/// The default of the kernel's `stack_guard_gap`.
const STACK_GUARD_BYTES: u64 = 256 * PAGE_BYTES;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Arena {
    pub range: Range<TargetAddr>,
    next: TargetAddr,
}

impl Arena {
    /// A cache line, which most trampolines fit in.
    pub const ALIGNMENT: u64 = 64;

    /// Maps at least `bytes`, and `preferred_bytes` if possible, within reach of `near`. With `None`, any address is
    /// valid.
    pub fn map(
        thread: &mut RemoteThread,
        agent: &Agent,
        near: Option<&Range<TargetAddr>>,
        bytes: u64,
        preferred_bytes: u64,
    ) -> Result<Option<Self>, InjectError> {
        let round_size = |bytes: u64| (bytes + HEADER_BYTES).max(MIN_ARENA_BYTES).next_multiple_of(PAGE_BYTES);
        for _ in 0..MAX_ATTEMPTS {
            let mappings = maps::read(thread.target.pid)?;
            let find_near = |module, bytes| {
                find_free_range(&mappings, module, bytes)
                    .or_else(|| find_range_below_stack(&mappings, module, bytes, read_stack_limit(thread.target.pid)?))
            };
            let find_address =
                |bytes| Some((near.map_or(Some(TargetAddr(0)), |module| find_near(module, bytes))?, bytes));
            let Some((address, bytes)) =
                find_address(round_size(preferred_bytes)).or_else(|| find_address(round_size(bytes)))
            else {
                return Ok(None);
            };
            let flags = if near.is_some() { libc::MAP_FIXED_NOREPLACE } else { 0 };
            match thread.map_anonymous(address, bytes, libc::PROT_READ | libc::PROT_EXEC, flags) {
                Ok(start) if start == address || near.is_none() => {
                    thread.target.memory.write_code(
                        thread.id(),
                        start,
                        &list_agent_entries(agent).map(AgentEntry::encode).concat(),
                    )?;
                    return Ok(Some(Self { range: start..start + bytes, next: start + HEADER_BYTES }));
                }
                // Another thread has mapped the range meanwhile. Old kernels then choose another address.
                Ok(other_address) => thread.unmap(other_address, bytes)?,
                Err(InjectError::SystemCall { errno: Errno::EEXIST, .. }) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(None)
    }

    pub fn get_links_range(&self) -> Range<TargetAddr> {
        self.range.start..self.range.start + ENTRY_TABLE_BYTES
    }

    pub fn reaches(&self, module: &Range<TargetAddr>) -> bool {
        self.range.end.max(module.end) - self.range.start.min(module.start) <= MAX_DISTANCE
    }

    pub fn free_bytes(&self) -> u64 {
        self.range.end - self.next
    }

    /// The arena must have `bytes + ALIGNMENT` free.
    pub fn take(&mut self, bytes: u64) -> TargetAddr {
        let start = self.next.align_up(bytes.next_power_of_two().min(Self::ALIGNMENT));
        self.next = start + bytes;
        assert!(self.next <= self.range.end, "the space was reserved");
        start
    }
}

pub fn get_safepoint_layout(agent: &Agent, arenas: &[Arena], moved_code: Vec<Range<TargetAddr>>) -> SafepointLayout {
    let get_table = |arena: &Arena| SlotTable {
        start: arena.range.start + ENTRY_TABLE_BYTES,
        agent_entry: arena.range.start + AgentEntry::BYTES * AgentEntry::Safepoint as u64,
    };
    let stubs = agent.get_symbol_address("attach_stubs");
    SafepointLayout {
        stubs: stubs..stubs + STUB_BYTES * MAX_SITES as u64,
        state: agent.get_field_address(field!(run.safepoints)),
        wait_code: agent.get_symbol_address("attach_safepoint")..agent.get_symbol_address("attach_safepoint_end"),
        moved_code,
        tables: arenas.iter().map(get_table).collect(),
    }
}

/// In the order of [`AgentEntry`].
fn list_agent_entries(agent: &Agent) -> [TargetAddr; ENTRY_COUNT] {
    let [enter, enter_leaf, count] = match agent.storage {
        LocalStorage::InitialExec => ["attach_enter_tls", "attach_enter_leaf_tls", "attach_count_tls"],
        LocalStorage::Keyed => ["attach_enter_keyed", "attach_enter_leaf_keyed", "attach_count_keyed"],
    };
    let symbols = [
        enter,
        enter_leaf,
        count,
        "attach_hook",
        "attach_fault_handler",
        "attach_marker",
        "attach_run_initializers",
        "attach_safepoint",
    ];
    symbols.map(|symbol| agent.get_symbol_address(symbol))
}

/// The top of a gap: the nearest below `module` if there is one, or else the highest in reach, which leaves the most
/// space for the heap. The gap that the main stack grows into is excluded.
fn find_free_range(mappings: &[Mapping], module: &Range<TargetAddr>, bytes: u64) -> Option<TargetAddr> {
    let reach = TargetAddr(module.end.0.saturating_sub(MAX_DISTANCE)).max(MIN_ADDRESS)
        ..(module.start + MAX_DISTANCE).align_down(PAGE_BYTES);
    let floors = std::iter::once(MIN_ADDRESS).chain(mappings.iter().map(|mapping| mapping.range.end));
    let gaps = floors.zip(mappings).filter(|(_, above)| above.path != Path::new("[stack]"));
    let addresses = gaps.filter_map(|(floor, above)| {
        let start = TargetAddr(above.range.start.min(reach.end).0.checked_sub(bytes)?);
        let is_inside_module = start < module.end && module.start < start + bytes;
        (start >= floor.max(reach.start) && !is_inside_module).then_some(start)
    });
    addresses.max_by_key(|&start| (start < module.start, start))
}

/// The bottom of the gap beneath the main stack, if the stack can still grow to `stack_limit`. This is the only free
/// range near the libraries once a program has mapped 2 GiB after them, as .NET and the JVM do.
fn find_range_below_stack(
    mappings: &[Mapping],
    module: &Range<TargetAddr>,
    bytes: u64,
    stack_limit: u64,
) -> Option<TargetAddr> {
    let [below, stack] = mappings.array_windows().find(|[_, above]| above.path == Path::new("[stack]"))?;
    let start = below.range.end;
    let end = below.range.end + bytes;
    let stack_bytes = stack_limit.clamp(MIN_STACK_BYTES, MAX_STACK_BYTES).max(stack.range.end - stack.range.start);
    let is_free = end + stack_bytes + STACK_GUARD_BYTES <= stack.range.end;
    (is_free && start >= module.end && end - module.start <= MAX_DISTANCE).then_some(start)
}

/// The soft limit. Unlike `prlimit`, this file needs no permission.
fn read_stack_limit(pid: Pid) -> Option<u64> {
    let limits = fs::read_to_string(find_proc_directory(pid).ok()?.join("limits")).ok()?;
    match limits.lines().find_map(|line| line.strip_prefix("Max stack size"))?.split_whitespace().next()? {
        "unlimited" => Some(u64::MAX),
        bytes => bytes.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_mappings(ranges: &[(u64, u64, &str)]) -> Vec<Mapping> {
        let mapping = |&(start, end, path): &(u64, u64, &str)| Mapping {
            range: TargetAddr(start)..TargetAddr(end),
            readable: true,
            writable: false,
            executable: false,
            shared: false,
            file_offset: 0,
            device: 0,
            inode: 0,
            path: path.into(),
        };
        ranges.iter().map(mapping).collect()
    }

    #[test]
    fn arena_avoids_low_addresses_the_heap_and_the_stack() {
        let library = 0x7fff_0000_0000;
        let stack = 0x7fff_4000_0000;
        let all = create_mappings(&[
            (0x40_0000, 0x50_0000, "/program"),
            (0x90_0000, 0xa0_0000, "[heap]"),
            (library, library + 0x1000, "/library"),
            (stack, stack + 0x1000, "[stack]"),
        ]);
        assert_eq!(find_free_range(&all, &all[0].range, 0x10_0000), Some(TargetAddr(0x30_0000)));
        assert_eq!(find_free_range(&all, &all[0].range, 0x40_0000), Some(TargetAddr(MAX_DISTANCE)));
        assert_eq!(find_free_range(&all, &all[2].range, 0x1000), Some(TargetAddr(library - 0x1000)));
        let crowded = create_mappings(&[
            (0x1000, library, ""),
            (library, library + 0x1000, "/library"),
            (stack, stack + 0x1000, "[stack]"),
        ]);
        assert_eq!(find_free_range(&crowded, &crowded[1].range, 0x1000), None);
        let find_with_limit = |limit| find_range_below_stack(&crowded, &crowded[1].range, 0x1000, limit);
        assert_eq!(find_with_limit(8 << 20), Some(TargetAddr(library + 0x1000)));
        assert_eq!([1 << 30, u64::MAX].map(find_with_limit), [None; 2]);
    }
}

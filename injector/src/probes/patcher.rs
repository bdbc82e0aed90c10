//! Writing and removing patches, in stops of a few milliseconds.

use super::journal::JournalRecord;
use super::page_cache::PageCache;
use crate::address::{PAGE_BYTES, TargetAddr};
use crate::arch::{CodeWrite, RelocatedInstruction};
use crate::inject::InjectError;
use crate::modules::AGENT_NAME;
use crate::process::Pid;
use crate::process::maps::{self, Mapping};
use crate::process::memory::Memory;
use crate::process::resume_points::{self, ResumePoint};
use crate::process::safepoints::{SafepointLayout, Safepoints};
use crate::process::thread_group::{StopPurpose, StoppedThreads, ThreadGroup};
use std::io;
use std::time::Duration;

/// A stop ends after the first batch that takes it past this.
const STOP_BUDGET: Duration = Duration::from_micros(1000);
const MIN_STOP_INTERVAL: Duration = Duration::from_millis(1);
/// The time of a batch is that of copying its pages.
const MAX_PAGES_PER_BATCH: usize = 8;
const MAX_CHANGES_PER_BATCH: usize = 128;
/// About a millisecond of `PTRACE_POKEDATA`.
const CHUNK_BYTES: usize = 16 * 1024;
/// A thread that has not left a probe after this many stops is blocked there.
const MAX_STOPS_IN_PROBE: usize = 20;

#[derive(Clone, Copy)]
pub enum PatchChange<'a> {
    Patch(&'a JournalRecord, &'a [RelocatedInstruction]),
    Restore(&'a JournalRecord),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatchFailure {
    #[error("its code in memory is not that of its file: something else has patched it")]
    CodeDiffers,
    #[error("a thread that cannot be moved is asleep in its first bytes")]
    Occupied,
    #[error(
        "thread {0} sleeps in a system call that a stop would disturb, in code where it could not be held if it woke; \
         try again when it has left that call"
    )]
    UnguardedSleeper(Pid),
    #[error("its first instructions may fault, and the table that shows fault handlers their addresses is full")]
    FaultTableFull,
}

/// A fault handler's hook must be there for as long as any displaced instruction may fault.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    First,
    Any,
    Last,
}

/// Runs after the last change, within the same stop if there is time. It is called in further stops until it returns
/// true, and should return once [`StoppedThreads::elapsed`] exceeds its second argument.
pub type FinalAction<'a> = &'a mut (dyn FnMut(&mut StoppedThreads, Duration) -> Result<bool, InjectError> + Send);

/// Applies `changes`, and then runs `final_action`. Returns the outcome of each change.
pub fn apply(
    threads: &mut ThreadGroup,
    memory: &Memory,
    layout: SafepointLayout,
    changes: &[PatchChange],
    mut final_action: Option<FinalAction>,
) -> Result<Vec<Result<(), PatchFailure>>, InjectError> {
    let writes = changes.iter().flat_map(|change| &change.record().writes);
    let reserved = writes.map(|write| write.address..write.address + write.original.len() as u64);
    let safepoints = Safepoints::new(layout, memory, reserved.collect())?;
    if changes.is_empty() && final_action.is_none() && !safepoints.has_leftovers() {
        return Ok(Vec::new());
    }
    let mut ordered: Vec<(usize, PatchChange)> = changes.iter().copied().enumerate().collect();
    ordered.sort_by_key(|(_, change)| change.get_phase());
    let phases = ordered.chunk_by(|(_, one), (_, other)| one.get_phase() == other.get_phase());
    let mut batches =
        phases.flat_map(|phase| split_into_batches(phase, |(_, change)| change.record().function)).peekable();
    let mut outcomes = vec![Ok(()); changes.len()];
    let needs_resume_points =
        changes.iter().any(|change| change.may_move_threads() || change.get_phase() == Phase::Last);
    // Later patches may rely on those that it has prevented.
    let mut unguarded = None;
    let mut stops_to_wait = MAX_STOPS_IN_PROBE;
    threads.run_stops(StopPurpose::Patch(Box::new(safepoints)), |series| {
        loop {
            let mut stopped = series.stop()?;
            let mut resume_points = Vec::new();
            if batches.peek().is_some() && needs_resume_points {
                resume_points = resume_points::find_all(&mut stopped, memory);
                resume_points.sort_unstable_by_key(|point| point.address);
            }
            unguarded = unguarded.or(stopped.get_sleepers().find_unguarded());
            let limit = get_stop_limit(&stopped);
            while stopped.elapsed() < limit && stopped.extend_lease()? {
                let Some(&batch) = batches.peek() else {
                    if final_action.as_mut().map_or(Ok(true), |action| action(&mut stopped, limit))? {
                        stopped.finish()?;
                        return Ok(std::mem::take(&mut outcomes));
                    }
                    break;
                };
                if batch[0].1.get_phase() == Phase::Last
                    && stops_to_wait > 0
                    && is_any_in_probe(&resume_points, changes, stopped.get_mappings())
                {
                    stops_to_wait -= 1;
                    break;
                }
                let (indices, batch): (Vec<usize>, Vec<PatchChange>) =
                    batches.next().into_iter().flatten().copied().unzip();
                let applied = apply_batch(&batch, &mut resume_points, unguarded, &mut stopped, memory)?;
                indices.into_iter().zip(applied).for_each(|(index, outcome)| outcomes[index] = outcome);
            }
            resume_and_sleep(stopped);
        }
    })
}

fn split_into_batches<T>(mut changes: &[T], get_address: impl Fn(&T) -> TargetAddr) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || {
        let get_page = |change: &T| get_address(change).align_down(PAGE_BYTES);
        let pages =
            changes[..changes.len().min(MAX_CHANGES_PER_BATCH)].chunk_by(|one, other| get_page(one) == get_page(other));
        let change_count = pages.take(MAX_PAGES_PER_BATCH).map(<[T]>::len).sum::<usize>();
        changes.split_off(..change_count).filter(|batch| !batch.is_empty())
    })
}

/// Writes code that no thread can reach yet. The process is stopped only on kernels that let no one else write it.
pub fn write_unreachable_code(
    threads: &mut ThreadGroup,
    memory: &Memory,
    runs: &[(TargetAddr, Vec<u8>)],
) -> io::Result<()> {
    let chunks = runs.iter().flat_map(|(start, bytes)| {
        bytes.chunks(CHUNK_BYTES).enumerate().map(|(index, chunk)| (*start + (index * CHUNK_BYTES) as u64, chunk))
    });
    let mut chunks = chunks.skip_while(|&(address, chunk)| memory.write(address, chunk).is_ok()).peekable();
    let Some(&(first_address, _)) = chunks.peek() else { return Ok(()) };
    threads.run_stops(StopPurpose::WriteUnreachable(first_address), |series| {
        loop {
            let stopped = series.stop()?;
            let limit = get_stop_limit(&stopped);
            while let Some((address, chunk)) = chunks.next_if(|_| stopped.elapsed() < limit) {
                memory.write_code(stopped.get_any_tracee(), address, chunk)?;
            }
            if chunks.peek().is_none() {
                return Ok(());
            }
            resume_and_sleep(stopped);
        }
    })
}

/// With many running threads, stopping them takes long, so the limit grows to amortize that.
fn get_stop_limit(stopped: &StoppedThreads) -> Duration {
    STOP_BUDGET.max(stopped.elapsed() * 3 / 2)
}

fn resume_and_sleep(stopped: StoppedThreads) {
    let pause = stopped.elapsed();
    drop(stopped);
    std::thread::sleep(pause.max(MIN_STOP_INTERVAL));
}

/// Whether a thread is in the agent or a trampoline, and so may have displaced instructions ahead of it.
fn is_any_in_probe(resume_points: &[ResumePoint], changes: &[PatchChange], mappings: &[Mapping]) -> bool {
    let mut occupied: Vec<&Mapping> =
        resume_points.iter().filter_map(|it| maps::find_containing(mappings, it.address)).collect();
    occupied.dedup();
    occupied.iter().any(|mapping| {
        mapping.path.to_string_lossy().contains(AGENT_NAME)
            || changes.iter().any(|change| mapping.range.contains(&change.record().trampoline))
    })
}

/// If the `unguarded` thread wakes, it may run into a patch that is being written. It cannot be inside a jump that is
/// being removed, so restoring goes on.
fn apply_batch(
    batch: &[PatchChange],
    resume_points: &mut [ResumePoint],
    unguarded: Option<Pid>,
    stopped: &mut StoppedThreads,
    memory: &Memory,
) -> Result<Vec<Result<(), PatchFailure>>, InjectError> {
    let mut pages = PageCache::new(memory);
    let mut outcomes = Vec::with_capacity(batch.len());
    let mut steps: Vec<Vec<(&CodeWrite, &[u8])>> = Vec::new();
    for change in batch {
        let writes = match (change, unguarded) {
            (PatchChange::Patch(..), Some(thread)) => Err(PatchFailure::UnguardedSleeper(thread)),
            _ => change.list_writes(&mut pages),
        };
        let moves =
            writes.as_ref().map_err(|&failure| failure).and_then(|writes| change.list_moves(writes, resume_points));
        // A thread runs correctly in the trampoline whether or not the patch is then written.
        for &(index, address) in moves.iter().flatten() {
            resume_points[index].move_to(address, stopped, memory)?;
        }
        if moves.as_ref().is_ok_and(|moves| !moves.is_empty()) {
            resume_points.sort_unstable_by_key(|point| point.address);
        }
        if let (PatchChange::Restore(record), Ok(writes), Ok(_)) = (change, &writes, &moves)
            && writes.len() == record.writes.len()
        {
            record.adjust_semaphores(-1, memory)?;
        }
        for (step, write) in writes.into_iter().flatten().filter(|_| moves.is_ok()).enumerate() {
            steps.resize_with(steps.len().max(step + 1), Vec::new);
            steps[step].push(write);
        }
        outcomes.push(moves.map(drop));
    }
    // Every patch's first write precedes any second write, so the server's death at any point leaves valid code.
    for step in steps {
        for (write, bytes) in step {
            pages.replace_bytes(write.address, bytes);
        }
        pages.write(stopped.get_any_tracee())?;
    }
    for applied in batch.iter().zip(&outcomes) {
        if let (PatchChange::Patch(record, _), Ok(())) = applied {
            record.adjust_semaphores(1, memory)?;
        }
    }
    Ok(outcomes)
}

impl<'a> PatchChange<'a> {
    fn record(self) -> &'a JournalRecord {
        let (Self::Patch(record, _) | Self::Restore(record)) = self;
        record
    }

    fn may_move_threads(self) -> bool {
        matches!(self, Self::Patch(..)) || !self.record().padding_jumps.is_empty()
    }

    fn get_phase(self) -> Phase {
        match self {
            _ if !self.record().is_prerequisite => Phase::Any,
            Self::Patch(..) => Phase::First,
            Self::Restore(_) => Phase::Last,
        }
    }

    fn list_writes(self, pages: &mut PageCache) -> Result<Vec<(&'a CodeWrite, &'a [u8])>, PatchFailure> {
        match self {
            Self::Patch(record, _)
                if record.writes.iter().all(|write| pages.contains_bytes(write.address, &write.original)) =>
            {
                Ok(record.writes.iter().map(|write| (write, &write.replacement[..])).collect())
            }
            Self::Patch(..) => Err(PatchFailure::CodeDiffers),
            // Restore only bytes that are still ours: the library may be unloaded, or another tool may have patched
            // over them.
            Self::Restore(record) => {
                let applied = record
                    .writes
                    .iter()
                    .take_while(|write| pages.contains_bytes(write.address, &write.replacement))
                    .count();
                let (applied, rest) = record.writes.split_at(applied);
                let is_ours = rest.iter().all(|write| pages.contains_bytes(write.address, &write.original));
                let undo = applied.iter().rev().map(|write| (write, &write.original[..]));
                if is_ours { Ok(undo.collect()) } else { Err(PatchFailure::CodeDiffers) }
            }
        }
    }

    /// The indices of the sorted `resume_points` that must move, each with its new address.
    fn list_moves(
        self,
        writes: &[(&CodeWrite, &[u8])],
        resume_points: &[ResumePoint],
    ) -> Result<Vec<(usize, TargetAddr)>, PatchFailure> {
        let find_in_range = |start: TargetAddr, end: TargetAddr| {
            resume_points.partition_point(|point| point.address < start)
                ..resume_points.partition_point(|point| point.address < end)
        };
        let mut moves = Vec::new();
        match self {
            Self::Patch(record, relocations) => {
                for relocation in relocations.iter().filter(|relocation| relocation.original != record.function) {
                    moves.extend(
                        find_in_range(relocation.original, relocation.original + 1)
                            .map(|index| (index, relocation.relocated)),
                    );
                }
            }
            Self::Restore(record) => {
                for jump in record.padding_jumps.iter().filter(|_| !writes.is_empty()) {
                    moves.extend(
                        find_in_range(jump.address, jump.address + 1).map(|index| (index, jump.original_address)),
                    );
                }
            }
        }
        let mut inside = writes
            .iter()
            .flat_map(|(write, bytes)| find_in_range(write.address + 1, write.address + bytes.len() as u64));
        // A thread that appears to be inside our own jump is at an original instruction, which the restore brings back.
        let is_cleared =
            matches!(self, Self::Restore(_)) || inside.all(|index| moves.iter().any(|&(moved, _)| moved == index));
        if is_cleared && moves.iter().all(|&(index, _)| resume_points[index].can_move()) {
            Ok(moves)
        } else {
            Err(PatchFailure::Occupied)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_are_limited_in_pages_and_in_changes() {
        let list_lengths = |count: u64, spacing: u64| {
            let addresses = Vec::from_iter((0..count).map(|index| TargetAddr(index * spacing)));
            Vec::from_iter(split_into_batches(&addresses, |&address| address).map(<[_]>::len))
        };
        assert_eq!(list_lengths(20, PAGE_BYTES), [8, 8, 4]);
        assert_eq!(list_lengths(20, PAGE_BYTES / 2), [16, 4]);
        assert_eq!(list_lengths(300, 16), [128, 128, 44]);
    }
}

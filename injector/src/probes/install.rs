//! Installing trampolines in the target, or reusing those of an earlier run. No function entry is patched here.

use super::arena::Arena;
use super::journal::{Journal, JournalRecord};
use super::patcher::write_unreachable_code;
use super::request::PlannedProbe;
use crate::address::{PAGE_BYTES, TargetAddr};
use crate::arch::go_trampoline;
use crate::arch::trampoline::BREAKPOINT;
use crate::arch::trampoline::{TrampolineAddresses, encode_marker_call};
use crate::arch::{DisplacementOverflow, RelocatedInstruction};
use crate::inject::{Agent, InjectError, RemoteThread, Sandbox, Target, field};
use crate::process::thread_group::ThreadGroup;
use attach_agent::abi::private::{LocalStorage, MAX_PROBES};
use attach_agent::abi::shared::ThreadLocal;
use rayon::prelude::*;
use rustc_hash::FxHashMap;
use std::mem::offset_of;
use std::ops::Range;
use std::sync::Arc;

const FUNCTIONS_PER_JOB: usize = 512;

/// A trampoline that is in the target and in its journal.
pub struct Installed {
    pub record: Arc<JournalRecord>,
    pub relocations: Vec<RelocatedInstruction>,
    /// The address of the thunk for the plan's `caller_report`.
    pub thunk: Option<TargetAddr>,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum InstallError {
    #[error("there is no free address range within 2 GiB of its module")]
    NoAddressRange,
    #[error("the process has reached its limit of {MAX_PROBES} probes")]
    TooManyProbes,
    #[error("{0}")]
    Assembly(String),
}

#[derive(Clone)]
pub struct TrampolineInstaller {
    agent: Agent,
    arenas: Vec<Arena>,
    /// By the address of the function. Forked children share them.
    records: Arc<FxHashMap<TargetAddr, Vec<Arc<JournalRecord>>>>,
    next_probe: u32,
}

/// The access that is needed to map memory in the target.
pub struct InstallAccess<'a> {
    pub target: Target<'a>,
    pub threads: &'a mut ThreadGroup,
}

/// The address and the number of a new probe.
type Allocation = Result<(TargetAddr, u32), InstallError>;

struct Assembled {
    record: JournalRecord,
    relocations: Vec<RelocatedInstruction>,
    thunk: Option<TargetAddr>,
    bytes: Vec<u8>,
    /// Where the displaced instructions begin.
    resume: TargetAddr,
}

impl TrampolineInstaller {
    pub fn new(agent: Agent, journal: Journal) -> Self {
        let next_probe = journal
            .records
            .iter()
            .map(|record| record.probe_number + 1 + record.markers.len() as u32)
            .max()
            .unwrap_or(0);
        let mut installer = Self { agent, arenas: journal.arenas, records: Arc::default(), next_probe };
        for record in journal.records {
            Arc::make_mut(&mut installer.records).entry(record.function).or_default().push(Arc::new(record));
        }
        installer
    }

    pub fn list_arenas(&self) -> &[Arena] {
        &self.arenas
    }

    pub fn install(
        &mut self,
        planned: &[&PlannedProbe],
        access: &mut InstallAccess,
    ) -> Result<Vec<Result<Installed, InstallError>>, InjectError> {
        let reused: Vec<_> =
            planned.par_iter().with_min_len(FUNCTIONS_PER_JOB).map(|planned| self.find_reusable(planned)).collect();
        let missing: Vec<&PlannedProbe> =
            planned.iter().zip(&reused).filter(|(_, found)| found.is_none()).map(|(&planned, _)| planned).collect();
        let allocations = self.allocate(&missing, access)?;
        let assemble = |(planned, allocation): (&&PlannedProbe, Result<_, _>)| {
            allocation.and_then(|(address, number)| self.assemble(planned, address, number))
        };
        let assembled: Vec<_> =
            missing.par_iter().zip(allocations).with_min_len(FUNCTIONS_PER_JOB).map(assemble).collect();
        self.write(assembled.iter().flatten(), access)?;
        let mut new_trampolines = assembled.into_iter().map(|assembled| {
            let Assembled { record, relocations, thunk, .. } = assembled?;
            let record = Arc::new(record);
            Arc::make_mut(&mut self.records).entry(record.function).or_default().push(Arc::clone(&record));
            Ok(Installed { record, relocations, thunk })
        });
        Ok(reused
            .into_iter()
            .map(|found| found.map_or_else(|| new_trampolines.next().expect("one for each"), Ok))
            .collect())
    }

    fn counts_inline(&self) -> bool {
        self.agent.storage == LocalStorage::InitialExec
    }

    /// An existing trampoline is reused if assembling it again gives the same bytes.
    fn find_reusable(&self, planned: &PlannedProbe) -> Option<Installed> {
        self.records.get(&planned.address)?.iter().find_map(|record| {
            let reassembled = self.assemble(planned, record.trampoline, record.probe_number).ok()?;
            (reassembled.record == **record).then(|| Installed {
                record: Arc::clone(record),
                relocations: reassembled.relocations,
                thunk: reassembled.thunk,
            })
        })
    }

    fn assemble(
        &self,
        planned: &PlannedProbe,
        address: TargetAddr,
        probe_number: u32,
    ) -> Result<Assembled, InstallError> {
        let arena =
            self.arenas.iter().find(|arena| arena.range.contains(&address)).ok_or(InstallError::NoAddressRange)?;
        let addresses = TrampolineAddresses {
            entry_table: arena.range.start,
            probe_number,
            inline_count: self.agent.get_field_address(field!(run.inline_counts) + 8 * probe_number as usize),
            counters_offset: self
                .counts_inline()
                .then(|| self.agent.tls_offset as i32 + offset_of!(ThreadLocal, counters) as i32),
        };
        let mut bytes = planned.spec.assemble(address, addresses);
        let resume = address + bytes.len() as u64;
        let patch = match &planned.plan.go {
            Some(plan) => go_trampoline::assemble(plan, planned.bias, address, probe_number, |name| {
                self.agent.get_symbol_address(name)
            }),
            None => planned.plan.assemble(planned.bias, address, resume),
        };
        let to_install_error = |error: DisplacementOverflow| InstallError::Assembly(error.to_string());
        let mut patch = patch.map_err(to_install_error)?;
        let thunk = planned.plan.caller_report.map(|_| resume + patch.displaced.len() as u64);
        if let Some((report, thunk)) = planned.plan.caller_report.zip(thunk) {
            let stubs = self.agent.get_symbol_address("attach_stubs");
            let sites = self.agent.get_field_address(field!(persistent.sites));
            let (code, write) = report.assemble(planned.bias, thunk, stubs, sites).map_err(to_install_error)?;
            patch.displaced.extend(code);
            // It must be in effect before any call is timed.
            patch.writes.insert(0, write);
        }
        assert!(patch.displaced.len() <= planned.displaced_size(), "the plan's bound holds");
        bytes.extend(patch.displaced);
        for (site, probe_number) in planned.markers.iter().zip(probe_number + 1..) {
            let call_address = patch
                .relocated_instructions
                .iter()
                .find(|relocation| relocation.original == site.address)
                .expect("it is displaced")
                .relocated;
            let call = encode_marker_call(call_address, TrampolineAddresses { probe_number, ..addresses });
            bytes[(call_address - address) as usize..][..call.len()].copy_from_slice(&call);
        }
        let record = JournalRecord {
            function: planned.address,
            probe_number,
            trampoline: address,
            checksum: crc32fast::hash(&bytes),
            writes: patch.writes,
            padding_jumps: patch.padding_jumps,
            is_prerequisite: planned.spec.handles_faults
                || planned.plan.go.as_ref().is_some_and(|plan| plan.is_async_preempt()),
            markers: planned.markers.clone(),
        };
        Ok(Assembled { record, relocations: patch.relocated_instructions, thunk, bytes, resume })
    }

    fn allocate(
        &mut self,
        missing: &[&PlannedProbe],
        access: &mut InstallAccess,
    ) -> Result<Vec<Allocation>, InjectError> {
        let size =
            |planned: &&PlannedProbe| (planned.spec.size(self.counts_inline()) + planned.displaced_size()) as u64;
        let sizes: Vec<u64> = missing.par_iter().with_min_len(FUNCTIONS_PER_JOB).map(size).collect();
        // The journal needs about as much space again.
        let with_journal = |bytes: u64| 2 * bytes.next_multiple_of(Arena::ALIGNMENT);
        let mut preferred_bytes: u64 = sizes.iter().copied().map(with_journal).sum();
        let mut unreachable: Option<&Range<TargetAddr>> = None;
        let mut allocations = Vec::with_capacity(missing.len());
        for (planned, bytes) in missing.iter().zip(sizes) {
            let arena = match unreachable == Some(&planned.module) {
                true => None,
                false => self.find_or_map_arena(Some(&planned.module), bytes, preferred_bytes, access)?,
            };
            preferred_bytes -= with_journal(bytes);
            allocations.push(match arena {
                _ if self.next_probe as usize + planned.markers.len() >= MAX_PROBES => Err(InstallError::TooManyProbes),
                Some(arena) => {
                    let number = self.next_probe;
                    self.next_probe += 1 + planned.markers.len() as u32;
                    Ok((self.arenas[arena].take(bytes), number))
                }
                None => {
                    unreachable = Some(&planned.module);
                    Err(InstallError::NoAddressRange)
                }
            });
        }
        // The program's own system calls need slots for safepoints, whether or not it has probes.
        let program = access.target.modules.iter().find(|module| module.is_executable && self.records.is_empty());
        if let Some(program) = program.filter(|_| !missing.is_empty()) {
            self.find_or_map_arena(Some(&program.range), 0, 0, access)?;
        }
        Ok(allocations)
    }

    /// The index of an arena with `bytes` free, which is mapped now if necessary.
    fn find_or_map_arena(
        &mut self,
        near: Option<&Range<TargetAddr>>,
        bytes: u64,
        preferred_bytes: u64,
        access: &mut InstallAccess,
    ) -> Result<Option<usize>, InjectError> {
        let bytes = bytes + Arena::ALIGNMENT;
        let fits = |arena: &Arena| arena.free_bytes() >= bytes && near.is_none_or(|module| arena.reaches(module));
        if let Some(index) = self.arenas.iter().position(fits) {
            return Ok(Some(index));
        }
        let mut thread = RemoteThread::acquire_any(access.target, &Sandbox::inspect(access.target.pid)?)?;
        let arena = Arena::map(&mut thread, &self.agent, near, bytes, preferred_bytes.max(bytes))?;
        Ok(arena.map(|arena| {
            self.arenas.push(arena);
            self.arenas.len() - 1
        }))
    }

    /// Writes the trampolines before their journal records, so space that the journal does not list is unused.
    fn write<'a>(
        &mut self,
        assembled: impl Iterator<Item = &'a Assembled>,
        access: &mut InstallAccess,
    ) -> Result<(), InjectError> {
        let mut runs = Vec::<(TargetAddr, Vec<u8>)>::new();
        let mut records = Vec::new();
        let mut resumes = Vec::new();
        for Assembled { record, bytes, resume, .. } in assembled {
            let is_adjacent = |(start, run): &&mut (TargetAddr, Vec<u8>)| {
                let same_arena =
                    |arena: &Arena| arena.range.contains(start) && arena.range.contains(&record.trampoline);
                record.trampoline - (*start + run.len() as u64) < PAGE_BYTES && self.arenas.iter().any(same_arena)
            };
            match runs.last_mut().filter(is_adjacent) {
                Some((start, run)) => {
                    run.resize((record.trampoline - *start) as usize, BREAKPOINT);
                    run.extend(bytes);
                }
                None => runs.push((record.trampoline, bytes.clone())),
            }
            records.push(record);
            // New probes are numbered upwards, and the numbers between them are markers' or unused.
            resumes.resize((record.probe_number - records[0].probe_number) as usize, [0; 8]);
            resumes.push(resume.0.to_le_bytes());
        }
        let Some(first) = records.first() else { return Ok(()) };
        let first_resume =
            self.agent.get_field_address(field!(persistent.resume_addresses) + 8 * first.probe_number as usize);
        access.target.memory.write(first_resume, resumes.as_flattened())?;
        let bytes = Journal::get_max_block_bytes(&self.arenas, &records);
        let arena = self.find_or_map_arena(None, bytes, bytes, access)?.expect("any address is valid");
        let block = self.arenas[arena].take(bytes);
        runs.push((block, Journal::encode_block(access.target.memory, &self.agent, &self.arenas, &records)?));
        write_unreachable_code(access.threads, access.target.memory, &runs)?;
        Ok(Journal::link(access.target.memory, &self.agent, block)?)
    }
}

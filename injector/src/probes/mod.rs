//! The probes of one process: their trampolines, their patches and their modes.

mod arena;
mod capture;
mod descriptors;
mod fork_sync;
pub mod hooks;
mod install;
mod journal;
mod markers;
mod page_cache;
mod patcher;
mod request;
mod shared_set;

pub use arena::get_safepoint_layout;
pub use capture::ProgramTableFull;
pub use install::InstallAccess;
pub use journal::{Journal, JournalRecord, MarkerSite};
pub use page_cache::PageCache;
pub use patcher::{FinalAction, PatchChange, PatchFailure, apply};
pub use request::{PlannedProbe, ProbeRequest};
pub use shared_set::SharedProbeSet;

use crate::address::TargetAddr;
use crate::arch::trampoline::BREAKPOINT;
use crate::arch::{CallerReport, CodeWrite, RelocatedInstruction};
use crate::ids::{FunctionId, ProbeMode};
use crate::inject::{Agent, InjectError, field};
use crate::modules::MovedCode;
use crate::process::memory::Memory;
use crate::process::safepoints::SafepointLayout;
use crate::process::scheduling::with_periodic_sleep;
use crate::process::thread_group::{StoppedThreads, ThreadGroup};
use crate::runtimes::go::preemption;
use attach_agent::abi::capture::{CaptureConfig, Op};
use attach_agent::abi::private::{Descriptor, FROM_ORIGINAL, MAX_FAULT_RELOCATIONS, MAX_GO_RELOCATIONS};
use attach_agent::abi::record::Code;
use capture::Programs;
use descriptors::Descriptors;
use install::TrampolineInstaller;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

#[derive(Clone)]
pub struct Probe {
    record: Arc<JournalRecord>,
    relocations: Arc<[RelocatedInstruction]>,
    thunk: Option<TargetAddr>,
    /// The patch of an earlier trampoline, which must be removed first.
    replaces: Option<Arc<JournalRecord>>,
    is_patched: bool,
    /// The epoch in which it was last patched or restored.
    changed_epoch: u64,
    capture: CaptureConfig,
    /// A hook stays patched in every mode.
    pub is_hook: bool,
    pub handles_faults: bool,
    /// A Go function is timed by patches at its returns, so it needs no redirected return address.
    pub is_go: bool,
    pub function: Option<FunctionId>,
    mode: ProbeMode,
    /// The agent's rate limit must not change `mode`.
    is_pinned: bool,
    pub is_count_only: bool,
    /// The probe is permanently disabled, and is unpatched by the next `commit`.
    pub is_abandoned: bool,
}

impl Probe {
    pub fn set_mode(&mut self, mode: ProbeMode, is_pinned: bool) {
        self.mode = mode;
        self.is_pinned = is_pinned;
    }

    pub fn may_fault(&self) -> bool {
        self.relocations.iter().any(|relocation| relocation.may_fault)
    }

    pub fn markers(&self) -> &[MarkerSite] {
        &self.record.markers
    }

    fn find_breakpoint(&self) -> Option<&CodeWrite> {
        self.record.writes.iter().find(|write| *write.replacement == [BREAKPOINT])
    }

    fn needs_patch(&self) -> bool {
        !self.is_abandoned && (self.is_hook || self.mode != ProbeMode::Unpatched || !self.markers().is_empty())
    }

    fn build_descriptor(&self) -> Descriptor {
        let Some(FunctionId(function)) = self.function else { return Descriptor(Descriptor::IDLE) };
        let flags = match self.mode {
            ProbeMode::Unpatched => Descriptor::IDLE,
            _ if self.is_count_only => Descriptor::COUNT,
            ProbeMode::Timed => 0,
            ProbeMode::Counted => Descriptor::COUNT,
        };
        let capture_flag = if self.capture == CaptureConfig::default() { 0 } else { Descriptor::HAS_CAPTURE };
        Descriptor(Code::entry(function).0 | flags | capture_flag)
    }
}

#[derive(Clone)]
pub struct ProbeSet {
    agent: Agent,
    installer: TrampolineInstaller,
    descriptors: Descriptors,
    programs: Programs,
    markers: markers::RequestedMarkers,
    /// By the address of the function.
    probes: BTreeMap<TargetAddr, Probe>,
    /// The probes whose patch or descriptor may be out of date.
    dirty: Vec<TargetAddr>,
    /// The code of modules that is no longer mapped from their files, and that may be written.
    moved_code: Vec<Range<TargetAddr>>,
    has_fault_handlers: bool,
    has_new_fault_relocations: bool,
    has_new_go_relocations: bool,
    epoch: u64,
    min_compatible_epoch: u64,
}

impl ProbeSet {
    /// `epoch` must differ from that of every other run.
    pub fn new(agent: Agent, journal: Journal, epoch: u64) -> Self {
        Self {
            agent,
            installer: TrampolineInstaller::new(agent, journal),
            descriptors: Descriptors::default(),
            programs: Programs::default(),
            markers: markers::RequestedMarkers::new(),
            probes: BTreeMap::new(),
            dirty: Vec::new(),
            moved_code: Vec::new(),
            has_fault_handlers: false,
            has_new_fault_relocations: false,
            has_new_go_relocations: false,
            epoch,
            min_compatible_epoch: epoch + 1,
        }
    }

    /// Installs trampolines for `planned`. A new probe is unpatched and no hook. One that replaces another inherits its
    /// state.
    pub fn add(
        &mut self,
        planned: &[PlannedProbe],
        access: &mut InstallAccess,
    ) -> Result<Vec<Result<(), String>>, InjectError> {
        if !planned.is_empty() {
            self.invalidate_forked_copies();
        }
        let with_markers: Vec<Option<Box<PlannedProbe>>> =
            planned.iter().map(|it| it.with_markers(&self.markers).map(Box::new)).collect();
        let complete: Vec<&PlannedProbe> =
            planned.iter().zip(&with_markers).map(|(plain, it)| it.as_deref().unwrap_or(plain)).collect();
        let installed = self.installer.install(&complete, access)?;
        let moved_code = MovedCode::find(access.target.pid, access.target.modules);
        self.moved_code = moved_code.writable;
        let insert_probe = |(planned, installed): (&PlannedProbe, Result<install::Installed, _>)| {
            let install::Installed { record, relocations, thunk } =
                installed.map_err(|error: install::InstallError| error.to_string())?;
            let is_written =
                |range: &Range<TargetAddr>| record.writes.iter().any(|write| range.contains(&write.address));
            if let Some((_, reason)) = moved_code.unwritable.iter().find(|(range, _)| is_written(range)) {
                return Err(reason.to_string());
            }
            let old = self.probes.remove(&planned.address);
            let probe = Probe {
                record,
                relocations: relocations.into(),
                thunk,
                is_patched: false,
                changed_epoch: 0,
                capture: old.as_ref().map(|old| old.capture).unwrap_or_default(),
                is_hook: old.as_ref().is_some_and(|old| old.is_hook),
                handles_faults: planned.spec.handles_faults,
                is_go: planned.plan.go.is_some(),
                function: old.as_ref().and_then(|old| old.function),
                mode: old.as_ref().map_or(ProbeMode::Unpatched, |old| old.mode),
                is_pinned: old.as_ref().is_some_and(|old| old.is_pinned),
                is_count_only: planned.count_only.is_some(),
                is_abandoned: false,
                replaces: old.and_then(|old| if old.is_patched { Some(old.record) } else { old.replaces }),
            };
            self.has_fault_handlers |= probe.handles_faults;
            self.has_new_fault_relocations |= probe.may_fault();
            self.has_new_go_relocations |= probe.is_go && !probe.record.is_prerequisite;
            self.probes.insert(planned.address, probe);
            self.dirty.push(planned.address);
            Ok(())
        };
        Ok(planned.iter().zip(installed).map(insert_probe).collect())
    }

    /// Tells the sampler's unwinder of the trampolines that [`Self::add`] has made for `planned`.
    pub fn publish_trampolines(&self, planned: &[PlannedProbe], map: &mut crate::unwind::TrampolineMap) {
        for probe in planned.iter().filter_map(|planned| self.probes.get(&planned.address)) {
            map.add_trampoline(probe.record.trampoline, Arc::clone(&probe.relocations), &probe.record.padding_jumps);
            if let Some(thunk) = probe.thunk {
                map.add_agent_links(thunk..thunk + CallerReport::MAX_THUNK_BYTES as u64);
            }
        }
        self.installer.list_arenas().iter().for_each(|arena| map.add_agent_links(arena.get_links_range()));
    }

    pub fn copy_descriptors_to(&self, child: &Memory) -> io::Result<()> {
        self.programs.write_all(child, &self.agent)?;
        self.descriptors.write_all(child, &self.agent)
    }

    /// The trampoline for a breakpoint that is, or was, at `address`.
    pub fn find_breakpoint_trampoline(&self, address: TargetAddr) -> Option<TargetAddr> {
        let (_, probe) = self.probes.range(..=address).next_back()?;
        probe.find_breakpoint().filter(|write| write.address == address).map(|_| probe.record.trampoline)
    }

    pub fn list_installed_breakpoints(&self) -> impl Iterator<Item = &CodeWrite> {
        self.probes.values().filter(|probe| probe.is_patched).filter_map(Probe::find_breakpoint)
    }

    /// Whether the next `commit` installs a breakpoint.
    pub fn needs_breakpoints(&self) -> bool {
        let mut dirty = self.dirty.iter().filter_map(|address| self.probes.get(address));
        dirty.any(|probe| probe.find_breakpoint().is_some() && probe.needs_patch())
    }

    pub fn get(&self, function: TargetAddr) -> Option<&Probe> {
        self.probes.get(&function)
    }

    pub fn iter(&self) -> impl Iterator<Item = (TargetAddr, &Probe)> {
        self.probes.iter().map(|(&address, probe)| (address, probe))
    }

    /// The change takes effect with the next `commit`.
    pub fn get_mut(&mut self, function: TargetAddr) -> Option<&mut Probe> {
        self.dirty.push(function);
        self.probes.get_mut(&function)
    }

    /// The agent has set `Descriptor::COUNT` on this probe. The next `commit` writes the descriptor of its mode.
    pub fn record_demotion(&mut self, function: TargetAddr) {
        if let Some(probe) = self.probes.get(&function) {
            self.descriptors.record_demotion(probe.record.probe_number);
            self.dirty.push(function);
        }
    }

    /// Sets the capture programs for the entry and the exit of `function`. Takes effect with the next `commit`.
    pub fn set_programs(
        &mut self,
        function: TargetAddr,
        entry_program: &[Op],
        exit_program: &[Op],
    ) -> Result<(), ProgramTableFull> {
        let entry_start = self.programs.add(entry_program)?;
        let exit_start = self.programs.add(exit_program)?;
        if let Some(probe) = self.get_mut(function) {
            let fast_path_bits =
                if entry_start == 0 { 0 } else { CaptureConfig::compute_fast_path_bits(entry_program) };
            probe.capture = CaptureConfig::new(entry_start, exit_start, probe.capture.get_flags() | fast_path_bits);
        }
        Ok(())
    }

    /// Adds flags of [`CaptureConfig`] to a probe. Takes effect with the next `commit`.
    pub fn add_flags(&mut self, function: TargetAddr, flags: u64) {
        if let Some(probe) = self.get_mut(function) {
            probe.capture.0 |= flags;
        }
    }

    /// Trampolines that are installed from now on record the marker at `site`, if they displace it.
    pub fn request_marker(
        &mut self,
        site: MarkerSite,
        number: u32,
        program: &[Op],
        flags: u64,
    ) -> Result<(), ProgramTableFull> {
        self.markers
            .insert(site.address, (site, CaptureConfig::for_marker(self.programs.add(program)?, number, flags)));
        Ok(())
    }

    /// Drops the probes of an unloaded library without restoring them, since `range` may have been reused.
    pub fn remove_range(&mut self, range: &Range<TargetAddr>) {
        self.invalidate_forked_copies();
        let removed: Vec<TargetAddr> = self.probes.range(range.clone()).map(|(&address, _)| address).collect();
        removed.iter().for_each(|address| _ = self.probes.remove(address));
        self.markers.retain(|address, _| !range.contains(address));
    }

    pub fn abandon_all(&mut self) {
        with_periodic_sleep(self.probes.values_mut()).for_each(|probe| probe.is_abandoned = true);
        self.dirty = self.probes.keys().copied().collect();
    }

    /// Updates the target's patches and descriptors, and returns the probes that could not be patched. The target is
    /// stopped only for patches, or to run `while_stopped` in the same stop as the last of them.
    pub fn commit(
        &mut self,
        threads: &mut ThreadGroup,
        memory: &Memory,
        while_stopped: Option<FinalAction>,
    ) -> Result<Vec<(TargetAddr, PatchFailure)>, InjectError> {
        self.agent.write(memory, field!(persistent.settings.patch_epoch), self.epoch | fork_sync::CHANGING)?;
        self.epoch += 1;
        let failures = self.apply_changes(threads, memory, while_stopped)?;
        self.agent.write(memory, field!(persistent.settings.patch_epoch), self.epoch)?;
        Ok(failures)
    }

    fn apply_changes(
        &mut self,
        threads: &mut ThreadGroup,
        memory: &Memory,
        while_stopped: Option<FinalAction>,
    ) -> Result<Vec<(TargetAddr, PatchFailure)>, InjectError> {
        let mut failures = self.publish_fault_relocations(memory)?;
        if self.has_new_go_relocations && self.probes.values().any(|probe| !probe.is_abandoned) {
            self.publish_go_relocations(threads, memory)?;
            self.has_new_go_relocations = false;
        }
        let mut dirty = std::mem::take(&mut self.dirty);
        dirty.sort_unstable();
        dirty.dedup();
        let replaced: Vec<Arc<JournalRecord>> =
            with_periodic_sleep(&dirty).filter_map(|address| self.probes.get_mut(address)?.replaces.take()).collect();
        if !replaced.is_empty() {
            let changes = Vec::from_iter(replaced.iter().map(|record| PatchChange::Restore(record)));
            apply(threads, memory, self.get_safepoint_layout(), &changes, None)?;
        }
        let mut changed = Vec::new();
        let mut changes = Vec::new();
        for (address, probe) in
            with_periodic_sleep(&dirty).filter_map(|address| Some((*address, self.probes.get(address)?)))
        {
            if !probe.is_abandoned {
                self.programs.set(probe.record.probe_number, probe.capture);
                probe
                    .record
                    .list_marker_probes()
                    .for_each(|(site, number)| self.programs.set(number, self.markers[&site.address].1));
                let is_rate_limited = probe.mode == ProbeMode::Timed && !probe.is_pinned && !probe.is_go;
                self.descriptors.set(probe.record.probe_number, probe.build_descriptor(), is_rate_limited);
            }
            if probe.needs_patch() != probe.is_patched {
                changed.push(address);
                changes.push(if probe.is_patched {
                    PatchChange::Restore(&probe.record)
                } else {
                    PatchChange::Patch(&probe.record, &probe.relocations)
                });
            }
        }
        self.programs.write(memory, &self.agent)?;
        self.descriptors.write(memory, &self.agent)?;
        if while_stopped.is_none() {
            self.descriptors.end_inline_counts(memory, &self.agent)?;
        }
        let layout = self.get_safepoint_layout();
        let outcomes = match while_stopped {
            Some(while_stopped) => {
                let mut final_action = |stopped: &mut StoppedThreads, limit| {
                    self.descriptors.end_inline_counts_while_stopped(memory, &self.agent)?;
                    while_stopped(stopped, limit)
                };
                apply(threads, memory, layout, &changes, Some(&mut final_action))
            }
            None if changes.is_empty() => Ok(Vec::new()),
            None => apply(threads, memory, layout, &changes, None),
        };
        let Ok(outcomes) = outcomes else {
            // Any of the patches may have been written. Restoring one that was not has no effect.
            for address in &changed {
                self.probes.get_mut(address).expect("it is dirty").is_patched = true;
            }
            return outcomes.map(|_| Vec::new());
        };
        for (address, outcome) in with_periodic_sleep(changed).zip(outcomes) {
            let probe = self.probes.get_mut(&address).expect("it was just there");
            probe.changed_epoch = self.epoch;
            match outcome {
                Ok(()) => probe.is_patched = !probe.is_patched,
                Err(PatchFailure::CodeDiffers) if probe.is_patched => probe.is_patched = false,
                Err(failure) => {
                    probe.is_abandoned = true;
                    failures.push((address, failure));
                }
            }
        }
        Ok(failures)
    }

    fn get_safepoint_layout(&self) -> SafepointLayout {
        get_safepoint_layout(&self.agent, self.installer.list_arenas(), self.moved_code.clone())
    }

    /// Once this returns, no preempted goroutine resumes at an instruction that a Go patch overwrites.
    fn publish_go_relocations(&self, threads: &mut ThreadGroup, memory: &Memory) -> io::Result<()> {
        let probes = self.probes.values().filter(|probe| probe.is_go && !probe.record.is_prerequisite);
        let table =
            preemption::build_relocation_table(probes.map(|probe| (&probe.record.writes[..], &probe.relocations[..])))?;
        self.agent.publish::<MAX_GO_RELOCATIONS>(memory, field!(persistent.go_relocations), table)?;
        let [start, end] = ["attach_go_resume", "attach_go_resume_end"].map(|name| self.agent.get_symbol_address(name));
        preemption::wait_for_table_readers(start..end, threads, memory)
    }

    /// Abandons and returns the probes whose relocations do not fit in the table. Hooks and existing patches have
    /// priority.
    fn publish_fault_relocations(&mut self, memory: &Memory) -> io::Result<Vec<(TargetAddr, PatchFailure)>> {
        let mut failures = Vec::new();
        if !self.has_new_fault_relocations || !self.has_fault_handlers {
            return Ok(failures);
        }
        self.has_new_fault_relocations = false;
        let mut probes: Vec<_> = self.probes.iter_mut().filter(|(_, probe)| probe.may_fault()).collect();
        probes.sort_by_key(|(_, probe)| (!probe.is_hook, !probe.is_patched, probe.is_abandoned));
        let mut pairs = Vec::new();
        for (&address, probe) in probes {
            if pairs.len() + 2 * probe.relocations.len() <= MAX_FAULT_RELOCATIONS {
                for &RelocatedInstruction { original, relocated, .. } in probe.relocations.iter() {
                    pairs.extend([[relocated.0, original.0], [original.0 | FROM_ORIGINAL, relocated.0]]);
                }
            } else if !std::mem::replace(&mut probe.is_abandoned, true) {
                self.dirty.push(address);
                failures.push((address, PatchFailure::FaultTableFull));
            }
        }
        self.agent.publish::<MAX_FAULT_RELOCATIONS>(memory, field!(persistent.fault_relocations), pairs)?;
        Ok(failures)
    }
}

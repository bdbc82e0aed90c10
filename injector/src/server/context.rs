//! The state that all traced processes share.

use super::error::ServerError;
use super::memory_limit::SharedLimits;
use super::probe_states::ProbeStateTable;
use super::registry::Registry;
use super::request_listener::Waker;
use super::sampling::Sampling;
use crate::address::LinkAddr;
use crate::clock::ClockCalibrator;
use crate::ids::ModuleId;
use crate::modules::{FileCache, MappedModule};
use crate::process::Pid;
use crate::protocol::{Options, ServerMessage};
use crate::select::{MarkerPattern, Selection, explain_unused_patterns};
use rustc_hash::FxHashMap;
use std::sync::mpsc::Sender;

pub struct Context {
    pub options: Options,
    pub registry: Registry,
    pub files: FileCache,
    pub calibrator: ClockCalibrator,
    pub probe_states: ProbeStateTable,
    /// A marker site has the same number in every process that maps its file.
    pub marker_numbers: FxHashMap<(ModuleId, LinkAddr), u32>,
    pub waker: Waker,
    pub sampling: Sampling,
    pub shared_limits: SharedLimits,
}

impl Context {
    pub fn new(options: Options, messages: Sender<ServerMessage>, waker: Waker) -> Self {
        let patterns = options.list_selections().flat_map(Selection::get_patterns).cloned().collect();
        Self {
            calibrator: ClockCalibrator::start(options.clock),
            options,
            registry: Registry::new(messages, patterns),
            files: FileCache::default(),
            probe_states: ProbeStateTable::default(),
            marker_numbers: FxHashMap::default(),
            waker,
            sampling: Sampling::default(),
            shared_limits: SharedLimits::default(),
        }
    }

    pub fn is_sample_only(&self) -> bool {
        self.options.sampling.as_ref().is_some_and(|sampling| sampling.sample_only)
    }

    pub fn start_sampling(&mut self, pids: &[Pid]) -> Result<(), ServerError> {
        self.sampling.start(pids, &self.options, &self.registry, &self.files, self.calibrator)
    }

    /// Returns `error` unless `pid` is sampled instead of being traced.
    pub fn fall_back_to_sampling(&self, pid: Pid, error: ServerError) -> Result<(), ServerError> {
        self.sampling.fall_back(pid, error, &self.options, &self.registry)
    }

    pub fn send_warning(&self, warning: String) {
        self.registry.send_message(ServerMessage::Warning(warning));
    }

    /// For the end of a run. Similar names are taken from `modules`.
    pub fn report_unused_patterns(&self, modules: &[MappedModule]) {
        let mut messages = explain_unused_patterns(&Vec::from_iter(self.options.list_selections()), modules);
        messages.extend(self.options.markers.iter().filter_map(MarkerPattern::explain_if_unused));
        self.registry.send_message(ServerMessage::UnusedPatterns(messages));
    }

    /// Sends the controller the probe states that have changed.
    pub fn report_probe_states(&mut self) {
        let changes = self.probe_states.take_changes();
        if !changes.is_empty() {
            self.registry.send_message(ServerMessage::ProbeStates(changes));
        }
    }
}

//! Connects the CPU sampler to the server's ids and messages.

use super::error::ServerError;
use super::registry::Registry;
use crate::clock::ClockCalibrator;
use crate::elf::FunctionIndex;
use crate::ids::FunctionId;
use crate::inject::InjectError;
use crate::modules::{FileCache, MappedModule};
use crate::process::Pid;
use crate::process::access::AttachError;
use crate::protocol::{Options, ProcessEnd, ProcessInfo, ServerMessage};
use crate::sampler::{
    ProcessImage, ProcessTable, SampleBatch, SampleSink, Sampler, SamplerConfig, SamplerStatus, SyntheticFunction,
};
use std::sync::Arc;

#[derive(Default)]
pub struct Sampling {
    /// Assigns the ids of all processes, also when nothing is sampled.
    pub table: Arc<ProcessTable>,
    sampler: Option<Sampler>,
}

impl Sampling {
    /// Starts to sample `pids`, unless `options` turn that off. Failure is an error only if a sampler was demanded.
    pub fn start(
        &mut self,
        pids: &[Pid],
        options: &Options,
        registry: &Registry,
        files: &FileCache,
        calibrator: ClockCalibrator,
    ) -> Result<(), ServerError> {
        let Some(sampling) = &options.sampling else { return Ok(()) };
        for &pid in pids {
            self.table.register(pid, None).map_err(|error| ServerError::from_inject_error(pid, error.into()))?;
        }
        // An earlier attempt to attach has started it, and it samples every process of the table.
        if self.sampler.is_some() {
            return Ok(());
        }
        let config = SamplerConfig {
            options: sampling.clone(),
            // Its stops would disturb the calls that the user wants to time.
            allows_fallback: options.selection.is_default(),
            follow: options.follow.clone().map(|follow| Box::new(move |pid| !follow.excludes(pid)) as _),
            calibrator,
            files: files.clone(),
            sink: Arc::new(registry.clone()),
        };
        match Sampler::start(config, Arc::clone(&self.table)) {
            Ok(sampler) => self.sampler = Some(sampler),
            Err(reason) if sampling.sampler.is_some() => return Err(ServerError::NoPerfEvents(reason)),
            Err(reason) => {
                let start_ticks = options.clock.read_ticks();
                registry.send_status(SamplerStatus {
                    start_ticks,
                    fallback_reason: Some(reason),
                    ..Default::default()
                });
            }
        }
        Ok(())
    }

    /// If sampling can stand in for the tracing of `pid` that `error` prevents, tells the controller so.
    pub fn fall_back(
        &self,
        pid: Pid,
        error: ServerError,
        options: &Options,
        registry: &Registry,
    ) -> Result<(), ServerError> {
        let reason = match &error {
            // The target may have been harmed, which must not pass as a note.
            ServerError::Inject { source: InjectError::Stuck(_) | InjectError::Faulted(_), .. } => return Err(error),
            ServerError::Inject { source, .. } => source.to_string(),
            ServerError::NoRuntime(_)
            | ServerError::StillLoading(_)
            | ServerError::MemoryLimitError(_)
            | ServerError::Attach(AttachError::Selinux(_)) => error.to_string(),
            _ => return Err(error),
        };
        let needs_probes = !options.selection.is_default() || !options.rules.is_empty() || !options.markers.is_empty();
        if needs_probes || self.sampler.is_none() {
            return Err(error);
        }
        let image = self.table.register(pid, None).map_err(|_| error)?;
        registry.send_message(ServerMessage::NotInjected(image.id, reason));
        Ok(())
    }

    /// The processes that are sampled and not traced.
    pub fn list_untraced(&self) -> Vec<Arc<ProcessImage>> {
        if self.sampler.is_some() { self.table.list_unclaimed() } else { Vec::new() }
    }

    /// For a traced process that has ended.
    pub fn release(&self, image: &ProcessImage) {
        // A sampler removes it after its last sample.
        if self.sampler.is_none() {
            self.table.remove(image);
        }
    }

    pub fn has_failed(&self) -> bool {
        self.sampler.as_ref().is_some_and(Sampler::has_failed)
    }

    pub fn stop(&self) {
        if let Some(sampler) = &self.sampler {
            sampler.stop();
        }
    }

    /// Returns when the last samples have been sent.
    pub fn finish(&mut self) {
        self.sampler = None;
    }
}

pub fn describe_process(image: &ProcessImage) -> ProcessInfo {
    ProcessInfo {
        pid: image.pid.as_raw(),
        name: image.name.clone(),
        command: image.command.clone(),
        parent: image.parent,
    }
}

impl SampleSink for Registry {
    fn register_native(&self, module: &MappedModule, index: FunctionIndex, source_file: Option<&str>) -> FunctionId {
        self.register_sampled_function(module, index, source_file)
    }

    fn register_synthetic(&self, function: SyntheticFunction) -> FunctionId {
        self.register_synthetic_function(function)
    }

    fn send_status(&self, status: SamplerStatus) {
        self.send_message(ServerMessage::SamplerStatus(status));
    }

    fn send_batch(&self, batch: SampleBatch) {
        self.send_message(ServerMessage::Samples(batch));
    }

    fn announce_process(&self, image: &ProcessImage) {
        self.send_message(ServerMessage::SampledProcess(image.id, describe_process(image)));
    }

    fn announce_end(&self, image: &ProcessImage) {
        self.send_message(ServerMessage::Ended(image.id, ProcessEnd::detect(image.pid)));
    }
}

//! Passes CPU samples to the recorder, and summarizes them for the budget. They bypass the collector thread.

use super::function_registry::FunctionRegistry;
use super::lock;
use super::overhead::SamplerCosts;
use super::thread_registry::{ThreadRegistry, read_thread_name};
use crate::trace::{self, CatalogEntry, CpuSample, FunctionId, ProcessId, Recorder, Sampling, StackFrame, StackId};
use attach_injector::process::{Pid, list_user_threads};
use attach_injector::sampler::{FunctionKind, SampleBatch, SampledFrame, SampledThread, SamplerKind, SamplerStatus};
use std::sync::{Arc, Mutex};

/// What the budget needs of one batch.
#[derive(Default)]
pub struct SampleSummary {
    /// The innermost native function of each sample, or [`FunctionId::NONE`].
    pub functions: Vec<FunctionId>,
    pub total_ns: u64,
    /// The part of `total_ns` in trampolines and the agent.
    pub probe_ns: u64,
    /// For how long the ptrace sampler stopped threads.
    pub stop_ns: u64,
}

#[derive(Clone, Copy)]
struct StackInfo {
    native_function: FunctionId,
    is_in_probe: bool,
}

pub struct SampleRouter {
    recorder: Recorder,
    threads: Arc<Mutex<ThreadRegistry>>,
    /// When the recording began.
    start_ticks: u64,
    /// Indexed by stack id.
    stacks: Vec<StackInfo>,
    /// Those whose existing threads have not been added yet.
    new_processes: Vec<(ProcessId, Pid)>,
}

impl SampleRouter {
    pub fn new(recorder: Recorder, threads: Arc<Mutex<ThreadRegistry>>, start_ticks: u64) -> Self {
        Self {
            recorder,
            threads,
            start_ticks,
            stacks: vec![StackInfo { native_function: FunctionId::NONE, is_in_probe: false }],
            new_processes: Vec::new(),
        }
    }

    pub fn add_process(&mut self, process: ProcessId, pid: Pid) {
        self.new_processes.push((process, pid));
    }

    /// Threads that never run have no samples, and are listed as waiting.
    pub fn add_existing_threads(&mut self) {
        for (process, pid) in self.new_processes.drain(..) {
            for tid in list_user_threads(pid).unwrap_or_default() {
                if let Some(name) = read_thread_name(pid, tid) {
                    lock(&self.threads).add_sampled_thread(trace::Thread { process, tid: tid.as_raw() as u32, name });
                }
            }
        }
    }

    pub fn route_batch(&mut self, batch: SampleBatch, functions: &Mutex<FunctionRegistry>) -> SampleSummary {
        let SampleBatch { frames, threads, mut samples, stops } = batch;
        samples.retain(|sample| sample.ticks >= self.start_ticks);
        self.add_frames(&frames, functions);
        for SampledThread { process, tid, name } in threads {
            lock(&self.threads).add_sampled_thread(trace::Thread { process, tid, name });
        }
        let mut summary = SampleSummary { stop_ns: stops.total_ns, ..SampleSummary::default() };
        for sample in &samples {
            let stack = self.stacks[sample.stack.0 as usize];
            summary.functions.extend((!sample.is_remainder).then_some(stack.native_function));
            summary.total_ns += sample.weight_ns;
            summary.probe_ns += if stack.is_in_probe { sample.weight_ns } else { 0 };
        }
        samples.sort_by_key(|sample| (sample.process, sample.tid));
        for group in samples.chunk_by(|left, right| (left.process, left.tid) == (right.process, right.tid)) {
            let thread = lock(&self.threads).get_thread_id(group[0].process, group[0].tid);
            let group_samples = group.iter().map(|sample| CpuSample {
                ticks: sample.ticks,
                stack: StackId(sample.stack.0),
                weight_ns: sample.weight_ns,
                is_remainder: sample.is_remainder,
            });
            self.recorder.add_samples(group[0].process, thread, &group_samples.collect::<Vec<_>>());
        }
        summary
    }

    fn add_frames(&mut self, frames: &[SampledFrame], functions: &Mutex<FunctionRegistry>) {
        let registry = lock(functions);
        for frame in frames {
            let parent = self.stacks[frame.parent.0 as usize];
            self.stacks.push(match registry.get_kind(frame.function) {
                Some(FunctionKind::Native) => StackInfo { native_function: frame.function, is_in_probe: false },
                Some(FunctionKind::Overhead) => StackInfo { native_function: FunctionId::NONE, is_in_probe: true },
                _ => parent,
            });
        }
        drop(registry);
        self.recorder.add_stack_frames(frames.iter().map(|frame| StackFrame {
            parent: StackId(frame.parent.0),
            function: frame.function,
            line: frame.line,
        }));
    }
}

pub fn get_sampler_costs(status: &SamplerStatus) -> Option<SamplerCosts> {
    /// The interrupt also evicts the program's cache and TLB entries, which costs about as much again.
    const INDIRECT_COST_FACTOR: f64 = 2.0;
    let sample_seconds = INDIRECT_COST_FACTOR * status.cost_per_sample_ns.unwrap_or(0) as f64 / 1e9;
    status.kind.map(|_| SamplerCosts { period_seconds: 1.0 / f64::from(status.rate_hz), sample_seconds })
}

/// The catalog's description of the sampler, with its notes for the user.
pub struct SamplingDescription {
    recorder: Recorder,
    sampling: Mutex<Sampling>,
}

impl SamplingDescription {
    pub fn new(recorder: Recorder, is_whole_program: bool) -> Self {
        let description = Self { recorder, sampling: Mutex::default() };
        description.update(|sampling| sampling.is_whole_program = is_whole_program);
        description
    }

    fn update(&self, change: impl FnOnce(&mut Sampling)) {
        let mut sampling = lock(&self.sampling);
        change(&mut sampling);
        self.recorder.describe([CatalogEntry::Sampling(sampling.clone())]);
    }

    pub fn set_status(&self, status: &SamplerStatus) {
        self.update(|sampling| {
            sampling.rate_hz = status.rate_hz;
            sampling.sampler = status.kind.map(|kind| match kind {
                SamplerKind::Perf => trace::Sampler::Perf,
                SamplerKind::Ptrace => trace::Sampler::Ptrace,
            });
        });
        match (status.kind, &status.fallback_reason) {
            (Some(SamplerKind::Ptrace), Some(reason)) => self.add_note(format!("perf events are not used: {reason}")),
            (None, Some(reason)) => self.add_note(format!("no CPU samples are taken: {reason}")),
            _ => {}
        }
    }

    pub fn add_note(&self, note: String) {
        const MAX_NOTES: usize = 10;
        self.update(|sampling| {
            if sampling.notes.len() < MAX_NOTES && !sampling.notes.contains(&note) {
                sampling.notes.push(note);
            }
        });
    }
}

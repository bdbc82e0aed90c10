//! The messages between the controller and the ptrace server. Both run the same binary, so nothing is versioned.

use crate::address::{LinkAddr, TargetAddr};
use crate::arguments::{self, Signature};
use crate::clock::Clock;
use crate::elf::{FunctionIndex, MarkerKind};
use crate::modules::MappedModule;
use crate::process::status::Status;
use crate::process::{Pid, read_command_line};
use crate::sampler::{FunctionKind, SampleBatch, SamplerStatus, SamplingOptions};
use crate::select::{MarkerPattern, Selection};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use std::io::{self, Read, Write};
use std::time::Duration;

use crate::ids::{FunctionId, ModuleId, ProbeMode, ProcessId};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Options {
    /// The controller's process id.
    pub controller: u32,
    pub selection: Selection,
    /// Whether a pattern may match nothing yet.
    pub pending: bool,
    /// Under a budget, the rate of timed calls above which the agent demotes a thread's hottest functions by itself.
    pub max_calls_per_ms: Option<u64>,
    pub breakpoints: bool,
    pub rules: Vec<FunctionRule>,
    pub markers: Vec<MarkerPattern>,
    /// Whether perf counters are read around regions and the functions of [`RuleKind::Counters`].
    pub reads_counters: bool,
    pub direct_counters: crate::inject::DirectCounterPlan,
    pub follow: Option<Follow>,
    pub clock: Clock,
    /// `None` turns sampling off.
    pub sampling: Option<SamplingOptions>,
}

impl Options {
    /// That of `-f`, and those of the rules.
    pub fn list_selections(&self) -> impl Iterator<Item = &Selection> {
        [&self.selection].into_iter().chain(self.rules.iter().map(|rule| &rule.selection))
    }
}

/// A rule for the functions that `selection` matches. They are pinned to `ProbeMode::Timed`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionRule {
    pub selection: Selection,
    pub kind: RuleKind,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum RuleKind {
    Arguments(arguments::CaptureRequest),
    /// Only calls beneath these are timed.
    Root,
    /// Their calls are kept if they take longer than this.
    Slower(Duration),
    Counters,
}

impl RuleKind {
    /// The values to capture for the function `index` of `module`, if this rule captures any.
    pub(crate) fn get_signature(&self, module: &MappedModule, index: FunctionIndex) -> Option<Signature> {
        let Self::Arguments(request) = self else { return None };
        Some(request.signature.clone().unwrap_or_else(|| module.elf.get_signature(index)))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RuleMatch {
    pub function: FunctionId,
    /// An index into [`Options::rules`].
    pub rule_index: usize,
    pub signature: Option<Signature>,
}

/// Which children are traced too.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Follow {
    /// Process ids, and names of programs.
    pub except: Vec<String>,
}

impl Follow {
    /// Whether `except` matches `child`. A forking server may append the child's role to its command line.
    pub(crate) fn excludes(&self, child: Pid) -> bool {
        let list_names = || {
            let command = read_command_line(child).into_iter().next().unwrap_or_default();
            let name = Status::read(child).map(|status| status.name().to_owned()).unwrap_or_default();
            let words = command.split_whitespace().map(|word| word.rsplit('/').next().unwrap_or(word).to_owned());
            words.chain([child.to_string(), name, command.clone()]).collect::<Vec<_>>()
        };
        !self.except.is_empty() && list_names().iter().any(|name| self.except.contains(name))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Targets {
    Running(Vec<i32>),
    /// A child of the controller, which executes its command after [`ServerMessage::Seized`].
    Starting(i32),
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    Trace {
        targets: Targets,
        options: Box<Options>,
    },
    /// Removes the patches that a killed run has left.
    Restore {
        pid: i32,
    },
    /// The budget's request. It has no effect on pinned functions.
    SetModes(Vec<(FunctionId, ProbeMode)>),
    /// The user's request, which the budget cannot override. It also instruments functions that were not selected.
    PinModes(Vec<(FunctionId, ProbeMode)>),
    ListCallees(FunctionId),
    CaptureStacks,
    /// Describes all functions, including those that are not traced.
    DescribeAllFunctions,
    /// Answered with [`ServerMessage::Located`].
    Locate {
        functions: Vec<FunctionId>,
        sites: Vec<(ProcessId, u32, TargetAddr)>,
    },
    /// The controller will send no more requests about this ended process.
    Release(ProcessId),
    /// Restores every process. The buffers remain until the controller disconnects.
    Finish,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum ServerMessage {
    /// A slow step has started.
    Progress(String),
    Seized,
    /// At `ticks`, tracing waits for a process to wake, which may take for ever. `note` says so to the user.
    Waiting {
        ticks: u64,
        note: String,
    },
    /// The trace is incomplete, but the run continues.
    Warning(String),
    /// At the end of a run, a message for each pattern that has never matched.
    UnusedPatterns(Vec<String>),
    /// Some calls of these functions, or of any for `None`, were neither timed nor counted.
    MissedCalls(Option<Vec<FunctionId>>),
    /// The descriptor of the process's buffers is pending on the socket.
    Process(ProcessId, ProcessInfo),
    /// Precedes all samples, and is sent again when it changes.
    SamplerStatus(SamplerStatus),
    /// Precedes the process's first sample. [`Self::Process`] has the same id if the process is injected into too.
    SampledProcess(ProcessId, ProcessInfo),
    /// The process is only sampled, for this reason.
    NotInjected(ProcessId, String),
    Samples(SampleBatch),
    Module(ModuleId, ModuleInfo),
    /// A function may be described again, and then the later description holds.
    Functions(Vec<(FunctionId, FunctionInfo)>),
    /// The states that have changed, for whatever reason. They precede the reply to the request that changed them.
    ProbeStates(Vec<(FunctionId, ProbeState)>),
    /// The process's probes are enabled. Its buffers must not be read before this message.
    ProbesEnabled(ProcessId, TracingStart),
    /// The probes of all requested processes are enabled.
    Tracing {
        max_pause: Duration,
    },
    /// Answers [`Request::SetModes`].
    ModesSet,
    /// The duration of each stop of all threads of a process, since the previous such message.
    Stops(Vec<Duration>),
    Located {
        functions: Vec<(FunctionId, FunctionSource)>,
        sites: Vec<(ProcessId, u32, CallSiteInfo)>,
    },
    /// Comes before any record of these functions.
    RuleMatches(Vec<RuleMatch>),
    /// The sites of markers are numbered in the order of these descriptions.
    Markers(Vec<MarkerInfo>),
    ModesPinned,
    Callees(Vec<FunctionId>),
    /// For each process.
    Stacks(Result<Vec<crate::stacks::Snapshot>, String>),
    Ended(ProcessId, ProcessEnd),
    /// The answer to [`Request::Restore`].
    Restored {
        functions: usize,
    },
    /// The answer to [`Request::Finish`]; also sent when the server gets a termination signal or no process is left.
    Finished,
    /// The run has failed. Every process that could be restored has been.
    Failed(String),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ProcessEnd {
    Exited,
    Executed,
}

impl ProcessEnd {
    /// For a process whose address space has just been destroyed.
    pub(crate) fn detect(pid: Pid) -> Self {
        let is_alive = crate::process::find_proc_directory(pid).is_ok()
            && Status::read(pid).is_ok_and(|status| !status.has_exited());
        if is_alive { Self::Executed } else { Self::Exited }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub pid: i32,
    pub name: String,
    pub command: Vec<String>,
    pub parent: Option<ProcessId>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ModuleInfo {
    pub name: String,
    pub path: String,
    pub build_id: Vec<u8>,
    pub link_base: LinkAddr,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionInfo {
    pub kind: FunctionKind,
    /// `None` for a pseudo frame that belongs to no module.
    pub module: Option<ModuleId>,
    /// The file that the lines of its sampled frames are in.
    pub source_file: Option<String>,
    pub address: LinkAddr,
    pub size: u64,
    pub name: String,
    pub raw_name: String,
    pub aliases: Vec<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MarkerInfo {
    /// Includes the provider only for `MarkerKind::Point`.
    pub name: String,
    pub kind: MarkerKind,
    pub module: ModuleId,
    pub address: LinkAddr,
    pub arguments: Vec<arguments::Capture>,
}

/// The state of a function's probe that is in effect.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeState {
    /// Never `Timed` unless `status` is, and `Unpatched` if the function is skipped.
    pub mode: ProbeMode,
    /// The user or a rule has set `mode`.
    pub is_pinned: bool,
    pub status: InstrumentationStatus,
}

/// How a selected function can be instrumented, with the reason if it cannot be timed.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum InstrumentationStatus {
    Timed,
    Counted(String),
    Skipped(String),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TracingStart {
    pub ticks: u64,
    /// A handler that returns to one of these was entered by the kernel.
    pub signal_restorers: Vec<TargetAddr>,
    /// The address of the hardware breakpoint for counter snapshots.
    pub snapshot_address: TargetAddr,
    /// The calls in progress, outermost first, for each thread id in the target's namespace.
    pub running: Vec<(u32, Vec<RunningCall>)>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RunningCall {
    pub function: FunctionId,
    pub return_slot: TargetAddr,
    /// The value of `return_slot` for as long as the call runs.
    pub return_address: TargetAddr,
    /// The function's entry and the end of its code, as mapped.
    pub code_bounds: (TargetAddr, TargetAddr),
    /// It is the thread's outermost function outside the C library, such as `main`.
    pub is_thread_entry: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FunctionSource {
    pub line: Option<(String, u32)>,
    pub code_hash: u64,
    pub is_also_inlined: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CallSiteInfo {
    pub module: Option<ModuleId>,
    /// As linked if there is a module, and otherwise as mapped.
    pub return_address: u64,
    pub line: Option<(String, u32)>,
}

pub(crate) fn send(writer: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut frame = vec![0; 8];
    postcard::to_extend(message, &mut frame).map_err(io::Error::other)?;
    let length = frame.len() as u64 - 8;
    frame[..8].copy_from_slice(&length.to_le_bytes());
    writer.write_all(&frame)
}

pub(crate) fn receive<T: DeserializeOwned>(reader: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 8];
    reader.read_exact(&mut length)?;
    let mut body = vec![0; u64::from_le_bytes(length) as usize];
    reader.read_exact(&mut body)?;
    postcard::from_bytes(&body).map_err(io::Error::other)
}

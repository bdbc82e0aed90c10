//! The errors that prevent the server from tracing a process.

use super::memory_limit::MemoryLimitError;
use crate::inject::InjectError;
use crate::process::Pid;
use crate::process::access::AttachError;
use crate::select::UnmatchedPattern;
use std::io;

#[derive(Debug, thiserror::Error)]
pub enum ServerError {
    #[error(transparent)]
    Attach(#[from] AttachError),
    #[error("process {pid} is being traced by another attach{}; stop that one first", .holder.map(|holder| format!(" ({holder})")).unwrap_or_default())]
    AlreadyTraced { pid: Pid, holder: Option<Pid> },
    #[error("{}", .0.iter().map(ToString::to_string).collect::<Vec<_>>().join("\n"))]
    Unmatched(Vec<UnmatchedPattern>),
    #[error("process {0} has no C library that attach knows; `attach stacks` still works on it")]
    NoRuntime(Pid),
    #[error(
        "process {0} has executed a new program, and has not finished loading it; `attach stacks` shows whether it is \
         stopped or what it waits for"
    )]
    StillLoading(Pid),
    #[error(
        "the command ended while it was being loaded or initialised, or it is a static program without a C library; run \
         it by itself to see which, or use -f to trace its constructors"
    )]
    NeverStarted,
    #[error("`{pattern}` has no argument named `{name}`; there are {}", .names.join(", "))]
    NoSuchArgument { pattern: String, name: String, names: Vec<String> },
    #[error(transparent)]
    MemoryLimitError(#[from] MemoryLimitError),
    #[error("`{pattern}`: {problem}")]
    BadCondition { pattern: String, problem: String },
    #[error("{0}")]
    NoSuchMarker(String),
    #[error("`{0}` is a Go function, whose arguments cannot be recorded; trace it with -f instead")]
    GoArguments(String),
    #[error("none of the chosen functions can be traced: {0}")]
    NothingToTrace(String),
    #[error("cannot sample with perf events: {0}; leave out --sampler, or use --sampler ptrace")]
    NoPerfEvents(String),
    #[error("cannot trace process {pid}: {source}")]
    Inject { pid: Pid, source: InjectError },
}

impl ServerError {
    pub fn is_all_threads_asleep(&self) -> bool {
        matches!(self, Self::Inject { source: InjectError::AllThreadsAsleep(_), .. })
    }

    /// Reports that `pid` has exited instead of `source`, if it has: the original error would only mislead.
    pub fn from_inject_error(pid: Pid, source: InjectError) -> Self {
        match source {
            InjectError::Refused(error) => error.into(),
            InjectError::Io(error) if error.kind() == io::ErrorKind::PermissionDenied => {
                crate::process::access::explain_error(pid, &error).into()
            }
            source => match crate::process::access::check_access(pid) {
                Err(error @ (AttachError::NoSuchProcess(_) | AttachError::Exited(_))) => error.into(),
                _ => Self::Inject { pid, source },
            },
        }
    }
}

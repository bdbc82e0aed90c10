//! The controller: the process that the user starts, from spawning the ptrace server to finishing the trace.
//!
//! | Thread | Module | Job |
//! |---|---|---|
//! | The caller's | [`session`] | Starts and ends the recording, and flushes the trace |
//! | `dispatcher` | [`dispatcher`] | Reads the ptrace server's messages, and records CPU samples |
//! | `collector` | [`event_loop`] | Reads the probes' buffers, and keeps the overhead within the budget |

mod busy_children;
mod calibration;
mod collector;
mod controls;
mod dispatcher;
mod event_loop;
mod function_registry;
mod launch;
mod overhead;
mod perf_counters;
mod pipe_writer;
mod progress;
mod runtimes;
mod samples;
mod session;
mod source_locator;
mod startup;
mod supervisor;
mod thread_registry;
mod trace_file;
mod warnings;

pub use controls::SessionControls;
pub use function_registry::StatusCounts;
pub use launch::{CapturedOutput, EarlyFailure, SuspendedChild};
pub use overhead::get_agent_rate_limit;
pub use perf_counters::PerfCounters;
pub use progress::suppress_progress;
pub use session::{Session, SessionConfig};
pub use supervisor::SessionEvent;
pub use trace_file::TraceOutput;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Ignores poisoning: after a panic of one thread, the others still restore the target and finish the trace.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

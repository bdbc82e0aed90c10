//! The ptrace server: the process that performs every operation on the target, on behalf of the controller.
//!
//! It runs the same binary in its own session. A SIGKILL, a Ctrl-Z or a closed terminal therefore never hits it while
//! threads are stopped, and it restores the target as soon as the controller dies. If the server itself dies, the
//! patches remain, disabled, until the next `attach` removes them.

mod agent_requests;
mod candidate;
mod children;
mod client;
mod context;
mod error;
mod event_loop;
mod exec;
mod initial_calls;
mod initializers;
mod instrumenter;
mod leak_check;
mod libraries;
mod lock;
mod memory_limit;
mod probe_states;
mod process_handle;
mod registry;
mod request_listener;
mod restore;
mod sampling;
mod supervisor;
mod traced_process;
mod waiting;
mod waiting_tasks;

pub use client::{Client, MessageReceiver};
pub use event_loop::serve;

/// The first argument that starts the binary as the server. The second is the controller's process id.
pub const ARGUMENT: &str = "--ptrace-server-of";

//! Turns the events of many contexts into statistics and a file.
//!
//! ```text
//! events ─► merge ─► pairing ─► push and pop ─┬─► context tree ─► accumulator ─► summary
//!                    goroutines, replay ─┘    └─► encoder ─► slow calls, writer thread
//! ```
//!
//! Each context has a lock of its own. Whoever needs the statistics holds it only to move the newest sums out. Locks are
//! taken in this order: the accumulator, the list of contexts, a context, and then any one of the others.

mod accumulator;
mod aggregator;
mod call_stack;
mod context;
mod context_recorder;
mod context_tree;
mod counter_stack;
mod encoder;
mod fast_path;
mod flight_recorder;
mod lock;
mod merge;
mod overflow_timer;
mod packed_event;
mod pairing;
mod recorder;
mod replay;
mod shared_state;
mod slow_call_collector;
mod slow_call_decoder;
mod slow_call_store;
mod suspended_stacks;
mod tables;
mod tree_pool;
mod writer;

pub use context_recorder::{ContextRecorder, LockedContext};
pub use context_tree::Activity;
pub use packed_event::{EventSource, PackedEvent};
pub use recorder::Recorder;
pub(super) use replay::PackedKeys;

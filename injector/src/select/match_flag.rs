//! Remembers whether a pattern has matched anything, in any process or library.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

/// The clones of a pattern share one flag.
#[derive(Clone, Debug, Default)]
pub(super) struct MatchFlag(Arc<AtomicBool>);

impl MatchFlag {
    pub fn is_set(&self) -> bool {
        self.0.load(Ordering::Relaxed)
    }

    pub fn set(&self) {
        // Parallel jobs would contend for the cache line if each match wrote it.
        if !self.is_set() {
            self.0.store(true, Ordering::Relaxed);
        }
    }
}

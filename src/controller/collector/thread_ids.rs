//! Translates thread ids. Probes know a thread by its id in the target's PID namespace, which may not be ours.

use crate::controller::thread_registry::is_thread_alive;
use attach_injector::process::status::Status;
use attach_injector::process::{Pid, list_threads};
use rustc_hash::FxHashMap;

/// A listing can skip a thread while others exit, but hardly three times.
const MAX_LISTINGS: usize = 3;

pub struct ThreadIdMap {
    pid: Pid,
    /// From our ids to the target's, if they differ.
    namespace_tids: Option<FxHashMap<Pid, u32>>,
    remaining_listings: usize,
}

impl ThreadIdMap {
    pub fn new(pid: Pid) -> Self {
        let is_nested = Status::read(pid).is_ok_and(|status| status.is_in_nested_namespace());
        Self { pid, namespace_tids: is_nested.then(FxHashMap::default), remaining_listings: MAX_LISTINGS }
    }

    /// Allows new listings, which all threads that have started by now share, because most may have exited already.
    pub fn invalidate(&mut self) {
        self.remaining_listings = MAX_LISTINGS;
    }

    /// Our id for a thread. `None` if it has exited before we could find it.
    pub fn translate_tid(&mut self, namespace_tid: u32) -> Option<Pid> {
        let Some(namespace_tids) = &mut self.namespace_tids else {
            return i32::try_from(namespace_tid).ok().filter(|&tid| tid > 0).map(Pid::from_raw);
        };
        let find = |namespace_tids: &FxHashMap<Pid, u32>| {
            namespace_tids
                .iter()
                .find(|&(&tid, &candidate)| candidate == namespace_tid && is_thread_alive(tid))
                .map(|(&tid, _)| tid)
        };
        while self.remaining_listings > 0 {
            if let Some(tid) = find(namespace_tids) {
                return Some(tid);
            }
            self.remaining_listings -= 1;
            let get_pair = |tid| {
                Some((
                    tid,
                    namespace_tids.get(&tid).copied().or_else(|| Some(Status::read(tid).ok()?.get_namespace_id()))?,
                ))
            };
            *namespace_tids = list_threads(self.pid).unwrap_or_default().into_iter().filter_map(get_pair).collect();
        }
        find(namespace_tids)
    }
}

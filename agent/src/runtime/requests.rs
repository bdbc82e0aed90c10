//! Requests from the agent to the server.

use super::kernel::{self, Deadline, POLL_NANOSECONDS};
use super::state::{get_settings, get_shared, is_tracing_enabled};

use crate::abi::private::Hook;
use crate::abi::shared::{REQUESTS, RequestSlot, RequestState};
use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Analyzing a large library takes the server seconds.
const REQUEST_TIMEOUT_MS: u64 = 20_000;
const HEARTBEAT_TIMEOUT_MS: u64 = 300;
/// Thousands of children may wait for a free request, and their polling must leave the CPUs to the server.
const QUEUE_POLL_NANOSECONDS: u32 = 250_000_000;

fn follows_forks() -> bool {
    get_settings().follows_forks.load(Relaxed) != 0
}

/// Whether probes should record. In a forked child, the first caller waits for the server to attach to the child.
#[inline]
pub fn is_tracing() -> bool {
    is_tracing_enabled() || follows_forks() && wait_for_adoption()
}

/// The request goes through the parent's buffers, which the child still maps.
#[cold]
fn wait_for_adoption() -> bool {
    send_request(Hook::Forked, 0);
    if !is_tracing_enabled() {
        get_settings().follows_forks.store(0, Relaxed);
    }
    is_tracing_enabled()
}

/// Waits until the server is ready to follow this thread into its next program.
#[inline(always)]
pub fn report_exec() {
    if !follows_forks() {
        return;
    }
    // The server must seize this very thread, and Go without cgo caches no id for it.
    if get_settings().thread_id_offset.load(Relaxed) == 0 && get_settings().system_calls_forbidden.load(Relaxed) != 0 {
        get_shared().control.abandoned_requests.fetch_add(1, Relaxed);
    } else {
        send_request(Hook::Exec, 0);
    }
}

/// Blocks until the server has served the request, has died or is frozen, or until `REQUEST_TIMEOUT_MS` has passed.
#[inline(never)]
pub fn send_request(hook: Hook, value: u64) {
    let control = &get_shared().control;
    let is_listening = || (is_tracing_enabled() || follows_forks()) && control.is_server_alive();
    if is_listening() && !post_and_wait(hook, value, is_listening) && is_listening() {
        control.abandoned_requests.fetch_add(1, Relaxed);
    }
}

/// Returns whether the server has served the request.
#[inline(always)]
fn post_and_wait(hook: Hook, value: u64, is_listening: impl Fn() -> bool) -> bool {
    let control = &get_shared().control;
    let mut watchdog = Watchdog::start();
    let thread_id = kernel::get_kernel_thread_id().unwrap_or_else(kernel::get_cached_thread_id);
    let (request, posted) = loop {
        if let Some(claimed) = get_shared().requests.iter().find_map(claim_request) {
            break claimed;
        }
        let busy = &get_shared().requests[thread_id as usize % REQUESTS].state;
        let state = RequestState(busy.load(Relaxed));
        if !is_listening() || !state.is_free() && !watchdog.wait_for_change(busy, state, QUEUE_POLL_NANOSECONDS) {
            return false;
        }
    };
    request.thread_id.store(thread_id, Relaxed);
    request.hook.store(hook as u64, Relaxed);
    request.value.store(value, Relaxed);
    // Pairs with the server's load of the state.
    request.state.store(posted.0, Release);
    control.request_futex.fetch_add(1, Release);
    kernel::wake(&control.request_futex);
    // A forked child that has been given buffers of its own reads another word here.
    while request.state.load(Acquire) == posted.0 {
        if !is_listening() || !watchdog.wait_for_change(&request.state, posted, POLL_NANOSECONDS) {
            // Other requests are still of use when they are served late.
            if hook == Hook::Exec {
                let _ = request.state.compare_exchange(posted.0, posted.to_next_free().0, Relaxed, Relaxed);
            }
            return false;
        }
    }
    true
}

/// Returns the claimed slot, and the state value that posts it.
#[inline(always)]
fn claim_request(request: &RequestSlot) -> Option<(&RequestSlot, RequestState)> {
    let claim = |state| Some(RequestState(state)).filter(|state| state.is_free()).map(|free| free.to_claimed().0);
    Some((request, RequestState(request.state.try_update(Acquire, Relaxed, claim).ok()?).to_posted()))
}

/// Bounds a thread's wait for the server.
struct Watchdog {
    deadline: Deadline,
    heartbeat: u32,
    heartbeat_deadline: Deadline,
}

impl Watchdog {
    #[inline(always)]
    fn start() -> Self {
        Self {
            deadline: Deadline::in_milliseconds(REQUEST_TIMEOUT_MS),
            heartbeat: get_shared().control.server_heartbeat.load(Relaxed),
            heartbeat_deadline: Deadline::in_milliseconds(HEARTBEAT_TIMEOUT_MS),
        }
    }

    /// Sleeps briefly while `word` holds `state`. Returns false instead if the server is frozen or has taken too long.
    #[inline(always)]
    fn wait_for_change(&mut self, word: &AtomicU32, state: RequestState, timeout_ns: u32) -> bool {
        let control = &get_shared().control;
        let heartbeat = control.server_heartbeat.load(Relaxed);
        if heartbeat != self.heartbeat {
            self.heartbeat = heartbeat;
            self.heartbeat_deadline = Deadline::in_milliseconds(HEARTBEAT_TIMEOUT_MS);
        } else if self.heartbeat_deadline.has_passed() {
            control.server_frozen_at.store(heartbeat.wrapping_add(1), Relaxed);
        }
        let may_wait =
            control.server_frozen_at.load(Relaxed) != heartbeat.wrapping_add(1) && !self.deadline.has_passed();
        if may_wait {
            kernel::wait_for_change(word, state.0, timeout_ns);
        }
        may_wait
    }
}

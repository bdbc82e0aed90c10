//! Ensuring that neither a seccomp filter nor Syscall User Dispatch rejects a system call that we make in the target.

use super::{Agent, InjectError, Target, field};
use crate::arch::system_call;
use crate::process::seccomp::{Filters, SystemCall};
use crate::process::status::{SeccompMode, Status};
use crate::process::tracee::Tracee;
use crate::process::{Pid, has_worker_flags, inherited_filter, list_threads, ptrace};
use rustc_hash::FxHashMap;
use std::sync::{Mutex, MutexGuard};

/// What is known of a process's threads before any is stopped.
pub struct Sandbox {
    /// The threads under a seccomp filter that is not also our own, each with its number of filters.
    filtered: FxHashMap<Pid, u64>,
    /// A thread of `filtered`, its number of filters, and those filters as read during an earlier stop.
    known_filters: Option<(Pid, u64, Filters)>,
    /// Threads that have turned out to use Syscall User Dispatch, which only a stop can tell.
    dispatching: Mutex<Vec<Pid>>,
    pub has_shadow_stack: bool,
}

impl Sandbox {
    pub fn inspect(pid: Pid) -> Result<Self, InjectError> {
        let mut sandbox = Self {
            filtered: FxHashMap::default(),
            known_filters: None,
            dispatching: Mutex::default(),
            has_shadow_stack: false,
        };
        let mut has_free_thread = false;
        for thread in list_threads(pid)? {
            let Ok(status) = Status::read(thread) else { continue };
            sandbox.has_shadow_stack |= status.has_shadow_stack();
            match status.has_exited() || status.blocks_all_signals() && has_worker_flags(pid, thread) {
                true => {}
                false if is_filtered(thread, &status)? => {
                    _ = sandbox.filtered.insert(thread, status.get_number("Seccomp_filters"))
                }
                false => has_free_thread = true,
            }
        }
        match sandbox.filtered.keys().min() {
            Some(&thread) if !has_free_thread && !may_suspend_filters() => Err(explain_filter(thread)),
            _ => Ok(sandbox),
        }
    }

    /// Keeps the filters of the stopped `thread`, which may be asleep when they are needed.
    pub fn record_filters(&mut self, thread: Pid) {
        let count = self.filtered.get(&thread);
        self.known_filters = count.and_then(|&count| Some((thread, count, Filters::read(thread).ok()?)));
    }

    /// Inspects the process again. Filters can only be added, so the recorded ones hold while their number does.
    pub fn refresh(self, pid: Pid) -> Result<Self, InjectError> {
        let current = Self::inspect(pid)?;
        let known_filters = self.known_filters.filter(|(thread, count, _)| current.filtered.get(thread) == Some(count));
        Ok(Self { known_filters, ..current })
    }

    pub fn is_filtered(&self, thread: Pid) -> bool {
        self.filtered.contains_key(&thread)
    }

    fn lock_dispatching(&self) -> MutexGuard<'_, Vec<Pid>> {
        self.dispatching.lock().expect("never poisoned")
    }

    pub(super) fn is_known_to_dispatch(&self, thread: Pid) -> bool {
        self.lock_dispatching().contains(&thread)
    }

    pub(super) fn record_dispatching_thread(&self, thread: Pid) {
        self.lock_dispatching().push(thread);
    }

    /// Whether a stopped thread uses Syscall User Dispatch. The answer is remembered.
    pub(super) fn check_dispatch(&self, thread: Pid) -> bool {
        let dispatches = ptrace::dispatches_system_calls(thread) == Ok(true);
        self.lock_dispatching().extend(dispatches.then_some(thread));
        dispatches
    }

    /// Tells the agent whether a thread may sleep at a safepoint, from what is known without a stop.
    pub fn restrict_agent_before_stop(sandbox: Option<&Self>, agent: &Agent, target: Target) -> std::io::Result<()> {
        let is_forbidden =
            sandbox.is_none_or(|sandbox| !sandbox.filtered.is_empty()) || may_dispatch(target, &[], true);
        agent.write(target.memory, field!(persistent.settings.system_calls_forbidden), is_forbidden.into())
    }

    /// Tells the agent which of its system calls are safe in every thread. All are in `stopped`, unless `has_sleepers`.
    pub fn restrict_agent_system_calls(
        &self,
        agent: &Agent,
        target: Target,
        stopped: &[Tracee],
        has_sleepers: bool,
    ) -> std::io::Result<()> {
        let code = agent.get_symbol_address("attach_stubs").0;
        let call = |number, second| SystemCall { number, arguments: [code, second, 1, 0, 0, 0], instruction: code };
        let query = |number, first| SystemCall { arguments: [first, code, 0, 0, 0, 0], ..call(number, 0) };
        let required_calls = [
            call(system_call::GETTID, 0),
            call(system_call::FUTEX, libc::FUTEX_WAIT as u64),
            call(system_call::FUTEX, libc::FUTEX_WAKE as u64),
        ];
        let usage_queries = [
            query(system_call::GETRUSAGE, libc::RUSAGE_THREAD as u64),
            query(system_call::CLOCK_GETTIME, libc::CLOCK_THREAD_CPUTIME_ID as u64),
            query(system_call::CLOCK_GETTIME, libc::CLOCK_MONOTONIC as u64),
        ];
        let memory_reads = [call(system_call::PROCESS_VM_READV, code)];
        let readable = stopped.iter().map(Tracee::id).filter(|&thread| self.is_filtered(thread));
        let mut filters: FxHashMap<_, _> = readable.map(|thread| (thread, Filters::read(thread).ok())).collect();
        if let Some((thread, _, known)) = &self.known_filters {
            filters.entry(*thread).or_insert_with(|| Some(known.clone()));
        }
        let mut verdicts = [&required_calls[..], &usage_queries, &memory_reads].map(|calls| {
            filters.values().all(|it| it.as_ref().is_some_and(|filters| calls.iter().all(|call| filters.allows(call))))
        });
        // Only a stopped thread's filters can be read. Ones that allow even the reading of other processes' memory are
        // a container's, which every thread with as many filters has inherited.
        if has_sleepers && filters.len() < self.filtered.len() {
            let mut counts = self.filtered.values();
            let is_uniform = counts.next().is_some_and(|first| counts.all(|count| count == first));
            verdicts = [is_uniform && !filters.is_empty() && verdicts == [true; 3]; 3];
        }
        let [may_call, may_query_usage, may_read] = verdicts;
        // `may_read` vouches for the filters that could not be read. One that we share has allowed this call already,
        // since Rust's runtime makes it at start-up.
        let stack_query = query(system_call::SIGALTSTACK, 0);
        let may_query_stack = may_read && filters.values().flatten().all(|filters| filters.allows(&stack_query));
        let may_call = may_call && !may_dispatch(target, stopped, has_sleepers);
        let write = |offset, is_allowed: bool| agent.write(target.memory, offset, (!is_allowed).into());
        write(field!(persistent.settings.usage_queries_forbidden), may_query_usage)?;
        write(field!(persistent.settings.stack_queries_forbidden), may_query_stack)?;
        write(field!(persistent.settings.memory_reads_forbidden), may_read)?;
        write(field!(persistent.settings.system_calls_forbidden), may_call)
    }
}

fn may_dispatch(target: Target, stopped: &[Tracee], has_sleepers: bool) -> bool {
    let results: Vec<_> = stopped.iter().map(|it| ptrace::dispatches_system_calls(it.id())).collect();
    // Only a stopped thread tells, and only from Linux 6.4. A user of the feature catches SIGSYS, while Go catches
    // every signal.
    let is_unknown = has_sleepers || results.iter().any(Result::is_err);
    let catches_sigsys = || {
        Status::read(target.pid).is_ok_and(|status| status.get_mask("SigCgt") & 1 << (libc::SIGSYS - 1) != 0)
            && !target.modules.iter().any(|module| module.is_executable && module.elf.go_code().is_some())
    };
    results.contains(&Ok(true)) || is_unknown && kernel_has_user_dispatch() && catches_sigsys()
}

#[allow(unsafe_code)]
fn kernel_has_user_dispatch() -> bool {
    const PR_SET_SYSCALL_USER_DISPATCH: i32 = 59;
    // SAFETY: the call takes only integers, and disables a feature that is already disabled.
    unsafe { libc::prctl(PR_SET_SYSCALL_USER_DISPATCH, 0u64, 0u64, 0u64, 0u64) == 0 }
}

fn explain_filter(thread: Pid) -> InjectError {
    let is_uncomparable =
        |ours: Status| ours.seccomp_mode() != SeccompMode::Off && ours.get_field("Seccomp_filters").is_none();
    match Status::read(Pid::this()).is_ok_and(is_uncomparable) {
        true => InjectError::UncomparableSeccomp(thread),
        false => InjectError::UnknownSeccomp(thread),
    }
}

/// Prepares the stopped `thread` for our system calls. A suspension of its filter ends on detach.
pub(super) fn prepare_for_remote_calls(thread: Pid, options: i32) -> Result<(), InjectError> {
    if ptrace::dispatches_system_calls(thread) == Ok(true) {
        return Err(InjectError::SyscallUserDispatch(thread));
    }
    if !is_filtered(thread, &Status::read(thread)?)? {
        return Ok(ptrace::set_options(thread, options)?);
    }
    ptrace::set_options(thread, options | libc::PTRACE_O_SUSPEND_SECCOMP).map_err(|_| explain_filter(thread))
}

fn is_filtered(thread: Pid, status: &Status) -> Result<bool, InjectError> {
    match status.seccomp_mode() {
        SeccompMode::Off => Ok(false),
        SeccompMode::Strict => Err(InjectError::StrictSeccomp(thread)),
        SeccompMode::Filter => Ok(!inherited_filter::allows_injection(thread, status)),
    }
}

pub(super) fn may_suspend_filters() -> bool {
    const CAP_SYS_ADMIN: u64 = 1 << 21;
    Status::read(Pid::this())
        .is_ok_and(|ours| ours.get_mask("CapEff") & CAP_SYS_ADMIN != 0 && ours.seccomp_mode() == SeccompMode::Off)
}

//! Waiting for a process that is inside `execve` or its loader, and so has no complete program yet.

use super::{FileCache, MappedModule, list_mapped_modules, read_auxiliary_vector};
use crate::address::TargetAddr;
use crate::process::access::AttachError;
use crate::process::memory::Memory;
use crate::process::status::{BlockedState, Status};
use crate::process::{Pid, find_proc_directory, maps, read_stat_field};
use std::io;
use std::thread::sleep;
use std::time::{Duration, Instant};

/// How long to wait for a new program, unless its loader is of interest itself.
pub const EXEC_TIMEOUT: Duration = Duration::from_secs(10);
/// Nothing shows that a running thread is inside `execve`, so an error is final only if no new program appears within
/// this time.
const ERROR_CONFIRMATION_TIMEOUT: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
const START_STACK_FIELD: usize = 28;

/// The programs that some processes were running at one time.
#[derive(Default)]
pub struct ProgramWatch(Vec<(Pid, Option<Memory>)>);

impl ProgramWatch {
    /// Fails if one of the processes has executed another program since.
    pub fn check_unchanged(&self) -> Result<(), AttachError> {
        let is_replaced = |(pid, memory): &&(Pid, Option<Memory>)| {
            memory.as_ref().is_none_or(Memory::is_destroyed) && Memory::open(*pid).is_ok_and(|new| !new.is_destroyed())
        };
        self.0.iter().find(is_replaced).map_or(Ok(()), |&(pid, _)| Err(AttachError::KeepsExecuting(pid)))
    }
}

/// Runs `attempt` once `pids` have loaded their programs or `timeout` has passed. It is repeated if it fails while one
/// of them executes another program, since its error then describes neither program.
pub fn retry_across_exec<T, E: From<AttachError>>(
    pids: &[Pid],
    timeout: Duration,
    files: &mut FileCache,
    is_cancelled: impl Fn() -> bool,
    mut attempt: impl FnMut(&ProgramWatch) -> Result<T, E>,
) -> Result<T, E> {
    let deadline = Instant::now() + timeout;
    let may_wait = || Instant::now() < deadline && !is_cancelled();
    loop {
        let watch = ProgramWatch(pids.iter().map(|&pid| (pid, wait_until_loaded(pid, files, may_wait))).collect());
        let result = attempt(&watch);
        let confirmation_deadline = Instant::now() + ERROR_CONFIRMATION_TIMEOUT;
        while result.is_err() && watch.check_unchanged().is_ok() && Instant::now() < confirmation_deadline {
            sleep(POLL_INTERVAL);
        }
        if result.is_ok() || watch.check_unchanged().is_ok() {
            return result;
        }
        if !may_wait() {
            watch.check_unchanged()?;
        }
    }
}

/// Returns the address space of the program. Errors are left for the caller's own access to diagnose.
fn wait_until_loaded(pid: Pid, files: &mut FileCache, may_wait: impl Fn() -> bool) -> Option<Memory> {
    loop {
        let memory = Memory::open(pid).ok()?;
        let system_call = BlockedState::read(pid).and_then(|blocked| blocked.system_call);
        let is_starting = matches!(system_call, Some(libc::SYS_execve | libc::SYS_execveat))
            || matches!(list_loaded_modules(pid, &memory, files), Ok(None))
            || memory.is_destroyed();
        let can_progress = |status: Status| !status.is_stopped() && status.get_pid("TracerPid").is_none();
        if !(is_starting && may_wait() && Status::read(pid).is_ok_and(can_progress)) {
            return Some(memory);
        }
        sleep(POLL_INTERVAL);
    }
}

/// The modules of a process, or `None` while the kernel or the loader is still mapping or relocating its program.
pub fn list_loaded_modules(pid: Pid, memory: &Memory, files: &mut FileCache) -> io::Result<Option<Vec<MappedModule>>> {
    // Both precede the modules, so that those are complete if these say so. The kernel writes the vector last.
    if read_auxiliary_vector(&find_proc_directory(pid)?).first().is_some_and(|&(kind, _)| kind == libc::AT_NULL) {
        return Ok(None);
    }
    let initial_stack = TargetAddr(read_stat_field(pid, START_STACK_FIELD).unwrap_or(0));
    let first_return_address = TargetAddr(memory.read_u64(initial_stack - 8).unwrap_or(0));
    let mut read_modules = || list_mapped_modules(pid, &maps::read(pid)?, files);
    let modules = read_modules()?;
    let Some(loader) = modules.iter().find(|module| module.is_loader()) else { return Ok(Some(modules)) };
    if let Some(return_address) = loader.find_loader_return_address() {
        let has_library = modules.iter().any(|it| it.is_traceable() && !it.is_executable && !it.is_loader());
        let is_loading = first_return_address == return_address || first_return_address.0 == 0 && !has_library;
        return Ok((!is_loading).then_some(modules));
    }
    // musl sets `r_debug.r_version` last.
    let Some(pointer) = loader.find_exported_address("_dl_debug_addr") else { return Ok(Some(modules)) };
    let version = memory.read_u64(pointer).and_then(|debug| memory.read_u64(TargetAddr(debug)));
    version.is_ok_and(|version| version as u32 != 0).then(read_modules).transpose()
}

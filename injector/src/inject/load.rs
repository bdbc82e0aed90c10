//! Loading the agent: with the target's `dlopen` where possible, and otherwise by mapping its image directly.

use super::remote_call::Call;
use super::safe_point::acquire_at_safe_point;
use super::unwinders::{StaticUnwinder, has_no_unwinder};
use super::{Agent, CRuntime, Image, InjectError, RemoteThread, Sandbox, Target, c_runtime, field, transfer_code};
use crate::address::{LoadBias, PAGE_BYTES, TargetAddr};
use crate::modules::AGENT_NAME;
use attach_agent::IMAGE;
use attach_agent::abi::private::AgentData;
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use std::fs::File;
use std::sync::LazyLock;

const SCRATCH_BYTES: u64 = 512 * 1024;
/// The top of the scratch mapping holds the vector state, and above that the path and two spare words.
const VECTOR_STATE_BYTES: u64 = 32 * 1024;

/// The loader identifies libraries by path, so the path includes the version. It is also long enough to be overwritten
/// with the path at which debuggers find the file.
static VIRTUAL_PATH: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let version: String =
        Image::get().elf().build_id().unwrap_or_default().iter().map(|byte| format!("{byte:02x}")).collect();
    format!("/nonexistent/{AGENT_NAME}-{version}.so\0").into_bytes()
});

/// An initialized agent, and the thread that loaded it.
pub struct Loaded<'a> {
    pub agent: Agent,
    pub thread: RemoteThread<'a>,
}

/// Reuses the agent of an earlier run if there is one.
pub fn load<'a>(target: Target<'a>, runtime: CRuntime<'a>, sandbox: &Sandbox) -> Result<Loaded<'a>, InjectError> {
    let existing = Agent::find_all(target).pop();
    let unwinder = StaticUnwinder::find(runtime);
    // Under a shadow stack no call is timed, and glibc would switch it off for a library that is not marked for it.
    let needs_safe_point = !sandbox.has_shadow_stack
        && existing.is_none_or(|agent| !agent.unwinders_know_stubs)
        && (runtime.find_dlopen().is_some() || unwinder.is_some());
    let at_safe_point = if needs_safe_point { acquire_at_safe_point(target, runtime, sandbox)? } else { None };
    let may_call = at_safe_point.is_some();
    let mut thread = at_safe_point.map_or_else(|| RemoteThread::acquire_any(target, sandbox), Ok)?;
    let thread_id_offset = match existing {
        Some(agent) => agent.read(target.memory, field!(persistent.settings.thread_id_offset))?,
        None => c_runtime::find_thread_id_offset(&thread, runtime)?,
    };
    let agent = match (existing, unwinder) {
        (Some(agent), _) if !may_call => agent,
        (None, _) if !may_call => Agent::new(map_image(&mut thread)?, 0, has_no_unwinder(runtime)),
        (_, None) => match with_scratch_stack(&mut thread, runtime, load_with_dlopen)?.or(existing) {
            Some(agent) => agent,
            None => Agent::new(map_image(&mut thread)?, 0, false),
        },
        (_, Some(unwinder)) => {
            let bias = existing.map_or_else(|| map_image(&mut thread), |agent| Ok(agent.bias))?;
            let agent = Agent::new(bias, 0, true);
            with_scratch_stack(&mut thread, runtime, |thread, _, call| {
                let register = |(function, arguments)| thread.call(&Call { function, arguments, ..call }).map(drop);
                unwinder.list_registration_calls(&agent).into_iter().try_for_each(register)
            })?;
            agent
        }
    };
    if let Some((kind, location)) = crate::arch::find_pointer_guard(&runtime.library.elf, runtime.library.bias) {
        agent.write(target.memory, field!(persistent.settings.pointer_guard_location), location)?;
        agent.write(target.memory, field!(persistent.settings.pointer_guard_kind), kind as u64)?;
    }
    agent.initialize(target.memory, thread_id_offset)?;
    transfer_code::get_agent_code(&agent).prefer_in(target.pid);
    Ok(Loaded { agent, thread })
}

/// Maps a scratch stack, and passes `work` a template for calls that use it and preserve `errno` and `dlerror`.
fn with_scratch_stack<T>(
    thread: &mut RemoteThread,
    runtime: CRuntime,
    work: impl FnOnce(&mut RemoteThread, CRuntime, Call) -> Result<T, InjectError>,
) -> Result<T, InjectError> {
    let scratch = thread.map_anonymous(TargetAddr(0), SCRATCH_BYTES, libc::PROT_READ | libc::PROT_WRITE, 0)?;
    let spare = scratch + SCRATCH_BYTES - PAGE_BYTES;
    let path = spare + 16;
    let stack = spare - VECTOR_STATE_BYTES;
    let mut call = Call {
        function: TargetAddr(0),
        arguments: [path.0, 0, 0, 0],
        stack,
        errno: spare,
        dlerror_slot: spare + 8,
        virtual_path: None,
    };
    thread.target.memory.write(path, &VIRTUAL_PATH)?;
    if let Some(function) = runtime.get_symbol_address("__errno_location") {
        call.errno = TargetAddr(thread.call(&Call { function, ..call })?);
        call.dlerror_slot = runtime.find_pending_dlerror(call.errno).unwrap_or(call.dlerror_slot);
    }
    let result = work(thread, runtime, call);
    // A thread that is stuck in the call still needs its stack.
    if !matches!(result, Err(InjectError::Stuck(_))) {
        thread.unmap(scratch, SCRATCH_BYTES)?;
    }
    result
}

/// `None` if `dlopen` fails. `map_image` then either succeeds or reports the cause.
fn load_with_dlopen(
    thread: &mut RemoteThread,
    runtime: CRuntime,
    template: Call,
) -> Result<Option<Agent>, InjectError> {
    let Some((function, mode)) = runtime.find_dlopen() else { return Ok(None) };
    let call = Call {
        function,
        arguments: [template.arguments[0], mode, 0, 0],
        virtual_path: Some(&VIRTUAL_PATH),
        ..template
    };
    let memory = thread.target.memory;
    // musl gives no static thread-local storage to a late library, and glibc may have none left.
    let attempts: &[bool] = if runtime.is_glibc { &[true, false] } else { &[false] };
    for &uses_tls in attempts {
        let handle = thread.with_memfd(AGENT_NAME, |thread, file| {
            write_image(thread, &file, uses_tls).and_then(|()| thread.call(&call))
        })?;
        if handle != 0 {
            // Both libraries' handles begin like a `link_map`: the load bias, then the name.
            let bias = LoadBias(memory.read_u64(TargetAddr(handle))?);
            set_debugger_path(thread, TargetAddr(memory.read_u64(TargetAddr(handle) + 8)?), bias)?;
            hide_data_segment(thread, bias)?;
            make_sparse(thread, bias)?;
            return Ok(Some(Agent::new(
                bias,
                memory.read_u64(bias.to_target(Image::get().get_tls_offset_slot()))?,
                true,
            )));
        }
    }
    Ok(None)
}

/// Only for a newly loaded agent, whose data is all zeroes.
fn make_sparse(thread: &mut RemoteThread, bias: LoadBias) -> Result<(), InjectError> {
    thread.make_sparse(Agent::new(bias, 0, false).get_field_address(0), size_of::<AgentData>() as u64)
}

/// LeakSanitizer and conservative garbage collectors scan each segment that a library's headers declare as writable.
/// The agent's is large, and the recorded values in it would keep the program's garbage alive.
fn hide_data_segment(thread: &RemoteThread, bias: LoadBias) -> Result<(), InjectError> {
    let flags = bias.to_target(Image::get().get_data_flags_address());
    Ok(thread.target.memory.write_code(thread.id(), flags, &libc::PF_R.to_le_bytes())?)
}

/// Debuggers read the stubs' unwind tables from the file that the loader's list names.
fn set_debugger_path(thread: &RemoteThread, name: TargetAddr, bias: LoadBias) -> Result<(), InjectError> {
    let Target { pid, memory, .. } = thread.target;
    let mappings = crate::process::maps::read(pid)?;
    let code = crate::process::maps::find_containing(
        &mappings,
        bias.to_target(Image::get().get_symbol_address("attach_stubs")),
    );
    if let Some(code) = code.filter(|_| memory.read_up_to(name, VIRTUAL_PATH.len()) == *VIRTUAL_PATH) {
        memory.write(
            name,
            format!("/proc/{pid}/map_files/{:x}-{:x}\0", code.range.start.0, code.range.end.0).as_bytes(),
        )?;
    }
    Ok(())
}

/// Writes the agent's image to `file`, and seals the file against any change.
fn write_image(thread: &mut RemoteThread, file: &File, uses_tls: bool) -> Result<(), InjectError> {
    thread.write_memfd(file, IMAGE, 0)?;
    if !uses_tls {
        let relocation = Image::get().get_tls_relocation_range();
        thread.write_memfd(file, &vec![0; relocation.len()], relocation.start)?;
    }
    let seals = SealFlag::F_SEAL_WRITE | SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL;
    Ok(fcntl(file, FcntlArg::F_ADD_SEALS(seals)).map(drop)?)
}

/// The image needs no relocation, so its read-only segments are mapped into a reservation that serves as its data.
fn map_image(thread: &mut RemoteThread) -> Result<LoadBias, InjectError> {
    let elf = Image::get().elf();
    thread.with_memfd(AGENT_NAME, |thread, file| {
        write_image(thread, &file, false)?;
        let bytes = elf.extent().end.align_up(PAGE_BYTES).0;
        let bias = LoadBias(thread.map_anonymous(TargetAddr(0), bytes, libc::PROT_READ | libc::PROT_WRITE, 0)?.0);
        for segment in elf.segments().iter().filter(|segment| !segment.writable) {
            let start = segment.address.align_down(PAGE_BYTES);
            let protection = libc::PROT_READ | if segment.executable { libc::PROT_EXEC } else { 0 };
            let offset = segment.file_offset - (segment.address - start);
            thread.map_file(
                bias.to_target(start),
                segment.range().end - start,
                protection,
                libc::MAP_PRIVATE,
                offset,
            )?;
        }
        make_sparse(thread, bias).map(|()| bias)
    })
}

//! Bringing a process that is about to execute a program to the start of that program, and holding it there.
//!
//! No breakpoint is used, since our death would leave it armed, and no code is changed, since a constructor may hash
//! it. Function pointers are redirected instead: the return address and the result of the call in which glibc's loader
//! loads the program, or another loader's copy of the entry point; entries of the arrays of initializers; and in a
//! dynamic program `__libc_start_main` and its argument `main`.

use super::hold_stub::{HoldStub, MAX_STUB_BYTES, REPORT_SYSTEM_CALL, is_at_hold_point};
use super::initializers::{EarlyHold, FunctionSlot};
use super::{InjectError, RemoteThread, Target};
use crate::address::{PAGE_BYTES, TargetAddr};
use crate::arch::Registers;
use crate::arch::remote_call::HoldOrder;
use crate::elf::RelocationTarget;
use crate::modules::{self, FileCache, MappedModule};
use crate::process::memory::Memory;
use crate::process::ptrace::{self, Resume, Stop};
use crate::process::status::Status;
use crate::process::tracee::Tracee;
use crate::process::{Pid, access, maps, seccomp, selinux};
use crate::select::Selection;
use std::io;
use std::mem::offset_of;
use std::time::{Duration, Instant};

/// The time for the loader and the initializers. After it, the program is stopped wherever it is.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(10);
const STOP_TIMEOUT: Duration = Duration::from_secs(2);

/// A thread that is about to call `execve`.
pub struct StartingProcess {
    tracee: Tracee,
    process: Pid,
    deadline: Instant,
    /// Relative to the initializers.
    hold_order: HoldOrder,
    /// The address for the next stub in the current program, while a mapped page has space.
    next_stub: Option<TargetAddr>,
    skipped_initializers: Vec<TargetAddr>,
}

/// A new program, held stopped.
pub struct StartedProcess {
    /// Its main thread, which resumes when this is dropped.
    pub thread: Tracee,
    /// The start-up timed out, so the program may already have begun its work.
    pub is_late: bool,
    /// The initializers that may have run although the program was to be held before them.
    pub skipped_initializers: Vec<TargetAddr>,
}

type ReadModules<'a> = dyn FnMut() -> io::Result<Vec<MappedModule>> + 'a;

/// How a part of the start-up has ended.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Progress {
    Arrived,
    /// The program has replaced itself with another, which has not run yet.
    Executed,
    /// The thread has exited or timed out, or may not make a stub's system call.
    Abandoned,
}

impl StartingProcess {
    /// The thread stays stopped until `run_to_entry`.
    pub fn seize(thread: Pid) -> Result<Self, InjectError> {
        let process = Status::read(thread)?.get_pid("Tgid").unwrap_or(thread);
        let tracee = Tracee::stop(thread, STARTUP_TIMEOUT)?;
        ptrace::set_options(thread, libc::PTRACE_O_TRACEEXEC)?;
        let deadline = Instant::now() + STARTUP_TIMEOUT;
        Ok(Self {
            tracee,
            process,
            deadline,
            hold_order: HoldOrder::Before,
            next_stub: None,
            skipped_initializers: Vec::new(),
        })
    }

    pub fn get_thread(&self) -> Pid {
        self.tracee.id()
    }

    /// Runs the thread to the entry of its next `execve` or `execveat`, and returns its registers there.
    pub fn run_to_exec_call(&mut self) -> Result<Option<Registers>, InjectError> {
        while let Some(registers) = self.step()? {
            if is_in_exec(&registers) {
                return Ok(Some(registers));
            }
        }
        Ok(None)
    }

    /// With no pattern the program is held after its initializers, which may check its code, instead of before them.
    pub fn with_selection(self, selection: &Selection) -> Self {
        Self { hold_order: if selection.is_default() { HoldOrder::After } else { HoldOrder::Before }, ..self }
    }

    /// Runs the thread to the start of its new program. `None` if the thread exits or, unless `may_retry`, if its
    /// `execve` fails.
    pub fn run_to_entry(
        mut self,
        may_retry: bool,
        files: &mut FileCache,
    ) -> Result<Option<StartedProcess>, InjectError> {
        if !self.run_through_exec(may_retry)? {
            return Ok(None);
        }
        // A program that will be refused is held at once. `execve` may have changed its SELinux domain.
        let is_traceable =
            |pid| access::detect_unsupported_architecture(pid).is_none() && selinux::check_policy(pid).is_ok();
        while is_traceable(self.process) && self.run_startup(files)? == Progress::Executed {}
        let is_stopped = self.stop_thread()?;
        let is_late = Instant::now() >= self.deadline;
        Ok(is_stopped.then_some(StartedProcess {
            thread: self.tracee,
            is_late,
            skipped_initializers: self.skipped_initializers,
        }))
    }

    /// Holds the new program before its first instruction, for which nothing is written to it.
    pub fn run_to_exec(mut self) -> Result<Option<StartedProcess>, InjectError> {
        let is_stopped = self.run_through_exec(true)? && self.stop_thread()?;
        Ok(is_stopped.then_some(StartedProcess {
            thread: self.tracee,
            is_late: false,
            skipped_initializers: Vec::new(),
        }))
    }

    /// Runs a program that has just been executed.
    fn run_startup(&mut self, files: &mut FileCache) -> Result<Progress, InjectError> {
        self.next_stub = None;
        self.skipped_initializers.clear();
        let pid = self.process;
        let memory = Memory::open(self.process)?;
        let mut read_modules = || modules::list_mapped_modules(pid, &maps::read(pid)?, files);
        let target = Target { pid, memory: &memory, modules: &read_modules()? };
        let stack = self.tracee.get_registers()?.sp();
        let has_interpreter = find_auxiliary_slot(&memory, stack, libc::AT_BASE)
            .is_some_and(|slot| memory.read_u64(slot).is_ok_and(|base| base != 0));
        let entry_slot = find_auxiliary_slot(&memory, stack, libc::AT_ENTRY).filter(|_| has_interpreter);
        // Without an interpreter, this is `ld.so PROGRAM`.
        let loader = target.modules.iter().find(|module| module.is_loader());
        let is_dynamic = has_interpreter || loader.is_some();
        let progress = match (loader.and_then(MappedModule::find_loader_return_address), entry_slot) {
            (Some(return_address), _) => self.run_glibc_loader(target, stack, return_address, &mut read_modules)?,
            // The loader jumps to whatever the auxiliary vector names.
            (None, Some(slot)) => self.run_through_slots(target, &[FunctionSlot::absolute(slot)], HoldOrder::Before)?,
            (None, None) if is_dynamic => self.run_musl_loader(target, &mut read_modules)?,
            // A static program is at its entry point already, but probes need the thread pointer that it sets up.
            (None, None) => self.run_until(|_, registers| {
                let has_thread_pointer =
                    registers.thread_pointer().0 != 0 && registers.system_call_number() != libc::SYS_arch_prctl;
                Ok(has_thread_pointer.then_some(Progress::Arrived))
            })?,
        };
        if progress != Progress::Arrived {
            return Ok(progress);
        }
        let target = Target { pid, memory: &memory, modules: &read_modules()? };
        let Some(program) = target.modules.iter().find(|module| module.is_executable) else { return Ok(progress) };
        match (is_dynamic, self.hold_order) {
            (true, HoldOrder::After) => self.run_to_main(target, program),
            (true, _) => Ok(progress),
            // Its C library is still being set up here: from glibc 2.42 on, `malloc` would fault.
            (false, order) => self.run_through_slots(target, &find_initializer_slots(target, program, order), order),
        }
    }

    /// Runs to the program's entry point or, with [`HoldOrder::Before`], to an earlier initializer.
    ///
    /// The loader's entry point makes a call that loads the program and returns its entry point. It then enables the
    /// shadow stack, and runs `.preinit_array` and the initializers of the libraries.
    fn run_glibc_loader(
        &mut self,
        target: Target,
        initial_stack: TargetAddr,
        return_address: TargetAddr,
        read_modules: &mut ReadModules,
    ) -> Result<Progress, InjectError> {
        let slot = FunctionSlot::absolute(initial_stack - size_of::<u64>() as u64);
        let mut progress = self.run_until(|_, _| {
            Ok((slot.read_function(target.memory)? == return_address).then_some(Progress::Arrived))
        })?;
        if progress == Progress::Arrived {
            progress = self.run_through_slots(target, &[slot], HoldOrder::AtReturn)?;
        }
        if progress != Progress::Arrived {
            return Ok(progress);
        }
        let target = Target { modules: &read_modules()?, ..target };
        let registers = self.tracee.get_registers()?;
        let address = self.allocate_stub(target)?;
        let entry_stub = HoldStub::write(target, address, TargetAddr(registers.get_held_result()), HoldOrder::Before)?;
        self.tracee.set_registers(registers.with_held_result(address.0))?;
        let hold = if self.hold_order == HoldOrder::Before { EarlyHold::plan(target) } else { EarlyHold::default() };
        self.skipped_initializers = hold.skipped_functions;
        let progress = self.run_to_slots_or_stubs(target, &hold.slots, HoldOrder::Before, vec![entry_stub])?;
        // An initializer may install a seccomp filter before the entry point.
        if progress == Progress::Arrived && self.tracee.get_registers()?.pc() != entry_stub.hold_address {
            entry_stub.disable_report(target)?;
        }
        Ok(progress)
    }

    /// For `ld-musl PROGRAM`, which closes the program's file and then reads the entry point from its mapped header.
    /// Initializers run later.
    fn run_musl_loader(&mut self, target: Target, read_modules: &mut ReadModules) -> Result<Progress, InjectError> {
        let mut slot = None;
        let progress = self.run_until(|_, registers| {
            if registers.system_call_number() == libc::SYS_close {
                slot = read_modules()?.iter().find(|it| it.is_executable && !it.is_loader()).map(|program| {
                    FunctionSlot::relative(
                        program,
                        program.elf.extent().start + offset_of!(libc::Elf64_Ehdr, e_entry) as u64,
                    )
                });
            }
            Ok(slot.map(|_| Progress::Arrived))
        })?;
        match progress {
            Progress::Arrived => self.run_through_slots(target, slot.as_slice(), HoldOrder::Before),
            _ => Ok(progress),
        }
    }

    /// Start-up code chooses which initializers run: Free Pascal's ignores `.init_array`. All precede `main`.
    fn run_to_main(&mut self, target: Target, program: &MappedModule) -> Result<Progress, InjectError> {
        let slots = program.elf.list_relocations().filter_map(|slot| match slot.target {
            RelocationTarget::Symbol { name: b"__libc_start_main", .. } => Some(program.bias.to_target(slot.address)),
            _ => None,
        });
        let slots: Vec<_> = slots.map(FunctionSlot::absolute).collect();
        let progress = self.run_through_slots(target, &slots, HoldOrder::Before)?;
        if slots.is_empty() || progress != Progress::Arrived {
            return Ok(progress);
        }
        let registers = self.tracee.get_registers()?;
        // It may have entered a signal handler since.
        if !is_at_hold_point(target.memory, &registers) {
            return Ok(progress);
        }
        let address = self.allocate_stub(target)?;
        let stub = HoldStub::write(target, address, TargetAddr(registers.first_argument()), HoldOrder::Before)?;
        self.tracee.set_registers(registers.with_first_argument(address.0))?;
        self.run_to_stubs(target, &[stub])
    }

    /// Runs to the next system call stop or event stop. `None` on timeout or exit.
    fn step(&mut self) -> Result<Option<Registers>, InjectError> {
        loop {
            let resume_kind =
                if self.tracee.poll() == Some(Stop::Group) { Resume::Listen } else { Resume::UntilSystemCall };
            self.tracee.resume(resume_kind)?;
            match self.tracee.wait_until(self.deadline) {
                Some(Stop::SystemCall | Stop::Event(_)) => return Ok(Some(self.tracee.get_registers()?)),
                Some(Stop::Exited) | None => return Ok(None),
                Some(_) => {}
            }
        }
    }

    fn run_through_exec(&mut self, may_retry: bool) -> Result<bool, InjectError> {
        loop {
            let registers = self.step()?;
            // A thread that is not the first takes over the id of the process.
            if registers.is_none() && self.tracee.id() != self.process && self.tracee.poll() == Some(Stop::Exited) {
                self.tracee = Tracee::from_seized(self.process);
                self.tracee.wait_until(self.deadline);
            }
            if self.tracee.poll() == Some(Stop::Event(libc::PTRACE_EVENT_EXEC)) {
                return Ok(self.step()?.is_some());
            }
            let Some(registers) = registers else { return Ok(false) };
            // At the entry of a system call, its result reads as ENOSYS.
            if is_in_exec(&registers) && registers.system_call_result() != -i64::from(libc::ENOSYS) && !may_retry {
                return Ok(false);
            }
        }
    }

    /// Runs to the end of the first system call at whose entry or exit `check` gives a result.
    fn run_until(
        &mut self,
        mut check: impl FnMut(Pid, &Registers) -> Result<Option<Progress>, InjectError>,
    ) -> Result<Progress, InjectError> {
        while let Some(registers) = self.step()? {
            let progress = match self.tracee.poll() {
                Some(Stop::Event(libc::PTRACE_EVENT_EXEC)) => Some(Progress::Executed),
                _ => check(self.tracee.id(), &registers)?,
            };
            match progress {
                Some(Progress::Abandoned) => break,
                Some(progress) => return Ok(self.step()?.map_or(Progress::Abandoned, |_| progress)),
                None => {}
            }
        }
        Ok(Progress::Abandoned)
    }

    /// Runs until the thread goes through the function pointer in one of `slots`. With none it stays where it is.
    fn run_through_slots(
        &mut self,
        target: Target,
        slots: &[FunctionSlot],
        order: HoldOrder,
    ) -> Result<Progress, InjectError> {
        if slots.is_empty() {
            return Ok(Progress::Arrived);
        }
        self.run_to_slots_or_stubs(target, slots, order, Vec::new())
    }

    fn run_to_slots_or_stubs(
        &mut self,
        target: Target,
        slots: &[FunctionSlot],
        order: HoldOrder,
        mut stubs: Vec<HoldStub>,
    ) -> Result<Progress, InjectError> {
        let mut originals = Vec::new();
        for &slot in slots {
            let address = self.allocate_stub(target)?;
            let original = slot.read_function(target.memory)?;
            stubs.push(HoldStub::write(target, address, original, order)?);
            originals.push((slot, original));
            slot.write_function(target, address)?;
        }
        let progress = self.run_to_stubs(target, &stubs)?;
        if progress != Progress::Executed && self.tracee.poll() != Some(Stop::Exited) {
            originals.into_iter().try_for_each(|(slot, original)| slot.write_function(target, original))?;
        }
        Ok(progress)
    }

    /// Leaves the thread stopped, unless it has exited or has executed another program.
    fn run_to_stubs(&mut self, target: Target, stubs: &[HoldStub]) -> Result<Progress, InjectError> {
        let progress = self.run_until(|thread, registers| {
            if forbids_report(thread, registers) {
                return Ok(Some(Progress::Abandoned));
            }
            Ok(stubs.iter().any(|stub| stub.hold_address == registers.pc()).then_some(Progress::Arrived))
        })?;
        if progress == Progress::Executed {
            return Ok(progress);
        }
        if !self.stop_thread()? {
            return Ok(Progress::Abandoned);
        }
        if progress == Progress::Abandoned {
            stubs.iter().try_for_each(|stub| stub.disable_report(target))?;
        }
        Ok(progress)
    }

    fn allocate_stub(&mut self, target: Target) -> Result<TargetAddr, InjectError> {
        let stub = match self.next_stub {
            Some(stub) => stub,
            None => {
                let protection = libc::PROT_READ | libc::PROT_EXEC;
                let page = RemoteThread::from_stopped(target, target.pid)?.map_anonymous(
                    TargetAddr(0),
                    PAGE_BYTES,
                    protection,
                    0,
                )?;
                self.tracee.invalidate_stop();
                // Restoring the thread has cleared its options.
                ptrace::set_options(target.pid, libc::PTRACE_O_TRACEEXEC)?;
                page
            }
        };
        self.next_stub = Some(stub + MAX_STUB_BYTES).filter(|next| !next.0.is_multiple_of(PAGE_BYTES));
        Ok(stub)
    }

    /// Brings the thread to a plain stop. Returns false if it has exited.
    fn stop_thread(&mut self) -> Result<bool, InjectError> {
        if self.tracee.poll().is_none() {
            self.tracee.interrupt();
        }
        match self.tracee.advance_to_interrupt_stop(Instant::now() + STOP_TIMEOUT) {
            Err(_) if self.tracee.poll() == Some(Stop::Exited) => Ok(false),
            result => Ok(result.map(|()| true)?),
        }
    }
}

fn is_in_exec(registers: &Registers) -> bool {
    [libc::SYS_execve, libc::SYS_execveat].contains(&registers.system_call_number())
}

/// Whether the system call at which `thread` is stopped has sandboxed it, so that a stub's could kill it.
fn forbids_report(thread: Pid, registers: &Registers) -> bool {
    [libc::SYS_prctl, libc::SYS_seccomp].contains(&(registers.system_call_number()))
        && !seccomp::permits_injected(thread, REPORT_SYSTEM_CALL, registers)
}

/// The function pointers that a static program's C library calls first to initialize it, or the one that it calls last.
fn find_initializer_slots(target: Target, program: &MappedModule, order: HoldOrder) -> Vec<FunctionSlot> {
    let Target { memory, modules, .. } = target;
    let elf = &program.elf;
    // Go's own linker starts a program without the C library.
    let is_started_by_c_library = elf.interpreter().is_none() && !elf.is_go_without_cgo() && elf.soname().is_none();
    let slots = match order {
        HoldOrder::After => [None, elf.get_init_array().map(|array| array.end - size_of::<u64>() as u64)],
        // musl ignores `.preinit_array`.
        _ => [elf.get_preinit_array(), elf.get_init_array()].map(|array| Some(array?.start)),
    };
    // A relocation that is still to come would overwrite the stub's address, or add to it.
    let is_relocated = |slot: &TargetAddr| {
        memory.read_u64(*slot).is_ok_and(|function| modules.iter().any(|it| it.has_code_at(TargetAddr(function))))
    };
    let slots = slots.into_iter().flatten().map(|slot| program.bias.to_target(slot));
    slots.filter(|slot| is_started_by_c_library && is_relocated(slot)).map(FunctionSlot::absolute).collect()
}

/// The address of the value of the auxiliary vector entry `kind`, on a new program's `stack`.
fn find_auxiliary_slot(memory: &Memory, stack: TargetAddr, kind: u64) -> Option<TargetAddr> {
    let mut words = crate::unwind::StackMemory::new(memory);
    let mut address = stack + 8 * (words.read_u64(stack)? + 2);
    while words.read_u64(address)? != 0 {
        address = address + 8;
    }
    let mut entries = (0..).map(|index| address + 8 + 16 * index);
    let entry =
        entries.find(|&entry| words.read_u64(entry).is_none_or(|found| found == kind || found == libc::AT_NULL))?;
    (words.read_u64(entry)? == kind).then_some(entry + 8)
}

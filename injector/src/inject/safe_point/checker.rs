//! Whether a thread may be in the middle of the loader or the allocator, according to its stack.

use crate::address::{LinkAddr, PAGE_BYTES, TargetAddr};
use crate::inject::{CRuntime, Target, unwinders};
use crate::modules::MappedModule;
use crate::process::status::BlockedState;
use crate::runtimes::sanitizers;
use crate::unwind::{DwarfRegisters, StackMemory, Unwinder, UnwoundFrame, Walk, WalkEnd};
use rustc_hash::FxHashSet;
use std::cell::OnceCell;

const ALLOCATOR: &[&str] = &[
    "malloc",
    "calloc",
    "realloc",
    "reallocarray",
    "free",
    "memalign",
    "aligned_alloc",
    "posix_memalign",
    "valloc",
    "pvalloc",
    "malloc_trim",
    "malloc_stats",
    "malloc_info",
    "mallinfo",
    "mallinfo2",
    "mallopt",
    "mallocx",
    "rallocx",
    "sdallocx",
    "dallocx",
    "_Znwm",
    "_Znam",
    "_ZdlPv",
    "_ZdaPv",
    "_ZdlPvm",
    "_ZdaPvm",
];
const LOADER: &[&str] =
    &["dlopen", "dlmopen", "dlclose", "dlsym", "dlvsym", "dladdr", "dladdr1", "dlinfo", "dlerror", "dl_iterate_phdr"];
/// These hold locks that the loader or an unwinder's registry takes, or run during the start-up or exit of the process.
const OTHER_LOCK_HOLDERS: &[&str] = &[
    "__libc_setup_tls",
    "__libc_early_init",
    "fork",
    "exit",
    "quick_exit",
    "abort",
    "pthread_create",
    "pthread_exit",
    "pthread_detach",
    "setuid",
    "setgid",
    "seteuid",
    "setegid",
    "setreuid",
    "setregid",
    "setresuid",
    "setresgid",
    "setgroups",
    "__cxa_thread_atexit_impl",
    "_Unwind_Find_FDE",
    "__register_frame_info",
    "__deregister_frame_info",
];

pub(super) struct SafePointChecker<'a> {
    target: Target<'a>,
    runtime: CRuntime<'a>,
    /// The module whose `malloc` the loader calls.
    allocator: &'a MappedModule,
    /// That module contains a sanitizer's runtime, which intercepts most of the C library.
    has_sanitizer: bool,
    /// Where that is the executable, the functions of it that the allocator can reach.
    allocator_functions: OnceCell<FxHashSet<LinkAddr>>,
    unwinder: Unwinder,
}

fn is_loader(runtime: CRuntime, module: &MappedModule) -> bool {
    runtime.is_glibc && runtime.loader.is_some_and(|loader| loader.bias == module.bias)
}

impl<'a> SafePointChecker<'a> {
    pub fn new(target: Target<'a>, runtime: CRuntime<'a>) -> Self {
        let allocator = runtime.find_allocator(target.modules);
        Self {
            target,
            runtime,
            allocator,
            has_sanitizer: !runtime.includes(allocator) && sanitizers::has_runtime(&allocator.elf),
            allocator_functions: OnceCell::new(),
            unwinder: Unwinder::new(target.modules),
        }
    }

    fn walk(&mut self, registers: &crate::arch::Registers) -> Walk {
        let walk = self.unwinder.walk(DwarfRegisters::from(registers), &mut StackMemory::new(self.target.memory));
        self.trim_guessed_frames(
            walk,
            is_waiting(registers).then_some((
                registers.system_call_number(),
                [registers.system_call_arguments()[0], registers.system_call_arguments()[1]],
            )),
        )
    }

    fn walk_blocked(&mut self, blocked: &BlockedState) -> Walk {
        let registers = DwarfRegisters::from_pc_and_sp(blocked.pc, blocked.sp);
        let walk = self.unwinder.walk_guessing_registers(registers, &mut StackMemory::new(self.target.memory));
        self.trim_guessed_frames(
            walk,
            blocked.system_call.map(|call| (call, [blocked.arguments[0], blocked.arguments[1]])),
        )
    }

    /// musl and Go have no unwind tables, and a guess often finds the stale frames of a `malloc`. But neither holds
    /// a lock of the C library while it runs the program's code, or waits for anything but such a lock.
    /// `waits_in` is a system call and its first arguments.
    fn trim_guessed_frames(&self, mut walk: Walk, waits_in: Option<(i64, [u64; 2])>) -> Walk {
        let Some(innermost) = walk.frames.first() else { return walk };
        let certain_count = walk.frames.iter().position(UnwoundFrame::is_guess).unwrap_or(walk.frames.len());
        let is_in_go = self.find_module(innermost).is_some_and(|own| own.elf.is_go(own.bias.to_link(innermost.pc)));
        let runs_program =
            certain_count > 1 && (self.runtime.loader.is_none() || !self.is_in(innermost, self.runtime.library));
        let holds_no_lock = match waits_in {
            Some(_) if is_in_go => true,
            Some((libc::SYS_futex, [word, operation])) => {
                self.is_application_futex_on_musl(TargetAddr(word), operation)
            }
            Some(_) => !self.runtime.is_glibc && !self.runtime.is_loading(self.target.memory),
            None => !self.runtime.is_glibc && runs_program,
        };
        if holds_no_lock && !walk.frames.iter().any(|frame| frame.is_signal_trampoline || frame.interrupted_by_signal) {
            walk.frames.truncate(certain_count);
            walk.end = WalkEnd::Outermost;
        }
        walk
    }

    /// Every lock that musl's loader takes is a variable of the library, and whoever holds one waits only for
    /// another such. That cannot be said of an allocator that the program supplies.
    fn is_application_futex_on_musl(&self, futex: TargetAddr, operation: u64) -> bool {
        let library = &self.runtime.library.range;
        self.runtime.is_dynamic_musl()
            && matches!(operation as i32 & libc::FUTEX_CMD_MASK, libc::FUTEX_WAIT | libc::FUTEX_WAIT_BITSET)
            && self.allocator.range == *library
            && !library.contains(&futex)
    }

    fn is_in_c_library(&self, frame: &UnwoundFrame) -> bool {
        self.find_module(frame)
            .is_some_and(|module| self.runtime.includes(module) || module.elf.soname() == Some("libdl.so.2"))
    }

    fn find_module(&self, frame: &UnwoundFrame) -> Option<&'a MappedModule> {
        self.target.modules.get(frame.module?)
    }

    fn is_in(&self, frame: &UnwoundFrame, module: &MappedModule) -> bool {
        self.find_module(frame).is_some_and(|own| own.range == module.range)
    }

    fn is_named(&self, frame: &UnwoundFrame, names: &[&str]) -> bool {
        let Some(module) = self.find_module(frame) else { return false };
        let address = module.bias.to_link(frame.instruction());
        let find = |name| {
            if self.runtime.loader.is_some() {
                module.elf.find_exported_symbol(name)
            } else {
                module.elf.find_symbol(name)
            }
        };
        let may_define = self.is_in_c_library(frame) || module.name.starts_with("libgcc");
        may_define && names.iter().filter_map(|name| find(name)).any(|symbol| address - symbol.address < symbol.size)
    }

    fn is_in_loader(&self, frame: &UnwoundFrame) -> bool {
        self.find_module(frame).is_some_and(|module| is_loader(self.runtime, module)) || self.is_named(frame, LOADER)
    }

    fn is_in_allocator(&self, frame: &UnwoundFrame) -> bool {
        if self.is_named(frame, ALLOCATOR) {
            return true;
        }
        if self.has_sanitizer || !self.is_in(frame, self.allocator) || self.is_in(frame, self.runtime.library) {
            return false;
        }
        let elf = &self.allocator.elf;
        let reachable = || {
            let roots = ALLOCATOR.iter().filter_map(|name| elf.find_function(elf.find_symbol(name)?.address));
            let reached =
                elf.get_planner().find_reachable_functions(&roots.map(|function| function.index).collect::<Vec<_>>());
            reached.into_iter().map(|index| elf.functions().get(index).address).collect()
        };
        let function = || elf.find_function(self.allocator.bias.to_link(frame.instruction()));
        !self.allocator.is_executable
            || function()
                .is_none_or(|function| self.allocator_functions.get_or_init(reachable).contains(&function.address))
    }

    fn is_in_sanitizer(&self, frame: &UnwoundFrame) -> bool {
        let MappedModule { elf, bias, is_executable, .. } = self.allocator;
        let function = || elf.find_function(bias.to_link(frame.instruction()));
        self.is_in(frame, self.allocator)
            && (!is_executable || function().is_some_and(|it| it.list_raw_names().any(sanitizers::is_runtime_function)))
    }

    /// A sanitizer makes its own system calls. So it holds no lock where it has started a thread's function, nor while
    /// it waits in a function of the C library that it has intercepted.
    fn may_hold_sanitizer_lock(&self, frames: &[UnwoundFrame], is_waiting: bool) -> bool {
        let is_program = |frame: &UnwoundFrame| !self.is_in_c_library(frame) && !self.is_in_sanitizer(frame);
        let Some(outermost) = frames.iter().rposition(is_program) else { return true };
        let waits_in_c_library = is_waiting
            && self.is_in_c_library(&frames[0])
            && !frames[1..].iter().any(|frame| frame.interrupted_by_signal);
        !waits_in_c_library && frames[..outermost].iter().any(|frame| self.is_in_sanitizer(frame))
    }

    fn may_hold_lock(&self, walk: &Walk, is_waiting: bool) -> bool {
        if self.has_sanitizer && self.may_hold_sanitizer_lock(&walk.frames, is_waiting) {
            return true;
        }
        // The outermost frame may be the loader's entry point, which holds nothing once it has started the program.
        let count = walk.frames.len().saturating_sub(usize::from(walk.is_complete())).max(1);
        walk.frames.iter().take(count).any(|frame| {
            self.is_in_loader(frame)
                || self.is_in_allocator(frame)
                || self.is_named(frame, OTHER_LOCK_HOLDERS)
                || self.is_in_static_unwinder(frame)
        })
    }

    fn is_in_static_unwinder(&self, frame: &UnwoundFrame) -> bool {
        let program = self.runtime.library;
        let function = || program.elf.find_function(program.bias.to_link(frame.instruction()));
        self.runtime.loader.is_none()
            && function().is_some_and(|it| it.list_raw_names().any(unwinders::may_hold_registration_lock))
    }

    pub fn may_be_blocked_with_lock(&mut self, blocked: &BlockedState) -> bool {
        let walk = self.walk_blocked(blocked);
        self.may_hold_lock(&walk, blocked.system_call.is_some())
    }

    pub fn is_safe(&mut self, registers: &crate::arch::Registers, accept_partial_stack: bool) -> bool {
        let walk = self.walk(registers);
        let is_at_safe_instruction = |(index, frame): (usize, &UnwoundFrame)| match index {
            0 => is_waiting(registers) || self.is_outside_library(&walk.frames),
            _ => {
                !frame.interrupted_by_signal
                    || self.is_outside_library(&walk.frames[index..])
                    || self.follows_system_call(frame)
            }
        };
        (walk.is_complete() || accept_partial_stack)
            && !self.may_hold_lock(&walk, is_waiting(registers))
            && walk.frames.iter().enumerate().all(is_at_safe_instruction)
            && !self.waits_for_internal_lock(registers, &walk.frames)
    }

    /// In a stripped C library, internal functions that were entered by tail calls cannot be identified. Only an
    /// exported function that the program called directly is known not to be the allocator.
    fn is_outside_library(&self, frames: &[UnwoundFrame]) -> bool {
        let inside = frames.iter().take_while(|frame| {
            self.is_in_c_library(frame) || self.find_module(frame).is_some_and(|module| module.is_vdso)
        });
        self.runtime.loader.is_none()
            || inside
                .last()
                .is_none_or(|entry| self.is_named(entry, &["clock_gettime", "pthread_spin_lock", "sched_yield"]))
    }

    fn follows_system_call(&self, frame: &UnwoundFrame) -> bool {
        self.target.memory.read(frame.pc - 2, 2).is_ok_and(|bytes| bytes == crate::arch::SYSTEM_CALL_INSTRUCTION)
            && self.is_named(frame, &["pause", "sigsuspend", "poll", "epoll_wait", "select", "clock_nanosleep", "read"])
    }

    /// The C library's own locks are plain futex waits, and so are the program's mutexes.
    fn waits_for_internal_lock(&self, registers: &crate::arch::Registers, frames: &[UnwoundFrame]) -> bool {
        if registers.system_call_number() == libc::SYS_futex && self.runtime.is_dynamic_musl() {
            let is_in_library = frames.first().is_some_and(|frame| self.is_in_c_library(frame));
            return is_in_library
                && !self.is_application_futex_on_musl(
                    TargetAddr(registers.system_call_arguments()[0]),
                    registers.system_call_arguments()[1],
                );
        }
        let operation = registers.system_call_arguments()[1] as i32 & libc::FUTEX_CMD_MASK;
        let program_locks = [
            "pthread_mutex_lock",
            "pthread_mutex_timedlock",
            "pthread_cond_wait",
            "pthread_cond_timedwait",
            "pthread_join",
            "pthread_barrier_wait",
            "sem_wait",
            "sem_timedwait",
            "syscall",
        ];
        let mut inside = frames.iter().take_while(|frame| self.is_in_c_library(frame)).peekable();
        registers.system_call_number() == libc::SYS_futex
            && operation == libc::FUTEX_WAIT
            && self.runtime.loader.is_some()
            && inside.peek().is_some()
            && !inside.any(|frame| self.is_named(frame, &program_locks))
    }

    /// Whether a sleeping thread is inside the loader or the C library's allocator.
    pub fn is_blocked_with_lock(&mut self, blocked: &BlockedState) -> bool {
        let walk = self.walk_blocked(blocked);
        self.holds_library_lock(&walk)
    }

    /// The same for a thread that job control has stopped, which may be at any instruction.
    pub fn is_stopped_with_lock(&mut self, registers: &crate::arch::Registers) -> bool {
        let walk = self.walk(registers);
        self.holds_library_lock(&walk) || !is_waiting(registers) && !self.is_safe(registers, true)
    }

    fn holds_library_lock(&self, walk: &Walk) -> bool {
        let inner = walk.frames.split_last().map_or(&[][..], |(_, inner)| inner);
        inner.iter().any(|frame| self.is_in_loader(frame) || self.is_named(frame, ALLOCATOR))
    }
}

/// Whether the thread is in a system call that programs use to wait or for I/O, and that the allocator does not use.
fn is_waiting(registers: &crate::arch::Registers) -> bool {
    use libc::*;
    let call = registers.system_call_number();
    let waits = [
        SYS_poll,
        SYS_ppoll,
        SYS_select,
        SYS_pselect6,
        SYS_epoll_wait,
        SYS_epoll_pwait,
        SYS_epoll_pwait2,
        SYS_nanosleep,
        SYS_clock_nanosleep,
        SYS_restart_syscall,
        SYS_pause,
        SYS_rt_sigsuspend,
        SYS_rt_sigtimedwait,
        SYS_wait4,
        SYS_waitid,
        SYS_accept,
        SYS_accept4,
        SYS_connect,
        SYS_recvmsg,
        SYS_recvmmsg,
        SYS_readv,
        SYS_flock,
        SYS_fcntl,
        SYS_semop,
        SYS_semtimedop,
        SYS_msgrcv,
        SYS_msgsnd,
        SYS_mq_timedreceive,
        SYS_io_getevents,
        SYS_io_uring_enter,
        SYS_futex,
        SYS_fsync,
        SYS_fdatasync,
        SYS_pread64,
        SYS_pwrite64,
        SYS_sendfile,
        SYS_splice,
        SYS_getppid,
        SYS_write,
        SYS_writev,
        SYS_preadv2,
        SYS_pwritev2,
        SYS_copy_file_range,
        SYS_sendto,
        SYS_sendmsg,
        SYS_sendmmsg,
        SYS_recvfrom,
    ];
    // The allocator opens and reads a few files of the kernel's, which are short and never block.
    let is_large_read =
        [SYS_read, SYS_getrandom].contains(&call) && registers.system_call_result() >= PAGE_BYTES as i64;
    let is_blocked = registers.will_restart();
    waits.contains(&call) || is_large_read || is_blocked && [SYS_read, SYS_open, SYS_openat, SYS_ioctl].contains(&call)
}

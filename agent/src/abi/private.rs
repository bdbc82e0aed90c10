//! The agent's private memory, which only the target and its ptracer can write.

use super::record::{CODE_BITS, Code, MAX_FUNCTIONS};
use super::shared::{MAX_SITES, MAX_THREADS, Shared};
use core::sync::atomic::{AtomicU8, AtomicU16, AtomicU32, AtomicU64};

pub const MAX_PROBES: usize = 1 << 20;
pub const SITE_INDEX_ENTRIES: usize = 2 * MAX_SITES;
pub const UNSAFE_CALLER_CACHE: usize = 1024;
pub const MAX_SAFE_RANGES: usize = 1 << 16;
pub const PROGRAM_WORDS: usize = 1 << 20;
/// The last stubs lead to an exit probe that knows its function, and can thus capture results.
pub const CAPTURE_SITES: usize = 1 << 13;
pub const PLAIN_SITES: usize = MAX_SITES - CAPTURE_SITES;
pub const MAX_GO_RELOCATIONS: usize = 1 << 20;
pub const MAX_FAULT_RELOCATIONS: usize = 1 << 20;

/// All of the agent's data, in its `.bss`. Pages that are never touched cost nothing.
#[repr(C, align(4096))]
pub struct AgentData {
    pub persistent: PersistentState,
    /// Marked `MADV_WIPEONFORK`, which disables the probes in a forked child.
    pub run: RunState,
    /// Each tracing run maps its own file over this.
    pub shared: Shared,
}

/// The state that outlives a tracing run, as stubs and trampolines do.
#[repr(C, align(4096))]
pub struct PersistentState {
    pub settings: Settings,
    pub sites_used: AtomicU32,
    /// Space for the arguments and results of remote system calls.
    pub scratch: [AtomicU64; 8],
    /// The `struct object` with which a static program's libgcc registers the agent's unwind tables.
    pub unwinder_object: [AtomicU64; 16],
    /// Describes the restartable sequence that reads a counter page.
    pub counter_page_rseq: super::perf_counters::RseqDescriptor,
    /// The address of the thread-local storage that refers to each [`crate::abi::shared::ThreadState`]. The next run
    /// clears it, and cannot find that of a sleeping thread otherwise.
    pub thread_locals: [AtomicU64; MAX_THREADS],
    pub unsafe_callers: [AtomicU64; UNSAFE_CALLER_CACHE],
    /// The address of each probe's displaced instructions. It is set before the function is patched, and never changes.
    pub resume_addresses: [AtomicU64; MAX_PROBES],
    /// Stub `i` returns to `sites[i]`, which is set once and never changes.
    pub sites: [AtomicU64; MAX_SITES],
    /// An open-addressing hash table from a return address to its index in `sites`. The indirection keeps the used
    /// stubs contiguous, in few cache lines and pages.
    pub site_index: [AtomicU32; SITE_INDEX_ENTRIES],
    pub capture_sites_used: AtomicU32,
    /// The probe that each capture site is for.
    pub capture_probes: [AtomicU32; CAPTURE_SITES],
    /// As `site_index`, from a return address and a probe.
    pub capture_index: [AtomicU32; 2 * CAPTURE_SITES],
    /// The start and end of each code range whose return addresses may be redirected.
    pub safe_ranges: DoubleBufferedTable<MAX_SAFE_RANGES>,
    /// Maps between the original and relocated addresses of displaced instructions, in both directions. See
    /// [`FROM_ORIGINAL`].
    pub fault_relocations: DoubleBufferedTable<MAX_FAULT_RELOCATIONS>,
    /// Maps overwritten instructions of Go code to their relocated copies, for goroutines that were preempted there.
    pub go_relocations: DoubleBufferedTable<MAX_GO_RELOCATIONS>,
}

/// Marks the keys of [`PersistentState::fault_relocations`] that are original addresses.
pub const FROM_ORIGINAL: u64 = 1 << 63;

/// Written by the server while tracing is disabled.
#[repr(C)]
pub struct Settings {
    /// A [`LocalStorage`], and zero until the agent is ready for use.
    pub local_storage: AtomicU64,
    /// The offset of the agent's thread-local storage from the thread pointer.
    pub tls_offset: AtomicU64,
    /// The offset of the C library's cached thread id from the thread pointer.
    pub thread_id_offset: AtomicU64,
    /// The vDSO's `clock_gettime`, or 0 to use `rdtsc`.
    pub clock_function: AtomicU64,
    pub ticks_per_millisecond: AtomicU64,
    /// The rate at which a thread may time calls of [`RunState::rate_limited_probes`], or 0 for no limit.
    pub calls_per_millisecond: AtomicU64,
    /// The rate limit of the whole process is this multiple of a thread's.
    pub cpu_count: AtomicU64,
    /// Nonzero if a seccomp filter or Syscall User Dispatch might reject the agent's system calls.
    pub system_calls_forbidden: AtomicU64,
    /// Nonzero if a seccomp filter might reject `process_vm_readv`.
    pub memory_reads_forbidden: AtomicU64,
    /// Nonzero if a seccomp filter might reject `getrusage` or `clock_gettime`.
    pub usage_queries_forbidden: AtomicU64,
    /// Nonzero if a seccomp filter might reject `sigaltstack`.
    pub stack_queries_forbidden: AtomicU64,
    /// Nonzero if only the calls beneath [`crate::abi::capture::CaptureConfig::ROOT`] functions are timed.
    pub needs_root: AtomicU64,
    /// The address of the loader's `r_state`, or 0.
    pub loader_state: AtomicU64,
    /// Nonzero if a forked child, in which tracing is disabled, should request to be traced.
    pub follows_forks: AtomicU64,
    /// Changes with each change of the patches, and thus identifies those of a forked child. The agent never reads it.
    pub patch_epoch: AtomicU64,
    /// The address of the newest block of the server's journal. The agent never reads it.
    pub journal: AtomicU64,
    /// Nonzero when every unwinder in the target can find the stubs' tables. The agent never reads it.
    pub unwinders_know_stubs: AtomicU64,
    /// A [`PointerGuardKind`], or 0 if the guard's location is not known.
    pub pointer_guard_kind: AtomicU64,
    pub pointer_guard_location: AtomicU64,
}

/// How [`Settings::pointer_guard_location`] leads to the word with which glibc mangles the pointers in a `jmp_buf`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PointerGuardKind {
    /// An offset from the thread pointer.
    ThreadOffset = 1,
    /// The guard's address.
    Direct = 2,
    /// The address of a slot that holds the guard's address.
    Indirect = 3,
    /// The C library stores the pointers as they are, as musl does.
    Unmangled = 4,
}

/// How a probe finds its thread's [`crate::abi::shared::ThreadLocal`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalStorage {
    InitialExec = 1,
    /// In [`Shared::keyed_locals`], by thread id.
    Keyed = 2,
}

/// A table of pairs, sorted by their first word, that the server replaces while probes read it. The server fills the
/// inactive half and then increments `version`, whose low bit selects the active half.
#[repr(C)]
pub struct DoubleBufferedTable<const CAPACITY: usize> {
    pub version: AtomicU8,
    pub halves: [SortedPairs<CAPACITY>; 2],
}

#[repr(C)]
pub struct SortedPairs<const CAPACITY: usize> {
    pub length: AtomicU64,
    pub pairs: [[AtomicU64; 2]; CAPACITY],
}

/// The state of one tracing run. Most tables are indexed by probe number, which a trampoline keeps permanently, while
/// function ids are assigned in each run.
#[repr(C, align(4096))]
pub struct RunState {
    /// A [`TracingState`].
    pub tracing_state: AtomicU32,
    /// A [`Descriptor`] each.
    pub descriptors: [AtomicU32; MAX_PROBES],
    /// [`COUNT_INLINE`] plus a byte offset into the counter tables, where the trampoline may count by itself.
    pub inline_counts: [AtomicU64; MAX_PROBES],
    /// 1 plus the column of the counter tables, for each [`crate::abi::shared::UntimedReason`].
    pub counter_columns: [[AtomicU16; 4]; MAX_PROBES],
    /// A [`crate::abi::capture::CaptureConfig`] each.
    pub capture_configs: [AtomicU64; MAX_PROBES],
    pub programs: [AtomicU64; PROGRAM_WORDS],
    /// By function id: its probe number plus 1 if the rate limit may demote it to counting, and scratch space for its
    /// calls in a chunk.
    pub rate_limited_probes: [AtomicU32; MAX_FUNCTIONS as usize],
    pub chunk_call_counts: [AtomicU8; MAX_FUNCTIONS as usize],
    /// As [`crate::abi::shared::ThreadState::token_bucket_ticks`], for all threads together.
    pub token_bucket_ticks: AtomicU64,
    pub direct: super::perf_counters::DirectCounters,
    pub safepoints: SafepointState,
}

/// What `safepoint.s` shares with the server.
#[repr(C, align(64))]
pub struct SafepointState {
    /// Threads wait until the cycle counter has passed both, so a server that dies holds none for long. Another process
    /// cannot write a word atomically, so the server extends one while the other is valid.
    pub deadlines: [AtomicU64; 2],
    /// Nonzero once a thread has given up the cycle counter, and so would fault at a safepoint.
    pub is_clock_disabled: AtomicU64,
    /// How many threads have reached a safepoint, by a hash of their stack pointer.
    pub counters: [AtomicU32; Self::COUNTER_COUNT],
}

impl SafepointState {
    pub const COUNTER_COUNT: usize = 1 << 14;
    pub const HASH_FACTOR: u64 = 0x9e37_79b9_7f4a_7c15;
    pub const HASH_SHIFT: u32 = u64::BITS - Self::COUNTER_COUNT.ilog2();
    pub const POLL_INTERVAL_NS: u32 = 400_000;

    pub const fn get_counter_index(stack_pointer: u64) -> usize {
        (stack_pointer.wrapping_mul(Self::HASH_FACTOR) >> Self::HASH_SHIFT) as usize
    }
}

/// A flag in both a probe's word and a thread's word. If both have it, their sum carries and is a counter's address.
pub const COUNT_INLINE: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TracingState {
    Disabled = 0,
    Enabled = 1,
    /// The assembly reads only the TSC, so with another clock every probe takes the slow path.
    EnabledSlowPath = 2,
}

/// What a probe does: nothing if 0, and otherwise record its [`Code`] unless a flag is set.
///
/// Another process cannot write four bytes atomically, so all that changes while the target runs is within one byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Descriptor(pub u32);

impl Descriptor {
    pub const COUNT: u32 = 1 << 24;
    pub const IDLE: u32 = 1 << 25;
    pub const HAS_CAPTURE: u32 = 1 << 26;

    pub const fn code(self) -> Code {
        Code(self.0 & ((1 << CODE_BITS) - 1))
    }
}

/// The action at the entry of a hooked function, whether or not it is traced. It is also the type of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[repr(u8)]
pub enum Hook {
    /// Counts a call where a probe may not touch the flags.
    Count,
    /// The function reads its return address: give it the true one.
    RevealCaller,
    /// The loader has changed, or is about to change, its list of libraries.
    LibrariesChanged,
    /// The function may start a child that shares this thread's memory.
    Clone,
    /// The C library's `clone`, whose third argument says what the child shares.
    CloneWithFlags,
    /// The C library's `syscall`.
    SystemCall,
    Prctl,
    Sigaction,
    /// `longjmp` and its variants.
    LongJump,
    /// glibc's `setcontext`.
    SetContext,
    /// libgcc's `_Unwind_SetIP`: an exception is about to land.
    Landing,
    /// `execve` or `execveat` comes next, when children are followed. This hook may be in the middle of a function.
    Exec,
    /// Request only: a forked child asks to be traced.
    Forked,
    /// `_exit`, which ends all calls in progress.
    Exit,
    /// Request only: a thread needs its counter pages, or could not read them.
    Counters,
    /// V8 is about to map a copy of its builtins, or has done so and not yet run them.
    CopiesChanged,
    /// Request only: the initializers of the libraries that a thread loaded have returned.
    InitializersReturned,
    /// A function of a module with LeakSanitizer that may start a child. As a request: that child will use ptrace.
    LeakCheck,
}

impl Hook {
    const ALL: [Self; 18] = [
        Self::Count,
        Self::RevealCaller,
        Self::LibrariesChanged,
        Self::Clone,
        Self::CloneWithFlags,
        Self::SystemCall,
        Self::Prctl,
        Self::Sigaction,
        Self::LongJump,
        Self::SetContext,
        Self::Landing,
        Self::Exec,
        Self::Forked,
        Self::Exit,
        Self::Counters,
        Self::CopiesChanged,
        Self::InitializersReturned,
        Self::LeakCheck,
    ];

    pub fn from_number(number: u64) -> Option<Self> {
        Self::ALL.into_iter().find(|&hook| hook as u64 == number)
    }

    /// The word that a trampoline pushes for the agent.
    pub const fn with_probe(self, probe: u32) -> u32 {
        probe << 8 | self as u32
    }
}

/// The synchronous signals: SIGILL, SIGTRAP, SIGBUS, SIGFPE and SIGSEGV.
pub const FAULT_SIGNALS: [u64; 5] = [4, 5, 7, 8, 11];

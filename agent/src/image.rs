//! Links the image: gives the assembly files the layouts' offsets and the addresses of the slow paths.
#![allow(unsafe_code)]

use crate::abi::private::{AgentData, Descriptor, SITE_INDEX_ENTRIES, SafepointState, TracingState};
use crate::abi::record::{CODE_BITS, Code, SITE_BITS, STACK_SHIFT};
use crate::abi::shared::{Cursor, KEYED_LOCALS, MAX_SITES, ThreadLocal, ThreadState};
use crate::abi::x86_64::{RED_ZONE_BYTES, RemoteCallHeader, TransferFrame, spill};
use crate::arch;
use crate::go::abi::{self as go, goroutine};
use crate::runtime::{call_sites, faults, hooks, initializers, markers, probes, state, unwinding};
use core::arch::global_asm;
use core::mem::offset_of;

const _: () = assert!(Descriptor::COUNT >= 1 << CODE_BITS && size_of::<ThreadLocal>() == 32);

global_asm!(
    include_str!("arch/x86_64/macros.s"),
    include_str!("arch/x86_64/probes.s"),
    include_str!("arch/x86_64/stubs.s"),
    include_str!("go/x86_64.s"),
    include_str!("arch/x86_64/hooks.s"),
    include_str!("arch/x86_64/markers.s"),
    include_str!("arch/x86_64/safepoint.s"),
    include_str!("arch/x86_64/transfers.s"),
    include_str!("arch/x86_64/remote_call.s"),
    REMOTE_CALL_HEADER_BYTES = const size_of::<RemoteCallHeader>(),
    REMOTE_CALL_REGISTERS = const offset_of!(RemoteCallHeader, registers),
    REMOTE_CALL_SIGNAL_MASK = const offset_of!(RemoteCallHeader, signal_mask),
    TRANSFER_FRAME_BYTES = const size_of::<TransferFrame>(),
    TRANSFER_SYSTEM_CALL = const offset_of!(TransferFrame, system_call),
    TRANSFER_ARGUMENTS = const offset_of!(TransferFrame, arguments),
    TRANSFER_POLL_DESCRIPTOR = const offset_of!(TransferFrame, poll_descriptor),
    TRANSFERRED_COUNT = const offset_of!(TransferFrame, transferred_count),
    TRANSFER_NEXT_PIECE = const offset_of!(TransferFrame, next_piece),
    TRANSFER_REMAINING_PIECES = const offset_of!(TransferFrame, remaining_piece_count),
    TRANSFER_SAVED_ARGUMENTS = const offset_of!(TransferFrame, saved_arguments),
    TRANSFER_RETURN_ADDRESS = const offset_of!(TransferFrame, return_address),
    SAFEPOINT_DEADLINES = const offset_of!(AgentData, run.safepoints.deadlines),
    SAFEPOINT_COUNTERS = const offset_of!(AgentData, run.safepoints.counters),
    SAFEPOINT_HASH_FACTOR = const SafepointState::HASH_FACTOR,
    SAFEPOINT_HASH_SHIFT = const SafepointState::HASH_SHIFT,
    SAFEPOINT_POLL_NS = const SafepointState::POLL_INTERVAL_NS,
    SYSTEM_CALLS_FORBIDDEN = const offset_of!(AgentData, persistent.settings.system_calls_forbidden),
    FUTEX = const crate::abi::x86_64::system_call::FUTEX,
    data = sym state::DATA,
    enter = sym probes::enter::<false>,
    enter_with_capture = sym probes::enter::<true>,
    count = sym probes::count,
    leave = sym probes::leave,
    leave_with_capture = sym probes::leave_with_capture,
    personality = sym unwinding::personality,
    enter_initializers = sym initializers::enter_initializers,
    leave_initializers = sym initializers::leave_initializers,
    dispatch = sym hooks::dispatch,
    marker = sym markers::record,
    get_original_address = sym faults::get_original_address,
    get_resume_address = sym faults::get_resume_address,
    CONTEXT_RIP = const arch::CONTEXT_PC_OFFSET,
    TRACING_STATE = const offset_of!(AgentData, run.tracing_state),
    FOLLOWS_FORKS = const offset_of!(AgentData, persistent.settings.follows_forks),
    TRACING_ENABLED = const TracingState::Enabled as u32,
    DESCRIPTORS = const offset_of!(AgentData, run.descriptors),
    INLINE_COUNTS = const offset_of!(AgentData, run.inline_counts),
    CAPTURE_CONFIGS = const offset_of!(AgentData, run.capture_configs),
    PROGRAMS = const offset_of!(AgentData, run.programs),
    PROGRAM_WORDS = const crate::abi::private::PROGRAM_WORDS,
    CAPTURE_INDEX = const offset_of!(AgentData, persistent.capture_index),
    CAPTURE_PROBES = const offset_of!(AgentData, persistent.capture_probes),
    VALUE = const Code::VALUE.0,
    TLS_OFFSET = const offset_of!(AgentData, persistent.settings.tls_offset),
    THREAD_ID_OFFSET = const offset_of!(AgentData, persistent.settings.thread_id_offset),
    RESUMES = const offset_of!(AgentData, persistent.resume_addresses),
    SITES = const offset_of!(AgentData, persistent.sites),
    SITE_INDEX = const offset_of!(AgentData, persistent.site_index),
    SITE_INDEX_ENTRIES = const SITE_INDEX_ENTRIES,
    HASH_FOLD_SHIFT = const call_sites::HASH_FOLD_SHIFT,
    COLLISION_STRIDE = const call_sites::COLLISION_STRIDE,
    MAX_SITES = const MAX_SITES,
    PLAIN_SITES = const crate::abi::private::PLAIN_SITES,
    STUB_RETURN = const arch::STUB_RETURN_OFFSET,
    KEYED = const offset_of!(AgentData, shared.keyed_locals ),
    KEYED_LOCALS = const KEYED_LOCALS,
    SLOTS = const offset_of!(AgentData, shared.slots),
    LOCAL_BYTES = const size_of::<ThreadLocal>(),
    LOCAL_COUNTERS = const offset_of!(ThreadLocal, counters),
    LOCAL_THREAD = const offset_of!(ThreadLocal, thread),
    LOCAL_KEY = const offset_of!(ThreadLocal, key),
    CURSOR = const offset_of!(ThreadState, cursor),
    CURSOR_STEP = const Cursor::STEP,
    SITE_BITS = const SITE_BITS,
    STACK_SHIFT = const STACK_SHIFT,
    FIRST_ENTRY = const Code::FIRST_ENTRY,
    CODE_LIMIT = const 1 << CODE_BITS,
    EXIT = const Code::EXIT.0,
    SPILL_RAX = const spill::RAX,
    SPILL_PROBE = const spill::PROBE,
    RED_ZONE = const RED_ZONE_BYTES,
    go_record_event = sym crate::go::probes::record_event,
    UNWOUND = const Code::UNWOUND.0,
    HAS_CAPTURE = const Descriptor::HAS_CAPTURE,
    UNCOUNTED_CALLS = const offset_of!(AgentData, shared.control.uncounted_calls),
    GO_STACK_BOTTOM = const goroutine::STACK_BOTTOM,
    GO_STACK_TOP = const goroutine::STACK_TOP,
    GO_THREAD = const goroutine::THREAD,
    GO_SAVED_STACK_POINTER = const goroutine::SAVED_STACK_POINTER,
    GO_KEY_SHIFT = const go::KEY_SHIFT,
    GO_KEY_MARK_BIT = const ThreadLocal::RUNTIME_KEY_FLAG.ilog2(),
    GO_DEPTH_BITS = const go::DEPTH_BITS,
    GO_RELOCATIONS_VERSION = const offset_of!(AgentData, persistent.go_relocations.version),
    GO_RELOCATIONS_HALVES = const offset_of!(AgentData, persistent.go_relocations.halves),
    GO_RELOCATIONS_HALF_BYTES = const size_of::<crate::abi::private::SortedPairs<{ crate::abi::private::MAX_GO_RELOCATIONS }>>(),
);

#[cfg(agent_image)]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    unsafe extern "C" {
        /// Defined nowhere: the image links only while no path through the agent can panic.
        safe fn the_agent_must_not_panic() -> !;
    }
    the_agent_must_not_panic()
}

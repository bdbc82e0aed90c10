//! Allocates chunks for a process's threads on demand, within one quota for all processes.

use attach_agent::abi::record::SLOT_BYTES;
use attach_agent::abi::shared::{
    COUNTER_TABLES, Chunk, LARGE_CHUNKS, MAX_THREADS, RESERVE_CHUNKS, SMALL_CHUNKS, Shared, Slots,
};
use attach_injector::inject::Buffers;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

const MIN_THREADS_FOR_RESERVE: usize = 8;
const INITIAL_CHUNKS: usize = 16;
const FIRST_PROCESS_INITIAL_CHUNKS: usize = 64;
/// The collector starts only after every thread's stack has been unwound, so more threads need more initial chunks.
const THREADS_PER_INITIAL_LARGE_CHUNK: usize = 16;

/// The bytes of chunks that all processes together may still allocate.
#[derive(Clone)]
pub struct MemoryQuota(Arc<AtomicUsize>);

impl Default for MemoryQuota {
    fn default() -> Self {
        Self(Arc::new(size_of::<Slots>().into()))
    }
}

/// The indices of the size classes.
const SMALL: usize = 0;
const LARGE: usize = 1;
const RESERVE: usize = 2;

#[derive(Clone, Copy)]
struct SizeClass {
    chunk: fn(usize) -> Chunk,
    max_count: usize,
    /// More are added when fewer than this are free.
    min_free_count: usize,
    allocated_count: usize,
}

pub struct ChunkPool {
    pub buffers: Arc<Buffers>,
    classes: [SizeClass; 3],
    quota: MemoryQuota,
    charged_bytes: usize,
}

impl ChunkPool {
    pub fn new(buffers: Buffers, quota: MemoryQuota, thread_count: usize) -> Self {
        buffers.free_threads.0.iter().for_each(|word| word.store(u64::MAX, Relaxed));
        buffers.free_counter_tables.0.iter().for_each(|word| word.store(u64::MAX, Relaxed));
        const { assert!(MAX_THREADS.is_multiple_of(64) && COUNTER_TABLES.is_multiple_of(64)) };
        let small = SizeClass {
            chunk: Chunk::small,
            max_count: SMALL_CHUNKS - RESERVE_CHUNKS,
            min_free_count: 8,
            allocated_count: 0,
        };
        let large = SizeClass { chunk: Chunk::large, max_count: LARGE_CHUNKS, min_free_count: 16, allocated_count: 0 };
        let classes = [
            small,
            large,
            SizeClass { chunk: Chunk::reserve, max_count: RESERVE_CHUNKS, min_free_count: 0, allocated_count: 0 },
        ];
        // The first process needs enough to last until the collector has started. Later ones are mostly short-lived
        // children, and get large chunks once they have used a few small ones.
        let is_first = quota.0.load(Relaxed) == size_of::<Slots>();
        let mut pool = Self { buffers: Arc::new(buffers), classes, quota, charged_bytes: 0 };
        let [small_count, large_count] = if is_first { [FIRST_PROCESS_INITIAL_CHUNKS; 2] } else { [INITIAL_CHUNKS, 0] };
        pool.grow(SMALL, small_count);
        pool.grow(LARGE, large_count + thread_count / THREADS_PER_INITIAL_LARGE_CHUNK);
        pool
    }

    /// Call it before the chunks that have been read are freed, when the fewest are free.
    pub fn refill(&mut self, max_new_chunks: usize, thread_count: usize) {
        let (free_small, free_large) = (self.buffers.free_small_chunks.count(), self.buffers.free_large_chunks.count());
        // Three times what has been in use at once lasts while the collector is descheduled.
        let is_low = |class: &SizeClass, free| free < class.min_free_count.max(class.allocated_count * 2 / 3);
        let [small, large, _] = self.classes;
        if is_low(&large, free_large) && (large.allocated_count > 0 || free_small < small.allocated_count / 2) {
            self.grow(LARGE, large.allocated_count.max(INITIAL_CHUNKS).min(max_new_chunks));
        }
        if is_low(&small, free_small) {
            self.grow(SMALL, small.allocated_count);
        }
        if thread_count >= MIN_THREADS_FOR_RESERVE && large.allocated_count > 0 && is_low(&large, free_large) {
            self.grow(RESERVE, RESERVE_CHUNKS);
        }
    }

    fn grow(&mut self, class_index: usize, requested_count: usize) {
        let class = &mut self.classes[class_index];
        let chunk_bytes = (class.chunk)(0).slots().len() * SLOT_BYTES;
        // A process gets its first small chunks even if the quota is used up.
        let min_count = if class_index != SMALL || class.allocated_count > 0 { 0 } else { requested_count };
        let get_granted_count = |available_bytes: usize| {
            requested_count.min(class.max_count - class.allocated_count).min(available_bytes / chunk_bytes)
        };
        let available_bytes = self.quota.0.update(Relaxed, Relaxed, |available_bytes| {
            available_bytes - get_granted_count(available_bytes) * chunk_bytes
        });
        self.charged_bytes += get_granted_count(available_bytes) * chunk_bytes;
        let indices = class.allocated_count..class.allocated_count + get_granted_count(available_bytes).max(min_count);
        let Some(last) = indices.clone().last() else { return };
        let slots = (class.chunk)(indices.start).slots().start..(class.chunk)(last).slots().end;
        if self.buffers.populate(&self.buffers.slots.0[slots]).is_ok() {
            class.allocated_count = indices.end;
            indices.clone().for_each(|index| (class.chunk)(index).release(&self.buffers));
            wake_waiters(&self.buffers, indices.len());
        }
    }
}

/// Wakes a waiting thread for each of `freed_count` chunks or thread states.
pub fn wake_waiters(shared: &Shared, freed_count: usize) {
    let control = &shared.control;
    control.resource_futex.fetch_add(1, SeqCst);
    // A thread that has set the flag and is not asleep yet sees the increment, and sets it again if it must.
    if control.has_waiters.swap(0, SeqCst) != 0 && Buffers::wake(&control.resource_futex, freed_count) == freed_count {
        control.has_waiters.store(1, Relaxed);
    }
}

impl Drop for ChunkPool {
    fn drop(&mut self) {
        self.quota.0.fetch_add(self.charged_bytes, Relaxed);
    }
}

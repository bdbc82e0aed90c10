//! The shared memory of one tracing run, as the tracer maps it.
#![allow(unsafe_code)]

use super::{Agent, InjectError, RemoteThread, field};
use attach_agent::abi::private::RunState;
use attach_agent::abi::shared::Shared;
use memmap2::MmapRaw;
use nix::fcntl::{FallocateFlags, FcntlArg, SealFlag, fallocate, fcntl};
use std::fs::{self, File, Permissions};
use std::io;
use std::ops::Deref;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Release;
use std::time::Duration;

const NAME: &str = "attach-buffers";
const BYTES: u64 = size_of::<Shared>() as u64;
const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

/// Whether the kernel uses transparent huge pages of any size for shared memory. If not, each followed fork saves a
/// remote call.
static USES_HUGE_PAGES: LazyLock<bool> = LazyLock::new(|| {
    let root = Path::new("/sys/kernel/mm/transparent_hugepage");
    let read_setting = |directory: &Path| fs::read_to_string(directory.join("shmem_enabled")).ok();
    let is_enabled =
        |read_setting: String| ["[always]", "[within_size]", "[force]"].iter().any(|on| read_setting.contains(on));
    let mut sizes = fs::read_dir(root).into_iter().flatten().flatten().filter_map(|size| read_setting(&size.path()));
    read_setting(root).is_none_or(is_enabled) || sizes.any(is_enabled)
});

pub struct Buffers {
    file: File,
    mapping: MmapRaw,
}

impl Buffers {
    /// Resets the agent's per-run state, which disables tracing, and maps new buffers.
    pub fn install(thread: &mut RemoteThread, agent: &Agent) -> Result<Self, InjectError> {
        let run = agent.get_field_address(field!(run));
        let run_bytes = size_of::<RunState>() as u64;
        thread.unmap_counter_pages(agent)?;
        thread.map_anonymous(run, run_bytes, READ_WRITE, libc::MAP_FIXED)?;
        thread.make_sparse(run, run_bytes)?;
        thread.run_system_call(
            "madvise",
            libc::SYS_madvise,
            [run.0, run_bytes, libc::MADV_WIPEONFORK as u64, 0, 0, 0],
        )?;
        Self::replace(thread, agent)
    }

    /// Maps new buffers. This suffices in a forked child, whose per-run state the kernel has wiped.
    pub fn replace(thread: &mut RemoteThread, agent: &Agent) -> Result<Self, InjectError> {
        let file = thread.with_memfd(NAME, |thread, file| {
            file.set_permissions(Permissions::from_mode(0o600)).ok();
            thread.resize_memfd(&file, BYTES)?;
            // Neither side can then make the other fault by shrinking the file.
            fcntl(
                &file,
                FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW | SealFlag::F_SEAL_SEAL),
            )?;
            thread
                .map_file(agent.get_field_address(field!(shared)), BYTES, READ_WRITE, libc::MAP_SHARED, 0)
                .map(|()| file)
        })?;
        let shared = agent.get_field_address(field!(shared));
        match *USES_HUGE_PAGES {
            true => thread.make_sparse(shared, BYTES)?,
            false => thread.unlock(shared, BYTES)?,
        }
        // A core dump would allocate every hole of the file.
        thread.run_system_call("madvise", libc::SYS_madvise, [shared.0, BYTES, libc::MADV_DONTDUMP as u64, 0, 0, 0])?;
        let buffers = Self::map(file)?;
        buffers.free()?;
        Ok(buffers)
    }

    /// Frees the buffers of a run whose tracer has died.
    pub fn discard(thread: &mut RemoteThread, agent: &Agent) -> Result<(), InjectError> {
        thread.unmap_counter_pages(agent)?;
        let shared =
            thread.map_anonymous(agent.get_field_address(field!(shared)), BYTES, READ_WRITE, libc::MAP_FIXED)?;
        thread.make_sparse(shared, BYTES)
    }

    pub fn map(file: File) -> io::Result<Self> {
        let mapping = memmap2::MmapOptions::new().len(BYTES as usize).map_raw(&file)?;
        Ok(Self { file, mapping })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    /// Allocates the pages of `part` now, so that they are charged to us and not to the target's memory limit.
    pub fn populate<T: ?Sized>(&self, part: &T) -> io::Result<()> {
        let offset = (part as *const T).addr() - self.mapping.as_ptr().addr();
        fallocate(&self.file, FallocateFlags::empty(), offset as i64, size_of_val(part) as i64)?;
        // Once they are zeroed too, one fault in the target maps many of them. Before Linux 5.14, each takes its own.
        let _ = self.mapping.advise_range(memmap2::Advice::PopulateWrite, offset, size_of_val(part));
        Ok(())
    }

    /// Releases the memory. The mapping remains and reads as zeroes, since a probe may still be running.
    pub fn free(&self) -> io::Result<()> {
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        Ok(fallocate(&self.file, punch, 0, BYTES as i64)?)
    }

    /// Runs `work` with the calling thread as the owner of the robust futex, which the kernel marks if the server dies.
    pub fn run_as_futex_owner(&self, work: impl FnOnce()) {
        let word = &self.control.server_futex;
        word.store(nix::unistd::gettid().as_raw() as u32, Release);
        // In a robust list, every entry has the same offset to its futex. The target can overwrite the shared memory,
        // so the list stays in our own: a head and one entry.
        let mut list = [0; 4];
        let head = (&raw mut list[0]).expose_provenance();
        let entry = (&raw mut list[3]).expose_provenance();
        list = [entry, word.as_ptr().addr().wrapping_sub(entry), 0, head];
        // SAFETY: the list is well-formed, and lives until it is unregistered. It replaces the C library's, which only
        // robust mutexes use, and we have none.
        let set_list = |head: usize| unsafe { libc::syscall(libc::SYS_set_robust_list, head, 3 * size_of::<usize>()) };
        std::hint::black_box(&list);
        set_list(head);
        work();
        set_list(0);
        std::hint::black_box(&list);
    }

    /// Sleeps while `word` holds `value`, for at most `timeout`.
    pub fn wait_for_change(word: &AtomicU32, value: u32, timeout: Duration) {
        let timeout = libc::timespec { tv_sec: timeout.as_secs() as i64, tv_nsec: timeout.subsec_nanos().into() };
        // SAFETY: the kernel only reads the word and the time.
        unsafe { libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAIT, value, &timeout) };
    }

    /// Wakes up to `max_count` threads that sleep on `word`, in FIFO order. Returns their number.
    pub fn wake(word: &AtomicU32, max_count: usize) -> usize {
        // SAFETY: the kernel uses only the address.
        unsafe {
            libc::syscall(libc::SYS_futex, word.as_ptr(), libc::FUTEX_WAKE, max_count.min(i32::MAX as usize)).max(0)
                as usize
        }
    }
}

impl Deref for Buffers {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        // SAFETY: the mapping is page-aligned, as long as a `Shared`, and sealed against shrinking. A `Shared`
        // consists of atomics, for which any bytes are valid and which others may change at any time.
        unsafe { &*self.mapping.as_ptr().cast() }
    }
}

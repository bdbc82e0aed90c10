//! The state of one thread, from `/proc`.

use super::Pid;
use crate::address::TargetAddr;
use std::fs::File;
use std::io::{self, Read};
use std::time::{Duration, Instant};

/// The fields of `/proc/TID/status`.
pub struct Status(String);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SeccompMode {
    Off,
    Strict,
    Filter,
}

impl Status {
    pub fn read(thread: Pid) -> io::Result<Self> {
        read_proc_file(thread, "status").map(Self)
    }

    pub fn get_field(&self, name: &str) -> Option<&str> {
        let bytes = self.0.as_bytes();
        let is_line_start = |&start: &usize| start == 0 || bytes[start - 1] == b'\n';
        let mut starts = memchr::memmem::find_iter(bytes, name).filter(is_line_start);
        starts.find_map(|start| self.0[start + name.len()..].strip_prefix(':'))?.lines().next().map(str::trim)
    }

    /// The values of a numeric field such as `Uid`.
    pub fn get_numbers(&self, name: &str) -> impl Iterator<Item = u64> {
        self.get_field(name).unwrap_or_default().split_whitespace().filter_map(|word| word.parse().ok())
    }

    pub fn get_number(&self, name: &str) -> u64 {
        self.get_numbers(name).next().unwrap_or(0)
    }

    /// A bit mask of signals or capabilities.
    pub fn get_mask(&self, name: &str) -> u64 {
        self.get_field(name).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or(0)
    }

    pub fn get_pid(&self, name: &str) -> Option<Pid> {
        Some(self.get_number(name)).filter(|&id| id != 0).map(|id| Pid::from_raw(id as i32))
    }

    pub fn name(&self) -> &str {
        self.get_field("Name").unwrap_or_default()
    }

    pub fn has_exited(&self) -> bool {
        self.get_field("State").is_some_and(|state| state.starts_with(['Z', 'X']))
    }

    /// On a CPU, or waiting for one.
    pub fn is_running(&self) -> bool {
        self.get_field("State").is_some_and(|state| state.starts_with('R'))
    }

    /// Stopped by a signal such as SIGSTOP.
    pub fn is_stopped(&self) -> bool {
        self.get_field("State").is_some_and(|state| state.starts_with('T'))
    }

    pub fn is_uninterruptible(&self) -> bool {
        self.get_field("State").is_some_and(|state| state.starts_with(['D', 'I']))
    }

    /// The thread's id in its own PID namespace.
    pub fn get_namespace_id(&self) -> u32 {
        self.get_numbers("NSpid").last().unwrap_or_else(|| self.get_number("Pid")) as u32
    }

    /// Whether the thread is in another PID namespace than `/proc`, and so has another id there.
    pub fn is_in_nested_namespace(&self) -> bool {
        self.get_numbers("NSpid").count() > 1
    }

    pub fn seccomp_mode(&self) -> SeccompMode {
        match self.get_number("Seccomp") {
            0 => SeccompMode::Off,
            1 => SeccompMode::Strict,
            _ => SeccompMode::Filter,
        }
    }

    /// All that can be blocked, including the C library's own.
    pub fn blocks_all_signals(&self) -> bool {
        self.get_mask("SigBlk") == !(1 << (libc::SIGKILL - 1) | 1 << (libc::SIGSTOP - 1))
    }

    pub fn has_shadow_stack(&self) -> bool {
        self.get_field("x86_Thread_features").is_some_and(|features| features.contains("shstk"))
    }

    /// Increases whenever the thread has run and blocked again.
    pub fn count_context_switches(&self) -> u64 {
        self.get_number("voluntary_ctxt_switches") + self.get_number("nonvoluntary_ctxt_switches")
    }
}

/// The state of a blocked thread, which `/proc/TID/syscall` reports without stopping it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockedState {
    /// `None` in a page fault, or when stopped outside a system call.
    pub system_call: Option<i64>,
    pub arguments: [u64; 6],
    pub sp: TargetAddr,
    pub pc: TargetAddr,
}

impl BlockedState {
    /// `None` if the thread is running or has exited.
    pub fn read(thread: Pid) -> Option<Self> {
        let line = read_proc_file(thread, "syscall").ok()?;
        let mut words = line.split_whitespace();
        let number: i64 = words.next()?.parse().ok()?;
        let mut address = || u64::from_str_radix(words.next_back()?.strip_prefix("0x")?, 16).ok().map(TargetAddr);
        let pc = address()?;
        let sp = address()?;
        let mut arguments = [0; 6];
        for argument in arguments.iter_mut().rev() {
            *argument = address().unwrap_or_default().0;
        }
        Some(Self { system_call: (number >= 0).then_some(number), arguments, sp, pc })
    }

    /// For the last check before an interrupt. Reads again if we were preempted, since the result may then be old.
    pub fn read_current(thread: Pid) -> Option<Self> {
        const MAX_AGE: Duration = Duration::from_micros(100);
        const MAX_ATTEMPTS: usize = 4;
        let read_if_quick = |_| {
            let start = Instant::now();
            let state = Self::read(thread);
            (start.elapsed() < MAX_AGE).then_some(state)
        };
        (1..MAX_ATTEMPTS).find_map(read_if_quick).unwrap_or_else(|| Self::read(thread))
    }
}

/// These files report a size of zero, so `fs::read` would use many small reads.
fn read_proc_file(thread: Pid, name: &str) -> io::Result<String> {
    let mut bytes = Vec::with_capacity(4096);
    File::open(format!("/proc/{thread}/{name}"))?.take(u64::MAX).read_to_end(&mut bytes)?;
    Ok(String::from_utf8_lossy(&bytes).into_owned())
}

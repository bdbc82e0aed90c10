//! The scheduler's statistics of one thread.

use super::Pid;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// A thread's `schedstat`, which can be read repeatedly.
pub struct Schedstat(File);

#[derive(Clone, Copy)]
pub struct SchedulerTimes {
    pub cpu_ns: u64,
    pub run_queue_ns: u64,
    pub timeslice_count: u64,
}

impl Schedstat {
    pub fn open(pid: Pid, thread: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{pid}/task/{thread}/schedstat")).map(Self)
    }

    /// The shorter path is quicker, but does not check the process.
    pub fn open_by_id(thread: Pid) -> io::Result<Self> {
        File::open(format!("/proc/{thread}/schedstat")).map(Self)
    }

    pub fn read(&self) -> Option<SchedulerTimes> {
        let mut buffer = [0; 80];
        let length = self.0.read_at(&mut buffer, 0).ok()?;
        let mut fields = str::from_utf8(&buffer[..length]).ok()?.split_whitespace().map(|field| field.parse().ok());
        Some(SchedulerTimes {
            cpu_ns: fields.next()??,
            run_queue_ns: fields.next()??,
            timeslice_count: fields.next()??,
        })
    }
}

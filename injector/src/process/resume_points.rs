//! The addresses at which a stopped process will resume: its threads' program counters, and those saved in signal
//! frames.

use super::memory::Memory;
use super::signal_frames::StackTop;
use super::thread_group::StoppedThreads;
use crate::address::TargetAddr;
use crate::arch::SYSTEM_CALL_BYTES;
use rustc_hash::FxHashSet;
use std::io;

#[derive(Clone, Copy, Debug)]
pub struct ResumePoint {
    pub address: TargetAddr,
    storage: ValueStorage,
}

#[derive(Clone, Copy, Debug)]
enum ValueStorage {
    Thread(usize),
    SignalFrame(TargetAddr),
    /// In a thread that is not stopped.
    Fixed,
}

pub fn find_all(stopped: &mut StoppedThreads, memory: &Memory) -> Vec<ResumePoint> {
    let mut resume_points = Vec::new();
    let mut stack_pointers = Vec::new();
    for (index, thread) in stopped.threads.iter_mut().enumerate() {
        // A thread whose registers cannot be read has been killed.
        let Ok(registers) = thread.get_registers() else { continue };
        resume_points
            .push(ResumePoint { address: registers.after_restart().pc(), storage: ValueStorage::Thread(index) });
        stack_pointers.push(registers.sp());
    }
    let mut fixed = FxHashSet::default();
    for blocked in &stopped.unstoppable_threads {
        fixed.extend(blocked.system_call.map(|_| blocked.pc - SYSTEM_CALL_BYTES).into_iter().chain([blocked.pc]));
        stack_pointers.push(blocked.sp);
    }
    let mappings = stopped.get_mappings();
    let stacks = stack_pointers.into_iter().map(|sp| StackTop::read(sp, memory, mappings));
    let frames = stacks.flat_map(|stack| stack.find_signal_frames(memory, mappings));
    let mut pc_slots = Vec::from_iter(frames.map(|frame| frame.pc_slot));
    fixed.extend(stopped.get_sleepers().list_resume_addresses());
    pc_slots.extend(stopped.get_sleepers().list_signal_pc_slots());
    resume_points.extend(fixed.into_iter().map(|address| ResumePoint { address, storage: ValueStorage::Fixed }));
    resume_points.extend(pc_slots.into_iter().filter_map(|slot| {
        Some(ResumePoint { address: TargetAddr(memory.read_u64(slot).ok()?), storage: ValueStorage::SignalFrame(slot) })
    }));
    resume_points
}

impl ResumePoint {
    pub fn can_move(&self) -> bool {
        !matches!(self.storage, ValueStorage::Fixed)
    }

    pub fn move_to(&mut self, address: TargetAddr, stopped: &mut StoppedThreads, memory: &Memory) -> io::Result<()> {
        match self.storage {
            ValueStorage::Thread(index) => {
                let thread = &mut stopped.threads[index];
                let registers = thread.get_registers()?;
                thread.set_registers(registers.with_pc(registers.pc() + (address - self.address)))?;
            }
            ValueStorage::SignalFrame(slot) => memory.write_u64(slot, address.0)?,
            ValueStorage::Fixed => return Err(io::ErrorKind::WouldBlock.into()),
        }
        self.address = address;
        Ok(())
    }
}

//! The 16-byte records that probes write.

use core::sync::atomic::AtomicU64;

/// `stamp` is written first and `tag`, which is never zero, last.
#[repr(C, align(16))]
pub struct Slot {
    /// The low [`TICK_BITS`] of the clock, above the call site.
    pub stamp: AtomicU64,
    /// The stack pointer in words, above a [`Code`].
    pub tag: AtomicU64,
}

pub const SLOT_BYTES: usize = size_of::<Slot>();
pub const SITE_BITS: u32 = 17;
pub const TICK_BITS: u32 = 64 - SITE_BITS;
pub const CODE_BITS: u32 = 20;
/// A stack pointer is a multiple of 8, so its low three bits are free for the code.
pub const STACK_SHIFT: u32 = CODE_BITS - 3;

/// The call site of an entry whose return address was already a stub's.
pub const TAIL_CALL_SITE: u32 = 0;
pub const MAX_FUNCTIONS: u32 = (1 << CODE_BITS) - Code::FIRST_ENTRY;

pub const SIGNAL_STACK_UNIT_BYTES: u64 = 256;

/// A flag on a snapshot's sequence number: only the probe has run since the previous snapshot.
pub const SNAPSHOT_ENDS_PAUSE: u64 = 1 << 32;
/// A flag in a [`Code::COUNTER_SNAPSHOT`] record: the lower bits are the total of the next event, not a sequence number.
pub const SNAPSHOT_IS_DIRECT: u64 = 1 << 63;

/// The type of a record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Code(pub u32);

impl Code {
    pub const EXIT: Self = Self(1);
    /// An exception or a `longjmp` abandons every frame at or below the stack pointer.
    pub const UNWOUND: Self = Self(2);
    /// The buffers were full from this timestamp until the next record.
    pub const GAP: Self = Self(3);
    /// `stamp` holds a captured word, for the next entry or exit with the same stack pointer.
    pub const VALUE: Self = Self(4);
    /// As `VALUE`, for a word that could not be read.
    pub const UNREADABLE: Self = Self(5);
    /// An exit with captured results. Its last value is the function id.
    pub const EXIT_WITH_VALUES: Self = Self(6);
    /// A marker, or either end of a region. The site is the marker number that the server assigned.
    pub const MARKER: Self = Self(7);
    /// `stamp` holds the sequence number of a counter snapshot, for the next record with the same stack pointer.
    pub const COUNTER_SNAPSHOT: Self = Self(8);
    /// The thread waited for a buffer from this timestamp on. The stack pointer field holds the duration in ticks.
    pub const DELAY: Self = Self(9);
    /// A jump leaves the alternate signal stack that ends at the stack pointer. The site is that stack's size in
    /// [`SIGNAL_STACK_UNIT_BYTES`]. With a site of 0 no such stack is known, and the jump goes down from the stack pointer.
    pub const HANDLER_EXIT: Self = Self(10);
    pub const FIRST_ENTRY: u32 = 16;

    pub const fn entry(function: u32) -> Self {
        Self(Self::FIRST_ENTRY + function)
    }

    /// The function that was entered.
    #[inline]
    pub const fn as_entry(self) -> Option<u32> {
        self.0.checked_sub(Self::FIRST_ENTRY)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Record {
    pub stamp: u64,
    pub tag: u64,
}

impl Record {
    #[inline]
    pub const fn new(code: Code, ticks: u64, stack_pointer: u64, site: u32) -> Self {
        Self { stamp: ticks << SITE_BITS | site as u64, tag: (stack_pointer & !7) << STACK_SHIFT | code.0 as u64 }
    }

    pub const fn new_delay(from_ticks: u64, ticks: u64) -> Self {
        Self::new(Code::DELAY, from_ticks, ticks << 3, 0)
    }

    pub const fn get_delay_ticks(self) -> u64 {
        self.stack_pointer() >> 3
    }

    #[inline]
    pub const fn code(self) -> Code {
        Code(self.tag as u32 & ((1 << CODE_BITS) - 1))
    }

    #[inline]
    pub const fn stack_pointer(self) -> u64 {
        self.tag >> CODE_BITS << 3
    }

    #[inline]
    pub const fn site(self) -> u32 {
        self.stamp as u32 & ((1 << SITE_BITS) - 1)
    }

    /// The full timestamp, given a `reference` timestamp that is within hours of it.
    #[inline]
    pub const fn ticks_near(self, reference: u64) -> u64 {
        let distance = self.stamp.wrapping_sub(reference << SITE_BITS) as i64 >> SITE_BITS;
        reference.wrapping_add_signed(distance)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_fields_round_trip() {
        let code = Code::entry(MAX_FUNCTIONS - 1);
        let record = Record::new(code, 5, 0x7fff_ffff_fff8, (1 << SITE_BITS) - 1);
        assert_eq!(record.code().as_entry(), Some(MAX_FUNCTIONS - 1));
        assert_eq!((record.stack_pointer(), record.site()), (0x7fff_ffff_fff8, (1 << SITE_BITS) - 1));
        assert_eq!(Code::EXIT.as_entry(), None);
    }

    #[test]
    fn timestamp_is_recovered_on_both_sides_of_wraparound() {
        for reference in [0, 1 << TICK_BITS, (3 << TICK_BITS) - 1, u64::MAX] {
            for ticks in [reference.wrapping_sub(1000), reference, reference.wrapping_add(1000)] {
                assert_eq!(Record::new(Code::EXIT, ticks, 8, 77).ticks_near(reference), ticks);
            }
        }
    }
}

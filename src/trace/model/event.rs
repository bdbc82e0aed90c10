//! The events of a target's thread, and how calls and recordings end. Events are not trusted.

use super::{FunctionId, SiteId};
use std::borrow::Cow;
use std::fmt;
use std::num::NonZeroU32;
use std::ops::BitOr;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Event {
    /// May wrap or step back.
    pub ticks: u64,
    /// The address of the return-address slot, which is the same for an entry and its exit.
    pub sp: u64,
    pub kind: EventKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EventKind {
    Enter {
        function: FunctionId,
        site: SiteId,
        flags: EntryFlags,
    },
    Exit,
    /// Every frame at or below `sp` is gone.
    Unwound,
    /// A jump leaves the alternate signal stack of this size that ends at `sp`. With `None`, a jump goes down from `sp`,
    /// and it is not known whether that is such a stack.
    HandlerExit(Option<NonZeroU32>),
    /// Buffers were full from here: entries were only counted, and exits were dropped.
    Gap,
    /// The thread waited this many ticks for a buffer. The exit that it could not write may follow, with an earlier time.
    Delay(u64),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct EntryFlags(pub u8);

impl EntryFlags {
    pub const NONE: Self = Self(0);
    /// It continues the frame with the same `sp`. One exit ends the whole chain.
    pub const TAIL: Self = Self(1);
    /// The kernel entered it as a signal handler.
    pub const SIGNAL: Self = Self(2);
    /// Only in stored events: a later part of a call that was suspended.
    pub const RESUMED: Self = Self(8);
    /// Only in stored events: it began before the recording, or before the selected time.
    pub const INITIAL: Self = Self(16);

    #[inline(always)]
    pub fn has(self, any: Self) -> bool {
        self.0 & any.0 != 0
    }
}

impl BitOr for EntryFlags {
    type Output = Self;
    #[inline(always)]
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// Why calls were counted instead of timed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Untimed {
    ByDesign,
    /// Buffers were full, so each call is two lost events.
    Lost,
}

/// A call that was already running when the recording began.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InitialFrame {
    pub function: FunctionId,
    /// As in [`Event`]. An inlined frame has that of the function around it.
    pub sp: u64,
}

/// What an entry says, apart from its time. Stored events refer to it by its index in the recording's list.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CallKey {
    pub function: FunctionId,
    pub site: SiteId,
    pub flags: EntryFlags,
}

impl CallKey {
    pub(in crate::trace) const UNKNOWN: Self = Self::new(FunctionId::NONE, EntryFlags::NONE);

    /// For a call with no known site.
    pub const fn new(function: FunctionId, flags: EntryFlags) -> Self {
        Self { function, site: SiteId::UNKNOWN, flags }
    }

    /// False for a call that began before the recording, and for the later parts of a suspended one.
    pub fn begins_call(self) -> bool {
        !self.flags.has(EntryFlags::RESUMED | EntryFlags::INITIAL)
    }
}

/// How a call, or a part of one, ended. The values are those of the encoding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Outcome {
    Returned = 0,
    /// An exception or a jump left it, at this time or later.
    Unwound = 1,
    /// The thread moved to another stack. The call may be resumed.
    Suspended = 2,
    /// Its exit was not recorded.
    Unseen = 3,
    /// It was still running when its thread or the recording ended.
    Unfinished = 4,
}

/// An argument or a result.
#[derive(Clone, Debug, PartialEq)]
pub enum Value<'a> {
    Signed(i64),
    Unsigned(u64),
    /// A pointer or a raw register.
    Hex(u64),
    Float(f64),
    Bool(bool),
    /// A string of the target's, which is shown in quotes. `cut` says that it went on.
    Text {
        bytes: Cow<'a, [u8]>,
        cut: bool,
    },
    /// Shown as it is: an enumerator, a character, a small struct.
    Formatted(Cow<'a, str>),
    Unreadable,
    /// A string whose address is 0.
    Null,
    /// The compiler kept the value nowhere.
    OptimizedOut,
    /// The value's location or type is not known for certain.
    Unknown,
    /// A register of unknown type whose low 32 bits, or all 64, are a small negative number.
    NegativeRegister(u64),
}

impl fmt::Display for Value<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Signed(value) => value.fmt(formatter),
            Self::Unsigned(value) => value.fmt(formatter),
            Self::Hex(value) => write!(formatter, "{value:#x}"),
            Self::Float(value) => write!(formatter, "{value:?}"),
            Self::Bool(value) => value.fmt(formatter),
            Self::Text { bytes, cut } => {
                write!(formatter, "{:?}{}", String::from_utf8_lossy(bytes), if *cut { "…" } else { "" })
            }
            Self::Formatted(text) => text.fmt(formatter),
            Self::Unreadable => formatter.write_str("<unreadable>"),
            Self::Null => formatter.write_str("NULL"),
            Self::OptimizedOut => formatter.write_str("<optimized out>"),
            Self::Unknown => formatter.write_str("<unknown>"),
            Self::NegativeRegister(word) => {
                write!(formatter, "{} ({})", *word as i32, if word >> 32 == 0 { "int" } else { "long" })
            }
        }
    }
}

/// How a recording ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum EndReason {
    /// It has not: this is a live view or a snapshot.
    #[default]
    Recording,
    Detached,
    /// The target exited, with this status if it is known.
    Exited(Option<i32>),
    /// The target was killed by this signal.
    Killed(i32),
    /// The target executed another program.
    Executed,
    Failed(String),
    /// The file stops short of its end.
    Cut,
}

impl fmt::Display for EndReason {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Recording => write!(formatter, "a snapshot of a recording that went on"),
            Self::Detached => write!(formatter, "detached"),
            Self::Exited(Some(status)) => write!(formatter, "the target exited with status {status}"),
            Self::Exited(None) => write!(formatter, "the target ended"),
            Self::Killed(signal) => write!(formatter, "the target was killed by signal {signal}"),
            Self::Executed => write!(formatter, "the target executed another program"),
            Self::Failed(cause) => write!(formatter, "tracing failed: {cause}"),
            Self::Cut => write!(formatter, "cut short"),
        }
    }
}

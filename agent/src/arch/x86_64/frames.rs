//! The program's registers, as the assembly files have saved them.

use crate::abi::x86_64::{NEXT_REGISTER_WORD, RED_ZONE_BYTES, RSP, ST0, XMM0, spill};
use core::arch::asm;
use core::mem::MaybeUninit;

pub trait SavedRegisters {
    /// Reads the general register with this DWARF number.
    fn read_general(&self, number: u8) -> Option<u64>;

    /// Reads a general register, or one word of a vector or x87 register.
    #[inline(always)]
    fn read(&self, number: u8) -> Option<u64> {
        if number < XMM0 { self.read_general(number) } else { read_wide_register(number) }
    }
}

/// The agent never changes a vector or x87 register, so they still hold the program's values.
#[inline(never)]
fn read_wide_register(number: u8) -> Option<u64> {
    let word_index = usize::from(number / NEXT_REGISTER_WORD);
    let mut words = MaybeUninit::<[u64; 2]>::uninit();
    let buffer = words.as_mut_ptr().cast::<u64>();
    macro_rules! store_vector {
        ($($index:literal)*) => {
            match (number % NEXT_REGISTER_WORD).wrapping_sub(XMM0) {
                $(
                    // SAFETY: the instruction only writes the 16 bytes of `words`.
                    $index if word_index < 2 => unsafe {
                        asm!(concat!("movups [{}], xmm", $index), in(reg) buffer, options(nostack, preserves_flags))
                    },
                    // SAFETY: the same. The server asks for these words only if the processor has AVX.
                    $index => unsafe {
                        asm!(concat!("vextractf128 [{}], ymm", $index, ", 1"), in(reg) buffer, options(nostack, preserves_flags))
                    },
                )*
                _ => return read_x87_word((number % NEXT_REGISTER_WORD).wrapping_sub(ST0), word_index),
            }
        };
    }
    store_vector!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15);
    // SAFETY: both words have been written.
    Some(unsafe { buffer.add(word_index % 2).read() })
}

/// `None` unless the x87 stack holds a result in `st(index)`: loading an empty register would raise an exception.
#[inline(always)]
fn read_x87_word(index: u8, word_index: usize) -> Option<u64> {
    const MAX_RESULT_COUNT: u16 = 2;
    let status: u16;
    // SAFETY: the instruction only reads the status word.
    unsafe { asm!("fnstsw ax", out("ax") status, options(nomem, nostack, preserves_flags)) };
    // The stack is empty at a call, with its top at 0, and grows downwards.
    let depth = (status >> 11).wrapping_neg() % 8;
    if depth <= u16::from(index) || depth > MAX_RESULT_COUNT {
        return None;
    }
    let (mut significand, mut exponent) = (0u64, 0u16);
    let mut bytes = MaybeUninit::<[u8; 10]>::uninit();
    macro_rules! copy {
        ($register:literal) => {
            // SAFETY: the register is in use and the stack has room for its copy, which is popped again. An 80-bit
            // store does not round and raises no exception.
            unsafe {
                asm!(
                    concat!("fld ", $register), "fstp tbyte ptr [{0}]", "mov {1}, [{0}]", "mov {2:x}, [{0} + 8]",
                    in(reg) bytes.as_mut_ptr(), inout(reg) significand, inout(reg) exponent, options(nostack),
                )
            }
        };
    }
    if index == 0 {
        copy!("st(0)")
    } else {
        copy!("st(1)")
    }
    Some(if word_index == 0 { significand } else { exponent.into() })
}

/// The registers at a function's entry or exit, in their spill slots below the stack pointer.
pub struct SpilledRegisters(*const u64);

impl SpilledRegisters {
    /// # Safety
    /// The caller must run in the slow path of a probe that was entered with `stack_pointer`.
    pub unsafe fn new(stack_pointer: *const u64) -> Self {
        Self(stack_pointer)
    }
}

impl SavedRegisters for SpilledRegisters {
    #[inline(always)]
    fn read_general(&self, number: u8) -> Option<u64> {
        match *spill::REGISTER_SLOTS.get(usize::from(number))? {
            0 => (number == RSP).then_some(self.0 as u64),
            // SAFETY: the probe saved the register in this slot.
            slot => Some(unsafe { self.0.sub(slot.into()).read_unaligned() }),
        }
    }
}

/// The words that `attach_hook` has pushed, lowest address first. The program's red zone follows. The structure is
/// packed because the program's stack pointer can have any alignment.
#[repr(C, packed)]
pub struct HookFrame {
    rax: u64,
    rcx: u64,
    rdx: u64,
    rsi: u64,
    rdi: u64,
    r8_to_r11: [u64; 4],
    rbp: u64,
    flags: u64,
    trampoline: u64,
    pub hook_and_probe: u64,
}

const _: () = assert!(align_of::<HookFrame>() == 1);

impl HookFrame {
    /// One of the hooked function's first three arguments.
    #[inline(always)]
    pub fn get_argument(&self, index: usize) -> u64 {
        match index {
            0 => self.rdi,
            1 => self.rsi,
            _ => self.rdx,
        }
    }

    /// The address of the hooked function's return address.
    #[inline(always)]
    pub fn get_return_slot(frame: *const Self) -> *mut u64 {
        frame.wrapping_add(1).wrapping_byte_add(RED_ZONE_BYTES as usize).cast::<u64>().cast_mut()
    }
}

/// A word on the program's stack, whose pointer can have any alignment.
#[repr(C, packed)]
struct StackWord(u64);

/// The words that `attach_marker` has pushed, lowest address first. The program's red zone follows.
#[repr(C)]
pub struct MarkerFrame {
    /// Indexed by DWARF number. The entry of the stack pointer is not valid.
    general: [StackWord; 16],
    flags: StackWord,
    trampoline: StackWord,
    probe: StackWord,
}

const _: () = assert!(align_of::<MarkerFrame>() == 1);

impl MarkerFrame {
    pub fn get_probe(&self) -> usize {
        self.probe.0 as usize
    }

    pub fn get_stack_pointer(&self) -> u64 {
        (&raw const *self).wrapping_add(1) as u64 + RED_ZONE_BYTES as u64
    }
}

impl SavedRegisters for MarkerFrame {
    #[inline(always)]
    fn read_general(&self, number: u8) -> Option<u64> {
        if number == RSP {
            Some(self.get_stack_pointer())
        } else {
            self.general.get(usize::from(number)).map(|word| word.0)
        }
    }
}

//! The locations of arguments and return values on x86-64. Registers are identified by their DWARF numbers.

mod calling_convention;
mod direct_calls;
mod layout;
mod microsoft;
mod prologue;
mod register_use;
mod system_v;
mod usdt_operands;

pub(crate) use calling_convention::{Convention, get_allocation_order, is_readable, locate_result_members};
pub(crate) use direct_calls::DirectCalls;
pub(crate) use layout::CallLayout;
pub(crate) use prologue::{PrologueState, SymbolicAddress, SymbolicByte, SymbolicValue};
pub(crate) use register_use::{RegisterUse, is_read_after_call};

pub use attach_agent::abi::x86_64::RSP;

use crate::signature::{Capture, Scalar, Shape, Step, ValueSource};
use attach_agent::abi::x86_64::{ST0, XMM0};
use iced_x86::Register;

/// The registers that pass integer arguments, in argument order.
pub(crate) const ARGUMENT_REGISTERS: [u8; 6] = [5, 4, 1, 2, 8, 9];
pub(crate) const RESULT_REGISTER: u8 = RAX;
pub(crate) const FLOAT_RESULT_REGISTER: u8 = XMM0;

const RAX: u8 = 0;
const RDX: u8 = 1;
const RCX: u8 = 2;
const RBP: u8 = 6;

const REGISTER_NAMES: [&str; 16] =
    ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", "r8", "r9", "r10", "r11", "r12", "r13", "r14", "r15"];

/// The canonical frame address at a function's entry, relative to the stack pointer.
pub(crate) const CFA_OFFSET_AT_ENTRY: i64 = 8;

/// The DWARF number of the full register that contains `register`.
fn get_dwarf_number(register: Register) -> Option<u8> {
    const LEGACY_REGISTER_NUMBERS: [u8; 8] = [0, 2, 1, 3, 7, 6, 4, 5];
    let number = register.full_register().number();
    match register {
        _ if register.is_gpr() => Some(LEGACY_REGISTER_NUMBERS.get(number).copied().unwrap_or(number as u8)),
        _ => (register.is_vector_register() && number < 16).then_some(XMM0 + number as u8),
    }
}

/// A capture of the register `number` as a word of unknown type, named after the register.
pub(crate) fn capture_register(number: u8) -> Capture {
    let name = REGISTER_NAMES[usize::from(number)].to_owned();
    Capture { name, type_name: None, shape: Shape::Scalar(ValueSource::register(number), Scalar::Register) }
}

/// Parses `ret`, `argN` or a register name in an `-a` expression. The flag is set if it is read at the exit.
pub(crate) fn parse_operand_name(word: &str) -> Option<(ValueSource, bool)> {
    let numbered = |prefix: &str| word.strip_prefix(prefix)?.parse::<u8>().ok();
    let source = match (word, numbered("arg"), numbered("xmm")) {
        ("ret" | "retval", ..) => return Some((ValueSource::register(RAX), true)),
        (_, Some(position @ 1..=6), _) => ValueSource::register(ARGUMENT_REGISTERS[usize::from(position) - 1]),
        // The function may have fewer arguments, so the stack is read with a fault-safe load.
        (_, Some(position @ 7..), _) => {
            ValueSource::register(RSP).then(Step::Add(8 * (i64::from(position) - 6))).then(Step::Load(8))
        }
        (_, _, Some(index @ 0..16)) => ValueSource::register(XMM0 + index),
        _ => ValueSource::register(REGISTER_NAMES.iter().position(|&name| name == word && name != "rbx")? as u8),
    };
    Some((source, false))
}

//! Translates the DWARF location of a parameter into the machine state at the function's entry.

use super::compilation::{Compilation, Compiler};
use crate::address::LinkAddr;
use crate::arch::arguments::{CFA_OFFSET_AT_ENTRY, PrologueState, SymbolicAddress, SymbolicByte, SymbolicValue};
use crate::dwarf::location::{ByteSource, MAX_LOCATED_BYTES, ValueLocation};
use crate::dwarf::types::Type;
use crate::dwarf::{DebugEntry, Reader};
use crate::elf::{ElfFile, ElfFunction};
use gimli::{AttributeValue, Expression, Operation};

#[derive(Debug, Default)]
pub(super) struct DebugLocation {
    /// Without the value's padding.
    pub location: ValueLocation,
    /// DWARF gives it for the entry itself. Otherwise it was traced back from later code.
    pub is_at_entry: bool,
}

pub(super) struct LocationEvaluator<'a> {
    elf: &'a ElfFile,
    function: &'a ElfFunction<'a>,
    entry: &'a DebugEntry<'a>,
    compilation: &'a Compilation,
    entry_state: PrologueState,
    body_state: PrologueState,
    frame_base: Option<SymbolicAddress>,
}

/// An item on the stack of a DWARF expression.
enum Operand {
    Constant(u64),
    Symbolic(SymbolicValue),
}

impl Operand {
    fn into_value(self) -> SymbolicValue {
        match self {
            Self::Constant(value) => SymbolicValue::from_constant(&value.to_le_bytes()),
            Self::Symbolic(value) => value,
        }
    }
}

impl<'a> LocationEvaluator<'a> {
    pub fn new(
        elf: &'a ElfFile,
        function: &'a ElfFunction<'a>,
        entry: &'a DebugEntry<'a>,
        compilation: &'a Compilation,
    ) -> Self {
        let entry_state = PrologueState::at_entry(compilation.compiler == Compiler::Llvm);
        let body_state = entry_state.advance_to_body(elf, function);
        let mut evaluator = Self { elf, function, entry, compilation, entry_state, body_state, frame_base: None };
        evaluator.frame_base = evaluator.find_frame_base();
        evaluator
    }

    fn find_frame_base(&self) -> Option<SymbolicAddress> {
        let (start, expression) = self.entry.find_first_location(gimli::DW_AT_frame_base, &self.function.range())?;
        // DWARF 2 has a list, each of whose entries computes the same address.
        let state = if start == Some(self.function.address) { &self.entry_state } else { &self.body_state };
        match self.parse_operations(expression)?[..] {
            [Operation::Register { register }] => state.get_register(register.0.try_into().ok()?).to_address(),
            ref operations => self.compute_value(operations, state)?.to_address(),
        }
    }

    pub fn locate_parameter(&self, parameter: &DebugEntry<'_>, value_type: &Type) -> DebugLocation {
        let size = value_type.size.min(MAX_LOCATED_BYTES) as usize;
        let mask = value_type.build_value_mask();
        let to_location = |value: Option<SymbolicValue>, keeps_constants: bool| {
            let bytes = value.unwrap_or_default().0.into_iter().zip(&mask).map(|item| match item {
                (SymbolicByte::Known(source), true) if keeps_constants || source.get_slot().is_some() => Some(source),
                _ => None,
            });
            ValueLocation(bytes.collect())
        };
        // Elsewhere a constant may be what the function assigns to the parameter.
        let keeps_constants = self.compilation.compiler == Compiler::Gcc
            && self.compilation.has_changed_parameters
            && is_word(value_type);
        if let Some(value) = read_constant(parameter) {
            return DebugLocation { location: to_location(Some(value), keeps_constants), is_at_entry: true };
        }
        let Some((start, expression)) = parameter.find_first_location(gimli::DW_AT_location, &self.function.range())
        else {
            return DebugLocation::default();
        };
        let evaluate = |state: &PrologueState| self.evaluate_pieces(expression.clone(), size, state);
        let at_entry = to_location(evaluate(&self.entry_state), keeps_constants);
        let location = match start {
            Some(address) if address == self.function.address && !at_entry.is_empty() => at_entry.clone(),
            Some(address) if address != self.function.address => {
                let state = self.entry_state.advance_to(self.elf, self.function, address);
                return DebugLocation {
                    location: to_location(state.and_then(|it| evaluate(&it)), false),
                    is_at_entry: false,
                };
            }
            _ => to_location(evaluate(&self.body_state), keeps_constants && at_entry.list_slots().next().is_none()),
        };
        // A location for the whole function in a register that the function overwrites holds at an unknown time.
        if at_entry.list_registers().next().is_some() && location.contradicts(&at_entry) {
            return DebugLocation::default();
        }
        DebugLocation { is_at_entry: location == at_entry, location }
    }

    fn parse_operations(&self, expression: Expression<Reader>) -> Option<Vec<Operation<Reader>>> {
        expression.operations(self.entry.encoding()).collect::<Result<_, _>>().ok()
    }

    fn evaluate_pieces(
        &self,
        expression: Expression<Reader>,
        size: usize,
        state: &PrologueState,
    ) -> Option<SymbolicValue> {
        let operations = self.parse_operations(expression)?;
        let mut value = SymbolicValue::default();
        for piece in operations.split_inclusive(|operation| matches!(operation, Operation::Piece { .. })) {
            let bytes_left = size - value.0.len();
            let (operations, piece_size) = match piece {
                [operations @ .., Operation::Piece { size_in_bits, bit_offset: None }] => {
                    (operations, bytes_left.min((size_in_bits / 8) as usize))
                }
                [.., Operation::Piece { .. }] => break,
                operations => (operations, bytes_left),
            };
            value.0.extend(self.evaluate_piece(operations, piece_size, state).unwrap_or_default().resize(piece_size).0);
        }
        Some(value)
    }

    fn evaluate_piece(
        &self,
        operations: &[Operation<Reader>],
        size: usize,
        state: &PrologueState,
    ) -> Option<SymbolicValue> {
        match operations {
            [Operation::Register { register }] => Some(state.get_register(register.0.try_into().ok()?)),
            [Operation::ImplicitValue { data }] => Some(SymbolicValue::from_constant(data.bytes())),
            [operations @ .., Operation::StackValue] => self.compute_value(operations, state),
            _ => Some(state.load(self.compute_value(operations, state)?.to_address()?, size)),
        }
    }

    /// Evaluates the operations that only move or select bytes. Arithmetic means that the parameter was changed.
    fn compute_value(&self, operations: &[Operation<Reader>], state: &PrologueState) -> Option<SymbolicValue> {
        let add_offset = |value: SymbolicValue, offset: i64| match offset {
            0 => Some(value),
            _ => Some(SymbolicValue::from_address(value.to_address()?.plus(offset))),
        };
        let from_module_address =
            |address| SymbolicValue::from_start(ByteSource::ModuleAddress { address, byte: 0 }, 8);
        let mut stack: Vec<Operand> = Vec::new();
        for operation in operations {
            let value = match operation {
                &Operation::UnsignedConstant { value } => {
                    stack.push(Operand::Constant(value));
                    continue;
                }
                &Operation::SignedConstant { value } => {
                    stack.push(Operand::Constant(value as u64));
                    continue;
                }
                // LLVM converts only between integers, which keeps their low bytes.
                Operation::Convert { .. } if self.compilation.compiler == Compiler::Llvm => continue,
                &Operation::Address { address } => from_module_address(LinkAddr(address)),
                &Operation::AddressIndex { index } => from_module_address(self.entry.get_indexed_address(index)?),
                Operation::CallFrameCFA => SymbolicValue::from_address(SymbolicAddress::Frame(CFA_OFFSET_AT_ENTRY)),
                &Operation::FrameOffset { offset } => SymbolicValue::from_address(self.frame_base?.plus(offset)),
                &Operation::RegisterOffset { register, offset, .. } => {
                    add_offset(state.get_register(register.0.try_into().ok()?), offset)?
                }
                &Operation::PlusConstant { value } => add_offset(stack.pop()?.into_value(), value as i64)?,
                &Operation::Deref { size, .. } => state.load(stack.pop()?.into_value().to_address()?, size.into()),
                Operation::EntryValue { expression } => {
                    match self.parse_operations(Expression(expression.clone()))?[..] {
                        [Operation::Register { register } | Operation::RegisterOffset { register, offset: 0, .. }] => {
                            self.entry_state.get_register(register.0.try_into().ok()?)
                        }
                        _ => return None,
                    }
                }
                Operation::And | Operation::Shr => {
                    let Operand::Constant(right) = stack.pop()? else { return None };
                    let left = stack.pop()?.into_value();
                    if matches!(operation, Operation::And) { left.apply_mask(right) } else { left.shift_right(right) }
                }
                _ => return None,
            };
            stack.push(Operand::Symbolic(value));
        }
        stack.pop().map(Operand::into_value)
    }
}

/// gcc's location of such a value at the entry is exact. It tracks the parts of other values separately, and their
/// locations may show an assignment.
pub(super) fn is_word(value_type: &Type) -> bool {
    value_type.size <= 8 && !value_type.is_record()
}

fn read_constant(parameter: &DebugEntry<'_>) -> Option<SymbolicValue> {
    Some(match parameter.get_value(gimli::DW_AT_const_value)? {
        AttributeValue::Block(bytes) => SymbolicValue::from_constant(bytes.bytes()),
        AttributeValue::Sdata(value) => SymbolicValue::from_constant(&i128::from(value).to_le_bytes()),
        AttributeValue::Data16(value) => SymbolicValue::from_constant(&value.to_le_bytes()),
        value => SymbolicValue::from_constant(&u128::from(value.udata_value()?).to_le_bytes()),
    })
}

//! Compiles captures into the agent's bytecode.

use super::{Base, Capture, RSP, Shape, Step, ValueSource};
use crate::address::LoadBias;
use crate::arch::arguments::ARGUMENT_REGISTERS;
use attach_agent::abi::capture::Op;

/// The words are emitted in the order of the captures and their fields.
pub fn compile(captures: &[Capture], bias: LoadBias) -> Vec<Op> {
    let mut ops = Vec::new();
    compile_captures(&mut ops, captures, bias);
    ops.push(Op::End);
    ops
}

fn compile_captures(ops: &mut Vec<Op>, captures: &[Capture], bias: LoadBias) {
    for capture in captures {
        compile_shape(ops, &capture.shape, bias);
    }
}

fn compile_shape(ops: &mut Vec<Op>, shape: &Shape, bias: LoadBias) {
    match shape {
        Shape::Scalar(ValueSource { base: Base::Register(number), steps }, _) if steps.is_empty() => {
            ops.push(Op::EmitRegister(*number))
        }
        Shape::Scalar(source, _) => ops.extend(compile_source(source, bias).chain([Op::Emit])),
        Shape::CString(source) => {
            ops.extend(compile_source(source, bias).chain([Op::EmitString { ends_in_nul: true }]))
        }
        Shape::String { address, length } => {
            ops.extend(compile_source(length, bias).chain([Op::SaveLength]));
            ops.extend(compile_source(address, bias).chain([Op::EmitString { ends_in_nul: false }]));
        }
        Shape::Bits { pieces, .. } => {
            ops.extend(pieces.iter().flat_map(|(source, _)| compile_source(source, bias).chain([Op::Emit])))
        }
        // Any word will do, and an argument register keeps the program on the agent's fast path.
        Shape::Omitted(_) => ops.push(Op::EmitRegister(ARGUMENT_REGISTERS[0])),
        Shape::Struct(fields) => compile_captures(ops, fields, bias),
        Shape::Variants { discriminant, variants } => {
            compile_shape(ops, discriminant, bias);
            variants.iter().for_each(|(_, variant)| compile_shape(ops, &variant.shape, bias));
        }
    }
}

fn compile_source(source: &ValueSource, bias: LoadBias) -> impl Iterator<Item = Op> {
    let base = match source.base {
        Base::Register(number) => vec![Op::Register(number)],
        Base::Constant(value) => vec![Op::Constant(value)],
        Base::Address(address) => vec![Op::Constant(bias.to_target(address).0 as i64)],
        Base::Stack(offset) => vec![Op::Register(RSP), Op::Add(offset.into()), Op::LoadFromStack],
    };
    base.into_iter().chain(source.steps.iter().map(|&step| match step {
        Step::Add(offset) => Op::Add(offset),
        Step::AddScaled { register, scale } => Op::AddScaled { register, scale },
        Step::ShiftRight(bits) => Op::ShiftRight(bits),
        Step::Load(bytes) => Op::Load(bytes),
    }))
}

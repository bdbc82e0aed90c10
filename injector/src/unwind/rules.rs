//! One row of an unwind table, and how it turns a frame's registers into its caller's.

use super::{DwarfRegisters, ReadMemory, UnwindStep, WalkEnd};
use crate::address::{LinkAddr, TargetAddr};
use crate::arch::unwinding::{RETURN_ADDRESS, STACK_POINTER};
use crate::modules::MappedModule;
use gimli::{CfaRule, EvaluationResult, Register, RegisterRule, UnwindExpression, Value};

/// Tables come from the target, and an expression can loop.
const MAX_EXPRESSION_STEPS: u32 = 1000;

#[derive(Clone, Copy, Debug)]
pub(super) enum RuleSection {
    EhFrame,
    DebugFrame,
}

#[derive(Debug)]
pub(super) struct UnwindRules {
    /// The section that holds the rules' expressions.
    pub section: RuleSection,
    pub function: LinkAddr,
    pub is_signal_trampoline: bool,
    pub encoding: gimli::Encoding,
    pub cfa: CfaRule<usize>,
    pub registers: Vec<(Register, RegisterRule<usize>)>,
}

/// What the rules of one frame are evaluated against.
pub(super) struct Evaluator<'a, 'm> {
    pub rules: &'a UnwindRules,
    pub module: &'a MappedModule,
    pub registers: &'a DwarfRegisters,
    pub memory: &'a mut (dyn ReadMemory + 'm),
}

impl Evaluator<'_, '_> {
    pub fn step(mut self) -> Result<UnwindStep, WalkEnd> {
        let rules = self.rules;
        // The outermost frame says so, and its other rules need not make sense.
        match rules.registers.iter().find(|(register, _)| *register == RETURN_ADDRESS) {
            None | Some((_, RegisterRule::Undefined)) => return Err(WalkEnd::Outermost),
            Some(_) => {}
        }
        let cfa = match &rules.cfa {
            CfaRule::RegisterAndOffset { register, offset } => {
                self.get_register(*register)?.wrapping_add_signed(*offset)
            }
            CfaRule::Expression(expression) => self.evaluate(expression, None)?,
        };
        // A register with no rule keeps its value, as it does for libgcc.
        let mut step = UnwindStep { caller: *self.registers, return_slot: None };
        step.caller.set(STACK_POINTER, Some(cfa));
        for (register, rule) in &rules.registers {
            match self.recover(*register, rule, cfa) {
                Ok((value, slot)) => {
                    step.caller.set(*register, Some(value));
                    if *register == RETURN_ADDRESS {
                        step.return_slot = slot;
                    }
                }
                Err(end) if matches!(*register, RETURN_ADDRESS | STACK_POINTER) => return Err(end),
                Err(_) => step.caller.set(*register, None),
            }
        }
        Ok(step)
    }

    /// The caller's value of a register, and where in memory it was kept.
    fn recover(
        &mut self,
        register: Register,
        rule: &RegisterRule<usize>,
        cfa: u64,
    ) -> Result<(u64, Option<TargetAddr>), WalkEnd> {
        let slot = TargetAddr(match rule {
            RegisterRule::Offset(offset) => cfa.wrapping_add_signed(*offset),
            RegisterRule::Expression(expression) => self.evaluate(expression, Some(cfa))?,
            RegisterRule::ValOffset(offset) => return Ok((cfa.wrapping_add_signed(*offset), None)),
            RegisterRule::ValExpression(expression) => return Ok((self.evaluate(expression, Some(cfa))?, None)),
            RegisterRule::Register(other) => return Ok((self.get_register(*other)?, None)),
            RegisterRule::SameValue => return Ok((self.get_register(register)?, None)),
            RegisterRule::Constant(value) => return Ok((*value, None)),
            RegisterRule::Undefined | RegisterRule::Architectural => return Err(WalkEnd::UnknownRegister),
        });
        match self.memory.read_u64(slot) {
            Some(value) => Ok((value, Some(slot))),
            // Compilers leave the rule in place after an epilogue's `pop`, and a stack copy lacks the red zone.
            None if register != RETURN_ADDRESS && self.registers.sp().is_some_and(|sp| slot < sp) => {
                Ok((self.get_register(register)?, None))
            }
            None => Err(WalkEnd::UnreadableMemory),
        }
    }

    fn get_register(&self, register: Register) -> Result<u64, WalkEnd> {
        self.registers.get(register).ok_or(WalkEnd::UnknownRegister)
    }

    fn evaluate(&mut self, expression: &UnwindExpression<usize>, cfa: Option<u64>) -> Result<u64, WalkEnd> {
        let elf = &self.module.elf;
        let bytecode = match self.rules.section {
            RuleSection::EhFrame => expression.get(&elf.parse_unwind_tables().ok_or(WalkEnd::BadTables)?.section),
            RuleSection::DebugFrame => expression.get(&elf.get_debug_frame().ok_or(WalkEnd::BadTables)?.get_section()),
        };
        let mut evaluation = bytecode?.evaluation(self.rules.encoding);
        evaluation.set_max_iterations(MAX_EXPRESSION_STEPS);
        if let Some(cfa) = cfa {
            evaluation.set_initial_value(cfa);
        }
        let mut state = evaluation.evaluate()?;
        loop {
            state = match state {
                EvaluationResult::Complete => {
                    return Ok(evaluation.value_result().ok_or(WalkEnd::BadTables)?.to_u64(u64::MAX)?);
                }
                EvaluationResult::RequiresMemory { address, size, .. } => {
                    let value = self.memory.read_sized(TargetAddr(address), size.into());
                    evaluation.resume_with_memory(Value::Generic(value.ok_or(WalkEnd::UnreadableMemory)?))?
                }
                EvaluationResult::RequiresRegister { register, .. } => {
                    evaluation.resume_with_register(Value::Generic(self.get_register(register)?))?
                }
                EvaluationResult::RequiresRelocatedAddress(address) => {
                    evaluation.resume_with_relocated_address(self.module.bias.to_target(LinkAddr(address)).0)?
                }
                _ => return Err(WalkEnd::BadTables),
            };
        }
    }
}

impl From<gimli::Error> for WalkEnd {
    fn from(error: gimli::Error) -> Self {
        if error == gimli::Error::NoUnwindInfoForAddress { Self::NoTables } else { Self::BadTables }
    }
}

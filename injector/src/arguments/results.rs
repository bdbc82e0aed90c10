//! Decides where a function's result is. DWARF does not say, so the convention does, as far as the code confirms it.

use super::compilation::{Compiler, Language};
use super::locator::{Locator, intersect_locations};
use crate::arch::arguments::{
    ARGUMENT_REGISTERS, Convention, RESULT_REGISTER, is_read_after_call, locate_result_members,
};
use crate::binary::Binary;
use crate::dwarf::location::{ByteSource, Slot, ValueLocation};
use crate::dwarf::types::{RecordKind, Type, TypeKind};
use crate::elf::ElfFunction;

/// How many call sites are searched for a use of the result.
const MAX_CALL_SITE_COUNT: usize = 16;

pub(super) struct ResultLocator<'a> {
    pub elf: &'a Binary,
    pub function: &'a ElfFunction<'a>,
    pub locator: &'a Locator<'a>,
}

impl ResultLocator<'_> {
    pub fn locate_result(&self, result: &Type) -> ValueLocation {
        let compilation = self.locator.compilation;
        let mut candidates = match compilation.language {
            _ if compilation.has_undeclared_result_type => Vec::new(),
            Language::Undescribed | Language::Other => Vec::new(),
            Language::Rust => Vec::from_iter(self.locate_rust_result(result)),
            _ => self.list_c_results(result),
        };
        let mask = result.build_value_mask();
        for candidate in &mut candidates {
            candidate.retain(|offset, _| mask.get(offset) == Some(&true));
        }
        candidates.dedup();
        // An empty location is an unknown one, which stays a possibility.
        candidates.retain(|candidate| self.is_produced(candidate));
        if candidates.len() > 1 && candidates.iter().any(|candidate| self.is_used_by_callers(candidate)) {
            candidates.retain(|it| list_distinct_registers(it).into_iter().any(|it| self.is_read_by_caller(it)));
        }
        let mut location = intersect_locations(candidates.iter().map(Some));
        // Without AVX, clang splits a wide vector over several registers.
        location.retain(|_, source| source.get_slot().is_some_and(|slot| self.locator.code.has_register_byte(slot)));
        if compilation.has_changed_result && !self.is_used_by_callers(&location) {
            return ValueLocation::default();
        }
        location
    }

    fn list_c_results(&self, result: &Type) -> Vec<ValueLocation> {
        // Every convention agrees on these.
        let is_word = result.size <= 8 && (!result.is_floating() || result.size >= 4);
        if is_word && !result.is_record() && !matches!(result.kind, TypeKind::Characters { .. }) {
            return Vec::from_iter(locate_result_members(&[(0, result)]));
        }
        // A function with a changed signature is no longer marked with its convention.
        let compilation = self.locator.compilation;
        if compilation.compiler == Compiler::Llvm
            && compilation.has_changed_parameters
            && !self.has_system_v_arguments()
        {
            return Vec::new();
        }
        self.locator.layouts.iter().map(|layout| layout.result.clone().unwrap_or_default()).collect()
    }

    fn has_system_v_arguments(&self) -> bool {
        let mut registers =
            self.locator.parameters.iter().flat_map(|parameter| parameter.debug.location.list_registers());
        registers.any(|register| register == ARGUMENT_REGISTERS[0])
    }

    /// Rust's own convention is unspecified, and DWARF does not distinguish it from `extern "C"`.
    fn locate_rust_result(&self, result: &Type) -> Option<ValueLocation> {
        if !result.is_record() {
            return Convention::SYSTEM_V_VARIANTS[0].compute_layout(&[], Some(result)).result;
        }
        let mut members = Vec::new();
        let has_only_scalars = collect_scalars(result, 0, &mut members);
        members.sort_by_key(|&(offset, _)| offset);
        members.dedup_by_key(|(offset, member)| (*offset, member.size, member.is_floating()));
        let in_registers = locate_result_members(&members).filter(|_| {
            has_only_scalars && members.len() <= 2 && members.iter().all(|(_, it)| it.size <= result.align)
        });
        let is_common_to_conventions = match members[..] {
            [(0, only)] => only.size == result.size && !only.is_floating(),
            [(0, first), (8, second)] => (first.size, second.size, result.align) == (8, 8, 8) && !has_variants(result),
            _ => false,
        };
        if let Some(location) = in_registers
            && (is_common_to_conventions || !overlaps(&members) && self.is_used_by_callers(&location))
        {
            return Some(location);
        }
        // The function returns its first register, and that is no parameter.
        let has_hidden_pointer = self.locator.code.returns_first_argument
            && (result.size > 16 || result.size > 8 && self.is_first_register_free());
        has_hidden_pointer.then(|| ValueLocation::from_pointer(Slot::from_register(RESULT_REGISTER), result.size))
    }

    fn is_first_register_free(&self) -> bool {
        !self.has_system_v_arguments() && self.locator.parameters.iter().all(|it| !it.debug.location.is_empty())
    }

    /// Whether the function's code can leave a result at `location`.
    fn is_produced(&self, location: &ValueLocation) -> bool {
        let Locator { compilation, code, parameters, .. } = self.locator;
        let is_in_memory = location.0.iter().flatten().any(|source| matches!(source, ByteSource::Indirect { .. }));
        // LLVM stops returning the hidden pointer of a function whose callers it knows.
        if is_in_memory && compilation.compiler == Compiler::Llvm {
            return code.returns_first_argument
                || self.function.is_exported() && compilation.conventions != [Convention::Microsoft];
        }
        let is_argument = |register: u8| {
            let mut locations = (0..parameters.len()).map(|index| self.locator.locate_parameter(index));
            locations.any(|location| location.list_registers().any(|other| other == register))
        };
        list_distinct_registers(location).into_iter().all(|it| code.may_be_written(it) || is_argument(it))
    }

    /// Whether, for each register of `location`, some caller reads it after the call.
    fn is_used_by_callers(&self, location: &ValueLocation) -> bool {
        !location.is_empty() && list_distinct_registers(location).into_iter().all(|it| self.is_read_by_caller(it))
    }

    fn is_read_by_caller(&self, register: u8) -> bool {
        // gcc's callers keep values of their own in registers that the function does not change.
        if self.locator.compilation.compiler == Compiler::Gcc && !self.locator.code.is_clobbered(register) {
            return false;
        }
        let mut sites = self.elf.list_return_addresses(self.function).take(MAX_CALL_SITE_COUNT);
        sites.any(|site| is_read_after_call(self.elf, site, register))
    }
}

fn list_distinct_registers(location: &ValueLocation) -> Vec<u8> {
    let mut registers: Vec<u8> = location.list_registers().collect();
    registers.dedup();
    registers
}

/// Collects the scalars in `value_type` with their offsets. False if it has an array or a union, which Rust never splits.
fn collect_scalars<'a>(value_type: &'a Type, offset: u64, scalars: &mut Vec<(u64, &'a Type)>) -> bool {
    match &value_type.kind {
        _ if value_type.size == 0 => true,
        TypeKind::Record { record_kind: RecordKind::Array | RecordKind::Union | RecordKind::Vector, .. } => false,
        TypeKind::Record { members, .. } => {
            members.iter().all(|member| collect_scalars(&member.value_type, offset + member.offset, scalars))
        }
        _ => {
            scalars.push((offset, value_type));
            true
        }
    }
}

fn overlaps(scalars: &[(u64, &Type)]) -> bool {
    scalars.array_windows().any(|[(offset, first), (next_offset, _)]| offset + first.size > *next_offset)
}

fn has_variants(value_type: &Type) -> bool {
    let TypeKind::Record { members, record_kind } = &value_type.kind else { return false };
    matches!(record_kind, RecordKind::Variants(_)) || members.iter().any(|member| has_variants(&member.value_type))
}

//! Decides where each argument is, from three sources: its DWARF location, the calling convention, and the code.
//!
//! None suffices alone. DWARF has gaps, and may describe a parameter after an assignment. The convention is not
//! always recorded, and says nothing of arguments that the caller did not pass. A byte on which they leave doubt gets no
//! location.

use super::compilation::{Compilation, Compiler, Language};
use super::debug_locations::{DebugLocation, is_word};
use crate::arch::arguments::{CallLayout, Convention, RegisterUse, get_allocation_order};
use crate::dwarf::location::{ByteSource, Slot, ValueLocation};
use crate::dwarf::types::{Type, TypeKind};
use crate::signature::Scalar;
use std::ops::RangeInclusive;

pub(super) struct Parameter {
    pub name: String,
    pub type_name: String,
    pub value_type: Option<Type>,
    /// DWARF has a location or a constant for it somewhere in the function.
    pub is_described: bool,
    pub debug: DebugLocation,
}

pub(super) struct Locator<'a> {
    pub compilation: &'a Compilation,
    pub parameters: &'a [Parameter],
    pub code: &'a RegisterUse,
    /// The layouts of the possible conventions that nothing contradicts.
    pub layouts: Vec<CallLayout>,
    /// If DWARF contradicts all of them, the layout that it contradicts least.
    closest_layout: Option<CallLayout>,
}

impl<'a> Locator<'a> {
    pub fn new(
        compilation: &'a Compilation,
        parameters: &'a [Parameter],
        result: Option<&Type>,
        code: &'a RegisterUse,
    ) -> Self {
        // D passes most types as C does, so that its parameters show whether it does so for the result.
        let has_c_types =
            compilation.follows_c_abi() || compilation.language == Language::D && !compilation.has_changed_parameters;
        let types: Vec<_> = parameters.iter().filter(|_| has_c_types).map(|it| it.value_type.as_ref()).collect();
        let count_contradictions = |convention: Convention, layout: &CallLayout| {
            let is_used = |register: u8| {
                compilation.compiler == Compiler::Gcc && code.is_read_at_entry(register)
                    || parameters.iter().any(|it| it.debug.location.list_registers().any(|other| other == register))
            };
            let pairs = parameters.iter().zip(&layout.parameters);
            pairs.filter(|(parameter, location)| parameter.debug.location.contradicts(location)).count()
                + convention.list_excluded_registers().filter(|&register| is_used(register)).count()
        };
        let candidates = compilation.conventions.iter().map(|&convention| {
            let layout = convention.compute_layout(&types, result);
            (count_contradictions(convention, &layout), convention, layout)
        });
        let (mut consistent, contradicted): (Vec<_>, Vec<_>) = candidates.partition(|(count, ..)| *count == 0);

        // Parameters that take no integer register do not reveal whether there is a hidden pointer. The code does.
        let agrees_with_code = |(_, convention, layout): &(usize, Convention, CallLayout)| {
            let first = convention.get_integer_registers()[0];
            let is_unassigned = layout.parameters.len() == parameters.len()
                && layout.parameters.iter().all(|location| location.list_registers().all(|other| other != first));
            match layout.hidden_pointer {
                Some(register) => code.is_read_at_entry(register),
                None => !(is_unassigned && result.is_some_and(Type::is_record) && code.is_read_at_entry(first)),
            }
        };
        let agreeing_count = consistent.iter().filter(|candidate| agrees_with_code(candidate)).count();
        // A function may pass its hidden pointer on without reading it.
        consistent.retain(|it| agrees_with_code(it) || agreeing_count == 0 && it.2.hidden_pointer.is_some());

        let closest = contradicted.into_iter().min_by_key(|(count, ..)| *count).filter(|_| consistent.is_empty());
        let layouts = consistent.into_iter().map(|(.., layout)| layout).collect();
        Self { compilation, parameters, code, layouts, closest_layout: closest.map(|(.., layout)| layout) }
    }

    pub fn locate_parameter(&self, index: usize) -> ValueLocation {
        let parameter = &self.parameters[index];
        let mut location = ValueLocation::default();
        if self.is_debug_location_true(index) {
            location = parameter.debug.location.clone();
        }
        if self.compilation.follows_c_abi() {
            location.fill_from(&self.locate_by_convention(index));
        }
        if self.may_be_uninitialized(parameter, &location) {
            return ValueLocation::default();
        }
        if self.compilation.may_omit_unread_pointees
            && let Some(&ByteSource::Indirect { pointer, .. }) = location.0.iter().flatten().next()
        {
            let reads = self.code.list_pointee_reads(pointer);
            location.retain(|_, source| match source {
                ByteSource::Indirect { offset, .. } => reads.iter().any(|range| range.contains(&offset.into())),
                _ => true,
            });
        }
        location
    }

    fn is_debug_location_true(&self, index: usize) -> bool {
        let debug = &self.parameters[index].debug;
        let is_confirmed_by =
            |layout: &CallLayout| layout.parameters.get(index).is_some_and(|it| !it.contradicts(&debug.location));
        let is_split = self.parameters[index].value_type.as_ref().is_some_and(|it| !is_word(it))
            && debug.location.0.iter().any(|source| matches!(source, Some(ByteSource::Direct(Slot::Register { .. }))));
        if self.compilation.compiler == Compiler::Gcc && debug.is_at_entry && !is_split
            || self.layouts.iter().chain(&self.closest_layout).any(is_confirmed_by)
        {
            return true;
        }
        // After `a = b`, the location of `a` is that of `b`. Only a full set of locations can rule that out.
        let is_contradicted = self.closest_layout.as_ref().is_some_and(|layout| index < layout.parameters.len());
        if is_contradicted && self.compilation.follows_c_abi() && !self.may_have_promoted_parameter() {
            return self.parameters.iter().all(is_fully_located)
                && (0..self.parameters.len()).all(|it| self.is_in_order(it));
        }
        // An assignment from a parameter that has no location leaves no overlap to notice.
        let own_type = &self.parameters[index].type_name;
        let mut others = self.parameters.iter().enumerate().filter(|&(other_index, _)| other_index != index);
        let may_be_copy = (is_split || !debug.is_at_entry || self.compilation.conventions.is_empty())
            && others.any(|(_, other)| {
                other.type_name == *own_type && other.value_type.is_some() && !is_fully_located(other)
            });
        !may_be_copy && self.is_in_order(index)
    }

    /// Whether the location is apart from those of the other parameters and, as far as the order in which registers and
    /// stack slots are allocated is known, follows that order.
    fn is_in_order(&self, index: usize) -> bool {
        let own = &self.parameters[index].debug.location;
        let others = self.parameters.iter().enumerate().filter(|&(other_index, _)| other_index != index);
        let mut others = others.map(|(other_index, other)| (other_index, &other.debug.location));
        let has_known_order = self.compilation.compiler == Compiler::Llvm
            && matches!(self.compilation.language, Language::C | Language::Cpp | Language::Rust)
            && matches!(self.compilation.conventions.first(), Some(Convention::SystemV { .. }));
        // `DW_CC_nocall` replaces the declared convention, whose registers may have no order here.
        let sources: Vec<ByteSource> = own.0.iter().flatten().copied().collect();
        let slots: Vec<Slot> = own.list_slots().collect();
        let is_apart = !sources.iter().enumerate().any(|(offset, source)| sources[..offset].contains(source))
            && !others.clone().any(|(_, other)| other.list_slots().any(|slot| slots.contains(&slot)));
        if !is_apart || !has_known_order {
            return is_apart;
        }
        let Some(own_ranges) = get_allocation_ranges(own) else { return false };
        others.all(|(other_index, other)| {
            let other_ranges = get_allocation_ranges(other).unwrap_or_default();
            own_ranges.iter().zip(&other_ranges).all(|ranges| match ranges {
                (Some(own), Some(other)) if other_index < index => other.end() < own.start(),
                (Some(own), Some(other)) => own.end() < other.start(),
                _ => true,
            })
        })
    }

    /// LLVM replaces a pointer parameter of a local function with the values that are loaded through it, and does not
    /// mark the function. The parameter then has no location.
    fn may_have_promoted_parameter(&self) -> bool {
        self.compilation.compiler == Compiler::Llvm && !self.compilation.is_external && self.has_unlocated_pointer()
    }

    fn has_unlocated_pointer(&self) -> bool {
        let may_be_pointer =
            |value_type: &Type| !matches!(value_type.kind, TypeKind::Scalar(ref scalar) if *scalar != Scalar::Hex);
        let is_candidate = |it: &Parameter| !is_fully_located(it) && it.value_type.as_ref().is_none_or(may_be_pointer);
        self.parameters.iter().any(is_candidate)
    }

    /// The bytes on which all possible conventions agree, if the caller certainly passes them.
    fn locate_by_convention(&self, index: usize) -> ValueLocation {
        let mut location = intersect_locations(self.layouts.iter().map(|layout| layout.parameters.get(index)));
        if self.compilation.compiler == Compiler::Llvm {
            let parameter = &self.parameters[index];
            // Link-time optimization makes external functions local too.
            let is_eligible = !self.has_unlocated_pointer() || parameter.is_described && self.compilation.is_external;
            let is_stack_used = self.is_stack_referenced(&location);
            location.retain(|_, source| match source.get_slot() {
                Some(Slot::Register { number, .. }) => {
                    parameter.debug.location.list_registers().any(|other| other == number)
                        || is_eligible && self.code.is_read_at_entry(number)
                }
                _ => is_eligible && is_stack_used,
            });
        }
        location
    }

    /// An optimized caller does not initialize a struct on the stack that the callee never reads, although DWARF gives
    /// its location.
    fn may_be_uninitialized(&self, parameter: &Parameter, location: &ValueLocation) -> bool {
        let is_on_stack =
            location.0.iter().flatten().all(|source| matches!(source, ByteSource::Direct(Slot::Stack(_))));
        self.compilation.may_omit_unread_structs
            && parameter.value_type.as_ref().is_some_and(Type::is_record)
            && is_on_stack
            && !self.is_stack_referenced(location)
    }

    fn is_stack_referenced(&self, location: &ValueLocation) -> bool {
        let mut offsets = location.list_slots().filter_map(|slot| match slot {
            Slot::Stack(offset) => Some(offset),
            Slot::Register { .. } => None,
        });
        offsets.next().is_some_and(|first| self.code.refers_to_stack(first..offsets.last().unwrap_or(first) + 1))
    }
}

/// The bytes on which all `locations` agree. There are none if one of them is unknown.
pub(super) fn intersect_locations<'a>(mut locations: impl Iterator<Item = Option<&'a ValueLocation>>) -> ValueLocation {
    let mut common = locations.next().flatten().cloned().unwrap_or_default();
    for other in locations {
        common.retain(|offset, source| other.and_then(|other| other.get_byte(offset)) == Some(source));
    }
    common
}

fn is_fully_located(parameter: &Parameter) -> bool {
    parameter.value_type.as_ref().is_some_and(|value_type| {
        let mut mask = value_type.build_value_mask().into_iter().enumerate();
        mask.all(|(offset, is_value)| !is_value || parameter.debug.location.get_byte(offset).is_some())
    })
}

/// The part of each allocation sequence that `location` takes. `None` if its own bytes are out of order.
pub(super) fn get_allocation_ranges(location: &ValueLocation) -> Option<[Option<RangeInclusive<u32>>; 3]> {
    let mut ranges: [Option<RangeInclusive<u32>>; 3] = Default::default();
    let mut last_keys = [None; 3];
    for source in location.0.iter().flatten() {
        let Some((sequence, index)) = source.get_slot().and_then(get_allocation_order) else { continue };
        let pointee_offset = if let ByteSource::Indirect { offset, .. } = source { *offset } else { 0 };
        if last_keys[sequence].replace((index, pointee_offset)) >= Some((index, pointee_offset)) {
            return None;
        }
        ranges[sequence] = Some(ranges[sequence].as_ref().map_or(index, |range| *range.start())..=index);
    }
    Some(ranges)
}

//! Builds a function's signature from DWARF. A value that cannot be located for certain is replaced by a marker.

#![allow(non_upper_case_globals, reason = "the constants are spelled as in the DWARF standard")]

use super::compilation::{Compilation, Compiler, Language};
use super::debug_locations::LocationEvaluator;
use super::locator::{Locator, Parameter, get_allocation_ranges};
use super::results::ResultLocator;
use super::shapes::build_shape;
use super::{Capture, Omission, Scalar, Shape, Signature};
use crate::arch::arguments::{ARGUMENT_REGISTERS, RESULT_REGISTER, RegisterUse, capture_register};
use crate::binary::Binary;
use crate::dwarf::DebugEntry;
use crate::dwarf::types::{self, Type, TypeKind};
use crate::elf::{ElfFunction, FunctionIndex};
use gimli::constants::*;

const MAX_PARAMETER_COUNT: usize = 16;

impl Binary {
    /// The values to record for the function `index`. Without sufficient debug information they are the raw registers.
    pub fn get_signature(&self, index: FunctionIndex) -> Signature {
        build_dwarf_signature(self, &self.functions().get(index)).unwrap_or_else(create_register_signature)
    }
}

/// The fallback for a function whose parameters are not known, for the given `reason`.
fn create_register_signature(reason: &str) -> Signature {
    Signature {
        arguments: ARGUMENT_REGISTERS.map(capture_register).into(),
        results: vec![capture_register(RESULT_REGISTER)],
        note: Some(format!("its arguments are shown as raw registers: {reason}")),
    }
}

fn build_dwarf_signature(elf: &Binary, function: &ElfFunction<'_>) -> Result<Signature, &'static str> {
    let function_entry = elf.debug_info.find_function_entry(function.address).ok_or("it has no debug information")?;
    let entry = &function_entry.entry;
    let compilation = Compilation::identify(function, entry);
    if !function_entry.has_types || compilation.language == Language::Undescribed {
        return Err("its debug information does not describe them");
    } else if function_entry.is_folded {
        return Err("the linker merged it with another function");
    }
    let result = match entry.has_attribute(DW_AT_type) {
        true => entry.get_type_entry().and_then(|result| Type::read(&result, compilation.dwarf_language)),
        false => Some(Type::new(0, TypeKind::Opaque { is_floating: false })),
    };
    let parameters = read_parameters(elf, function, entry, &compilation);
    let first_register =
        compilation.conventions.first().map_or(ARGUMENT_REGISTERS[0], |it| it.get_integer_registers()[0]);
    let code = RegisterUse::analyze(elf, function, first_register);
    let locator = Locator::new(&compilation, &parameters, result.as_ref(), &code);

    let mut signature = Signature::default();
    let is_shown = |value_type: &Option<Type>| value_type.as_ref().is_none_or(|value_type| value_type.size > 0);
    for (index, parameter) in parameters.iter().enumerate().filter(|(_, it)| is_shown(&it.value_type)) {
        if signature.arguments.len() == MAX_PARAMETER_COUNT {
            let shape = Shape::Omitted(Omission::Truncated);
            signature.arguments.push(Capture { name: parameter.name.clone(), type_name: None, shape });
            break;
        }
        let shape = build_parameter_shape(&locator, index);
        let omission = if parameter.is_described { Omission::Unknown } else { Omission::OptimizedOut };
        signature.arguments.push(Capture {
            name: parameter.name.clone(),
            type_name: Some(parameter.type_name.clone()),
            shape: shape.unwrap_or(Shape::Omitted(omission)),
        });
    }
    if is_shown(&result) {
        let result_locator = ResultLocator { elf, function, locator: &locator };
        let shape = result.and_then(|result| build_shape(result_locator.locate_result(&result), &result));
        signature.results.push(Capture {
            name: "ret".into(),
            type_name: Some(types::format_type_name(entry.get_type_entry(), 0)),
            shape: shape.unwrap_or(Shape::Omitted(Omission::Unknown)),
        });
    }
    signature.note = describe_omissions(&signature);
    Ok(signature)
}

fn build_parameter_shape(locator: &Locator<'_>, index: usize) -> Option<Shape> {
    let parameter = &locator.parameters[index];
    let value_type = parameter.value_type.as_ref()?;
    match (build_shape(locator.locate_parameter(index), value_type)?, &value_type.kind) {
        (Shape::String { address, .. }, TypeKind::Characters { has_fixed_length: false }) => {
            // gfortran passes the length of `name` in a hidden parameter `_name`.
            let length_index =
                locator.parameters.iter().position(|it| it.name.strip_prefix('_') == Some(&parameter.name))?;
            let Shape::Scalar(length, Scalar::Signed(8)) = build_parameter_shape(locator, length_index)? else {
                return None;
            };
            Some(Shape::String { address, length })
        }
        (shape, _) => Some(shape),
    }
}

fn describe_omissions(signature: &Signature) -> Option<String> {
    let is_omitted = |it: &&Capture| matches!(it.shape, Shape::Omitted(Omission::OptimizedOut | Omission::Unknown));
    let arguments = signature.arguments.iter().filter(is_omitted).map(|capture| &*capture.name);
    let names: Vec<&str> = arguments.chain(signature.results.iter().filter(is_omitted).map(|_| "the result")).collect();
    (!names.is_empty()).then(|| {
        format!("these values are optimized out, or their type or location is not certain: {}", names.join(", "))
    })
}

fn read_parameters(
    elf: &Binary,
    function: &ElfFunction<'_>,
    entry: &DebugEntry<'_>,
    compilation: &Compilation,
) -> Vec<Parameter> {
    let evaluator = LocationEvaluator::new(elf, function, entry, compilation);
    let promotes_floats = compilation.language == Language::C && !entry.has_attribute(DW_AT_prototyped);
    let read_parameter = |(parameter, number): (&DebugEntry<'_>, usize)| {
        let mut value_type = parameter.get_type_entry().and_then(|it| Type::read(&it, compilation.dwarf_language));
        let mut debug = value_type.as_ref().map_or_default(|it| evaluator.locate_parameter(parameter, it));
        if promotes_floats && matches!(value_type, Some(Type { kind: TypeKind::Scalar(Scalar::Float(4)), .. })) {
            // The location is that of the converted value, even where it starts at the entry.
            value_type = Some(Type::new(8, TypeKind::Scalar(Scalar::Float(8))));
            debug = Default::default();
        }
        // gcc sometimes swaps the halves of an `__int128`.
        if compilation.compiler == Compiler::Gcc && get_allocation_ranges(&debug.location).is_none() {
            debug = Default::default();
        }
        Parameter {
            name: parameter.get_name().unwrap_or_else(|| format!("arg{number}")),
            type_name: types::format_type_name(parameter.get_type_entry(), 0),
            is_described: parameter.has_attribute(DW_AT_location) || parameter.has_attribute(DW_AT_const_value),
            value_type,
            debug,
        }
    };
    list_parameter_entries(entry).iter().zip(1..).map(read_parameter).collect()
}

/// In the order of the declaration. The entry of a clone reorders its parameters, and may lack the removed ones.
fn list_parameter_entries<'a>(function: &DebugEntry<'a>) -> Vec<DebugEntry<'a>> {
    let list_own = |function: &DebugEntry<'a>| {
        let unpacked = function.list_children().into_iter().flat_map(|child| match child.tag() {
            DW_TAG_GNU_formal_parameter_pack => child.list_children(),
            _ => vec![child],
        });
        Vec::from_iter(unpacked.filter(|child| child.tag() == DW_TAG_formal_parameter))
    };
    let concrete = list_own(function);
    let declared = function.get_referenced_entry(DW_AT_abstract_origin).map_or_default(|origin| list_own(&origin));
    let is_instance = |concrete: &DebugEntry<'_>, declared: &DebugEntry<'_>| {
        concrete.list_origins().any(|origin| origin.is_same_entry(declared))
    };
    if !concrete.iter().all(|parameter| declared.iter().any(|other| is_instance(parameter, other))) {
        return concrete;
    }
    // Only some variants of a constructor have the hidden parameters `__in_chrg` and `__vtt_parm`.
    let is_variant_parameter = |it: &DebugEntry<'_>| {
        it.has_attribute(DW_AT_artificial) && it.get_name().is_some_and(|name| name.starts_with("__"))
    };
    let find_instance = |declared: DebugEntry<'a>| {
        let instance = concrete.iter().find(|parameter| is_instance(parameter, &declared)).cloned();
        instance.or_else(|| Some(declared).filter(|declared| !is_variant_parameter(declared)))
    };
    declared.into_iter().filter_map(find_instance).collect()
}

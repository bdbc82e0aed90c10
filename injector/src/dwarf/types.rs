//! The properties of DWARF types that determine how a value is passed and formatted.

#![allow(non_upper_case_globals, reason = "the constants are spelled as in the DWARF standard")]

use super::DebugEntry;
use super::location::MAX_LOCATED_BYTES;
use crate::signature::{FloatFormat, Scalar};
use gimli::constants::*;
use gimli::{AttributeValue, Operation};
use std::ops::Range;

/// The limit on entries read for one type, which also terminates cycles in a corrupt file.
const MAX_ENTRY_COUNT: u32 = 2000;
const MAX_DEPTH: u32 = 32;

/// Ada stores some integers as the difference from this.
const DW_AT_GNU_bias: DwAt = DwAt(0x2305);

/// Later elements are neither passed in registers nor recorded.
const MAX_ELEMENT_COUNT: u64 = 64;

#[derive(Clone, Debug)]
pub(crate) struct Type {
    pub size: u64,
    pub align: u64,
    pub kind: TypeKind,
    /// A C++ class with a user-provided copy constructor or destructor, which is passed by address.
    pub is_nontrivial: bool,
    /// Compilers disagree on how it is passed, or that depends on something that DWARF omits.
    pub is_irregular: bool,
}

#[derive(Clone, Debug)]
pub(crate) enum TypeKind {
    Scalar(Scalar),
    CString,
    /// A pointer or reference to a `std::string` of libstdc++.
    StringReference,
    /// A Fortran string. A fixed length is the type's size.
    Characters {
        has_fixed_length: bool,
    },
    /// A number that cannot be decoded.
    Opaque {
        is_floating: bool,
    },
    Record {
        members: Vec<Member>,
        record_kind: RecordKind,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum RecordKind {
    Struct,
    Union,
    Array,
    Vector,
    Complex,
    /// A string slice, with the offsets of its address and of its length.
    StringSlice(u64, u64),
    /// A Rust enum with data. The first member is the discriminant, and each of the others is a variant, which has the
    /// value at its index here. `None` stands for all other values.
    Variants(Vec<Option<u64>>),
}

#[derive(Clone, Debug)]
pub(crate) struct Member {
    pub name: String,
    pub offset: u64,
    /// The bits of a bit field, counted from `offset`.
    pub bit_range: Option<Range<u8>>,
    pub value_type: Type,
}

struct TypeReader {
    entries_left: u32,
    /// The index of an array's first element, unless the array gives it.
    default_lower_bound: u64,
    has_string_slices: bool,
}

impl Member {
    pub fn get_size(&self) -> u64 {
        self.bit_range.as_ref().map_or(self.value_type.size, |bits| bits.end.div_ceil(8).into())
    }
}

impl Type {
    /// `None` for an incomplete or unsupported type.
    pub fn read(entry: &DebugEntry<'_>, language: DwLang) -> Option<Self> {
        let default_lower_bound = language.default_lower_bound().unwrap_or(0) as u64;
        TypeReader {
            entries_left: MAX_ENTRY_COUNT,
            default_lower_bound,
            has_string_slices: matches!(language, DW_LANG_Rust | DW_LANG_D),
        }
        .read(entry, 0)
    }

    pub fn new(size: u64, kind: TypeKind) -> Self {
        Self { size, align: size.max(1), kind, is_nontrivial: false, is_irregular: false }
    }

    pub fn is_record(&self) -> bool {
        matches!(self.kind, TypeKind::Record { .. })
    }

    pub fn is_floating(&self) -> bool {
        matches!(
            self.kind,
            TypeKind::Scalar(Scalar::Float(_) | Scalar::OtherFloat(_)) | TypeKind::Opaque { is_floating: true }
        )
    }

    pub fn is_x87(&self) -> bool {
        matches!(self.kind, TypeKind::Scalar(Scalar::OtherFloat(FloatFormat::X87)))
    }

    /// The size without the padding of a `long double`.
    pub fn get_significant_size(&self) -> u64 {
        if self.is_x87() { 10 } else { self.size }
    }

    /// For each byte that can be located, whether it holds part of the value, as opposed to padding.
    pub fn build_value_mask(&self) -> Vec<bool> {
        let mut mask = vec![false; self.size.min(MAX_LOCATED_BYTES) as usize];
        self.mark_value_bytes(&mut mask);
        mask
    }

    fn mark_value_bytes(&self, mask: &mut [bool]) {
        let mark = |mask: &mut [bool], size: u64| mask.iter_mut().take(size as usize).for_each(|byte| *byte = true);
        let TypeKind::Record { members, .. } = &self.kind else { return mark(mask, self.get_significant_size()) };
        for member in members {
            match mask.get_mut(member.offset as usize..) {
                Some(rest) if member.bit_range.is_some() => mark(rest, member.get_size()),
                Some(rest) => member.value_type.mark_value_bytes(rest),
                None => {}
            }
        }
    }

    /// A record of `count` equal elements.
    fn repeat(element: &Self, count: u64, record_kind: RecordKind, get_name: impl Fn(u64) -> String) -> Self {
        // Elements that are too large to be located must not multiply, as in an array of arrays.
        let indices = (0..count.min(MAX_ELEMENT_COUNT))
            .take_while(|&index| index == 0 || (1..=MAX_LOCATED_BYTES).contains(&(element.size * index)));
        let members = indices.map(|index| Member {
            name: get_name(index),
            offset: element.size * index,
            bit_range: None,
            value_type: element.clone(),
        });
        Self {
            size: element.size * count,
            kind: TypeKind::Record { members: members.collect(), record_kind },
            ..*element
        }
    }
}

impl TypeReader {
    fn read(&mut self, entry: &DebugEntry<'_>, depth: u32) -> Option<Type> {
        self.entries_left = self.entries_left.checked_sub(1).filter(|_| depth < MAX_DEPTH)?;
        let size = entry.get_number(DW_AT_byte_size).filter(|&size| size <= u32::MAX.into());
        let mut result = match entry.tag() {
            tag if is_transparent(tag) => self.read(&entry.get_type_entry()?, depth + 1)?,
            DW_TAG_base_type => read_base_type(entry, size?)?,
            DW_TAG_subrange_type if !entry.has_attribute(DW_AT_GNU_bias) => self
                .read(&entry.get_type_entry()?, depth + 1)
                .filter(|base| size.is_none_or(|size| size == base.size))?,
            DW_TAG_string_type => {
                // Only a parameter can take its length from another one.
                let kind = TypeKind::Characters { has_fixed_length: size.is_some() };
                Type { align: 1, ..Type::new(size.or((depth == 0).then_some(1))?, kind) }
            }
            DW_TAG_pointer_type | DW_TAG_reference_type | DW_TAG_rvalue_reference_type => {
                Type::new(8, classify_pointer(entry))
            }
            DW_TAG_unspecified_type => Type::new(8, TypeKind::Scalar(Scalar::Hex)),
            DW_TAG_ptr_to_member_type if skip_qualifiers(entry.get_type_entry())?.tag() == DW_TAG_subroutine_type => {
                let word = Type::new(8, TypeKind::Scalar(Scalar::Hex));
                Type::repeat(&word, 2, RecordKind::Struct, |index| ["low", "high"][index as usize].into())
            }
            DW_TAG_ptr_to_member_type => Type::new(8, TypeKind::Scalar(Scalar::Signed(8))),
            DW_TAG_enumeration_type => self.read_enum(entry, size, depth)?,
            DW_TAG_array_type => self.read_array(entry, size, depth)?,
            DW_TAG_structure_type | DW_TAG_class_type | DW_TAG_union_type => self.read_record(entry, size?, depth)?,
            _ => return None,
        };
        result.is_irregular |= entry.tag() == DW_TAG_atomic_type && result.is_record();
        // The alignment of a typedef does not affect how an argument is passed.
        if entry.tag() != DW_TAG_typedef {
            result.align = read_alignment(entry).unwrap_or(result.align);
        }
        Some(result)
    }

    fn read_enum(&mut self, entry: &DebugEntry<'_>, size: Option<u64>, depth: u32) -> Option<Type> {
        let underlying = entry.get_type_entry().and_then(|underlying| self.read(&underlying, depth + 1));
        let size =
            size.or(underlying.as_ref().map(|underlying| underlying.size)).filter(|size| (1..=8).contains(size))?;
        let is_signed =
            underlying.is_none_or(|underlying| matches!(underlying.kind, TypeKind::Scalar(Scalar::Signed(_))));
        let variant = |child: &DebugEntry<'_>| Some((child.get_number(DW_AT_const_value)? as i64, child.get_name()?));
        let variants = entry.list_children().iter().filter_map(variant).collect();
        Some(Type::new(size, TypeKind::Scalar(Scalar::Enum { size: size as u8, is_signed, variants })))
    }

    fn read_array(&mut self, entry: &DebugEntry<'_>, declared_size: Option<u64>, depth: u32) -> Option<Type> {
        // The elements of these are behind a descriptor, or are not adjacent.
        if [DW_AT_data_location, DW_AT_bit_stride, DW_AT_byte_stride].into_iter().any(|name| entry.has_attribute(name))
        {
            return None;
        }
        let element = self.read(&entry.get_type_entry()?, depth + 1)?;
        let get_bounds = |range: &DebugEntry<'_>| {
            let has_lower_bound = range.has_attribute(DW_AT_lower_bound);
            let first = if has_lower_bound { range.get_number(DW_AT_lower_bound)? } else { self.default_lower_bound };
            let count = match [DW_AT_count, DW_AT_upper_bound].map(|name| range.has_attribute(name)) {
                [true, _] => range.get_number(DW_AT_count)?,
                [_, true] => range.get_number(DW_AT_upper_bound)?.wrapping_sub(first).wrapping_add(1),
                // A flexible array member of C, unless the language counts from 1 and has assumed sizes.
                _ => (self.default_lower_bound == 0).then_some(0)?,
            };
            Some((first, count))
        };
        let bounds: Vec<_> = entry.list_children().iter().map(get_bounds).collect::<Option<_>>()?;
        let count = bounds.iter().map(|&(_, count)| count).try_fold(1, u64::checked_mul)?;
        let size = element.size.checked_mul(count).filter(|&size| size <= u32::MAX.into())?;
        let first_index = if let [(first, _)] = bounds[..] { first } else { self.default_lower_bound };
        let get_name = |index: u64| (first_index.wrapping_add(index) as i64).to_string();
        if entry.has_attribute(DW_AT_GNU_vector) {
            // A vector of three elements is padded to four.
            let size = declared_size.unwrap_or(size).max(size).next_power_of_two();
            let vector = Type::repeat(&element, count, RecordKind::Vector, get_name);
            return Some(Type { size, align: size, is_irregular: size < 8 || count == 1, ..vector });
        }
        let array = Type::repeat(&element, count, RecordKind::Array, get_name);
        Some(Type { is_irregular: element.is_irregular || count == 0, ..array })
    }

    fn read_member(&mut self, entry: &DebugEntry<'_>, depth: u32) -> Option<Member> {
        let type_entry = entry.get_type_entry()?;
        let mut value_type = self.read(&type_entry, depth + 1)?;
        value_type.align = read_alignment(entry).unwrap_or(value_type.align);
        let base_name = || type_entry.get_name().filter(|_| entry.tag() == DW_TAG_inheritance);
        let name = entry.get_name().or_else(base_name).unwrap_or_default();
        let offset = read_member_offset(entry).filter(|&offset| offset <= u32::MAX.into())?;
        let Some(bit_count) = entry.get_number(DW_AT_bit_size) else {
            let offset = entry.get_number(DW_AT_data_bit_offset).map_or(offset, |bits| (bits / 8) as u32 as u64);
            return Some(Member { name, offset, bit_range: None, value_type });
        };
        let first_bit = match entry.get_number(DW_AT_bit_offset) {
            // Before DWARF 5, the offset counts from the most significant bit of a storage unit. It may be negative.
            Some(from_top) => {
                let unit_end = offset.wrapping_add(entry.get_number(DW_AT_byte_size).unwrap_or(value_type.size));
                unit_end.wrapping_mul(8).wrapping_sub(from_top).wrapping_sub(bit_count)
            }
            None => entry.get_number(DW_AT_data_bit_offset).unwrap_or(8 * offset),
        };
        let shift = (first_bit % 8) as u8;
        let bit_range = shift..shift.checked_add(bit_count.try_into().ok()?)?;
        Some(Member { name, offset: u32::try_from(first_bit / 8).ok()?.into(), bit_range: Some(bit_range), value_type })
    }

    /// The discriminant and the variants of a Rust enum. With one variant there is no discriminant.
    fn read_variants(&mut self, part: &DebugEntry<'_>, depth: u32) -> Option<(Vec<Member>, RecordKind)> {
        let discriminant = part.get_referenced_entry(DW_AT_discr);
        let mut members = Vec::new();
        if let Some(discriminant) = &discriminant {
            members.push(self.read_member(discriminant, depth)?);
        }
        let mut values = Vec::new();
        for variant in part.list_children().iter().filter(|child| child.tag() == DW_TAG_variant) {
            let [member] = &variant.list_children()[..] else { return None };
            members.push(self.read_member(member, depth)?);
            let has_value = variant.has_attribute(DW_AT_discr_value) || variant.has_attribute(DW_AT_discr_list);
            values.push(if has_value { Some(variant.get_number(DW_AT_discr_value)?) } else { None });
        }
        match discriminant {
            Some(_) => Some((members, RecordKind::Variants(values))),
            None => (members.len() <= 1).then_some((members, RecordKind::Struct)),
        }
    }

    fn read_record(&mut self, entry: &DebugEntry<'_>, size: u64, depth: u32) -> Option<Type> {
        let name = entry.get_name().unwrap_or_default();
        let mut record_kind = if entry.tag() == DW_TAG_union_type { RecordKind::Union } else { RecordKind::Struct };
        let mut members = Vec::new();
        let mut is_nontrivial = false;
        let mut methods = Vec::new();
        for child in entry.list_children() {
            let is_virtual = child.get_number(DW_AT_virtuality).is_some_and(|virtuality| virtuality != 0);
            is_nontrivial |= is_virtual;
            match child.tag() {
                // The offset of a virtual base is known only at run time.
                DW_TAG_member | DW_TAG_inheritance if !child.has_attribute(DW_AT_declaration) && !is_virtual => {
                    members.push(self.read_member(&child, depth)?);
                }
                DW_TAG_subprogram => methods.push(child),
                DW_TAG_variant_part if members.is_empty() => {
                    (members, record_kind) = self.read_variants(&child, depth)?
                }
                DW_TAG_variant_part => return None,
                _ => {}
            }
        }
        let offset_of =
            |names: &[&str]| members.iter().find(|member| names.contains(&&*member.name)).map(|member| member.offset);
        let is_string_slice = ["&str", "&mut str", "string", "char[]", "const(char)[]", "immutable(char)[]"]
            .contains(&&*name)
            && self.has_string_slices
            || name.starts_with("basic_string_view<char,");
        if let (true, Some(address), Some(length)) = (
            is_string_slice,
            offset_of(&["data_ptr", "_M_str", "__data_", "ptr"]),
            offset_of(&["length", "_M_len", "__size_"]),
        ) {
            record_kind = RecordKind::StringSlice(address, length);
        } else if is_string(entry) {
            record_kind = RecordKind::StringSlice(0, 8);
        }
        // clang records how a class is passed. For gcc it must be inferred.
        let is_nontrivial = match entry.get_number(DW_AT_calling_convention) {
            Some(convention) => convention == u64::from(DW_CC_pass_by_reference.0),
            None => {
                is_nontrivial
                    || members.iter().any(|member| member.value_type.is_nontrivial)
                    || has_nontrivial_methods(&methods, &name)
            }
        };
        let natural_align = members.iter().map(|member| member.value_type.align).max().unwrap_or(1);
        let is_aligned = |it: &Member| it.bit_range.is_some() || it.offset.is_multiple_of(it.value_type.align);
        let is_packed = !size.is_multiple_of(natural_align) || !members.iter().all(is_aligned);
        let align = read_alignment(entry).unwrap_or(if is_packed { 1 } else { natural_align });
        let is_irregular =
            members.iter().any(|member| member.value_type.is_irregular) || has_unnamed_bit_field(&members, size, align);
        Some(Type { size, align, kind: TypeKind::Record { members, record_kind }, is_nontrivial, is_irregular })
    }
}

fn read_alignment(entry: &DebugEntry<'_>) -> Option<u64> {
    entry.get_number(DW_AT_alignment).filter(|align| (1..=4096).contains(align))
}

fn read_member_offset(member: &DebugEntry<'_>) -> Option<u64> {
    match member.get_value(DW_AT_data_member_location) {
        None => Some(0),
        // DWARF 2 has no constant form.
        Some(AttributeValue::Exprloc(expression)) => match expression.operations(member.encoding()).next().ok()?? {
            Operation::PlusConstant { value } => Some(value),
            _ => None,
        },
        Some(_) => member.get_number(DW_AT_data_member_location),
    }
}

/// Whether the record has a gap that alignment does not explain. DWARF omits unnamed bit fields, which gcc passes as
/// integers and clang as padding.
fn has_unnamed_bit_field(members: &[Member], size: u64, align: u64) -> bool {
    let mut end = 0u64;
    for member in members {
        if member.offset > end.next_multiple_of(member.value_type.align) {
            return true;
        }
        end = end.max(member.offset + member.get_size());
    }
    size > end.max(1).next_multiple_of(align)
}

fn is_transparent(tag: DwTag) -> bool {
    matches!(
        tag,
        DW_TAG_typedef
            | DW_TAG_const_type
            | DW_TAG_volatile_type
            | DW_TAG_restrict_type
            | DW_TAG_atomic_type
            | DW_TAG_immutable_type
            | DW_TAG_shared_type
    )
}

/// Skips typedefs and qualifiers.
fn skip_qualifiers<'a>(entry: Option<DebugEntry<'a>>) -> Option<DebugEntry<'a>> {
    std::iter::successors(entry, DebugEntry::get_type_entry)
        .take(MAX_DEPTH as usize)
        .find(|entry| !is_transparent(entry.tag()))
}

/// Formats of one size differ only in their names.
fn create_float_type(name: &str, size: u64) -> Option<Type> {
    let is_named = |words: &[&str]| words.iter().any(|word| name.contains(word));
    let scalar = match size {
        4 | 8 => Scalar::Float(size as u8),
        2 if is_named(&["bf16", "bfloat"]) => Scalar::OtherFloat(FloatFormat::BFloat),
        2 => Scalar::OtherFloat(FloatFormat::Half),
        16 if is_named(&["128", "kind=16"]) => Scalar::OtherFloat(FloatFormat::Quad),
        16 if is_named(&["long double", "64x", "float80", "kind=10", "real", "long_long_float"]) => {
            Scalar::OtherFloat(FloatFormat::X87)
        }
        _ => return None,
    };
    Some(Type::new(size, TypeKind::Scalar(scalar)))
}

fn read_base_type(entry: &DebugEntry<'_>, size: u64) -> Option<Type> {
    let name = entry.get_name().unwrap_or_default();
    let scalar = match (DwAte(entry.get_number(DW_AT_encoding)? as u8), size) {
        (_, 0) => return Some(Type::new(0, TypeKind::Record { members: Vec::new(), record_kind: RecordKind::Struct })),
        (DW_ATE_float | DW_ATE_imaginary_float, _) => return create_float_type(&name, size),
        (DW_ATE_complex_float, _) => {
            let part = create_float_type(&name, size / 2)?;
            return Some(Type::repeat(&part, 2, RecordKind::Complex, |index| ["re", "im"][index as usize].into()));
        }
        (DW_ATE_decimal_float, 4 | 8 | 16) => return Some(Type::new(size, TypeKind::Opaque { is_floating: true })),
        // The bits above its width are undefined, and the width is not given.
        (DW_ATE_signed | DW_ATE_unsigned, _) if name.contains("_BitInt") => {
            return Some(Type { align: size.min(8), ..Type::new(size, TypeKind::Opaque { is_floating: false }) });
        }
        (DW_ATE_boolean, 1..=8) => Scalar::BoolBit,
        (DW_ATE_UTF, 1..=4) => Scalar::Char(size as u8),
        (DW_ATE_signed_char | DW_ATE_unsigned_char, 1) if name == "char" || name == "character" => Scalar::Char(1),
        (DW_ATE_signed | DW_ATE_signed_char, 1..=8 | 16) => Scalar::Signed(size as u8),
        (DW_ATE_unsigned | DW_ATE_unsigned_char, 1..=8 | 16) => Scalar::Unsigned(size as u8),
        _ => return None,
    };
    Some(Type::new(size, TypeKind::Scalar(scalar)))
}

fn classify_pointer(entry: &DebugEntry<'_>) -> TypeKind {
    let is_char = |target: &DebugEntry<'_>| {
        target.get_name().is_some_and(|name| name == "char") && target.get_number(DW_AT_byte_size) == Some(1)
    };
    match skip_qualifiers(entry.get_type_entry()) {
        Some(target) if entry.tag() == DW_TAG_pointer_type && is_char(&target) => TypeKind::CString,
        Some(target) if entry.tag() != DW_TAG_pointer_type && is_string(&target) => TypeKind::StringReference,
        _ => TypeKind::Scalar(Scalar::Hex),
    }
}

/// Whether `entry` is libstdc++'s `std::string`, which starts with an address and a length.
fn is_string(entry: &DebugEntry<'_>) -> bool {
    entry.get_name().is_some_and(|name| name.starts_with("basic_string<char,"))
        && entry.list_children().iter().any(|child| child.get_name().is_some_and(|name| name == "_M_string_length"))
}

/// Whether a destructor, copy constructor or move constructor is user-provided, or the class cannot be copied or moved.
fn has_nontrivial_methods(methods: &[DebugEntry<'_>], class_name: &str) -> bool {
    let is_user_provided = |method: &DebugEntry<'_>| {
        let is_defaulted = method.get_number(DW_AT_defaulted) == Some(DW_DEFAULTED_in_class.0.into());
        !(is_defaulted || method.has_attribute(DW_AT_artificial) || method.has_attribute(DW_AT_deleted))
    };
    let is_destructor = |method: &&DebugEntry<'_>| method.get_name().is_some_and(|name| name.starts_with('~'));
    let constructors: Vec<_> =
        methods.iter().filter(|method| is_copy_or_move_constructor(method, class_name)).collect();
    methods.iter().filter(is_destructor).chain(constructors.iter().copied()).any(is_user_provided)
        || !constructors.is_empty() && constructors.iter().all(|method| method.has_attribute(DW_AT_deleted))
}

fn is_copy_or_move_constructor(method: &DebugEntry<'_>, class_name: &str) -> bool {
    let get_referenced_class = || {
        let mut parameters = method
            .list_children()
            .into_iter()
            .filter(|child| child.tag() == DW_TAG_formal_parameter && !child.has_attribute(DW_AT_artificial));
        let reference = skip_qualifiers(parameters.next()?.get_type_entry())
            .filter(|first| first.tag() != DW_TAG_pointer_type && parameters.next().is_none())?;
        skip_qualifiers(reference.get_type_entry())?.get_name()
    };
    class_name.split('<').next() == method.get_name().as_deref()
        && get_referenced_class().as_deref() == Some(class_name)
}

/// Formats a type in C syntax. Rust types all have a name in DWARF.
pub(crate) fn format_type_name(entry: Option<DebugEntry<'_>>, depth: u32) -> String {
    let Some(entry) = entry.filter(|_| depth < MAX_DEPTH) else { return "void".into() };
    let inner = || format_type_name(entry.get_type_entry(), depth + 1);
    let after = |sign: &str| {
        Some(inner()).map(|inner| if inner.ends_with('*') { inner + sign } else { format!("{inner} {sign}") })
    };
    let composed = || match entry.tag() {
        DW_TAG_pointer_type => after("*"),
        DW_TAG_reference_type => after("&"),
        DW_TAG_rvalue_reference_type => after("&&"),
        DW_TAG_const_type => {
            Some(inner()).map(|inner| if inner.ends_with('*') { inner } else { format!("const {inner}") })
        }
        DW_TAG_array_type => Some(inner() + "[]"),
        DW_TAG_subroutine_type => Some(inner() + " (…)"),
        tag => is_transparent(tag).then(inner),
    };
    entry.get_name().or_else(composed).unwrap_or_else(|| "{…}".into())
}

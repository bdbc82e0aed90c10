//! DWARF entries of functions, parameters and types, with references resolved across units.

use super::split_dwarf::FullUnit;
use super::{DebugInfo, Reader};
use crate::address::LinkAddr;
use gimli::{
    AttributeValue, DebugInfoOffset, DebugTypeSignature, DwAt, DwTag, Dwarf, Expression, RawLocListEntry, Reader as _,
    Unit, UnitHeader, UnitOffset, UnitType,
};
use rustc_hash::FxHashMap;
use std::cell::{OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::{Arc, PoisonError};

/// Chains of origins and specifications are short. A longer one is a cycle.
const MAX_ORIGIN_DEPTH: usize = 8;

/// The functions of one compilation unit, by start address.
pub(super) struct UnitIndex {
    dwarf: Arc<Dwarf<Reader>>,
    unit: Arc<Unit<Reader>>,
    functions: FxHashMap<LinkAddr, FunctionEntry>,
    /// `-g1` describes functions without their parameters.
    has_types: bool,
}

#[derive(Clone, Copy)]
struct FunctionEntry {
    offset: UnitOffset,
    /// Identical code folding merged several functions into this one.
    is_folded: bool,
}

/// The entry of a function that has code.
pub(crate) struct DebugFunction<'a> {
    pub entry: DebugEntry<'a>,
    pub has_types: bool,
    pub is_folded: bool,
}

/// Whether a unit is in the supplementary file, and its offset.
type UnitKey = (bool, usize);

/// The header of each type unit, and the offset of its type.
pub(super) type TypeUnits = FxHashMap<DebugTypeSignature, (UnitHeader<Reader>, UnitOffset)>;

/// A cache of the parsed units of the file and of its supplementary file.
pub(super) struct UnitCache<'a> {
    debug_info: &'a DebugInfo,
    dwarf: Arc<Dwarf<Reader>>,
    headers: [OnceCell<Vec<UnitHeader<Reader>>>; 2],
    parsed: RefCell<FxHashMap<UnitKey, Arc<Unit<Reader>>>>,
    split_type_units: OnceCell<TypeUnits>,
    parsed_type_units: RefCell<FxHashMap<DebugTypeSignature, Arc<Unit<Reader>>>>,
}

#[derive(Clone)]
pub(crate) struct DebugEntry<'a> {
    units: Rc<UnitCache<'a>>,
    unit: Arc<Unit<Reader>>,
    in_supplement: bool,
    entry: gimli::DebuggingInformationEntry<Reader>,
}

impl DebugInfo {
    pub(crate) fn find_function_entry(&self, start: LinkAddr) -> Option<DebugFunction<'_>> {
        let (dwarf, header) = self.with_unit_contexts(|units| Some((units.dwarf(), units.find_unit_header(start)?)))?;
        let mut indices = self.unit_indices.lock().unwrap_or_else(PoisonError::into_inner);
        let index = indices.entry(header.offset().0);
        let index = index.or_insert_with(|| UnitIndex::build(self.load_full_unit(&dwarf, header)?).ok()).as_ref()?;
        let function = index.functions.get(&start)?;
        let entry =
            DebugEntry::from_offset(UnitCache::new(self, index.dwarf.clone()), function.offset, index.unit.clone())?;
        Some(DebugFunction { entry, has_types: index.has_types, is_folded: function.is_folded })
    }
}

impl UnitIndex {
    fn build((dwarf, unit): FullUnit) -> gimli::Result<Self> {
        let mut functions = FxHashMap::default();
        let mut has_types = false;
        let mut entries = unit.entries();
        while let Some(entry) = entries.next_dfs()? {
            has_types = has_types || entry.has_attr(gimli::DW_AT_type) || entry.has_attr(gimli::DW_AT_prototyped);
            match entry.tag() {
                gimli::DW_TAG_formal_parameter => has_types = true,
                gimli::DW_TAG_subprogram => {
                    let mut ranges = dwarf.die_ranges(&unit, entry)?;
                    while let Some(range) = ranges.next()? {
                        let is_folded = functions.contains_key(&LinkAddr(range.begin));
                        functions.insert(LinkAddr(range.begin), FunctionEntry { offset: entry.offset(), is_folded });
                    }
                }
                _ => {}
            }
        }
        Ok(Self { dwarf, unit: Arc::new(unit), functions, has_types })
    }
}

impl<'a> UnitCache<'a> {
    pub fn new(debug_info: &'a DebugInfo, dwarf: Arc<Dwarf<Reader>>) -> Rc<Self> {
        Rc::new(Self {
            debug_info,
            dwarf,
            headers: Default::default(),
            parsed: RefCell::default(),
            split_type_units: OnceCell::new(),
            parsed_type_units: RefCell::default(),
        })
    }

    fn dwarf(&self, in_supplement: bool) -> &Dwarf<Reader> {
        self.dwarf.sup().filter(|_| in_supplement).unwrap_or(&self.dwarf)
    }

    fn locate(&self, in_supplement: bool, offset: DebugInfoOffset) -> Option<(Arc<Unit<Reader>>, UnitOffset)> {
        let dwarf = self.dwarf(in_supplement);
        let headers =
            self.headers[usize::from(in_supplement)].get_or_init(|| dwarf.units().map_while(Result::ok).collect());
        let header = headers[..headers.partition_point(|header| header.offset().0 <= offset.0)].last()?;
        let key = (in_supplement, header.offset().0);
        let cached = self.parsed.borrow().get(&key).cloned();
        let unit = cached.or_else(|| dwarf.unit(header.clone()).ok().map(Arc::new))?;
        self.parsed.borrow_mut().insert(key, unit.clone());
        Some((unit, offset.to_unit_offset(header)?))
    }

    /// The type that `-fdebug-types-section` moved into the type unit with `signature`.
    fn find_type(self: &Rc<Self>, signature: DebugTypeSignature) -> Option<DebugEntry<'a>> {
        self.find_own_type(signature).or_else(|| {
            let packaged = self.debug_info.package()?.find_tu(signature, &self.dwarf).ok()??;
            Self::new(self.debug_info, Arc::new(packaged)).find_own_type(signature)
        })
    }

    fn find_own_type(self: &Rc<Self>, signature: DebugTypeSignature) -> Option<DebugEntry<'a>> {
        let build_index = || index_type_units(&self.dwarf);
        let type_units = match self.dwarf.file_type {
            gimli::DwarfFileType::Main => self.debug_info.type_units.get_or_init(build_index),
            gimli::DwarfFileType::Dwo => self.split_type_units.get_or_init(build_index),
        };
        let (header, offset) = type_units.get(&signature)?;
        let cached = self.parsed_type_units.borrow().get(&signature).cloned();
        let unit = cached.or_else(|| self.dwarf.unit(header.clone()).ok().map(Arc::new))?;
        self.parsed_type_units.borrow_mut().insert(signature, unit.clone());
        DebugEntry::from_offset(self.clone(), *offset, unit)
    }
}

/// DWARF 4 keeps type units in `.debug_types`, and DWARF 5 in `.debug_info`.
fn index_type_units(dwarf: &Dwarf<Reader>) -> TypeUnits {
    let headers = dwarf.units().map_while(Result::ok).chain(dwarf.type_units().map_while(Result::ok));
    let entries = headers.filter_map(|header| match header.type_() {
        UnitType::Type { type_signature, type_offset } | UnitType::SplitType { type_signature, type_offset } => {
            Some((type_signature, (header, type_offset)))
        }
        _ => None,
    });
    entries.collect()
}

/// gimli skips empty ranges, but gcc uses one for the value of a parameter that the function's first statement changes.
fn widen_empty_range(mut entry: RawLocListEntry<Reader>) -> RawLocListEntry<Reader> {
    use RawLocListEntry::*;
    match &mut entry {
        AddressOrOffsetPair { begin, end, .. } | OffsetPair { begin, end, .. } | StartEnd { begin, end, .. } => {
            *end = begin.saturating_add(1).max(*end);
        }
        StartLength { length, .. } | StartxLength { length, .. } => *length = (*length).max(1),
        StartxEndx { begin, data, .. } => return StartxLength { begin: *begin, length: 1, data: data.clone() },
        BaseAddress { .. } | BaseAddressx { .. } | DefaultLocation { .. } => {}
    }
    entry
}

impl<'a> DebugEntry<'a> {
    pub(super) fn from_offset(units: Rc<UnitCache<'a>>, offset: UnitOffset, unit: Arc<Unit<Reader>>) -> Option<Self> {
        Some(Self { entry: unit.entry(offset).ok()?, units, unit, in_supplement: false })
    }

    pub fn tag(&self) -> DwTag {
        self.entry.tag()
    }

    pub fn is_same_entry(&self, other: &Self) -> bool {
        let get_key = |it: &Self| (it.in_supplement, it.unit.header.offset(), it.entry.offset());
        get_key(self) == get_key(other)
    }

    pub fn encoding(&self) -> gimli::Encoding {
        self.unit.encoding()
    }

    pub fn get_unit_root(&self) -> Option<Self> {
        Some(Self { entry: self.unit.entry(self.unit.header.root_offset()).ok()?, ..self.clone() })
    }

    pub fn list_children(&self) -> Vec<Self> {
        let mut children = Vec::new();
        let Ok(mut tree) = self.unit.entries_tree(Some(self.entry.offset())) else { return children };
        let Ok(mut nodes) = tree.root().map(|root| root.children()) else { return children };
        while let Ok(Some(node)) = nodes.next() {
            let units = self.units.clone();
            let unit = self.unit.clone();
            children.push(Self { units, unit, in_supplement: self.in_supplement, entry: node.entry().clone() });
        }
        children
    }

    /// The abstract entry or the declaration that this one completes.
    pub fn get_origin(&self) -> Option<Self> {
        let names = [gimli::DW_AT_abstract_origin, gimli::DW_AT_specification];
        self.resolve_reference(names.into_iter().find_map(|name| self.entry.attr_value(name))?)
    }

    /// This entry and the chain of its origins.
    pub fn list_origins(&self) -> impl Iterator<Item = Self> + use<'a> {
        std::iter::successors(Some(self.clone()), Self::get_origin).take(MAX_ORIGIN_DEPTH)
    }

    /// The first entry in the chain of origins that has the attribute `name`, and its value.
    fn find_attribute(&self, name: DwAt) -> Option<(Self, AttributeValue<Reader>)> {
        self.list_origins().find_map(|owner| owner.entry.attr_value(name).map(|value| (owner, value)))
    }

    pub fn get_value(&self, name: DwAt) -> Option<AttributeValue<Reader>> {
        self.find_attribute(name).map(|(_, value)| value)
    }

    pub fn has_attribute(&self, name: DwAt) -> bool {
        self.get_value(name).is_some_and(|value| value != AttributeValue::Flag(false))
    }

    /// The raw value, also for constants that gimli would convert to a specific type.
    pub fn get_number(&self, name: DwAt) -> Option<u64> {
        let raw = self.find_attribute(name)?.0.entry.attr_value_raw(name)?;
        raw.udata_value().or_else(|| raw.sdata_value().map(|signed| signed as u64))
    }

    pub fn get_name(&self) -> Option<String> {
        self.get_string(gimli::DW_AT_name)
    }

    pub fn get_string(&self, name: DwAt) -> Option<String> {
        let (owner, value) = self.find_attribute(name)?;
        let string = self.units.dwarf(owner.in_supplement).attr_string(&owner.unit, value).ok()?;
        Some(string.to_string_lossy().ok()?.into_owned())
    }

    /// The entry that `DW_AT_type` refers to.
    pub fn get_type_entry(&self) -> Option<Self> {
        let entry = self.get_referenced_entry(gimli::DW_AT_type)?;
        // A declaration may stand in for a type that is defined in a type unit.
        match entry.entry.attr_value(gimli::DW_AT_signature) {
            Some(signature) => entry.resolve_reference(signature),
            None => Some(entry),
        }
    }

    pub fn get_referenced_entry(&self, name: DwAt) -> Option<Self> {
        let (owner, value) = self.find_attribute(name)?;
        owner.resolve_reference(value)
    }

    /// The address at `index` in the unit's part of `.debug_addr`.
    pub fn get_indexed_address(&self, index: gimli::DebugAddrIndex) -> Option<LinkAddr> {
        self.units.dwarf.address(&self.unit, index).ok().map(LinkAddr)
    }

    /// The expression of the attribute `name` with the lowest start address in `code`, and that address if it has one.
    pub fn find_first_location(
        &self,
        name: DwAt,
        code: &Range<LinkAddr>,
    ) -> Option<(Option<LinkAddr>, Expression<Reader>)> {
        let dwarf = &self.units.dwarf;
        let unit = &self.unit;
        let is_split = dwarf.file_type == gimli::DwarfFileType::Dwo;
        let lists = if is_split { &dwarf.locations } else { self.units.debug_info.location_lists() };
        let offset = match self.entry.attr_value(name)? {
            AttributeValue::Exprloc(expression) => return Some((None, expression)),
            AttributeValue::LocationListsRef(offset) => offset,
            AttributeValue::DebugLocListsIndex(index) => {
                lists.get_offset(unit.encoding(), unit.loclists_base, index).ok()?
            }
            _ => return None,
        };
        let all = match is_split {
            true => dwarf.locations(unit, offset),
            false => lists.locations(offset, unit.encoding(), unit.low_pc, &dwarf.debug_addr, unit.addr_base),
        };
        let mut all = all.ok()?;
        let entries = std::iter::from_fn(|| {
            let raw_entry = all.next_raw().ok()??;
            all.convert_raw(widen_empty_range(raw_entry)).ok()
        });
        let within = entries.flatten().filter(|location| code.contains(&LinkAddr(location.range.begin)));
        within.min_by_key(|location| location.range.begin).map(|first| (Some(LinkAddr(first.range.begin)), first.data))
    }

    pub(super) fn resolve_reference(&self, reference: AttributeValue<Reader>) -> Option<Self> {
        let in_supplement = self.in_supplement || matches!(reference, AttributeValue::DebugInfoRefSup(_));
        let (unit, offset) = match reference {
            AttributeValue::UnitRef(offset) => (self.unit.clone(), offset),
            AttributeValue::DebugTypesRef(signature) => return self.units.find_type(signature),
            AttributeValue::DebugInfoRef(offset) => self.units.locate(in_supplement, offset)?,
            AttributeValue::DebugInfoRefSup(offset) if self.units.dwarf.sup().is_some() => {
                self.units.locate(true, offset)?
            }
            _ => return None,
        };
        Some(Self { entry: unit.entry(offset).ok()?, units: self.units.clone(), unit, in_supplement })
    }
}

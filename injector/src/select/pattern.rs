//! A `NAME` or `NAME@MODULE` pattern. Matching demangles as few names as possible.

use super::glob::Glob;
use super::match_flag::MatchFlag;
use super::{PatternError, PatternErrorKind};
use crate::elf::ElfFunction;
use crate::elf::names::{DemangledForms, may_demangle, strip_clone_suffix};
use crate::modules::MappedModule;
use serde::{Deserialize, Serialize};
use std::cell::OnceCell;
use std::ffi::OsStr;

/// Every word that a demangler can emit although it is not in the mangled name.
const DEMANGLER_WORDS: &str = "std allocator basic_string basic_istream basic_ostream basic_iostream char_traits \
    operator new delete co_await const volatile restrict noexcept throw void bool signed unsigned short long int \
    float double wchar_t char8_t char16_t char32_t __int128 __float128 _Float16 _Float32x _Float64x _Float128 \
    _BitInt _Accum _Fract _Sat bfloat16_t decimal32 decimal64 decimal128 half complex imaginary __vector \
    decltype auto nullptr_t true false this parm sizeof alignof typeid static_cast dynamic_cast const_cast \
    reinterpret_cast anonymous namespace lambda unnamed type default arg string literal abi clone virtual \
    override thunk offset covariant return construction vtable vtt typeinfo name for guard variable reference \
    temporary TLS initialization init wrapper function transaction non java resource class struct union enum \
    typename template requires closure shim reify dyn mut unsafe extern str usize isize u8 u16 u32 u64 u128 \
    i8 i16 i32 i64 i128 f16 f32 f64 f128 punycode as fn impl async_fn async_block _Complex _Imaginary VTT T0 T1 T2 T3 \
    initializer module parameter object hidden alias immutable inout shared scope lazy out delegate pure nothrow \
    property trusted safe nogc live ubyte ushort uint ulong ucent dchar ireal creal ifloat cfloat idouble cdouble \
    noreturn typeof Tuple Windows Objective NaN Inf";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Pattern {
    text: String,
    name: Glob,
    module: Option<Glob>,
    /// Words that a mangled name must contain for its demangled form to match.
    required_words: Vec<String>,
    #[serde(skip)]
    pub(super) match_flag: MatchFlag,
}

impl Pattern {
    pub fn parse(text: &str) -> Result<Self, PatternError> {
        let fail = |kind| PatternError { pattern: text.into(), kind };
        let is_escaped = |at: usize| text[..at].bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1;
        let (name, module) = match text.rmatch_indices('@').find(|&(at, _)| !is_escaped(at)) {
            Some((at, _)) => (text[..at].trim(), Some(text[at + 1..].trim())),
            None => (text.trim(), None),
        };
        let name = match (name, module) {
            (_, Some("")) => return Err(fail(PatternErrorKind::NoModule)),
            ("", None) => return Err(fail(PatternErrorKind::Empty)),
            ("", Some(_)) => "*",
            _ => name,
        };
        let name = Glob::parse(name).map_err(fail)?;
        let words = name.literals().flat_map(|run| run.split(|c: char| !c.is_ascii_alphanumeric() && c != '_'));
        // The demangler also emits numbers and their suffixes, as in `16ul`.
        let is_from_source = |word: &&str| {
            !word.starts_with(|c: char| c.is_ascii_digit()) && !DEMANGLER_WORDS.contains(word) && *word != "ull"
        };
        let is_plain = text.is_ascii();
        let required_words = words.filter(|_| is_plain).filter(is_from_source).map(str::to_owned).collect();
        let module = module.map(Glob::parse).transpose().map_err(fail)?;
        Ok(Self { text: text.into(), name, module, required_words, match_flag: MatchFlag::default() })
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn applies_to(&self, module: &MappedModule) -> bool {
        let file_name = module.path.file_name().and_then(OsStr::to_str);
        self.applies_to_names(
            [Some(&*module.name), module.elf.soname(), module.path.to_str(), file_name].into_iter().flatten(),
        )
    }

    /// Matches a function of which only the names are known, as in a trace file.
    pub fn matches_recorded<'a>(
        &self,
        raw_name: &str,
        mut demangled_names: impl Iterator<Item = &'a String>,
        module_names: &[&str],
    ) -> bool {
        let matches_name = |name: &String| {
            self.matches_raw(name)
                || self.has_required_words(name) && self.matches_demangled(&DemangledForms::from_demangled(name))
        };
        self.applies_to_names(module_names.iter().copied())
            && (self.matches_raw(raw_name) || demangled_names.any(matches_name))
    }

    fn applies_to_names<'a>(&self, names: impl Iterator<Item = &'a str> + Clone) -> bool {
        self.module.as_ref().is_none_or(|glob| {
            // `libz`, `libz.so` and `libz.so.1` match `libz.so.1.3`.
            let stems = names.clone().flat_map(|name| {
                let start = name.find(".so").unwrap_or(name.len());
                name[start..].match_indices('.').map(move |(offset, _)| &name[..start + offset])
            });
            names.chain(stems).any(|name| glob.matches(name))
        })
    }

    /// Whether any name of a function matches. The module is not checked: see [`Self::applies_to`].
    pub fn matches(&self, function: &ElfFunction<'_>, module: &MappedModule) -> bool {
        self.matches_names(&FunctionNames::new(function, module))
    }

    pub(super) fn matches_names(&self, names: &FunctionNames<'_>) -> bool {
        if self.name.matches_everything() {
            true
        } else if names.function.is_unnamed() {
            self.matches_unnamed() && self.name.matches(&names.function.get_display_name(&names.module.name))
        } else {
            names.get_forms().iter().any(|name| self.matches_forms(name))
        }
    }

    /// Whether the pattern applies to unnamed functions. `*py*` must not match every `python+0x…`.
    pub(super) fn matches_unnamed(&self) -> bool {
        self.name.matches_everything() || self.text.contains("+0x") || self.text.contains("+*")
    }

    pub(super) fn matches_raw(&self, raw: &str) -> bool {
        self.matches_forms(&NameForms::new(raw))
    }

    pub(super) fn find_inlining_callers(&self, module: &MappedModule) -> std::collections::BTreeSet<String> {
        module.elf.debug_info.find_inlining_callers(&self.required_words, |raw| self.matches_raw(raw))
    }

    fn matches_forms(&self, name: &NameForms<'_>) -> bool {
        if self.name.matches(name.raw) || (name.stem.len() < name.raw.len() && self.name.matches(name.stem)) {
            return true;
        }
        may_demangle(name.raw) && self.has_required_words(name.raw) && self.matches_demangled(name.get_demangled())
    }

    fn has_required_words(&self, name: &str) -> bool {
        self.required_words.iter().all(|word| name.contains(word))
    }

    fn matches_demangled(&self, forms: &DemangledForms) -> bool {
        let trait_path = forms.standard_trait_path.iter().filter(|(trait_name, _)| self.text.contains(trait_name));
        forms.names.iter().chain(trait_path.map(|(_, path)| path)).any(|name| self.name.matches(name))
    }

    /// The literal parts of the name pattern, for suggestions.
    pub(super) fn get_literal_text(&self) -> String {
        self.name.literals().collect()
    }

    pub(super) fn without_module(&self) -> Option<Self> {
        self.module.as_ref().map(|_| Self { module: None, ..self.clone() })
    }
}

/// The mangled name under which to show `function`. Of several, it is one that the user has asked for with `patterns`,
/// which must all apply to the function's module.
pub fn choose_raw_name<'a>(function: &ElfFunction<'a>, patterns: &[Pattern]) -> Option<&'a str> {
    let specific_patterns = patterns.iter().filter(|pattern| !pattern.name.matches_everything());
    function.choose_raw_name(|raw| specific_patterns.clone().any(|pattern| pattern.matches_raw(raw)))
}

/// The names of one function, each demangled at most once for all patterns.
pub(super) struct FunctionNames<'a> {
    function: &'a ElfFunction<'a>,
    module: &'a MappedModule,
    forms: OnceCell<Vec<NameForms<'a>>>,
}

impl<'a> FunctionNames<'a> {
    pub fn new(function: &'a ElfFunction<'a>, module: &'a MappedModule) -> Self {
        Self { function, module, forms: OnceCell::new() }
    }

    fn get_forms(&self) -> &[NameForms<'a>] {
        self.forms.get_or_init(|| {
            let mut forms: Vec<_> = self.function.list_raw_names().map(NameForms::new).collect();
            forms.sort_unstable_by_key(|name| name.raw);
            forms.dedup_by_key(|name| name.raw);
            forms
        })
    }
}

struct NameForms<'a> {
    raw: &'a str,
    stem: &'a str,
    demangled: OnceCell<DemangledForms>,
}

impl<'a> NameForms<'a> {
    fn new(raw: &'a str) -> Self {
        Self { raw, stem: strip_clone_suffix(raw), demangled: OnceCell::new() }
    }

    fn get_demangled(&self) -> &DemangledForms {
        self.demangled.get_or_init(|| DemangledForms::from_mangled(self.raw))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn matches(pattern: &str, raw: &str) -> bool {
        Pattern::parse(pattern).unwrap().matches_raw(raw)
    }

    #[test]
    fn every_form_of_a_name_matches() {
        for pattern in
            ["_ZN2ns5parse*", "ns::parse", "ns::parse(char const*, int)", "*::pars?", "*(char const\\*, int)"]
        {
            assert!(matches(pattern, "_ZN2ns5parseEPKci"), "{pattern}");
            assert!(matches(pattern, "_ZN2ns5parseEPKci.isra.0"), "{pattern}");
        }
        assert!(!matches("parse", "_ZN2ns5parseEPKci"));
        assert!(matches("parse", "parse.constprop.0"));
        assert!(matches("ns::get", "_ZN2ns3getIiEEvT_") && matches("ns::get<int>", "_ZN2ns3getIiEEvT_"));
        assert!(matches("ns::name", "_ZN2ns4nameB5cxx11Ev"));
        assert!(matches("operator new*", "_Znwm") && matches("std::terminate", "_ZSt9terminatev"));
        assert!(matches("core::fmt::write", "_ZN4core3fmt5write17h0123456789abcdefE"));
    }

    #[test]
    fn methods_of_class_templates_and_d_functions_match_by_their_paths() {
        for pattern in ["ns::Table::get", "ns::Table<int>::get", "ns::Table<int>::get<char>", "ns::Table::*"] {
            assert!(matches(pattern, "_ZN2ns5TableIiE3getIcEEvT_"), "{pattern}");
        }
        for pattern in ["std.format.format", "std.format.*", "*.format(in char*", "*immutable*"] {
            assert!(matches(pattern, "_D3std6format__TQkTaTAyAaZQuFNaNfIAaQpZAya"), "{pattern}");
        }
    }

    #[test]
    fn recorded_names_match_without_their_mangled_form() {
        let matches_recorded = |pattern, name: &str| {
            Pattern::parse(pattern).unwrap().matches_recorded("", [name.to_owned()].iter(), &["libz.so.1.3"])
        };
        assert!(matches_recorded("ns::Table::get@libz.so.1", "int ns::Table<int>::get<char>(char) const"));
        assert!(matches_recorded("app::Stack::push@libz", "<app::Stack<fn(u8)>>::push"));
        assert!(!matches_recorded("app::Stack::push@libz.so.2", "<app::Stack<u8>>::push"));
        assert!(!matches_recorded("get", "ns::get(char)"));
    }

    #[test]
    fn invalid_patterns_report_the_error_kind() {
        let kind = |text| Pattern::parse(text).unwrap_err().kind;
        assert_eq!(kind(" "), PatternErrorKind::Empty);
        assert_eq!(kind("malloc@"), PatternErrorKind::NoModule);
        assert_eq!(kind("malloc@lib[c"), PatternErrorKind::UnclosedBracket);
    }
}

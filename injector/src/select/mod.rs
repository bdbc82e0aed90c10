//! Selects functions by the patterns of `-f` and `-x`.

mod glob;
mod ifuncs;
mod markers;
mod match_flag;
mod pattern;
mod suggestions;

pub use markers::MarkerPattern;
pub use pattern::{Pattern, choose_raw_name};

use crate::elf::{ElfFunction, FunctionIndex};
use crate::modules::MappedModule;
use crate::process::Pid;
use pattern::FunctionNames;
use rayon::prelude::*;
use rustc_hash::FxHashSet;
use serde::{Deserialize, Serialize};
use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

/// By default, only the imported functions of these libraries are traced.
const C_RUNTIME: [&str; 12] = [
    "libc",
    "ld",
    "libm",
    "libmvec",
    "libpthread",
    "libdl",
    "librt",
    "libutil",
    "libresolv",
    "libanl",
    "libgcc_s",
    "libnss_files",
];

/// For fewer functions, waking another thread costs more than it saves.
const FUNCTIONS_PER_JOB: usize = 8192;

#[derive(Debug, thiserror::Error)]
#[error("the pattern `{pattern}` {kind}")]
pub struct PatternError {
    pub pattern: String,
    pub kind: PatternErrorKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PatternErrorKind {
    #[error("is empty; specify a function's name, or `*` for all")]
    Empty,
    #[error("has no module after its `@`; write NAME@MODULE, or `\\@` for a literal `@`")]
    NoModule,
    #[error("has a `[` that is never closed; add `]`, or write `\\[` for a literal bracket")]
    UnclosedBracket,
    #[error("ends in a backslash; remove it, or write `\\\\` for a literal backslash")]
    TrailingBackslash,
}

/// A pattern that matches no function.
#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
pub struct UnmatchedPattern {
    pub pattern: String,
    pub similar_names: Vec<String>,
    /// The functions into which a matching function was inlined.
    pub inlining_callers: Vec<String>,
    /// The names of all modules, if the part after `@` matches none of them.
    pub other_modules: Vec<String>,
}

impl fmt::Display for UnmatchedPattern {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const MAX_CALLERS_SHOWN: usize = 5;
        if !self.inlining_callers.is_empty() {
            let (shown, rest) = self.inlining_callers.split_at(self.inlining_callers.len().min(MAX_CALLERS_SHOWN));
            let more = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            return write!(
                formatter,
                "`{}` exists only inlined, in `{}`{more}, so its calls cannot be timed; trace a caller instead, or leave out -f to see its share of the CPU samples",
                self.pattern,
                shown.join("`, `")
            );
        }
        write!(formatter, "no function matches `{}`", self.pattern)?;
        if !self.other_modules.is_empty() {
            write!(formatter, ", and no module has that name (there are {})", self.other_modules.join(", "))?;
        }
        match &self.similar_names[..] {
            _ if self.pattern.contains([',', '|']) && !self.pattern.contains(['(', '<', '@']) => {
                write!(formatter, "; to name several, repeat the option")
            }
            [] => write!(
                formatter,
                "; it may be inlined or stripped (`attach list` shows all functions), or in a library to wait for with --pending"
            ),
            names => write!(formatter, "; did you mean `{}`?", names.join("`, `")),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Selection {
    include: Vec<Pattern>,
    exclude: Vec<Pattern>,
}

#[derive(Debug)]
pub struct SelectedFunctions {
    /// For each requested module, its selected functions in address order.
    pub functions: Vec<Vec<FunctionIndex>>,
    /// For each `-f` pattern, whether it matched any function, including excluded ones.
    pub matched: Vec<bool>,
}

impl Selection {
    pub fn new(include: &[String], exclude: &[String]) -> Result<Self, PatternError> {
        let parse = |texts: &[String]| texts.iter().map(|text| Pattern::parse(text)).collect::<Result<_, _>>();
        Ok(Self { include: parse(include)?, exclude: parse(exclude)? })
    }

    /// Whether no `-f` was given.
    pub fn is_default(&self) -> bool {
        self.include.is_empty()
    }

    /// The `-f` patterns.
    pub fn get_patterns(&self) -> &[Pattern] {
        &self.include
    }

    /// Whether a `-x` pattern matches the function `index`.
    pub fn excludes(&self, module: &MappedModule, index: FunctionIndex) -> bool {
        let function = module.elf.functions().get(index);
        let names = FunctionNames::new(&function, module);
        self.exclude.iter().any(|pattern| pattern.applies_to(module) && pattern.matches_names(&names))
    }

    /// `modules` are all those of the process `pid`, or unmapped files if `pid` is `None`.
    pub fn select_functions(&self, modules: &[MappedModule], pid: Option<Pid>) -> SelectedFunctions {
        self.select_functions_in(modules, modules, pid)
    }

    /// Selects only in `modules`, such as newly loaded ones. `all_modules` provides the imports and ifunc bindings.
    pub fn select_functions_in(
        &self,
        modules: &[MappedModule],
        all_modules: &[MappedModule],
        pid: Option<Pid>,
    ) -> SelectedFunctions {
        let matched: Vec<AtomicBool> = self.include.iter().map(|_| AtomicBool::new(false)).collect();
        let is_limited = |module: &MappedModule| self.is_default() && is_c_runtime(module);
        let importers =
            all_modules.iter().filter(|module| self.is_default() && module.is_traceable() && !is_limited(module));
        let imported: FxHashSet<&str> = importers.flat_map(|module| module.elf.list_imports()).collect();
        let in_module = |module: &MappedModule| {
            let filter = Filter {
                module,
                include: self.include.iter().zip(&matched).filter(|(pattern, _)| pattern.applies_to(module)).collect(),
                exclude: self.exclude.iter().filter(|pattern| pattern.applies_to(module)).collect(),
                allowed_names: is_limited(module).then_some(&imported),
            };
            if !module.is_traceable() || (!self.is_default() && filter.include.is_empty()) {
                return Vec::new();
            }
            // Initialize the planner first, or each parallel job would scan the module.
            if filter.matches_unnamed() {
                module.elf.get_planner();
            }
            let functions = module.elf.functions();
            let indices =
                (0..functions.len() as u32).into_par_iter().with_min_len(FUNCTIONS_PER_JOB).map(FunctionIndex);
            let mut selected = indices.filter(|&index| filter.accepts(&functions.get(index))).collect();
            if let Some(pid) = pid.filter(|_| !module.is_copy) {
                ifuncs::retain_bound_implementations(
                    &mut selected,
                    |name| filter.accepts_name(name),
                    module,
                    all_modules,
                    pid,
                );
            }
            selected
        };
        let functions = modules.par_iter().map(in_module).collect();
        SelectedFunctions { functions, matched: matched.into_iter().map(AtomicBool::into_inner).collect() }
    }

    /// The `-f` patterns that matched nothing, each with similar names.
    pub fn list_unmatched(&self, selected: &SelectedFunctions, modules: &[MappedModule]) -> Vec<UnmatchedPattern> {
        let patterns = self.include.iter().zip(&selected.matched).filter(|(_, matched)| !**matched);
        patterns.map(|(pattern, _)| pattern.explain_no_match(modules)).collect()
    }
}

/// For the end of a run: a message for each pattern of `selections` that has never matched. Similar names are taken from
/// `modules`.
pub fn explain_unused_patterns(selections: &[&Selection], modules: &[MappedModule]) -> Vec<String> {
    let list_unused = |get_patterns: fn(&Selection) -> &[Pattern]| {
        let patterns = selections.iter().flat_map(|selection| get_patterns(selection));
        // Several selections may have a copy of one pattern.
        let mut seen: FxHashSet<&str> =
            patterns.clone().filter(|it| it.match_flag.is_set()).map(Pattern::text).collect();
        patterns.filter(|pattern| seen.insert(pattern.text())).collect::<Vec<_>>()
    };
    let included = list_unused(|selection| &selection.include).into_iter().map(|pattern| {
        let hint = match &suggestions::find_similar_names(pattern, modules)[..] {
            [] => "it may be inlined or stripped, or its program or library was never loaded".to_owned(),
            names => format!("did you mean `{}`?", names.join("`, `")),
        };
        format!("no function matched `{}` during the recording; {hint}", pattern.text())
    });
    let excluded = list_unused(|selection| &selection.exclude).into_iter().map(|pattern| {
        format!("-x `{}` matched none of the selected functions; `attach list` shows their names", pattern.text())
    });
    included.chain(excluded).collect()
}

impl Pattern {
    pub fn explain_no_match(&self, modules: &[MappedModule]) -> UnmatchedPattern {
        let traceable = modules.iter().filter(|module| module.is_traceable() && !module.is_copy);
        let matches_no_module = !traceable.clone().any(|module| self.applies_to(module));
        // The C library's debug information is large, and often installed.
        let searched = traceable.clone().filter(|module| self.applies_to(module) && !is_c_runtime(module));
        UnmatchedPattern {
            inlining_callers: searched.flat_map(|module| self.find_inlining_callers(module)).collect(),
            pattern: self.text().into(),
            similar_names: suggestions::find_similar_names(self, modules),
            other_modules: traceable.filter(|_| matches_no_module).map(|module| module.name.clone()).collect(),
        }
    }
}

/// The patterns that apply to one module. If `include` is empty, every function is included.
struct Filter<'a> {
    module: &'a MappedModule,
    include: Vec<(&'a Pattern, &'a AtomicBool)>,
    exclude: Vec<&'a Pattern>,
    allowed_names: Option<&'a FxHashSet<&'a str>>,
}

impl Filter<'_> {
    fn accepts(&self, function: &ElfFunction<'_>) -> bool {
        let names = FunctionNames::new(function, self.module);
        let is_function = || {
            !self.module.elf.is_fragment(function)
                && self.module.has_code_at(self.module.bias.to_target(function.address))
        };
        let is_imported = |allowed_names: &FxHashSet<&str>| {
            function.is_exported() && function.list_raw_names().any(|name| allowed_names.contains(name))
        };
        self.allowed_names.is_none_or(is_imported)
            && self.evaluate_patterns(|pattern| pattern.matches_names(&names), is_function)
    }

    fn matches_unnamed(&self) -> bool {
        self.allowed_names.is_none()
            && (self.include.is_empty() || self.include.iter().any(|(pattern, _)| pattern.matches_unnamed()))
    }

    fn accepts_name(&self, raw: &str) -> bool {
        self.allowed_names.is_none_or(|allowed_names| allowed_names.contains(raw))
            && self.evaluate_patterns(|pattern| pattern.matches_raw(raw), || true)
    }

    fn evaluate_patterns(&self, matches: impl Fn(&Pattern) -> bool, is_function: impl Fn() -> bool) -> bool {
        let mut is_included = self.include.is_empty() && is_function();
        for (pattern, matched) in &self.include {
            let was_matched = matched.load(Ordering::Relaxed);
            if !(is_included && was_matched) && matches(pattern) && is_function() {
                is_included = true;
                if !was_matched {
                    matched.store(true, Ordering::Relaxed);
                    pattern.match_flag.set();
                }
            }
        }
        let mut is_excluded = false;
        for pattern in self.exclude.iter().filter(|_| is_included) {
            if !(is_excluded && pattern.match_flag.is_set()) && matches(pattern) {
                is_excluded = true;
                pattern.match_flag.set();
            }
        }
        is_included && !is_excluded
    }
}

fn is_c_runtime(module: &MappedModule) -> bool {
    !module.is_executable && is_c_runtime_name(module.elf.soname().unwrap_or(&module.name))
}

/// `name` is a library's file name or soname.
pub fn is_c_runtime_name(name: &str) -> bool {
    name.split(['.', '-']).next().is_some_and(|stem| C_RUNTIME.contains(&stem))
}

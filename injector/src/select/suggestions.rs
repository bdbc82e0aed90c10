//! Names to suggest for a pattern that matches nothing.

use super::pattern::Pattern;
use crate::elf::names::{Demangled, may_demangle, strip_clone_suffix};
use crate::elf::{ElfFunction, FunctionIndex};
use crate::modules::MappedModule;
use rayon::prelude::*;

const MAX_SUGGESTIONS: usize = 5;
const MIN_SIMILARITY: f64 = 0.6;

pub(super) fn find_similar_names(pattern: &Pattern, modules: &[MappedModule]) -> Vec<String> {
    let input = pattern.get_literal_text().to_lowercase();
    let qualified = input.split(['(', '<']).find(|part| !part.is_empty()).unwrap_or_default();
    let last_word = qualified.rsplit([':', '.']).find(|word| !word.is_empty()).unwrap_or_default();
    let module_free_pattern = pattern.without_module();
    let mut scored: Vec<(f64, ElfFunction<'_>, &MappedModule)> = Vec::new();
    for module in modules.iter().filter(|module| module.is_traceable() && !module.is_copy) {
        let functions = module.elf.functions();
        let all = (0..functions.len() as u32).into_par_iter().map(|index| functions.get(FunctionIndex(index)));
        scored.par_extend(all.filter_map(|function| {
            let score = match &module_free_pattern {
                Some(relaxed) if !function.is_unnamed() && relaxed.matches(&function, module) => 2.0,
                _ => function.list_raw_names().map(|raw| compute_similarity(last_word, raw)).fold(0.0, f64::max),
            };
            (score >= MIN_SIMILARITY && !function.is_named_as_fragment()).then_some((score, function, module))
        }));
    }
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    // Only the best candidates are demangled, and ranked again by their qualified name.
    let mut best: Vec<(f64, String)> = Vec::new();
    for (score, function, module) in scored.into_iter().take(50 * MAX_SUGGESTIONS) {
        let by_similarity =
            |a: &&str, b: &&str| compute_similarity(last_word, a).total_cmp(&compute_similarity(last_word, b));
        let Some(raw) = function.list_raw_names().max_by(by_similarity).map(strip_clone_suffix) else { continue };
        let name = Demangled::parse(raw).and_then(|name| name.format_path()).unwrap_or(raw.into());
        let score = score + strsim::normalized_damerau_levenshtein(qualified, &name.to_lowercase()) / 4.0;
        best.push((score, if pattern.applies_to(module) { name } else { format!("{name}@{}", module.name) }));
    }
    best.sort_by(|a, b| b.0.total_cmp(&a.0));
    let mut names = Vec::new();
    for (_, name) in best {
        if names.len() < MAX_SUGGESTIONS && !names.contains(&name) {
            names.push(name);
        }
    }
    names
}

/// A score from 0 to 1. A mangled name has the score of its most similar identifier.
fn compute_similarity(input: &str, raw: &str) -> f64 {
    let score_word = |word: &str| {
        let shorter = input.len().min(word.len());
        let longer = input.len().max(word.len());
        let ratio = shorter as f64 / longer as f64;
        let contains_input =
            || word.as_bytes().windows(input.len()).any(|part| part.eq_ignore_ascii_case(input.as_bytes()));
        if input.len() >= 3 && contains_input() {
            MIN_SIMILARITY + (1.0 - MIN_SIMILARITY) * ratio
        } else if ratio >= MIN_SIMILARITY && shares_most_letters(input, word) {
            1.0 - strsim::osa_distance(input, &word.to_lowercase()) as f64 / longer as f64
        } else {
            0.0
        }
    };
    if may_demangle(raw) {
        parse_identifiers(raw).map(score_word).fold(0.0, f64::max)
    } else {
        score_word(strip_clone_suffix(raw))
    }
}

/// A fast filter that avoids computing the edit distance for most names.
fn shares_most_letters(a: &str, b: &str) -> bool {
    let letters = |word: &str| word.bytes().fold(0u32, |set, byte| set | 1 << (byte % 32));
    (letters(a) ^ letters(b)).count_ones() <= 4
}

/// C++, Rust and D all mangle an identifier as its length followed by its characters.
fn parse_identifiers(mut raw: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        raw = &raw[raw.find(|c: char| c.is_ascii_digit())?..];
        let (digits, rest) = raw.split_at(raw.find(|c: char| !c.is_ascii_digit())?);
        let (identifier, rest) = rest.split_at_checked(digits.parse().unwrap_or(0)).unwrap_or(("", rest));
        raw = rest;
        Some(identifier)
    })
}

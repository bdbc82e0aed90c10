use super::*;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

/// Lines of a mangled name, a tab and the expected result.
const EXAMPLES: &str = include_str!("examples.tsv");

fn list_examples() -> impl Iterator<Item = (&'static str, &'static str)> {
    EXAMPLES.lines().map(|line| line.split_once('\t').unwrap())
}

#[test]
fn examples_are_demangled() {
    for (mangled, expected) in list_examples() {
        assert_eq!(demangle(mangled), expected, "{mangled}");
    }
}

#[test]
fn clone_suffixes_are_distinguished_from_fragment_suffixes() {
    assert_eq!(strip_clone_suffix("parse.constprop.1.isra.0"), "parse");
    assert_eq!(strip_clone_suffix("main.parse"), "main.parse");
    assert!(is_fragment("parse.part.0.cold") && is_fragment("parse.cold.1") && is_fragment("parse.__part.2"));
    assert!(!is_fragment("parse.part.0") && !is_fragment("cold") && !is_fragment("_ZN12a..cold..Big3newE"));
}

#[test]
fn deep_cyclic_and_exponential_names_stay_mangled() {
    let doublings: String =
        (1..35).map(|index| format!("S_IS{0}_S{0}_E", char::from_digit(index - 1, 36).unwrap())).collect();
    for name in [
        format!("_Z1f{}i", "P".repeat(100_000)),
        format!("_Z1fIX{}Li1EEEvv", "ng".repeat(100_000)),
        format!("_Z1f1AIiE{}", doublings.to_uppercase()),
        format!("_D1f{}i", "P".repeat(100_000)),
        "_D1fPQb".to_owned(),
    ] {
        assert!(demangle(&name) == name, "{name:.40}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 20_000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn spliced_names_never_panic(indices in any::<[prop::sample::Index; 4]>(), filler in "[A-Za-z0-9_é<>(]{0,2}") {
        let names: Vec<&str> = list_examples().map(|(mangled, _)| mangled).collect();
        let (head, tail) = (indices[0].get(&names), indices[1].get(&names));
        let name = format!("{}{filler}{}", &head[..indices[2].index(head.len())], &tail[indices[3].index(tail.len())..]);
        let demangled = demangle(&name);
        DemangledForms::from_mangled(&name);
        DemangledForms::from_demangled(&demangled);
        prop_assert!(may_demangle(&name) || demangled == name);
    }
}

//! Finds the patterns that matched functions or markers of which nothing was recorded.

use crate::patterns::find_matching_functions;
use crate::trace::{FrameKind, FunctionId, Probe, Profile, Scope, Summary, TimeBasis};
use attach_injector::protocol::Options;
use attach_injector::select::{MarkerPattern, Pattern, Selection};
use indexmap::IndexMap;

pub struct RequestedPatterns {
    /// By their text, since several options may have the same.
    functions: IndexMap<String, Pattern>,
    markers: Vec<MarkerPattern>,
}

impl RequestedPatterns {
    pub fn new(options: &Options) -> Self {
        let patterns = options.list_selections().flat_map(Selection::get_patterns);
        let functions = patterns.map(|pattern| (pattern.text().to_owned(), pattern.clone())).collect();
        Self { functions, markers: options.markers.clone() }
    }

    /// The ptrace server reports the patterns that matched nothing at all.
    pub fn explain_silent(&self, summary: &Summary) -> Vec<String> {
        if self.functions.is_empty() && self.markers.is_empty() {
            return Vec::new();
        }
        let profile = summary.build_profile_for(Scope::All, TimeBasis::Wall);
        let functions = self.functions.values().filter_map(|pattern| explain_uncalled(pattern, &profile));
        functions.chain(self.markers.iter().filter_map(|pattern| explain_unfired(pattern, &profile))).collect()
    }
}

fn has_run(profile: &Profile, id: FunctionId) -> bool {
    profile.function(id).is_some_and(|row| row.stats.calls > 0 || row.stats.total_ns > 0)
}

fn explain_uncalled(pattern: &Pattern, profile: &Profile) -> Option<String> {
    let catalog = &profile.catalog;
    let mut ids = find_matching_functions(pattern, catalog);
    ids.retain(|&id| {
        catalog
            .function(id)
            .is_some_and(|it| it.kind == FrameKind::Native && !matches!(it.probe, Probe::Untraced | Probe::Skipped))
    });
    let matched = match ids.len() {
        _ if ids.iter().any(|&id| has_run(profile, id)) => return None,
        0 => return None,
        1 => "1 function".to_owned(),
        count => format!("{count} functions"),
    };
    Some(format!(
        "`{}` matched {matched}, but no call was recorded; `attach list -f` shows whether calls were inlined",
        pattern.text()
    ))
}

fn explain_unfired(pattern: &MarkerPattern, profile: &Profile) -> Option<String> {
    let catalog = &profile.catalog;
    let points = catalog.markers.iter().filter(|(_, marker)| pattern.matches_full_name(&marker.name));
    let points = points.map(|(id, _)| profile.markers.iter().any(|(fired, count)| fired == id && *count > 0));
    let regions = catalog
        .functions
        .iter()
        .filter(|(_, it)| it.kind == FrameKind::Region && pattern.matches_full_name(&it.raw_name));
    let has_fired = points.chain(regions.map(|(&id, _)| has_run(profile, id))).reduce(|any, more| any || more)?;
    (!has_fired).then(|| format!("the marker `{}` never fired during the recording", pattern.text))
}

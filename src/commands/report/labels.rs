//! The names and values that all formats of a report share.

use crate::trace::{Catalog, FrameKind, FunctionId};
use attach_injector::select::is_c_runtime_name;

const MAX_SHOWN_ALIASES: usize = 2;

/// `value`, which comes from samples, or `None` if the recording had no sampler.
pub(super) fn if_sampled(catalog: &Catalog, value: u64) -> Option<u64> {
    catalog.sampling.sampler.map(|_| value)
}

pub(super) fn get_kind_name(catalog: &Catalog, function: FunctionId) -> &'static str {
    match catalog.function(function).map_or(FrameKind::Unknown, |function| function.kind) {
        FrameKind::Native => "native",
        FrameKind::Inlined => "inlined",
        FrameKind::Region => "region",
        FrameKind::Kernel => "kernel",
        FrameKind::Overhead => "overhead",
        FrameKind::Unknown => "unknown",
    }
}

/// The other functions whose calls a row includes, as after identical code folding. The aliases in the C runtime, such as
/// `open64`, are only variants of one name.
pub(super) fn format_shared_names(catalog: &Catalog, id: FunctionId) -> Option<String> {
    let module = catalog.module_name(id);
    let others = &catalog.function(id).filter(|_| !is_c_runtime_name(module) && module != "[vdso]")?.aliases;
    let (shown, omitted) = others.split_at(others.len().min(MAX_SHOWN_ALIASES));
    let more = if omitted.is_empty() { String::new() } else { format!(" and {} more", omitted.len()) };
    (!shown.is_empty()).then(|| format!("  (also named {}{more})", shown.join(", ")))
}

/// Format 1 traces have no samples, and their reports do not mark the inlined frames of stacks.
pub(super) fn format_function_name(catalog: &Catalog, id: FunctionId) -> String {
    let is_inlined = catalog.function(id).is_some_and(|function| function.kind == FrameKind::Inlined);
    let mark = if is_inlined && catalog.sampling.sampler.is_some() { " (inlined)" } else { "" };
    format!("{}{mark}", catalog.function_name(id))
}

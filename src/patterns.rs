//! Applies function patterns to the functions of a trace.

use crate::trace::{Catalog, FunctionId};
use attach_injector::select::Pattern;

pub fn matches_function(pattern: &Pattern, catalog: &Catalog, id: FunctionId) -> bool {
    catalog.function(id).is_some_and(|function| {
        let module = catalog.modules.get(&function.module);
        let module_names = module.map_or([""; 2], |module| [&module.name, &module.path]);
        pattern.matches_recorded(
            &function.raw_name,
            [&function.name].into_iter().chain(&function.aliases),
            &module_names,
        )
    })
}

pub fn find_matching_functions(pattern: &Pattern, catalog: &Catalog) -> Vec<FunctionId> {
    catalog.functions.keys().copied().filter(|&id| matches_function(pattern, catalog, id)).collect()
}

//! Source locations and text, looked up only for what is on screen.

use super::{escape, escape_line};
use crate::binaries::LineResolver;
use crate::cpu_time::get_lines;
use crate::trace::{Catalog, FunctionId, Profile, Site, SourceLine};
use attach_tui::model::{SourceExcerpt, SourceRow};
use rustc_hash::FxHashMap;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

const EXCERPT_LINE_COUNT: u32 = 10;
/// A trace can name any path, including an endless file.
const MAX_SOURCE_BYTES: u64 = 16 << 20;

#[derive(Default)]
pub struct SourceCache {
    lines: LineResolver,
    definitions: FxHashMap<FunctionId, Option<SourceLine>>,
    /// The path and the lines of the file that was read last.
    file: (String, Vec<Vec<u8>>),
}

impl SourceCache {
    /// The sampled lines of function `id` with the context of the hottest, or else its first lines.
    pub fn get_excerpt(&mut self, profile: &Profile, id: FunctionId) -> Option<SourceExcerpt> {
        let catalog = &profile.catalog;
        let definition = catalog.function(id)?.source.clone().or_else(|| {
            self.definitions.entry(id).or_insert_with(|| self.lines.find_definition(catalog, id)).clone()
        })?;
        if self.file.0 != definition.file {
            self.file = (definition.file.clone(), read_lines(&definition.file));
        }
        let mut cpu_ns: BTreeMap<_, _> = get_lines(profile, id).map(|stats| (stats.line, stats.cpu_total_ns)).collect();
        let hottest_line = cpu_ns.iter().max_by_key(|&(_, ns)| ns).map(|(&line, _)| line);
        let first_line = hottest_line.map_or(definition.line, |line| line.saturating_sub(EXCERPT_LINE_COUNT / 2));
        let get_text = |line: u32| self.file.1.get((line as usize).checked_sub(1)?);
        for line in (first_line..first_line.saturating_add(EXCERPT_LINE_COUNT)).filter(|&line| get_text(line).is_some())
        {
            cpu_ns.entry(line).or_default();
        }
        let total_cpu_ns = profile.cpu_ns.max(1);
        let rows = cpu_ns.into_iter().map(|(line, ns)| SourceRow {
            line,
            text: get_text(line).map(|bytes| escape_line(String::from_utf8_lossy(bytes).trim_end())),
            cpu_share: ns as f64 / total_cpu_ns as f64,
        });
        Some(SourceExcerpt { file: escape(&definition.file), line: definition.line, rows: rows.collect() })
    }

    /// `file.c:12`, or without debug information the return address as an offset into the caller.
    pub fn format_site(&mut self, catalog: &Catalog, site: &Site, caller: FunctionId) -> String {
        let call = site.return_address.saturating_sub(1);
        if let Some(location) = site.source.clone().or_else(|| self.lines.find_line(catalog, site.module?, call)) {
            return format!("{}:{}", location.file.rsplit('/').next().unwrap_or_default(), location.line);
        }
        let module = site.module.and_then(|module| catalog.modules.get(&module));
        let caller = catalog.function(caller).filter(|caller| Some(caller.module) == site.module);
        match (caller.filter(|caller| call.wrapping_sub(caller.link_address) < caller.size), module) {
            (Some(caller), _) => format!("+{:#x}", site.return_address - caller.link_address),
            (_, Some(module)) => format!("{}+{:#x}", module.name, site.return_address.wrapping_sub(module.link_base)),
            _ => format!("{:#x}", site.return_address),
        }
    }
}

fn read_lines(path: &str) -> Vec<Vec<u8>> {
    let Some(Ok(file)) = Path::new(path).is_file().then(|| File::open(path)) else { return Vec::new() };
    BufReader::new(file.take(MAX_SOURCE_BYTES)).split(b'\n').map_while(Result::ok).collect()
}

//! The counters of a report, and the metrics derived from them.

use super::Row;
use crate::output::{Align, Table, format_count, format_duration};
use crate::trace::{Catalog, Stats};
use serde::Serialize;

#[derive(Debug, Default, PartialEq, Serialize)]
pub(super) struct DerivedMetrics {
    #[serde(skip_serializing_if = "Option::is_none")]
    instructions_per_cycle: Option<f64>,
    /// The CPU's frequency relative to its reference clock.
    #[serde(skip_serializing_if = "Option::is_none")]
    frequency_ratio: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    on_cpu_ns: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    off_cpu_ns: Option<u64>,
}

impl DerivedMetrics {
    pub fn compute(names: &[String], stats: &Stats) -> Self {
        let totals = || names.iter().zip(&stats.counters).map(|(name, sums)| (name, sums.total));
        let total = |requested: &str| totals().find(|(name, _)| *name == requested).map(|(_, total)| total);
        // Only events with the same privilege modifiers are comparable.
        let ratio = |numerator: &str, denominator: &str| {
            totals().find_map(|(name, dividend)| {
                let divisor =
                    total(&format!("{denominator}{}", name.strip_prefix(numerator)?)).filter(|&total| total > 0)?;
                Some(dividend as f64 / divisor as f64)
            })
        };
        let on_cpu_ns = total("task-clock").or(total("cpu-clock")).map(|ns| ns.min(stats.total_ns));
        Self {
            instructions_per_cycle: ratio("instructions", "cycles"),
            frequency_ratio: ratio("cycles", "ref-cycles"),
            on_cpu_ns,
            off_cpu_ns: on_cpu_ns.map(|ns| stats.counter_ns.saturating_sub(ns)),
        }
    }

    fn format_cells(&self) -> [(&'static str, Option<String>); 4] {
        [
            ("insn/cycle", self.instructions_per_cycle.map(|ratio| format!("{ratio:.2}"))),
            ("clock", self.frequency_ratio.map(|ratio| format!("{ratio:.2}x"))),
            ("on CPU", self.on_cpu_ns.map(format_duration)),
            ("off CPU", self.off_cpu_ns.map(format_duration)),
        ]
    }
}

/// `None` if no row has counters.
pub(super) fn build_table(catalog: &Catalog, rows: &[Row], indent: impl Fn(usize) -> String) -> Option<Table> {
    let has_counters =
        |row: &&Row| !row.stats.counters.is_empty() && row.stats.counters.len() == catalog.counters.len();
    let rows: Vec<_> = rows
        .iter()
        .filter(has_counters)
        .map(|row| (row, DerivedMetrics::compute(&catalog.counters, row.stats).format_cells()))
        .collect();
    let headings = rows.first()?.1.each_ref().map(|(heading, _)| *heading);
    let visible_columns: Vec<usize> =
        (0..headings.len()).filter(|&index| rows.iter().any(|(_, cells)| cells[index].1.is_some())).collect();
    let numbers = catalog
        .counters
        .iter()
        .flat_map(|name| [name.as_str(), "self"])
        .chain(visible_columns.iter().map(|&index| headings[index]));
    let mut table = Table::new(numbers.map(|heading| (heading, Align::Right)).chain([("function", Align::Left)]));
    for (row, derived) in &rows {
        let counters = catalog.counters.iter().zip(&row.stats.counters).flat_map(|(name, sums)| {
            [sums.total, sums.own]
                .map(|sum| if name.contains("-clock") { format_duration(sum) } else { format_count(sum) })
        });
        let derived = visible_columns.iter().map(|&index| derived[index].1.clone().unwrap_or_else(|| "-".to_owned()));
        table.add_row(counters.chain(derived).chain([indent(row.depth) + &catalog.function_name(row.function)]));
    }
    Some(table)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::trace::CounterStats;

    #[test]
    fn metrics_are_derived_from_totals() {
        let names = ["instructions", "cycles:k", "cycles", "ref-cycles", "task-clock"].map(String::from);
        let counters = [9000, 1, 3000, 2000, 700].map(|total| CounterStats { total, own: 0 }).into();
        let stats = Stats { total_ns: 5000, counter_ns: 1000, running_calls: 1, counters, ..Stats::default() };
        let instructions_per_cycle = Some(3.0);
        let frequency_ratio = Some(1.5);
        let expected =
            DerivedMetrics { instructions_per_cycle, frequency_ratio, on_cpu_ns: Some(700), off_cpu_ns: Some(300) };
        assert_eq!(DerivedMetrics::compute(&names, &stats), expected);
        assert_eq!(DerivedMetrics::compute(&names[..2], &stats), DerivedMetrics::default());
    }
}

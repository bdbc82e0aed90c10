//! The detail pane of the selected function.

use crate::canvas::{Canvas, PLAIN, line_at, take_bottom, take_left, take_right, take_top, title_area};
use crate::format::{
    format_compact_count, format_compact_duration, format_quantity, format_share, shorten_name, truncate_start,
};
use crate::model::{
    Detail, FunctionIndex, HistogramBar, HistoryPoint, LabelKind, ProbeStatus, RowStats, Snapshot, SourceExcerpt,
};
use ratatui::layout::Rect;
use ratatui::style::Style;

/// The seconds that the history covers.
const HISTORY_SECONDS: usize = 60;

pub(crate) fn draw(
    canvas: &mut Canvas,
    area: Rect,
    snapshot: &Snapshot,
    function: FunctionIndex,
    stats: &RowStats,
    detail: Option<&Detail>,
) {
    let theme = canvas.theme;
    let probe = snapshot.probe(function);
    let mut inside = canvas.draw_panel(area);
    let mut top = title_area(area);
    let probe_style = match probe {
        ProbeStatus::Timed => theme.success_style(),
        ProbeStatus::Unpatched | ProbeStatus::Counted => theme.warning_style(),
        ProbeStatus::Skipped => theme.error_style(),
        ProbeStatus::Off => theme.dim_style(),
    };
    let status = match snapshot.kind(function) {
        LabelKind::Function if probe == ProbeStatus::Off && stats.cpu_total_ns > 0 => Some("sampled"),
        LabelKind::Function => Some(probe.label()),
        LabelKind::Inlined => Some("inlined"),
        LabelKind::Synthetic => None,
    };
    if let Some(status) = status {
        canvas.draw_right(&mut top, &format!(" {status} "), probe_style);
        canvas.draw_right(
            &mut top,
            &format!(" {} ·", truncate_start(snapshot.module(function), 24)),
            theme.dim_style(),
        );
    }
    let name = shorten_name(snapshot.name(function), usize::from(top.width).saturating_sub(3));
    canvas.draw_title(&mut top, &name, theme.accent_style().bold());

    draw_stats(canvas, take_top(&mut inside, 1), stats, snapshot.span_ns, detail);
    let Some(detail) = detail else { return };
    let is_annotated = detail.source.iter().flat_map(|source| &source.rows).any(|row| row.cpu_share > 0.0);
    // The title already has the probe's state, so annotated source takes priority over the reason.
    if let Some(reason) = detail.reason.as_ref().filter(|_| !is_annotated || probe == ProbeStatus::Skipped) {
        canvas.draw_left(&mut take_bottom(&mut inside, 1), reason, theme.warning_style());
    }
    if let Some(source) = &detail.source {
        let mut bottom = title_area(line_at(area, usize::from(area.height).saturating_sub(1)));
        let position = if source.line > 0 { format!("{}:{}", source.file, source.line) } else { source.file.clone() };
        let position = truncate_start(&position, usize::from(bottom.width).saturating_sub(2));
        canvas.draw_right(&mut bottom, &format!(" {position} "), theme.dim_style());
        if is_annotated && detail.source_covers_other_paths {
            canvas.draw_right(&mut bottom, " shares of all paths ·", theme.dim_style());
        }
    }
    let source = detail.source.as_ref().filter(|source| !source.rows.is_empty());
    let is_wide = inside.width >= 110;
    // On a narrow terminal, annotated source replaces the history charts.
    let active = (is_wide || !is_annotated) && detail.history.iter().any(|point| point.calls_per_second > 0.0);
    let charts = u16::from(!detail.histogram.is_empty()) + 2 * u16::from(active);
    if let Some(source) = source.filter(|_| charts < 3 || is_wide) {
        let width = match charts {
            0 => inside.width,
            1 if is_annotated => inside.width / 3 * 2,
            _ => inside.width / 5 * 2,
        };
        draw_source(canvas, take_right(&mut inside, width), source, is_annotated);
    }
    let width = (inside.width + 3) / charts.max(1);
    let mut next_chart = || {
        let mut chart = take_left(&mut inside, width.min(HISTORY_SECONDS as u16 + 3));
        chart.width = chart.width.min(width.saturating_sub(3)).min(HISTORY_SECONDS as u16);
        chart
    };
    if !detail.histogram.is_empty() {
        draw_histogram(canvas, next_chart(), &detail.histogram);
    }
    if active {
        let rate = |rate| format!("{}/s", format_quantity(rate));
        draw_history(
            canvas,
            next_chart(),
            &detail.history,
            "rate",
            |point| point.calls_per_second,
            rate,
            theme.success_style(),
        );
        let mean = |mean| format_compact_duration(mean as u64);
        draw_history(
            canvas,
            next_chart(),
            &detail.history,
            "mean",
            |point| point.mean_ns as f64,
            mean,
            theme.warning_style(),
        );
    }
}

fn draw_stats(canvas: &mut Canvas, mut line: Rect, stats: &RowStats, span_ns: u64, detail: Option<&Detail>) {
    let mark = |estimated| if estimated { "~" } else { "" };
    let mut extra_stats = Vec::new();
    if stats.cpu_total_ns > 0 {
        extra_stats.push(("CPU", format_compact_duration(stats.cpu_total_ns)));
    }
    if stats.calls > 0 || stats.cpu_total_ns == 0 {
        extra_stats.push(("calls", format!("{}{}", mark(stats.calls_estimated), format_compact_count(stats.calls))));
    }
    if stats.calls > 0 && span_ns > 0 {
        let rate = format_quantity(stats.calls as f64 * 1e9 / span_ns as f64);
        extra_stats.push(("rate", format!("{}{rate}/s", mark(stats.calls_estimated))));
    }
    if stats.timed {
        let times = [("mean", stats.mean_ns), ("p50", stats.p50_ns), ("p99", stats.p99_ns), ("max", stats.max_ns)];
        extra_stats.extend(
            times.map(|(label, ns)| (label, format!("{}{}", mark(stats.times_estimated), format_compact_duration(ns)))),
        );
    }
    extra_stats.extend(
        detail.iter().flat_map(|detail| &detail.extra_stats).map(|(label, value)| (label.as_str(), value.clone())),
    );
    extra_stats.extend(stats.running_ns.map(|age| ("running for", format_compact_duration(age))));
    for (label, value) in extra_stats {
        if label.len() + value.chars().count() < line.width.into() {
            canvas.draw_left(&mut line, &format!("{label} "), canvas.theme.dim_style());
            canvas.draw_left(&mut line, &value, PLAIN);
            take_left(&mut line, 2);
        }
    }
}

/// The duration axis is logarithmic and heights are square roots, so that rare slow calls are visible.
fn draw_histogram(canvas: &mut Canvas, mut area: Rect, buckets: &[HistogramBar]) {
    let (Some(first), Some(last)) = (buckets.first(), buckets.last()) else { return };
    let mut axis = take_bottom(&mut area, 1);
    let log = |ns: u64| (ns.max(1) as f64).ln();
    let scale = f64::from(area.width) / (log(last.high_ns.saturating_add(1)) - log(first.low_ns)).max(1e-9);
    let mut heights = vec![0.0; area.width.into()];
    for bucket in buckets {
        let position = |ns| (log(ns) - log(first.low_ns)) * scale;
        let left = position(bucket.low_ns).min(f64::from(area.width) - 0.01);
        let right = position(bucket.high_ns.saturating_add(1)).max(left + 0.01);
        for (column, height) in (0u16..).map(f64::from).zip(&mut heights) {
            *height += bucket.calls as f64 * (right.min(column + 1.0) - left.max(column)).max(0.0) / (right - left);
        }
    }
    heights.iter_mut().for_each(|height| *height = height.sqrt());
    canvas.draw_chart(area, &heights, canvas.theme.accent_style());
    canvas.draw_left(&mut axis, &format_compact_duration(first.low_ns), canvas.theme.dim_style());
    canvas.draw_right(&mut axis, &format_compact_duration(last.high_ns), canvas.theme.dim_style());
    if axis.width >= 9 {
        canvas.draw_placeholder(axis, &["latency"]);
    }
}

fn draw_history(
    canvas: &mut Canvas,
    mut area: Rect,
    history: &[HistoryPoint],
    label: &str,
    value: fn(&HistoryPoint) -> f64,
    format: fn(f64) -> String,
    style: Style,
) {
    let mut axis = take_bottom(&mut area, 1);
    let width = usize::from(area.width);
    let at_age = |age: usize| history.len().checked_sub(age + 1).map_or(0.0, |index| value(&history[index]));
    // A column that covers several seconds shows their maximum, so that spikes are visible.
    let column = |back: usize| {
        (back * HISTORY_SECONDS / width..(back + 1) * HISTORY_SECONDS / width).map(at_age).fold(0.0, f64::max)
    };
    let values: Vec<f64> = (0..width).rev().map(column).collect();
    canvas.draw_chart(area, &values, style);
    let peak = values.iter().copied().fold(0.0, f64::max);
    canvas.draw_right(&mut axis, &format!(" ≤{}", format(peak)), canvas.theme.dim_style());
    canvas.draw_left(&mut axis, label, PLAIN);
    if axis.width >= 7 {
        canvas.draw_left(&mut axis, ", 1 min", canvas.theme.dim_style());
    }
}

/// Draws the lines with the largest shares. Any remaining height goes to the lines nearest to the largest.
fn draw_source(canvas: &mut Canvas, area: Rect, source: &SourceExcerpt, is_annotated: bool) {
    let theme = canvas.theme;
    let mut rows: Vec<_> = source.rows.iter().collect();
    if is_annotated {
        rows.sort_by(|a, b| b.cpu_share.total_cmp(&a.cpu_share));
        let hottest_line = rows[0].line;
        let sampled_count = rows.partition_point(|row| row.cpu_share > 0.0);
        rows[sampled_count..].sort_by_key(|row| row.line.abs_diff(hottest_line));
    }
    rows.truncate(area.height.into());
    rows.sort_by_key(|row| row.line);
    let texts = rows.iter().filter_map(|row| row.text.as_deref()).filter(|text| !text.is_empty());
    let indent = texts.map(|text| text.len() - text.trim_start_matches(' ').len()).min().unwrap_or(0);
    let file_name = source.file.rsplit('/').next().unwrap_or_default();
    for (offset, row) in rows.into_iter().enumerate() {
        let mut line = line_at(area, offset);
        if is_annotated {
            let share = if row.cpu_share > 0.0 { format_share(row.cpu_share) } else { String::new() };
            canvas.draw_right(&mut take_left(&mut line, 6), &share, theme.heat_style(row.cpu_share));
        }
        match &row.text {
            Some(text) => {
                canvas.draw_left(&mut line, &format!("{:>6} ", row.line), theme.dim_style());
                canvas.draw_left(&mut line, text.get(indent..).unwrap_or_default(), PLAIN);
            }
            None => canvas.draw_left(&mut line, &format!("  {file_name}:{}", row.line), theme.dim_style()),
        }
    }
}

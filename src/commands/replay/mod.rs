//! `attach replay`: the calls of a trace in order.

mod lines;
mod repeats;

use super::filter::Filter;
use crate::files::open_trace;
use crate::output::{self, escape_for_terminal, format_count, format_duration};
use crate::print_message;
use crate::trace::{Catalog, EntryFlags, Outcome, ThreadId};
use anyhow::Result;
use lines::{Content, End, Line, LineReader};
use repeats::IterationItem;
use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::fmt::Write as _;
use std::io::{self, Write};
use std::path::PathBuf;

/// Deeper calls are indented no further, and show their depth as a number.
const MAX_INDENT_DEPTH: u32 = 40;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A trace that `attach --dump` wrote
    file: PathBuf,
    /// Show every call, also those that repeat those before
    #[arg(long)]
    no_fold: bool,
    #[command(flatten)]
    filter: Filter,
}

pub fn run(args: Args) -> Result<()> {
    let trace = open_trace(&args.file)?;
    let selection = args.filter.select(trace.catalog())?;
    let mut out = output::stdout();
    let mut printer = Printer { catalog: trace.catalog(), text: String::new(), lines: 0 };

    // A thread's stream is decoded only from its first event to its last, which bounds memory with many short-lived
    // threads.
    let streams = trace.open_streams(&selection);
    let mut queue: BinaryHeap<_> =
        streams.iter().enumerate().map(|(index, stream)| Reverse((stream.position_ns(), index))).collect();
    let mut threads: Vec<_> =
        streams.into_iter().map(|stream| Some((LineReader::new(stream, !args.no_fold), None::<Line>))).collect();
    while let Some(Reverse((_, index))) = queue.pop() {
        let Some((lines, next_line)) = &mut threads[index] else { continue };
        if let Some(line) = next_line {
            printer.print(&mut out, lines.stream.thread(), line)?;
        }
        if lines.should_flush() {
            out.flush()?;
        }
        *next_line = lines.next_line()?;
        match next_line {
            Some(line) => queue.push(Reverse((line.ns, index))),
            None => threads[index] = None,
        }
    }
    out.flush()?;

    if printer.lines == 0 && trace.has_events() {
        print_message!("no stored call passes the filters");
    } else if printer.lines == 0 {
        print_message!("the trace holds no single calls; `attach report` shows its statistics");
    }
    if !trace.is_whole() {
        print_message!("the trace was cut short; it is read up to its last whole chunk");
    }
    if trace.damaged_chunks() > 0 {
        print_message!("damaged chunks were skipped: {}", trace.damaged_chunks());
    }
    Ok(())
}

struct Printer<'a> {
    catalog: &'a Catalog,
    text: String,
    lines: u64,
}

impl Printer<'_> {
    fn print(&mut self, out: &mut impl Write, thread: ThreadId, line: &Line) -> io::Result<()> {
        if self.lines == 0 {
            writeln!(out, "{:>14}  {:>8}  {:>7}  call", "time (s)", "duration", "thread")?;
        }
        self.lines += 1;
        self.text.clear();
        let ns = self.describe(&line.content).map_err(io::Error::other)?;
        let seconds = line.ns / 1_000_000_000;
        let fraction = line.ns % 1_000_000_000;
        let tid = self.catalog.threads.get(&thread).map_or(0, |thread| thread.tid);
        let elapsed = ns.map(format_duration).unwrap_or_default();
        let indent = 2 * line.depth.min(MAX_INDENT_DEPTH) as usize;
        write!(out, "{seconds:>4}.{fraction:09}  {elapsed:>8}  {tid:>7}  {:indent$}", "")?;
        if line.depth > MAX_INDENT_DEPTH {
            write!(out, "[{}] ", line.depth + 1)?;
        }
        writeln!(out, "{}", escape_for_terminal(&self.text))
    }

    /// Writes the line's text, and returns its duration.
    fn describe(&mut self, content: &Content) -> Result<Option<u64>, std::fmt::Error> {
        let catalog = self.catalog;
        let end = match content {
            Content::Call { function, flags, arguments, end } => {
                self.text += &catalog.call_text(*function, arguments);
                self.text += if end.is_some() { "" } else { " {" };
                if let Some(end) = end {
                    self.write_results(end)?;
                }
                let marks = [
                    (EntryFlags::INITIAL, "already running"),
                    (EntryFlags::RESUMED, "resumed"),
                    (EntryFlags::SIGNAL, "signal handler"),
                    (EntryFlags::TAIL, "tail call"),
                ];
                for (_, mark) in marks.into_iter().filter(|&(flag, _)| flags.has(flag)) {
                    write!(self.text, " [{mark}]")?;
                }
                end.as_ref()
            }
            Content::End { function, end } => {
                write!(self.text, "}} {}", catalog.function_name(*function))?;
                self.write_results(end)?;
                Some(end)
            }
            Content::Repeats(run) => {
                let name = |item| match item {
                    IterationItem::Call(function) => catalog.function_name(function),
                    IterationItem::Iterations(iterations) => format!("[{} more]", format_count(iterations)).into(),
                };
                let names: Vec<_> = run.items().map(name).collect();
                let iterations = format_count(run.iterations);
                match &names[..] {
                    [name] => write!(self.text, "… {iterations} more {name} like it")?,
                    _ if run.iterations == 1 => write!(self.text, "… 1 more round of {}", names.join(", "))?,
                    _ => write!(self.text, "… {iterations} more rounds of {}", names.join(", "))?,
                }
                if run.iterations > 1 {
                    write!(self.text, ", the longest {}", format_duration(run.max_ns))?;
                }
                return Ok(Some(run.total_ns));
            }
            Content::Marker { marker, values } => {
                write!(self.text, "◆ {}({})", catalog.marker_name(*marker), values.join(", "))?;
                None
            }
            Content::Gap => {
                self.text += "[gap: events are missing here]";
                None
            }
        };
        self.text += end.map_or("", |end| match end.outcome {
            Outcome::Returned => "",
            Outcome::Unwound => " [unwound]",
            Outcome::Suspended => " [suspended]",
            Outcome::Unseen => " [end not seen]",
            Outcome::Unfinished => " [still running]",
        });
        Ok(end.map(|end| end.ns))
    }

    fn write_results(&mut self, end: &End) -> std::fmt::Result {
        if !end.results.is_empty() {
            write!(self.text, " = {}", end.results.join(", "))?;
        }
        self.catalog
            .counters
            .iter()
            .zip(&end.counters)
            .try_for_each(|(name, delta)| write!(self.text, " [{name} {delta}]"))
    }
}

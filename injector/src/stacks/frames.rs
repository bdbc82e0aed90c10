//! Deduplicates stacks, and symbolizes their frames.

use super::RawThreadState;
use crate::address::{LinkAddr, TargetAddr};
use crate::dwarf::SourceFrame;
use crate::modules::MappedModule;
use crate::unwind::{FoundBy, UnwoundFrame, WalkEnd};
use rayon::prelude::*;
use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FrameDetail {
    /// Symbols only.
    Names,
    /// Also inlined calls, files and lines, where there is debug information.
    Lines,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stack {
    /// The innermost first.
    pub frames: Vec<StackFrame>,
    /// Why unwinding ended. `None` if the thread's stack could not be read at all.
    pub end: Option<WalkEnd>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StackFrame {
    /// The program counter of the innermost or an interrupted frame, and otherwise a return address.
    pub address: TargetAddr,
    /// `None` for generated code.
    pub module: Option<String>,
    pub link_address: Option<LinkAddr>,
    /// Demangled. Where there is no name, `MODULE+0xOFFSET` or a description in brackets.
    pub function: String,
    /// This call is inlined into the function of the next frame.
    pub inlined: bool,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub found_by: FoundBy,
}

/// The identity of a frame, for comparing the stacks of different threads.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct FrameKey {
    pc: TargetAddr,
    instruction: TargetAddr,
    module: Option<usize>,
    is_signal_trampoline: bool,
    found_by: FoundBy,
}

impl From<&UnwoundFrame> for FrameKey {
    fn from(frame: &UnwoundFrame) -> Self {
        let &UnwoundFrame { pc, module, is_signal_trampoline, found_by, .. } = frame;
        Self { pc, instruction: frame.instruction(), module, is_signal_trampoline, found_by }
    }
}

/// The distinct stacks, and for each thread the index of its stack.
pub(super) fn deduplicate_stacks(
    samples: &[RawThreadState],
    modules: &[MappedModule],
    detail: FrameDetail,
) -> (Vec<Stack>, Vec<usize>) {
    let mut distinct = Vec::new();
    let mut indices = FxHashMap::default();
    let index_of = |sample: &RawThreadState| {
        // Return stubs are not part of the program's stack.
        let is_shown = |frame: &&UnwoundFrame| {
            frame.found_by == FoundBy::Registers || !frame.module.is_some_and(|module| modules[module].is_agent)
        };
        let keys: Vec<FrameKey> = sample.frames().iter().filter(is_shown).map(FrameKey::from).collect();
        *indices.entry((keys, sample.walk.as_ref().map(|walk| walk.end))).or_insert_with_key(|key| {
            distinct.push(key.clone());
            distinct.len() - 1
        })
    };
    let stack_of_thread = samples.iter().map(index_of).collect();
    let named = symbolize_keys(distinct.iter().flat_map(|(keys, _)| keys), modules, detail);
    let stack = |(keys, end): &(Vec<FrameKey>, _)| Stack {
        frames: keys.iter().flat_map(|key| &named[key]).cloned().collect(),
        end: *end,
    };
    (distinct.iter().map(stack).collect(), stack_of_thread)
}

/// Loading symbols and debug information dominates the time, so modules are processed in parallel.
fn symbolize_keys<'a>(
    keys: impl Iterator<Item = &'a FrameKey>,
    modules: &[MappedModule],
    detail: FrameDetail,
) -> FxHashMap<FrameKey, Vec<StackFrame>> {
    let mut by_module: FxHashMap<_, FxHashSet<FrameKey>> = FxHashMap::default();
    for key in keys {
        _ = by_module.entry(key.module).or_default().insert(*key);
    }
    let symbolize_module = |(index, keys): (Option<usize>, FxHashSet<FrameKey>)| {
        let module = index.map(|index| &modules[index]);
        let (sources, functions): (Vec<_>, Vec<_>) = rayon::join(
            || {
                keys.iter()
                    .map(|key| find_source_frames(key, module.filter(|_| detail == FrameDetail::Lines)))
                    .collect()
            },
            || keys.iter().map(|key| format_function_name(key, module)).collect(),
        );
        let named = keys.into_iter().zip(functions.into_iter().zip(sources));
        named.map(move |(key, (function, sources))| (key, build_frames(&key, module, function, sources)))
    };
    by_module.into_par_iter().flat_map_iter(symbolize_module).collect()
}

fn find_source_frames(key: &FrameKey, module: Option<&MappedModule>) -> Vec<SourceFrame> {
    let module = module.filter(|_| !key.is_signal_trampoline);
    module
        .map(|module| module.elf.debug_info.find_source_frames(module.bias.to_link(key.instruction)))
        .unwrap_or_default()
}

fn format_function_name(key: &FrameKey, module: Option<&MappedModule>) -> String {
    match module {
        _ if key.is_signal_trampoline => "[signal handler called]".into(),
        None => "[generated code]".into(),
        Some(module) if module.is_agent => "[attach's probe]".into(),
        Some(module) => {
            let address = module.bias.to_link(key.instruction);
            // A symbol may span several FDEs, as `clone` does, of which only the first has its name.
            match module.elf.find_function(address) {
                Some(function) if !function.is_unnamed() => function.get_display_name(&module.name),
                unnamed => module.elf.find_symbol_containing(address).map_or_else(
                    || module.elf.functions().format_offset(unnamed.map_or(address, |it| it.address), &module.name),
                    |(name, _)| name,
                ),
            }
        }
    }
}

/// The symbol names the physical frame, as in traces. Debug information names the frames inlined into it.
fn build_frames(
    key: &FrameKey,
    module: Option<&MappedModule>,
    function: String,
    mut sources: Vec<SourceFrame>,
) -> Vec<StackFrame> {
    let physical = SourceFrame { function: Some(function), ..sources.pop().unwrap_or_default() };
    let frame = |(source, inlined): (SourceFrame, bool)| StackFrame {
        address: key.pc,
        module: module.map(|module| module.name.clone()),
        link_address: module.map(|module| module.bias.to_link(key.pc)),
        function: source.function.unwrap_or_else(|| "[unnamed]".into()),
        inlined,
        file: source.file,
        line: source.line,
        found_by: key.found_by,
    };
    sources.into_iter().map(|source| (source, true)).chain([(physical, false)]).map(frame).collect()
}

//! The checks that precede an attach. Every foreseeable error is reported before the process is modified.

use super::context::Context;
use super::error::ServerError;
use super::lock::ProcessLock;
use super::restore;
use crate::arguments;
use crate::elf::Marker;
use crate::inject::{CRuntime, InjectError, Sandbox, Target};
use crate::modules::{self, MappedModule};
use crate::process::memory::Memory;
use crate::process::status::Status;
use crate::process::{self, Pid, access};
use crate::protocol::RuleKind;
use crate::select::SelectedFunctions;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// How long a process may take to load its program while other processes wait for the server.
const LOAD_TIMEOUT: Duration = Duration::from_secs(1);

/// A process that has passed the access checks, and is not modified yet.
pub struct Candidate {
    pub pid: Pid,
    pub modules: Arc<[MappedModule]>,
    pub selected: SelectedFunctions,
    pub memory: Arc<Memory>,
    pub lock: ProcessLock,
}

impl Candidate {
    pub fn examine(pid: Pid, context: &mut Context) -> Result<Self, ServerError> {
        let lock = ProcessLock::take(pid)?;
        context.shared_limits.add_process(pid)?;
        let to_server_error = |error: InjectError| ServerError::from_inject_error(pid, error);
        let deadline = Instant::now() + LOAD_TIMEOUT;
        let (memory, modules) = loop {
            let memory = access::check_access(pid)?;
            process::selinux::check_policy(pid).map_err(access::AttachError::from)?;
            match modules::list_loaded_modules(pid, &memory, &mut context.files) {
                Ok(Some(modules)) => break (memory, modules),
                Ok(None) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(1)),
                Ok(None) => return Err(ServerError::StillLoading(pid)),
                Err(error) => return Err(to_server_error(error.into())),
            }
        };
        let runtime = CRuntime::find(&modules).ok_or(ServerError::NoRuntime(pid))?;
        let namespace_pid = Status::read(pid).map_err(|error| to_server_error(error.into()))?.get_namespace_id();
        restore::check_not_traced(Target { pid, memory: &memory, modules: &modules }, namespace_pid)?;
        Sandbox::inspect(pid).map_err(to_server_error)?;
        // The hooks need the C library analyzed in any case.
        let (selected, _) = rayon::join(
            || context.options.selection.select_functions(&modules, Some(pid)),
            || runtime.library.elf.get_planner(),
        );
        Ok(Self { pid, modules: modules.into(), selected, memory: Arc::new(memory), lock })
    }
}

/// A pattern must match in some process, unless it may be meant for a child.
pub fn check_patterns(candidates: &[Candidate], context: &Context) -> Result<(), ServerError> {
    let options = &context.options;
    let Some(first) = candidates.first().filter(|_| !options.pending && options.follow.is_none()) else {
        return Ok(());
    };
    let matches_in_any = |pattern: usize| candidates.iter().any(|candidate| candidate.selected.matched[pattern]);
    let anywhere = SelectedFunctions {
        functions: Vec::new(),
        matched: (0..first.selected.matched.len()).map(matches_in_any).collect(),
    };
    let unmatched = options.selection.list_unmatched(&anywhere, &first.modules);
    if unmatched.is_empty() {
        check_markers(candidates, context)?;
        check_rules(candidates, context)
    } else {
        Err(ServerError::Unmatched(unmatched))
    }
}

fn check_markers(candidates: &[Candidate], context: &Context) -> Result<(), ServerError> {
    let patterns = &context.options.markers;
    let modules = candidates.iter().flat_map(|candidate| candidate.modules.iter());
    let searched = modules.filter(|module| !patterns.is_empty() && module.is_traceable());
    let markers: Vec<Marker> = searched.flat_map(|module| module.elf.list_markers()).collect();
    match patterns.iter().find(|pattern| !markers.iter().any(|marker| pattern.matches(marker))) {
        Some(unmatched) => Err(ServerError::NoSuchMarker(unmatched.explain_no_match(&markers))),
        None => Ok(()),
    }
}

/// Finds the errors in the rules that depend on the process's files.
fn check_rules(candidates: &[Candidate], context: &Context) -> Result<(), ServerError> {
    for rule in &context.options.rules {
        let selections: Vec<_> = candidates
            .iter()
            .map(|candidate| (candidate, rule.selection.select_functions(&candidate.modules, Some(candidate.pid))))
            .collect();
        if let Some((first, selected)) =
            selections.first().filter(|_| !selections.iter().any(|(_, selected)| selected.matched.contains(&true)))
        {
            return Err(ServerError::Unmatched(rule.selection.list_unmatched(selected, &first.modules)));
        }
        if matches!(rule.kind, RuleKind::Arguments(_)) {
            selections.iter().try_for_each(|(candidate, selected)| check_not_go(&candidate.modules, selected))?;
        }
        let RuleKind::Arguments(arguments::CaptureRequest { condition: Some(condition), pattern, .. }) = &rule.kind
        else {
            continue;
        };
        let modules =
            selections.iter().flat_map(|(candidate, selected)| candidate.modules.iter().zip(&selected.functions));
        let signatures = modules
            .flat_map(|(module, indices)| indices.iter().filter_map(|&index| rule.kind.get_signature(module, index)));
        let captures = signatures.flat_map(|signature| signature.arguments);
        let (tested, others): (Vec<_>, Vec<_>) = captures.partition(|capture| capture.name == condition.argument);
        let pattern = pattern.clone();
        if tested.is_empty() {
            let names = others.into_iter().map(|capture| capture.name).take(12).collect();
            return Err(ServerError::NoSuchArgument { pattern, name: condition.argument.clone(), names });
        }
        let problems: Option<Vec<String>> =
            tested.iter().map(|capture| condition.explain_type_mismatch(&capture.shape)).collect();
        if let Some(problem) = problems.into_iter().flatten().next() {
            return Err(ServerError::BadCondition { pattern, problem });
        }
    }
    Ok(())
}

/// The arguments of Go functions cannot be captured.
fn check_not_go(modules: &[MappedModule], selected: &SelectedFunctions) -> Result<(), ServerError> {
    let first_in_go = modules.iter().zip(&selected.functions).find_map(|(module, indices)| {
        let mut functions = indices.iter().map(|&index| module.elf.functions().get(index));
        Some(functions.find(|function| module.elf.is_go(function.address))?.get_display_name(&module.name))
    });
    first_in_go.map_or(Ok(()), |name| Err(ServerError::GoArguments(name)))
}

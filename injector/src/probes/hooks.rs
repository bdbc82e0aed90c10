//! The functions that are patched whether or not they are traced, because the agent must intercept their calls.

use super::{PlannedProbe, ProbeRequest};
use crate::address::LinkAddr;
use crate::arch::trampoline::TrampolineSpec;
use crate::arch::{self, ExecHookPlan, GoFunctionBody, PlanOptions};
use crate::binary::Binary;
use crate::elf::FunctionIndex;
use crate::inject::CRuntime;
use crate::modules::MappedModule;
use crate::runtimes::sanitizers;
use attach_agent::abi::private::Hook;

const C_LIBRARY_HOOKS: &[(&str, Hook)] = &[
    ("vfork", Hook::Clone),
    ("syscall", Hook::SystemCall),
    ("prctl", Hook::Prctl),
    ("sigaction", Hook::Sigaction),
    ("_exit", Hook::Exit),
];
const LONG_JUMP_HOOKS: &[(&str, Hook)] = &[("siglongjmp", Hook::LongJump), ("__longjmp_chk", Hook::LongJump)];

fn find_function_by_name(elf: &Binary, name: &str) -> Option<FunctionIndex> {
    elf.find_function(elf.find_symbol(name)?.address).map(|function| function.index)
}

/// The hooks that `module` needs, at most one for each function.
pub fn list_hooks(
    module: &MappedModule,
    runtime: CRuntime,
    has_traced_functions: bool,
    follows_children: bool,
    has_pointer_guard: bool,
) -> Vec<(FunctionIndex, Hook)> {
    let elf = &module.elf;
    let mut names: Vec<(&str, Hook)> = Vec::new();
    let is_library = runtime.includes(module);
    if is_library {
        names.extend(C_LIBRARY_HOOKS);
        names.extend(follows_children.then_some(("execve", Hook::Exec)));
    }
    if runtime.is_glibc && module.range == runtime.library.range {
        names.push(("clone", Hook::CloneWithFlags));
        names.push(("setcontext", Hook::SetContext));
    }
    if has_pointer_guard && module.range == runtime.library.range {
        names.extend(if runtime.is_glibc { LONG_JUMP_HOOKS } else { &[("longjmp", Hook::LongJump)] });
    }
    if runtime.loader.is_some_and(|loader| loader.range == module.range) {
        names.push(("_dl_debug_state", Hook::LibrariesChanged));
    }
    if (has_traced_functions || module.name.starts_with("libgcc_s")) && crate::arch::has_libgcc_unwinder(elf) {
        names.push(("_Unwind_SetIP", Hook::Landing));
    }
    names.extend(elf.find_v8_copy_hooks().into_iter().flatten().map(|name| (name, Hook::CopiesChanged)));
    let mut hooks: Vec<_> =
        names.into_iter().filter_map(|(name, hook)| Some((find_function_by_name(elf, name)?, hook))).collect();
    let checks_leaks = sanitizers::has_leak_checker(elf);
    if is_library || has_traced_functions || checks_leaks {
        let hook = if checks_leaks { Hook::LeakCheck } else { Hook::Clone };
        hooks.extend(elf.get_planner().find_cloning_functions().into_iter().map(|index| (index, hook)));
    }
    hooks.retain(|&(index, _)| !elf.is_go(elf.functions().get(index).address));
    hooks.sort_by_key(|&(index, _)| index);
    hooks.dedup_by_key(|&mut (index, _)| index);
    hooks
}

/// Hooks each `execve` and `execveat` that `module` makes by itself: in the C library's other wrappers, in inline
/// assembly and in Go.
pub fn plan_exec_hooks(module: &MappedModule, options: PlanOptions) -> Vec<PlannedProbe> {
    let elf = &module.elf;
    let is_go_wrapper = |address| {
        let name = elf.go_code().and_then(|code| Some(code.get_name(elf, code.find_by_start(address)?)));
        name.and_then(|name| name.rsplit('.').next())
            .is_some_and(|name| name.trim_start_matches("Raw").starts_with("Syscall"))
    };
    // The hook runs on the goroutine's stack.
    let has_stack_space = |site: LinkAddr| {
        !elf.is_go(site)
            || elf.find_function(site).is_some_and(|it| GoFunctionBody::decode(elf, it.range()).has_stack_check())
    };
    let plan_hook = |site| match elf.get_planner().plan_exec_hook(site, options)? {
        ExecHookPlan::AtEntry(_) if elf.is_go(site) => None,
        ExecHookPlan::AtEntry(index) => {
            ProbeRequest { hook: Some(Hook::Exec), ..ProbeRequest::new(module, index) }.plan(options).ok()
        }
        ExecHookPlan::AtInstruction(plan) => {
            let spec = TrampolineSpec { hooks: vec![Hook::Exec], ..TrampolineSpec::default() };
            Some(PlannedProbe { spec, ..PlannedProbe::for_interior(module, *plan) })
        }
    };
    let sites = arch::list_exec_sites(elf, is_go_wrapper).into_iter();
    sites
        .filter(|&site| module.has_code_at(module.bias.to_target(site)) && has_stack_space(site))
        .filter_map(plan_hook)
        .collect()
}

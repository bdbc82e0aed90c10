//! Turns a request to patch a function into a plan and a trampoline specification, without accessing the target.

use super::journal::MarkerSite;
use crate::address::{LoadBias, TargetAddr};
use crate::arch::trampoline::{AgentEntry, TrampolineSpec};
use crate::arch::{CallerReport, Plan, PlanOptions};
use crate::elf::FunctionIndex;
use crate::modules::MappedModule;
use attach_agent::abi::private::Hook;
use std::ops::Range;

#[derive(Clone, Copy)]
pub struct ProbeRequest<'a> {
    pub module: &'a MappedModule,
    pub index: FunctionIndex,
    pub hook: Option<Hook>,
    pub handles_faults: bool,
    pub runs_initializers: bool,
}

#[derive(Clone)]
pub struct PlannedProbe {
    pub address: TargetAddr,
    pub module: Range<TargetAddr>,
    pub bias: LoadBias,
    pub plan: Plan,
    pub spec: TrampolineSpec,
    /// Why its calls can only be counted.
    pub count_only: Option<String>,
    /// The markers for which `plan` has reserved space.
    pub markers: Vec<MarkerSite>,
}

impl PlannedProbe {
    /// For a patch in the middle of a function, which has no probe of its own.
    pub fn for_interior(module: &MappedModule, plan: Plan) -> Self {
        Self {
            address: module.bias.to_target(plan.address),
            module: module.range.clone(),
            bias: module.bias,
            plan,
            spec: TrampolineSpec::default(),
            count_only: None,
            markers: Vec::new(),
        }
    }

    /// With an empty `spec`: the plan of a Go function specifies its own probes.
    pub fn without_spec(request: ProbeRequest, plan: Plan) -> Self {
        let count_only = plan.count_only.as_ref().map(ToString::to_string);
        let module = request.module.range.clone();
        let bias = request.module.bias;
        Self {
            address: request.address(),
            module,
            bias,
            plan,
            spec: TrampolineSpec::default(),
            count_only,
            markers: Vec::new(),
        }
    }

    /// At most this many bytes follow those of `spec`.
    pub(super) fn displaced_size(&self) -> usize {
        self.plan.go.as_deref().map_or_else(|| self.plan.displaced_size(), crate::arch::go_trampoline::get_max_size)
            + self.plan.caller_report.map_or(0, |_| CallerReport::MAX_THUNK_BYTES)
    }
}

impl<'a> ProbeRequest<'a> {
    pub fn new(module: &'a MappedModule, index: FunctionIndex) -> Self {
        Self { module, index, hook: None, handles_faults: false, runs_initializers: false }
    }

    pub fn address(&self) -> TargetAddr {
        self.module.bias.to_target(self.module.elf.functions().get(self.index).address)
    }

    /// Every trampoline has a probe, so that a hooked function can be traced later without a new one.
    pub fn plan(&self, options: PlanOptions) -> Result<PlannedProbe, String> {
        let plan = self.module.elf.get_planner().plan_function(self.index, options).map_err(|skip| skip.to_string())?;
        if plan.go.is_some() {
            return Ok(PlannedProbe::without_spec(*self, plan));
        }
        // A function has one trampoline, so whatever it is hooked for, it reveals its caller too.
        let reveals_caller = plan.reads_return_address && (self.hook.is_some() || self.handles_faults);
        let mut hooks: Vec<Hook> = reveals_caller.then_some(Hook::RevealCaller).into_iter().chain(self.hook).collect();
        hooks.dedup();
        let mut count_only = plan.count_only.as_ref().map(ToString::to_string);
        let probe = if plan.flags_live_at_entry {
            count_only.get_or_insert_with(|| "it reads the flags that its caller set".to_owned());
            hooks.push(Hook::Count);
            None
        } else if self.hook.is_some_and(|hook| matches!(hook, Hook::Clone | Hook::CloneWithFlags | Hook::LeakCheck)) {
            count_only.get_or_insert_with(|| "it starts a child on the same stack or another".to_owned());
            Some(AgentEntry::Count)
        } else if count_only.is_some() {
            Some(AgentEntry::Count)
        } else {
            Some(if plan.is_movable_leaf { AgentEntry::EnterLeaf } else { AgentEntry::Enter })
        };
        let spec = TrampolineSpec {
            handles_faults: self.handles_faults,
            runs_initializers: self.runs_initializers,
            hooks,
            probe,
        };
        Ok(PlannedProbe { spec, count_only, ..PlannedProbe::without_spec(*self, plan) })
    }
}

//! Instrumenting the selected markers.

use super::Instrumenter;
use crate::address::{LinkAddr, TargetAddr};
use crate::arch::PlanOptions;
use crate::arch::RED_ZONE_BYTES;
use crate::arguments::{self, Base, Capture, RSP, Shape, Step, ValueSource};
use crate::binary::Binary;
use crate::elf::{Marker, MarkerKind};
use crate::inject::InjectError;
use crate::modules::MappedModule;
use crate::probes::{MarkerSite, PatchFailure, PlannedProbe, ProbeRequest};
use crate::protocol::{MarkerInfo, ServerMessage};
use crate::server::context::Context;
use attach_agent::abi::capture::{CaptureConfig, Op};
use attach_agent::abi::shared::MAX_SITES;
use std::ops::Range;

/// Operands further up the stack than this are read like any other memory.
const MAX_TRUSTED_FRAME_BYTES: i64 = 4096;

impl Instrumenter {
    /// For newly loaded `modules`, before any of their functions gets a probe. Returns the number of sites.
    pub(super) fn add_markers(
        &mut self,
        modules: &[MappedModule],
        context: &mut Context,
    ) -> Result<usize, InjectError> {
        let searched = modules.iter().filter(|module| module.is_traceable());
        match context.options.markers.is_empty() {
            true => Ok(0),
            false => searched.map(|module| self.add_module_markers(module, context)).sum(),
        }
    }

    fn add_module_markers(&mut self, module: &MappedModule, context: &mut Context) -> Result<usize, InjectError> {
        let mut markers = module.elf.list_markers();
        markers.retain(|marker| {
            module.has_code_at(module.bias.to_target(marker.site))
                && context.options.markers.iter().any(|pattern| pattern.matches(marker))
        });
        markers.dedup_by_key(|marker| marker.site);
        let options = PlanOptions { breakpoints: context.options.breakpoints, ..self.plan_options() };
        let mut patches = Vec::new();
        let mut described = Vec::new();
        let mut added = 0;
        for marker in markers {
            let module_number = context.registry.get_module(module).id;
            let next = context.marker_numbers.len() as u32;
            let number = *context.marker_numbers.entry((module_number, marker.site)).or_insert(next);
            let mut outcome = match number as usize {
                ..MAX_SITES => plan_marker_patch(module, marker.site, &mut patches, options),
                _ => Err(format!("a run is limited to {MAX_SITES} sites of markers")),
            };
            let mut arguments = module.elf.get_marker_signature(&marker).arguments;
            let patterns = context.options.markers.iter().filter(|pattern| pattern.matches(&marker));
            patterns.for_each(|pattern| pattern.apply_formats(&mut arguments));
            if outcome.is_ok() {
                let semaphore = marker.semaphore.map(|semaphore| module.bias.to_target(semaphore));
                let site = MarkerSite { address: module.bias.to_target(marker.site), semaphore };
                let flags = match marker.kind() {
                    MarkerKind::RegionBegin if context.options.reads_counters => CaptureConfig::SNAPSHOT_AT_ENTRY,
                    MarkerKind::RegionEnd if context.options.reads_counters => CaptureConfig::SNAPSHOT_AT_EXIT,
                    _ => 0,
                };
                let program = compile_operands(&arguments, module);
                outcome = self.probes.request_marker(site, number, &program, flags).map_err(|error| error.to_string());
                added += usize::from(outcome.is_ok());
            }
            if number == next {
                if let Err(reason) = outcome {
                    context.registry.send_message(create_skip_warning(&marker, module, &reason));
                }
                let name = marker.full_name();
                let kind = marker.kind();
                let name = if matches!(kind, MarkerKind::Point) { name } else { marker.name };
                described.push(MarkerInfo { name, kind, module: module_number, address: marker.site, arguments });
            }
        }
        if !described.is_empty() {
            context.registry.send_message(ServerMessage::Markers(described));
        }
        for (patch, installed) in patches.iter().zip(self.install(&patches)?) {
            if let Err(reason) = installed {
                let span = patch.plan.code_range();
                warn_of_skipped_markers(module, |site| span.contains(&module.bias.to_link(site)), &reason, context);
            }
        }
        if added > 0 {
            self.hook_fault_handlers(context)?;
        }
        Ok(added)
    }

    pub(super) fn warn_of_blocked_markers(&self, failures: &[(TargetAddr, PatchFailure)], context: &Context) {
        for (address, failure) in failures {
            let blocked = self.probes.get(*address).filter(|probe| !probe.markers().is_empty());
            if let Some((probe, module)) = blocked.zip(crate::modules::find_containing(&self.process.modules, *address))
            {
                let is_blocked = |address| probe.markers().iter().any(|site| site.address == address);
                warn_of_skipped_markers(module, is_blocked, &failure.to_string(), context);
            }
        }
    }
}

fn warn_of_skipped_markers(
    module: &MappedModule,
    filter: impl Fn(TargetAddr) -> bool,
    reason: &str,
    context: &Context,
) {
    let markers = module.elf.list_markers().into_iter().filter(|marker| filter(module.bias.to_target(marker.site)));
    markers.for_each(|marker| context.registry.send_message(create_skip_warning(&marker, module, reason)));
}

fn create_skip_warning(marker: &Marker, module: &MappedModule, reason: &str) -> ServerMessage {
    let function = module.elf.find_function(marker.site).map(|function| function.get_display_name(&module.name));
    let location = function.as_ref().unwrap_or(&module.name);
    ServerMessage::Warning(format!("the marker {} in {location} was skipped: {reason}", marker.full_name()))
}

/// Ensures that one of `patches` displaces `site`. Sites must be passed in address order.
fn plan_marker_patch(
    module: &MappedModule,
    site: LinkAddr,
    patches: &mut Vec<PlannedProbe>,
    options: PlanOptions,
) -> Result<(), String> {
    if patches.last().is_some_and(|earlier| earlier.plan.displaces(site)) {
        return Ok(());
    }
    // The function may be traced later, so the range of its entry patch stays reserved.
    let entry_patch =
        module.elf.find_function(site).and_then(|it| ProbeRequest::new(module, it.index).plan(options).ok());
    if entry_patch.as_ref().is_some_and(|planned| planned.plan.go.is_some()) {
        return Err("it is in Go code".to_owned());
    }
    if let Some(entry_patch) = entry_patch.as_ref().filter(|planned| planned.plan.displaces(site)) {
        patches.push(entry_patch.clone());
        return Ok(());
    }
    let plan = module.elf.get_planner().plan_marker(site, options).map_err(|skip| skip.to_string())?;
    let overlaps = |other: Range<LinkAddr>| other.start < plan.code_range().end && plan.code_range().start < other.end;
    if entry_patch.iter().chain(patches.last()).any(|other| overlaps(other.plan.code_range())) {
        return Err("it is too close to the start of its function, or to another marker".to_owned());
    }
    patches.push(PlannedProbe::for_interior(module, plan));
    Ok(())
}

/// Operands in the function's frame or among the module's variables are read without the kernel's check.
fn compile_operands(arguments: &[Capture], module: &MappedModule) -> Vec<Op> {
    let mut program = Vec::new();
    for capture in arguments {
        let mut ops = arguments::compile(std::slice::from_ref(capture), module.bias);
        ops.pop();
        if let Shape::Scalar(source, _) | Shape::CString(source) = &capture.shape
            && is_always_readable(source, &module.elf)
        {
            ops.iter_mut().filter(|op| matches!(op, Op::Load(_))).for_each(|op| *op = Op::LoadFromStack);
        }
        program.extend(ops);
    }
    program.push(Op::End);
    program
}

fn is_always_readable(source: &ValueSource, elf: &Binary) -> bool {
    match (source.base, &source.steps[..]) {
        (Base::Register(RSP), [Step::Add(offset), Step::Load(_)]) => {
            (-i64::from(RED_ZONE_BYTES)..MAX_TRUSTED_FRAME_BYTES).contains(offset)
        }
        (Base::Address(address), [Step::Load(_)]) => {
            let ranges = elf.segments().iter().filter(|segment| !segment.executable).map(|segment| segment.range());
            ranges.into_iter().any(|range| range.contains(&address) && range.contains(&(address + 7)))
        }
        _ => false,
    }
}

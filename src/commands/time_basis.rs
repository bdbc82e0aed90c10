//! The `--time` option of report, export and diff.

use crate::cpu_time::get_default_time_basis;
use crate::files::open_trace;
use crate::trace::{Profile, Scope, Summary, TimeBasis};
use anyhow::{Result, ensure};
use std::path::PathBuf;

#[derive(Clone, Copy, Debug, clap::Args)]
pub struct TimeOption {
    /// Which time to rank and weigh by [default: cpu for a sampled recording with no -f, otherwise wall]
    #[arg(long, value_name = "TIME", ignore_case = true)]
    time: Option<Time>,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum Time {
    /// Time on a CPU, from samples
    Cpu,
    /// Elapsed time, from probes, including waits
    Wall,
}

impl TimeOption {
    pub fn get_requested(self) -> Option<TimeBasis> {
        self.time.map(|time| match time {
            Time::Cpu => TimeBasis::Cpu,
            Time::Wall => TimeBasis::Wall,
        })
    }

    /// The requested time basis, which all of `paths` must support. By default, CPU time if that suits all of them.
    pub fn resolve(self, paths: &[PathBuf]) -> Result<TimeBasis> {
        let requested = self.get_requested();
        if requested == Some(TimeBasis::Wall) {
            return Ok(TimeBasis::Wall);
        }
        for path in paths {
            let trace = open_trace(path)?;
            if requested.is_none() && get_default_time_basis(trace.catalog()) == TimeBasis::Wall {
                return Ok(TimeBasis::Wall);
            }
            ensure!(
                trace.catalog().sampling.sampler.is_some(),
                "{} has no CPU samples; use `--time wall`, or record it again with `--sampler perf` or `--sampler ptrace`",
                path.display()
            );
        }
        Ok(TimeBasis::Cpu)
    }

    /// Builds the profile of all threads. The default for a single trace falls back to wall time if it was idle.
    pub fn build_profile(self, summary: &Summary, resolved: TimeBasis, trace_count: usize) -> Profile {
        let profile = summary.build_profile_for(Scope::All, resolved);
        if resolved == TimeBasis::Cpu && profile.cpu_ns == 0 && self.time.is_none() && trace_count == 1 {
            return summary.build_profile_for(Scope::All, TimeBasis::Wall);
        }
        profile
    }
}

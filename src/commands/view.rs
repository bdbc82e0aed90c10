//! `attach view`: the interface, on a trace file.

use crate::files::open_trace;
use crate::termination::TerminationSignal;
use crate::trace::Summary;
use crate::view::{self, LiveControls, ProfileSource};
use std::path::PathBuf;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A trace written by `--dump` or the `w` key
    file: PathBuf,
}

struct RecordedSource {
    summary: Summary,
    termination: TerminationSignal,
}

impl ProfileSource for RecordedSource {
    fn summary(&self) -> Summary {
        self.summary.clone()
    }

    fn should_close(&self) -> bool {
        self.termination.is_raised()
    }

    fn controls(&self) -> Option<&dyn LiveControls> {
        None
    }
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let file = open_trace(&args.file)?;
    view::require_terminal()?;
    view::run(&RecordedSource { summary: file.summary()?, termination: TerminationSignal::register()? })
}

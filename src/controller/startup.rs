//! The ptrace server's messages from before the recorder exists.

use super::dispatcher::{MessageReader, ReceivedMessage, SERVER_DIED};
use super::launch::SuspendedChild;
use super::progress::ProgressIndicator;
use anyhow::{Context, Result, bail};
use attach_injector::protocol::ServerMessage;
use std::process::Child;

pub struct Startup {
    /// They have yet to be dispatched.
    pub messages: Vec<ReceivedMessage>,
    pub start_ticks: u64,
}

/// Reads messages until there is something to record, or the server waits for a sleeping process. Resumes
/// `suspended_child` once the server has seized it, and stores it in `child`. With `starts_with_samples`, it does not
/// wait for the probes.
pub fn wait_for_start(
    reader: &mut MessageReader,
    mut suspended_child: Option<SuspendedChild>,
    child: &mut Option<Child>,
    starts_with_samples: bool,
) -> Result<Startup> {
    let (progress, mut messages) = (ProgressIndicator::new(4, "reading symbols"), Vec::new());
    let mut start_ticks = None;
    loop {
        let received = reader.next().context(SERVER_DIED)?;
        let mut has_started = false;
        match &received.message {
            ServerMessage::Failed(message) => bail!(message.clone()),
            ServerMessage::Seized => *child = suspended_child.take().map(SuspendedChild::resume).transpose()?,
            ServerMessage::Progress(step) => progress.advance(step),
            ServerMessage::SamplerStatus(status) => {
                start_ticks.get_or_insert(status.start_ticks);
                has_started = starts_with_samples && status.kind.is_some();
            }
            ServerMessage::ProbesEnabled(_, start) => {
                // Earlier samples are left out, so that samples and calls cover the same time.
                start_ticks = Some(start.ticks);
                has_started = true;
            }
            &ServerMessage::Waiting { ticks, .. } => {
                start_ticks.get_or_insert(ticks);
                has_started = true;
            }
            ServerMessage::Tracing { .. } => has_started = true,
            _ => {}
        }
        messages.push(received);
        if let Some(start_ticks) = start_ticks.filter(|_| has_started) {
            return Ok(Startup { messages, start_ticks });
        }
    }
}

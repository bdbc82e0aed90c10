use attach::cli::Cli;
use attach::commands::demo;
use attach::commands::usage::ExitWith;
use attach::output::find_limit_advice;
use attach_injector::{inject, server};
use clap::CommandFactory;
use std::process::ExitCode;
use std::sync::Arc;
use std::{io, panic};

fn main() -> ExitCode {
    install_limit_panic_hook();
    inject::register_transfer_code_locator();
    match std::env::args_os().nth(1) {
        Some(role) if role == server::ARGUMENT => server::serve(),
        Some(role) if role == demo::ARGUMENT => demo::serve(),
        _ => return run_command(),
    }
    ExitCode::SUCCESS
}

fn run_command() -> ExitCode {
    // With SIGXFSZ caught, a file size limit fails the write instead of killing us. An ignored signal would be inherited.
    let _ = signal_hook::flag::register(signal_hook::consts::SIGXFSZ, Arc::default());
    match panic::catch_unwind(|| Cli::parse_or_exit().run()) {
        Ok(result) => result.map_or_else(report_error, |()| ExitCode::SUCCESS),
        Err(payload) if payload.downcast_ref::<String>().and_then(|it| find_limit_advice(it)).is_some() => {
            ExitCode::FAILURE
        }
        Err(payload) => panic::resume_unwind(payload),
    }
}

/// The standard library and rayon panic when they cannot start a thread, which is no bug to report.
fn install_limit_panic_hook() {
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| match info.payload_as_str().and_then(find_limit_advice) {
        Some(advice) => attach::print_message!("{advice}"),
        None => default_hook(info),
    }));
}

fn report_error(error: anyhow::Error) -> ExitCode {
    let error = match error.downcast::<clap::Error>() {
        Ok(usage_error) => usage_error.format(&mut Cli::command()).exit(),
        Err(error) => error,
    };
    if let Some(&ExitWith(status)) = error.downcast_ref() {
        return status.into();
    }
    // The reader of standard output, such as `head`, has closed it.
    if error.chain().any(is_broken_pipe) {
        return ExitCode::SUCCESS;
    }
    let message = format!("{error:#}");
    match find_limit_advice(&message) {
        Some(advice) => attach::print_message!("{message}; {advice}"),
        None => attach::print_message!("{message}"),
    }
    ExitCode::FAILURE
}

fn is_broken_pipe(error: &(dyn std::error::Error + 'static)) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

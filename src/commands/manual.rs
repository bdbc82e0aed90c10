//! `attach manual`: the man page and the shell completions, made from the command line's definition.

use anyhow::Result;
use clap_complete::Shell;
use clap_mangen::Man;
use std::io::Write;

/// Print the man page, or a shell's completions
#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the completions for this shell instead
    #[arg(long, value_name = "SHELL")]
    completions: Option<Shell>,

    /// Print the page of this command, such as `report`
    #[arg(conflicts_with = "completions")]
    command: Option<String>,
}

pub fn run(args: Args, definition: clap::Command) -> Result<()> {
    let mut definition = definition.disable_help_subcommand(true);
    let mut text = Vec::new();
    definition.build();
    match (args.completions, args.command) {
        (Some(shell), _) => clap_complete::generate(shell, &mut definition, "attach", &mut text),
        (None, None) => Man::new(definition).render(&mut text)?,
        (None, Some(name)) => {
            let unknown =
                || super::usage::usage_error(format!("there is no command `{name}`; `attach --help` lists them"));
            Man::new(definition.find_subcommand(&name).ok_or_else(unknown)?.clone()).render(&mut text)?;
        }
    }
    let mut out = crate::output::stdout();
    out.write_all(&text)?;
    Ok(out.flush()?)
}

//! The mountsnap command: arguments, progress, tables and exit codes.

mod commands;
mod output;
mod progress;
mod values;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use clap::Parser;

use crate::commands::Command;

/// Checkpoint and restore Linux mount namespaces, with the content of every tmpfs
#[derive(Parser)]
#[command(name = "mountsnap", version, max_term_width = 100)]
#[command(after_help = "Example:
  mountsnap dump -t 4242 -D checkpoint
  mountsnap restore -D checkpoint --root /srv/rootfs -- sh")]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

fn main() -> ExitCode {
    let words: Vec<_> = std::env::args_os().collect();
    if let Some(arguments) = tar_arguments(&words) {
        return Command::Tar(commands::tar::Args { arguments: arguments.to_vec() }).run().into();
    }
    let command = match Cli::try_parse_from(spell_out_hook(words)) {
        Ok(cli) => cli.command,
        Err(error) if error.use_stderr() && commands::restore::is_running_a_command(std::env::args_os()) => {
            // Where the message cannot be written, the status is all that is left to say.
            let _ = error.print();
            return commands::restore::OUR_FAILURE.into();
        }
        Err(error) => error.exit(),
    };
    command.run().into()
}

/// The arguments of a call to tar, which must reach it as they are.
fn tar_arguments(words: &[OsString]) -> Option<&[OsString]> {
    match words {
        [name, arguments @ ..] if Path::new(name).ends_with("tar") => Some(arguments),
        [_, _, only] if only == "--help" || only == "-h" => None,
        [_, command, arguments @ ..] if command == "tar" => Some(arguments),
        _ => None,
    }
}

/// Turns `mountsnap-hook` into `mountsnap hook`, and gives either the flags that the environment holds.
fn spell_out_hook(words: Vec<OsString>) -> Vec<OsString> {
    let flags = match &words[..] {
        [name, flags @ ..] if Path::new(name).ends_with("mountsnap-hook") => flags,
        [_, command, flags @ ..] if command == "hook" => flags,
        _ => return words,
    };
    [&["mountsnap".into(), "hook".into()], &commands::hook::flags_from_environment()[..], flags].concat()
}

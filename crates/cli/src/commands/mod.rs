//! One module for each command.

mod check;
mod diff;
mod dump;
pub mod hook;
mod manual;
pub mod restore;
mod shared;
mod show;
mod source;
pub mod tar;

#[derive(clap::Subcommand)]
pub enum Command {
    Dump(Box<dump::Args>),
    Restore(Box<restore::Args>),
    Show(show::Args),
    Diff(diff::Args),
    Hook(hook::Args),
    Check(check::Args),
    Tar(tar::Args),
    Manual(manual::Args),
}

impl Command {
    /// Returns the exit status.
    pub fn run(self) -> u8 {
        match self {
            Self::Dump(args) => args.run(),
            Self::Restore(args) => args.run(),
            Self::Show(args) => args.run(),
            Self::Diff(args) => args.run(),
            Self::Hook(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Tar(args) => args.run(),
            Self::Manual(args) => args.run(),
        }
        .unwrap_or_else(|failure| failure.exit(1))
    }
}

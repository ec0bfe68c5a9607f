//! One module for each command.

mod cat;
mod check;
mod diff;
mod dump;
mod extract;
pub mod hook;
mod ls;
mod manual;
pub mod restore;
mod shared;
mod show;
mod source;
pub mod tar;
mod verify;

#[derive(clap::Subcommand)]
pub enum Command {
    Dump(Box<dump::Args>),
    Restore(Box<restore::Args>),
    Show(show::Args),
    Diff(diff::Args),
    Hook(hook::Args),
    Ls(ls::Args),
    Cat(cat::Args),
    Extract(extract::Args),
    Verify(verify::Args),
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
            Self::Ls(args) => args.run(),
            Self::Cat(args) => args.run(),
            Self::Extract(args) => args.run(),
            Self::Verify(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Tar(args) => args.run(),
            Self::Manual(args) => args.run(),
        }
        .unwrap_or_else(|failure| failure.exit(1))
    }
}

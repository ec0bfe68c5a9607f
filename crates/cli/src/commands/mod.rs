//! One module for each command.

mod check;
mod dump;
pub mod restore;
mod shared;
pub mod tar;

#[derive(clap::Subcommand)]
pub enum Command {
    Dump(Box<dump::Args>),
    Restore(Box<restore::Args>),
    Check(check::Args),
    Tar(tar::Args),
}

impl Command {
    /// Returns the exit status.
    pub fn run(self) -> u8 {
        match self {
            Self::Dump(args) => args.run(),
            Self::Restore(args) => args.run(),
            Self::Check(args) => args.run(),
            Self::Tar(args) => args.run(),
        }
        .unwrap_or_else(|failure| failure.exit(1))
    }
}

//! `mountsnap cat`.

use std::io::{self, Write};

use mountsnap_core::Text;
use mountsnap_core::examine::{Files, Source};

use super::source::{self, SourceArgs};
use crate::output::{Failure, Outcome};
use crate::values::{self, bytes};

/// Print a saved file, by its path inside the container
#[derive(clap::Args)]
#[command(after_help = "Example:
  mountsnap cat checkpoint.tar /run/app/state.json")]
pub struct Args {
    #[arg(help = source::HELP, value_parser = bytes(source::parse))]
    source: Source,
    #[arg(help = source::PATH_HELP, value_parser = bytes(values::text))]
    path: Text,
    #[command(flatten)]
    how: SourceArgs,
}

impl Args {
    pub fn run(self) -> Outcome {
        let (files, mut out) = (Files::open(&self.source, &self.how.options())?, io::stdout().lock());
        let notes = files.read(&self.path, |piece| out.write_all(piece).map_err(Failure::from))?;
        out.flush()?;
        source::tell(&notes);
        Ok(0)
    }
}

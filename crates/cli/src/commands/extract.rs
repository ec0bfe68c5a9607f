//! `mountsnap extract`.

use std::path::PathBuf;

use mountsnap_core::Text;
use mountsnap_core::examine::{Files, Source};

use super::source::{self, SourceArgs};
use crate::output::{self, Outcome, count, say};
use crate::values::{self, bytes};

/// Copy saved files out, by their path inside the container
///
/// A file goes into DIR under its name. Of a directory, the content goes there, with that of the saved mounts below it.
/// Nothing is overwritten. Owners are set where that is permitted; devices, set-id bits and capabilities are left out.
#[derive(clap::Args)]
#[command(after_help = "Example:
  mountsnap extract checkpoint.tar /dev/shm shm")]
pub struct Args {
    #[arg(help = source::HELP, value_parser = bytes(source::parse))]
    source: Source,
    #[arg(help = source::PATH_HELP, value_parser = bytes(values::text))]
    path: Text,
    /// Where to put it, which is made if it is missing
    #[arg(value_name = "DIR")]
    directory: PathBuf,
    /// Print the counts and the notes as JSON
    #[arg(short = 'J', long)]
    json: bool,
    #[command(flatten)]
    how: SourceArgs,
}

impl Args {
    pub fn run(self) -> Outcome {
        let extracted = Files::open(&self.source, &self.how.options())?.extract(&self.path, &self.directory)?;
        if self.json {
            output::print_json(&extracted)?;
        } else {
            source::tell(&extracted.notes);
            say(format_args!(
                "Extracted {} with {}.",
                count(extracted.files, "file"),
                indicatif::HumanBytes(extracted.bytes)
            ));
        }
        Ok(0)
    }
}

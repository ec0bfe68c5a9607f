//! `mountsnap verify`.

use std::path::PathBuf;

use mountsnap_core::examine::{self, Source, Verification};
use serde::Serialize;

use super::source;
use crate::output::{self, Outcome, count, say};
use crate::values::{LimitArgs, bytes};

/// Read and check a whole image, with no privilege
///
/// The exit status is 0 if it is whole, and 1 if anything is damaged or missing.
#[derive(clap::Args)]
#[command(after_help = "Example:
  mountsnap verify checkpoint.tar")]
pub struct Args {
    /// An image directory or a checkpoint archive
    #[arg(value_name = "SOURCE", value_parser = bytes(stored))]
    image: PathBuf,
    /// Print JSON
    #[arg(short = 'J', long)]
    json: bool,
    #[command(flatten)]
    limits: LimitArgs,
}

fn stored(value: &[u8]) -> Result<PathBuf, String> {
    match source::parse(value)? {
        Source::Image(path) => Ok(path),
        _ => Err("a live tree has no checksums; to see whether it can be saved, use dump --dry-run".into()),
    }
}

#[derive(Serialize)]
struct Document<'a> {
    whole: bool,
    #[serde(flatten)]
    found: &'a Verification,
}

impl Args {
    pub fn run(self) -> Outcome {
        let found = examine::verify(&self.image, &self.limits.limits());
        let whole = found.problems.is_empty();
        if self.json {
            output::print_json(&Document { whole, found: &found })?;
            return Ok((!whole).into());
        }
        found.problems.iter().for_each(|problem| say(format_args!("mountsnap: {problem}")));
        source::tell(&found.notes);
        if whole {
            let (mounts, namespaces) = (count(found.mounts, "mount"), count(found.namespaces, "namespace"));
            let (files, archives) = (count(found.files, "file"), count(found.archives, "archive"));
            output::print(|out| {
                writeln!(out, "The image is whole: {mounts} in {namespaces}, and {files} in {archives}.")
            })?;
        }
        Ok((!whole).into())
    }
}

//! `mountsnap diff`.

use std::io::{self, Write};

use mountsnap_core::examine::{self, Aspect, Change, Diff, Source, Subject};
use serde::Serialize;

use super::source::{self, SourceArgs};
use crate::output::{self, Outcome, count, say};
use crate::values::bytes;

const TROUBLE: u8 = 2;

/// Compare the mounts and the saved files of two images or live trees
///
/// Each line begins with + for what only B has, - for what only A has, or ~ for what changed. The exit status is 0 if
/// nothing differs, 1 if something does, and 2 on trouble. Notes say what could not be compared.
#[derive(clap::Args)]
#[command(after_help = "Example:
  mountsnap diff checkpoint pid:4242")]
pub struct Args {
    #[arg(value_name = "A", help = source::HELP, value_parser = bytes(source::parse))]
    before: Source,
    /// Another
    #[arg(value_name = "B", value_parser = bytes(source::parse))]
    after: Source,
    /// Print JSON
    #[arg(short = 'J', long)]
    json: bool,
    #[command(flatten)]
    how: SourceArgs,
}

#[derive(Serialize)]
struct Document<'a> {
    same: bool,
    #[serde(flatten)]
    diff: &'a Diff,
}

impl Args {
    pub fn run(self) -> Outcome {
        Ok(self.compare().unwrap_or_else(|failure| failure.exit(TROUBLE)))
    }

    fn compare(&self) -> Outcome {
        let diff = examine::diff(&self.before, &self.after, &self.how.options())?;
        let same = diff.changes.is_empty();
        if self.json {
            output::print_json(&Document { same, diff: &diff })?;
        } else {
            output::print(|out| diff.changes.iter().try_for_each(|change| write_change(out, change)))?;
            source::tell(&diff.notes);
            if same {
                say(format_args!(
                    "No differences in {} and {}.",
                    count(diff.mounts, "mount"),
                    count(diff.files, "file")
                ));
            }
        }
        Ok((!same).into())
    }
}

fn write_change(out: &mut dyn Write, change: &Change) -> io::Result<()> {
    let Change { subject, path, aspect, before, after, .. } = change;
    let name = match subject {
        Subject::Namespace => change.namespace.to_string(),
        _ if change.visible => path.to_string(),
        _ => format!("{path} (@{})", change.mount),
    };
    match aspect {
        Aspect::Added => writeln!(out, "+ {subject} {name}: {after}"),
        Aspect::Removed => writeln!(out, "- {subject} {name}: {before}"),
        _ => writeln!(out, "~ {subject} {name}: {aspect} {before} -> {after}"),
    }
}

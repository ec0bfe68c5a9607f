//! `mountsnap show`.

mod columns;
mod dot;
mod json;
mod rows;
mod table;

use std::collections::HashSet;

use mountsnap_core::examine::{self, MountInfo, Source};

use self::columns::{Choice, Column};
use self::table::Table;
use super::source::{self, SourceArgs};
use crate::output::{self, Outcome};
use crate::values::bytes;

/// Show the mounts of an image or a live tree, as findmnt does, and what becomes of each
///
/// The columns are TARGET, SOURCE, FSTYPE, OPTIONS and FATE. COVERED, HOST-PATH, ID and NAMESPACE join them where they
/// have something to tell, and always in JSON.
#[derive(clap::Args)]
#[command(after_help = format!("{}
Example:
  mountsnap show checkpoint.tar -o +KEY,PROPAGATION
  mountsnap show pid:4242 --dot | dot -Tsvg > mounts.svg", columns::help()))]
pub struct Args {
    #[arg(help = source::HELP, value_parser = bytes(source::parse))]
    source: Source,
    /// Print a list instead of a tree
    #[arg(short, long)]
    list: bool,
    /// The columns to print; with a + in front, after the usual ones
    #[arg(short, long, value_name = "COLUMN,...", value_parser = columns::parse)]
    output: Option<Choice>,
    /// Print no headings
    #[arg(short, long)]
    noheadings: bool,
    /// Print a list with one space between columns, and \x20 for a space within one
    #[arg(short, long, group = "format")]
    raw: bool,
    /// Draw the tree with ASCII characters
    #[arg(short, long)]
    ascii: bool,
    /// Print JSON
    #[arg(short = 'J', long, group = "format")]
    json: bool,
    /// Print the tree, its peer groups and their slaves for Graphviz
    #[arg(long, group = "format", conflicts_with = "list")]
    dot: bool,
    /// Only these types of file system; with "no" in front, all others
    #[arg(short, long, value_name = "TYPE,...")]
    types: Option<String>,
    #[command(flatten)]
    how: SourceArgs,
}

impl Args {
    pub fn run(self) -> Outcome {
        let mounts = examine::mounts(&self.source, &self.how.options())?;
        let columns = self.columns(&mounts);
        let is_wanted = |mount: &MountInfo| self.types.as_ref().is_none_or(|types| matches(types, &mount.fstype));
        let mut rows =
            if self.list || self.raw { rows::list(&mounts, is_wanted) } else { rows::tree(&mounts, is_wanted) };
        // Like findmnt, nest only where there is a TARGET.
        if columns.iter().all(|column| column.name != "TARGET") {
            rows.iter_mut().for_each(|row| row.depth = 0);
        }
        let strokes = if self.ascii { table::ASCII } else { table::LINES };
        let table =
            Table { columns: &columns, rows: &rows, has_headings: !self.noheadings && !rows.is_empty(), strokes };
        output::print(|out| match self {
            Self { json: true, .. } => json::write(out, &columns, &rows),
            Self { dot: true, .. } => dot::write(out, &columns, &rows),
            Self { raw: true, .. } => table.write_raw(out),
            _ => table.write_aligned(out),
        })?;
        Ok(rows.is_empty().into())
    }

    fn columns(&self, mounts: &[MountInfo]) -> Vec<&'static Column> {
        let any = |holds: fn(&MountInfo) -> bool| self.json || mounts.iter().any(holds);
        let has_covered = any(|mount| mount.is_covered);
        let has_namespaces = self.json || mounts.iter().filter(|mount| mount.is_root).count() > 1;
        let usual = [
            ("TARGET", true),
            ("SOURCE", !self.dot),
            ("FSTYPE", true),
            ("OPTIONS", !self.dot),
            ("FATE", true),
            ("COVERED", has_covered),
            ("HOST-PATH", any(|mount| mount.host_path.is_some()) && !self.dot),
            ("ID", has_covered || has_namespaces),
            ("NAMESPACE", has_namespaces && !self.dot),
        ];
        let adds = self.output.as_ref().is_none_or(|choice| choice.adds_to_default);
        let usual =
            usual.into_iter().filter(|(_, is_due)| adds && *is_due).filter_map(|(name, _)| columns::named(name));
        let (chosen, mut seen) = (self.output.iter().flat_map(|choice| choice.columns.iter().copied()), HashSet::new());
        usual.chain(chosen).filter(|column| seen.insert(column.name)).collect()
    }
}

/// Whether a list such as `tmpfs,proc` or `notmpfs,proc` selects the type.
fn matches(types: &str, fstype: &[u8]) -> bool {
    let (list, is_negated) = types.strip_prefix("no").map_or((types, false), |list| (list, true));
    let verdict = list.split(',').find_map(|name| match name.strip_prefix("no") {
        Some(name) if name.as_bytes().eq_ignore_ascii_case(fstype) => Some(false),
        _ => name.as_bytes().eq_ignore_ascii_case(fstype).then_some(!is_negated),
    });
    verdict.unwrap_or(is_negated)
}

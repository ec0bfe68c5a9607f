//! `mountsnap ls`.

use std::io::{self, BufWriter, Write};

use mountsnap_core::Text;
use mountsnap_core::examine::{FileInfo, FileKind, Files, Metadata, Note, Source};
use serde::Serialize;

use super::source::{self, SourceArgs};
use crate::output::{self, Failure, Outcome};
use crate::values::{self, bytes};

/// List saved files, by their path inside the container
///
/// Owners are ids in the container's outermost user namespace, before any mount's id map. Times are in UTC.
/// A ? stands for what the source does not hold.
#[derive(clap::Args)]
#[command(after_help = "Example:
  mountsnap ls -l checkpoint.tar /dev/shm
  mountsnap ls -R checkpoint.tar /")]
pub struct Args {
    #[arg(help = source::HELP, value_parser = bytes(source::parse))]
    source: Source,
    #[arg(help = source::PATH_HELP, default_value = "/", value_parser = bytes(values::text))]
    path: Text,
    /// Also print the mode, links, owner, group, size and time
    #[arg(short, long)]
    long: bool,
    /// List everything below, across mounts, with whole paths
    #[arg(short = 'R', long)]
    recursive: bool,
    /// Print JSON
    #[arg(short = 'J', long)]
    json: bool,
    #[command(flatten)]
    how: SourceArgs,
}

#[derive(Serialize)]
struct Document {
    files: Vec<FileInfo>,
    notes: Vec<Note>,
}

impl Args {
    pub fn run(self) -> Outcome {
        let source = Files::open(&self.source, &self.how.options())?;
        let (mut files, mut out) = (Vec::new(), BufWriter::new(io::stdout()));
        let notes = source.list(&self.path, self.recursive, |file| {
            if self.json {
                files.push(file);
            } else {
                self.write_line(&mut out, &file)?;
            }
            Ok::<_, Failure>(())
        })?;
        if self.json {
            output::print_json(&Document { files, notes })?;
        } else {
            out.flush()?;
            source::tell(&notes);
        }
        Ok(0)
    }

    fn write_line(&self, out: &mut impl Write, file: &FileInfo) -> io::Result<()> {
        let name = if self.recursive { &file.path } else { &file.name };
        let Some(metadata) = file.metadata.as_ref().filter(|_| self.long) else {
            let unknown = if self.long { "??????????   ?     ?     ?          ?                    ? " } else { "" };
            return writeln!(out, "{unknown}{name}");
        };
        let Metadata { links, uid, gid, mtime, .. } = metadata;
        let size = metadata.device.map_or(metadata.size.to_string(), |(major, minor)| format!("{major},{minor}"));
        let target = metadata.target.as_ref().map(|target| format!(" -> {target}")).unwrap_or_default();
        writeln!(out, "{} {links:3} {uid:5} {gid:5} {size:>10} {mtime:#} {name}{target}", mode(metadata))
    }
}

/// As `ls -l` writes it.
fn mode(metadata: &Metadata) -> String {
    let mut letters = String::from(match metadata.kind {
        FileKind::Directory => 'd',
        FileKind::Symlink => 'l',
        FileKind::Fifo => 'p',
        FileKind::Socket => 's',
        FileKind::CharDevice => 'c',
        FileKind::BlockDevice => 'b',
        _ => '-',
    });
    let has = |bit: u32| usize::from(metadata.mode & bit != 0);
    for (shift, special, marks) in [(6, 0o4000, ['S', 's']), (3, 0o2000, ['S', 's']), (0, 0o1000, ['T', 't'])] {
        let execute = [['-', 'x'], marks][has(special)][has(1 << shift)];
        letters.extend([['-', 'r'][has(4 << shift)], ['-', 'w'][has(2 << shift)], execute]);
    }
    letters
}

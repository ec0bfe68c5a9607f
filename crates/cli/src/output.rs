//! What every command prints: data on stdout; errors, warnings and summaries on stderr.

use std::fmt::Display;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use mountsnap_core::{Error, Report, Text};
use serde::Serialize;

/// The version of every JSON document. Fields may be added without changing it.
const JSON_VERSION: u32 = 1;

/// Why a command failed.
pub enum Failure {
    Library(Error),
    /// Of something that the command itself writes.
    Io(String, io::Error),
}

pub type Outcome<T = u8> = Result<T, Failure>;

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Library(error)
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io("the output".into(), error)
    }
}

impl Failure {
    pub fn print(&self) {
        match self {
            Self::Library(error) => {
                error.problems().iter().for_each(|problem| say(format_args!("mountsnap: {problem}")))
            }
            Self::Io(what, error) => say(format_args!("mountsnap: cannot write {what}\n  cause: {error}")),
        }
    }

    /// Prints it, and returns `status`. A closed pipe ends quietly, as if by SIGPIPE.
    pub fn exit(&self, status: u8) -> u8 {
        if matches!(self, Self::Io(_, error) if error.kind() == io::ErrorKind::BrokenPipe) {
            return 128 + 13;
        }
        self.print();
        status
    }
}

/// Prints a line on stderr. If that is closed or full, the work is no less done.
pub fn say(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}

/// Lets `write` print to a buffered stdout.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    write(&mut out).and_then(|()| out.flush())
}

/// Writes the fields of `document` after a version number.
pub fn write_json(out: &mut dyn Write, document: &impl Serialize) -> io::Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        version: u32,
        #[serde(flatten)]
        document: T,
    }
    let json = serde_json::to_string_pretty(&Versioned { version: JSON_VERSION, document })?;
    // JSON allows these as they are, but a terminal acts on them.
    let is_unsafe = |c| matches!(c, '\u{7f}'..='\u{9f}' | '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    for part in json.split_inclusive(is_unsafe) {
        match part.char_indices().next_back() {
            Some((at, last)) if is_unsafe(last) => write!(out, "{}\\u{:04x}", &part[..at], u32::from(last))?,
            _ => out.write_all(part.as_bytes())?,
        }
    }
    writeln!(out)
}

pub fn print_json(document: &impl Serialize) -> io::Result<()> {
    print(|out| write_json(out, document))
}

pub fn save_json(path: &Path, document: &impl Serialize) -> Outcome<()> {
    let mut text = Vec::new();
    write_json(&mut text, document)
        .and_then(|()| std::fs::write(path, text))
        .map_err(|error| Failure::Io(format!("{:?}", Text::from(path)), error))
}

/// Prints rows with aligned columns.
pub fn write_table<const N: usize>(out: &mut dyn Write, rows: &[[String; N]]) -> io::Result<()> {
    let widths: [_; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0));
    for row in rows {
        let cells: Vec<_> = row
            .iter()
            .zip(widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width - cell.chars().count()))
            .collect();
        writeln!(out, "{}", cells.join(" ").trim_end())?;
    }
    Ok(())
}

pub fn count(number: impl Display, noun: &str) -> String {
    let number = number.to_string();
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

/// The counts of a dump or a restore.
pub fn totals(report: &Report) -> String {
    let bytes = indicatif::HumanBytes(report.bytes);
    format!(
        "{} in {}, and {} with {bytes}",
        count(report.mounts, "mount"),
        count(report.namespaces, "namespace"),
        count(report.files, "file")
    )
}

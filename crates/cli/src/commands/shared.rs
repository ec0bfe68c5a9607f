//! The flags that `dump` and `restore` have in common, and how both report.

use std::collections::HashMap;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use mountsnap_core::{Code, Error, Finding, NamespaceRef, Plugin, Problem, Report, Text, load_criu_plugins};
use serde::Serialize;

use crate::output::{self, Outcome, say};
use crate::values::{self, bytes};

/// Without `--verbose`, more findings of one sort are only counted.
const MOST_OF_A_SORT: usize = 20;

#[derive(clap::Args, Clone)]
pub struct Shared {
    /// Fail rather than leave anything out or change it
    #[arg(long)]
    pub strict: bool,
    /// Write what was left out or differs to FILE, as JSON
    #[arg(long, value_name = "FILE")]
    report: Option<PathBuf>,
    /// Print the time of each phase, as JSON
    #[arg(long)]
    stats: bool,
    /// Mount these types afresh, although their content cannot be saved; or all
    #[arg(long, value_name = "TYPE,...", value_delimiter = ',', value_parser = bytes(values::text))]
    pub enable_fs: Vec<Text>,
    /// Also keep the extended attributes that match PATTERN
    #[arg(long, value_name = "PATTERN", value_parser = bytes(values::text))]
    pub xattrs_include: Vec<Text>,
    /// Load CRIU's mount plugins from DIR
    #[arg(short = 'L', long, visible_alias = "lib", value_name = "DIR")]
    libdir: Option<PathBuf>,
    /// The host's mount namespace, when mountsnap runs in a container
    #[arg(long, value_name = "PID|FILE", value_parser = bytes(values::namespace))]
    pub host_ns: Option<NamespaceRef>,
    /// Threads for the archives [default: one for each CPU that this process may use]
    #[arg(long, value_name = "N")]
    pub jobs: Option<NonZeroUsize>,
    /// Print every warning and note
    #[arg(short, long, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Print only warnings and errors
    #[arg(short, long, conflicts_with = "verbose")]
    pub quiet: bool,
    /// The report so far, for a failure that comes after it.
    #[arg(skip)]
    told: Arc<OnceLock<Report>>,
}

#[derive(Serialize)]
struct Document<'a> {
    #[serde(flatten)]
    report: &'a Report,
    errors: &'a [Problem],
}

impl Shared {
    pub fn plugins(&self) -> Result<Vec<Arc<dyn Plugin>>, Error> {
        self.libdir.as_deref().map_or(Ok(Vec::new()), load_criu_plugins)
    }

    /// Prints the warnings, the notes and `summary`, and writes the JSON that was asked for.
    pub fn tell(&self, report: &Report, summary: Option<String>) -> Outcome<()> {
        self.list("warning", report.differences.iter());
        if !self.quiet {
            self.list("note", report.notices.iter().filter(|notice| notice.code != Code::Engine || summary.is_none()));
            summary.into_iter().for_each(say);
        }
        self.save(self.told.get_or_init(|| report.clone()), &[])?;
        if self.stats {
            output::print_json(report)?;
        }
        Ok(())
    }

    fn list<'a>(&self, label: &str, findings: impl Iterator<Item = &'a Finding>) {
        let (mut counts, mut unshown) = (HashMap::new(), 0);
        for finding in findings {
            let count = counts.entry(finding.code).and_modify(|count| *count += 1).or_insert(1);
            // Trusting an image's paths is safe only if the operator sees them all.
            if *count <= MOST_OF_A_SORT || self.verbose > 0 || finding.code == Code::PathTrusted {
                say(format_args!("mountsnap: {label}: {}", finding.message));
            } else {
                unshown += 1;
            }
        }
        if unshown > 0 {
            say(format_args!("mountsnap: {label}: {unshown} more like these; -v and --report list them all"));
        }
    }

    fn save(&self, report: &Report, errors: &[Problem]) -> Outcome<()> {
        self.report.iter().try_for_each(|path| output::save_json(path, &Document { report, errors }))
    }

    /// Writes the report of an operation that failed, so that no earlier one is taken for it.
    pub fn failed(&self, error: Error) -> output::Failure {
        let mut report = Report::default();
        report.differences = error.problems().iter().filter_map(|problem| problem.difference.clone()).collect();
        self.save(self.told.get().unwrap_or(&report), error.problems()).err().iter().for_each(output::Failure::print);
        error.into()
    }
}

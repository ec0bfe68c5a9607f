//! `mountsnap hook`, and mountsnap under the name `mountsnap-hook`.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Instant;

use mountsnap_core::{HookOptions, Text, hook};

use crate::output::{Outcome, count, say};
use crate::progress::Bar;
use crate::values::{self, bytes};

/// Save and refill the volumes that CRIU leaves behind, as its action script
///
/// After CRIU's dump, this saves every writable external tmpfs directory, such as a pod's /dev/shm, beside CRIU's
/// files. Before its restore, this refills the sources that runc's config.json or --external names for them. A PATH is
/// a mountpoint in the container.
///
/// CRIU passes no arguments to a script, so give it the link mountsnap-hook. Flags go in MOUNTSNAP_HOOK_OPTIONS, with
/// spaces between them, or in a script that runs `mountsnap hook`.
#[derive(clap::Args)]
#[command(args_override_self = true)]
#[command(after_help = "Examples:
  echo 'action-script /usr/bin/mountsnap-hook' >> /etc/criu/runc.conf
  MOUNTSNAP_HOOK_OPTIONS=--overwrite-volumes runc restore -d --bundle web web")]
pub struct Args {
    /// Save only the external mounts that are named, of any type
    #[arg(long, value_name = "PATH", value_parser = bytes(values::text))]
    save_volume: Vec<Text>,
    /// Neither save nor refill this volume
    #[arg(long, value_name = "PATH", value_parser = bytes(values::text))]
    skip_volume: Vec<Text>,
    /// Refill this source, which is spelt as for CRIU's restore
    #[arg(long, value_name = "mnt[KEY]:SOURCE", value_parser = bytes(values::volume_source))]
    external: Vec<(Text, PathBuf)>,
    /// Take the sources from DIR/config.json [default: the bundle that runc is restoring]
    #[arg(short, long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// Replace the content of a source that is not empty
    #[arg(long)]
    overwrite_volumes: bool,
    /// Also keep the extended attributes that match PATTERN
    #[arg(long, value_name = "PATTERN", value_parser = bytes(values::text))]
    xattrs_include: Vec<Text>,
    /// Threads for the archives [default: one for each CPU that this process may use]
    #[arg(long, value_name = "N")]
    jobs: Option<NonZeroUsize>,
    /// Fail rather than leave anything out
    #[arg(long)]
    strict: bool,
}

/// The flags that come before those of the command line.
pub fn flags_from_environment() -> Vec<OsString> {
    let line = std::env::var_os("MOUNTSNAP_HOOK_OPTIONS").unwrap_or_default();
    let words = line.as_encoded_bytes().split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.map(|word| OsString::from_vec(word.into())).collect()
}

impl Args {
    pub fn run(self) -> Outcome {
        let (started, mut options) = (Instant::now(), HookOptions::from_environment()?);
        options.save_volumes = self.save_volume;
        options.skip_volumes = self.skip_volume;
        options.externals = self.external;
        options.bundle = self.bundle;
        options.overwrite_volumes = self.overwrite_volumes;
        options.xattrs_include = self.xattrs_include;
        options.jobs = self.jobs;
        options.strict = self.strict;
        options.monitor = Bar::new(false).monitor()?;
        let Some(report) = hook(&options)? else { return Ok(0) };
        for (label, findings) in [("warning", &report.differences), ("note", &report.notices)] {
            findings.iter().for_each(|finding| say(format_args!("mountsnap: {label}: {}", finding.message)));
        }
        say(format_args!(
            "mountsnap: {} {}, and {} with {}, in {:.3} s",
            if options.action == "post-dump" { "saved" } else { "refilled" },
            count(report.archives, "volume"),
            count(report.files, "file"),
            indicatif::HumanBytes(report.bytes),
            started.elapsed().as_secs_f64()
        ));
        Ok(0)
    }
}

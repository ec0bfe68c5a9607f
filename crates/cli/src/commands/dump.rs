//! `mountsnap dump`.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use mountsnap_core::{Compression, DumpOptions, Freeze, MountFate, Text, dump, preview_dump};

use super::shared::Shared;
use crate::output::{self, Outcome};
use crate::progress::Bar;
use crate::values::{self, External, bytes};

/// Save the mount namespaces of a process tree, with the content of their tmpfs
///
/// The tree is held still while it is read, and then runs on. A PATH names the mount that is visible there in the root
/// namespace; @ID names any mount by its id.
#[derive(clap::Args)]
#[command(after_help = "Examples:
  mountsnap dump -t 4242 -D checkpoint --external 'mnt[/data]:data' --save-volume /dev/shm
  mountsnap dump -t 4242 -D checkpoint --bundle /srv/web")]
pub struct Args {
    /// The root of the process tree
    #[arg(short = 't', long = "tree", value_name = "PID", value_parser = clap::value_parser!(u32).range(1..=i32::MAX.into()))]
    pid: u32,
    /// The image directory, which is made if it is missing
    #[arg(short = 'D', long, value_name = "DIR", required_unless_present = "dry_run")]
    images_dir: Option<PathBuf>,
    /// Declare the externals that DIR/config.json lists, with runc's keys
    #[arg(short, long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// What restore will be given: mnt[PATH]:KEY for a mount, dev[MAJOR/MINOR]:KEY for a block device
    #[arg(long, value_name = "SPEC", value_parser = bytes(values::dump_external))]
    external: Vec<External>,
    /// The same as --external mnt[PATH]:KEY
    #[arg(short = 'M', long, value_name = "PATH:KEY", value_parser = bytes(values::ext_mount_map))]
    ext_mount_map: Vec<External>,
    /// Leave out this mount and all below it
    #[arg(long, value_name = "PATH", value_parser = bytes(values::text))]
    skip_mnt: Vec<Text>,
    /// Also save the content of this external mount
    #[arg(long, value_name = "PATH", value_parser = bytes(values::text))]
    save_volume: Vec<Text>,
    /// Hold the tree with this cgroup's freezer instead of ptrace
    #[arg(long, value_name = "DIR")]
    freeze_cgroup: Option<PathBuf>,
    /// Let the tree run while it is read
    #[arg(long, conflicts_with = "freeze_cgroup")]
    no_freeze: bool,
    /// How long the tree may take to stop
    #[arg(long, value_name = "SECONDS", default_value_t = 10)]
    timeout: u64,
    /// The format of the archives; CRIU reads only gzip
    #[arg(long, value_name = "FORMAT", default_value = "gzip")]
    compress: Format,
    /// The compression level [default: the fastest]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    level: Option<i32>,
    /// Replace an earlier image in DIR, once the new one is whole
    #[arg(long)]
    force: bool,
    /// Show each mount's fate and every blocker, and write nothing
    #[arg(long)]
    dry_run: bool,
    /// Accepted as CRIU does; the tree always runs on
    #[arg(short = 'R', long)]
    leave_running: bool,
    #[command(flatten)]
    shared: Shared,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Gzip,
    Zstd,
    None,
}

impl Args {
    pub fn run(self) -> Outcome {
        let (started, bar) = (Instant::now(), Bar::new(!self.shared.quiet));
        let options = self.options(&bar)?;
        if self.dry_run {
            let preview = preview_dump(&options).map_err(|error| self.shared.failed(error))?;
            print_fates(&preview.mounts)?;
            self.shared.tell(&preview.report, None)?;
            return preview.blockers.map_or(Ok(0), |blockers| Err(self.shared.failed(blockers)));
        }
        let dumped = dump(&options);
        bar.clear();
        let report = dumped.map_err(|error| self.shared.failed(error))?;
        let frozen = report.frozen_seconds.map_or("not frozen".into(), |seconds| format!("frozen for {seconds:.3} s"));
        let (size, seconds) = (indicatif::HumanBytes(report.archive_bytes), started.elapsed().as_secs_f64());
        self.shared.tell(
            &report,
            Some(format!("Dumped {} ({size} stored) in {seconds:.3} s, {frozen}.", output::totals(&report))),
        )?;
        Ok(0)
    }

    fn options(&self, bar: &Bar) -> Outcome<DumpOptions> {
        let (shared, mut options) =
            (self.shared.clone(), DumpOptions::new(self.pid, self.images_dir.clone().unwrap_or_default()));
        for external in self.external.iter().chain(&self.ext_mount_map).cloned() {
            match external {
                External::Mount(path, key) => options.externals.push((path, key)),
                External::Device(name, key) => {
                    options.devices.extend(values::device_number(&name).map(|number| (number, key)))
                }
                External::Found => options.found_by_path = true,
            }
        }
        options.bundle = self.bundle.clone();
        options.skip = self.skip_mnt.clone();
        options.save_volumes = self.save_volume.clone();
        options.freeze = self
            .freeze_cgroup
            .clone()
            .map_or(if self.no_freeze { Freeze::None } else { Freeze::Ptrace }, Freeze::Cgroup);
        options.timeout = Duration::from_secs(self.timeout);
        options.compression = match self.compress {
            Format::Gzip => Compression::Gzip,
            Format::Zstd => Compression::Zstd,
            Format::None => Compression::None,
        };
        options.level = self.level;
        options.force = self.force;
        options.plugins = shared.plugins()?;
        options.enable_fs = shared.enable_fs;
        options.xattrs_include = shared.xattrs_include;
        options.host_namespace = shared.host_ns;
        options.jobs = shared.jobs;
        options.strict = shared.strict;
        options.monitor = bar.monitor()?;
        Ok(options)
    }
}

fn print_fates(mounts: &[MountFate]) -> std::io::Result<()> {
    let row = |mount: &MountFate| {
        let key = mount.key.as_ref().map(Text::to_string).unwrap_or_default();
        [
            mount.target.to_string(),
            mount.fstype.to_string(),
            mount.id.to_string(),
            mount.namespace.to_string(),
            mount.fate.to_string(),
            key,
        ]
    };
    let heading = ["TARGET", "FSTYPE", "ID", "NAMESPACE", "FATE", "KEY"].map(String::from);
    output::print(|out| {
        output::write_table(out, &[heading].into_iter().chain(mounts.iter().map(row)).collect::<Vec<_>>())
    })
}

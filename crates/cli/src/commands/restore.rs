//! `mountsnap restore`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use mountsnap_core::{
    Allow, Code, Destination, Engine, ErrorKind, IdRange, NamespaceKind, NamespaceRef, Report, RestoreOptions, Text,
    preview_restore, restore,
};
use rustix::process::{Pid, Signal, kill_process};

use super::shared::Shared;
use crate::output::{self, Failure, Outcome};
use crate::progress::Bar;
use crate::values::{self, External, LimitArgs, bytes};

/// The status for a failure of our own, when another program's status could be expected.
pub const OUR_FAILURE: u8 = 125;

/// Build the mount namespaces of an image again
///
/// The result is exact, or a warning says what differs. Say where it goes with a COMMAND, -d, --pin or --into.
#[derive(clap::Args)]
#[command(group = clap::ArgGroup::new("where").args(["command", "detach", "pin", "into"]))]
#[command(group = clap::ArgGroup::new("goal").args(["command", "detach", "pin", "into", "dry_run"]).multiple(true).required(true))]
#[command(after_help = "Examples:
  mountsnap restore -D checkpoint --root /srv/rootfs --external 'mnt[data]:/srv/data' -- sh
  mountsnap restore -D checkpoint --bundle /srv/web -d --pidfile sandbox.pid

Exit status: 0, or 1 on failure and 2 for bad usage. With a COMMAND: its own status, 128+N for
signal N, 125 if mountsnap fails, 126 if it cannot be executed and 127 if it is not found.")]
pub struct Args {
    /// The image: a directory that mountsnap or CRIU wrote, or a checkpoint archive
    #[arg(short = 'D', long, value_name = "DIR")]
    images_dir: PathBuf,
    /// Take the root, the sources, the masks and the id maps from DIR/config.json, unless flags give them
    #[arg(short, long, value_name = "DIR")]
    bundle: Option<PathBuf>,
    /// The source of the root mount
    #[arg(short, long, value_name = "DIR")]
    root: Option<PathBuf>,
    /// A source: mnt[KEY]:PATH for a mount, dev[KEY]:PATH for a block device, mnt[] to trust the host paths in the image
    #[arg(long, value_name = "SPEC", value_parser = bytes(values::external))]
    external: Vec<External>,
    /// The same as --external mnt[KEY]:PATH
    #[arg(short = 'M', long, value_name = "KEY:PATH", value_parser = bytes(values::ext_mount_map))]
    ext_mount_map: Vec<External>,
    /// Leave an idle process in the restored namespaces; killing it frees them
    #[arg(short = 'd', long = "restore-detached")]
    detach: bool,
    /// Write its id to FILE instead of printing it
    #[arg(long, value_name = "FILE", requires = "detach", conflicts_with_all = ["command", "pin", "into"])]
    pidfile: Option<PathBuf>,
    /// Bind the namespaces to DIR/mnt, DIR/mnt-ID and DIR/user
    #[arg(long, value_name = "DIR")]
    pin: Option<PathBuf>,
    /// Attach the tree inside this mount namespace
    #[arg(long, value_name = "PID|FILE", requires = "at", value_parser = bytes(values::namespace))]
    into: Option<NamespaceRef>,
    /// Where --into attaches it
    #[arg(long, value_name = "PATH", requires = "into", conflicts_with_all = ["command", "pin", "detach"])]
    at: Option<PathBuf>,
    /// Which namespace of the image --into takes [default: the root namespace]
    #[arg(long, value_name = "ID", requires = "at", conflicts_with_all = ["command", "pin", "detach"])]
    namespace: Option<u32>,
    /// Join this user, pid, ipc, net or cgroup namespace instead of making a fresh one
    #[arg(short = 'J', long, value_name = "TYPE:PID|FILE", value_parser = bytes(values::join))]
    join_ns: Vec<(NamespaceKind, NamespaceRef)>,
    /// Give the user namespace this uid map instead of the recorded one
    #[arg(long, value_name = "INNER:OUTER:COUNT", value_delimiter = ',', value_parser = values::id_range)]
    map_users: Vec<IdRange>,
    /// The same for groups
    #[arg(long, value_name = "INNER:OUTER:COUNT", value_delimiter = ',', value_parser = values::id_range)]
    map_groups: Vec<IdRange>,
    /// Which calls to build with
    #[arg(long, default_value = "auto")]
    engine: EngineChoice,
    /// The same as --engine v1
    #[arg(long, conflicts_with = "engine")]
    mntns_compat_mode: bool,
    /// Make the mountpoints that the root or a volume lacks
    #[arg(long)]
    create_mountpoints: bool,
    /// Replace the content of a saved volume's source, if it is not empty
    #[arg(long)]
    overwrite_volumes: bool,
    /// Replace the value of SELinux's context= option
    #[arg(long, value_name = "CONTEXT", value_parser = bytes(values::text))]
    lsm_mount_context: Option<Text>,
    /// Let the image have this power over the host
    #[arg(long, value_name = "KIND,...", value_delimiter = ',')]
    allow: Vec<Power>,
    /// Print the plan, and mount nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    limits: LimitArgs,
    #[command(flatten)]
    shared: Shared,
    /// Run this in the restored root namespace, and exit with its status
    #[arg(last = true)]
    command: Vec<OsString>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum EngineChoice {
    /// The best that works here
    Auto,
    /// The mount calls of Linux 5.15 and later
    V2,
    /// mount(2) alone
    V1,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Power {
    /// A writable sysfs, cgroup, debugfs or proc that the host shares
    HostViews,
    /// Usable device nodes beyond a runtime's default set
    Devices,
    /// A user namespace that maps an id to the host's root
    HostRoot,
    /// All of these
    All,
}

/// Whether a command line, which may be wrong otherwise, asks to run a command.
pub fn is_running_a_command(mut words: impl Iterator<Item = OsString>) -> bool {
    words.nth(1).is_some_and(|word| word == "restore") && words.any(|word| word == "--")
}

impl Args {
    pub fn run(self) -> Outcome {
        match self.restore() {
            Err(failure) if !self.command.is_empty() => Ok(failure.exit(match &failure {
                Failure::Library(error) if error.kind() == ErrorKind::CommandNotFound => 127,
                Failure::Library(error) if error.kind() == ErrorKind::CommandNotExecutable => 126,
                _ => OUR_FAILURE,
            })),
            outcome => outcome,
        }
    }

    fn restore(&self) -> Outcome {
        let (started, bar) = (Instant::now(), Bar::new(!self.shared.quiet));
        let mut options = self.options(&bar)?;
        if self.dry_run {
            let preview = preview_restore(&options).map_err(|error| self.shared.failed(error))?;
            output::print(|out| preview.steps.iter().try_for_each(|step| writeln!(out, "{step}")))?;
            return self.shared.tell(&preview.report, None).map(|()| 0);
        }
        let (shared, shown) = (self.shared.clone(), bar.clone());
        // By now the tree exists, and a report that cannot be written does not undo that.
        let tell = Arc::new(move |report: &Report| {
            shown.clear();
            let engine =
                report.notices.iter().find(|notice| notice.code == Code::Engine).map_or("", |notice| &notice.message);
            let summary =
                format!("Restored {} in {:.3} s ({engine}).", output::totals(report), started.elapsed().as_secs_f64());
            shared.tell(report, Some(summary)).err().iter().for_each(Failure::print);
        });
        options.monitor.ready = Some(tell.clone());
        let restored = restore(&options).inspect_err(|_| bar.clear()).map_err(|error| self.shared.failed(error))?;
        if let Some(status) = restored.exit_status {
            return Ok(status as u8);
        }
        tell(&restored.report);
        if let Some(pid) = restored.pid.filter(|_| self.pidfile.is_none()) {
            // Without its id, nobody could find the process to end it.
            let end_it = |_: &std::io::Error| _ = Pid::from_raw(pid as i32).map(|pid| kill_process(pid, Signal::KILL));
            output::print(|out| writeln!(out, "{pid}")).inspect_err(end_it)?;
        }
        Ok(0)
    }

    fn destination(&self) -> Destination {
        match (&self.pin, self.into.clone().zip(self.at.clone())) {
            (Some(directory), _) => Destination::Pin(directory.clone()),
            (_, Some((namespace, at))) => Destination::Into { namespace, at },
            _ if self.command.is_empty() => Destination::Detach { pidfile: self.pidfile.clone() },
            _ => Destination::Command(self.command.clone()),
        }
    }

    fn options(&self, bar: &Bar) -> Outcome<RestoreOptions> {
        let (shared, mut options) = (self.shared.clone(), RestoreOptions::new(&self.images_dir, self.destination()));
        for external in self.external.iter().chain(&self.ext_mount_map).cloned() {
            match external {
                External::Mount(key, path) => options.externals.push((key, path.as_path().into())),
                External::Device(key, path) => options.devices.push((key, path.as_path().into())),
                External::Found => options.trust_paths = true,
            }
        }
        options.bundle = self.bundle.clone();
        options.root = self.root.clone();
        options.engine = match self.engine {
            EngineChoice::Auto => self.mntns_compat_mode.then_some(Engine::V1),
            EngineChoice::V2 => Some(Engine::V2),
            EngineChoice::V1 => Some(Engine::V1),
        };
        for power in &self.allow {
            options.allow.extend(match power {
                Power::HostViews => &[Allow::HostViews][..],
                Power::Devices => &[Allow::Devices],
                Power::HostRoot => &[Allow::HostRoot],
                Power::All => &[Allow::HostViews, Allow::Devices, Allow::HostRoot],
            });
        }
        options.join = self.join_ns.clone();
        options.map_users = self.map_users.clone();
        options.map_groups = self.map_groups.clone();
        options.namespace = self.namespace;
        options.create_mountpoints = self.create_mountpoints;
        options.overwrite_volumes = self.overwrite_volumes;
        options.lsm_mount_context = self.lsm_mount_context.clone();
        options.limits = self.limits.limits();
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

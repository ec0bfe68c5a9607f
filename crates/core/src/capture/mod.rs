//! Finds and freezes a process tree, reads and classifies its mounts, and saves them.

mod binfmt;
mod classify;
mod coverage;
mod freeze;
mod ids;
mod inspect;
mod layers;
mod live;
mod options;
mod peel;
mod requests;
mod save;
mod tasks;
mod unlinked;
mod views;

use std::collections::HashSet;
use std::time::Instant;

use serde::{Deserialize, Serialize};

pub use self::classify::Blocker;
use self::classify::Requests;
pub use self::freeze::Freeze;
use self::inspect::Inspection;
use self::live::{Host, Live};
pub use self::options::DumpOptions;
use self::save::Saver;
use self::tasks::Scanner;
pub use self::tasks::stat_fields;
pub use self::views::visit_views;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::fate::MountFate;
use crate::host::HostMounts;
use crate::image::Writer;
use crate::kernel::process;
use crate::kernel::procfs::Proc;
use crate::model::{MountId, Provenance, Snapshot, Suppliers, Supply, Tree};
use crate::plugin::{Session, Stage};
use crate::report::Report;
use crate::worker::{self, Link};

/// Saves the mount namespaces of a process tree, with the content of their tmpfs file systems. The tree runs on.
///
/// On failure the image directory is as it was.
pub fn dump(options: &DumpOptions) -> Result<Report> {
    worker::run(&options.monitor, |link| Ok(run(options, link, Mode::Dump)?.report))
}

/// The outcome of [`preview_dump`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct DumpPreview {
    /// What would be left out, as far as that is known without reading any file.
    pub report: Report,
    /// What would become of each mount, in the order of mountinfo.
    pub mounts: Vec<MountFate>,
    /// Why the dump would fail, if it would.
    pub blockers: Option<Error>,
}

/// Shows what [`dump`] would do with each mount. It freezes nothing, writes nothing and calls no plugin.
pub fn preview_dump(options: &DumpOptions) -> Result<DumpPreview> {
    let Capture { snapshot, blockers, report } = capture(options, Mode::Look)?;
    let blocked = blockers.iter().map(|blocker| blocker.mount).collect();
    let mounts = MountFate::list(&Tree::new(&snapshot)?, &blocked);
    let inexact = report.require_exact(options.strict).err();
    Ok(DumpPreview {
        report,
        mounts,
        blockers: Error::all(blockers.into_iter().map(|blocker| blocker.error).chain(inexact)).err(),
    })
}

/// What a dump would find.
#[derive(Serialize, Deserialize)]
pub(crate) struct Capture {
    pub snapshot: Snapshot,
    pub blockers: Vec<Blocker>,
    pub report: Report,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Dump,
    /// Writes nothing, freezes nothing and calls no plugin.
    Look,
    /// Writes the archives in spite of blockers, for a reader that has the snapshot already.
    Content,
}

pub(crate) fn capture(options: &DumpOptions, mode: Mode) -> Result<Capture> {
    worker::run(&options.monitor, |link| run(options, link, mode))
}

fn run(options: &DumpOptions, link: &Link, mode: Mode) -> Result<Capture> {
    let (proc, mut report, mut clock) = (Proc::open()?, Report::default(), Instant::now());
    process::allow_many_files()?;
    let mut writer = (mode != Mode::Look).then(|| Writer::begin(&proc, &options.images, options.force)).transpose()?;
    let host = Host::read(&proc, options.host_namespace.as_ref())?;
    let host_mounts = HostMounts::new(&host.table)?;
    report.end_phase("prepare", &mut clock);

    let (stopped, how) = (Instant::now(), if mode == Mode::Look { &Freeze::None } else { &options.freeze });
    let (members, hold) =
        freeze::hold(&proc, Scanner::new(&proc, options.pid, host.mount_namespaces.clone()), how, options.timeout)?;
    report.end_phase("freeze", &mut clock);

    let mut live = Live::read(&proc, &host, &members)?;
    report.differences.append(&mut live.findings);
    let full = Tree::new(&live.snapshot).cannot(|| "read the tree's mounts, which may be changing")?;
    let requests = requests::resolve(&proc, &live, &full, options)?;
    let mut kept = classify::apply_requests(&full, &host_mounts, &requests, &mut report);
    if let Some(writer) = writer.as_mut().filter(|_| !options.plugins.is_empty()) {
        offer_to_plugins(options, writer, &mut kept)?;
    }
    classify::find_externals(&mut kept, &full, &host_mounts, &live.foreign_cgroups, &mut report);
    check_volumes(&kept, &full, &requests)?;
    let mut blockers = classify::blockers(&Tree::index(&kept)?, &full, &requests, &mut report);
    let inspection = Inspection::run(&proc, &live, &full, &kept)?;
    blockers.extend(inspection.apply(&mut kept, &live, &full, &requests.enabled, &mut report));
    blockers.extend(layers::check(&proc, &live, &full, &mut kept, &mut report)?);
    ids::translate_options(&mut kept, &live, &mut report);
    classify::foresee_differences(&kept, &requests, &mut report);
    let (views, hidden) = coverage::choose_views(&kept, &full, &inspection, &mut report);
    blockers.extend(hidden);
    (report.namespaces, report.mounts) = (kept.namespaces.len(), kept.mounts.len());
    report.end_phase("mounts", &mut clock);

    if let Some(mut writer) = writer {
        Error::all(blockers.iter().filter(|_| mode == Mode::Dump).map(|blocker| blocker.error.clone()))?;
        report.require_exact(options.strict)?;
        Saver {
            proc: &proc,
            live: &live,
            full: &full,
            options,
            link,
            writer: &mut writer,
            kept: &mut kept,
            report: &mut report,
        }
        .save(&views, &requests.volumes)?;
        report.differences.extend(unlinked::find(&proc, &members, &kept));
        hold.release()?;
        report.frozen_seconds = (*how != Freeze::None).then(|| stopped.elapsed().as_secs_f64());
        report.end_phase("archive", &mut clock);

        report.require_exact(options.strict)?;
        writer.finish(&kept, options.found_by_path, || link.commit())?;
        report.end_phase("sync", &mut clock);
    }
    Ok(Capture { snapshot: kept, blockers, report })
}

fn offer_to_plugins(options: &DumpOptions, writer: &mut Writer, kept: &mut Snapshot) -> Result<()> {
    let images = writer.directory().try_clone_to_owned().cannot(|| "open the image directory for plugins")?;
    let images = std::os::fd::AsFd::as_fd(&images);
    let claimed = writer.adopt_files(|| {
        let (mut session, mut claimed) = (Session::begin(&options.plugins, Stage::Dump, images)?, HashSet::new());
        for mount in classify::made(kept) {
            if session
                .offer(|plugin| plugin.dump(mount.id.0, mount.mountpoint.as_path(), images))
                .cannot(|| format!("save {mount}"))?
            {
                claimed.insert(mount.id);
            }
        }
        session.succeeded = true;
        Ok(claimed)
    })?;
    kept.mounts
        .iter_mut()
        .filter(|mount| claimed.contains(&mount.id))
        .for_each(|mount| mount.extra.supply = Some(Supply::Plugin));
    Ok(())
}

/// Restore refills a volume through the source that is supplied for its key, so it must have one.
fn check_volumes(kept: &Snapshot, full: &Tree, requests: &Requests) -> Result<()> {
    let is_skipped = |id: &&MountId| !kept.mounts.iter().any(|mount| mount.id == **id);
    Error::all(requests.volumes.iter().filter(is_skipped).map(|&id| {
        Error::new(ErrorKind::Argument, format!("cannot save {} as a volume", full.mount(id)))
            .cause("it is skipped")
            .remedy("leave out --save-volume or --skip-mnt")
    }))?;
    let suppliers = Suppliers::new(kept);
    let has_key =
        |mount| matches!(suppliers.of(mount), Provenance::Supplied(Supply::Declared { .. } | Supply::Found { .. }));
    Error::all(kept.mounts.iter().filter(|mount| requests.volumes.contains(&mount.id) && !has_key(mount)).map(
        |mount| {
            Error::new(ErrorKind::Argument, format!("cannot save {mount} as a volume"))
                .cause("it is not an external with a key of its own")
                .remedy(format!("leave out --save-volume, or add --external 'mnt[{}]:KEY'", mount.mountpoint))
        },
    ))
}

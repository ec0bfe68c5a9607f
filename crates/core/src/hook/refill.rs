//! `pre-restore`: no task exists yet. Every volume is refilled, or none is.

use std::collections::HashSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use mountsnap_archive::{self as archiver, ExtractOptions};
use rustix::io;

use super::caller::Criu;
use super::index::{Index, Volume};
use super::{HookOptions, is_named};
use crate::bundle::{Bundle, Kind};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::guardian::Guardian;
use crate::image::{Image, Store};
use crate::kernel::procfs::Proc;
use crate::kernel::{file, process};
use crate::limits::Limits;
use crate::model::{Mount, path};
use crate::report::{Code, Finding, Report};
use crate::text::Text;
use crate::volume::{self, Refill};
use crate::worker::Link;

/// A saved volume, and the directory that it goes to.
struct Target<'a> {
    volume: &'a Volume,
    mount: &'a Mount,
    path: Text,
    directory: OwnedFd,
    /// Whether what it holds may be replaced.
    overwrite: bool,
}

pub fn refill(proc: &Proc, link: &Link, criu: Option<&Criu>, options: &HookOptions) -> Result<Option<Report>> {
    let (store, limits) = (Store::open(&options.images)?, Limits::default());
    let index = Index::read(&store, &limits)?.filter(|index| !index.volumes.is_empty());
    let Some(index) = index.filter(|_| !criu.is_some_and(Criu::has_refilled)) else { return Ok(None) };
    let (Image { snapshot, store, .. }, mut report) = (Image::read(store, &limits)?, Report::default());
    let bundle = options.bundle.clone().or_else(|| criu?.bundle(proc)).as_deref().map(Bundle::read).transpose()?;

    let (mut targets, mut problems, mut taken) = (Vec::new(), Vec::new(), HashSet::new());
    for volume in &index.volumes {
        let found = volume.position_in(&snapshot).and_then(|position| {
            let mount = &snapshot.mounts[position];
            let Some(path) = source(volume, mount, bundle.as_ref(), options, &mut report)? else { return Ok(None) };
            Target::open(volume, mount, path, bundle.as_ref(), options.overwrite_volumes, &mut taken).map(Some)
        });
        targets.extend(found.map_err(|problem| problems.push(problem)).ok().flatten());
    }
    Error::all(problems)?;
    report.require_exact(options.strict)?;

    process::allow_many_files()?;
    let (guardian, mut refills) = (Guardian::start(proc)?, Vec::new());
    for Target { volume, mount, path, directory, overwrite } in targets {
        let fill = |top: BorrowedFd| {
            let name = &volume.file.name;
            let (member, mut settings) = (store.member(name)?, ExtractOptions::default());
            volume.file.check_size(name, member.len)?;
            // CRIU is about to run this image's code as root, so a device node adds no power.
            (settings.allow_devices, settings.jobs, settings.progress) = (true, options.jobs, link.archive_progress());
            settings.xattrs_include = options.xattrs_include.iter().map(|pattern| pattern.as_path().into()).collect();
            let summary = archiver::extract(member.input(), top, &settings).cannot(|| format!("unpack {name:?}"))?;
            report.mounts += 1;
            report.add_archive(mount, &summary);
            volume.file.check_crc(name, summary.checksum)
        };
        refills.push(Refill::run(directory, &path, overwrite, &guardian, fill)?);
    }
    report.require_exact(options.strict)?;
    link.commit()?;
    // Only a second firing needs the note, so its lack must not fail a restore from a read-only directory.
    if let Some(Err(cause)) = criu.map(Criu::note_refill) {
        let message = format!("if CRIU fires the hook again, it will need a writable work directory: {cause}");
        report.notices.push(Finding::new(Code::HookUnrecorded, message));
    }
    guardian.forget()?;
    guardian.finish().map(|()| Some(report))
}

/// Where the operator or the runtime says that `volume` is now. `None` if it is not to be refilled.
fn source(
    volume: &Volume,
    mount: &Mount,
    bundle: Option<&Bundle>,
    options: &HookOptions,
    report: &mut Report,
) -> Result<Option<Text>> {
    let leads_to_it =
        |name: &Text| bundle.is_some_and(|bundle| bundle.resolve(name).is_ok_and(|to| to == volume.mountpoint));
    if is_named(&options.skip_volumes, &volume.mountpoint) || options.skip_volumes.iter().any(leads_to_it) {
        report.notices.push(Finding::about(mount, Code::Skipped, "is not refilled, as asked"));
        return Ok(None);
    }
    if let Some((_, path)) = options.externals.iter().rfind(|(key, _)| *key == volume.key) {
        return Ok(Some(path.clone().into()));
    }
    match bundle.and_then(|bundle| bundle.bind(&volume.key)) {
        Some((bind, source)) if !bind.is_read_only => Ok(Some(source.clone())),
        Some(_) => {
            let message = "is not refilled, since config.json makes it read-only";
            report.differences.push(Finding::about(mount, Code::ContentLeftOut, message));
            Ok(None)
        }
        None => Err(Error::new(ErrorKind::Argument, format!("cannot refill {mount}"))
            .cause(if bundle.is_some() { "config.json has no bind there" } else { "no source was given for it" })
            .remedy(format!(
                "give the hook --external 'mnt[{}]:PATH', --bundle DIR or --skip-volume '{}'",
                volume.key, volume.mountpoint
            ))),
    }
}

impl<'a> Target<'a> {
    /// `taken` holds the device and inode of the targets so far.
    fn open(
        volume: &'a Volume,
        mount: &'a Mount,
        path: Text,
        bundle: Option<&Bundle>,
        overwrite: bool,
        taken: &mut HashSet<(u64, u64)>,
    ) -> Result<Self> {
        let action = || format!("refill the volume {path:?}");
        let directory = file::open_path(path.as_path()).and_then(file::open_directory).cannot(action)?;
        let stat = rustix::fs::fstat(&directory).cannot(action)?;
        if !taken.insert((stat.st_dev, stat.st_ino)) {
            return Err(Error::new(ErrorKind::Argument, format!("cannot {}", action()))
                .cause(format!("it is the source of {mount} and of another volume"))
                .remedy("supply one for each"));
        }
        let places = bundle.map_or(Vec::new(), |bundle| places_in(bundle, volume, &path));
        let is_occupied = volume::is_occupied(directory.as_fd()).cannot(action)?;
        if is_occupied && !overwrite && !holds_only_mountpoints(&directory, b"", &places).cannot(action)? {
            return Err(volume::occupied(&path));
        }
        Ok(Self { volume, mount, path, directory, overwrite: overwrite || is_occupied })
    }
}

/// What runc needs in a volume before it starts CRIU: a place for each mount on it, and each part that is bound elsewhere.
fn places_in(bundle: &Bundle, volume: &Volume, top: &Text) -> Vec<Text> {
    let real = |path: &Text| path.as_path().canonicalize().ok().map(Text::from);
    let parts = bundle.mounts.iter().filter_map(|other| {
        let Kind::Bind { source, .. } = &other.kind else { return None };
        path::below(&real(source)?, &real(top)?).map(Text::from)
    });
    let mountpoints = bundle.mounts.iter().filter_map(|inner| path::below(&inner.destination, &volume.key));
    mountpoints.map(Text::from).chain(parts).collect()
}

/// Whether it holds nothing but empty files and directories at those `places`.
fn holds_only_mountpoints(top: &OwnedFd, below: &[u8], places: &[Text]) -> io::Result<bool> {
    let entry = file::walk(top, below)?;
    if !file::is_directory(&entry)? {
        return Ok(file::kind(&entry)?.is_file() && rustix::fs::fstat(&entry)?.st_size == 0);
    }
    for name in file::names(&entry)? {
        let inner = path::join(below, &name);
        let is_on_the_way = places.iter().any(|place| path::below(place, &inner).is_some());
        if !is_on_the_way || !holds_only_mountpoints(top, &inner, places)? {
            return Ok(false);
        }
    }
    Ok(true)
}

//! `post-dump`: the tasks are still stopped, and CRIU's own images say which mounts are external.

use std::collections::HashSet;
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use mountsnap_archive::{self as archiver, CreateOptions, Root};
use rustix::fs::{self, Mode, OFlags, ResolveFlags};

use super::caller::Criu;
use super::index::{self, Index, Volume};
use super::{HookOptions, is_named, not_run_by_criu};
use crate::bundle::is_masked_file;
use crate::capture::visit_views;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::filesystems::{self, Method};
use crate::guardian::{Guardian, Undo};
use crate::image::{FileSum, Image, Store, names};
use crate::kernel::procfs::Proc;
use crate::kernel::{file, process};
use crate::limits::Limits;
use crate::model::{Mount, MountFlags, Snapshot, path};
use crate::report::{Code, Finding, Report};
use crate::text::Text;
use crate::worker::Link;

const UNFINISHED_INDEX: &str = "mountsnap-volumes-unfinished.json";

pub fn save(proc: &Proc, link: &Link, criu: Option<&Criu>, options: &HookOptions) -> Result<Option<Report>> {
    let pid = options.pid.ok_or_else(|| not_run_by_criu("CRTOOLS_INIT_PID"))?;
    let (store, limits, run) = (Store::open(&options.images)?, Limits::default(), criu.map(|criu| criu.run.clone()));
    if run.is_some() && Index::read(&store, &limits).ok().flatten().is_some_and(|index| index.run == run) {
        return Ok(None);
    }
    let directory = store.directory()?;
    remove_earlier(directory).cannot(|| "remove the volumes of an earlier dump")?;
    let namespace_of = |task: &str| proc.namespace_id(task, "mnt").cannot(|| format!("examine process {task}"));
    if namespace_of(&pid.to_string())? == namespace_of("self")? {
        return Ok(None);
    }
    let (snapshot, mut report) = (Image::open(&options.images, &limits)?.snapshot, Report::default());
    let mountpoints = |names: &[Text]| names.iter().map(|name| mountpoint_named(proc, pid, &snapshot, name)).collect();
    let (save_volumes, skip_volumes) = (mountpoints(&options.save_volumes), mountpoints(&options.skip_volumes));
    let chosen = choose(&snapshot, &HookOptions { save_volumes, skip_volumes, ..options.clone() }, &mut report)?;
    if chosen.is_empty() {
        return Ok((!report.notices.is_empty()).then_some(report));
    }

    process::allow_many_files()?;
    let mut saver = Saver { directory, guardian: Guardian::start(proc)?, link, options, report };
    let mut volumes = Vec::new();
    visit_views(proc, pid, &chosen, |mount, view| {
        let key = chosen.iter().find(|chosen| chosen.id == mount.id).and_then(|chosen| chosen.key());
        let volume = |file| Volume {
            mount: mount.id,
            mountpoint: mount.mountpoint.clone(),
            key: key.cloned().unwrap_or_default(),
            file,
        };
        volumes.extend(saver.archive(mount, view)?.map(volume));
        Ok(())
    })?;
    saver.finish(&Index::new(run, index::inventory_checksum(&store)?, volumes)).map(Some)
}

/// CRIU overwrites the files of an earlier dump, whose volumes must not pass for this one's.
fn remove_earlier(directory: BorrowedFd) -> rustix::io::Result<()> {
    let mut earlier: Vec<_> = file::names(directory)?;
    earlier.retain(|name| name.starts_with(b"mountsnap-volume"));
    earlier.sort_by_key(|name| **name != *index::NAME.as_bytes());
    earlier.iter().try_for_each(|name| file::remove(directory, name))
}

/// The mountpoint that `name` leads to in the container, or else `name` itself.
fn mountpoint_named(proc: &Proc, pid: u32, snapshot: &Snapshot, name: &Text) -> Text {
    let how = OFlags::PATH | OFlags::CLOEXEC;
    let found = fs::openat(proc, format!("{pid}/root"), how, Mode::empty())
        .and_then(|root| fs::openat2(root, &**name, how, Mode::empty(), ResolveFlags::IN_ROOT))
        .and_then(file::mount_of);
    snapshot.mounts.iter().find(|mount| found == Ok((mount.id, true))).map_or(name, |mount| &mount.mountpoint).clone()
}

/// The externals to save, without those that show only what another does.
fn choose<'a>(snapshot: &'a Snapshot, options: &HookOptions, report: &mut Report) -> Result<Vec<&'a Mount>> {
    let mut externals: Vec<_> = snapshot.mounts.iter().filter(|mount| mount.key().is_some()).collect();
    let is_unknown = |name: &&Text| externals.iter().all(|mount| mount.mountpoint.as_path() != name.as_path());
    Error::all(options.save_volumes.iter().filter(is_unknown).map(|name| {
        Error::new(
            ErrorKind::Argument,
            format!("--save-volume names {name:?}, which is not an external mount of the tree"),
        )
        .remedy("name a bind by its mountpoint in the container")
    }))?;
    // One setting may serve many containers, so this is no error.
    for name in options.skip_volumes.iter().filter(is_unknown) {
        let message = format!("--skip-volume names {name:?}, which is not an external mount of the tree");
        report.notices.push(Finding::new(Code::ArgumentUnused, message));
    }

    externals.sort_by_key(|mount| mount.root.len());
    let (mut chosen, mut shown) = (Vec::new(), HashSet::new());
    let mut unsaved = Vec::new();
    for mount in externals.into_iter().filter(|mount| !mount.deleted) {
        // A masked file is a bind from a tmpfs too.
        let is_tmpfs =
            filesystems::method(&snapshot.superblock(mount).fstype) == Some(Method::Content) && !is_masked_file(mount);
        // Nothing in the container wrote to a read-only volume, which as a rule holds secrets that the host puts back.
        let is_wanted = match options.save_volumes.is_empty() {
            true => is_tmpfs && !mount.flags.contains(MountFlags::READ_ONLY),
            false => is_named(&options.save_volumes, &mount.mountpoint),
        };
        if !is_wanted || is_named(&options.skip_volumes, &mount.mountpoint) {
            unsaved.extend(is_tmpfs.then_some(mount));
        } else if !is_shown(&shown, mount) {
            shown.insert((mount.device, &*mount.root));
            chosen.push(mount);
        }
    }
    for mount in unsaved.into_iter().filter(|mount| !is_shown(&shown, mount)) {
        report.notices.push(Finding::about(mount, Code::VolumeNotSaved, "is an external tmpfs, and is not saved"));
    }
    Ok(chosen)
}

fn is_shown(shown: &HashSet<(crate::model::Device, &[u8])>, mount: &Mount) -> bool {
    path::ancestors(&mount.root).any(|root| shown.contains(&(mount.device, root)))
}

struct Saver<'a> {
    directory: BorrowedFd<'a>,
    /// Removes every file again, unless the index is finished.
    guardian: Guardian,
    link: &'a Link,
    options: &'a HookOptions,
    report: Report,
}

impl Saver<'_> {
    fn create(&self, name: &Text) -> Result<File> {
        self.guardian.remember(Undo::RemoveAll(name.clone()), self.directory)?;
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        fs::openat(self.directory, &**name, flags, Mode::from(0o600))
            .map(File::from)
            .cannot(|| format!("write {name:?}"))
    }

    /// `None` for a bound file that nobody asked for by name.
    fn archive(&mut self, mount: &Mount, view: OwnedFd) -> Result<Option<FileSum>> {
        if !file::is_directory(&view).cannot(|| format!("examine {mount}"))? {
            if self.options.save_volumes.is_empty() {
                return Ok(None);
            }
            return Err(Error::new(ErrorKind::Argument, format!("cannot save {mount} as a volume"))
                .cause("it is not a directory"));
        }
        let mut settings = CreateOptions::default();
        // CRIU binds the sockets of the tree itself.
        (settings.sockets, settings.jobs, settings.progress) = (false, self.options.jobs, self.link.archive_progress());
        settings.xattrs_include = self.options.xattrs_include.iter().map(|pattern| pattern.as_path().into()).collect();
        let name = names::volume(mount.id, settings.compression);
        let summary = archiver::create(&[Root::new(view.as_fd(), "".as_ref())], &self.create(&name)?, &settings)
            .cannot(|| format!("save {mount} as {name:?}"))?;
        self.report.mounts += 1;
        self.report.add_archive(mount, &summary);
        Ok(Some(FileSum { name, size: summary.archive_bytes, crc32: summary.checksum }))
    }

    fn finish(self, index: &Index) -> Result<Report> {
        self.report.require_exact(self.options.strict)?;
        let action = || format!("write {}", index::NAME);
        self.create(&UNFINISHED_INDEX.into())?.write_all(&index.encode()).cannot(action)?;
        self.guardian.remember(Undo::RemoveAll(index::NAME.into()), self.directory)?;
        self.link.commit()?;
        fs::renameat(self.directory, UNFINISHED_INDEX, self.directory, index::NAME).cannot(action)?;
        self.guardian.forget().map(|()| self.report)
    }
}

//! Writes an image directory so that it is either whole or gone, and an earlier image is never harmed.

use std::collections::{BTreeMap, HashSet};
use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, FlockOperation, Mode, OFlags, RenameFlags};
use rustix::io::Errno;

use super::manifest::{self, FileSum};
use super::{Image, Store, names, records, wire};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::guardian::{Guardian, Undo};
use crate::kernel::file;
use crate::kernel::procfs::Proc;
use crate::limits::Limits;
use crate::model::Snapshot;
use crate::text::Text;

/// Above this many files, one sync of the whole file system is faster than one for each.
const MOST_SINGLE_SYNCS: usize = 32;

pub struct Writer {
    path: Text,
    directory: OwnedFd,
    guardian: Guardian,
    replacing: Option<Replacing>,
    files: Vec<FileSum>,
}

/// The new image is written beside the old, under the name `sibling`.
struct Replacing {
    parent: OwnedFd,
    name: Text,
    sibling: Text,
    /// The old directory, locked, and the names that it may hold.
    old: OwnedFd,
    old_names: Vec<Text>,
}

impl Writer {
    pub fn begin(proc: &Proc, path: &Path, force: bool) -> Result<Self> {
        let (guardian, shown) = (Guardian::start(proc)?, Text::from(path));
        let directory = open_or_make(path, &guardian).cannot(|| format!("use {shown:?} for the image"))?;
        // Another dump would take our files for its own when it cleans up.
        if fs::flock(&directory, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            return Err(Error::new(ErrorKind::Argument, format!("another dump is writing to {shown:?}")));
        }
        let present = file::names(&directory).cannot(|| format!("list {shown:?}"))?;
        let mut writer = Self { path: shown, directory, guardian, replacing: None, files: Vec::new() };
        match present.iter().find(|name| names::is_ours(name) || ***name == *names::INVENTORY.as_bytes()) {
            None => writer.guardian.remember(Undo::RemoveImage, &writer.directory)?,
            Some(_) if force => writer.move_to_sibling(path, &present)?,
            Some(name) => {
                return Err(Error::new(ErrorKind::Argument, format!("{:?} already holds an image", writer.path))
                    .cause(format!("it has {name:?}"))
                    .remedy("choose another directory, or replace the image with --force"));
            }
        }
        Ok(writer)
    }

    fn move_to_sibling(&mut self, path: &Path, present: &[Text]) -> Result<()> {
        let refuse = |why: String| {
            Error::new(ErrorKind::Argument, format!("cannot replace the image in {:?}", self.path))
                .cause(why)
                .remedy("choose another directory")
        };
        // Only the old manifest knows the files of plugins. If it is damaged, they count as other files.
        let listed = Image::open(path, &Limits::default()).ok().and_then(|image| image.files).unwrap_or_default();
        if let Some(other) = present.iter().find(|name| !names::is_ours(name) && !listed.contains_key(*name)) {
            return Err(refuse(format!("it holds other files too, such as {other:?}")));
        }
        let real = path.canonicalize().cannot(|| format!("resolve {:?}", self.path))?;
        let is_mountpoint = file::mount_of(&self.directory).cannot(|| format!("examine {:?}", self.path))?.1;
        let (Some(parent), Some(name), false) = (real.parent(), real.file_name(), is_mountpoint) else {
            return Err(refuse("it is a mountpoint, so it cannot be exchanged for a sibling".into()));
        };
        let action = || format!("make a directory beside {:?}", self.path);
        let parent = file::open_path(parent).and_then(file::open_directory).cannot(action)?;
        let unique = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let sibling = Text::from(format!(".mountsnap-{}-{unique:x}", std::process::id()));
        // This is never forgotten: after the exchange it removes the old image.
        self.guardian.remember(Undo::RemoveAll(sibling.clone()), &parent)?;
        let directory = make_private_directory(&parent, &sibling).cannot(action)?;
        let old = std::mem::replace(&mut self.directory, directory);
        self.replacing = Some(Replacing { parent, name: name.into(), sibling, old, old_names: present.to_vec() });
        Ok(())
    }

    pub fn directory(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }

    /// Makes a file that only its owner can read, since an image holds secrets.
    pub fn create(&self, name: &Text) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        fs::openat(&self.directory, &**name, flags, Mode::from(0o600)).map(File::from).cannot(|| self.writing(name))
    }

    fn writing(&self, name: &Text) -> String {
        format!("write {name:?} in {:?}", self.path)
    }

    /// Lists a finished file in the manifest.
    pub fn add(&mut self, file: FileSum) {
        self.files.push(file);
    }

    /// Makes the files that `write` leaves in the directory part of the image.
    pub fn adopt_files<T>(&mut self, write: impl FnOnce() -> Result<T>) -> Result<T> {
        let list = || file::names(&self.directory).cannot(|| format!("list {:?}", self.path));
        let before = list()?;
        let outcome = write();
        let added: Vec<_> = list()?.into_iter().filter(|name| !before.contains(name)).collect();
        // A sibling directory is removed as a whole.
        for name in added.iter().filter(|_| self.replacing.is_none()) {
            self.guardian.remember(Undo::RemoveAll(name.clone()), self.directory())?;
        }
        let value = outcome?;
        let store =
            Store::at(self.path.clone(), file::open_directory(&self.directory).cannot(|| "open the image directory")?);
        for name in added {
            let member = store.member(&name)?;
            fs::chmodat(&self.directory, &*name, Mode::from(0o600), fs::AtFlags::empty())
                .cannot(|| self.writing(&name))?;
            self.add(FileSum { size: member.len, crc32: member.checksum(&name)?, name });
        }
        Ok(value)
    }

    fn write(&self, name: &Text, content: &[u8]) -> Result<File> {
        let mut file = self.create(name)?;
        file.write_all(content).cannot(|| self.writing(name))?;
        Ok(file)
    }

    /// Writes the mount records, syncs all, and only then writes the manifest. `commit` is called before the image appears.
    pub fn finish(
        mut self,
        snapshot: &Snapshot,
        found_by_path: bool,
        commit: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let (mut by_namespace, mut sources) = (BTreeMap::<_, Vec<_>>::new(), BTreeMap::new());
        for mount in snapshot.mounts.iter().rev() {
            let record = records::encode(snapshot, mount, found_by_path);
            if *record.source() != *mount.source {
                sources.insert(mount.id, mount.source.clone());
            }
            by_namespace.entry(mount.namespace).or_default().push(record);
        }
        let mounts = by_namespace.into_iter().map(|(id, records)| (names::mountpoints(id), wire::encode(records)));
        let users = snapshot
            .users
            .iter()
            .map(|user| (names::user_namespace(user.id), wire::encode([records::encode_maps(&user.maps)])));
        for (name, content) in mounts.chain(users) {
            self.write(&name, &content)?;
            self.add(FileSum::of(name, &content));
        }
        self.sync_files()?;
        let (unfinished, manifest) =
            (names::UNFINISHED_MANIFEST.into(), manifest::encode(snapshot, sources, std::mem::take(&mut self.files)));
        let action = || self.writing(&names::MANIFEST.into());
        self.write(&unfinished, &manifest)?.sync_all().cannot(action)?;
        commit()?;
        fs::renameat(&self.directory, &*unfinished, &self.directory, names::MANIFEST)
            .and_then(|()| fs::fsync(&self.directory))
            .cannot(action)?;
        let Some(replacing) = &self.replacing else { return self.guardian.forget() };
        replacing.exchange().cannot(|| format!("replace the image in {:?}", self.path))?;
        self.guardian.finish().cannot(|| format!("remove the old image, now that {:?} holds the new one", self.path))
    }

    fn sync_files(&self) -> Result<()> {
        if self.files.len() > MOST_SINGLE_SYNCS {
            return fs::syncfs(&self.directory).cannot(|| format!("sync {:?}", self.path));
        }
        self.files.iter().try_for_each(|FileSum { name, .. }| {
            fs::openat(&self.directory, &**name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
                .and_then(fs::fsync)
                .cannot(|| self.writing(name))
        })
    }
}

impl Replacing {
    fn exchange(&self) -> Result<()> {
        let Self { parent, name, sibling, old, old_names } = self;
        let present = file::names(old).cannot(|| "list it")?;
        let known: HashSet<_> = old_names.iter().collect();
        if let Some(other) = present.iter().find(|name| !known.contains(name)) {
            return Err(Error::new(ErrorKind::Argument, format!("{other:?} was put there during the dump")));
        }
        let exchange = || fs::renameat_with(parent, &**sibling, parent, &**name, RenameFlags::EXCHANGE);
        // If the exchange may not last, go back to the old image rather than remove it.
        exchange()
            .and_then(|()| fs::fsync(parent).or_else(|errno| exchange().and(Err(errno))))
            .cannot(|| "exchange it for its sibling")
    }
}

fn make_private_directory(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    fs::mkdirat(&parent, name, Mode::from(0o700))?;
    file::open_directory(file::walk(parent, name)?)
}

/// Opens a directory, making it and its missing parents.
fn open_or_make(path: &Path, guardian: &Guardian) -> Result<OwnedFd> {
    match (file::open_path(path).and_then(file::open_directory), path.parent(), path.file_name()) {
        (Err(Errno::NOENT), Some(parent), Some(name)) => {
            let parent = open_or_make(if parent.as_os_str().is_empty() { ".".as_ref() } else { parent }, guardian)?;
            let name = Text::from(name);
            guardian.remember(Undo::RemoveEmpty(name.clone()), &parent)?;
            make_private_directory(&parent, &name)
                .and_then(|made| fs::fsync(&parent).map(|()| made))
                .cannot(|| format!("make {name:?}"))
        }
        (opened, ..) => opened.cannot(|| format!("open {:?}", Text::from(path))),
    }
}

//! Copies saved files out. It only ever makes new names, by descriptor, so it neither overwrites nor follows a symlink.

use std::collections::{BTreeMap, HashMap};
use std::fs::{DirBuilder, File};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{DirBuilderExt, FileExt};
use std::path::Path;

use mountsnap_archive::{Entry, EntryKind, Reader};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid, XattrFlags};
use serde::Serialize;

use super::files::{Files, note_missing};
use super::paths::{Paths, Saved, Spot};
use super::{Note, NoteCode};
use crate::archive;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::file;
use crate::model::{Mount, path};
use crate::text::Text;

const SET_ID: u32 = 0o6000;

/// The outcome of [`Files::extract`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Extracted {
    /// Files, directories and links that were made.
    pub files: u64,
    /// Bytes of data in them, without holes.
    pub bytes: u64,
    /// What the copy lacks.
    pub notes: Vec<Note>,
}

/// Something to make.
struct Item<'a> {
    /// Relative to the destination.
    place: Text,
    /// Inside the container.
    path: Text,
    mount: &'a Mount,
    /// `None` for a mountpoint or a directory on the way to one, of which nothing is known.
    saved: Option<Saved<'a>>,
}

impl Item<'_> {
    fn entry(&self) -> Option<&Entry> {
        self.saved.as_ref().map(|saved| &saved.inode().entry)
    }

    fn is_directory(&self) -> bool {
        self.entry().is_none_or(|entry| entry.kind == EntryKind::Directory)
    }
}

impl Files {
    /// Copies a file, or all that is in a directory and in the saved mounts below it, into `directory`.
    ///
    /// `directory` is made if it is missing, and only then gets the mode and owner of the one that is copied. If a name
    /// is taken there, nothing is written. Owners and attributes are set where that is permitted. What could give power
    /// over the host is never copied: devices, set-id bits of files, and capabilities.
    pub fn extract(&self, path: &[u8], directory: &Path) -> Result<Extracted> {
        let (paths, mut outcome) = (self.paths()?, Extracted { notes: self.0.notes.clone(), ..Extracted::default() });
        let top = paths.resolve(path, true)?;
        if top.saved.is_none() && paths.saved_below(&top).is_empty() {
            return Err(paths.missing(path, &top));
        }
        let mut items = plan(&paths, &top, path, &mut outcome.notes)?;
        let (shown, is_new) = (Text::from(directory), !directory.exists());
        let made = DirBuilder::new().recursive(true).mode(0o700).create(directory);
        let destination =
            made.and_then(|()| Ok(file::open_path(directory)?)).cannot(|| format!("extract into {shown:?}"))?;
        items.retain(|item| is_new || !item.place.is_empty());
        let outermost =
            items.iter().map(|item| &item.place).filter(|place| !place.is_empty() && !place.contains(&b'/'));
        Error::all(outermost.filter(|name| file::walk(&destination, name).is_ok()).map(|name| {
            Error::new(ErrorKind::Argument, format!("cannot extract {name:?} into {shown:?}"))
                .cause("that name is taken, and extract never overwrites")
                .remedy("choose another directory")
        }))?;
        let mut copier = Copier { paths: &paths, destination, outermost: Vec::new(), outcome };
        if let Err(error) = copier.copy(&items) {
            // The failure that led here is the one to report.
            let _ = copier.outermost.iter().try_for_each(|name| file::remove_all(copier.destination.as_fd(), name));
            let _ = is_new.then(|| std::fs::remove_dir(directory));
            return Err(error);
        }
        Ok(copier.outcome)
    }
}

/// Parents come first.
fn plan<'a>(paths: &Paths<'a>, top: &Spot<'a>, asked: &[u8], notes: &mut Vec<Note>) -> Result<Vec<Item<'a>>> {
    let hidden = paths.mountpoints_below(top.mount, &top.path).filter(|below| top.is_bare && !below.is_empty());
    let message = "mounts left out, because @ID shows one mount alone";
    notes.extend(hidden.map(|below| Note::new(NoteCode::NotExtracted, Some(&path::join(&top.path, below)), message)));
    let mut items = Vec::new();
    paths.walk(top, |spot| {
        notes.extend(note_missing(spot, top));
        let place = match path::below(&spot.path, &top.path).unwrap_or_default() {
            b"" if spot.may_be_directory() => b"",
            // A file keeps the name that it was asked for by, even if that is a symlink's.
            b"" if asked.starts_with(b"@") && !asked.contains(&b'/') => spot.name(),
            b"" => path::split_last(asked).1,
            below => below,
        };
        match spot.kind() {
            Some(EntryKind::CharDevice(..) | EntryKind::BlockDevice(..) | EntryKind::Socket) => {
                notes.push(Note::new(NoteCode::NotExtracted, Some(&spot.path), "devices and sockets are not copied"))
            }
            None if paths.names(spot).is_empty() => {}
            _ => items.push(Item {
                place: place.into(),
                path: spot.path.clone(),
                mount: spot.mount,
                saved: spot.saved.clone(),
            }),
        }
        Ok::<_, Error>(())
    })?;
    Ok(items)
}

struct Copier<'p, 'a> {
    paths: &'p Paths<'a>,
    destination: OwnedFd,
    /// The names that were made in the destination itself.
    outermost: Vec<Text>,
    outcome: Extracted,
}

impl Copier<'_, '_> {
    fn copy(&mut self, items: &[Item]) -> Result<()> {
        let mut by_archive = BTreeMap::<_, HashMap<_, Vec<_>>>::new();
        for item in items.iter().filter(|item| !item.place.is_empty()) {
            match item.saved.as_ref().filter(|_| !item.is_directory()) {
                Some(saved) => by_archive
                    .entry(saved.archive)
                    .or_default()
                    .entry(&*saved.inode().entry.path)
                    .or_default()
                    .push(item),
                // Until the end, a directory is ours alone.
                None => self.make(item, |parent, name| fs::mkdirat(parent, name, Mode::RWXU).map_err(Into::into))?,
            }
        }
        for (archive, wanted) in by_archive {
            self.copy_from(archive, wanted)?;
        }
        items.iter().rev().filter(|item| item.is_directory()).try_for_each(|item| {
            let directory = file::walk(&self.destination, &item.place).and_then(file::open_directory);
            directory
                .map_err(Into::into)
                .and_then(|directory| self.describe(item, &directory))
                .cannot(|| extracting(item))
        })
    }

    fn make<T>(&mut self, item: &Item, make: impl FnOnce(&OwnedFd, &[u8]) -> io::Result<T>) -> Result<T> {
        let (above, name) = path::split_last(&item.place);
        let parent = file::walk(&self.destination, above).cannot(|| extracting(item))?;
        let made = make(&parent, name).cannot(|| extracting(item))?;
        self.outermost.extend(above.is_empty().then(|| name.into()));
        self.outcome.files += 1;
        Ok(made)
    }

    /// `wanted` has, for some members, all the names that they get.
    fn copy_from(&mut self, archive: &Text, mut wanted: HashMap<&Path, Vec<&Item>>) -> Result<()> {
        let (view, action) = (&self.paths.view, || format!("read the image file {archive:?}"));
        let member = view.image()?.member(archive)?;
        let mut reader = Reader::new(member.input(), &archive::limits(&view.opened.limits));
        while let Some(entry) = reader.next_entry().cannot(action)? {
            let names = wanted.remove(&*entry.path).unwrap_or_default();
            let [first, others @ ..] = &names[..] else { continue };
            let made = self.make(first, |parent, name| create(parent, name, &entry))?;
            while let Some((offset, piece)) = reader.next_data().cannot(action)? {
                made.write_all_at(piece, offset).cannot(|| extracting(first))?;
                self.outcome.bytes += piece.len() as u64;
            }
            let (above, old) = path::split_last(&first.place);
            for other in others {
                let from = file::walk(&self.destination, above).cannot(|| extracting(other))?;
                self.make(other, |to, new| Ok(fs::linkat(from, old, to, new, AtFlags::empty())?))?;
            }
            let sized = if entry.sparse { made.set_len(entry.size) } else { Ok(()) };
            sized.and_then(|()| self.describe(first, &made.into())).cannot(|| extracting(first))?;
        }
        view.image()?.confirm(archive, reader.finish().cannot(action)?)
    }

    /// Gives what was made its attributes, owner, mode and time.
    fn describe(&mut self, item: &Item, made: &OwnedFd) -> io::Result<()> {
        let Some(entry) = item.entry() else { return Ok(fs::fchmod(made, Mode::from(0o755))?) };
        let mut note =
            |message: &str| self.outcome.notes.push(Note::new(NoteCode::NotExtracted, Some(&item.path), message));
        let mut lacks_xattrs = false;
        for (name, value) in &entry.xattrs {
            let is_harmless =
                ["user.", "system.posix_acl_"].iter().any(|kept| name.as_encoded_bytes().starts_with(kept.as_bytes()));
            lacks_xattrs |= !is_harmless || fs::fsetxattr(made, name, value, XattrFlags::empty()).is_err();
        }
        if lacks_xattrs {
            note("extended attributes left out, since they grant privilege or were refused");
        }
        let (uid, gid) = self.paths.view.owner(item.mount, entry);
        let owner = (uid != u32::MAX && gid != u32::MAX).then(|| (Some(Uid::from_raw(uid)), Some(Gid::from_raw(gid))));
        if owner.is_none_or(|(uid, gid)| fs::chownat(made, c"", uid, gid, AtFlags::EMPTY_PATH).is_err()) {
            note("owners could not be set, so these are yours");
        }
        let mode = if item.is_directory() { entry.mode } else { entry.mode & !SET_ID };
        if mode != entry.mode || entry.flags != 0 {
            note("set-id bits and the immutable and append flags are not copied");
        }
        let time = Timespec { tv_sec: entry.mtime.0, tv_nsec: entry.mtime.1.into() };
        let times = Timestamps { last_access: time, last_modification: time };
        if let EntryKind::Symlink(_) = entry.kind {
            let (above, name) = path::split_last(&item.place);
            return Ok(fs::utimensat(file::walk(&self.destination, above)?, name, &times, AtFlags::SYMLINK_NOFOLLOW)?);
        }
        Ok(fs::fchmod(made, Mode::from(mode)).and_then(|()| fs::futimens(made, &times))?)
    }
}

fn extracting(item: &Item) -> String {
    format!("extract {:?}", item.path)
}

/// Makes and opens anything but a directory.
fn create(parent: &OwnedFd, name: &[u8], entry: &Entry) -> io::Result<File> {
    let private = Mode::RUSR | Mode::WUSR;
    let (how, kind) = match &entry.kind {
        EntryKind::Symlink(target) => {
            fs::symlinkat(target, parent, name).map(|()| (OFlags::PATH, FileType::Symlink))?
        }
        EntryKind::Fifo => {
            fs::mkfifoat(parent, name, private).map(|()| (OFlags::RDONLY | OFlags::NONBLOCK, FileType::Fifo))?
        }
        _ => (OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL, FileType::RegularFile),
    };
    let made = fs::openat(parent, name, how | OFlags::NOFOLLOW | OFlags::CLOEXEC, private)?;
    // Others may be able to write to the destination.
    if file::kind(&made)? == kind { Ok(made.into()) } else { Err(io::Error::other("it was replaced meanwhile")) }
}

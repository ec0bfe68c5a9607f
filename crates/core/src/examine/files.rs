//! Lists and reads saved files by their paths inside the container.

use mountsnap_archive::{EntryKind, Reader};
use serde::Serialize;

use super::metadata::{FileKind, Metadata};
use super::paths::{Paths, Spot, cannot_read};
use super::source::{Opened, Options, Source};
use super::view::View;
use super::{Note, NoteCode};
use crate::archive;
use crate::error::{Context, Error, Result};
use crate::text::Text;

static ZEROS: [u8; 1 << 16] = [0; 1 << 16];

/// The saved files of a [`Source`]: those of its tmpfs file systems and its volumes.
///
/// A path is one inside the root namespace. It leads across mounts and through symlinks as it would there. `@ID` and
/// `@ID/path` start at any mount, covered or in another namespace; if its files are saved, they show that mount alone,
/// with what the mounts on it hide.
pub struct Files(pub(super) Opened);

/// A name in a listing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FileInfo {
    /// Its path inside the container, without symlinks.
    pub path: Text,
    /// The last part of that; if it is what was asked for, the path as given.
    pub name: Text,
    /// The id of the mount that it is on.
    pub mount: u32,
    /// `None` if the source does not hold the file, as with an external.
    #[serde(flatten)]
    pub metadata: Option<Metadata>,
}

impl std::fmt::Debug for Files {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.debug_struct("Files").finish_non_exhaustive()
    }
}

impl Files {
    /// Reads the mount records of an image, or copies the files of a live tree.
    pub fn open(source: &Source, options: &Options) -> Result<Self> {
        Opened::content(source, options, &[]).map(Self)
    }

    pub(super) fn paths(&self) -> Result<Paths<'_>> {
        View::new(&self.0).map(Paths::new)
    }

    /// Gives `each` the entries of a directory in the order of their names, or the file that `path` names.
    ///
    /// With `recursive`, each directory is followed by all below it. A symlink at the end of `path` is followed only if
    /// a slash comes after it.
    pub fn list<E: From<Error>>(
        &self,
        path: &[u8],
        recursive: bool,
        mut each: impl FnMut(FileInfo) -> Result<(), E>,
    ) -> Result<Vec<Note>, E> {
        let (paths, mut notes) = (self.paths()?, self.0.notes.clone());
        let top = paths.resolve(path, false)?;
        let describe = |spot: &Spot, name: &[u8]| {
            let inode = spot.saved.as_ref().map(|saved| saved.inode());
            let metadata = inode.map(|inode| Metadata::of(inode, paths.view.owner(spot.mount, &inode.entry)));
            FileInfo { path: spot.path.clone(), name: name.into(), mount: spot.mount.id.0, metadata }
        };
        if top.saved.is_none() && (!recursive || paths.saved_below(&top).is_empty()) {
            return Err(paths.missing(path, &top).into());
        } else if !top.may_be_directory() {
            each(describe(&top, path))?;
        } else if recursive {
            paths.walk(&top, |spot| {
                notes.extend(note_missing(spot, &top));
                if spot.path == top.path { Ok(()) } else { each(describe(spot, spot.name())) }
            })?;
        } else {
            for name in paths.names(&top) {
                paths.child(&top, &name)?.map_or(Ok(()), |spot| each(describe(&spot, &name)))?;
            }
        }
        Ok(notes)
    }

    /// Gives `write` the bytes of a regular file, with zeros for its holes, once its whole archive has been checked.
    pub fn read<E: From<Error>>(
        &self,
        path: &[u8],
        mut write: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<Vec<Note>, E> {
        let paths = self.paths()?;
        let spot = paths.resolve(path, true)?;
        let saved = spot.saved.as_ref().ok_or_else(|| paths.missing(path, &spot))?;
        let (wanted, action) = (&saved.inode().entry, || format!("read the image file {:?}", saved.archive));
        if wanted.kind != EntryKind::File {
            return Err(cannot_read(path, format!("it is a {}", FileKind::of(&wanted.kind).name())).into());
        }
        let member = paths.view.image()?.member(saved.archive)?;
        let mut reader = Reader::new(member.input(), &archive::limits(&self.0.limits));
        loop {
            let entry =
                reader.next_entry().cannot(action)?.ok_or_else(|| cannot_read(path, "the image has changed"))?;
            if entry == *wanted {
                break;
            }
        }
        let mut written = 0;
        loop {
            let (offset, piece) = reader.next_data().cannot(action)?.unwrap_or((wanted.size, b""));
            for start in (written..offset).step_by(ZEROS.len()) {
                write(&ZEROS[..(offset - start).min(ZEROS.len() as u64) as usize])?;
            }
            if piece.is_empty() {
                return Ok(self.0.notes.clone());
            }
            write(piece)?;
            written = offset + piece.len() as u64;
        }
    }
}

/// Tells once of each mount on a walk from `top` whose files are not saved.
pub(super) fn note_missing(spot: &Spot, top: &Spot) -> Option<Note> {
    let is_first = spot.path == spot.mount.mountpoint || spot.path == top.path;
    let message = "left out, because the source does not hold their files";
    (spot.saved.is_none() && is_first).then(|| Note::new(NoteCode::ContentMissing, Some(&spot.path), message))
}

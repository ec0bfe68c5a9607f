//! What a call reports.

use crate::crew::lock;
use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

/// What was written or extracted.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Summary {
    /// Members.
    pub entries: u64,
    /// Bytes of file data, without holes.
    pub bytes: u64,
    /// The size of the archive.
    pub archive_bytes: u64,
    /// The CRC-32 of the whole uncompressed stream.
    pub checksum: u32,
    /// What was left out or differs: one note of each kind that occurred.
    pub notes: Vec<Note>,
    /// The first path of each of [`find_inodes`](crate::CreateOptions::find_inodes) that was met.
    pub found_inodes: BTreeMap<u64, PathBuf>,
}

/// One kind of thing that was left out or differs.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Note {
    /// What happened.
    pub kind: NoteKind,
    /// How often.
    pub count: u64,
    /// The member where it was first seen.
    pub path: PathBuf,
    /// What happened to that member, safe for a terminal.
    pub detail: String,
}

/// The class of a [`Note`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum NoteKind {
    /// An extended attribute is not among those that are kept.
    XattrLeftOut,
    /// A file has hard links that the archive lacks.
    MissingHardLinks,
    /// A file changed or vanished while it was read.
    Changed,
    /// An id is not in the maps: it was written as 65534, or its ACL entry was dropped.
    UnmappedId,
    /// A mount hid the content, so an empty directory or file was stored.
    Covered,
    /// A socket was left out, as the options ask.
    SocketLeftOut,
    /// Space that `fallocate` reserved in part of a file's holes was not recorded.
    ReservationLeftOut,
    /// The destination cannot hold an attribute or flag, or something was refused under `best_effort`.
    NotRestored,
    /// A file's holes could not be found, so they were read and saved as zeros.
    HolesFilled,
}

/// Collects notes from all threads.
#[derive(Default)]
pub(crate) struct Notes(Mutex<BTreeMap<NoteKind, Note>>);

impl Notes {
    pub fn add(&self, kind: NoteKind, path: &Path, detail: impl Display) {
        let first = || Note { kind, count: 0, path: path.to_owned(), detail: detail.to_string() };
        lock(&self.0).entry(kind).or_insert_with(first).count += 1;
    }

    pub fn to_vec(&self) -> Vec<Note> {
        lock(&self.0).values().cloned().collect()
    }
}

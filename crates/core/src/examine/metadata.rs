//! What is known of a saved file.

use std::fmt;

use mountsnap_archive::{Entry, EntryKind};
use serde::Serialize;

/// The type of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum FileKind {
    /// A regular file.
    File,
    /// A directory.
    Directory,
    /// A symbolic link.
    Symlink,
    /// A named pipe.
    Fifo,
    /// The name of a Unix socket.
    Socket,
    /// A character device.
    CharDevice,
    /// A block device.
    BlockDevice,
}

impl FileKind {
    pub(super) fn of(kind: &EntryKind) -> Self {
        match kind {
            EntryKind::Directory => Self::Directory,
            EntryKind::Symlink(_) => Self::Symlink,
            EntryKind::Fifo => Self::Fifo,
            EntryKind::Socket => Self::Socket,
            EntryKind::CharDevice(..) => Self::CharDevice,
            EntryKind::BlockDevice(..) => Self::BlockDevice,
            _ => Self::File,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::File => "regular file",
            Self::Directory => "directory",
            Self::Symlink => "symlink",
            Self::Fifo => "fifo",
            Self::Socket => "socket",
            Self::CharDevice => "character device",
            Self::BlockDevice => "block device",
        }
    }
}

/// A modification time. It displays as in RFC 3339, in UTC; with `{:#}`, to the second.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[non_exhaustive]
pub struct Time {
    /// Seconds since 1970.
    pub seconds: i64,
    /// Nanoseconds after that second.
    pub nanoseconds: u32,
}

impl Time {
    pub(super) fn new((seconds, nanoseconds): (i64, u32)) -> Self {
        Self { seconds, nanoseconds }
    }
}

impl fmt::Display for Time {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        // A file system accepts times that no calendar does.
        match jiff::Timestamp::new(self.seconds, if out.alternate() { 0 } else { self.nanoseconds as i32 }) {
            Ok(time) => write!(out, "{time}"),
            Err(_) => write!(out, "@{}", self.seconds),
        }
    }
}

pub(super) fn flag_names(entry: &Entry) -> Vec<&'static str> {
    let all = [(Entry::IMMUTABLE, "immutable"), (Entry::APPEND, "append")];
    all.into_iter().filter(|(bit, _)| entry.flags & bit != 0).map(|(_, name)| name).collect()
}

//! What is known of a saved file.

use std::fmt;

use mountsnap_archive::{Entry, EntryKind};
use serde::Serialize;

use super::catalog::Inode;
use crate::text::Text;

/// What `stat` would say of a saved file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Metadata {
    /// Its type.
    #[serde(rename = "type")]
    pub kind: FileKind,
    /// The permission, set-id and sticky bits.
    pub mode: u32,
    /// The owner, as the container knows it.
    pub uid: u32,
    /// The group, likewise.
    pub gid: u32,
    /// The length of a regular file, holes included, or of a symlink's target; otherwise 0.
    pub size: u64,
    /// How many names it has in its archive; 1 for a directory.
    pub links: u64,
    /// When it was last modified.
    pub mtime: Time,
    /// The target of a symlink.
    pub target: Option<Text>,
    /// The major and minor number of a device.
    pub device: Option<(u32, u32)>,
    /// The names of its extended attributes.
    pub xattrs: Vec<Text>,
    /// `immutable` and `append`.
    pub flags: Vec<&'static str>,
}

impl Metadata {
    pub(super) fn of(inode: &Inode, (uid, gid): (u32, u32)) -> Self {
        let entry = &inode.entry;
        let (target, device) = match entry.kind {
            EntryKind::Symlink(ref target) => (Some(Text::from(&**target)), None),
            EntryKind::CharDevice(major, minor) | EntryKind::BlockDevice(major, minor) => (None, Some((major, minor))),
            _ => (None, None),
        };
        Self {
            kind: FileKind::of(&entry.kind),
            mode: entry.mode,
            uid,
            gid,
            size: target.as_ref().map_or(entry.size, |target| target.len() as u64),
            links: inode.names,
            mtime: Time::new(entry.mtime),
            target,
            device,
            xattrs: entry.xattrs.keys().map(|name| Text::from(&**name)).collect(),
            flags: flag_names(entry),
        }
    }
}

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

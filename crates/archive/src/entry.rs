//! A member of an archive, and the paths that name one.

use crate::error::{Error, ErrorKind, Escaped, Result};
use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

/// Extended attributes by name.
pub(crate) type Xattrs = BTreeMap<OsString, Vec<u8>>;

/// A member of an archive.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// Relative, with no `.` or `..` in it. The top directory's is empty.
    pub path: PathBuf,
    /// The file type.
    pub kind: EntryKind,
    /// The permission, set-id and sticky bits.
    pub mode: u32,
    /// The owner.
    pub uid: u32,
    /// The group.
    pub gid: u32,
    /// Seconds since 1970, and nanoseconds after that second.
    pub mtime: (i64, u32),
    /// A regular file's length, holes included; otherwise 0.
    pub size: u64,
    /// Extended attributes by name, with ACLs in the kernel's form.
    pub xattrs: BTreeMap<OsString, Vec<u8>>,
    /// [`Entry::IMMUTABLE`] and [`Entry::APPEND`].
    pub flags: u32,
    /// How many bytes from the file's start are allocated, if `fallocate` made that more than its data; otherwise 0.
    pub reserved: u64,
    /// Where the data begins in the uncompressed stream.
    pub data_offset: u64,
    /// Whether the file has holes. If not, its content is the `size` bytes at `data_offset`.
    pub sparse: bool,
}

impl Entry {
    /// The kernel's `FS_IMMUTABLE_FL`.
    pub const IMMUTABLE: u32 = 0x10;
    /// The kernel's `FS_APPEND_FL`.
    pub const APPEND: u32 = 0x20;
}

/// The type of an [`Entry`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EntryKind {
    /// A regular file.
    #[default]
    File,
    /// A directory.
    Directory,
    /// A symbolic link, with its target.
    Symlink(PathBuf),
    /// Another name of the earlier member with this path, whose metadata is the one that counts.
    HardLink(PathBuf),
    /// A named pipe.
    Fifo,
    /// The name of a Unix socket.
    Socket,
    /// A character device, with its major and minor numbers.
    CharDevice(u32, u32),
    /// A block device, with its major and minor numbers.
    BlockDevice(u32, u32),
}

/// A run of data in a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Extent {
    pub offset: u64,
    pub len: u64,
}

pub(crate) fn bytes_of(path: &Path) -> &[u8] {
    path.as_os_str().as_bytes()
}

pub(crate) fn path_of(bytes: &[u8]) -> &Path {
    Path::new(OsStr::from_bytes(bytes))
}

/// Splits a normal path into its directory and its last name.
pub(crate) fn split_last(path: &Path) -> (&[u8], &[u8]) {
    let path = bytes_of(path);
    match path.iter().rposition(|&byte| byte == b'/') {
        Some(slash) => (&path[..slash], &path[slash + 1..]),
        None => (b"", path),
    }
}

/// Drops `.` and doubled slashes, and refuses what could lead out of a directory.
pub(crate) fn normal_path(raw: &[u8], max_depth: usize) -> Result<PathBuf> {
    let refuse = |why| Err(Error::new(ErrorKind::Unsafe, format!("the path \"{}\" {why}", Escaped(raw))));
    if raw.starts_with(b"/") {
        return refuse("is absolute");
    }
    if raw.contains(&0) {
        return refuse("has a NUL in it");
    }
    let mut path = Vec::with_capacity(raw.len());
    for (depth, name) in raw.split(|&byte| byte == b'/').filter(|name| !matches!(*name, b"" | b".")).enumerate() {
        if name == b".." {
            return refuse("has \"..\" in it");
        }
        if depth >= max_depth {
            return Err(Error::limit("max_depth", max_depth).at(path_of(&path)));
        }
        if depth > 0 {
            path.push(b'/');
        }
        path.extend_from_slice(name);
    }
    Ok(OsString::from_vec(path).into())
}

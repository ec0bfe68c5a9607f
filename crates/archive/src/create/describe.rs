//! From an inode's metadata to an entry.

use super::Context;
use crate::buffer::Buffer;
use crate::entry::Xattrs;
use crate::error::{During, Escaped, Result};
use crate::stat::{Stat, proc_path};
use crate::xattr::{self, IdKind};
use crate::{Entry, EntryKind, NoteKind, tar};
use rustix::fs::{fgetxattr, flistxattr, getxattr, listxattr};
use rustix::io::Errno;
use std::ffi::OsStr;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;

/// What the kernel shows for an id that has no mapping.
const OVERFLOW_ID: u32 = 65534;

/// Where extended attributes are read from.
#[derive(Clone, Copy)]
pub enum Inode<'a> {
    Open(BorrowedFd<'a>),
    /// An `O_PATH` descriptor.
    Located(BorrowedFd<'a>),
}

impl Context<'_> {
    /// An entry with no data and no extended attributes.
    pub fn describe(&self, path: &Path, kind: EntryKind, stat: &Stat) -> Entry {
        Entry {
            path: path.to_owned(),
            kind,
            mode: stat.mode,
            uid: self.inside(IdKind::User, stat.uid, path).unwrap_or(OVERFLOW_ID),
            gid: self.inside(IdKind::Group, stat.gid, path).unwrap_or(OVERFLOW_ID),
            mtime: stat.mtime,
            flags: stat.flags,
            ..Entry::default()
        }
    }

    pub fn write_header(&self, entry: &Entry, stored: u64, out: &mut Buffer) {
        self.entries.fetch_add(1, Relaxed);
        tar::write_header(entry, stored, out);
    }

    pub fn read_xattrs(&self, inode: Inode, path: &Path) -> Result<Xattrs> {
        let mut xattrs = Xattrs::new();
        let names = read_whole(|buffer| match inode {
            Inode::Open(fd) => flistxattr(fd, buffer),
            Inode::Located(fd) => listxattr(proc_path(fd), buffer),
        });
        let names = match names {
            Err(Errno::NOTSUP) => return Ok(xattrs),
            Err(Errno::NOENT) => {
                self.notes.add(NoteKind::XattrLeftOut, path, "its attributes cannot be read without /proc");
                return Ok(xattrs);
            }
            names => names.during("list its extended attributes")?,
        };
        for name in names.split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(OsStr::from_bytes) {
            if !xattr::is_kept(name, &self.options.xattrs_include) {
                self.notes.add(NoteKind::XattrLeftOut, path, Escaped(name.as_bytes()));
                continue;
            }
            let value = read_whole(|buffer| match inode {
                Inode::Open(fd) => fgetxattr(fd, name, buffer),
                Inode::Located(fd) => getxattr(proc_path(fd), name, buffer),
            });
            match value {
                Err(Errno::NODATA) => self.notes.add(NoteKind::Changed, path, "an extended attribute vanished"),
                Err(Errno::OVERFLOW) => self.notes.add(NoteKind::UnmappedId, path, "the root id of its capability"),
                value => drop(xattrs.insert(name.to_owned(), value.during("read an extended attribute")?)),
            }
        }
        xattr::map_acls(&mut xattrs, |kind, id| Ok(self.inside(kind, id, path)))?;
        let inside = |root| self.inside(IdKind::User, root, path).unwrap_or(OVERFLOW_ID);
        xattr::map_capability(&mut xattrs, |root| Ok(root.map_or(0, inside)))?;
        Ok(xattrs)
    }

    fn inside(&self, kind: IdKind, id: u32, path: &Path) -> Option<u32> {
        let inside = match kind {
            IdKind::User => self.options.uids.inside(id),
            IdKind::Group => self.options.gids.inside(id),
        };
        if inside.is_none() {
            self.notes.add(NoteKind::UnmappedId, path, format_args!("{kind} {id}"));
        }
        inside
    }
}

/// Calls an xattr function with the little room that is usually enough, then with the most that the kernel gives.
fn read_whole(call: impl Fn(&mut [u8]) -> rustix::io::Result<usize>) -> rustix::io::Result<Vec<u8>> {
    let read = |room: &mut [u8]| call(room).map(|len| room[..len].to_vec());
    read(&mut [0; 256]).or_else(|error| if error == Errno::RANGE { read(&mut vec![0; 64 << 10]) } else { Err(error) })
}

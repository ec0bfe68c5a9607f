//! Setting owners, attributes, modes, times and flags.

use super::Context;
use crate::entry::Xattrs;
use crate::error::{Error, ErrorKind, Escaped, Result};
use crate::stat::{Stat, proc_path};
use crate::xattr::{self, IdKind};
use crate::{Entry, NoteKind, acl};
use rustix::fs::{self, AtFlags, FileType, Gid, IFlags, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;
use std::fmt::Display;
use std::os::fd::BorrowedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const SET_ID_BITS: u32 = 0o6000;

/// An inode to set metadata on.
#[derive(Clone, Copy)]
pub enum Target<'a> {
    Open(BorrowedFd<'a>),
    /// One that is not to be opened: `fd` is `O_PATH`.
    Special {
        fd: BorrowedFd<'a>,
        directory: BorrowedFd<'a>,
        name: &'a [u8],
    },
}

/// An entry's metadata, with ids as they are to be set.
pub struct Metadata {
    uid: u32,
    gid: u32,
    mode: u32,
    mtime: Option<(i64, u32)>,
    xattrs: Xattrs,
    /// Whether the inode may have ACLs that are not the archive's.
    pub inherits_acls: bool,
}

impl Metadata {
    pub fn take_from(entry: &mut Entry, context: &Context) -> Result<Self> {
        let mut xattrs = std::mem::take(&mut entry.xattrs);
        xattrs.retain(|name, _| {
            let kept = xattr::is_kept(name, &context.options.xattrs_include);
            if !kept {
                context.notes.add(NoteKind::XattrLeftOut, &entry.path, Escaped(name.as_bytes()));
            }
            kept
        });
        xattr::map_acls(&mut xattrs, |kind, id| context.outside(kind, id).map(Some))?;
        xattr::map_capability(&mut xattrs, |root| context.outside(IdKind::User, root.unwrap_or(0)))?;
        let (uid, gid) = (context.outside(IdKind::User, entry.uid)?, context.outside(IdKind::Group, entry.gid)?);
        Ok(Self { uid, gid, mode: entry.mode, mtime: Some(entry.mtime), xattrs, inherits_acls: false })
    }

    /// For a directory that has no member of its own. Where root has no mapping, it stays its creator's.
    pub fn of_implied_directory(made: &Stat, context: &Context) -> Self {
        let uid = context.options.uids.outside(0).unwrap_or(made.uid);
        let gid = context.options.gids.outside(0).unwrap_or(made.gid);
        Self { uid, gid, mode: 0o755, mtime: None, xattrs: Xattrs::new(), inherits_acls: false }
    }

    /// About how much memory the attributes take.
    pub fn xattr_bytes(&self) -> u64 {
        let node = if self.xattrs.is_empty() { 0 } else { 600 };
        node + self.xattrs.iter().map(|(name, value)| (128 + name.len() + value.len()) as u64).sum::<u64>()
    }

    /// The mode to create with: the final one where that is safe, which saves a call.
    pub fn first_mode(&self) -> Mode {
        // Setting attributes takes write permission, and an ACL's mask is not meant for the group.
        Mode::from_raw_mode(if self.xattrs.is_empty() && !self.inherits_acls { self.mode & 0o777 } else { 0o600 })
    }

    /// Whether a directory that has this can still be filled, and passes nothing on.
    pub fn leaves_directory_usable(&self) -> bool {
        self.xattrs.is_empty() && self.mode & (SET_ID_BITS | 0o700) == 0o700
    }

    /// `now` gives the inode's type, owner and mode.
    ///
    /// The order matters: a change of owner clears capabilities and set-id bits, and an ACL changes the mode.
    pub fn apply(&self, target: Target, now: &Stat, path: &Path, context: &Context) -> Result<()> {
        let (Target::Open(fd) | Target::Special { fd, .. }) = target;
        let mut mode = self.mode;
        if (now.uid, now.gid) != (self.uid, self.gid) {
            let (uid, gid) = (Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)));
            match fs::chownat(fd, c"", uid, gid, AtFlags::EMPTY_PATH) {
                Err(Errno::INVAL) if !context.options.best_effort => {
                    let message = format!("its owner {}:{} is not mapped in the user namespace", self.uid, self.gid);
                    return Err(Error::new(ErrorKind::UnmappedId, message));
                }
                // Set-id bits were not meant for whoever extracts.
                Err(error) => context.if_permitted(Err(error), path, "set its owner").map(|()| mode &= !SET_ID_BITS)?,
                Ok(()) => {}
            }
        }
        let is_symlink = now.file_type == FileType::Symlink;
        if self.inherits_acls && !is_symlink {
            context.if_permitted(remove_acls(target), path, "remove inherited ACLs")?;
        }
        // ACLs go last, since they may take away the permission to set the others.
        for acls in [false, true] {
            for (name, value) in self.xattrs.iter().filter(|(name, _)| xattr::is_acl(name) == acls) {
                let set = match target {
                    Target::Open(fd) => fs::fsetxattr(fd, name, value, XattrFlags::empty()),
                    Target::Special { fd, .. } => fs::setxattr(proc_path(fd), name, value, XattrFlags::empty()),
                };
                context.if_supported(set, path, format_args!("set the attribute {}", Escaped(name.as_bytes())))?;
            }
        }
        if !is_symlink && (now.mode != mode || !self.xattrs.is_empty()) {
            let set = match target {
                Target::Open(fd) => fs::fchmod(fd, Mode::from_raw_mode(mode)),
                Target::Special { fd, .. } => fs::chmod(proc_path(fd), Mode::from_raw_mode(mode)),
            };
            context.if_permitted(set, path, "set its mode")?;
        }
        self.mtime.map_or(Ok(()), |mtime| context.if_permitted(set_mtime(target, mtime), path, "set its time"))
    }
}

pub fn set_mtime(target: Target, (seconds, nanoseconds): (i64, u32)) -> rustix::io::Result<()> {
    let times = Timestamps {
        last_access: Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        last_modification: Timespec { tv_sec: seconds, tv_nsec: nanoseconds as _ },
    };
    match target {
        Target::Open(fd) => fs::futimens(fd, &times),
        Target::Special { directory, name, .. } => fs::utimensat(directory, name, &times, AtFlags::SYMLINK_NOFOLLOW),
    }
}

pub fn remove_acls(target: Target) -> rustix::io::Result<()> {
    [acl::ACCESS, acl::DEFAULT].into_iter().try_for_each(|name| {
        let removed = match target {
            Target::Open(fd) => fs::fremovexattr(fd, name),
            Target::Special { fd, .. } => fs::removexattr(proc_path(fd), name),
        };
        removed.or_else(|error| if matches!(error, Errno::NODATA | Errno::NOTSUP) { Ok(()) } else { Err(error) })
    })
}

pub fn add_flags(fd: BorrowedFd, flags: u32) -> rustix::io::Result<()> {
    fs::ioctl_setflags(fd, fs::ioctl_getflags(fd)? | IFlags::from_bits_retain(flags))
}

impl Context<'_> {
    fn outside(&self, kind: IdKind, id: u32) -> Result<u32> {
        let outside = match kind {
            IdKind::User => self.options.uids.outside(id),
            IdKind::Group => self.options.gids.outside(id),
        };
        outside.ok_or_else(|| Error::new(ErrorKind::UnmappedId, format!("{kind} {id} is not mapped")))
    }

    pub fn not_restored(&self, path: &Path, action: impl Display, error: Errno) {
        self.notes.add(NoteKind::NotRestored, path, format_args!("cannot {action}: {error}"));
    }

    /// Under `best_effort`, a refusal is a note.
    pub fn if_permitted(&self, result: rustix::io::Result<()>, path: &Path, action: impl Display) -> Result<()> {
        match result {
            Err(error @ (Errno::PERM | Errno::ACCESS | Errno::INVAL | Errno::NOTSUP)) if self.options.best_effort => {
                self.not_restored(path, action, error);
                Ok(())
            }
            result => result.map_err(|error| Error::io(action, error)),
        }
    }

    /// What the file system cannot hold is always a note.
    pub fn if_supported(&self, result: rustix::io::Result<()>, path: &Path, action: impl Display) -> Result<()> {
        match result {
            Err(error @ (Errno::NOTSUP | Errno::NOTTY)) => {
                self.not_restored(path, action, error);
                Ok(())
            }
            result => self.if_permitted(result, path, action),
        }
    }
}

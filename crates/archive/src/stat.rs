//! The part of `statx` that both directions use.

use crate::Entry;
use rustix::fs::{AtFlags, FileType, StatxAttributes, StatxFlags, makedev, statx};
use rustix::path::Arg;
use std::os::fd::{AsFd, AsRawFd};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stat {
    /// The device and inode numbers.
    pub id: (u64, u64),
    pub file_type: FileType,
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub links: u32,
    pub size: u64,
    pub allocated: u64,
    pub block_size: u32,
    pub mtime: (i64, u32),
    pub device: (u32, u32),
    pub flags: u32,
    /// Unknown before Linux 5.8.
    pub mount_root: Option<bool>,
}

impl Stat {
    pub fn of(fd: impl AsFd) -> rustix::io::Result<Self> {
        Self::at(fd, c"")
    }

    /// Follows no symlink, and troubles no automounter or remote server.
    pub fn at(directory: impl AsFd, name: impl Arg) -> rustix::io::Result<Self> {
        let how = AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW | AtFlags::NO_AUTOMOUNT | AtFlags::STATX_DONT_SYNC;
        // Asking for the times makes the kernel stamp the next change finely, so that it cannot go unseen.
        let raw = statx(directory, name, how, StatxFlags::BASIC_STATS)?;
        let has = |attribute| raw.stx_attributes.contains(attribute);
        let flag = |attribute, flag| if has(attribute) { flag } else { 0 };
        let knows_mount_roots = raw.stx_attributes_mask.contains(StatxAttributes::MOUNT_ROOT);
        Ok(Self {
            id: (makedev(raw.stx_dev_major, raw.stx_dev_minor), raw.stx_ino),
            file_type: FileType::from_raw_mode(raw.stx_mode.into()),
            mode: u32::from(raw.stx_mode) & 0o7777,
            uid: raw.stx_uid,
            gid: raw.stx_gid,
            links: raw.stx_nlink,
            size: raw.stx_size,
            allocated: raw.stx_blocks.saturating_mul(512),
            block_size: raw.stx_blksize.max(512),
            mtime: (raw.stx_mtime.tv_sec, raw.stx_mtime.tv_nsec),
            device: (raw.stx_rdev_major, raw.stx_rdev_minor),
            flags: flag(StatxAttributes::IMMUTABLE, Entry::IMMUTABLE) | flag(StatxAttributes::APPEND, Entry::APPEND),
            mount_root: knows_mount_roots.then(|| has(StatxAttributes::MOUNT_ROOT)),
        })
    }

    /// Whether this is the root of a mount on a name in the directory with the given id.
    pub fn is_mounted_in(&self, directory: (u64, u64)) -> bool {
        self.mount_root.unwrap_or(self.id.0 != directory.0)
    }
}

/// A path to what `fd` refers to, for the calls that refuse an `O_PATH` descriptor.
pub(crate) fn proc_path(fd: impl AsFd) -> String {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd())
}

//! Files, by descriptor. No lookup here follows a symlink or climbs, unless it says so.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, AtFlags, Dir, FileType, IFlags, Mode, OFlags, StatxFlags, Timespec, Timestamps};
use rustix::io::{self, Errno};

use crate::model::{MountId, path};
use crate::text::Text;

const HANDLE: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

/// A handle on a path that the operator gave, following symlinks.
pub fn open_path(path: &Path) -> io::Result<OwnedFd> {
    fs::open(path, HANDLE, Mode::empty())
}

/// The top of the stack of mounts on this process's root, which `/` alone does not reach.
pub fn open_top() -> io::Result<OwnedFd> {
    open_path("/..".as_ref())
}

/// A handle on `relative` below `base`, which may be a symlink itself. It crosses mounts, and has no limit on length.
pub fn walk(base: impl AsFd, relative: &[u8]) -> io::Result<OwnedFd> {
    let mut reached: Option<OwnedFd> = None;
    for name in path::components(relative) {
        if name == b".." {
            return Err(Errno::XDEV);
        }
        let directory = reached.as_ref().map_or(base.as_fd(), AsFd::as_fd);
        reached = Some(fs::openat(directory, name, HANDLE | OFlags::NOFOLLOW, Mode::empty())?);
    }
    reached.map_or_else(|| io::fcntl_dupfd_cloexec(base, 0), Ok)
}

/// Opens the directory that `handle` points at for reading.
pub fn open_directory(handle: impl AsFd) -> io::Result<OwnedFd> {
    fs::openat(handle, c".", OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())
}

/// The names in an open directory.
pub fn list(directory: OwnedFd) -> io::Result<Vec<Text>> {
    let names = Dir::new(directory)?.map(|entry| entry.map(|entry| Text::from(entry.file_name().to_bytes())));
    names.filter(|name| !name.as_ref().is_ok_and(|name| matches!(&**name, b"." | b".."))).collect()
}

pub fn names(handle: impl AsFd) -> io::Result<Vec<Text>> {
    list(open_directory(handle)?)
}

/// The same, leaving the directory's atime alone where that is allowed.
pub fn names_quietly(handle: impl AsFd) -> io::Result<Vec<Text>> {
    let how = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC | OFlags::NOATIME;
    list(fs::openat(&handle, c".", how, Mode::empty()).or_else(|_| open_directory(&handle))?)
}

pub fn kind(fd: impl AsFd) -> io::Result<FileType> {
    fs::fstat(fd).map(|stat| FileType::from_raw_mode(stat.st_mode))
}

pub fn is_directory(fd: impl AsFd) -> io::Result<bool> {
    kind(fd).map(FileType::is_dir)
}

/// The mount that `fd` is on, and whether `fd` is its root.
pub fn mount_of(fd: impl AsFd) -> io::Result<(MountId, bool)> {
    let stat = fs::statx(fd, c"", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)?;
    Ok((MountId(stat.stx_mnt_id as u32), stat.stx_attributes.contains(fs::StatxAttributes::MOUNT_ROOT)))
}

/// Makes an empty directory or file, and returns a handle on it.
pub fn make(parent: impl AsFd, name: &[u8], directory: bool) -> io::Result<OwnedFd> {
    if directory {
        fs::mkdirat(&parent, name, Mode::from(0o755))?;
    } else {
        fs::mknodat(&parent, name, FileType::RegularFile, Mode::from(0o644), 0)?;
    }
    walk(parent, name)
}

/// Removes a file or an empty directory.
pub fn remove(parent: impl AsFd, name: &[u8]) -> io::Result<()> {
    match fs::unlinkat(&parent, name, AtFlags::empty()) {
        Err(Errno::ISDIR) => fs::unlinkat(&parent, name, AtFlags::REMOVEDIR),
        outcome => outcome,
    }
}

/// Removes `name` and all below it, however deep, lifting immutable flags. It stops at a mountpoint.
pub fn remove_all(parent: BorrowedFd, name: &[u8]) -> io::Result<()> {
    // The names left to remove at each level; the last of each is the directory that the next level lists.
    let mut levels = vec![vec![Text::from(name)]];
    let mut directory = walk(parent, b"")?;
    while let Some(level) = levels.last_mut() {
        let Some(name) = level.last() else {
            levels.pop();
            if !levels.is_empty() {
                directory = fs::openat(&directory, c"..", HANDLE, Mode::empty())?;
            }
            continue;
        };
        let mut outcome = remove(&directory, name);
        if outcome == Err(Errno::PERM) {
            lift_flags(&directory, b".").and(lift_flags(&directory, name))?;
            outcome = remove(&directory, name);
        }
        match outcome {
            Ok(()) | Err(Errno::NOENT) => drop(level.pop()),
            Err(Errno::NOTEMPTY) => {
                directory = walk(&directory, name)?;
                levels.push(names(&directory)?);
            }
            Err(errno) => return Err(errno),
        }
    }
    Ok(())
}

/// A file whose immutable and append flags are off until [`Lifted::put_back`].
pub struct Lifted(Option<(OwnedFd, IFlags)>);

pub fn lift_flags(parent: impl AsFd, name: &[u8]) -> io::Result<Lifted> {
    let stat = fs::statx(&parent, name, AtFlags::SYMLINK_NOFOLLOW, StatxFlags::TYPE)?;
    if !stat.stx_attributes.intersects(fs::StatxAttributes::IMMUTABLE | fs::StatxAttributes::APPEND) {
        return Ok(Lifted(None));
    }
    let file = fs::openat(
        parent,
        name,
        OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let flags = fs::ioctl_getflags(&file)?;
    fs::ioctl_setflags(&file, flags - IFlags::IMMUTABLE - IFlags::APPEND)?;
    Ok(Lifted(Some((file, flags))))
}

impl Lifted {
    pub fn put_back(self) -> io::Result<()> {
        self.0.map_or(Ok(()), |(file, flags)| fs::ioctl_setflags(file, flags))
    }
}

/// A modification time: seconds and nanoseconds.
pub type Mtime = (i64, i64);

pub fn mtime(fd: impl AsFd) -> io::Result<Mtime> {
    let time = fs::statx(fd, c"", AtFlags::EMPTY_PATH, StatxFlags::MTIME)?.stx_mtime;
    Ok((time.tv_sec, time.tv_nsec.into()))
}

pub fn set_mtime(directory: impl AsFd, (tv_sec, tv_nsec): Mtime) -> io::Result<()> {
    let last_access = Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT };
    let times = Timestamps { last_access, last_modification: Timespec { tv_sec, tv_nsec } };
    fs::utimensat(directory, c".", &times, AtFlags::empty())
}

/// Lets `change` add and remove entries of `directory`, and keeps its mtime and flags as they were.
pub fn unnoticed<T>(directory: BorrowedFd, change: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    let (before, lifted) = (mtime(directory)?, lift_flags(directory, b".")?);
    let outcome = change();
    set_mtime(directory, before).and(lifted.put_back()).and(outcome)
}

/// Gives a directory a mode, an owner and a group.
pub fn set_access(directory: impl AsFd, (mode, uid, gid): (u32, u32, u32)) -> io::Result<()> {
    let (uid, gid) = (fs::Uid::from_raw_unchecked(uid), fs::Gid::from_raw_unchecked(gid));
    fs::chownat(&directory, c".", Some(uid), Some(gid), AtFlags::empty())?;
    fs::chmodat(&directory, c".", Mode::from_raw_mode(mode), AtFlags::empty())
}

pub fn access(fd: impl AsFd) -> io::Result<(u32, u32, u32)> {
    fs::fstat(fd).map(|stat| (stat.st_mode & 0o7777, stat.st_uid, stat.st_gid))
}

/// Whether this process has privilege over the superblock of an open file.
///
/// No call asks that, but thawing checks it first. Use this only on file systems that cannot be frozen.
pub fn administers(file: impl AsFd) -> io::Result<bool> {
    const FITHAW: rustix::ioctl::Opcode = rustix::ioctl::opcode::read_write::<i32>(b'X', 120);
    // SAFETY: FITHAW ignores its argument.
    match unsafe { rustix::ioctl::ioctl(file, rustix::ioctl::NoArg::<FITHAW>::new()) } {
        Err(Errno::PERM) => Ok(false),
        Ok(()) | Err(Errno::INVAL | Errno::ACCESS | Errno::NOTTY | Errno::NOTSUP) => Ok(true),
        Err(errno) => Err(errno),
    }
}

/// An anonymous file with this content, open at its start.
pub fn in_memory(content: &[u8]) -> std::io::Result<OwnedFd> {
    let file = std::fs::File::from(fs::memfd_create(c"mountsnap", fs::MemfdFlags::CLOEXEC)?);
    std::os::unix::fs::FileExt::write_all_at(&file, content, 0)?;
    Ok(file.into())
}

//! `/proc`, by a descriptor that keeps working in any mount namespace.

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, AtFlags, Mode, OFlags};

use super::file;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::model::{IdMap, IdMaps};
use crate::text::{Text, number};

pub struct Proc(OwnedFd);

impl Proc {
    pub fn open() -> Result<Self> {
        let proc = Self(file::open_path("/proc".as_ref()).cannot(|| "open /proc")?);
        proc.link("self").cannot(|| "find this process in /proc").map_err(|error| error.remedy("mount proc there"))?;
        Ok(proc)
    }

    /// A directory below `/proc` that another process opened and passed on.
    pub fn at(directory: OwnedFd) -> Self {
        Self(directory)
    }

    pub fn file(&self, path: &str, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        fs::openat(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty())
    }

    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        let mut content = Vec::with_capacity(4096);
        // `take` keeps `read_to_end` from asking for a size, which proc does not know.
        File::from(self.file(path, OFlags::RDONLY)?).take(u64::MAX).read_to_end(&mut content)?;
        Ok(content)
    }

    pub fn write(&self, path: &str, content: &[u8]) -> rustix::io::Result<()> {
        rustix::io::write(self.file(path, OFlags::WRONLY)?, content).map(drop)
    }

    pub fn link(&self, path: &str) -> rustix::io::Result<Text> {
        fs::readlinkat(&self.0, path, Vec::new()).map(|target| target.into_bytes().into())
    }

    pub fn stat(&self, path: &str) -> rustix::io::Result<fs::Stat> {
        fs::statat(&self.0, path, AtFlags::empty())
    }

    /// The numbers that name entries of a directory: processes, threads or descriptors.
    pub fn numbers(&self, directory: &str) -> rustix::io::Result<Vec<i32>> {
        let names = file::list(self.file(directory, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
        Ok(names.iter().filter_map(|name| number(name)).collect())
    }

    /// Opens the namespace of `kind` that `task` is in.
    pub fn namespace(&self, task: &str, kind: &str) -> Result<OwnedFd> {
        self.file(&format!("{task}/ns/{kind}"), OFlags::RDONLY).cannot(|| format!("open /proc/{task}/ns/{kind}"))
    }

    /// The inode number of that namespace. Reading the link is cheaper than following it.
    pub fn namespace_id(&self, task: &str, kind: &str) -> rustix::io::Result<u32> {
        let link = self.link(&format!("{task}/ns/{kind}"))?;
        link.get(kind.len() + 2..link.len().saturating_sub(1)).and_then(number).ok_or(rustix::io::Errno::INVAL)
    }

    pub fn in_initial_user_namespace(&self) -> bool {
        const INITIAL: u32 = 0xefff_fffd;
        // A kernel without user namespaces has no such link.
        self.namespace_id("self", "user").ok().is_none_or(|id| id == INITIAL)
    }

    pub fn id_maps(&self, task: &str) -> Result<IdMaps> {
        let read = |name| {
            let text = self.read(&format!("{task}/{name}")).cannot(|| format!("read a {name}"))?;
            IdMap::parse(&text).ok_or_else(|| Error::new(ErrorKind::System, format!("cannot parse a {name}")))
        };
        Ok(IdMaps { uids: read("uid_map")?, gids: read("gid_map")? })
    }

    pub fn mountinfo(&self) -> Result<Vec<u8>> {
        self.read("thread-self/mountinfo").cannot(|| "read mountinfo")
    }

    /// A path that leads to `fd` itself, even where it is covered. It is relative, and moves this process to `/proc`.
    pub fn path_to(&self, fd: &impl AsFd) -> rustix::io::Result<String> {
        rustix::process::fchdir(&self.0)?;
        Ok(format!("self/fd/{}", fd.as_fd().as_raw_fd()))
    }

    /// Where the kernel says that `fd` is.
    pub fn location(&self, fd: impl AsFd) -> rustix::io::Result<Text> {
        self.link(&format!("self/fd/{}", fd.as_fd().as_raw_fd()))
    }

    /// Opens for real what `fd` only points at.
    pub fn reopen(&self, fd: impl AsFd, flags: OFlags) -> rustix::io::Result<OwnedFd> {
        self.file(&format!("self/fd/{}", fd.as_fd().as_raw_fd()), flags)
    }

    /// The types of file system that need no block device.
    pub fn deviceless_filesystems(&self) -> Result<Vec<Text>> {
        let table = self.read("filesystems").cannot(|| "read /proc/filesystems")?;
        Ok(table
            .split(|&byte| byte == b'\n')
            .filter_map(|line| line.strip_prefix(b"nodev\t"))
            .map(Text::from)
            .collect())
    }
}

impl AsFd for Proc {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

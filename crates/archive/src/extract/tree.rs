//! The directories of the destination: reaching them safely, and setting their metadata at the end.

use super::Context;
use super::metadata::{Metadata, Target, add_flags, remove_acls, set_mtime};
use crate::acl;
use crate::entry::{bytes_of, path_of};
use crate::error::{During, Error, ErrorKind, Escaped, Result};
use crate::stat::Stat;
use rustix::fs::{AtFlags, Mode, OFlags, chmodat, fchmod, fgetxattr, mkdirat, openat};
use rustix::io::Errno;
use std::collections::BTreeMap;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;

/// Deeper directories are closed while the cursor is below them, and found again through `..`.
const LEVELS_KEPT_OPEN: usize = 16;
/// About the memory that a directory or a flagged file takes, without its name.
const BYTES_PER_RECORD: u64 = 256;

/// What a directory gets at the end.
enum Ending {
    Metadata(Metadata),
    /// It was there before and has no member, so it gets its time back.
    OldTime((i64, u32)),
}

struct Directory {
    parent: usize,
    depth: usize,
    name: Arc<[u8]>,
    id: (u64, u64),
    existed: bool,
    passes_on_acls: bool,
    ending: Ending,
    /// Whether it has got its ending early, and was not entered since.
    finished: bool,
    flags: u32,
}

/// One level of the cursor.
struct Level {
    directory: usize,
    fd: Option<Arc<OwnedFd>>,
    path_len: usize,
}

/// A directory to create things in.
pub struct Parent {
    pub fd: Arc<OwnedFd>,
    pub passes_on_acls: bool,
}

pub struct Tree<'a> {
    context: &'a Context<'a>,
    /// Parents come before their children; the first is the destination.
    directories: Vec<Directory>,
    children: BTreeMap<(usize, Arc<[u8]>), usize>,
    /// Flags would stop writes and links, so they wait too: a directory, a file's name in it, and its flags.
    flagged_files: Vec<(usize, Box<[u8]>, u32)>,
    remembered_bytes: u64,
    /// The cursor: the directory that is open, its path, and its ancestors.
    current: usize,
    fd: Arc<OwnedFd>,
    path: Vec<u8>,
    ancestors: Vec<Level>,
    /// Set while the cursor is in a directory that was just made, and is still empty.
    untouched: Option<Stat>,
}

impl<'a> Tree<'a> {
    pub fn new(into: BorrowedFd, context: &'a Context<'a>) -> Result<Self> {
        let fd = open_directory(into, b".").during("open the destination")?;
        let top = Directory::existing(&fd, &Stat::of(&fd).during("stat the destination")?);
        let (children, flagged_files, path, ancestors, untouched) = Default::default();
        let (directories, fd) = (vec![top], Arc::new(fd));
        Ok(Self {
            context,
            directories,
            children,
            flagged_files,
            remembered_bytes: 0,
            current: 0,
            fd,
            path,
            ancestors,
            untouched,
        })
    }

    /// Gives a directory to create things in.
    pub fn enter(&mut self, path: &[u8]) -> Result<Parent> {
        self.move_to(path)?;
        self.untouched = None;
        Ok(Parent { fd: Arc::clone(&self.fd), passes_on_acls: self.directories[self.current].passes_on_acls })
    }

    /// Moves the cursor to a directory, making what is missing on the way.
    fn move_to(&mut self, path: &[u8]) -> Result<()> {
        let common = self.path.iter().zip(path).take_while(|(here, there)| here == there).count();
        while self.path.len() > common || !self.path.is_empty() && path.get(self.path.len()).is_some_and(|&b| b != b'/')
        {
            self.go_up()?;
        }
        for name in path[self.path.len()..].split(|&byte| byte == b'/').filter(|name| !name.is_empty()) {
            let key = (self.current, Arc::from(name));
            match self.children.get(&key) {
                Some(&child) => self.go_down(child)?,
                None => self.make(key.1)?,
            }
        }
        Ok(())
    }

    pub fn add_directory(&mut self, path: &Path, mut metadata: Metadata, flags: u32) -> Result<()> {
        self.move_to(bytes_of(path))?;
        self.remember(metadata.xattr_bytes())?;
        let directory = &mut self.directories[self.current];
        metadata.inherits_acls = directory.existed;
        (directory.ending, directory.flags) = (Ending::Metadata(metadata), flags);
        Ok(())
    }

    /// Sets the flags of a file in the cursor's directory at the end.
    pub fn flag_later(&mut self, name: &[u8], flags: u32) -> Result<()> {
        if flags == 0 {
            return Ok(());
        }
        self.flagged_files.push((self.current, name.into(), flags));
        self.remember(BYTES_PER_RECORD + name.len() as u64)
    }

    /// Counts memory that is held until the end.
    pub fn remember(&mut self, bytes: u64) -> Result<()> {
        self.remembered_bytes += bytes;
        let limit = self.context.options.limits.max_deferred_bytes;
        if self.remembered_bytes > limit { Err(Error::limit("max_deferred_bytes", limit)) } else { Ok(()) }
    }

    pub fn finish(mut self) -> Result<()> {
        self.untouched = None;
        for (directory, name, flags) in std::mem::take(&mut self.flagged_files) {
            self.go_to(directory)?;
            let path = path_of(&self.path).join(path_of(&name));
            let how = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
            let set = openat(&self.fd, &*name, how, Mode::empty()).and_then(|fd| add_flags(fd.as_fd(), flags));
            self.context.if_supported(set, &path, "set its flags").map_err(|error| error.at(&path))?;
        }
        // Children go first, and the cursor leaves each before its mode can forbid that.
        for index in (0..self.directories.len()).rev() {
            if self.directories[index].finished {
                continue;
            }
            self.go_to(index)?;
            let (fd, path) = (Arc::clone(&self.fd), path_of(&self.path).to_owned());
            self.go_up()?;
            self.directories[index].finish(fd.as_fd(), &path, self.context).map_err(|error| error.at(&path))?;
        }
        Ok(())
    }

    /// Makes a directory in the cursor's, or takes the one that is there, and moves into it.
    fn make(&mut self, name: Arc<[u8]>) -> Result<()> {
        self.remember(BYTES_PER_RECORD + name.len() as u64)?;
        let parent = &self.directories[self.current];
        let existed = match mkdirat(&self.fd, &*name, Mode::RWXU) {
            Err(Errno::EXIST) => true,
            made => made.map(|()| false).during("make a directory")?,
        };
        let opened = match open_directory(&self.fd, &name) {
            // The umask took the owner's own permissions.
            Err(Errno::ACCESS) if !existed => {
                chmodat(&self.fd, &*name, Mode::RWXU, AtFlags::empty()).and_then(|()| open_directory(&self.fd, &name))
            }
            opened => opened,
        };
        let fd = match opened {
            Err(Errno::NOTDIR | Errno::LOOP) => return Err(in_the_way(&name, "is not a directory")),
            opened => opened.during("open a directory")?,
        };
        let stat = Stat::of(&fd).during("stat a directory")?;
        if stat.is_mounted_in(parent.id) {
            return Err(in_the_way(&name, "is a mountpoint"));
        }
        let found =
            if existed { Directory::existing(&fd, &stat) } else { Directory::new(&fd, &stat, parent, self.context)? };
        let directory = Directory { parent: self.current, depth: parent.depth + 1, name: Arc::clone(&name), ..found };
        self.children.insert((self.current, name), self.directories.len());
        self.directories.push(directory);
        self.push(self.directories.len() - 1, fd);
        self.untouched = (!existed).then_some(stat);
        Ok(())
    }

    fn go_to(&mut self, mut target: usize) -> Result<()> {
        let mut way_down = Vec::new();
        while target != self.current {
            if self.directories[target].depth > self.ancestors.len() {
                way_down.push(target);
                target = self.directories[target].parent;
            } else {
                self.go_up()?;
            }
        }
        way_down.into_iter().rev().try_for_each(|child| self.go_down(child))
    }

    fn go_down(&mut self, child: usize) -> Result<()> {
        let fd = self.reopen(&self.directories[child].name, child)?;
        self.directories[child].finished = false;
        self.push(child, fd);
        Ok(())
    }

    fn push(&mut self, child: usize, fd: OwnedFd) {
        let parent_fd = std::mem::replace(&mut self.fd, Arc::new(fd));
        let fd = (self.ancestors.len() < LEVELS_KEPT_OPEN).then_some(parent_fd);
        self.ancestors.push(Level { directory: self.current, fd, path_len: self.path.len() });
        self.current = child;
        if !self.path.is_empty() {
            self.path.push(b'/');
        }
        self.path.extend_from_slice(&self.directories[child].name);
    }

    /// An empty directory, as most mountpoints are, is finished as it is left, which saves opening it again.
    fn finish_if_empty(&mut self) -> Result<()> {
        let directory = &mut self.directories[self.current];
        if let (Some(stat), Ending::Metadata(metadata)) = (self.untouched.take(), &directory.ending)
            && directory.flags == 0
            && metadata.leaves_directory_usable()
        {
            let (target, path) = (Target::Open(self.fd.as_fd()), path_of(&self.path));
            metadata.apply(target, &stat, path, self.context).map_err(|error| error.at(path))?;
            directory.finished = true;
        }
        Ok(())
    }

    fn go_up(&mut self) -> Result<()> {
        self.finish_if_empty()?;
        let Some(Level { directory, fd, path_len }) = self.ancestors.pop() else { return Ok(()) };
        self.fd = fd.map_or_else(|| self.reopen(b"..", directory).map(Arc::new), Ok)?;
        self.current = directory;
        self.path.truncate(path_len);
        Ok(())
    }

    /// Opens a neighbour of the cursor, and checks that nobody has put another directory there.
    fn reopen(&self, name: &[u8], directory: usize) -> Result<OwnedFd> {
        let opened = open_directory(&self.fd, name).and_then(|fd| Ok((Stat::of(&fd)?.id, fd)));
        let (id, fd) = opened.during("open a directory again")?;
        if id == self.directories[directory].id { Ok(fd) } else { Err(in_the_way(name, "was moved meanwhile")) }
    }
}

impl Directory {
    fn existing(fd: &OwnedFd, stat: &Stat) -> Self {
        let passes_on_acls = !matches!(fgetxattr(fd, acl::DEFAULT, &mut [0u8; 0]), Err(Errno::NODATA | Errno::NOTSUP));
        Self { existed: true, passes_on_acls, ..Self::unplaced(stat, Ending::OldTime(stat.mtime)) }
    }

    /// Until it is finished, a new directory is its creator's alone, and passes nothing on.
    fn new(fd: &OwnedFd, stat: &Stat, parent: &Self, context: &Context) -> Result<Self> {
        if parent.passes_on_acls {
            remove_acls(Target::Open(fd.as_fd())).during("remove inherited ACLs")?;
        }
        if stat.mode & 0o700 != 0o700 {
            fchmod(fd, Mode::RWXU).during("set a directory's mode")?;
        }
        let ending = Ending::Metadata(Metadata::of_implied_directory(stat, context));
        Ok(Self::unplaced(stat, ending))
    }

    fn unplaced(stat: &Stat, ending: Ending) -> Self {
        let (parent, depth, name, existed, passes_on_acls, finished, flags) = Default::default();
        Self { parent, depth, name, id: stat.id, existed, passes_on_acls, ending, finished, flags }
    }

    fn finish(&self, fd: BorrowedFd, path: &Path, context: &Context) -> Result<()> {
        let now = Stat::of(fd).during("stat it")?;
        match &self.ending {
            Ending::Metadata(metadata) => metadata.apply(Target::Open(fd), &now, path, context)?,
            Ending::OldTime(mtime) if now.mtime != *mtime => {
                context.if_permitted(set_mtime(Target::Open(fd), *mtime), path, "set its time")?;
            }
            Ending::OldTime(_) => {}
        }
        if self.flags == 0 { Ok(()) } else { context.if_supported(add_flags(fd, self.flags), path, "set its flags") }
    }
}

fn open_directory(parent: impl AsFd, name: &[u8]) -> rustix::io::Result<OwnedFd> {
    openat(parent, name, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty())
}

fn in_the_way(name: &[u8], why: &str) -> Error {
    Error::new(ErrorKind::Unsafe, format!("its path leads through \"{}\", which {why}", Escaped(name)))
}

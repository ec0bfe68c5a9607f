//! Refills a volume so that a failure leaves it as it was.
//!
//! What the volume held waits in a marker directory, whose name tells how far the refill has come. Whoever finds a
//! marker can therefore finish the job or take it back.

use std::hash::{BuildHasher, RandomState};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, FlockOperation, XattrFlags};
use rustix::io::{self, Errno};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::guardian::{Guardian, Undo};
use crate::kernel::file::{self, Mtime};
use crate::text::{Text, number};

/// The old entries are being moved into it, or back out.
const MOVING: &str = ".mountsnap-moving-";
/// It holds all the old entries; everything outside it is new.
const FILLING: &str = ".mountsnap-filling-";
/// The refill is whole, and the old entries are being removed.
const FILLED: &str = ".mountsnap-filled-";

/// The end of the marker directory's names. It is random, so that no member of an archive can name the directory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Marker(u64);

/// What a refill overwrites of the volume's top directory.
#[derive(Clone, Serialize, Deserialize)]
pub struct Attributes {
    access: (u32, u32, u32),
    mtime: Mtime,
    xattrs: Vec<(Text, Vec<u8>)>,
}

fn xattr_names(directory: &OwnedFd) -> io::Result<Vec<Text>> {
    let mut list = vec![0; 1 << 16];
    let length = fs::flistxattr(directory, &mut list)
        .or_else(|errno| if errno == Errno::NOTSUP { Ok(0) } else { Err(errno) })?;
    Ok(list[..length].split(|&byte| byte == 0).filter(|name| !name.is_empty()).map(Text::from).collect())
}

impl Attributes {
    fn read(volume: BorrowedFd) -> io::Result<Self> {
        let directory = file::open_directory(volume)?;
        let with_value = |name: Text| {
            let mut value = vec![0; 1 << 16];
            let length = fs::fgetxattr(&directory, &*name, &mut value)?;
            Ok((name, value[..length].to_vec()))
        };
        let xattrs = xattr_names(&directory)?.into_iter().map(with_value).collect::<io::Result<_>>()?;
        Ok(Self { access: file::access(volume)?, mtime: file::mtime(volume)?, xattrs })
    }

    pub fn apply(&self, volume: BorrowedFd) -> io::Result<()> {
        let (directory, now) = (file::open_directory(volume)?, Self::read(volume)?);
        for (name, _) in now.xattrs.iter().filter(|(name, _)| self.xattrs.iter().all(|(kept, _)| kept != name)) {
            fs::fremovexattr(&directory, &**name)?;
        }
        for (name, value) in self.xattrs.iter().filter(|xattr| !now.xattrs.contains(xattr)) {
            fs::fsetxattr(&directory, &**name, value, XattrFlags::empty())?;
        }
        if now.access != self.access {
            file::set_access(volume, self.access)?;
        }
        file::set_mtime(volume, self.mtime)
    }
}

impl Marker {
    /// The marker and the stage that an entry of a volume stands for.
    fn parse(name: &[u8]) -> Option<(Self, &'static str)> {
        [MOVING, FILLING, FILLED].into_iter().find_map(|stage| {
            let marker = Self(number(name.strip_prefix(stage.as_bytes())?)?);
            (*marker.name(stage) == *name).then_some((marker, stage))
        })
    }

    fn name(self, stage: &str) -> Text {
        format!("{stage}{}", self.0).into()
    }

    fn advance(self, volume: BorrowedFd, from: &str, to: &str) -> io::Result<()> {
        fs::renameat(volume, &*self.name(from), volume, &*self.name(to))
    }

    fn move_entries(self, from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
        let own = self.name(MOVING);
        file::names(from)?.iter().filter(|name| **name != own).try_for_each(|name| {
            let lifted = file::lift_flags(from, name)?;
            fs::renameat(from, &**name, to, &**name).and(lifted.put_back())
        })
    }

    fn move_aside(self, volume: BorrowedFd) -> io::Result<()> {
        fs::mkdirat(volume, &*self.name(MOVING), fs::Mode::from(0o700))?;
        self.move_entries(volume, file::walk(volume, &self.name(MOVING))?.as_fd())?;
        self.advance(volume, MOVING, FILLING)
    }

    /// Takes back a refill that was cut short.
    pub fn take_back(self, volume: BorrowedFd) -> io::Result<()> {
        let (entries, moving, filling) = (file::names(volume)?, self.name(MOVING), self.name(FILLING));
        if entries.contains(&filling) {
            file::lift_flags(volume, b".")?;
            entries.iter().filter(|name| **name != filling).try_for_each(|name| file::remove_all(volume, name))?;
            self.advance(volume, FILLING, MOVING)?;
        } else if !entries.contains(&moving) {
            return Ok(());
        }
        self.move_entries(file::walk(volume, &moving)?.as_fd(), volume)?;
        file::remove(volume, &moving)
    }

    /// Tidies up after a refill that was whole, and that left the volume with this `mtime`.
    pub fn discard_old(self, volume: BorrowedFd, mtime: Mtime) -> io::Result<()> {
        let lifted = file::lift_flags(volume, b".")?;
        let removed = match self.advance(volume, FILLING, FILLED) {
            Ok(()) | Err(Errno::NOENT) => file::remove_all(volume, &self.name(FILLED)),
            failed => failed,
        };
        removed.and(file::set_mtime(volume, mtime)).and(lifted.put_back())
    }
}

/// Clears away what a refill that was killed left behind.
fn recover(volume: BorrowedFd) -> io::Result<()> {
    file::names(volume)?.iter().filter_map(|name| Marker::parse(name)).try_for_each(|(marker, stage)| match stage {
        FILLED => marker.discard_old(volume, file::mtime(volume)?),
        _ => marker.take_back(volume),
    })
}

/// Whether the volume holds anything of its own, not counting what a refill that was killed left behind.
pub fn is_occupied(volume: BorrowedFd) -> io::Result<bool> {
    let mut has_own = false;
    for name in file::names(volume)? {
        let holds_old = || Ok(!file::names(file::walk(volume, &name)?)?.is_empty());
        match Marker::parse(&name) {
            Some((_, FILLING)) => return holds_old(),
            Some((_, MOVING)) => has_own |= holds_old()?,
            Some(_) => {}
            None => has_own = true,
        }
    }
    Ok(has_own)
}

pub fn occupied(path: &Text) -> Error {
    Error::new(ErrorKind::Argument, format!("cannot refill the volume {path:?}"))
        .cause("it is not empty")
        .remedy("empty it, or replace its content with --overwrite-volumes")
}

/// A volume with new content. The guardian brings the old content back, or removes it once told to forget the refill.
pub struct Refill {
    _lock: OwnedFd,
}

impl Refill {
    /// Moves the old content aside, and lets `fill` write the new.
    pub fn run(
        volume: OwnedFd,
        path: &Text,
        overwrite: bool,
        guardian: &Guardian,
        fill: impl FnOnce(BorrowedFd) -> Result<()>,
    ) -> Result<Self> {
        let action = || format!("refill the volume {path:?}");
        let refuse = |kind, why| Err(Error::new(kind, format!("cannot {}", action())).cause(why));
        let (top, lock) = (volume.as_fd(), file::open_directory(&volume).cannot(action)?);
        // Another refill would take ours for one that was killed.
        if fs::flock(&lock, FlockOperation::NonBlockingLockExclusive) == Err(Errno::WOULDBLOCK) {
            return refuse(ErrorKind::Argument, "another restore is refilling it, or another program has locked it");
        }
        if !overwrite && is_occupied(top).cannot(action)? {
            return Err(occupied(path));
        }
        recover(top).cannot(action)?;
        let marker = Marker(RandomState::new().hash_one(std::time::SystemTime::now()));
        guardian.remember(Undo::Refill(marker, Attributes::read(top).cannot(action)?), &lock)?;
        marker.move_aside(top).cannot(action)?;
        fill(top)?;
        // The next refill would obey it.
        if file::names(top).cannot(action)?.iter().filter_map(|name| Marker::parse(name)).count() != 1 {
            return refuse(ErrorKind::Image, "its saved content holds the marker of another refill");
        }
        guardian.postpone(Undo::OldContent(marker, file::mtime(top).cannot(action)?), &lock)?;
        Ok(Self { _lock: lock })
    }
}

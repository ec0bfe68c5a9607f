//! Refills a volume so that a failure leaves it as it was.
//!
//! What the volume held waits in a marker directory, whose name tells how far the refill has come. Whoever finds a
//! marker can therefore finish the job or take it back.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::fs::{self, XattrFlags};
use rustix::io::{self, Errno};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::guardian::{Guardian, Undo};
use crate::kernel::file::{self, Mtime};
use crate::text::Text;

/// The old entries are being moved into it, or back out.
const MOVING: &[u8] = b".mountsnap-moving";
/// It holds all the old entries; everything outside it is new.
const FILLING: &[u8] = b".mountsnap-filling";
/// The refill is whole, and the old entries are being removed.
const FILLED: &[u8] = b".mountsnap-filled";

/// What a refill overwrites of the volume's top directory.
#[derive(Serialize, Deserialize)]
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

fn rename(volume: BorrowedFd, from: &[u8], to: &[u8]) -> io::Result<()> {
    fs::renameat(volume, from, volume, to)
}

fn move_entries(from: BorrowedFd, to: BorrowedFd) -> io::Result<()> {
    file::names(from)?.iter().filter(|name| ***name != *MOVING).try_for_each(|name| {
        let lifted = file::lift_flags(from, name)?;
        fs::renameat(from, &**name, to, &**name).and(lifted.put_back())
    })
}

/// Takes back a refill that was cut short, or tidies up after one that was whole.
pub fn recover(volume: BorrowedFd) -> io::Result<()> {
    let entries = file::names(volume)?;
    let has = |marker: &[u8]| entries.iter().any(|name| **name == *marker);
    if has(FILLING) {
        file::lift_flags(volume, b".")?;
        entries.iter().filter(|name| ***name != *FILLING).try_for_each(|name| file::remove_all(volume, name))?;
        rename(volume, FILLING, MOVING)?;
    }
    if has(FILLING) || has(MOVING) {
        move_entries(file::walk(volume, MOVING)?.as_fd(), volume)?;
        file::remove(volume, MOVING)?;
    }
    if has(FILLED) { file::unnoticed(volume, || file::remove_all(volume, FILLED)) } else { Ok(()) }
}

/// Whether the volume holds anything of its own, not counting what a refill that was killed left behind.
pub fn is_occupied(volume: BorrowedFd) -> io::Result<bool> {
    let entries = file::names(volume)?;
    let has = |marker: &[u8]| entries.iter().any(|name| **name == *marker);
    let holds_old = |marker| Ok(has(marker) && !file::names(file::walk(volume, marker)?)?.is_empty());
    if has(FILLING) {
        return holds_old(FILLING);
    }
    Ok(holds_old(MOVING)? || entries.iter().any(|name| ![MOVING, FILLED].contains(&&**name)))
}

pub fn occupied(path: &Text) -> Error {
    Error::new(ErrorKind::Argument, format!("cannot refill the volume {path:?}"))
        .cause("it is not empty")
        .remedy("empty it, or replace its content with --overwrite-volumes")
}

/// A volume with new content, which the guardian removes again unless [`Refill::keep`] is called.
pub struct Refill {
    volume: OwnedFd,
    path: Text,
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
        let (top, action) = (volume.as_fd(), || format!("refill the volume {path:?}"));
        if !overwrite && is_occupied(top).cannot(action)? {
            return Err(occupied(path));
        }
        recover(top).cannot(action)?;
        guardian.remember(Undo::Refill(Attributes::read(top).cannot(action)?), top)?;
        let move_aside = || {
            fs::mkdirat(top, MOVING, fs::Mode::from(0o700))?;
            move_entries(top, file::walk(top, MOVING)?.as_fd())?;
            rename(top, MOVING, FILLING)
        };
        move_aside().cannot(action)?;
        fill(top)?;
        Ok(Self { volume, path: path.clone() })
    }

    /// Removes the old content. Call it once the guardian has forgotten the refill.
    pub fn keep(self) -> Result<()> {
        let top = self.volume.as_fd();
        let finish = || rename(top, FILLING, FILLED).and_then(|()| file::remove_all(top, FILLED));
        file::unnoticed(top, finish).cannot(|| format!("remove the old content of the volume {:?}", self.path))
    }
}

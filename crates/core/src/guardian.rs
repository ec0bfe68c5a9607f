//! A process that undoes the worker's changes to the outside world, even if the worker is killed with SIGKILL.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::{self, Errno};
use serde::{Deserialize, Serialize};

use crate::error::Result;
use crate::image::names;
use crate::kernel::channel::Channel;
use crate::kernel::process::Child;
use crate::kernel::procfs::Proc;
use crate::kernel::{classic, file};
use crate::text::Text;
use crate::volume;

/// A way to undo a change. It is registered before the change is made, so it must be harmless if that never was.
#[derive(Serialize, Deserialize)]
pub enum Undo {
    /// Writes this to the file.
    Write(Text),
    /// Removes this entry of the directory, if it is a file or is empty, and puts the directory's mtime back.
    Remove(Text, file::Mtime),
    /// Removes this entry of the directory, if it is an empty directory.
    RemoveEmpty(Text),
    /// Removes this entry of the directory, with all below it.
    RemoveAll(Text),
    /// Removes the files of an image from the directory.
    RemoveImage,
    /// Unmounts what is mounted on this entry of the directory.
    Unmount(Text),
    /// Takes a refill of the directory back, and gives it these attributes again.
    Refill(volume::Attributes),
}

#[derive(Serialize, Deserialize)]
enum Order {
    Remember(Undo),
    Forget,
}

/// Dropping it undoes, last first, all that it has not been told to forget.
pub struct Guardian(Option<(Child, Channel)>);

impl Guardian {
    /// Start it before leaving the host's namespaces.
    pub fn start(proc: &Proc) -> Result<Self> {
        let started = Child::with_channel(|channel| {
            // A signal to the whole process group must miss us. It fails only for a group leader, which a fork is not.
            let _ = rustix::process::setsid();
            let mut changes = Vec::new();
            while let Ok(Some((order, mut fds))) = channel.receive() {
                match order {
                    Order::Remember(undo) => changes.extend(fds.pop().map(|fd| (undo, fd))),
                    Order::Forget => changes.clear(),
                }
                if channel.answer(Ok(((), Vec::new()))).is_err() {
                    break;
                }
            }
            // Nobody is left to tell of a failure, and the other changes still need undoing.
            changes.into_iter().rev().filter_map(|(undo, fd)| undo.run(proc, fd).err()).count() as i32
        })?;
        Ok(Self(Some(started)))
    }

    /// Returns once the guardian has the order, so that the change cannot outrun it.
    fn order(&self, order: Order, fds: &[BorrowedFd]) -> Result<()> {
        let Some((_, channel)) = &self.0 else { return Ok(()) };
        channel.send(&order, fds)?;
        channel.outcome::<()>().map(drop)
    }

    pub fn remember(&self, undo: Undo, fd: impl AsFd) -> Result<()> {
        self.order(Order::Remember(undo), &[fd.as_fd()])
    }

    /// Keeps the changes so far.
    pub fn forget(&self) -> Result<()> {
        self.order(Order::Forget, &[])
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        if let Some((child, channel)) = self.0.take() {
            channel.hang_up();
            child.wait();
        }
    }
}

impl Undo {
    fn run(self, proc: &Proc, fd: OwnedFd) -> io::Result<()> {
        match self {
            Self::Write(content) => io::pwrite(fd, &content, 0).map(drop),
            Self::Remove(name, mtime) => file::remove(&fd, &name).and_then(|()| file::set_mtime(fd, mtime)),
            Self::RemoveEmpty(name) => rustix::fs::unlinkat(fd, &*name, rustix::fs::AtFlags::REMOVEDIR),
            Self::RemoveAll(name) => file::remove_all(fd.as_fd(), &name),
            Self::RemoveImage => {
                let mut written: Vec<_> = file::names(&fd)?.into_iter().filter(|name| names::is_ours(name)).collect();
                written.sort_by_key(|name| **name != *names::MANIFEST.as_bytes());
                written.iter().try_for_each(|name| file::remove(&fd, name))
            }
            Self::Unmount(name) => match classic::unmount(proc, file::walk(fd, &name)?) {
                Err(Errno::INVAL) => Ok(()),
                outcome => outcome,
            },
            Self::Refill(attributes) => volume::recover(fd.as_fd()).and_then(|()| attributes.apply(fd.as_fd())),
        }
    }
}

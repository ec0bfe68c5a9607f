//! A process that undoes the worker's changes to the outside world, even if the worker is killed with SIGKILL.
//!
//! Both keep the same ledger, so either can settle it if the other dies.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::{Mutex, MutexGuard, PoisonError};

use rustix::io::{self, Errno};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, Result};
use crate::image::names;
use crate::kernel::channel::{Channel, ended_early};
use crate::kernel::process::{self, Child, value_from_child};
use crate::kernel::procfs::Proc;
use crate::kernel::{classic, credentials, file, namespace};
use crate::text::Text;
use crate::volume;

/// A way to undo a change. It is registered before the change is made, and may be tried twice, so it must be harmless
/// if there is nothing to undo.
#[derive(Clone, Serialize, Deserialize)]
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
    /// Unmounts the tree from the mount namespace that is the second descriptor.
    Detach,
    /// Kills the process of the pidfd, and waits for its end.
    Kill,
    /// Takes a refill of the directory back, and gives it these attributes again.
    Refill(volume::Marker, volume::Attributes),
    /// Removes the content that a refill of the directory has replaced, and gives it this mtime again.
    OldContent(volume::Marker, file::Mtime),
}

#[derive(Clone, Serialize, Deserialize)]
enum Order {
    Remember(Undo),
    Postpone(Undo),
    Forget,
}

#[derive(Default)]
struct Ledger {
    due: Vec<(Undo, Vec<OwnedFd>)>,
    postponed: Vec<(Undo, Vec<OwnedFd>)>,
}

impl Ledger {
    fn enter(&mut self, order: Order, fds: Vec<OwnedFd>) {
        match order {
            Order::Remember(undo) => self.due.push((undo, fds)),
            Order::Postpone(undo) => self.postponed.push((undo, fds)),
            Order::Forget => self.due = std::mem::take(&mut self.postponed),
        }
    }

    /// Last first. One failure does not hold up the rest.
    fn settle(&self, proc: &Proc) -> Result<()> {
        Error::all(self.due.iter().rev().filter_map(|(undo, fds)| undo.run(proc, fds).err()))
    }
}

/// Dropping it undoes all that it has not been told to forget.
pub struct Guardian {
    /// `None` once it has finished.
    duty: Mutex<Option<Duty>>,
    proc: Proc,
    home: OwnedFd,
}

struct Duty {
    child: Child,
    channel: Channel,
    ledger: Ledger,
}

impl Guardian {
    /// Start it before leaving the host's namespaces.
    pub fn start(proc: &Proc) -> Result<Self> {
        let home = proc.namespace("self", "mnt")?;
        let proc = Proc::at(proc.as_fd().try_clone_to_owned().cannot(|| "keep /proc open")?);
        let (child, channel) = Child::with_channel(|channel| watch(&proc, &channel).is_err().into())?;
        Ok(Self { duty: Some(Duty { child, channel, ledger: Ledger::default() }).into(), proc, home })
    }

    fn duty(&self) -> MutexGuard<'_, Option<Duty>> {
        self.duty.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Once the order is in the socket, the guardian reads it before it learns of this process's end.
    fn order(&self, order: Order, fds: &[BorrowedFd]) -> Result<()> {
        let copies = fds.iter().map(BorrowedFd::try_clone_to_owned).collect::<std::io::Result<_>>();
        let copies = copies.cannot(|| "keep a file open for cleaning up")?;
        let mut duty = self.duty();
        let Duty { channel, ledger, .. } = duty.as_mut().ok_or_else(ended_early)?;
        channel.send(&order, fds)?;
        ledger.enter(order, copies);
        Ok(())
    }

    pub fn remember(&self, undo: Undo, fd: impl AsFd) -> Result<()> {
        self.remember_with(undo, &[fd.as_fd()])
    }

    /// Returns once the guardian has answered, since only then is it out of reach of signals to the process group.
    pub fn remember_with(&self, undo: Undo, fds: &[BorrowedFd]) -> Result<()> {
        self.order(Order::Remember(undo), fds)?;
        self.duty().as_ref().ok_or_else(ended_early)?.channel.outcome::<()>().map(drop)
    }

    /// Registers what is to be done only if the changes are kept.
    pub fn postpone(&self, undo: Undo, fd: impl AsFd) -> Result<()> {
        self.order(Order::Postpone(undo), &[fd.as_fd()])
    }

    /// Keeps the changes so far, all at once. If it fails, none is kept.
    pub fn forget(&self) -> Result<()> {
        self.order(Order::Forget, &[])
    }

    /// Does now what is due, and tells what could not be done.
    pub fn finish(&self) -> Result<()> {
        let Some(Duty { child, channel, ledger }) = self.duty().take() else { return Ok(()) };
        channel.hang_up();
        if child.wait().and_then(|status| status.exit_status()) == Some(0) {
            return Ok(());
        }
        value_from_child(|| {
            // A mountpoint cannot be removed from where it is one. Without privilege there is no way back.
            let _ = namespace::enter_mounts(&self.home);
            ledger.settle(&self.proc)
        })
    }
}

impl Drop for Guardian {
    fn drop(&mut self) {
        // The failure that led here is the one to report.
        let _ = self.finish();
    }
}

/// The guardian's life. If it fails before the worker has hung up, it leaves everything to the worker.
fn watch(proc: &Proc, channel: &Channel) -> Result<()> {
    rustix::process::setsid().cannot(|| "leave the caller's session")?;
    let mut ledger = Ledger::default();
    while let Some((order, fds)) = channel.receive()? {
        if matches!(order, Order::Remember(_)) && channel.answer(Ok(((), Vec::new()))).is_err() {
            channel.fall_silent();
        }
        ledger.enter(order, fds);
    }
    ledger.settle(proc)
}

fn unless(harmless: Errno, outcome: io::Result<()>) -> io::Result<()> {
    outcome.or_else(|errno| if errno == harmless { Ok(()) } else { Err(errno) })
}

impl Undo {
    fn run(&self, proc: &Proc, fds: &[OwnedFd]) -> Result<()> {
        let [fd, others @ ..] = fds else { return Err(ended_early()) };
        let fd = fd.as_fd();
        let outcome = match self {
            Self::Write(content) => io::pwrite(fd, content, 0).map(drop),
            Self::Remove(name, mtime) => {
                unless(Errno::NOENT, file::remove(fd, name)).and_then(|()| file::set_mtime(fd, *mtime))
            }
            Self::RemoveEmpty(name) => {
                unless(Errno::NOENT, rustix::fs::unlinkat(fd, &**name, rustix::fs::AtFlags::REMOVEDIR))
            }
            Self::RemoveAll(name) => file::remove_all(fd, name),
            Self::RemoveImage => remove_image(fd),
            Self::Unmount(name) => {
                unless(Errno::NOENT, file::walk(fd, name).and_then(|pin| unmount(proc, pin.as_fd())))
            }
            Self::Detach => return others.iter().try_for_each(|namespace| detach(proc, fd, namespace)),
            Self::Kill => unless(Errno::SRCH, process::kill_and_await(fd)),
            Self::Refill(marker, attributes) => marker.take_back(fd).and_then(|()| attributes.apply(fd)),
            Self::OldContent(marker, mtime) => marker.discard_old(fd, *mtime),
        };
        outcome.cannot(|| format!("clean up in {:?}", proc.location(fd).unwrap_or_default()))
    }
}

/// The manifest goes first, so that what is left is never taken for a whole image.
fn remove_image(directory: BorrowedFd) -> io::Result<()> {
    let mut written: Vec<_> = file::names(directory)?.into_iter().filter(|name| names::is_ours(name)).collect();
    written.sort_by_key(|name| **name != *names::MANIFEST.as_bytes());
    written.iter().try_for_each(|name| file::remove(directory, name))
}

fn unmount(proc: &Proc, mount: BorrowedFd) -> io::Result<()> {
    unless(Errno::INVAL, classic::unmount(proc, mount))
}

fn detach(proc: &Proc, tree: BorrowedFd, mounts: &OwnedFd) -> Result<()> {
    value_from_child(|| {
        if !credentials::is_privileged() {
            namespace::owner(proc, mounts)?.iter().try_for_each(|owner| namespace::enter_user(proc, owner))?;
        }
        namespace::enter_mounts(mounts)?;
        unmount(proc, tree).cannot(|| "detach the tree")
    })
}

//! The steps that make mount namespaces.

use std::os::fd::{AsFd, OwnedFd};

use rustix::thread::UnshareFlags;

use super::execute::{Bare, Built, Executor, Room};
use super::yard::Yard;
use super::{Destination, open_supplied};
use crate::error::{Context, Result};
use crate::kernel::classic::Propagation;
use crate::kernel::process::fds_from_child;
use crate::kernel::{classic, file, mount, namespace};
use crate::model::{MountFlags, NamespaceId, UserId};
use crate::plan::{Name, Step};
use crate::text::Text;

/// Where the old root waits, on a stage, until it is unmounted.
const PUT_OLD: &str = "old";

impl Executor<'_> {
    /// The number that a namespace must exceed to be pinned.
    fn pinner(&self) -> Option<u64> {
        matches!(self.job.options.destination, Destination::Pin(_))
            .then(|| namespace::sequence_number(self.job.home))?
    }

    pub fn reserve(&mut self, id: NamespaceId, owner: Option<UserId>) -> Result<()> {
        let proc = self.job.proc;
        let [reserved] = fds_from_child(|| {
            self.job.users.enter(proc, owner)?;
            let copy = namespace::copy_mounts_after(proc, self.pinner())?;
            // Joining leaves any chroot.
            namespace::enter_mounts(&copy)?;
            namespace::make_all_private(proc).map(|()| [copy])
        })?;
        self.rooms.insert(Room::Restored(id), reserved);
        Ok(())
    }

    pub fn open_yard(&mut self, detached: bool, owner: Option<UserId>) -> Result<()> {
        let proc = self.job.proc;
        if self.job.plan.steps.iter().any(|step| matches!(step, Step::Unlink { .. })) {
            let outside =
                || fds_from_child(|| namespace::private_copy(proc).and_then(|()| Ok([proc.namespace("self", "mnt")?])));
            let [outside] = if detached { [proc.namespace("self", "mnt")?] } else { outside()? };
            self.rooms.insert(Room::Outside, outside);
        }
        match owner {
            _ if detached => {}
            None => namespace::copy_mounts()?,
            Some(_) => {
                let [staging] = fds_from_child(|| {
                    self.job.users.enter(proc, owner).and_then(|()| Ok([namespace::copy_mounts_after(proc, None)?]))
                })?;
                namespace::enter_mounts(staging)?;
            }
        }
        self.rooms.insert(Room::Yard, proc.namespace("self", "mnt")?);
        (self.current, self.yard_owner) = (Some(Room::Yard), owner);
        self.yard =
            Some(if detached { Yard::detached(proc) } else { Yard::staged(proc, self.job.plan.engine) }?.into());
        Ok(())
    }

    /// Binds a covered mount of the host, from a copy whose mounts are slaves: they keep their ties, and pass no unmount on.
    pub fn uncover(&self, path: &Text, depth: usize) -> Result<OwnedFd> {
        let proc = self.job.proc;
        let [bind] = fds_from_child(|| {
            namespace::copy_mounts()?;
            file::open_path("/".as_ref())
                .and_then(|root| classic::propagate(proc, root, Propagation::Slave, true))
                .bare()?;
            (0..depth).try_for_each(|_| classic::unmount(proc, open_supplied(path)?)).bare()?;
            Ok([open_supplied(path).and_then(|source| mount::clone(source, false)).bare()?])
        })?;
        Ok(bind)
    }

    /// Of all descriptors, only the root and the working directory follow into a copy of a namespace.
    pub fn lock(&mut self) -> Result<()> {
        let [copy, yard] = fds_from_child(|| {
            namespace::enter_mounts(&self.rooms[&Room::Yard])?;
            self.yard().and_then(|yard| rustix::process::fchdir(yard.top())).bare()?;
            namespace::unshare(UnshareFlags::NEWUSER | UnshareFlags::NEWNS).cannot(|| "make a user namespace")?;
            Ok([self.job.proc.namespace("self", "mnt")?, file::open_path(".".as_ref()).bare()?])
        })?;
        self.rooms.insert(Room::Locked, copy);
        self.locked_yard = Some(yard);
        Ok(())
    }

    pub fn pivot(&mut self, name: Name, id: NamespaceId) -> Result<()> {
        let (root, room) = (self.get(name).bare()?, Room::Restored(id));
        self.enter(room)?;
        let old_root = file::open_top().bare()?;
        mount::attach(&*root, &old_root).bare()?;
        classic::pivot(self.job.proc, &*root, old_root, ".").cannot(|| "drop the host's mounts")?;
        let keep = |fd| rustix::io::fcntl_dupfd_cloexec(fd, 0).bare();
        self.outcome.namespaces.push(Built { id, mounts: keep(self.rooms[&room].as_fd())?, root: keep(root.as_fd())? });
        self.hold(name, root, room)
    }

    pub fn open_stage(&mut self, id: NamespaceId) -> Result<()> {
        let (name, yard) = (Name::Stage(id), self.yard().bare()?);
        let stage = yard.scratch(&name.to_string()).bare()?;
        file::make(&stage, PUT_OLD.as_bytes(), true)
            .and_then(|_| yard.set_flags(&stage, MountFlags::RESTRICTIONS))
            .bare()?;
        self.hold(name, stage, Room::Yard)
    }

    /// `pivot_root` refuses to put the old root on a shared mount, so such a tree stays on top of its empty stage.
    pub fn split(&mut self, name: Name, id: NamespaceId, owner: Option<UserId>, keep_stage: bool) -> Result<()> {
        let (proc, new_root) = (self.job.proc, self.get(if keep_stage { Name::Stage(id) } else { name }).bare()?);
        let [mounts, root] = fds_from_child(|| {
            namespace::enter_mounts(&self.rooms[&Room::Yard])?;
            self.job.users.enter(proc, owner)?;
            rustix::process::fchdir(&new_root).bare()?;
            let copy = namespace::copy_mounts_after(proc, self.pinner())?;
            let (new_root, old_root) = (file::open_path(".".as_ref()).bare()?, file::open_top().bare()?);
            classic::pivot(proc, &new_root, old_root, if keep_stage { PUT_OLD } else { "." })
                .cannot(|| "drop the other mounts")?;
            Ok([copy, if keep_stage { file::open_top().bare()? } else { new_root }])
        })?;
        self.rooms.insert(Room::Restored(id), mounts.try_clone().cannot(|| "keep the namespace open")?);
        self.outcome.namespaces.push(Built { id, mounts, root });
        Ok(())
    }
}

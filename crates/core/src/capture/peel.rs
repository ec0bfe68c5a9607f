//! Reaches covered mounts, by unmounting what lies over them in a private copy of their namespace.

use std::collections::HashSet;
use std::os::fd::OwnedFd;

use rustix::io::{self, Errno};

use super::live::Live;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::channel::exactly;
use crate::kernel::process::Child;
use crate::kernel::procfs::Proc;
use crate::kernel::{classic, file, mount, namespace};
use crate::model::{Mount, MountFlags, MountId, Tree};

/// Calls `visit` with a view of the files of each wanted mount. A child peels while we read, and few are open at once.
pub fn each_view<'a>(
    proc: &Proc,
    live: &Live,
    tree: &Tree<'a>,
    wanted: &HashSet<MountId>,
    mut visit: impl FnMut(&'a Mount, OwnedFd) -> Result<()>,
) -> Result<()> {
    let used: HashSet<_> = wanted.iter().map(|&id| tree.mount(id).namespace).collect();
    let mut missing = wanted.clone();
    for namespace in tree.snapshot.namespaces.iter().filter(|namespace| used.contains(&namespace.id)) {
        let (_peeler, channel) = Child::tied(|channel| {
            let peel = || {
                live.entrances[&namespace.id].enter(proc)?;
                Peeler::new(proc, tree, tree.root(namespace), wanted, true)?.run(|peeler, mount, handle| {
                    let view = peeler.bare(mount, handle).cannot(|| format!("uncover {mount}"))?;
                    channel.answer(Ok((Some(mount.id), vec![view])))
                })
            };
            channel.answer(peel().map(|()| (None::<MountId>, Vec::new())))?;
            // Leaving would unmount the views, and closing a file of an unmounted mount takes a global lock.
            channel.await_end();
            Ok(())
        })?;
        while let (Some(id), fds) = channel.outcome::<Option<MountId>>()? {
            let [view] = exactly(fds)?;
            missing.remove(&id);
            visit(tree.mount(id), view)?;
        }
    }
    let hidden = |id| Error::new(ErrorKind::Unsupported, format!("cannot read {}", tree.mount(id)));
    Error::all(missing.into_iter().map(hidden)).map_err(|error| error.cause("a locked mount hides it"))
}

pub struct Peeler<'a> {
    proc: &'a Proc,
    tree: &'a Tree<'a>,
    root: &'a Mount,
    wanted: &'a HashSet<MountId>,
    /// The wanted mounts and their ancestors.
    on_the_way: HashSet<MountId>,
    /// The mounts that hide one of those.
    in_the_way: HashSet<MountId>,
    removed: HashSet<MountId>,
    /// Locked mounts that had to stay.
    stuck: HashSet<MountId>,
}

impl<'a> Peeler<'a> {
    /// Call it inside the namespace of `root`. Unless `will_change` or something must be unmounted, it makes no copy.
    pub fn new(
        proc: &'a Proc,
        tree: &'a Tree<'a>,
        root: &'a Mount,
        wanted: &'a HashSet<MountId>,
        will_change: bool,
    ) -> Result<Self> {
        let (mut on_the_way, mut in_the_way) = (HashSet::new(), HashSet::new());
        for mount in wanted.iter().map(|&id| tree.mount(id)).filter(|mount| mount.namespace == root.namespace) {
            in_the_way.extend(tree.cover(mount).map(|cover| cover.id));
            for step in std::iter::successors(Some(mount), |mount| tree.parent(mount))
                .take_while(|step| on_the_way.insert(step.id))
            {
                in_the_way.extend(tree.covering_siblings(step).map(|sibling| sibling.id));
            }
        }
        if will_change || !in_the_way.is_empty() {
            namespace::private_copy(proc)?;
        }
        Ok(Self { proc, tree, root, wanted, on_the_way, in_the_way, removed: HashSet::new(), stuck: HashSet::new() })
    }

    /// Calls `visit` with the root of each wanted mount that no locked mount hides.
    pub fn run(mut self, mut visit: impl FnMut(&mut Self, &'a Mount, OwnedFd) -> Result<()>) -> Result<()> {
        // Short mountpoints go first, because they cover their siblings; a mount comes after its children.
        let mut pending = vec![(self.root, false)];
        while let Some((mount, children_done)) = pending.pop() {
            if !children_done {
                if !self.is_blocked(mount) {
                    pending.push((mount, true));
                    let children = self.tree.children(mount).iter().filter(|_| self.on_the_way.contains(&mount.id));
                    let matters =
                        |child: &&&Mount| self.on_the_way.contains(&child.id) || self.in_the_way.contains(&child.id);
                    pending.extend(children.filter(matters).map(|child| (*child, false)));
                }
                continue;
            }
            let action = || format!("reach {mount}");
            if self.wanted.contains(&mount.id)
                && self.tree.cover(mount).is_none_or(|cover| self.removed.contains(&cover.id))
            {
                let handle = open(mount).cannot(action)?;
                visit(&mut self, mount, handle)?;
            }
            if self.in_the_way.contains(&mount.id) {
                self.remove(mount).cannot(action)?;
            }
        }
        Ok(())
    }

    fn is_blocked(&self, mount: &'a Mount) -> bool {
        !self.stuck.is_empty() && self.tree.covering_siblings(mount).any(|sibling| self.stuck.contains(&sibling.id))
    }

    /// Unmounts `mount` and the stack on top of it, as far as locks allow.
    fn remove(&mut self, mount: &'a Mount) -> io::Result<()> {
        let stack = std::iter::successors(Some(mount), |lower| self.tree.cover(lower));
        let stack: Vec<_> = stack.take_while(|layer| !self.removed.contains(&layer.id)).collect();
        for layer in stack.into_iter().rev() {
            match classic::unmount(self.proc, open(layer)?) {
                Ok(()) => self.removed.insert(layer.id),
                Err(Errno::INVAL) => {
                    self.stuck.insert(mount.id);
                    break;
                }
                Err(errno) => return Err(errno),
            };
        }
        Ok(())
    }

    /// Turns a mount that is being visited into a view of its files alone: read-only, so that no atime changes, with
    /// their real owners, and without its children.
    fn bare(&mut self, mount: &'a Mount, handle: OwnedFd) -> io::Result<OwnedFd> {
        classic::set_flags(self.proc, &handle, mount.flags | MountFlags::READ_ONLY)?;
        if mount.extra.idmap.is_some() {
            return mount::clone_without_idmap(handle);
        }
        let children = self.tree.children(mount);
        if children.iter().any(|child| !self.removed.contains(&child.id)) && mount.id != self.root.id {
            // Each unmount sleeps, and this one lets go of all the children at once.
            self.remove(mount)?;
        }
        if !self.removed.contains(&mount.id) {
            for child in children.iter().rev() {
                if !self.is_blocked(child) {
                    self.remove(child)?;
                }
            }
        }
        Ok(handle)
    }
}

/// The top of the stack at the mountpoint of `mount`.
fn open(mount: &Mount) -> io::Result<OwnedFd> {
    file::walk(file::open_top()?, &mount.mountpoint)
}

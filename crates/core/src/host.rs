//! The host: mountsnap's own mount namespace, or the one that it is told to act in.

use std::collections::HashMap;
use std::os::fd::OwnedFd;
use std::path::PathBuf;

use rustix::fs::{self, Mode, OFlags};

use crate::error::{Context, Result};
use crate::kernel::procfs::Proc;
use crate::model::{Device, Mount, Snapshot, Tree, path};
use crate::text::Text;

/// An existing namespace.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NamespaceRef {
    /// The one that this process is in.
    Pid(u32),
    /// A file such as `/proc/1/ns/mnt`, or a bind mount of one.
    File(PathBuf),
}

impl NamespaceRef {
    pub(crate) fn open(&self, proc: &Proc, kind: &str) -> Result<OwnedFd> {
        match self {
            Self::Pid(pid) => proc.namespace(&pid.to_string(), kind),
            Self::File(path) => fs::open(path, OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())
                .cannot(|| format!("open the {kind} namespace {:?}", Text::from(&**path))),
        }
    }
}

/// The host's mounts, by what they show.
pub(crate) struct HostMounts<'a> {
    pub tree: Tree<'a>,
    by_root: HashMap<(Device, &'a [u8]), Vec<&'a Mount>>,
}

impl<'a> HostMounts<'a> {
    pub fn new(table: &'a Snapshot) -> Result<Self> {
        let tree = Tree::index(table).cannot(|| "read the host's mounts")?;
        let mut by_root = HashMap::<_, Vec<_>>::new();
        for mount in tree.all().filter(|mount| !mount.deleted) {
            by_root.entry((mount.device, &*mount.root)).or_default().push(mount);
        }
        Ok(Self { tree, by_root })
    }

    pub fn has(&self, device: Device) -> bool {
        self.tree.snapshot.superblocks.contains_key(&device)
    }

    /// A path on the host that leads to what `mount` shows; if possible, through the mount that it is tied to.
    pub fn path_to(&self, mount: &Mount) -> Option<Text> {
        let candidates = path::ancestors(&mount.root)
            .filter(|_| !mount.deleted)
            .flat_map(|root| self.by_root.get(&(mount.device, root)))
            .flatten();
        let path_through = |holder: &&Mount| {
            let found = path::join(&holder.mountpoint, path::below(&mount.root, &holder.root)?);
            (self.tree.resolve(&found).id == holder.id).then_some(found)
        };
        let is_tied =
            |holder: &&&Mount| holder.shared.is_some() && [mount.shared, mount.master].contains(&holder.shared);
        let may_be_tied = mount.shared.or(mount.master).is_some();
        candidates
            .clone()
            .filter(|_| may_be_tied)
            .filter(is_tied)
            .find_map(path_through)
            .or_else(|| candidates.clone().find_map(path_through))
    }

    /// The mountpoint of a stack on the host in which `mount` is, and how many mounts lie over it there.
    pub fn place_in_stack(&self, mount: &Mount) -> Option<(Text, usize)> {
        self.by_root.get(&(mount.device, &*mount.root)).filter(|_| !mount.deleted)?.iter().find_map(|&holder| {
            let top = self.tree.resolve(&holder.mountpoint);
            let depth = std::iter::successors(Some(holder), |lower| self.tree.cover(lower))
                .position(|layer| layer.id == top.id)?;
            Some((holder.mountpoint.clone(), depth))
        })
    }
}

//! A snapshot, checked and indexed so that it can be walked.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use super::{Idmapping, Mount, MountId, Namespace, PeerGroup, Snapshot, Superblock, path};
use crate::error::{Error, ErrorKind, Result};

/// Holding one proves that ids are unique, that every mount hangs below a root, and that masters form no cycle.
pub struct Tree<'a> {
    pub snapshot: &'a Snapshot,
    by_id: HashMap<MountId, &'a Mount>,
    children: HashMap<MountId, Vec<&'a Mount>>,
    by_place: HashMap<(MountId, &'a [u8]), &'a Mount>,
    roots: HashSet<MountId>,
}

fn invalid(why: impl Display) -> Error {
    Error::new(ErrorKind::Image, "the mount records are inconsistent").cause(why)
}

fn require<D: Display>(holds: bool, why: impl FnOnce() -> D) -> Result<()> {
    if holds { Ok(()) } else { Err(invalid(why())) }
}

impl<'a> Tree<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Result<Self> {
        let tree = Self::index(snapshot)?;
        tree.check_users()?;
        tree.check_groups()?;
        Ok(tree)
    }

    /// For a table straight from the kernel, where groups may have changed while it was read.
    pub fn index(snapshot: &'a Snapshot) -> Result<Self> {
        let roots: HashSet<_> = snapshot.namespaces.iter().map(|namespace| namespace.root).collect();
        let ids: HashSet<_> = snapshot.namespaces.iter().map(|namespace| namespace.id).collect();
        require(!roots.is_empty(), || "there is no mount namespace")?;
        require(roots.len().min(ids.len()) == snapshot.namespaces.len(), || "a namespace is listed twice")?;
        let mut tree =
            Self { snapshot, by_id: HashMap::new(), children: HashMap::new(), by_place: HashMap::new(), roots };
        for mount in &snapshot.mounts {
            require(tree.by_id.insert(mount.id, mount).is_none(), || format!("mount id {} is used twice", mount.id))?;
            require(path::is_normal(&mount.mountpoint), || format!("{mount} is not a plain absolute path"))?;
            let superblock = snapshot.superblocks.get(&mount.device);
            let superblock = superblock.ok_or_else(|| invalid(format!("{mount} has no superblock")))?;
            let ghost_exists = mount.extra.ghost.is_none_or(|ghost| ghost < superblock.ghosts.len());
            require(ghost_exists, || format!("{mount} names a deleted file that is not listed"))?;
        }
        for mount in snapshot.mounts.iter().filter(|mount| !tree.roots.contains(&mount.id)) {
            let parent = tree.by_id.get(&mount.parent).filter(|parent| parent.namespace == mount.namespace);
            let inside = parent.is_some_and(|parent| path::below(&mount.mountpoint, &parent.mountpoint).is_some());
            require(inside, || format!("{mount} does not lie within its parent @{}", mount.parent))?;
            let alone = tree.by_place.insert((mount.parent, &mount.mountpoint), mount).is_none();
            require(alone, || format!("{mount} shares its parent and its mountpoint with another mount"))?;
            tree.children.entry(mount.parent).or_default().push(mount);
        }
        for siblings in tree.children.values_mut() {
            siblings.sort_by_key(|mount| std::cmp::Reverse(mount.mountpoint.len()));
        }
        for namespace in &snapshot.namespaces {
            let root = tree.get(namespace.root).filter(|root| root.namespace == namespace.id);
            require(root.is_some_and(|root| &*root.mountpoint == b"/"), || {
                format!("namespace {} has no root", namespace.id)
            })?;
        }
        require(tree.all().count() == snapshot.mounts.len(), || "parents form a cycle")?;
        Ok(tree)
    }

    fn check_users(&self) -> Result<()> {
        const DEEPEST_NESTING: usize = 33;
        const MOST_RANGES: usize = 340;
        let of_mounts = self.snapshot.mounts.iter().filter_map(|mount| match &mount.extra.idmap {
            Some(Idmapping::Known(maps)) => Some(&**maps),
            _ => None,
        });
        let mut maps = self.snapshot.users.iter().map(|user| &user.maps).chain(of_mounts);
        let fit = maps.all(|maps| maps.uids.0.len().max(maps.gids.0.len()) <= MOST_RANGES);
        require(fit, || format!("an id map has more than the kernel's {MOST_RANGES} ranges"))?;
        let mut depths = HashMap::new();
        for user in &self.snapshot.users {
            let depth = user.parent.map_or(Some(1), |parent| depths.get(&parent).map(|depth| depth + 1));
            let depth = depth.filter(|depth| *depth <= DEEPEST_NESTING && !depths.contains_key(&user.id));
            depths
                .insert(user.id, depth.ok_or_else(|| invalid(format!("user namespace {} is out of order", user.id)))?);
        }
        let of_namespaces =
            self.snapshot.namespaces.iter().flat_map(|namespace| [namespace.owner, namespace.task_user]);
        let mut named =
            of_namespaces.chain(self.snapshot.superblocks.values().map(|superblock| superblock.owner)).flatten();
        named
            .try_for_each(|user| require(depths.contains_key(&user), || format!("user namespace {user} is not listed")))
    }

    fn check_groups(&self) -> Result<()> {
        let mut masters: HashMap<PeerGroup, Option<PeerGroup>> = HashMap::new();
        let mut devices = HashMap::new();
        for mount in &self.snapshot.mounts {
            for group in [mount.shared, mount.master].into_iter().flatten() {
                let same = *devices.entry(group).or_insert(mount.device) == mount.device;
                require(same, || format!("peer group {group} spans two file systems, at {mount}"))?;
            }
            if let Some(group) = mount.shared {
                let same = *masters.entry(group).or_insert(mount.master) == mount.master;
                require(same && !mount.unbindable, || format!("{mount} disagrees with its peer group {group}"))?;
            }
        }
        let mut reached_from = HashMap::new();
        for &start in masters.keys() {
            for group in std::iter::successors(Some(start), |group| *masters.get(group)?) {
                if let Some(earlier) = reached_from.insert(group, start) {
                    require(earlier != start, || format!("peer group {group} is its own master"))?;
                    break;
                }
            }
        }
        Ok(())
    }

    pub fn get(&self, id: MountId) -> Option<&'a Mount> {
        self.by_id.get(&id).copied()
    }

    /// For an id that came from this tree.
    pub fn mount(&self, id: MountId) -> &'a Mount {
        self.by_id[&id]
    }

    pub fn root(&self, namespace: &Namespace) -> &'a Mount {
        self.mount(namespace.root)
    }

    pub fn parent(&self, mount: &Mount) -> Option<&'a Mount> {
        self.get(mount.parent).filter(|_| !self.roots.contains(&mount.id))
    }

    pub fn superblock(&self, mount: &Mount) -> &'a Superblock {
        self.snapshot.superblock(mount)
    }

    /// Longest mountpoint first, so that each comes before any sibling that covers it.
    pub fn children(&self, mount: &Mount) -> &[&'a Mount] {
        self.children.get(&mount.id).map_or(&[], Vec::as_slice)
    }

    pub fn child_at(&self, parent: &Mount, mountpoint: &[u8]) -> Option<&'a Mount> {
        self.by_place.get(&(parent.id, mountpoint)).copied()
    }

    /// The child that is mounted on the root of `mount`.
    pub fn cover(&self, mount: &Mount) -> Option<&'a Mount> {
        self.child_at(mount, &mount.mountpoint)
    }

    /// The mountpoint of `mount`, relative to the root of its parent.
    pub fn place(&self, mount: &'a Mount) -> &'a [u8] {
        self.parent(mount).and_then(|parent| path::below(&mount.mountpoint, &parent.mountpoint)).unwrap_or_default()
    }

    /// `top` and all below it, in an order in which they can be mounted.
    pub fn subtree(&self, top: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        let mut pending = vec![top];
        std::iter::from_fn(move || {
            let mount = pending.pop()?;
            pending.extend(self.children(mount).iter().rev());
            Some(mount)
        })
    }

    /// Every mount, parents first.
    pub fn all(&self) -> impl Iterator<Item = &'a Mount> {
        self.snapshot.namespaces.iter().flat_map(|namespace| self.subtree(self.root(namespace)))
    }

    /// The mount that holds the normal path `target` as seen from `top`, if only the mounts that `present` accepts exist.
    pub fn resolve_among(&self, top: &'a Mount, target: &[u8], present: impl Fn(&Mount) -> bool) -> &'a Mount {
        let prefixes: Vec<_> =
            path::ancestors(target).take_while(|prefix| prefix.len() >= top.mountpoint.len()).collect();
        prefixes.into_iter().rev().fold(top, |mut holder, prefix| {
            while let Some(child) = self.child_at(holder, prefix).filter(|child| present(child)) {
                holder = child;
            }
            holder
        })
    }

    /// The mount that is visible at the normal path `target` in the root namespace.
    pub fn resolve(&self, target: &[u8]) -> &'a Mount {
        self.resolve_among(self.root(&self.snapshot.namespaces[0]), target, |_| true)
    }

    /// The mounts that no path from `top` leads to, if only those that `present` accepts exist.
    pub fn covered_among(&self, top: &'a Mount, present: impl Fn(&Mount) -> bool) -> HashSet<MountId> {
        let mut covered = HashSet::new();
        let mut pending = vec![(top, false)];
        while let Some((mount, hidden)) = pending.pop() {
            if hidden || self.cover(mount).is_some_and(&present) {
                covered.insert(mount.id);
            }
            for child in self.children(mount).iter().filter(|child| present(child)) {
                pending.push((child, hidden || self.covering_siblings(child).any(&present)));
            }
        }
        covered
    }

    /// The siblings that are mounted on a directory above the mountpoint of `mount`.
    pub fn covering_siblings(&self, mount: &'a Mount) -> impl Iterator<Item = &'a Mount> {
        path::ancestors(&mount.mountpoint)
            .skip(1)
            .filter_map(|above| self.by_place.get(&(mount.parent, above)).copied())
    }
}

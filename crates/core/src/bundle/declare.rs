//! Declares the externals of a live container as runc declares them to CRIU.

use std::collections::HashMap;

use super::{Bundle, Kind, MASK, cgroups};
use crate::model::{Mount, MountId, Snapshot, Tree, ViewKind};
use crate::text::Text;

impl Bundle {
    /// The key of each mount of `tree` that the runtime took from outside.
    pub fn externals(&self, tree: &Tree, host: &Snapshot) -> HashMap<MountId, Text> {
        let mut stacks = HashMap::<&Text, Vec<&Mount>>::new();
        for mount in tree.subtree(tree.root(&tree.snapshot.namespaces[0])).skip(1) {
            stacks.entry(&mount.mountpoint).or_default().push(mount);
        }
        let is_the_hosts = |mount: &&Mount| host.superblocks.contains_key(&mount.device);
        let mut keys = HashMap::new();
        for (&place, stack) in &stacks {
            let top_down = || stack.iter().rev().copied();
            // What the container has mounted over a bind is its own, and its content must be saved.
            let found = if self.bind(place).is_some() {
                top_down().find(is_the_hosts).or(stack.first().copied())
            } else if self.devices.contains(place) {
                top_down().find(is_the_hosts)
            } else {
                top_down().find(|mount| self.is_cgroup_bind(tree, mount))
            };
            keys.extend(found.map(|mount| (mount.id, place.clone())));
            let mask = top_down().find(|mount| mount.root.ends_with(b"/null") && self.masked.contains(place));
            keys.extend(mask.map(|mount| (mount.id, MASK.into())));
        }
        keys
    }

    /// Without a cgroup namespace, a runtime binds the container's own cgroup from each hierarchy of version 1.
    fn is_cgroup_bind(&self, tree: &Tree, mount: &Mount) -> bool {
        let is_one_of_several =
            |(planned, below): (&super::Planned, &[u8])| planned.kind == Kind::Cgroup && !below.is_empty();
        cgroups::is_cgroup(tree.superblock(mount))
            && tree.resolve(&mount.mountpoint).id == mount.id
            && !tree.snapshot.own.contains(&ViewKind::Cgroup)
            && self.mount_holding(&mount.mountpoint).is_some_and(is_one_of_several)
    }
}

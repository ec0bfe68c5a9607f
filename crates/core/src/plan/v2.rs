//! Engine V2: trees first, groups last.
//!
//! Every mount is private, or a slave, while its children are attached, so that none of them propagates. It joins its
//! peer group with `MOVE_MOUNT_SET_GROUP` once all that goes on it is there.
//!
//! No call sets a lock. A *cluster*, a mount with all that is locked to it, is therefore built in the yard first, and
//! the tree takes a bind of a copy that was made from another user namespace.

use std::collections::{HashMap, HashSet};

use super::mounts::Visit;
use super::origins::Source;
use super::recipes::cannot_make;
use super::step::{Name, Place, Step};
use super::ties::{Anchor, Master, Ties};
use super::{Assembly, Draft};
use crate::kernel::classic::Propagation;
use crate::model::{Idmapping, Mount, MountFlags, MountId, Namespace, SuperFlags};
use crate::text::Text;

#[derive(Default)]
struct Clusters<'a> {
    /// For each member, the mount at the top of its cluster.
    tops: HashMap<MountId, &'a Mount>,
    /// The members that others cover, so that they can be changed only before they are locked.
    covered: HashSet<MountId>,
}

impl<'a> Draft<'a> {
    pub(super) fn plan_v2(&mut self) -> Assembly {
        let sources = self.source_steps();
        let tops: Vec<_> = self.mounts().into_iter().filter(|mount| self.starts_cluster(mount)).collect();
        let staging_reason = match () {
            _ if !self.survey.features.detached_assembly => Some("this kernel cannot mount onto a detached mount"),
            _ if !tops.is_empty() => Some("some mounts must be locked"),
            _ if self.is_confined() => Some("restore runs in a user namespace"),
            _ if sources.iter().any(|step| matches!(step, Step::CreateInside { .. })) => {
                Some("a file system must be made with mount(2)")
            }
            _ if self.origins.sources.iter().any(|source| matches!(source, Source::Plugin)) => {
                Some("a plugin must mount by path")
            }
            _ => None,
        };
        let is_offline = staging_reason.is_none();
        let needs_namespaces = !(is_offline && self.is_into());
        for namespace in self.namespaces.iter().filter(|_| needs_namespaces) {
            self.steps.push(Step::Reserve { namespace: namespace.id, owner: self.identity.foreign(namespace.owner) });
        }
        self.steps.push(Step::OpenYard { detached: is_offline, owner: None });
        self.steps.extend(sources);
        self.v2_anchors();
        let mut clusters = Clusters::default();
        tops.iter().for_each(|top| self.build_cluster(top, &mut clusters));
        self.steps.extend((!tops.is_empty()).then_some(Step::Lock));
        for namespace in self.namespaces.clone() {
            self.v2_tree(namespace, &clusters, is_offline);
        }
        staging_reason.map_or(Assembly::Offline, Assembly::Staged)
    }

    fn is_locked(&self, mount: &Mount) -> bool {
        (mount.extra.locked || self.origins.is_inherited(mount)) && self.tree.parent(mount).is_some()
    }

    fn starts_cluster(&self, mount: &Mount) -> bool {
        let has_locks =
            self.flags[&mount.id].1.is_some() || self.tree.children(mount).iter().any(|child| self.is_locked(child));
        has_locks && !self.is_locked(mount) && self.origins.of.contains_key(&mount.id)
    }

    fn v2_anchors(&mut self) {
        for (index, anchor) in std::mem::take(&mut self.groups.anchors).into_iter().enumerate() {
            let name = Name::Anchor(index);
            match anchor {
                Anchor::OfHost(source) => self.supply_peer(name, source),
                Anchor::New { source, master } => {
                    let from = Place { parent: Name::Source(source), path: Text::default() };
                    self.steps.push(Step::Bind {
                        name,
                        from,
                        recursive: self.origins.recursive.contains(&source),
                        optional: false,
                    });
                    self.steps.push(Step::Park { name });
                    if !matches!(master, Master::Host) && self.source_has_master(source) {
                        self.steps.push(Step::Propagate { name, how: Propagation::Private, recursive: false });
                    }
                    self.enslave(name, &master);
                    self.steps.push(Step::Propagate { name, how: Propagation::Shared, recursive: false });
                }
            }
        }
    }

    fn enslave(&mut self, name: Name, master: &Master) {
        if let Master::Anchor(anchor) = master {
            self.steps.push(Step::Join { name, anchor: anchor.parent });
            self.steps.push(Step::Propagate { name, how: Propagation::Slave, recursive: false });
        }
    }

    /// Binds a mount, and gives it its flags, its id map and, if it has no peers, its master. A slave passes nothing on.
    fn v2_bind(&mut self, mount: &'a Mount, name: Name, at: Option<Place>, flags: MountFlags) {
        self.bind(mount, name, at, None);
        let is_mapped_already = self.origins.holder(mount).is_some_and(|holder| holder.extra.idmap.is_some());
        if let (Some(Idmapping::Known(maps)), false) = (&mount.extra.idmap, is_mapped_already) {
            match maps.then(self.identity.tree_ids()) {
                Some(maps) => self.steps.push(Step::Idmap { name, maps: maps.into() }),
                None => self.problems.push(
                    cannot_make(mount, format!("its id map, {maps}, names ids that are not mapped"))
                        .remedy("map them with --map-users and --map-groups"),
                ),
            }
        }
        self.v2_settle(mount, name, flags);
    }

    fn v2_settle(&mut self, mount: &'a Mount, name: Name, flags: MountFlags) {
        // A new, writable file system is mounted with just this flag, and its binds inherit that.
        let is_writable = !self.tree.superblock(mount).flags.contains(SuperFlags::READ_ONLY);
        if !(flags == MountFlags::RELATIME && is_writable && self.origins.is_made(mount)) {
            self.steps.push(Step::Flags { name, flags });
        }
        self.cut_host_tie(mount, name);
        if let Some(Ties::Alone { master, .. }) = self.groups.of.get(&mount.id).cloned() {
            self.enslave(name, &master);
        }
    }

    fn build_cluster(&mut self, top: &'a Mount, clusters: &mut Clusters<'a>) {
        if let Some(cover) = self.tree.cover(top).filter(|cover| self.is_locked(cover)) {
            return self.problems.push(cannot_make(
                cover,
                "it is locked onto the root of a mount that is not locked itself, which no bind can carry",
            ));
        }
        clusters.covered.extend(self.tree.covered_among(top, |mount| self.is_locked(mount)));
        let locked_children =
            |mount| self.tree.children(mount).iter().copied().filter(|child| self.is_locked(child)).collect();
        let mut hidden_from_the_start = HashSet::new();
        for visit in self.visits(top, locked_children) {
            let Visit::Enter(mount) = visit else { continue };
            clusters.tops.insert(mount.id, top);
            let (name, (flags, locked)) = (Name::Unlocked(mount.id), self.flags[&mount.id]);
            // Whatever is set now gets locked.
            let unlocked = MountFlags::RESTRICTIONS - locked.unwrap_or_default();
            let flags = if clusters.covered.contains(&mount.id) { flags } else { flags - unlocked };
            let at = self.mountpoint(mount, Name::Unlocked).filter(|_| mount.id != top.id);
            if !self.origins.is_inherited(mount) {
                hidden_from_the_start.extend(self.tree.covered_among(mount, |below| self.origins.is_inherited(below)));
                if hidden_from_the_start.contains(&mount.parent) && at.is_some() {
                    self.problems.push(cannot_make(mount, "a locked mount of the host covers its parent"));
                }
                self.v2_bind(mount, name, at.clone(), flags);
                match at {
                    Some(at) => self.attach(mount, name, at, None),
                    None => self.steps.push(Step::Park { name }),
                }
            } else if !hidden_from_the_start.contains(&mount.id) {
                self.steps.push(Step::Reach { name, at: self.below_top(mount, top, Name::Unlocked(top.id)) });
                self.v2_settle(mount, name, flags);
            }
        }
    }

    fn v2_tree(&mut self, namespace: &Namespace, clusters: &Clusters<'a>, is_offline: bool) {
        let root = self.tree.root(namespace);
        let mut pivot = (!(is_offline && self.is_into()))
            .then_some(Step::Pivot { name: Name::Mount(root.id), namespace: namespace.id });
        for visit in self.visits(root, |mount| self.children_in_order(mount, |child| self.is_locked(child))) {
            match visit {
                Visit::Enter(mount) => {
                    // The old root is put on top of the new one, so what covers that has to wait.
                    let covers_root = self.tree.cover(root).is_some_and(|cover| cover.id == mount.id);
                    self.steps.extend(pivot.take_if(|_| covers_root));
                    self.v2_enter(mount, clusters);
                    self.steps.extend(pivot.take_if(|_| !is_offline));
                }
                Visit::Leave(mount) => {
                    self.steps.extend(pivot.take_if(|_| mount.id == root.id));
                    self.v2_leave(mount, clusters, is_offline);
                }
            }
        }
        self.steps.extend(self.is_into().then_some(Step::Deliver { name: Name::Mount(root.id) }));
    }

    fn v2_enter(&mut self, mount: &'a Mount, clusters: &Clusters<'a>) {
        let (name, (flags, _), at) =
            (Name::Mount(mount.id), self.flags[&mount.id], self.mountpoint(mount, Name::Mount));
        match clusters.tops.get(&mount.id) {
            Some(top) if top.id != mount.id => {
                if !clusters.covered.contains(&mount.id) {
                    self.steps.push(Step::Reach { name, at: self.below_top(mount, top, Name::Mount(top.id)) });
                    self.steps.push(Step::Flags { name, flags });
                }
                return;
            }
            Some(_) => self.steps.extend([Step::BindLocked { mount: mount.id }, Step::Flags { name, flags }]),
            None => self.v2_bind(mount, name, at.clone(), flags),
        }
        if let Some(at) = at {
            if clusters.covered.contains(&mount.parent)
                || self.tree.covering_siblings(mount).any(|sibling| self.is_locked(sibling))
            {
                self.problems.push(cannot_make(mount, "it is not locked, but a locked mount covers its mountpoint"));
            }
            self.attach(mount, name, at, None);
        }
    }

    fn v2_leave(&mut self, mount: &'a Mount, clusters: &Clusters<'a>, is_offline: bool) {
        if clusters.covered.contains(&mount.id) && (mount.shared.is_some() || mount.unbindable) {
            return self.problems.push(cannot_make(
                mount,
                "it is shared or unbindable under a locked mount, where it cannot be regrouped",
            ));
        }
        if mount.unbindable && self.is_into() && !is_offline {
            return self.problems.push(cannot_make(
                mount,
                "it is unbindable, so the kernel would leave it out of the tree that is attached",
            ));
        }
        match self.groups.of.get(&mount.id) {
            Some(Ties::Peer(anchor)) => {
                self.steps.push(Step::Join { name: Name::Mount(mount.id), anchor: anchor.parent })
            }
            _ => self.close_alone(mount),
        }
    }
}

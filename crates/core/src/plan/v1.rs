//! Engine V1: `mount(2)` alone, so groups come first.
//!
//! A mount gets its peers and its master only by being bound from one of them, an anchor. Its children would then be
//! copied to all those peers and slaves. To prevent that, each child is attached behind a *shield*:
//!
//! 1. A dummy is mounted on the mountpoint. It propagates everywhere.
//! 2. The dummy on the mountpoint is made private, and the child is mounted on top of it. That propagates nowhere.
//! 3. The dummy's copy on the anchor is unmounted. That propagates too, and removes every dummy. The kernel lets a mount
//!    that lay on top of one slide down, so the child ends up on its parent.
//!
//! All trees are built in one staging namespace, of which each namespace is then a copy.

use std::collections::{HashMap, HashSet};

use super::mounts::Visit;
use super::origins::{Origin, Source};
use super::recipes::cannot_make;
use super::step::{IfMissing, Name, Place, Step};
use super::ties::{Anchor, Master, Ties};
use super::{Assembly, Draft};
use crate::error::{Error, ErrorKind};
use crate::filesystems;
use crate::kernel::classic::Propagation;
use crate::model::{Idmapping, Mount, MountFlags, MountId, path};
use crate::text::Text;

const USE_V2: &str = "restore with --engine v2, on Linux 5.15 or later";

impl<'a> Draft<'a> {
    pub(super) fn plan_v1(&mut self) -> Assembly {
        let owner = self.namespaces[0].owner;
        if self.is_into() || self.namespaces.iter().any(|namespace| namespace.owner != owner) {
            let what = if self.is_into() {
                "attach a tree in another namespace"
            } else {
                "restore mount namespaces that have different owners"
            };
            self.problems.push(Error::new(ErrorKind::Unsupported, format!("engine v1 cannot {what}")).remedy(USE_V2));
        }
        let (owner, sources) = (self.identity.foreign(owner), self.source_steps());
        self.steps.push(Step::OpenYard { detached: false, owner });
        self.steps.extend(sources);
        let anchors = self.v1_anchors();
        for namespace in self.namespaces.clone() {
            self.steps.push(Step::OpenStage { namespace: namespace.id });
            let (mut tops, mut covered) = (HashMap::new(), HashSet::new());
            for visit in self.visits(self.tree.root(namespace), |mount| {
                self.children_in_order(mount, |child| self.origins.is_inherited(child))
            }) {
                match visit {
                    Visit::Enter(mount) => {
                        if let Some(why) = self.v1_obstacle(mount, &covered, &anchors) {
                            self.problems
                                .push(cannot_make(mount, format!("engine v1 cannot express it: {why}")).remedy(USE_V2));
                        }
                        self.v1_enter(mount, &mut tops, &mut covered);
                    }
                    Visit::Leave(mount) if covered.contains(&mount.id) => {}
                    Visit::Leave(mount) => self.close_alone(mount),
                }
            }
        }
        for namespace in self.namespaces.clone() {
            let root = self.tree.root(namespace);
            let keep_stage = std::iter::successors(Some(root), |lower| self.tree.cover(lower))
                .last()
                .is_some_and(|top| top.shared.is_some());
            self.steps.push(Step::Split { name: Name::Mount(root.id), namespace: namespace.id, owner, keep_stage });
        }
        Assembly::Staged("engine v1 mounts by path")
    }

    fn v1_anchors(&mut self) -> HashMap<Name, Anchor> {
        let mut anchors = HashMap::new();
        for (index, anchor) in std::mem::take(&mut self.groups.anchors).into_iter().enumerate() {
            let name = Name::Anchor(index);
            match anchor {
                Anchor::OfHost(source) => self.supply_peer(name, source),
                Anchor::New { source, ref master } => {
                    let (from, how) = match master {
                        Master::Anchor(anchor) => (anchor.parent, Propagation::Slave),
                        Master::Host => (Name::Source(source), Propagation::Slave),
                        Master::None => (Name::Source(source), Propagation::Private),
                    };
                    let (from, recursive) =
                        (Place { parent: from, path: Text::default() }, self.origins.recursive.contains(&source));
                    self.steps.push(Step::Bind { name, from, recursive, optional: false });
                    self.steps.extend([how, Propagation::Shared].map(|how| Step::Propagate {
                        name,
                        how,
                        recursive: false,
                    }));
                    self.steps.push(Step::Park { name });
                }
            }
            anchors.insert(name, anchor);
        }
        anchors
    }

    fn v1_enter(&mut self, mount: &'a Mount, tops: &mut HashMap<MountId, &'a Mount>, covered: &mut HashSet<MountId>) {
        let (name, (flags, _)) = (Name::Mount(mount.id), self.flags[&mount.id]);
        if let Some(&top) = tops.get(&mount.parent).filter(|_| self.origins.is_inherited(mount)) {
            tops.insert(mount.id, top);
            if !covered.contains(&mount.id) {
                self.steps.push(Step::Reach { name, at: self.below_top(mount, top, Name::Mount(top.id)) });
                self.steps.push(Step::Flags { name, flags });
                self.cut_host_tie(mount, name);
            }
            return;
        }
        tops.insert(mount.id, mount);
        covered.extend(self.tree.covered_among(mount, |below| self.origins.is_inherited(below)));
        let at = self.mountpoint(mount, Name::Mount);
        match self.groups.of.get(&mount.id).cloned() {
            Some(Ties::Peer(anchor)) => self.bind(mount, name, at.clone(), Some(anchor)),
            Some(Ties::Alone { master: Master::Anchor(anchor), .. }) => {
                self.bind(mount, name, at.clone(), Some(anchor));
                self.steps.push(Step::Propagate { name, how: Propagation::Slave, recursive: false });
            }
            _ => {
                self.bind(mount, name, at.clone(), None);
                self.cut_host_tie(mount, name);
            }
        }
        self.steps.push(Step::Flags { name, flags });
        match at {
            Some(at) => {
                let shield = self
                    .anchor_of_parent(mount)
                    .map(|anchor| Place { parent: anchor.parent, path: path::join(&anchor.path, &at.path) });
                self.attach(mount, name, at, shield);
            }
            None => {
                let at = Place { parent: Name::Stage(mount.namespace), path: Text::default() };
                self.steps.push(Step::Attach { name, at, if_missing: IfMissing::Fail, shield: None });
            }
        }
    }

    fn anchor_of_parent(&self, mount: &Mount) -> Option<&Place> {
        match self.groups.of.get(&self.tree.parent(mount)?.id)? {
            Ties::Peer(anchor) => Some(anchor),
            Ties::Alone { .. } => None,
        }
    }

    /// A bind of an anchor brings the locked submounts of the anchor's source, and not those of its own.
    fn anchor_has_other_submounts(&self, mount: &Mount, anchors: &HashMap<Name, Anchor>) -> bool {
        let (
            Some(Ties::Peer(anchor) | Ties::Alone { master: Master::Anchor(anchor), .. }),
            Some(Origin::Bound { source: own, recursive, .. }),
        ) = (self.groups.of.get(&mount.id), self.origins.of.get(&mount.id))
        else {
            return false;
        };
        let holder = |source: &usize| match self.origins.sources[*source] {
            Source::Host { holder, .. } => Some(holder.id),
            _ => None,
        };
        let (Anchor::OfHost(source) | Anchor::New { source, .. }) = &anchors[&anchor.parent];
        holder(source) != holder(own) && (*recursive || self.origins.recursive.contains(source))
    }

    fn v1_obstacle(
        &self,
        mount: &'a Mount,
        covered: &HashSet<MountId>,
        anchors: &HashMap<Name, Anchor>,
    ) -> Option<&'static str> {
        let holder = self.origins.holder(mount);
        // The only locks that come about are those on the host's mounts, and the kernel's own on proc and sysfs.
        let comes_locked = match holder {
            Some(holder) => Some(holder.flags).filter(|_| self.host_is_locked),
            None => Some(MountFlags::default())
                .filter(|_| filesystems::varies_by_kernel(&self.tree.superblock(mount).fstype)),
        };
        let lacks_flag_locks =
            self.flags[&mount.id].1.is_some_and(|locked| comes_locked.is_none_or(|flags| !flags.contains(locked)));
        match () {
            _ if self.origins.is_inherited(mount) => lacks_flag_locks.then_some("its flags are locked"),
            _ if mount.extra.locked => Some("it is locked"),
            _ if lacks_flag_locks => Some("its flags are locked"),
            _ if matches!(mount.extra.idmap, Some(Idmapping::Known(_)))
                && holder.is_none_or(|holder| holder.extra.idmap.is_none()) =>
            {
                Some("it is idmapped")
            }
            _ if covered.contains(&mount.parent) => Some("a locked mount of the host covers its parent"),
            _ if self.anchor_of_parent(mount).is_some_and(|at| matches!(anchors[&at.parent], Anchor::OfHost(_))) => {
                Some("mounting it would reach its parent's peer on the host")
            }
            _ if self.anchor_has_other_submounts(mount, anchors) => {
                Some("its peers or its master come from a mount of the host that has other locked submounts")
            }
            _ => None,
        }
    }
}

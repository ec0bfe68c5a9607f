//! Works out how each mount gets its peers and its master.
//!
//! A bind of a supplied source starts as a slave of the host's mount, so that tie needs only to be kept. Every other
//! group that has more than one mount to serve gets an anchor: a spare member whose root holds those of all the others.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Draft;
use super::origins::{Origin, Source};
use super::step::{Name, Place};
use super::survey::Supplied;
use crate::model::{Device, Mount, MountId, PeerGroup, path};
use crate::report::Code;
use crate::text::Text;

#[derive(Clone, Debug, Default)]
pub enum Master {
    #[default]
    None,
    /// The host's mount that the source is on.
    Host,
    /// The group of an anchor. The path leads from its root to the slave's.
    Anchor(Place),
}

#[derive(Clone, Debug)]
pub enum Ties {
    /// It has no peers, though it may be shared.
    Alone { master: Master, shared: bool },
    /// It has the group and the master of this anchor.
    Peer(Place),
}

pub enum Anchor {
    /// A peer of the host's mount that this source is on.
    OfHost(usize),
    New {
        source: usize,
        master: Master,
    },
}

#[derive(Default)]
pub struct Groups {
    /// Masters come before their slaves.
    pub anchors: Vec<Anchor>,
    pub of: HashMap<MountId, Ties>,
    of_host: HashMap<usize, usize>,
}

/// A file system on this host, or one that restore makes, and a path in it.
#[derive(Clone, PartialEq)]
struct Location {
    made: bool,
    device: Device,
    path: Text,
}

impl Location {
    fn path_to<'a>(&self, other: &'a Location) -> Option<&'a [u8]> {
        path::below(&other.path, &self.path).filter(|_| (self.made, self.device) == (other.made, other.device))
    }
}

impl<'a> Draft<'a> {
    pub(super) fn find_ties(&mut self) {
        let mounts: Vec<_> =
            self.mounts().into_iter().filter(|mount| self.origins.of.contains_key(&mount.id)).collect();
        let mut members = BTreeMap::<PeerGroup, Vec<&Mount>>::new();
        for &mount in &mounts {
            mount.shared.into_iter().for_each(|group| members.entry(group).or_default().push(mount));
        }
        let of_host: HashSet<_> = members
            .iter()
            .filter(|(group, members)| self.can_rejoin(**group, members))
            .map(|(group, _)| *group)
            .collect();
        let masters: HashMap<_, _> = members
            .iter()
            .filter(|(group, _)| !of_host.contains(group))
            .map(|(group, members)| (*group, members[0].master))
            .collect();

        // A family is all that descends from one group whose master is not among these.
        let mut heads = HashMap::new();
        let mut families = BTreeMap::<PeerGroup, Vec<&Mount>>::new();
        let mut told = HashSet::new();
        for mount in mounts {
            if mount.shared.is_some_and(|group| of_host.contains(&group)) {
                let ties = self.peer_of_host(mount);
                self.groups.of.insert(mount.id, ties);
            } else if let Some(group) = mount.shared.or(mount.master).filter(|group| masters.contains_key(group)) {
                families.entry(head(group, &masters, &mut heads)).or_default().push(mount);
            } else {
                let master = self.outside_master(mount, self.may_have_master(mount), &mut told);
                self.groups.of.insert(mount.id, Ties::Alone { master, shared: false });
            }
        }
        for (head, family) in families {
            self.tie_family(&family, members[&head][0], &masters, &mut told);
        }
    }

    /// Whether the members of one of the host's groups can be peers of their sources again.
    fn can_rejoin(&mut self, group: PeerGroup, members: &[&'a Mount]) -> bool {
        if !self.tree.snapshot.host_groups.contains(&group) {
            return false;
        }
        let is_shared = |mount: &Mount| {
            self.origins.supplied(mount).and(self.origins.holder(mount)).is_some_and(|holder| holder.shared.is_some())
        };
        let obstacle = |mount: &Mount| match self.origins.of.get(&mount.id) {
            _ if self.copies_host => Some("a user namespace cannot join the host's groups"),
            _ if !is_shared(mount) => Some("its source is now private"),
            // Copies of locked submounts would be peers of the host's too, and unmounting them would reach it.
            Some(Origin::Bound { source, .. }) if self.origins.recursive.contains(source) => {
                Some("its source has locked submounts")
            }
            Some(Origin::Bound { source, .. }) if self.origins.beneath.contains_key(source) => {
                Some("its source is covered")
            }
            _ => None,
        };
        let stray = members.iter().find_map(|mount| Some((mount, obstacle(mount)?)));
        match (stray, self.tree.snapshot.written_by_criu) {
            (Some((mount, why)), false) => {
                self.warn(
                    mount,
                    Code::PropagationDiffers,
                    format!("was a peer of a mount on the host, and is not, since {why}"),
                );
                self.excused.extend(members.iter().map(|mount| mount.id));
            }
            (None, true) => self.warn(
                members[0],
                Code::PropagationDiffers,
                "is taken to have been a peer of its source; CRIU does not record that",
            ),
            _ => {}
        }
        stray.is_none()
    }

    fn peer_of_host(&mut self, mount: &Mount) -> Ties {
        let Some(Origin::Bound { source, below, .. }) = self.origins.of.get(&mount.id) else {
            return Ties::Alone { master: Master::None, shared: true };
        };
        let anchor = *self.groups.of_host.entry(*source).or_insert_with(|| {
            self.groups.anchors.push(Anchor::OfHost(*source));
            self.groups.anchors.len() - 1
        });
        Ties::Peer(Place { parent: Name::Anchor(anchor), path: below.clone() })
    }

    /// Whether a new bind of the source of `mount` can be a slave already.
    pub(super) fn may_have_master(&self, mount: &Mount) -> bool {
        !self.origins.is_made(mount)
            && self.origins.holder(mount).is_none_or(|holder| holder.shared.or(holder.master).is_some())
    }

    /// The master of a mount whose master, if it had one, is not a group that restore makes.
    fn outside_master(&mut self, mount: &'a Mount, source_has_one: bool, told: &mut HashSet<PeerGroup>) -> Master {
        let Some(group) = mount.master else { return Master::None };
        if source_has_one {
            return Master::Host;
        }
        if told.insert(group) {
            let why =
                if self.origins.is_made(mount) { "that is not in the image" } else { "its source is now private" };
            self.warn(
                mount,
                Code::PropagationDiffers,
                format!("was a slave of a mount outside the tree, and is not, since {why}"),
            );
        }
        self.excused.insert(mount.id);
        Master::None
    }

    fn tie_family(
        &mut self,
        family: &[&'a Mount],
        eldest: &'a Mount,
        masters: &HashMap<PeerGroup, Option<PeerGroup>>,
        told: &mut HashSet<PeerGroup>,
    ) {
        let widest = if family.len() > 1 { self.widest_source(family, eldest) } else { None };
        let mut anchors = HashMap::new();
        let mut sizes = HashMap::<PeerGroup, usize>::new();
        family
            .iter()
            .flat_map(|mount| [mount.shared, mount.master])
            .flatten()
            .for_each(|group| *sizes.entry(group).or_default() += 1);
        let mut strays = Vec::new();
        for &mount in family {
            let within = widest
                .as_ref()
                .zip(self.location(mount))
                .and_then(|((source, top), at)| Some((*source, Text::from(top.path_to(&at)?))));
            let Some((source, path)) = within else {
                let is_head = mount.shared == eldest.shared;
                let master =
                    if is_head { self.outside_master(mount, self.may_have_master(mount), told) } else { Master::None };
                self.groups.of.insert(mount.id, Ties::Alone { master, shared: mount.shared.is_some() });
                strays.push(mount);
                continue;
            };
            let is_alone = mount.shared.is_none_or(|group| sizes[&group] == 1);
            let wanted = if is_alone { mount.master } else { mount.shared };
            let chain = std::iter::successors(wanted.filter(|group| masters.contains_key(group)), |group| {
                masters[group].filter(|master| masters.contains_key(master))
            });
            let missing: Vec<_> = chain.take_while(|group| !anchors.contains_key(group)).collect();
            for group in missing.into_iter().rev() {
                let master = match masters[&group].and_then(|master| anchors.get(&master)) {
                    Some(&anchor) => Master::Anchor(Place { parent: anchor, path: Text::default() }),
                    None => self.outside_master(eldest, self.source_has_master(source), told),
                };
                anchors.insert(group, Name::Anchor(self.groups.anchors.len()));
                self.groups.anchors.push(Anchor::New { source, master });
            }
            let anchor = wanted.and_then(|group| anchors.get(&group)).map(|&parent| Place { parent, path });
            let ties = match anchor {
                Some(anchor) if !is_alone => Ties::Peer(anchor),
                anchor => {
                    Ties::Alone { master: anchor.map_or(Master::None, Master::Anchor), shared: mount.shared.is_some() }
                }
            };
            self.groups.of.insert(mount.id, ties);
        }
        let is_cut = family.len() > 1 && !strays.is_empty();
        if is_cut && !self.origins.split.contains(&eldest.device) {
            self.warn(
                strays[0],
                Code::PropagationDiffers,
                "is cut off from its peers or its master, since their sources have no common directory",
            );
        }
        if is_cut || self.excused.contains(&eldest.id) {
            self.excused.extend(family.iter().map(|mount| mount.id));
        }
    }

    pub(super) fn source_has_master(&self, source: usize) -> bool {
        matches!(self.origins.sources[source], Source::Host { holder, .. } if holder.shared.or(holder.master).is_some())
    }

    fn source_location(&self, source: usize) -> Option<Location> {
        match &self.origins.sources[source] {
            Source::Made(mount) => Some(Location { made: true, device: mount.device, path: "/".into() }),
            Source::Host { supplied, holder } => {
                let path = path::join(&holder.root, path::below(&supplied.path, &holder.mountpoint)?);
                Some(Location { made: false, device: holder.device, path })
            }
            Source::Plugin => None,
        }
    }

    fn location(&self, mount: &Mount) -> Option<Location> {
        let Origin::Bound { source, below, .. } = self.origins.of.get(&mount.id)? else { return None };
        self.source_location(*source).map(|top| Location { path: path::join(&top.path, below), ..top })
    }

    /// The source for a family's anchors: its widest, or else the whole of the host's mount that the eldest is on.
    fn widest_source(&mut self, family: &[&'a Mount], eldest: &Mount) -> Option<(usize, Location)> {
        let source_of = |mount: &Mount| match self.origins.of.get(&mount.id)? {
            Origin::Bound { source, .. } => Some((*source, self.source_location(*source)?)),
            Origin::Inherited(_) => None,
        };
        let (_, of_eldest) = source_of(eldest)?;
        let holding_eldest =
            family.iter().filter_map(|mount| source_of(mount)).filter(|(_, top)| top.path_to(&of_eldest).is_some());
        let widest = holding_eldest.min_by_key(|(_, top)| top.path.len())?;
        let holds_all = |top: &Location| {
            family.iter().all(|mount| self.location(mount).is_some_and(|at| top.path_to(&at).is_some()))
        };
        let holder = self
            .origins
            .holder(eldest)
            .filter(|holder| !self.host_is_locked && self.host.resolve(&holder.mountpoint).id == holder.id);
        if let Some(holder) = holder.filter(|_| !holds_all(&widest.1)) {
            let whole = Location { made: false, device: holder.device, path: holder.root.clone() };
            if holds_all(&whole) {
                let supplied = Supplied { path: holder.mountpoint.clone(), is_directory: true, holder: holder.id };
                return Some((self.origins.host_source(&supplied, holder), whole));
            }
        }
        Some(widest)
    }
}

/// The topmost of the masters of `group` that restore makes.
fn head(
    group: PeerGroup,
    masters: &HashMap<PeerGroup, Option<PeerGroup>>,
    known: &mut HashMap<PeerGroup, PeerGroup>,
) -> PeerGroup {
    let (mut chain, mut current) = (Vec::new(), group);
    let head = loop {
        if let Some(&head) = known.get(&current) {
            break head;
        }
        chain.push(current);
        match masters[&current].filter(|master| masters.contains_key(master)) {
            Some(master) => current = master,
            None => break current,
        }
    };
    known.extend(chain.into_iter().map(|group| (group, head)));
    head
}

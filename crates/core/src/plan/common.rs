//! The steps that both engines take: making the sources before the trees, and finishing them afterwards.

use std::collections::{HashMap, HashSet};

use super::Draft;
use super::origins::{Origin, Source};
use super::recipes::cannot_make;
use super::step::{IfMissing, Layer, Name, Place, Step};
use super::ties::{Master, Ties};
use crate::filesystems::{self, Method};
use crate::kernel::classic::Propagation;
use crate::model::{Device, Mount, MountFlags, SuperFlags, path};
use crate::report::Code;
use crate::restore::Allow;
use crate::text::Text;

/// What is done to a mount before and after its children.
pub enum Visit<'a> {
    Enter(&'a Mount),
    Leave(&'a Mount),
}

impl<'a> Draft<'a> {
    /// Depth first, without recursion. `children` gives those to visit, in order.
    pub(super) fn visits(&self, top: &'a Mount, children: impl Fn(&'a Mount) -> Vec<&'a Mount>) -> Vec<Visit<'a>> {
        let (mut visits, mut pending) = (Vec::new(), vec![Visit::Enter(top)]);
        while let Some(visit) = pending.pop() {
            if let Visit::Enter(mount) = visit {
                pending.push(Visit::Leave(mount));
                pending.extend(
                    children(mount)
                        .into_iter()
                        .rev()
                        .filter(|child| self.origins.of.contains_key(&child.id))
                        .map(Visit::Enter),
                );
            }
            visits.push(visit);
        }
        visits
    }

    /// The children, with those first that are there as soon as their parent is.
    pub(super) fn children_in_order(&self, mount: &Mount, comes_along: impl Fn(&Mount) -> bool) -> Vec<&'a Mount> {
        let mut children = self.tree.children(mount).to_vec();
        children.sort_by_key(|child| !comes_along(child));
        children
    }

    /// The mounts whose device nodes open through an overlay of the host's user namespace, whatever their own flags.
    fn layers_with_devices(&self) -> Vec<&'a Mount> {
        let mut overlays = self.mounts();
        overlays.retain(|mount| {
            self.origins.is_made(mount)
                && filesystems::method(&self.tree.superblock(mount).fstype) == Some(Method::Overlay)
        });
        let opens =
            |mount: &&Mount| !mount.flags.contains(MountFlags::NODEV) && self.tree.superblock(mount).owner.is_none();
        // One overlay may be a layer of another.
        if !overlays.iter().any(opens) {
            return Vec::new();
        }
        let layers = overlays.into_iter().flat_map(|overlay| filesystems::layers(self.tree, overlay)).flatten();
        layers.map(|layer| layer.holder).collect()
    }

    pub(super) fn refill_volumes(&mut self) {
        let with_devices = self.mounts().into_iter().filter(|mount| !mount.flags.contains(MountFlags::NODEV));
        let usable: HashSet<_> = with_devices
            .chain(self.layers_with_devices())
            .filter_map(|mount| Some(self.origins.holder(mount)?.id))
            .collect();
        let mut done = HashMap::new();
        for (mount, supplied) in self.origins.volumes.clone() {
            if let Some(other) = done.insert(supplied.path.clone(), mount) {
                if (other.device, &other.root) != (mount.device, &mount.root) {
                    self.problems.push(
                        cannot_make(mount, format!("{other} is to be refilled in the same directory"))
                            .remedy("supply one for each"),
                    );
                }
                continue;
            }
            let is_nodev = self
                .origins
                .holder(mount)
                .is_some_and(|holder| holder.flags.contains(MountFlags::NODEV) && !usable.contains(&holder.id));
            self.steps.push(Step::Refill {
                mount: mount.id,
                path: supplied.path,
                allow_devices: is_nodev || self.options.allow.contains(&Allow::Devices),
            });
        }
    }

    /// The steps that put every source in the yard, filled.
    pub(super) fn source_steps(&mut self) -> Vec<Step> {
        let made: Vec<_> = self.made_sources().collect();
        let usable: HashSet<Device> = self
            .mounts()
            .iter()
            .filter(|mount| !mount.flags.contains(MountFlags::NODEV))
            .map(|mount| mount.device)
            .collect();
        let layers_with_devices: HashSet<_> = self.layers_with_devices().iter().map(|mount| mount.device).collect();
        let (mut steps, mut overlays) = (Vec::new(), Vec::new());
        for (name, mount) in made {
            let superblock = self.tree.superblock(mount);
            let (recipe, is_inside, layers) = match self
                .recipe(mount)
                .and_then(|(recipe, is_inside)| Ok((Box::new(recipe), is_inside, self.layers(mount)?)))
            {
                Ok(found) => found,
                Err(problem) => {
                    self.problems.push(problem);
                    continue;
                }
            };
            let (creator, method) = (recipe.creator, filesystems::method(&superblock.fstype));
            match is_inside {
                true if !layers.is_empty() => {
                    overlays.push(Step::CreateInside { name, mount: mount.id, recipe, layers })
                }
                true => steps.push(Step::CreateInside { name, mount: mount.id, recipe, layers }),
                false => steps.push(Step::Create { name, mount: mount.id, recipe }),
            }
            let is_own = filesystems::lookup(&superblock.fstype)
                .and_then(|row| row.shows)
                .is_none_or(|kind| self.fresh.contains(&kind));
            match method {
                Some(Method::Content) if superblock.archive.is_none() => {
                    self.warn(mount, Code::ContentLeftOut, "is empty, since the image has none of its content")
                }
                Some(Method::Content | Method::Empty { .. })
                    if is_own && (superblock.archive.is_some() || superblock.top.is_some()) =>
                {
                    // A device node never opens on a file system of a user namespace.
                    let is_inert = superblock.owner.is_some() || !usable.contains(&mount.device);
                    let allow_devices = is_inert && !layers_with_devices.contains(&mount.device)
                        || self.options.allow.contains(&Allow::Devices);
                    steps.push(Step::Fill { name, mount: mount.id, creator, allow_devices });
                }
                _ if superblock.archive.is_some() => {
                    self.warn(mount, Code::ContentLeftOut, "is the host's, so it is not filled from the image")
                }
                _ => {}
            }
        }
        let mut all = Vec::new();
        for (index, source) in self.origins.sources.iter().enumerate() {
            let (name, recursive) = (Name::Source(index), self.origins.recursive.contains(&index));
            if let Source::Host { supplied, holder } = source {
                all.push(match (self.origins.beneath.get(&index), supplied.path.clone()) {
                    (Some(&depth), path) => Step::SupplyCovered { name, path, depth },
                    (None, path) => Step::Supply { name, path, recursive },
                });
                // As a slave it still knows the host's group, but nothing that is mounted on a bind of it reaches the host.
                all.extend((recursive || holder.shared.is_some()).then_some(Step::Propagate {
                    name,
                    how: Propagation::Slave,
                    recursive,
                }));
                all.push(Step::Park { name });
            }
        }
        all.extend(steps);
        self.order_overlays(overlays, &mut all);
        all
    }

    /// An overlay may be a layer of another.
    fn order_overlays(&mut self, mut waiting: Vec<Step>, steps: &mut Vec<Step>) {
        const DEEPEST_STACK: usize = 2;
        for _ in 0..DEEPEST_STACK {
            let unmade: HashSet<_> = waiting.iter().filter_map(|step| step.names()[0]).collect();
            let is_made = |layer: &Layer| !unmade.contains(&layer.source);
            let is_ready =
                |step: &mut Step| matches!(step, Step::CreateInside { layers, .. } if layers.iter().all(is_made));
            steps.extend(waiting.extract_if(.., is_ready));
        }
        if let Some(Step::CreateInside { mount, .. }) = waiting.first() {
            let why = "it is among its own layers, or on more overlays than the kernel can stack";
            self.problems.push(cannot_make(self.tree.mount(*mount), why));
        }
    }

    pub(super) fn made_sources(&self) -> impl Iterator<Item = (Name, &'a Mount)> {
        self.origins.sources.iter().enumerate().filter_map(|(index, source)| match source {
            Source::Made(mount) => Some((Name::Source(index), *mount)),
            _ => None,
        })
    }

    pub(super) fn finish_sources(&mut self) {
        for (name, mount) in self.made_sources().collect::<Vec<_>>() {
            let superblock = self.tree.superblock(mount);
            match filesystems::method(&superblock.fstype) {
                Some(Method::Content) => {
                    let creator = self.identity.creator(self.tree.snapshot, superblock.owner);
                    self.steps.extend((!superblock.ghosts.is_empty()).then_some(Step::Unlink {
                        name,
                        mount: mount.id,
                        creator,
                    }));
                    self.steps.extend(
                        superblock
                            .flags
                            .contains(SuperFlags::READ_ONLY)
                            .then_some(Step::Seal { name, flags: superblock.flags }),
                    );
                }
                Some(Method::Binfmt) if superblock.settings.is_empty() => {}
                Some(Method::Binfmt) if superblock.owner.is_some() => {
                    self.steps.push(Step::Register { name, mount: mount.id })
                }
                Some(Method::Binfmt) => {
                    self.warn(mount, Code::ContentLeftOut, "is the host's, so its entries are not registered")
                }
                _ => {}
            }
        }
    }

    /// The mountpoint of `mount`, if its parent goes by `named`.
    pub(super) fn mountpoint(&self, mount: &'a Mount, named: fn(crate::model::MountId) -> Name) -> Option<Place> {
        self.tree.parent(mount).map(|parent| Place { parent: named(parent.id), path: self.tree.place(mount).into() })
    }

    /// Binds `mount` as `name`, from its own source or from `anchor`.
    pub(super) fn bind(&mut self, mount: &'a Mount, name: Name, at: Option<Place>, anchor: Option<Place>) {
        let Some(Origin::Bound { source, below, recursive }) = self.origins.of.get(&mount.id).cloned() else { return };
        let (own, superblock) = (Name::Source(source), self.tree.superblock(mount));
        match (&self.origins.sources[source], at) {
            (Source::Plugin, at) => self.steps.push(Step::Plugin { name: own, mount: mount.id, at }),
            (Source::Made(_), Some(at)) if mount.extra.ghost.is_some() && self.tree.snapshot.written_by_criu => {
                let creator = self.identity.creator(self.tree.snapshot, superblock.owner);
                self.steps.push(Step::StandIn { source: own, mount: mount.id, at, creator });
                self.warn(
                    mount,
                    Code::ContentLeftOut,
                    "is empty, since CRIU records neither the mode nor the content of a deleted source",
                );
            }
            _ => {}
        }
        let optional = filesystems::varies_by_kernel(&superblock.fstype) && self.tree.parent(mount).is_some();
        self.steps.push(Step::Bind {
            name,
            from: anchor.unwrap_or(Place { parent: own, path: below }),
            recursive,
            optional,
        });
    }

    pub(super) fn attach(&mut self, mount: &'a Mount, name: Name, at: Place, shield: Option<Place>) {
        let parent = self.tree.mount(mount.parent);
        let if_missing = match self.origins.of.get(&parent.id) {
            _ if filesystems::varies_by_kernel(&self.tree.superblock(parent).fstype) => IfMissing::Skip,
            Some(Origin::Bound { source, below, .. })
                if self.options.create_mountpoints
                    && self.origins.supplied(parent).is_some()
                    && !self.origins.unasked.contains(&parent.id) =>
            {
                IfMissing::Create(Place { parent: Name::Source(*source), path: path::join(below, &at.path) })
            }
            _ => IfMissing::Fail,
        };
        self.steps.push(Step::Attach { name, at, if_missing, shield });
    }

    /// Ends the tie to the host that a new bind has, unless it is to stay. Covered submounts can only be reached this way.
    pub(super) fn cut_host_tie(&mut self, mount: &'a Mount, name: Name) {
        let keeps_tie =
            |mount: &Mount| matches!(self.groups.of.get(&mount.id), Some(Ties::Alone { master: Master::Host, .. }));
        let has_submounts = matches!(self.origins.of.get(&mount.id), Some(Origin::Bound { recursive: true, .. }));
        let recursive = has_submounts
            && !self.tree.subtree(mount).any(|below| self.origins.is_inherited(below) && keeps_tie(below));
        if !keeps_tie(mount) && (recursive || self.may_have_master(mount)) {
            self.steps.push(Step::Propagate { name, how: Propagation::Private, recursive });
        }
    }

    /// Makes a mount that has no peers shared or unbindable. Nothing is mounted on it after this.
    pub(super) fn close_alone(&mut self, mount: &Mount) {
        let is_shared = matches!(self.groups.of.get(&mount.id), Some(Ties::Alone { shared: true, .. }));
        let how = is_shared.then_some(Propagation::Shared).or(mount.unbindable.then_some(Propagation::Unbindable));
        self.steps.extend(how.map(|how| Step::Propagate { name: Name::Mount(mount.id), how, recursive: false }));
    }

    /// Settles the flags of every mount, and which of them are locked.
    pub(super) fn find_flags(&mut self) {
        let owners: HashMap<_, _> =
            self.tree.snapshot.namespaces.iter().map(|namespace| (namespace.id, namespace.owner)).collect();
        let mut told = HashSet::new();
        for mount in self.mounts() {
            let (mut flags, mut locked) = (mount.flags, mount.extra.locked_flags.map(|locked| locked & mount.flags));
            if let Some(holder) = self.origins.holder(mount) {
                // What enters a user namespace is locked as it is, and what the operator made read-only stays so.
                let is_sandboxed = owners[&mount.namespace].is_some();
                let imposed =
                    holder.flags & if is_sandboxed { MountFlags::RESTRICTIONS } else { MountFlags::READ_ONLY };
                flags = flags | imposed;
                if self.copies_host {
                    flags = (flags - MountFlags::ATIME) | (holder.flags & MountFlags::ATIME);
                }
                let to_lock = if locked.is_some() || self.tree.snapshot.written_by_criu {
                    imposed
                } else {
                    imposed - mount.flags
                };
                if is_sandboxed && to_lock != MountFlags::default() {
                    locked = Some(locked.unwrap_or_default() | to_lock);
                }
                if flags != mount.flags {
                    self.excused.insert(mount.id);
                    if told.insert((holder.id, mount.flags.bits())) {
                        self.warn(
                            mount,
                            Code::FlagsDiffer,
                            format!("keeps the flags of its source, so it is {flags} instead of {}", mount.flags),
                        );
                    }
                }
            }
            self.flags.insert(mount.id, (flags, locked));
        }
    }

    /// Where a mount that came along with `top` is found.
    pub(super) fn below_top(&self, mount: &Mount, top: &Mount, top_name: Name) -> Place {
        Place {
            parent: top_name,
            path: Text::from(path::below(&mount.mountpoint, &top.mountpoint).unwrap_or_default()),
        }
    }
}

//! The steps that make the sources before any tree is built, and finish them afterwards.

use std::collections::HashSet;

use super::Draft;
use super::origins::Source;
use super::recipes::cannot_make;
use super::step::{Layer, Name, Step};
use crate::filesystems::{self, Method};
use crate::kernel::classic::Propagation;
use crate::model::{Device, Mount, MountFlags, SuperFlags};
use crate::report::Code;
use crate::restore::Allow;

impl<'a> Draft<'a> {
    /// The mounts whose device nodes open through an overlay of the host's user namespace, whatever their own flags.
    pub(super) fn layers_with_devices(&self) -> Vec<&'a Mount> {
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

    /// Parks a bind of a source that stays a peer of the host's mount.
    pub(super) fn supply_peer(&mut self, name: Name, source: usize) {
        if let Source::Host { supplied, .. } = &self.origins.sources[source] {
            self.steps
                .extend([Step::Supply { name, path: supplied.path.clone(), recursive: false }, Step::Park { name }]);
        }
    }
}

//! Which saved volumes are refilled, and the steps that do it.

use std::collections::{HashMap, HashSet};

use super::Draft;
use super::origins::Origin;
use super::recipes::cannot_make;
use super::step::Step;
use crate::model::{Mount, MountFlags, path};
use crate::report::Code;
use crate::restore::Allow;

impl<'a> Draft<'a> {
    /// Each saved volume that is restored gets its content, or a warning.
    pub(super) fn account_for_volumes(&mut self) {
        let mut saved = self.mounts();
        saved.retain(|mount| mount.extra.volume.is_some() && self.origins.of.contains_key(&mount.id));
        saved.iter().for_each(|mount| self.list_if_inherited(mount));
        for mount in saved {
            let holder = |mount| self.origins.holder(mount).map(|holder| holder.id);
            let covers_it = |volume: &'a Mount| {
                (volume.device, holder(volume)) == (mount.device, holder(mount))
                    && path::below(&mount.root, &volume.root).is_some()
            };
            if self.origins.volumes.iter().any(|(volume, _)| covers_it(volume)) {
                continue;
            }
            let key = mount.key().cloned().unwrap_or_else(|| mount.id_key());
            let source = match self.origins.of[&mount.id] {
                Origin::Inherited(holder) => holder.mountpoint.to_string(),
                Origin::Bound { .. } => "PATH".into(),
            };
            let message =
                format!("its saved content goes only to a source that is named: pass --external 'mnt[{key}]:{source}'");
            self.warn(mount, Code::ContentLeftOut, message);
        }
    }

    /// A locked mount of the host needs no key to come along, but is refilled only if its key names it.
    fn list_if_inherited(&mut self, mount: &'a Mount) {
        let Origin::Inherited(holder) = self.origins.of[&mount.id] else { return };
        let named = mount.keys().find_map(|key| {
            let supplied = self.survey.by_key.get(&key)?.as_ref().ok()?;
            (supplied.holder == holder.id && supplied.path == holder.mountpoint).then_some((key, supplied))
        });
        if let Some((key, supplied)) = named {
            self.origins.used_keys.insert(key);
            self.origins.volumes.push((mount, supplied.clone()));
        }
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
}

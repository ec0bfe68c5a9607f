//! Where each mount comes from on restore.

use std::collections::{HashMap, HashSet};

use super::{Device, Mount, Snapshot, Supply, path};
use crate::text::Text;

#[derive(Clone, Copy, Debug)]
pub enum Provenance<'a> {
    /// From outside the image.
    Supplied(&'a Supply),
    /// A bind of the root or a declared external, at this path below it.
    BoundFrom(&'a Mount, &'a [u8]),
    /// From its superblock, which restore makes.
    Made,
}

/// The root and the declared externals, by what they show.
pub struct Suppliers<'a>(HashMap<(Device, &'a [u8]), &'a Mount>);

impl<'a> Suppliers<'a> {
    pub fn new(snapshot: &'a Snapshot) -> Self {
        let with = |wanted: fn(&Supply) -> bool| {
            snapshot.mounts.iter().filter(move |mount| mount.extra.supply.as_ref().is_some_and(wanted))
        };
        Self::among(
            with(|supply| matches!(supply, Supply::Root))
                .chain(with(|supply| matches!(supply, Supply::Declared { .. }))),
        )
    }

    /// Of two `sources` that show the same directory, the first is used.
    pub fn among(sources: impl Iterator<Item = &'a Mount>) -> Self {
        let mut by_root = HashMap::new();
        for mount in sources {
            // A deleted directory is empty, so only the very same one can be bound from it.
            by_root
                .entry((mount.device, &*mount.root))
                .and_modify(|known: &mut &Mount| {
                    if known.deleted && !mount.deleted {
                        *known = mount;
                    }
                })
                .or_insert(mount);
        }
        Self(by_root)
    }

    pub fn of(&self, mount: &'a Mount) -> Provenance<'a> {
        match (&mount.extra.supply, self.nearest(mount)) {
            (Some(supply), _) => Provenance::Supplied(supply),
            (None, Some((source, below))) => Provenance::BoundFrom(source, below),
            (None, None) => Provenance::Made,
        }
    }

    /// The narrowest source that `mount` can be bound from, and the path below it.
    pub fn nearest(&self, mount: &'a Mount) -> Option<(&'a Mount, &'a [u8])> {
        path::ancestors(&mount.root).find_map(|root| {
            let source = *self.0.get(&(mount.device, root))?;
            let below = path::below(&mount.root, root)?;
            (source.deleted == mount.deleted && (below.is_empty() || !mount.deleted)).then_some((source, below))
        })
    }
}

/// Hands out the keys of externals that were found: the mountpoint, or `@ID` if that is taken.
pub struct FoundKeys(HashSet<Text>);

impl FoundKeys {
    pub fn new(snapshot: &Snapshot) -> Self {
        let declared = snapshot.mounts.iter().filter_map(|mount| match &mount.extra.supply {
            Some(Supply::Declared { key }) => Some(key.clone()),
            _ => None,
        });
        Self(declared.collect())
    }

    pub fn assign(&mut self, mount: &Mount) -> Text {
        if self.0.insert(mount.mountpoint.clone()) { mount.mountpoint.clone() } else { mount.id_key() }
    }
}

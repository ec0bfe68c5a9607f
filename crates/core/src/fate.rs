//! What becomes of each mount, in words for people and scripts.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::filesystems::{self, Method};
use crate::model::{self, Mount, MountId, Suppliers, Supply, Tree};
use crate::text::Text;

/// How a mount comes back on restore.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Fate {
    /// From the supplied root.
    Root,
    /// From the source that is supplied for its key.
    External,
    /// The same, refilled with its saved content.
    Volume,
    /// From the block device that is supplied for its key.
    Device,
    /// Through a plugin.
    Plugin,
    /// Mounted afresh, from its options.
    Fresh,
    /// Made, and filled from an archive.
    Content,
    /// It cannot be saved.
    Blocked,
}

/// A mount and its [`Fate`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MountFate {
    /// The mount's id.
    pub id: u32,
    /// The id of its namespace.
    pub namespace: u32,
    /// Its mountpoint.
    pub target: Text,
    /// The type of its file system.
    pub fstype: Text,
    /// How it comes back.
    pub fate: Fate,
    /// The key of its source or device.
    pub key: Option<Text>,
}

impl Fate {
    /// The fate of a mount that does not block the dump, and its key.
    pub(crate) fn of<'a>(mount: &'a Mount, tree: &Tree<'a>, suppliers: &Suppliers<'a>) -> (Self, Option<&'a Text>) {
        let supplier = match suppliers.of(mount) {
            model::Provenance::BoundFrom(supplier, _) => supplier,
            _ => mount,
        };
        let superblock = tree.superblock(mount);
        match &supplier.extra.supply {
            Some(Supply::Root) => (Self::Root, None),
            Some(Supply::Plugin) => (Self::Plugin, None),
            Some(Supply::Declared { key } | Supply::Found { key, .. }) => {
                (if supplier.extra.volume.is_some() { Self::Volume } else { Self::External }, Some(key))
            }
            None if superblock.device_key.is_some() => (Self::Device, superblock.device_key.as_ref()),
            None if filesystems::method(&superblock.fstype) == Some(Method::Content) => (Self::Content, None),
            None => (Self::Fresh, None),
        }
    }
}

impl fmt::Display for Fate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

impl MountFate {
    pub(crate) fn list(tree: &Tree, blocked: &HashSet<MountId>) -> Vec<Self> {
        let suppliers = Suppliers::new(tree.snapshot);
        let describe = |mount| {
            let (fate, key) = Fate::of(mount, tree, &suppliers);
            let (fate, fstype) =
                (if blocked.contains(&mount.id) { Fate::Blocked } else { fate }, tree.superblock(mount).fstype.clone());
            Self {
                id: mount.id.0,
                namespace: mount.namespace.0,
                target: mount.mountpoint.clone(),
                fstype,
                fate,
                key: key.cloned(),
            }
        };
        tree.snapshot.mounts.iter().map(describe).collect()
    }
}

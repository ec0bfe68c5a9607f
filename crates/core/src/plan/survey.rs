//! What the planner is told about the host and the operator's wishes.

use std::collections::{BTreeSet, HashMap};

use crate::error::Result;
use crate::kernel::features::Features;
use crate::model::{IdMaps, MountId, Snapshot, ViewKind};
use crate::text::Text;

/// A path on the host.
#[derive(Clone, Debug)]
pub struct Supplied {
    /// Absolute, and without symlinks.
    pub path: Text,
    pub is_directory: bool,
    /// The host's mount that it is on.
    pub holder: MountId,
}

#[derive(Default)]
pub struct Survey {
    pub host: Snapshot,
    pub features: Features,
    /// Without privilege, restore works inside the tree's user namespace, as these ids.
    pub unprivileged: Option<(u32, u32)>,
    /// Whether this is the initial user namespace. Elsewhere the host's mounts and flags are likely to be locked.
    pub is_initial_user: bool,
    /// Outside the initial user namespace: the host's mounts that turned out to be bindable without their children.
    pub unlocked: BTreeSet<MountId>,
    pub root: Option<Result<Supplied>>,
    pub by_key: HashMap<Text, Result<Supplied>>,
    /// The host paths that the image notes, if they are to be trusted.
    pub noted: HashMap<Text, Result<Supplied>>,
    /// Block devices, by key.
    pub devices: HashMap<Text, Result<Text>>,
    /// The types of file system that need no block device.
    pub deviceless: Vec<Text>,
    pub joined: BTreeSet<ViewKind>,
    /// The maps of the user namespace to join.
    pub joined_user: Option<IdMaps>,
}

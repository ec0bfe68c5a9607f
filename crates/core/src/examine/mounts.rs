//! The mount table of a source.

use std::collections::HashMap;

use serde::Deserialize;

use super::source::{Opened, Options, Source};
use super::view::View;
use crate::error::Result;
use crate::fate::Fate;
use crate::model::{Mount, Supply, compare, path};
use crate::text::Text;

/// A line of mountinfo, and what mountsnap knows besides.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MountInfo {
    /// The mount's id.
    pub id: u32,
    /// Its parent's id.
    pub parent: u32,
    /// The id of its namespace.
    pub namespace: u32,
    /// Whether it is the root of that namespace, so that its parent is not listed.
    pub is_root: bool,
    /// Whether other mounts hide it.
    pub is_covered: bool,
    /// Its mountpoint.
    pub target: Text,
    /// The source that was named when it was mounted.
    pub source: Text,
    /// The type of its file system. CRIU leaves it empty for a disk.
    pub fstype: Text,
    /// The path within the file system that it shows, with `//deleted` after it if that has been unlinked.
    pub root: Text,
    /// The major and minor number of the file system.
    pub device: (u32, u32),
    /// The options of the mount, which begin with `ro` or `rw`.
    pub mount_options: Text,
    /// The options of the file system, which begin the same way.
    pub fs_options: Text,
    /// Its peer group.
    pub shared: Option<u32>,
    /// The peer group that it is a slave of.
    pub master: Option<u32>,
    /// Whether it refuses to be bound.
    pub unbindable: bool,
    /// What its user namespace cannot change: `mount` if it cannot be unmounted, and the names of flags.
    pub locks: Vec<&'static str>,
    /// How it comes back on restore.
    pub fate: Fate,
    /// The key of its source or device.
    pub key: Option<Text>,
    /// Where an external was on the host, as the dump or the checkpoint's OCI spec says. Nothing vouches for it.
    pub host_path: Option<Text>,
}

/// Lists the mounts of every namespace, the root namespace first, in the order of mountinfo.
pub fn mounts(source: &Source, options: &Options) -> Result<Vec<MountInfo>> {
    let opened = Opened::mounts(source, options)?;
    let view = View::new(&opened)?;
    let spec = opened.image().map(|image| image.store.spec(&options.limits)).transpose()?.flatten();
    let sources = spec.as_deref().and_then(bind_sources).unwrap_or_default();
    Ok(opened.snapshot().mounts.iter().map(|mount| describe(&view, mount, &sources)).collect())
}

/// The host's path for each destination in an OCI spec. They only explain, so a spec that is malformed is no error.
fn bind_sources(spec: &[u8]) -> Option<HashMap<Text, Text>> {
    #[derive(Deserialize)]
    struct Spec {
        mounts: Vec<SpecMount>,
    }
    #[derive(Deserialize)]
    struct SpecMount {
        destination: String,
        source: Option<String>,
    }
    let bind = |SpecMount { destination, source }| {
        Some((path::normalize(destination.as_bytes())?, source.filter(|source| source.starts_with('/'))?.into()))
    };
    Some(serde_json::from_slice::<Spec>(spec).ok()?.mounts.into_iter().filter_map(bind).collect())
}

fn describe<'a>(view: &View<'a>, mount: &'a Mount, sources: &HashMap<Text, Text>) -> MountInfo {
    let (fate, key) = view.fate(mount);
    let idmapped = if mount.extra.idmap.is_some() { ",idmapped" } else { "" };
    MountInfo {
        id: mount.id.0,
        parent: mount.parent.0,
        namespace: mount.namespace.0,
        is_root: view.tree.parent(mount).is_none(),
        is_covered: view.is_covered(mount),
        target: mount.mountpoint.clone(),
        source: mount.source.clone(),
        fstype: view.tree.superblock(mount).fstype.clone(),
        root: compare::root(mount),
        device: mount.device.major_minor(),
        mount_options: format!("{}{idmapped}", mount.flags).into(),
        fs_options: compare::super_options(&view.tree, mount),
        shared: mount.shared.map(|group| group.0.get()),
        master: mount.master.map(|group| group.0.get()),
        unbindable: mount.unbindable,
        locks: compare::locked(mount),
        fate,
        key: key.cloned(),
        host_path: match &mount.extra.supply {
            Some(Supply::Found { host_path, .. }) => host_path.clone(),
            // runc's key is the destination in the spec, which a symlink may lead elsewhere.
            Some(Supply::Declared { key }) => sources.get(key).or(sources.get(&mount.mountpoint)).cloned(),
            _ => None,
        },
    }
}

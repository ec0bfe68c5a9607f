//! Protects what a bundle masks or makes read-only and the image does not, or says that it stays open.

use std::collections::HashSet;

use super::{Bundle, Kind, MASK};
use crate::error::Result;
use crate::filesystems;
use crate::model::{Device, Extra, Mount, MountFlags, MountId, Snapshot, SuperFlags, Superblock, Supply, Tree, path};
use crate::report::{Code, Finding, Report};
use crate::text::Text;

/// Covers the files that this kernel has in `/proc` and `/sys`, and that the dumping kernel lacked.
pub fn add_missing(bundle: &Bundle, snapshot: &mut Snapshot, report: &mut Report) -> Result<()> {
    let read_only = bundle.read_only.iter().map(|place| (place, false));
    for (place, hides) in read_only.chain(bundle.masked.iter().map(|place| (place, true))) {
        // A new proc or sysfs will have what the host's has.
        let Ok(found) = place.as_path().symlink_metadata() else { continue };
        let tree = Tree::index(snapshot)?;
        let Some(mut mount) = bind_in_place(&tree, place, hides) else { continue };
        if hides {
            let device = (1..).map(Device).find(|device| !snapshot.superblocks.contains_key(device));
            (mount.device, mount.root, mount.source) = (device.unwrap_or(mount.device), "/".into(), "tmpfs".into());
            let mut superblock = Superblock { fstype: "tmpfs".into(), ..Superblock::default() };
            if found.is_dir() {
                (superblock.flags, superblock.owner) = (SuperFlags::READ_ONLY, snapshot.namespaces[0].owner);
            } else {
                (mount.flags, mount.extra.supply) =
                    (MountFlags::NOSUID | MountFlags::RELATIME, Some(Supply::Declared { key: MASK.into() }));
            }
            snapshot.superblocks.insert(mount.device, superblock);
        }
        let how = if hides { "masked" } else { "made read-only" };
        let message = format!("is {how}, as config.json asks, although it was not in the dumped tree");
        report.differences.push(Finding::about(&mount, Code::ExtraMounts, message));
        snapshot.mounts.push(mount);
    }
    Ok(())
}

/// The mounts other than binds and cgroups that are to be read-only, and any mount at one of the read-only paths.
pub fn read_only_mounts(bundle: &Bundle, tree: &Tree) -> HashSet<MountId> {
    let visible = bundle.mounts.iter().filter_map(|planned| bundle.mount_holding(&planned.destination));
    let planned = visible.filter(|(planned, _)| planned.is_read_only && planned.kind == Kind::Other);
    let places = planned.map(|(planned, _)| &planned.destination).chain(&bundle.read_only);
    places
        .filter_map(|place| Some(tree.resolve(place)).filter(|mount| mount.mountpoint == *place))
        .map(|mount| mount.id)
        .collect()
}

/// Names what the bundle asks for and the finished `tree` lacks.
pub fn report_unmet(bundle: &Bundle, tree: &Tree, report: &mut Report) {
    let read_only = bundle.read_only.iter().map(|place| (place, false));
    for (place, hides) in read_only.chain(bundle.masked.iter().map(|place| (place, true))) {
        let mount = tree.resolve(place);
        let (fstype, is_read_only) = (&tree.superblock(mount).fstype, mount.flags.contains(MountFlags::READ_ONLY));
        let is_mask = mount.root.ends_with(b"/null") || is_read_only && &**fstype == b"tmpfs";
        let is_met = if hides { is_mask } else { is_read_only };
        // A runtime passes over a path that does not exist.
        let on_host = if filesystems::varies_by_kernel(fstype) { Some(place.clone()) } else { bundle.on_host(place) };
        if !is_met && on_host.is_none_or(|path| path.as_path().symlink_metadata().is_ok()) {
            let how = if hides { "mask" } else { "read-only mount" };
            let message = format!("config.json asks for a {how} at {place:?}, which the image does not have");
            report.differences.push(Finding::new(Code::MaskLeftOut, message));
        }
    }
    for planned in bundle.mounts.iter().filter(|planned| matches!(planned.kind, Kind::Bind { .. })) {
        if !tree.snapshot.mounts.iter().any(|mount| mount.mountpoint == planned.destination) {
            let message = format!("config.json has a bind at {:?}, which the image does not have", planned.destination);
            report.notices.push(Finding::new(Code::ArgumentUnused, message));
        }
    }
}

/// A read-only bind of `place` on itself, if it lies open on proc or sysfs.
fn bind_in_place(tree: &Tree, place: &Text, hides: bool) -> Option<Mount> {
    let parent = tree.resolve(place);
    let below = path::below(place, &parent.mountpoint).filter(|below| !below.is_empty())?;
    let is_open = hides || !parent.flags.contains(MountFlags::READ_ONLY);
    let is_taken = |id: &MountId| tree.snapshot.mounts.iter().any(|mount| [mount.id, mount.parent].contains(id));
    let highest = tree.snapshot.mounts.iter().map(|mount| mount.id.0).max()?;
    (is_open && filesystems::varies_by_kernel(&tree.superblock(parent).fstype)).then_some(Mount {
        id: (highest..=u32::MAX).map(MountId).find(|id| !is_taken(id))?,
        parent: parent.id,
        root: path::join(&parent.root, below),
        mountpoint: place.clone(),
        flags: parent.flags | MountFlags::READ_ONLY,
        shared: None,
        master: None,
        unbindable: false,
        extra: Extra::default(),
        ..parent.clone()
    })
}

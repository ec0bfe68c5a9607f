//! Masks the files that this kernel has in `/proc` and `/sys`, and that the dumping kernel lacked.

use super::{Bundle, MASK};
use crate::error::Result;
use crate::filesystems;
use crate::model::{Device, Extra, Mount, MountFlags, MountId, Snapshot, SuperFlags, Superblock, Supply, Tree, path};
use crate::report::{Code, Finding, Report};
use crate::text::Text;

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

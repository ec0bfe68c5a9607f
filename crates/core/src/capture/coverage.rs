//! Chooses the fewest mounts that show all that can be seen of each file system. No system calls.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::classify::{self, Blocker, blocker};
use super::inspect::Inspection;
use crate::filesystems::{self, Method};
use crate::model::{Device, Mount, MountId, Snapshot, Tree, path};
use crate::report::{Code, Finding, Report};

struct Coverage<'a> {
    full: &'a Tree<'a>,
    inspection: &'a Inspection,
    by_root: HashMap<(Device, &'a [u8]), &'a Mount>,
}

/// For each superblock with content, the mounts to read it through; and the mounts that cannot come back because locked
/// mounts hide what they need.
pub fn choose_views(
    kept: &Snapshot,
    full: &Tree,
    inspection: &Inspection,
    report: &mut Report,
) -> (BTreeMap<Device, Vec<MountId>>, Vec<Blocker>) {
    let mut candidates = classify::made(kept);
    candidates.retain(|mount| filesystems::method(&kept.superblock(mount).fstype) == Some(Method::Content));
    candidates.sort_by_cached_key(|mount| {
        let hides_some = full.children(mount).iter().any(|child| inspection.is_locked(child.id));
        (mount.root.len(), mount.extra.idmap.is_some(), hides_some, full.cover(mount).is_some())
    });
    let mut coverage = Coverage { full, inspection, by_root: HashMap::new() };
    let (mut views, mut hidden) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
    for &mount in &candidates {
        if inspection.is_unreachable(mount.id) {
            hidden.push(mount);
        } else if mount.deleted || !coverage.shows(mount.device, &mount.root) {
            views.entry(mount.device).or_default().push(mount.id);
            coverage.by_root.extend((!mount.deleted).then_some(((mount.device, &*mount.root), mount)));
        }
    }
    let mut blockers = Vec::new();
    for mount in hidden.iter().filter(|mount| mount.deleted || !coverage.shows(mount.device, &mount.root)) {
        match mount.deleted || coverage.has_place_for(mount.device, &mount.root) {
            true => report.differences.push(Finding::about(
                mount,
                Code::ContentLeftOut,
                "a locked mount hides it, so its content is not saved",
            )),
            false => blockers.push(blocker(full, mount, "locked mounts hide both it and what it shows", "")),
        }
    }
    // A mountpoint can be hidden only if its mount is.
    let lost: HashSet<_> =
        kept.mounts.iter().map(|mount| mount.id).filter(|id| inspection.is_unreachable(*id)).collect();
    for parent in candidates {
        for child in full
            .children(parent)
            .iter()
            .filter(|child| lost.contains(&child.id) && child.mountpoint != parent.mountpoint)
        {
            let place = path::join(&parent.root, full.place(child));
            if !coverage.has_place_for(parent.device, &place) {
                blockers.push(blocker(full, child, "locked mounts hide its mountpoint", ""));
            }
        }
    }
    (views, blockers)
}

impl Coverage<'_> {
    /// Whether the path will exist after a restore, if only as the empty stand-in for what a mount hides.
    fn has_place_for(&self, device: Device, wanted: &[u8]) -> bool {
        path::ancestors(wanted).nth(1).is_none_or(|directory| self.shows(device, directory))
    }

    /// Whether one of the views so far shows what is at this path of a file system.
    fn shows(&self, device: Device, wanted: &[u8]) -> bool {
        let mut holders = path::ancestors(wanted).filter_map(|root| self.by_root.get(&(device, root)));
        holders.any(|view| {
            let target = path::join(&view.mountpoint, path::below(wanted, &view.root).unwrap_or_default());
            self.full.resolve_among(view, &target, |child| self.inspection.is_locked(child.id)).id == view.id
        })
    }
}

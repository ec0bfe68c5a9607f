//! Looks for the layers of overlays in the live tree.

use std::collections::HashSet;

use super::classify::{self, Blocker, blocker};
use super::live::Live;
use crate::error::Result;
use crate::filesystems::{self, Method};
use crate::kernel::file;
use crate::kernel::process::value_from_child;
use crate::kernel::procfs::Proc;
use crate::model::{Snapshot, Tree};
use crate::text::Text;

/// Checks that each layer of each overlay is where its path says, and marks the superblocks that hold one.
pub fn check(proc: &Proc, live: &Live, full: &Tree, kept: &mut Snapshot) -> Result<Vec<Blocker>> {
    let (tree, mut blockers, mut holders) = (Tree::index(kept)?, Vec::new(), Vec::new());
    let overlays = classify::made(kept)
        .into_iter()
        .filter(|mount| filesystems::method(&kept.superblock(mount).fstype) == Some(Method::Overlay));
    let mut seen = HashSet::new();
    for overlay in overlays.filter(|mount| seen.insert(mount.device)) {
        let Ok(layers) = filesystems::layers(&tree, overlay) else { continue };
        let astray = value_from_child(|| {
            live.entrances[&overlay.namespace].enter(proc)?;
            let holder_of = |path: &Text| {
                file::open_top().and_then(|top| file::walk(top, path)).and_then(file::mount_of).map(|(id, _)| id)
            };
            // An overlay may cover its own layer.
            let is_covered = |path: &Text| filesystems::is_covered_by(&tree, overlay, path);
            Ok(layers
                .iter()
                .find(|layer| !is_covered(&layer.path) && holder_of(&layer.path) != Ok(layer.holder.id))
                .map(|layer| layer.path.clone()))
        })?;
        blockers.extend(
            astray.map(|layer| blocker(full, overlay, format!("its layer {layer:?} is not inside the tree"), "")),
        );
        holders.extend(layers.iter().map(|layer| layer.holder.device));
    }
    for device in holders {
        kept.superblocks.entry(device).and_modify(|superblock| superblock.holds_overlay_layers = true);
    }
    Ok(blockers)
}

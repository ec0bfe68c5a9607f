//! Looks for the layers of overlays in the live tree.

use std::collections::{BTreeMap, HashSet};
use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType};
use rustix::io;

use super::classify::{self, Blocker, blocker};
use super::live::Live;
use crate::error::Result;
use crate::filesystems::{self, Layer, Method, Role};
use crate::kernel::file;
use crate::kernel::process::value_from_child;
use crate::kernel::procfs::Proc;
use crate::model::{Mount, Snapshot, Tree};
use crate::report::{Code, Finding, Report};
use crate::text::Text;

/// Checks that each layer of each overlay is where its path says, and marks the superblocks that hold one.
pub fn check(proc: &Proc, live: &Live, full: &Tree, kept: &mut Snapshot, report: &mut Report) -> Result<Vec<Blocker>> {
    let (tree, mut blockers, mut holders) = (Tree::index(kept)?, Vec::new(), Vec::new());
    let overlays = classify::made(kept)
        .into_iter()
        .filter(|mount| filesystems::method(&kept.superblock(mount).fstype) == Some(Method::Overlay));
    let mut seen = HashSet::new();
    for overlay in overlays.filter(|mount| seen.insert(mount.device)) {
        let Ok(layers) = filesystems::layers(&tree, overlay) else { continue };
        let (astray, stray_name) = value_from_child(|| {
            live.entrances[&overlay.namespace].enter(proc)?;
            // An overlay may cover its own layer.
            let is_covered = |layer: &Layer| filesystems::is_covered_by(&tree, overlay, &layer.path);
            let astray = layers.iter().find(|layer| !is_covered(layer) && open_on(layer.holder, &layer.path).is_err());
            // What cannot be looked at is taken on trust.
            let stray_name = (&*overlay.root == b"/" && !layers.iter().any(is_covered))
                .then(|| first_stray_name(overlay, &layers).ok()?)
                .flatten();
            Ok((astray.map(|layer| layer.path.clone()), stray_name))
        })?;
        blockers.extend(
            astray.map(|layer| blocker(full, overlay, format!("its layer {layer:?} is not inside the tree"), "")),
        );
        report.differences.extend(stray_name.map(|name| {
            let message = format!(
                "will show what is now at its layers' paths, which differs in {name:?}: a layer was moved, covered or changed"
            );
            Finding::about(overlay, Code::ContentLeftOut, message)
        }));
        holders.extend(layers.iter().map(|layer| layer.holder.device));
    }
    for device in holders {
        kept.superblocks.entry(device).and_modify(|superblock| superblock.holds_overlay_layers = true);
    }
    Ok(blockers)
}

fn open_on(holder: &Mount, path: &[u8]) -> io::Result<OwnedFd> {
    let found = file::walk(file::open_top()?, path)?;
    if file::mount_of(&found)?.0 == holder.id { Ok(found) } else { Err(io::Errno::XDEV) }
}

/// An entry of the top directory of a layer or of an overlay.
#[derive(Clone, Copy, PartialEq)]
enum Shown {
    File {
        mtime: file::Mtime,
        may_be_whiteout: bool,
    },
    /// A mount hides it from us, but not from the overlay.
    Covered,
}

/// No call tells which directories an overlay holds, so this compares its top with what the layers' paths would give.
fn first_stray_name(overlay: &Mount, layers: &[Layer]) -> io::Result<Option<Text>> {
    let mut with_names: Vec<_> = layers.iter().filter(|layer| layer.role <= Role::Lower).collect();
    with_names.sort_by_key(|layer| layer.role);
    let mut expected = BTreeMap::new();
    for layer in with_names.into_iter().rev() {
        expected.extend(entries(open_on(layer.holder, &layer.path)?)?);
    }
    let shown = entries(open_on(overlay, &overlay.mountpoint)?)?;
    let is_stray = |name: &&Text| match (expected.get(*name), shown.get(*name)) {
        (Some(Shown::File { mtime: wanted, .. }), Some(Shown::File { mtime, .. })) => wanted != mtime,
        (Some(Shown::File { may_be_whiteout, .. }), None) => !may_be_whiteout,
        (wanted, _) => wanted.is_none(),
    };
    Ok(expected.keys().chain(shown.keys()).find(is_stray).cloned())
}

fn entries(directory: OwnedFd) -> io::Result<BTreeMap<Text, Shown>> {
    let describe = |name: Text| {
        let entry = file::walk(&directory, &name)?;
        if file::mount_of(&entry)?.1 {
            return Ok((name, Shown::Covered));
        }
        let stat = fs::fstat(&entry)?;
        let may_be_whiteout = match FileType::from_raw_mode(stat.st_mode) {
            FileType::CharacterDevice => stat.st_rdev == 0,
            kind => kind.is_file() && stat.st_size == 0,
        };
        Ok((name, Shown::File { mtime: file::mtime(&entry)?, may_be_whiteout }))
    };
    file::names_quietly(&directory)?.into_iter().map(describe).collect()
}

//! Which ids a superblock is saved with: those inside the tree's user namespace, or the host's.

use std::collections::HashSet;

use super::classify;
use super::live::Live;
use crate::model::{Snapshot, options};
use crate::report::{Code, Finding, Report};

/// Rewrites the ids in the options of what restore makes to those of the image.
pub fn translate_options(kept: &mut Snapshot, live: &Live, report: &mut Report) {
    let to_ours = live.shown_ids.inverse();
    let to_image = kept.tree_user().map(|user| user.maps.inverse());
    let mut seen = HashSet::new();
    let made: Vec<_> = classify::made(kept).into_iter().filter(|mount| seen.insert(mount.device)).cloned().collect();
    for mount in made {
        let Some(superblock) = kept.superblocks.get_mut(&mount.device) else { continue };
        let has_uid = superblock.options.iter().any(|option| options::name(option) == b"uid");
        let ours = options::map_ids(&superblock.options, &to_ours);
        let inside =
            to_image.as_ref().map_or(ours.clone(), |maps| ours.clone().and_then(|ours| options::map_ids(&ours, maps)));
        // Without the option it belongs to the host's root.
        let owner_unmapped =
            inside.is_err() || !has_uid && to_image.as_ref().is_some_and(|maps| maps.uids.outside(0).is_none());
        superblock.host_ids = owner_unmapped && to_image.is_some() && superblock.owner.is_none() && !live.is_inside;
        match if superblock.host_ids { ours } else { inside } {
            Ok(translated) => superblock.options = translated,
            Err(option) => {
                superblock.options.retain(|option| !matches!(options::name(option), b"uid" | b"gid"));
                report.differences.push(Finding::about(
                    &mount,
                    Code::IdUnmapped,
                    format!("its option {option} names an id that is not mapped"),
                ));
            }
        }
    }
}

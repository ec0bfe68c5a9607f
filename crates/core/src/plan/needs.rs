//! What a plan needs of the supplied sources, so that all that is missing can be reported before anything is mounted.

use std::collections::HashSet;

use super::Draft;
use super::survey::Supplied;
use crate::filesystems;
use crate::model::{Mount, MountId, path};
use crate::text::Text;

/// A path that must exist below a supplied source.
#[derive(Debug)]
pub struct Need {
    pub mount: MountId,
    pub source: Supplied,
    pub below: Text,
    pub purpose: Purpose,
}

#[derive(Debug)]
pub enum Purpose {
    /// For a directory or for a file, where that is known.
    Mountpoint {
        directory: Option<bool>,
    },
    BindSource,
    /// The source is the root of a namespace, so it must be a directory.
    Root,
    /// The source is a volume to refill.
    Volume,
}

impl Draft<'_> {
    /// What must exist in the supplied sources.
    pub fn needs(&self) -> Vec<Need> {
        let refilled: HashSet<_> = self.origins.volumes.iter().map(|(_, supplied)| &supplied.path).collect();
        let checkable = |mount: &Mount| {
            let is_fixed = !filesystems::varies_by_kernel(&self.tree.superblock(mount).fstype);
            self.origins.supplied(mount).filter(|(supplied, _)| is_fixed && !refilled.contains(&supplied.path))
        };
        let volume = |(mount, supplied): &(&Mount, Supplied)| Need {
            mount: mount.id,
            source: supplied.clone(),
            below: Text::default(),
            purpose: Purpose::Volume,
        };
        let mut needs: Vec<_> = self.origins.volumes.iter().map(volume).collect();
        for mount in self
            .mounts()
            .into_iter()
            .filter(|mount| !self.origins.is_inherited(mount) && !self.excused.contains(&mount.id))
        {
            let mut need = |source: &Supplied, below, purpose| {
                needs.push(Need { mount: mount.id, source: source.clone(), below, purpose })
            };
            if let Some((source, below)) = checkable(mount).filter(|(_, below)| !below.is_empty()) {
                need(source, below.clone(), Purpose::BindSource);
            }
            let directory = match self.origins.supplied(mount) {
                Some((supplied, below)) => below.is_empty().then_some(supplied.is_directory),
                None => (self.origins.is_made(mount) && &*mount.root == b"/").then_some(true),
            };
            match self.tree.parent(mount).map(checkable) {
                Some(Some((source, below))) => {
                    need(source, path::join(below, self.tree.place(mount)), Purpose::Mountpoint { directory })
                }
                None if directory == Some(false) => self.origins.supplied(mount).into_iter().for_each(|(source, _)| {
                    need(source, Text::default(), Purpose::Root);
                }),
                _ => {}
            }
        }
        needs
    }
}

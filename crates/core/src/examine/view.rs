//! An opened source, indexed: what becomes of each mount, and where its files are.

use std::collections::{HashMap, HashSet};

use mountsnap_archive::Entry;

use super::source::Opened;
use crate::error::{Error, ErrorKind, Result};
use crate::fate::Fate;
use crate::image::Image;
use crate::model::{Device, Ghost, Mount, MountId, Suppliers, Tree, path};
use crate::text::Text;

pub struct View<'a> {
    pub opened: &'a Opened,
    pub tree: Tree<'a>,
    suppliers: Suppliers<'a>,
    covered: HashSet<MountId>,
    /// The archive of each saved volume, by what the volume shows.
    volumes: HashMap<(Device, &'a [u8]), &'a Text>,
}

/// Where the root of a mount is saved.
pub struct Holding<'a> {
    pub archive: &'a Text,
    pub member: Text,
}

impl<'a> View<'a> {
    pub fn new(opened: &'a Opened) -> Result<Self> {
        let snapshot = opened.snapshot();
        let tree = Tree::new(snapshot)?;
        let covered =
            snapshot.namespaces.iter().flat_map(|each| tree.covered_among(tree.root(each), |_| true)).collect();
        let volume = |mount: &'a Mount| Some(((mount.device, &*mount.root), mount.extra.volume.as_ref()?));
        let volumes = snapshot.mounts.iter().filter(|mount| !mount.deleted).filter_map(volume).collect();
        Ok(Self { opened, tree, suppliers: Suppliers::new(snapshot), covered, volumes })
    }

    pub fn image(&self) -> Result<&'a Image> {
        self.opened.image().ok_or_else(|| Error::new(ErrorKind::Argument, "the files of the live tree were not read"))
    }

    pub fn is_by_criu(&self) -> bool {
        self.tree.snapshot.written_by_criu
    }

    /// The fate, and the key that goes with it.
    pub fn fate(&self, mount: &'a Mount) -> (Fate, Option<&'a Text>) {
        match self.opened.blocked.contains(&mount.id) {
            true => (Fate::Blocked, None),
            false => Fate::of(mount, &self.tree, &self.suppliers),
        }
    }

    pub fn is_covered(&self, mount: &Mount) -> bool {
        self.covered.contains(&mount.id)
    }

    /// Whether `path` leads into `mount` in the root namespace.
    pub fn is_visible(&self, mount: &Mount, path: &[u8]) -> bool {
        mount.namespace == self.tree.snapshot.namespaces[0].id
            && !self.is_covered(mount)
            && path::ancestors(path).all(|above| self.tree.child_at(mount, above).is_none())
    }

    pub fn holding(&self, mount: &'a Mount) -> Option<Holding<'a>> {
        let held =
            |archive: Option<&'a Text>, member: &[u8]| Some(Holding { archive: archive?, member: member.into() });
        if mount.extra.volume.is_some() {
            return held(mount.extra.volume.as_ref(), b"");
        }
        let superblock = self.tree.superblock(mount);
        match (Fate::of(mount, &self.tree, &self.suppliers).0, mount.deleted) {
            (Fate::Content | Fate::Fresh, false) => held(superblock.archive.as_ref(), &mount.root),
            (Fate::Content, true) => {
                let index = mount.extra.ghost?;
                let name = superblock.ghosts[index].link.clone().unwrap_or_else(|| Ghost::temporary_name(index));
                let is_ghost = |(at, ghost): (usize, &Ghost)| ghost.link.is_none() && Ghost::temporary_name(at) == name;
                let has_no_name = superblock.ghosts[..=index].iter().enumerate().rev().any(is_ghost);
                held(if has_no_name { &superblock.ghost_archive } else { &superblock.archive }.as_ref(), &name)
            }
            (_, true) => None,
            (_, false) => path::ancestors(&mount.root).find_map(|root| {
                held(self.volumes.get(&(mount.device, root)).copied(), path::below(&mount.root, root)?)
            }),
        }
    }

    /// The ids by which the container knows an owner in the archive of `mount`.
    pub fn owner(&self, mount: &Mount, &Entry { uid, gid, .. }: &Entry) -> (u32, u32) {
        match self.tree.snapshot.tree_user().filter(|_| self.tree.superblock(mount).host_ids) {
            Some(user) => (user.maps.uids.inside(uid).unwrap_or(uid), user.maps.gids.inside(gid).unwrap_or(gid)),
            None => (uid, gid),
        }
    }
}

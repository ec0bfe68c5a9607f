//! Follows paths inside the container, as its kernel would: across mounts and through symlinks, and never on the host.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::fmt::Display;
use std::rc::Rc;

use mountsnap_archive::EntryKind;

use super::catalog::{Catalog, Inode, Node};
use super::view::View;
use crate::error::{Error, ErrorKind, Result};
use crate::fate::Fate;
use crate::model::{Mount, MountId, path};
use crate::text::{Text, number};

/// The kernel's own bound.
const MOST_SYMLINKS: usize = 40;
const MOST_SUGGESTIONS: usize = 8;

pub struct Paths<'a> {
    pub view: View<'a>,
    /// Each archive is read when a path first leads into it.
    catalogs: RefCell<HashMap<&'a Text, Rc<Catalog>>>,
    /// Each with the mount that it is on, sorted.
    mountpoints: Vec<(MountId, &'a [u8])>,
}

/// A path in the container, and the mount that it is on.
#[derive(Clone)]
pub struct Spot<'a> {
    pub mount: &'a Mount,
    pub path: Text,
    /// Whether the mounts on `mount` are ignored, so that what they hide can be seen.
    pub is_bare: bool,
    /// `None` if the image does not hold it.
    pub saved: Option<Saved<'a>>,
}

#[derive(Clone)]
pub struct Saved<'a> {
    pub archive: &'a Text,
    catalog: Rc<Catalog>,
    node: Node,
}

impl Saved<'_> {
    pub fn inode(&self) -> &Inode {
        self.catalog.inode(self.node)
    }
}

impl Spot<'_> {
    pub fn kind(&self) -> Option<&EntryKind> {
        self.saved.as_ref().map(|saved| &saved.inode().entry.kind)
    }

    pub fn may_be_directory(&self) -> bool {
        self.kind().is_none_or(|kind| *kind == EntryKind::Directory)
    }

    pub fn name(&self) -> &[u8] {
        path::split_last(&self.path).1
    }
}

pub fn cannot_read(path: &[u8], why: impl Display) -> Error {
    Error::new(ErrorKind::Argument, format!("cannot read {:?}", Text::from(path))).cause(why)
}

impl<'a> Paths<'a> {
    pub fn new(view: View<'a>) -> Self {
        let attached = view.tree.all().filter(|mount| view.tree.parent(mount).is_some());
        let mut mountpoints: Vec<_> = attached.map(|mount| (mount.parent, &*mount.mountpoint)).collect();
        mountpoints.sort_unstable();
        Self { view, catalogs: RefCell::default(), mountpoints }
    }

    /// Finds a path, `@ID` or `@ID/path`. A symlink at the end is followed only if `follows_last`.
    pub fn resolve(&self, asked: &[u8], follows_last: bool) -> Result<Spot<'a>> {
        let tree = &self.view.tree;
        // A slash at the end asks for a directory, as `/.` would.
        let names = |path: &[u8]| {
            let slash = path.ends_with(b"/").then(|| Text::from("."));
            slash.into_iter().chain(path::components(path).rev().map(Text::from)).collect::<Vec<_>>()
        };
        let mut pending = names(asked);
        let mut spot = match asked.starts_with(b"@") {
            true => {
                let name = pending.pop().unwrap_or_default();
                let mount = number(&name[1..]).and_then(|id| tree.get(MountId(id))).ok_or_else(|| {
                    cannot_read(asked, format!("there is no mount {name}"))
                        .remedy("list the ids with: mountsnap show -o +ID")
                })?;
                self.spot(mount, mount.mountpoint.clone(), self.view.holding(mount).is_some())?
            }
            false => self.on_top(tree.root(&tree.snapshot.namespaces[0]), "/".into())?,
        };
        let mut symlinks = 0;
        while let Some(name) = pending.pop() {
            if !spot.may_be_directory() {
                return Err(cannot_read(asked, format!("{:?} is not a directory", spot.path)));
            }
            let next = match &*name {
                b"." => continue,
                b".." => self.parent(&spot)?,
                _ => self.child(&spot, &name)?.ok_or_else(|| match spot.saved {
                    Some(_) => cannot_read(asked, format!("{:?} does not exist", path::join(&spot.path, &name))),
                    None => self.missing(asked, &spot),
                })?,
            };
            let Some(EntryKind::Symlink(target)) = next.kind().filter(|_| follows_last || !pending.is_empty()) else {
                spot = next;
                continue;
            };
            symlinks += 1;
            if symlinks > MOST_SYMLINKS {
                return Err(cannot_read(asked, "it leads through too many symlinks"));
            }
            pending.extend(names(&Text::from(&**target)));
            if target.is_absolute() {
                let root = std::iter::successors(Some(spot.mount), |mount| tree.parent(mount)).last();
                spot = self.on_top(root.unwrap_or(spot.mount), "/".into())?;
            }
        }
        Ok(spot)
    }

    fn spot(&self, mount: &'a Mount, path: Text, is_bare: bool) -> Result<Spot<'a>> {
        let Some(holding) = self.view.holding(mount) else { return Ok(Spot { mount, path, is_bare, saved: None }) };
        let known = self.catalogs.borrow().get(holding.archive).cloned();
        let read = || Catalog::of(self.view.image()?, holding.archive, &self.view.opened.limits, None).map(Rc::new);
        let catalog = known.map_or_else(read, Ok)?;
        self.catalogs.borrow_mut().insert(holding.archive, catalog.clone());
        let node =
            catalog.find(&path::join(&holding.member, path::below(&path, &mount.mountpoint).unwrap_or_default()));
        Ok(Spot { mount, path, is_bare, saved: node.map(|node| Saved { archive: holding.archive, catalog, node }) })
    }

    /// What is visible at `path` of `mount`.
    fn on_top(&self, mount: &'a Mount, path: Text) -> Result<Spot<'a>> {
        let top = std::iter::successors(Some(mount), |mount| self.view.tree.child_at(mount, &path)).last();
        self.spot(top.unwrap_or(mount), path, false)
    }

    fn parent(&self, spot: &Spot<'a>) -> Result<Spot<'a>> {
        let mut outward = std::iter::successors(Some(spot.mount), |mount| self.view.tree.parent(mount));
        match (outward.find(|mount| mount.mountpoint != spot.path), path::ancestors(&spot.path).nth(1)) {
            (Some(mount), Some(above)) if spot.is_bare && mount.id == spot.mount.id => {
                self.spot(mount, above.into(), true)
            }
            (Some(mount), Some(above)) => self.on_top(mount, above.into()),
            _ => Ok(spot.clone()),
        }
    }

    /// In a directory that is not saved, only the way to a mountpoint is known.
    pub fn child(&self, spot: &Spot<'a>, name: &[u8]) -> Result<Option<Spot<'a>>> {
        let (mount, is_bare, path) = (spot.mount, spot.is_bare, path::join(&spot.path, name));
        if !is_bare && self.view.tree.child_at(mount, &path).is_some() {
            return self.on_top(mount, path).map(Some);
        }
        let saved = spot
            .saved
            .as_ref()
            .and_then(|saved| Some(Saved { node: saved.catalog.child(saved.node, name)?, ..saved.clone() }));
        let exists = saved.is_some() || !is_bare && self.mountpoints_below(mount, &path).next().is_some();
        Ok(exists.then_some(Spot { mount, path, is_bare, saved }))
    }

    /// The mountpoints on `mount` that lie below `directory`, relative to that.
    pub fn mountpoints_below<'s>(
        &'s self,
        mount: &Mount,
        directory: &[u8],
    ) -> impl Iterator<Item = &'a [u8]> + use<'a, 's> {
        let prefix = if directory == b"/" { b"/".to_vec() } else { [directory, b"/"].concat() };
        let id = mount.id;
        let from = self.mountpoints.partition_point(|&(holder, mountpoint)| (holder, mountpoint) < (id, &prefix[..]));
        self.mountpoints[from..]
            .iter()
            .map_while(move |&(holder, mountpoint)| mountpoint.strip_prefix(&prefix[..]).filter(|_| holder == id))
    }

    /// The names in a directory, as far as they are known.
    pub fn names(&self, spot: &Spot<'a>) -> BTreeSet<Text> {
        let saved = spot.saved.iter().flat_map(|saved| saved.catalog.children(saved.node).keys().cloned());
        let ways = self.mountpoints_below(spot.mount, &spot.path).filter(|_| !spot.is_bare && spot.may_be_directory());
        saved.chain(ways.filter_map(|below| path::components(below).next()).map(Text::from)).collect()
    }

    /// Visits `top` and all below it, parents first and in the order of names.
    pub fn walk<E: From<Error>>(
        &self,
        top: &Spot<'a>,
        mut visit: impl FnMut(&Spot<'a>) -> Result<(), E>,
    ) -> Result<(), E> {
        visit(top)?;
        let mut levels = vec![(top.clone(), self.names(top))];
        while let Some((directory, names)) = levels.last_mut() {
            let Some(name) = names.pop_first() else {
                levels.pop();
                continue;
            };
            if let Some(spot) = self.child(directory, &name)? {
                visit(&spot)?;
                let names = self.names(&spot);
                levels.push((spot, names));
            }
        }
        Ok(())
    }

    /// The mountpoints below a directory whose files are saved.
    pub fn saved_below(&self, spot: &Spot<'a>) -> BTreeSet<&'a Text> {
        let covered = self.view.tree.covered_among(spot.mount, |mount| mount.mountpoint != spot.mount.mountpoint);
        let is_below =
            |mount: &&Mount| path::below(&mount.mountpoint, &spot.path).is_some_and(|below| !below.is_empty());
        let below = self.view.tree.subtree(spot.mount).filter(is_below).filter(|mount| !covered.contains(&mount.id));
        below.filter(|mount| self.view.holding(mount).is_some()).map(|mount| &mount.mountpoint).collect()
    }

    /// What `mount` is, such that its files are not saved.
    pub fn why_missing(&self, mount: &'a Mount) -> String {
        let fstype = &self.view.tree.superblock(mount).fstype;
        match self.view.fate(mount) {
            (Fate::Root, _) => "the root file system".into(),
            (Fate::External | Fate::Volume, Some(key)) => format!("the external {key:?}"),
            (Fate::Device, Some(key)) => format!("the external device {key:?}"),
            (Fate::Plugin, _) => "a mount that a plugin saved".into(),
            (Fate::Content, _) if mount.deleted => "a deleted file that the dump did not record".into(),
            (Fate::Content, _) => format!("a part of a {fstype} that the dump could not reach"),
            _ => format!("a file system of type {fstype}"),
        }
    }

    /// The error for a path that is on a mount whose files are not saved.
    pub fn missing(&self, asked: &[u8], spot: &Spot<'a>) -> Error {
        let (mount, is_live) = (spot.mount, self.view.opened.is_live());
        let lack = if is_live { "whose files mountsnap does not read" } else { "whose files are not in the image" };
        let error = cannot_read(asked, format!("it is on {mount}, {}, {lack}", self.why_missing(mount)));
        let saved: Vec<_> = self.saved_below(spot).iter().map(|path| format!("{path:?}")).collect();
        match self.view.fate(mount).0 {
            _ if !saved.is_empty() => {
                let more = if saved.len() > MOST_SUGGESTIONS { " and more" } else { "" };
                error.remedy(format!(
                    "there are files in {}{more}",
                    saved[..saved.len().min(MOST_SUGGESTIONS)].join(", ")
                ))
            }
            _ if is_live => error.remedy("look in /proc/PID/root"),
            Fate::External => error.remedy("dump --save-volume saves an external directory"),
            _ => error,
        }
    }
}

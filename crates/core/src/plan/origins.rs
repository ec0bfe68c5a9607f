//! Finds for each mount what it is bound from: a path on the host, or a superblock that restore makes.

use std::collections::{HashMap, HashSet};

use super::survey::Supplied;
use super::{Draft, Engine, recipes};
use crate::error::{Error, ErrorKind, Result};
use crate::filesystems::{self, Method};
use crate::model::{Device, Ghost, Mount, MountId, Provenance, Suppliers, Supply, ViewKind, path};
use crate::report::{Code, Finding};
use crate::text::Text;

pub enum Source<'a> {
    Host {
        supplied: Supplied,
        holder: &'a Mount,
    },
    /// The superblock of this mount.
    Made(&'a Mount),
    Plugin,
}

#[derive(Clone)]
pub enum Origin<'a> {
    /// A bind of a path below a source; recursive where the source has locked submounts there.
    Bound { source: usize, below: Text, recursive: bool },
    /// It comes along with its parent, as a copy of this mount of the host.
    Inherited(&'a Mount),
}

#[derive(Default)]
pub struct Origins<'a> {
    pub sources: Vec<Source<'a>>,
    /// A mount that has none is left out, or is the subject of a problem.
    pub of: HashMap<MountId, Origin<'a>>,
    /// The sources that need their submounts.
    pub recursive: HashSet<usize>,
    /// Each saved volume that is to be refilled, and its source.
    pub volumes: Vec<(&'a Mount, Supplied)>,
    /// The mounts that are bound from the host's although nobody supplied that.
    pub unasked: HashSet<MountId>,
    /// The sources that lie under this many other mounts at their path.
    pub beneath: HashMap<usize, usize>,
    by_path: HashMap<(Text, MountId), usize>,
    by_superblock: HashMap<(Device, &'a [u8]), usize>,
    pub used_keys: HashSet<Text>,
    /// For each dumped file system, the first external on it and the host's file system that it now comes from.
    first_external: HashMap<Device, (&'a Mount, Device)>,
    /// The dumped file systems whose externals now come from several.
    pub split: HashSet<Device>,
}

impl<'a> Origins<'a> {
    pub fn host_source(&mut self, supplied: &Supplied, holder: &'a Mount) -> usize {
        *self.by_path.entry((supplied.path.clone(), holder.id)).or_insert_with(|| {
            self.sources.push(Source::Host { supplied: supplied.clone(), holder });
            self.sources.len() - 1
        })
    }

    /// The host's mount that `mount` is a copy or a bind of.
    pub fn holder(&self, mount: &Mount) -> Option<&'a Mount> {
        match self.of.get(&mount.id)? {
            Origin::Inherited(holder) => Some(holder),
            Origin::Bound { source, .. } => match self.sources[*source] {
                Source::Host { holder, .. } => Some(holder),
                _ => None,
            },
        }
    }

    pub fn is_inherited(&self, mount: &Mount) -> bool {
        matches!(self.of.get(&mount.id), Some(Origin::Inherited(_)))
    }

    pub fn is_made(&self, mount: &Mount) -> bool {
        matches!(self.of.get(&mount.id), Some(Origin::Bound { source, .. }) if matches!(self.sources[*source], Source::Made(_)))
    }

    /// The supplied source of `mount`, and the path of its root below that.
    pub fn supplied(&self, mount: &Mount) -> Option<(&Supplied, &Text)> {
        let Origin::Bound { source, below, .. } = self.of.get(&mount.id)? else { return None };
        let Source::Host { supplied, .. } = &self.sources[*source] else { return None };
        Some((supplied, below))
    }
}

impl<'a> Draft<'a> {
    pub(super) fn find_origins(&mut self) {
        let (tree, survey) = (self.tree, self.survey);
        let suppliers = Suppliers::new(tree.snapshot);
        let has_own_source = |mount: &&Mount| matches!(&mount.extra.supply, Some(Supply::Found { key, .. }) if survey.by_key.contains_key(key));
        let found = Suppliers::among(tree.snapshot.mounts.iter().filter(has_own_source));
        let (mut left_out, mut reported) = (HashSet::new(), HashSet::new());
        for mount in self.mounts() {
            if left_out.contains(&mount.parent) && tree.parent(mount).is_some() {
                left_out.insert(mount.id);
                self.warn(mount, Code::MountLeftOut, "is left out with the mount that it is on");
            } else if !self.origins.of.contains_key(&mount.id) {
                match self.origin(mount, &suppliers, &found) {
                    Ok(Some((source, below))) => self.bind_from(mount, source, below),
                    Ok(None) => drop(left_out.insert(mount.id)),
                    // Every bind of one missing source has the same problem.
                    Err(problem) => self.problems.extend(reported.insert(problem.to_string()).then_some(problem)),
                }
            }
        }
        self.account_for_volumes();
        self.note_unused_arguments();
    }

    fn note_unused_arguments(&mut self) {
        let (tree, survey) = (self.tree, self.survey);
        let device_keys: HashSet<_> = tree.snapshot.superblocks.values().flat_map(|one| &one.device_key).collect();
        let unused_mounts = survey.by_key.keys().filter(|key| !self.origins.used_keys.contains(*key));
        let unused_devices = survey.devices.keys().filter(|key| !device_keys.contains(key));
        let mut unused: Vec<_> = unused_mounts.chain(unused_devices).map(|key| format!("the key {key:?}")).collect();
        unused.sort();
        let needs_root = tree.snapshot.mounts.iter().any(|mount| mount.extra.supply == Some(Supply::Root));
        unused.extend((survey.root.is_some() && !needs_root).then(|| "--root".into()));
        self.report
            .notices
            .extend(unused.iter().map(|what| Finding::new(Code::ArgumentUnused, format!("{what} is not needed"))));
    }

    /// The source of `mount` and the path below it, or `None` if it is left out.
    fn origin(
        &mut self,
        mount: &'a Mount,
        suppliers: &Suppliers<'a>,
        found: &Suppliers<'a>,
    ) -> Result<Option<(usize, Text)>> {
        if let Some(source) = self.source_for_key(mount, &mount.id_key())? {
            return Ok(Some((source, Text::default())));
        }
        let is_terminal = filesystems::is_terminal(self.tree, mount);
        let (supplier, below) = match suppliers.of(mount) {
            Provenance::Supplied(Supply::Found { key, .. }) if !self.survey.by_key.contains_key(key) => {
                found.nearest(mount).unwrap_or((mount, b""))
            }
            Provenance::Supplied(_) => (mount, &b""[..]),
            Provenance::BoundFrom(supplier, below) => (supplier, below),
            Provenance::Made if is_terminal => (mount, &b""[..]),
            Provenance::Made => return self.made_origin(mount),
        };
        if !below.is_empty() && !path::is_normal(&path::join(b"/", below)) {
            return Err(climbs_out(mount));
        }
        match self.supplied_source(supplier)? {
            Ok(source) => Ok(Some((source, below.into()))),
            Err(flag) if is_terminal && self.tree.parent(mount).is_some() => {
                self.warn(
                    mount,
                    Code::TerminalLeftOut,
                    format!("was a terminal, and is left out; supply one with {flag}"),
                );
                Ok(None)
            }
            Err(flag) => Err(Error::new(
                ErrorKind::Argument,
                format!("{supplier} is not in the image, and no source was given for it"),
            )
            .remedy(format!("pass {flag}"))),
        }
    }

    /// The source of a mount that is supplied, or the flag that would supply it.
    fn supplied_source(&mut self, mount: &'a Mount) -> Result<Result<usize, String>> {
        let (key, noted) = match &mount.extra.supply {
            Some(Supply::Root) => {
                let Some(root) = &self.survey.root else { return Ok(Err("--root DIR".into())) };
                return self.host_source(root).map(Ok);
            }
            Some(Supply::Plugin) if self.options.plugins.is_empty() => {
                return Ok(Err("-L DIR, with the plugin that saved it".into()));
            }
            Some(Supply::Plugin) => {
                self.origins.sources.push(Source::Plugin);
                return Ok(Ok(self.origins.sources.len() - 1));
            }
            Some(Supply::Declared { key }) => (key, None),
            Some(Supply::Found { key, host_path }) => (key, host_path.as_ref()),
            None => (&mount.mountpoint, None),
        };
        if let Some(source) = self.source_for_key(mount, key)? {
            return Ok(Ok(source));
        }
        let flag = format!("--external 'mnt[{key}]:PATH'");
        let Some(path) = noted else { return Ok(Err(flag)) };
        let Some(supplied) = self.survey.noted.get(path) else {
            return Ok(Err(format!("{flag}, or --external 'mnt[]' to trust the image's {path:?}")));
        };
        let source = self.host_source(supplied).and_then(|top| self.source_beneath(mount, top));
        let source = source.map_err(|error| error.remedy(format!("pass {flag} for {mount}")))?;
        self.report.notices.push(Finding::about(
            mount,
            Code::PathTrusted,
            format!("is bound from {path:?}, as the image says"),
        ));
        self.note_external(mount, source);
        Ok(Ok(source))
    }

    fn source_for_key(&mut self, mount: &'a Mount, key: &Text) -> Result<Option<usize>> {
        let Some(supplied) = self.survey.by_key.get(key) else { return Ok(None) };
        let is_first_use = self.origins.used_keys.insert(key.clone());
        let source = self.host_source(supplied)?;
        let is_listed = || self.origins.volumes.iter().any(|(volume, _)| volume.id == mount.id);
        if let (Some(_), Ok(supplied)) = (&mount.extra.volume, supplied)
            && (is_first_use || !is_listed())
        {
            self.origins.volumes.push((mount, supplied.clone()));
        }
        self.note_external(mount, source);
        Ok(Some(source))
    }

    fn host_source(&mut self, supplied: &Result<Supplied>) -> Result<usize> {
        let supplied = supplied.as_ref().map_err(Error::clone)?;
        let holder = self.host.get(supplied.holder).ok_or_else(|| {
            Error::new(ErrorKind::Argument, format!("cannot bind {:?}", supplied.path))
                .cause("it is on a mount of another namespace")
        })?;
        Ok(self.origins.host_source(supplied, holder))
    }

    /// The source for an external that other mounts of the host covered, given the top of that stack.
    fn source_beneath(&mut self, mount: &Mount, top: usize) -> Result<usize> {
        let (Source::Host { supplied, holder }, depth @ 1..) = (&self.origins.sources[top], mount.extra.beneath) else {
            return Ok(top);
        };
        let stack = std::iter::successors(Some(*holder), |upper| self.host.parent(upper));
        let covered = stack.take_while(|layer| layer.mountpoint == supplied.path).nth(depth);
        let Some(holder) = covered.filter(|_| self.engine == Engine::V2 && !self.host_is_locked) else {
            let why =
                format!("it lay under another mount at the host's {:?}, and cannot be found there", supplied.path);
            return Err(recipes::cannot_make(mount, why));
        };
        let source = self.origins.host_source(&Supplied { holder: holder.id, ..supplied.clone() }, holder);
        self.origins.beneath.insert(source, depth);
        Ok(source)
    }

    fn note_external(&mut self, mount: &'a Mount, source: usize) {
        let Source::Host { holder, .. } = self.origins.sources[source] else { return };
        let (first, device) = *self.origins.first_external.entry(mount.device).or_insert((mount, holder.device));
        if device != holder.device && self.origins.split.insert(mount.device) {
            let message = format!(
                "came from the same file system as {first}, and now comes from another; they share no files and no mount events"
            );
            self.warn(mount, Code::SourcesSplit, message);
        }
    }

    fn made_origin(&mut self, mount: &'a Mount) -> Result<Option<(usize, Text)>> {
        let superblock = self.tree.superblock(mount);
        let below = match mount.extra.ghost {
            Some(ghost) => Ghost::temporary_name(ghost),
            None if mount.deleted && self.tree.parent(mount).is_some() => {
                self.warn(mount, Code::MountLeftOut, "is left out, since its deleted source was not saved");
                return Ok(None);
            }
            None => mount.root.get(1..).unwrap_or_default().into(),
        };
        if !path::is_normal(&mount.root)
            || mount.extra.ghost.is_some_and(|ghost| !path::is_normal(&superblock.ghosts[ghost].path))
        {
            return Err(climbs_out(mount));
        }
        if let Some(of_host) = self.hosts_own_view(mount) {
            self.origins.unasked.insert(mount.id);
            return Ok(Some(of_host));
        }
        // Mounting these again gives the same superblock, under whatever name is asked for.
        let is_one_of_a_kind = filesystems::lookup(&superblock.fstype).is_some_and(|row| row.is_found_again());
        let key = (mount.device, if is_one_of_a_kind { &*mount.source } else { b"" });
        let source = *self.origins.by_superblock.entry(key).or_insert_with(|| {
            self.origins.sources.push(Source::Made(mount));
            self.origins.sources.len() - 1
        });
        Ok(Some((source, below)))
    }

    /// The host's sysfs or cgroup mount, where a fresh one would be refused, lose its ties or show another network.
    fn hosts_own_view(&mut self, mount: &'a Mount) -> Option<(usize, Text)> {
        let (snapshot, superblock) = (self.tree.snapshot, self.tree.superblock(mount));
        let row = filesystems::lookup(&superblock.fstype)
            .filter(|row| row.method == Method::Singleton && superblock.on_host)?;
        let is_tied = mount.master.is_some() || mount.shared.is_some_and(|group| snapshot.host_groups.contains(&group));
        let is_needed = match row.shows.filter(|kind| self.has_own(*kind)) {
            None => is_tied || self.is_confined(),
            // It showed the host's network although the tree had its own. CRIU does not record that.
            Some(kind) => kind == ViewKind::Net && !snapshot.written_by_criu && !self.survey.joined.contains(&kind),
        };
        if !is_needed {
            return None;
        }
        let is_visible = |holder: &&Mount| self.host.resolve(&holder.mountpoint).id == holder.id;
        let mut same = self
            .host
            .all()
            .filter(|holder| recipes::is_same_hierarchy(superblock, self.host.superblock(holder)))
            .filter(is_visible);
        let (holder, below) = same.find_map(|holder| Some((holder, path::below(&mount.root, &holder.root)?)))?;
        let supplied = Supplied { path: holder.mountpoint.clone(), is_directory: true, holder: holder.id };
        Some((self.origins.host_source(&supplied, holder), below.into()))
    }

    fn bind_from(&mut self, mount: &'a Mount, source: usize, below: Text) {
        let mut recursive = false;
        if let Source::Host { supplied, holder } = &self.origins.sources[source]
            && self.host_is_locked
            && (self.copies_host || !self.survey.unlocked.contains(&holder.id))
        {
            let (holder, top, whole) = (*holder, path::join(&supplied.path, &below), supplied.path.clone());
            let has_submounts = |top: &[u8]| {
                self.host.children(holder).iter().any(|child| path::below(&child.mountpoint, top).is_some())
            };
            recursive = has_submounts(&top);
            self.origins.recursive.extend(has_submounts(&whole).then_some(source));
            self.inherit(mount, holder, top);
        }
        self.origins.of.insert(mount.id, Origin::Bound { source, below, recursive });
    }

    /// Locked submounts cannot be left behind, so they stand for the mounts that the image has in their places.
    fn inherit(&mut self, top: &'a Mount, holder: &'a Mount, host_path: Text) {
        let mut pending = vec![(top, holder, host_path)];
        while let Some((mount, holder, host_path)) = pending.pop() {
            for &submount in self.host.children(holder) {
                let Some(place) = path::below(&submount.mountpoint, &host_path) else { continue };
                let is_its_copy = |child: &&Mount| {
                    let superblock = self.tree.superblock(child);
                    let is_the_trees_own = child.extra.supply.is_none() && !superblock.on_host;
                    !is_the_trees_own
                        && (child.extra.locked || superblock.fstype == self.host.superblock(submount).fstype)
                };
                match self.tree.child_at(mount, &path::join(&mount.mountpoint, place)).filter(is_its_copy) {
                    Some(child) => {
                        self.origins.of.insert(child.id, Origin::Inherited(submount));
                        pending.push((child, submount, submount.mountpoint.clone()));
                    }
                    None => {
                        self.warn(
                            mount,
                            Code::ExtraMounts,
                            format!("brings along the host's locked mount {:?}", submount.mountpoint),
                        );
                        self.excused.extend(self.tree.subtree(mount).map(|below| below.id));
                    }
                }
            }
        }
    }
}

fn climbs_out(mount: &Mount) -> Error {
    Error::new(ErrorKind::Image, format!("cannot restore {mount}"))
        .cause(format!("its root {:?} is not a plain absolute path", mount.root))
}

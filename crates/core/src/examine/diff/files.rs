//! Compares the files of mounts that are in one place. A file that several mounts show is compared once.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsString;
use std::hash::RandomState;

use mountsnap_archive::{Entry, EntryKind};

use super::{Aspect, Both, Change, Diff, Subject, only_on};
use crate::error::Result;
use crate::examine::catalog::{Catalog, Inode, Node};
use crate::examine::metadata::{FileKind, Time, flag_names};
use crate::examine::view::View;
use crate::examine::{Note, NoteCode};
use crate::fate::Fate;
use crate::model::compare::Pairing;
use crate::model::{Mount, path};
use crate::text::Text;

pub fn report<'a>(views: &Both<View<'a>>, pairs: &[(&'a Mount, &'a Mount)], diff: &mut Diff) -> Result<()> {
    let mut by_archives = BTreeMap::<_, Vec<_>>::new();
    for &(old, new) in pairs {
        match [views[0].holding(old), views[1].holding(new)] {
            [Some(before), Some(after)] => by_archives
                .entry([before.archive, after.archive])
                .or_default()
                .push(([old, new], [before.member, after.member])),
            _ if views[0].fate(old).0 == Fate::Fresh && views[1].fate(new).0 == Fate::Fresh => {}
            held => diff.notes.push(not_compared(old, held.map(|holding| holding.is_some()))),
        }
    }
    let key = RandomState::new();
    for (archives, mut mounts) in by_archives {
        let sides = [Side::read(&views[0], archives[0], &key)?, Side::read(&views[1], archives[1], &key)?];
        // A file is named by a path that leads to it, if there is one.
        mounts.sort_by_cached_key(|([old, _], [member, _])| {
            (!views[0].is_visible(old, &old.mountpoint), member.len(), old.mountpoint.clone())
        });
        let mut walk = Walk { sides: &sides, seen: HashSet::new(), inodes: Pairing::default(), diff };
        for (mounts, members) in mounts {
            walk.compare_below(mounts, [0, 1].map(|side| sides[side].catalog.find(&members[side])));
        }
    }
    Ok(())
}

fn not_compared(mount: &Mount, held: Both<bool>) -> Note {
    let who = match held {
        [true, _] => "only the first source holds",
        [_, true] => "only the second source holds",
        _ => "neither source holds",
    };
    Note::new(NoteCode::ContentMissing, Some(&mount.mountpoint), format!("files not compared, because {who} them"))
}

/// One archive, and what its writer is known to record.
struct Side<'v, 'a> {
    view: &'v View<'a>,
    catalog: Catalog,
    is_ours: bool,
    has_nanoseconds: bool,
    has_flags: bool,
    has_holes: bool,
    xattr_names: HashSet<OsString>,
}

impl<'v, 'a> Side<'v, 'a> {
    fn read(view: &'v View<'a>, archive: &Text, key: &RandomState) -> Result<Self> {
        let catalog = Catalog::of(view.image()?, archive, &view.opened.limits, Some(key))?;
        let entries = || catalog.inodes.iter().map(|inode| &inode.entry);
        let is_ours = !view.is_by_criu() || view.image()?.member(archive)?.input().is_native();
        // Only an example shows what another tar keeps.
        let has = |example: fn(&Entry) -> bool| is_ours || entries().any(example);
        Ok(Self {
            view,
            is_ours,
            has_nanoseconds: has(|entry| entry.mtime.1 != 0),
            has_flags: has(|entry| entry.flags != 0),
            has_holes: has(|entry| entry.sparse),
            xattr_names: entries().flat_map(|entry| entry.xattrs.keys().cloned()).collect(),
            catalog,
        })
    }

    fn records_xattr(&self, name: &OsString) -> bool {
        let usual = ["user.", "system.posix_acl_", "security.capability"];
        let is_usual = usual.iter().any(|prefix| name.as_encoded_bytes().starts_with(prefix.as_bytes()));
        self.view.opened.is_live() || is_usual && self.is_ours || self.xattr_names.contains(name)
    }
}

struct Walk<'w, 'v, 'a> {
    sides: &'w Both<Side<'v, 'a>>,
    seen: HashSet<Both<Option<Node>>>,
    inodes: Pairing<usize>,
    diff: &'w mut Diff,
}

impl Walk<'_, '_, '_> {
    fn compare_below(&mut self, mounts: Both<&Mount>, tops: Both<Option<Node>>) {
        let (sides, target) = (self.sides, &mounts[0].mountpoint);
        if tops.contains(&None) {
            return self.diff.notes.push(not_compared(mounts[0], tops.map(|top| top.is_some())));
        }
        let mut pending = vec![(target.clone(), tops)];
        while let Some((path, nodes)) = pending.pop() {
            if !self.seen.insert(nodes) {
                continue;
            }
            let (side, found) = match [0, 1].map(|side| nodes[side].map(|node| sides[side].catalog.inode(node))) {
                [Some(old), Some(new)] => (0, self.compare(mounts, [old, new])),
                [Some(old), None] => (0, self.alone(0, old)),
                [None, new] => (1, new.map_or(Vec::new(), |new| self.alone(1, new))),
            };
            let change =
                |(aspect, values)| Change::new(Subject::File, sides[side].view, mounts[side], &path, aspect, values);
            self.diff.changes.extend(found.into_iter().map(change));
            let children = [0, 1].map(|side| nodes[side].map(|node| sides[side].catalog.children(node)));
            let names: BTreeSet<_> = children.iter().flatten().flat_map(|children| children.keys()).collect();
            for name in names.into_iter().rev() {
                pending.push((path::join(&path, name), children.map(|children| children?.get(name).copied())));
            }
        }
    }

    fn alone(&self, side: usize, inode: &Inode) -> Vec<(Aspect, Both<Text>)> {
        let is_unrecorded = inode.entry.kind == EntryKind::Socket && self.sides[1 - side].view.is_by_criu();
        Vec::from_iter((!is_unrecorded).then(|| only_on(side, kind(&inode.entry).into())))
    }

    fn compare(&mut self, mounts: Both<&Mount>, inodes: Both<&Inode>) -> Vec<(Aspect, Both<Text>)> {
        self.diff.files += 1;
        let (sides, [old, new], mut found) = (self.sides, inodes, Vec::new());
        let entries = inodes.map(|inode| &inode.entry);
        if kind(&old.entry) != kind(&new.entry) {
            return vec![(Aspect::Type, entries.map(|entry| kind(entry).into()))];
        }
        if old.is_implied || new.is_implied {
            return found;
        }
        let both = |has: fn(&Side) -> bool| sides.iter().all(has);
        let mut check = |aspect, same: bool, describe: &dyn Fn(usize) -> Text| {
            found.extend((!same).then(|| (aspect, [0, 1].map(describe))));
        };
        let same_size = old.entry.size == new.entry.size;
        let same_bytes = same_size && old.digest.bytes == new.digest.bytes;
        let other = |side: usize, alike: bool| if side == 1 && alike { " other" } else { "" };
        check(Aspect::Bytes, same_bytes, &|side| {
            format!("{}{} bytes", entries[side].size, other(side, same_size)).into()
        });
        let same_holes = !same_bytes || !both(|side| side.has_holes) || old.digest.layout == new.digest.layout;
        check(Aspect::Holes, same_holes, &|side| {
            let alike = old.digest.blocks == new.digest.blocks;
            format!("{}{} bytes", inodes[side].digest.hole_bytes(entries[side].size), other(side, alike)).into()
        });
        check(Aspect::Target, old.entry.kind == new.entry.kind, &|side| target(entries[side]));
        check(Aspect::Mode, old.entry.mode == new.entry.mode, &|side| format!("{:04o}", entries[side].mode).into());
        let owners = [0, 1].map(|side| sides[side].view.owner(mounts[side], entries[side]));
        check(Aspect::Owner, owners[0] == owners[1], &|side| format!("{}:{}", owners[side].0, owners[side].1).into());
        let is_precise = both(|side| side.has_nanoseconds);
        let times = entries.map(|entry| (entry.mtime.0, if is_precise { entry.mtime.1 } else { 0 }));
        check(Aspect::Mtime, times[0] == times[1], &|side| Time::new(times[side]).to_string().into());
        let same_links =
            old.names == new.names && (old.names == 1 || self.inodes.agree(Some(old.number), Some(new.number)));
        check(Aspect::Links, same_links, &|side| match old.names == new.names {
            true => format!("{} with{} names", old.names, if side == 0 { " some" } else { " other" }).into(),
            false => inodes[side].names.to_string().into(),
        });
        let names: BTreeSet<_> = entries.iter().flat_map(|entry| entry.xattrs.keys()).collect();
        for name in names.into_iter().filter(|name| sides.iter().all(|side| side.records_xattr(name))) {
            let values = entries.map(|entry| entry.xattrs.get(name));
            check(Aspect::Xattrs, values[0] == values[1], &|side| match values[side] {
                Some(value) => [name.as_encoded_bytes(), b"=", value].concat().into(),
                None => "none".into(),
            });
        }
        let same_flags = !both(|side| side.has_flags) || old.entry.flags == new.entry.flags;
        check(Aspect::Flags, same_flags, &|side| flags(entries[side]));
        found
    }
}

fn kind(entry: &Entry) -> &'static str {
    FileKind::of(&entry.kind).name()
}

fn target(entry: &Entry) -> Text {
    match &entry.kind {
        EntryKind::Symlink(target) => Text::from(&**target),
        EntryKind::CharDevice(major, minor) | EntryKind::BlockDevice(major, minor) => format!("{major}:{minor}").into(),
        _ => Text::default(),
    }
}

fn flags(entry: &Entry) -> Text {
    let names = flag_names(entry);
    if names.is_empty() { "none".into() } else { names.join(",").into() }
}

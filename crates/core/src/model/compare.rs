//! The differences between two mount trees. Ids are not compared, only what they connect.

use std::collections::HashMap;
use std::hash::Hash;

use super::{Idmapping, Mount, Tree, options};
use crate::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aspect {
    /// The mount is in one tree only.
    Presence,
    Fstype,
    Source,
    Root,
    Flags,
    Options,
    /// Which other mounts show the same superblock.
    Superblock,
    Propagation,
    Idmap,
    Locks,
}

#[derive(Debug)]
pub struct Change<'a> {
    pub aspect: Aspect,
    pub before: Option<&'a Mount>,
    pub after: Option<&'a Mount>,
    pub was: Text,
    pub now: Text,
}

#[derive(Default)]
pub struct Comparison<'a> {
    /// The mounts that are in the same place in both trees.
    pub pairs: Vec<(&'a Mount, &'a Mount)>,
    pub changes: Vec<Change<'a>>,
}

/// Compares the subtrees below each pair of `roots`.
pub fn compare<'a>(before: &Tree<'a>, after: &Tree<'a>, roots: &[(&'a Mount, &'a Mount)]) -> Comparison<'a> {
    let mut found = Comparison::default();
    let mut pending: Vec<_> = roots.iter().rev().copied().collect();
    while let Some((old, new)) = pending.pop() {
        found.pairs.push((old, new));
        for &child in before.children(old) {
            match after.child_at(new, &child.mountpoint) {
                Some(same) => pending.push((child, same)),
                None => found.changes.extend(before.subtree(child).map(|gone| presence(Some(gone), None))),
            }
        }
        for &child in after.children(new).iter().filter(|child| before.child_at(old, &child.mountpoint).is_none()) {
            found.changes.extend(after.subtree(child).map(|added| presence(None, Some(added))));
        }
    }
    let (mut devices, mut groups) = (Pairing::default(), Pairing::default());
    for &(old, new) in &found.pairs {
        let (old_super, new_super) = (before.superblock(old), after.superblock(new));
        let mut note = |aspect, same: bool, describe: &dyn Fn(&Tree, &Mount) -> Text| {
            if !same {
                let (was, now) = (describe(before, old), describe(after, new));
                found.changes.push(Change { aspect, before: Some(old), after: Some(new), was, now });
            }
        };
        note(Aspect::Fstype, old_super.fstype == new_super.fstype, &|tree, mount| {
            tree.superblock(mount).fstype.clone()
        });
        note(Aspect::Source, old.source == new.source, &|_, mount| mount.source.clone());
        note(Aspect::Root, (&old.root, old.deleted) == (&new.root, new.deleted), &|_, mount| root(mount));
        note(Aspect::Flags, old.flags == new.flags, &|_, mount| mount.flags.to_string().into());
        let same_options = (old_super.flags, &old_super.options) == (new_super.flags, &new_super.options);
        note(Aspect::Options, same_options, &super_options);
        note(Aspect::Superblock, devices.agree(Some(old.device), Some(new.device)), &|_, mount| {
            let (major, minor) = mount.device.major_minor();
            format!("{major}:{minor}").into()
        });
        let same_groups = groups.agree(old.shared, new.shared) & groups.agree(old.master, new.master);
        note(Aspect::Propagation, same_groups && old.unbindable == new.unbindable, &|_, mount| {
            propagation(mount).into()
        });
        let same_idmap = match (&old.extra.idmap, &new.extra.idmap) {
            (Some(Idmapping::Known(old)), Some(Idmapping::Known(new))) => old.is_like(new),
            (old, new) => old == new,
        };
        note(Aspect::Idmap, same_idmap, &|_, mount| match &mount.extra.idmap {
            None => "none".into(),
            Some(Idmapping::Unknown) => "unknown".into(),
            Some(Idmapping::Known(maps)) => maps.to_string().into(),
        });
        note(Aspect::Locks, locks(old) == locks(new), &|_, mount| locks(mount).into());
    }
    found
}

fn presence<'a>(before: Option<&'a Mount>, after: Option<&'a Mount>) -> Change<'a> {
    let word = |mount: Option<&Mount>| Text::from(if mount.is_some() { "mounted" } else { "absent" });
    Change { aspect: Aspect::Presence, before, after, was: word(before), now: word(after) }
}

/// As mountinfo shows it.
pub fn root(mount: &Mount) -> Text {
    [&*mount.root, if mount.deleted { b"//deleted" } else { b"" }].concat().into()
}

/// As mountinfo shows them.
pub fn super_options(tree: &Tree, mount: &Mount) -> Text {
    let superblock = tree.superblock(mount);
    options::join(&[&[superblock.flags.to_string().into()], &superblock.options[..]].concat())
}

/// As mountinfo shows it, or `private`.
pub fn propagation(mount: &Mount) -> String {
    let shared = mount.shared.map(|group| format!("shared:{group}"));
    let master = mount.master.map(|group| format!("master:{group}"));
    let tags: Vec<_> = [shared, master, mount.unbindable.then(|| "unbindable".into())].into_iter().flatten().collect();
    if tags.is_empty() { "private".into() } else { tags.join(" ") }
}

/// What is locked: the mount itself, and which of its flags.
pub fn locked(mount: &Mount) -> Vec<&'static str> {
    let flags = mount.extra.locked_flags.into_iter().flat_map(|flags| flags.words().chain(["atime"]));
    mount.extra.locked.then_some("mount").into_iter().chain(flags).collect()
}

fn locks(mount: &Mount) -> String {
    let locks = locked(mount);
    if locks.is_empty() { "none".into() } else { locks.join(",") }
}

/// A one-to-one relation between the ids of two trees, learnt as they are met.
pub struct Pairing<T> {
    forward: HashMap<T, T>,
    backward: HashMap<T, T>,
}

impl<T> Default for Pairing<T> {
    fn default() -> Self {
        Self { forward: HashMap::new(), backward: HashMap::new() }
    }
}

impl<T: Copy + Eq + Hash> Pairing<T> {
    pub fn agree(&mut self, old: Option<T>, new: Option<T>) -> bool {
        let (Some(old), Some(new)) = (old, new) else { return old == new };
        if !self.forward.contains_key(&old) && !self.backward.contains_key(&new) {
            self.forward.insert(old, new);
            self.backward.insert(new, old);
        }
        self.forward.get(&old) == Some(&new)
    }
}

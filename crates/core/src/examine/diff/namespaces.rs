//! Which namespace of one source is which of the other. Their ids say nothing about that.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use super::{Aspect, Both, Change, Diff, Subject, only_on};
use crate::examine::view::View;
use crate::fate::Fate;
use crate::model::{Namespace, UserNamespace};
use crate::text::Text;

/// Pairs the root namespaces, then those that look the same in their order, and then the rest by likeness.
pub fn pair(views: &Both<View>) -> Vec<Both<usize>> {
    let key = RandomState::new();
    let [old, new] = views.each_ref().map(|view| {
        view.tree.snapshot.namespaces.iter().map(|namespace| traits(view, namespace, &key)).collect::<Vec<_>>()
    });
    let mut alike = HashMap::<_, VecDeque<_>>::new();
    for (index, traits) in new.iter().enumerate().skip(1) {
        alike.entry(traits).or_default().push_back(index);
    }
    let (mut pairs, mut unpaired) = (vec![[0, 0]], Vec::new());
    for (index, traits) in old.iter().enumerate().skip(1) {
        match alike.get_mut(traits).and_then(VecDeque::pop_front) {
            Some(other) => pairs.push([index, other]),
            None => unpaired.push(index),
        }
    }
    let mut free: BTreeSet<_> = alike.into_values().flatten().collect();
    let likeness = |index: usize, other: usize| {
        let shared = old[index].intersection(&new[other]).count();
        shared * 1000 / (old[index].len() + new[other].len() - shared)
    };
    // Those with the closest match choose first, so that one which is gone cannot take another's partner.
    unpaired.sort_by_cached_key(|&index| Reverse(free.iter().map(|&other| likeness(index, other)).max()));
    for index in unpaired {
        let Some(other) = free.iter().copied().min_by_key(|&other| Reverse(likeness(index, other))) else { break };
        free.remove(&other);
        pairs.push([index, other]);
    }
    pairs
}

/// Hashes of what a restore keeps about the namespace and each of its mounts.
fn traits<'a>(view: &View<'a>, namespace: &Namespace, key: &RandomState) -> BTreeSet<u64> {
    let of_mounts = view.tree.subtree(view.tree.root(namespace)).flat_map(|mount| {
        let is_own = view.fate(mount).0 == Fate::Content;
        let shown = is_own.then_some((&mount.source, &mount.root));
        let state = (mount.flags.bits(), mount.shared.is_some(), mount.master.is_some());
        [key.hash_one((&mount.mountpoint, shown)), key.hash_one((&mount.mountpoint, state))]
    });
    of_mounts.chain([key.hash_one(id_maps(view, namespace))]).collect()
}

/// The maps of the user namespaces that its tasks ran in, innermost first.
fn id_maps(view: &View, namespace: &Namespace) -> Text {
    let describe = |user: &UserNamespace| {
        let is_below_owner = view.tree.snapshot.lineage(namespace.owner).all(|owner| owner.id != user.id);
        format!("{}{}", user.maps, if is_below_owner { " (for its tasks)" } else { "" })
    };
    let maps: Vec<_> = view.tree.snapshot.lineage(namespace.task_user.or(namespace.owner)).map(describe).collect();
    if maps.is_empty() { "the host's".into() } else { maps.join(" within ").into() }
}

pub fn report(views: &Both<View>, pairs: &[Both<usize>], diff: &mut Diff) {
    let namespace = |side: usize, index: usize| &views[side].tree.snapshot.namespaces[index];
    let mut add = |side: usize, index: usize, (aspect, values)| {
        let root = views[side].tree.root(namespace(side, index));
        diff.changes.push(Change::new(Subject::Namespace, &views[side], root, &root.mountpoint, aspect, values));
    };
    for pair in pairs {
        let maps = [0, 1].map(|side| id_maps(&views[side], namespace(side, pair[side])));
        if maps[0] != maps[1] {
            add(0, pair[0], (Aspect::Idmap, maps));
        }
    }
    for (side, view) in views.iter().enumerate() {
        let paired: HashSet<_> = pairs.iter().map(|pair| pair[side]).collect();
        for index in (0..view.tree.snapshot.namespaces.len()).filter(|index| !paired.contains(index)) {
            let mounts = view.tree.subtree(view.tree.root(namespace(side, index))).count();
            add(side, index, only_on(side, format!("{mounts} mount{}", if mounts == 1 { "" } else { "s" }).into()));
        }
    }
}

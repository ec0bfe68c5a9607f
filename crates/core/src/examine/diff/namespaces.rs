//! Which namespace of one source is which of the other. Their ids say nothing about that.

use std::cmp::Reverse;
use std::collections::{BTreeSet, HashMap, HashSet, VecDeque};
use std::hash::{BuildHasher, RandomState};

use super::{Aspect, Both, Change, Diff, Subject, only_on};
use crate::error::Result;
use crate::examine::catalog::{Catalog, Inode};
use crate::examine::view::View;
use crate::fate::Fate;
use crate::model::{Namespace, UserNamespace};
use crate::text::Text;

/// Hashes of what a restore keeps about a namespace.
type Traits = BTreeSet<u64>;

/// Pairs the root namespaces, then those that look the same, and then the rest by likeness.
pub fn pair(views: &Both<View>) -> Result<Vec<Both<usize>>> {
    let key = RandomState::new();
    let mut traits = views.each_ref().map(|view| traits_of_mounts(view, &key));
    let has_twins = traits.iter().any(|all| all[1..].iter().collect::<HashSet<_>>().len() < all.len() - 1);
    if has_twins && views.iter().all(|view| view.opened.image().is_some()) {
        views.iter().zip(&mut traits).try_for_each(|(view, traits)| add_traits_of_files(view, traits, &key))?;
    }
    Ok(pair_by(&traits[0], &traits[1]))
}

fn pair_by(old: &[Traits], new: &[Traits]) -> Vec<Both<usize>> {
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

fn traits_of_mounts(view: &View, key: &RandomState) -> Vec<Traits> {
    let (tree, mut devices, mut groups) = (&view.tree, HashMap::<_, u64>::new(), HashMap::<_, u64>::new());
    // A file system or a peer group is known by where its mounts are.
    for mount in tree.all() {
        let place = key.hash_one((&mount.mountpoint, mount.namespace == tree.snapshot.namespaces[0].id));
        let sums = [
            Some(devices.entry(mount.device).or_default()),
            mount.shared.map(|group| groups.entry(group).or_default()),
        ];
        sums.into_iter().flatten().for_each(|sum| *sum = sum.wrapping_add(place));
    }
    let of_namespace = |namespace| {
        let of_mounts = tree.subtree(tree.root(namespace)).flat_map(|mount| {
            let (at, is_own) = (&mount.mountpoint, view.fate(mount).0 == Fate::Content);
            let ties = [mount.shared, mount.master].map(|group| group.map(|group| groups.get(&group)));
            [
                key.hash_one((at, is_own.then_some((&mount.source, &mount.root)))),
                key.hash_one((at, mount.flags.bits(), mount.unbindable)),
                key.hash_one((at, is_own.then(|| (devices[&mount.device], &tree.superblock(mount).options)), ties)),
            ]
        });
        of_mounts.chain([key.hash_one(id_maps(view, namespace))]).collect()
    };
    tree.snapshot.namespaces.iter().map(of_namespace).collect()
}

/// Namespaces with the same mounts can be told apart only by the files that the root namespace does not have.
fn add_traits_of_files(view: &View, traits: &mut [Traits], key: &RandomState) -> Result<()> {
    let (tree, mut known) = (&view.tree, HashMap::new());
    let held_in =
        |namespace| tree.subtree(tree.root(namespace)).filter_map(|mount| Some((mount, view.holding(mount)?.archive)));
    let common: HashSet<_> = held_in(&tree.snapshot.namespaces[0]).map(|(_, archive)| archive).collect();
    for (namespace, traits) in tree.snapshot.namespaces.iter().zip(traits) {
        for (mount, archive) in held_in(namespace).filter(|(_, archive)| !common.contains(archive)) {
            if !known.contains_key(archive) {
                known.insert(archive, sums(&Catalog::of(view.image()?, archive, &view.opened.limits, Some(key))?, key));
            }
            traits.extend(known[archive].map(|sum| key.hash_one((&mount.mountpoint, sum))));
        }
    }
    Ok(())
}

/// Of the bytes and of the metadata of all files, whatever their order and whichever of its names each is stored under.
fn sums(catalog: &Catalog, key: &RandomState) -> [u64; 2] {
    catalog.inodes.iter().fold([0; 2], |[bytes, metadata], Inode { entry, digest, names, .. }| {
        let name = (*names == 1).then_some(&entry.path);
        let described = key.hash_one((name, entry.mode, entry.uid, entry.gid, entry.mtime));
        [bytes.wrapping_add(key.hash_one((name, digest.bytes))), metadata.wrapping_add(described)]
    })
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

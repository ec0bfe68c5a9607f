//! Which differences between mounts count, and how they are put.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::Hash;

use super::{Aspect, Both, Change, Diff, Subject, only_on};
use crate::examine::view::View;
use crate::examine::{Note, NoteCode};
use crate::fate::Fate;
use crate::model::compare::{self, Comparison};
use crate::model::{Device, Idmapping, Mount, MountFlags, PeerGroup, options};
use crate::text::Text;

pub fn report<'a>(views: &Both<View<'a>>, comparison: &Comparison<'a>, diff: &mut Diff) {
    diff.mounts = comparison.pairs.len() as u64;
    let (ties, mut noted) = (views.each_ref().map(Ties::new), HashSet::new());
    let mut add = |side: usize, mount: &Mount, (aspect, values)| {
        diff.changes.push(Change::new(Subject::Mount, &views[side], mount, &mount.mountpoint, aspect, values));
    };
    for change in &comparison.changes {
        let mounts = match (change.before, change.after) {
            (Some(old), Some(new)) => [old, new],
            (old, new) => {
                let side = usize::from(old.is_none());
                old.or(new).into_iter().for_each(|mount| add(side, mount, only_on(side, origin(&views[side], mount))));
                continue;
            }
        };
        let pair = Pair { views, mounts };
        let Some(aspect) = pair.judge(change.aspect) else { continue };
        let path = Some(&mounts[0].mountpoint);
        if aspect == Aspect::Idmap && pair.has_unknown_idmap() {
            let message = "its id map was not compared, because the kernel could not report it";
            diff.notes.push(Note::new(NoteCode::NotRecorded, path, message));
        } else if pair.is_suppliers_choice(aspect) {
            if aspect != Aspect::Superblock && noted.insert(mounts[0].id) {
                let message = "supplied from another source, or one with other options, which is no difference";
                diff.notes.push(Note::new(NoteCode::OtherSource, path, message));
            }
        } else {
            let values = match aspect {
                Aspect::Superblock => [0, 1].map(|side| ties[side].superblock(mounts[side])),
                Aspect::Propagation => [0, 1].map(|side| ties[side].propagation(mounts[side])),
                _ => [change.was.clone(), change.now.clone()],
            };
            add(0, mounts[0], (aspect, values));
        }
    }
    for &(old, new) in comparison.pairs.iter().filter(|_| !views.iter().any(View::is_by_criu)) {
        let [before, after] = [views[0].tree.superblock(old), views[1].tree.superblock(new)];
        if let (Some(before), Some(after)) = (before.top, after.top)
            && before != after
        {
            let top = |(mode, uid, gid): (u32, u32, u32)| format!("mode {mode:04o}, owner {uid}:{gid}").into();
            add(0, old, (Aspect::Options, [top(before), top(after)]));
        }
        if before.settings != after.settings && !before.on_host && !after.on_host {
            let written = |settings: &[(Text, Text)]| settings.iter().map(|(_, text)| text.clone()).collect::<Vec<_>>();
            add(0, old, (Aspect::Options, [before, after].map(|each| options::join(&written(&each.settings)))));
        }
    }
}

/// The type and the source, as findmnt shows them.
fn origin(view: &View, mount: &Mount) -> Text {
    let root = if &*mount.root == b"/" { Vec::new() } else { [b"[", &*compare::root(mount), b"]"].concat() };
    [&*view.tree.superblock(mount).fstype, b" ", &mount.source, &root].concat().trim_ascii_start().into()
}

/// The mounts that are in one place in both sources.
struct Pair<'v, 'a> {
    views: &'v Both<View<'a>>,
    mounts: Both<&'a Mount>,
}

impl<'a> Pair<'_, 'a> {
    fn each<T>(&self, get: impl Fn(&View<'a>, &'a Mount) -> T) -> Both<T> {
        [0, 1].map(|side| get(&self.views[side], self.mounts[side]))
    }

    fn either(&self, holds: impl Fn(&View<'a>, &'a Mount) -> bool) -> bool {
        self.each(holds).contains(&true)
    }

    /// `None` if only the way in which the two were recorded differs.
    fn judge(&self, aspect: compare::Aspect) -> Option<Aspect> {
        let by_criu = self.views.iter().any(View::is_by_criu);
        let (aspect, counts) = match aspect {
            compare::Aspect::Presence => return None,
            compare::Aspect::Fstype => {
                (Aspect::Type, !self.either(|view, mount| view.tree.superblock(mount).fstype.is_empty()))
            }
            // CRIU keeps a host path or a key there.
            compare::Aspect::Source => {
                (Aspect::Source, !self.either(|view, mount| view.is_by_criu() && is_supplied(view.fate(mount).0)))
            }
            compare::Aspect::Root => (Aspect::Root, !self.either(|_, mount| mount.root.starts_with(b"CRIU:"))),
            compare::Aspect::Flags => {
                let [old, new] = self.mounts.map(|mount| mount.flags - MountFlags::NOSYMFOLLOW);
                (Aspect::Flags, !by_criu || old != new)
            }
            compare::Aspect::Options => (Aspect::Options, self.options_differ()),
            compare::Aspect::Superblock => (Aspect::Superblock, true),
            compare::Aspect::Propagation => (Aspect::Propagation, true),
            compare::Aspect::Idmap => (Aspect::Idmap, !by_criu),
            compare::Aspect::Locks => (Aspect::Locks, !by_criu),
        };
        counts.then_some(aspect)
    }

    fn options_differ(&self) -> bool {
        // Only the options of what restore makes are in the container's ids.
        let has_host_ids =
            self.either(|view, mount| is_supplied(view.fate(mount).0) && view.tree.snapshot.tree_user().is_some());
        let counts = |option: &&Text| match options::name(option) {
            b"uid" | b"gid" => !has_host_ids && options::value(option) != Some(b"0"),
            // These show how the kernel was built.
            b"inode32" | b"inode64" | b"seclabel" => false,
            _ => true,
        };
        let [old, new] = self.each(|view, mount| {
            let superblock = view.tree.superblock(mount);
            (superblock.flags, superblock.options.iter().filter(counts).collect::<BTreeSet<_>>())
        });
        old != new
    }

    fn has_unknown_idmap(&self) -> bool {
        let maps = self.mounts.map(|mount| mount.extra.idmap.as_ref());
        maps.iter().all(Option::is_some) && maps.contains(&Some(&Idmapping::Unknown))
    }

    /// Whether `aspect` is up to the host or the operator, and not to the image.
    fn is_suppliers_choice(&self, aspect: Aspect) -> bool {
        let fates = self.each(|view, mount| view.fate(mount).0);
        let is_from_outside = fates.contains(&Fate::Plugin)
            || fates.into_iter().any(is_supplied)
                && fates.iter().all(|&fate| is_supplied(fate) || fate == Fate::Blocked);
        let is_the_hosts = self.each(|view, mount| view.tree.superblock(mount).on_host) == [true; 2];
        match aspect {
            Aspect::Type | Aspect::Root => is_from_outside,
            Aspect::Source | Aspect::Options | Aspect::Superblock => is_from_outside || is_the_hosts,
            _ => false,
        }
    }
}

fn is_supplied(fate: Fate) -> bool {
    matches!(fate, Fate::Root | Fate::External | Fate::Volume | Fate::Device | Fate::Plugin)
}

/// Says what ties a mount to others by naming one of them, since the numbers mean nothing across sources.
struct Ties<'a> {
    devices: HashMap<Device, Vec<&'a Mount>>,
    groups: HashMap<PeerGroup, Vec<&'a Mount>>,
}

impl<'a> Ties<'a> {
    fn new(view: &View<'a>) -> Self {
        fn gather<'a, K: Eq + Hash>(view: &View<'a>, key: fn(&Mount) -> Option<K>) -> HashMap<K, Vec<&'a Mount>> {
            let mut members = HashMap::<_, Vec<_>>::new();
            for (key, mount) in view.tree.all().filter_map(|mount| Some((key(mount)?, mount))) {
                members.entry(key).or_default().push(mount);
            }
            members
        }
        Self { devices: gather(view, |mount| Some(mount.device)), groups: gather(view, |mount| mount.shared) }
    }

    fn superblock(&self, mount: &Mount) -> Text {
        other(self.devices.get(&mount.device), mount).map_or("its own".into(), |other| words("that of ", other))
    }

    fn propagation(&self, mount: &Mount) -> Text {
        let tie = |group: PeerGroup, alone: &str, with: &str| {
            other(self.groups.get(&group), mount).map_or(alone.into(), |other| words(with, other))
        };
        let shared = mount.shared.map(|group| tie(group, "shared", "shared with "));
        let slave = mount.master.map(|group| tie(group, "slave", "slave of "));
        let ties: Vec<_> =
            [shared, slave, mount.unbindable.then(|| "unbindable".into())].into_iter().flatten().collect();
        if ties.is_empty() { "private".into() } else { ties.join(&b", "[..]).into() }
    }
}

fn other<'a>(members: Option<&Vec<&'a Mount>>, mount: &Mount) -> Option<&'a Mount> {
    members?.iter().copied().find(|member| member.id != mount.id)
}

fn words(before: &str, mount: &Mount) -> Text {
    [before.as_bytes(), &mount.mountpoint, format!(" (@{})", mount.id).as_bytes()].concat().into()
}

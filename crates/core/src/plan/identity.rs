//! Which user namespace the tree is restored into, and what its ids become.

use std::collections::HashMap;

use super::Survey;
use crate::error::{Error, ErrorKind, Result};
use crate::filesystems::{self, Method};
use crate::model::{IdMap, IdMaps, IdRange, Mount, Snapshot, Superblock, Supply, UserId, UserNamespace};
use crate::report::{Code, Finding, Report};
use crate::restore::{Allow, RestoreOptions};

#[derive(Clone, Debug)]
pub struct Identity {
    /// The tree's user namespace.
    pub top: Option<UserId>,
    /// The one that restore itself works in, if not the caller's.
    pub base: Option<UserId>,
    /// From the image's ids to those of the restoring process.
    ids: IdMaps,
    /// The same for a superblock that was saved with the host's ids.
    host_ids: IdMaps,
}

impl Identity {
    /// Rewrites the user namespaces of `snapshot` to those that restore will have.
    pub fn settle(
        snapshot: &mut Snapshot,
        options: &RestoreOptions,
        survey: &Survey,
        report: &mut Report,
    ) -> Result<Self> {
        let asked = |ranges: &[IdRange]| (!ranges.is_empty()).then(|| IdMap(ranges.to_vec()));
        let (uids, gids) = match &survey.joined_user {
            Some(_) if !options.map_users.is_empty() || !options.map_groups.is_empty() => {
                return Err(Error::new(ErrorKind::Argument, "a user namespace that is joined has its maps already")
                    .remedy("leave out --map-users and --map-groups"));
            }
            Some(maps) => (Some(maps.uids.clone()), Some(maps.gids.clone())),
            None => (asked(&options.map_users), asked(&options.map_groups)),
        };
        if snapshot.written_by_criu && snapshot.tree_user().is_some() {
            presume_locks(snapshot, report);
        }
        let recorded = snapshot.tree_user().map(|user| (user.id, user.maps.clone()));
        let (top, old) = match (&recorded, uids.clone().or(gids.clone()), survey.unprivileged) {
            (Some(recorded), ..) => recorded.clone(),
            (None, Some(map), _) => adopt(snapshot, IdMaps { uids: map.clone(), gids: map }),
            (None, None, Some((uid, gid))) => {
                let message =
                    "the tree had no user namespace of its own, and gets one because restore is not run as root";
                report.differences.push(Finding::new(Code::NamespaceDiffers, message));
                adopt(
                    snapshot,
                    IdMaps { uids: IdMap(vec![IdRange::new(0, uid, 1)]), gids: IdMap(vec![IdRange::new(0, gid, 1)]) },
                )
            }
            (None, None, None) => {
                refuse_host_root(snapshot, options, None)?;
                return Ok(Self { top: None, base: None, ids: IdMaps::identity(), host_ids: IdMaps::identity() });
            }
        };
        let is_operators = |asked: &Option<IdMap>| asked.is_some() || recorded.is_none();
        let vouched = (top, is_operators(&uids), is_operators(&gids));
        let new = IdMaps { uids: uids.unwrap_or(old.uids.clone()), gids: gids.unwrap_or(old.gids.clone()) };
        snapshot.users.iter_mut().filter(|user| user.id == top).for_each(|user| user.maps = new.clone());
        if survey.unprivileged.is_some() {
            move_below(snapshot, top);
            return Ok(Self { top: Some(top), base: Some(top), ids: new.seen_from_inside(), host_ids: old.inverse() });
        }
        refuse_host_root(snapshot, options, Some(vouched))?;
        let host_ids = IdMaps { uids: shift(&old.uids, &new.uids), gids: shift(&old.gids, &new.gids) };
        Ok(Self { top: Some(top), base: None, ids: new, host_ids })
    }

    /// From the ids in the options and archives of `superblock` to those of the restoring process.
    pub fn ids_for(&self, superblock: &Superblock) -> &IdMaps {
        if superblock.host_ids { &self.host_ids } else { &self.ids }
    }

    pub fn tree_ids(&self) -> &IdMaps {
        &self.ids
    }

    /// `user`, unless restore works in it anyway.
    pub fn foreign(&self, user: Option<UserId>) -> Option<UserId> {
        user.filter(|_| user != self.base)
    }

    /// From the ids inside `user` to those of the restoring process.
    pub fn ids_inside(&self, snapshot: &Snapshot, user: UserId) -> Option<IdMaps> {
        let mut maps =
            snapshot.lineage(Some(user)).take_while(|user| Some(user.id) != self.base).map(|user| &user.maps);
        let innermost = maps.next()?.clone();
        maps.try_fold(innermost, |inner, outer| inner.then(outer))
    }

    /// Whom to make files as on a superblock of `owner`.
    pub fn creator(&self, snapshot: &Snapshot, owner: Option<UserId>) -> Option<(u32, u32)> {
        let maps = self.ids_inside(snapshot, owner?)?;
        Some((maps.uids.outside(maps.uids.first_inside()?)?, maps.gids.outside(maps.gids.first_inside()?)?))
    }
}

/// What CRIU found mounted on an external came along with it from the host, so it was locked, and may be a mask.
fn presume_locks(snapshot: &mut Snapshot, report: &mut Report) {
    let is_external =
        |mount: &&Mount| matches!(mount.extra.supply, Some(Supply::Declared { .. } | Supply::Found { .. }));
    let externals: HashMap<_, _> =
        snapshot.mounts.iter().filter(is_external).map(|mount| (mount.id, mount.mountpoint.clone())).collect();
    for mount in &mut snapshot.mounts {
        let is_inside_external = externals.get(&mount.parent).is_some_and(|top| *top != mount.mountpoint);
        if is_inside_external && matches!(mount.extra.supply, Some(Supply::Found { host_path: Some(_), .. })) {
            mount.extra.locked = true;
        }
    }
    let message = "CRIU does not record which mounts were locked, so only the host's submounts of externals are";
    report.differences.push(Finding::new(Code::LocksUnknown, message));
}

/// Gives a tree that had no user namespace one with these maps.
fn adopt(snapshot: &mut Snapshot, maps: IdMaps) -> (UserId, IdMaps) {
    let id = (0..).map(UserId).find(|id| snapshot.user(*id).is_none()).unwrap_or(UserId(0));
    snapshot.users.insert(0, UserNamespace { id, parent: None, maps: maps.clone(), setgroups: true });
    move_below(snapshot, id);
    (id, maps)
}

/// Gives to `top` all that was the host's and that a user namespace can have.
fn move_below(snapshot: &mut Snapshot, top: UserId) {
    let at = snapshot.users.iter().position(|user| user.id == top).unwrap_or(0);
    snapshot.users[..=at].rotate_right(1);
    for user in &mut snapshot.users[1..] {
        user.parent.get_or_insert(top);
    }
    for namespace in &mut snapshot.namespaces {
        namespace.owner.get_or_insert(top);
        namespace.task_user.get_or_insert(top);
    }
    for superblock in snapshot.superblocks.values_mut() {
        if matches!(filesystems::method(&superblock.fstype), Some(Method::Content | Method::View | Method::Overlay)) {
            superblock.owner.get_or_insert(top);
        }
    }
}

/// `vouched` says of one user namespace whether its uid map and its gid map are the operator's own.
fn refuse_host_root(
    snapshot: &Snapshot,
    options: &RestoreOptions,
    vouched: Option<(UserId, bool, bool)>,
) -> Result<()> {
    let maps_root = |user: &&UserNamespace| {
        let (_, uids, gids) = vouched.filter(|(id, ..)| *id == user.id).unwrap_or((user.id, false, false));
        user.parent.is_none()
            && (!uids && user.maps.uids.inside(0).is_some() || !gids && user.maps.gids.inside(0).is_some())
    };
    Error::all(snapshot.users.iter().filter(maps_root).filter(|_| !options.allow.contains(&Allow::HostRoot)).map(
        |user| {
            Error::new(
                ErrorKind::NotAllowed,
                format!("the image maps an id of user namespace {} to the host's root", user.id),
            )
            .cause(format!("it has {}", user.maps))
            .remedy(
                "give other maps with --map-users and --map-groups, or if you trust the image, pass --allow host-root",
            )
        },
    ))
}

/// Moves the host ids that `old` used to those that `new` uses for the same inside ids, and leaves the others.
fn shift(old: &IdMap, new: &IdMap) -> IdMap {
    if old == new {
        return IdMap::identity();
    }
    let end = |first: u32, range: &IdRange| first.saturating_add(range.count);
    let mut ranges = Vec::new();
    for (from, to) in old.0.iter().flat_map(|from| new.0.iter().map(move |to| (from, to))) {
        let (first, last) = (from.inside.max(to.inside), end(from.inside, from).min(end(to.inside, to)));
        if let (Some(before), Some(after), true) = (old.outside(first), new.outside(first), first < last) {
            ranges.push(IdRange::new(before, after, last - first));
        }
    }
    let mut taken: Vec<_> =
        old.0.iter().map(|range| (range.outside, end(range.outside, range))).chain([(u32::MAX, u32::MAX)]).collect();
    taken.sort_unstable();
    let mut free = 0;
    for (first, last) in taken {
        ranges.extend((free < first).then(|| IdRange::new(free, free, first - free)));
        free = free.max(last);
    }
    IdMap(ranges)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_old_range_shifts() {
        let shifted = shift(&IdMap::parse(b"0 100000 65536").unwrap(), &IdMap::parse(b"0 200000 1000").unwrap());
        let ids = [0, 100_000, 100_999, 101_000, 165_536].map(|id| shifted.outside(id));
        assert_eq!(ids, [Some(0), Some(200_000), Some(200_999), None, Some(165_536)]);
    }
}

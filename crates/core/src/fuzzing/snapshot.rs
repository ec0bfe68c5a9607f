//! Arbitrary snapshots, most of which are consistent.

use std::num::NonZeroU32;

use super::Dice;
use crate::model::{
    Device, Extra, Ghost, Idmapping, Mount, MountFlags, MountId, Namespace, NamespaceId, PeerGroup, Snapshot,
    SuperFlags, Superblock, Supply, UserId, UserNamespace, ViewKind,
};
use crate::text::Text;

const USUAL_TYPES: &[&str] = &["tmpfs", "ext4", "tmpfs", "sysfs", "tmpfs", "proc", "overlay", "cgroup2", "devpts"];
const OTHER_TYPES: &[&str] =
    &["cgroup", "mqueue", "bpf", "binfmt_misc", "devtmpfs", "ramfs", "debugfs", "fuse.x", "tmpfs.x", "new\x1b", ""];

pub fn of_host(dice: &mut Dice) -> Snapshot {
    let mut host = Snapshot::default();
    add_superblocks(&mut host, dice);
    // These come from the kernel, so none holds another.
    host.superblocks.values_mut().for_each(|superblock| superblock.options.retain(|option| !option.contains(&b',')));
    add_namespace(&mut host, dice, |dice, mount, _| {
        mount.root = dice.maybe(4, |dice| dice.path(b"/")).unwrap_or("/".into());
        mount.extra.idmap = dice.maybe(16, |_| Idmapping::Unknown);
    });
    host
}

pub fn of_image(dice: &mut Dice) -> Snapshot {
    let mut snapshot = Snapshot { written_by_criu: dice.one_in(4), ..Snapshot::default() };
    snapshot.own = ViewKind::ALL.into_iter().filter(|_| dice.one_in(2)).collect();
    for id in 0..dice.pick(&[0, 0, 0, 1, 1, 2, 3]) {
        let parent = (id > 0 && !dice.one_in(4)).then(|| UserId(dice.below(id as usize) as u32));
        snapshot.users.push(UserNamespace { id: UserId(id), parent, maps: dice.id_maps(), setgroups: true });
    }
    add_superblocks(&mut snapshot, dice);
    let has_locks = dice.one_in(3);
    for _ in 0..dice.pick(&[1, 1, 1, 2, 3]) {
        add_namespace(&mut snapshot, dice, |dice, mount, superblock| decorate(dice, mount, superblock, has_locks));
    }
    snapshot.host_groups = snapshot.mounts.iter().filter_map(|mount| mount.shared).filter(|_| dice.one_in(5)).collect();
    snapshot
}

fn user(snapshot: &Snapshot, dice: &mut Dice) -> Option<UserId> {
    snapshot.users.get(dice.pick(&[0, 0, 0, 0, 0, 1, 2, 3])).map(|user| user.id)
}

fn add_superblocks(snapshot: &mut Snapshot, dice: &mut Dice) {
    for device in 0..=dice.below(4) as u32 {
        let fstype = dice.maybe(6, |dice| dice.text(OTHER_TYPES)).unwrap_or_else(|| dice.text(USUAL_TYPES));
        let is_tmpfs = &*fstype == b"tmpfs";
        let superblock = Superblock {
            flags: dice.pick(&[SuperFlags::default(), SuperFlags::SYNC, SuperFlags::READ_ONLY]),
            options: superblock_options(dice, &fstype),
            owner: user(snapshot, dice),
            on_host: dice.one_in(4) != matches!(&*fstype, b"sysfs" | b"cgroup" | b"cgroup2" | b"ext4"),
            host_ids: dice.one_in(8),
            device_key: dice.maybe(4, |_| "disk\n".into()),
            archive: (dice.one_in(8) != is_tmpfs).then(|| "archive\x1b".into()),
            ghosts: dice.up_to(1, |dice| Ghost { path: dice.any_path(), link: dice.maybe(4, Dice::any_path) }),
            top: dice.maybe(2, |_| (0o755, 0, 0)),
            settings: dice.up_to(1, |_| ("register".into(), ":a:E::a::/a:".into())),
            fstype,
            ..Superblock::default()
        };
        snapshot.superblocks.insert(Device(device), superblock);
    }
}

fn superblock_options(dice: &mut Dice, fstype: &[u8]) -> Vec<Text> {
    let layer = |dice: &mut Dice| {
        let name = dice.text(&["lowerdir=", "upperdir=", "workdir=", "lowerdir+=", "lowerdir=/b:"]);
        Text::from([&*name, &*dice.maybe(4, Dice::any_path).unwrap_or_else(|| dice.path(b"/"))].concat())
    };
    let mut listed = match fstype {
        b"overlay" => dice.up_to(3, layer),
        b"tmpfs" | b"devpts" | b"bpf" => dice.up_to(1, |dice| dice.text(&["mode=755", "uid=0", "gid=5", "mode=\x1b"])),
        _ => Vec::new(),
    };
    let long = format!("context={}", "x".repeat(300));
    let odd = [&long, "context=\"a,b\"", "cpu", "release_agent=/a", "delegate_cmds=any", "uid=70000", "\x1b=/"];
    listed.extend(dice.maybe(16, |dice| dice.text(&odd)));
    listed.extend(dice.maybe(32, |dice| dice.text(&["mode=1\\,more", "lowerdir=/a\\,b", "lowerdir=/a\\,b,more"])));
    listed
}

/// `decorate` gives each mount what differs between a host and an image.
fn add_namespace(snapshot: &mut Snapshot, dice: &mut Dice, decorate: impl Fn(&mut Dice, &mut Mount, &Superblock)) {
    let (namespace, first) = (NamespaceId(snapshot.namespaces.len() as u32), snapshot.mounts.len());
    for _ in 0..=dice.below(10) {
        let earlier = &snapshot.mounts[first..];
        let (parent, mountpoint) = match earlier {
            [] => (MountId(dice.pick(&[0, 1, 2])), "/".into()),
            _ => {
                let parent = &earlier[dice.below(earlier.len())];
                (parent.id, dice.path(&parent.mountpoint))
            }
        };
        if earlier.iter().skip(1).any(|other| other.parent == parent && other.mountpoint == mountpoint) {
            continue;
        }
        let device = Device(dice.below(snapshot.superblocks.len()) as u32);
        let (shared, master) = groups(snapshot, dice, device);
        let mut mount = Mount {
            id: MountId(snapshot.mounts.len() as u32 + 1),
            parent,
            namespace,
            device,
            root: "/".into(),
            deleted: false,
            mountpoint,
            source: dice.text(&["none", "none", "other\x07", "/dev/sda"]),
            flags: flags(dice),
            shared,
            master,
            unbindable: shared.is_none() && dice.one_in(16),
            extra: Extra::default(),
        };
        decorate(dice, &mut mount, &snapshot.superblocks[&device]);
        snapshot.mounts.push(mount);
    }
    let (root, owner) = (snapshot.mounts[first].id, user(snapshot, dice));
    snapshot.namespaces.push(Namespace { id: namespace, root, owner, task_user: user(snapshot, dice).or(owner) });
}

/// Each file system has four groups, and a master has a higher number than its slaves.
fn groups(snapshot: &Snapshot, dice: &mut Dice, device: Device) -> (Option<PeerGroup>, Option<PeerGroup>) {
    let group = |index: usize| NonZeroU32::new(device.0 * 4 + index as u32 + 1).filter(|_| index < 4).map(PeerGroup);
    let index = dice.maybe(2, |dice| dice.below(3));
    let shared = index.and_then(group);
    let master = match snapshot.mounts.iter().find(|peer| shared.is_some() && peer.shared == shared) {
        Some(peer) => peer.master,
        None => dice.maybe(3, |dice| index.map_or(0, |index| index + 1) + dice.below(2)).and_then(group),
    };
    (shared, master)
}

fn flags(dice: &mut Dice) -> MountFlags {
    let atime = dice.pick(&[MountFlags::RELATIME, MountFlags::RELATIME, MountFlags::NOATIME, MountFlags::default()]);
    atime | (dice.below(16) as u32).into()
}

fn decorate(dice: &mut Dice, mount: &mut Mount, superblock: &Superblock, has_locks: bool) {
    let key = |dice: &mut Dice| dice.text(&["one", "two", "three\x1b", "@1"]);
    let is_supplied = dice.one_in(5) != (&*superblock.fstype == b"ext4");
    mount.root = dice.any_path();
    mount.deleted = dice.one_in(24);
    mount.extra = Extra {
        supply: is_supplied.then(|| match dice.below(8) {
            0..2 => Supply::Root,
            2..4 => Supply::Declared { key: key(dice) },
            4..7 => Supply::Found { key: key(dice), host_path: dice.maybe(2, Dice::any_path) },
            _ => Supply::Plugin,
        }),
        beneath: dice.maybe(6, |dice| dice.pick(&[1, 1, 2, usize::MAX])).unwrap_or(0),
        locked: has_locks && dice.one_in(2),
        locked_flags: (has_locks && dice.one_in(3)).then(|| flags(dice)),
        idmap: dice.maybe(24, |dice| {
            dice.maybe(2, Dice::id_maps).map_or(Idmapping::Unknown, |maps| Idmapping::Known(maps.into()))
        }),
        ghost: (!superblock.ghosts.is_empty() && dice.one_in(12) != mount.deleted).then_some(0),
        volume: dice.maybe(12, |_| "volume".into()),
    };
}

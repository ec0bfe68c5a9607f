//! Reads a directory that CRIU wrote, which has no manifest.

use std::collections::{HashMap, HashSet};

use super::records::{self, DEVICE_KEY, FOUND_KEY};
use super::store::{Reader, Store};
use super::wire::{self, Ids, Inventory, MountRecord, Process, Record};
use super::{bounds, damaged, names};
use crate::error::{Error, ErrorKind, Result};
use crate::filesystems::{self, CRIU_AUTO, Method};
use crate::limits::within;
use crate::model::{
    Device, FoundKeys, Ghost, Mount, Namespace, NamespaceId, Provenance, Snapshot, SuperFlags, Superblock, Suppliers,
    Supply, UserId, UserNamespace, ViewKind, options,
};
use crate::text::{Text, unescape_octal};

const PSTREE: &[u8] = b"pstree.img";

fn read_one<R: Record>(reader: &mut Reader, name: &[u8]) -> Result<R> {
    wire::decode_one(name, &reader.read(name)?, reader.limits)
}

pub(super) fn read(reader: &mut Reader) -> Result<Snapshot> {
    let inventory: Inventory = read_one(reader, names::INVENTORY.as_bytes())?;
    let of_criu = inventory.root_ids.unwrap_or_default();
    let tasks = read_tasks(reader)?;
    let mut snapshot = Snapshot { written_by_criu: true, ..Snapshot::default() };
    let own = |ids: &Ids, field: fn(&Ids) -> Option<u32>| field(ids).filter(|id| Some(*id) != field(&of_criu));
    let kinds: [(_, fn(&Ids) -> _); 4] = [
        (ViewKind::Pid, |ids| ids.pid),
        (ViewKind::Ipc, |ids| ids.ipc),
        (ViewKind::Net, |ids| ids.net),
        (ViewKind::Cgroup, |ids| ids.cgroup),
    ];
    snapshot.own = kinds
        .iter()
        .filter(|(_, field)| tasks.iter().any(|ids| own(ids, *field).is_some()))
        .map(|(kind, _)| *kind)
        .collect();
    let Some(root) = tasks.first().filter(|root| own(root, |ids| ids.mnt).is_some()) else {
        return Err(Error::new(ErrorKind::Image, format!("{:?} holds no mounts", reader.store.path))
            .cause("the process that CRIU dumped had no mount namespace of its own"));
    };
    let user = own(root, |ids| ids.user).map(UserId);
    if let Some(id) = user {
        let name = names::user_namespace(id);
        let maps =
            records::decode_maps(&read_one(reader, &name)?).ok_or_else(|| damaged(&name, "a range lacks a field"))?;
        snapshot.users.push(UserNamespace { id, parent: None, maps, setgroups: true });
    }
    let (mut seen, mut options) = (HashSet::new(), bounds::Options::default());
    for id in tasks.iter().filter_map(|ids| own(ids, |ids| ids.mnt)).filter(|id| seen.insert(*id)) {
        within("namespaces", snapshot.namespaces.len() as u64 + 1, reader.limits.namespaces)?;
        read_namespace(reader, &mut snapshot, NamespaceId(id), user, &mut options)?;
    }
    settle_the_rest(reader.store, &mut snapshot);
    Ok(snapshot)
}

/// The namespaces of each process, the root process first.
fn read_tasks(reader: &mut Reader) -> Result<Vec<Ids>> {
    let mut processes = Vec::new();
    wire::decode(PSTREE, &reader.read(PSTREE)?, reader.limits, |process: Process| {
        processes.push((process.ppid() != 0, process.pid()));
        within("metadata-bytes", processes.len() as u64 * bounds::ITEM_BYTES, reader.limits.metadata_bytes)
    })?;
    processes.sort_by_key(|(has_parent, _)| *has_parent);
    if processes.first().is_none_or(|(has_parent, _)| *has_parent) {
        return Err(damaged(PSTREE, "it has no root process"));
    }
    let (mut tasks, mut seen) = (Vec::new(), HashSet::new());
    processes.retain(|(_, pid)| seen.insert(*pid));
    for (has_parent, pid) in processes {
        let name = format!("ids-{pid}.img");
        // A zombie has no namespaces.
        if !has_parent || reader.store.has(name.as_bytes()) {
            tasks.push(read_one(reader, name.as_bytes())?);
        }
    }
    Ok(tasks)
}

fn read_namespace(
    reader: &mut Reader,
    snapshot: &mut Snapshot,
    id: NamespaceId,
    user: Option<UserId>,
    options: &mut bounds::Options,
) -> Result<()> {
    let (name, first) = (names::mountpoints(id), snapshot.mounts.len());
    wire::decode(&name, &reader.read(&name)?, reader.limits, |record: MountRecord| {
        reader.count_mount()?;
        let mount = records::decode(id, &record).ok_or_else(|| damaged(&name, "a record lacks a required field"))?;
        options.add(record.options(), reader.limits)?;
        bounds::check_mount(&mount, reader.limits)?;
        add_mount(snapshot, mount, &record, user);
        Ok(())
    })?;
    let mounts = &mut snapshot.mounts[first..];
    mounts.reverse();
    let listed: HashSet<_> = mounts.iter().map(|mount| mount.id).collect();
    let is_root = |mount: &&mut Mount| {
        &*mount.mountpoint == b"/" && (mount.parent == mount.id || !listed.contains(&mount.parent))
    };
    let root = mounts.iter_mut().find(is_root).ok_or_else(|| damaged(&name, "it has no root mount"))?;
    if snapshot.namespaces.is_empty() {
        root.extra.supply = Some(Supply::Root);
    }
    snapshot.namespaces.push(Namespace { id, root: root.id, owner: user, task_user: user });
    Ok(())
}

fn add_mount(snapshot: &mut Snapshot, mut mount: Mount, record: &MountRecord, user: Option<UserId>) {
    // CRIU decodes only some of mountinfo's escapes.
    for text in [&mut mount.root, &mut mount.mountpoint, &mut mount.source] {
        *text = unescape_octal(text, |byte| matches!(byte, b'\n' | b'#'));
    }
    let mut key = record.ext_key.clone().map(Text::from);
    if record.ext_mount() && key.is_none() {
        key = Some(std::mem::replace(&mut mount.root, "CRIU:NO_ROOT".into()));
    }
    let (worded, mut listed) = options::parse(record.options());
    listed.retain(|option| !matches!(&**option, b"newinstance" | b"seclabel"));
    // CRIU stores `sync` under the bit that means `nodev`. Before `sb_flags`, the superblock's were among the mount's.
    let flags = worded | record.sb_flags.map_or(record.flags(), |bits| bits | (bits & 0x4) << 2).into();
    let superblock = snapshot.superblocks.entry(mount.device).or_insert_with(|| {
        let named = filesystems::by_criu_code(record.fstype()).map(|row| row.name.as_bytes());
        let fstype = Text::from(named.unwrap_or(if record.fstype() == CRIU_AUTO { record.fsname() } else { b"" }));
        let on_host = matches!(filesystems::method(&fstype), Some(Method::Singleton | Method::HostWide));
        Superblock {
            fstype,
            flags,
            options: listed,
            owner: user.filter(|_| !on_host),
            on_host,
            ..Superblock::default()
        }
    });
    if !flags.contains(SuperFlags::READ_ONLY) {
        superblock.flags = superblock.flags - SuperFlags::READ_ONLY;
    }
    mount.extra.supply = match key {
        _ if record.with_plugin() => Some(Supply::Plugin),
        Some(key) if *key == *DEVICE_KEY => {
            superblock.device_key =
                mount.source.strip_prefix(b"dev[").and_then(|key| key.strip_suffix(b"]")).map(Text::from);
            None
        }
        Some(key) if *key == *FOUND_KEY => {
            Some(Supply::Found { key: Text::default(), host_path: Some(mount.source.clone()) })
        }
        key => key.map(|key| Supply::Declared { key }),
    };
    // CRIU does not record whose group it was. For an external, the host's is the likely one.
    if matches!(mount.extra.supply, Some(Supply::Found { .. } | Supply::Declared { .. }))
        && mount.master.is_none()
        && !record.internal_sharing()
    {
        snapshot.host_groups.extend(mount.shared);
    }
    snapshot.mounts.push(mount);
}

/// Finds the archives, and makes an external of each mount that the image cannot make.
fn settle_the_rest(store: &Store, snapshot: &mut Snapshot) {
    let suppliers = Suppliers::new(snapshot);
    let is_made: Vec<_> = snapshot.mounts.iter().map(|mount| matches!(suppliers.of(mount), Provenance::Made)).collect();
    let mut archives: HashMap<Device, Text> = HashMap::new();
    for (mount, _) in snapshot.mounts.iter().zip(&is_made).filter(|(_, made)| **made) {
        if !matches!(&*snapshot.superblock(mount).fstype, b"tmpfs" | b"ramfs" | b"devtmpfs") {
            continue;
        }
        let (usual, legacy) = (names::content(mount.device, Default::default()), names::legacy_content(mount.id));
        let is_due = &*mount.root == b"/" && &*snapshot.superblock(mount).fstype == b"tmpfs";
        if !store.has(&usual) && store.has(&legacy) {
            archives.insert(mount.device, legacy);
        } else if is_due || store.has(&usual) {
            archives.entry(mount.device).or_insert(usual);
        }
    }
    let mut keys = FoundKeys::new(snapshot);
    for (mount, made) in snapshot.mounts.iter_mut().zip(is_made) {
        let Some(superblock) = snapshot.superblocks.get_mut(&mount.device) else { continue };
        superblock.archive = archives.get(&mount.device).cloned();
        let lacks_content = superblock.archive.is_none() && (mount.deleted || &*superblock.fstype == b"tmpfs");
        if made && (superblock.fstype.is_empty() || lacks_content) {
            mount.extra.supply = Some(Supply::Found { key: Text::default(), host_path: None });
        } else if made && mount.deleted {
            mount.extra.ghost = Some(superblock.ghosts.len());
            superblock.ghosts.push(Ghost { path: mount.root.clone(), link: None });
        }
        if let Some(Supply::Found { host_path, .. }) = mount.extra.supply.clone() {
            mount.extra.supply = Some(Supply::Found { key: keys.assign(mount), host_path });
        }
    }
}

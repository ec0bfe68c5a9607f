//! Decides what becomes of each mount. No system calls.

use std::collections::{HashMap, HashSet};
use std::fmt::Display;

use crate::bundle::is_masked_file;
use crate::error::{Error, ErrorKind};
use crate::filesystems::{self, Method};
use crate::host::HostMounts;
use crate::model::{Device, FoundKeys, Idmapping, Mount, MountId, Provenance, Snapshot, Suppliers, Supply, Tree};
use crate::report::{Code, Finding, Report};
use crate::text::Text;

/// What the operator asked for, with paths already turned into mounts.
#[derive(Default)]
pub struct Requests {
    pub externals: HashMap<MountId, Text>,
    pub devices: HashMap<Device, Text>,
    pub skipped: HashSet<MountId>,
    pub volumes: HashSet<MountId>,
    pub enabled: Vec<Text>,
}

/// A mount that fails the dump.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Blocker {
    pub mount: MountId,
    pub error: Error,
}

pub fn blocker(full: &Tree, mount: &Mount, why: impl Display, other_remedy: &str) -> Blocker {
    let name = if full.resolve(&mount.mountpoint).id == mount.id { mount.mountpoint.clone() } else { mount.id_key() };
    let error =
        Error::new(ErrorKind::Unsupported, format!("cannot save {mount}, of type {}", full.superblock(mount).fstype))
            .cause(why)
            .remedy(format!(
                "declare it with --external 'mnt[{name}]:KEY', or leave it out with --skip-mnt '{name}'{other_remedy}"
            ));
    Blocker { mount: mount.id, error }
}

/// The snapshot without what is skipped, and with the root and the declared externals marked.
pub fn apply_requests(full: &Tree, host: &HostMounts, requests: &Requests, report: &mut Report) -> Snapshot {
    let left_out: HashSet<_> =
        requests.skipped.iter().flat_map(|&id| full.subtree(full.mount(id))).map(|mount| mount.id).collect();
    let mut kept = full.snapshot.clone();
    for mount in kept.mounts.extract_if(.., |mount| left_out.contains(&mount.id)) {
        let why = if requests.skipped.contains(&mount.id) {
            "skipped, as asked"
        } else {
            "skipped, with the mount that it is on"
        };
        report.notices.push(Finding::about(&mount, Code::Skipped, why));
    }
    let used: HashSet<_> = kept.mounts.iter().map(|mount| mount.device).collect();
    kept.superblocks.retain(|device, _| used.contains(device));
    for (device, superblock) in &mut kept.superblocks {
        superblock.on_host = host.has(*device);
        superblock.device_key = requests.devices.get(device).cloned();
    }
    let of_host: HashSet<_> = host.tree.snapshot.mounts.iter().filter_map(|mount| mount.shared).collect();
    kept.host_groups = kept
        .mounts
        .iter()
        .flat_map(|mount| [mount.shared, mount.master])
        .flatten()
        .filter(|group| of_host.contains(group))
        .collect();
    let root = full.root(&full.snapshot.namespaces[0]);
    let is_own_tmpfs =
        filesystems::method(&full.superblock(root).fstype) == Some(Method::Content) && !host.has(root.device);
    for mount in &mut kept.mounts {
        mount.extra.supply = match requests.externals.get(&mount.id) {
            Some(key) => Some(Supply::Declared { key: key.clone() }),
            None => (mount.id == root.id && !is_own_tmpfs).then_some(Supply::Root),
        };
    }
    kept
}

/// The mounts that restore would have to make.
pub fn made(snapshot: &Snapshot) -> Vec<&Mount> {
    let suppliers = Suppliers::new(snapshot);
    snapshot.mounts.iter().filter(|mount| matches!(suppliers.of(mount), Provenance::Made)).collect()
}

/// Marks as externals the mounts whose superblock the host has too.
pub fn find_externals(
    kept: &mut Snapshot,
    full: &Tree,
    host: &HostMounts,
    foreign_cgroups: &[MountId],
    report: &mut Report,
) {
    let is_external = |mount: &&Mount| {
        let superblock = kept.superblock(mount);
        let is_afresh = filesystems::method(&superblock.fstype) == Some(Method::Singleton)
            && !mount.deleted
            && !foreign_cgroups.contains(&mount.id);
        superblock.on_host && superblock.device_key.is_none() && !is_afresh || filesystems::is_terminal(full, mount)
    };
    let mut found: Vec<_> = made(kept).into_iter().filter(is_external).collect();
    // A mountpoint as a key names the mount that is visible there in the root namespace.
    found.sort_by_cached_key(|mount| full.resolve(&mount.mountpoint).id != mount.id);
    let mut keys = FoundKeys::new(kept);
    let mut supplies = HashMap::new();
    for mount in found {
        let place = host.path_to(mount).map(|path| (path, 0)).or_else(|| host.place_in_stack(mount));
        let (host_path, beneath) = place.filter(|_| !filesystems::is_terminal(full, mount)).unzip();
        let key = keys.assign(mount);
        let noted = host_path.as_ref().map(|path| format!("; on this host it is {path:?}")).unwrap_or_default();
        report.notices.push(Finding::about(
            mount,
            Code::ExternalFound,
            format!("is external, with the key {key:?}{noted}"),
        ));
        supplies.insert(mount.id, (Supply::Found { key, host_path }, beneath.unwrap_or(0)));
    }
    for mount in &mut kept.mounts {
        if let Some((supply, beneath)) = supplies.remove(&mount.id) {
            (mount.extra.supply, mount.extra.beneath) = (Some(supply), beneath);
        }
    }
}

/// The mounts that are neither supplied nor of a type that can be made.
pub fn blockers(kept: &Tree, full: &Tree, requests: &Requests, report: &mut Report) -> Vec<Blocker> {
    let mut blockers = Vec::new();
    for mount in made(kept.snapshot) {
        let superblock = kept.superblock(mount);
        let (method, fstype) = (filesystems::method(&superblock.fstype), &superblock.fstype);
        let mut block = |why: &dyn Display, other_remedy: &str| blockers.push(blocker(full, mount, why, other_remedy));
        match method {
            _ if mount.deleted && method != Some(Method::Content) => block(&"what it shows has been deleted", ""),
            _ if mount.extra.idmap == Some(Idmapping::Unknown) => block(&UNKNOWN_IDMAP, ""),
            Some(Method::Blocked(why)) => block(&why, ""),
            Some(Method::Empty { holds })
                if &*mount.root != b"/" && filesystems::is_the_trees(kept.snapshot, fstype) =>
            {
                block(&format!("it shows some of the {holds} of its file system, which cannot be carried"), "")
            }
            Some(Method::Overlay) => {
                if let Err(layer) = filesystems::layers(kept, mount) {
                    block(&format!("its layer {layer:?} is not inside the tree"), "");
                }
            }
            Some(_) => {}
            None if superblock.device_key.is_some() => {}
            None if filesystems::is_enabled(&requests.enabled, fstype) => {
                report.notices.push(Finding::about(
                    mount,
                    Code::Skipped,
                    "will be mounted afresh, as asked; no content is saved",
                ));
            }
            None => match mount.device.major_minor() {
                (0, _) => block(
                    &"its type cannot be saved",
                    &format!(", or have it mounted afresh with --enable-fs {fstype}"),
                ),
                (major, minor) => block(
                    &"it is on a block device",
                    &format!(", or name that with --external 'dev[{major}/{minor}]:KEY'"),
                ),
            },
        }
    }
    blockers
}

const UNKNOWN_IDMAP: &str = "it is idmapped, and this kernel cannot report the map in the tree's ids";

/// Says what restore will not be able to bring back.
pub fn foresee_differences(kept: &Snapshot, requests: &Requests, report: &mut Report) {
    let (suppliers, mut told) = (Suppliers::new(kept), HashSet::new());
    let with_members: HashSet<_> = kept.mounts.iter().filter_map(|mount| mount.shared).collect();
    let mut first_with_key = HashMap::new();
    for mount in &kept.mounts {
        if let Some(first) = mount.key().map(|key| *first_with_key.entry(key).or_insert(mount))
            && (first.device, &first.root) != (mount.device, &mount.root)
            && !is_masked_file(mount)
        {
            let message = format!("has the same key as {first}, so both will show one source");
            report.differences.push(Finding::about(mount, Code::TreeDiffers, message));
        }
        let provenance = suppliers.of(mount);
        if matches!(provenance, Provenance::Made) {
            let outside = |group: &_| !with_members.contains(group) || kept.host_groups.contains(group);
            // The host's sysfs and cgroup mounts keep their ties by being bound from the host's.
            if mount.master.as_ref().is_some_and(outside) && !kept.superblock(mount).on_host {
                report.differences.push(Finding::about(
                    mount,
                    Code::PropagationDiffers,
                    "its master is outside the dump, so it will have none",
                ));
            }
        } else if mount.extra.idmap == Some(Idmapping::Unknown) {
            report.differences.push(Finding::about(
                mount,
                Code::IdmapUnknown,
                format!("{UNKNOWN_IDMAP}; supply a source that is mapped already"),
            ));
        }
        let is_external = matches!(provenance, Provenance::Supplied(Supply::Declared { .. } | Supply::Found { .. }));
        let is_tmpfs = filesystems::method(&kept.superblock(mount).fstype) == Some(Method::Content);
        if is_external && is_tmpfs && !requests.volumes.contains(&mount.id) && told.insert((mount.device, &mount.root))
        {
            report.notices.push(Finding::about(
                mount,
                Code::VolumeNotSaved,
                "is an external tmpfs, whose content only --save-volume saves",
            ));
        }
    }
}

//! Turns the paths in a dump's options into the mounts that they name.

use std::path::Path;

use super::DumpOptions;
use super::classify::Requests;
use super::live::Live;
use crate::bundle::Bundle;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::process::value_from_child;
use crate::kernel::procfs::Proc;
use crate::kernel::{mountinfo, namespace};
use crate::model::{Device, MountId, Snapshot, Tree, path};
use crate::text::{Text, number};

pub fn resolve(proc: &Proc, live: &Live, full: &Tree, options: &DumpOptions) -> Result<Requests> {
    let mut requests = Requests { enabled: options.enable_fs.clone(), ..Requests::default() };
    let mut problems = Vec::new();
    let mut find = |name: &Text, flag: &str| {
        let found = mount_named(proc, live, full, name).and_then(|found| {
            found.ok_or_else(|| {
                Error::new(ErrorKind::Argument, format!("{flag} names {name:?}, which is not a mount of the tree"))
                    .remedy(format!("see the mounts with: mountsnap show pid:{}", options.pid))
            })
        });
        found.map_err(|error| problems.push(error)).ok()
    };
    if let Some(directory) = &options.bundle {
        let (bundle, host) = read_bundle(proc, directory, options)?;
        requests.externals = bundle.externals(full, &host);
    }
    let explicit = options.externals.iter().filter_map(|(name, key)| Some((find(name, "--external")?, key.clone())));
    requests.externals.extend(explicit);
    requests.skipped = options.skip.iter().filter_map(|name| find(name, "--skip-mnt")).collect();
    requests.volumes = options.save_volumes.iter().filter_map(|name| find(name, "--save-volume")).collect();
    for mount in requests.skipped.iter().map(|&id| full.mount(id)).filter(|mount| full.parent(mount).is_none()) {
        problems.push(Error::new(ErrorKind::Argument, format!("cannot skip {mount}, the root of a namespace")));
    }
    for ((major, minor), key) in &options.devices {
        let device = Device::new(*major, *minor);
        if *major == 0 || !full.snapshot.superblocks.contains_key(&device) {
            problems.push(Error::new(
                ErrorKind::Argument,
                format!("--external names dev[{major}/{minor}], which is not a block device that the tree has mounted"),
            ));
        }
        requests.devices.insert(device, key.clone());
    }
    Error::all(problems).map(|()| requests)
}

/// The bundle and the mounts of the host.
fn read_bundle(proc: &Proc, directory: &Path, options: &DumpOptions) -> Result<(Bundle, Snapshot)> {
    value_from_child(|| {
        if let Some(host) = &options.host_namespace {
            namespace::enter_mounts(host.open(proc, "mnt")?)?;
        }
        Ok((Bundle::read(directory)?, mountinfo::parse(&proc.mountinfo()?)?))
    })
}

fn mount_named(proc: &Proc, live: &Live, full: &Tree, name: &Text) -> Result<Option<MountId>> {
    if let Some(id) = name.strip_prefix(b"@") {
        return Ok(number(id).and_then(|id| full.get(MountId(id))).map(|mount| mount.id));
    }
    let absolute = path::join(b"/", name);
    let plainly = path::normalize(&absolute)
        .map(|path| (full.resolve(&path), path))
        .filter(|(mount, path)| mount.mountpoint == *path);
    match plainly {
        Some((mount, _)) => Ok(Some(mount.id)),
        None => Ok(live.entrances[&full.snapshot.namespaces[0].id]
            .mount_at(proc, &absolute)?
            .filter(|id| full.get(*id).is_some())),
    }
}

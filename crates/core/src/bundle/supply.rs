//! Gives a restore the sources that a bundle names, and no more access to them than the bundle grants.

use std::borrow::Cow;
use std::collections::{HashMap, HashSet};

use super::{Bundle, Kind, Planned, cgroups, masks};
use crate::error::Result;
use crate::image::Image;
use crate::kernel::procfs::Proc;
use crate::kernel::{file, mountinfo};
use crate::model::{Mount, MountFlags, MountId, Snapshot, Suppliers, Supply, Tree, ViewKind, path};
use crate::report::{Code, Finding, Report};
use crate::restore::{NamespaceKind, RestoreOptions};
use crate::text::Text;

/// What the bundle gives for one key.
struct Grant {
    source: Text,
    is_read_only: bool,
    /// Whether saved content may be put there.
    is_volume: bool,
}

/// `options`, with what its bundle says wherever it says nothing itself. Call it in the host's mount namespace.
pub fn complete<'a>(
    proc: &Proc,
    options: &'a RestoreOptions,
    Image { snapshot, files, .. }: &mut Image,
    report: &mut Report,
) -> Result<Cow<'a, RestoreOptions>> {
    let Some(directory) = &options.bundle else { return Ok(Cow::Borrowed(options)) };
    let (bundle, mut completed) = (Bundle::read(directory)?, options.clone());
    masks::add_missing(&bundle, snapshot, report)?;

    let explicit: HashSet<_> = options.externals.iter().map(|(key, _)| key).collect();
    let host = mountinfo::parse(&proc.mountinfo()?)?;
    let (host, mut grants) = (Tree::index(&host)?, HashMap::new());
    for mount in snapshot.mounts.iter().filter(|mount| !mount.keys().any(|key| explicit.contains(&key))) {
        let key = mount.key().cloned();
        let grant = bundle.grant_cgroup(proc, &host, snapshot, mount, report).or_else(|| bundle.grant(key.as_ref()?));
        grants.extend(grant.map(|grant| (key.unwrap_or_else(|| mount.id_key()), grant)));
    }
    let takes_root = options.root.is_none() && snapshot.mounts.iter().any(is_root);
    let protected = masks::read_only_mounts(&bundle, &Tree::index(snapshot)?);
    let left_out = restrict(snapshot, &grants, &explicit, &protected, takes_root && bundle.root_is_read_only, report);
    masks::report_unmet(&bundle, &Tree::index(snapshot)?, report);
    files.iter_mut().for_each(|files| files.retain(|name, _| !left_out.contains(name)));

    completed.externals.extend(grants.into_iter().map(|(key, grant)| (key, grant.source.as_path().into())));
    if takes_root {
        completed.root = Some(bundle.root.as_path().into());
    }
    if options.join.iter().all(|(kind, _)| *kind != NamespaceKind::User) {
        for (map, of_bundle) in [(&mut completed.map_users, bundle.uids), (&mut completed.map_groups, bundle.gids)] {
            if map.is_empty() {
                *map = of_bundle;
            }
        }
    }
    Ok(Cow::Owned(completed))
}

fn is_root(mount: &Mount) -> bool {
    mount.extra.supply == Some(Supply::Root)
}

impl Bundle {
    fn grant(&self, key: &Text) -> Option<Grant> {
        if let Some((bind, source)) = self.bind(key) {
            return Some(Grant { source: source.clone(), is_read_only: bind.is_read_only, is_volume: true });
        }
        if self.devices.contains(key) {
            return Some(Grant { source: key.clone(), is_read_only: false, is_volume: false });
        }
        self.mounts.iter().rev().find_map(|planned| planned.grant_submount(key))
    }

    /// The container's cgroup if that still exists, and otherwise the one that the restored processes will be in.
    fn grant_cgroup(
        &self,
        proc: &Proc,
        host: &Tree,
        snapshot: &Snapshot,
        mount: &Mount,
        report: &mut Report,
    ) -> Option<Grant> {
        let superblock = snapshot.superblock(mount);
        let is_afresh = snapshot.own.contains(&ViewKind::Cgroup) || mount.key().is_none() && &*mount.root == b"/";
        if !cgroups::is_cgroup(superblock) || is_afresh {
            return None;
        }
        let (planned, _) = self.mount_holding(&mount.mountpoint).filter(|(planned, _)| planned.kind == Kind::Cgroup)?;
        let source = cgroups::find(host, superblock, &self.cgroup).or_else(|| {
            let ours = cgroups::find(host, superblock, &cgroups::own(proc, superblock)?)?;
            let message = format!("shows the caller's cgroup {ours:?}, since config.json names none that exists");
            report.notices.push(Finding::about(mount, Code::ExternalFound, message));
            Some(ours)
        })?;
        Some(Grant { source, is_read_only: planned.is_read_only, is_volume: false })
    }
}

impl Planned {
    /// A recursive bind brings along the mounts below its source, with their own flags.
    fn grant_submount(&self, key: &Text) -> Option<Grant> {
        let Kind::Bind { source, recursive: true, seals_submounts } = &self.kind else { return None };
        let below = path::below(key, &self.destination).filter(|_| path::is_normal(key))?;
        let found = file::open_path(source.as_path()).and_then(|top| file::walk(top, below)).ok()?;
        let is_mount = file::mount_of(&found).ok()?.1 && !file::kind(&found).ok()?.is_symlink();
        let source = path::join(source, below);
        is_mount.then_some(Grant { source, is_read_only: *seals_submounts, is_volume: !self.is_read_only })
    }
}

/// Keeps the image from writing, through a mount or a refill, to what the bundle gives only for reading.
/// Returns the archives that are left out.
fn restrict(
    snapshot: &mut Snapshot,
    grants: &HashMap<Text, Grant>,
    explicit: &HashSet<&Text>,
    protected: &HashSet<MountId>,
    root_is_read_only: bool,
    report: &mut Report,
) -> Vec<Text> {
    let grant = |mount: &Mount| {
        mount.keys().find(|key| explicit.contains(key) || grants.contains_key(key)).map(|key| grants.get(&key))
    };
    // `None` for a mount that has no source of its own.
    let is_read_only = |mount: &Mount| match grant(mount) {
        Some(grant) => Some(grant.is_some_and(|grant| grant.is_read_only)),
        None => is_root(mount).then_some(root_is_read_only),
    };
    let sealed = Suppliers::among(snapshot.mounts.iter().filter(|mount| is_read_only(mount) == Some(true)));
    let verdict = |mount| is_read_only(mount).unwrap_or_else(|| sealed.nearest(mount).is_some());
    let verdicts: Vec<_> = snapshot.mounts.iter().map(verdict).collect();
    let mut left_out = Vec::new();
    for (mount, is_read_only) in snapshot.mounts.iter_mut().zip(verdicts) {
        let may_fill = grant(mount).flatten().is_none_or(|grant| grant.is_volume && !grant.is_read_only);
        if let Some(archive) = mount.extra.volume.take_if(|_| !may_fill) {
            left_out.push(archive);
            let message = "its saved content is left out, since config.json gives it no writable volume";
            report.differences.push(Finding::about(mount, Code::ContentLeftOut, message));
        }
        if (is_read_only || protected.contains(&mount.id)) && !mount.flags.contains(MountFlags::READ_ONLY) {
            mount.flags = mount.flags | MountFlags::READ_ONLY;
            let message = "was writable, and is read-only, as config.json asks";
            report.differences.push(Finding::about(mount, Code::FlagsDiffer, message));
        }
    }
    left_out
}

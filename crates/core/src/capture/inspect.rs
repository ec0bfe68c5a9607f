//! Learns what mountinfo does not tell: locks, who owns a superblock, and whether one that must be empty is.

use std::collections::{HashMap, HashSet};
use std::os::fd::OwnedFd;

use rustix::fs::{self, FileType, OFlags};
use serde::{Deserialize, Serialize};

use super::binfmt;
use super::classify::{self, Blocker, blocker};
use super::live::Live;
use super::peel::Peeler;
use crate::error::{Context, Result};
use crate::filesystems::{self, Method};
use crate::kernel::process::value_from_child;
use crate::kernel::procfs::Proc;
use crate::kernel::{classic, file};
use crate::model::{Mount, MountFlags, MountId, Namespace, Snapshot, Tree, ViewKind};
use crate::report::{Code, Finding, Report};
use crate::text::Text;

#[derive(Default, Serialize, Deserialize)]
struct Observed {
    locked: bool,
    locked_flags: Option<MountFlags>,
    /// Whether the owner of the mount namespace has privilege over the superblock.
    administered: Option<bool>,
    top: Option<(u32, u32, u32)>,
    holds_things: bool,
    settings: Vec<(Text, Text)>,
    pid_namespace: Option<Text>,
    ptmx_mode: Option<u32>,
}

pub struct Inspection {
    observed: HashMap<MountId, Observed>,
    /// The mounts that lie under a locked one.
    unreachable: HashSet<MountId>,
}

impl Inspection {
    pub fn run(proc: &Proc, live: &Live, full: &Tree, kept: &Snapshot) -> Result<Self> {
        let made: HashSet<_> = classify::made(kept).iter().map(|mount| mount.id).collect();
        let mut inspection = Self { observed: HashMap::new(), unreachable: HashSet::new() };
        for namespace in &kept.namespaces {
            let may_be_locked = namespace.owner.is_some() || !proc.in_initial_user_namespace();
            let is_wanted = |mount: &&Mount| may_be_locked || made.contains(&mount.id) && has_more_to_tell(kept, mount);
            let wanted: HashSet<_> =
                full.subtree(full.root(namespace)).filter(is_wanted).map(|mount| mount.id).collect();
            if !wanted.is_empty() {
                let observed =
                    value_from_child(|| observe_all(proc, live, full, namespace, &wanted, &made, may_be_locked))?;
                inspection.unreachable.extend(wanted.iter().filter(|id| !observed.contains_key(id)));
                inspection.observed.extend(observed);
            }
        }
        Ok(inspection)
    }

    pub fn is_unreachable(&self, id: MountId) -> bool {
        self.unreachable.contains(&id)
    }

    pub fn is_locked(&self, id: MountId) -> bool {
        self.observed.get(&id).map_or(self.is_unreachable(id), |observed| observed.locked)
    }

    /// Adds what was learnt to the snapshot, and returns the mounts that turned out to block the dump.
    pub fn apply(
        &self,
        kept: &mut Snapshot,
        live: &Live,
        full: &Tree,
        enabled: &[Text],
        report: &mut Report,
    ) -> Vec<Blocker> {
        let (mut blockers, mut judged) = (Vec::new(), HashSet::new());
        let owners: HashMap<_, _> = kept.namespaces.iter().map(|namespace| (namespace.id, namespace.owner)).collect();
        let depth = |user| full.snapshot.lineage(user).count();
        for mount in &mut kept.mounts {
            let Some(superblock) = kept.superblocks.get_mut(&mount.device) else { continue };
            let Some(observed) = self.observed.get(&mount.id) else {
                if self.unreachable.contains(&mount.id) {
                    (mount.extra.locked, mount.extra.locked_flags) =
                        (true, Some(mount.flags & MountFlags::RESTRICTIONS));
                }
                continue;
            };
            (mount.extra.locked, mount.extra.locked_flags) = (observed.locked, observed.locked_flags);
            if let Some(administered) = observed.administered {
                // Without privilege over it, all we know is that it belongs further out.
                let owner =
                    full.snapshot.lineage(owners[&mount.namespace]).nth((!administered).into()).map(|user| user.id);
                superblock.owner = std::cmp::max_by_key(superblock.owner, owner, |user| depth(*user));
            }
            if &*mount.root != b"/" || !judged.insert(mount.device) {
                continue;
            }
            let is_the_trees = filesystems::is_the_trees(full.snapshot, &superblock.fstype);
            superblock.top = observed.top.filter(|_| is_the_trees);
            superblock.settings = observed.settings.clone();
            if let Some(Method::Empty { holds }) =
                filesystems::method(&superblock.fstype).filter(|_| observed.holds_things && is_the_trees)
            {
                match filesystems::is_enabled(enabled, &superblock.fstype) {
                    true => report.differences.push(Finding::about(
                        mount,
                        Code::ContentLeftOut,
                        format!("its {holds} are not saved"),
                    )),
                    false => {
                        blockers.push(blocker(full, mount, format!("it holds {holds}, which cannot be carried"), ""))
                    }
                }
            }
            if let Some(option) = observed.ptmx_mode.map(|mode| Text::from(format!("ptmxmode={mode:03o}")))
                && !superblock.options.contains(&option)
            {
                let message = format!("the mode of its ptmx was changed, and is not saved; remount it with {option}");
                report.differences.push(Finding::about(mount, Code::ContentLeftOut, message));
            }
            let restored_as = live.pid_namespace.map(|id| Text::from(format!("pid:[{id}]")));
            if observed.pid_namespace.is_some() && observed.pid_namespace != restored_as {
                let message = "shows another pid namespace than the tree's first, which is the one that it will show";
                report.differences.push(Finding::about(mount, Code::NamespaceDiffers, message));
            }
        }
        blockers
    }
}

fn has_more_to_tell(kept: &Snapshot, mount: &Mount) -> bool {
    filesystems::lookup(&kept.superblock(mount).fstype).is_some_and(|row| {
        let shows_own_pids = row.shows == Some(ViewKind::Pid) && kept.own.contains(&ViewKind::Pid);
        &*mount.root == b"/" && (shows_own_pids || row.name == "devpts" || matches!(row.method, Method::Empty { .. }))
    })
}

fn observe_all(
    proc: &Proc,
    live: &Live,
    full: &Tree,
    namespace: &Namespace,
    wanted: &HashSet<MountId>,
    made: &HashSet<MountId>,
    may_be_locked: bool,
) -> Result<HashMap<MountId, Observed>> {
    live.entrances[&namespace.id].enter(proc)?;
    let mut all = HashMap::new();
    Peeler::new(proc, full, full.root(namespace), wanted, may_be_locked)?.run(|_, mount, handle| {
        let mut observed = Observed::default();
        let mut observe = || -> std::io::Result<()> {
            if may_be_locked {
                observed.locked = mount.id != namespace.root && classic::is_locked(proc, &handle)?;
                observed.locked_flags = classic::locked_flags(proc, &handle, mount.flags)?;
            }
            if made.contains(&mount.id) {
                observe_superblock(proc, full, mount, &handle, namespace, &mut observed)
            } else {
                Ok(())
            }
        };
        observe().cannot(|| format!("examine {mount}"))?;
        all.insert(mount.id, observed);
        Ok(())
    })?;
    Ok(all)
}

fn observe_superblock(
    proc: &Proc,
    full: &Tree,
    mount: &Mount,
    handle: &OwnedFd,
    namespace: &Namespace,
    observed: &mut Observed,
) -> std::io::Result<()> {
    let Some(row) = filesystems::lookup(&full.superblock(mount).fstype) else { return Ok(()) };
    if matches!(row.method, Method::Blocked(_) | Method::HostWide | Method::Singleton) {
        return Ok(());
    }
    if namespace.owner.is_some() {
        let can_open = matches!(file::kind(handle)?, FileType::Directory | FileType::RegularFile);
        let administered = match can_open.then(|| proc.reopen(handle, OFlags::RDONLY | OFlags::NONBLOCK)) {
            None | Some(Err(rustix::io::Errno::ACCESS | rustix::io::Errno::PERM)) => None,
            Some(opened) => Some(file::administers(opened?)?),
        };
        observed.administered = administered.or((row.method == Method::Content).then_some(true));
    }
    match row.method {
        _ if &*mount.root != b"/" => {}
        Method::Empty { .. } => {
            // The kernel itself puts these two in a new bpf file system.
            observed.holds_things = file::names_quietly(handle)?
                .iter()
                .any(|name| row.name != "bpf" || !matches!(&**name, b"maps.debug" | b"progs.debug"));
            observed.top = Some(file::access(handle)?);
        }
        Method::Binfmt if observed.administered == Some(true) => observed.settings = binfmt::settings(handle)?,
        _ if row.name == "devpts" => {
            let ptmx = file::walk(handle, b"ptmx").ok().filter(|ptmx| matches!(file::mount_of(ptmx), Ok((_, false))));
            observed.ptmx_mode = ptmx.map(file::access).transpose()?.map(|(mode, ..)| mode);
        }
        _ if row.shows == Some(ViewKind::Pid) && full.snapshot.own.contains(&ViewKind::Pid) => {
            observed.pid_namespace =
                fs::readlinkat(handle, c"1/ns/pid", Vec::new()).ok().map(|link| link.into_bytes().into());
        }
        _ => {}
    }
    Ok(())
}

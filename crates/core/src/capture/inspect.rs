//! Learns what mountinfo does not tell: locks, who owns a superblock, and whether one that must be empty is.

use std::collections::{HashMap, HashSet};
use std::fs::File;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};

use rustix::fs::{self, FileType, Mode, OFlags};
use serde::{Deserialize, Serialize};

use super::classify::{self, Blocker, blocker};
use super::live::Live;
use super::peel::Peeler;
use crate::error::{Context, Result};
use crate::filesystems::{self, Method};
use crate::kernel::process::value_from_child;
use crate::kernel::procfs::Proc;
use crate::kernel::{classic, file};
use crate::model::{Mount, MountFlags, MountId, Namespace, Snapshot, Tree, ViewKind, options};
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
            let is_the_trees = filesystems::lookup(&superblock.fstype)
                .and_then(|row| row.shows)
                .is_none_or(|kind| kept.own.contains(&kind));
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
        &*mount.root == b"/" && (shows_own_pids || matches!(row.method, Method::Empty { .. }))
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
        let opened = can_open.then(|| proc.reopen(handle, OFlags::RDONLY | OFlags::NONBLOCK).ok()).flatten();
        observed.administered = opened.map(file::administers).or((row.method == Method::Content).then_some(true));
    }
    match row.method {
        _ if &*mount.root != b"/" => {}
        Method::Empty { .. } => {
            let directory = fs::openat(handle, c".", OFlags::RDONLY | OFlags::NOATIME, Mode::empty())
                .or_else(|_| file::open_directory(handle))?;
            // The kernel itself puts these two in a new bpf file system.
            observed.holds_things = file::list(directory)?
                .iter()
                .any(|name| row.name != "bpf" || !matches!(&**name, b"maps.debug" | b"progs.debug"));
            observed.top = Some(file::access(handle)?);
        }
        Method::Binfmt if observed.administered == Some(true) => observed.settings = binfmt_settings(handle)?,
        _ if row.shows == Some(ViewKind::Pid) && full.snapshot.own.contains(&ViewKind::Pid) => {
            observed.pid_namespace =
                fs::readlinkat(handle, c"1/ns/pid", Vec::new()).ok().map(|link| link.into_bytes().into());
        }
        _ => {}
    }
    Ok(())
}

/// The writes that give a new binfmt_misc the same entries. The newest is listed, and tried, first.
fn binfmt_settings(directory: impl AsFd) -> std::io::Result<Vec<(Text, Text)>> {
    let mut settings = Vec::new();
    for name in file::names(&directory)?.into_iter().rev().filter(|name| &**name != b"register") {
        let mut text = Vec::new();
        File::from(fs::openat(&directory, &*name, OFlags::RDONLY, Mode::empty())?).read_to_end(&mut text)?;
        let field =
            |prefix: &str| text.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(prefix.as_bytes()));
        let escaped = |hex: Option<&[u8]>| {
            hex.unwrap_or_default().chunks(2).flat_map(|pair| [b"\\x", pair].concat()).collect::<Vec<_>>()
        };
        if let Some(interpreter) = field("interpreter ") {
            let (kind, pattern) =
                field("extension .").map_or((b"M", escaped(field("magic "))), |extension| (b"E", extension.to_vec()));
            let (offset, flags) = (field("offset ").unwrap_or_default(), field("flags: ").unwrap_or_default());
            // The first byte is the separator, and no name can hold a slash or, in practice, this.
            let fields: [&[u8]; 8] = [b"", &name, kind, offset, &pattern, &escaped(field("mask ")), interpreter, flags];
            settings.push(("register".into(), fields.join(&1).into()));
        }
        if text.starts_with(b"disabled") {
            settings.push((name, "0".into()));
        }
    }
    Ok(settings)
}

/// Checks that each layer of each overlay is where its path says, and marks the superblocks that hold one.
pub fn check_layers(proc: &Proc, live: &Live, full: &Tree, kept: &mut Snapshot) -> Result<Vec<Blocker>> {
    let (tree, mut blockers, mut holders) = (Tree::index(kept)?, Vec::new(), Vec::new());
    let overlays = classify::made(kept)
        .into_iter()
        .filter(|mount| filesystems::method(&kept.superblock(mount).fstype) == Some(Method::Overlay));
    let mut seen = HashSet::new();
    for overlay in overlays.filter(|mount| seen.insert(mount.device)) {
        let Ok(layers) = filesystems::layers(&tree, overlay) else { continue };
        let astray = value_from_child(|| {
            live.entrances[&overlay.namespace].enter(proc)?;
            let holder_of = |path: &Text| {
                file::open_top().and_then(|top| file::walk(top, path)).and_then(file::mount_of).map(|(id, _)| id)
            };
            // An overlay may cover its own layer.
            let is_covered = |path: &Text| filesystems::is_covered_by(&tree, overlay, path);
            Ok(layers
                .iter()
                .find(|layer| !is_covered(&layer.path) && holder_of(&layer.path) != Ok(layer.holder.id))
                .map(|layer| layer.path.clone()))
        })?;
        blockers.extend(
            astray.map(|layer| blocker(full, overlay, format!("its layer {layer:?} is not inside the tree"), "")),
        );
        holders.extend(layers.iter().map(|layer| layer.holder.device));
    }
    for device in holders {
        kept.superblocks.entry(device).and_modify(|superblock| superblock.holds_overlay_layers = true);
    }
    Ok(blockers)
}

/// Rewrites the ids in the options of what restore makes to those of the image.
pub fn translate_options(kept: &mut Snapshot, live: &Live, report: &mut Report) {
    let to_ours = live.shown_ids.inverse();
    let to_image = kept.tree_user().map(|user| user.maps.inverse());
    let mut seen = HashSet::new();
    let made: Vec<_> = classify::made(kept).into_iter().filter(|mount| seen.insert(mount.device)).cloned().collect();
    for mount in made {
        let Some(superblock) = kept.superblocks.get_mut(&mount.device) else { continue };
        let has_uid = superblock.options.iter().any(|option| options::name(option) == b"uid");
        let ours = options::map_ids(&superblock.options, &to_ours);
        let inside =
            to_image.as_ref().map_or(ours.clone(), |maps| ours.clone().and_then(|ours| options::map_ids(&ours, maps)));
        // Without the option it belongs to the host's root.
        let owner_unmapped =
            inside.is_err() || !has_uid && to_image.as_ref().is_some_and(|maps| maps.uids.outside(0).is_none());
        superblock.host_ids = owner_unmapped && to_image.is_some() && superblock.owner.is_none() && !live.is_inside;
        match if superblock.host_ids { ours } else { inside } {
            Ok(translated) => superblock.options = translated,
            Err(option) => {
                superblock.options.retain(|option| !matches!(options::name(option), b"uid" | b"gid"));
                report.differences.push(Finding::about(
                    &mount,
                    Code::IdUnmapped,
                    format!("its option {option} names an id that is not mapped"),
                ));
            }
        }
    }
}

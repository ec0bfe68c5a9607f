//! Looks at the host and at what the operator supplied, before anything is mounted.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{self, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::{Destination, NamespaceKind, RestoreOptions};
use crate::error::{Cause, Context, Error, ErrorKind, Result};
use crate::kernel::features::Features;
use crate::kernel::process::value_from_child;
use crate::kernel::procfs::Proc;
use crate::kernel::{credentials, file, mount, mountinfo, namespace};
use crate::model::{Snapshot, Supply, Tree, ViewKind, path};
use crate::plan::{Need, Purpose, Supplied, Survey};
use crate::text::Text;
use crate::volume;

/// The existing namespaces that restore uses. They are opened first, while the caller's paths still hold.
#[derive(Default)]
pub struct Joined {
    pub user: Option<OwnedFd>,
    pub views: BTreeMap<ViewKind, OwnedFd>,
    /// The mount namespace of [`Destination::Into`].
    pub target: Option<OwnedFd>,
}

impl Joined {
    pub fn open(proc: &Proc, snapshot: &Snapshot, options: &RestoreOptions) -> Result<Self> {
        let mut joined = Self::default();
        for (kind, named) in &options.join {
            let view = match kind {
                NamespaceKind::User => {
                    let user = named.open(proc, "user")?;
                    joined.user = (!namespace::is_own_user(proc, &user)?).then_some(user);
                    continue;
                }
                NamespaceKind::Pid => ViewKind::Pid,
                NamespaceKind::Ipc => ViewKind::Ipc,
                NamespaceKind::Net => ViewKind::Net,
                NamespaceKind::Cgroup => ViewKind::Cgroup,
            };
            joined.views.insert(view, named.open(proc, view.name())?);
        }
        if let Destination::Into { namespace, .. } = &options.destination {
            let target = joined.target.insert(namespace.open(proc, "mnt")?);
            let needs_user = snapshot.tree_user().is_some() || !credentials::is_privileged();
            if needs_user && joined.user.is_none() && options.map_users.is_empty() && options.map_groups.is_empty() {
                joined.user = namespace::owner(proc, target)?;
            }
        }
        Ok(joined)
    }
}

pub fn survey(proc: &Proc, snapshot: &Snapshot, options: &RestoreOptions, joined: &Joined) -> Result<Survey> {
    let is_privileged = credentials::is_privileged();
    let noted = snapshot.mounts.iter().filter(|_| options.trust_paths).filter_map(|mount| match &mount.extra.supply {
        Some(Supply::Found { host_path, .. }) => host_path.as_ref(),
        _ => None,
    });
    let mut survey = Survey {
        host: mountinfo::parse(&proc.mountinfo()?)?,
        features: Features::for_restore(proc)?,
        unprivileged: (!is_privileged)
            .then(|| (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())),
        is_initial_user: proc.in_initial_user_namespace(),
        root: options.root.as_ref().map(|root| look(proc, root, OFlags::empty(), "the root")),
        by_key: options
            .externals
            .iter()
            .map(|(key, path)| (key.clone(), look(proc, path, OFlags::empty(), &format!("the external {key:?}"))))
            .collect(),
        // What was bound may have been a symlink itself.
        noted: noted.map(|path| (path.clone(), look(proc, path.as_path(), OFlags::NOFOLLOW, "an external"))).collect(),
        devices: options.devices.iter().map(|(key, path)| (key.clone(), block_device(path))).collect(),
        deviceless: proc.deviceless_filesystems()?,
        joined: joined.views.keys().copied().collect(),
        joined_user: joined
            .user
            .as_ref()
            .map(|user| namespace::describe_user(proc, user.as_fd()))
            .transpose()?
            .map(|(maps, _)| maps),
        ..Survey::default()
    };
    if is_privileged && !survey.is_initial_user {
        let sources = survey.root.iter().chain(survey.by_key.values()).chain(survey.noted.values()).flatten();
        let holders: HashSet<_> = sources.map(|supplied| supplied.holder).collect();
        survey.unlocked = value_from_child(|| {
            namespace::copy_mounts()?;
            let can_bind_alone =
                |path: &Text| file::open_path(path.as_path()).and_then(|top| mount::clone(top, false)).is_ok();
            Ok(survey
                .host
                .mounts
                .iter()
                .filter(|holder| holders.contains(&holder.id) && can_bind_alone(&holder.mountpoint))
                .map(|holder| holder.id)
                .collect())
        })?;
    }
    Ok(survey)
}

fn look(proc: &Proc, path: &Path, flags: OFlags, role: &str) -> Result<Supplied> {
    let examine = || {
        let handle = fs::open(path, OFlags::PATH | OFlags::CLOEXEC | flags, Mode::empty())?;
        Ok::<_, Errno>(Supplied {
            path: proc.location(&handle)?,
            is_directory: file::is_directory(&handle)?,
            holder: file::mount_of(&handle)?.0,
        })
    };
    examine().cannot(|| format!("use {:?} as {role}", Text::from(path)))
}

fn block_device(path: &Path) -> Result<Text> {
    let action = || format!("use {:?} as a block device", Text::from(path));
    let real = path.canonicalize().cannot(action)?;
    match file::open_path(&real).and_then(file::kind).cannot(action)? {
        FileType::BlockDevice => Ok(real.into()),
        _ => Err(Errno::NOTBLK.explain(format!("cannot {}", action()))),
    }
}

/// The problems with what must exist in the supplied sources.
pub fn check(needs: &[Need], tree: &Tree, host: &Tree, options: &RestoreOptions) -> Vec<Error> {
    let mut told = HashSet::new();
    let mut open = HashMap::new();
    let mut problems = Vec::new();
    for need in needs {
        let (mount, whole) = (tree.mount(need.mount), path::join(&need.source.path, &need.below));
        // Restore will look beneath the host's submounts, which a path cannot.
        if !need.below.is_empty() && host.resolve(&whole).id != need.source.holder {
            continue;
        }
        if !open.contains_key(&need.source.path) {
            open = HashMap::from([(&need.source.path, super::open_supplied(&need.source.path))]);
        }
        let found =
            open[&need.source.path].as_ref().map_err(|errno| *errno).and_then(|source| file::walk(source, &need.below));
        let refuse = |why: String| Error::new(ErrorKind::Argument, format!("cannot restore {mount}")).cause(why);
        let problem = match (&need.purpose, found.and_then(|found| Ok((file::is_directory(&found)?, found)))) {
            (Purpose::Mountpoint { .. }, Err(Errno::NOENT)) if options.create_mountpoints => continue,
            (Purpose::Mountpoint { .. }, Err(Errno::NOENT)) => {
                refuse(format!("its mountpoint {whole:?} does not exist"))
                    .remedy("make it, or pass --create-mountpoints")
            }
            (_, Err(Errno::NOENT)) => refuse(format!("its source {whole:?} does not exist"))
                .remedy(format!("make it, or pass --external 'mnt[{}]:PATH'", mount.id_key())),
            (_, Err(Errno::NOTDIR)) => {
                refuse(format!("the way to {whole:?} leads through a file or a symlink, which restore never follows"))
            }
            // Inside a user namespace, an ordinary user may be able to go further.
            (_, Err(Errno::ACCESS)) => continue,
            (_, Err(errno)) => errno.explain(format!("cannot examine {whole:?} for {mount}")),
            (Purpose::Mountpoint { directory: Some(wanted) }, Ok((is_directory, _))) if *wanted != is_directory => {
                kinds_differ(mount, *wanted).remedy(format!("supply a source of the right kind, or replace {whole:?}"))
            }
            (Purpose::Root | Purpose::Volume, Ok((false, _))) => {
                refuse(format!("{whole:?} is a file, where a directory is needed"))
            }
            (Purpose::Volume, Ok((_, top)))
                if !options.overwrite_volumes && volume::is_occupied(top.as_fd()) == Ok(true) =>
            {
                volume::occupied(&whole)
            }
            _ => continue,
        };
        problems.extend(told.insert(whole).then_some(problem));
    }
    problems
}

pub fn kinds_differ(mount: &crate::model::Mount, source_is_directory: bool) -> Error {
    let why = match source_is_directory {
        true => "its source is a directory, but its mountpoint is a file or a symlink",
        false => "its source is a file, where a directory is needed: its mountpoint is one",
    };
    Error::new(ErrorKind::Argument, format!("cannot restore {mount}")).cause(why)
}

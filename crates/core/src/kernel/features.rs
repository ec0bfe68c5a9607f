//! What this kernel can do, found by trying it. Vendors' kernels and seccomp make version numbers useless.

use rustix::fs::{XattrFlags, fsetxattr};
use rustix::io::Errno;
use rustix::mount::{FsOpenFlags, MountPropagationFlags, fsopen};
use rustix::thread::UnshareFlags;
use serde::{Deserialize, Serialize};

use super::process::value_from_child;
use super::procfs::Proc;
use super::{credentials, file, mount, namespace, statmount};
use crate::error::{Context, Result};
use crate::plan::Engine;

/// The kernel features that mountsnap uses, as this process may use them.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Features {
    /// `fsopen`, `fsmount`, `open_tree` and `move_mount`.
    pub mount_api: bool,
    /// `mount_setattr`.
    pub mount_setattr: bool,
    /// `MOVE_MOUNT_SET_GROUP`.
    pub set_group: bool,
    /// Mounting onto and cloning a detached mount, so that a tree can be assembled off-line.
    pub detached_assembly: bool,
    /// `statmount` reports the map of an idmapped mount.
    pub idmap_reporting: bool,
    /// tmpfs keeps `user.*` attributes.
    pub tmpfs_user_xattrs: bool,
    /// A user namespace can be made.
    pub user_namespaces: bool,
}

impl Features {
    /// Tries each feature in a child process. Nothing is mounted where another process could see it.
    pub fn probe() -> Result<Self> {
        let proc = Proc::open()?;
        let mut features = Self::for_restore(&proc)?;
        features.idmap_reporting = statmount::reports_maps();
        features.user_namespaces = value_from_child(|| Ok(namespace::unshare(UnshareFlags::NEWUSER).is_ok()))?;
        Ok(features)
    }

    /// The best engine that works here, and why.
    pub fn engine(&self) -> (Engine, &'static str) {
        match self {
            Self { mount_api: false, .. } => (Engine::V1, "fsopen, open_tree or move_mount is missing"),
            Self { mount_setattr: false, .. } => (Engine::V1, "mount_setattr is missing"),
            Self { set_group: false, .. } => (Engine::V1, "MOVE_MOUNT_SET_GROUP is missing"),
            _ => (Engine::V2, "the kernel has the new mount calls and MOVE_MOUNT_SET_GROUP"),
        }
    }

    /// Probes only what needs a scratch mount.
    pub(crate) fn for_restore(proc: &Proc) -> Result<Self> {
        value_from_child(|| {
            if !credentials::is_privileged() {
                namespace::become_own_root(proc)
                    .map_err(|error| error.remedy("run as root, or allow user namespaces"))?;
            }
            if !proc.in_initial_user_namespace() {
                namespace::copy_mounts()?;
            }
            Self::try_mounts()
        })
    }

    fn try_mounts() -> Result<Self> {
        // Running out of memory or descriptors says nothing about the kernel.
        let works = |outcome: rustix::io::Result<()>| match outcome {
            Err(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => outcome.map(|()| false).cannot(|| "probe the kernel"),
            _ => Ok(outcome.is_ok()),
        };
        if !works(fsopen(c"tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).map(drop))? {
            return Ok(Self::default());
        }
        let (first, second) = (mount::scratch()?, mount::scratch()?);
        // Older kernels refuse these two uses, but with another error than for a call that they lack.
        let exists = |outcome: rustix::io::Result<()>| !matches!(outcome, Err(Errno::NOSYS | Errno::PERM));
        let mount_api =
            exists(mount::clone(&first, false).map(drop)) && exists(mount::attach(rustix::fs::ABS, rustix::fs::ABS));
        let detached_assembly = works((|| {
            let place = file::make(&first, b"child", true)?;
            mount::attach(&second, place)?;
            mount::clone(&second, false).map(drop)
        })())?;
        let tmpfs_user_xattrs = works(
            file::open_directory(&first).and_then(|top| fsetxattr(top, c"user.probe", b"", XattrFlags::empty())),
        )?;
        // A group needs two mounts of one superblock, and older kernels clone only what is attached.
        let directory = file::open_path("/proc/self".as_ref()).cannot(|| "open /proc/self")?;
        let pair = mount::clone(&directory, false).and_then(|anchor| Ok((anchor, mount::clone(&directory, false)?)));
        let mount_setattr = works(
            pair.as_ref()
                .map_err(|errno| *errno)
                .and_then(|(anchor, _)| mount::propagate(anchor, MountPropagationFlags::SHARED)),
        )?;
        let set_group = works(pair.and_then(|(anchor, other)| {
            mount::propagate(&other, MountPropagationFlags::PRIVATE)?;
            mount::join_group(anchor, other)
        }))?;
        Ok(Self { mount_api, mount_setattr, set_group, detached_assembly, tmpfs_user_xattrs, ..Self::default() })
    }
}

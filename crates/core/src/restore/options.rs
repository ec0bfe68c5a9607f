//! What a restore is asked to do.

use std::ffi::OsString;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

use crate::host::NamespaceRef;
use crate::limits::Limits;
use crate::model::IdRange;
use crate::plan::Engine;
use crate::plugin::Plugin;
use crate::text::Text;
use crate::worker::Monitor;

/// What keeps the restored namespaces alive.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Destination {
    /// This program and its arguments run in the root namespace, and the restore returns when it ends.
    Command(Vec<OsString>),
    /// An idle process stays in the root namespace, with one child in each other. Killing it frees everything.
    Detach {
        /// Where to write its id.
        pidfile: Option<PathBuf>,
    },
    /// The namespaces are bound to `mnt`, `mnt-ID` and `user` in this directory.
    Pin(PathBuf),
    /// The tree of one namespace is attached inside an existing one.
    Into {
        /// The existing mount namespace.
        namespace: NamespaceRef,
        /// A directory in it.
        at: PathBuf,
    },
}

/// A kind of namespace that a restore can join instead of making.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NamespaceKind {
    /// Owns the mount namespaces and the new superblocks.
    User,
    /// Shown by proc.
    Pid,
    /// Shown by mqueue.
    Ipc,
    /// Shown by sysfs.
    Net,
    /// Shown by cgroup and cgroup2.
    Cgroup,
}

/// A power over the host that an image gets only if the operator allows it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Allow {
    /// A writable view that the host shares: sysfs, cgroup, debugfs, the host's proc.
    HostViews,
    /// A usable device node beyond a runtime's default set.
    Devices,
    /// A user namespace that maps an id to the host's root.
    HostRoot,
}

/// The options of [`restore`](crate::restore).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RestoreOptions {
    /// The image.
    pub images: PathBuf,
    /// Where the result goes.
    pub destination: Destination,
    /// The source of the root mount, unless the image holds that itself.
    pub root: Option<PathBuf>,
    /// The key and the source of each external. The key `@ID` supplies any mount.
    pub externals: Vec<(Text, PathBuf)>,
    /// An OCI bundle, whose `config.json` gives the root, the sources, the masks and the id maps wherever the other
    /// options do not. What it gives read-only stays so.
    pub bundle: Option<PathBuf>,
    /// The key and the path of each block device.
    pub devices: Vec<(Text, PathBuf)>,
    /// Binds an external that has no source from the host path that the image notes for it.
    pub trust_paths: bool,
    /// `None` picks the best engine that works.
    pub engine: Option<Engine>,
    /// Namespaces to join instead of making fresh ones.
    pub join: Vec<(NamespaceKind, NamespaceRef)>,
    /// Replaces the uid map of the tree's user namespace, or gives the tree one.
    pub map_users: Vec<IdRange>,
    /// The same for groups.
    pub map_groups: Vec<IdRange>,
    /// For [`Destination::Into`]: the id of the namespace to take, if not the root namespace.
    pub namespace: Option<u32>,
    /// The host's mount namespace, if it is not the caller's. All paths but the image's are then looked up there.
    pub host_namespace: Option<NamespaceRef>,
    /// Makes the mountpoints that a supplied source lacks.
    pub create_mountpoints: bool,
    /// Replaces the content of a volume that is not empty.
    pub overwrite_volumes: bool,
    /// Replaces the value of SELinux's `context=` option.
    pub lsm_mount_context: Option<Text>,
    /// Types of file system that mountsnap does not know and may mount all the same, or `all`.
    pub enable_fs: Vec<Text>,
    /// Patterns of further extended attributes to restore.
    pub xattrs_include: Vec<Text>,
    /// The powers over the host that the image may have.
    pub allow: Vec<Allow>,
    /// Bounds on the image.
    pub limits: Limits,
    /// Threads for the archives, if not one for each CPU that this process may use.
    pub jobs: Option<NonZeroUsize>,
    /// Fails rather than restore anything differently.
    pub strict: bool,
    /// Offered, in order, each mount that a plugin claimed.
    pub plugins: Vec<Arc<dyn Plugin>>,
    /// Progress and interruption.
    pub monitor: Monitor,
}

impl RestoreOptions {
    /// A restore of the image at `images`.
    pub fn new(images: impl Into<PathBuf>, destination: Destination) -> Self {
        Self {
            images: images.into(),
            destination,
            root: None,
            externals: Vec::new(),
            bundle: None,
            devices: Vec::new(),
            trust_paths: false,
            engine: None,
            join: Vec::new(),
            map_users: Vec::new(),
            map_groups: Vec::new(),
            namespace: None,
            host_namespace: None,
            create_mountpoints: false,
            overwrite_volumes: false,
            lsm_mount_context: None,
            enable_fs: Vec::new(),
            xattrs_include: Vec::new(),
            allow: Vec::new(),
            limits: Limits::default(),
            jobs: None,
            strict: false,
            plugins: Vec::new(),
            monitor: Monitor::default(),
        }
    }
}

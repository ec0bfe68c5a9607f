//! Plain data: namespaces, mounts, superblocks and peer groups. No system calls.

pub mod compare;
mod flags;
mod idmap;
pub mod options;
pub mod path;
mod provenance;
mod tree;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

pub use self::flags::{MountFlags, SuperFlags};
pub use self::idmap::{IdMap, IdMaps, IdRange, OVERFLOW_ID};
pub use self::provenance::{FoundKeys, Provenance, Suppliers};
pub use self::tree::Tree;
use crate::text::Text;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub $inner);

        impl fmt::Display for $name {
            fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
                self.0.fmt(out)
            }
        }
    };
}

id! {
    /// First column of mountinfo. The kernel reuses these, so never compare them across snapshots.
    MountId(u32)
}
id! {
    /// The N of `shared:N` or `master:N`.
    PeerGroup(NonZeroU32)
}
id! {
    /// A superblock's `s_dev`: `major << 20 | minor`.
    Device(u32)
}
id! {
    /// A mount namespace.
    NamespaceId(u32)
}
id! {
    /// A user namespace.
    UserId(u32)
}

impl Device {
    pub fn new(major: u32, minor: u32) -> Self {
        Self(major << 20 | minor)
    }

    pub fn major_minor(self) -> (u32, u32) {
        (self.0 >> 20, self.0 & 0xfffff)
    }
}

/// Everything about a process tree's mounts but the content of their files.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The root namespace comes first.
    pub namespaces: Vec<Namespace>,
    pub mounts: Vec<Mount>,
    pub superblocks: BTreeMap<Device, Superblock>,
    /// Parents come before their children.
    pub users: Vec<UserNamespace>,
    /// The kinds of which the tree had a namespace of its own.
    pub own: BTreeSet<ViewKind>,
    /// Peer groups that had a member on the host.
    pub host_groups: BTreeSet<PeerGroup>,
    /// CRIU records no locks, no host groups and no content of deleted files.
    pub written_by_criu: bool,
}

/// A kind of namespace that some file system shows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ViewKind {
    Pid,
    Ipc,
    Net,
    Cgroup,
}

impl ViewKind {
    pub const ALL: [Self; 4] = [Self::Pid, Self::Ipc, Self::Net, Self::Cgroup];

    /// Its name under `/proc/PID/ns`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pid => "pid",
            Self::Ipc => "ipc",
            Self::Net => "net",
            Self::Cgroup => "cgroup",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Namespace {
    pub id: NamespaceId,
    pub root: MountId,
    /// `None` is the host's user namespace, here and elsewhere.
    pub owner: Option<UserId>,
    /// Where its tasks ran: the owner, or a user namespace below that.
    pub task_user: Option<UserId>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct UserNamespace {
    pub id: UserId,
    pub parent: Option<UserId>,
    /// Outside ids are the parent's.
    #[serde(flatten)]
    pub maps: IdMaps,
    pub setgroups: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Mount {
    pub id: MountId,
    /// For the root of a namespace, a mount that is not in the snapshot.
    pub parent: MountId,
    pub namespace: NamespaceId,
    pub device: Device,
    /// The path within the superblock that the mount shows.
    pub root: Text,
    /// Whether `root` has been unlinked.
    pub deleted: bool,
    pub mountpoint: Text,
    pub source: Text,
    pub flags: MountFlags,
    pub shared: Option<PeerGroup>,
    pub master: Option<PeerGroup>,
    pub unbindable: bool,
    pub extra: Extra,
}

/// What mountinfo does not say about a mount.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Extra {
    #[serde(skip_serializing_if = "is_default")]
    pub supply: Option<Supply>,
    /// For an external that was found: how many of the host's mounts lay over it, at the path that is noted.
    #[serde(skip_serializing_if = "is_default")]
    pub beneath: usize,
    /// It cannot be unmounted apart from its parent.
    #[serde(skip_serializing_if = "is_default")]
    pub locked: bool,
    /// If set, the atime mode is locked, and so are these flags.
    #[serde(skip_serializing_if = "is_default")]
    pub locked_flags: Option<MountFlags>,
    #[serde(skip_serializing_if = "is_default")]
    pub idmap: Option<Idmapping>,
    /// For a deleted root, an index into its superblock's `ghosts`.
    #[serde(skip_serializing_if = "is_default")]
    pub ghost: Option<usize>,
    /// The file of the image that holds the content of this external.
    #[serde(skip_serializing_if = "is_default")]
    pub volume: Option<Text>,
}

/// How a mount that the image cannot make comes back.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Supply {
    Root,
    Declared { key: Text },
    Found { key: Text, host_path: Option<Text> },
    Plugin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Idmapping {
    Unknown,
    /// Outside ids are as seen inside the tree's user namespace.
    Known(Box<IdMaps>),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Superblock {
    pub fstype: Text,
    #[serde(skip_serializing_if = "is_default")]
    pub flags: SuperFlags,
    /// Each is `name` or `name=value`, without escapes.
    #[serde(skip_serializing_if = "is_default")]
    pub options: Vec<Text>,
    #[serde(skip_serializing_if = "is_default")]
    pub owner: Option<UserId>,
    /// The host had it mounted too.
    #[serde(skip_serializing_if = "is_default")]
    pub on_host: bool,
    /// Its ids are the host's, because the tree's user namespace has none for its owner.
    #[serde(skip_serializing_if = "is_default")]
    pub host_ids: bool,
    /// The key of its block device.
    #[serde(skip_serializing_if = "is_default")]
    pub device_key: Option<Text>,
    /// The file of the image that holds its content.
    #[serde(skip_serializing_if = "is_default")]
    pub archive: Option<Text>,
    /// Its archive keeps the `trusted.overlay.*` attributes.
    #[serde(skip_serializing_if = "is_default")]
    pub holds_overlay_layers: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub ghosts: Vec<Ghost>,
    #[serde(skip_serializing_if = "is_default")]
    pub ghost_archive: Option<Text>,
    /// Mode, owner and group of the top directory of a file system that has no archive.
    #[serde(skip_serializing_if = "is_default")]
    pub top: Option<(u32, u32, u32)>,
    /// For binfmt_misc: what to write to which of its files, in order.
    #[serde(skip_serializing_if = "is_default")]
    pub settings: Vec<(Text, Text)>,
}

/// A deleted file or directory that is still the root of a mount.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ghost {
    /// Where it was in its superblock.
    pub path: Text,
    /// Another name of the same file; without one, the ghost archive holds it.
    pub link: Option<Text>,
}

impl Ghost {
    /// The name that ghost number `index` has in the top directory until it is unlinked again.
    pub fn temporary_name(index: usize) -> Text {
        format!(".mountsnap-deleted-{index}").into()
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

impl Snapshot {
    pub fn superblock(&self, mount: &Mount) -> &Superblock {
        &self.superblocks[&mount.device]
    }

    pub fn user(&self, id: UserId) -> Option<&UserNamespace> {
        self.users.iter().find(|user| user.id == id)
    }

    /// `user` and its ancestors, innermost first.
    pub fn lineage(&self, user: Option<UserId>) -> impl Iterator<Item = &UserNamespace> {
        std::iter::successors(user.and_then(|id| self.user(id)), |user| self.user(user.parent?))
    }

    /// The user namespace whose ids the image uses: the outermost above the root namespace.
    pub fn tree_user(&self) -> Option<&UserNamespace> {
        self.lineage(self.namespaces.first()?.owner).last()
    }
}

impl fmt::Display for Mount {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{:?} (@{})", self.mountpoint, self.id)
    }
}

impl Mount {
    /// The key by which any mount can be supplied.
    pub fn id_key(&self) -> Text {
        format!("@{}", self.id).into()
    }

    /// The key of an external.
    pub fn key(&self) -> Option<&Text> {
        match &self.extra.supply {
            Some(Supply::Declared { key } | Supply::Found { key, .. }) => Some(key),
            _ => None,
        }
    }

    /// The keys that can supply it, the stronger first.
    pub fn keys(&self) -> impl Iterator<Item = Text> {
        [self.id_key()].into_iter().chain(self.key().cloned())
    }
}

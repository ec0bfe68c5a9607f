//! The steps of a restore.

use std::fmt;

use crate::kernel::classic::Propagation;
use crate::model::{IdMaps, MountFlags, MountId, NamespaceId, SuperFlags, Tree, UserId, options};
use crate::text::Text;

/// A mount that the steps work with.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Name {
    /// A mount of the restored tree.
    Mount(MountId),
    /// Its forerunner, which is built in the yard in order to be locked.
    Unlocked(MountId),
    /// What mounts are bound from. It stays in the yard, and nothing is mounted on it.
    Source(usize),
    /// A member of a peer group that is wide enough for all the others. It stays in the yard too.
    Anchor(usize),
    /// What engine V1 builds a namespace's tree on.
    Stage(NamespaceId),
}

/// How to make a superblock.
#[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
pub struct Recipe {
    pub fstype: Text,
    pub source: Text,
    pub flags: SuperFlags,
    /// With ids as whoever writes them sees them.
    pub options: Vec<Text>,
    pub owner: Option<UserId>,
    /// The ids to make files as, where the restoring process's own will not do.
    pub creator: Option<(u32, u32)>,
}

/// A directory of a source, which an overlay's options name as `path`.
#[derive(Clone, Debug)]
pub struct Layer {
    pub path: Text,
    pub source: Name,
    pub below: Text,
}

/// A mountpoint: a path below the root of a mount.
#[derive(Clone, Debug)]
pub struct Place {
    pub parent: Name,
    pub path: Text,
}

/// What to do if a mountpoint is not there.
#[derive(Clone, Debug)]
pub enum IfMissing {
    Fail,
    /// Leave the mount out, since this kernel has no such file.
    Skip,
    /// Make it, at this place in the supplied source.
    Create(Place),
}

#[derive(Clone, Debug)]
pub enum Step {
    /// Gives a supplied directory the saved content of a volume.
    Refill {
        mount: MountId,
        path: Text,
        allow_devices: bool,
    },
    /// Makes a namespace for a tree to move into.
    Reserve {
        namespace: NamespaceId,
        owner: Option<UserId>,
    },
    /// Makes the scratch tmpfs where sources and anchors wait: detached, or in a staging namespace.
    OpenYard {
        detached: bool,
        owner: Option<UserId>,
    },
    Supply {
        name: Name,
        path: Text,
        recursive: bool,
    },
    /// The same for the mount that lies under `depth` others there.
    SupplyCovered {
        name: Name,
        path: Text,
        depth: usize,
    },
    /// Makes a superblock, and parks it.
    Create {
        name: Name,
        mount: MountId,
        recipe: Box<Recipe>,
    },
    /// The same, by `mount(2)` in a process of its owner that sees only `layers`.
    CreateInside {
        name: Name,
        mount: MountId,
        recipe: Box<Recipe>,
        layers: Vec<Layer>,
    },
    Fill {
        name: Name,
        mount: MountId,
        creator: Option<(u32, u32)>,
        allow_devices: bool,
    },
    /// Has a plugin make a mount of the same kind as its mountpoint, and parks it.
    Plugin {
        name: Name,
        mount: MountId,
        at: Option<Place>,
    },
    /// Makes an empty file or directory, like its mountpoint, for a deleted one that CRIU did not record.
    StandIn {
        source: Name,
        mount: MountId,
        at: Place,
        creator: Option<(u32, u32)>,
    },
    /// With `optional`, a path that this kernel lacks leaves the mount out.
    Bind {
        name: Name,
        from: Place,
        recursive: bool,
        optional: bool,
    },
    /// Copies the yard from another user namespace, which locks every mount and flag in the copy.
    Lock,
    /// Binds the locked copy of a parked tree.
    BindLocked {
        mount: MountId,
    },
    /// Finds a mount that came along with another.
    Reach {
        name: Name,
        at: Place,
    },
    Flags {
        name: Name,
        flags: MountFlags,
    },
    Idmap {
        name: Name,
        maps: Box<IdMaps>,
    },
    Propagate {
        name: Name,
        how: Propagation,
        recursive: bool,
    },
    Join {
        name: Name,
        anchor: Name,
    },
    Park {
        name: Name,
    },
    /// `shield` is the same place in a peer of the parent. With it, the mount reaches none of the parent's peers and slaves.
    Attach {
        name: Name,
        at: Place,
        if_missing: IfMissing,
        shield: Option<Place>,
    },
    /// Makes a mount the root of a reserved namespace.
    Pivot {
        name: Name,
        namespace: NamespaceId,
    },
    /// Takes the finished tree, to be attached in an existing namespace.
    Deliver {
        name: Name,
    },
    OpenStage {
        namespace: NamespaceId,
    },
    /// Copies the staging namespace, and keeps of it only one tree. A shared root has to stay on its stage.
    Split {
        name: Name,
        namespace: NamespaceId,
        owner: Option<UserId>,
        keep_stage: bool,
    },
    /// Gives deleted files their old names, and deletes them again.
    Unlink {
        name: Name,
        mount: MountId,
        creator: Option<(u32, u32)>,
    },
    /// Registers the entries of a binfmt_misc.
    Register {
        name: Name,
        mount: MountId,
    },
    Seal {
        name: Name,
        flags: SuperFlags,
    },
}

impl Step {
    /// The mount that it makes or changes, and the one other that it needs open.
    pub fn names(&self) -> [Option<Name>; 2] {
        use Step::*;
        match self {
            Refill { .. } | Reserve { .. } | OpenYard { .. } | Lock => [None, None],
            Bind { name, from: at, .. } | Reach { name, at } | Attach { name, at, .. } => {
                [Some(*name), Some(at.parent)]
            }
            Plugin { name, at, .. } => [Some(*name), at.as_ref().map(|at| at.parent)],
            StandIn { mount, at, .. } => [Some(Name::Mount(*mount)), Some(at.parent)],
            BindLocked { mount } => [Some(Name::Mount(*mount)), None],
            OpenStage { namespace } => [Some(Name::Stage(*namespace)), None],
            Split { name, namespace, .. } => [Some(*name), Some(Name::Stage(*namespace))],
            Supply { name, .. }
            | SupplyCovered { name, .. }
            | Create { name, .. }
            | CreateInside { name, .. }
            | Fill { name, .. }
            | Flags { name, .. }
            | Idmap { name, .. }
            | Propagate { name, .. }
            | Join { name, .. }
            | Park { name }
            | Pivot { name, .. }
            | Deliver { name }
            | Unlink { name, .. }
            | Register { name, .. }
            | Seal { name, .. } => [Some(*name), None],
        }
    }

    /// What it does, as an imperative.
    pub fn describe(&self, tree: &Tree) -> String {
        use Step::*;
        let show = |name: &Name| match name {
            Name::Mount(id) | Name::Unlocked(id) => tree.mount(*id).to_string(),
            other => other.to_string(),
        };
        let place = |at: &Place| {
            if at.path.is_empty() { show(&at.parent) } else { format!("{:?} of {}", at.path, show(&at.parent)) }
        };
        let owned =
            |owner: &Option<UserId>| owner.map(|owner| format!(", in user namespace {owner}")).unwrap_or_default();
        let with_submounts = |recursive: &bool| if *recursive { ", with its submounts" } else { "" };
        match self {
            Refill { mount, path, .. } => format!("refill {path:?} with the content of {}", tree.mount(*mount)),
            Reserve { namespace, owner } => format!("make mount namespace {namespace}{}", owned(owner)),
            OpenYard { detached: true, .. } => "make a detached yard".into(),
            OpenYard { owner, .. } => format!("make a yard in a private staging namespace{}", owned(owner)),
            Supply { name, path, recursive } => {
                format!("bind the host's {path:?} as {name}{}", with_submounts(recursive))
            }
            SupplyCovered { name, path, depth } => {
                format!("bind what lies {depth} below the host's {path:?} as {name}")
            }
            Create { name, mount, recipe } | CreateInside { name, mount, recipe, .. } => {
                let Recipe { fstype, options, owner, .. } = &**recipe;
                format!(
                    "make a {fstype} for {} as {name}, with options {:?}{}",
                    tree.mount(*mount),
                    options::join(options),
                    owned(owner)
                )
            }
            Fill { mount, .. } => {
                let mount = tree.mount(*mount);
                format!(
                    "fill the file system of {mount} from {:?}",
                    tree.superblock(mount).archive.clone().unwrap_or_default()
                )
            }
            Plugin { mount, .. } => format!("have a plugin restore {}", tree.mount(*mount)),
            StandIn { mount, .. } => format!("make an empty stand-in for the deleted source of {}", tree.mount(*mount)),
            Bind { name, from, recursive, .. } => {
                format!("bind {} as {}{}", place(from), show(name), with_submounts(recursive))
            }
            Lock => "lock the parked mounts, by copying them from another user namespace".into(),
            BindLocked { mount } => format!("bind the locked copy of {}", tree.mount(*mount)),
            Reach { name, .. } => format!("find {}", show(name)),
            Flags { name, flags } => format!("give {} the flags {flags}", show(name)),
            Idmap { name, maps } => format!("map the ids of {}: {maps}", show(name)),
            Propagate { name, how, recursive } => format!("make {} {how}{}", show(name), with_submounts(recursive)),
            Join { name, anchor } => format!("put {} in the peer group of {anchor}", show(name)),
            Park { name } => format!("park {} in the yard", show(name)),
            Attach { name, at, shield, .. } => {
                format!(
                    "attach {} on {}{}",
                    show(name),
                    show(&at.parent),
                    if shield.is_some() { ", without propagation" } else { "" }
                )
            }
            Pivot { name, namespace } => format!("attach {} as the root of namespace {namespace}", show(name)),
            Deliver { name } => format!("take the tree below {} for the target namespace", show(name)),
            OpenStage { namespace } => format!("make a stage for namespace {namespace}"),
            Split { namespace, .. } => {
                format!("copy the staging namespace as namespace {namespace}, and drop all but its tree")
            }
            Unlink { mount, .. } => {
                format!("delete again the deleted sources in the file system of {}", tree.mount(*mount))
            }
            Register { mount, .. } => format!("register the entries of {}", tree.mount(*mount)),
            Seal { name, .. } => format!("make the superblock of {name} read-only"),
        }
    }
}

/// Also its name in the yard.
impl fmt::Display for Name {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Mount(id) => write!(out, "mount-{id}"),
            Self::Unlocked(id) => write!(out, "unlocked-{id}"),
            Self::Source(index) => write!(out, "source-{index}"),
            Self::Anchor(index) => write!(out, "anchor-{index}"),
            Self::Stage(id) => write!(out, "stage-{id}"),
        }
    }
}

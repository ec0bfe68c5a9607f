//! One table: how each type of file system is saved and made again.

mod overlay;

pub use self::overlay::{Layer, Role, is_covered_by, layers};
use crate::model::{Mount, Snapshot, Tree, ViewKind, options};
use crate::text::{Text, number};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Its files are archived.
    Content,
    /// Each mount makes a new view of the kernel, so its options are all there is to save.
    View,
    /// The same, but it can hold things, which cannot be carried.
    Empty {
        holds: &'static str,
    },
    /// The kernel has one for each net namespace or hierarchy: it is mounted afresh even if the host has it too.
    Singleton,
    /// The kernel has just one, and mounting it with options would change the host's.
    HostWide,
    Binfmt,
    Overlay,
    /// It cannot be made again, for this reason.
    Blocked(&'static str),
}

#[derive(Debug)]
pub struct Filesystem {
    pub name: &'static str,
    /// Its number in CRIU's mount records.
    pub criu_code: u32,
    pub method: Method,
    /// The kind of namespace that it shows.
    pub shows: Option<ViewKind>,
    /// The options that an image may give it. Others could name something of the host's.
    pub options: &'static [&'static str],
}

pub const CRIU_UNSUPPORTED: u32 = 0;
/// The type is then named in the record.
pub const CRIU_AUTO: u32 = 16;

const fn row(name: &'static str, criu_code: u32, method: Method, options: &'static [&'static str]) -> Filesystem {
    Filesystem { name, criu_code, method, shows: None, options }
}

impl Filesystem {
    const fn showing(mut self, kind: ViewKind) -> Self {
        self.shows = Some(kind);
        self
    }

    /// Whether mounting it a second time gives the same superblock.
    pub fn is_found_again(&self) -> bool {
        matches!(self.method, Method::Singleton | Method::HostWide | Method::Binfmt)
            || self.shows == Some(ViewKind::Ipc)
    }

    pub fn accepts(&self, option: &[u8]) -> bool {
        let name = options::name(option);
        let for_security_module = options::is_context(name) || name.starts_with(b"smackfs");
        for_security_module || self.options.iter().any(|known| known.as_bytes() == name)
    }
}

const TMPFS_OPTIONS: &[&str] = &[
    "size",
    "nr_blocks",
    "nr_inodes",
    "mode",
    "uid",
    "gid",
    "huge",
    "mpol",
    "inode32",
    "inode64",
    "noswap",
    "casefold",
    "strict_encoding",
    "quota",
    "usrquota",
    "grpquota",
    "usrquota_block_hardlimit",
    "usrquota_inode_hardlimit",
    "grpquota_block_hardlimit",
    "grpquota_inode_hardlimit",
];
const OVERLAY_OPTIONS: &[&str] = &[
    "lowerdir",
    "lowerdir+",
    "datadir+",
    "upperdir",
    "workdir",
    "default_permissions",
    "redirect_dir",
    "index",
    "uuid",
    "nfs_export",
    "xino",
    "metacopy",
    "verity",
    "volatile",
    "fsync",
    "userxattr",
];
const BPF_OPTIONS: &[&str] =
    &["uid", "gid", "mode", "delegate_cmds", "delegate_maps", "delegate_progs", "delegate_attachs"];
const HUGETLBFS_OPTIONS: &[&str] = &["uid", "gid", "mode", "nr_inodes", "pagesize", "size", "min_size"];
const FUSE: Method = Method::Blocked("a process serves it through FUSE");

const TABLE: &[Filesystem] = &[
    row("tmpfs", 5, Method::Content, TMPFS_OPTIONS),
    row("ramfs", CRIU_AUTO, Method::Content, &["mode"]),
    row("proc", 1, Method::View, &["gid", "hidepid", "subset"]).showing(ViewKind::Pid),
    row("devpts", 6, Method::View, &["uid", "gid", "mode", "ptmxmode", "max", "newinstance"]),
    row("mqueue", 14, Method::Empty { holds: "message queues" }, &[]).showing(ViewKind::Ipc),
    row("bpf", CRIU_AUTO, Method::Empty { holds: "pinned objects" }, BPF_OPTIONS),
    row("hugetlbfs", CRIU_AUTO, Method::Empty { holds: "files" }, HUGETLBFS_OPTIONS),
    row("sysfs", 2, Method::Singleton, &[]).showing(ViewKind::Net),
    row("cgroup", 12, Method::Singleton, &[]).showing(ViewKind::Cgroup),
    row("cgroup2", 23, Method::Singleton, &[]).showing(ViewKind::Cgroup),
    row("devtmpfs", 3, Method::HostWide, &[]),
    row("pstore", 8, Method::HostWide, &[]),
    row("securityfs", 9, Method::HostWide, &[]),
    row("fusectl", 10, Method::HostWide, &[]),
    row("debugfs", 11, Method::HostWide, &[]),
    row("tracefs", 19, Method::HostWide, &[]),
    row("configfs", CRIU_AUTO, Method::HostWide, &[]),
    row("efivarfs", CRIU_AUTO, Method::HostWide, &[]),
    row("selinuxfs", CRIU_AUTO, Method::HostWide, &[]),
    row("binfmt_misc", 4, Method::Binfmt, &[]),
    row("overlay", 17, Method::Overlay, OVERLAY_OPTIONS),
    row("fuse", 15, FUSE, &[]),
    row("fuseblk", CRIU_UNSUPPORTED, FUSE, &[]),
    row("autofs", 18, Method::Blocked("a daemon serves it"), &[]),
    row("nsfs", CRIU_UNSUPPORTED, Method::Blocked("it is a bound namespace file"), &[]),
    row("pidfs", CRIU_UNSUPPORTED, Method::Blocked("it is a bound process descriptor"), &[]),
];

/// The row for a type; a subtype such as `fuse.sshfs` has that of its main type.
pub fn lookup(fstype: &[u8]) -> Option<&'static Filesystem> {
    let main = fstype.split(|&byte| byte == b'.').next()?;
    TABLE.iter().find(|row| row.name.as_bytes() == main)
}

pub fn method(fstype: &[u8]) -> Option<Method> {
    lookup(fstype).map(|row| row.method)
}

pub fn by_criu_code(code: u32) -> Option<&'static Filesystem> {
    TABLE.iter().find(|row| row.criu_code == code && !matches!(code, CRIU_AUTO | CRIU_UNSUPPORTED))
}

/// Whether a mount of this type belongs to the tree, and shows no namespace of the host's.
pub fn is_the_trees(snapshot: &Snapshot, fstype: &[u8]) -> bool {
    lookup(fstype).and_then(|row| row.shows).is_none_or(|kind| snapshot.own.contains(&kind))
}

/// Whether `--enable-fs` names the type.
pub fn is_enabled(enabled: &[Text], fstype: &[u8]) -> bool {
    enabled.iter().any(|name| **name == *fstype || &**name == b"all")
}

/// A bind of one pty, which exists only while its other end is open.
pub fn is_terminal(tree: &Tree, mount: &Mount) -> bool {
    &*tree.superblock(mount).fstype == b"devpts" && mount.root.get(1..).and_then(number::<u32>).is_some()
}

/// Whether the files of this type depend on how the kernel was built.
pub fn varies_by_kernel(fstype: &[u8]) -> bool {
    matches!(fstype, b"proc" | b"sysfs")
}

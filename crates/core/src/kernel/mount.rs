//! The mount calls that work on descriptors: `fsopen`, `open_tree`, `move_mount` and `mount_setattr`.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, FsPickFlags, MountAttrFlags, MoveMountFlags, OpenTreeFlags};

use super::check;
use crate::error::{Cause, Context, Result};
use crate::model::{MountFlags, SuperFlags, options};
use crate::text::Text;

/// The longest value that `fsconfig` takes.
pub const LONGEST_VALUE: usize = 255;

const BY_FD: MoveMountFlags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH.union(MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH);

/// The caller's namespaces decide who owns the superblock, and which kernel objects it shows.
pub fn open_context(fstype: &[u8]) -> Result<OwnedFd> {
    mount::fsopen(fstype, FsOpenFlags::FSOPEN_CLOEXEC)
        .cannot(|| format!("open a file system of type {}", Text::from(fstype)))
}

/// Makes the superblock, and a detached mount of it.
pub fn create(context: OwnedFd, source: &[u8], flags: SuperFlags, options: &[Text]) -> Result<OwnedFd> {
    let explain = |errno: io::Errno, step: &dyn std::fmt::Display| {
        let mut message = [0; 1024];
        let said = io::read(&context, &mut message).ok().and_then(|length| message.get(2..length));
        let said =
            said.map(|said| format!(" (the kernel says: {})", Text::from(said.trim_ascii()))).unwrap_or_default();
        errno.explain(format!("{step}{said}"))
    };
    mount::fsconfig_set_string(&context, c"source", source)
        .map_err(|errno| explain(errno, &"the source is refused"))?;
    for option in flags.words().map(Text::from).chain(options.iter().cloned()) {
        let name = options::name(&option);
        match options::value(&option) {
            Some(value) if options::is_context(name) => {
                mount::fsconfig_set_string(&context, name, options::unquote(value))
            }
            Some(value) => mount::fsconfig_set_string(&context, name, value),
            None => mount::fsconfig_set_flag(&context, name),
        }
        .map_err(|errno| explain(errno, &format!("the option {option} is refused")))?;
    }
    mount::fsconfig_create(&context).map_err(|errno| explain(errno, &"making the superblock failed"))?;
    mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())
        .map_err(|errno| explain(errno, &"fsmount failed"))
}

/// An empty, detached tmpfs for mountsnap's own use.
pub fn scratch() -> Result<OwnedFd> {
    create(open_context(b"tmpfs")?, b"mountsnap", SuperFlags::default(), &["mode=755".into(), "nr_inodes=0".into()])
}

/// A detached bind of `source`. Closing it unmounts it.
pub fn clone(source: impl AsFd, recursive: bool) -> io::Result<OwnedFd> {
    let mut flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    flags.set(OpenTreeFlags::AT_RECURSIVE, recursive);
    mount::open_tree(source, c"", flags)
}

pub fn attach(mount: impl AsFd, mountpoint: impl AsFd) -> io::Result<()> {
    mount::move_mount(mount, c"", mountpoint, c"", BY_FD)
}

/// Gives a private `mount` the peer group and the master of `anchor`.
pub fn join_group(anchor: impl AsFd, mount: impl AsFd) -> io::Result<()> {
    mount::move_mount(anchor, c"", mount, c"", BY_FD | MoveMountFlags::MOVE_MOUNT_SET_GROUP)
}

/// Makes the superblock read-only.
pub fn seal(mount: impl AsFd) -> io::Result<()> {
    let context = mount::fspick(mount, c"", FsPickFlags::FSPICK_EMPTY_PATH | FsPickFlags::FSPICK_CLOEXEC)?;
    mount::fsconfig_set_flag(&context, c"ro")?;
    mount::fsconfig_reconfigure(&context)
}

/// The kernel's `struct mount_attr`.
#[repr(C)]
#[derive(Default)]
struct Attributes {
    set: u64,
    clear: u64,
    propagation: u64,
    user_namespace: u64,
}

const IDMAP: u64 = MountAttrFlags::MOUNT_ATTR_IDMAP.bits() as u64;

fn set_attributes(mount: BorrowedFd, attributes: &Attributes) -> io::Result<()> {
    let (fd, size) = (mount.as_raw_fd(), size_of::<Attributes>());
    // SAFETY: the kernel reads `size` bytes of `attributes`, and the empty string.
    check(unsafe { libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), libc::AT_EMPTY_PATH, attributes, size) })
        .map(drop)
}

/// Gives the mount exactly these flags.
pub fn set_flags(mount: impl AsFd, flags: MountFlags) -> io::Result<()> {
    use MountAttrFlags as Attr;
    let mut set = match flags {
        _ if flags.contains(MountFlags::NOATIME) => Attr::MOUNT_ATTR_NOATIME,
        _ if flags.contains(MountFlags::RELATIME) => Attr::MOUNT_ATTR_RELATIME,
        _ => Attr::MOUNT_ATTR_STRICTATIME,
    };
    let mut clear = Attr::MOUNT_ATTR__ATIME;
    for (flag, attribute) in [
        (MountFlags::READ_ONLY, Attr::MOUNT_ATTR_RDONLY),
        (MountFlags::NOSUID, Attr::MOUNT_ATTR_NOSUID),
        (MountFlags::NODEV, Attr::MOUNT_ATTR_NODEV),
        (MountFlags::NOEXEC, Attr::MOUNT_ATTR_NOEXEC),
        (MountFlags::NODIRATIME, Attr::MOUNT_ATTR_NODIRATIME),
        (MountFlags::NOSYMFOLLOW, Attr::MOUNT_ATTR_NOSYMFOLLOW),
    ] {
        *(if flags.contains(flag) { &mut set } else { &mut clear }) |= attribute;
    }
    set_attributes(
        mount.as_fd(),
        &Attributes { set: set.bits().into(), clear: clear.bits().into(), ..Default::default() },
    )
}

pub(super) fn propagate(mount: impl AsFd, how: mount::MountPropagationFlags) -> io::Result<()> {
    set_attributes(mount.as_fd(), &Attributes { propagation: how.bits().into(), ..Default::default() })
}

/// Maps the ids of a mount that has never been attached through those of a user namespace.
pub fn set_idmap(mount: impl AsFd, user: impl AsFd) -> io::Result<()> {
    let user_namespace = user.as_fd().as_raw_fd() as u64;
    set_attributes(mount.as_fd(), &Attributes { set: IDMAP, user_namespace, ..Default::default() })
}

/// A detached bind of an idmapped mount that shows the real owners.
pub fn clone_without_idmap(source: impl AsFd) -> io::Result<OwnedFd> {
    const SYS_OPEN_TREE_ATTR: libc::c_long = 467;
    let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
    let attributes = Attributes { clear: IDMAP, ..Default::default() };
    let (fd, size) = (source.as_fd().as_raw_fd(), size_of::<Attributes>());
    // SAFETY: the kernel reads `size` bytes of `attributes`, and the empty string.
    let clone = check(unsafe { libc::syscall(SYS_OPEN_TREE_ATTR, fd, c"".as_ptr(), flags.bits(), &attributes, size) })?;
    // SAFETY: the descriptor is new, so nothing else owns it.
    Ok(unsafe { OwnedFd::from_raw_fd(clone as i32) })
}

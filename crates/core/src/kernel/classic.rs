//! `mount(2)` and `umount2`, which every kernel has. Their paths lead through `/proc/self/fd`, so they too work by
//! descriptor, and on covered mounts.

use std::ffi::CString;
use std::fmt;
use std::os::fd::AsFd;

use rustix::io::{self, Errno};
use rustix::mount::{self, MountPropagationFlags, UnmountFlags};

use super::procfs::Proc;
use crate::model::{MountFlags, SuperFlags, options};
use crate::text::Text;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Propagation {
    Private,
    Slave,
    Shared,
    Unbindable,
}

impl fmt::Display for Propagation {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_lowercase())
    }
}

fn bits(flags: u32) -> mount::MountFlags {
    mount::MountFlags::from_bits_retain(flags)
}

/// Mounts a new file system on `target`.
pub fn create(
    proc: &Proc,
    target: impl AsFd,
    fstype: &[u8],
    source: &[u8],
    flags: SuperFlags,
    options: &[Text],
) -> io::Result<()> {
    let options = CString::new(options::join(options).to_vec()).map_err(|_| Errno::INVAL)?;
    // The kernel would cut longer options short without a word.
    if options.as_bytes().len() >= 4096 {
        return Err(Errno::TOOBIG);
    }
    let options = Some(options.as_c_str()).filter(|options| !options.is_empty());
    mount::mount(source, proc.path_to(&target)?, fstype, bits(flags.bits()), options)
}

/// Mounts an empty tmpfs for mountsnap's own use.
pub fn scratch(proc: &Proc, target: impl AsFd) -> io::Result<()> {
    create(proc, target, b"tmpfs", b"mountsnap", SuperFlags::default(), &["mode=755".into(), "nr_inodes=0".into()])
}

pub fn bind(proc: &Proc, source: impl AsFd, target: impl AsFd, recursive: bool) -> io::Result<()> {
    let call = if recursive { mount::mount_bind_recursive } else { mount::mount_bind };
    call(proc.path_to(&source)?, proc.path_to(&target)?)
}

pub fn relocate(proc: &Proc, mount: impl AsFd, target: impl AsFd) -> io::Result<()> {
    mount::mount_move(proc.path_to(&mount)?, proc.path_to(&target)?)
}

/// Gives the mount exactly these flags.
pub fn set_flags(proc: &Proc, mount: impl AsFd, flags: MountFlags) -> io::Result<()> {
    mount::mount_remount(proc.path_to(&mount)?, bits(flags.with_strictatime()) | mount::MountFlags::BIND, c"")
}

/// Gives the superblock these flags.
pub fn set_super_flags(proc: &Proc, mount: impl AsFd, flags: SuperFlags) -> io::Result<()> {
    mount::mount_remount(proc.path_to(&mount)?, bits((flags - SuperFlags::DIRSYNC).bits()), c"")
}

pub fn propagate(proc: &Proc, mount: impl AsFd, how: Propagation, recursive: bool) -> io::Result<()> {
    let mut flags = match how {
        Propagation::Private => MountPropagationFlags::PRIVATE,
        Propagation::Slave => MountPropagationFlags::DOWNSTREAM,
        Propagation::Shared => MountPropagationFlags::SHARED,
        Propagation::Unbindable => MountPropagationFlags::UNBINDABLE,
    };
    flags.set(MountPropagationFlags::REC, recursive);
    mount::mount_change(proc.path_to(&mount)?, flags)
}

/// Lazily unmounts the top of the stack at `place`. Its children come loose from it, unless they are locked.
pub fn unmount(proc: &Proc, place: impl AsFd) -> io::Result<()> {
    mount::unmount(proc.path_to(&place)?, UnmountFlags::DETACH)
}

/// Whether the top of a stack is locked to its parent. Our descriptor keeps it busy, so nothing changes.
pub fn is_locked(proc: &Proc, mount: impl AsFd) -> io::Result<bool> {
    match mount::unmount(proc.path_to(&mount)?, UnmountFlags::EXPIRE) {
        Err(Errno::INVAL) => Ok(true),
        Err(Errno::BUSY) => Ok(false),
        other => other.map(|()| false),
    }
}

/// Which flags are locked, found by trying to change them: use it only in a private copy of a namespace.
pub fn locked_flags(proc: &Proc, mount: impl AsFd, flags: MountFlags) -> io::Result<Option<MountFlags>> {
    let refused = |tried| match set_flags(proc, &mount, tried) {
        Err(Errno::PERM) => Ok(true),
        other => other.map(|()| false),
    };
    // Whatever locks a flag locks the atime mode too.
    let other_atime = if flags.contains(MountFlags::NODIRATIME) {
        flags - MountFlags::NODIRATIME
    } else {
        flags | MountFlags::NODIRATIME
    };
    if !refused(other_atime)? {
        return Ok(None);
    }
    let mut locked = MountFlags::default();
    for flag in [MountFlags::READ_ONLY, MountFlags::NOSUID, MountFlags::NODEV, MountFlags::NOEXEC] {
        if flags.contains(flag) && refused(flags - flag)? {
            locked = locked | flag;
        }
    }
    Ok(Some(locked))
}

/// Makes `root` the root of this process's namespace, and unmounts all else. The old root waits at `put_old` below it.
pub fn pivot(proc: &Proc, root: impl AsFd, old_root: impl AsFd, put_old: &str) -> io::Result<()> {
    rustix::process::fchdir(&root)?;
    rustix::process::pivot_root(".", put_old)?;
    // Unmounting a shared mount would unmount in its peers as well.
    propagate(proc, &old_root, Propagation::Private, true)?;
    unmount(proc, old_root)
}

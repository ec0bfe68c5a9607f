//! The cgroup that a container without a cgroup namespace is shown.

use crate::kernel::procfs::Proc;
use crate::model::{Superblock, Tree, path};
use crate::plan::is_same_hierarchy;
use crate::text::{Text, split_once};

pub fn is_cgroup(superblock: &Superblock) -> bool {
    matches!(&*superblock.fstype, b"cgroup" | b"cgroup2")
}

/// The host's directory for the cgroup `name` in the hierarchy of `wanted`, if it exists.
pub fn find(host: &Tree, wanted: &Superblock, name: &[u8]) -> Option<Text> {
    let name = path::normalize(name)?;
    host.all().filter(|mount| is_same_hierarchy(wanted, host.superblock(mount))).find_map(|mount| {
        let directory = path::join(&mount.mountpoint, path::below(&name, &mount.root)?);
        (host.resolve(&directory).device == mount.device && directory.as_path().is_dir()).then_some(directory)
    })
}

/// The name of this process's cgroup in the hierarchy of `wanted`.
pub fn own(proc: &Proc, wanted: &Superblock) -> Option<Text> {
    proc.read("self/cgroup").ok()?.split(|&byte| byte == b'\n').find_map(|line| {
        let (controllers, name) = split_once(split_once(line, b':')?.1, b':')?;
        let is_wanted = match controllers.split(|&byte| byte == b',').next()? {
            b"" => &*wanted.fstype == b"cgroup2",
            first => wanted.options.iter().any(|option| **option == *first),
        };
        is_wanted.then(|| name.into())
    })
}

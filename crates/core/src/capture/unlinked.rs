//! Counts the files that exist only because the tree has them open or mapped. No archive can hold them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rustix::fs::{major, minor};

use super::tasks::Members;
use crate::kernel::procfs::Proc;
use crate::model::{Device, Snapshot};
use crate::report::{Code, Finding};
use crate::text::{number, split_once};

const DELETED: &[u8] = b" (deleted)";

/// A process that has gone or cannot be read holds nothing that we could have saved.
pub fn find(proc: &Proc, members: &Members, kept: &Snapshot) -> Vec<Finding> {
    let mut inodes = BTreeMap::<Device, BTreeSet<u64>>::new();
    for pid in members.tree.iter().chain(&members.visitors).map(|thread| thread.pid).collect::<BTreeSet<_>>() {
        let paths =
            proc.numbers(&format!("{pid}/fd")).unwrap_or_default().into_iter().map(|fd| format!("{pid}/fd/{fd}"));
        // Only what is deleted is looked at, since a frozen server could make a look at its files hang.
        let open = paths
            .filter(|path| proc.link(path).is_ok_and(|target| target.ends_with(DELETED)))
            .filter_map(|path| proc.stat(&path).ok());
        let open = open
            .filter(|stat| stat.st_nlink == 0)
            .map(|stat| (Device::new(major(stat.st_dev), minor(stat.st_dev)), stat.st_ino));
        let maps = proc.read(&format!("{pid}/maps")).unwrap_or_default();
        let mapped = maps.split(|&byte| byte == b'\n').filter(|line| line.ends_with(DELETED)).filter_map(mapped_file);
        for (device, inode) in open.chain(mapped) {
            inodes.entry(device).or_default().insert(inode);
        }
    }
    let is_saved =
        |mount: &&crate::model::Mount| kept.superblock(mount).archive.is_some() || mount.extra.volume.is_some();
    let first_mounts: HashMap<_, _> = kept
        .mounts
        .iter()
        .rev()
        .filter(|mount| inodes.contains_key(&mount.device))
        .filter(is_saved)
        .map(|mount| (mount.device, mount))
        .collect();
    let finding = |(device, inodes): (Device, BTreeSet<u64>)| {
        let message = format!("unlinked files that the tree holds open, which are not saved: {}", inodes.len());
        Some(Finding::about(first_mounts.get(&device)?, Code::UnlinkedFiles, message))
    };
    inodes.into_iter().filter_map(finding).collect()
}

fn mapped_file(line: &[u8]) -> Option<(Device, u64)> {
    let mut fields = line.split(|&byte| byte == b' ').skip(3);
    let hex = |digits| u32::from_str_radix(str::from_utf8(digits).ok()?, 16).ok();
    let (major, minor) = split_once(fields.next()?, b':')?;
    Some((Device::new(hex(major)?, hex(minor)?), number(fields.next()?)?))
}

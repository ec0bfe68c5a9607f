//! The flags that each mount gets, given those that its source imposes.

use std::collections::{HashMap, HashSet};

use super::Draft;
use crate::model::MountFlags;
use crate::report::Code;

impl Draft<'_> {
    /// Settles the flags of every mount, and which of them are locked.
    pub(super) fn find_flags(&mut self) {
        let owners: HashMap<_, _> =
            self.tree.snapshot.namespaces.iter().map(|namespace| (namespace.id, namespace.owner)).collect();
        let mut told = HashSet::new();
        for mount in self.mounts() {
            let (mut flags, mut locked) = (mount.flags, mount.extra.locked_flags.map(|locked| locked & mount.flags));
            if let Some(holder) = self.origins.holder(mount) {
                // What enters a user namespace is locked as it is, and what the operator made read-only stays so.
                let is_sandboxed = owners[&mount.namespace].is_some();
                let imposed =
                    holder.flags & if is_sandboxed { MountFlags::RESTRICTIONS } else { MountFlags::READ_ONLY };
                flags = flags | imposed;
                if self.copies_host {
                    flags = (flags - MountFlags::ATIME) | (holder.flags & MountFlags::ATIME);
                }
                let to_lock = if locked.is_some() || self.tree.snapshot.written_by_criu {
                    imposed
                } else {
                    imposed - mount.flags
                };
                if is_sandboxed && to_lock != MountFlags::default() {
                    locked = Some(locked.unwrap_or_default() | to_lock);
                }
                if flags != mount.flags {
                    self.excused.insert(mount.id);
                    if told.insert((holder.id, mount.flags.bits())) {
                        self.warn(
                            mount,
                            Code::FlagsDiffer,
                            format!("keeps the flags of its source, so it is {flags} instead of {}", mount.flags),
                        );
                    }
                }
            }
            self.flags.insert(mount.id, (flags, locked));
        }
    }
}

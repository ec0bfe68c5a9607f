//! What gives power over the host needs the operator's leave.

use std::collections::HashMap;

use super::Draft;
use crate::error::{Error, ErrorKind};
use crate::filesystems::{self, Method};
use crate::model::MountFlags;
use crate::restore::Allow;

impl Draft<'_> {
    /// Refuses each mount that would give power over the host, unless that is allowed.
    pub(super) fn check_powers(&mut self) {
        let allows = |kind| self.options.allow.contains(&kind) || self.identity.base.is_some();
        let owners: HashMap<_, _> =
            self.tree.snapshot.namespaces.iter().map(|namespace| (namespace.id, namespace.owner)).collect();
        let mut refused = Vec::new();
        for mount in self.mounts().into_iter().filter(|mount| self.origins.of.contains_key(&mount.id)) {
            let superblock = self.tree.superblock(mount);
            let Some(row) = filesystems::lookup(&superblock.fstype) else { continue };
            if !self.origins.is_made(mount) && !self.origins.unasked.contains(&mount.id) {
                continue;
            }
            let is_the_hosts = match row.method {
                Method::Singleton | Method::HostWide => true,
                Method::Binfmt => superblock.owner.is_none(),
                _ => row.shows.is_some_and(|kind| !self.has_own(kind)),
            };
            // In a user namespace nobody is the host's root, so there is little that such a view lets them write.
            let is_writable = !mount.flags.contains(MountFlags::READ_ONLY) && owners[&mount.namespace].is_none();
            let is_peer = mount.shared.is_some_and(|group| self.tree.snapshot.host_groups.contains(&group))
                && !self.origins.is_made(mount);
            let delegates = superblock.options.iter().any(|option| option.starts_with(b"delegate_"));
            let mut refuse = |why: String, flag| {
                refused.push(
                    Error::new(ErrorKind::NotAllowed, format!("cannot restore {mount}"))
                        .cause(why)
                        .remedy(format!("if you trust the image, pass --allow {flag}")),
                );
            };
            if (is_the_hosts && is_writable || is_peer || delegates) && !allows(Allow::HostViews) {
                refuse(format!("this {} gives write access to what the host shares", row.name), "host-views");
            }
            if row.name == "devtmpfs" && !mount.flags.contains(MountFlags::NODEV) && !allows(Allow::Devices) {
                refuse("it gives access to all the host's devices".into(), "devices");
            }
        }
        self.problems.append(&mut refused);
    }
}

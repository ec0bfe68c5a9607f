//! The kernel's mountinfo format.

use std::collections::HashSet;

use crate::error::{Error, ErrorKind, Result};
use crate::model::{
    Device, Extra, Idmapping, Mount, MountFlags, MountId, Namespace, NamespaceId, PeerGroup, Snapshot, Superblock,
    options,
};
use crate::text::{Text, number, split_once, unescape_octal};

/// Adds the namespace that `text` describes to `snapshot`.
///
/// A process whose root is a plain directory sees no mount at `/`. A stand-in for it then holds the others.
pub fn add(snapshot: &mut Snapshot, id: NamespaceId, text: &[u8]) -> Result<()> {
    let (first, mut listed) = (snapshot.mounts.len(), HashSet::new());
    for line in text.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()) {
        let malformed =
            || Error::new(ErrorKind::System, format!("cannot parse the mountinfo line {:?}", Text::from(line)));
        let (mount, fstype, super_options) = parse_line(id, line).ok_or_else(malformed)?;
        snapshot.superblocks.entry(mount.device).or_insert_with(|| {
            let (flags, options) = options::parse(super_options);
            let options = options.into_iter().filter(|option| &**option != b"seclabel").collect();
            Superblock { fstype: unescape(fstype), flags, options, ..Superblock::default() }
        });
        listed.insert(mount.id);
        snapshot.mounts.push(mount);
    }
    let is_top = |mount: &&Mount| mount.parent == mount.id || !listed.contains(&mount.parent);
    let top = snapshot.mounts[first..].iter().filter(is_top).min_by_key(|mount| mount.mountpoint.len());
    let top = top.ok_or_else(|| Error::new(ErrorKind::System, "mountinfo lists no mount"))?;
    let mut root = top.id;
    if &*top.mountpoint != b"/" {
        root = top.parent;
        let line = format!("{root} {root} 0:0 / / rw - none none rw");
        let (stand_in, ..) = parse_line(id, line.as_bytes()).expect("the line is well formed");
        snapshot.superblocks.entry(stand_in.device).or_default();
        snapshot.mounts.push(stand_in);
    }
    snapshot.namespaces.push(Namespace { id, root, owner: None, task_user: None });
    Ok(())
}

/// A snapshot of one namespace.
pub fn parse(text: &[u8]) -> Result<Snapshot> {
    let mut snapshot = Snapshot::default();
    add(&mut snapshot, NamespaceId(0), text)?;
    Ok(snapshot)
}

pub fn lists(text: &[u8], id: MountId) -> bool {
    let start = format!("{id} ");
    text.split(|&byte| byte == b'\n').any(|line| line.starts_with(start.as_bytes()))
}

fn unescape(field: &[u8]) -> Text {
    unescape_octal(field, |_| true)
}

/// A mount, and the type and options of its superblock.
fn parse_line(namespace: NamespaceId, line: &[u8]) -> Option<(Mount, &[u8], &[u8])> {
    // Single spaces separate the fields, and the source may be empty.
    let mut fields = line.split(|&byte| byte == b' ');
    let (id, parent) = (MountId(number(fields.next()?)?), MountId(number(fields.next()?)?));
    let (major, minor) = split_once(fields.next()?, b':')?;
    let root = fields.next()?;
    let live_root = root.strip_suffix(b"//deleted");
    let mut mount = Mount {
        id,
        parent,
        namespace,
        device: Device::new(number(major)?, number(minor)?),
        root: unescape(live_root.unwrap_or(root)),
        deleted: live_root.is_some(),
        mountpoint: unescape(fields.next()?),
        source: Text::default(),
        flags: MountFlags::default(),
        shared: None,
        master: None,
        unbindable: false,
        extra: Extra::default(),
    };
    for word in fields.next()?.split(|&byte| byte == b',') {
        mount.flags = mount.flags | MountFlags::named(word).unwrap_or_default();
        if word == b"idmapped" {
            mount.extra.idmap = Some(Idmapping::Unknown);
        }
    }
    for tag in fields.by_ref().take_while(|tag| *tag != b"-") {
        match split_once(tag, b':') {
            Some((b"shared", group)) => mount.shared = Some(PeerGroup(number(group)?)),
            Some((b"master", group)) => mount.master = Some(PeerGroup(number(group)?)),
            _ => mount.unbindable |= tag == b"unbindable",
        }
    }
    let fstype = fields.next()?;
    mount.source = unescape(fields.next()?);
    Some((mount, fstype, fields.next()?))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Tree;

    #[test]
    fn awkward_fields_are_read() {
        let text = b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
            2 1 0:33 /a\\040b//deleted /m\\012\xff ro,nosuid,idmapped shared:4 master:2 propagate_from:1 - tmpfs  ro,sync,size=4k\n";
        let snapshot = parse(text).unwrap();
        let mount = &snapshot.mounts[1];
        assert_eq!((&*mount.root, mount.deleted, &*mount.mountpoint), (&b"/a b"[..], true, &b"/m\n\xff"[..]));
        assert_eq!((mount.flags.to_string(), mount.source.is_empty()), ("ro,nosuid".into(), true));
        assert_eq!(crate::model::compare::propagation(mount), "shared:4 master:2");
        assert_eq!(snapshot.mounts[0].device, Device(8 << 20 | 1));
        assert_eq!(snapshot.superblock(mount).flags.to_string(), "ro,sync");
    }

    #[test]
    fn a_chrooted_view_gets_a_root() {
        let snapshot = parse(b"5 3 0:1 / /proc rw - proc proc rw\n6 3 0:2 / /tmp rw - tmpfs t rw\n").unwrap();
        assert_eq!(Tree::new(&snapshot).unwrap().resolve(b"/tmp/x").id, MountId(6));
    }
}

//! Mounts in the order and at the depth that they are shown.

use std::collections::HashMap;

use mountsnap_core::examine::MountInfo;

/// Deeper rows are indented no further, or a tall stack of mounts would take the square of its height to print.
pub const DEEPEST_INDENT: usize = 64;

pub struct Row<'a> {
    pub mount: &'a MountInfo,
    pub depth: usize,
    /// The id of the row that it hangs from.
    pub parent: Option<u32>,
    /// Whether no sibling follows.
    pub is_last: bool,
}

pub fn list(mounts: &[MountInfo], is_wanted: impl Fn(&MountInfo) -> bool) -> Vec<Row<'_>> {
    let wanted = mounts.iter().filter(|mount| is_wanted(mount));
    wanted.map(|mount| Row { mount, depth: 0, parent: None, is_last: true }).collect()
}

/// Siblings go by id, as in findmnt. A mount whose parent is not wanted hangs from the nearest ancestor that is.
pub fn tree(mounts: &[MountInfo], is_wanted: impl Fn(&MountInfo) -> bool) -> Vec<Row<'_>> {
    let mut children = HashMap::<_, Vec<_>>::new();
    for mount in mounts.iter().filter(|mount| !mount.is_root) {
        children.entry(mount.parent).or_default().push(mount);
    }
    let mut pending: Vec<_> = mounts.iter().rev().filter(|mount| mount.is_root).map(|root| (root, 0, None)).collect();
    let (mut rows, mut last_child) = (Vec::<Row>::new(), HashMap::new());
    while let Some((mount, mut depth, mut parent)) = pending.pop() {
        if is_wanted(mount) {
            if let Some(sibling) = last_child.insert(parent, rows.len()) {
                rows[sibling].is_last = false;
            }
            rows.push(Row { mount, depth, parent, is_last: true });
            (depth, parent) = (depth + 1, Some(mount.id));
        }
        let mut below = children.remove(&mount.id).unwrap_or_default();
        below.sort_by_key(|child| child.id);
        pending.extend(below.into_iter().rev().map(|child| (child, depth, parent)));
    }
    rows
}

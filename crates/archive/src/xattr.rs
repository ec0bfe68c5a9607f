//! Which extended attributes are kept, and the ids inside them.

use crate::acl::{self, Acl};
use crate::entry::Xattrs;
use crate::error::{Error, Result};
use crate::sys::glob_matches;
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;

const CAPABILITY: &str = "security.capability";

/// Whether an id is a user's or a group's.
#[derive(Clone, Copy)]
pub(crate) enum IdKind {
    User,
    Group,
}

impl std::fmt::Display for IdKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::User => "uid",
            Self::Group => "gid",
        })
    }
}

pub(crate) fn is_acl(name: &OsStr) -> bool {
    name == acl::ACCESS || name == acl::DEFAULT
}

pub(crate) fn is_kept(name: &OsStr, include: &[OsString]) -> bool {
    name.as_bytes().starts_with(b"user.")
        || name == CAPABILITY
        || is_acl(name)
        || include.iter().any(|pattern| glob_matches(pattern.as_bytes(), name.as_bytes()))
}

/// Translates the ids of named users and groups in ACLs. A rule whose id becomes `None` is dropped.
pub(crate) fn map_acls(xattrs: &mut Xattrs, map: impl Fn(IdKind, u32) -> Result<Option<u32>>) -> Result<()> {
    for (_, value) in xattrs.iter_mut().filter(|(name, _)| is_acl(name)) {
        let mut rules = Vec::new();
        for mut rule in Acl::from_xattr(value)?.0 {
            let id = match rule.tag {
                acl::USER => map(IdKind::User, rule.id)?,
                acl::GROUP => map(IdKind::Group, rule.id)?,
                _ => Some(rule.id),
            };
            if let Some(id) = id {
                rule.id = id;
                rules.push(rule);
            }
        }
        *value = Acl(rules).to_xattr();
    }
    Ok(())
}

/// Translates the root id of a file capability. Version 2 has none, and is what a root id of 0 becomes.
pub(crate) fn map_capability(xattrs: &mut Xattrs, map: impl Fn(Option<u32>) -> Result<u32>) -> Result<()> {
    const VERSION_AT: usize = 3;
    const V2_BYTES: usize = 20;
    let Some(value) = xattrs.get_mut(OsStr::new(CAPABILITY)) else { return Ok(()) };
    let root = match (value.get(VERSION_AT), value.get(V2_BYTES..)) {
        (Some(2), Some([])) => map(None)?,
        (Some(3), Some(&[a, b, c, d])) => map(Some(u32::from_le_bytes([a, b, c, d])))?,
        _ => return Err(Error::damaged("a file capability is malformed")),
    };
    value.truncate(V2_BYTES);
    value[VERSION_AT] = if root == 0 { 2 } else { 3 };
    if root != 0 {
        value.extend(root.to_le_bytes());
    }
    Ok(())
}

//! POSIX ACLs, in the kernel's xattr form and as the text of pax records.

use crate::error::{Error, ErrorKind, Escaped, Result};
use std::collections::BTreeMap;
use std::fmt::Write;

pub(crate) const ACCESS: &str = "system.posix_acl_access";
pub(crate) const DEFAULT: &str = "system.posix_acl_default";

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const NO_ID: u32 = u32::MAX;
const OWNER: u16 = 1;
pub(crate) const USER: u16 = 2;
const OWNING_GROUP: u16 = 4;
pub(crate) const GROUP: u16 = 8;
const MASK: u16 = 16;
const OTHER: u16 = 32;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rule {
    pub tag: u16,
    pub id: u32,
    permissions: u16,
}

pub(crate) struct Acl(pub Vec<Rule>);

impl Acl {
    pub fn from_xattr(value: &[u8]) -> Result<Self> {
        let Some((rules, [])) = value.strip_prefix(&VERSION).map(<[u8]>::as_chunks::<8>) else {
            return Err(malformed());
        };
        let rule = |&[t0, t1, p0, p1, id @ ..]: &[u8; 8]| Rule {
            tag: u16::from_le_bytes([t0, t1]),
            permissions: u16::from_le_bytes([p0, p1]),
            id: u32::from_le_bytes(id),
        };
        Ok(Self(rules.iter().map(rule).collect()))
    }

    pub fn to_xattr(&self) -> Vec<u8> {
        let mut value = VERSION.to_vec();
        for rule in &self.0 {
            value.extend(rule.tag.to_le_bytes());
            value.extend(rule.permissions.to_le_bytes());
            value.extend(rule.id.to_le_bytes());
        }
        value
    }

    /// Whether a mode says as much.
    pub fn is_minimal(&self) -> bool {
        self.0.iter().all(|rule| matches!(rule.tag, OWNER | OWNING_GROUP | OTHER))
    }

    pub fn to_text(&self) -> String {
        let mut text = String::new();
        for rule in &self.0 {
            text += match rule.tag {
                OWNER | USER => "user:",
                OWNING_GROUP | GROUP => "group:",
                MASK => "mask:",
                _ => "other:",
            };
            if matches!(rule.tag, USER | GROUP) {
                let _ = write!(text, "{}", rule.id);
            }
            let letter = |bit, letter| if rule.permissions & bit == 0 { '-' } else { letter };
            text.extend([':', letter(4, 'r'), letter(2, 'w'), letter(1, 'x'), '\n']);
        }
        text
    }

    pub fn from_text(text: &[u8], accounts: &mut Accounts) -> Result<Self> {
        let mut rules = Vec::new();
        for line in text.split(|&byte| byte == b'\n') {
            let line = line.split(|&byte| byte == b'#').next().unwrap_or_default();
            for rule in line.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|rule| !rule.is_empty()) {
                rules.push(parse_rule(rule, accounts)?);
            }
        }
        // The kernel wants them in the order of their tags.
        rules.sort_by_key(|rule| rule.tag);
        Ok(Self(rules))
    }
}

/// `TAG:WHO:PERMISSIONS`, to which star and libarchive add `:ID`.
fn parse_rule(text: &[u8], accounts: &mut Accounts) -> Result<Rule> {
    let mut fields = text.split(|&byte| byte == b':');
    let (Some(tag), Some(who), Some(letters)) = (fields.next(), fields.next(), fields.next()) else {
        return Err(malformed());
    };
    let tag = match (tag, who.is_empty()) {
        (b"user" | b"u", true) => OWNER,
        (b"user" | b"u", false) => USER,
        (b"group" | b"g", true) => OWNING_GROUP,
        (b"group" | b"g", false) => GROUP,
        (b"mask" | b"m", true) => MASK,
        (b"other" | b"o", true) => OTHER,
        _ => return Err(malformed()),
    };
    let id = match (tag, number(fields.next().unwrap_or(who))) {
        (USER | GROUP, Some(id)) => id,
        (USER | GROUP, None) => accounts.id_of(tag, who)?,
        _ => NO_ID,
    };
    let permissions = letters.iter().try_fold(0, |bits, letter| match letter {
        b'r' => Ok(bits | 4),
        b'w' => Ok(bits | 2),
        b'x' => Ok(bits | 1),
        b'-' => Ok(bits),
        _ => Err(malformed()),
    })?;
    Ok(Rule { tag, id, permissions })
}

fn number(text: &[u8]) -> Option<u32> {
    str::from_utf8(text).ok()?.parse().ok()
}

fn malformed() -> Error {
    Error::damaged("an ACL is malformed")
}

/// This host's users and groups, read when first needed: GNU tar writes names in ACLs even under `--numeric-owner`.
///
/// The files are read directly, because `getpwnam` is not safe in a forked child.
#[derive(Default)]
pub(crate) struct Accounts(BTreeMap<&'static str, BTreeMap<Vec<u8>, u32>>);

impl Accounts {
    fn id_of(&mut self, tag: u16, name: &[u8]) -> Result<u32> {
        let file = if tag == USER { "/etc/passwd" } else { "/etc/group" };
        let account = |line: &[u8]| {
            let mut fields = line.split(|&byte| byte == b':');
            Some((fields.next()?.to_vec(), number(fields.nth(1)?)?))
        };
        let read =
            || std::fs::read(file).unwrap_or_default().rsplit(|&byte| byte == b'\n').filter_map(account).collect();
        self.0.entry(file).or_insert_with(read).get(name).copied().ok_or_else(|| {
            Error::new(ErrorKind::UnmappedId, format!("an ACL names \"{}\", who is not in {file}", Escaped(name)))
        })
    }
}

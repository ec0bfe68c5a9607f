//! Reading pax records, which override or add to the fields of the next header.

use super::sparse::MapBuilder;
use crate::acl::{self, Accounts, Acl};
use crate::entry::Xattrs;
use crate::error::{Error, Result};
use crate::{Entry, Limits};
use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStringExt;

/// Our own records sit inside comments, the one keyword that every tar skips without a warning.
pub const OWN_PREFIX: &[u8] = b"mountsnap.";
pub const XATTR_PREFIX: &[u8] = b"SCHILY.xattr.";
pub const ACCESS_ACL: &[u8] = b"SCHILY.acl.access";
pub const DEFAULT_ACL: &[u8] = b"SCHILY.acl.default";
pub const FLAG_NAMES: [(u32, &[u8]); 2] = [(Entry::IMMUTABLE, b"immutable"), (Entry::APPEND, b"append")];

/// What extension headers have said about a member.
#[derive(Default)]
pub struct Overrides {
    pub path: Option<Vec<u8>>,
    pub link: Option<Vec<u8>>,
    pub size: Option<u64>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub mtime: Option<(i64, u32)>,
    pub flags: u32,
    pub reserved: u64,
    /// Set by a global header that is a socket, or a hard link to one.
    pub socket_mode: Option<u32>,
    pub sparse_path: Option<Vec<u8>>,
    pub sparse_size: Option<u64>,
    /// The map of sparse formats 0.0 and 0.1.
    pub sparse_map: MapBuilder,
    /// Sparse format 1.0, whose map comes before the data.
    pub map_in_data: bool,
    xattrs: Xattrs,
    acl_texts: [Option<Vec<u8>>; 2],
}

impl Overrides {
    /// Takes in the records of one extension header.
    pub fn read(&mut self, mut records: &[u8], limits: &Limits) -> Result<()> {
        while !records.is_empty() {
            let (key, value) = next_record(&mut records).ok_or_else(malformed)?;
            match value.strip_prefix(OWN_PREFIX).filter(|_| key == b"comment").and_then(|own| split_once(own, b'=')) {
                Some((key, value)) => self.set_own(key, value, limits)?,
                None => self.set(key, value, limits)?,
            }
        }
        Ok(())
    }

    fn set_own(&mut self, key: &[u8], value: &[u8], limits: &Limits) -> Result<()> {
        match key {
            b"flag" => self.flags |= FLAG_NAMES.iter().find(|(_, name)| *name == value).ok_or_else(malformed)?.0,
            b"reserved" => self.reserved = decimal(value)?,
            b"socket" => self.socket_mode = Some(decimal(value)?),
            _ => self.set(key, value, limits)?,
        }
        Ok(())
    }

    fn set(&mut self, key: &[u8], value: &[u8], limits: &Limits) -> Result<()> {
        match key {
            b"mtime" => self.mtime = Some(time(value)?),
            b"path" => self.path = Some(value.to_vec()),
            b"linkpath" => self.link = Some(value.to_vec()),
            b"size" => self.size = Some(decimal(value)?),
            b"uid" => self.uid = Some(decimal(value)?),
            b"gid" => self.gid = Some(decimal(value)?),
            b"GNU.sparse.name" => self.sparse_path = Some(value.to_vec()),
            b"GNU.sparse.size" | b"GNU.sparse.realsize" => self.sparse_size = Some(decimal(value)?),
            b"GNU.sparse.major" => match value {
                b"0" | b"1" => self.map_in_data = value == b"1",
                _ => return Err(Error::damaged("a sparse file has an unknown format")),
            },
            b"GNU.sparse.offset" | b"GNU.sparse.numbytes" | b"GNU.sparse.map" => {
                for number in value.split(|&byte| byte == b',') {
                    self.sparse_map.push(decimal(number)?, limits)?;
                }
            }
            ACCESS_ACL => self.acl_texts[0] = Some(value.to_vec()),
            DEFAULT_ACL => self.acl_texts[1] = Some(value.to_vec()),
            b"RHT.security.selinux" => drop(self.xattrs.insert("security.selinux".into(), value.to_vec())),
            _ => {
                if let Some(name) = key.strip_prefix(XATTR_PREFIX) {
                    self.xattrs.insert(unescape(name), value.to_vec());
                }
            }
        }
        Ok(())
    }

    /// The attributes, with ACLs in the kernel's form. That form wins over text, which may have names in it.
    pub fn take_xattrs(&mut self, accounts: &mut Accounts) -> Result<Xattrs> {
        for (name, text) in [acl::ACCESS, acl::DEFAULT].into_iter().zip(&self.acl_texts) {
            let Some(text) = text.as_ref().filter(|_| !self.xattrs.contains_key(OsStr::new(name))) else { continue };
            let acl = Acl::from_text(text, accounts)?;
            let says_nothing = if name == acl::ACCESS { acl.is_minimal() } else { acl.0.is_empty() };
            if !says_nothing {
                self.xattrs.insert(name.into(), acl.to_xattr());
            }
        }
        Ok(std::mem::take(&mut self.xattrs))
    }
}

/// `LENGTH KEY=VALUE\n`, where the length counts all of it and the value may be any bytes.
fn next_record<'a>(records: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let (digits, _) = split_once(records, b' ')?;
    let record = records.split_off(..decimal(digits).ok()?)?;
    split_once(record.get(digits.len() + 1..)?.strip_suffix(b"\n")?, b'=')
}

fn split_once(bytes: &[u8], separator: u8) -> Option<(&[u8], &[u8])> {
    let at = bytes.iter().position(|&byte| byte == separator)?;
    Some((&bytes[..at], &bytes[at + 1..]))
}

pub fn decimal<T: TryFrom<u64>>(digits: &[u8]) -> Result<T> {
    let add = |value: u64, digit: &u8| value.checked_mul(10)?.checked_add(char::from(*digit).to_digit(10)?.into());
    let value = digits.iter().try_fold(0, add).filter(|_| !digits.is_empty());
    value.and_then(|value| value.try_into().ok()).ok_or_else(|| Error::damaged("a header has a bad decimal number"))
}

/// Signed decimal seconds: -1.25 is 0.75 s after second -2.
fn time(text: &[u8]) -> Result<(i64, u32)> {
    let (sign, text) = text.strip_prefix(b"-").map_or((1, text), |text| (-1, text));
    let (whole, fraction) = split_once(text, b'.').unwrap_or((text, b""));
    let mut nine_digits = [b'0'; 9];
    nine_digits.iter_mut().zip(fraction).for_each(|(slot, digit)| *slot = *digit);
    let (seconds, nanoseconds) = (sign * decimal::<i128>(whole)?, decimal(&nine_digits)?);
    let (seconds, nanoseconds) =
        if sign < 0 && nanoseconds > 0 { (seconds - 1, 1_000_000_000 - nanoseconds) } else { (seconds, nanoseconds) };
    Ok((seconds.try_into().map_err(|_| malformed())?, nanoseconds))
}

/// GNU tar writes `%` and `=` in an attribute's name as `%25` and `%3D`.
fn unescape(mut escaped: &[u8]) -> OsString {
    let mut name = Vec::with_capacity(escaped.len());
    loop {
        let (byte, rest) = match escaped {
            [b'%', b'2', b'5', rest @ ..] => (b'%', rest),
            [b'%', b'3', b'D', rest @ ..] => (b'=', rest),
            [byte, rest @ ..] => (*byte, rest),
            [] => return OsString::from_vec(name),
        };
        name.push(byte);
        escaped = rest;
    }
}

fn malformed() -> Error {
    Error::damaged("a pax record is malformed")
}

//! Writing members' headers as pax.

use super::header::{self, NewHeader, kind};
use super::pax::{ACCESS_ACL, DEFAULT_ACL, FLAG_NAMES, OWN_PREFIX, XATTR_PREFIX};
use super::{BLOCK, padding};
use crate::acl::{self, Acl};
use crate::buffer::Buffer;
use crate::entry::{Extent, bytes_of, split_last};
use crate::{Entry, EntryKind};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// The zeros that end an archive.
pub const END_OF_ARCHIVE: usize = 2 * BLOCK;

/// Writes all that comes before a member's `stored` bytes: its data, after the map if it is sparse.
pub fn write_header(entry: &Entry, stored: u64, out: &mut Buffer) {
    let (kind, link, device) = match &entry.kind {
        EntryKind::File => (kind::FILE, None, None),
        EntryKind::Directory => (kind::DIRECTORY, None, None),
        EntryKind::Symlink(target) => (kind::SYMLINK, Some(bytes_of(target).to_vec()), None),
        EntryKind::HardLink(target) => (kind::HARD_LINK, Some(member_name(target, b"")), None),
        EntryKind::Fifo => (kind::FIFO, None, None),
        EntryKind::CharDevice(major, minor) => (kind::CHAR_DEVICE, None, Some((*major, *minor))),
        EntryKind::BlockDevice(major, minor) => (kind::BLOCK_DEVICE, None, Some((*major, *minor))),
        EntryKind::Socket => return write_hidden(entry, out),
    };
    let mut header = NewHeader::new(kind);
    let mut records = Records::begin(kind::PAX, out);
    let is_subdirectory = kind == kind::DIRECTORY && !entry.path.as_os_str().is_empty();
    let name = member_name(&entry.path, if is_subdirectory { b"/" } else { b"" });
    if entry.sparse {
        // A tar that lacks this format then does not pass the packed form off as the file.
        header.text(header::NAME, &[b"./GNUSparseFile.0/", split_last(&entry.path).1].concat());
        records.add(b"GNU.sparse.major", b"1");
        records.add(b"GNU.sparse.minor", b"0");
        records.add(b"GNU.sparse.name", &name);
        records.add(b"GNU.sparse.realsize", &Decimal::of(entry.size));
    } else if !header.text(header::NAME, &name) {
        records.add(b"path", &name);
    }
    if let Some(link) = link.filter(|link| !header.text(header::LINK, link)) {
        records.add(b"linkpath", &link);
    }
    header.number(header::MODE, entry.mode.into());
    let numbers = [(header::UID, "uid", entry.uid.into()), (header::GID, "gid", entry.gid.into())];
    for (field, key, value) in numbers.into_iter().chain([(header::SIZE, "size", stored)]) {
        if !header.number(field, value) {
            records.add(key.as_bytes(), &Decimal::of(value));
        }
    }
    if !header.number(header::MTIME, entry.mtime.0 as u64) || entry.mtime.1 != 0 {
        records.add(b"mtime", &Decimal::of_time(entry.mtime));
    }
    if let Some((major, minor)) = device {
        header.number(header::MAJOR, major.into());
        header.number(header::MINOR, minor.into());
    }
    records.add_attributes(entry);
    records.finish();
    out.push(header.finish());
}

/// Writes a socket, or a hard link to one. Tar has no type for it, so it is a global header that other tars skip.
pub fn write_hidden(entry: &Entry, out: &mut Buffer) {
    let mut records = Records::begin(kind::PAX_GLOBAL, out);
    records.add(b"socket", &Decimal::of(entry.mode.into()));
    records.add(b"path", &member_name(&entry.path, b""));
    if let EntryKind::HardLink(target) = &entry.kind {
        records.add(b"linkpath", &member_name(target, b""));
    }
    records.add(b"uid", &Decimal::of(entry.uid.into()));
    records.add(b"gid", &Decimal::of(entry.gid.into()));
    records.add(b"mtime", &Decimal::of_time(entry.mtime));
    records.add_attributes(entry);
    records.finish();
}

fn member_name(path: &Path, suffix: &[u8]) -> Vec<u8> {
    [b"./", bytes_of(path), suffix].concat()
}

/// An extension header being written.
struct Records<'a> {
    out: &'a mut Buffer,
    start: usize,
    kind: u8,
}

impl<'a> Records<'a> {
    fn begin(kind: u8, out: &'a mut Buffer) -> Self {
        let start = out.len();
        out.grow(BLOCK);
        Self { out, start, kind }
    }

    fn add(&mut self, key: &[u8], value: &[u8]) {
        if self.kind == kind::PAX_GLOBAL { self.add_own(key, value) } else { self.add_parts(&[key, b"=", value]) }
    }

    fn add_own(&mut self, key: &[u8], value: &[u8]) {
        self.add_parts(&[b"comment=", OWN_PREFIX, key, b"=", value]);
    }

    fn add_parts(&mut self, parts: &[&[u8]]) {
        let rest = parts.iter().map(|part| part.len() as u64).sum::<u64>() + 2;
        // The length counts its own digits.
        self.out.push(&Decimal::of(rest + digits(rest + digits(rest))));
        self.out.push(b" ");
        parts.iter().for_each(|part| self.out.push(part));
        self.out.push(b"\n");
    }

    fn add_attributes(&mut self, entry: &Entry) {
        for (name, value) in &entry.xattrs {
            let acl_key =
                [(acl::ACCESS, ACCESS_ACL), (acl::DEFAULT, DEFAULT_ACL)].into_iter().find(|acl| name == acl.0);
            if let Some(((_, key), Ok(acl))) = acl_key.map(|key| (key, Acl::from_xattr(value))) {
                self.add(key, acl.to_text().as_bytes());
                continue;
            }
            let mut key = XATTR_PREFIX.to_vec();
            for &byte in name.as_bytes() {
                match byte {
                    b'%' => key.extend(b"%25"),
                    b'=' => key.extend(b"%3D"),
                    _ => key.push(byte),
                }
            }
            self.add(&key, value);
        }
        for (_, name) in FLAG_NAMES.into_iter().filter(|(flag, _)| entry.flags & flag != 0) {
            self.add_own(b"flag", name);
        }
        if entry.reserved > 0 {
            self.add_own(b"reserved", &Decimal::of(entry.reserved));
        }
    }

    /// Fills in the header, or takes it back if there are no records.
    fn finish(self) {
        let len = (self.out.len() - self.start - BLOCK) as u64;
        if len == 0 {
            return self.out.truncate(self.start);
        }
        let mut header = NewHeader::new(self.kind);
        header.text(header::NAME, b"./PaxHeader");
        header.number(header::SIZE, len);
        self.out.tail_mut(self.start)[..BLOCK].copy_from_slice(header.finish());
        self.out.push_zeros(padding(len));
    }
}

/// The map of sparse format 1.0. It is written in parts, since it can be large.
pub struct SparseMap {
    /// The empty extent by which GNU tar learns the size of a file that ends in a hole.
    last: Option<Extent>,
    text_len: u64,
    written: usize,
}

impl SparseMap {
    pub fn new(extents: &[Extent], size: u64) -> Self {
        let ends_in_hole = extents.last().is_none_or(|last| last.offset + last.len < size);
        let mut map = Self { last: ends_in_hole.then_some(Extent { offset: size, len: 0 }), text_len: 0, written: 0 };
        map.text_len = (0..).map_while(|index| map.line(extents, index)).map(|number| digits(number) + 1).sum();
        map
    }

    pub fn stored_len(&self) -> u64 {
        self.text_len.next_multiple_of(BLOCK as u64)
    }

    /// Writes until `out` holds `limit` bytes, and returns whether that was the end of the map.
    pub fn write(&mut self, extents: &[Extent], out: &mut Buffer, limit: usize) -> bool {
        while let Some(number) = self.line(extents, self.written) {
            if out.len() >= limit {
                return false;
            }
            out.push(&Decimal::of(number));
            out.push(b"\n");
            self.written += 1;
        }
        out.push_zeros(padding(self.text_len));
        true
    }

    fn line(&self, extents: &[Extent], index: usize) -> Option<u64> {
        let Some(index) = index.checked_sub(1) else { return Some(extents.len() as u64 + self.last.map_or(0, |_| 1)) };
        let extent = extents.get(index / 2).or(self.last.as_ref().filter(|_| index / 2 == extents.len()))?;
        Some(if index % 2 == 0 { extent.offset } else { extent.len })
    }
}

fn digits(value: u64) -> u64 {
    u64::from(value.max(1).ilog10()) + 1
}

/// Decimal text on the stack, built from its end.
struct Decimal {
    text: [u8; 32],
    start: usize,
}

impl Decimal {
    const EMPTY: Self = Self { text: [0; 32], start: 32 };

    fn of(value: u64) -> Self {
        Self::EMPTY.after_number(value, digits(value))
    }

    fn of_time((seconds, nanoseconds): (i64, u32)) -> Self {
        let (whole, fraction) = match seconds {
            ..0 if nanoseconds > 0 => ((seconds + 1).unsigned_abs(), 1_000_000_000 - nanoseconds),
            _ => (seconds.unsigned_abs(), nanoseconds),
        };
        let text = Self::EMPTY.after_number(fraction.into(), 9).after(b'.').after_number(whole, digits(whole));
        if seconds < 0 { text.after(b'-') } else { text }
    }

    fn after(mut self, byte: u8) -> Self {
        self.start -= 1;
        self.text[self.start] = byte;
        self
    }

    fn after_number(mut self, mut value: u64, digits: u64) -> Self {
        for _ in 0..digits {
            self.start -= 1;
            self.text[self.start] = b'0' + (value % 10) as u8;
            value /= 10;
        }
        self
    }
}

impl std::ops::Deref for Decimal {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.text[self.start..]
    }
}

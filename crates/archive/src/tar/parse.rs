//! A parser that is fed the tar stream in chunks, cut anywhere.

use super::header::{self, Header, kind};
use super::pax::Overrides;
use super::sparse::{MapBuilder, MapText};
use super::{BLOCK, END_OF_ARCHIVE, padding};
use crate::acl::Accounts;
use crate::buffer::is_zero;
use crate::entry::{Extent, normal_path, path_of};
use crate::error::{Error, Escaped, Result};
use crate::{Entry, EntryKind, Limits};
use std::borrow::Cow;
use std::mem::take;
use std::ops::Range;

pub enum Event {
    Entry(Entry),
    /// This `range` of the chunk belongs at `offset` in the last entry's file.
    Data {
        offset: u64,
        range: Range<usize>,
    },
}

/// What comes next in the stream.
#[derive(Clone, Copy)]
enum State {
    Header,
    Extension {
        kind: u8,
        len: usize,
    },
    SparseMap,
    Data,
    Padding(usize),
    /// The end of the archive, of which this many zeros were seen.
    End(u64),
}

/// A sparse file whose map is not yet whole.
#[derive(Default)]
struct SparseFile {
    entry: Entry,
    stored: u64,
    map: MapBuilder,
    /// Absent for GNU's old format.
    text: Option<MapText>,
}

pub struct Parser {
    limits: Limits,
    state: State,
    position: u64,
    /// The start of a header that the last chunk ended in.
    partial: Vec<u8>,
    overrides: Overrides,
    member_is_due: bool,
    globals: Overrides,
    accounts: Accounts,
    sparse: SparseFile,
    /// The data still to come, last extent first.
    extents: Vec<Extent>,
    header_bytes: u64,
    entries: u64,
    reserved: u64,
}

impl Parser {
    pub fn new(limits: &Limits) -> Self {
        Self {
            limits: limits.clone(),
            state: State::Header,
            position: 0,
            partial: Vec::new(),
            overrides: Overrides::default(),
            member_is_due: false,
            globals: Overrides::default(),
            accounts: Accounts::default(),
            sparse: SparseFile::default(),
            extents: Vec::new(),
            header_bytes: 0,
            entries: 0,
            reserved: 0,
        }
    }

    /// Whether the last entry has more data to come.
    pub fn has_data(&self) -> bool {
        !self.extents.is_empty()
    }

    /// Checks that the stream may end here.
    pub fn finish(&self) -> Result<()> {
        match self.state {
            State::End(zeros) if zeros >= END_OF_ARCHIVE as u64 => Ok(()),
            _ => Err(Error::cut_short()),
        }
    }

    /// Parses `chunk` from `at` up to the next event. `None` asks for the next chunk.
    pub fn next(&mut self, chunk: &[u8], at: &mut usize) -> Result<Option<Event>> {
        while *at < chunk.len() {
            let entry = match self.state {
                State::Header => self.gather(BLOCK, chunk, at).map(|block| self.header(&block)),
                State::Extension { kind, len } => {
                    self.gather(len + padding(len as u64), chunk, at).map(|body| self.extension(kind, &body[..len]))
                }
                State::SparseMap => self.gather(BLOCK, chunk, at).map(|block| self.sparse_block(&block)),
                State::Data => return Ok(self.data(chunk, at)),
                State::Padding(len) => {
                    let left = len - self.consume(len as u64, chunk, at).len();
                    self.state = if left == 0 { State::Header } else { State::Padding(left) };
                    None
                }
                State::End(zeros) => {
                    let rest = self.consume(u64::MAX, chunk, at);
                    self.end(zeros, &chunk[rest])?;
                    None
                }
            };
            if let Some(entry) = entry.transpose()?.flatten() {
                return Ok(Some(Event::Entry(entry)));
            }
        }
        Ok(None)
    }

    /// Moves past up to `len` bytes of the chunk.
    fn consume(&mut self, len: u64, chunk: &[u8], at: &mut usize) -> Range<usize> {
        let len = len.min((chunk.len() - *at) as u64);
        self.position += len;
        *at += len as usize;
        *at - len as usize..*at
    }

    /// The next `len` bytes, once they have all come.
    fn gather<'a>(&mut self, len: usize, chunk: &'a [u8], at: &mut usize) -> Option<Cow<'a, [u8]>> {
        let bytes = &chunk[self.consume((len - self.partial.len()) as u64, chunk, at)];
        if bytes.len() == len {
            return Some(Cow::Borrowed(bytes));
        }
        self.partial.extend_from_slice(bytes);
        (self.partial.len() == len).then(|| Cow::Owned(take(&mut self.partial)))
    }

    fn data(&mut self, chunk: &[u8], at: &mut usize) -> Option<Event> {
        let Extent { offset, len } = self.extents.pop()?;
        let range = self.consume(len, chunk, at);
        let taken = range.len() as u64;
        if taken < len {
            self.extents.push(Extent { offset: offset + taken, len: len - taken });
        } else if self.extents.is_empty() {
            self.state = State::Padding(padding(self.position));
        }
        Some(Event::Data { offset, range })
    }

    fn end(&mut self, zeros: u64, rest: &[u8]) -> Result<()> {
        if !is_zero(rest) {
            return Err(Error::damaged("data follows the end of the tar stream"));
        }
        self.state = State::End(zeros + rest.len() as u64);
        self.count_header_bytes(rest.len() as u64)
    }

    fn count_header_bytes(&mut self, len: u64) -> Result<()> {
        self.header_bytes = self.header_bytes.saturating_add(len);
        if self.header_bytes > self.limits.max_header_bytes.min(isize::MAX as u64) {
            return Err(Error::limit("max_header_bytes", self.limits.max_header_bytes));
        }
        Ok(())
    }

    fn header(&mut self, block: &[u8]) -> Result<Option<Entry>> {
        if is_zero(block) {
            if self.member_is_due {
                return Err(Error::damaged("an extension header has no member after it"));
            }
            self.state = State::End(BLOCK as u64);
            return Ok(None);
        }
        let header = Header::check(block)?;
        self.count_header_bytes(BLOCK as u64)?;
        match header.kind() {
            kind @ (kind::PAX | kind::PAX_GLOBAL | kind::GNU_LONG_NAME | kind::GNU_LONG_LINK | kind::GNU_LABEL) => {
                let len = header.number(header::SIZE)?;
                self.count_header_bytes(len)?;
                self.state = State::Extension { kind, len: len as usize };
                Ok(None)
            }
            _ => self.member(&header),
        }
    }

    fn extension(&mut self, kind: u8, body: &[u8]) -> Result<Option<Entry>> {
        self.state = State::Header;
        self.member_is_due |= !matches!(kind, kind::PAX_GLOBAL | kind::GNU_LABEL);
        match kind {
            kind::PAX => self.overrides.read(body, &self.limits)?,
            kind::GNU_LONG_NAME => self.overrides.path = Some(header::until_nul(body).to_vec()),
            kind::GNU_LONG_LINK => self.overrides.link = Some(header::until_nul(body).to_vec()),
            kind::PAX_GLOBAL => {
                let mut records = Overrides::default();
                records.read(body, &self.limits)?;
                if let Some(mode) = records.socket_mode {
                    return self.socket(mode, records).map(Some);
                }
                self.globals.uid = records.uid.or(self.globals.uid);
                self.globals.gid = records.gid.or(self.globals.gid);
                self.globals.mtime = records.mtime.or(self.globals.mtime);
            }
            _ => {}
        }
        Ok(None)
    }

    fn socket(&mut self, mode: u32, mut records: Overrides) -> Result<Entry> {
        let xattrs = records.take_xattrs(&mut self.accounts)?;
        let (Some(path), Some(uid), Some(gid), Some(mtime)) = (records.path, records.uid, records.gid, records.mtime)
        else {
            return Err(Error::damaged("a socket's record is incomplete"));
        };
        let path = normal_path(&path, self.limits.max_depth)?;
        let kind = match records.link {
            Some(target) => EntryKind::HardLink(normal_path(&target, self.limits.max_depth)?),
            None => EntryKind::Socket,
        };
        self.begin(Entry { path, kind, mode: mode & 0o7777, uid, gid, mtime, xattrs, ..Entry::default() }, 0)
    }

    fn member(&mut self, header: &Header) -> Result<Option<Entry>> {
        let mut overrides = take(&mut self.overrides);
        self.member_is_due = false;
        let name = match (overrides.sparse_path.take().or(overrides.path.take()), header.prefix()) {
            (Some(name), _) => Cow::Owned(name),
            (None, b"") => Cow::Borrowed(header.text(header::NAME)),
            (None, prefix) => Cow::Owned([prefix, b"/", header.text(header::NAME)].concat()),
        };
        let path = normal_path(&name, self.limits.max_depth)?;
        let mut entry = self.describe(header, &name, &mut overrides).map_err(|error| error.at(&path))?;
        entry.path = path;
        if entry.kind != EntryKind::File {
            return self.begin(entry, 0).map(Some);
        }
        let stored = entry.size;
        let old_sparse = header.kind() == kind::GNU_SPARSE;
        if !old_sparse && !overrides.map_in_data && overrides.sparse_size.is_none() && overrides.sparse_map.is_empty() {
            self.extents.extend((stored > 0).then_some(Extent { offset: 0, len: stored }));
            return self.begin(entry, stored).map(Some);
        }
        let text = (overrides.map_in_data && !old_sparse).then(MapText::default);
        self.sparse = SparseFile { entry, stored, map: overrides.sparse_map, text };
        let more = if old_sparse {
            self.sparse.entry.size = header.number(header::SPARSE_SIZE)?;
            self.sparse.map.push_slots(header.bytes(header::SPARSE_SLOTS), &self.limits)
        } else {
            self.sparse.entry.size =
                overrides.sparse_size.ok_or_else(|| Error::damaged("a sparse file has no size"))?;
            Ok(overrides.map_in_data)
        };
        self.continue_sparse(more)
    }

    /// All but the path. A file's size is that of what the archive stores.
    fn describe(&mut self, header: &Header, name: &[u8], overrides: &mut Overrides) -> Result<Entry> {
        let link = || overrides.link.as_deref().unwrap_or_else(|| header.text(header::LINK));
        let kind = match header.kind() {
            kind::FILE | kind::OLD_FILE if name.ends_with(b"/") => EntryKind::Directory,
            kind::FILE | kind::OLD_FILE | kind::CONTIGUOUS_FILE | kind::GNU_SPARSE => EntryKind::File,
            kind::DIRECTORY => EntryKind::Directory,
            kind::HARD_LINK => EntryKind::HardLink(normal_path(link(), self.limits.max_depth)?),
            kind::SYMLINK if link().is_empty() || link().contains(&0) => {
                return Err(Error::damaged("a symlink has no valid target"));
            }
            kind::SYMLINK => EntryKind::Symlink(path_of(link()).to_owned()),
            kind::FIFO => EntryKind::Fifo,
            kind::CHAR_DEVICE => EntryKind::CharDevice(header.number(header::MAJOR)?, header.number(header::MINOR)?),
            kind::BLOCK_DEVICE => EntryKind::BlockDevice(header.number(header::MAJOR)?, header.number(header::MINOR)?),
            other => return Err(Error::damaged(format_args!("a member has the unknown type '{}'", Escaped(&[other])))),
        };
        let is_file = kind == EntryKind::File;
        let header_mtime = || header.number(header::MTIME).map(|seconds| (seconds, 0));
        Ok(Entry {
            kind,
            mode: header.number::<u32>(header::MODE)? & 0o7777,
            uid: overrides.uid.or(self.globals.uid).map_or_else(|| header.number(header::UID), Ok)?,
            gid: overrides.gid.or(self.globals.gid).map_or_else(|| header.number(header::GID), Ok)?,
            mtime: overrides.mtime.or(self.globals.mtime).map_or_else(header_mtime, Ok)?,
            size: if is_file { overrides.size.map_or_else(|| header.number(header::SIZE), Ok)? } else { 0 },
            xattrs: overrides.take_xattrs(&mut self.accounts)?,
            flags: overrides.flags,
            reserved: if is_file { overrides.reserved } else { 0 },
            ..Entry::default()
        })
    }

    fn sparse_block(&mut self, block: &[u8]) -> Result<Option<Entry>> {
        let SparseFile { stored, map, text, .. } = &mut self.sparse;
        let more = match text {
            None => map.push_slots(block, &self.limits),
            Some(_) if *stored < BLOCK as u64 => Err(Error::damaged("a sparse map is longer than its member")),
            Some(text) => {
                *stored -= BLOCK as u64;
                text.push_block(block, map, &self.limits)
            }
        };
        self.continue_sparse(more)
    }

    /// Waits for another block of the map if there is `more`, or else begins the file.
    fn continue_sparse(&mut self, more: Result<bool>) -> Result<Option<Entry>> {
        if more.map_err(|error| error.at(&self.sparse.entry.path))? {
            self.state = State::SparseMap;
            return Ok(None);
        }
        let SparseFile { mut entry, stored, map, .. } = take(&mut self.sparse);
        self.extents = map.finish(entry.size, stored).map_err(|error| error.at(&entry.path))?;
        self.extents.reverse();
        entry.sparse = stored < entry.size;
        self.begin(entry, stored).map(Some)
    }

    /// Checks a member, whose `stored` bytes of data come next, against the limits.
    fn begin(&mut self, mut entry: Entry, stored: u64) -> Result<Entry> {
        self.entries += 1;
        self.reserved = self.reserved.saturating_add(entry.reserved.saturating_sub(stored));
        let refusal = if entry.path.as_os_str().is_empty() && entry.kind != EntryKind::Directory {
            Error::damaged("the top of the archive is not a directory")
        } else if i64::try_from(entry.size).is_err() {
            Error::damaged("a size is larger than any file's")
        } else if self.entries > self.limits.max_entries {
            Error::limit("max_entries", self.limits.max_entries)
        } else if self.position.saturating_add(stored).saturating_add(self.reserved) > self.limits.max_bytes {
            Error::limit("max_bytes", self.limits.max_bytes)
        } else {
            entry.data_offset = self.position;
            self.header_bytes = 0;
            self.state = if self.has_data() { State::Data } else { State::Header };
            return Ok(entry);
        };
        Err(refusal.at(&entry.path))
    }
}

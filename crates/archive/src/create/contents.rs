//! Reading regular files: their data, and whether they changed meanwhile.

use super::Context;
use super::describe::Inode;
use super::holes::{find_extents, reservation};
use crate::buffer::Buffer;
use crate::entry::{Extent, split_last};
use crate::error::{During, Result};
use crate::stat::Stat;
use crate::tar::{SparseMap, padding};
use crate::{Entry, EntryKind, NoteKind};
use rustix::fs::{FileType, Mode, OFlags, openat};
use rustix::io::{Errno, pread};
use rustix::path::Arg;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A file up to this size is read whole by one worker.
pub const SMALL: u64 = 128 << 10;

/// Opens for reading, leaving the atime alone where that is allowed. `None` if the name is gone or has another type.
pub fn open_quietly(directory: impl AsFd, name: impl Arg + Copy, how: OFlags) -> Result<Option<OwnedFd>> {
    let how = how | OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NOCTTY | OFlags::NONBLOCK;
    let open = |how| openat(&directory, name, how, Mode::empty());
    match open(how | OFlags::NOATIME).or_else(|error| if error == Errno::PERM { open(how) } else { Err(error) }) {
        Err(Errno::NOENT | Errno::LOOP | Errno::NOTDIR | Errno::NXIO) => Ok(None),
        result => result.map(Some).during("open it"),
    }
}

/// The stat of what was opened, if it may stand in for what the walk `saw` under that name.
pub fn stat_of_opened(fd: &OwnedFd, saw: &Stat) -> Result<Option<Stat>> {
    let now = Stat::of(fd).during("stat it")?;
    Ok((now.file_type == saw.file_type && now.id.0 == saw.id.0).then_some(now))
}

/// Writes a whole member, and returns the size of its data; `None` if the file has gone.
pub fn read_small(
    directory: &OwnedFd,
    path: &Path,
    mut stat: Stat,
    out: &mut Buffer,
    context: &Context,
) -> Result<Option<u64>> {
    let start = out.len();
    if let Some(fd) = open_quietly(directory, split_last(path).1, OFlags::NOFOLLOW)? {
        // One stat afterwards shows both a change and another file under the name. Either is worth a second try.
        for last_try in [false, true] {
            let written = write_whole(&fd, path, &stat, out, context);
            let now = stat_of_opened(&fd, &stat)?.filter(|now| now.id == stat.id || now.size <= SMALL);
            match now {
                Some(now) if now == stat => return written.map(Some),
                Some(now) if now.id == stat.id && (last_try || now.size > SMALL) => {
                    context.notes.add(NoteKind::Changed, path, "it changed while it was read");
                    return written.map(Some);
                }
                _ => context.entries.fetch_sub(u64::from(out.len() > start), Relaxed),
            };
            out.truncate(start);
            let Some(now) = now else { break };
            context.notes.add(NoteKind::Changed, path, "it changed while it was read");
            stat = now;
        }
    }
    context.vanished(path);
    Ok(None)
}

fn write_whole(fd: &OwnedFd, path: &Path, stat: &Stat, out: &mut Buffer, context: &Context) -> Result<u64> {
    let mut layout = Layout::begin(fd, path, stat, out, context)?;
    if let Some(map) = &mut layout.map {
        map.write(&layout.extents, out, usize::MAX);
    }
    layout.extents.iter().try_for_each(|&extent| read_extent(fd, extent, out))?;
    out.push_zeros(padding(layout.data_len));
    Ok(layout.data_len)
}

/// What follows a file's header.
pub struct Layout {
    pub map: Option<SparseMap>,
    pub extents: Vec<Extent>,
    pub data_len: u64,
}

impl Layout {
    /// Writes the header.
    pub fn begin(fd: &OwnedFd, path: &Path, stat: &Stat, out: &mut Buffer, context: &Context) -> Result<Self> {
        debug_assert_eq!(stat.file_type, FileType::RegularFile);
        let extents = find_extents(fd, path, stat, context)?;
        let data_len = extents.iter().map(|extent| extent.len).sum();
        let map = (data_len < stat.size).then(|| SparseMap::new(&extents, stat.size));
        let entry = Entry {
            size: stat.size,
            sparse: map.is_some(),
            reserved: reservation(fd, path, stat, &extents, context)?,
            xattrs: context.read_xattrs(Inode::Open(fd.as_fd()), path)?,
            ..context.describe(path, EntryKind::File, stat)
        };
        context.write_header(&entry, map.as_ref().map_or(0, SparseMap::stored_len) + data_len, out);
        Ok(Self { map, extents, data_len })
    }
}

/// Zeros stand in for what a file has lost since its header was written.
fn read_extent(fd: &OwnedFd, Extent { mut offset, len }: Extent, out: &mut Buffer) -> Result<()> {
    let mut room = out.grow(len as usize);
    while !room.is_empty() {
        match pread(fd, &mut *room, offset) {
            Ok(0) => break,
            Err(Errno::INTR) => {}
            read => {
                let read = read.during("read it")?;
                room = &mut room[read..];
                offset += read as u64;
            }
        }
    }
    room.fill(0);
    Ok(())
}

/// A file that several jobs may read parts of.
pub struct LargeFile {
    pub fd: OwnedFd,
    pub path: PathBuf,
    pub stat: Stat,
}

impl LargeFile {
    pub fn read(&self, extent: Extent, out: &mut Buffer) -> Result<()> {
        read_extent(&self.fd, extent, out).map_err(|error| error.at(&self.path))
    }

    /// Whoever lets go last checks that the file is still as its header says.
    pub fn release(file: Arc<Self>, context: &Context) -> Result<()> {
        let Some(Self { fd, path, stat }) = Arc::into_inner(file) else { return Ok(()) };
        if Stat::of(fd).during("stat it").map_err(|error| error.at(&path))? != stat {
            context.notes.add(NoteKind::Changed, &path, "it changed while it was read");
        }
        Ok(())
    }
}

impl Context<'_> {
    pub fn vanished(&self, path: &Path) {
        self.notes.add(NoteKind::Changed, path, "it vanished before it was read");
    }
}

//! Where a file has data, holes and reserved space.

use super::Context;
use crate::entry::Extent;
use crate::error::{During, Result};
use crate::stat::Stat;
use crate::tar::BLOCK;
use crate::{NoteKind, sys};
use rustix::fs::{SeekFrom, fstatfs, seek};
use rustix::io::Errno;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

const RAMFS_MAGIC: u32 = 0x8584_58f6;
const PAGES_PER_LOOK: usize = 1 << 16;
const FAR_PAST_THE_END: u64 = 1 << 30;

pub fn find_extents(fd: &OwnedFd, path: &Path, stat: &Stat, context: &Context) -> Result<Vec<Extent>> {
    // On ramfs a hole seeks as data, and reading it allocates it for good.
    if stat.allocated < stat.size && file_system(fd)? == RAMFS_MAGIC {
        match resident_extents(fd, stat) {
            Ok(extents) => return Ok(extents),
            Err(error) => {
                context.notes.add(NoteKind::HolesFilled, path, format_args!("cannot find its holes: {error}"))
            }
        }
    }
    seek_extents(fd, stat.size).during("find its holes")
}

fn file_system(fd: &OwnedFd) -> Result<u32> {
    Ok(fstatfs(fd).during("stat it")?.f_type as u32)
}

fn seek_extents(fd: &OwnedFd, size: u64) -> rustix::io::Result<Vec<Extent>> {
    let find = |what| match seek(fd, what) {
        Err(Errno::NXIO) => Ok(size),
        found => found.map(|offset| offset.min(size)),
    };
    let (mut extents, mut offset) = (Vec::new(), 0);
    while offset < size {
        // GNU tar needs whole blocks in every extent but the last.
        let end = find(SeekFrom::Hole(offset))?.next_multiple_of(BLOCK as u64).min(size);
        if end > offset {
            extents.push(Extent { offset, len: end - offset });
        }
        offset = if end < size { find(SeekFrom::Data(end))? } else { size };
    }
    Ok(extents)
}

/// A page of ramfs is either in memory or a hole.
fn resident_extents(fd: &OwnedFd, stat: &Stat) -> std::io::Result<Vec<Extent>> {
    let page = rustix::param::page_size() as u64;
    let (mut extents, mut window) = (Vec::<Extent>::new(), vec![0; PAGES_PER_LOOK]);
    // Whoever may not write the file is told that every page is there, even one past its end.
    sys::resident_pages(fd.as_fd(), stat.size.next_multiple_of(page) + FAR_PAST_THE_END, &mut window[..1])?;
    if window[0] & 1 != 0 {
        return Err(Errno::ACCESS.into());
    }
    let (mut start, mut found) = (0, 0);
    while start < stat.size && found < stat.allocated {
        window.truncate((stat.size - start).div_ceil(page).min(PAGES_PER_LOOK as u64) as usize);
        sys::resident_pages(fd.as_fd(), start, &mut window)?;
        for (index, _) in window.iter().enumerate().filter(|(_, state)| *state & 1 != 0) {
            let offset = start + index as u64 * page;
            let len = page.min(stat.size - offset);
            match extents.last_mut() {
                Some(last) if last.offset + last.len == offset => last.len += len,
                _ => extents.push(Extent { offset, len }),
            }
            found += page;
        }
        start += window.len() as u64 * page;
    }
    Ok(extents)
}

/// The value of `Entry::reserved`. Space that was never written seeks as a hole, and shows only in the block count.
pub fn reservation(fd: &OwnedFd, path: &Path, stat: &Stat, extents: &[Extent], context: &Context) -> Result<u64> {
    let blocks = |len: u64| len.next_multiple_of(stat.block_size.into());
    let unexplained = stat.allocated.saturating_sub(extents.iter().map(|extent| blocks(extent.len)).sum());
    // A disk file system counts its own indexes and attribute blocks too.
    let could_be_overhead = unexplained <= (128 << 10) + stat.allocated / 128;
    if unexplained == 0 || could_be_overhead && file_system(fd)? != libc::TMPFS_MAGIC as u32 {
        return Ok(0);
    }
    if stat.allocated >= stat.size {
        return Ok(stat.allocated);
    }
    context.notes.add(NoteKind::ReservationLeftOut, path, format_args!("{unexplained} bytes"));
    Ok(0)
}

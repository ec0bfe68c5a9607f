//! The directories that the walk is inside.

use super::contents::open_quietly;
use crate::error::{During, Result};
use crate::stat::Stat;
use rustix::fs::{OFlags, RawDir};
use rustix::io::Errno;
use std::mem::MaybeUninit;
use std::os::fd::OwnedFd;
use std::sync::Arc;

/// Deeper directories are closed while the walk is below them, and found again through `..`.
const LEVELS_KEPT_OPEN: usize = 16;

pub struct Directory {
    /// `None` on top of the stack means that it was moved and could not be found again.
    pub fd: Option<Arc<OwnedFd>>,
    pub id: (u64, u64),
    pub path_len: usize,
    names: Vec<u8>,
    /// Where each name still to visit lies in `names`, the last one first.
    unvisited: Vec<(usize, usize)>,
}

impl Directory {
    pub fn list(fd: OwnedFd, id: (u64, u64), path_len: usize) -> Result<Self> {
        let (mut names, mut unvisited) = (Vec::new(), Vec::new());
        let mut buffer = [MaybeUninit::uninit(); 32 << 10];
        let mut entries = RawDir::new(&fd, &mut buffer);
        while let Some(entry) = entries.next() {
            let entry = match entry {
                // It was removed, so it is empty.
                Err(Errno::NOENT) => break,
                entry => entry.during("list the directory")?,
            };
            let name = entry.file_name().to_bytes();
            if name != b"." && name != b".." {
                unvisited.push((names.len(), names.len() + name.len()));
                names.extend_from_slice(name);
            }
        }
        unvisited.sort_unstable_by(|a, b| names[b.0..b.1].cmp(&names[a.0..a.1]));
        // A name that is renamed over meanwhile can be listed twice.
        unvisited.dedup_by(|a, b| names[a.0..a.1] == names[b.0..b.1]);
        Ok(Self { fd: Some(Arc::new(fd)), id, path_len, names, unvisited })
    }

    pub fn next_name(&mut self) -> Option<&[u8]> {
        self.unvisited.pop().map(|(start, end)| &self.names[start..end])
    }
}

#[derive(Default)]
pub struct Stack(Vec<Directory>);

impl Stack {
    pub fn top(&mut self) -> Option<&mut Directory> {
        self.0.last_mut()
    }

    pub fn push(&mut self, directory: Directory) {
        // The new directory's parent stays open too: an empty directory need not be searchable, as `..` requires.
        if let Some(level) = self.0.len().checked_sub(2).filter(|&level| level >= LEVELS_KEPT_OPEN) {
            self.0[level].fd = None;
        }
        self.0.push(directory);
    }

    pub fn pop(&mut self) -> Result<()> {
        let child = self.0.pop().and_then(|child| child.fd);
        if let (Some(child), Some(parent @ Directory { fd: None, .. })) = (child, self.0.last_mut()) {
            let Some(fd) = open_quietly(&child, c"..", OFlags::DIRECTORY)? else { return Ok(()) };
            if Stat::of(&fd).during("stat its parent")?.id == parent.id {
                parent.fd = Some(Arc::new(fd));
            }
        }
        Ok(())
    }
}

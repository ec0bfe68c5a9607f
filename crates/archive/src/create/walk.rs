//! The depth-first walk, which can pause anywhere to hand out a job.

use super::contents::{self, LargeFile, Layout, SMALL, open_quietly, stat_of_opened};
use super::describe::Inode;
use super::job::Job;
use super::listing::{Directory, Stack};
use super::{Context, Root};
use crate::codec::CHUNK;
use crate::entry::{Extent, bytes_of, normal_path, path_of, split_last};
use crate::error::{During, Error, ErrorKind, Result};
use crate::stat::{Stat, proc_path};
use crate::{EntryKind, NoteKind, tar};
use rustix::fs::{CWD, FileType, OFlags, readlinkat};
use rustix::io::Errno;
use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

/// A large file is cut at multiples of this, so that no page is written in two parts on extraction.
const PAGE: usize = 4096;

/// The first name of an inode with several.
struct FirstName {
    path: Box<Path>,
    links_unseen: u32,
}

/// A file whose data is still being handed out.
struct Unfinished {
    file: Arc<LargeFile>,
    layout: Layout,
    next_extent: usize,
}

/// How the walk came to an inode.
#[derive(Clone, Copy)]
enum Place<'a> {
    Root(BorrowedFd<'a>),
    In(&'a Arc<OwnedFd>),
}

pub struct Walk<'a> {
    context: &'a Context<'a>,
    /// Those still to visit.
    roots: &'a [Root<'a>],
    root_paths: BTreeSet<PathBuf>,
    stack: Stack,
    /// The path of the inode that is being visited.
    path: Vec<u8>,
    unfinished: Option<Unfinished>,
    first_names: BTreeMap<(u64, u64), FirstName>,
    wanted_inodes: BTreeSet<u64>,
    found_inodes: BTreeMap<u64, PathBuf>,
    jobs: u64,
    ended: bool,
}

impl<'a> Walk<'a> {
    pub fn new(roots: &'a [Root<'a>], context: &'a Context<'a>) -> Self {
        Self {
            context,
            roots,
            root_paths: roots.iter().filter_map(|root| normal_path(bytes_of(root.path), usize::MAX).ok()).collect(),
            stack: Stack::default(),
            path: Vec::new(),
            unfinished: None,
            first_names: BTreeMap::new(),
            wanted_inodes: context.options.find_inodes.iter().copied().collect(),
            found_inodes: BTreeMap::new(),
            jobs: 0,
            ended: false,
        }
    }

    pub fn take_found_inodes(&mut self) -> BTreeMap<u64, PathBuf> {
        std::mem::take(&mut self.found_inodes)
    }

    /// Fills the empty `job` and returns its place in the stream, unless that has ended.
    pub fn fill(&mut self, job: &mut Job, max_open_files: usize) -> Result<Option<u64>> {
        if self.ended {
            return Ok(None);
        }
        while !self.ended && job.len() < CHUNK && job.open_files < max_open_files {
            self.step(job).map_err(|error| error.at(path_of(&self.path)))?;
        }
        self.jobs += 1;
        Ok(Some(self.jobs - 1))
    }

    fn step(&mut self, job: &mut Job) -> Result<()> {
        if let Some(unfinished) = self.unfinished.take() {
            return self.continue_file(unfinished, job);
        }
        let Some(directory) = self.stack.top() else { return self.next_root(job) };
        self.path.truncate(directory.path_len);
        let (fd, directory_id) = (directory.fd.clone(), directory.id);
        let Some(name) = directory.next_name() else { return self.stack.pop() };
        if !self.path.is_empty() {
            self.path.push(b'/');
        }
        self.path.extend_from_slice(name);
        match fd.map(|fd| (Stat::at(&fd, name), fd)) {
            None | Some((Err(Errno::NOENT), _)) => self.context.vanished(path_of(&self.path)),
            Some((stat, fd)) => match stat.during("stat it")? {
                stat if stat.is_mounted_in(directory_id) => self.covered(&stat, job),
                stat => self.visit(Place::In(&fd), stat, job)?,
            },
        }
        Ok(())
    }

    fn next_root(&mut self, job: &mut Job) -> Result<()> {
        let Some(root) = self.roots.split_off_first() else {
            for FirstName { path, links_unseen } in self.first_names.values() {
                let detail = format_args!("{links_unseen} of its names are not in the archive");
                self.context.notes.add(NoteKind::MissingHardLinks, path, detail);
            }
            job.text.push_zeros(tar::END_OF_ARCHIVE);
            self.ended = true;
            return Ok(());
        };
        self.path = bytes_of(&normal_path(bytes_of(root.path), usize::MAX)?).to_vec();
        let stat = Stat::of(root.fd).during("stat it")?;
        if self.path.is_empty() && stat.file_type != FileType::Directory {
            return Err(Error::new(ErrorKind::InvalidOption, "only a directory can be the top of an archive"));
        }
        self.visit(Place::Root(root.fd), stat, job)
    }

    /// What a mount covers cannot be seen, so the stand-in has the mount's owner, mode and time.
    /// None is needed where a root supplies what is covered.
    fn covered(&self, stat: &Stat, job: &mut Job) {
        let path = path_of(&self.path);
        if self.root_paths.contains(path) {
            return;
        }
        let kind = if stat.file_type == FileType::Directory { EntryKind::Directory } else { EntryKind::File };
        self.context.notes.add(NoteKind::Covered, path, "a mount covers it");
        self.context.write_header(&self.context.describe(path, kind, &Stat { flags: 0, ..*stat }), 0, &mut job.text);
    }

    fn visit(&mut self, place: Place, stat: Stat, job: &mut Job) -> Result<()> {
        if stat.file_type == FileType::Socket && !self.context.options.sockets {
            self.context.notes.add(NoteKind::SocketLeftOut, path_of(&self.path), "it is a socket");
            return Ok(());
        }
        if self.wanted_inodes.remove(&stat.id.1) {
            self.found_inodes.insert(stat.id.1, path_of(&self.path).to_owned());
        }
        let has_links = stat.links > 1 && stat.file_type != FileType::Directory;
        if has_links && self.link_to_first_name(&stat, job) {
            return Ok(());
        }
        let written = match (stat.file_type, place) {
            (FileType::RegularFile, Place::In(directory)) if stat.size <= SMALL && !has_links => {
                job.add_small_file(directory, path_of(&self.path).to_owned(), stat);
                true
            }
            // Later names will refer to this one, so it must be known now whether it is there.
            (FileType::RegularFile, Place::In(directory)) if stat.size <= SMALL => {
                let bytes = contents::read_small(directory, path_of(&self.path), stat, &mut job.text, self.context)?;
                job.bytes_in_text += bytes.unwrap_or(0);
                bytes.is_some()
            }
            _ => self.open_and_write(place, &stat, job)?,
        };
        if written && has_links {
            self.first_names
                .insert(stat.id, FirstName { path: path_of(&self.path).into(), links_unseen: stat.links - 1 });
        }
        Ok(())
    }

    fn link_to_first_name(&mut self, stat: &Stat, job: &mut Job) -> bool {
        let Some(first) = self.first_names.get_mut(&stat.id) else { return false };
        let kind = EntryKind::HardLink(first.path.to_path_buf());
        let entry = self.context.describe(path_of(&self.path), kind, &Stat { flags: 0, ..*stat });
        if stat.file_type == FileType::Socket {
            self.context.entries.fetch_add(1, Relaxed);
            tar::write_hidden(&entry, &mut job.text);
        } else {
            self.context.write_header(&entry, 0, &mut job.text);
        }
        first.links_unseen -= 1;
        if first.links_unseen == 0 {
            self.first_names.remove(&stat.id);
        }
        true
    }

    /// Returns whether the inode was still there.
    fn open_and_write(&mut self, place: Place, saw: &Stat, job: &mut Job) -> Result<bool> {
        let name = split_last(path_of(&self.path)).1;
        let fd = match (saw.file_type, place) {
            (FileType::Directory, Place::Root(fd)) => open_quietly(fd, c".", OFlags::DIRECTORY)?,
            (FileType::RegularFile, Place::Root(fd)) => {
                let reopened = open_quietly(CWD, &proc_path(fd), OFlags::empty())?;
                Some(reopened.ok_or(Errno::NOENT).during("open it through /proc")?)
            }
            (_, Place::Root(fd)) => return self.write_special(fd, saw, job).map(|()| true),
            (FileType::Directory, Place::In(fd)) => open_quietly(fd, name, OFlags::NOFOLLOW | OFlags::DIRECTORY)?,
            (FileType::RegularFile, Place::In(fd)) => open_quietly(fd, name, OFlags::NOFOLLOW)?,
            (_, Place::In(fd)) => open_quietly(fd, name, OFlags::NOFOLLOW | OFlags::PATH)?,
        };
        let stat = match (&fd, place) {
            (Some(fd), Place::In(_)) => stat_of_opened(fd, saw)?,
            _ => Some(*saw),
        };
        let Some((fd, stat)) = fd.zip(stat) else {
            self.context.vanished(path_of(&self.path));
            return Ok(false);
        };
        match stat.file_type {
            FileType::Directory => self.enter(fd, &stat, job)?,
            FileType::RegularFile => {
                let path = path_of(&self.path).to_owned();
                let layout = Layout::begin(&fd, &path, &stat, &mut job.text, self.context)?;
                self.unfinished =
                    Some(Unfinished { file: Arc::new(LargeFile { fd, path, stat }), layout, next_extent: 0 });
            }
            _ => self.write_special(fd.as_fd(), &stat, job)?,
        }
        Ok(stat.id == saw.id)
    }

    fn enter(&mut self, fd: OwnedFd, stat: &Stat, job: &mut Job) -> Result<()> {
        let mut entry = self.context.describe(path_of(&self.path), EntryKind::Directory, stat);
        entry.xattrs = self.context.read_xattrs(Inode::Open(fd.as_fd()), &entry.path)?;
        self.context.write_header(&entry, 0, &mut job.text);
        self.stack.push(Directory::list(fd, stat.id, self.path.len())?);
        Ok(())
    }

    fn write_special(&self, fd: BorrowedFd, stat: &Stat, job: &mut Job) -> Result<()> {
        let kind = match stat.file_type {
            FileType::Symlink => {
                let target = readlinkat(fd, c"", Vec::new()).during("read the symlink")?;
                EntryKind::Symlink(path_of(target.as_bytes()).to_owned())
            }
            FileType::Fifo => EntryKind::Fifo,
            FileType::Socket => EntryKind::Socket,
            FileType::CharacterDevice => EntryKind::CharDevice(stat.device.0, stat.device.1),
            FileType::BlockDevice => EntryKind::BlockDevice(stat.device.0, stat.device.1),
            _ => return Err(Error::new(ErrorKind::Io, "its file type is unknown")),
        };
        let mut entry = self.context.describe(path_of(&self.path), kind, stat);
        entry.xattrs = self.context.read_xattrs(Inode::Located(fd), &entry.path)?;
        self.context.write_header(&entry, 0, &mut job.text);
        Ok(())
    }

    /// Adds as much of the file as the job has room for.
    fn continue_file(&mut self, mut unfinished: Unfinished, job: &mut Job) -> Result<()> {
        let Unfinished { file, layout, next_extent } = &mut unfinished;
        job.open_files += 1;
        layout.map.take_if(|map| map.write(&layout.extents, &mut job.text, CHUNK));
        while job.len() < CHUNK {
            let Some(extent) = layout.extents.get_mut(*next_extent) else {
                job.text.push_zeros(tar::padding(layout.data_len));
                return LargeFile::release(unfinished.file, self.context);
            };
            let len = extent.len.min((CHUNK - job.len()).next_multiple_of(PAGE) as u64);
            job.add_data(file, Extent { offset: extent.offset, len });
            *extent = Extent { offset: extent.offset + len, len: extent.len - len };
            *next_extent += usize::from(extent.len == 0);
        }
        self.unfinished = Some(unfinished);
        Ok(())
    }
}

//! Creating and filling regular files, which workers do side by side.

use super::Context;
use super::metadata::{Metadata, Target};
use crate::entry::split_last;
use crate::error::{During, Result};
use crate::stat::Stat;
use rustix::fs::{FallocateFlags, Mode, OFlags, fallocate, openat};
use std::fs::File;
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;

pub struct NewFile {
    pub directory: Arc<OwnedFd>,
    pub path: PathBuf,
    pub metadata: Metadata,
    pub sparse_size: Option<u64>,
    pub reserved: u64,
}

pub struct OpenFile {
    file: File,
    created_as: Stat,
    path: PathBuf,
    metadata: Metadata,
}

/// Files that are created alike in one directory get the same owner and mode, so only the first needs a stat.
pub struct LastCreated {
    directory: Arc<OwnedFd>,
    mode: Mode,
    stat: Stat,
}

/// A range of the chunk, and where in a file it goes.
pub struct Write {
    pub offset: u64,
    pub range: Range<usize>,
}

impl NewFile {
    pub fn create(self, last: &mut Option<LastCreated>, context: &Context) -> Result<OpenFile> {
        match self.open(context).and_then(|file| Ok((self.stat(&file, last)?, file))) {
            Ok((created_as, file)) => Ok(OpenFile { file, created_as, path: self.path, metadata: self.metadata }),
            Err(error) => Err(error.at(&self.path)),
        }
    }

    /// Only the type, owner and mode are sure to be this file's.
    fn stat(&self, file: &File, last: &mut Option<LastCreated>) -> Result<Stat> {
        let mode = self.metadata.first_mode();
        if let Some(last) =
            last.as_ref().filter(|last| last.mode == mode && Arc::ptr_eq(&last.directory, &self.directory))
        {
            return Ok(last.stat);
        }
        let stat = Stat::of(file).during("stat it")?;
        *last = Some(LastCreated { directory: Arc::clone(&self.directory), mode, stat });
        Ok(stat)
    }

    fn open(&self, context: &Context) -> Result<File> {
        let how = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let fd = openat(&self.directory, split_last(&self.path).1, how, self.metadata.first_mode());
        let file = File::from(fd.during("create it")?);
        if let Some(size) = self.sparse_size {
            file.set_len(size).during("set its size")?;
        }
        if self.reserved > 0 {
            let reserved = fallocate(&file, FallocateFlags::KEEP_SIZE, 0, self.reserved);
            context.if_supported(reserved, &self.path, "reserve its space")?;
        }
        Ok(file)
    }
}

impl OpenFile {
    fn write(&self, writes: &[Write], chunk: &[u8]) -> Result<()> {
        let write = |write: &Write| self.file.write_all_at(&chunk[write.range.clone()], write.offset);
        writes.iter().try_for_each(write).during("write it").map_err(|error| error.at(&self.path))
    }

    /// Metadata comes last, because a write changes the time and clears capabilities and set-id bits.
    fn finish(self, context: &Context) -> Result<()> {
        let applied = self.metadata.apply(Target::Open(self.file.as_fd()), &self.created_as, &self.path, context);
        applied.map_err(|error| error.at(&self.path))
    }
}

enum Destination {
    New(NewFile),
    Open(Arc<OpenFile>),
}

/// The files that one chunk has data for.
#[derive(Default)]
pub struct Batch {
    writes: Vec<Write>,
    /// Each file, and where its writes end.
    files: Vec<(Destination, usize)>,
    open_files: usize,
}

impl Batch {
    /// Adds a write to the file that is added next.
    pub fn add_write(&mut self, write: Write) {
        self.writes.push(write);
    }

    pub fn add_new(&mut self, file: NewFile) {
        let shares_directory = matches!(self.files.last(), Some((Destination::New(last), _)) if Arc::ptr_eq(&last.directory, &file.directory));
        self.open_files += usize::from(!shares_directory);
        self.files.push((Destination::New(file), self.writes.len()));
    }

    pub fn add_open(&mut self, file: Arc<OpenFile>) {
        self.open_files += 1;
        self.files.push((Destination::Open(file), self.writes.len()));
    }

    /// At least the number of descriptors that the batch keeps open.
    pub fn open_files(&self) -> usize {
        self.open_files
    }

    /// Does the work, and leaves the batch empty.
    pub fn run(&mut self, chunk: &[u8], context: &Context) -> Result<()> {
        let (mut start, mut last_created) = (0, None);
        for (destination, end) in self.files.drain(..) {
            let writes = &self.writes[std::mem::replace(&mut start, end)..end];
            let whole = match destination {
                Destination::New(file) => {
                    let file = file.create(&mut last_created, context)?;
                    file.write(writes, chunk)?;
                    Some(file)
                }
                // Whoever lets go last has seen every write done.
                Destination::Open(file) => {
                    file.write(writes, chunk)?;
                    Arc::into_inner(file)
                }
            };
            whole.map_or(Ok(()), |file| file.finish(context))?;
        }
        self.writes.clear();
        self.open_files = 0;
        Ok(())
    }
}

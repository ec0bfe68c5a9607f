//! Writing an archive.
//!
//! Workers take turns at the walk, which lists directories and cuts the stream into jobs. Each then reads and compresses
//! its job alone, and the results are written in order.

mod contents;
mod describe;
mod holes;
mod job;
mod listing;
mod output;
mod walk;

use crate::buffer::Buffer;
use crate::codec::{Encoder, check_level};
use crate::crew::{Crew, lock};
use crate::error::Error;
use crate::summary::Notes;
use crate::{CreateOptions, Summary};
use job::Job;
use output::Output;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use walk::Walk;

/// A file or directory to archive, and its path in the archive.
#[derive(Clone, Copy, Debug)]
pub struct Root<'a> {
    fd: BorrowedFd<'a>,
    path: &'a Path,
}

impl<'a> Root<'a> {
    /// `fd` may be `O_PATH`, and of any file type. `path` is relative; the empty path is the archive's top directory.
    pub fn new(fd: BorrowedFd<'a>, path: &'a Path) -> Self {
        Self { fd, path }
    }
}

/// What all workers share.
struct Context<'a> {
    options: &'a CreateOptions,
    notes: Notes,
    entries: AtomicU64,
    bytes: AtomicU64,
}

#[derive(Default)]
struct Worker {
    job: Job,
    chunk: Buffer,
    encoder: Encoder,
}

/// Writes the `roots`, and all below them on the same mount, to `out`, which may be a pipe.
///
/// Hard links are found across the roots, none of which may lie inside another, except at or below one of its
/// mountpoints. The same tree always gives the same tar stream. What could not be saved exactly is in the summary's
/// notes.
pub fn create(roots: &[Root], out: &File, options: &CreateOptions) -> Result<Summary, Error> {
    check_level(options.compression, options.level)?;
    let context = Context { options, notes: Notes::default(), entries: 0.into(), bytes: 0.into() };
    let walk = Mutex::new(Walk::new(roots, &context));
    let crew = Crew::<Output>::default();
    crew.run(options.jobs, |Worker { job, chunk, encoder }| {
        let mut packed = crew.take_buffer()?;
        let Some(index) = lock(&walk).fill(job, crew.files_per_chunk())? else { return Ok(false) };
        chunk.clear();
        let bytes = job.read(chunk, &context)?;
        let checksum = encoder.encode(options.compression, options.level, chunk, &mut packed)?;
        crew.write_in_order(index, packed, checksum, out)?;
        context.bytes.fetch_add(bytes, Relaxed);
        if let Some(progress) = &options.progress {
            progress.advance(bytes);
        }
        Ok(true)
    })?;
    let (archive_bytes, checksum) = crew.update(|output| output.totals());
    Ok(Summary {
        entries: context.entries.load(Relaxed),
        bytes: context.bytes.load(Relaxed),
        archive_bytes,
        checksum,
        notes: context.notes.to_vec(),
        found_inodes: lock(&walk).take_found_inodes(),
    })
}

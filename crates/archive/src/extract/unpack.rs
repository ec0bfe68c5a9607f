//! The serial part of extraction: what to do with each member, in the archive's order.

use super::files::{Batch, NewFile, OpenFile, Write};
use super::metadata::Metadata;
use super::select::Selection;
use super::tree::Tree;
use super::{Context, special};
use crate::entry::split_last;
use crate::error::{During, Error, ErrorKind, Result};
use crate::tar::Event;
use crate::{Entry, EntryKind};
use rustix::fs::{AtFlags, linkat};
use rustix::io::Errno;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

/// Where the data that comes next goes.
enum Sink {
    Nowhere,
    /// If all its data is in this chunk, the worker creates it after its turn.
    New(NewFile),
    Open(Arc<OpenFile>),
}

pub struct Unpacker<'a> {
    context: &'a Context<'a>,
    tree: Tree<'a>,
    selection: Option<Selection>,
    sink: Sink,
    entries: u64,
    bytes: u64,
}

impl<'a> Unpacker<'a> {
    pub fn new(into: BorrowedFd, context: &'a Context<'a>) -> Result<Self> {
        let selection = context.options.only.as_deref().map(Selection::new).transpose()?;
        Ok(Self { context, tree: Tree::new(into, context)?, selection, sink: Sink::Nowhere, entries: 0, bytes: 0 })
    }

    /// Acts on an event, or adds its work to the `batch`. `wait` returns once earlier chunks' batches have run.
    pub fn handle(
        &mut self,
        event: Event,
        more_data: bool,
        batch: &mut Batch,
        chunk: &[u8],
        wait: impl Fn() -> Result<()>,
    ) -> Result<()> {
        match event {
            Event::Entry(entry) => {
                let chosen = match &mut self.selection {
                    Some(selection) => {
                        let chosen = selection.choose(entry);
                        self.tree.remember(std::mem::take(&mut selection.deferred_bytes))?;
                        chosen
                    }
                    None => Some(entry),
                };
                if let Some(entry) = chosen {
                    self.begin(entry, || wait().and_then(|()| batch.run(chunk, self.context)))?;
                }
            }
            Event::Data { .. } if self.is_between_files() => {}
            Event::Data { offset, range } => {
                self.bytes += range.len() as u64;
                batch.add_write(Write { offset, range });
            }
        }
        if !more_data {
            match std::mem::replace(&mut self.sink, Sink::Nowhere) {
                Sink::Nowhere => {}
                Sink::New(file) => batch.add_new(file),
                Sink::Open(file) => batch.add_open(file),
            }
            for link in self.selection.as_mut().map(Selection::take_more_names).unwrap_or_default() {
                self.begin(link, || wait().and_then(|()| batch.run(chunk, self.context)))?;
            }
        }
        Ok(())
    }

    pub fn is_between_files(&self) -> bool {
        matches!(self.sink, Sink::Nowhere)
    }

    /// Opens a file that goes on in the next chunk, so that several workers can write to it.
    pub fn end_chunk(&mut self, batch: &mut Batch) -> Result<()> {
        let file = match std::mem::replace(&mut self.sink, Sink::Nowhere) {
            Sink::Nowhere => return Ok(()),
            Sink::New(file) => Arc::new(file.create(&mut None, self.context)?),
            Sink::Open(file) => file,
        };
        batch.add_open(Arc::clone(&file));
        self.sink = Sink::Open(file);
        Ok(())
    }

    /// `settle` makes every earlier file exist.
    fn begin(&mut self, mut entry: Entry, settle: impl FnOnce() -> Result<()>) -> Result<()> {
        self.entries += 1;
        let result = match &entry.kind {
            EntryKind::HardLink(target) => self.link(target, &entry.path, settle),
            _ => self.create(&mut entry),
        };
        result.map_err(|error| error.at(&entry.path))
    }

    fn create(&mut self, entry: &mut Entry) -> Result<()> {
        let mut metadata = Metadata::take_from(entry, self.context)?;
        if entry.kind == EntryKind::Directory {
            return self.tree.add_directory(&entry.path, metadata, entry.flags);
        }
        let (parent, name) = split_last(&entry.path);
        let parent = self.tree.enter(parent)?;
        metadata.inherits_acls = parent.passes_on_acls;
        if entry.kind != EntryKind::File {
            return special::create(&parent.fd, name, entry, &metadata, self.context);
        }
        self.tree.flag_later(name, entry.flags)?;
        let (path, size) = (std::mem::take(&mut entry.path), entry.sparse.then_some(entry.size));
        self.sink =
            Sink::New(NewFile { directory: parent.fd, path, metadata, sparse_size: size, reserved: entry.reserved });
        Ok(())
    }

    fn link(&mut self, target: &Path, path: &Path, settle: impl FnOnce() -> Result<()>) -> Result<()> {
        let ((from, old_name), (to, new_name)) = (split_last(target), split_last(path));
        if old_name.is_empty() {
            return Err(Error::new(ErrorKind::Unsafe, "it is a hard link to the top directory"));
        }
        let (from, to) = (self.tree.enter(from)?.fd, self.tree.enter(to)?.fd);
        let link = || linkat(&from, old_name, &to, new_name, AtFlags::empty());
        let linked = match link() {
            Err(Errno::NOENT) => settle().map(|()| link())?,
            linked => linked,
        };
        match linked {
            // The target may be a device that was refused.
            Err(Errno::NOENT) if self.context.options.best_effort => {
                self.context.not_restored(path, "link it", Errno::NOENT)
            }
            Err(Errno::NOENT) => return Err(Error::damaged("a hard link's target is missing")),
            linked => linked.during("link it")?,
        }
        Ok(())
    }

    /// Whether chosen names link to members that were passed over, which the next pass then extracts.
    pub fn needs_second_pass(&mut self) -> bool {
        self.selection.as_mut().is_some_and(Selection::begin_second_pass)
    }

    /// Sets what had to wait, and returns the numbers of members and bytes.
    pub fn finish(self) -> Result<(u64, u64)> {
        self.tree.finish()?;
        self.selection.as_ref().map_or(Ok(()), Selection::finish)?;
        Ok((self.entries, self.bytes))
    }
}

//! The recipe for one chunk of the stream.

use super::Context;
use super::contents::{self, LargeFile};
use crate::buffer::Buffer;
use crate::entry::Extent;
use crate::error::Result;
use crate::stat::Stat;
use crate::tar::BLOCK;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

enum Item {
    /// A range of `Job::text`.
    Text(Range<usize>),
    /// A whole member, which the worker opens and reads.
    SmallFile(Arc<OwnedFd>, PathBuf, Stat),
    Data(Arc<LargeFile>, Extent),
}

#[derive(Default)]
pub struct Job {
    /// The parts of the stream that the walk made itself. What is added here takes its place after the items so far.
    pub text: Buffer,
    text_taken: usize,
    items: Vec<Item>,
    /// About what the items that are not text will come to.
    item_bytes: usize,
    /// File data among `text`.
    pub bytes_in_text: u64,
    /// At least the number of descriptors that the items keep open.
    pub open_files: usize,
    last_directory: Option<Arc<OwnedFd>>,
}

impl Job {
    /// About how long the chunk will be.
    pub fn len(&self) -> usize {
        self.text.len() + self.item_bytes
    }

    pub fn add_small_file(&mut self, directory: &Arc<OwnedFd>, path: PathBuf, stat: Stat) {
        if !self.last_directory.as_ref().is_some_and(|last| Arc::ptr_eq(last, directory)) {
            self.last_directory = Some(Arc::clone(directory));
            self.open_files += 1;
        }
        self.item_bytes += 4 * BLOCK + path.as_os_str().len() + stat.size as usize;
        self.add(Item::SmallFile(Arc::clone(directory), path, stat));
    }

    pub fn add_data(&mut self, file: &Arc<LargeFile>, extent: Extent) {
        self.item_bytes += extent.len as usize;
        self.add(Item::Data(Arc::clone(file), extent));
    }

    fn add(&mut self, item: Item) {
        if self.text_taken < self.text.len() {
            self.items.push(Item::Text(self.text_taken..self.text.len()));
            self.text_taken = self.text.len();
        }
        self.items.push(item);
    }

    /// Makes the chunk, leaves the job empty, and returns how much file data was read.
    pub fn read(&mut self, chunk: &mut Buffer, context: &Context) -> Result<u64> {
        let mut bytes = self.bytes_in_text;
        for item in self.items.drain(..) {
            match item {
                Item::Text(range) => chunk.push(&self.text[range]),
                Item::SmallFile(directory, path, stat) => {
                    let read = contents::read_small(&directory, &path, stat, chunk, context);
                    bytes += read.map_err(|error| error.at(&path))?.unwrap_or(0);
                }
                Item::Data(file, extent) => {
                    file.read(extent, chunk)?;
                    LargeFile::release(file, context)?;
                    bytes += extent.len;
                }
            }
        }
        chunk.push(&self.text[self.text_taken..]);
        self.text.clear();
        (self.text_taken, self.item_bytes, self.bytes_in_text, self.open_files) = (0, 0, 0, 0);
        self.last_directory = None;
        Ok(bytes)
    }
}

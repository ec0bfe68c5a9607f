//! Writing chunks in order, whatever order they are finished in.

use crate::buffer::Buffer;
use crate::crew::Crew;
use crate::error::{During, Result};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Write;

/// How many finished chunks may wait before the workers do.
const MAX_WAITING: usize = 4;

#[derive(Default)]
pub struct Output {
    /// The chunk to write next. While it is being written it is no longer in `waiting`, so nobody else writes.
    next: u64,
    waiting: BTreeMap<u64, (Buffer, crc32fast::Hasher)>,
    spare: Vec<Buffer>,
    written: u64,
    checksum: crc32fast::Hasher,
}

impl Output {
    /// The bytes written, and the checksum of their content.
    pub fn totals(&self) -> (u64, u32) {
        (self.written, self.checksum.clone().finalize())
    }
}

impl Crew<Output> {
    /// An empty buffer for a chunk, once few enough are waiting.
    pub fn take_buffer(&self) -> Result<Buffer> {
        Ok(self.wait_until(|output| output.waiting.len() < MAX_WAITING)?.spare.pop().unwrap_or_default())
    }

    /// Hands in a chunk. If it is the next one, writes it and those that waited for it.
    pub fn write_in_order(
        &self,
        index: u64,
        packed: Buffer,
        checksum: crc32fast::Hasher,
        mut out: &File,
    ) -> Result<()> {
        let mut due = self.update(|output| {
            output.waiting.insert(index, (packed, checksum));
            output.waiting.remove(&output.next)
        });
        while let Some((mut packed, checksum)) = due {
            out.write_all(&packed).during("write the archive")?;
            due = self.update(|output| {
                output.written += packed.len() as u64;
                output.checksum.combine(&checksum);
                packed.clear();
                output.spare.push(packed);
                output.next += 1;
                output.waiting.remove(&output.next)
            });
        }
        Ok(())
    }
}

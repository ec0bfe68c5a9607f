//! Reading the maps of sparse files.

use super::{header, pax};
use crate::Limits;
use crate::entry::Extent;
use crate::error::{Error, Result};

/// Collects a map from alternating offsets and lengths, and checks it.
#[derive(Default)]
pub struct MapBuilder {
    extents: Vec<Extent>,
    /// An offset that waits for its length.
    offset: Option<u64>,
    pairs: usize,
    end: u64,
}

impl MapBuilder {
    pub fn push(&mut self, number: u64, limits: &Limits) -> Result<()> {
        let Some(offset) = self.offset.take() else {
            self.offset = Some(number);
            return Ok(());
        };
        // A map may end with an empty extent that marks the size.
        if self.pairs > limits.max_extents {
            return Err(Error::limit("max_extents", limits.max_extents));
        }
        if offset < self.end {
            return Err(Error::damaged("the extents of a sparse file overlap"));
        }
        self.pairs += 1;
        self.end = offset.checked_add(number).ok_or_else(past_the_end)?;
        if number > 0 {
            self.extents.push(Extent { offset, len: number });
        }
        Ok(())
    }

    /// Takes in the slots of GNU's old format, and returns the flag after them: whether another block follows.
    pub fn push_slots(&mut self, slots: &[u8], limits: &Limits) -> Result<bool> {
        let (slots, rest) = slots.as_chunks::<24>();
        let used = slots.iter().take_while(|slot| slot[12] != 0).count();
        for field in slots[..used].iter().flat_map(|slot| slot.chunks(12)) {
            self.push(header::number(field)?, limits)?;
        }
        match rest[0] {
            0 => Ok(false),
            _ if used == slots.len() => Ok(true),
            _ => Err(Error::damaged("a sparse map goes on after its end")),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pairs == 0 && self.offset.is_none()
    }

    /// The extents of a file of `size` bytes, of which the archive holds `stored`.
    pub fn finish(self, size: u64, stored: u64) -> Result<Vec<Extent>> {
        if self.end > size {
            return Err(past_the_end());
        }
        if self.offset.is_some() || self.extents.iter().map(|extent| extent.len).sum::<u64>() != stored {
            return Err(Error::damaged("a sparse map does not match its data"));
        }
        Ok(self.extents)
    }
}

fn past_the_end() -> Error {
    Error::damaged("an extent lies past the end of its sparse file")
}

/// The map of format 1.0: lines with the count of extents, then each one's offset and length.
#[derive(Default)]
pub struct MapText {
    line: Vec<u8>,
    count: Option<usize>,
}

impl MapText {
    /// Takes in a block, and returns whether another follows.
    pub fn push_block(&mut self, block: &[u8], map: &mut MapBuilder, limits: &Limits) -> Result<bool> {
        const MAX_DIGITS: usize = 20;
        for &byte in block {
            if byte != b'\n' && self.line.len() < MAX_DIGITS {
                self.line.push(byte);
                continue;
            }
            if byte != b'\n' {
                return Err(Error::damaged("a sparse map is malformed"));
            }
            match self.count {
                None => self.count = Some(pax::decimal(&self.line)?),
                Some(_) => map.push(pax::decimal(&self.line)?, limits)?,
            }
            self.line.clear();
            if self.count == Some(map.pairs) {
                return Ok(false);
            }
        }
        Ok(true)
    }
}

//! The tar format: pax is written; pax, ustar and GNU are read. No system calls.

mod header;
mod parse;
mod pax;
mod sparse;
mod write;

pub(crate) use parse::{Event, Parser};
pub(crate) use write::{END_OF_ARCHIVE, SparseMap, write_header, write_hidden};

pub(crate) const BLOCK: usize = 512;

/// The zeros that follow `len` bytes to fill their last block.
pub(crate) fn padding(len: u64) -> usize {
    (len.wrapping_neg() % BLOCK as u64) as usize
}

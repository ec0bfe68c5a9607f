//! Deflate (RFC 1951) encoders that give a little size for much speed, and a decoder for the simplest of them.

mod bits;
mod block;
mod huffman;
mod lanes;
mod matcher;
mod probe;
#[cfg(test)]
mod tests;

pub(crate) use lanes::{Lanes, decode_lanes, encode_lanes};
pub(crate) use matcher::Matcher;
pub(crate) use probe::{Method, choose_method};

use crate::buffer::Buffer;

const END_OF_BLOCK: usize = 256;

/// Writes `data`, which is not empty, as stored blocks.
pub(crate) fn store(data: &[u8], out: &mut Buffer) {
    let blocks = data.len().div_ceil(bits::MAX_STORED);
    let mut bits = bits::BitWriter::new(out.room(data.len() + 5 * blocks + bits::SLACK));
    bits.stored_blocks(data, true);
    let len = bits.finish();
    out.advance(len);
}

/// The eight bytes at `at`, the first one lowest.
#[inline(always)]
fn word_at(data: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(data[at..at + 8].try_into().expect("the range has eight bytes"))
}

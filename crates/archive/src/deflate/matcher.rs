//! Finding repeats: greedy, with one candidate for each hash.

use super::bits::{BitWriter, SLACK};
use super::block::{Block, MAX_HEADER_BYTES};
use super::{MAX_STORED, word_at};
use crate::buffer::Buffer;

const HASH_BITS: u32 = 14;
const WINDOW: usize = 1 << 15;
/// No match starts this close to a block's end, so that whole words can be loaded.
const MARGIN: usize = 16;

pub struct Matcher {
    /// The low bits of the last position that had each hash.
    table: Box<[u16; 1 << HASH_BITS]>,
    block: Block,
}

impl Default for Matcher {
    fn default() -> Self {
        Self { table: Box::new([0; 1 << HASH_BITS]), block: Block::default() }
    }
}

impl Matcher {
    /// Writes `data`, which is not empty, as a whole deflate stream.
    pub fn compress(&mut self, data: &[u8], out: &mut Buffer) {
        let blocks = data.len().div_ceil(MAX_STORED);
        let mut bits = BitWriter::new(out.room(data.len() * 3 / 2 + blocks * MAX_HEADER_BYTES + SLACK));
        // What an earlier chunk left would do no harm, but would make the output depend on which worker made it.
        self.table.fill(0);
        for start in (0..data.len()).step_by(MAX_STORED) {
            let end = data.len().min(start + MAX_STORED);
            self.block.clear();
            self.find_matches(&data[..end], start);
            self.block.write(&data[start..end], end == data.len(), &mut bits);
        }
        let len = bits.finish();
        out.advance(len);
    }

    /// Finds the matches of `data[start..]`.
    #[inline(never)]
    fn find_matches(&mut self, data: &[u8], start: usize) {
        let Self { table, block } = self;
        let hash = |word: u64| ((word << 16).wrapping_mul(0x9e37_79b1_85eb_ca87) >> (64 - HASH_BITS)) as usize;
        // Any entry gives some distance inside the window; comparing the bytes tells whether it is a match.
        let distance_to = |entry: u16, at: usize| (at.wrapping_sub(usize::from(entry) + 1) % WINDOW + 1).min(at);
        let (mut at, mut literals_from) = (start.max(1), start);
        while at + MARGIN < data.len() {
            // Two positions a round, so that their loads overlap.
            let word = word_at(data, at);
            let (first, second) = (hash(word), hash(word >> 8));
            let (here, next) = (distance_to(table[first], at), distance_to(table[second], at + 1));
            (table[first], table[second]) = (at as u16, (at + 1) as u16);
            let distance = if word_at(data, at - here) as u32 == word as u32 {
                here
            } else if word_at(data, at + 1 - next) as u32 == (word >> 8) as u32 {
                at += 1;
                next
            } else {
                // The longer nothing has matched, the more is skipped.
                at += 2 + (at - literals_from) / 32;
                continue;
            };
            let end = match_end(data, at + 4, distance);
            while at > literals_from && at > distance && data[at - 1] == data[at - 1 - distance] {
                at -= 1;
            }
            at += block.add_match(at - literals_from, end - at, distance);
            literals_from = at;
            if at + MARGIN < data.len() {
                table[hash(word_at(data, at - 2))] = (at - 2) as u16;
            }
        }
    }
}

/// How far from `at` the data repeats what lies `distance` before it, short of its last few bytes.
#[inline(always)]
fn match_end(data: &[u8], mut at: usize, distance: usize) -> usize {
    while at + 8 <= data.len() {
        let difference = word_at(data, at) ^ word_at(data, at - distance);
        if difference != 0 {
            return at + difference.trailing_zeros() as usize / 8;
        }
        at += 8;
    }
    at
}

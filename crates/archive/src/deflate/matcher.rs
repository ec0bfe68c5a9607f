//! Finding repeats: greedy, with one candidate for each hash.

use super::bits::{BitWriter, SLACK};
use super::block::{Block, MAX_HEADER_BYTES};
use super::word_at;
use crate::buffer::Buffer;
use crate::sys::with_bit_instructions;
use std::ops::Range;

const HASH_BITS: u32 = 14;
const WINDOW: usize = 1 << 15;
/// No match starts this close to a block's end, so that whole words can be loaded.
const MARGIN: usize = 16;
const MAX_BLOCK: usize = 128 << 10;
/// This many literals in a row end a block.
const LONG_RUN: usize = 4096;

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
    pub fn compress(&mut self, data: &[u8], is_text: bool, out: &mut Buffer) {
        let most_blocks = 2 * data.len().div_ceil(LONG_RUN) + 2;
        let mut bits = BitWriter::new(out.room(data.len() * 3 / 2 + most_blocks * MAX_HEADER_BYTES + SLACK));
        // What an earlier chunk left would do no harm, but would make the output depend on which worker made it.
        self.table.fill(0);
        let mut start = 0;
        while start < data.len() {
            let window = &data[..data.len().min(start + MAX_BLOCK)];
            // Text is faster and smaller without its short matches, and machine code has few others.
            let run = if is_text {
                with_bit_instructions(
                    #[inline(always)]
                    || self.find_matches::<6>(window, start),
                )
            } else {
                with_bit_instructions(
                    #[inline(always)]
                    || self.find_matches::<5>(window, start),
                )
            };
            // A long run without a match is likely noise, which is best stored, in a block of its own.
            let split = if run.len() >= LONG_RUN { run.start } else { run.end };
            for part in [start..split, split..run.end].into_iter().filter(|part| !part.is_empty()) {
                self.block.write(data, part, &mut bits);
                self.block.clear();
            }
            start = run.end;
        }
        let len = bits.finish();
        out.advance(len);
    }

    /// Finds the matches from `start` to the end of `data` or of a long run of literals, and returns the last run.
    ///
    /// Candidates are looked up by their first `HASHED` bytes.
    #[inline(always)]
    fn find_matches<const HASHED: u32>(&mut self, data: &[u8], start: usize) -> Range<usize> {
        let Self { table, block } = self;
        let hash =
            |word: u64| (word.wrapping_mul(0x9e37_79b1_85eb_ca87 << (64 - 8 * HASHED)) >> (64 - HASH_BITS)) as usize;
        // Any entry gives some distance inside the window; comparing the bytes tells whether it is a match.
        let distance_to = |entry: u16, at: usize| (at.wrapping_sub(usize::from(entry) + 1) % WINDOW + 1).min(at);
        let (mut at, mut literals_from) = (start.max(1), start);
        while at + MARGIN < data.len() {
            // Two positions a round, so that their loads overlap.
            let word = word_at(data, at);
            let (first, second) = (hash(word), hash(word >> 8));
            let (here, next) = (distance_to(table[first], at), distance_to(table[second], at + 1));
            (table[first], table[second]) = (at as u16, (at + 1) as u16);
            let third = (hash(word >> 16), (at + 2) as u16);
            let distance = if word_at(data, at - here) as u32 == word as u32 {
                here
            } else if word_at(data, at + 1 - next) as u32 == (word >> 8) as u32 {
                at += 1;
                next
            } else {
                // The longer nothing has matched, the more is skipped.
                at += 2 + ((at - literals_from) / 128).min(127);
                continue;
            };
            table[third.0] = third.1;
            let end = match_end(data, at + 4, distance);
            while at > literals_from && at > distance && data[at - 1] == data[at - 1 - distance] {
                at -= 1;
            }
            if at - literals_from >= LONG_RUN {
                return literals_from..at;
            }
            at += block.add_match(at - literals_from, end - at, distance);
            literals_from = at;
            if at + MARGIN < data.len() {
                let word = word_at(data, at - 2);
                (table[hash(word)], table[hash(word >> 8)]) = ((at - 2) as u16, (at - 1) as u16);
            }
        }
        literals_from..data.len()
    }
}

/// How far from `at` the data repeats what lies `distance` before it, short of its last few bytes.
#[inline(always)]
fn match_end(data: &[u8], mut at: usize, distance: usize) -> usize {
    while let (Some(here), Some(earlier)) = (data[at..].first_chunk(), data[at - distance..].first_chunk()) {
        let difference = u128::from_le_bytes(*here) ^ u128::from_le_bytes(*earlier);
        if difference != 0 {
            return at + difference.trailing_zeros() as usize / 8;
        }
        at += 16;
    }
    at
}

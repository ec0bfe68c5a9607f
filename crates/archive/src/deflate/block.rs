//! Writing one block of literals and matches.

use super::END_OF_BLOCK;
use super::bits::{BitWriter, Code};
use super::huffman::{code_lengths, codes};
use crate::sys::with_bit_instructions;
use std::ops::Range;

pub const MAX_HEADER_BYTES: usize = 176;

const MIN_MATCH: usize = 3;
const MAX_MATCH: usize = 258;
const SYMBOLS: usize = 286;
const DISTANCE_SYMBOLS: usize = 30;
/// Four codes of this length fit between two flushes.
const MAX_LEN: usize = 12;
/// Below this size, building codes costs more time than their gain is worth.
const FIXED_CODES_BELOW: usize = 8 << 10;

/// Some literals, then a match.
#[derive(Clone, Copy)]
struct Sequence {
    literals: u16,
    /// Less `MIN_MATCH`.
    length: u8,
    distance_symbol: u8,
    distance_extra: u16,
}

/// The matches of one block. No run of literals before a match may exceed 65,535 bytes.
pub struct Block {
    sequences: Vec<Sequence>,
    length_counts: [u32; 256],
    distance_counts: [u32; 32],
}

impl Default for Block {
    fn default() -> Self {
        Self { sequences: Vec::new(), length_counts: [0; 256], distance_counts: [0; 32] }
    }
}

impl Block {
    pub fn clear(&mut self) {
        self.sequences.clear();
        self.length_counts.fill(0);
        self.distance_counts.fill(0);
    }

    /// Adds a match after some literals, and returns how much of its length was taken: all but at most two bytes.
    #[inline(always)]
    pub fn add_match(&mut self, literals: usize, length: usize, distance: usize) -> usize {
        let distance = distance as u32 - 1;
        let extra_bits = (distance | 2).ilog2() - 1;
        let distance_symbol = (2 * extra_bits + (distance >> extra_bits)) as u8;
        let distance_extra = (distance & ((1 << extra_bits) - 1)) as u16;
        let (mut literals, mut left) = (literals as u16, length);
        loop {
            let part = left.min(MAX_MATCH);
            let sequence = Sequence { literals, length: (part - MIN_MATCH) as u8, distance_symbol, distance_extra };
            self.sequences.push(sequence);
            self.length_counts[usize::from(sequence.length)] += 1;
            self.distance_counts[usize::from(distance_symbol) % 32] += 1;
            (literals, left) = (0, left - part);
            if left < MIN_MATCH {
                return length - left;
            }
        }
    }

    /// Writes the block whose content is that `part` of the `whole` stream.
    pub fn write(&self, whole: &[u8], part: Range<usize>, bits: &mut BitWriter) {
        let (last, data) = (part.end == whole.len(), &whole[part]);
        if whole.len() < FIXED_CODES_BELOW || data.len() < 2 * MAX_HEADER_BYTES {
            bits.fixed_header(last);
            return self.write_body(data, &codes(&FIXED_LENS), &codes(&[5; DISTANCE_SYMBOLS]), bits);
        }
        let (counts, literals) = self.count_symbols(data);
        let lens = code_lengths(&counts, MAX_LEN);
        let coded_bytes =
            counts.iter().zip(lens).map(|(&count, len)| count as usize * usize::from(len)).sum::<usize>() / 8;
        if literals * 100 > data.len() * 97 && coded_bytes * 100 > data.len() * 96 {
            return bits.stored_blocks(data, last);
        }
        // A code needs two symbols.
        let distance_counts = std::array::from_fn(|symbol| self.distance_counts[symbol] + u32::from(symbol < 2));
        let distance_lens: [u8; DISTANCE_SYMBOLS] = code_lengths(&distance_counts, MAX_LEN);
        bits.dynamic_header(&lens, &distance_lens, last);
        self.write_body(data, &codes(&lens), &codes(&distance_lens), bits);
    }

    /// Estimates each symbol's count, and counts the literals. An eighth of those is looked at, so all get a code.
    #[inline(never)]
    fn count_symbols(&self, data: &[u8]) -> ([u32; SYMBOLS], usize) {
        let mut counts = [0; SYMBOLS];
        counts[..=END_OF_BLOCK].fill(1);
        let mut count = |sample: &[u8]| sample.iter().for_each(|&byte| counts[usize::from(byte)] += 8);
        let (mut at, mut literals) = (0, 0);
        for (index, sequence) in self.sequences.iter().enumerate() {
            let run = usize::from(sequence.literals);
            if run > 256 {
                count(&data[at..at + run / 8]);
            } else if index % 128 < 16 {
                // Sixteen in a row, because every eighth could fall in step with records of a fixed size.
                count(&data[at..at + run]);
            }
            at += run + usize::from(sequence.length) + MIN_MATCH;
            literals += run;
        }
        count(&data[at..at + (data.len() - at) / 8]);
        for (&count, (symbol, _)) in self.length_counts.iter().zip(LENGTH_SYMBOLS) {
            counts[usize::from(symbol)] += count;
        }
        (counts, literals + data.len() - at)
    }

    fn write_body(&self, data: &[u8], symbols: &[Code], distances: &[Code; DISTANCE_SYMBOLS], writer: &mut BitWriter) {
        with_bit_instructions(
            #[inline(always)]
            || self.write_codes(data, symbols, distances, writer),
        );
    }

    #[inline(always)]
    fn write_codes(&self, data: &[u8], symbols: &[Code], distances: &[Code; DISTANCE_SYMBOLS], writer: &mut BitWriter) {
        let literal_codes: &[Code; 256] = symbols.first_chunk().expect("literals are the first symbols");
        let length_codes: [Code; 256] = std::array::from_fn(|length| {
            let (symbol, extra_bits) = LENGTH_SYMBOLS[length];
            let (code, extra) = (symbols[usize::from(symbol)], length as u32 % (1 << extra_bits));
            Code::new(code.bits() | extra << code.len(), code.len() + u32::from(extra_bits))
        });
        // A local writer stays in registers.
        let mut bits = std::mem::replace(writer, BitWriter::new(&mut []));
        let mut at = 0;
        for sequence in &self.sequences {
            write_literals(&data[at..], sequence.literals.into(), literal_codes, &mut bits);
            bits.add_code(length_codes[usize::from(sequence.length)]);
            bits.add_code(distances[usize::from(sequence.distance_symbol)]);
            bits.put(sequence.distance_extra.into(), u32::from(sequence.distance_symbol / 2).saturating_sub(1));
            at += usize::from(sequence.literals) + usize::from(sequence.length) + MIN_MATCH;
        }
        write_literals(&data[at..], data.len() - at, literal_codes, &mut bits);
        bits.add_code(symbols[END_OF_BLOCK]);
        bits.flush();
        *writer = bits;
    }
}

/// Writes the first `count` bytes of `data`.
#[inline(always)]
fn write_literals(data: &[u8], count: usize, codes: &[Code; 256], bits: &mut BitWriter) {
    let (groups, rest) = data[..count].as_chunks::<4>();
    for group in groups {
        group.iter().for_each(|&byte| bits.add_code(codes[usize::from(byte)]));
        bits.flush();
    }
    // The number left cannot be predicted, so three are always coded, and the spare ones masked.
    match data[count - rest.len()..].first_chunk::<3>() {
        Some(three) => (0..3).for_each(|n| bits.add_code(codes[usize::from(three[n])].only_if(n < rest.len()))),
        None => rest.iter().for_each(|&byte| bits.add_code(codes[usize::from(byte)])),
    }
    bits.flush();
}

/// For each length less `MIN_MATCH`, its symbol and the number of its low bits that follow.
const LENGTH_SYMBOLS: [(u16, u8); 256] = {
    let mut table = [(285, 0); 256];
    let mut length = 0;
    while length < 255 {
        let extra_bits = (length | 4usize).ilog2() as usize - 2;
        table[length] = ((257 + 4 * extra_bits + (length >> extra_bits)) as u16, extra_bits as u8);
        length += 1;
    }
    table
};

const FIXED_LENS: [u8; 288] = {
    let mut lens = [8; 288];
    let mut symbol = 144;
    while symbol < 280 {
        lens[symbol] = if symbol < 256 { 9 } else { 7 };
        symbol += 1;
    }
    lens
};

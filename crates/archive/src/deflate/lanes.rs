//! One block of literals only, whose four quarters can be decoded side by side.
//!
//! Each code's place depends on the one before, which leaves a processor mostly idle. Knowing where the quarters begin
//! gives it four independent chains. To any other inflater the block is plain deflate.

use super::bits::{BitWriter, LENGTHS_AT_BIT, SLACK, reverse_nibble};
use super::huffman::{code_lengths, codes};
use super::{END_OF_BLOCK, word_at};
use crate::buffer::Buffer;
use crate::sys::with_bit_instructions;

/// The bit offsets of the second, third and fourth quarters.
pub type Lanes = [u32; 3];

const SYMBOLS: usize = END_OF_BLOCK + 1;
const MAX_LEN: usize = 11;
/// How many codes surely fit in a word that begins anywhere in a byte.
const PER_WORD: usize = 5;
/// The distance code is never used, but must be there.
const DISTANCE_LENS: [u8; 2] = [1, 1];
const HEADER_BITS: usize = LENGTHS_AT_BIT + 4 * (SYMBOLS + DISTANCE_LENS.len());
const HEADER_ROOM: usize = HEADER_BITS.div_ceil(8) + SLACK;

pub fn encode_lanes(data: &[u8], out: &mut Buffer) -> Lanes {
    with_bit_instructions(
        #[inline(always)]
        || encode(data, out),
    )
}

#[inline(always)]
fn encode(data: &[u8], out: &mut Buffer) -> Lanes {
    // Only a sample is counted, so every byte keeps a code.
    let mut counts = [1; SYMBOLS];
    for part in data.chunks(2048) {
        part.iter().take(128).for_each(|&byte| counts[usize::from(byte)] += 4);
    }
    let lens = code_lengths(&counts, MAX_LEN);
    let codes = codes(&lens);
    let code_bits = codes.map(|code| code.bits());

    let mut bits = BitWriter::new(out.room(HEADER_ROOM + ((data.len() + 1) * MAX_LEN).div_ceil(8)));
    bits.dynamic_header(&lens, &DISTANCE_LENS, true);
    let quarter = data.len() / 4;
    let mut starts = [0; 4];
    for (lane, start) in starts.iter_mut().enumerate() {
        *start = bits.bits_written() as u32;
        let end = if lane == 3 { data.len() } else { (lane + 1) * quarter };
        let (groups, rest) = data[lane * quarter..end].as_chunks::<PER_WORD>();
        for group in groups {
            let (mut word, mut len) = (0, 0);
            for &byte in group {
                word |= u64::from(code_bits[usize::from(byte)]) << len;
                len += u32::from(lens[usize::from(byte)]);
            }
            bits.put(word, len);
        }
        rest.iter().for_each(|&byte| bits.add_code(codes[usize::from(byte)]));
        bits.flush();
    }
    bits.add_code(codes[END_OF_BLOCK]);
    let len = bits.finish();
    out.advance(len);
    [starts[1], starts[2], starts[3]]
}

/// Fills `out` from what `encode_lanes` wrote. Succeeds only if any inflater would give the same bytes.
pub fn decode_lanes(block: &[u8], lanes: Lanes, out: &mut [u8]) -> Option<()> {
    let lens = read_header(block)?;
    let codes = codes(&lens);
    // For any next bits, the byte above its code's length. The end of the block has length 0, so a lane sticks there.
    let mut table = [0u16; 1 << MAX_LEN];
    for (byte, code) in codes[..END_OF_BLOCK].iter().enumerate() {
        let slots = table[code.bits() as usize..].iter_mut().step_by(1 << code.len());
        slots.for_each(|slot| *slot = (byte as u16) << 8 | code.len() as u16);
    }

    let starts = [HEADER_BITS, lanes[0] as usize, lanes[1] as usize, lanes[2] as usize];
    let quarter = out.len() / 4;
    let (first, rest) = out.split_at_mut(quarter);
    let (second, rest) = rest.split_at_mut(quarter);
    let (third, fourth) = rest.split_at_mut(quarter);
    // Each lane's last byte is left to the careful loop, which notices a lane that has stuck.
    let quick = quarter.saturating_sub(1);
    let mut at = starts;
    let done = with_bit_instructions(
        #[inline(always)]
        || side_by_side(block, &table, &mut at, [&mut first[..quick], second, third, fourth]),
    );

    for (at, lane) in at.iter_mut().zip([first, second, third, fourth]) {
        for byte in &mut lane[done..] {
            let [len, decoded] = table[peek(block, *at)].to_le_bytes();
            *at += usize::from(std::num::NonZeroU8::new(len)?.get());
            *byte = decoded;
        }
    }
    let end = codes[END_OF_BLOCK];
    let ends_block = peek(block, at[3]) % (1 << end.len()) == end.bits() as usize;
    (at[..3] == starts[1..] && ends_block && (at[3] + end.len() as usize).div_ceil(8) == block.len()).then_some(())
}

/// Decodes the same number of bytes in each lane, short of the first lane's end and of the block's, and returns it.
#[inline(always)]
fn side_by_side(block: &[u8], table: &[u16; 1 << MAX_LEN], at: &mut [usize; 4], lanes: [&mut [u8]; 4]) -> usize {
    let Some(last_word) = block.len().checked_sub(8) else { return 0 };
    let [a, b, c, d] = lanes.map(|lane| lane.as_chunks_mut::<PER_WORD>().0);
    let (mut bit, mut done) = (*at, 0);
    for (((a, b), c), d) in a.iter_mut().zip(b).zip(c).zip(d) {
        if bit.iter().any(|bit| bit / 8 > last_word) {
            break;
        }
        // A marker in the top bit moves down by as many bits as are used.
        let load = |bit: usize| word_at(block, bit / 8) >> (bit % 8) | 1 << 63;
        let mut words = [load(bit[0]), load(bit[1]), load(bit[2]), load(bit[3])];
        let mut next = |lane: usize| {
            let entry = table[words[lane] as usize % table.len()];
            words[lane] >>= entry % 64;
            (entry >> 8) as u8
        };
        for index in 0..PER_WORD {
            (a[index], b[index], c[index], d[index]) = (next(0), next(1), next(2), next(3));
        }
        bit.iter_mut().zip(words).for_each(|(bit, word)| *bit += word.leading_zeros() as usize);
        done += PER_WORD;
    }
    *at = bit;
    done
}

/// The code lengths, if they make a complete code and the header is just what the encoder writes for them.
fn read_header(block: &[u8]) -> Option<[u8; SYMBOLS]> {
    let lens = std::array::from_fn(|symbol| reverse_nibble(peek(block, LENGTHS_AT_BIT + 4 * symbol) as u8 & 15));
    let share = |&len: &u8| (1..=MAX_LEN).contains(&len.into()).then(|| 1usize << (MAX_LEN - usize::from(len)));
    let complete = lens.iter().map(share).sum::<Option<usize>>()? == 1 << MAX_LEN;
    let mut expected = [0; HEADER_ROOM];
    BitWriter::new(&mut expected).dynamic_header(&lens, &DISTANCE_LENS, true);
    let (whole, spare_bits) = (HEADER_BITS / 8, HEADER_BITS % 8);
    let same = block.get(..whole)? == &expected[..whole] && block.get(whole)? % (1 << spare_bits) == expected[whole];
    (complete && same).then_some(lens)
}

/// The `MAX_LEN` bits at a bit offset, with zeros past the end.
fn peek(block: &[u8], bit: usize) -> usize {
    let byte = |index| usize::from(block.get(bit / 8 + index).copied().unwrap_or(0)) << (8 * index);
    ((byte(0) | byte(1) | byte(2)) >> (bit % 8)) % (1 << MAX_LEN)
}

//! Choosing how to compress a chunk, from a sample of it.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// Noise.
    Store,
    /// Skewed bytes that do not repeat, such as floats.
    Huffman,
    /// Anything with repeats.
    Match { is_text: bool },
}

const WINDOWS: usize = 32;
const WINDOW: usize = 128;
const SAMPLE: usize = WINDOWS * WINDOW;

pub fn choose_method(data: &[u8]) -> Method {
    if data.len() < 4 * SAMPLE {
        return Method::Match { is_text: false };
    }
    let (mut counts, mut seen, mut repeats) = ([0u16; 256], [0u32; 4096], 0);
    for part in data.chunks_exact(data.len() / WINDOWS).take(WINDOWS) {
        for four in part[part.len() / 2..][..WINDOW + 3].windows(4) {
            let word = u32::from_le_bytes([four[0], four[1], four[2], four[3]]);
            let slot = &mut seen[(word.wrapping_mul(0x9e37_79b1) >> 20) as usize];
            repeats += usize::from(*slot == word);
            *slot = word;
            counts[usize::from(four[0])] += 1;
        }
    }
    if repeats > SAMPLE / 100 {
        // Zeros do not count against text, because tar pads with them.
        let binary: u16 = counts[1..9].iter().chain(&counts[0x80..]).sum();
        return Method::Match { is_text: usize::from(binary) < SAMPLE / 64 };
    }
    let shares = counts.iter().filter(|&&count| count > 0).map(|&count| f32::from(count) / SAMPLE as f32);
    let bits_per_byte: f32 = shares.map(|share| -share * share.log2()).sum();
    if bits_per_byte > 7.75 { Method::Store } else { Method::Huffman }
}

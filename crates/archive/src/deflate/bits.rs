//! Writing bits, lowest first, and the headers of blocks.

/// Room that a writer needs past its last byte, because it stores whole words.
pub const SLACK: usize = 8;
/// The most that a stored block holds.
pub const MAX_STORED: usize = 0xffff;

/// Up to 24 bits and their count, in one word.
#[derive(Clone, Copy, Default)]
pub struct Code(u32);

impl Code {
    #[inline(always)]
    pub fn new(bits: u32, len: u32) -> Self {
        Self(bits << 8 | len)
    }

    #[inline(always)]
    pub fn bits(self) -> u32 {
        self.0 >> 8
    }

    #[inline(always)]
    pub fn len(self) -> u32 {
        self.0 & 0xff
    }

    /// This code or the empty one, without a branch.
    #[inline(always)]
    pub fn only_if(self, wanted: bool) -> Self {
        Self(self.0 & u32::from(wanted).wrapping_neg())
    }
}

pub struct BitWriter<'a> {
    out: &'a mut [u8],
    at: usize,
    pending: u64,
    pending_len: u32,
}

impl<'a> BitWriter<'a> {
    pub fn new(out: &'a mut [u8]) -> Self {
        Self { out, at: 0, pending: 0, pending_len: 0 }
    }

    pub fn bits_written(&self) -> usize {
        self.at * 8 + self.pending_len as usize
    }

    /// At most 56 bits may be added between two flushes.
    #[inline(always)]
    pub fn add(&mut self, bits: u64, len: u32) {
        self.pending |= bits << self.pending_len;
        self.pending_len += len;
    }

    #[inline(always)]
    pub fn add_code(&mut self, code: Code) {
        self.add(code.bits().into(), code.len());
    }

    #[inline(always)]
    pub fn flush(&mut self) {
        self.out[self.at..self.at + 8].copy_from_slice(&self.pending.to_le_bytes());
        self.at += (self.pending_len / 8) as usize;
        self.pending >>= self.pending_len & 56;
        self.pending_len %= 8;
    }

    #[inline(always)]
    pub fn put(&mut self, bits: u64, len: u32) {
        self.add(bits, len);
        self.flush();
    }

    /// Pads to a whole byte, and returns the length so far.
    #[inline(always)]
    pub fn finish(&mut self) -> usize {
        self.put(0, self.pending_len.wrapping_neg() % 8);
        self.at
    }

    #[inline(always)]
    pub fn stored_blocks(&mut self, data: &[u8], last: bool) {
        let mut blocks = data.chunks(MAX_STORED);
        while let Some(block) = blocks.next() {
            self.put((last && blocks.len() == 0).into(), 3);
            self.finish();
            let len = block.len() as u64;
            self.put(len | (len ^ 0xffff) << 16, 32);
            self.out[self.at..][..block.len()].copy_from_slice(block);
            self.at += block.len();
        }
    }

    #[inline(always)]
    pub fn fixed_header(&mut self, last: bool) {
        self.put(u64::from(last) | 1 << 1, 3);
    }

    /// Spells every code length out in four bits, which is quick to write and to read.
    #[inline(always)]
    pub fn dynamic_header(&mut self, symbol_lens: &[u8], distance_lens: &[u8], last: bool) {
        self.add(u64::from(last) | 2 << 1, 3);
        self.add(symbol_lens.len() as u64 - 257, 5);
        self.add(distance_lens.len() as u64 - 1, 5);
        self.put(19 - 4, 4);
        // The three repeat symbols come first, and get no code.
        self.put(0, 3 * 3);
        self.put(0o4444_4444_4444_4444, 16 * 3);
        for &len in symbol_lens.iter().chain(distance_lens) {
            self.put(reverse_nibble(len).into(), 4);
        }
    }
}

/// Where the code lengths begin in what `dynamic_header` writes.
pub const LENGTHS_AT_BIT: usize = 17 + 19 * 3;

#[inline(always)]
pub fn reverse_nibble(nibble: u8) -> u8 {
    nibble.reverse_bits() >> 4
}

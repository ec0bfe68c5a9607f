//! A reusable byte buffer.

use std::ops::Deref;

/// Like `Vec<u8>`, but it lends out the room past its end, and zeroes that only the first time.
#[derive(Default)]
pub(crate) struct Buffer {
    storage: Vec<u8>,
    len: usize,
}

impl Buffer {
    /// `len` bytes past the end, holding anything. `advance` adds what was put there.
    #[inline]
    pub fn room(&mut self, len: usize) -> &mut [u8] {
        const LEAST_CAPACITY: usize = 8 << 10;
        let end = self.len + len;
        if self.storage.len() < end {
            self.storage.reserve(end.max(LEAST_CAPACITY) - self.storage.len());
            self.storage.resize(end, 0);
        }
        &mut self.storage[self.len..end]
    }

    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.len += len;
    }

    /// Adds `len` bytes that hold anything, for the caller to fill.
    #[inline]
    pub fn grow(&mut self, len: usize) -> &mut [u8] {
        self.room(len);
        self.len += len;
        &mut self.storage[self.len - len..self.len]
    }

    #[inline]
    pub fn push(&mut self, bytes: &[u8]) {
        self.grow(bytes.len()).copy_from_slice(bytes);
    }

    pub fn push_zeros(&mut self, len: usize) {
        self.grow(len).fill(0);
    }

    pub fn tail_mut(&mut self, from: usize) -> &mut [u8] {
        &mut self.storage[from..self.len]
    }

    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    pub fn clear(&mut self) {
        self.len = 0;
    }
}

impl Deref for Buffer {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.storage[..self.len]
    }
}

/// Whether every byte is zero.
pub(crate) fn is_zero(bytes: &[u8]) -> bool {
    // Folding a run at a time lets the compiler use vectors.
    bytes.chunks(64).all(|run| run.iter().fold(0, |all, byte| all | byte) == 0)
}

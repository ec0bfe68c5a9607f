//! Fingerprints of a file's bytes and of its holes, which do not depend on how an archive cut it into pieces.

use std::hash::{BuildHasher, DefaultHasher, Hasher, RandomState};

/// Holes are compared in pages, since no tmpfs keeps smaller ones.
const BLOCK: usize = 4096;
const ZEROS: [u8; BLOCK] = [0; BLOCK];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digest {
    /// A hole and written zeros count as the same bytes.
    pub bytes: u64,
    /// Which blocks hold data.
    pub layout: u64,
    /// How many do.
    pub blocks: u64,
}

impl Digest {
    /// The bytes of a file of this `size` that lie in holes.
    pub fn hole_bytes(&self, size: u64) -> u64 {
        size.saturating_sub(self.blocks * BLOCK as u64)
    }
}

pub struct Digester {
    bytes: DefaultHasher,
    layout: DefaultHasher,
    blocks: u64,
    /// The number of the block that `buffer` holds.
    current: Option<u64>,
    buffer: [u8; BLOCK],
}

impl Digester {
    /// With a random `key`, nobody can prepare two files that have one digest.
    pub fn new(key: &RandomState) -> Self {
        Self { bytes: key.build_hasher(), layout: key.build_hasher(), blocks: 0, current: None, buffer: ZEROS }
    }

    /// Pieces must come in order.
    pub fn add(&mut self, mut offset: u64, mut piece: &[u8]) {
        while !piece.is_empty() {
            let (block, start) = (offset / BLOCK as u64, offset as usize % BLOCK);
            if self.current != Some(block) {
                self.end_block();
                self.current = Some(block);
            }
            let (part, rest) = piece.split_at(piece.len().min(BLOCK - start));
            self.buffer[start..][..part.len()].copy_from_slice(part);
            (offset, piece) = (offset + part.len() as u64, rest);
        }
    }

    fn end_block(&mut self) {
        let Some(block) = self.current.take() else { return };
        self.layout.write_u64(block);
        self.blocks += 1;
        if self.buffer != ZEROS {
            self.bytes.write_u64(block);
            self.bytes.write(&self.buffer);
            self.buffer = ZEROS;
        }
    }

    pub fn finish(mut self) -> Digest {
        self.end_block();
        Digest { bytes: self.bytes.finish(), layout: self.layout.finish(), blocks: self.blocks }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_bytes_and_their_places_count() {
        let key = RandomState::new();
        let digest = |pieces: &[(u64, &[u8])]| {
            let mut digester = Digester::new(&key);
            pieces.iter().for_each(|(offset, piece)| digester.add(*offset, piece));
            digester.finish()
        };
        let sparse = digest(&[(8190, b"abcd")]);
        assert_eq!(digest(&[(8190, b"a"), (8191, b"bcd")]), sparse);
        let dense = digest(&[(0, &[0; 8190]), (8190, b"abcd")]);
        assert!(dense.bytes == sparse.bytes && dense.layout != sparse.layout);
        assert_ne!(digest(&[(4094, b"abcd")]).bytes, sparse.bytes);
    }
}

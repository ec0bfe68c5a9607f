//! The prefixes that give each member's size, so that the next is found without decoding this one.

use crate::Compression;
use crate::deflate::Lanes;

pub const GZIP_MAGIC: &[u8] = &[0x1f, 0x8b, 8];
/// The CRC-32 and the length of the content.
pub const GZIP_TRAILER: usize = 8;
pub const MAX_PREFIX: usize = 32;

/// Deflate, FEXTRA, no time, from Unix; the extra field's length; the subfield's name and length.
const GZIP: &[u8] = b"\x1f\x8b\x08\x04\0\0\0\0\0\x03\x08\0MS\x04\0";
const GZIP_WITH_LANES: &[u8] = b"\x1f\x8b\x08\x04\0\0\0\0\0\x03\x14\0MS\x10\0";
/// A skippable frame of 16 bytes, and a name for it.
const ZSTD: &[u8] = b"\x5d\x2a\x4d\x18\x10\0\0\0MSNP";

#[derive(Clone, Copy)]
pub enum Frame {
    Gzip(Option<Lanes>),
    Zstd { checksum: u32, content_len: u32 },
}

impl Frame {
    /// The frame that `bytes` begin with, if it is ours, and its whole size.
    pub fn parse(bytes: &[u8]) -> Option<(Self, u32)> {
        if let Some([size]) = words_after(GZIP, bytes) {
            Some((Self::Gzip(None), size))
        } else if let Some([size, lanes @ ..]) = words_after::<4>(GZIP_WITH_LANES, bytes) {
            Some((Self::Gzip(Some(lanes)), size))
        } else {
            let [size, checksum, content_len] = words_after(ZSTD, bytes)?;
            Some((Self::Zstd { checksum, content_len }, size))
        }
    }

    pub fn compression(&self) -> Compression {
        match self {
            Self::Gzip(_) => Compression::Gzip,
            Self::Zstd { .. } => Compression::Zstd,
        }
    }

    pub fn prefix_len(&self) -> usize {
        match self {
            Self::Gzip(None) => GZIP.len() + 4,
            Self::Gzip(Some(_)) => GZIP_WITH_LANES.len() + 16,
            Self::Zstd { .. } => ZSTD.len() + 12,
        }
    }

    /// Fills in the prefix of the whole `frame`.
    pub fn write_prefix(&self, frame: &mut [u8]) {
        let size = frame.len() as u32;
        let (fixed, words): (_, &[u32]) = match *self {
            Self::Gzip(None) => (GZIP, &[size]),
            Self::Gzip(Some([second, third, fourth])) => (GZIP_WITH_LANES, &[size, second, third, fourth]),
            Self::Zstd { checksum, content_len } => (ZSTD, &[size, checksum, content_len]),
        };
        let prefix = fixed.iter().copied().chain(words.iter().flat_map(|word| word.to_le_bytes()));
        frame.iter_mut().zip(prefix).for_each(|(slot, byte)| *slot = byte);
    }
}

pub fn words_after<const N: usize>(fixed: &[u8], bytes: &[u8]) -> Option<[u32; N]> {
    Some(bytes.strip_prefix(fixed)?.as_chunks().0.first_chunk()?.map(u32::from_le_bytes))
}

/// Whether `bytes` begin with a zstd frame, skippable or not.
pub fn is_zstd(bytes: &[u8]) -> bool {
    matches!(bytes, [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..=0x5f, 0x2a, 0x4d, 0x18, ..])
}

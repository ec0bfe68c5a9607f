//! Compression: chunks of the tar stream to and from gzip members or zstd frames that stand alone.

mod decode;
mod encode;
pub(crate) mod frame;
mod stream;

pub(crate) use decode::{Decoder, Splitter};
pub(crate) use encode::{Encoder, check_level};

/// How much of the stream a worker takes at a time: little enough to stay in its core's cache.
pub(crate) const CHUNK: usize = 512 << 10;

/// The most that one member or frame may hold.
const MAX_CONTENT: usize = 1 << 20;

fn checksum_of(bytes: &[u8]) -> crc32fast::Hasher {
    let mut checksum = crc32fast::Hasher::new();
    checksum.update(bytes);
    checksum
}

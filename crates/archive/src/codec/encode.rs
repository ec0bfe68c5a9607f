//! Compressing one chunk.

use super::frame::Frame;
use super::{MAX_CONTENT, checksum_of};
use crate::Compression;
use crate::buffer::Buffer;
use crate::deflate::{self, Lanes, Matcher, Method};
use crate::error::{During, Error, ErrorKind, Result};
use libdeflater::{CompressionLvl, Compressor};

pub fn check_level(compression: Compression, level: Option<i32>) -> Result<()> {
    let levels = match compression {
        Compression::Gzip => 0..=12,
        Compression::Zstd => zstd::compression_level_range(),
        Compression::None if level.is_none() => return Ok(()),
        Compression::None => return Err(Error::new(ErrorKind::InvalidOption, "a level needs gzip or zstd")),
    };
    match level {
        Some(level) if !levels.contains(&level) => {
            let message = format!("level {level} is not between {} and {}", levels.start(), levels.end());
            Err(Error::new(ErrorKind::InvalidOption, message))
        }
        _ => Ok(()),
    }
}

/// One worker's compressors, each made when first needed.
#[derive(Default)]
pub struct Encoder {
    matcher: Option<Matcher>,
    libdeflate: Option<Compressor>,
    zstd: Option<zstd::bulk::Compressor<'static>>,
}

impl Encoder {
    /// Puts the compressed `chunk` in the empty `out`, and returns the chunk's checksum. `chunk` is left with anything.
    pub fn encode(
        &mut self,
        compression: Compression,
        level: Option<i32>,
        chunk: &mut Buffer,
        out: &mut Buffer,
    ) -> Result<crc32fast::Hasher> {
        if compression == Compression::None {
            std::mem::swap(chunk, out);
            return Ok(checksum_of(out));
        }
        let mut whole = crc32fast::Hasher::new();
        for content in chunk.chunks(MAX_CONTENT) {
            let start = out.len();
            let checksum = checksum_of(content);
            whole.combine(&checksum);
            let frame = match compression {
                Compression::Zstd => self.zstd(content, checksum.finalize(), level.unwrap_or(1), out)?,
                _ => self.gzip(content, checksum.finalize(), level, out)?,
            };
            frame.write_prefix(out.tail_mut(start));
        }
        Ok(whole)
    }

    fn gzip(&mut self, content: &[u8], checksum: u32, level: Option<i32>, out: &mut Buffer) -> Result<Frame> {
        let method = level.is_none().then(|| deflate::choose_method(content));
        let mut lanes = (method == Some(Method::Huffman)).then(Lanes::default);
        out.grow(Frame::Gzip(lanes).prefix_len());
        match method {
            Some(Method::Store) => deflate::store(content, out),
            Some(Method::Huffman) => lanes = Some(deflate::encode_lanes(content, out)),
            Some(Method::Match { is_text }) => self.matcher.get_or_insert_default().compress(content, is_text, out),
            None => {
                let level = level.and_then(|level| CompressionLvl::new(level).ok()).unwrap_or_default();
                let compressor = self.libdeflate.get_or_insert_with(|| Compressor::new(level));
                let room = out.room(compressor.deflate_compress_bound(content.len()));
                let len =
                    compressor.deflate_compress(content, room).map_err(std::io::Error::other).during("compress")?;
                out.advance(len);
            }
        }
        out.push(&checksum.to_le_bytes());
        out.push(&(content.len() as u32).to_le_bytes());
        Ok(Frame::Gzip(lanes))
    }

    fn zstd(&mut self, content: &[u8], checksum: u32, level: i32, out: &mut Buffer) -> Result<Frame> {
        let frame = Frame::Zstd { checksum, content_len: content.len() as u32 };
        out.grow(frame.prefix_len());
        let compressor = match &mut self.zstd {
            Some(compressor) => compressor,
            empty => empty.insert(zstd::bulk::Compressor::new(level).during("compress")?),
        };
        let room = out.room(zstd::zstd_safe::compress_bound(content.len()));
        let len = compressor.compress_to_buffer(content, room).during("compress")?;
        out.advance(len);
        Ok(frame)
    }
}

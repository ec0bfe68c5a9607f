//! Cutting an archive into pieces, which is serial, and decoding each, which is not.

use super::frame::{self, Frame};
use super::stream::Stream;
use super::{CHUNK, MAX_CONTENT, checksum_of};
use crate::buffer::Buffer;
use crate::error::{Error, Result};
use crate::sys::Inflater;
use crate::{Compression, Input, deflate};

/// A part of the archive that decodes to one chunk.
pub struct Piece<'a> {
    /// Its place among the pieces.
    pub index: u64,
    pub archive_bytes: u64,
    body: Body<'a>,
}

enum Body<'a> {
    Plain(Input<'a>),
    Framed(Frame, Input<'a>),
    /// Already in the decoder's chunk.
    Decoded,
}

pub struct Splitter<'a> {
    rest: Input<'a>,
    compression: Option<Compression>,
    /// Takes over at the first member that does not give its size.
    stream: Option<Box<Stream<'a>>>,
    pieces: u64,
}

impl<'a> Splitter<'a> {
    pub fn new(input: Input<'a>) -> Self {
        Self { rest: input, compression: None, stream: None, pieces: 0 }
    }

    /// The next piece, which the same `decoder` must then decode.
    pub fn next(&mut self, decoder: &mut Decoder) -> Result<Option<Piece<'a>>> {
        let before = self.rest.len();
        let Some(body) = self.next_body(decoder)? else { return Ok(None) };
        self.pieces += 1;
        Ok(Some(Piece { index: self.pieces - 1, archive_bytes: before - self.rest.len(), body }))
    }

    fn next_body(&mut self, decoder: &mut Decoder) -> Result<Option<Body<'a>>> {
        if let Some(stream) = &mut self.stream {
            let more = stream.read_chunk(&mut decoder.chunk)?;
            self.rest = stream.rest();
            return Ok(more.then_some(Body::Decoded));
        }
        if self.rest.len() == 0 {
            return Ok(None);
        }
        let mut prefix = [0; frame::MAX_PREFIX];
        let prefix = self.rest.peek(&mut prefix)?;
        let compression = *self.compression.get_or_insert_with(|| match prefix {
            _ if prefix.starts_with(frame::GZIP_MAGIC) => Compression::Gzip,
            _ if frame::is_zstd(prefix) => Compression::Zstd,
            _ => Compression::None,
        });
        if compression == Compression::None {
            return Ok(Some(Body::Plain(self.rest.split_off(self.rest.len().min(CHUNK as u64))?)));
        }
        match Frame::parse(prefix).filter(|(frame, _)| frame.compression() == compression) {
            Some((_, size)) if size as usize > 2 * MAX_CONTENT => Err(wrong_size()),
            Some((frame, size)) => Ok(Some(Body::Framed(frame, self.rest.split_off(size.into())?))),
            None => {
                self.stream = Some(Box::new(Stream::new(self.rest, compression)));
                self.next_body(decoder)
            }
        }
    }
}

/// One worker's decompressors and buffers.
#[derive(Default)]
pub struct Decoder {
    packed: Buffer,
    chunk: Buffer,
    libdeflate: Option<Inflater>,
    zstd: Option<zstd::bulk::Decompressor<'static>>,
}

impl Decoder {
    /// The content of the piece that was decoded last.
    pub fn chunk(&self) -> &[u8] {
        &self.chunk
    }

    /// Decodes and checks a piece, and returns the checksum of its content.
    pub fn decode(&mut self, piece: &Piece) -> Result<crc32fast::Hasher> {
        let load = |input: &Input, buffer: &mut Buffer| {
            buffer.clear();
            input.peek(buffer.grow(input.len() as usize)).map(drop)
        };
        let expected = match &piece.body {
            Body::Decoded => None,
            Body::Plain(input) => load(input, &mut self.chunk).map(|()| None)?,
            Body::Framed(frame, input) => {
                load(input, &mut self.packed)?;
                Some(self.unpack(*frame)?)
            }
        };
        let checksum = checksum_of(&self.chunk);
        if expected.is_some_and(|expected| expected != checksum.clone().finalize()) {
            return Err(Error::damaged("compressed data fails its checksum"));
        }
        Ok(checksum)
    }

    /// Returns the checksum that the content should have.
    fn unpack(&mut self, frame: Frame) -> Result<u32> {
        let body = self.packed.get(frame.prefix_len()..).ok_or_else(wrong_size)?;
        let (body, [checksum, content_len]) = match frame {
            Frame::Zstd { checksum, content_len } => (body, [checksum, content_len]),
            Frame::Gzip(_) => {
                let (body, trailer) = body.split_last_chunk::<{ frame::GZIP_TRAILER }>().ok_or_else(wrong_size)?;
                (body, frame::words_after(b"", trailer).ok_or_else(wrong_size)?)
            }
        };
        if content_len as usize > MAX_CONTENT {
            return Err(wrong_size());
        }
        self.chunk.clear();
        let content = self.chunk.grow(content_len as usize);
        let decoded = match frame {
            Frame::Gzip(Some(lanes)) => deflate::decode_lanes(body, lanes, content).map(|()| content.len()),
            Frame::Gzip(None) => self.libdeflate.get_or_insert_default().inflate(body, content),
            Frame::Zstd { .. } => self.zstd.get_or_insert_default().decompress_to_buffer(body, content).ok(),
        };
        if decoded == Some(content.len()) { Ok(checksum) } else { Err(Error::damaged("compressed data is invalid")) }
    }
}

fn wrong_size() -> Error {
    Error::damaged("a compressed member has an impossible size")
}

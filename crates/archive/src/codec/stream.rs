//! Serial decoding of gzip and zstd that other programs wrote.

use super::CHUNK;
use crate::buffer::{Buffer, is_zero};
use crate::error::{Error, Result};
use crate::{Compression, Input};
use flate2::bufread::GzDecoder;
use std::io::{self, BufRead, BufReader, Read};

struct Source<'a>(Input<'a>);

impl Read for Source<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).map_err(io::Error::other)
    }
}

enum State<'a> {
    BetweenMembers(BufReader<Source<'a>>),
    Gzip(Box<GzDecoder<BufReader<Source<'a>>>>),
    Zstd(zstd::Decoder<'static, BufReader<Source<'a>>>),
}

pub struct Stream<'a> {
    compression: Compression,
    /// `None` after the end, or an error.
    state: Option<State<'a>>,
    rest: Input<'a>,
}

impl<'a> Stream<'a> {
    pub fn new(input: Input<'a>, compression: Compression) -> Self {
        let source = BufReader::with_capacity(input.len().min(128 << 10) as usize, Source(input));
        Self { compression, state: Some(State::BetweenMembers(source)), rest: input }
    }

    /// The input that has not been read.
    pub fn rest(&self) -> Input<'a> {
        self.rest
    }

    /// Replaces `chunk` with what comes next, unless the stream has ended.
    pub fn read_chunk(&mut self, chunk: &mut Buffer) -> Result<bool> {
        if self.state.is_none() {
            return Ok(false);
        }
        chunk.clear();
        while chunk.len() < CHUNK {
            let Some(state) = self.state.take() else { break };
            self.state = self.step(state, chunk).map_err(|error| match error.downcast() {
                Ok(own) => own,
                Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Error::cut_short(),
                Err(error) => Error::damaged(error),
            })?;
        }
        Ok(true)
    }

    fn step(&mut self, state: State<'a>, chunk: &mut Buffer) -> io::Result<Option<State<'a>>> {
        // The room doubles, so that a small archive does not pay for a whole chunk.
        let room = chunk.room(chunk.len().max(16 << 10).min(CHUNK - chunk.len()));
        let (len, next) = match state {
            State::BetweenMembers(source) => return self.begin_member(source),
            State::Gzip(mut member) => {
                let len = member.read(room)?;
                self.rest = member.get_ref().get_ref().0;
                (len, if len > 0 { State::Gzip(member) } else { State::BetweenMembers(member.into_inner()) })
            }
            State::Zstd(mut frame) => {
                let len = frame.read(room)?;
                self.rest = frame.get_ref().get_ref().0;
                (len, if len > 0 { State::Zstd(frame) } else { State::BetweenMembers(frame.finish()) })
            }
        };
        chunk.advance(len);
        Ok(Some(next))
    }

    fn begin_member(&mut self, mut source: BufReader<Source<'a>>) -> io::Result<Option<State<'a>>> {
        if source.fill_buf()?.first().is_some_and(|&byte| byte != 0) {
            return Ok(Some(match self.compression {
                Compression::Zstd => State::Zstd(zstd::Decoder::with_buffer(source)?.single_frame()),
                _ => State::Gzip(Box::new(GzDecoder::new(source))),
            }));
        }
        // GNU tar pads with NULs when it takes its output for a device.
        while let padding @ [_, ..] = source.fill_buf()? {
            if !is_zero(padding) {
                return Err(io::Error::other("data follows the padding after the compressed stream"));
            }
            let len = padding.len();
            source.consume(len);
        }
        self.rest = source.get_ref().0;
        Ok(None)
    }
}

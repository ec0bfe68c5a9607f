//! Sequential reading, which needs no privilege.

use crate::codec::{Decoder, Splitter};
use crate::error::{Error, Result};
use crate::tar::{Event, Parser};
use crate::{Entry, Input, Limits};

/// Reads the members of an archive in order. Only [`finish`](Self::finish) says that the archive was whole.
pub struct Reader<'a> {
    splitter: Splitter<'a>,
    decoder: Decoder,
    /// How much of the decoder's chunk is parsed.
    parsed: usize,
    parser: Parser,
    checksum: crc32fast::Hasher,
    failed: bool,
}

impl<'a> Reader<'a> {
    /// Reads nothing yet. The compression is told from the first bytes.
    pub fn new(input: Input<'a>, limits: &Limits) -> Self {
        Self {
            splitter: Splitter::new(input),
            decoder: Decoder::default(),
            parsed: 0,
            parser: Parser::new(limits),
            checksum: crc32fast::Hasher::new(),
            failed: false,
        }
    }

    /// The next member, past any data that was not read; `None` at the end.
    pub fn next_entry(&mut self) -> std::result::Result<Option<Entry>, Error> {
        loop {
            match self.next_event()? {
                Some(Event::Entry(entry)) => return Ok(Some(entry)),
                Some(Event::Data { .. }) => {}
                None => return Ok(None),
            }
        }
    }

    /// The next piece of the current member's data, and its offset in the file; `None` after the last.
    ///
    /// Pieces come in order and are not empty. What they leave out, up to the member's size, is holes.
    pub fn next_data(&mut self) -> std::result::Result<Option<(u64, &[u8])>, Error> {
        if !self.parser.has_data() {
            return Ok(None);
        }
        Ok(match self.next_event()? {
            Some(Event::Data { offset, range }) => Some((offset, &self.decoder.chunk()[range])),
            _ => None,
        })
    }

    /// Checks the rest of the archive, and returns the CRC-32 of the whole uncompressed stream.
    pub fn finish(mut self) -> std::result::Result<u32, Error> {
        while self.next_event()?.is_some() {}
        Ok(self.checksum.finalize())
    }

    fn next_event(&mut self) -> Result<Option<Event>> {
        if self.failed {
            return Err(Error::damaged("it cannot be read past an earlier error"));
        }
        self.advance().inspect_err(|_| self.failed = true)
    }

    fn advance(&mut self) -> Result<Option<Event>> {
        loop {
            if let Some(event) = self.parser.next(self.decoder.chunk(), &mut self.parsed)? {
                return Ok(Some(event));
            }
            let Some(piece) = self.splitter.next(&mut self.decoder)? else {
                return self.parser.finish().map(|()| None);
            };
            self.checksum.combine(&self.decoder.decode(&piece)?);
            self.parsed = 0;
        }
    }
}

impl std::fmt::Debug for Reader<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Reader").finish_non_exhaustive()
    }
}

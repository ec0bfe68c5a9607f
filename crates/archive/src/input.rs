//! Where an archive is read from.

use crate::codec::frame::{self, Frame};
use crate::error::{Error, Result};
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// An archive in a file, or in part of one. It is read with `pread`, so the file's offset does not move.
#[derive(Clone, Copy, Debug)]
pub struct Input<'a> {
    file: &'a File,
    offset: u64,
    len: u64,
}

impl<'a> Input<'a> {
    /// The whole of a regular file.
    pub fn file(file: &'a File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        if !metadata.is_file() {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, "the archive is not a regular file"));
        }
        Ok(Self::range(file, 0, metadata.len()))
    }

    /// The `len` bytes at `offset`.
    pub fn range(file: &'a File, offset: u64, len: u64) -> Self {
        Self { file, offset, len }
    }

    /// Whether this crate compressed it, so that it lacks nothing that another tar might drop.
    pub fn is_native(&self) -> bool {
        self.peek(&mut [0; frame::MAX_PREFIX]).is_ok_and(|prefix| Frame::parse(prefix).is_some())
    }

    pub(crate) fn len(&self) -> u64 {
        self.len
    }

    /// Splits off the first `len` bytes.
    pub(crate) fn split_off(&mut self, len: u64) -> Result<Self> {
        let front = Self { len, ..*self };
        self.len = self.len.checked_sub(len).ok_or_else(Error::cut_short)?;
        self.offset = self.offset.saturating_add(len);
        Ok(front)
    }

    /// Fills `buffer` from the start, as far as there is input, and returns that part.
    pub(crate) fn peek<'b>(&self, buffer: &'b mut [u8]) -> Result<&'b [u8]> {
        let len = self.len.min(buffer.len() as u64) as usize;
        match self.file.read_exact_at(&mut buffer[..len], self.offset) {
            Ok(()) => Ok(&buffer[..len]),
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Err(Error::cut_short()),
            Err(error) => Err(Error::io("read the archive", error)),
        }
    }

    /// Like `peek`, and moves past what it read.
    pub(crate) fn read(&mut self, buffer: &mut [u8]) -> Result<usize> {
        let len = self.peek(buffer)?.len();
        self.split_off(len as u64)?;
        Ok(len)
    }
}

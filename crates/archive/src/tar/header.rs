//! The 512-byte header block.

use super::BLOCK;
use crate::error::{Error, Result};
use std::ops::Range;

pub const NAME: Range<usize> = 0..100;
pub const MODE: Range<usize> = 100..108;
pub const UID: Range<usize> = 108..116;
pub const GID: Range<usize> = 116..124;
pub const SIZE: Range<usize> = 124..136;
pub const MTIME: Range<usize> = 136..148;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
pub const LINK: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..265;
pub const MAJOR: Range<usize> = 329..337;
pub const MINOR: Range<usize> = 337..345;
const PREFIX: Range<usize> = 345..500;
/// In GNU's format: the first sparse slots, and the flag that more follow.
pub const SPARSE_SLOTS: Range<usize> = 386..483;
pub const SPARSE_SIZE: Range<usize> = 483..495;

const USTAR: &[u8] = b"ustar\x0000";

/// The values of the type field.
pub mod kind {
    pub const FILE: u8 = b'0';
    pub const OLD_FILE: u8 = 0;
    pub const HARD_LINK: u8 = b'1';
    pub const SYMLINK: u8 = b'2';
    pub const CHAR_DEVICE: u8 = b'3';
    pub const BLOCK_DEVICE: u8 = b'4';
    pub const DIRECTORY: u8 = b'5';
    pub const FIFO: u8 = b'6';
    pub const CONTIGUOUS_FILE: u8 = b'7';
    pub const PAX: u8 = b'x';
    pub const PAX_GLOBAL: u8 = b'g';
    pub const GNU_LONG_NAME: u8 = b'L';
    pub const GNU_LONG_LINK: u8 = b'K';
    pub const GNU_SPARSE: u8 = b'S';
    pub const GNU_LABEL: u8 = b'V';
}

/// A header whose checksum is right.
pub struct Header<'a>(&'a [u8]);

impl<'a> Header<'a> {
    pub fn check(block: &'a [u8]) -> Result<Self> {
        match number(&block[CHECKSUM]) {
            Ok::<u32, _>(stored) if stored == checksum(block) => Ok(Self(block)),
            _ => Err(Error::damaged("a tar header fails its checksum")),
        }
    }

    pub fn kind(&self) -> u8 {
        self.0[TYPE]
    }

    pub fn bytes(&self, field: Range<usize>) -> &'a [u8] {
        &self.0[field]
    }

    pub fn text(&self, field: Range<usize>) -> &'a [u8] {
        until_nul(&self.0[field])
    }

    pub fn number<T: TryFrom<i128>>(&self, field: Range<usize>) -> Result<T> {
        number(&self.0[field])
    }

    /// The directory that goes before the name. GNU's format has other fields there.
    pub fn prefix(&self) -> &'a [u8] {
        if self.0[MAGIC] == *USTAR { self.text(PREFIX) } else { b"" }
    }
}

pub fn until_nul(bytes: &[u8]) -> &[u8] {
    std::ffi::CStr::from_bytes_until_nul(bytes).map_or(bytes, |text| text.to_bytes())
}

/// Octal, or GNU's signed base 256 if the top bit is set.
pub fn number<T: TryFrom<i128>>(field: &[u8]) -> Result<T> {
    let value = match field {
        [first @ 0x80..=0xff, rest @ ..] => {
            let top = i128::from((first << 1) as i8 >> 1);
            Some(rest.iter().fold(top, |value, &byte| value << 8 | i128::from(byte)))
        }
        _ => {
            let field = field.trim_ascii_start();
            let (digits, rest) = field.split_at(field.iter().take_while(|b| matches!(b, b'0'..=b'7')).count());
            let value = digits.iter().fold(0, |value, digit| value << 3 | u64::from(digit - b'0'));
            matches!(rest, [] | [0 | b' ', ..]).then_some(value.into())
        }
    };
    value.and_then(|value| value.try_into().ok()).ok_or_else(|| Error::damaged("a tar header has a bad number"))
}

/// The sum of all bytes, with spaces for the checksum's own.
fn checksum(block: &[u8]) -> u32 {
    // Half a block cannot overflow 16 bits, and narrow sums vectorise well.
    let sum = |bytes: &[u8]| u32::from(bytes.iter().map(|&byte| u16::from(byte)).sum::<u16>());
    sum(&block[..BLOCK / 2]) + sum(&block[BLOCK / 2..BLOCK]) - sum(&block[CHECKSUM]) + sum(b"        ")
}

/// A ustar header being filled in.
pub struct NewHeader([u8; BLOCK]);

impl NewHeader {
    pub fn new(kind: u8) -> Self {
        let mut block = [0; BLOCK];
        block[TYPE] = kind;
        block[MAGIC].copy_from_slice(USTAR);
        Self(block)
    }

    /// Writes as much as fits, and says whether all did.
    pub fn text(&mut self, field: Range<usize>, text: &[u8]) -> bool {
        let len = text.len().min(field.len());
        self.0[field][..len].copy_from_slice(&text[..len]);
        len == text.len()
    }

    /// Writes the number, or 0 if it does not fit, and says whether it did.
    pub fn number(&mut self, field: Range<usize>, value: u64) -> bool {
        let digits = &mut self.0[field.start..field.end - 1];
        let fits = value >> (3 * digits.len()) == 0;
        let mut rest = if fits { value } else { 0 };
        for digit in digits.iter_mut().rev() {
            *digit = b'0' + (rest & 7) as u8;
            rest >>= 3;
        }
        fits
    }

    pub fn finish(&mut self) -> &[u8; BLOCK] {
        self.number(CHECKSUM, checksum(&self.0).into());
        &self.0
    }
}

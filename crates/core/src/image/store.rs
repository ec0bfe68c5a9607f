//! Where an image's files are.

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;

use mountsnap_archive::Input;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::damaged;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::limits::{Limits, within};
use crate::text::Text;

pub struct Store {
    /// As the user named it.
    pub path: Text,
    directory: OwnedFd,
}

/// One file of an image: a range of an open file.
pub struct Member {
    file: File,
    offset: u64,
    pub len: u64,
}

impl Store {
    pub fn open(path: &Path) -> Result<Self> {
        let directory = fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let path = Text::from(path);
        let directory = directory.cannot(|| format!("open the image {path:?}"))?;
        Ok(Self::at(path, directory))
    }

    pub fn at(path: Text, directory: OwnedFd) -> Self {
        Self { path, directory }
    }

    /// The directory that plugins read their files from.
    pub fn directory(&self) -> Result<BorrowedFd<'_>> {
        Ok(self.directory.as_fd())
    }

    pub fn has(&self, name: &[u8]) -> bool {
        !matches!(fs::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW), Err(Errno::NOENT))
    }

    /// Opens only a regular file in the directory itself, since an image could otherwise name any file of the host.
    pub fn member(&self, name: &[u8]) -> Result<Member> {
        if name.contains(&b'/') {
            return Err(damaged(name, "a file of an image has no slash in its name"));
        }
        let action = || format!("open {:?} in the image {:?}", Text::from(name), self.path);
        // Look before opening, as opening a device has effects of its own.
        let stat = match fs::statat(&self.directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Err(self.lacks(name)),
            other => other.cannot(action)?,
        };
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(damaged(name, "it is not a regular file"));
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = fs::openat(&self.directory, name, flags, Mode::empty()).cannot(action)?;
        Ok(Member { file: file.into(), offset: 0, len: stat.st_size as u64 })
    }

    fn lacks(&self, name: &[u8]) -> Error {
        Error::new(ErrorKind::Image, format!("the image {:?} is incomplete", self.path))
            .cause(format!("{:?} is missing", Text::from(name)))
            .remedy("copy the whole image directory")
    }

    pub fn reader<'a>(&'a self, limits: &'a Limits) -> Reader<'a> {
        Reader { store: self, limits, bytes: 0, mounts: 0 }
    }
}

impl Member {
    pub fn input(&self) -> Input<'_> {
        Input::range(&self.file, self.offset, self.len)
    }

    /// The CRC-32 of its bytes.
    pub fn checksum(&self, name: &[u8]) -> Result<u32> {
        let (mut crc, mut buffer) = (crc32fast::Hasher::new(), vec![0; self.len.min(1 << 20) as usize]);
        for start in (0..self.len).step_by(1 << 20) {
            let piece = &mut buffer[..(self.len - start).min(1 << 20) as usize];
            self.read_at(name, piece, start)?;
            crc.update(piece);
        }
        Ok(crc.finalize())
    }

    fn read_at(&self, name: &[u8], buffer: &mut [u8], start: u64) -> Result<()> {
        self.file
            .read_exact_at(buffer, self.offset + start)
            .cannot(|| format!("read the image file {:?}", Text::from(name)))
    }
}

/// Reads an image's small files whole, within the limits.
pub struct Reader<'a> {
    pub store: &'a Store,
    pub limits: &'a Limits,
    bytes: u64,
    mounts: u64,
}

impl Reader<'_> {
    pub fn read(&mut self, name: &[u8]) -> Result<Vec<u8>> {
        let member = self.store.member(name)?;
        self.bytes = self.bytes.saturating_add(member.len);
        within("metadata-bytes", self.bytes, self.limits.metadata_bytes)?;
        let mut content = vec![0; member.len as usize];
        member.read_at(name, &mut content, 0)?;
        Ok(content)
    }

    pub fn count_mount(&mut self) -> Result<()> {
        self.mounts += 1;
        within("mounts", self.mounts, self.limits.mounts)
    }
}

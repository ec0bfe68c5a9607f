//! Where an image's files are: in a directory or a tar archive, alone or within a container engine's checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use mountsnap_archive::Input;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;

use super::packed::Packed;
use super::{FileSum, damaged, manifest, names};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::file;
use crate::limits::{Limits, within};
use crate::model::{Snapshot, Supply, Tree};
use crate::text::Text;

/// The directory of a checkpoint that has CRIU's files. The next two lie beside it.
pub const CHECKPOINT: &[u8] = b"checkpoint";
/// The container's OCI spec.
pub const SPEC: &[u8] = b"spec.dump";
/// Podman's archive of the external `/dev/shm`.
pub const SHARED_MEMORY: &[u8] = b"devshm-checkpoint.tar";

#[derive(Clone)]
pub struct Store {
    /// As the user named it.
    pub path: Text,
    place: Arc<Place>,
}

enum Place {
    /// `around` is the unpacked checkpoint that `images` is part of.
    Directory {
        images: OwnedFd,
        around: Option<OwnedFd>,
    },
    Packed(Packed),
}

/// One file of an image: a range of an open file.
pub struct Member {
    file: File,
    offset: u64,
    pub len: u64,
}

impl Store {
    /// Opens the very directory that has an image's files.
    pub fn open(path: &Path) -> Result<Self> {
        let directory = fs::open(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
        let path = Text::from(path);
        let directory = directory.cannot(|| format!("open the image {path:?}"))?;
        Ok(Self::at(path, directory))
    }

    pub fn at(path: Text, directory: OwnedFd) -> Self {
        Self { path, place: Arc::new(Place::Directory { images: directory, around: None }) }
    }

    /// Opens an image in any of its forms.
    pub fn locate(path: &Path, limits: &Limits) -> Result<Self> {
        let shown = Text::from(path);
        let action = || format!("open the image {shown:?}");
        let place = match FileType::from_raw_mode(fs::stat(path).cannot(action)?.st_mode) {
            FileType::RegularFile => Place::Packed(Packed::read(File::open(path).cannot(action)?, &shown, limits)?),
            FileType::Directory => {
                let top = file::open_path(path).and_then(file::open_directory).cannot(action)?;
                let is_image = [names::MANIFEST, names::INVENTORY].iter().any(|name| exists(&top, name.as_bytes()));
                match file::walk(&top, CHECKPOINT).and_then(file::open_directory) {
                    Ok(images) if !is_image => Place::Directory { images, around: Some(top) },
                    Err(errno @ Errno::ACCESS) if !is_image => return Err(errno).cannot(action),
                    _ => Place::Directory { images: top, around: None },
                }
            }
            _ => {
                return Err(Error::new(ErrorKind::Argument, format!("{shown:?} is no image"))
                    .cause("it is neither a directory nor a regular file")
                    .remedy("save a stream to a file first"));
            }
        };
        Ok(Self { path: shown, place: Arc::new(place) })
    }

    /// The directory that plugins read their files from.
    pub fn directory(&self) -> Result<BorrowedFd<'_>> {
        match &*self.place {
            Place::Directory { images, .. } => Ok(images.as_fd()),
            Place::Packed(_) => Err(Error::new(ErrorKind::Argument, format!("{:?} is an archive", self.path))
                .cause("a plugin can read only a directory")
                .remedy("unpack it")),
        }
    }

    pub fn has(&self, name: &[u8]) -> bool {
        match &*self.place {
            Place::Directory { images, around } => exists(holder(images, around, name), name),
            Place::Packed(packed) => packed.has(name),
        }
    }

    /// The names of all files that lie with the mount records.
    pub fn names(&self) -> Result<Vec<Text>> {
        match &*self.place {
            Place::Directory { images, .. } => file::names(images).cannot(|| format!("list {:?}", self.path)),
            Place::Packed(packed) => Ok(packed.names()),
        }
    }

    /// Opens only a regular file in the directory itself, since an image could otherwise name any file of the host.
    pub fn member(&self, name: &[u8]) -> Result<Member> {
        if name.contains(&b'/') {
            return Err(damaged(name, "a file of an image has no slash in its name"));
        }
        let directory = match &*self.place {
            Place::Directory { images, around } => holder(images, around, name),
            Place::Packed(packed) => return packed.member(name)?.ok_or_else(|| self.lacks(name)),
        };
        let action = || format!("open {:?} in the image {:?}", Text::from(name), self.path);
        // Look before opening, as opening a device has effects of its own.
        let stat = match fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW) {
            Err(Errno::NOENT) => return Err(self.lacks(name)),
            other => other.cannot(action)?,
        };
        if !FileType::from_raw_mode(stat.st_mode).is_file() {
            return Err(damaged(name, "it is not a regular file"));
        }
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::NOCTTY | OFlags::CLOEXEC;
        let file = fs::openat(directory, name, flags, Mode::empty()).cannot(action)?;
        Ok(Member::new(file.into(), 0, stat.st_size as u64))
    }

    /// The OCI spec of a checkpoint. It comes with the image, so it must never choose what is mounted.
    pub fn spec(&self, limits: &Limits) -> Result<Option<Vec<u8>>> {
        self.has(SPEC).then(|| self.reader(limits).read(SPEC)).transpose()
    }

    /// What the manifest says each file must be, whatever state the mount records are in.
    pub fn listed_files(&self, limits: &Limits) -> Result<BTreeMap<Text, FileSum>> {
        let manifest = manifest::decode(&self.reader(limits).read(names::MANIFEST.as_bytes())?, limits)?;
        Ok(manifest.files.into_iter().map(|file| (file.name.clone(), file)).collect())
    }

    /// Makes Podman's archive the saved content of the external at `/dev/shm`, unless that has some already.
    pub(super) fn attach_shared_memory(&self, snapshot: &mut Snapshot) -> Result<()> {
        if !self.has(SHARED_MEMORY) {
            return Ok(());
        }
        let tree = Tree::new(snapshot)?;
        let stack = std::iter::successors(Some(tree.resolve(b"/dev/shm")), |mount| tree.parent(mount));
        let externals = stack
            .take_while(|mount| &*mount.mountpoint == b"/dev/shm")
            .filter(|mount| matches!(mount.extra.supply, Some(Supply::Declared { .. } | Supply::Found { .. })));
        // The engine's mount came before any that the container put on it.
        let id = externals.last().map(|mount| mount.id);
        for mount in snapshot.mounts.iter_mut().filter(|mount| Some(mount.id) == id) {
            mount.extra.volume.get_or_insert(SHARED_MEMORY.into());
            // Podman reads it from outside the container's user namespace.
            snapshot.superblocks.entry(mount.device).or_default().host_ids = true;
        }
        Ok(())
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

fn exists(directory: &OwnedFd, name: &[u8]) -> bool {
    !matches!(fs::statat(directory, name, AtFlags::SYMLINK_NOFOLLOW), Err(Errno::NOENT))
}

fn holder<'a>(images: &'a OwnedFd, around: &'a Option<OwnedFd>, name: &[u8]) -> &'a OwnedFd {
    around.as_ref().filter(|_| [SPEC, SHARED_MEMORY].contains(&name)).unwrap_or(images)
}

impl Member {
    pub(super) fn new(file: File, offset: u64, len: u64) -> Self {
        Self { file, offset, len }
    }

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

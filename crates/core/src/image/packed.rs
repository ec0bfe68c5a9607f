//! An image inside one tar archive, such as a container engine's checkpoint.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use mountsnap_archive::{Entry, EntryKind, Input, Reader};

use super::store::{CHECKPOINT, Member, SHARED_MEMORY, SPEC};
use super::{damaged, names};
use crate::archive;
use crate::error::{Cause, Context, Error, ErrorKind, Result};
use crate::limits::{Limits, within};
use crate::model::path;
use crate::text::Text;

const TAR_BLOCK: u64 = 512;
/// Starting anew behind a member costs about as much as reading through this much of it.
const WORTH_SKIPPING: u64 = 1 << 20;
/// What a member costs towards the limit on metadata, besides its name.
const BYTES_PER_MEMBER: u64 = 64;

pub struct Packed {
    archive: File,
    /// An unlinked file with the members that cannot be read in place.
    spool: Option<File>,
    spooled_bytes: u64,
    members: BTreeMap<Text, Place>,
    /// The directory of the archive that holds the image.
    directory: Text,
}

#[derive(Clone, Copy)]
enum Place {
    Archive {
        offset: u64,
        len: u64,
    },
    Spool {
        offset: u64,
        len: u64,
    },
    /// It was passed over.
    Nowhere,
    NotRegular,
}

impl Packed {
    pub fn read(archive: File, path: &Text, limits: &Limits) -> Result<Self> {
        let action = || format!("read the archive {path:?}");
        let mut packed =
            Self { archive, spool: None, spooled_bytes: 0, members: BTreeMap::new(), directory: Text::default() };
        if !(packed.is_compressed_at(0) || packed.has_at(257, b"ustar")) {
            return Err(Error::new(ErrorKind::Image, format!("{path:?} is no image"))
                .cause("it is neither a directory nor a tar archive, plain, gzip or zstd"));
        }
        packed.scan(limits, |member| is_needed(path::split_last(member).1)).cannot(action)?;
        packed.directory = packed.find_image(path)?;
        // An image of ours may also have the files of plugins, under any name.
        let directory = packed.directory.clone();
        let is_beside =
            |member: &[u8]| path::split_last(member).0 == &*directory && !is_bulk(path::split_last(member).1);
        let lacks_some = packed.members.iter().any(|(name, place)| is_beside(name) && matches!(place, Place::Nowhere));
        if lacks_some && packed.has(names::MANIFEST.as_bytes()) {
            (packed.spool, packed.spooled_bytes) = (None, 0);
            packed.scan(limits, is_beside).cannot(action)?;
        }
        Ok(packed)
    }

    fn has_at(&self, offset: u64, magic: &[u8]) -> bool {
        let mut found = vec![0; magic.len()];
        self.archive.read_exact_at(&mut found, offset).is_ok() && found == magic
    }

    fn is_compressed_at(&self, offset: u64) -> bool {
        let mut magic = [0; 4];
        self.archive.read_exact_at(&mut magic, offset).is_ok()
            && matches!(magic, [0x1f, 0x8b, 8, _] | [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18])
    }

    /// Lists the members, and spools those that are wanted and are not plain bytes of the archive.
    fn scan(&mut self, limits: &Limits, is_wanted: impl Fn(&[u8]) -> bool) -> Result<()> {
        let file = self.archive.try_clone().cannot(|| "keep it open")?;
        let (size, is_plain) = (file.metadata().cannot(|| "examine it")?.len(), !self.is_compressed_at(0));
        let read_from =
            |start: u64| Reader::new(Input::range(&file, start, size.saturating_sub(start)), &archive::limits(limits));
        let (mut start, mut reader, mut name_bytes) = (0, read_from(0), 0);
        while let Some(entry) = reader.next_entry().map_err(unreadable)? {
            let name = Text::from(&*entry.path);
            name_bytes += BYTES_PER_MEMBER + name.len() as u64;
            within("metadata-bytes", name_bytes, limits.metadata_bytes)?;
            let place = match &entry.kind {
                EntryKind::File if is_plain && !entry.sparse => {
                    let offset = start + entry.data_offset;
                    let next = offset.saturating_add(entry.size.next_multiple_of(TAR_BLOCK));
                    if entry.size >= WORTH_SKIPPING && !self.is_compressed_at(next) {
                        (start, reader) = (next, read_from(next));
                    }
                    Place::Archive { offset, len: entry.size }
                }
                EntryKind::File if is_wanted(&name) => self.spool(&entry, &mut reader, limits)?,
                EntryKind::File => Place::Nowhere,
                EntryKind::HardLink(other) => *self.members.get(&Text::from(&**other)).unwrap_or(&Place::NotRegular),
                _ => Place::NotRegular,
            };
            self.members.insert(name, place);
        }
        Ok(())
    }

    fn spool(&mut self, entry: &Entry, reader: &mut Reader, limits: &Limits) -> Result<Place> {
        let offset = self.spooled_bytes;
        self.spooled_bytes = offset.saturating_add(entry.size);
        within("unpacked-bytes", self.spooled_bytes, limits.unpacked_bytes)?;
        let failed = |outcome: std::io::Error| {
            let (name, directory) = (Text::from(&*entry.path), Text::from(std::env::temp_dir()));
            Error::new(ErrorKind::System, format!("cannot unpack {name:?} in {directory:?}"))
                .cause(outcome)
                .remedy("set TMPDIR to a directory with room for it, or decompress the archive")
        };
        let spool = match &mut self.spool {
            Some(spool) => spool,
            none => none.insert(tempfile::tempfile().map_err(failed)?),
        };
        spool.set_len(self.spooled_bytes).map_err(failed)?;
        while let Some((at, piece)) = reader.next_data().map_err(unreadable)? {
            spool.write_all_at(piece, offset + at).map_err(failed)?;
        }
        Ok(Place::Spool { offset, len: entry.size })
    }

    /// The top, a checkpoint's usual place, or else the only directory with an image.
    fn find_image(&self, shown: &Text) -> Result<Text> {
        let is_mark = |name: &[u8]| [names::MANIFEST, names::INVENTORY].iter().any(|mark| mark.as_bytes() == name);
        let split = self.members.keys().map(|member| path::split_last(member));
        let mut found: Vec<_> = split.filter(|(_, name)| is_mark(name)).map(|(directory, _)| directory).collect();
        found.sort();
        found.dedup();
        let usual = [b"", CHECKPOINT].into_iter().find(|usual| found.contains(usual));
        match (usual, &found[..]) {
            (Some(directory), _) | (None, &[directory]) => Ok(directory.into()),
            (None, &[one, other, ..]) => Err(Error::new(ErrorKind::Image, format!("{shown:?} holds several images"))
                .cause(format!("there is one in {:?} and one in {:?}", Text::from(one), Text::from(other)))
                .remedy("unpack it, and name one of them")),
            (None, []) => Ok(Text::default()),
        }
    }

    fn place(&self, name: &[u8]) -> Option<Place> {
        let (above, last) = path::split_last(&self.directory);
        let is_outside = last == CHECKPOINT && [SPEC, SHARED_MEMORY].contains(&name);
        self.members.get(&path::join(if is_outside { above } else { &self.directory }, name)).copied()
    }

    pub fn has(&self, name: &[u8]) -> bool {
        self.place(name).is_some()
    }

    pub fn names(&self) -> Vec<Text> {
        let split = self.members.keys().map(|member| path::split_last(member));
        split.filter(|(directory, _)| *directory == &*self.directory).map(|(_, name)| name.into()).collect()
    }

    /// `None` if the archive lacks it.
    pub fn member(&self, name: &[u8]) -> Result<Option<Member>> {
        let (file, offset, len) = match (self.place(name), &self.spool) {
            (None, _) => return Ok(None),
            (Some(Place::Archive { offset, len }), _) => (&self.archive, offset, len),
            (Some(Place::Spool { offset, len }), Some(spool)) => (spool, offset, len),
            _ => return Err(damaged(name, "it is not a regular file of its own")),
        };
        Ok(Some(Member::new(file.try_clone().cannot(|| "keep the archive open")?, offset, len)))
    }
}

/// Whether a file of this name says something about mounts. Most of a checkpoint is memory and the root's changes.
fn is_needed(name: &[u8]) -> bool {
    let prefixes = ["mountsnap", "mountpoints-", "tmpfs-", "userns-", "ids-", "pstree.img", names::INVENTORY];
    prefixes.iter().any(|prefix| name.starts_with(prefix.as_bytes())) || [SPEC, SHARED_MEMORY].contains(&name)
}

fn is_bulk(name: &[u8]) -> bool {
    name == b"rootfs-diff.tar" || name.starts_with(b"pages-") && name.ends_with(b".img")
}

fn unreadable(cause: mountsnap_archive::Error) -> Error {
    cause.explain(String::new())
}

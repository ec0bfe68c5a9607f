//! The model to and from CRIU's files and the manifest.

mod bounds;
mod criu;
mod manifest;
pub mod names;
mod packed;
mod records;
mod store;
mod wire;
mod writer;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;

pub use self::manifest::FileSum;
pub use self::store::{Member, SHARED_MEMORY, Store};
pub use self::writer::Writer;
use crate::error::{Error, ErrorKind, Result};
use crate::hook::index::Index;
use crate::limits::Limits;
use crate::model::{Snapshot, Tree};
use crate::text::Text;

/// An image whose mount records have been read and checked. Its archives are checked as they are read.
pub struct Image {
    pub snapshot: Snapshot,
    pub store: Store,
    /// What each file must be. An image that CRIU wrote has no such list.
    pub files: Option<BTreeMap<Text, FileSum>>,
    /// The archives that the hook saved beside CRIU's files.
    pub hook_files: Vec<FileSum>,
}

pub fn damaged(name: &[u8], why: impl Display) -> Error {
    Error::new(ErrorKind::Image, format!("the image file {:?} is damaged", Text::from(name)))
        .cause(why)
        .remedy("use another copy of the image")
}

impl Image {
    pub fn open(path: &Path, limits: &Limits) -> Result<Self> {
        Self::read(Store::locate(path, limits)?, limits)
    }

    pub fn read(store: Store, limits: &Limits) -> Result<Self> {
        let mut reader = store.reader(limits);
        let (mut snapshot, files) = if store.has(names::MANIFEST.as_bytes()) {
            manifest::read(&mut reader).map(|(snapshot, files)| (snapshot, Some(files)))?
        } else if store.has(names::INVENTORY.as_bytes()) {
            let mut snapshot = criu::read(&mut reader)?;
            store.attach_shared_memory(&mut snapshot)?;
            (snapshot, None)
        } else {
            return Err(Error::new(ErrorKind::Image, format!("{:?} is incomplete, or is no image", store.path))
                .cause(format!("it has neither {} nor CRIU's {}", names::MANIFEST, names::INVENTORY))
                .remedy("name the directory of a dump that finished"));
        };
        bounds::check(&snapshot, limits)?;
        Tree::new(&snapshot)?;
        let index = if files.is_none() { Index::read(&store, limits)? } else { None };
        let hook_files = index.map_or(Ok(Vec::new()), |index| index.attach(&mut snapshot))?;
        let image = Self { snapshot, store, files, hook_files };
        let mut named = std::collections::HashSet::new();
        // One small file could otherwise be unpacked any number of times.
        if let Some(name) = image.archives().find(|name| !named.insert(*name)) {
            return Err(damaged(name, "the image names it twice"));
        }
        Ok(image)
    }

    /// The names of the archives that the snapshot refers to.
    pub fn archives(&self) -> impl Iterator<Item = &Text> {
        let of_superblocks =
            self.snapshot.superblocks.values().flat_map(|superblock| [&superblock.archive, &superblock.ghost_archive]);
        of_superblocks.chain(self.snapshot.mounts.iter().map(|mount| &mount.extra.volume)).flatten()
    }

    /// Opens a file, and checks its size.
    pub fn member(&self, name: &[u8]) -> Result<Member> {
        let member = self.store.member(name)?;
        self.expected(name)?.map_or(Ok(()), |expected| expected.check_size(name, member.len))?;
        Ok(member)
    }

    /// The size of a file, checked.
    pub fn size(&self, name: &[u8]) -> Result<u64> {
        self.member(name).map(|member| member.len)
    }

    /// Checks the checksum of an archive that has been read.
    pub fn confirm(&self, name: &[u8], checksum: u32) -> Result<()> {
        self.expected(name)?.map_or(Ok(()), |expected| expected.check_crc(name, checksum))
    }

    /// Checks the files that are neither mount records nor archives, such as those of plugins.
    pub fn confirm_other_files(&self) -> Result<()> {
        let archives: std::collections::HashSet<_> = self.archives().collect();
        let others = self
            .files
            .iter()
            .flatten()
            .filter(|(name, _)| !archives.contains(name) && !name.starts_with(b"mountpoints-"));
        Error::all(
            others.filter_map(|(name, _)| {
                self.member(name).and_then(|file| self.confirm(name, file.checksum(name)?)).err()
            }),
        )
    }

    fn expected(&self, name: &[u8]) -> Result<Option<&FileSum>> {
        match &self.files {
            Some(files) => manifest::listed(files, name).map(Some),
            None => Ok(self.hook_files.iter().find(|file| *file.name == *name)),
        }
    }
}

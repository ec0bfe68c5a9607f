//! The members of one archive as a tree, without their data.

use std::collections::BTreeMap;
use std::hash::RandomState;

use mountsnap_archive::{Entry, EntryKind, Reader};

use super::digest::{Digest, Digester};
use crate::archive;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::image::{Image, Member};
use crate::limits::{Limits, within};
use crate::model::path;
use crate::text::Text;

/// What a name costs towards the limit on metadata, besides its bytes.
const BYTES_PER_NAME: usize = 16;

/// A name in a [`Catalog`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Node(usize);

/// A file, which may have several names.
pub struct Inode {
    /// Its number in the catalog.
    pub number: usize,
    /// The member that holds it; never a hard link.
    pub entry: Entry,
    pub names: u64,
    /// A directory that has no member, so that nothing is known of it.
    pub is_implied: bool,
    pub digest: Digest,
}

pub struct Catalog {
    /// For each node, its inode and its children. The first is the top directory.
    nodes: Vec<(usize, BTreeMap<Text, Node>)>,
    pub inodes: Vec<Inode>,
    bytes: u64,
    /// The CRC-32 of the tar stream.
    pub checksum: u32,
}

impl Catalog {
    /// Reads an archive whole, and confirms its checksum. With a `key`, it also takes the digest of each file.
    pub fn of(image: &Image, name: &Text, limits: &Limits, key: Option<&RandomState>) -> Result<Self> {
        let catalog = Self::read(&image.member(name)?, name, limits, key)?;
        image.confirm(name, catalog.checksum).map(|()| catalog)
    }

    pub fn read(member: &Member, name: &Text, limits: &Limits, key: Option<&RandomState>) -> Result<Self> {
        let action = || format!("read the image file {name:?}");
        let mut catalog = Self { nodes: Vec::new(), inodes: Vec::new(), bytes: 0, checksum: 0 };
        catalog.imply_directory();
        let mut reader = Reader::new(member.input(), &archive::limits(limits));
        while let Some(entry) = reader.next_entry().cannot(action)? {
            let mut digester = key.filter(|_| entry.kind == EntryKind::File).map(Digester::new);
            while let Some(digester) = &mut digester
                && let Some((offset, piece)) = reader.next_data().cannot(action)?
            {
                digester.add(offset, piece);
            }
            catalog.add(entry, digester.map(Digester::finish).unwrap_or_default()).cannot(action)?;
            within("metadata-bytes", catalog.bytes, limits.metadata_bytes)?;
        }
        catalog.checksum = reader.finish().cannot(action)?;
        Ok(catalog)
    }

    fn add(&mut self, entry: Entry, digest: Digest) -> Result<()> {
        let path = Text::from(&*entry.path);
        let malformed = |why: &str| Err(Error::new(ErrorKind::Image, format!("its member {path:?} {why}")));
        let mut node = Node(0);
        let (mut is_new, mut length) = (false, 0);
        for name in path::components(&path) {
            if !self.is_directory(node) {
                return malformed("lies below something that is not a directory");
            }
            let known = self.child(node, name);
            (is_new, length) = (known.is_none(), length + 1 + name.len());
            // Every new name counts with its whole path, as a listing or a diff will spell that out.
            self.bytes += if is_new { length as u64 } else { 0 };
            node = known.unwrap_or_else(|| {
                let child = self.imply_directory();
                self.nodes[node.0].1.insert(name.into(), child);
                child
            });
        }
        if !is_new && (entry.kind != EntryKind::Directory || !self.is_directory(node)) {
            return malformed("has a name that is taken");
        }
        let target = if let EntryKind::Symlink(target) = &entry.kind { target.as_os_str().len() } else { 0 };
        let xattrs: usize = entry.xattrs.iter().map(|(name, value)| BYTES_PER_NAME + name.len() + value.len()).sum();
        self.bytes += (target + xattrs) as u64;
        if let EntryKind::HardLink(target) = &entry.kind {
            let Some(other) = self.find(&Text::from(&**target)).filter(|other| !self.is_directory(*other)) else {
                return malformed("is a hard link to no file");
            };
            let number = self.nodes[other.0].0;
            self.inodes.pop();
            self.inodes[number].names += 1;
            self.nodes[node.0].0 = number;
        } else {
            let number = self.nodes[node.0].0;
            self.inodes[number] = Inode { number, entry, names: 1, is_implied: false, digest };
        }
        Ok(())
    }

    fn imply_directory(&mut self) -> Node {
        let (mut entry, number) = (Entry::default(), self.inodes.len());
        (entry.kind, entry.mode) = (EntryKind::Directory, 0o755);
        self.inodes.push(Inode { number, entry, names: 1, is_implied: true, digest: Digest::default() });
        self.nodes.push((number, BTreeMap::new()));
        self.bytes += BYTES_PER_NAME as u64;
        Node(self.nodes.len() - 1)
    }

    /// Follows no symlink.
    pub fn find(&self, member: &[u8]) -> Option<Node> {
        path::components(member).try_fold(Node(0), |node, name| self.child(node, name))
    }

    pub fn child(&self, node: Node, name: &[u8]) -> Option<Node> {
        self.children(node).get(name).copied()
    }

    pub fn children(&self, node: Node) -> &BTreeMap<Text, Node> {
        &self.nodes[node.0].1
    }

    pub fn inode(&self, node: Node) -> &Inode {
        &self.inodes[self.nodes[node.0].0]
    }

    fn is_directory(&self, node: Node) -> bool {
        self.inode(node).entry.kind == EntryKind::Directory
    }
}

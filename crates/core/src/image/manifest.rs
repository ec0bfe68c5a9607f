//! `mountsnap.json`: the format version, the checksums, and all that CRIU's records cannot say.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::store::Reader;
use super::wire::{self, MountRecord};
use super::{bounds, damaged, names, records};
use crate::error::{Error, ErrorKind, Result};
use crate::limits::{Limits, within};
use crate::model::{Device, Extra, MountId, Namespace, PeerGroup, Snapshot, Superblock, UserNamespace, ViewKind};
use crate::text::Text;

const FORMAT: u64 = 1;
const NAME: &[u8] = names::MANIFEST.as_bytes();
/// The manifest's checksum is that of its own bytes, with this in place of the checksum.
const BLANK_CHECKSUM: &str = "00000000";

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FileSum {
    pub name: Text,
    pub size: u64,
    /// For an archive, that of the tar stream inside.
    pub crc32: u32,
}

/// What every version of the format begins with.
#[derive(Deserialize)]
struct Header {
    format: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Manifest {
    format: u64,
    checksum: String,
    namespaces: Vec<Namespace>,
    user_namespaces: Vec<UserNamespace>,
    own_namespaces: BTreeSet<ViewKind>,
    host_groups: BTreeSet<PeerGroup>,
    superblocks: BTreeMap<Device, Superblock>,
    mounts: BTreeMap<MountId, Extra>,
    /// Where the record's field holds something else for CRIU's sake.
    sources: BTreeMap<MountId, Text>,
    pub files: Vec<FileSum>,
}

impl FileSum {
    pub fn of(name: Text, content: &[u8]) -> Self {
        Self { name, size: content.len() as u64, crc32: crc32fast::hash(content) }
    }

    pub fn check_size(&self, name: &[u8], size: u64) -> Result<()> {
        if size == self.size { Ok(()) } else { Err(damaged(name, format!("it has {size} bytes, not {}", self.size))) }
    }

    pub fn check_crc(&self, name: &[u8], crc32: u32) -> Result<()> {
        if crc32 == self.crc32 { Ok(()) } else { Err(damaged(name, "its checksum is not the one in the manifest")) }
    }
}

pub(super) fn listed<'a>(files: &'a BTreeMap<Text, FileSum>, name: &[u8]) -> Result<&'a FileSum> {
    files.get(name).ok_or_else(|| damaged(NAME, format!("it does not list {:?}", Text::from(name))))
}

pub(super) fn encode(snapshot: &Snapshot, sources: BTreeMap<MountId, Text>, files: Vec<FileSum>) -> Vec<u8> {
    let with_extras = snapshot.mounts.iter().filter(|mount| mount.extra != Extra::default());
    let manifest = Manifest {
        format: FORMAT,
        checksum: BLANK_CHECKSUM.into(),
        namespaces: snapshot.namespaces.clone(),
        user_namespaces: snapshot.users.clone(),
        own_namespaces: snapshot.own.clone(),
        host_groups: snapshot.host_groups.clone(),
        superblocks: snapshot.superblocks.clone(),
        mounts: with_extras.map(|mount| (mount.id, mount.extra.clone())).collect(),
        sources,
        files,
    };
    let blank = serde_json::to_string(&manifest).expect("its maps have numbers for keys") + "\n";
    blank.replacen(BLANK_CHECKSUM, &format!("{:08x}", crc32fast::hash(blank.as_bytes())), 1).into_bytes()
}

pub(super) fn decode(bytes: &[u8], limits: &Limits) -> Result<Manifest> {
    bounds::check_json(bytes, limits)?;
    let malformed = |error: &dyn std::fmt::Display| damaged(NAME, Text::from(error.to_string()));
    let text = str::from_utf8(bytes).map_err(|error| malformed(&error))?;
    // A later format may have other fields and another checksum, so its number is looked at first.
    let parsed = serde_json::from_str::<Manifest>(text);
    let format = parsed
        .as_ref()
        .map(|manifest| manifest.format)
        .or_else(|_| serde_json::from_str::<Header>(text).map(|header| header.format));
    if let Ok(later @ FORMAT..) = format
        && later != FORMAT
    {
        return Err(Error::new(ErrorKind::Version, format!("{} is of format version {later}", names::MANIFEST))
            .cause(format!("this mountsnap reads versions up to {FORMAT}"))
            .remedy("use a later mountsnap"));
    }
    let manifest = parsed.map_err(|error| malformed(&error))?;
    let computed = crc32fast::hash(text.replacen(&manifest.checksum, BLANK_CHECKSUM, 1).as_bytes());
    if manifest.checksum != format!("{computed:08x}") || manifest.format != FORMAT {
        return Err(damaged(NAME, "its checksum is wrong"));
    }
    Ok(manifest)
}

pub(super) fn read(reader: &mut Reader) -> Result<(Snapshot, BTreeMap<Text, FileSum>)> {
    let mut manifest = decode(&reader.read(NAME)?, reader.limits)?;
    within("namespaces", manifest.namespaces.len() as u64, reader.limits.namespaces)?;
    let files: BTreeMap<_, _> = manifest.files.into_iter().map(|file| (file.name.clone(), file)).collect();
    let mut mounts = Vec::new();
    for namespace in &manifest.namespaces {
        let (name, first) = (names::mountpoints(namespace.id), mounts.len());
        let (expected, content) = (listed(&files, &name)?, reader.read(&name)?);
        expected.check_size(&name, content.len() as u64)?;
        expected.check_crc(&name, crc32fast::hash(&content))?;
        wire::decode(&name, &content, reader.limits, |record: MountRecord| {
            reader.count_mount()?;
            let mut mount = records::decode(namespace.id, &record)
                .ok_or_else(|| damaged(&name, "a record lacks a required field"))?;
            mount.extra = manifest.mounts.remove(&mount.id).unwrap_or_default();
            mount.source = manifest.sources.remove(&mount.id).unwrap_or(mount.source);
            mounts.push(mount);
            Ok(())
        })?;
        mounts[first..].reverse();
    }
    let snapshot = Snapshot {
        namespaces: manifest.namespaces,
        mounts,
        superblocks: manifest.superblocks,
        users: manifest.user_namespaces,
        own: manifest.own_namespaces,
        host_groups: manifest.host_groups,
        written_by_criu: false,
    };
    Ok((snapshot, files))
}

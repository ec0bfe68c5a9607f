//! Holds an image to the limits where a few bytes of it could cost much time or memory.

use crate::error::Result;
use crate::limits::{Limits, within};
use crate::model::{Mount, Snapshot, path};

/// About what an item of a list takes in memory, however short it is in the file.
pub const ITEM_BYTES: u64 = 32;
/// The same for an object of the manifest.
const OBJECT_BYTES: u64 = 128;

fn count(text: &[u8], wanted: u8) -> u64 {
    text.iter().filter(|&&byte| byte == wanted).count() as u64
}

/// Call it before parsing. A comma in a string counts too, which errs on the safe side.
pub fn check_json(text: &[u8], limits: &Limits) -> Result<()> {
    within("metadata-bytes", count(text, b',') * ITEM_BYTES + count(text, b'{') * OBJECT_BYTES, limits.metadata_bytes)
}

/// Counts the options of mount records, before they are split.
#[derive(Default)]
pub struct Options(u64);

impl Options {
    pub fn add(&mut self, options: &[u8], limits: &Limits) -> Result<()> {
        self.0 += count(options, b',');
        within("metadata-bytes", self.0 * ITEM_BYTES, limits.metadata_bytes)
    }
}

/// A path is looked up once for each of its ancestors.
fn check_path(path: &[u8], limits: &Limits) -> Result<()> {
    within("depth", path::components(path).count() as u64, limits.depth)?;
    within("metadata-bytes", count(path, b'/') * path.len() as u64, limits.metadata_bytes)
}

pub fn check_mount(mount: &Mount, limits: &Limits) -> Result<()> {
    check_path(&mount.mountpoint, limits).and_then(|()| check_path(&mount.root, limits))
}

pub fn check(snapshot: &Snapshot, limits: &Limits) -> Result<()> {
    within("namespaces", snapshot.namespaces.len().max(snapshot.users.len()) as u64, limits.namespaces)?;
    snapshot.mounts.iter().try_for_each(|mount| check_mount(mount, limits))?;
    snapshot.superblocks.values().try_for_each(|superblock| {
        // Colons separate the layers of an overlay, unless they are escaped.
        let layers = superblock.options.iter().flat_map(|option| {
            let has_escapes = option.contains(&b'\\');
            option.split(move |&byte| byte == b':' && !has_escapes)
        });
        layers.chain(superblock.ghosts.iter().map(|ghost| &*ghost.path)).try_for_each(|path| check_path(path, limits))
    })
}

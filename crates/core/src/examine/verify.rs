//! Reads and checks all of an image.

use std::collections::{BTreeSet, HashSet};
use std::path::Path;

use serde::Serialize;

use super::catalog::Catalog;
use super::{Note, NoteCode};
use crate::error::{Error, ErrorKind, Problem, Result};
use crate::image::{FileSum, Image, SHARED_MEMORY, Store};
use crate::limits::Limits;
use crate::text::Text;

/// The outcome of [`verify`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Verification {
    /// All that is damaged, missing or past a limit. With none, the image is whole.
    pub problems: Vec<Problem>,
    /// What could not be checked.
    pub notes: Vec<Note>,
    /// Mount namespaces.
    pub namespaces: usize,
    /// Mounts, in all namespaces.
    pub mounts: usize,
    /// Archives that are whole.
    pub archives: usize,
    /// Files, directories and links in them.
    pub files: u64,
}

/// Checks the mount records and every archive of an image, and goes on after a problem so as to find them all.
///
/// Checksums guard against damage, not forgery.
pub fn verify(image: &Path, limits: &Limits) -> Verification {
    let outcome = Store::locate(image, limits).and_then(|store| check_all(&store, limits));
    outcome.unwrap_or_else(|error| Verification { problems: error.problems().to_vec(), ..Verification::default() })
}

fn check_all(store: &Store, limits: &Limits) -> Result<Verification> {
    let mut found = Verification::default();
    let mut errors = Vec::new();
    let (listed, archives): (_, BTreeSet<_>) = match Image::read(store.clone(), limits) {
        Ok(image) => {
            let snapshot = &image.snapshot;
            (found.namespaces, found.mounts) = (snapshot.namespaces.len(), snapshot.mounts.len());
            let archives: BTreeSet<_> = image.archives().cloned().collect();
            if snapshot.written_by_criu {
                let message = "CRIU wrote this image, so its mount records carry no checksum; \
                               the files that describe processes were not checked";
                found.notes.push(Note::new(NoteCode::NotRecorded, None, message));
            }
            found.notes.extend(note_shared_memory(store, &archives));
            let of_hook = image.hook_files.into_iter().map(|file| (file.name.clone(), file));
            (image.files.or_else(|| Some(of_hook.collect())), archives)
        }
        Err(error) if matches!(error.kind(), ErrorKind::Version | ErrorKind::Limit) => return Err(error),
        Err(error) => {
            errors.push(error);
            let listed = store.listed_files(limits).ok();
            let present = store.names().unwrap_or_default();
            let names = present.iter().chain(listed.iter().flat_map(|listed| listed.keys()));
            let archives = names.filter(|name| is_archive(name)).cloned().collect();
            (listed, archives)
        }
    };
    let listed = listed.unwrap_or_default();
    for name in listed.keys().chain(&archives).collect::<BTreeSet<_>>() {
        match check(store, name, listed.get(name), archives.contains(name), limits) {
            Ok(Some(files)) => (found.archives, found.files) = (found.archives + 1, found.files + files),
            Ok(None) => {}
            Err(error) => errors.push(error),
        }
    }
    let mut told = HashSet::new();
    found.problems =
        errors.iter().flat_map(Error::problems).filter(|each| told.insert(each.to_string())).cloned().collect();
    Ok(found)
}

/// Returns the number of files in an archive.
fn check(store: &Store, name: &Text, sum: Option<&FileSum>, unpacks: bool, limits: &Limits) -> Result<Option<u64>> {
    let member = store.member(name)?;
    sum.iter().try_for_each(|sum| sum.check_size(name, member.len))?;
    let catalog = unpacks.then(|| Catalog::read(&member, name, limits, None)).transpose()?;
    let checksum = catalog.as_ref().map_or_else(|| member.checksum(name), |catalog| Ok(catalog.checksum))?;
    sum.iter().try_for_each(|sum| sum.check_crc(name, checksum))?;
    Ok(catalog.map(|catalog| catalog.inodes.iter().filter(|inode| !inode.is_implied).map(|inode| inode.names).sum()))
}

fn note_shared_memory(store: &Store, archives: &BTreeSet<Text>) -> Option<Note> {
    let name = Text::from(SHARED_MEMORY);
    store.has(&name).then(|| match archives.contains(&name) {
        true => Note::new(NoteCode::NotRecorded, None, format!("the data in {name} carries no checksum of its own")),
        false => Note::new(NoteCode::ContentMissing, None, format!("no mount uses {name}, so it was not checked")),
    })
}

/// For an image whose mount records cannot say which files are its archives.
fn is_archive(name: &[u8]) -> bool {
    let named = |prefix: &str, suffix: &str| name.starts_with(prefix.as_bytes()) && name.ends_with(suffix.as_bytes());
    named("tmpfs-", ".tar.gz.img") || [".tar", ".tar.gz", ".tar.zst"].iter().any(|suffix| named("mountsnap-", suffix))
}

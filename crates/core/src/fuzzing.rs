//! The fuzz targets that need private code. Each panics if the code under test breaks a promise.

mod dice;
mod rules;
mod scene;
mod snapshot;

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::AsFd;
use std::path::Path;

use mountsnap_archive::{Compression, CreateOptions, Root};
use serde_json::Value;
use tempfile::NamedTempFile;

pub(crate) use self::dice::Dice;
use self::rules::assert_printable;
pub(crate) use self::scene::Scene;
use crate::error::Result;
use crate::image::{Image, names};
use crate::kernel::mountinfo;
use crate::limits::Limits;
use crate::model::{Snapshot, Supply, Tree, path};
use crate::text::{Text, split_once};

/// Reads `input` as a mount table and plans its restore, and reads a table that has `input` for its names.
pub fn mountinfo(input: &[u8]) {
    let escape = |byte: &u8| if b" \t\n\\/".contains(byte) { format!("\\{byte:03o}").into() } else { vec![*byte] };
    let name: Vec<u8> = input.iter().take(64).flat_map(escape).collect();
    let line = [b"1 0 0:1 ", &name[..], b" / rw - tmpfs ", &name, b" rw\n"].concat();
    let (mount, plain) = (mountinfo::parse(&line).unwrap().mounts.remove(0), &input[..input.len().min(64)]);
    assert_eq!((&*mount.root, &*mount.source, mount.deleted), (plain, plain, false));

    let Some(mut snapshot) = accepted(mountinfo::parse(input)) else { return };
    let lines = input.split(|&byte| byte == b'\n').filter(|line| !line.is_empty()).count();
    assert!((lines..=lines + 1).contains(&snapshot.mounts.len()));
    let Some(tree) = accepted(Tree::new(&snapshot)) else { return };
    for mount in tree.all() {
        assert!(path::below(&mount.mountpoint, &tree.resolve(&mount.mountpoint).mountpoint).is_some());
    }
    snapshot.mounts[0].extra.supply = Some(Supply::Root);
    plan_with(snapshot, &mut Dice::new(input));
}

/// Reads `input` as the files of an image, and plans its restore.
///
/// Each file is its name, a newline and its content, and a line `--` parts them. The file `choices` decides the options.
/// With a file `packed`, the image must read the same from an archive.
pub fn image(input: &[u8]) {
    let mut files = files_in(input);
    let manifest = files.get(names::MANIFEST.as_bytes()).and_then(|manifest| reseal(manifest, &files));
    files.extend(manifest.as_ref().map(|manifest| (names::MANIFEST.as_bytes(), manifest.as_bytes())));
    let directory = tempfile::tempdir().unwrap();
    for (name, content) in &files {
        std::fs::write(directory.path().join(Text::from(*name).as_path()), content).unwrap();
    }
    let image = accepted(Image::open(directory.path(), &Limits::default()));
    if let Some(how) = files.get(&b"packed"[..]) {
        let packed = accepted(Image::open(pack(directory.path(), Dice::new(how)).path(), &Limits::default()));
        assert_eq!(packed.as_ref().map(|image| &image.snapshot), image.as_ref().map(|image| &image.snapshot));
    }
    let Some(image) = image else { return };
    for name in image.archives() {
        let size = accepted(image.size(name));
        assert!(size.is_none() || size == files.get(&**name).map(|content| content.len() as u64), "{name:?}");
    }
    accepted(image.confirm_other_files());
    plan_with(image.snapshot, &mut Dice::new(files.get(&b"choices"[..]).unwrap_or(&input)));
}

/// Plans the restore of a snapshot on a host, all of which `input` decides. Returns whether there was a plan to check.
pub fn plan(input: &[u8]) -> bool {
    let dice = &mut Dice::new(input);
    let snapshot = snapshot::of_image(dice);
    accepted(Tree::new(&snapshot)).is_some() && plan_with(snapshot, dice)
}

fn plan_with(snapshot: Snapshot, dice: &mut Dice) -> bool {
    accepted(Scene::around(snapshot, dice).plan()).is_some()
}

/// Any input may be refused, in words that are safe to show.
fn accepted<T>(result: Result<T>) -> Option<T> {
    let problems = result.as_ref().err().into_iter().flat_map(|error| error.problems());
    problems
        .flat_map(|problem| [Some(&problem.what), problem.cause.as_ref(), problem.remedy.as_ref()])
        .flatten()
        .for_each(|text| assert_printable(text));
    result.ok()
}

fn files_in(mut input: &[u8]) -> BTreeMap<&[u8], &[u8]> {
    const MARKER: &[u8] = b"\n--\n";
    let is_name = |name: &[u8]| {
        (1..256).contains(&name.len()) && !name.contains(&b'/') && path::is_normal(&path::join(b"/", name))
    };
    let mut files = BTreeMap::new();
    while !input.is_empty() {
        let end = input.windows(MARKER.len()).position(|window| window == MARKER).unwrap_or(input.len());
        files.extend(split_once(&input[..end], b'\n').filter(|(name, _)| is_name(name)));
        input = input.get(end + MARKER.len()..).unwrap_or_default();
    }
    files
}

fn pack(directory: &Path, mut dice: Dice) -> NamedTempFile {
    let (top, archive, mut options) =
        (File::open(directory).unwrap(), NamedTempFile::new().unwrap(), CreateOptions::default());
    options.compression = dice.pick(&[Compression::None, Compression::Gzip, Compression::Zstd]);
    let root = Root::new(top.as_fd(), Path::new(dice.pick(&["", "checkpoint", "some/where"])));
    mountsnap_archive::create(&[root], archive.as_file(), &options).unwrap();
    archive
}

/// The manifest with the checksums that it should have, as anyone who forges an image can compute them.
fn reseal(manifest: &[u8], files: &BTreeMap<&[u8], &[u8]>) -> Option<String> {
    const BLANK: &str = "00000000";
    let mut manifest: Value = serde_json::from_slice(manifest).ok()?;
    for listed in manifest.get_mut("files")?.as_array_mut()? {
        if let Some(content) = listed.get("name").and_then(Value::as_str).and_then(|name| files.get(name.as_bytes())) {
            (listed["size"], listed["crc32"]) = (content.len().into(), crc32fast::hash(content).into());
        }
    }
    manifest["checksum"] = BLANK.into();
    let blank = manifest.to_string();
    Some(blank.replacen(BLANK, &format!("{:08x}", crc32fast::hash(blank.as_bytes())), 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_mount_table_is_read_or_refused() {
        let table =
            b"1 0 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n2 1 0:3 /a\\040b /m ro master:2 - tmpfs t rw,size=4k\n";
        for (at, byte) in (0..table.len()).flat_map(|at| b" \n\\/1\x1b".map(|byte| (at, byte))) {
            mountinfo(&[&table[..at], &[byte], &table[at + 1..]].concat());
        }
    }

    #[test]
    fn a_forged_manifest_gets_past_its_checksum() {
        let manifest = br#"{"format": 1, "checksum": "", "namespaces": [], "user_namespaces": [], "own_namespaces": [],
            "host_groups": [], "superblocks": {}, "mounts": {}, "sources": {}, "files": []}"#;
        let directory = tempfile::tempdir().unwrap();
        std::fs::write(directory.path().join(names::MANIFEST), reseal(manifest, &BTreeMap::new()).unwrap()).unwrap();
        let error = Image::open(directory.path(), &Limits::default()).err().unwrap();
        assert_eq!(error.problems()[0].cause.as_deref(), Some("there is no mount namespace"));
        image(&[b"mountsnap.json\n", &manifest[..], b"\n--\n../outside\n--\npacked\n"].concat());
    }
}

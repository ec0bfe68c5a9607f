//! What the core tells the archiver, and what it makes of the answers.

use mountsnap_archive::{self as archive, NoteKind, Summary};

use crate::error::{Cause, Error, ErrorKind};
use crate::limits::Limits;
use crate::model::{IdMap, Mount, Superblock};
use crate::report::{Code, Finding, Report};
use crate::text::Text;

pub fn id_map(map: &IdMap) -> archive::IdMap {
    if *map == IdMap::identity() {
        return archive::IdMap::default();
    }
    archive::IdMap::new(map.0.iter().map(|range| (range.inside, range.outside, range.count)))
}

pub fn limits(limits: &Limits) -> archive::Limits {
    let mut theirs = archive::Limits::default();
    theirs.max_bytes = limits.unpacked_bytes;
    theirs.max_entries = limits.files;
    theirs.max_depth = limits.depth.try_into().unwrap_or(usize::MAX);
    theirs.max_header_bytes = limits.record_bytes;
    // With the default, these come to the archiver's own.
    theirs.max_deferred_bytes = limits.metadata_bytes.saturating_mul(8);
    theirs.max_extents = (limits.metadata_bytes / 32).try_into().unwrap_or(usize::MAX);
    theirs
}

/// The archiver's name for each limit, and ours.
const LIMIT_NAMES: [(&str, &str); 6] = [
    ("max_bytes", "unpacked-bytes"),
    ("max_entries", "files"),
    ("max_depth", "depth"),
    ("max_header_bytes", "record-bytes"),
    ("max_deferred_bytes", "metadata-bytes"),
    ("max_extents", "metadata-bytes"),
];

/// The patterns that were asked for, and those that the content of `superblock` needs.
pub fn xattr_patterns(asked: &[Text], superblock: &Superblock) -> Vec<std::ffi::OsString> {
    let needed = superblock.holds_overlay_layers.then(|| "trusted.overlay.*".into());
    asked.iter().map(|pattern| pattern.as_path().into()).chain(needed).collect()
}

impl Cause for archive::Error {
    fn explain(self, what: String) -> Error {
        let (kind, remedy) = match self.kind() {
            archive::ErrorKind::Damaged => (ErrorKind::Image, Some("use another copy of the image")),
            archive::ErrorKind::Unsafe => (ErrorKind::Image, None),
            archive::ErrorKind::Limit => {
                let said = self.to_string();
                let name =
                    LIMIT_NAMES.iter().find(|(theirs, _)| said.contains(theirs)).map_or("NAME", |(_, ours)| ours);
                let remedy = format!("if you trust the image, raise the limit with --limit {name}=N");
                return Error::new(ErrorKind::Limit, what).cause(said).remedy(remedy);
            }
            archive::ErrorKind::UnmappedId => {
                (ErrorKind::Argument, Some("map that id with --map-users or --map-groups"))
            }
            archive::ErrorKind::Device => (ErrorKind::NotAllowed, Some("if you trust the image, pass --allow devices")),
            _ => (ErrorKind::System, None),
        };
        remedy.into_iter().fold(Error::new(kind, what).cause(&self), Error::remedy)
    }
}

impl Report {
    /// Counts an archive of the content that `mount` shows, and takes over its notes.
    pub(crate) fn add_archive(&mut self, mount: &Mount, summary: &Summary) {
        self.archives += 1;
        self.files += summary.entries;
        self.bytes += summary.bytes;
        self.archive_bytes += summary.archive_bytes;
        for note in &summary.notes {
            let (code, what) = match note.kind {
                NoteKind::XattrLeftOut => {
                    (Code::XattrsLeftOut, "extended attributes left out, which --xattrs-include would keep")
                }
                NoteKind::MissingHardLinks => (Code::HardLinksMissing, "files with hard links that the archive lacks"),
                NoteKind::Changed => (Code::FileChanged, "files that changed or vanished while they were read"),
                NoteKind::UnmappedId => (Code::IdUnmapped, "ids that the user namespace does not map"),
                NoteKind::Covered => (Code::ContentLeftOut, "mountpoints whose content a locked mount hides"),
                NoteKind::HolesFilled => (Code::ContentLeftOut, "sparse files whose holes were saved as zeros"),
                _ => (Code::ContentLeftOut, "things that could not be kept"),
            };
            let (first, detail) = (Text::from(&*note.path), &note.detail);
            self.differences.push(Finding::about(
                mount,
                code,
                format!("{what}: {}, first {first:?} ({detail})", note.count),
            ));
        }
    }
}

//! The differences between two sources.

mod files;
mod mounts;
mod namespaces;

use std::fmt;

use serde::Serialize;

use super::source::{Opened, Options, Source};
use super::view::View;
use super::{Note, NoteCode};
use crate::error::Result;
use crate::fate::Fate;
use crate::model::compare::{Comparison, compare};
use crate::model::{Mount, MountId};
use crate::text::Text;

/// The outcome of [`diff`].
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct Diff {
    /// Namespaces first, then mounts, then files, each by path. With none, all that could be compared is the same.
    pub changes: Vec<Change>,
    /// What could not be compared.
    pub notes: Vec<Note>,
    /// How many mounts both sources have.
    pub mounts: u64,
    /// How many files both have.
    pub files: u64,
}

/// One way in which one thing differs.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Change {
    /// What sort of thing.
    pub subject: Subject,
    /// Its path inside the container.
    pub path: Text,
    /// Whether that path leads to it in the root namespace. If not, only `mount` tells where it is.
    pub visible: bool,
    /// The id of its mount: in the second source if it was added, and otherwise in the first.
    pub mount: u32,
    /// The id of that mount's namespace.
    pub namespace: u32,
    /// What differs.
    pub aspect: Aspect,
    /// Its value in the first source, in words for people. Empty if it was added.
    pub before: Text,
    /// Its value in the second source. Empty if it was removed.
    pub after: Text,
}

/// What a [`Change`] is about.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Subject {
    /// A mount namespace.
    Namespace,
    /// A mount.
    Mount,
    /// A file of any type.
    File,
}

/// What differs in a [`Change`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Aspect {
    /// Only the second source has it.
    Added,
    /// Only the first source has it.
    Removed,
    /// The type of a file system or of a file.
    Type,
    /// The source of a mount.
    Source,
    /// The path within its file system that a mount shows.
    Root,
    /// The flags of a mount, or the immutable and append flags of a file.
    Flags,
    /// The options or settings of a file system.
    Options,
    /// Which other mounts show the same file system.
    Superblock,
    /// Peers, master, or whether a mount is unbindable.
    Propagation,
    /// The id map of a mount, or those of the user namespaces of a namespace.
    Idmap,
    /// What a user namespace cannot change about a mount.
    Locks,
    /// The content of a regular file.
    Bytes,
    /// Where a file with the same bytes has holes.
    Holes,
    /// The target of a symlink, or the numbers of a device.
    Target,
    /// The permission, set-id and sticky bits.
    Mode,
    /// The owner or the group.
    Owner,
    /// The modification time.
    Mtime,
    /// Which names are hard links to one file.
    Links,
    /// Extended attributes, and with them ACLs and capabilities.
    Xattrs,
}

impl fmt::Display for Subject {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for Aspect {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

/// Something of each source.
type Both<T> = [T; 2];

/// Compares the mounts and the saved files of two sources. Ids are not compared, only what they connect.
///
/// The root and the externals come from outside an image, so another source for one is a note and not a change.
pub fn diff(before: &Source, after: &Source, options: &Options) -> Result<Diff> {
    let mut opened = [Opened::mounts(before, options)?, Opened::mounts(after, options)?];
    if opened.iter().any(Opened::is_live) {
        let volumes = volumes_to_read(&[View::new(&opened[0])?, View::new(&opened[1])?])?;
        for ((opened, source), volumes) in opened.iter_mut().zip([before, after]).zip(volumes) {
            if opened.is_live() {
                *opened = Opened::content(source, options, &volumes)?;
            }
        }
    }
    let views = [View::new(&opened[0])?, View::new(&opened[1])?];
    let mut diff = Diff { notes: opened.iter().flat_map(|each| each.notes.clone()).collect(), ..Diff::default() };
    if views.iter().any(View::is_by_criu) {
        let message = "CRIU records no locks, id-mapped mounts or sockets, and with GNU tar no sub-second times, \
                       attributes or flags of files; what it lacks was not compared";
        diff.notes.push(Note::new(NoteCode::NotRecorded, None, message));
    }
    let (paired, comparison) = compare_mounts(&views)?;
    namespaces::report(&views, &paired, &mut diff);
    mounts::report(&views, &comparison, &mut diff);
    files::report(&views, &comparison.pairs, &mut diff)?;
    diff.changes.sort_by(|a, b| (a.subject, &a.path, !a.visible).cmp(&(b.subject, &b.path, !b.visible)));
    Ok(diff)
}

fn compare_mounts<'a>(views: &Both<View<'a>>) -> Result<(Vec<Both<usize>>, Comparison<'a>)> {
    let paired = namespaces::pair(views)?;
    let root = |view: &View<'a>, index: usize| view.tree.root(&view.tree.snapshot.namespaces[index]);
    let roots: Vec<_> = paired.iter().map(|&[old, new]| (root(&views[0], old), root(&views[1], new))).collect();
    Ok((paired, compare(&views[0].tree, &views[1].tree, &roots)))
}

/// For each side, the mounts that a dump would not read unasked, although the other side has their files.
fn volumes_to_read(views: &Both<View>) -> Result<Both<Vec<MountId>>> {
    let (_, Comparison { pairs, .. }) = compare_mounts(views)?;
    Ok([0, 1].map(|side| {
        let wanted = pairs.iter().filter_map(|&(old, new)| {
            let (mount, other) = ([old, new][side], [new, old][side]);
            let is_whole = &*other.root == b"/" && views[1 - side].holding(other).is_some();
            let is_external = views[side].fate(mount).0 == Fate::External;
            (other.extra.volume.is_some() || is_whole && is_external).then_some(mount.id)
        });
        wanted.collect()
    }))
}

impl Change {
    fn new(subject: Subject, view: &View, mount: &Mount, path: &Text, aspect: Aspect, values: Both<Text>) -> Self {
        let ([before, after], visible) = (values, view.is_visible(mount, path));
        let (mount, namespace) = (mount.id.0, mount.namespace.0);
        Self { subject, path: path.clone(), visible, mount, namespace, aspect, before, after }
    }
}

/// The aspect and the values of something that only one `side` has.
fn only_on(side: usize, description: Text) -> (Aspect, Both<Text>) {
    match side {
        0 => (Aspect::Removed, [description, Text::default()]),
        _ => (Aspect::Added, [Text::default(), description]),
    }
}

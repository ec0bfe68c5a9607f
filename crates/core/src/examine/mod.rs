//! Looks inside an image, a checkpoint archive or a live process tree. Only a live tree needs privilege.
//!
//! ```no_run
//! use mountsnap_core::examine::{self, Options, Source};
//!
//! let (saved, live) = (Source::Image("checkpoint.tar".into()), Source::Process(4242));
//! for change in examine::diff(&saved, &live, &Options::default())?.changes {
//!     println!("{}: {} was {}, and is {}", change.path, change.aspect, change.before, change.after);
//! }
//! # Ok::<(), mountsnap_core::Error>(())
//! ```
//!
//! A live tree is not frozen. To read its files, its tmpfs content is copied to a private directory under `$TMPDIR`,
//! which a helper process removes when the call returns or the caller dies.

mod catalog;
mod diff;
mod digest;
mod extract;
mod files;
mod metadata;
mod mounts;
mod paths;
mod source;
mod verify;
mod view;

use std::fmt::Display;

use serde::Serialize;

pub use self::diff::{Aspect, Change, Diff, Subject, diff};
pub use self::extract::Extracted;
pub use self::files::{FileInfo, Files};
pub use self::metadata::{FileKind, Metadata, Time};
pub use self::mounts::{MountInfo, mounts};
pub use self::source::{Options, Source};
pub use self::verify::{Verification, verify};
use crate::text::Text;

/// Something that limits a result.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Note {
    /// What sort of thing, for scripts.
    pub code: NoteCode,
    /// The path inside the container that it is about.
    pub path: Option<Text>,
    /// Words for people, without the path, safe to show on a terminal.
    pub message: String,
}

/// The stable name of a [`Note`]; in JSON it is in kebab case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum NoteCode {
    /// The files of a mount are not in the source, so they were not compared, listed or extracted.
    ContentMissing,
    /// The image does not record something.
    NotRecorded,
    /// A mount that is supplied from outside has another source, which is not counted as a difference.
    OtherSource,
    /// Files of a live tree changed while they were read, or could not be read in full.
    InexactRead,
    /// A copy lacks a file, an owner or an attribute.
    NotExtracted,
}

impl Note {
    fn new(code: NoteCode, path: Option<&Text>, message: impl Display) -> Self {
        Self { code, path: path.cloned(), message: message.to_string() }
    }
}

//! What a caller may choose.

use crate::IdMap;
use std::ffi::OsString;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;

/// How the tar stream is compressed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Compression {
    /// Independent gzip members. Levels are 0 (stored) to 12; without one, the fastest useful method for each chunk.
    #[default]
    Gzip,
    /// Independent zstd frames, at zstd's levels; 1 by default.
    Zstd,
    /// Plain tar, which carries no checksum of its own. It has no levels.
    None,
}

/// A callback that is given the number of bytes just done, from any of the working threads.
#[derive(Clone)]
pub struct Progress(Arc<dyn Fn(u64) + Send + Sync>);

impl Progress {
    /// `callback` counts file bytes on create, and archive bytes on extract.
    pub fn new(callback: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self(Arc::new(callback))
    }

    pub(crate) fn advance(&self, bytes: u64) {
        (self.0)(bytes);
    }
}

impl fmt::Debug for Progress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Progress").finish_non_exhaustive()
    }
}

/// Options of [`create`](crate::create).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CreateOptions {
    /// The compression format.
    pub compression: Compression,
    /// The compression level, if not the format's default.
    pub level: Option<i32>,
    /// Threads to use, up to 24. By default, the CPUs that the process may use, up to 16.
    pub jobs: Option<NonZeroUsize>,
    /// User ids on disk are `outside`, and are written as `inside`.
    pub uids: IdMap,
    /// The same for group ids.
    pub gids: IdMap,
    /// Glob patterns of extended attributes to keep besides ACLs, `user.*` and `security.capability`.
    pub xattrs_include: Vec<OsString>,
    /// Whether to keep sockets. True by default.
    pub sockets: bool,
    /// Inode numbers whose paths are wanted in [`Summary::found_inodes`](crate::Summary::found_inodes).
    pub find_inodes: Vec<u64>,
    /// Told of the file bytes that were read.
    pub progress: Option<Progress>,
}

impl Default for CreateOptions {
    fn default() -> Self {
        Self {
            compression: Compression::default(),
            level: None,
            jobs: None,
            uids: IdMap::default(),
            gids: IdMap::default(),
            xattrs_include: Vec::new(),
            sockets: true,
            find_inodes: Vec::new(),
            progress: None,
        }
    }
}

/// Options of [`extract`](crate::extract).
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ExtractOptions {
    /// Threads to use, up to 24. By default, the CPUs that the process may use, up to 16.
    pub jobs: Option<NonZeroUsize>,
    /// User ids in the archive are `inside`, and are set as `outside`.
    pub uids: IdMap,
    /// The same for group ids.
    pub gids: IdMap,
    /// Glob patterns of extended attributes to set besides ACLs, `user.*` and `security.capability`.
    pub xattrs_include: Vec<OsString>,
    /// Bounds on what the archive may ask for.
    pub limits: Limits,
    /// Told of the archive bytes that were consumed.
    pub progress: Option<Progress>,
    /// Permits device nodes other than the whiteout, `null`, `zero`, `full`, `random`, `urandom`, `tty` and `ptmx`.
    pub allow_devices: bool,
    /// Extracts only this member. A directory takes the destination's place; anything else goes in it, by its last name.
    pub only: Option<PathBuf>,
    /// Turns owners, devices, flags and attributes that are refused into notes, as an unprivileged copy needs.
    pub best_effort: bool,
}

/// Bounds on an archive that is read. The defaults are far above real use.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of the uncompressed stream, plus the space that files reserve. Holes are free. 16 TiB by default.
    pub max_bytes: u64,
    /// Members. 2³⁰ by default.
    pub max_entries: u64,
    /// Names in one path. 4,096 by default.
    pub max_depth: usize,
    /// Bytes of one member's headers, with its long names and attributes. 16 MiB by default.
    pub max_header_bytes: u64,
    /// Data extents of one sparse file. 2²³ by default.
    pub max_extents: usize,
    /// Memory for what extraction must remember until its end, which is mostly directories. 2 GiB by default.
    pub max_deferred_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            max_bytes: 1 << 44,
            max_entries: 1 << 30,
            max_depth: 4096,
            max_header_bytes: 16 << 20,
            max_extents: 1 << 23,
            max_deferred_bytes: 2 << 30,
        }
    }
}

//! What a dump is asked to do.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use mountsnap_archive::Compression;

use super::Freeze;
use crate::host::NamespaceRef;
use crate::plugin::Plugin;
use crate::text::Text;
use crate::worker::Monitor;

/// The options of [`dump`](crate::dump).
///
/// A path here names the mount that is visible there in the root namespace; `@ID` names any mount by its id.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DumpOptions {
    /// The root of the process tree.
    pub pid: u32,
    /// The image directory, which is made if it is missing.
    pub images: PathBuf,
    /// The path and the key of each mount that restore will be given.
    pub externals: Vec<(Text, Text)>,
    /// An OCI bundle, whose `config.json` declares the externals with runc's keys. `externals` take precedence. With a
    /// `host_namespace`, it is looked up there.
    pub bundle: Option<PathBuf>,
    /// The major and minor number and the key of each block device that restore will be given.
    pub devices: Vec<((u32, u32), Text)>,
    /// Writes externals that are found as CRIU does under `--external mnt[]`, for a restore by CRIU.
    pub found_by_path: bool,
    /// Mounts to leave out, with all below them.
    pub skip: Vec<Text>,
    /// Types of file system to mount afresh although their content cannot be saved, or `all`.
    pub enable_fs: Vec<Text>,
    /// External mounts whose content is saved too.
    pub save_volumes: Vec<Text>,
    /// Patterns of further extended attributes to keep.
    pub xattrs_include: Vec<Text>,
    /// How to hold the tree still.
    pub freeze: Freeze,
    /// How long the tree may take to stop.
    pub timeout: Duration,
    /// The host's mount namespace, if it is not the caller's.
    pub host_namespace: Option<NamespaceRef>,
    /// The format of the archives. CRIU reads only gzip.
    pub compression: Compression,
    /// The compression level, if not the fastest.
    pub level: Option<i32>,
    /// Threads for the archives, if not one for each CPU that this process may use.
    pub jobs: Option<NonZeroUsize>,
    /// Replaces an earlier image in the directory, once the new one is whole.
    pub force: bool,
    /// Fails rather than leave anything out.
    pub strict: bool,
    /// Offered, in order, each mount that is neither the root nor declared.
    pub plugins: Vec<Arc<dyn Plugin>>,
    /// Progress and interruption.
    pub monitor: Monitor,
}

impl DumpOptions {
    /// A dump of the tree below `pid` into the directory `images`.
    pub fn new(pid: u32, images: impl Into<PathBuf>) -> Self {
        Self {
            pid,
            images: images.into(),
            externals: Vec::new(),
            bundle: None,
            devices: Vec::new(),
            found_by_path: false,
            skip: Vec::new(),
            enable_fs: Vec::new(),
            save_volumes: Vec::new(),
            xattrs_include: Vec::new(),
            freeze: Freeze::default(),
            timeout: Duration::from_secs(10),
            host_namespace: None,
            compression: Compression::default(),
            level: None,
            jobs: None,
            force: false,
            strict: false,
            plugins: Vec::new(),
            monitor: Monitor::default(),
        }
    }
}

//! Bounds on what an image may ask for.

use crate::error::{Error, ErrorKind, Result};

/// Bounds on an image, set above what real containers have. Input past one is refused.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Mounts, in all namespaces together.
    pub mounts: u64,
    /// Mount namespaces, and likewise user namespaces.
    pub namespaces: u64,
    /// Directory levels of a path, in a mount record or an archive.
    pub depth: u64,
    /// Bytes of one mount record, or of one archive member's headers.
    pub record_bytes: u64,
    /// Bytes of the manifest and all mount records together, and likewise of the memory that their lists take.
    pub metadata_bytes: u64,
    /// Members of all archives together.
    pub files: u64,
    /// Bytes that all archives together unpack to.
    pub unpacked_bytes: u64,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            mounts: 500_000,
            namespaces: 4096,
            depth: 4096,
            record_bytes: 16 << 20,
            metadata_bytes: 256 << 20,
            files: 100_000_000,
            unpacked_bytes: 4 << 40,
        }
    }
}

/// Refuses a `count` above `limit`, whose name on the command line is `name`.
pub(crate) fn within(name: &str, count: u64, limit: u64) -> Result<()> {
    if count <= limit {
        return Ok(());
    }
    Err(Error::new(ErrorKind::Limit, format!("the image is past the limit {name}={limit}"))
        .remedy(format!("if you trust it, raise the limit with --limit {name}=N")))
}

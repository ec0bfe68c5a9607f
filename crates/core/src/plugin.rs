//! Mounts that somebody else's code saves and restores.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;

use crate::error::{Context, Result};

/// Which operation a [`Plugin`] is part of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// [`dump`](crate::dump).
    Dump,
    /// [`restore`](crate::restore).
    Restore,
}

/// Saves and restores the mounts that it claims; those get no archive.
///
/// Its methods run in a forked child of the caller, so what they change in memory is not seen afterwards.
pub trait Plugin: Send + Sync {
    /// A name for messages.
    fn name(&self) -> &str;

    /// Called before any mount is offered. `images` is the image directory.
    fn begin(&self, stage: Stage, images: BorrowedFd) -> io::Result<()> {
        let _ = (stage, images);
        Ok(())
    }

    /// Offers a mount that is neither the root nor a declared external. To claim it, save what restore needs in files
    /// of `images`, and return `true`.
    fn dump(&self, id: u32, mountpoint: &Path, images: BorrowedFd) -> io::Result<bool>;

    /// Offers a mount that some plugin claimed. If it is this one's, mount it on `target`, a directory or file that
    /// exists, and return `true`. The host's files are in view.
    fn restore(&self, id: u32, target: &Path, images: BorrowedFd) -> io::Result<bool>;

    /// Called last, if `begin` succeeded.
    fn end(&self, stage: Stage, succeeded: bool) {
        let _ = (stage, succeeded);
    }
}

impl std::fmt::Debug for dyn Plugin {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(self.name())
    }
}

/// The plugins between their `begin` and their `end`.
pub(crate) struct Session<'a> {
    begun: &'a [Arc<dyn Plugin>],
    stage: Stage,
    pub succeeded: bool,
}

impl<'a> Session<'a> {
    pub fn begin(plugins: &'a [Arc<dyn Plugin>], stage: Stage, images: BorrowedFd) -> Result<Self> {
        let mut session = Self { begun: &[], stage, succeeded: false };
        for (index, plugin) in plugins.iter().enumerate() {
            plugin.begin(stage, images).cannot(|| format!("start the plugin {}", plugin.name()))?;
            session.begun = &plugins[..=index];
        }
        Ok(session)
    }

    /// Makes `offer` to each plugin in turn, until one takes it.
    pub fn offer(&self, offer: impl Fn(&dyn Plugin) -> io::Result<bool>) -> Result<bool> {
        for plugin in self.begun {
            if offer(&**plugin).cannot(|| format!("run the plugin {}", plugin.name()))? {
                return Ok(true);
            }
        }
        Ok(false)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.begun.iter().for_each(|plugin| plugin.end(self.stage, self.succeeded));
    }
}

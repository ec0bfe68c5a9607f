//! Checkpoints and restores Linux mount namespaces: the mount tree, its propagation groups and overmounts, and the
//! content of every tmpfs. A restore is exact, or its [`Report`] says what differs.
//!
//! ```no_run
//! use mountsnap_core::{Destination, DumpOptions, RestoreOptions, dump, restore};
//!
//! let mut saving = DumpOptions::new(4242, "/var/lib/checkpoints/web");
//! saving.externals.push(("/data".into(), "data".into()));
//! let report = dump(&saving)?;
//! println!("saved {} mounts and {} bytes", report.mounts, report.bytes);
//!
//! let mut restoring = RestoreOptions::new("/var/lib/checkpoints/web", Destination::Detach { pidfile: None });
//! restoring.root = Some("/srv/web/rootfs".into());
//! restoring.externals.push(("data".into(), "/srv/web/data".into()));
//! let restored = restore(&restoring)?;
//! for difference in &restored.report.differences {
//!     eprintln!("{}", difference.message);
//! }
//! println!("enter it with: nsenter -a -t {}", restored.pid.unwrap_or_default());
//! # Ok::<(), mountsnap_core::Error>(())
//! ```
//!
//! Every function is safe to call from a threaded program. The work happens in a forked child, so the caller's
//! namespaces, credentials and working directory never change. The child needs an allocator that survives `fork`, as the
//! system's does.

mod archive;
mod bundle;
mod capture;
mod error;
pub mod examine;
mod fate;
mod filesystems;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod guardian;
mod hook;
mod host;
mod image;
mod kernel;
mod limits;
mod model;
mod plan;
mod plugin;
mod report;
mod restore;
mod tar;
mod text;
mod volume;
mod worker;

pub use mountsnap_archive::Compression;

pub use crate::capture::{DumpOptions, DumpPreview, Freeze, dump, preview_dump};
pub use crate::error::{Error, ErrorKind, Problem, Result};
pub use crate::fate::{Fate, MountFate};
pub use crate::hook::{HookOptions, hook};
pub use crate::host::NamespaceRef;
pub use crate::kernel::features::Features;
pub use crate::kernel::plugin::load_criu_plugins;
pub use crate::limits::Limits;
pub use crate::model::IdRange;
pub use crate::plan::Engine;
pub use crate::plugin::{Plugin, Stage};
pub use crate::report::{Code, Finding, Phase, Report};
pub use crate::restore::{
    Allow, Destination, NamespaceKind, RestoreOptions, RestorePreview, Restored, preview_restore, restore,
};
pub use crate::tar::{TarCall, next_tar};
pub use crate::text::Text;
pub use crate::worker::{Monitor, Progress};

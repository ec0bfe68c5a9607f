//! CRIU's action script: saves the volumes that CRIU leaves behind, and refills them before it restores.

mod caller;
pub mod index;
mod refill;
mod save;

use std::env;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use self::caller::Criu;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::procfs::Proc;
use crate::report::Report;
use crate::text::Text;
use crate::worker::{self, Monitor};

/// The options of [`hook`]. A volume is named by its mountpoint in the container.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct HookOptions {
    /// What CRIU is about to do or has done, such as `post-dump`.
    pub action: String,
    /// CRIU's image directory.
    pub images: PathBuf,
    /// The root of the process tree, when there is one.
    pub pid: Option<u32>,
    /// The external mounts to save. If there are none, every writable external tmpfs directory is saved.
    pub save_volumes: Vec<Text>,
    /// Volumes that are neither saved nor refilled.
    pub skip_volumes: Vec<Text>,
    /// The key and the source of volumes to refill. They take precedence over the bundle.
    pub externals: Vec<(Text, PathBuf)>,
    /// The OCI bundle whose `config.json` names the sources, if not the one that runc is restoring.
    pub bundle: Option<PathBuf>,
    /// Replaces the content of a volume that is not empty.
    pub overwrite_volumes: bool,
    /// Patterns of further extended attributes to keep.
    pub xattrs_include: Vec<Text>,
    /// Threads for the archives, if not one for each CPU that this process may use.
    pub jobs: Option<NonZeroUsize>,
    /// Fails rather than leave anything out.
    pub strict: bool,
    /// Progress and interruption.
    pub monitor: Monitor,
}

impl HookOptions {
    /// The hook for one action of CRIU's on the image in `images`.
    pub fn new(action: impl Into<String>, images: impl Into<PathBuf>) -> Self {
        Self {
            action: action.into(),
            images: images.into(),
            pid: None,
            save_volumes: Vec::new(),
            skip_volumes: Vec::new(),
            externals: Vec::new(),
            bundle: None,
            overwrite_volumes: false,
            xattrs_include: Vec::new(),
            jobs: None,
            strict: false,
            monitor: Monitor::default(),
        }
    }

    /// Takes the action, the image directory and the process from the variables that CRIU sets.
    pub fn from_environment() -> Result<Self> {
        let (Ok(action), Some(images)) = (env::var("CRTOOLS_SCRIPT_ACTION"), env::var_os("CRTOOLS_IMAGE_DIR")) else {
            return Err(not_run_by_criu("CRTOOLS_SCRIPT_ACTION or CRTOOLS_IMAGE_DIR"));
        };
        let pid = env::var("CRTOOLS_INIT_PID").ok().and_then(|pid| pid.parse().ok());
        Ok(Self { pid, ..Self::new(action, images) })
    }
}

fn not_run_by_criu(variable: &str) -> Error {
    Error::new(ErrorKind::Argument, "the hook is for CRIU to run")
        .cause(format!("{variable} is not set"))
        .remedy("give CRIU the path of mountsnap-hook, with --action-script or in its configuration file")
}

/// Saves the volumes in `post-dump`, and refills them in `pre-restore`. It adds only `mountsnap-*` files to CRIU's.
///
/// Returns `None` if there was nothing to do: for any other action, without volumes, or when the same run of CRIU has
/// fired this action before, as it does under runc. On failure the volumes are as they were.
pub fn hook(options: &HookOptions) -> Result<Option<Report>> {
    let work = match &*options.action {
        "post-dump" => save::save,
        "pre-restore" => refill::refill,
        "setup-namespaces" => {
            Criu::find(&Proc::open()?, &options.images).iter().for_each(Criu::forget_refill);
            return Ok(None);
        }
        _ => return Ok(None),
    };
    worker::run(&options.monitor, |link| {
        let proc = Proc::open()?;
        work(&proc, link, Criu::find(&proc, &options.images).as_ref(), options)
    })
}

/// Whether one of the operator's `names` is `mountpoint`.
fn is_named(names: &[Text], mountpoint: &Text) -> bool {
    names.iter().any(|name| name.as_path() == mountpoint.as_path())
}

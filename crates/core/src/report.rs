//! What a dump or restore did, and all that it left out or changed.

use std::fmt::Display;
use std::time::Instant;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};
use crate::model::Mount;
use crate::text::Text;

/// The outcome of a dump or restore. With no `differences`, it was exact.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Report {
    /// What was left out or differs. Under `strict`, each is an error.
    pub differences: Vec<Finding>,
    /// What was done on request or by rule, and is worth knowing.
    pub notices: Vec<Finding>,
    /// Mount namespaces.
    pub namespaces: usize,
    /// Mounts, in all namespaces.
    pub mounts: usize,
    /// File systems and volumes whose content was saved or filled.
    pub archives: usize,
    /// Files, directories and links in them.
    pub files: u64,
    /// Bytes of data in those files.
    pub bytes: u64,
    /// Bytes that the archives take.
    pub archive_bytes: u64,
    /// How long a dump held the process tree still.
    pub frozen_seconds: Option<f64>,
    /// The phases, in order.
    pub phases: Vec<Phase>,
}

/// How long one part of the work took.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Phase {
    /// Its name, such as `archive`.
    pub name: String,
    /// Wall time.
    pub seconds: f64,
}

/// One thing that was left out, differs or is worth knowing.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Finding {
    /// What sort of thing, for scripts.
    pub code: Code,
    /// The mount's id in the image.
    pub mount: Option<u32>,
    /// Its mountpoint.
    pub path: Option<Text>,
    /// A sentence for people, safe to show on a terminal.
    pub message: String,
}

/// The stable name of a [`Finding`]; in JSON it is in kebab case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Code {
    /// Extended attributes outside the kept set.
    XattrsLeftOut,
    /// Files have hard links that the archive lacks.
    HardLinksMissing,
    /// The tree holds unlinked files open.
    UnlinkedFiles,
    /// A file changed or vanished while it was read.
    FileChanged,
    /// An owner has no id inside the user namespace.
    IdUnmapped,
    /// Content that could not be reached, was not recorded, or could not be made.
    ContentLeftOut,
    /// A mount is not restored.
    MountLeftOut,
    /// A masked path does not exist on this kernel.
    MaskLeftOut,
    /// A bound terminal was not supplied.
    TerminalLeftOut,
    /// A peer group or master differs.
    PropagationDiffers,
    /// Mount flags differ.
    FlagsDiffer,
    /// Options of a file system differ.
    OptionsDiffer,
    /// Mounts of one file system now come from several.
    SourcesSplit,
    /// A supplied source brings locked mounts that the image lacks.
    ExtraMounts,
    /// A notice: a mountpoint was made in a supplied source, on request.
    MountpointCreated,
    /// The image does not say which mounts and flags were locked.
    LocksUnknown,
    /// The kernel cannot report a mount's id map.
    IdmapUnknown,
    /// A file system shows or belongs to another namespace than it did.
    NamespaceDiffers,
    /// The restored tree differs in some other way.
    TreeDiffers,
    /// A notice: the mount was skipped on request.
    Skipped,
    /// A notice: an external was found without being declared.
    ExternalFound,
    /// A notice: the content of an external tmpfs is not in the image.
    VolumeNotSaved,
    /// A notice: a host path noted in the image was used.
    PathTrusted,
    /// A notice: something was supplied that the image does not need.
    ArgumentUnused,
    /// A notice: the hook could not note in CRIU's work directory that it has run.
    HookUnrecorded,
    /// A notice: which engine was chosen, and why.
    Engine,
}

impl Finding {
    pub(crate) fn new(code: Code, message: impl Display) -> Self {
        Self { code, mount: None, path: None, message: message.to_string() }
    }

    pub(crate) fn about(mount: &Mount, code: Code, message: impl Display) -> Self {
        let message = format!("{mount}: {message}");
        Self { code, mount: Some(mount.id.0), path: Some(mount.mountpoint.clone()), message }
    }
}

impl Report {
    /// Records a phase that began at `since`, and starts the next.
    pub(crate) fn end_phase(&mut self, name: &str, since: &mut Instant) {
        let seconds = std::mem::replace(since, Instant::now()).elapsed().as_secs_f64();
        match self.phases.iter_mut().find(|phase| phase.name == name) {
            Some(phase) => phase.seconds += seconds,
            None => self.phases.push(Phase { name: name.into(), seconds }),
        }
    }

    /// Under `strict`, fails with every difference so far.
    pub(crate) fn require_exact(&self, strict: bool) -> Result<()> {
        Error::all(self.differences.iter().filter(|_| strict).map(Error::inexact))
    }
}

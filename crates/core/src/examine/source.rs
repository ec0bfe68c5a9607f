//! Opens an image or a live tree as one kind of thing.

use std::collections::HashSet;
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;

use mountsnap_archive::Compression;

use super::{Note, NoteCode};
use crate::capture::{Capture, DumpOptions, Freeze, Mode, capture};
use crate::error::{Context, Result};
use crate::guardian::{Guardian, Undo};
use crate::host::NamespaceRef;
use crate::image::{Image, Store};
use crate::kernel::file;
use crate::kernel::procfs::Proc;
use crate::limits::{Limits, within};
use crate::model::{MountId, Snapshot};
use crate::report::Code;
use crate::text::Text;

/// What to examine.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// An image directory of mountsnap's or CRIU's, a container engine's checkpoint, or a tar archive of either.
    Image(PathBuf),
    /// The live tree below this process.
    Process(u32),
}

/// How to open a [`Source`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Options {
    /// For a live tree, the host's mount namespace, if it is not the caller's.
    pub host_namespace: Option<NamespaceRef>,
    /// Bounds on what is read.
    pub limits: Limits,
}

pub(super) struct Opened {
    form: Form,
    /// The mounts of a live tree that a dump would refuse.
    pub blocked: HashSet<MountId>,
    pub notes: Vec<Note>,
    pub limits: Limits,
}

enum Form {
    Stored(Image),
    /// The mounts of a live tree, without their files.
    Seen(Snapshot),
    /// A live tree in a temporary image, which the guardian removes.
    Copied {
        image: Image,
        _remover: Guardian,
    },
}

impl Opened {
    /// Reads no file of a live tree.
    pub fn mounts(source: &Source, options: &Options) -> Result<Self> {
        match source {
            Source::Image(path) => {
                let form = Form::Stored(Image::open(path, &options.limits)?);
                Ok(Self { form, blocked: HashSet::new(), notes: Vec::new(), limits: options.limits.clone() })
            }
            Source::Process(pid) => {
                Self::live(capture(&request(*pid, PathBuf::new(), options), Mode::Look)?, options, Form::Seen)
            }
        }
    }

    /// Of a live tree, it also copies every tmpfs of its own, and the mounts in `volumes`.
    pub fn content(source: &Source, options: &Options, volumes: &[MountId]) -> Result<Self> {
        let Source::Process(pid) = source else { return Self::mounts(source, options) };
        let (directory, _remover) = temporary_directory()?;
        let mut request = request(*pid, directory, options);
        request.save_volumes = volumes.iter().map(|id| format!("@{id}").into()).collect();
        request.externals = request.save_volumes.iter().map(|name| (name.clone(), name.clone())).collect();
        let captured =
            capture(&request, Mode::Content).cannot(|| format!("copy the files of process {pid} to $TMPDIR"))?;
        let store = Store::open(&request.images)?;
        Self::live(captured, options, |snapshot| Form::Copied {
            image: Image { snapshot, store, files: None, hook_files: Vec::new() },
            _remover,
        })
    }

    fn live(captured: Capture, options: &Options, form: impl FnOnce(Snapshot) -> Form) -> Result<Self> {
        let Capture { snapshot, blockers, report } = captured;
        within("mounts", snapshot.mounts.len() as u64, options.limits.mounts)?;
        within("namespaces", snapshot.namespaces.len() as u64, options.limits.namespaces)?;
        let inexact = [Code::FileChanged, Code::ContentLeftOut, Code::IdUnmapped, Code::MountLeftOut];
        let findings = report.differences.iter().filter(|finding| inexact.contains(&finding.code));
        Ok(Self {
            form: form(snapshot),
            blocked: blockers.iter().map(|blocker| blocker.mount).collect(),
            notes: findings.map(|finding| Note::new(NoteCode::InexactRead, None, &finding.message)).collect(),
            limits: options.limits.clone(),
        })
    }

    pub fn snapshot(&self) -> &Snapshot {
        match &self.form {
            Form::Stored(image) | Form::Copied { image, .. } => &image.snapshot,
            Form::Seen(snapshot) => snapshot,
        }
    }

    pub fn image(&self) -> Option<&Image> {
        match &self.form {
            Form::Stored(image) | Form::Copied { image, .. } => Some(image),
            Form::Seen(_) => None,
        }
    }

    pub fn is_live(&self) -> bool {
        !matches!(self.form, Form::Stored(_))
    }
}

fn request(pid: u32, images: PathBuf, options: &Options) -> DumpOptions {
    let mut request = DumpOptions::new(pid, images);
    request.host_namespace = options.host_namespace.clone();
    (request.freeze, request.compression) = (Freeze::None, Compression::None);
    request.xattrs_include = vec!["*".into()];
    request
}

fn temporary_directory() -> Result<(PathBuf, Guardian)> {
    let (parent, guardian) = (std::env::temp_dir(), Guardian::start(&Proc::open()?)?);
    let make = || {
        let made =
            tempfile::Builder::new().prefix("mountsnap-").permissions(Permissions::from_mode(0o700)).tempdir()?;
        std::io::Result::Ok((file::open_path(&parent)?, made))
    };
    let (handle, made) = make()
        .cannot(|| format!("make a temporary directory in {:?}", Text::from(&*parent)))
        .map_err(|error| error.remedy("set TMPDIR to a directory with room for the tree's tmpfs content"))?;
    guardian.remember(Undo::RemoveAll(made.path().file_name().unwrap_or_default().into()), handle)?;
    Ok((made.keep(), guardian))
}

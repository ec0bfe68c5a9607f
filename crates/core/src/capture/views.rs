//! Read-only views of the mounts of a process tree that someone else holds still.

use std::os::fd::OwnedFd;

use super::live::{Host, Live};
use super::peel;
use super::tasks::Scanner;
use crate::error::{Error, ErrorKind, Result};
use crate::kernel::procfs::Proc;
use crate::model::{Mount, Tree};

/// Calls `visit` with a view of each of the `wanted` mounts of the tree below `pid`, even of one that is covered.
pub fn visit_views(
    proc: &Proc,
    pid: u32,
    wanted: &[&Mount],
    visit: impl FnMut(&Mount, OwnedFd) -> Result<()>,
) -> Result<()> {
    let host = Host::read(proc, None)?;
    let live = Live::read(proc, &host, &Scanner::new(proc, pid, host.mount_namespaces.clone()).scan()?)?;
    let full = Tree::new(&live.snapshot)?;
    let is_gone = |mount: &&&Mount| full.get(mount.id).is_none_or(|found| found.device != mount.device);
    Error::all(wanted.iter().filter(is_gone).map(|mount| {
        Error::new(ErrorKind::Unsupported, format!("cannot read {mount}"))
            .cause(format!("process {pid} has no such mount"))
    }))?;
    peel::each_view(proc, &live, &full, &wanted.iter().map(|mount| mount.id).collect(), visit)
}

//! Read-only views of the mounts of a process tree that someone else holds still.

use std::collections::HashSet;
use std::os::fd::OwnedFd;

use super::live::{Host, Live};
use super::peel::Peeler;
use super::tasks::Scanner;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::channel::exactly;
use crate::kernel::process::Child;
use crate::kernel::procfs::Proc;
use crate::model::{Mount, MountId, Tree};

/// Calls `visit` with a view of each of the `wanted` mounts of the tree below `pid`, even of one that is covered.
pub fn visit_views(
    proc: &Proc,
    pid: u32,
    wanted: &[&Mount],
    mut visit: impl FnMut(&Mount, OwnedFd) -> Result<()>,
) -> Result<()> {
    let host = Host::read(proc, None)?;
    let live = Live::read(proc, &host, &Scanner::new(proc, pid, host.mount_namespaces.clone()).scan()?)?;
    let full = Tree::new(&live.snapshot)?;
    let is_live = |mount: &&&Mount| full.get(mount.id).is_some_and(|found| found.device == mount.device);
    let ids: HashSet<_> = wanted.iter().filter(is_live).map(|mount| mount.id).collect();
    let (used, mut reached) = (ids.iter().map(|&id| full.mount(id).namespace).collect::<HashSet<_>>(), HashSet::new());
    for namespace in live.snapshot.namespaces.iter().filter(|namespace| used.contains(&namespace.id)) {
        let (_peeler, channel) = Child::tied(|channel| {
            let peel = || {
                live.entrances[&namespace.id].enter(proc)?;
                Peeler::new(proc, &full, full.root(namespace), &ids, true)?.run(|peeler, mount, handle| {
                    let view = peeler.bare(mount, handle).cannot(|| format!("uncover {mount}"))?;
                    channel.answer(Ok((Some(mount.id), vec![view])))
                })
            };
            channel.answer(peel().map(|()| (None::<MountId>, Vec::new())))
        })?;
        while let (Some(id), fds) = channel.outcome::<Option<MountId>>()? {
            let [view] = exactly(fds)?;
            reached.insert(id);
            visit(full.mount(id), view)?;
        }
    }
    Error::all(wanted.iter().filter(|mount| !reached.contains(&mount.id)).map(|mount| {
        Error::new(ErrorKind::Unsupported, format!("cannot read {mount}"))
            .cause(format!("process {pid} has no such mount, or a locked mount hides it"))
    }))
}

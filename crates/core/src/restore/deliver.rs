//! Hands the finished namespaces to their destination.

use std::fs::File;
use std::io::Write;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{self, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{PidfdFlags, pidfd_open};

use super::agent::{Agent, Request};
use super::execute::Outcome;
use super::holder::Order;
use super::{Destination, Job, RestoreOptions, Restored};
use crate::error::{Cause, Context, Error, ErrorKind, Result};
use crate::guardian::Undo;
use crate::kernel::channel::ended_early;
use crate::kernel::process::value_from_child;
use crate::kernel::procfs::Proc;
use crate::kernel::{classic, credentials, file, mount, mountinfo, namespace};
use crate::model::Snapshot;
use crate::report::{Code, Finding, Report};
use crate::text::Text;

/// An entry of a directory, opened while the caller's paths still hold.
pub struct Entry {
    directory: OwnedFd,
    name: Text,
}

impl Entry {
    fn open(path: &Path) -> Result<Self> {
        let action = || format!("open the directory of {:?}", Text::from(path));
        let path = std::path::absolute(path).cannot(action)?;
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL).cannot(action)?;
        Ok(Self { directory: file::open_path(parent).cannot(action)?, name: name.into() })
    }
}

/// Finds out early what is wrong with the destination. Returns the place of a pidfile or of the directory for pins.
pub fn prepare(
    proc: &Proc,
    snapshot: &Snapshot,
    options: &RestoreOptions,
    target: Option<&OwnedFd>,
) -> Result<Option<Entry>> {
    match (&options.destination, target) {
        (Destination::Command(command), _) if command.is_empty() => {
            Err(Error::new(ErrorKind::Argument, "no command was given"))
        }
        (Destination::Detach { pidfile: Some(path) }, _) => Entry::open(path).map(Some),
        (Destination::Pin(_), _) if !credentials::is_privileged() => {
            Err(Error::new(ErrorKind::Argument, "cannot pin namespaces without the privilege to mount")
                .remedy("run as root, or use -d"))
        }
        (Destination::Pin(path), _) => {
            let is_taken = |name: &String| {
                file::open_path(&path.join(name)).and_then(file::mount_of).is_ok_and(|(_, is_mount)| is_mount)
            };
            let names = pin_names(snapshot).chain(["user".into()]);
            Error::all(names.filter(is_taken).map(|name| {
                Error::new(ErrorKind::Argument, format!("{:?} is a pin already", Text::from(path.join(name))))
                    .remedy("unmount it, or choose another directory")
            }))?;
            Entry::open(&path.canonicalize().unwrap_or(path.clone())).map(Some)
        }
        (Destination::Into { at, .. }, Some(target)) => value_from_child(|| {
            if !credentials::is_privileged() {
                namespace::owner(proc, target)?.iter().try_for_each(|owner| namespace::enter_user(proc, owner))?;
            }
            open_target(proc, target, at).map(drop)
        })
        .map(|()| None),
        _ => Ok(None),
    }
}

fn pin_names(snapshot: &Snapshot) -> impl Iterator<Item = String> {
    ["mnt".into()]
        .into_iter()
        .chain(snapshot.namespaces.iter().skip(1).map(|namespace| format!("mnt-{}", namespace.id)))
}

/// Joins the target namespace, and opens a directory there on which the kernel will attach a tree as it is.
fn open_target(proc: &Proc, target: &OwnedFd, at: &Path) -> Result<OwnedFd> {
    namespace::enter_mounts(target)?;
    let action = || format!("attach the tree at {:?}", Text::from(at));
    let place = fs::open(at, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty()).cannot(action)?;
    let (parent, table) = (file::mount_of(&place).cannot(action)?.0, mountinfo::parse(&proc.mountinfo()?)?);
    match table.mounts.iter().find(|mount| mount.id == parent && mount.shared.is_some()) {
        None => Ok(place),
        Some(parent) => Err(Error::new(ErrorKind::Unsupported, format!("cannot {}", action()))
            .cause(format!("its parent {parent} is shared, so the kernel would make every mount of the tree shared, and copy it to the peers"))
            .remedy("choose a place on a mount that is private or a slave")),
    }
}

pub fn deliver(
    job: &Job,
    mut outcome: Outcome,
    init: Option<Agent>,
    entry: Option<Entry>,
    target: Option<OwnedFd>,
    report: Report,
) -> Result<Restored> {
    let mut restored = Restored { report, engine: job.plan.engine, pid: None, exit_status: None };
    let locks = std::mem::take(&mut outcome.refills);
    match (&job.options.destination, init, entry, target) {
        (Destination::Command(command), Some(init), ..) => {
            settle(job, &init, outcome)?;
            job.link.commit().and_then(|()| keep(job, &mut restored.report))?;
            drop(locks);
            job.link.announce(&restored.report, init.pid())?;
            restored.exit_status = Some(run(job, init, command.iter().map(|word| Text::from(&**word)).collect())?);
        }
        (Destination::Detach { .. }, Some(init), pidfile, _) => {
            settle(job, &init, outcome)?;
            pidfile.iter().try_for_each(|pidfile| write_pidfile(job, pidfile, &init))?;
            if let Some(guardian) = job.guardian {
                let holder = pidfd_open(init.pid(), PidfdFlags::empty()).cannot(|| "watch the idle process")?;
                guardian.remember(Undo::Kill, holder)?;
            }
            job.link.commit()?;
            init.ask::<()>(&Request::Hold(Order::Idle), &[])?;
            keep(job, &mut restored.report)?;
            restored.pid = Some(init.into_parts().0.release().as_raw_pid() as u32);
        }
        (Destination::Pin(path), init, Some(directory), _) => {
            // The kernel refuses a pin that would propagate, as it might to an agent's namespace.
            drop(init);
            pin(job, &directory, &outcome).cannot(|| format!("pin the namespaces in {:?}", Text::from(&**path)))?;
            job.link.commit().and_then(|()| keep(job, &mut restored.report))?;
        }
        (Destination::Into { at, .. }, _, _, Some(target)) => {
            let (place, tree) = (open_target(job.proc, &target, at)?, outcome.delivery.ok_or_else(ended_early)?);
            if let Some(guardian) = job.guardian {
                guardian.remember_with(Undo::Detach, &[tree.as_fd(), target.as_fd()])?;
            }
            job.link.commit()?;
            mount::attach(tree, place).cannot(|| format!("attach the tree at {:?}", Text::from(&**at)))?;
            keep(job, &mut restored.report)?;
        }
        _ => return Err(ended_early()),
    }
    Ok(restored)
}

/// Until this, the death of this process takes everything back. After it, nothing can make the restore fail.
fn keep(job: &Job, report: &mut Report) -> Result<()> {
    let Some(guardian) = job.guardian else { return Ok(()) };
    guardian.forget()?;
    if let Err(error) = guardian.finish() {
        let message = format!("a volume still holds its old content, in a directory .mountsnap-*: {error}");
        report.differences.push(Finding::new(Code::TreeDiffers, message));
    }
    Ok(())
}

/// Leaves a child of `init` in each namespace but the first, and moves `init` itself into that.
fn settle(job: &Job, init: &Agent, outcome: Outcome) -> Result<()> {
    for (index, (built, namespace)) in outcome.namespaces.iter().zip(&job.tree.snapshot.namespaces).enumerate().rev() {
        let user = job.users.get(namespace.task_user.or(namespace.owner));
        let fds: Vec<_> = [&built.mounts, &built.root].into_iter().chain(user).map(AsFd::as_fd).collect();
        let order = if index == 0 { Order::Settle } else { Order::Lodge };
        init.ask::<()>(&Request::Hold(order), &fds).cannot(|| format!("leave a process in namespace {}", built.id))?;
    }
    Ok(())
}

fn run(job: &Job, init: Agent, command: Vec<Text>) -> Result<i32> {
    let (child, channel) = init.into_parts();
    channel.send(&Request::Hold(Order::Run(command)), &[])?;
    // If the caller goes first, the command must not outlive it.
    let mut ends = [PollFd::new(&channel, PollFlags::IN), PollFd::new(job.link, PollFlags::IN)];
    rustix::io::retry_on_intr(|| poll(&mut ends, None)).cannot(|| "wait for the command")?;
    if ends[0].revents().is_empty() {
        return Err(ended_early());
    }
    match channel.receive::<Result<i32>>()? {
        Some((status, _)) => status,
        // The signal that ended the init has ended the command with it.
        None => {
            let killed = child.wait().filter(|status| status.signaled());
            killed.map(crate::kernel::process::shell_status).ok_or_else(ended_early)
        }
    }
}

fn write_pidfile(job: &Job, pidfile: &Entry, init: &Agent) -> Result<()> {
    let (Entry { directory, name }, action) = (pidfile, || format!("write the pidfile {:?}", pidfile.name));
    // A stale file is of no more use than none, but a device or a pipe is not ours to remove.
    let kind = file::walk(directory, name).and_then(file::kind);
    if kind == Err(Errno::NOENT) || kind.cannot(action)?.is_file() {
        job.guardian()?.remember(Undo::RemoveAll(name.clone()), directory)?;
    }
    let opened = fs::openat(
        directory,
        &**name,
        OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC,
        Mode::from(0o644),
    );
    File::from(opened.cannot(action)?).write_all(init.pid().to_string().as_bytes()).cannot(action)
}

fn pin(job: &Job, place: &Entry, outcome: &Outcome) -> Result<()> {
    namespace::enter_mounts(job.home)?;
    let guardian = job.guardian()?;
    let find_or_make = |parent: &OwnedFd, name: &Text, is_directory| match file::walk(parent, name) {
        Err(Errno::NOENT) => {
            guardian.remember(
                if is_directory { Undo::RemoveEmpty(name.clone()) } else { Undo::RemoveAll(name.clone()) },
                parent,
            )?;
            file::make(parent, name, is_directory).cannot(|| format!("make {name:?}"))
        }
        found => found.cannot(|| format!("open {name:?}")),
    };
    let directory = find_or_make(&place.directory, &place.name, true)?;
    let mounts = pin_names(job.tree.snapshot).zip(outcome.namespaces.iter().map(|built| &built.mounts));
    let user = job.users.get(job.tree.snapshot.namespaces[0].owner).map(|user| ("user".into(), user));
    for (name, handle) in mounts.chain(user) {
        let name = Text::from(name);
        let pin = find_or_make(&directory, &name, false)?;
        guardian.remember(Undo::Unmount(name.clone()), &directory)?;
        classic::bind(job.proc, handle, pin, false).map_err(|errno| {
            errno
                .explain(format!("cannot bind {name:?}"))
                .remedy("the kernel refuses a pin on a mount that has peers: choose a directory on a private one")
        })?;
    }
    Ok(())
}

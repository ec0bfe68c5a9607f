//! A process in the restored tree's user and pid namespaces, which does there what only a process there can.
//!
//! The first agent is the init of a fresh pid namespace, and stays on as the tree's holder.

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::process::Pid;
use rustix::thread::UnshareFlags;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::holder::{self, Holder};
use crate::error::{Context, Result};
use crate::kernel::channel::{Channel, ended_early, exactly};
use crate::kernel::process::{self, Child, Shed};
use crate::kernel::procfs::Proc;
use crate::kernel::{classic, mount, namespace};
use crate::model::ViewKind;
use crate::plan::Recipe;
use crate::text::Text;

#[derive(Serialize, Deserialize)]
pub enum Request {
    /// Answers with the context of `fsopen`.
    OpenContext(Text),
    /// Comes with a mount namespace and a directory in it.
    Mount(Recipe),
    Hold(holder::Order),
}

/// Dropping it kills it. It also exits by itself if the worker dies before releasing it.
pub struct Agent {
    child: Child,
    channel: Channel,
}

pub struct Setting<'a> {
    pub user: Option<&'a OwnedFd>,
    pub pid_namespace: Option<&'a OwnedFd>,
    pub fresh: &'a BTreeSet<ViewKind>,
    /// Kept open until the agent is released, so that nobody takes the restore for ended while it lives.
    pub lifeline: BorrowedFd<'a>,
    /// For a command that it may run.
    pub open_files: rustix::process::Rlimit,
}

impl Agent {
    /// The caller, a subreaper, joins the fresh namespaces as well, apart from the pid namespace.
    pub fn start(proc: &Proc, setting: &Setting) -> Result<Self> {
        let shared: Vec<_> = setting.fresh.iter().copied().filter(|kind| *kind != ViewKind::Pid).collect();
        // The agent has a channel of its own, or it would hide the death of the process that launches it.
        let (channel, its_channel) = Channel::pair()?;
        let (parent, launched) = Child::tied(|launched| {
            let launch = || {
                setting.pid_namespace.iter().try_for_each(|joined| namespace::enter(joined, ViewKind::Pid))?;
                setting.user.iter().try_for_each(|user| namespace::enter_user(proc, user))?;
                let flags = setting.fresh.iter().fold(UnshareFlags::empty(), |all, kind| all | namespace::flag(*kind));
                namespace::unshare(flags).cannot(|| "make the tree's own pid, ipc, net or cgroup namespace")?;
                let handles = shared.iter().map(|kind| proc.namespace("self", kind.name())).collect::<Result<_>>()?;
                // Only a child is in the new pid namespace.
                let agent = Child::fork(|| serve(proc, &its_channel, setting).is_err().into())?;
                Ok((agent.release().as_raw_pid(), handles))
            };
            launched.answer(launch())
        })?;
        drop(its_channel);
        let (pid, handles) = launched.outcome::<i32>()?;
        drop(parent);
        let agent = Self { child: Child::adopt(Pid::from_raw(pid).ok_or_else(ended_early)?), channel };
        shared.iter().zip(handles).try_for_each(|(kind, handle)| namespace::enter(handle, *kind))?;
        Ok(agent)
    }

    pub fn ask<T: DeserializeOwned>(&self, request: &Request, fds: &[BorrowedFd]) -> Result<(T, Vec<OwnedFd>)> {
        self.channel.send(request, fds)?;
        self.channel.outcome()
    }

    pub fn pid(&self) -> Pid {
        self.child.pid()
    }

    pub fn into_parts(self) -> (Child, Channel) {
        (self.child, self.channel)
    }
}

fn serve(proc: &Proc, channel: &Channel, setting: &Setting) -> Result<()> {
    process::shed_descriptors(proc, Shed::Internal, &[channel.as_fd(), setting.lifeline])?;
    let mut holder = Holder::new(proc, channel, setting.open_files);
    // `fsopen` asks for privilege over the caller's mount namespace.
    let mut has_privilege = proc.in_initial_user_namespace();
    while let Some((request, fds)) = channel.receive()? {
        let outcome = match request {
            Request::OpenContext(fstype) => {
                let own_mounts =
                    if std::mem::replace(&mut has_privilege, true) { Ok(()) } else { namespace::private_copy(proc) };
                own_mounts.and_then(|()| mount::open_context(&fstype)).map(|context| vec![context])
            }
            Request::Mount(recipe) => exactly(fds).and_then(|[mounts, target]| {
                namespace::enter_mounts(mounts)?;
                mount_by_path(proc, target, &recipe).map(|()| Vec::new())
            }),
            Request::Hold(order) => holder.obey(order, fds).map(|()| Vec::new()),
        };
        channel.answer(outcome.map(|fds| ((), fds)))?;
    }
    Ok(())
}

pub fn mount_by_path(proc: &Proc, target: impl AsFd, recipe: &Recipe) -> Result<()> {
    classic::create(proc, target, &recipe.fstype, &recipe.source, recipe.flags, &recipe.options).cannot(|| "mount it")
}

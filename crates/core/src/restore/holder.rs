//! What the first agent becomes: the process that keeps the restored namespaces alive, idle or with a command.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;
use rustix::process::{Resource, Rlimit, WaitOptions};
use serde::{Deserialize, Serialize};

use crate::error::{Cause, Context, Error, ErrorKind, Result};
use crate::kernel::channel::{Channel, ended_early};
use crate::kernel::process::{self, Child, Shed};
use crate::kernel::procfs::Proc;
use crate::kernel::signals::{self, Inbox};
use crate::kernel::{credentials, namespace};
use crate::text::Text;

/// `Lodge` and `Settle` come with a mount namespace, its root and, if there is one, the tasks' user namespace.
#[derive(Serialize, Deserialize)]
pub enum Order {
    /// Leave an idle child there.
    Lodge,
    /// Move there.
    Settle,
    /// Answer, and then outlive the worker until a signal asks us to end.
    Idle,
    /// Run the command, and answer with its status.
    Run(Vec<Text>),
}

pub struct Holder<'a> {
    proc: &'a Proc,
    channel: &'a Channel,
    open_files: Rlimit,
    lodgers: Vec<Child>,
}

impl<'a> Holder<'a> {
    pub fn new(proc: &'a Proc, channel: &'a Channel, open_files: Rlimit) -> Self {
        Self { proc, channel, open_files, lodgers: Vec::new() }
    }

    /// `Idle` and `Run` return only to tell why they could not begin.
    pub fn obey(&mut self, order: Order, fds: Vec<OwnedFd>) -> Result<()> {
        match order {
            Order::Lodge => {
                let (lodger, channel) = Child::tied(|channel| {
                    let lodge = || self.settle(fds).and_then(|()| self.retire(&channel));
                    let inbox = lodge().map_err(|error| channel.answer::<()>(Err(error)));
                    idle(inbox.map_err(|_| ended_early())?, &channel)
                })?;
                self.lodgers.push(lodger);
                channel.outcome::<()>().map(drop)
            }
            Order::Settle => self.settle(fds),
            Order::Idle => idle(self.retire(self.channel)?, self.channel),
            Order::Run(command) => {
                let inbox = self.lock_up(Shed::Internal, self.channel)?;
                let outcome = self.run(&command, &inbox);
                self.lodgers.clear();
                process::exit(self.channel.answer(outcome.map(|status| (status, Vec::new()))).is_err().into())
            }
        }
    }

    fn settle(&self, fds: Vec<OwnedFd>) -> Result<()> {
        let [mounts, root, user @ ..] = &fds[..] else { return Err(ended_early()) };
        namespace::enter_mounts(mounts)?;
        namespace::change_root(root)?;
        user.iter().try_for_each(|user| namespace::enter_user(self.proc, user))
    }

    /// Leaves the caller's session, and the signals that were sent to its process group.
    fn retire(&self, channel: &Channel) -> Result<Inbox> {
        rustix::process::setsid().cannot(|| "leave the caller's session")?;
        signals::discard_pending();
        self.lock_up(Shed::All, channel)
    }

    /// Closes all that leads to the host, since the tree's own processes can look at ours, and lets them.
    fn lock_up(&self, which: Shed, channel: &Channel) -> Result<Inbox> {
        let inbox = Inbox::open().cannot(|| "wait for signals")?;
        rustix::process::setrlimit(Resource::Nofile, self.open_files).cannot(|| "put back the limit on open files")?;
        process::shed_descriptors(self.proc, which, &[channel.as_fd(), inbox.as_fd()])?;
        process::abandon(self.proc.as_fd());
        credentials::set_traceable(true).map(|()| inbox)
    }

    /// Runs the command as an init would: it passes signals on, and reaps orphans.
    fn run(&self, command: &[Text], inbox: &Inbox) -> Result<i32> {
        let name = command.first().cloned().unwrap_or_default();
        let words = command.iter().map(|word| CString::new(word.to_vec())).collect::<Result<Vec<_>, _>>();
        let words =
            words.map_err(|error| Error::new(ErrorKind::Argument, format!("cannot run {name:?}")).cause(error))?;
        // A successful exec closes the channel without a word.
        let (child, channel) = Child::tied(|channel| channel.send(&process::exec(&words).raw_os_error(), &[]))?;
        if let Some((errno, _)) = channel.receive::<i32>()? {
            let kind = if errno == libc::ENOENT { ErrorKind::CommandNotFound } else { ErrorKind::CommandNotExecutable };
            return Err(Error::new(kind, format!("cannot run {name:?} in the restored tree"))
                .cause(std::io::Error::from_raw_os_error(errno)));
        }
        loop {
            let mut sources = [PollFd::new(inbox, PollFlags::IN), PollFd::new(self.channel, PollFlags::IN)];
            match poll(&mut sources, None) {
                Err(Errno::INTR) => continue,
                Err(errno) => return Err(errno.explain("cannot wait for the command".into())),
                Ok(_) if !sources[1].revents().is_empty() => return Err(ended_early()),
                Ok(_) => {}
            }
            let arrival = inbox.next().cannot(|| "wait for signals")?;
            if !arrival.from_kernel && arrival.signal != libc::SIGCHLD {
                // It fails only if the command has ended, which is seen next.
                let _ = signals::send(child.pid(), arrival.signal);
            }
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if pid == child.pid() {
                    child.release();
                    return Ok(process::shell_status(status));
                }
            }
        }
    }
}

fn idle(inbox: Inbox, channel: &Channel) -> Result<()> {
    channel.answer(Ok(((), Vec::new())))?;
    process::abandon(channel.as_fd());
    while inbox
        .next()
        .is_ok_and(|arrival| !matches!(arrival.signal, libc::SIGTERM | libc::SIGINT | libc::SIGHUP | libc::SIGQUIT))
    {
        while let Ok(Some(_)) = rustix::process::wait(WaitOptions::NOHANG) {}
    }
    process::exit(0)
}

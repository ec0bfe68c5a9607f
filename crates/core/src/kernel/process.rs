//! Child processes, which can change namespaces without disturbing a threaded caller.
//!
//! A child is a fork without an exec. It may allocate, since the C library makes that safe, but it must not print or
//! take any other lock that a thread of the caller could have held.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicI32, Ordering};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::channel::{Channel, exactly};
use super::procfs::Proc;
use super::{check, signals};
use crate::error::{Context, Result};

/// The process that this one dies with, or 0.
static TIED_TO: AtomicI32 = AtomicI32::new(0);

/// A child process. Dropping it kills and reaps it.
pub struct Child(Pid);

impl Child {
    /// Runs `body` in a child that has every signal blocked, and exits with what `body` returns.
    pub fn fork(body: impl FnOnce() -> i32) -> Result<Self> {
        let previous = signals::block_all();
        // SAFETY: the child keeps to the rules in the module's documentation, and never returns into the caller's code.
        let pid = check(unsafe { libc::fork() });
        if pid == Ok(0) {
            TIED_TO.store(0, Ordering::Relaxed);
            exit(catch_unwind(AssertUnwindSafe(body)).unwrap_or(101));
        }
        signals::set_mask(&previous);
        let pid = pid.cannot(|| "start a helper process")?;
        Ok(Self(Pid::from_raw(pid as i32).expect("fork gives the parent a positive id")))
    }

    /// The same, with a channel between the two.
    pub fn with_channel(body: impl FnOnce(Channel) -> i32) -> Result<(Self, Channel)> {
        let (ours, theirs) = Channel::pair()?;
        let child = Self::fork(|| {
            // Its copy of our end would hide our death from it.
            abandon(ours.as_fd());
            body(theirs)
        })?;
        Ok((child, ours))
    }

    /// A child that dies with this process.
    pub fn tied(body: impl FnOnce(Channel) -> Result<()>) -> Result<(Self, Channel)> {
        let parent = process::getpid();
        Self::with_channel(|channel| {
            TIED_TO.store(parent.as_raw_pid(), Ordering::Relaxed);
            renew_tie();
            body(channel).is_err().into()
        })
    }

    /// Takes charge of a grandchild that has been, or will be, passed to this subreaper.
    pub fn adopt(pid: Pid) -> Self {
        Self(pid)
    }

    pub fn pid(&self) -> Pid {
        self.0
    }

    /// Lets it run on.
    pub fn release(self) -> Pid {
        std::mem::ManuallyDrop::new(self).0
    }

    /// Gives `None` if the caller's own handling of SIGCHLD took the status.
    pub fn wait(self) -> Option<WaitStatus> {
        reap(self.release())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // It fails only if the child is gone already.
        let _ = process::kill_process(self.0, Signal::KILL);
        reap(self.0);
    }
}

fn reap(pid: Pid) -> Option<WaitStatus> {
    retry_on_intr(|| process::waitpid(Some(pid), WaitOptions::empty())).ok().flatten().map(|(_, status)| status)
}

/// Kills the process of a pidfd, which need not be a child, and waits for its end.
pub fn kill_and_await(pidfd: BorrowedFd) -> rustix::io::Result<()> {
    process::pidfd_send_signal(pidfd, Signal::KILL)?;
    retry_on_intr(|| poll(&mut [PollFd::new(&pidfd, PollFlags::IN)], None)).map(drop)
}

/// The kernel forgets the parent-death signal whenever credentials change.
pub(super) fn renew_tie() {
    let parent = TIED_TO.load(Ordering::Relaxed);
    if parent != 0 {
        let armed = process::set_parent_process_death_signal(Some(Signal::KILL));
        if armed.is_err() || Pid::as_raw(process::getppid()) != parent {
            exit(1);
        }
    }
}

/// Lets this process outlive its parent, to finish what must not be left half done.
pub fn untie() -> Result<()> {
    TIED_TO.store(0, Ordering::Relaxed);
    process::set_parent_process_death_signal(None).cannot(|| "clear the parent-death signal")
}

/// Ends a forked child, without the exit handlers of the program that it was forked from.
pub fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}

/// The status as a shell gives it.
pub fn shell_status(status: WaitStatus) -> i32 {
    status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal)).unwrap_or(1)
}

/// Runs `body` in a child, and returns its result and the descriptors that it hands back.
pub fn in_child<T: Serialize + DeserializeOwned>(
    body: impl FnOnce() -> Result<(T, Vec<OwnedFd>)>,
) -> Result<(T, Vec<OwnedFd>)> {
    let (_child, channel) = Child::tied(|channel| channel.answer(body()))?;
    channel.outcome()
}

pub fn value_from_child<T: Serialize + DeserializeOwned>(body: impl FnOnce() -> Result<T>) -> Result<T> {
    Ok(in_child(|| Ok((body()?, Vec::new())))?.0)
}

pub fn fds_from_child<const N: usize>(body: impl FnOnce() -> Result<[OwnedFd; N]>) -> Result<[OwnedFd; N]> {
    exactly(in_child(|| Ok(((), body()?.into())))?.1)
}

/// Closes a descriptor that a forked child inherited. The child must never use or drop its owner.
pub fn abandon(fd: BorrowedFd) {
    // SAFETY: the owner lives on a stack that the child leaves only by `exit`.
    unsafe { libc::close(fd.as_raw_fd()) };
}

/// Which descriptors [`shed_descriptors`] closes.
#[derive(Clone, Copy, PartialEq)]
pub enum Shed {
    /// Those that an exec would close.
    Internal,
    All,
}

/// Closes what a forked child inherited, but for `keep` and `proc`. The child must never use or drop their owners.
pub fn shed_descriptors(proc: &Proc, which: Shed, keep: &[BorrowedFd]) -> Result<()> {
    for fd in proc.numbers("self/fd").cannot(|| "list open files")? {
        let kept = keep.iter().chain([&proc.as_fd()]).any(|kept| kept.as_raw_fd() == fd);
        // SAFETY: both calls accept any number, and the caller has given up what they close.
        unsafe {
            if !kept && (which == Shed::All || libc::fcntl(fd, libc::F_GETFD) == libc::FD_CLOEXEC) {
                libc::close(fd);
            }
        }
    }
    Ok(())
}

/// Raises the soft limit on open files to the hard one, and returns the limits as they were.
pub fn allow_many_files() -> Result<Rlimit> {
    let before = process::getrlimit(Resource::Nofile);
    process::setrlimit(Resource::Nofile, Rlimit { current: before.maximum, ..before })
        .cannot(|| "raise the limit on open files")?;
    Ok(before)
}

/// Replaces this forked child with a program, searched for in `PATH`. Returns only the reason why not.
pub fn exec(command: &[std::ffi::CString]) -> rustix::io::Errno {
    let arguments: Vec<_> = command.iter().map(|word| word.as_ptr()).chain([std::ptr::null()]).collect();
    let Some(program) = command.first() else { return rustix::io::Errno::NOENT };
    signals::reset_for_exec();
    // SAFETY: `arguments` is a null-terminated array of strings that outlive the call.
    check(unsafe { libc::execvp(program.as_ptr(), arguments.as_ptr()) }).err().unwrap_or(rustix::io::Errno::INVAL)
}

//! Signal masks. mountsnap's children block every signal, and read those that they want.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::io;
use rustix::process::{Pid, Signal};

use super::check;

fn set(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> i32) -> libc::sigset_t {
    let mut set = MaybeUninit::zeroed();
    // SAFETY: zeroes are a valid set, and `fill` is one of the two functions that initialise one.
    unsafe {
        fill(set.as_mut_ptr());
        set.assume_init()
    }
}

/// Sets this thread's mask, and returns the previous one.
pub(super) fn set_mask(mask: &libc::sigset_t) -> libc::sigset_t {
    let mut previous = set(libc::sigemptyset);
    // SAFETY: both pointers are to initialised sets.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, mask, &mut previous) };
    previous
}

pub fn block_all() -> libc::sigset_t {
    set_mask(&set(libc::sigfillset))
}

fn use_default_action(signal: i32) {
    // SAFETY: the default action runs none of our code.
    unsafe { libc::signal(signal, libc::SIG_DFL) };
}

/// Undoes what a forked child may have inherited: from now on it can wait for children, and SIGTERM ends it.
pub fn obey_only_sigterm() {
    use_default_action(libc::SIGCHLD);
    use_default_action(libc::SIGTERM);
    let mut mask = set(libc::sigfillset);
    // SAFETY: `mask` is initialised.
    unsafe { libc::sigdelset(&mut mask, libc::SIGTERM) };
    set_mask(&mask);
}

/// Forgets the blocked signals that have arrived.
pub fn discard_pending() {
    let (all, at_once) = (set(libc::sigfillset), libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: the set and the time are initialised, and no details are asked for.
    while unsafe { libc::sigtimedwait(&all, std::ptr::null_mut(), &at_once) } > 0 {}
}

pub(super) fn reset_for_exec() {
    // Rust programs ignore SIGPIPE, and that would be inherited.
    use_default_action(libc::SIGPIPE);
    set_mask(&set(libc::sigemptyset));
}

/// Sends any signal, by its number.
pub fn send(pid: Pid, signal: i32) -> io::Result<()> {
    rustix::process::kill_process(pid, Signal::from_named_raw(signal).ok_or(io::Errno::INVAL)?)
}

/// The blocked signals of this process, as they arrive.
pub struct Inbox(OwnedFd);

pub struct Arrival {
    pub signal: i32,
    /// The terminal sends its signals to the whole process group, so they need no forwarding.
    pub from_kernel: bool,
}

impl Inbox {
    pub fn open() -> io::Result<Self> {
        // SAFETY: the set is initialised.
        let fd = check(unsafe { libc::signalfd(-1, &set(libc::sigfillset), libc::SFD_CLOEXEC) })?;
        // SAFETY: the descriptor is new, so nothing else owns it.
        Ok(Self(unsafe { OwnedFd::from_raw_fd(fd as i32) }))
    }

    pub fn next(&self) -> io::Result<Arrival> {
        let mut record = [0; size_of::<libc::signalfd_siginfo>()];
        io::retry_on_intr(|| io::read(&self.0, &mut record))?;
        let field = |index: usize| i32::from_ne_bytes(record.as_chunks().0[index]);
        Ok(Arrival { signal: field(0), from_kernel: field(2) > 0 })
    }
}

impl AsFd for Inbox {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

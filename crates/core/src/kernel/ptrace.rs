//! Stopping a thread so that it runs again by itself when its tracer dies.

use rustix::io::{self, Errno};
use rustix::process::{Pid, WaitOptions, waitpid};

use super::check;

fn request(request: impl Into<i64>, thread: Pid, data: usize) -> io::Result<()> {
    // SAFETY: none of the requests that this module makes reads or writes memory.
    check(unsafe { libc::syscall(libc::SYS_ptrace, request.into(), thread.as_raw_pid(), 0usize, data) }).map(drop)
}

/// Asks `thread` to stop. It runs no more code of its own, but may still be finishing a system call.
pub fn seize(thread: Pid) -> io::Result<()> {
    request(libc::PTRACE_SEIZE, thread, 0)?;
    request(libc::PTRACE_INTERRUPT, thread, 0)
}

#[derive(PartialEq)]
pub enum State {
    Running,
    Stopped,
    Gone,
}

/// How far a seized thread has come, without waiting.
pub fn poll(thread: Pid) -> io::Result<State> {
    let any_thread = WaitOptions::from_bits_retain(libc::__WALL as u32);
    let status = match waitpid(Some(thread), WaitOptions::NOHANG | any_thread) {
        Err(Errno::CHILD) => return Ok(State::Gone),
        Ok(None) => return Ok(State::Running),
        Ok(Some((_, status))) => status,
        Err(errno) => return Err(errno),
    };
    match status.stopping_signal() {
        None => Ok(State::Gone),
        Some(_) if status.as_raw() >> 16 == libc::PTRACE_EVENT_STOP => Ok(State::Stopped),
        // It stopped on its way to take a signal. Deliver that now, or it would be lost if we were killed.
        Some(signal) => {
            match request(libc::PTRACE_INTERRUPT, thread, 0).and(request(libc::PTRACE_CONT, thread, signal as usize)) {
                Ok(()) | Err(Errno::SRCH) => Ok(State::Running),
                Err(errno) => Err(errno),
            }
        }
    }
}

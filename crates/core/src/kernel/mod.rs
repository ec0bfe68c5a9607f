//! System calls, mountinfo, namespace entry and feature probes. The crate's only `unsafe`.
#![allow(unsafe_code)]

pub mod channel;
pub mod classic;
pub mod credentials;
pub mod features;
pub mod file;
pub mod mount;
pub mod mountinfo;
pub mod namespace;
pub mod plugin;
pub mod process;
pub mod procfs;
pub mod ptrace;
pub mod signals;
pub mod statmount;

use rustix::io::{self, Errno};

/// The result of a raw call that sets `errno`.
fn check(result: impl Into<i64>) -> io::Result<i64> {
    match result.into() {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value),
    }
}

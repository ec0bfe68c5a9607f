//! Finds the `tar` that mountsnap stands in front of.

use std::env;
use std::ffi::OsString;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;

use rustix::fs::{Access, access};

use crate::error::{Error, ErrorKind, Result};

/// The programs that a command line has been passed to, after a checksum of that line. Another copy of mountsnap, or a
/// script around it, would otherwise pass it back for ever. A different line, from a child of tar, starts afresh.
const TRIED: &str = "MOUNTSNAP_TAR_TRIED";

/// The command that hands `arguments` to the first `tar` in `PATH` that is not mountsnap.
pub fn next_tar(arguments: &[OsString]) -> Result<Command> {
    let mut line = crc32fast::Hasher::new();
    arguments.iter().flat_map(|word| [word.as_encoded_bytes(), b"\0"]).for_each(|bytes| line.update(bytes));
    let line = format!("{:08x}", line.finalize());
    let tried = env::var(TRIED).ok().filter(|tried| tried.starts_with(&line)).unwrap_or(line);
    let ourselves = identity("/proc/self/exe".as_ref());

    let search = env::var_os("PATH").unwrap_or("/usr/bin:/bin".into());
    for program in env::split_paths(&search).map(|directory| Path::new(".").join(directory).join("tar")) {
        let is_new = |found: &String| Some(found) != ourselves.as_ref() && tried.split(' ').all(|old| old != found);
        if let Some(found) = identity(&program).filter(is_new) {
            let mut command = Command::new(program);
            std::os::unix::process::CommandExt::arg0(&mut command, "tar");
            command.args(arguments).env(TRIED, format!("{tried} {found}"));
            return Ok(command);
        }
    }
    Err(Error::new(ErrorKind::CommandNotFound, "cannot pass this command line on to tar")
        .cause("mountsnap serves only the two calls that CRIU makes, and PATH has no other tar")
        .remedy("install tar, or add its directory to PATH"))
}

/// The device and inode of an executable file.
fn identity(program: &Path) -> Option<String> {
    let found = program.metadata().ok().filter(|found| found.is_file() && access(program, Access::EXEC_OK).is_ok())?;
    Some(format!("{}:{}", found.dev(), found.ino()))
}

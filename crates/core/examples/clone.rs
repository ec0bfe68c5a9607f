//! Runs a command in a copy of a sandbox's mounts: `cargo run --example clone -- PID ROOT COMMAND...`

use std::error::Error;
use std::process::ExitCode;

use mountsnap_core::{Destination, DumpOptions, RestoreOptions, dump, restore};

fn main() -> Result<ExitCode, Box<dyn Error>> {
    let mut arguments = std::env::args_os().skip(1);
    let (pid, root) = arguments.next().zip(arguments.next()).ok_or("usage: clone PID ROOT COMMAND...")?;
    let images = tempfile::tempdir()?;

    let dumped = dump(&DumpOptions::new(pid.to_string_lossy().parse()?, images.path()))?;
    eprintln!("saved {} mounts and {} bytes", dumped.mounts, dumped.bytes);

    let mut options = RestoreOptions::new(images.path(), Destination::Command(arguments.collect()));
    options.root = Some(root.into());
    // We wrote the image a moment ago, so the host paths in it can be trusted.
    options.trust_paths = true;
    let restored = restore(&options)?;

    for difference in dumped.differences.iter().chain(&restored.report.differences) {
        eprintln!("differs: {}", difference.message);
    }
    Ok(ExitCode::from(restored.exit_status.unwrap_or(0) as u8))
}

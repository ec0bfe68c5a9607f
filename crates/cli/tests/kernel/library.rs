//! The library, called from a threaded program.

use std::io;
use std::os::fd::BorrowedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use mountsnap_core::{Destination, DumpOptions, Plugin, RestoreOptions, dump, restore};

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![threads_dump_and_restore_at_once, a_plugin_can_be_written_in_rust];

fn options(sandbox: &Sandbox, images: &str, command: &[&str]) -> (DumpOptions, RestoreOptions) {
    let mut saving = DumpOptions::new(sandbox.pid, images);
    saving.externals.push(("/usr".into(), "usr".into()));
    let mut restoring = RestoreOptions::new(images, Destination::Command(command.iter().map(Into::into).collect()));
    restoring.root = Some("root".into());
    restoring.externals.push(("usr".into(), "/usr".into()));
    (saving, restoring)
}

fn threads_dump_and_restore_at_once() {
    let sandboxes = [1, 2, 3]
        .map(|n| (n, Sandbox::start_mapped(100_000, "", &format!("mount -t tmpfs m /m; seq {n}000000 > /m/file"))));
    let own_state = || sh("readlink /proc/1/cwd /proc/1/ns/*; cat /proc/1/mountinfo");
    let (before, done) = (own_state(), AtomicBool::new(false));
    std::thread::scope(|scope| {
        // Threads that start and end hold the locks that a careless child would need.
        scope.spawn(|| {
            std::iter::from_fn(|| (!done.load(Ordering::Relaxed)).then(|| std::thread::spawn(|| vec![0u8; 99]).join()))
                .count()
        });
        let workers = sandboxes.each_ref().map(|(n, sandbox)| {
            scope.spawn(move || {
                let (saving, restoring) =
                    options(sandbox, &format!("image-{n}"), &["sh", "-c", "exit $(($(wc -l < /m/file) / 1000000))"]);
                assert!(dump(&saving).unwrap().differences.is_empty());
                assert_eq!(restore(&restoring).unwrap().exit_status, Some(*n));
            })
        });
        let outcomes = workers.map(|worker| worker.join());
        done.store(true, Ordering::Relaxed);
        assert!(outcomes.iter().all(Result::is_ok));
    });
    assert_eq!(own_state(), before);
}

struct Ramdisk;

impl Plugin for Ramdisk {
    fn name(&self) -> &str {
        "ramdisk"
    }

    fn dump(&self, _: u32, mountpoint: &Path, _: BorrowedFd) -> io::Result<bool> {
        Ok(mountpoint == Path::new("/m"))
    }

    fn restore(&self, _: u32, target: &Path, _: BorrowedFd) -> io::Result<bool> {
        rustix::mount::mount("ramdisk", target, "ramfs", rustix::mount::MountFlags::empty(), None)?;
        Ok(true)
    }
}

fn a_plugin_can_be_written_in_rust() {
    let (mut saving, mut restoring) = options(
        &Sandbox::start("mount -t tmpfs m /m"),
        "image",
        &["grep", "-q", "/m .* ramdisk", "/proc/self/mountinfo"],
    );
    saving.plugins.push(Arc::new(Ramdisk));
    restoring.plugins.push(Arc::new(Ramdisk));
    assert_eq!(dump(&saving).unwrap().archives, 0);
    assert_eq!(restore(&restoring).unwrap().exit_status, Some(0));
}

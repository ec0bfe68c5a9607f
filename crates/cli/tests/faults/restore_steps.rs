//! A fault at every step of a restore.

use crate::dump_steps::TREE;
use crate::state::*;
use crate::support::*;
use crate::sweep::{Found, sweep};

pub const TESTS: &[Test] = crate::tests![
    detached_with_engine_v2,
    detached_with_engine_v1,
    of_a_user_namespace,
    pinned_over_a_volume,
    into_a_namespace_with_a_volume,
    for_a_command_with_new_mountpoints,
];

const RESTORE: &str = "restore -D image --root root --external mnt[usr]:/usr --strict -q";

/// The mounts of a tree, with its files at `/m`.
fn tree_of(pid: u32) -> (Vec<String>, Listing) {
    (Sandbox { pid }.mounts(), listing(format!("/proc/{pid}/root/m")))
}

/// What no restore may change, unless it is asked to.
fn host() -> (String, Listing) {
    (mountinfo(1), listing("root"))
}

fn sweep_detached(sandbox: Sandbox, flags: &str, also_holds: impl Fn(&Sandbox) -> bool) {
    let (whole, untouched) = (Some(tree_of(sandbox.pid)), host());
    sandbox.dump("--strict");
    sandbox.stop();
    sweep(&format!("{RESTORE} -d --pidfile pid {flags}"), |_| {
        assert_eq!(host(), untouched);
        let Ok(pid) = std::fs::read_to_string("pid") else { return Found::Untouched };
        std::fs::remove_file("pid").unwrap();
        let Some(pid) = pid.parse().ok().filter(|pid| !mountinfo(*pid).is_empty()) else {
            return Found::Wrong("the pidfile is stale".into());
        };
        let found = Found::of(Some(tree_of(pid)), &None, &whole);
        let holds = also_holds(&Sandbox { pid });
        kill(pid);
        if holds { found } else { Found::Wrong("it grants more than the original".into()) }
    });
}

fn detached_with_engine_v2() {
    let second_namespace = "unshare -m --propagation slave sh -c 'umount -l /host; exec sleep 3600' <&0 3>&- &
        until [ $(cat /proc/$!/comm) = sleep ]; do :; done";
    sweep_detached(Sandbox::start(&format!("{TREE}; {second_namespace}")), "--engine v2 --jobs 2", |_| true);
}

fn detached_with_engine_v1() {
    sweep_detached(Sandbox::start(TREE), "--engine v1 --jobs 1", |_| true);
}

fn of_a_user_namespace() {
    let sandbox = Sandbox::start_mapped(
        100_000,
        "mount -t tmpfs -o ro mask root/etc",
        "mount -t tmpfs main /m; echo secret > /m/file; chown 7:8 /m/file",
    );
    let is_locked = |tree: &Sandbox| run(&format!("nsenter -a -t {} umount /etc", tree.pid)).status == 32;
    sweep_detached(sandbox, "--jobs 1", is_locked);
}

/// Dumps a tree with a saved volume at `/m/volume`, and without proc. Returns the files of both.
fn dump_with_volume() -> (Listing, Listing) {
    sh("mkdir -p saved/dir; echo new > saved/dir/file; echo new > saved/same; chown 3:4 saved");
    rustix::fs::setxattr("saved", "user.note", b"new", rustix::fs::XattrFlags::empty()).ok();
    let sandbox = Sandbox::start("mount -t tmpfs main /m; mkdir /m/volume; mount --bind /host/saved /m/volume");
    sandbox.dump("--external 'mnt[/m/volume]:volume' --save-volume /m/volume --skip-mnt /proc");
    let files = (listing("saved"), listing(format!("/proc/{}/root/m", sandbox.pid)));
    sandbox.stop();
    files
}

const OLD_VOLUME: &str = "rm -rf volume; cp -a old volume";

fn pinned_over_a_volume() {
    let (saved, files) = dump_with_volume();
    sh(&format!("mkdir -p old/deep/er; echo old > old/same; echo old > old/deep/er/file; {OLD_VOLUME}"));
    let (untouched, old) = (host(), listing("volume"));
    sweep(&format!("{RESTORE} --jobs 1 --pin pins --external mnt[volume]:volume --overwrite-volumes"), |_| {
        let (volume, mut pinned) = (listing("volume"), None);
        if mountinfo(1).contains("/pins/mnt ") {
            let mut visitor = bash("exec nsenter --mount=pins/mnt sleep 3600").spawn().unwrap();
            wait_until("it has entered", || read(format!("/proc/{}/comm", visitor.id())) == "sleep\n");
            pinned = Some(listing(format!("/proc/{}/root/m", visitor.id())));
            visitor.kill().and_then(|()| visitor.wait()).unwrap();
            sh("umount pins/mnt; rm pins/mnt; rmdir pins");
        }
        assert_eq!((host(), listing("pins")), (untouched.clone(), Listing::new()));
        let found = Found::of((volume, pinned), &(old.clone(), None), &(saved.clone(), Some(files.clone())));
        if found != Found::Untouched {
            sh(OLD_VOLUME);
        }
        found
    });
}

fn into_a_namespace_with_a_volume() {
    let ((saved, files), target) = (dump_with_volume(), Sandbox::start(""));
    sh(&format!("mkdir old; {OLD_VOLUME}"));
    let (untouched, mounts, old, pid) = (host(), mountinfo(target.pid), listing("volume"), target.pid);
    sweep(&format!("{RESTORE} --jobs 1 --into {pid} --at /host --external mnt[volume]:volume"), |_| {
        let now = (listing("volume"), listing(format!("/proc/{pid}/root/host/m")));
        let found = Found::of(now, &(old.clone(), Listing::new()), &(saved.clone(), files.clone()));
        if found != Found::Untouched {
            run(&format!("{OLD_VOLUME}; {}", target.inside("umount -l /host")));
        }
        assert_eq!((host(), mountinfo(pid)), (untouched.clone(), mounts.clone()));
        found
    });
}

fn for_a_command_with_new_mountpoints() {
    let sandbox = Sandbox::start("mkdir -p /made/here; mount -t tmpfs main /made/here; echo secret > /made/here/file");
    sandbox.dump("--strict");
    sandbox.stop();
    sh("rm -r root/made");
    let mut untouched = host();
    sweep(&format!("{RESTORE} --jobs 1 --create-mountpoints -- /usr/bin/cat /made/here/file"), |outcome| {
        // The restore is kept before the command starts, so the command may fail on its own.
        let was_kept = std::fs::remove_dir("root/made/here").and_then(|()| std::fs::remove_dir("root/made")).is_ok();
        if was_kept {
            untouched.1.insert("".into(), host().1[std::path::Path::new("")].clone());
        }
        match (host() == untouched, was_kept, &*outcome.out) {
            (true, ..) if !outcome.status.success() => Found::Untouched,
            (true, true, "secret\n") => Found::Whole,
            other => Found::Wrong(format!("{other:?}")),
        }
    });
}

//! A fault at every step of a dump.

use crate::state::*;
use crate::support::*;
use crate::sweep::{Found, sweep};

pub const TESTS: &[Test] =
    crate::tests![into_a_new_directory, over_an_earlier_image, with_a_cgroup, of_a_user_namespace];

/// A tmpfs with several kinds of file, a peer of it, a covered tmpfs and a deleted source.
pub const TREE: &str = "mount -t tmpfs -o size=1m main /m; cd /m; mkdir dir peer covered
    echo secret > dir/file; ln dir/file link; ln -s dir/file symlink; chown 7:8 link; truncate -s 100k hole
    mount -t tmpfs under covered; echo under > covered/file; mount -t tmpfs over covered
    echo gone > gone; touch bound; mount --bind gone bound; rm gone
    mount --make-shared /m; mount --bind dir peer";

const STOPPED_CHILD: &str = "sleep 3600 <&0 3>&- & kill -STOP $!";

fn sweep_dump(sandbox: &Sandbox, flags: &str, cgroup: Option<&Cgroup>) {
    let (pid, is_forced) = (sandbox.pid, flags.contains("--force"));
    let stopped = read(format!("/proc/{pid}/task/{pid}/children")).trim().parse().unwrap();
    let words = format!("dump -t {pid} -D out/new/image --external mnt[/usr]:usr --strict -q {flags}");
    let source = || (mountinfo(pid), mountinfo(1), listing(format!("/proc/{pid}/root/m")));
    sh(&format!("mkdir out; set -f; mountsnap {words}"));
    let (whole, untouched) = (contents("out"), source());
    // The earlier image is in another format, so that the two can be told apart.
    sh(&format!("rm -r out/new; set -f; mountsnap {words} --compress none; mv out/new/image earlier"));
    let reset = || {
        std::fs::remove_dir_all("out/new").unwrap();
        if is_forced {
            sh("mkdir -m 700 out/new; cp -a earlier out/new/image");
        }
    };
    reset();
    let before = contents("out");
    sweep(&words, |_| {
        assert!(!cgroup.is_some_and(Cgroup::is_frozen), "the cgroup is still frozen");
        await_state(pid, 'S');
        await_state(stopped, 'T');
        assert_eq!(source(), untouched);
        let found = Found::of(contents("out"), &before, &whole);
        if found != Found::Untouched {
            reset();
        }
        found
    });
}

fn into_a_new_directory() {
    sweep_dump(&Sandbox::start(&format!("{TREE}; {STOPPED_CHILD}")), "--jobs 2", None);
}

fn over_an_earlier_image() {
    sweep_dump(&Sandbox::start(&format!("mount -t tmpfs main /m; {STOPPED_CHILD}")), "--jobs 1 --force", None);
}

fn with_a_cgroup() {
    let (sandbox, cgroup) = (Sandbox::start(&format!("mount -t tmpfs main /m; {STOPPED_CHILD}")), Cgroup::make());
    cgroup.add_all();
    sweep_dump(&sandbox, &format!("--jobs 1 --freeze-cgroup {}", cgroup.path), Some(&cgroup));
}

fn of_a_user_namespace() {
    let script = format!("mount -t tmpfs main /m; echo secret > /m/file; {STOPPED_CHILD}");
    sweep_dump(&Sandbox::start_mapped(100_000, "mount -t tmpfs -o ro mask root/etc", &script), "--jobs 1", None);
}

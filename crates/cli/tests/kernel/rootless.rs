//! An ordinary user's own sandboxes.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_plain_unshare_round_trips,
    a_bubblewrap_sandbox_round_trips,
    locks_of_a_nested_sandbox_come_back,
    another_users_tree_is_refused,
    the_demo_runs,
];

/// Starts `command`, which ends in `sleep`, as the user, and returns the first process below it in a namespace of its own.
fn start(command: &str) -> Sandbox {
    sh("chown 1234:1234 .");
    let pid = sh(&format!("{AS_USER} {command} & echo $!"));
    let family = || {
        sh(&format!(
            "list() {{ echo $1; for child in $(cat /proc/$1/task/$1/children 2>&-); do list $child; done; }}; list {pid}"
        ))
    };
    wait_until("the sandbox sleeps", || {
        family().lines().any(|pid| run(&format!("grep -qx sleep /proc/{pid}/comm")).status == 0)
    });
    let is_apart = |pid: &&str| sh(&format!("readlink /proc/{pid}/ns/mnt")) != sh("readlink /proc/self/ns/mnt");
    Sandbox { pid: family().lines().find(is_apart).unwrap().parse().unwrap() }
}

fn round_trip(sandbox: &Sandbox, flags: &str) -> Sandbox {
    sh(&format!("rm -rf image; {AS_USER} mountsnap dump -t {} -D image --strict", sandbox.pid));
    let restored =
        Sandbox::detached(&format!("{AS_USER} mountsnap restore -D image -d --strict --external 'mnt[]' {flags}"));
    assert_eq!(restored.mounts(), sandbox.mounts());
    let ids = |tree: &Sandbox| sh(&format!("cat /proc/{0}/uid_map /proc/{0}/gid_map /proc/{0}/setgroups", tree.pid));
    assert_eq!(ids(&restored), ids(sandbox));
    restored
}

fn a_plain_unshare_round_trips() {
    let sandbox =
        start("unshare -Urm sh -c 'mkdir m; mount -t tmpfs m m; echo mine > m/file; chmod 0 m/file m; exec sleep 100'");
    for engine in ["v2", "v1"] {
        let restored = round_trip(&round_trip(&sandbox, "--root /"), &format!("--root / --engine {engine}"));
        let enter = format!("{AS_USER} nsenter -U -m --preserve-credentials -t {}", restored.pid);
        assert_eq!(
            sh(&format!("{enter} sh -c 'cat $HERE/m/file; stat -c %u:%a $HERE/m; umount $HERE/m'")),
            "mine\n0:0"
        );
        assert_eq!(run(&format!("{enter} umount -l /dev")).status, 32);
    }
}

fn a_bubblewrap_sandbox_round_trips() {
    need(&["bwrap"]);
    let programs = "--ro-bind /usr /usr --symlink usr/bin /bin --symlink usr/lib /lib --symlink usr/lib64 /lib64";
    for (layout, flags) in [
        (format!("{programs} --unshare-all --proc /proc"), ""),
        ("--ro-bind / / --unshare-pid --proc /proc".into(), "--root /"),
    ] {
        let sandbox =
            start(&format!("bwrap {layout} --dev /dev --tmpfs /tmp sh -c 'echo mine > /tmp/file; exec sleep 100'"));
        round_trip(&sandbox, flags);
        let seen = sh(&format!(
            "{AS_USER} mountsnap restore -D image --external 'mnt[]' {flags} -- sh -c 'cat /tmp/file /dev/null; id -u; stat -c %u /tmp/file'"
        ));
        assert_eq!(seen, "mine\n1234\n1234");
    }
}

fn locks_of_a_nested_sandbox_come_back() {
    let sandbox = start("unshare -Urm sh -c 'mkdir mask; mount -t tmpfs -o ro mask mask; exec unshare -Urm sleep 100'");
    round_trip(&sandbox, "--root /");
    for attempt in ["umount $HERE/mask", "mount -o remount,bind,rw $HERE/mask"] {
        says(&format!("{AS_USER} mountsnap restore -D image --root / --external 'mnt[]' -- {attempt}"), 32, &[]);
    }
}

fn another_users_tree_is_refused() {
    let sandbox = Sandbox::start("");
    says(&format!("chown 1234 .; {AS_USER} mountsnap dump -t {} -D image", sandbox.pid), 1, &["run as root"]);
}

fn the_demo_runs() {
    sh(&format!("cp '{}/../../examples/demo.sh' .; chown 1234 .", env!("CARGO_MANIFEST_DIR")));
    for user in ["", AS_USER] {
        let said = sh(&format!("MOUNTSNAP=$HERE/bin/mountsnap TMPDIR=$HERE {user} ./demo.sh"));
        assert!(said.ends_with("The restored sandbox is the same as the dumped one."), "{said}");
    }
    wait_until("the demo has left no process", || processes().is_empty());
}

//! Hosts that are not a plain private namespace of the real root.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_copy_of_a_shared_host_keeps_its_ties_and_leaks_nothing,
    a_user_on_a_shared_host_keeps_its_ties,
    root_of_a_user_namespace_is_a_host_too,
    subordinate_ids_are_mapped_by_newuidmap,
];

/// As on a host with systemd, all is shared, and one mount is stacked on another.
fn share_everything() -> String {
    sh("mkdir m stack; mount -t tmpfs lower stack; echo lower > stack/file; mount -t tmpfs upper stack
        mount --make-rshared /; chmod 777 .; cat /proc/self/mountinfo")
}

fn start(launcher: &str) -> Sandbox {
    let inside = "mount -t tmpfs own m; echo own > m/file; echo $$; exec sleep 100 >&-";
    Sandbox::detached(&format!("read -r pid < <({launcher} sh -c '{inside}'); echo $pid"))
}

fn a_copy_of_a_shared_host_keeps_its_ties_and_leaks_nothing() {
    let before = share_everything();
    for propagation in ["private", "slave"] {
        let sandbox = start(&format!("unshare -m --propagation {propagation}"));
        sh(&format!("mountsnap dump -t {} -D image --force --strict", sandbox.pid));
        let restored =
            Sandbox::detached("mountsnap restore -D image -d --strict --root / --external 'mnt[]' --allow host-views");
        assert_eq!(restored.mounts(), sandbox.mounts());
        assert_eq!(restored.sh("cd $HERE; umount stack; cat m/file stack/file"), "own\nlower");
        assert_eq!(sh("cat /proc/self/mountinfo"), before);
        sh("mount -t tmpfs late bin");
        assert_eq!(run(&restored.inside("mountpoint $HERE/bin")).status == 0, propagation == "slave");
        sh("umount bin");
    }
    for engine in ["--engine v2", "--engine v1"] {
        Sandbox::start_with("unshare -m --propagation slave", "", "mount -t tmpfs m /m; mount --make-shared /")
            .round_trip("", engine)
            .stop();
        assert_eq!(sh("cat /proc/self/mountinfo"), before);
    }
}

fn a_user_on_a_shared_host_keeps_its_ties() {
    let before = share_everything();
    for (propagation, engine) in [("private", "v2"), ("unchanged", "v2"), ("private", "v1"), ("unchanged", "v1")] {
        let sandbox = start(&format!("{AS_USER} unshare -Urm --propagation {propagation}"));
        sh(&format!("{AS_USER} mountsnap dump -t {} -D image --force --strict", sandbox.pid));
        let restore = format!("{AS_USER} mountsnap restore -D image -d --strict --root / --engine {engine}");
        assert_eq!(Sandbox::detached(&restore).mounts(), sandbox.mounts());
        assert_eq!(sh("cat /proc/self/mountinfo"), before);
    }
}

fn root_of_a_user_namespace_is_a_host_too() {
    make_root("root");
    std::fs::write(
        "inner.sh",
        "mkdir volume; mount -t tmpfs volume volume; mkdir volume/sub; mount -t tmpfs -o nosuid sub volume/sub
        read -r pid < <(unshare -m sh -c 'mount --bind root root; mount --bind volume root/etc; mount --rbind /usr root/usr; cd root
            mount -t tmpfs own m; echo own > m/file; pivot_root . old; mount --rbind old/proc proc; umount -l old
            echo $$; exec sleep 100 >&-')
        mountsnap dump -t $pid -D image --strict --skip-mnt /proc
        mountsnap restore -D image --strict --root root --external 'mnt[]' -- sh -c 'cat /m/file; stat -c %d /etc /etc/sub | uniq | wc -l'",
    )
    .unwrap();
    assert_eq!(sh(&format!("chown 1234 .; {AS_USER} unshare -Urm bash -eu inner.sh")), "own\n1");
}

fn subordinate_ids_are_mapped_by_newuidmap() {
    need(&["newuidmap"]);
    sh("cp -a /etc etc; echo user:x:1234:1234::/:/bin/sh >> etc/passwd; echo user:400000:65536 | tee etc/subuid > etc/subgid
        mount --bind etc /etc; mkdir m; chmod 777 .");
    let sandbox = start(&format!("{AS_USER} unshare -Urm --map-auto"));
    sh(&format!(
        "chown 400004:400005 /proc/{0}/cwd/m/file; {AS_USER} mountsnap dump -t {0} -D image --strict",
        sandbox.pid
    ));
    let restored = Sandbox::detached(&format!("{AS_USER} mountsnap restore -D image -d --strict --root /"));
    assert_eq!(sh(&format!("stat -c %u:%g /proc/{}/root/$HERE/m/file", restored.pid)), "400004:400005");
}

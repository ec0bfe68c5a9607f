//! Supplied sources that differ from the dumped ones.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_source_that_is_now_private,
    externals_that_now_come_from_two_file_systems,
    peers_from_two_directories_of_one_file_system_stay_peers,
    a_mask_that_this_kernel_lacks,
    mountpoints_are_made_only_on_request,
    a_file_for_a_directory_is_named,
    a_context_is_replaced_whole,
];

const DECLARED: &str = "--external 'mnt[/m]:a' --external 'mnt[/etc]:b'";

fn start_with_volume(script: &str) -> Sandbox {
    sh(
        "mkdir -p volume other; mount -t tmpfs volume volume; mount --make-shared volume; mkdir -p volume/{a,b}/inner; mount -t tmpfs other other",
    );
    Sandbox::start(script)
}

/// Restores with exactly one warning, which is an error under `--strict`.
#[track_caller]
fn warns(flags: &str, code: &str) -> Sandbox {
    says(&format!("mountsnap restore -D image {RESTORE} -d --strict --report strict.json {flags}"), 1, &["--strict"]);
    let restored = ["v1", "v2"].map(|engine| {
        let restored = Sandbox::restore(&format!("--engine {engine} {flags}"));
        assert_eq!(
            (differences("restore.json"), differences("strict.json")),
            (vec![code.to_string()], vec![code.to_string()])
        );
        restored
    });
    assert_eq!(restored[0].mounts(), restored[1].mounts());
    Sandbox { pid: restored[1].pid }
}

fn a_source_that_is_now_private() {
    for (tie, left) in [("mount --make-slave /m", "private"), ("", "shared")] {
        start_with_volume(&format!("mount --bind /host/volume/a /m; {tie}")).dump("--external 'mnt[/m]:a'");
        assert_eq!(warns("--external 'mnt[a]:other'", "propagation-differs").sh("findmnt -no PROPAGATION /m"), left);
    }
}

const PEERS: &str = "mount --make-private /host/volume; mount --make-shared /host/volume; mount --bind /host/volume/a /m; mount --bind /host/volume/b /etc";

fn externals_that_now_come_from_two_file_systems() {
    start_with_volume(PEERS).dump(DECLARED);
    warns("--external 'mnt[a]:volume/a' --external 'mnt[b]:other'", "sources-split");
}

fn peers_from_two_directories_of_one_file_system_stay_peers() {
    let supplied = "--external 'mnt[a]:volume/a' --external 'mnt[b]:volume/b'";
    start_with_volume(PEERS).round_trip(DECLARED, supplied).round_trip(DECLARED, &format!("{supplied} --engine v1"));
}

/// The directory of a process stands for what only the other kernel had.
fn a_mask_that_this_kernel_lacks() {
    Sandbox::start("sleep 3600 <&- & mount -t tmpfs -o ro mask /proc/$!/attr; mount --bind /usr/bin/env /proc/uptime")
        .dump("");
    warns("", "mask-left-out").sh("cmp /proc/uptime /usr/bin/env");
}

fn mountpoints_are_made_only_on_request() {
    start_with_volume("mount --bind /host/volume/a /m; mount --make-private /m; touch /m/inner/file; mount --bind /usr/bin/env /m/inner/file").dump("--external 'mnt[/m]:a'");
    sh("rmdir root/proc");
    says(
        &format!("mountsnap restore -D image {RESTORE} -d --external 'mnt[a]:other'"),
        1,
        &["root/proc", "other/inner/file", "--create-mountpoints"],
    );
    Sandbox::restore("--external 'mnt[a]:other' --create-mountpoints").sh("cmp /m/inner/file /usr/bin/env");
    assert_eq!(sh("stat -c %F root/proc other/inner/file"), "directory\nregular empty file");
}

fn a_file_for_a_directory_is_named() {
    start_with_volume(
        "mount --bind /host/volume/a /m; mount -t tmpfs dev /dev; mkdir /dev/shm; mount --bind /host/volume/b /dev/shm",
    )
    .dump("--external 'mnt[/m]:a' --external 'mnt[/dev/shm]:b'");
    for (flags, named) in [
        ("mnt[a]:file --external mnt[b]:volume/b", "\"/m\""),
        ("mnt[a]:volume/a --external mnt[b]:file", "\"/dev/shm\""),
    ] {
        says(
            &format!("touch file; set -f; mountsnap restore -D image {RESTORE} -d --external {flags}"),
            1,
            &[named, "a file, where a directory is needed"],
        );
    }
    says("mountsnap restore -D image -d --root file", 1, &["is a file, where a directory is needed"]);
}

/// Only a kernel with an SELinux policy could mount it, so this looks at the plan.
fn a_context_is_replaced_whole() {
    sh(&format!(
        "cp -r '{}/tests/fixtures/criu/deleted-bind' image; mkdir -p root/{{data,dev,gone-dir,proc}}; touch root/{{gone,kept}}-file",
        env!("CARGO_MANIFEST_DIR")
    ));
    let (old, new) = (b"size=64k,mode=755", br#"context="u:c1,c2""#);
    let mut records = std::fs::read("image/mountpoints-10.img").unwrap();
    let at = records.windows(old.len()).position(|window| window == old).unwrap();
    records[at..at + old.len()].copy_from_slice(new);
    std::fs::write("image/mountpoints-10.img", records).unwrap();
    let plan =
        sh("mountsnap restore -D image --root root --allow host-views --dry-run --lsm-mount-context u:r:t:s0:c3,c4");
    assert!(plan.contains(r#"options "context="u:r:t:s0:c3,c4"""#) && !plan.contains("c2"), "{plan}");
}

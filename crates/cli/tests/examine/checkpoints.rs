//! The archives of container engines, and tars of an image.

use crate::support::*;
use crate::{AS_NOBODY, copy_criu_set, supply};

pub const TESTS: &[Test] = crate::tests![
    every_form_of_a_checkpoint_is_read,
    restore_refills_podmans_shared_memory,
    a_tar_of_an_image_is_an_image,
    only_what_matters_is_spooled,
    a_broken_archive_is_refused,
];

const SPEC: &str = r#"{"ociVersion": "1.0.2", "mounts": [{"destination": "/proc", "type": "proc", "source": "proc"},
    {"destination": "/cache", "type": "bind", "source": "/var/lib/kubelet/pods/1/cache"}]}"#;

/// Lays out `unpacked` as Podman does.
fn make_checkpoint() {
    sh("mkdir unpacked shm; echo counter > shm/state; chown 70:70 shm/state; chmod 1777 shm");
    copy_criu_set("runc-pod", "unpacked/checkpoint");
    std::fs::write("unpacked/spec.dump", SPEC).unwrap();
    sh("tar -C shm -cf unpacked/devshm-checkpoint.tar .; cd unpacked; echo {} > config.dump
        head -c 3000001 /dev/urandom | tee rootfs-diff.tar > checkpoint/pages-1.img");
}

fn every_form_of_a_checkpoint_is_read() {
    need(&["zstd"]);
    make_checkpoint();
    sh("cd unpacked; tar -cf ../plain.tar.gz *; tar -czf ../gzip.tar .; tar --format=pax -c * | zstd -q > ../zstd.tar
        cd ..; tar -cf nested.tar unpacked; chmod 777 .");
    for source in ["unpacked", "plain.tar.gz", "gzip.tar", "zstd.tar", "nested.tar"] {
        let run = |command: &str, rest: &str| sh(&format!("{AS_NOBODY} mountsnap {command} {source} {rest}"));
        let rows = run("show", "-rn -o TARGET,FATE,HOST-PATH");
        assert!(rows.contains("/dev/shm volume \n/cache external /var/lib/kubelet/pods/1/cache\n"), "{source}: {rows}");
        assert_eq!(run("ls", "/dev/shm"), "state");
        assert_eq!(run("cat", "/dev/shm/state"), "counter");
        assert_eq!(run("extract", &format!("/dev out-{source}; cat out-{source}/shm/state")), "counter");
        assert!(run("verify", "").ends_with("in 5 archives."));
        run("diff", "unpacked");
    }
    sh("echo changed > shm/state; tar -C shm -cf unpacked/devshm-checkpoint.tar .; echo broken > unpacked/spec.dump");
    assert!(run("mountsnap diff zstd.tar unpacked").out.starts_with("~ file /dev/shm/state: bytes"));
    sh("mountsnap show unpacked");
}

fn restore_refills_podmans_shared_memory() {
    make_checkpoint();
    sh("tar -C unpacked -czf checkpoint.tar .");
    let flags = supply("unpacked/checkpoint");
    let without_cache = flags.replace("--external 'mnt[/cache]:external/cache'", "--external 'mnt[]'");
    says(&format!("mountsnap restore -D checkpoint.tar -d {without_cache}"), 1, &["mnt[/cache]"]);
    let pid = Sandbox::detached(&format!("mountsnap restore -D checkpoint.tar -d {flags}")).pid;
    assert_eq!(sh(&format!("cat /proc/{pid}/root/dev/shm/state; stat -c %u external/dev/shm/state")), "counter\n70");
    let said = run(&format!("mountsnap diff checkpoint.tar pid:{pid}"));
    assert!(!said.out.contains("file") && !said.err.contains("holds them: \"/dev/shm"), "{said:?}");
    says(&format!("mountsnap restore -D checkpoint.tar -d {flags}"), 1, &["--overwrite-volumes"]);
}

fn a_tar_of_an_image_is_an_image() {
    Sandbox::start("mount -t tmpfs m /m; seq 500000 > /m/file; printf %099999d 0 | tr 0 '\\0' > /m/zeros")
        .dump("--compress none");
    sh("tar -cf named.tar image; tar -C image -cf top.tar .; tar -czf gzip.tar image
        cp -r --sparse=always image holes; tar -Scf sparse.tar holes");
    for archive in ["named.tar", "top.tar", "gzip.tar", "sparse.tar"] {
        sh(&format!("mountsnap verify {archive}; mountsnap diff image {archive}"));
        assert_eq!(sh(&format!("mountsnap restore -D {archive} {RESTORE} -- tail -1 /m/file")), "500000");
    }
    says("tar -cf two.tar image holes; mountsnap show two.tar", 1, &["several images"]);
}

fn only_what_matters_is_spooled() {
    make_checkpoint();
    sh("tar -C unpacked -cf plain.tar .; gzip -k plain.tar; mkdir tmp; mount -t tmpfs -o size=128k tmp tmp");
    sh("TMPDIR=nowhere mountsnap verify plain.tar; TMPDIR=tmp mountsnap verify plain.tar.gz");
    assert_eq!(sh("ls -A tmp"), "");
    says("TMPDIR=nowhere mountsnap show plain.tar.gz", 1, &["TMPDIR"]);
    says("mountsnap show plain.tar.gz --limit unpacked-bytes=1M", 1, &["--limit"]);
}

fn a_broken_archive_is_refused() {
    make_checkpoint();
    sh("tar -C unpacked -cf plain.tar checkpoint rootfs-diff.tar; gzip -k plain.tar");
    for archive in ["plain.tar", "plain.tar.gz"] {
        says(&format!("head -c -20000 {archive} > cut; mountsnap verify cut"), 1, &["\"cut\"", "cut short"]);
    }
    says("tar -cf other.tar shm; mountsnap show other.tar", 1, &["is no image"]);
    sh("ln -sf /etc/passwd unpacked/devshm-checkpoint.tar; tar -C unpacked -cf link.tar .");
    for source in ["unpacked", "link.tar"] {
        says(&format!("mountsnap ls {source} /dev/shm"), 1, &["devshm-checkpoint.tar", "not a regular file"]);
    }
}

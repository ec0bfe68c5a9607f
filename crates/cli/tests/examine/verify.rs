//! `verify`.

use crate::support::*;
use crate::{AS_NOBODY, CRIU_SETS, copy_criu_set};

pub const TESTS: &[Test] = crate::tests![
    damage_to_any_file_is_named,
    all_damaged_files_are_named_at_once,
    an_unfinished_image_is_incomplete,
    criu_images_are_checked_as_far_as_they_can_be,
    an_archive_that_cannot_be_unpacked_is_damaged,
];

/// Returns the names of the files of an image that has every kind.
fn dump_everything() -> Vec<String> {
    sh("mkdir volume; mount -t tmpfs -o uid=100000 volume volume");
    let layout = "mount -t tmpfs m /m; seq 9999 > /m/gone; touch /m/bound; mount --bind /m/gone /m/bound; rm /m/gone
        mount --bind /host/volume /etc";
    Sandbox::start_mapped(100_000, "", layout).dump("--save-volume /etc");
    let names: Vec<_> = sh("chmod -R a+rX image; ls image").lines().map(String::from).collect();
    assert_eq!(names.len(), 6, "{names:?}");
    names
}

fn flip_a_bit(path: &str) {
    let mut content = std::fs::read(path).unwrap();
    let middle = content.len() / 2;
    content[middle] ^= 1;
    std::fs::write(path, content).unwrap();
}

fn damage_to_any_file_is_named() {
    let names = dump_everything();
    assert!(sh(&format!("{AS_NOBODY} mountsnap verify image")).ends_with("and 4 files in 3 archives."));
    assert_eq!(json(&sh("mountsnap verify image --json"))["whole"], true);
    let damages: [fn(&str); 3] =
        [flip_a_bit, |path| drop(sh(&format!("truncate -s -1 {path}"))), |path| std::fs::remove_file(path).unwrap()];
    for (name, damage) in names.iter().flat_map(|name| damages.map(|damage| (name, damage))) {
        sh("rm -rf copy; cp -a image copy");
        damage(&format!("copy/{name}"));
        let said = says(&format!("{AS_NOBODY} mountsnap verify copy"), 1, &[name]);
        assert_eq!(said.matches("mountsnap: ").count(), 1, "{said}");
    }
}

fn all_damaged_files_are_named_at_once() {
    let mut names = dump_everything();
    names.retain(|name| name != "mountsnap.json");
    names.iter().for_each(|name| flip_a_bit(&format!("image/{name}")));
    let ran = run("mountsnap verify image --json");
    let problems = json(&ran.out)["problems"].as_array().unwrap().clone();
    assert_eq!((ran.status, problems.len()), (1, names.len()), "{ran:?}");
    assert!(names.iter().all(|name| ran.out.contains(name)), "{ran:?}");
}

fn an_unfinished_image_is_incomplete() {
    dump_everything();
    says("mv image/mountsnap.json image/mountsnap-unfinished.json; mountsnap verify image", 1, &["incomplete"]);
    says("mkdir empty; mountsnap verify empty", 1, &["incomplete"]);
    says("mountsnap verify pid:1", 2, &["dump --dry-run"]);
}

fn criu_images_are_checked_as_far_as_they_can_be() {
    for set in CRIU_SETS {
        copy_criu_set(set, set);
        says(&format!("{AS_NOBODY} mountsnap verify {set}"), 0, &["mount records carry no checksum"]);
        let files = json(&sh(&format!("mountsnap verify {set} --json")))["files"].to_string();
        assert_eq!(files, sh(&format!("wc -l < {set}/files.txt")), "{set}");
    }
    flip_a_bit("overmount/tmpfs-dev-53.tar.gz.img");
    says("rm overmount/tmpfs-dev-54*; mountsnap verify overmount", 1, &["tmpfs-dev-53", "tmpfs-dev-54"]);
    says("truncate -s -3 overmount/mountpoints*; mountsnap verify overmount", 1, &["tmpfs-dev-53", "mountpoints-10"]);
}

fn an_archive_that_cannot_be_unpacked_is_damaged() {
    copy_criu_set("overmount", "image");
    sh("mkdir in; cd in; touch file other; ln -s /etc link");
    for (members, words) in [
        ("--hard-dereference file file", "name that is taken"),
        ("link other --transform s,other,link/passwd,", "not a directory"),
        ("file -P --transform s,^,../,", "\"..\""),
    ] {
        sh(&format!("tar -C in -czf image/tmpfs-dev-53.tar.gz.img {members}"));
        says("mountsnap verify image", 1, &["tmpfs-dev-53", words]);
        says("mountsnap extract image /view out", 1, &["tmpfs-dev-53", words]);
    }
    sh("tar -C in -czf image/tmpfs-dev-53.tar.gz.img file --transform s,^,$(printf 'deep/%.0s' {1..1000}),");
    says("mountsnap verify image && mountsnap ls -R image / --limit metadata-bytes=1M", 1, &["metadata-bytes"]);
}

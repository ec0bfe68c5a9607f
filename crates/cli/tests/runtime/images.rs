//! Stock CRIU with GNU tar restores a running container from mountsnap's mount records and archives.

use crate::container::{Container, count, counts_on};
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    criu_restores_a_pod_from_our_files,
    criu_restores_a_user_namespace_from_our_files,
    criu_restores_a_cgroup_namespace_from_our_files,
    our_records_are_crius_for_a_terminal,
];

/// Dumps it with both tools, into `ours` and `image`.
fn dump_with_both(container: &Container, process: &Sandbox, flags: &str) {
    sh(&format!("mountsnap dump -t {} -D ours --bundle bundle", process.pid));
    sh(&container.checkpoint(flags));
}

/// The sorted records of a mountpoints image. Each has its fields in order, so equal records have equal bytes.
fn records(directory: &str) -> Vec<String> {
    let file = std::fs::read(sh(&format!("ls {directory}/mountpoints-*.img"))).unwrap();
    let (mut rest, mut records) = (&file[8..], Vec::new());
    while let Some((length, tail)) = rest.split_first_chunk() {
        let record;
        (record, rest) = tail.split_at(u32::from_le_bytes(*length) as usize);
        records.push(record.escape_ascii().to_string());
    }
    records.sort();
    records
}

#[track_caller]
fn assert_same_records() {
    let (ours, crius) = (records("ours"), records("image"));
    let only = |one: &[String], other: &[String]| -> String {
        one.iter().filter(|record| !other.contains(record)).map(|record| format!("{record}\n")).collect()
    };
    assert!(ours == crius, "only ours:\n{}only CRIU's:\n{}", only(&ours, &crius), only(&crius, &ours));
}

fn round_trip(mut pod: Container) {
    pod.count();
    let process = pod.start();
    counts_on(0);
    let describe = "cd /tmp; stat -c '%n %y %u %a %h' f d/g; cat f";
    let before = process.sh(&format!("cd /tmp; mkdir d; echo text > f; ln f d/g; chown 5 f; {describe}"));
    dump_with_both(&pod, &process, "");
    assert_same_records();

    // What CRIU makes of its own files is the standard.
    sh("cp -a shm/counter counter");
    sh(&pod.restore());
    let mounts = pod.process().mounts();
    pod.delete();
    sh("cp -a counter shm/counter");

    let stopped_at = count();
    assert_eq!(sh("cd ours; ls tmpfs-*"), sh("cd image; ls tmpfs-*"));
    sh("cp ours/mountpoints-*.img image/mountpoints-*.img; install -m 644 ours/tmpfs-* image");
    sh(&pod.restore());
    counts_on(stopped_at);
    assert_eq!(pod.process().mounts(), mounts);
    // CRIU's own archives have whole seconds.
    assert_eq!(pod.process().sh(describe), before);
}

fn criu_restores_a_pod_from_our_files() {
    round_trip(Container::pod());
}

fn criu_restores_a_user_namespace_from_our_files() {
    let mut pod = Container::pod();
    pod.map_ids(100_000);
    round_trip(pod);
    sh("cmp ours/userns-*.img image/userns-*.img");
}

fn criu_restores_a_cgroup_namespace_from_our_files() {
    let mut pod = Container::pod();
    pod.add_namespace("cgroup");
    round_trip(pod);
}

fn our_records_are_crius_for_a_terminal() {
    let mut container = Container::new();
    let (process, _console) = container.start_with_terminal();
    dump_with_both(&container, &process, "");
    assert_same_records();
}

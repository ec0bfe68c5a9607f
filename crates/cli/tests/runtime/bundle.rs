//! `--bundle`, on containers that runc made.

use serde_json::json;

use crate::container::{Container, empty_volumes};
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_default_container_needs_no_flags,
    a_cgroup_namespace_needs_no_flags,
    cgroup_version_2_needs_no_flags,
    cgroups_that_are_gone_become_the_callers,
    a_terminal_is_left_out,
    a_pod_moves_with_its_volume,
    restores_what_runc_and_criu_dumped,
    the_id_maps_are_the_bundles,
    flags_win,
    a_recursive_bind_brings_its_submounts,
    a_bind_of_the_hosts_sys_needs_no_flags,
    what_covers_a_bind_is_saved,
    what_the_bundle_protects_stays_protected,
    what_the_bundle_protects_and_the_image_does_not_is_named,
    a_node_agent_works_from_its_own_container,
    a_bad_bundle_is_explained,
    a_pid_that_cannot_be_printed_leaves_no_process,
];

fn dump(process: &Sandbox, flags: &str) {
    says(&format!("mountsnap dump -t {} -D image --bundle bundle --strict {flags}", process.pid), 0, &[]);
}

fn restore(flags: &str) -> Sandbox {
    Sandbox::detached(&format!("mountsnap restore -D image --bundle bundle -d --report restore.json {flags}"))
}

/// Its mounts without the masked files, which come back from the host's `/dev/null`, as they do under runc.
fn mounts(process: &Sandbox) -> Vec<String> {
    let (masks, others): (Vec<_>, Vec<_>) = process.mounts().into_iter().partition(|line| line.contains(") /null "));
    assert!(!masks.is_empty());
    others.into_iter().chain(masks.iter().map(|line| line.split(':').next().unwrap().into())).collect()
}

fn copies_exactly(container: &Container) {
    let process = container.start();
    process.sh("echo text > /dev/shm/file");
    dump(&process, "");
    let copy = restore("--strict");
    assert_eq!(mounts(&copy), mounts(&process));
    assert_eq!(copy.sh("cat /dev/shm/file /proc/keys; ls -A /sys/firmware"), "text");
}

fn a_default_container_needs_no_flags() {
    copies_exactly(&Container::new());
}

fn a_cgroup_namespace_needs_no_flags() {
    let mut container = Container::new();
    container.add_namespace("cgroup");
    let process = container.start();
    dump(&process, "");
    assert_eq!(restore("--strict").sh("ls /sys/fs/cgroup | grep -c ."), process.sh("ls /sys/fs/cgroup | grep -c ."));
}

fn cgroup_version_2_needs_no_flags() {
    let unified = sh("findmnt -nfo TARGET -t cgroup2 || true");
    if unified.is_empty() {
        skip("needs a cgroup2 mount");
    }
    sh(&format!("mount --bind {unified} /sys/fs/cgroup"));
    let container = Container::new();
    let process = container.start();
    dump(&process, "");
    container.delete();
    assert_eq!(restore("--strict").sh("findmnt -no FSTYPE,FSROOT /sys/fs/cgroup | xargs"), "cgroup2 /");
}

fn cgroups_that_are_gone_become_the_callers() {
    let container = Container::new();
    let process = container.start();
    let cgroups = "findmnt -nl -t cgroup,cgroup2 -o TARGET,OPTIONS | sort";
    let before = process.sh(cgroups);
    dump(&process, "");
    sh(&format!("mountsnap dump -t {} -D undeclared", process.pid));
    container.delete();
    assert_eq!(restore("--strict").sh(cgroups), before);
    sh("rm -r image; mv undeclared image");
    assert_eq!(restore("--strict").sh(cgroups), before);
}

fn a_terminal_is_left_out() {
    let mut container = Container::new();
    let (process, _console) = container.start_with_terminal();
    dump(&process, "");
    let mut expected = mounts(&process);
    expected.retain(|line| !line.contains("> /dev/console:"));
    let copy = restore("");
    assert_eq!(differences("restore.json"), ["terminal-left-out"]);
    let places =
        |mounts: Vec<String>| mounts.iter().map(|line| line.split(':').next().unwrap().into()).collect::<Vec<String>>();
    assert_eq!(places(mounts(&copy)), places(expected));
}

fn a_pod_moves_with_its_volume() {
    let pod = Container::pod();
    let process = pod.start();
    process.sh("echo shared > /dev/shm/file; echo scratch > /tmp/file");
    dump(&process, "--save-volume /dev/shm");
    pod.delete();
    empty_volumes("shm");
    sh("mkdir node; mv bundle node; cd node; ln -s ../shm ../secret .");
    let files = "cat /dev/shm/file /tmp/file /var/run/secrets/token /etc/hosts";
    let script = format!("cd node; mountsnap restore -D ../image --bundle bundle --strict -- {files}");
    assert_eq!(sh(&script), "shared\nscratch\ntoken\n::1 web");
    says(&script, 125, &["not empty", "--overwrite-volumes"]);
}

fn restores_what_runc_and_criu_dumped() {
    let pod = Container::pod();
    let process = pod.start();
    process.sh("echo scratch > /tmp/file");
    let before = mounts(&process);
    sh(&pod.checkpoint("--leave-running"));
    let copy = restore("--strict");
    assert_eq!(mounts(&copy), before);
    assert_eq!(copy.sh("cat /tmp/file /run/secrets/token"), "scratch\ntoken");
}

fn the_id_maps_are_the_bundles() {
    let mut pod = Container::pod();
    pod.map_ids(100_000);
    let process = pod.start();
    process.sh("install -o 5 /dev/null /tmp/file");
    dump(&process, "");
    assert_eq!(restore("--strict").mounts(), process.mounts());
    let owner = |copy: Sandbox| sh(&format!("stat -c %u /proc/{}/root/tmp/file", copy.pid));
    pod.map_ids(200_000);
    pod.write_config();
    assert_eq!(owner(restore("--strict")), "200005");
    assert_eq!(owner(restore("--map-users 0:300000:65536")), "300005");
}

fn flags_win() {
    let pod = Container::pod();
    dump(&pod.start(), "--external 'mnt[/cache]:mine'");
    says("mountsnap restore -D image --bundle bundle --dry-run", 1, &["--external 'mnt[mine]:PATH'"]);
    sh("cp -a bundle/rootfs other; echo root > other/mark; echo other > hosts");
    let copy = restore("--root other --external 'mnt[mine]:cache' --external 'mnt[/etc/hosts]:hosts'");
    assert_eq!(copy.sh("cat /mark /etc/hosts"), "root\nother");
}

fn a_recursive_bind_brings_its_submounts() {
    let pod = Container::pod();
    sh("mkdir cache/inner; mount -t tmpfs inner cache/inner; echo inner > cache/inner/file");
    dump(&pod.start(), "");
    assert_eq!(restore("--strict").sh("cat /cache/inner/file"), "inner");
    sh("umount cache/inner; rmdir cache/inner; ln -s /proc cache/inner");
    says("mountsnap restore -D image --bundle bundle --dry-run", 1, &["--external 'mnt[/cache/inner]:PATH'"]);
}

/// As in `runc spec --rootless`, where the container's cgroups cover the host's that came along.
fn a_bind_of_the_hosts_sys_needs_no_flags() {
    let mut container = Container::new();
    container.map_ids(100_000);
    container.push(
        json!({"destination": "/sys", "source": "/sys", "options": ["rbind", "nosuid", "noexec", "nodev", "ro"]}),
    );
    container.push(
        json!({"destination": "/sys/fs/cgroup", "type": "cgroup", "options": ["nosuid", "noexec", "nodev", "ro"]}),
    );
    let process = container.start();
    dump(&process, "");
    assert_eq!(restore("--strict").mounts(), process.mounts());
}

fn what_covers_a_bind_is_saved() {
    let pod = Container::pod();
    let process = pod.start();
    process.sh("echo below > /cache/file; mount -t tmpfs cover /cache; echo above > /cache/file");
    dump(&process, "");
    assert_eq!(restore("--strict").sh("cat /cache/file; umount /cache; cat /cache/file"), "above\nbelow");
}

/// The image has less protection than the bundle, as when the dumping kernel lacked the masked files.
fn what_the_bundle_protects_stays_protected() {
    let mut pod = Container::pod();
    pod.config["root"]["readonly"] = false.into();
    let process = pod.start();
    process.sh("mkdir /cache/d /tmp/d; mount --bind /cache/d /tmp/d; echo old > /cache/file");
    dump(&process, "--save-volume /cache");
    sh("echo new > cache/file");
    pod.config["root"]["readonly"] = true.into();
    pod.bind("../cache", "/cache", "ro");
    pod.config["linux"]["maskedPaths"] = json!(["/proc/version", "/proc/tty", "/proc/no-such-file"]);
    pod.config["linux"]["readonlyPaths"] = json!(["/proc/driver", "/proc/sys/kernel"]);
    pod.write_config();
    let copy = restore("--overwrite-volumes");
    assert_eq!(copy.sh("cat /cache/file /proc/version; ls -A /proc/tty"), "new");
    for directory in ["/", "/cache", "/tmp/d", "/proc/driver", "/proc/tty"] {
        assert_eq!(copy.sh(&format!("findmnt -no VFS-OPTIONS {directory} | cut -d, -f1")), "ro", "{directory}");
    }
    let count = |code: &str| differences("restore.json").iter().filter(|found| *found == code).count();
    assert_eq!((count("flags-differ"), count("extra-mounts")), (3, 3));
}

/// The agent shares the host's pid namespace, and sees neither the bundle nor the volumes.
fn a_node_agent_works_from_its_own_container() {
    let pod = Container::pod();
    let process = pod.start();
    process.sh("echo shared > /dev/shm/file");
    make_root("agent");
    sh("cp bin/mountsnap agent");
    let in_agent = |arguments: &str| {
        format!(
            "unshare -m bash -euc 'mount --bind agent agent; mount --rbind /usr agent/usr; mount -t proc proc agent/proc
            cd agent; pivot_root . old; cd /; umount -l old; exec /mountsnap \"$@\"' - {arguments}"
        )
    };
    let dump = format!("dump -t {} -D /image --bundle $HERE/bundle --save-volume /dev/shm --strict", process.pid);
    says(&in_agent(&dump), 1, &["config.json"]);
    sh(&in_agent(&format!("{dump} --host-ns 1")));
    let before = mounts(&process);
    empty_volumes("shm");
    let copy =
        Sandbox::detached(&in_agent("restore -D /image --bundle $HERE/bundle --host-ns /proc/1/ns/mnt --strict -d"));
    assert_eq!(mounts(&copy), before);
    assert_eq!(sh("cat shm/file"), "shared");

    // Without a bundle, the externals are found among the host's mounts.
    sh(&in_agent(&format!("dump -t {} -D /found --host-ns 1", copy.pid)));
    let restore = "restore -D /found --host-ns 1 --root $HERE/bundle/rootfs --external 'mnt[]' -- cat /dev/shm/file";
    assert_eq!(sh(&in_agent(restore)), "shared");
}

fn a_bad_bundle_is_explained() {
    let process = Sandbox::start("");
    let dump = format!("mountsnap dump -t {} -D bad --bundle .", process.pid);
    says(&dump, 1, &["./config.json", "No such file"]);
    process.dump("");
    for (config, why) in [("{", "EOF"), ("{}", "missing field `root`"), (r#"{"root": {"path": 7}}"#, "invalid type")] {
        std::fs::write("config.json", config).unwrap();
        says(&dump, 1, &["./config.json", why]);
        says("mountsnap restore -D image --bundle . -d", 1, &["./config.json", why]);
    }
    sh("test ! -e bad");
}

fn a_pid_that_cannot_be_printed_leaves_no_process() {
    let process = Sandbox::start("");
    process.dump("");
    process.stop();
    says(&format!("mountsnap restore -D image {RESTORE} -d > /dev/full"), 1, &["No space left"]);
    wait_until("the idle process has ended", || processes().is_empty());
}

fn what_the_bundle_protects_and_the_image_does_not_is_named() {
    let mut pod = Container::pod();
    dump(&pod.start(), "");
    pod.remove("/tmp");
    pod.push(json!({"destination": "/tmp", "type": "tmpfs", "options": ["ro"]}));
    pod.config["linux"]["readonlyPaths"] = json!(["/dev/shm", "/nowhere"]);
    pod.config["linux"]["maskedPaths"] = json!(["/etc/hosts"]);
    pod.write_config();
    assert_eq!(restore("").sh("for at in /tmp /dev/shm /cache; do test -w $at && echo $at; done"), "/cache");
    assert_eq!(differences("restore.json"), ["flags-differ", "flags-differ", "mask-left-out"]);
}

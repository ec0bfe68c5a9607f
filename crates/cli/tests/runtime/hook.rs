//! The hook, fired by the real CRIU.

use crate::container::{Container, QUIET, count, counts_on, empty_volumes};
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_counter_in_shared_memory_counts_on,
    it_counts_on_in_a_user_namespace,
    a_volume_that_is_not_empty_is_refused,
    saving_changes_nothing_else,
    volumes_can_be_chosen,
    a_damaged_volume_leaves_all_as_it_was,
    volumes_belong_to_one_dump,
    a_failed_save_leaves_no_file,
    mounts_on_a_volume_do_not_make_it_occupied,
    a_read_only_source_is_never_written,
    without_runc_the_operator_names_the_source,
    mountsnap_reads_the_hooks_volumes,
    other_actions_need_nothing,
];

fn running_pod(mut pod: Container) -> Container {
    pod.count();
    pod.use_script("bin/mountsnap-hook");
    pod.start();
    counts_on(0);
    sh("echo cached > cache/file");
    pod
}

/// Returns it with the count at which it stopped.
fn checkpointed_pod(pod: Container) -> (Container, u64) {
    let pod = running_pod(pod);
    sh(&pod.checkpoint(""));
    (pod, count())
}

fn with_flags(flags: &str, script: &str) -> String {
    format!("export MOUNTSNAP_HOOK_OPTIONS='{flags}'; {script}")
}

fn saved_volumes() -> Vec<String> {
    let index = json(&sh("cat image/mountsnap-volumes.json"));
    let mut keys: Vec<String> =
        index["volumes"].as_array().unwrap().iter().map(|volume| volume["key"].as_str().unwrap().into()).collect();
    keys.sort();
    assert_eq!(sh("ls image/mountsnap-volume-* | wc -l"), keys.len().to_string());
    keys
}

fn a_counter_in_shared_memory_counts_on() {
    sh("ln -s mountsnap bin/tar");
    let (mut pod, stopped_at) = checkpointed_pod(Container::pod());
    assert_eq!(saved_volumes(), ["/cache", "/dev/shm"]);
    assert_eq!(sh("grep -c 'mountsnap: saved 2 volumes' work/dump.log"), "1");
    empty_volumes("shm cache");

    let annotations = std::mem::replace(&mut pod.config["annotations"], json("{}"));
    says(&pod.restore(), 1, &["dev/shm/counter"]);
    pod.config["annotations"] = annotations;
    sh(&pod.restore());
    counts_on(stopped_at);
    assert_eq!(pod.process().sh("cat /cache/file /run/secrets/token; ls -A /dev/shm"), "cached\ntoken\ncounter");
    assert_eq!(sh("find work -name 'mountsnap-*'"), "");

    // The same directory takes the next checkpoint.
    sh(&pod.checkpoint(""));
    let stopped_at = count();
    empty_volumes("shm cache");
    sh(&pod.restore());
    counts_on(stopped_at);
}

fn it_counts_on_in_a_user_namespace() {
    sh("ln -s mountsnap bin/tar");
    let mut pod = Container::pod();
    pod.map_ids(100_000);
    let (pod, stopped_at) = checkpointed_pod(pod);
    empty_volumes("shm cache");
    sh(&pod.restore());
    counts_on(stopped_at);
    assert_eq!(sh("stat -c %u shm shm/counter"), "0\n100000");
}

fn a_volume_that_is_not_empty_is_refused() {
    let (pod, stopped_at) = checkpointed_pod(Container::pod());
    empty_volumes("shm cache");
    sh(&pod.restore());
    counts_on(stopped_at);
    pod.delete();

    empty_volumes("cache");
    let later = count();
    says(&pod.restore(), 1, &["shm", "not empty", "--overwrite-volumes"]);
    assert_eq!((count(), &*sh("ls -A cache")), (later, ""));
    sh("touch shm/other");
    sh(&with_flags("--overwrite-volumes", &pod.restore()));
    counts_on(later);
    assert_eq!(sh("ls -A shm"), "counter");
}

fn saving_changes_nothing_else() {
    let mut pod = Container::pod();
    let script = "#!/bin/bash
        [ $CRTOOLS_SCRIPT_ACTION = post-dump ] || exit 0
        list() { cd $CRTOOLS_IMAGE_DIR; md5sum $(ls -I 'mountsnap-*'); }
        list >> $HERE/before; mountsnap hook; list >> $HERE/after";
    std::fs::write("script", script).unwrap();
    sh(
        "chmod +x script; mkdir cache/d; echo text > cache/d/f; ln -s f cache/d/l; touch -ah -d @5 cache cache/d/{,f,l}",
    );
    pod.use_script("script");
    let process = pod.start();
    // What covers a volume hides nothing from the hook.
    process.sh("mount -t tmpfs cover /cache/d");
    let mounts = process.mounts();
    sh("touch -ah -d @5 cache cache/d");
    sh(&pod.checkpoint("--leave-running"));
    assert_eq!(process.mounts(), mounts);
    assert_eq!(sh("stat -c %X cache/d/{,f,l} | uniq"), "5");
    assert_eq!(sh("grep -c pstree.img before; cmp before after; stat -c %a image/mountsnap-* | uniq"), "2\n600");
    assert_eq!(sh("for archive in image/mountsnap-volume-*; do tar -tf $archive; done | grep -c d/f"), "1");
}

fn volumes_can_be_chosen() {
    let mut pod = Container::pod();
    sh("mkdir cache/part");
    pod.bind("../cache/part", "/part", "rw");
    let pod = running_pod(pod);
    let checkpoint = |flags: &str| with_flags(flags, &pod.checkpoint("--leave-running"));
    for (flags, saved) in [
        ("", &["/cache", "/dev/shm"][..]),
        ("--skip-volume /cache/", &["/dev/shm", "/part"]),
        ("--save-volume /var/run/secrets", &["/run/secrets"]),
    ] {
        sh(&checkpoint(flags));
        assert_eq!(saved_volumes(), saved);
    }
    says(&checkpoint("--save-volume /tmp"), 1, &["not an external mount"]);
    says(&checkpoint("--save-volume /etc/hosts"), 1, &["not a directory"]);
    says(&checkpoint("--no-such-flag"), 1, &[]);
    counts_on(count());
}

fn a_damaged_volume_leaves_all_as_it_was() {
    let (pod, _) = checkpointed_pod(Container::pod());
    let state = "find shm cache -printf '%p %m %s %T@\\n' | sort; cat cache/file";
    sh("echo newer > cache/file; cp -a image good");
    let before = sh(state);
    for file in sh("ls image/mountsnap-*").lines() {
        sh(&format!("cp good/* image; printf X | dd of={file} bs=1 seek=$(($(stat -c %s {file}) - 12)) conv=notrunc"));
        says(&with_flags("--overwrite-volumes", &pod.restore()), 1, &[&file["image/".len()..]]);
        assert_eq!(sh(state), before);
    }
}

fn a_failed_save_leaves_no_file() {
    let pod = running_pod(Container::pod());
    sh("head -c 8M /dev/urandom > cache/large; mkdir image; mount -t tmpfs -o size=4M small image");
    says(&pod.checkpoint(""), 1, &["cannot save \"/cache\"", "No space left"]);
    assert_eq!(sh("find image -name 'mountsnap*'"), "");
    counts_on(count());
}

fn mounts_on_a_volume_do_not_make_it_occupied() {
    let mut pod = Container::pod();
    sh("mkdir cache/part; echo part > cache/part/file");
    pod.bind("../cache/part", "/part", "rw");
    pod.bind("hosts", "/cache/etc/hosts", "ro");
    let (pod, stopped_at) = checkpointed_pod(pod);
    empty_volumes("shm cache");
    sh("mkdir cache/{etc,part}; echo mine > cache/etc/hosts");
    says(&pod.restore(), 1, &["not empty"]);
    empty_volumes("cache");
    sh("mkdir cache/part");
    sh(&pod.restore());
    counts_on(stopped_at);
    assert_eq!(pod.process().sh("cat /cache/file /cache/etc/hosts /part/file"), "cached\n::1 web\npart");
}

fn a_read_only_source_is_never_written() {
    let (mut pod, stopped_at) = checkpointed_pod(Container::pod());
    pod.bind("../secret", "/cache", "ro");
    sh(&with_flags("--overwrite-volumes", &pod.restore()));
    counts_on(stopped_at);
    assert_eq!(sh("ls -A secret; grep -c 'config.json makes it read-only' work/restore.log"), "token\n1");
}

fn without_runc_the_operator_names_the_source() {
    need(&["criu", "cc"]);
    make_root("root");
    std::fs::write("counter.c", include_str!("counter.c")).unwrap();
    sh("cc -o root/counter counter.c; mkdir shm root/dev/shm bait; mount -t tmpfs shm shm; ln -s mountsnap bin/mountsnap-hook
        mount --bind root root");
    let init = "mount --bind /usr root/usr; mount --bind shm root/dev/shm; mount -t proc proc root/proc
        cd root; pivot_root . old; cd /; umount -l old; exec setsid /counter <&- >&- 2>&-";
    sh(&format!("unshare -mpf bash -euc '{init}' {QUIET} &"));
    counts_on(0);
    let criu = |arguments: &str| {
        format!(
            "criu {arguments} -D $HERE/image --action-script $HERE/bin/mountsnap-hook --external 'mnt[/usr]:/usr' --manage-cgroups=ignore"
        )
    };
    sh(&format!("mkdir image; pid=$(pgrep -x counter); {}", criu("dump -t $pid --external 'mnt[/dev/shm]:shm'")));
    let stopped_at = count();
    empty_volumes("shm");

    // CRIU's caller works in the image here, and an image must not choose where its content goes.
    let config = r#"{"root": {"path": "."}, "mounts": [{"destination": "shm", "type": "bind", "source": "../bait"}]}"#;
    std::fs::write("image/config.json", config).unwrap();
    let restore = format!("cd image; {}", criu("restore -d --root $HERE/root --external \"mnt[shm]:$HERE/shm\""));
    says(&restore, 1, &["no source was given", "--external 'mnt[shm]:PATH'"]);
    assert_eq!(sh("find bait shm -mindepth 1"), "");
    sh(&with_flags(&sh("echo \"--external mnt[shm]:$HERE/shm\""), &restore));
    counts_on(stopped_at);
}

fn mountsnap_reads_the_hooks_volumes() {
    let mut pod = Container::pod();
    pod.map_ids(100_000);
    let (mut pod, stopped_at) = checkpointed_pod(pod);
    empty_volumes("shm cache");
    pod.map_ids(200_000);
    pod.write_config();
    assert_eq!(sh("mountsnap restore -D image --bundle bundle -- cat /cache/file"), "cached");
    assert_eq!((count(), &*sh("stat -c %u shm shm/counter")), (stopped_at, "0\n200000"));

    sh("mountsnap verify image");
    assert_eq!(sh("mountsnap ls image /cache; mountsnap cat image /cache/file"), "file\ncached");
    sh("sed -i 's/\"size\":/&1/' image/mountsnap-volumes.json");
    says("mountsnap verify image", 1, &["mountsnap-volumes.json"]);
}

fn other_actions_need_nothing() {
    says("mountsnap hook", 1, &["CRTOOLS_SCRIPT_ACTION", "--action-script"]);
    for action in ["pre-dump", "network-lock", "setup-namespaces", "post-resume", "from-a-later-criu"] {
        let ran = run(&format!("CRTOOLS_SCRIPT_ACTION={action} CRTOOLS_IMAGE_DIR=missing mountsnap hook"));
        assert_eq!((ran.status, &*ran.out, &*ran.err), (0, "", ""));
    }
    // A process in the host's mount namespace has no volumes.
    sh("mkdir image; export CRTOOLS_IMAGE_DIR=image CRTOOLS_INIT_PID=$$
        for action in post-dump pre-restore; do CRTOOLS_SCRIPT_ACTION=$action mountsnap hook; done; rmdir image");
}

fn volumes_belong_to_one_dump() {
    let pod = running_pod(Container::pod());
    sh(&pod.checkpoint("--leave-running"));
    sh("mv image first; cp -a first lost; rm lost/mountsnap-volumes.json");
    says("mountsnap verify lost", 1, &["mountsnap-volumes.json is missing"]);

    sh("setfattr -n user.note -v new cache/file");
    sh(&pod.checkpoint(""));
    assert!(run("mountsnap diff first image").out.contains("/cache/file: xattrs"));
    sh("cp first/mountsnap-* image");
    says("mountsnap verify image", 1, &["belongs to another dump"]);
    says(&with_flags("--overwrite-volumes", &pod.restore()), 1, &["belongs to another dump"]);
}

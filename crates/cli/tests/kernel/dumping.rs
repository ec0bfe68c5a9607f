//! What a dump takes, leaves out and says.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    atimes_stay_as_they_were,
    externals_and_the_root_get_no_archive,
    every_blocker_is_named_at_once,
    a_found_external_needs_a_key_or_trust,
    one_key_for_two_sources_is_named,
    a_saved_volume_is_refilled_or_named,
    the_hosts_own_namespace_is_refused,
    a_chrooted_task_gives_its_whole_namespace,
    a_threads_namespace_is_dumped,
    what_is_left_out_is_counted,
    a_block_device_comes_only_from_the_operator,
    other_formats_hide_from_criu,
    a_terminal_shows_progress,
];

fn atimes_stay_as_they_were() {
    let sandbox = Sandbox::start(
        "mount -t tmpfs -o strictatime m /m; cd /m; mkdir dir; echo data > file; ln -s file link; touch -h -a -d @5 . dir file link",
    );
    sandbox.dump("");
    assert_eq!(sandbox.sh("cd /m; stat -c %X . dir file link"), "5\n5\n5\n5");
}

fn externals_and_the_root_get_no_archive() {
    sh("mkdir volume; mount -t tmpfs volume volume; mkdir volume/part");
    let sandbox = Sandbox::start(
        "mount -t tmpfs own /m; mkdir /m/{volume,part,twice}; ln -s volume /m/link; mount --bind /host/volume /m/volume; mount --bind /m/volume/part /m/part; mount --bind /m /m/twice",
    );
    says(
        &format!("mountsnap dump -t {} -D image {DUMP} --ext-mount-map /m/link:data", sandbox.pid),
        0,
        &["/m/volume", "--save-volume", "frozen for"],
    );
    let minor = sandbox.sh("stat -c %Ld /m");
    assert_eq!(sh("cd image; ls *tar*"), format!("tmpfs-dev-{minor}.tar.gz.img"));
    assert_eq!(sh("tar -tzf image/tmpfs-* | sort | xargs"), "./ ./link ./part/ ./twice/ ./volume/");
    assert_eq!(Sandbox::restore("--ext-mount-map data:volume").mounts(), sandbox.mounts());
}

fn every_blocker_is_named_at_once() {
    let sandbox = Sandbox::start(
        "mount -t tmpfs m /m; touch /m/net; mkdir /m/queues; mount --bind /proc/self/ns/ipc /m/net; mount -t mqueue q /m/queues; touch /m/queues/jobs",
    );
    let dump = format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid);
    says(&dump, 1, &["--skip-mnt '/m/net'", "namespace file", "mnt[/m/queues]:KEY", "message queues"]);
    sh("test ! -e image");
    let dry = run(&format!("{dump} --dry-run"));
    let fates: Vec<_> = dry
        .out
        .lines()
        .skip(1)
        .map(|line| line.split_whitespace().collect::<Vec<_>>())
        .map(|row| format!("{} {}", row[0], row[4]))
        .collect();
    assert_eq!(fates, ["/ root", "/usr external", "/proc fresh", "/m content", "/m/net blocked", "/m/queues blocked"]);
    assert_eq!((dry.status, dry.err.matches("cannot save").count()), (1, 2));
    sandbox.dump("--strict --skip-mnt /m/net --skip-mnt /m/queues");
    assert_eq!(Sandbox::restore("").mounts().len(), 4);
    says(
        &format!("{dump} --force --skip-mnt /nowhere --external 'mnt[/bin]:x'"),
        1,
        &["/nowhere", "/bin", "not a mount"],
    );
}

fn a_found_external_needs_a_key_or_trust() {
    sh("mkdir -p gpu/0 other; echo host > gpu/0/file; echo other > other/file");
    Sandbox::start("mount --bind /host/gpu/0 /m").dump("");
    let restore = format!("mountsnap restore -D image {RESTORE}");
    says(&format!("{restore} -d"), 1, &["--external 'mnt[/m]:PATH'", "--external 'mnt[]'", "gpu/0"]);
    assert_eq!(sh(&format!("{restore} --external 'mnt[/m]:other' -- cat /m/file")), "other");
    says(&format!("{restore} --external 'mnt[]' -- grep -qx host /m/file"), 0, &["gpu/0", "as the image says"]);
}

fn the_hosts_own_namespace_is_refused() {
    sh(
        "mkfifo ready; (unshare -m sh -c 'echo $$ > ready; exec sleep 100' & wait) & echo $! > parent; cat ready > child",
    );
    says("mountsnap dump -t $(cat parent) -D image", 1, &["nothing to dump", &sh("cat child")]);
    says("mountsnap dump -t 99999 -D image", 1, &["no such process"]);
}

fn a_chrooted_task_gives_its_whole_namespace() {
    let sandbox = Sandbox::start(
        "mount -t tmpfs outside /etc; echo kept > /etc/file; mount -t tmpfs m /m; mkdir -p /m/jail/usr; cp -P /bin /lib /lib64 /m/jail; mount --bind /usr /m/jail/usr",
    );
    sh(&format!(
        "nsenter -m -t {} chroot /m/jail sleep 100 & echo $! > jailed; until grep -qx sleep /proc/$!/comm; do :; done",
        sandbox.pid
    ));
    Sandbox { pid: sh("cat jailed").parse().unwrap() }.dump("");
    assert_eq!(Sandbox::restore("--allow host-views").sh("cat /etc/file"), "kept");
}

fn a_threads_namespace_is_dumped() {
    std::fs::write(
        "threads.c",
        r#"#define _GNU_SOURCE
        #include <pthread.h>
        #include <sched.h>
        #include <stdlib.h>
        #include <unistd.h>
        static void *apart(void *unused) { if (!unshare(CLONE_NEWNS)) system("umount -l /host; mount -t tmpfs of-thread /etc; echo > /m/ready"); pause(); return 0; }
        int main(void) { pthread_t thread; pthread_create(&thread, 0, apart, 0); pause(); }"#,
    )
    .unwrap();
    sh("cc -w -pthread -o threads threads.c");
    Sandbox::start("mount -t tmpfs m /m; mkfifo /m/ready; cp /host/threads /m; /m/threads <&- & read -r < /m/ready")
        .dump("");
    let restored = Sandbox::restore("");
    sh(&format!("grep of-thread /proc/$(xargs < /proc/{0}/task/{0}/children)/mountinfo", restored.pid));
}

fn what_is_left_out_is_counted() {
    let sandbox = Sandbox::start(
        "mount -t tmpfs m /m; cd /m; mkdir whole part; mount -t tmpfs whole whole; mkdir whole/part; touch whole/part/a; ln whole/part/a whole/b
        mount --bind whole/part part; umount whole; touch marked; exec 7> open; rm open",
    );
    let marked = format!("/proc/{}/root/m/marked", sandbox.pid);
    rustix::fs::setxattr(&marked, "trusted.note", b"value", rustix::fs::XattrFlags::empty()).unwrap();
    says(&format!("mountsnap dump -t {} -D image {DUMP} --strict", sandbox.pid), 1, &["--strict"]);
    sandbox.dump("");
    let mut codes = differences("dump.json");
    codes.sort();
    assert_eq!(codes, ["hard-links-missing", "unlinked-files", "xattrs-left-out"]);

    sandbox.dump("--xattrs-include 'trusted.*'");
    let has_note = |tree: Sandbox| {
        rustix::fs::getxattr(format!("/proc/{}/root/m/marked", tree.pid), "trusted.note", &mut [0; 9]).is_ok()
    };
    assert!(!has_note(Sandbox::restore("")));
    assert_eq!(differences("restore.json"), ["xattrs-left-out"]);
    assert!(has_note(Sandbox::restore("--strict --xattrs-include 'trusted.*'")));
}

fn a_block_device_comes_only_from_the_operator() {
    need(&["mkfs.ext4", "losetup"]);
    sh("truncate -s 8M disk; mkfs.ext4 -q disk; mkdir keep");
    // The device goes away with its last user, of which this is one.
    if run("mount -o loop disk keep").status != 0 {
        skip("needs a loop device");
    }
    let device = sh("findmnt -no SOURCE keep");
    let _user = std::fs::File::open(&device).unwrap();
    let number = sh(&format!("umount keep; cp -a {device} node; stat -c %Hr/%Lr node"));
    let sandbox = Sandbox::start("mount /host/node /m; echo on-disk > /m/file");
    says(&format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid), 1, &[&format!("dev[{number}]:KEY")]);
    sandbox.dump(&format!("--external 'dev[{number}]:data'"));
    sandbox.stop();
    says(&format!("mountsnap restore -D image {RESTORE} -d"), 1, &["dev[data]:PATH"]);
    assert_eq!(Sandbox::restore(&format!("--strict --external 'dev[data]:{device}'")).sh("cat /m/file"), "on-disk");
}

fn other_formats_hide_from_criu() {
    let sandbox = Sandbox::start("mount -t tmpfs m /m; seq 100000 > /m/file");
    for (flags, ending) in
        [("--compress zstd --level 3", ".tar.zst"), ("--compress none", ".tar"), ("--level 9 --jobs 1", ".tar.gz.img")]
    {
        sandbox.dump(flags);
        let name = sh("cd image; ls *tar*");
        assert!(name.ends_with(ending) && name.starts_with("tmpfs-") == (ending == ".tar.gz.img"), "{name}");
        assert_eq!(Sandbox::restore("").sh("seq 100000 | cmp /m/file; wc -l < /m/file"), "100000");
    }
    let stats = json(&sh(&format!("mountsnap dump -t {} -D image --force {DUMP} --stats", sandbox.pid)));
    assert!(
        stats["phases"].as_array().unwrap().iter().any(|phase| phase["name"] == "archive" && phase["seconds"].is_f64())
    );
}

fn a_terminal_shows_progress() {
    need(&["script"]);
    let sandbox = Sandbox::start("mount -t tmpfs m /m; seq 3000000 > /m/file");
    let dump = format!("mountsnap dump -t {} -D image --force {DUMP} --level 9 --jobs 1", sandbox.pid);
    assert!(sh(&format!("TERM=xterm script -qec \"stty cols 80; {dump}\" /dev/null")).contains("MiB/s"));
    assert!(!says(&dump, 0, &["Dumped"]).contains("MiB/s"));
}

fn a_saved_volume_is_refilled_or_named() {
    sh("mkdir -p volume; mount -t tmpfs volume volume; mkdir volume/{part,inner}; mount -t tmpfs inner volume/inner
        echo saved | tee volume/{part,inner}/file");
    let sandbox = Sandbox::start("mount --rbind /host/volume /m; mount --bind /host/volume/part /etc");
    let skipping = format!("mountsnap dump -t {} -D image {DUMP} --skip-mnt /m --save-volume /m/inner", sandbox.pid);
    says(&skipping, 1, &["/m/inner", "it is skipped"]);
    sandbox.dump("--save-volume /etc --save-volume /m/inner");
    sh("rm volume/{part,inner}/file");

    let supplied = "--external 'mnt[/m]:volume' --external 'mnt[/m/inner]:volume/inner'";
    // In a user namespace the inner mount is locked, and comes along with its parent.
    for wrapper in ["", "unshare -Urm"] {
        let restore = format!("{wrapper} mountsnap restore -D image {RESTORE} {supplied} --report restore.json");
        assert_eq!(sh(&format!("{restore} -- cat /m/inner/file; rm volume/inner/file")), "saved");
        assert_eq!(differences("restore.json"), ["content-left-out"]);
        assert!(sh("cat restore.json").contains("mnt[/etc]:PATH"));
    }
}

fn one_key_for_two_sources_is_named() {
    Sandbox::start("mount -t tmpfs one /m; mount -t tmpfs two /etc")
        .dump("--external 'mnt[/m]:key' --external 'mnt[/etc]:key'");
    assert_eq!(differences("dump.json"), ["tree-differs"]);
}

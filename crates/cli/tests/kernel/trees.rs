//! The shape of the tree, propagation and content, with each engine.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    covered_content_comes_back,
    propagation_works_again,
    deleted_sources_keep_their_content_and_links,
    several_namespaces_stay_peers,
    a_mount_over_the_root_stays_over_it,
    children_of_a_volume_do_not_reach_the_host,
    odd_sources_come_back,
    a_umask_changes_nothing,
    many_mounts_need_few_descriptors,
];

const ENGINES: [&str; 2] = ["--engine v2", "--engine v1"];

fn covered_content_comes_back() {
    for engine in ENGINES {
        let restored = Sandbox::start(
            "mount -t tmpfs low /m; echo low > /m/file; mkdir /m/hidden; echo beneath > /m/hidden/file
            mount -t tmpfs child /m/hidden; mount --make-unbindable /m/hidden; echo child > /m/hidden/file
            mount -t tmpfs -o noexec,size=1m top /m; echo top > /m/file",
        )
        .round_trip("", engine);
        let peeled =
            restored.sh("cat /m/file; umount /m; cat /m/file /m/hidden/file; umount /m/hidden; cat /m/hidden/file");
        assert_eq!(peeled, "top\nlow\nchild\nbeneath");
    }
}

fn propagation_works_again() {
    for engine in ENGINES {
        let restored = Sandbox::start(
            "mount -t tmpfs m /m; cd /m; mkdir one peer slave; mount -t tmpfs pool one; mkdir one/{own,down,up}; touch one/file
            mount -t tmpfs own one/own; mount --bind /usr/bin/env one/file; mount --make-shared one
            mount --bind one peer; mount --bind one slave; mount --make-slave slave",
        )
        .round_trip("", engine);
        let seen = restored.sh("cd /m; mount -t tmpfs down peer/down; mount -t tmpfs up slave/up
            for path in {one,peer,slave}/{own,down,up}; do if mountpoint -q $path; then echo -n \"$path \"; fi; done");
        assert_eq!(seen, "one/own one/down peer/down slave/down slave/up");
    }
}

fn deleted_sources_keep_their_content_and_links() {
    for engine in ENGINES {
        let restored = Sandbox::start(
            "mount -t tmpfs m /m; cd /m; mkdir -p gone/dir as-dir; touch old linked
            echo first > config; mount --bind config old; rm config; echo second > config; mount --bind /usr/bin/env config
            echo both > name; ln name other; mount --bind name linked; rm name
            chmod 711 gone/dir; mount --bind gone/dir as-dir; rm -r gone; echo file > gone; touch -d @7 .",
        )
        .round_trip("", engine);
        let seen = restored.sh("cd /m; umount config; echo more >> other; cat old config linked gone; stat -c '%a %h' as-dir other; stat -c %Y .; ls -A");
        assert_eq!(seen, "first\nsecond\nboth\nmore\nfile\n711 0\n644 1\n7\nas-dir\nconfig\ngone\nlinked\nold\nother");
    }
}

fn several_namespaces_stay_peers() {
    for engine in ENGINES {
        let restored = Sandbox::start(
            "mount -t tmpfs m /m; mount --make-shared /m; mkdir /m/late; mkfifo /m/ready
            unshare -m --propagation unchanged sh -c 'umount -l /host; mount -t tmpfs own /etc; echo own > /etc/file; echo > /m/ready; exec sleep 3600' <&- &
            read -r < /m/ready",
        )
        .round_trip("", engine);
        restored.sh("mount -t tmpfs late /m/late; echo late > /m/late/file; test ! -e /etc/file");
        let child = sh(&format!("cat /proc/{0}/task/{0}/children", restored.pid));
        assert_eq!(sh(&format!("cat /proc/{child}/root/{{etc,m/late}}/file")), "own\nlate");
    }
}

fn a_mount_over_the_root_stays_over_it() {
    for engine in ENGINES {
        let restored = Sandbox::start(
            "mount -t tmpfs m /m; echo below > /m/file; mount -c -t tmpfs cover /; echo above > /../file",
        )
        .round_trip("", engine);
        assert_eq!(sh(&format!("cat /proc/{0}/root/m/file /proc/{0}/root/../file", restored.pid)), "below\nabove");
    }
}

fn children_of_a_volume_do_not_reach_the_host() {
    sh("mkdir volume; mount -t tmpfs volume volume; mount --make-shared volume; mkdir volume/{inner,late}");
    let sandbox = Sandbox::start(
        "mount --bind /host/volume /m; mount --make-private /m; mount -t tmpfs inner /m/inner; mount --bind /host/volume /etc",
    );
    let flags = "--external 'mnt[m]:volume' --external 'mnt[etc]:volume'";
    let restored = sandbox.round_trip("--external 'mnt[/m]:m' --external 'mnt[/etc]:etc'", flags);
    assert_eq!(run("mountpoint volume/inner").status, 32);
    restored.sh("mount -t tmpfs late /etc/late");
    sh("mountpoint volume/late");
}

/// `fsconfig` takes no value longer than 255 bytes.
fn odd_sources_come_back() {
    for engine in ENGINES {
        Sandbox::start("mount -t tmpfs '' /m; mount -t tmpfs $(printf %0300d 1) /etc; mount -t tmpfs 'é, #' /dev")
            .round_trip("", engine);
    }
}

fn a_umask_changes_nothing() {
    Sandbox::start(
        "mount -t tmpfs m /m; mkdir -m 2777 /m/dir; install -m 4777 /usr/bin/env /m/dir/file; mkfifo -m 666 /m/fifo",
    )
    .dump("");
    let modes = sh(&format!(
        "umask 777; mountsnap restore -D image {RESTORE} -- sh -c 'stat -c %a /m/dir /m/dir/file /m/fifo; umask'"
    ));
    assert_eq!(modes, "2777\n4777\n666\n0777");
}

fn many_mounts_need_few_descriptors() {
    let sandbox = Sandbox::start(
        "mount -t tmpfs m /m; cd /m; mkdir 0 {1..7}; mount -t tmpfs seed 0; mount --make-shared 0; for n in {1..7}; do mount --rbind /m $n; done",
    );
    let before = sandbox.mounts();
    assert!(before.len() > 250);
    sh(&format!("ulimit -n 40; mountsnap dump -t {} -D image {DUMP}", sandbox.pid));
    for engine in ENGINES {
        assert_eq!(
            Sandbox::detached(&format!("ulimit -n 40; mountsnap restore -D image -d {RESTORE} {engine}")).mounts(),
            before
        );
    }
}

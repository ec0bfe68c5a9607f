//! `diff`.

use crate::support::*;
use crate::{AS_NOBODY, CRIU_SETS, copy_criu_set, supply};

pub const TESTS: &[Test] = crate::tests![
    a_restored_tree_is_the_same,
    a_restored_user_namespace_is_the_same,
    a_rootless_tree_is_the_same,
    what_criu_wrote_is_the_same_once_restored,
    what_criu_does_not_record_is_no_change,
    each_change_to_a_mount_is_named,
    each_change_to_a_file_is_named,
    attributes_are_compared_where_they_are_recorded,
    hidden_and_deleted_files_are_compared,
    namespaces_are_paired_by_likeness,
    volumes_are_compared_and_externals_are_noted,
    a_declared_mount_that_the_host_lacks_is_the_same,
    locks_and_id_maps_are_compared,
    trouble_is_status_two,
    the_copy_of_a_live_tree_is_removed,
];

const LAYOUT: &str = "mount -t tmpfs -o size=8m,uid=5 m /m; mount --make-shared /m; cd /m; mkdir -p dir/sub view slave
    echo text > dir/file; ln dir/file link; ln -s dir/file symlink; mkfifo fifo; chown 7:8 dir/sub
    truncate -s 1M sparse; echo x >> sparse; echo old > gone; touch bound; mount --bind gone bound; rm gone
    mount --bind dir view; mount --bind dir slave; mount --make-slave slave
    mount -t tmpfs under /etc; echo under > /etc/file; mount -t tmpfs over /etc; cd /";

/// Starts a further namespace, in which `script` has run.
fn namespace(script: &str) -> String {
    format!(
        "mkfifo /old/ready
        unshare -m --propagation unchanged sh -c 'umount -l /host; {script}; echo > /old/ready; exec sleep 3600' <&- 3>&- &
        read -r < /old/ready; rm /old/ready\n"
    )
}

#[track_caller]
fn assert_same(tree: &Sandbox) {
    says(&format!("mountsnap diff image pid:{}", tree.pid), 0, &["No differences"]);
    says(&format!("mountsnap diff pid:{} image", tree.pid), 0, &["No differences"]);
}

/// The subject, path and aspect of each change from `image`; the path has an @ if it is hidden.
#[track_caller]
fn changes(other: &str) -> Vec<String> {
    let ran = run(&format!("mountsnap diff image {other} --json"));
    let document = json(&ran.out);
    assert_eq!(document["same"], ran.status == 0, "{ran:?}");
    let describe = |change: &serde_json::Value| {
        let [subject, path, aspect] = ["subject", "path", "aspect"].map(|key| change[key].as_str().unwrap());
        format!("{subject} {}{path} {aspect}", if change["visible"] == true { "" } else { "@" })
    };
    document["changes"].as_array().unwrap().iter().map(describe).collect()
}

/// Asserts what `script` changes, leaving out times unless they are all.
#[track_caller]
fn assert_changes(sandbox: &Sandbox, script: &str, expected: &[&str]) {
    sandbox.dump("");
    sandbox.sh(script);
    let mut found = changes(&format!("pid:{}", sandbox.pid));
    found.retain(|change| !change.ends_with(" mtime") || expected.contains(&&**change));
    assert_eq!(found, expected, "{script}");
}

fn a_restored_tree_is_the_same() {
    let twins =
        ["one", "two", "three"].map(|word| namespace(&format!("mount -t tmpfs own /dev; echo {word} > /dev/file")));
    let sandbox = Sandbox::start(&format!("{LAYOUT}; mount -t sysfs -o ro sysfs /sys\n{}", twins.concat()));
    sandbox.dump("");
    assert_same(&sandbox);
    sandbox.stop();
    make_root("elsewhere");
    for engine in ["v2", "v1"] {
        let flags = format!("--root elsewhere --external 'mnt[usr]:/usr' --engine {engine}");
        assert_same(&Sandbox::detached(&format!("mountsnap restore -D image -d --strict {flags}")));
    }
}

fn a_restored_user_namespace_is_the_same() {
    let nested =
        namespace("mount -t tmpfs own /sys").replace("unshare -m", "unshare -Urm").replace("umount -l /host;", "");
    let before = "mount -t tmpfs -o nosuid mask root/dev; touch root/dev/{hosts,ours}; chown 100003 root/dev/ours";
    let sandbox = Sandbox::start_mapped(100_000, before, &format!("{LAYOUT}\n{nested}"));
    sandbox.dump("");
    assert_same(&sandbox);
    assert_same(&Sandbox::restore("--external 'mnt[]'"));
}

fn a_rootless_tree_is_the_same() {
    make_root("root");
    sh("chmod 777 .; chown -hR 65534:65534 root");
    let sandbox = Sandbox::start_with(&format!("{AS_NOBODY} unshare -Ur"), "", "mount -t tmpfs m /m; echo 1 > /m/file");
    sh(&format!("{AS_NOBODY} mountsnap dump -t {} -D image {DUMP}", sandbox.pid));
    let pid = Sandbox::detached(&format!("{AS_NOBODY} mountsnap restore -D image -d {RESTORE}")).pid;
    says(&format!("{AS_NOBODY} mountsnap diff image pid:{pid}"), 0, &["2 files"]);
}

fn what_criu_wrote_is_the_same_once_restored() {
    for set in CRIU_SETS {
        sh("rm -rf image root external");
        copy_criu_set(set, "image");
        let restored = Sandbox::detached(&format!("mountsnap restore -D image -d {}", supply("image")));
        let is_impossible_mask = |change: &String| {
            let path = change.strip_prefix("mount ").and_then(|rest| rest.strip_suffix(" removed"));
            path.is_some_and(|path| path.starts_with("/proc/") && !std::path::Path::new(path).exists())
        };
        let mut found = changes(&format!("pid:{}", restored.pid));
        found.retain(|change| !is_impossible_mask(change));
        assert!(found.is_empty(), "{set}: {}", run(&format!("mountsnap diff image pid:{}", restored.pid)).out);
        says("mountsnap diff image image", 0, &["CRIU records no locks"]);
        restored.stop();
    }
}

fn what_criu_does_not_record_is_no_change() {
    need(&["criu", "setfacl", "setsid"]);
    let layout =
        "mount -t tmpfs -o nosymfollow m /m; echo 1 > /m/file; setfacl -m u:5:r /m/file; touch -d @1.5 /m/file";
    let sandbox = Sandbox::start_with("", "setsid", &format!("{layout}; {CLOSE_ALL}"));
    sh(&format!("mkdir image; criu dump -t {} -D image --leave-running {DUMP}", sandbox.pid));
    assert_same(&sandbox);
    sandbox.sh("touch -d @2.5 /m/file");
    assert_eq!(changes(&format!("pid:{}", sandbox.pid)), ["file /m/file mtime"]);
}

fn each_change_to_a_mount_is_named() {
    let sandbox = Sandbox::start("mount -t tmpfs m /m; mkdir /m/{a,b}; mount --bind /m/a /etc; mount -t tmpfs d /dev");
    for (script, expected) in [
        ("true", &[][..]),
        ("mount -t tmpfs new /sys", &["mount /sys added"]),
        (
            "umount /sys; mount -t ramfs -o mode=1777 other /sys",
            &["mount /sys type", "mount /sys source", "mount /sys options"],
        ),
        ("umount /sys", &["mount /sys removed"]),
        ("mount -o remount,bind,nosuid /etc", &["mount /etc flags"]),
        ("mount -o remount,size=1m /dev", &["mount /dev options"]),
        ("umount /etc; mount --bind -o nosuid /m/b /etc", &["mount /etc root"]),
        ("mount --make-shared /m; mount --bind /m /sys", &["mount /m propagation", "mount /sys added"]),
        ("mount --make-slave /sys", &["mount /sys propagation"]),
    ] {
        assert_changes(&sandbox, script, expected);
    }
    let said = run(&format!("mountsnap diff image pid:{}", sandbox.pid)).out;
    assert!(
        said.starts_with("~ mount /sys: propagation shared with /m (@") && said.contains("-> slave of /m"),
        "{said}"
    );
    sandbox.sh("mount -t tmpfs twin /old; mount --bind /old /host");
    sandbox.dump("");
    sandbox.sh("umount /host; mount -t tmpfs twin /host");
    assert!(changes(&format!("pid:{}", sandbox.pid)).iter().any(|change| change.ends_with(" superblock")));
}

fn each_change_to_a_file_is_named() {
    let sandbox = Sandbox::start(LAYOUT);
    for (script, expected) in [
        ("echo TEXT > dir/file", &["file /m/dir/file bytes", "file /m/link bytes"][..]),
        ("rm link", &["file /m/dir/file links", "file /m/link removed"]),
        ("chmod u+s dir/file; chgrp 9 fifo", &["file /m/dir/file mode", "file /m/fifo owner"]),
        ("touch -d @1.5 fifo", &["file /m/fifo mtime"]),
        ("touch -d @1.500000001 fifo", &["file /m/fifo mtime"]),
        ("cp --sparse=never sparse dense; mv dense sparse", &["file /m/sparse holes"]),
        ("ln -sfn other symlink", &["file /m/symlink target"]),
        ("rm fifo; mkdir -p fifo/below", &["file /m/fifo type", "file /m/fifo/below added"]),
        ("touch a c; ln a b; ln c d", &["file /m/a added", "file /m/b added", "file /m/c added", "file /m/d added"]),
        ("mv b x; mv d b; mv x d", &["file /m/b links", "file /m/d links"]),
    ] {
        assert_changes(&sandbox, &format!("cd /m; {script}"), expected);
    }
}

fn attributes_are_compared_where_they_are_recorded() {
    need(&["setfattr", "setfacl", "chattr"]);
    if run("touch probe; setfattr -n user.a -v 1 probe && chattr +a probe && chattr -a probe").status != 0 {
        skip("needs a tmpfs with user attributes and flags");
    }
    let sandbox = Sandbox::start("mount -t tmpfs m /m; touch /m/f; setfattr -n trusted.a -v 1 /m/f");
    assert_changes(&sandbox, "true", &[]);
    assert_changes(&sandbox, "setfattr -n user.a -v 1 /m/f", &["file /m/f xattrs"]);
    assert_changes(&sandbox, "setfacl -m u:5:r /m/f", &["file /m/f xattrs"]);
    sandbox.dump("--xattrs-include 'trusted.*'");
    assert_same(&sandbox);
    sandbox.sh("setfattr -n trusted.a -v 2 /m/f");
    assert_eq!(
        run(&format!("mountsnap diff image pid:{}", sandbox.pid)).out,
        "~ file /m/f: xattrs trusted.a=1 -> trusted.a=2\n"
    );
    assert_changes(&sandbox, "chattr +i /m/f", &["file /m/f flags"]);
}

fn hidden_and_deleted_files_are_compared() {
    let sandbox = Sandbox::start(LAYOUT);
    assert_changes(&sandbox, "echo new > /m/bound", &["file /m/bound bytes"]);
    assert_changes(
        &sandbox,
        "umount /etc; echo other > /etc/file; mount -t tmpfs over /etc",
        &["file @/etc/file bytes"],
    );
}

fn namespaces_are_paired_by_likeness() {
    let [first, second] =
        ["/etc", "/dev"].map(|path| namespace(&format!("mount -t tmpfs own {path}; echo 1 > {path}/file")));
    Sandbox::start(&format!("{first}{second}")).dump("");
    let found = |script: &str| {
        let mut found = changes(&format!("pid:{}", Sandbox::start(script).pid));
        found.retain(|change| !change.ends_with(" mtime"));
        found
    };
    assert!(found(&format!("{second}{first}")).is_empty());
    let changed = second.replace("echo 1", "mount -t tmpfs more /sys; echo 2");
    assert_eq!(found(&changed), ["namespace @/ removed", "mount @/sys added", "file @/dev/file bytes"]);
}

fn volumes_are_compared_and_externals_are_noted() {
    sh("mkdir volume other; mount -t tmpfs volume volume; mkdir volume/sub; echo 1 > volume/sub/file");
    let sandbox = Sandbox::start("mount --bind /host/volume /m; mount --bind /m/sub /etc");
    sandbox.dump("--external 'mnt[/m]:data'");
    sh("cp -r image without");
    sandbox.dump("--external 'mnt[/m]:data' --save-volume /m");
    says("mountsnap diff without without", 0, &["neither source holds them", "\"/m\"", "\"/usr\""]);
    says("mountsnap diff image without", 0, &["only the first source holds them: \"/etc\", \"/m\""]);
    let restored = Sandbox::restore("--external 'mnt[data]:other'");
    assert_same(&restored);
    says(&format!("mountsnap diff image pid:{}", restored.pid), 0, &["another source"]);
    sh("echo 2 > other/sub/file; touch -r volume/sub/file other/sub/file");
    assert_eq!(changes(&format!("pid:{}", restored.pid)), ["file /m/sub/file bytes"]);
}

fn a_declared_mount_that_the_host_lacks_is_the_same() {
    let sandbox =
        Sandbox::start_mapped(100_000, "", "mount -t tmpfs -o uid=5 m /m; echo 1 > /m/file; mount --bind /m /etc");
    for flags in ["", "--save-volume /m"] {
        sandbox.dump(&format!("--external 'mnt[/m]:data' {flags}"));
        assert_same(&sandbox);
    }
    sandbox.sh("chmod 600 /m/file");
    assert_eq!(changes(&format!("pid:{}", sandbox.pid)), ["file /etc/file mode"]);
}

fn locks_and_id_maps_are_compared() {
    Sandbox::start_mapped(100_000, "mount -t tmpfs -o uid=100000,gid=100000 m root/m", "").dump("");
    let mut found = changes(&format!("pid:{}", Sandbox::start_mapped(200_000, "", "mount -t tmpfs m /m").pid));
    found.retain(|change| !change.ends_with(" mtime"));
    assert_eq!(found, ["namespace / idmap", "mount /m locks"]);
}

fn trouble_is_status_two() {
    Sandbox::start(LAYOUT).dump("");
    says("mountsnap diff image nowhere", 2, &["nowhere"]);
    says("mountsnap diff image pid:99999", 2, &["99999"]);
    says("cp -r image cut; truncate -s -1 cut/tmpfs-dev-*; mountsnap diff image cut", 2, &["damaged", "tmpfs-dev-"]);
}

fn the_copy_of_a_live_tree_is_removed() {
    let pid = Sandbox::start("mount -t tmpfs m /m; yes | head -c 1M > /m/file || true").pid;
    sh(&format!("mkdir tmp; TMPDIR=tmp mountsnap diff pid:{pid} pid:{pid}"));
    assert_eq!(sh("ls -A tmp"), "");
    for signal in ["TERM", "KILL"] {
        // It cannot end by itself, since nobody reads the pipe to its end.
        let mode = sh(&format!(
            "rm -f pipe; mkfifo pipe; TMPDIR=tmp setsid mountsnap cat pid:{pid} /m/file > pipe &
            exec 4< pipe; read -r <&4; stat -c %a tmp/*; kill -{signal} -- -$!; wait $! || true"
        ));
        assert_eq!(mode, "700");
        wait_until("the copy is gone", || sh("ls -A tmp").is_empty());
    }
    says(
        &format!("mount -t tmpfs -o size=64k small tmp; TMPDIR=tmp mountsnap diff pid:{pid} pid:{pid}"),
        2,
        &["No space", "TMPDIR"],
    );
    assert_eq!(sh("ls -A tmp"), "");
}

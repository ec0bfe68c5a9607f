//! `ls`, `cat` and `extract`.

use crate::support::*;
use crate::{AS_NOBODY, CRIU_SETS, copy_criu_set};

pub const TESTS: &[Test] = crate::tests![
    ls_agrees_with_stat,
    paths_lead_where_they_do_inside,
    ids_reach_what_is_hidden,
    missing_content_names_its_mount,
    extract_copies_a_tree_of_mounts,
    extract_agrees_with_gnu_tar,
    extract_needs_no_privilege,
    extract_never_overwrites,
    a_failed_extract_leaves_nothing,
    damage_is_found_before_anything_is_written,
];

const LAYOUT: &str = "mount -t tmpfs m /m; cd /m; mkdir -p dir/sub view inner/hidden; mkdir -m 1750 sticky
    echo text > dir/file; ln dir/file link; mkfifo fifo; chown 7:8 dir/sub dir/file; chmod 604 dir/file
    echo start > sparse; truncate -s 20M sparse; echo middle >> sparse; truncate -s 30M sparse; : > empty
    seq 400000 > dir/sub/large; chmod 500 dir/sub; touch -d @86400.25 dir
    ln -s dir/file relative; ln -s /m/inner absolute; ln -s ../../../../m/./dir//file climbing; ln -s /etc/passwd outside
    echo old > gone; touch bound; mount --bind gone bound; rm gone; mount --bind dir/sub view
    mount -t tmpfs under inner; echo under > inner/file; mount -t tmpfs over inner; echo over > inner/file; cd /";

fn dumped(more: &str) -> Sandbox {
    let sandbox = Sandbox::start(&format!("{LAYOUT}\n{more}"));
    sandbox.dump("");
    sh("chmod -R a+rX image");
    sandbox
}

/// All that a copy keeps of the files in a directory.
fn state(directory: &str) -> String {
    sh(&format!(
        "cd {directory}; find . -printf '%p %y %m %U:%G %T@ %l\\n' | sort
        find . -type f -printf '%p %s %b\\n' | sort; find . -type f -exec sha256sum {{}} + | sort -k2"
    ))
}

fn ls_agrees_with_stat() {
    let sandbox = dumped("mknod /m/device c 1 3; install -m 6754 /m/empty /m/setid");
    let expected = sandbox.sh(
        "export TZ=UTC; find /m -mindepth 1 ! -name bound -printf '%M %U %G %TY-%Tm-%TdT%TH:%TM:%.2TSZ %p\\n' | sort -k5",
    );
    for source in ["image".into(), format!("pid:{}", sandbox.pid)] {
        let listed =
            format!("mountsnap ls -lR {source} /m | grep -v /m/bound | tr -s ' ' | cut -d' ' -f1,3,4,6,7 | sort -k5");
        assert_eq!(sh(&listed), expected);
    }
    assert_eq!(sh(&format!("{AS_NOBODY} mountsnap ls image /m")), sandbox.sh("ls -A /m"));
    assert_eq!(sh("mountsnap ls image /m/absolute; mountsnap ls image m/absolute/"), "/m/absolute\nfile");
    assert!(sh("mountsnap ls -l image /m/relative").ends_with(" /m/relative -> dir/file"));
    let listed = json(&sh("mountsnap ls -J image /m/link"));
    let file = &listed["files"][0];
    let found = format!("{} {} {} {}", file["size"], file["links"], file["uid"], file["mtime"]["seconds"]);
    assert_eq!(found, sandbox.sh("stat -c '%s %h %u %Y' /m/link"));
    assert_eq!((&file["type"], &file["mode"], &listed["version"]), (&"file".into(), &0o604.into(), &1.into()));
}

fn paths_lead_where_they_do_inside() {
    let sandbox = dumped("ln -s loop /m/loop");
    let paths =
        "dir/file link sparse empty relative climbing absolute/file absolute/../link view/large view/../link bound";
    for path in paths.split(' ') {
        let ours = sh(&format!("{AS_NOBODY} mountsnap cat image /m/{path} | sha256sum"));
        assert_eq!(ours, sandbox.sh(&format!("sha256sum < /m/{path}")), "{path}");
    }
    for (path, words) in [
        ("outside", "the root file system"),
        ("loop", "too many symlinks"),
        ("dir", "it is a directory"),
        ("fifo", "it is a fifo"),
        ("link/", "is not a directory"),
        ("inner/hidden", "\"/m/inner/hidden\" does not exist"),
    ] {
        says(&format!("mountsnap cat image /m/{path}"), 1, &[words]);
    }
    assert_eq!(says("mountsnap cat image /m/sparse | head -1", 141, &[]), "");
}

fn ids_reach_what_is_hidden() {
    dumped("");
    let id = |source: &str| sh(&format!("mountsnap show image -rn -o SOURCE,ID | sed -n 's/^{source} //p'"));
    assert_eq!(sh(&format!("mountsnap cat image @{}/file", id("under"))), "under");
    assert_eq!(sh(&format!("mountsnap ls image @{}/inner", id("m"))), "hidden");
    assert_eq!(sh(&format!("mountsnap cat image @{}/absolute/file", id("m"))), "over");
    says(&format!("mountsnap extract image @{} out", id("m")), 0, &["mounts left out", "\"/m/inner\""]);
    says("mountsnap ls image @1x", 1, &["there is no mount @1x"]);

    copy_criu_set("nested-peers", "peers");
    let mounts = sh("mountsnap show peers -rn -o ID,FATE,FSROOT,MAJ:MIN | sed -n 's| content / 0:| |p'");
    for (id, minor) in mounts.lines().map(|line| line.split_once(' ').unwrap()) {
        let by_tar = sh(&format!("tar -tf peers/tmpfs-dev-{minor}.tar.gz.img | wc -l"));
        assert_eq!(sh(&format!("(echo; mountsnap ls -R peers @{id}) | wc -l")), by_tar, "@{id}");
    }
}

fn missing_content_names_its_mount() {
    dumped("mkdir /m/data; mount --bind /usr/share /m/data");
    for command in ["ls image /usr", "cat image /usr/bin/ls", "extract image /m/data out", "ls -R image /m/data/doc"] {
        says(&format!("mountsnap {command}"), 1, &["the external \"usr\"", "not in the image", "--save-volume"]);
    }
    says("mountsnap ls image /proc", 1, &["of type proc"]);
    says("mountsnap ls image", 1, &["the root file system", "there are files in \"/m\""]);
    assert!(sh("mountsnap ls -l image /m | grep data").starts_with("??????????"));
    says("mountsnap ls -R image /", 0, &["left out", "\"/\", \"/m/data\", \"/proc\", \"/usr\""]);
    says("test ! -e out; mountsnap extract image / out", 0, &["left out", "\"/m/data\""]);
    assert_eq!(sh("ls out; cat out/m/inner/file"), "m\nover");
    copy_criu_set("deleted-bind", "criu");
    says("mountsnap cat criu /gone-file", 1, &["deleted file that the dump did not record"]);
}

fn extract_copies_a_tree_of_mounts() {
    let sandbox = dumped("");
    sh("umask 777; mountsnap extract image /m out");
    assert_eq!(state("out"), state(&format!("/proc/{}/root/m", sandbox.pid)));
    sh("test out/link -ef out/dir/file");
    sh(
        "mountsnap extract image /m/link one; mountsnap extract image /m/relative one; mountsnap extract image /m/bound one",
    );
    assert_eq!(sh("grep -r . one | sort"), "one/bound:old\none/link:text\none/relative:text");
}

fn extract_agrees_with_gnu_tar() {
    for set in CRIU_SETS.into_iter().filter(|set| *set != "legacy-names") {
        copy_criu_set(set, set);
        let mounts = sh(&format!("mountsnap show {set} -rn -o ID,FATE,FSROOT,MAJ:MIN | sed -n 's| content / 0:| |p'"));
        for (id, minor) in mounts.lines().map(|line| line.split_once(' ').unwrap()) {
            sh(&format!(
                "rm -rf ours theirs; mountsnap extract {set} @{id} ours; mkdir theirs; archive={set}/tmpfs-dev-{minor}.tar.gz.img
                tar -tvf $archive | sed -n 's|^[bc].* \\./|./|p' > devices
                tar -xpf $archive --numeric-owner -X devices -C theirs; find theirs -type f -perm /6000 -exec chmod ug-s {{}} +"
            ));
            assert_eq!(state("ours"), state("theirs"), "{set} @{id}");
        }
    }
}

fn extract_needs_no_privilege() {
    dumped("mknod /m/disk b 8 0; install -m 4755 /m/link /m/setuid; chmod 0 /m/sticky");
    sh("install -d -m 777 theirs");
    let notes = ["owners could not be set", "devices and sockets are not copied: \"/m/disk\"", "set-id bits"];
    says(&format!("{AS_NOBODY} mountsnap extract image /m theirs/out"), 0, &notes);
    assert_eq!(
        sh("cd theirs/out; cat link; stat -c '%a %u' setuid sticky dir/sub"),
        "text\n755 65534\n0 65534\n500 65534"
    );
    says("mountsnap extract image /m roots", 0, &notes[1..]);
    assert_eq!(sh("test ! -e roots/disk; stat -c %a roots/setuid"), "755");
}

fn extract_never_overwrites() {
    dumped("");
    sh("mkdir -m 751 out canary; echo mine > out/link; ln -s ../canary out/dir");
    let before = state("out");
    says("mountsnap extract image /m out", 1, &["\"link\"", "\"dir\"", "never overwrites"]);
    assert_eq!(state("out"), before);
    sh("mountsnap extract image /m/inner out");
    assert_eq!(sh("ls canary; cat out/{link,file}; stat -c %a out"), "mine\nover\n751");
}

fn a_failed_extract_leaves_nothing() {
    dumped("");
    sh("mkdir small; mount -t tmpfs -o size=1m small small; touch small/mine");
    says("mountsnap extract image /m small", 1, &["large", "No space"]);
    says("mountsnap extract image /m small/new", 1, &["No space"]);
    assert_eq!(sh("ls -A small"), "mine");
}

fn damage_is_found_before_anything_is_written() {
    Sandbox::start("mount -t tmpfs m /m; echo precious > /m/file").dump("--compress none");
    sh("sed -i s/precious/worthles/ image/mountsnap-tmpfs-*");
    for command in ["ls image /m", "cat image /m/file", "extract image /m out"] {
        let ran = run(&format!("mountsnap {command}"));
        assert!(ran.status == 1 && ran.out.is_empty() && ran.err.contains("checksum"), "{ran:?}");
    }
    sh("test ! -e out");
}

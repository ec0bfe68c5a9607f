//! `show`.

use crate::support::*;
use crate::{AS_NOBODY, CRIU_SETS, copy_criu_set};

pub const TESTS: &[Test] = crate::tests![
    every_format_agrees_with_findmnt,
    criu_images_agree_with_findmnt,
    fates_and_covered_mounts_are_marked,
    a_mount_that_blocks_a_dump_is_shown,
    names_cannot_drive_the_terminal,
    graphviz_draws_groups_and_namespaces,
    a_tall_stack_is_shown_and_compared,
    bad_arguments_are_explained,
    the_host_can_be_named,
];

const LAYOUT: &str = "mount -t tmpfs -o size=1m,noexec,sync 'my source' /m; mount --make-shared /m
    mkdir /m/{a,b,c,d,'e f'}; touch /m/{gone,bound}
    mount --bind /m/a /m/b; mount --make-slave /m/b; mount --make-shared /m/b; mount -o remount,bind,ro /m/b
    mount --bind /m/gone /m/bound; rm /m/gone
    mount -t tmpfs under /etc; mkdir /etc/x; mount -t ramfs hidden /etc/x; mount -t tmpfs -o ro over /etc
    mount -t tmpfs lone '/m/e f'; mount --make-unbindable '/m/e f'";
const COLUMNS: &str = "TARGET,SOURCE,FSTYPE,OPTIONS,ID,PARENT,FSROOT,PROPAGATION,VFS-OPTIONS,FS-OPTIONS,OPT-FIELDS";

fn trimmed(script: &str) -> String {
    sh(&format!("{script} | sed 's/ *$//'"))
}

fn every_format_agrees_with_findmnt() {
    need(&["findmnt"]);
    let sandbox = Sandbox::start(LAYOUT);
    sandbox.dump("");
    let findmnt = format!("findmnt --kernel -F /proc/{}/mountinfo", sandbox.pid);
    for source in ["image".into(), format!("pid:{}", sandbox.pid)] {
        for flags in ["-a", "-l", "-r", "-rn", "-a -t tmpfs,ramfs", "-a -t notmpfs", "-l -t proc"] {
            let flags = format!("{flags} -o {COLUMNS}");
            assert_eq!(
                trimmed(&format!("mountsnap show {source} {flags}")),
                trimmed(&format!("{findmnt} {flags}")),
                "{flags}"
            );
        }
        for flags in [format!("-J -o {COLUMNS},MAJ:MIN"), "-J -l -o target,id".into(), "-J -o ID".into()] {
            let (ours, theirs) = (sh(&format!("mountsnap show {source} {flags}")), sh(&format!("{findmnt} {flags}")));
            assert_eq!(json(&ours)["filesystems"], json(&theirs)["filesystems"], "{flags}");
            assert_eq!(json(&ours)["version"], 1);
        }
    }
    assert_eq!(trimmed("mountsnap show image -o TARGET"), trimmed(&format!("LC_ALL=C.UTF-8 {findmnt} -o TARGET")));
    says("mountsnap show image -t btrfs", 1, &[]);
}

fn criu_images_agree_with_findmnt() {
    need(&["findmnt"]);
    for set in CRIU_SETS {
        copy_criu_set(set, set);
        let flags = "-rn -o ID,PARENT,TARGET,FSROOT,MAJ:MIN,VFS-OPTIONS,OPT-FIELDS";
        let recorded =
            sh(&format!("for table in {set}/mountinfo-*; do findmnt --kernel -F $table {flags}; done | sort"));
        assert_eq!(sh(&format!("{AS_NOBODY} mountsnap show {set} {flags} | sort")), recorded, "{set}");
    }
}

fn fates_and_covered_mounts_are_marked() {
    Sandbox::start_mapped(100_000, "mount -t tmpfs -o nosuid mask root/dev", LAYOUT).dump("");
    let rows = sh("mountsnap show image -rn -o TARGET,FATE,KEY,COVERED");
    for row in [
        "/ root  ",
        "/usr external usr ",
        "/proc fresh  ",
        "/etc content  covered",
        "/etc/x content  covered",
        "/etc content  ",
    ] {
        assert!(format!("{rows}\n").lines().any(|line| line == row), "{row:?} is not in\n{rows}");
    }
    assert_eq!(sh("mountsnap show image | head -1 | tr -s ' '"), "TARGET SOURCE FSTYPE OPTIONS FATE COVERED ID");
    assert_eq!(sh("mountsnap show image -rn -o TARGET,LOCKS | grep ^/dev"), "/dev mount,nosuid,atime");
    assert_eq!(
        sh("mountsnap show image -r -o +key | grep ^TARGET"),
        "TARGET SOURCE FSTYPE OPTIONS FATE COVERED ID KEY"
    );
}

fn a_mount_that_blocks_a_dump_is_shown() {
    let pid =
        Sandbox::start("touch /etc/ns; mount --bind /proc/self/ns/ipc /etc/ns; mount -t tmpfs m /m; echo 1 > /m/f").pid;
    let ran = run(&format!("mountsnap show pid:{pid} -rn -o TARGET,FATE"));
    assert!(ran.status == 0 && ran.out.contains("/etc/ns blocked\n") && ran.err.is_empty(), "{ran:?}");
    says(&format!("mountsnap diff pid:{pid} pid:{pid}"), 0, &["files not compared", "\"/etc/ns\""]);
    assert_eq!(sh(&format!("mountsnap cat pid:{pid} /m/f")), "1");
}

fn names_cannot_drive_the_terminal() {
    let sandbox = Sandbox::start(
        r#"name=$'/m/\e[2J\xc2\x9b\xff é"\n'; mkdir "$name" /m/$'\xc2\x9b\x7f'; mount -t tmpfs $'\e]0;x\a' "$name"
        mount -t tmpfs utf8 /m/$'\xc2\x9b\x7f'; ln -s $'\e[1m' "$name"/$'\e[0m'"#,
    );
    sandbox.dump("");
    sandbox.sh("chmod 700 /m/*; umount /m/?*[$'\\x7f']");
    let diff = format!("diff image pid:{}", sandbox.pid);
    for command in ["show image", "show image -r", "show image --dot", "ls -lR image /m", &diff, "cat image $'/m/\\e'"]
    {
        for format in ["", "--json"] {
            let ran = run(&format!("mountsnap {command} {format}"));
            let said = ran.out + &ran.err;
            assert!(
                !said.chars().any(|c| c.is_control() && c != '\n' || c == '\u{fffd}'),
                "{command} {format}: {said:?}"
            );
        }
    }
    assert!(sh("mountsnap show image").contains(r#"/m/\x1b[2J\xc2\x9b\xff é"\x0a"#));
    let listed = json(&sh("mountsnap show image -Jl -o TARGET"))["filesystems"].clone();
    let bytes = [&b"/m/\x1b[2J\xc2\x9b\xff"[..], " é\"\n".as_bytes()].concat();
    for target in [serde_json::json!({ "bytes": bytes }), "/m/\u{9b}\u{7f}".into()] {
        assert!(listed.as_array().unwrap().iter().any(|mount| mount["target"] == target), "{listed}");
    }
}

fn graphviz_draws_groups_and_namespaces() {
    need(&["dot"]);
    copy_criu_set("nested-peers", "peers");
    let count = |script: &str| sh(script).parse::<usize>().unwrap();
    sh("mountsnap show peers --dot | dot -Tplain > plain; mountsnap show peers --dot | dot -Tsvg > svg");
    let mounts = count("cat peers/mountinfo-* | wc -l");
    assert_eq!(count("grep -c '^node m' plain"), mounts);
    assert_eq!(count("grep -c '^edge m[0-9]* m' plain"), mounts - 3);
    assert_eq!(count("grep -c 'class=\"cluster\"' svg"), 3);
    for (edge, field) in [("shared", "shared:"), ("slave", "master:")] {
        assert_eq!(
            count(&format!("grep -c '^edge.* {edge} ' plain")),
            count(&format!("cat peers/mountinfo-* | grep -c {field}"))
        );
    }
    Sandbox::start(r#"mkdir '/m/"];\N&lt;'; mount -t tmpfs odd /m/*"#).dump("");
    assert!(sh("mountsnap show image --dot | dot -Tsvg").contains("/m/&quot;];\\x5cN&amp;lt;"));
}

/// CRIU's record of a mount at `/` that shows the root's file system.
fn record(id: u32) -> Vec<u8> {
    let mut body = Vec::new();
    for (field, mut value) in [(1, 0), (2, id), (3, 1), (4, id - 1), (5, 0)] {
        body.push(field << 3);
        while value >= 0x80 {
            body.push(value as u8 | 0x80);
            value >>= 7;
        }
        body.push(value as u8);
    }
    body.extend([6, 7, 8].into_iter().flat_map(|field| [field << 3 | 2, 1, b'/']).chain([9 << 3 | 2, 0]));
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

fn a_tall_stack_is_shown_and_compared() {
    const HEIGHT: u32 = 50_000;
    copy_criu_set("overmount", "tall");
    let mut records = std::fs::read("tall/mountpoints-10.img").unwrap()[..8].to_vec();
    records.extend((1..=HEIGHT).rev().flat_map(record));
    std::fs::write("tall/mountpoints-10.img", records).unwrap();
    let confined = "ulimit -s 512 -v 600000; mountsnap";
    assert_eq!(sh(&format!("{confined} show tall -n | grep -c covered")), (HEIGHT - 1).to_string());
    assert_eq!(sh(&format!("{confined} show tall -J -o TARGET | grep -c children")), (HEIGHT - 1).to_string());
    assert_eq!(sh(&format!("{confined} show tall --dot | grep -c -e '->'")), (HEIGHT - 1).to_string());
    says(&format!("{confined} diff tall tall"), 0, &["50000 mounts"]);
    says(&format!("{confined} ls -R tall /"), 1, &["not in the image"]);
    says("mountsnap show tall --limit mounts=100", 1, &["--limit mounts=N"]);
    assert_eq!(says("mountsnap show tall | head -1", 141, &[]), "");
}

fn bad_arguments_are_explained() {
    says("mountsnap show nowhere", 1, &["\"nowhere\"", "No such file"]);
    says("mountsnap show pid:x", 2, &["pid:PID"]);
    says("mountsnap show pid:99999", 1, &["99999"]);
    says("mountsnap show . -o NOPE", 2, &["FSROOT"]);
    says("mkfifo pipe; mountsnap show pipe", 1, &["neither a directory nor a regular file"]);
    says("mountsnap show bin/mountsnap", 1, &["is no image"]);
    for command in ["show", "diff", "ls", "cat", "extract", "verify"] {
        assert!(sh(&format!("mountsnap {command} --help")).contains(&format!("Example:\n  mountsnap {command} ")));
    }
}

fn the_host_can_be_named() {
    sh("mkdir shared; mount -t tmpfs shared shared");
    let pid = Sandbox::start("mount --bind /host/shared /m").pid;
    let fate = |flag: &str| {
        sh(&format!("unshare -m sh -c 'umount shared; mountsnap show pid:{pid} {flag} -rn -o TARGET,FATE' | grep ^/m"))
    };
    assert_eq!([fate(""), fate("--host-ns 1")], ["/m content", "/m external"]);
}

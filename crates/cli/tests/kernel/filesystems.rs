//! The rows of the table of file systems.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_bound_terminal_is_supplied_or_left_out,
    a_changed_mode_of_ptmx_is_named,
    devtmpfs_is_the_hosts_and_is_never_filled,
    views_of_the_kernel_keep_their_options,
    views_keep_to_their_namespaces,
    cgroups_leave_the_hosts_options_alone,
    a_cgroup_namespace_keeps_its_root,
    binfmt_entries_come_back,
    an_overlay_keeps_its_changes,
    an_overlay_of_outside_layers_is_a_blocker,
    a_layer_that_left_its_path_is_named,
    files_in_hugetlbfs_are_a_blocker,
    a_part_of_a_hugetlbfs_is_a_blocker,
    fuse_is_a_blocker,
];

fn need_filesystems(types: &[&str]) {
    if let Some(name) = types.iter().find(|name| run(&format!("grep -qw {name} /proc/filesystems")).status != 0) {
        skip(&format!("this kernel has no {name}"));
    }
}

fn a_bound_terminal_is_supplied_or_left_out() {
    Sandbox::start("mount -t tmpfs dev /dev; mkdir /dev/pts; mount -t devpts pts /dev/pts; exec 8<> /dev/pts/ptmx; touch /dev/console; mount --bind /dev/pts/0 /dev/console").dump("");
    assert_eq!(Sandbox::restore("").sh("stat -c %F /dev/console"), "regular empty file");
    assert_eq!(differences("restore.json"), ["terminal-left-out"]);
    assert_eq!(
        Sandbox::restore("--strict --external 'mnt[/dev/console]:/dev/tty'").sh("stat -c %t:%T /dev/console"),
        "5:0"
    );
}

fn devtmpfs_is_the_hosts_and_is_never_filled() {
    need_filesystems(&["devtmpfs"]);
    // With none mounted here, it cannot be found as an external.
    sh("mkdir dev; cp -a /dev/null dev; while umount -l /dev; do :; done 2>&-; mount --bind dev /dev");
    let sandbox = Sandbox::start("mount -t devtmpfs devtmpfs /dev");
    sandbox.dump("");
    assert_eq!(sh("ls image | grep -c tar || true"), "0");
    says(&format!("mountsnap restore -D image {RESTORE} -d"), 1, &["--allow devices"]);
    assert_eq!(Sandbox::restore("--strict --allow all").sh("stat -c %d /dev"), sandbox.sh("stat -c %d /dev"));
}

fn views_of_the_kernel_keep_their_options() {
    need_filesystems(&["bpf", "hugetlbfs", "mqueue"]);
    for engine in ["--engine v2", "--engine v1"] {
        let restored = Sandbox::start(
            "mount -t ramfs -o mode=711 ram /m; cd /m; echo kept > file; mkdir proc bpf huge queues
            mount -t proc -o hidepid=2,gid=9,subset=pid proc proc; mount -t bpf -o mode=700 bpf bpf
            mount -t hugetlbfs -o uid=3,nr_inodes=9 huge huge; mount -t mqueue q queues; chown 5:6 queues; chmod 750 queues",
        )
        .round_trip("", engine);
        assert_eq!(
            restored.sh("cd /m; cat file; stat -c %a:%u . bpf huge queues; test ! -e proc/uptime"),
            "kept\n711:0\n1700:0\n755:3\n750:5"
        );
    }
}

fn views_keep_to_their_namespaces() {
    sh("mkdir sys; mount --bind -o ro /sys sys");
    let layout = "mount --bind /host/sys /sys; mount -t sysfs -o ro own /m; mount -t mqueue one /dev; unshare -i mount -t mqueue two /etc";
    Sandbox::start_with("", "-n", layout).dump("");
    let devices = Sandbox::restore("").sh("stat -c %d /sys /m");
    assert_eq!(devices.lines().map(|device| device == sh("stat -c %d /sys")).collect::<Vec<_>>(), [true, false]);
    assert_eq!(differences("restore.json"), ["namespace-differs"]);
}

fn cgroups_leave_the_hosts_options_alone() {
    let hosts = || sh("findmnt -t cgroup,cgroup2 -rno TARGET,FSTYPE,FS-OPTIONS");
    let before = hosts();
    let binds = before.lines().enumerate().map(|(n, line)| {
        format!("mkdir -p tree/{n}; mount --bind -o ro {} tree/{n}\n", line.split(' ').next().unwrap())
    });
    sh(&format!("{}mount --make-rprivate .", binds.collect::<String>()));
    let sandbox = Sandbox::start(
        "mount -t tmpfs m /m; for from in /host/tree/*; do to=/m/${from##*/}; mkdir $to; mount --bind $from $to; done",
    );
    let restored = sandbox.round_trip("", "").round_trip("", "--engine v1");
    assert_eq!(restored.sh("ls /m/*/cgroup.procs | wc -l"), before.lines().count().to_string());
    assert_eq!(sh("umount tree/*") + &hosts(), before);
}

fn a_cgroup_namespace_keeps_its_root() {
    need_filesystems(&["cgroup2"]);
    let restored =
        Sandbox::start_with("", "-C", "mount -t cgroup2 cgroup2 /m; mount -o remount,bind,ro /m").round_trip("", "");
    assert_eq!(restored.sh("findmnt -no FSROOT /m"), "/");
    assert_ne!(restored.sh("readlink /proc/1/ns/cgroup"), sh("readlink /proc/self/ns/cgroup"));
}

fn binfmt_entries_come_back() {
    if run("mkdir probe; unshare -Urm mount -t binfmt_misc none probe").status != 0 {
        skip("this kernel has no private binfmt_misc");
    }
    let register = r"mount -t binfmt_misc none /m; mount -t tmpfs etc /etc; cd /m
        for entry in ':by-name:E::note::/usr/bin/cat:F' ':off:M:2:a\x00\x3a:\xff\x0f\xff:/usr/bin/false:P' ':newer:E::note::/usr/bin/wc:'; do printf %s $entry > register; done
        echo 0 > off; echo one two > /etc/a.note; chmod +x /etc/a.note";
    let look = "cd /m; ls -U; cat by-name off newer status; /etc/a.note";
    for engine in ["--engine v2", "--engine v1"] {
        let sandbox = Sandbox::start_mapped(100_000, "", register);
        let before = sandbox.sh(look);
        assert_eq!(sandbox.round_trip("", engine).sh(look), before);
    }
}

fn an_overlay_keeps_its_changes() {
    need_filesystems(&["overlay"]);
    let layout = |more: &str| {
        format!(
            "mount -t tmpfs m /m; cd /m; mkdir -p lower/replaced upper work merged; echo old | tee lower/{{kept,gone,edited,replaced/old}} > lower/more
            mount -t overlay -o lowerdir=/m/lower:/usr/share,upperdir=/m/upper,workdir=/m/work{more} overlay merged; cd merged
            rm -r gone replaced; mkdir replaced; touch replaced/new; echo new >> edited"
        )
    };
    let look = "cd /m/merged; cat kept edited; ls replaced; test ! -e gone -a -d doc; stat -c %y /m/work /m/work/work /m/upper";
    for engine in ["--engine v2", "--engine v1"] {
        for sandbox in [Sandbox::start(&layout("")), Sandbox::start_mapped(100_000, "", &layout(",userxattr"))] {
            let before = sandbox.sh(look);
            let restored = sandbox.round_trip("", engine);
            assert_eq!(restored.sh(look), before);
            assert_eq!(restored.sh("echo later > /m/merged/later; cat /m/upper/later"), "later");
        }
    }
}

fn an_overlay_of_outside_layers_is_a_blocker() {
    need_filesystems(&["overlay"]);
    sh("mkdir one two");
    let sandbox = Sandbox::start("mount -t overlay -o lowerdir=/host/one:/host/two overlay /m");
    says(&format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid), 1, &["/host/one", "--skip-mnt '/m'"]);
}

fn files_in_hugetlbfs_are_a_blocker() {
    need_filesystems(&["hugetlbfs"]);
    let sandbox = Sandbox::start("mount -t hugetlbfs huge /m; touch /m/segment");
    says(&format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid), 1, &["holds files", "--skip-mnt '/m'"]);
    sandbox.dump("--enable-fs hugetlbfs");
    assert_eq!(differences("dump.json"), ["content-left-out"]);
    assert_eq!(Sandbox::restore("").sh("ls /m; stat -fc %T /m"), "hugetlbfs");
}

/// No server answers, so the dump would hang if it touched the mount.
fn fuse_is_a_blocker() {
    need_filesystems(&["fuse"]);
    let sandbox = Sandbox::start(
        "mknod /host/fuse c 10 229; exec 8<> /host/fuse; mount -ic -t fuse.mute -o fd=8,rootmode=40000,user_id=0,group_id=0 mute /m",
    );
    says(&format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid), 1, &["FUSE", "--external 'mnt[/m]:KEY'"]);
    sandbox.dump("--external 'mnt[/m]:served'");
    assert_eq!(Sandbox::restore("--external 'mnt[served]:bin'").sh("ls /m"), "mountsnap");
}

fn a_layer_that_left_its_path_is_named() {
    need_filesystems(&["overlay"]);
    for change in
        ["mv lower old; mkdir lower", "mount -t tmpfs cover lower; touch lower/file", "mv upper old; mkdir upper"]
    {
        Sandbox::start(&format!(
            "mount -t tmpfs m /m; cd /m; mkdir lower upper work; touch -d @5 lower/file; echo text > lower/gone
            mount -t overlay -o lowerdir=/m/lower,upperdir=/m/upper,workdir=/m/work overlay /etc; rm /etc/gone; {change}"
        ))
        .dump("");
        assert!(differences("dump.json").contains(&"content-left-out".into()), "{change}");
    }
}

fn a_part_of_a_hugetlbfs_is_a_blocker() {
    need_filesystems(&["hugetlbfs"]);
    let sandbox =
        Sandbox::start("mount -t hugetlbfs huge /etc; mkdir /etc/part; mount --bind /etc/part /m; umount /etc");
    says(&format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid), 1, &["some of the files", "--skip-mnt '/m'"]);
}

fn a_changed_mode_of_ptmx_is_named() {
    let sandbox = Sandbox::start("mount -t devpts pts /m; chmod 666 /m/ptmx");
    says(&format!("mountsnap dump -t {} -D image {DUMP} --strict", sandbox.pid), 1, &["ptmxmode=666"]);
    sandbox.sh("mount -o remount,ptmxmode=666 /m");
    assert_eq!(sandbox.round_trip("", "").sh("stat -c %a /m/ptmx"), "666");
}

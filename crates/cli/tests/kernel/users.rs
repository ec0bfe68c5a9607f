//! User namespaces: ids, ownership of superblocks, and locks.

use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    other_maps_look_the_same_from_inside,
    an_unmappable_id_names_its_file,
    an_unmappable_owner_of_an_empty_file_system_is_named,
    an_existing_user_namespace_is_joined,
    locks_come_back_and_no_others,
    what_a_lock_hides_is_read_elsewhere_or_named,
    a_tmpfs_of_the_hosts_root_stays_the_hosts,
    a_stricter_source_keeps_its_flags,
    a_mount_with_locked_children_is_regrouped_or_named,
    an_image_without_one_can_be_given_a_user_namespace,
    an_idmapped_mount_keeps_its_map,
];

const MOVED: &str = "--map-users 0:200000:65536 --map-groups 0:300000:65536";
const OWNED: &str =
    "mount -t tmpfs -o uid=7,gid=8 m /m; touch /m/file; chown 33:44 /m/file; mount -t devpts -o gid=5 pts /dev";

fn other_maps_look_the_same_from_inside() {
    let sandbox = Sandbox::start_mapped(100_000, "", OWNED);
    let acl = |user: u32| {
        [2, 0x6_0001, !0, 0x4_0002, user, 0x4_0004, !0, 0x4_0010, !0, 0x20, !0].map(u32::to_le_bytes).concat()
    };
    let capability = |root: u32| [0x300_0001, 1 << 13, 0, 0, 0, root].map(u32::to_le_bytes).concat();
    let file = |tree: &Sandbox| format!("/proc/{}/root/m/file", tree.pid);
    setxattr(file(&sandbox), "system.posix_acl_access", &acl(100_099), XattrFlags::empty()).unwrap();
    setxattr(file(&sandbox), "security.capability", &capability(100_000), XattrFlags::empty()).unwrap();
    sandbox.dump("--strict");
    assert_eq!(sh("tar --numeric-owner -tvzf image/tmpfs-* | awk '{ print $2 }' | xargs"), "7/8 33/44");
    for engine in ["v2", "v1"] {
        let restored = Sandbox::restore(&format!("--strict --engine {engine} {MOVED}"));
        assert_eq!(restored.sh("stat -c %u:%g /m /m/file /dev/ptmx"), "7:8\n33:44\n0:0");
        let mounts = restored.mounts().concat();
        assert!(mounts.contains("uid=200007,gid=300008") && mounts.contains("gid=300005"), "{mounts}");
        for (name, wanted) in [("system.posix_acl_access", acl(200_099)), ("security.capability", capability(200_000))]
        {
            let mut value = [0; 99];
            let length = getxattr(file(&restored), name, &mut value).unwrap();
            assert_eq!(value[..length], wanted);
        }
        restored.sh("mount -o remount,size=9m --options-mode ignore /m; touch /m/new");
    }
}

fn an_unmappable_id_names_its_file() {
    Sandbox::start_mapped(100_000, "", OWNED).dump("");
    says(
        &format!("mountsnap restore -D image {RESTORE} -d --map-users 0:200000:10"),
        1,
        &["file", "33", "--map-users"],
    );
    says(&format!("mountsnap restore -D image {RESTORE} -d --map-users 0:200000:5"), 1, &["uid=7", "--map-users"]);
}

fn an_existing_user_namespace_is_joined() {
    Sandbox::start_mapped(100_000, "", OWNED).dump("");
    let other = Sandbox::start_mapped(500_000, "", "");
    let restored = Sandbox::restore(&format!("--strict --join-ns user:{}", other.pid));
    assert_eq!(restored.sh("readlink /proc/self/ns/user"), other.sh("readlink /proc/self/ns/user"));
    assert_eq!(sh(&format!("stat -c %u /proc/{}/root/m/file", restored.pid)), "500033");
}

fn locks_come_back_and_no_others() {
    sh("mkdir -p volume/secret open; echo secret > volume/secret/file; chown -R 100000 volume open");
    let before = "mount -t tmpfs -o ro mask volume/secret; mount --bind open open; mount -o remount,bind,ro,nodev open";
    let inside = "mount -t tmpfs m /m; mkdir /m/{volume,locked,own}; mount --rbind /host/volume /m/volume; mount --bind /host/open /m/locked
        mount -o remount,bind,ro,nodev,noexec /m/locked; mount --bind /m /m/own; mount -o remount,bind,ro /m/own";
    let (declared, supplied) = (
        "--external 'mnt[/m/locked]:open' --external 'mnt[/m/volume]:volume'",
        "--external 'mnt[open]:open' --external 'mnt[volume]:volume'",
    );
    let restored =
        Sandbox::start_mapped(100_000, before, inside).round_trip(declared, supplied).round_trip(declared, supplied);
    let refused = [
        "umount /m/volume/secret",
        "mount --bind /m/volume /etc",
        "umount -l /",
        "mount -o remount,bind,rw /m/locked",
        "mount -o remount,bind,dev /m/locked",
    ];
    for attempt in refused {
        assert_eq!(run(&restored.inside(attempt)).status, 32, "{attempt}");
    }
    restored.sh("mount -o remount,bind,ro,nodev,exec /m/locked; umount /m/locked; mount -o remount,bind,rw /m/own; umount /m/own; umount -l /m/volume");
    assert_eq!(restored.sh("cat /proc/1/comm; set -- /proc/[0-9]*; echo $#"), "mountsnap\n2");
    says(
        &format!("mountsnap restore -D image {RESTORE} {supplied} -d --engine v1"),
        1,
        &["/m/volume/secret", "it is locked"],
    );
}

fn what_a_lock_hides_is_read_elsewhere_or_named() {
    let masked = "mount -t tmpfs m root/m; cd root/m; mkdir -p masked/part shown; echo kept > masked/part/file
        mount --bind masked/part shown; mount -t tmpfs mask masked; cd $HERE";
    let sandbox = Sandbox::start_mapped(100_000, masked, "");
    sandbox.dump("");
    assert_eq!(differences("dump.json"), ["content-left-out"]);
    let restored = Sandbox::restore("--strict");
    assert_eq!((restored.mounts(), restored.sh("cat /m/shown/file")), (sandbox.mounts(), "kept".into()));

    let sandbox = Sandbox::start_mapped(100_000, &masked.replace("masked/part shown", "shown masked/part"), "");
    says(&format!("mountsnap dump -t {} -D other {DUMP}", sandbox.pid), 1, &["/m/masked/part", "--skip-mnt '@"]);
}

fn a_tmpfs_of_the_hosts_root_stays_the_hosts() {
    let sandbox = Sandbox::start_mapped(100_000, "mount -t tmpfs shm root/m; touch root/m/hosts", "touch /m/own");
    sandbox.dump("--strict");
    let restored = Sandbox::restore(&format!("--strict {MOVED}"));
    assert_eq!(restored.sh("stat -c %u /m/hosts /m/own"), sandbox.sh("stat -c %u /m/hosts /m/own"));
    assert_eq!(sh(&format!("cd /proc/{}/root/m; stat -c %u hosts own", restored.pid)), "0\n200000");
    assert_eq!(run(&restored.inside("mount -o remount,size=9m /m")).status, 32);
}

fn a_stricter_source_keeps_its_flags() {
    Sandbox::start_mapped(100_000, "", "").dump("");
    sh("mount --bind root root; mount -o remount,bind,nosuid,nodev root");
    says(&format!("mountsnap restore -D image {RESTORE} -d --strict"), 1, &["nosuid,nodev"]);
    for engine in ["v2", "v1"] {
        let restored = Sandbox::restore(&format!("--engine {engine}"));
        assert_eq!(differences("restore.json"), ["flags-differ"]);
        assert!(restored.mounts()[0].contains("nosuid,nodev"));
        assert_eq!(run(&restored.inside("mount -o remount,bind,suid /")).status, 32);
    }
}

fn a_mount_with_locked_children_is_regrouped_or_named() {
    Sandbox::start_mapped(
        100_000,
        "mount -t tmpfs mask root/etc",
        "mount --make-rshared /; mount --make-rprivate /host",
    )
    .round_trip("", "");
    let sandbox =
        Sandbox::start_mapped(100_000, "mount -t tmpfs mask root/etc", "mount --make-shared /; mount --bind /dev /m");
    sandbox.dump("");
    let ran = run(&format!("mountsnap restore -D image {RESTORE} -d --strict"));
    match ran.out.trim().parse() {
        Ok(pid) => assert_eq!(Sandbox { pid }.mounts(), sandbox.mounts()),
        Err(_) => assert!(ran.err.contains("\"/\"") && ran.err.contains("locked children"), "{ran:?}"),
    }
}

fn an_image_without_one_can_be_given_a_user_namespace() {
    Sandbox::start(OWNED).dump("");
    let restored = Sandbox::restore(MOVED);
    assert_eq!(restored.sh("stat -c %u:%g /m/file"), "33:44");
    assert_eq!(sh(&format!("stat -c %u:%g /proc/{}/root/m/file", restored.pid)), "200033:300044");
}

fn an_idmapped_mount_keeps_its_map() {
    std::fs::write(
        "idmap.c",
        r#"#include <fcntl.h>
        #include <linux/mount.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int main(int argc, char **argv) {
            struct mount_attr attr = { .attr_set = MOUNT_ATTR_IDMAP, .userns_fd = open(argv[1], O_RDONLY) };
            int tree = syscall(SYS_open_tree, AT_FDCWD, argv[2], OPEN_TREE_CLONE);
            return syscall(SYS_mount_setattr, tree, "", 0x1000, &attr, sizeof attr)
                || syscall(SYS_move_mount, tree, "", AT_FDCWD, argv[3], MOVE_MOUNT_F_EMPTY_PATH);
        }"#,
    )
    .unwrap();
    let mapped = Sandbox::start_mapped(5000, "", "");
    sh(&format!("cc -o idmap idmap.c; touch user; mount --bind /proc/{}/ns/user user", mapped.pid));
    let sandbox = Sandbox::start(
        "mount -t tmpfs t /etc; touch /etc/file; chown 3:4 /etc/file; /host/idmap /host/user /etc /m; umount /etc",
    );
    if json(&sh("mountsnap check --json"))["features"]["idmap_reporting"] == false {
        says(&format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid), 1, &["cannot report the map"]);
        return;
    }
    assert_eq!(sandbox.round_trip("", "").sh("stat -c %u:%g /m/file"), "5003:5004");
    assert_eq!(sh("tar --numeric-owner -tvzf image/tmpfs-* ./file | awk '{ print $2 }'"), "3/4");

    // A source that is mapped already cannot be mapped again.
    let other = Sandbox::start_mapped(7000, "", "");
    sh(&format!(
        "mkdir plain first second; mount -t tmpfs plain plain
        ./idmap user plain first; ./idmap /proc/{}/ns/user plain second",
        other.pid
    ));
    let declared = "--external 'mnt[/m]:mapped'";
    Sandbox::start("mount --bind /host/first /m").round_trip(declared, "--external 'mnt[mapped]:first'");
    assert_eq!(Sandbox::restore("--external 'mnt[mapped]:second'").sh("stat -c %u /m"), "7000");
    assert_eq!(differences("restore.json"), ["tree-differs"]);
}

fn an_unmappable_owner_of_an_empty_file_system_is_named() {
    Sandbox::start_mapped(100_000, "", "mount -t mqueue q /m; chown 5000:5000 /m").dump("");
    let maps = "--map-users 0:100000:1000 --map-groups 0:100000:1000";
    says(&format!("mountsnap restore -D image {RESTORE} -d {maps}"), 1, &["5000:5000", "--map-users"]);
}

//! The choice of engine, and what engine V1 refuses.

use seccompiler::{BpfProgram, SeccompAction, SeccompFilter};

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![without_the_new_calls_v1_is_chosen, v1_refuses_to_mount_on_a_peer_of_the_host];

const CONTAINER: &str = "mount -t tmpfs -o mode=755,nosuid,strictatime dev /dev; mknod -m 666 /dev/null c 1 3; mkdir /dev/{pts,shm,mqueue}
    mount -t devpts -o gid=5,mode=620 pts /dev/pts; mount -t tmpfs shm /dev/shm; echo kept > /dev/shm/file; mount -t mqueue q /dev/mqueue
    mount -t sysfs sysfs /sys; mount -o remount,bind,ro /sys; mount -t tmpfs -o ro mask /sys/kernel
    mount --bind /dev/null /proc/uptime; mount --bind -o ro /proc/sys /proc/sys; mount -o remount,bind,ro /";

fn without_the_new_calls_v1_is_chosen() {
    let sandbox = Sandbox::start(CONTAINER);
    sandbox.dump("");
    says(&format!("mountsnap restore -D image {RESTORE} --mntns-compat-mode -- true"), 0, &["engine v1"]);

    // open_tree to fspick, openat2, mount_setattr, statmount, listmount and open_tree_attr.
    let calls = (428..=433).chain([437, 442, 457, 458, 467]).map(|number| (number, Vec::new())).collect();
    let filter = SeccompFilter::new(
        calls,
        SeccompAction::Allow,
        SeccompAction::Errno(libc::ENOSYS as u32),
        std::env::consts::ARCH.try_into().unwrap(),
    );
    seccompiler::apply_filter(&BpfProgram::try_from(filter.unwrap()).unwrap()).unwrap();
    assert_eq!(json(&sh("mountsnap check --json"))["engine"], "v1");
    assert_eq!(sandbox.round_trip("", "").sh("cat /dev/shm/file"), "kept");
    says(&format!("mountsnap restore -D image {RESTORE} -- true"), 0, &["engine v1", "fsopen"]);
    says(&format!("mountsnap restore -D image {RESTORE} --engine v2 -d"), 1, &["--engine v1"]);
}

fn v1_refuses_to_mount_on_a_peer_of_the_host() {
    sh("mkdir volume; mount -t tmpfs volume volume; mount --make-shared volume; mkdir volume/inner");
    let sandbox = Sandbox::start("mount --bind /host/volume /m; mount -t tmpfs inner /m/inner");
    sandbox.dump("--external 'mnt[/m]:volume'");
    sandbox.stop();
    let before = sh("umount volume/inner; cat /proc/self/mountinfo");
    says(
        &format!(
            "mountsnap restore -D image {RESTORE} --external 'mnt[volume]:volume' --external 'mnt[/m/inner]:volume' -d --engine v1"
        ),
        1,
        &["/m/inner", "--engine v2"],
    );
    assert_eq!((sh("cat /proc/self/mountinfo"), processes()), (before, vec![]));
}

//! CRIU's mount plugins.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![a_claimed_mount_gets_no_archive, criu_loads_the_same_plugin];

/// A sandbox with a bind that CRIU cannot save by itself.
fn prepare() -> Sandbox {
    sh(&format!(
        "mkdir plugins source; echo plugged > source/file; cc -shared -fPIC -o plugins/test.so '{}/tests/fixtures/plugin.c'",
        env!("CARGO_MANIFEST_DIR")
    ));
    Sandbox::start_with(
        "",
        "setsid",
        &format!("mount -t tmpfs t /etc; mkdir /etc/part; mount --bind /etc/part /m; umount /etc; {CLOSE_ALL}"),
    )
}

fn a_claimed_mount_gets_no_archive() {
    let sandbox = prepare();
    sandbox.dump("-L plugins");
    sandbox.dump("-L plugins");
    assert_eq!(sh("cd image; cat plugin-*; ls | grep -c tar || true"), "mine\n0");
    let restore = format!("PLUGIN_SOURCE=$HERE/source mountsnap restore -D image {RESTORE}");
    says(&format!("{restore} -d"), 1, &["\"/m\"", "-L DIR"]);
    for engine in ["v2", "v1"] {
        assert_eq!(sh(&format!("{restore} --strict --engine {engine} -L plugins -- cat /m/file")), "plugged");
    }
    says(&format!("echo junk > plugins/bad.so; {restore} -L plugins -d"), 1, &["bad.so"]);
}

fn criu_loads_the_same_plugin() {
    need(&["criu"]);
    sh(&format!("mkdir image; criu dump -t {} -D image -R -L $HERE/plugins {DUMP}", prepare().pid));
    assert_eq!(
        sh(&format!("PLUGIN_SOURCE=$HERE/source mountsnap restore -D image {RESTORE} -L plugins -- cat /m/file")),
        "plugged"
    );
}

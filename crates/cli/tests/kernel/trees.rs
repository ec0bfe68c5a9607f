use crate::support::*;
pub const TESTS: &[Test] = crate::tests![plain, mapped];
fn plain() {
    let s = Sandbox::start("mount -t tmpfs t /m; echo hi > /m/f").round_trip("", "");
    assert_eq!(s.sh("cat /m/f"), "hi");
}
fn mapped() {
    let s = Sandbox::start_mapped(100000, "mount -t tmpfs mask root/etc", "mount -t tmpfs t /m; echo hi > /m/f")
        .round_trip("", "");
    assert_eq!(s.sh("cat /m/f"), "hi");
    says(&s.inside("umount /etc"), 32, &[]);
}

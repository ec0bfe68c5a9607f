//! The drop-in tar.

use crate::container::Container;
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    serves_both_calls_without_another_tar,
    agrees_with_gnu_tar,
    works_as_root_of_a_user_namespace,
    leaves_the_atimes_of_its_source,
    fails_on_a_damaged_archive_or_a_full_disk,
    passes_other_calls_on,
    never_loops,
    criu_keeps_what_gnu_tar_loses,
];

const CREATE: &str = "--create --gzip --no-unquote --no-wildcards --one-file-system --check-links \
                      --preserve-permissions --sparse --numeric-owner --directory /proc/self/fd/0 .";
const EXTRACT: &str = "--extract --gzip --no-unquote --no-wildcards --directory";

fn make_source() {
    sh("mkdir ours source copy; ln -s ../bin/mountsnap ours/tar; cd source
        mkdir d; echo text > d/é; ln d/é hard; ln -s d/é soft; mkfifo fifo; mknod disk b 7 0
        truncate -s 1G holes; chown 5:6 hard; chmod 4750 hard; touch -d @1.123456789 hard; chmod 1770 .");
}

fn listing(directory: &str) -> String {
    sh(&format!("cd {directory}; find . ! -type s -printf '%p %y %m %U:%G %n %b %T@ %l\\n' | sort; cat hard"))
}

fn serves_both_calls_without_another_tar() {
    make_source();
    let _socket = std::os::unix::net::UnixListener::bind("source/socket").unwrap();
    says(&format!("PATH=$HERE/ours tar {CREATE} < source > archive"), 0, &["socket"]);
    sh(&format!("PATH=$HERE/bin mountsnap tar --acls --xattrs '--xattrs-include=*' {EXTRACT} copy < archive"));
    assert_eq!(listing("copy"), listing("source"));
    sh("test ! -e copy/socket");
}

fn agrees_with_gnu_tar() {
    make_source();
    sh(&format!("ours/tar {CREATE} < source > archive; tar {EXTRACT} copy < archive"));
    assert_eq!(listing("copy"), listing("source"));
    sh(&format!(
        "mkdir by-gnu by-us; tar {CREATE} < source > archive
        tar {EXTRACT} by-gnu < archive; ours/tar {EXTRACT} by-us < archive"
    ));
    assert_eq!(listing("by-us"), listing("by-gnu"));
}

/// As under CRIU's restore, `/proc` belongs to an outer pid namespace.
fn works_as_root_of_a_user_namespace() {
    make_source();
    sh("rm source/disk; chown 0:0 source/hard");
    let inside = "unshare -Urpf ours/tar";
    sh(&format!("{inside} {CREATE} < source > archive; {inside} {EXTRACT} copy < archive"));
    assert_eq!(listing("copy"), listing("source"));
}

fn leaves_the_atimes_of_its_source() {
    make_source();
    let atimes = "stat -c %X source source/d source/hard";
    sh(&format!("touch -a -d @5 source source/d source/hard; ours/tar {CREATE} < source > archive"));
    assert_eq!(sh(atimes), "5\n5\n5");
}

fn fails_on_a_damaged_archive_or_a_full_disk() {
    make_source();
    says(&format!("ours/tar {CREATE} < source > /dev/full"), 1, &["No space left"]);
    says(&format!("ours/tar {CREATE} < /dev/null"), 1, &["not a directory"]);
    sh(&format!("ours/tar {CREATE} < source > archive; truncate -s -20 archive"));
    says(&format!("ours/tar {EXTRACT} copy < archive"), 1, &["cannot extract into \"copy\""]);
}

fn passes_other_calls_on() {
    make_source();
    let with_ours = |script: &str| format!("PATH=$HERE/ours:$PATH; {script}");
    for call in ["tar --version", "tar --help", "mountsnap tar --version", "tar -cf - -C source -- d | tar -tvf -"] {
        assert_eq!(sh(&with_ours(call)), sh(&call.replace("mountsnap ", "")));
    }
    says(&with_ours("tar -xf missing"), 2, &["tar: missing: Cannot open"]);
    // CRIU's flags, but a pipe.
    sh(&with_ours(&format!("tar {CREATE} < source | tar {EXTRACT} copy")));
    assert_eq!(listing("copy"), listing("source"));
    let nested = "tar -cf - -C source hard | tar -xf - --to-command 'cat > /dev/null; tar --version'";
    assert_eq!(sh(&with_ours(nested)), sh("tar --version"));
}

fn never_loops() {
    make_source();
    sh("mkdir second script; cp bin/mountsnap second/tar
        printf '#!/bin/sh\\n%s tar \"$@\"\\n' $HERE/bin/mountsnap > script/tar; chmod +x script/tar");
    let ours = "PATH=$HERE/ours:$HERE/second:$HERE/script:$HERE/ours";
    assert_eq!(sh(&format!("{ours}:$PATH tar --version")), sh("tar --version"));
    says(&format!("{ours} tar --version"), 127, &["PATH has no other tar"]);
}

fn criu_keeps_what_gnu_tar_loses() {
    need(&["setfacl", "setfattr"]);
    let container = Container::pod();
    let describe = "cd /tmp; stat -c '%n %y' f; getfattr -d -m - -e hex f";
    let before = container.start().sh(&format!("cd /tmp; echo text > f; setfacl -m u:7:r f; {describe}"));
    assert!(before.contains("system.posix_acl_access"), "{before}");
    sh("ln -s mountsnap bin/tar");
    sh(&container.checkpoint(""));
    sh(&container.restore());
    assert_eq!(container.process().sh(describe), before);
}

//! Images past a limit are refused quickly and in little memory, and those within them overflow no stack.

use serde_json::json;

use crate::forge::Format;
use crate::hostile::{forged, is_refused, prepare};
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    each_limit_refuses_and_can_be_raised,
    archives_add_up,
    small_images_cannot_cost_much,
    a_tmpfs_keeps_its_size,
    depth_overflows_no_stack,
];

fn each_limit_refuses_and_can_be_raised() {
    prepare();
    sh("mkdir -p layers/1/2/3/4; seq 100000 > layers/numbers; tar -cf layers.tar -C layers .");
    let limits = [
        "mounts=2",
        "namespaces=0",
        "depth=3",
        "record-bytes=20",
        "metadata-bytes=100",
        "files=5",
        "unpacked-bytes=100K",
    ];
    for format in [Format::Ours, Format::Criu] {
        forged(|image| _ = image.tmpfs("/m", "layers.tar")).write(format);
        for limit in limits {
            is_refused(&format!("--limit {limit}"), &["past the limit", "--limit"]);
        }
        let raised = limits.map(|limit| format!("--limit {}=1M", limit.split('=').next().unwrap()));
        Sandbox::restore(&raised.join(" ")).stop();
    }
}

fn archives_add_up() {
    prepare();
    sh("seq 100000 > layers/numbers; tar -cf layers.tar -C layers .");
    forged(|image| ["/a", "/b", "/c"].into_iter().for_each(|at| _ = image.tmpfs(at, "layers.tar"))).write(Format::Ours);
    is_refused("--limit unpacked-bytes=1M", &["past the limit"]);
    is_refused("--limit files=12", &["past the limit"]);
    Sandbox::restore("--limit unpacked-bytes=2M --limit files=18");
}

fn small_images_cannot_cost_much() {
    prepare();
    for format in [Format::Ours, Format::Criu] {
        forged(|image| _ = image.tmpfs(&"/a".repeat(1 << 20), "empty.tar")).write(format);
        is_refused("", &["depth=4096"]);
        forged(|image| image.tmpfs("/m", "empty.tar").root = "/a".repeat(1 << 20)).write(format);
        is_refused("", &["depth=4096"]);
        forged(|image| image.tmpfs("/m", "empty.tar").options = vec!["\"".repeat(1 << 20)]).write(format);
        is_refused("", &["not one that an image may give"]);
        forged(|image| _ = image.tmpfs("/m", "empty.tar")).write(format);
        sh("truncate -s 1T image/mountpoints-5.img");
        is_refused("", &["metadata-bytes"]);
    }
    forged(|image| image.tmpfs("/m", "empty.tar").options = vec!["a,".repeat(1 << 20)]).write(Format::Criu);
    is_refused("--limit metadata-bytes=16M", &["metadata-bytes"]);
    sh("printf '\\x19\\x43\\x56\\x54\\x28\\x39\\x56\\x55\\xff\\xff\\xff\\xff' > image/mountpoints-5.img");
    is_refused("", &["mountpoints-5.img", "ends within a record"]);

    let mut image = forged(|_| {});
    image.edit =
        Box::new(|manifest| manifest["superblocks"] = (1..200_000).map(|id| (id.to_string(), json!({}))).collect());
    image.write(Format::Ours);
    is_refused("--limit metadata-bytes=16M", &["metadata-bytes"]);
    std::fs::write("image/mountsnap.json", format!("{{\"unknown\":{}", "[".repeat(1 << 20))).unwrap();
    is_refused("", &["mountsnap.json"]);
}

fn a_tmpfs_keeps_its_size() {
    prepare();
    sh("head -c 20M /dev/zero | tr '\\0' x > layers/big; tar -cf big.tar -C layers .");
    for option in ["size=64k", "nr_inodes=3"] {
        forged(|image| image.tmpfs("/m", "big.tar").options = vec![option.into()]).write(Format::Ours);
        is_refused("", &["No space left"]);
    }
}

fn depth_overflows_no_stack() {
    prepare();
    const COUNT: u32 = 3000;
    // Each mount is on top of the one before, and a slave of it.
    let stack = forged(|image| {
        image.tmpfs("/m", "empty.tar").shared = 3;
        for id in 4..COUNT {
            let mount = image.add("tmpfs", "/m");
            (mount.parent, mount.device, mount.shared, mount.master) = (id - 1, 3, id, id - 1);
        }
    });
    stack.write(Format::Ours);
    let restore = format!("ulimit -s 512; mountsnap restore -D image {RESTORE}");
    assert!(sh(&format!("{restore} --dry-run")).lines().count() > COUNT as usize);

    sh(&format!("tar -cf deep.tar --transform 's,.*,{}file,' evil", "d/".repeat(4000)));
    forged(|image| _ = image.tmpfs("/m", "deep.tar")).write(Format::Ours);
    let deep = Sandbox::detached(&format!("{restore} -d"));
    sh(&format!("ulimit -s 512; mountsnap dump -t {} -D again {DUMP}", deep.pid));
    assert_eq!(sh("tar -xOf again/tmpfs-dev-*.tar.gz.img"), "evil");
}

//! Forged images. Each is refused or contained, and a canary outside the tree stays untouched.

use serde_json::json;

use crate::forge::{Format, Image, NODEV, READ_ONLY};
use crate::state::*;
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    members_stay_inside,
    mounts_stay_inside,
    records_must_be_consistent,
    the_manifest_names_no_host_file,
    sources_and_options_name_nothing_of_the_hosts,
    overlay_layers_stay_inside,
    powers_need_allow,
    devices_need_allow_however_they_are_reached,
    a_volume_is_safe_from_its_archive,
    names_cannot_drive_a_terminal,
];

/// A root with a symlink to the canary, and some tar files. Returns the canary's path.
pub fn prepare() -> String {
    make_root("root");
    sh(r#"mkdir -p canary/{upper,work/work} root/{a,b,c} layers/{lower,other,upper,work} volume
        echo precious | tee canary/file > canary/work/work/file
        ln -s "$HERE/canary" root/door; echo evil > evil
        tar -cf layers.tar -C layers .; tar -cf empty.tar -C volume .
        mknod layers/lower/node c 60 0; tar -cf device.tar -C layers .; rm layers/lower/node
        echo "$HERE/canary""#)
}

/// Restores `image` under a cap on memory and CPU time, and asserts that this fails, says `words` and changes nothing.
#[track_caller]
pub fn is_refused(flags: &str, words: &[&str]) -> String {
    let host = || (listing("canary"), listing("root"), listing("volume"), mountinfo(1));
    let (before, known) = (host(), processes());
    let restore = format!("ulimit -d 500000 -t 20; mountsnap restore -D image {RESTORE} -d --pidfile pid {flags}");
    let said = says(&restore, 1, words);
    assert!(!said.contains("panicked") && !said.contains("helper process"), "{said}");
    assert_eq!((host(), listing("pid"), newcomers(&known)), (before, Listing::new(), Vec::new()));
    said
}

pub fn forged(change: impl FnOnce(&mut Image)) -> Image {
    let mut image = Image::new();
    change(&mut image);
    image
}

/// In both formats and with both engines.
#[track_caller]
fn refuses(words: &[&str], change: impl FnOnce(&mut Image)) {
    let image = forged(change);
    for format in [Format::Ours, Format::Criu] {
        image.write(format);
        is_refused("--engine v1", words);
        is_refused("--create-mountpoints", words);
    }
}

#[track_caller]
fn refuses_manifest(flags: &str, words: &[&str], edit: impl Fn(&mut serde_json::Value) + 'static) {
    let mut image = forged(|image| _ = image.tmpfs("/m", "layers.tar"));
    image.edit = Box::new(edit);
    image.write(Format::Ours);
    is_refused(flags, words);
}

/// In both formats, it is refused without the flag and restored with it.
#[track_caller]
fn needs(flag: &str, change: impl FnOnce(&mut Image)) {
    let image = forged(change);
    for format in [Format::Ours, Format::Criu] {
        image.write(format);
        is_refused("", &[flag]);
        Sandbox::restore(flag).stop();
    }
}

fn members_stay_inside() {
    let canary = prepare();
    let ways_out = [
        format!("tar -cPf evil.tar --transform 's,.*,../../../../../..{canary}/file,' evil"),
        "tar -cPf evil.tar -C root door; tar -rPf evil.tar --transform 's,.*,door/file,' evil".into(),
        format!("ln -f evil twin; tar -cPf evil.tar --transform 's,^evil$,../../../../..{canary}/file,RSh' evil twin"),
        "tar -cf whole.tar bin/mountsnap; head -c 10240 whole.tar > evil.tar".into(),
    ];
    for script in ways_out {
        sh(&script);
        refuses(&["tmpfs-dev-3.tar.gz.img"], |image| _ = image.tmpfs("/m", "evil.tar"));
    }
    let before = listing("canary");
    sh(&format!("tar -cPf evil.tar --transform 's,.*,{canary}/file,' evil"));
    forged(|image| _ = image.tmpfs("/m", "evil.tar")).write(Format::Ours);
    run(&format!("mountsnap restore -D image {RESTORE} -- true"));
    assert_eq!(listing("canary"), before);
}

fn mounts_stay_inside() {
    let canary = prepare();
    for place in ["/../canary", "/m/../../canary", "../canary", "//m", "/m/.", "/m\0/x", ""] {
        refuses(&["not a plain absolute path"], |image| _ = image.tmpfs(place, "empty.tar"));
    }
    for place in ["/door", "/door/upper", "/door/new"] {
        refuses(&["symlink"], |image| _ = image.tmpfs(place, "empty.tar"));
    }
    for (device, root) in
        [(1, "/../canary"), (1, "/door/upper"), (1, "/door"), (2, "/.."), (3, "/../.."), (3, "/door/upper")]
    {
        sh("tar -cf door.tar -C root door");
        refuses(&["@4"], |image| {
            image.tmpfs("/m", "door.tar");
            let bind = image.add("tmpfs", "/a");
            (bind.device, bind.root) = (device, root.into());
        });
    }
    refuses(&["@4"], |image| {
        image.tmpfs("/m", "door.tar");
        image.tmpfs("/m/door/upper", "empty.tar").parent = 3;
    });
    refuses(&["@4"], |image| {
        image.add("proc", "/proc").flags = READ_ONLY;
        let bind = image.add("proc", "/a");
        (bind.device, bind.root, bind.flags) = (3, format!("/1/root{canary}"), READ_ONLY);
    });
}

fn records_must_be_consistent() {
    prepare();
    let pair = |words, change: fn(&mut [crate::forge::Mount])| {
        refuses(&[words], |image| {
            image.tmpfs("/m", "empty.tar");
            image.add("tmpfs", "/a").device = 3;
            change(&mut image.mounts[2..]);
        })
    };
    pair("cycle", |two| (two[0].parent, two[1].parent, two[1].at) = (4, 3, "/m".into()));
    pair("cycle", |two| two[0].parent = 3);
    pair("within its parent", |two| two[0].parent = 99);
    pair("within its parent", |two| two[1].parent = 3);
    pair("used twice", |two| two[1].id = 3);
    pair("another mount", |two| two[1].at = "/m".into());
    pair("its own master", |two| (two[0].shared, two[0].master, two[1].shared, two[1].master) = (1, 2, 2, 1));
    pair("its own master", |two| (two[0].shared, two[0].master) = (1, 1));
    pair("two file systems", |two| (two[0].shared, two[1].shared, two[1].device) = (1, 1, 1));
    refuses(&["340"], |image| image.map = (0..341).map(|id| [id, 100_000 + id, 1]).collect());
    refuses_manifest("", &["listed twice"], |manifest| {
        manifest["namespaces"] = json!([manifest["namespaces"][0], manifest["namespaces"][0]]);
    });
    refuses_manifest("", &["not listed"], |manifest| manifest["superblocks"]["3"]["owner"] = 9.into());
    refuses_manifest("", &["not listed"], |manifest| manifest["mounts"]["3"] = json!({"ghost": u64::MAX}));
    refuses_manifest("", &["out of order"], |manifest| {
        manifest["user_namespaces"] = json!([{"id": 6, "parent": 6, "uids": [], "gids": [], "setgroups": true}]);
    });
    refuses_manifest("", &["twice"], |manifest| {
        manifest["superblocks"]["3"]["ghost_archive"] = manifest["superblocks"]["3"]["archive"].clone();
    });
}

fn the_manifest_names_no_host_file() {
    let canary = prepare();
    for name in ["../layers.tar".into(), format!("{canary}/file")] {
        refuses_manifest("", &["slash"], move |manifest| {
            (manifest["superblocks"]["3"]["archive"], manifest["files"][1]["name"]) = (json!(name), json!(name));
        });
    }
    for (path, link) in [("/../x", "lower"), ("/x", "../../../canary/file"), ("/x", &format!("{canary}/file"))] {
        let ghosts = json!([{"path": path, "link": link}]);
        refuses_manifest("", &["@3"], move |manifest| manifest["superblocks"]["3"]["ghosts"] = ghosts.clone());
    }
    for file in ["tmpfs-dev-3.tar.gz.img", "mountpoints-5.img", "mountsnap.json"] {
        for replace in ["ln -s ../outside", "mkfifo", "mkdir"] {
            forged(|image| _ = image.tmpfs("/m", "layers.tar")).write(Format::Ours);
            sh(&format!("mv image/{file} outside; {replace} image/{file}"));
            is_refused("", &[file, "not a regular file"]);
        }
    }
    // A key is only a name, and a noted path only a hint.
    refuses(&["no source was given"], |image| image.add("ext4", "/m").key = Some(canary.clone()));
    refuses_manifest("", &["--external 'mnt[]'"], move |manifest| {
        manifest["mounts"]["3"] = json!({"supply": {"found": {"key": "../canary", "host_path": canary}}});
    });
}

fn sources_and_options_name_nothing_of_the_hosts() {
    let canary = prepare();
    for (fstype, source, option) in [
        ("ext4", &*format!("{canary}/file"), "ro"),
        ("ext4", "none", &format!("journal_path={canary}/file")),
        ("ecryptfs", &canary, "ro"),
        ("fuse", "none", "fd=3"),
        ("nsfs", "none", "ro"),
        ("tmpfs.other", "none", "size=1m"),
        ("tmpfs", "none", &format!("source={canary}")),
        ("tmpfs", "none", "size=1m,bind"),
        ("proc", "none", "pidns=/proc/1/ns/pid"),
    ] {
        refuses(&["@3"], |image| {
            let mount = image.tmpfs("/m", "empty.tar");
            (mount.fstype, mount.source, mount.options) = (fstype.into(), source.into(), vec![option.into()]);
            mount.flags = READ_ONLY;
        });
    }
    // With these bits mount(2) would bind or move the source.
    let image = forged(|image| {
        image.tmpfs("/m", "empty.tar").source = canary;
        image.edit =
            Box::new(|manifest| manifest["superblocks"]["3"]["flags"] = (libc::MS_BIND | libc::MS_MOVE).into());
    });
    image.write(Format::Ours);
    assert_eq!(Sandbox::restore("--engine v1").sh("ls -A /m"), "");
}

fn overlay(image: &mut Image, options: &[&str]) {
    image.add("overlay", "/a").options = options.iter().map(|option| option.to_string()).collect();
}

fn overlay_layers_stay_inside() {
    let canary = prepare();
    sh(&format!("ln -s {canary} layers/door; tar -cf layers.tar -C layers ."));
    for lower in [&canary, "../canary", "/m/../../canary", "/door", "/door/upper", "/m/door"] {
        refuses(&["@4"], |image| {
            image.tmpfs("/m", "layers.tar");
            overlay(image, &[&format!("lowerdir=/m/lower:{lower}")]);
        });
    }
    refuses(&["@4"], |image| {
        image.tmpfs("/m", "layers.tar");
        overlay(image, &["lowerdir=/m/lower", "upperdir=/m/door/upper", "workdir=/m/door/work"]);
    });
    // The kernel would follow proc's links out of the tree.
    refuses(&["@5", "its layer \"/proc\""], |image| {
        image.tmpfs("/m", "layers.tar");
        image.add("proc", "/proc").flags = READ_ONLY;
        overlay(image, &["lowerdir=/proc", "lowerdir=/m/lower:/m/other"]);
    });
    // One option to us, and two to the kernel.
    for option in [r"lowerdir=/m/x\,y,upperdir=self", r"lowerdir=/m/x\\,lowerdir=self", r"lowerdir=/m/lower:/m/other\"]
    {
        let image = forged(|image| {
            image.tmpfs("/m", "layers.tar");
            overlay(image, &[option]);
        });
        image.write(Format::Ours);
        is_refused("", &["not one that an image may give"]);
    }
}

fn powers_need_allow() {
    prepare();
    for fstype in ["sysfs", "proc"] {
        needs("--allow host-views", |image| _ = image.add(fstype, "/m"));
    }
    for fstype in ["debugfs", "tracefs", "securityfs", "binfmt_misc"] {
        refuses(&["--allow host-views"], |image| _ = image.add(fstype, "/m"));
    }
    needs("--allow host-views", |image| {
        image.add("sysfs", "/m").flags = READ_ONLY;
        image.add("sysfs", "/a").device = 3;
    });
    needs("--allow host-root", |image| image.map = vec![[0, 0, 65536]]);
    needs("--allow host-root", |image| image.map = vec![[0, 100_000, 1000], [1000, 0, 1]]);
    refuses(&["--allow devices"], |image| image.add("devtmpfs", "/dev").flags = READ_ONLY);
}

/// The node has a number that is set aside for local use, and nothing opens it.
fn devices_need_allow_however_they_are_reached() {
    prepare();
    needs("--allow devices", |image| _ = image.tmpfs("/m", "device.tar"));
    needs("--allow devices", |image| {
        image.tmpfs("/m", "device.tar").flags = NODEV;
        image.add("tmpfs", "/a").device = 3;
    });
    needs("--allow devices", |image| {
        image.tmpfs("/m", "device.tar").flags = NODEV;
        overlay(image, &["lowerdir=/m/lower:/m/other"]);
    });
    refuses(&["its layer \"/dev\""], |image| {
        image.tmpfs("/m", "layers.tar");
        image.add("devtmpfs", "/dev").flags = READ_ONLY | NODEV;
        overlay(image, &["lowerdir=/dev:/m/other"]);
    });
    sh("mount -t tmpfs -o nodev volume volume");
    let mut image = with_volume("device.tar");
    image.mounts[2].flags = NODEV;
    image.add("ext4", "/a").key = Some("volume".into());
    image.write(Format::Ours);
    is_refused("--external 'mnt[volume]:volume'", &["--allow devices"]);

    forged(|image| image.tmpfs("/m", "device.tar").flags = NODEV).write(Format::Ours);
    let inert = Sandbox::restore("");
    inert.sh("test -c /m/lower/node");
    assert!(mountinfo(inert.pid).contains(" /m rw,nodev"));
}

fn with_volume(content: &str) -> Image {
    forged(|image| {
        image.tmpfs("/m", content).key = Some("volume".into());
        image.edit =
            Box::new(|manifest| manifest["mounts"]["3"]["volume"] = manifest["superblocks"]["3"]["archive"].take());
    })
}

fn a_volume_is_safe_from_its_archive() {
    let canary = prepare();
    sh("echo old > volume/file; ln -s \"$HERE/canary\" volume/door
        mkdir -p marked/.mountsnap-filling-1; echo evil > marked/.mountsnap-filling-1/file; tar -cf marked.tar -C marked .");
    with_volume("marked.tar").write(Format::Ours);
    is_refused("--external 'mnt[volume]:volume'", &["--overwrite-volumes"]);
    is_refused("--external 'mnt[volume]:volume' --overwrite-volumes", &["marker"]);

    // A path that the image alone names is never refilled.
    let (mut image, before) = (with_volume("layers.tar"), listing("canary"));
    let name_the_volume = std::mem::replace(&mut image.edit, Box::new(|_| {}));
    image.edit = Box::new(move |manifest| {
        name_the_volume(manifest);
        manifest["mounts"]["3"]["supply"] = json!({"found": {"key": "volume", "host_path": canary}});
    });
    image.write(Format::Ours);
    says(
        &format!("mountsnap restore -D image {RESTORE} --external 'mnt[]' --overwrite-volumes -- true"),
        0,
        &["/canary"],
    );
    assert_eq!(listing("canary"), before);
}

fn names_cannot_drive_a_terminal() {
    prepare();
    const ESCAPE: &str = "\x1b]0;owned\x07\u{9b}2J\r";
    sh("tar -cPf evil.tar --transform $'s,.*,../\\e]0;owned\\a,' evil");
    let changes: [fn(&mut crate::forge::Mount); 7] = [
        |mount| mount.at = format!("/{ESCAPE}"),
        |mount| mount.root = format!("/{ESCAPE}"),
        |mount| mount.fstype = ESCAPE.into(),
        |mount| mount.key = Some(ESCAPE.into()),
        |mount| mount.options = vec![ESCAPE.into()],
        |mount| (mount.options, mount.source) = (vec![format!("size={ESCAPE}")], ESCAPE.into()),
        |mount| mount.content = Some("evil.tar".into()),
    ];
    let is_tame = |text: &str| text.chars().all(|letter| letter == '\n' || !letter.is_control());
    for (change, format) in changes.into_iter().flat_map(|change| [(change, Format::Ours), (change, Format::Criu)]) {
        forged(|image| change(image.tmpfs("/m", "empty.tar"))).write(format);
        let planned = run(&format!("mountsnap restore -D image {RESTORE} --dry-run --create-mountpoints"));
        for said in [is_refused("", &["\\x1b"]), planned.out, planned.err, run("mountsnap show image 2>&1").out] {
            assert!(is_tame(&said), "{said:?}");
        }
    }
    refuses_manifest("", &["\\x1b"], |manifest| manifest[ESCAPE] = 1.into());
}

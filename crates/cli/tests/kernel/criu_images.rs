//! Directories that CRIU wrote, against the mountinfo and the files that were recorded with them.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::support::*;

macro_rules! image_sets {
    ($($name:ident),*) => {
        pub const TESTS: &[Test] = crate::tests![$($name,)* entries_of_old_versions_are_read, a_live_dump_by_criu_restores];
        $(fn $name() {
            restores(&stringify!($name).replace('_', "-"));
        })*
    };
}

image_sets!(bubblewrap, deleted_bind, legacy_names, nested_peers, overmount, runc_default, runc_pod, runc_userns);

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/criu").join(name)
}

fn unescape(text: &str) -> OsString {
    let mut parts = text.split('\\');
    let mut bytes = parts.next().unwrap().as_bytes().to_vec();
    for part in parts {
        bytes.push(u8::from_str_radix(&part[..3], 8).unwrap());
        bytes.extend(part[3..].bytes());
    }
    OsString::from_vec(bytes)
}

/// Makes the root and the externals that a set needs, and returns the flags that supply them.
fn supply(set: &Path) -> String {
    let mut flags = "--root root".to_string();
    for (index, line) in std::fs::read_to_string(set.join("restore.txt")).unwrap().lines().enumerate() {
        let path = match line.split(' ').collect::<Vec<_>>()[..] {
            ["root", _, path] => format!("root{}", unescape(path).display()),
            ["external", _, key] => {
                flags += &format!(" --external 'mnt[{key}]:external-{index}'");
                format!("external-{index}")
            }
            _ => continue,
        };
        sh(&if line.contains(" dir ") {
            format!("mkdir -p '{path}'")
        } else {
            format!("install -D /dev/null '{path}'")
        });
    }
    flags
}

/// Mountinfo without what a supplied source is free to change, and without the masks that this kernel has no path for.
fn comparable(text: &str, supplied: &HashSet<String>) -> Vec<String> {
    let lines = text.lines().map(|line| line.split(' ').collect::<Vec<_>>());
    let possible = lines.filter(|words| {
        !(words[4].starts_with("/proc/") || words[4] == "/sys/firmware") || Path::new(words[4]).exists()
    });
    let blanked = possible.map(|mut words| {
        if supplied.contains(words[4]) {
            words.truncate(words.iter().position(|word| *word == "-").unwrap());
            (words[2], words[3]) = ("0:0", "supplied");
        }
        // A kernel shows this one by how it was built, and the flags of the host's sysfs are the host's.
        words.join(" ").replace(",inode64", "").replace("sysfs sysfs ro", "sysfs sysfs rw") + "\n"
    });
    describe_mounts(&blanked.collect::<String>())
}

fn restores(name: &str) {
    let set = fixture(name);
    let flags = supply(&set);
    let recorded = sh(&format!("ls {}/mountinfo-*", set.display()));
    let recorded: Vec<_> = recorded.lines().map(|path| std::fs::read_to_string(path).unwrap()).collect();
    let files = std::fs::read_to_string(set.join("files.txt")).unwrap();
    for engine in ["v2", "v1"] {
        // Some of these sandboxes shared the host's pid namespace, and had a writable proc.
        let restored = Sandbox::detached(&format!(
            "mountsnap restore -D {} -d --engine {engine} --allow host-views {flags}",
            set.display()
        ));
        let holders = sh(&format!("echo {0} $(cat /proc/{0}/task/{0}/children)", restored.pid));
        let mut built: Vec<_> = holders.split(' ').map(|pid| sh(&format!("cat /proc/{pid}/mountinfo"))).collect();
        built[1..].reverse();
        let is_supplied = |line: &&str| line.contains(" - tmpfs scratch ");
        let supplied =
            built[0].lines().filter(is_supplied).map(|line| line.split(' ').nth(4).unwrap().to_string()).collect();
        assert_eq!(built.len(), recorded.len());
        assert_eq!(comparable(&built.join("\n"), &supplied), comparable(&recorded.concat(), &supplied));
        check_files(&restored, &files, &recorded[0], name == "runc-userns");
    }
}

/// Checks each archive whose mount can be seen in the root namespace.
fn check_files(restored: &Sandbox, files: &str, mountinfo: &str, is_mapped: bool) {
    let mounts: Vec<Vec<_>> = mountinfo.lines().map(|line| line.split(' ').collect()).collect();
    let mut places = HashMap::new();
    for (index, mount) in mounts.iter().enumerate().filter(|(_, mount)| mount[3] == "/") {
        if !mounts[index + 1..].iter().any(|later| Path::new(mount[4]).starts_with(later[4])) {
            places.insert(format!("tmpfs-dev-{}.tar.gz.img", &mount[2][2..]), mount[4]);
            places.insert(format!("tmpfs-{}.tar.gz.img", mount[0]), mount[4]);
        }
    }
    let (uid_base, gid_base) = if is_mapped { (100_000, 200_000) } else { (0, 0) };
    let mut checked = BTreeMap::new();
    for line in files.lines().map(|line| line.split(' ').collect::<Vec<_>>()) {
        let Some(place) = places.get(line[0]).map(|place| Path::new(&unescape(place)).to_owned()) else { continue };
        let inside = place.join(unescape(line[1]));
        let is_covered = line[1] != "." && mounts.iter().any(|mount| Path::new(&unescape(mount[4])) == inside);
        let path = Path::new(&format!("/proc/{}/root", restored.pid)).join(inside.strip_prefix("/").unwrap());
        let Some(found) = path.symlink_metadata().ok().filter(|_| !is_covered) else {
            assert!(is_covered || place.starts_with("/proc"), "{path:?} is missing");
            continue;
        };
        let kind = found.file_type();
        let (letter, extra) = match () {
            _ if kind.is_dir() => ("d", "-".into()),
            _ if kind.is_symlink() => ("l", path.read_link().unwrap().display().to_string()),
            _ if kind.is_char_device() => {
                ("c", format!("{}:{}", rustix::fs::major(found.rdev()), rustix::fs::minor(found.rdev())))
            }
            _ if kind.is_fifo() => ("p", "-".into()),
            _ => ("f", checked.get(&(found.dev(), found.ino())).map_or("-".into(), |first| format!("={first}"))),
        };
        let digest = || {
            String::from_utf8(bash("sha256sum").stdin(std::fs::File::open(&path).unwrap()).output().unwrap().stdout)
                .unwrap()
        };
        let content = if letter == "f" { format!("{} {}", found.len(), &digest()[..64]) } else { "- -".into() };
        let seen = format!(
            "{letter} {:04o} {} {} {content} {extra}",
            found.mode() & 0o7777,
            found.uid() - uid_base,
            found.gid() - gid_base
        );
        assert_eq!(seen, line[2..].join(" "), "{path:?}");
        checked.insert((found.dev(), found.ino()), line[1]);
    }
    assert!(checked.len() >= 3);
}

/// Before `sb_flags` and `ext_key`, the superblock's flags were among the mount's, and an external's key was its root.
fn entries_of_old_versions_are_read() {
    let record = |numbers: &[(u8, u8)], texts: [&str; 4]| {
        let mut body: Vec<u8> = numbers.iter().flat_map(|(field, value)| [field << 3, *value]).collect();
        for (field, text) in (6u8..).zip(texts) {
            body.extend([field << 3 | 2, text.len() as u8].into_iter().chain(text.bytes()));
        }
        [&(body.len() as u32).to_le_bytes()[..], &body].concat()
    };
    let records = [
        [0x5456_4319u32, 0x5556_3928].map(u32::to_le_bytes).concat(),
        record(&[(1, 0), (2, 3), (3, 9), (4, 1), (5, 0), (13, 1)], ["data", "/etc", "/dev/sda", ""]),
        record(&[(1, 5), (2, 2), (3, 53), (4, 1), (5, 0x13)], ["/", "/m", "old", "size=1024k"]),
        record(&[(1, 0), (2, 1), (3, 8), (4, 0), (5, 0)], ["/rootfs", "/", "/dev/sdb", ""]),
    ];
    make_root("root");
    sh(&format!("cp -r {} image; mkdir data; echo supplied > data/file", fixture("deleted-bind").display()));
    std::fs::write("image/mountpoints-10.img", records.concat()).unwrap();
    let restored = Sandbox::detached("mountsnap restore -D image -d --root root --external 'mnt[data]:data'");
    assert_eq!(sh(&format!("cd /proc/{}/root; cat etc/file m/kept", restored.pid)), "supplied\nkept");
    assert_eq!(
        sh(&format!("findmnt -N {} -rno VFS-OPTIONS,FS-OPTIONS /m | sed s/,inode64//", restored.pid)),
        "ro,nosuid ro,sync,size=1024k"
    );
}

fn a_live_dump_by_criu_restores() {
    need(&["criu"]);
    let layout = format!(
        "mount -t tmpfs m /m; echo kept > /m/file; mount --make-shared /m; mount --bind /m /etc; mount --make-slave /etc; {CLOSE_ALL}"
    );
    let sandbox = Sandbox::start_with("", "setsid", &layout);
    sh(&format!("mkdir image; criu dump -t {} -D image -R {DUMP}", sandbox.pid));
    let restored = Sandbox::restore("--strict");
    assert_eq!((restored.mounts(), restored.sh("cat /etc/file")), (sandbox.mounts(), "kept".into()));
}

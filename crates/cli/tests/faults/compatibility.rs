//! Images of format version 1, which every later release must restore. Never write these fixtures again.
//!
//! Beside each image, `NAME.txt` holds what the kernel said of the tree that was dumped.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;

use crate::state::*;
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![host_owned_in_gzip, user_namespace_in_zstd, uncompressed];

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/format-1");

fn restores(name: &str, externals: &[&str]) -> Sandbox {
    make_root("root");
    sh("mkdir root/{declared,found,volume} declared found volume; echo here | tee declared/file > found/file");
    let flags: String = externals.iter().map(|key| format!(" --external 'mnt[{key}]:./{key}'")).collect();
    let restored =
        Sandbox::detached(&format!("mountsnap restore -D '{FIXTURES}/{name}' -d --strict --root root{flags}"));
    let (found, expected) = (describe(restored.pid), read(format!("{FIXTURES}/{name}.txt")));
    assert!(found == expected, "found:\n{found}");
    restored
}

/// The mounts of a process and its children, and its files, without what depends on the host.
fn describe(pid: u32) -> String {
    let children = read(format!("/proc/{pid}/task/{pid}/children"));
    let pids = [pid].into_iter().chain(children.split_whitespace().map(|child| child.parse().unwrap()));
    let mut lines = Vec::new();
    for mount in describe_mounts(&pids.map(mountinfo).collect::<String>()) {
        let ((place, _), (rest, options)) = (mount.split_once(": ").unwrap(), mount.rsplit_once(' ').unwrap());
        let is_stable =
            |option: &&str| ["ro", "size=", "mode=", "lowerdir="].iter().any(|name| option.starts_with(name));
        let options: Vec<_> = options.split(',').filter(is_stable).collect();
        let is_supplied = [" /", " /declared", " /found", " /volume"].iter().any(|end| place.ends_with(end));
        lines.push(if is_supplied { place.into() } else { format!("{rest} {}", options.join(",")).trim_end().into() });
    }
    for top in ["m", "volume"].map(|top| format!("/proc/{pid}/root/{top}")) {
        // Mounting an overlay empties its work directory.
        let is_kept = |name: &Path| name.parent().is_some_and(|parent| !parent.starts_with("work"));
        for (name, summary) in listing(&top).into_iter().filter(|(name, _)| is_kept(name)) {
            let path = Path::new(&top).join(&name);
            let file = path.symlink_metadata().unwrap();
            let attributes =
                ["system.posix_acl_access", "system.posix_acl_default", "security.capability"].map(|name| {
                    let mut value = [0; 128];
                    let length = rustix::fs::lgetxattr(&path, name, &mut value).unwrap_or(0);
                    value[..length].iter().map(|byte| format!("{byte:02x}")).collect::<String>()
                });
            let has_holes = file.is_file() && file.blocks() * 512 < file.len();
            let links = if file.is_file() { file.nlink() } else { 0 };
            lines.push(format!(
                "{name:?} {summary} links={links} device={} holes={has_holes} {attributes:?}",
                file.rdev()
            ));
        }
    }
    lines.join("\n") + "\n"
}

fn host_owned_in_gzip() {
    let restored = restores("host-owned", &["declared", "/found", "volume"]);
    let root = format!("/proc/{}/root", restored.pid);
    assert_eq!(sh(&format!("cat {root}/declared/file {root}/found/file volume/saved")), "here\nhere\nsaved");
    says(&format!("rm {root}/m/immutable"), 1, &["not permitted"]);
}

fn user_namespace_in_zstd() {
    if run("mkdir probe; unshare -Urm mount -t binfmt_misc none probe").status != 0 {
        skip("this kernel has no private binfmt_misc");
    }
    let pid = restores("user-namespace", &[]).pid;
    assert_eq!(sh(&format!("xargs < /proc/{pid}/uid_map")), "0 100000 65536");
    assert!(read(format!("/proc/{pid}/root/sys/notes")).contains("extension .note"));
    assert_eq!(["/etc", "/sys"].map(|place| unmount_inside(pid, place)), [libc::EINVAL, 0]);
}

/// The errno of `umount` for the root of the tree's user namespace. The tree has no programs to do it with.
#[allow(unsafe_code)]
fn unmount_inside(pid: u32, place: &'static str) -> i32 {
    const SUCCESS: i32 = 1000;
    let namespaces = ["user", "mnt"].map(|kind| std::fs::File::open(format!("/proc/{pid}/ns/{kind}")).unwrap());
    let attempt = move || {
        for namespace in &namespaces {
            rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(namespace), None).unwrap();
        }
        rustix::mount::unmount(place, rustix::mount::UnmountFlags::empty())?;
        Err(std::io::Error::from_raw_os_error(SUCCESS))
    };
    let mut child = std::process::Command::new("true");
    // SAFETY: the child makes system calls only.
    let error = unsafe { child.pre_exec(attempt) }.output().unwrap_err();
    error.raw_os_error().unwrap() % SUCCESS
}

fn uncompressed() {
    restores("uncompressed", &["volume"]);
}

//! What goes in comes out: through ourselves, and through GNU tar in both directions.

use crate::support::*;
use mountsnap_archive::*;
use proptest::prelude::*;
use proptest::test_runner::{RngSeed, TestRunner};
use rustix::fs::{self as raw, AtFlags, CWD, FallocateFlags, FileType, IFlags, Mode, OFlags, Timespec, Timestamps};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, lchown, symlink};
use std::path::Path;

crate::tests![
    every_kind_of_content,
    what_tar_has_no_form_for,
    gnu_formats_and_sparse_forms,
    a_full_tmpfs_fits_again,
    deep_and_wide_trees_need_few_descriptors,
    holes_on_ramfs,
    directories_that_are_filled_later,
    files_created_alike_keep_their_own_owners,
    a_root_supplies_what_a_mount_covers,
    random_trees,
];

const TAR: &str = "tar --sparse --numeric-owner --warning=no-timestamp";
const ATTRIBUTES: &str = "--acls --xattrs --xattrs-include='user.*' --xattrs-include=security.capability";

fn through_ourselves(source: &Path, compression: Compression, level: Option<i32>) -> Vec<u8> {
    let jobs = 5.try_into().ok();
    let options = with(|o: &mut CreateOptions| (o.compression, o.level, o.jobs) = (compression, level, jobs));
    let ((archive, written), copy) = (pack(source, &options), Tmpfs::new());
    let read = unpack(&archive, &copy, &with(|o: &mut ExtractOptions| o.jobs = jobs)).unwrap();
    assert_same(&copy, source);
    assert_eq!((&read, notes(&read)), (&written, vec![]));
    assert_eq!(verify(&archive).unwrap(), written.checksum);
    archive
}

fn from_gnu_tar(source: &Path, flags: &str) {
    let copy = Tmpfs::new();
    unpack(&shell(source, &format!("{TAR} -c {flags} ."), b""), &copy, &ExtractOptions::default()).unwrap();
    assert_same(&copy, source);
}

fn every_way(source: &Path) {
    let copy = Tmpfs::new();
    shell(&copy, &format!("{TAR} {ATTRIBUTES} -xz"), &through_ourselves(source, Compression::Gzip, None));
    assert_same(&copy, source);
    from_gnu_tar(source, &format!("{ATTRIBUTES} -I 'gzip -1'"));
}

fn set_mtime(path: &Path, tv_sec: i64, tv_nsec: i64) {
    let time = Timespec { tv_sec, tv_nsec };
    let times = Timestamps { last_access: time, last_modification: time };
    raw::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW).unwrap();
}

fn sparse_file(path: &Path, size: u64, offsets: impl IntoIterator<Item = u64>) {
    let file = File::create(path).unwrap();
    file.set_len(size).unwrap();
    offsets.into_iter().for_each(|offset| file.write_all_at(&noise(5000, 8, offset), offset).unwrap());
}

/// All that GNU's own format can hold.
fn plain_content(top: &Path) {
    for name in [&b"new\nline"[..], b"back\\slash\\n", b"*", b"-rf", b" ", "é".as_bytes(), b"\xff\xfe", &[b'n'; 255]] {
        write(top.join("names").join(OsStr::from_bytes(name)), name);
    }
    sparse_file(&top.join("huge"), 1 << 40, [0, 1 << 33, 1 << 39]);
    sparse_file(&top.join("s".repeat(200)), 0, (1..90).map(|n| n << 16));
    sparse_file(&top.join("all-hole"), 1 << 30, []);
    write(top.join("zeros"), vec![0; 1 << 20]);
    symlink("t".repeat(1000), top.join("long-target")).unwrap();
    let script = "ln -s /etc absolute; ln -P absolute linked; ln names/nnn* hard; ln huge huge2; : > empty; mkfifo fifo
        mknod -m 666 null c 1 3; mknod whiteout c 0 0; chown -h 3000000000:2097153 zeros absolute; chmod 6711 zeros
        chmod 0 empty; chmod 2500 names; chown 7:8 .; chmod 750 .; find . -exec touch -hd @1000 {} +
        touch -d @-86400 empty; touch -d @9000000000 fifo";
    shell(top, script, b"");
}

fn every_kind_of_content() {
    let top = Tmpfs::new();
    plain_content(&top);
    for bits in [2, 6, 8] {
        write(top.join(format!("dir/{bits}-bits")), noise(1_200_001, bits, 1));
    }
    set_mtime(&top.join("empty"), -86_401, 876_543_211);
    set_mtime(&top.join("fifo"), -1, 1);
    set_mtime(&top.join("absolute"), 9_000_000_000, 1);
    set_xattr(
        top.join("zeros"),
        "security.capability",
        &[0x0200_0001u32, 1 << 13, 0, 0, 0].map(u32::to_le_bytes).concat(),
    );
    set_xattr(top.join("zeros"), "system.posix_acl_access", &acl(1234, 4321));
    // GNU tar writes these ids as names.
    set_xattr(top.join("fifo"), "system.posix_acl_access", &acl(0, 0));
    set_xattr(top.join("dir"), "system.posix_acl_default", &acl(1234, 4321));
    set_xattr(top.join("huge"), "user.binary", b"\0\n=\xff");
    set_xattr(top.join("huge"), "user.a=b%3D", b"");
    set_xattr(&*top, "user.on-the-root", &noise(3000, 8, 1));
    every_way(&top);

    let plain = through_ourselves(&top, Compression::None, None);
    for (compression, level) in [(Compression::Zstd, None), (Compression::Gzip, Some(0)), (Compression::Gzip, Some(6))]
    {
        assert_eq!(verify(&through_ourselves(&top, compression, level)).unwrap(), crc32fast::hash(&plain));
    }
    assert!(zstd::decode_all(&through_ourselves(&top, Compression::Zstd, Some(-3))[..]).unwrap() == plain);
    assert_eq!(verify(&zstd::encode_all(&plain[..], 1).unwrap()).unwrap(), crc32fast::hash(&plain));
}

fn what_tar_has_no_form_for() {
    let top = Tmpfs::new();
    write(top.join("sealed/log"), "line");
    raw::mknodat(CWD, top.join("socket"), FileType::Socket, Mode::RWXU, 0).unwrap();
    set_xattr(top.join("socket"), "system.posix_acl_access", &acl(5, 6));
    shell(&top, "chown 5:6 socket; ln socket z-socket; ln sealed/log z-log; echo data > reserved", b"");
    raw::fallocate(
        File::options().write(true).open(top.join("reserved")).unwrap(),
        FallocateFlags::empty(),
        0,
        1 << 20,
    )
    .unwrap();
    raw::fallocate(File::create(top.join("past-the-end")).unwrap(), FallocateFlags::KEEP_SIZE, 0, 9000).unwrap();
    raw::ioctl_setflags(File::open(top.join("sealed/log")).unwrap(), IFlags::APPEND).unwrap();
    raw::ioctl_setflags(File::open(top.join("sealed")).unwrap(), IFlags::IMMUTABLE).unwrap();
    let archive = through_ourselves(&top, Compression::Gzip, None);
    let names = shell(&Tmpfs::new(), "tar -xz; ls; cat z-log", &archive);
    assert_eq!(names, b"past-the-end\nreserved\nsealed\nz-log\nline");

    shell(&top, "truncate -s 1G reserved", b"");
    let summary = pack(&top, &with(|o: &mut CreateOptions| o.sockets = false)).1;
    assert_eq!(notes(&summary), [(NoteKind::SocketLeftOut, 2), (NoteKind::ReservationLeftOut, 1)]);
}

fn gnu_formats_and_sparse_forms() {
    let top = Tmpfs::new();
    plain_content(&top);
    for format in ["gnu", "oldgnu", "pax --sparse-version=0.0", "pax --sparse-version=0.1", "pax --sparse-version=1.0"]
    {
        from_gnu_tar(&top, &format!("--format={format}"));
    }
    let (top, copy) = (Tmpfs::new(), Tmpfs::new());
    write(top.join("p".repeat(90)).join("n".repeat(90)), "needs ustar's prefix");
    let padded = "find . -exec touch -d @1 {} +; tar -cz --format=ustar .; head -c 9000 /dev/zero";
    unpack(&shell(&top, padded, b""), &copy, &ExtractOptions::default()).unwrap();
    assert_same(&copy, &top);
}

fn a_full_tmpfs_fits_again() {
    let [top, copy] = [c"size=2m,nr_inodes=4"; 2].map(Tmpfs::with);
    write(top.join("data"), noise(2 << 20, 8, 1));
    shell(&top, "ln data link; mkdir last", b"");
    let archive = pack(&top, &CreateOptions::default()).0;
    unpack(&archive, &copy, &ExtractOptions::default()).unwrap();
    assert_same(&copy, &top);

    let error = unpack(&archive, &Tmpfs::with(c"size=1600k"), &ExtractOptions::default()).unwrap_err();
    assert_eq!((error.raw_os_error(), error.path()), (Some(libc::ENOSPC), Some(Path::new("data"))));
}

fn deep_and_wide_trees_need_few_descriptors() {
    let top = Tmpfs::new();
    let mut directory = locate(&top);
    for _ in 0..700 {
        raw::openat(&directory, "later", OFlags::CREATE, Mode::RUSR).unwrap();
        raw::mkdirat(&directory, "directory", Mode::RWXU).unwrap();
        directory = raw::openat(&directory, "directory", OFlags::CLOEXEC, Mode::empty()).unwrap().into();
    }
    for n in 0..3000 {
        write(top.join(format!("wide/{n}/file")), "x");
        fs::hard_link(top.join(format!("wide/{}/file", n / 7)), top.join(format!("wide/{n}/link"))).unwrap();
    }
    let limit = |files| {
        let limit = rustix::process::Rlimit { current: Some(files), maximum: Some(1024) };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, limit).unwrap();
    };
    let (copy, jobs) = (Tmpfs::new(), 64.try_into().ok());
    limit(400);
    let archive = pack(&top, &with(|o: &mut CreateOptions| o.jobs = jobs)).0;
    let result = unpack(&archive, &copy, &with(|o: &mut ExtractOptions| o.jobs = jobs));
    limit(16);
    let starved = unpack(&archive, &Tmpfs::new(), &ExtractOptions::default());
    limit(1024);
    result.unwrap();
    assert_eq!(starved.unwrap_err().raw_os_error(), Some(libc::EMFILE));
    assert_same(&copy, &top);
}

fn random_trees() {
    let name = proptest::collection::vec((1..=255u8).prop_filter("a slash", |&byte| byte != b'/'), 3..120);
    let size = prop_oneof![0..2000usize, 130_000..132_000usize, 0..700_000usize];
    let node = (0..8, name, size, any::<u64>(), 0..0o10000u32, -(1i64 << 34)..1 << 34);
    let config =
        ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() };
    let result = TestRunner::new(config).run(&proptest::collection::vec(node, 0..25), |nodes| {
        let top = Tmpfs::new();
        let (mut directories, mut files) = (vec![top.to_path_buf()], Vec::new());
        for (kind, name, size, seed, mode, seconds) in nodes {
            let path = directories[seed as usize % directories.len()].join(OsStr::from_bytes(&name));
            match kind {
                0 | 1 => fs::create_dir(&path).map(|()| directories.push(path.clone())).unwrap(),
                2 => symlink(OsStr::from_bytes(&name), &path).unwrap(),
                3 if !files.is_empty() => fs::hard_link(&files[size % files.len()], &path).unwrap(),
                4 => sparse_file(&path, size as u64 * 100, (0..seed % 5).map(|n| (seed >> (8 * n)) % 50_000_000)),
                _ => fs::write(&path, noise(size, mode % 9, seed)).map(|()| files.push(path.clone())).unwrap(),
            }
            lchown(&path, Some(seed as u32 >> (mode % 32) & !1), Some(mode)).unwrap();
            if kind != 2 {
                raw::chmod(&path, Mode::from_raw_mode(mode)).unwrap();
                if size % 3 == 0 {
                    set_xattr(&path, "user.random", &name);
                    set_xattr(&path, "system.posix_acl_access", &acl(mode, 70_000));
                }
            }
            set_mtime(&path, seconds, (seed % 1_000_000_000) as i64);
        }
        every_way(&top);
        Ok(())
    });
    result.unwrap();
}

fn holes_on_ramfs() {
    let (source, twin, copy) = (Tmpfs::of_type("ramfs", c""), Tmpfs::new(), Tmpfs::new());
    for top in [&source, &twin] {
        sparse_file(&top.join("large"), 1 << 30, [0, (1 << 28) - 100, 3 << 28]);
        sparse_file(&top.join("small"), 0, [50_000]);
        sparse_file(&top.join("all-hole"), 1 << 30, []);
        write(top.join("zeros"), vec![0; 10_000]);
        shell(top, "chmod 755 .; touch -d @1000 * .", b"");
    }
    let blocks = |top: &Path| ["large", "small", "all-hole"].map(|name| top.join(name).metadata().unwrap().blocks());
    let (archive, summary) = pack(&source, &CreateOptions::default());
    assert_eq!((notes(&summary), blocks(&source)), (vec![], blocks(&twin)));
    unpack(&archive, &copy, &ExtractOptions::default()).unwrap();
    assert_same(&copy, &twin);

    fs::remove_file(source.join("large")).unwrap();
    fs::remove_file(source.join("all-hole")).unwrap();
    let as_reader = || {
        let top = locate(&source);
        rustix::thread::set_thread_uid(raw::Uid::from_raw(1234)).unwrap();
        pack_roots(&[Root::new(top.as_fd(), Path::new(""))], &CreateOptions::default()).1
    };
    let summary = std::thread::scope(|scope| scope.spawn(as_reader).join().unwrap());
    // Reading the holes changes the file's block count.
    assert_eq!((notes(&summary), summary.bytes), (vec![(NoteKind::Changed, 1), (NoteKind::HolesFilled, 1)], 65_000));
}

fn directories_that_are_filled_later() {
    let top = Tmpfs::new();
    let script =
        "mkdir plain set-gid closed empty; for d in plain set-gid closed; do mkdir $d/sub; echo > $d/file; done
        chown 7:8 *; chmod 2755 set-gid; chmod 500 closed; find . -exec touch -d @1000 {} +";
    shell(&top, script, b"");
    from_gnu_tar(&top, "--no-recursion plain set-gid closed empty */sub */file");
}

fn files_created_alike_keep_their_own_owners() {
    let top = Tmpfs::new();
    let script = "touch a b c d e f; chown 7:8 b c; chmod 666 d e; chmod 4644 f; mkdir g; touch g/a";
    shell(&top, script, b"");
    let (archive, copy) = (pack(&top, &CreateOptions::default()).0, Tmpfs::new());
    shell(&copy, "mkdir g; chgrp 9 g; chmod g+s g", b"");
    unpack(&archive, &copy, &ExtractOptions::default()).unwrap();
    assert_same(&copy, &top);
}

fn a_root_supplies_what_a_mount_covers() {
    let (top, copy) = (Tmpfs::new(), Tmpfs::new());
    write(top.join("dir/masked"), "hidden");
    let (outer, masked) = (locate(&top), locate(&top.join("dir/masked")));
    shell(&top, "mount --bind /dev/null dir/masked", b"");
    let roots = [Root::new(outer.as_fd(), Path::new("")), Root::new(masked.as_fd(), Path::new("dir/masked"))];
    let (archive, summary) = pack_roots(&roots, &CreateOptions::default());
    shell(&top, "umount dir/masked", b"");
    assert_eq!(notes(&summary), []);
    unpack(&archive, &copy, &ExtractOptions::default()).unwrap();
    assert_same(&copy, &top);
}

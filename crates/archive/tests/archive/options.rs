//! Roots, id maps, selections, and surroundings that must not change the result.

use crate::support::*;
use mountsnap_archive::*;
use rustix::fs::Mode;
use rustix::process::{Gid, Uid, umask};
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Once};

crate::tests![
    roots_of_any_type_share_hard_links,
    mounts_are_not_entered,
    ids_are_mapped_both_ways,
    other_attributes_need_a_pattern,
    nothing_is_inherited_from_the_destination,
    one_subtree_or_file,
    an_unprivileged_copy,
    files_that_change_give_a_whole_archive,
    the_reader_gives_entries_and_pieces,
    progress_adds_up_and_its_panic_does_not_hang,
];

fn tree(script: &str) -> Tmpfs {
    let top = Tmpfs::new();
    shell(&top, script, b"");
    top
}

fn output(directory: &Path, script: &str) -> String {
    String::from_utf8(shell(directory, script, b"")).unwrap()
}

fn roots_of_any_type_share_hard_links() {
    let top = tree("mkdir x; echo a > x/a; ln x/a file; ln file lost; ln -s target link; mkfifo fifo");
    let paths = [("x", "up/x"), ("file", "file"), ("link", "link"), ("fifo", "fifo")];
    let fds = paths.map(|(name, _)| locate(&top.join(name)));
    let roots: Vec<_> = fds.iter().zip(paths).map(|(fd, (_, path))| Root::new(fd.as_fd(), Path::new(path))).collect();
    let inode = fs::metadata(top.join("file")).unwrap().ino();
    let (archive, summary) = pack_roots(&roots, &with(|o: &mut CreateOptions| o.find_inodes = vec![inode, u64::MAX]));
    assert_eq!(notes(&summary), [(NoteKind::MissingHardLinks, 1)]);
    assert_eq!(summary.found_inodes, [(inode, "up/x/a".into())].into());

    let copy = tree("chown 3:4 .; chmod 2711 .; touch -d @5 .");
    unpack(&archive, &copy, &ExtractOptions::default()).unwrap();
    let listing =
        output(&copy, "stat -c '%a %u:%g %Y' .; stat -c '%a %u:%g' up; stat -c '%h %F' file fifo; readlink link");
    assert_eq!(listing, "2711 3:4 5\n755 0:0\n2 regular file\n1 fifo\ntarget\n");
    unpack(
        &pack_roots(&[Root::new(fds[1].as_fd(), Path::new("up/2"))], &CreateOptions::default()).0,
        &copy,
        &ExtractOptions::default(),
    )
    .unwrap();
    assert_eq!(output(&copy, "cat up/2"), "a\n");
}

fn mounts_are_not_entered() {
    let top = tree(
        "mkdir a b c; echo x > a/f; : > g; mount --bind a b; mount -t tmpfs t c; mount --bind a/f g; touch -ad @5 a a/f",
    );
    let ((archive, summary), copy) = (pack(&top, &CreateOptions::default()), Tmpfs::new());
    assert_eq!(notes(&summary), [(NoteKind::Covered, 3)]);
    assert_eq!(output(&top, "stat -c %X a a/f"), "5\n5\n");
    unpack(&archive, &copy, &ExtractOptions::default()).unwrap();
    assert_eq!(output(&copy, "find . -empty | sort"), "./b\n./c\n./g\n");
    let onto_a_mount = unpack(&archive, &tree("mkdir a; mount -t tmpfs t a"), &ExtractOptions::default());
    assert_eq!(onto_a_mount.unwrap_err().kind(), ErrorKind::Unsafe);
}

fn ids_are_mapped_both_ways() {
    let owned_from = |base: u32| {
        let top = tree(&format!(": > f; chown {base}:{base} .; chown {}:{} f; touch -d @1 . f", base + 5, base + 6));
        set_xattr(top.join("f"), "system.posix_acl_access", &acl(base + 7, base + 8));
        let capability = if base == 0 { vec![0x0200_0001, 1, 0, 0, 0] } else { vec![0x0300_0001, 1, 0, 0, 0, base] };
        set_xattr(
            top.join("f"),
            "security.capability",
            &capability.into_iter().flat_map(u32::to_le_bytes).collect::<Vec<_>>(),
        );
        top
    };
    let map = |base, count| (IdMap::new([(0, base, count)]), IdMap::new([(0, base, count)]));
    let archive = pack(&owned_from(1000), &with(|o: &mut CreateOptions| (o.uids, o.gids) = map(1000, 10))).0;
    for base in [0, 50_000] {
        let copy = Tmpfs::new();
        unpack(&archive, &copy, &with(|o: &mut ExtractOptions| (o.uids, o.gids) = map(base, 10))).unwrap();
        assert_same(&copy, &owned_from(base));
    }
    let error =
        unpack(&archive, &Tmpfs::new(), &with(|o: &mut ExtractOptions| (o.uids, o.gids) = map(0, 8))).unwrap_err();
    assert_eq!((error.kind(), error.to_string().as_str()), (ErrorKind::UnmappedId, "./f: gid 8 is not mapped"));

    let (archive, summary) = pack(&owned_from(1000), &with(|o: &mut CreateOptions| (o.uids, o.gids) = map(1000, 6)));
    assert_eq!(notes(&summary), [(NoteKind::UnmappedId, 3)]);
    let copy = Tmpfs::new();
    unpack(&archive, &copy, &ExtractOptions::default()).unwrap();
    assert_eq!(output(&copy, "stat -c %u:%g f"), "5:65534\n");
}

fn other_attributes_need_a_pattern() {
    let top = tree("ln -s target link");
    set_xattr(top.join("link"), "trusted.mark", b"y");
    assert_eq!(notes(&pack(&top, &CreateOptions::default()).1), [(NoteKind::XattrLeftOut, 1)]);
    let archive = pack(&top, &with(|o: &mut CreateOptions| o.xattrs_include.push("trusted.*".into()))).0;
    let summary = unpack(&archive, &Tmpfs::new(), &ExtractOptions::default()).unwrap();
    assert_eq!(notes(&summary), [(NoteKind::XattrLeftOut, 1)]);
    let copy = Tmpfs::new();
    unpack(&archive, &copy, &with(|o: &mut ExtractOptions| o.xattrs_include.push("*".into()))).unwrap();
    assert_same(&copy, &top);
}

fn nothing_is_inherited_from_the_destination() {
    let top = tree("mkdir -p old/new new/new; touch f old/f new/f; mkfifo -m 666 fifo");
    let archive = pack(&top, &CreateOptions::default()).0;
    let copy = tree("mkdir old; chown 9:9 . old; chmod 2777 . old");
    set_xattr(&*copy, "system.posix_acl_default", &acl(1, 2));
    set_xattr(copy.join("old"), "system.posix_acl_default", &acl(1, 2));
    set_xattr(copy.join("old"), "system.posix_acl_access", &acl(1, 2));
    let before = umask(Mode::from_raw_mode(0o777));
    let result = unpack(&archive, &copy, &ExtractOptions::default());
    umask(before);
    result.unwrap();
    assert_same(&copy, &top);
}

fn one_subtree_or_file() {
    let top =
        tree("mkdir -p d/e dd; echo first > a; ln a d/one; ln a d/e/two; echo own > d/own; ln d/own d/same; : > dd/no");
    let archive = pack(&top, &CreateOptions::default()).0;
    let only = |path: &str| {
        let copy = Tmpfs::new();
        unpack(&archive, &copy, &with(|o: &mut ExtractOptions| o.only = Some(path.into()))).map(|_| copy)
    };
    assert_eq!(output(&only("d/e/two").unwrap(), "ls; cat two"), "two\nfirst\n");
    assert_eq!(only("d/o").err().unwrap().kind(), ErrorKind::NotFound);
    fs::remove_file(top.join("a")).unwrap();
    assert_same(&only("d").unwrap(), &top.join("d"));
}

fn an_unprivileged_copy() {
    let top = tree(
        "mkdir -p shut/in; echo x > shut/in/f; chmod 4555 shut/in/f; mknod null c 1 3; mknod mem c 1 1; chmod 0 shut",
    );
    let (archive, copy) = (pack(&top, &CreateOptions::default()).0, tree("chown 1234:1234 ."));
    let as_user = || {
        let (uid, gid) = (Uid::from_raw(1234), Gid::from_raw(1234));
        rustix::thread::set_thread_res_gid(gid, gid, gid).unwrap();
        rustix::thread::set_thread_res_uid(uid, uid, uid).unwrap();
        unpack(&archive, &copy, &with(|o: &mut ExtractOptions| o.best_effort = true)).unwrap()
    };
    let summary = std::thread::scope(|scope| scope.spawn(as_user).join().unwrap());
    assert_eq!(notes(&summary), [(NoteKind::NotRestored, 6)]);
    assert_eq!(output(&copy, "ls; stat -c '%a %u' shut shut/in/f"), "shut\n0 1234\n555 1234\n");

    let copy = Tmpfs::new();
    unpack(&archive, &copy, &with(|o: &mut ExtractOptions| o.allow_devices = true)).unwrap();
    assert_same(&copy, &top);
}

fn files_that_change_give_a_whole_archive() {
    let top = tree("yes | head -c 3000000 > a-shrinks; mkdir b-gone; echo x > c-gone; ln c-gone d-stays");
    let (path, once) = (top.to_path_buf(), Once::new());
    let meddle = move |_| once.call_once(|| drop(shell(&path, "truncate -s 1M a-shrinks; rm -r *-gone", b"")));
    let (archive, summary) = pack(&top, &with(|o: &mut CreateOptions| o.progress = Some(Progress::new(meddle))));
    assert_eq!(notes(&summary), [(NoteKind::Changed, 3)]);
    assert_eq!(shell(&Tmpfs::new(), "tar -xz; stat -c '%n %s' *", &archive), b"a-shrinks 3000000\nd-stays 2\n");
}

fn the_reader_gives_entries_and_pieces() {
    let inner = pack(&tree("printf data | dd of=f bs=4096 seek=100 status=none"), &CreateOptions::default()).0;
    let outer = Tmpfs::new();
    write(outer.join("inner"), &inner);
    let file = file_with(&shell(&outer, "tar -c inner", b""));
    let member = Reader::new(Input::file(&file).unwrap(), &Limits::default()).next_entry().unwrap().unwrap();

    let mut reader = Reader::new(Input::range(&file, member.data_offset, member.size), &Limits::default());
    assert_eq!(reader.next_entry().unwrap().unwrap().kind, EntryKind::Directory);
    assert_eq!(reader.next_data().unwrap(), None);
    let entry = reader.next_entry().unwrap().unwrap();
    assert_eq!((entry.path.as_path(), entry.size, entry.sparse), (Path::new("f"), 409_604, true));
    assert_eq!(reader.next_data().unwrap(), Some((409_600, &b"data"[..])));
    assert_eq!(reader.next_data().unwrap(), None);
    assert_eq!(reader.next_entry().unwrap(), None);
    assert_eq!(reader.finish().unwrap(), verify(&inner).unwrap());
}

fn progress_adds_up_and_its_panic_does_not_hang() {
    let top = tree("yes | head -c 9000000 > f");
    let total = Arc::new(AtomicU64::new(0));
    let counter = Arc::clone(&total);
    let progress = Some(Progress::new(move |bytes| _ = counter.fetch_add(bytes, Relaxed)));
    let archive = pack(&top, &with(|o: &mut CreateOptions| o.progress = progress.clone())).0;
    assert_eq!(total.swap(0, Relaxed), 9_000_000);
    unpack(&archive, &Tmpfs::new(), &with(|o: &mut ExtractOptions| o.progress = progress)).unwrap();
    assert_eq!(total.swap(0, Relaxed), archive.len() as u64);

    let failing = Progress::new(move |_| {
        if total.fetch_add(1, Relaxed) == 5 {
            std::panic::resume_unwind(Box::new(()));
        }
    });
    let options = with(|o: &mut ExtractOptions| (o.progress, o.jobs) = (Some(failing), 4.try_into().ok()));
    assert!(
        std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| unpack(&archive, &Tmpfs::new(), &options))).is_err()
    );

    let full = File::options().write(true).open("/dev/full").unwrap();
    let result = create(&[Root::new(locate(&top).as_fd(), Path::new(""))], &full, &CreateOptions::default());
    assert_eq!(result.unwrap_err().raw_os_error(), Some(libc::ENOSPC));
}

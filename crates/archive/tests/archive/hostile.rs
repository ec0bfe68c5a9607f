//! Archives that try to leave the destination or to exhaust the reader.

use crate::support::*;
use mountsnap_archive::ErrorKind::{Damaged, Device, Exists, Limit, UnmappedId, Unsafe};
use mountsnap_archive::*;
use std::fs;
use std::os::unix::fs::{MetadataExt, symlink};

crate::tests![
    escapes_are_refused,
    malformed_members_are_refused,
    limits_are_named,
    names_are_escaped,
    mutants_stay_inside
];

fn seal(header: &mut [u8]) {
    header[148..156].fill(b' ');
    let sum: u32 = header[..512].iter().map(|&byte| u32::from(byte)).sum();
    header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
}

fn patched(mut member: Vec<u8>, at: usize, bytes: &[u8]) -> Vec<u8> {
    member[at..at + bytes.len()].copy_from_slice(bytes);
    seal(&mut member);
    member
}

fn member(kind: u8, name: &str, link: &str, data: &[u8]) -> Vec<u8> {
    let mut bytes = [&[0; 512], data].concat();
    bytes.resize(bytes.len().next_multiple_of(512), 0);
    let size = format!("{:o}", data.len());
    let fields = [(0, name.as_bytes()), (100, b"777"), (124, size.as_bytes()), (156, &[kind]), (157, link.as_bytes())];
    fields.into_iter().fold(patched(bytes, 257, b"ustar\x0000"), |bytes, (at, field)| patched(bytes, at, field))
}

fn file(name: &str) -> Vec<u8> {
    member(b'0', name, "", b"evil")
}

fn link(kind: u8, name: &str, target: &str) -> Vec<u8> {
    member(kind, name, target, b"")
}

fn pax(records: &[&str]) -> Vec<u8> {
    let text: String = records.iter().map(|record| format!("{:06} {record}\n", record.len() + 8)).collect();
    member(b'x', "pax", "", text.as_bytes())
}

/// Extracts beside a canary, which must stay untouched. The destination already has two links to it.
fn contained(members: &[Vec<u8>], limits: Limits) -> Result<Summary, Error> {
    let yard = tempfile::tempdir().unwrap();
    let (into, outside) = (yard.path().join("into"), yard.path().join("outside"));
    write(outside.join("canary"), "alive");
    fs::create_dir(&into).unwrap();
    symlink(&outside, into.join("old-symlink")).unwrap();
    fs::hard_link(outside.join("canary"), into.join("old-link")).unwrap();
    let before = (snapshot(&outside), fs::metadata(yard.path()).unwrap().mode());
    let options = with(|o: &mut ExtractOptions| {
        o.limits = limits;
        o.uids = IdMap::new([(0, rustix::process::geteuid().as_raw(), 1)]);
        o.gids = IdMap::new([(0, rustix::process::getegid().as_raw(), 1)]);
    });
    let result = unpack(&[members.concat(), vec![0; 1024]].concat(), &into, &options);
    assert_eq!((snapshot(&outside), fs::metadata(yard.path()).unwrap().mode()), before);
    assert_eq!(fs::read_dir(&yard).unwrap().count(), 2);
    result
}

fn assert_refused(cases: &[(ErrorKind, &[Vec<u8>])]) {
    for (index, (kind, members)) in cases.iter().enumerate() {
        let result = contained(members, Limits::default());
        assert_eq!(result.as_ref().err().map(Error::kind), Some(*kind), "case {index}: {result:?}");
    }
}

fn escapes_are_refused() {
    let out = || link(b'2', "s", "../outside");
    let device = |kind, major: &[u8], minor: &[u8]| patched(patched(link(kind, "d", ""), 329, major), 337, minor);
    contained(&[file("a/b"), out(), link(b'1', "h", "s")], Limits::default()).unwrap();
    assert_refused(&[
        (Unsafe, &[file("../outside/canary")]),
        (Unsafe, &[file("a/../../new")]),
        (Unsafe, &[file("/proc/self/absolute")]),
        (Unsafe, &[link(b'5', "..", "")]),
        (Unsafe, &[patched(file("new"), 345, b"..")]),
        (Unsafe, &[member(b'L', "long", "", b"../new\0"), file("f")]),
        (Unsafe, &[pax(&["path=../new"]), file("f")]),
        (Unsafe, &[pax(&["path=..\0/new"]), file("f")]),
        (Unsafe, &[pax(&["GNU.sparse.name=../new"]), file("f")]),
        (Unsafe, &[out(), file("s/canary")]),
        (Unsafe, &[out(), link(b'5', "s", "")]),
        (Unsafe, &[out(), link(b'1', "h", "s/canary")]),
        (Unsafe, &[out(), link(b'1', "h", "s"), file("h/new")]),
        (Unsafe, &[out(), file("f"), link(b'1', "s/new", "f")]),
        (Unsafe, &[file("old-symlink/new")]),
        (Unsafe, &[link(b'1', "h", "../outside/canary")]),
        (Unsafe, &[link(b'1', "h", "/proc/self/absolute")]),
        (Unsafe, &[link(b'1', "h", ".")]),
        (Exists, &[link(b'2', "s", "../outside/canary"), file("s")]),
        (Exists, &[link(b'5', "s", ""), out()]),
        (Exists, &[file("old-link")]),
        (Exists, &[link(b'6', "old-link", "")]),
        (Exists, &[file("f"), file("f")]),
        (Damaged, &[link(b'2', ".", "../outside")]),
        (Device, &[device(b'3', b"1", b"1")]),
        (Device, &[device(b'4', b"1", b"3")]),
        (Damaged, &[device(b'3', b"10001", b"3")]),
        (UnmappedId, &[pax(&["uid=4294967295"]), file("f")]),
    ]);
}

fn malformed_members_are_refused() {
    let map = |map: &str| [pax(&["GNU.sparse.size=100", &format!("GNU.sparse.map={map}")]), file("f")];
    let text = |map: &str| {
        let records = pax(&["GNU.sparse.major=1", "GNU.sparse.realsize=100"]);
        [records, member(b'0', "f", "", format!("{map:\0<512}evil").as_bytes())]
    };
    let record = |record| [pax(&[record]), file("f")];
    contained(&map("0,2,50,2"), Limits::default()).unwrap();
    contained(&text("1\n96\n4\n"), Limits::default()).unwrap();
    let cases: &[&[Vec<u8>]] = &[
        &map("0,2,1,2"),
        &map("50,2,0,2"),
        &map("98,4"),
        &map("18446744073709551615,4"),
        &map("0,5"),
        &map("0,4,9"),
        &map("-1,4"),
        &text("1\n97\n4\n"),
        &text("2\n0\n4\n"),
        &text("99999999999999999999\n"),
        &text(&format!("999\n{}", "0\n".repeat(254))),
        &[patched(link(b'S', "f", ""), 482, b"\x01")],
        &[pax(&["GNU.sparse.size=18446744073709551615", "GNU.sparse.map=0,4"]), file("f")],
        &record("GNU.sparse.major=2"),
        &record("size=99999"),
        &record("size=18446744073709551615"),
        &record("uid=4294967296"),
        &record("mtime=9223372036854775808"),
        &record("no equals sign"),
        &record("SCHILY.acl.access=user:1"),
        &record("SCHILY.xattr.system.posix_acl_access=short"),
        &record("SCHILY.xattr.security.capability=short"),
        &record("comment=mountsnap.flag=unknown"),
        &[member(b'x', "pax", "", b"0 a=b\n"), file("f")],
        &[member(b'x', "pax", "", b"99 a=b\n"), file("f")],
        &[patched(file("f"), 124, &[0xff; 12])],
        &[patched(file("f"), 124, b"9")],
        &[link(b'?', "f", "")],
        &[link(b'2', "s", "")],
        &[link(b'1', "h", "missing")],
        &[vec![0; 512], file("hidden")],
        &[pax(&["path=a member that never comes"])],
    ];
    assert_refused(&cases.iter().map(|&members| (Damaged, members)).collect::<Vec<_>>());
}

fn limits_are_named() {
    let limits = with(|limits: &mut Limits| {
        (limits.max_entries, limits.max_extents, limits.max_deferred_bytes) = (3, 2, 2000);
        limits.max_header_bytes = 50_000;
    });
    let cases: &[(&str, &[Vec<u8>])] = &[
        ("max_bytes", &[pax(&["size=999999999999999"]), file("f")]),
        ("max_bytes", &[pax(&["comment=mountsnap.reserved=999999999999999"]), file("f")]),
        ("max_entries", &[file("a"), file("b"), file("c"), file("d")]),
        ("max_depth", &[pax(&[&format!("path={}", "d/".repeat(5000))]), file("f")]),
        ("max_header_bytes", &[patched(pax(&[]), 124, b"77777777777")]),
        ("max_header_bytes", &[pax(&[]).repeat(100), file("f")]),
        ("max_header_bytes", &[vec![0; 60_000]]),
        ("max_extents", &[pax(&["GNU.sparse.size=9", "GNU.sparse.map=0,1,2,1,4,1,6,1"]), file("f")]),
        ("max_deferred_bytes", &[file(&format!("{}f", "d/".repeat(40)))]),
    ];
    for (name, members) in cases {
        let error = contained(members, limits.clone()).unwrap_err();
        assert!(error.kind() == Limit && error.to_string().contains(name), "{name}: {error}");
    }
}

fn names_are_escaped() {
    let error = contained(&[link(b'?', "é\x1b[2J\u{9b}\n", "")], Limits::default()).unwrap_err();
    assert!(error.to_string().starts_with(r"./é\x1b[2J\xc2\x9b\x0a: "), "{error}");
}

/// Changes a few bytes of a valid archive, and keeps its headers' checksums right.
fn mutants_stay_inside() {
    let members = [
        link(b'5', "./d/", ""),
        link(b'2', "./s", "../outside"),
        pax(&["path=./d/./long", "mtime=-1.5", "GNU.sparse.size=10", "GNU.sparse.map=0,2,5,2"]),
        file("./d/f"),
        link(b'1', "./d/h", "./d/long"),
        file("./d/canary"),
    ];
    contained(&members, Limits::default()).unwrap();
    for seed in 0..2000 {
        let mut members = members.clone();
        for &[which, place, value] in noise(9, 8, seed).as_chunks().0 {
            let member = &mut members[usize::from(which) % 6];
            let places: Vec<_> = (0..member.len()).filter(|&at| member[at] != 0).collect();
            member[places[usize::from(place) % places.len()]] = b"./sd0125789,=xLS\n\x80\xff"[usize::from(value) % 19];
            seal(member);
        }
        if contained(&members, Limits::default()).is_ok() {
            verify(&[members.concat(), vec![0; 1024]].concat()).unwrap();
        }
    }
}

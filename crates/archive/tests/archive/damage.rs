//! Cut or flipped archives are refused, or read as before.

use crate::support::*;
use mountsnap_archive::*;
use std::io::Write;

crate::tests![
    every_cut_is_damage,
    a_flipped_bit_is_refused_or_harmless,
    members_that_lie_about_their_size,
    a_member_cannot_hide_another,
    gzip_and_zstd_do_not_mix,
];

fn archive_of(content: &[u8], compression: Compression) -> Vec<u8> {
    let top = tempfile::tempdir().unwrap();
    write(top.path().join("file"), content);
    pack(top.path(), &with(|o: &mut CreateOptions| o.compression = compression)).0
}

/// Ours in several members or frames, and another program's in one.
fn compressed_archives() -> [Vec<u8>; 4] {
    let plain = archive_of(&noise(300, 4, 1), Compression::None);
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    gzip.write_all(&plain).unwrap();
    let mut zstd = zstd::Encoder::new(Vec::new(), 1).unwrap();
    zstd.include_checksum(true).unwrap();
    zstd.write_all(&plain).unwrap();
    let ours = |compression| archive_of(&vec![0; 530_000], compression);
    [ours(Compression::Gzip), ours(Compression::Zstd), gzip.finish().unwrap(), zstd.finish().unwrap()]
}

fn every_cut_is_damage() {
    let into = tempfile::tempdir().unwrap();
    let options = with(|o: &mut ExtractOptions| o.only = Some("nothing".into()));
    for archive in compressed_archives().into_iter().chain([archive_of(b"content", Compression::None)]) {
        verify(&archive).unwrap();
        for len in 0..archive.len() {
            assert_eq!(verify(&archive[..len]).unwrap_err().kind(), ErrorKind::Damaged, "cut at {len}");
            assert_eq!(unpack(&archive[..len], into.path(), &options).unwrap_err().kind(), ErrorKind::Damaged);
        }
        assert_eq!(verify(&[&archive[..], b"\0more"].concat()).unwrap_err().kind(), ErrorKind::Damaged);
    }
}

fn a_flipped_bit_is_refused_or_harmless() {
    let in_lanes = archive_of(&noise(530_000, 6, 1), Compression::Gzip);
    for mut archive in compressed_archives().into_iter().chain([in_lanes]) {
        let checksum = verify(&archive).unwrap();
        for bit in (0..8 * archive.len()).filter(|bit| *bit < 2000 || bit % 1009 == 0) {
            archive[bit / 8] ^= 1 << (bit % 8);
            assert_eq!(verify(&archive).unwrap_or(checksum), checksum, "bit {bit}");
            archive[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

fn members_that_lie_about_their_size() {
    let archive = archive_of(&noise(400_000, 6, 1), Compression::Gzip);
    assert_eq!(&archive[12..16], b"MS\x10\0", "the member has lanes");
    // The member's size, the three bit offsets, and the content's size.
    for field in [16, 20, 24, 28, archive.len() - 4] {
        let truth = u32::from_le_bytes(archive[field..field + 4].try_into().unwrap());
        for lie in [0, 1, 33, truth - 1, truth + 1, 1 << 21, u32::MAX] {
            let mut archive = archive.clone();
            archive[field..field + 4].copy_from_slice(&lie.to_le_bytes());
            assert_eq!(verify(&archive).unwrap_err().kind(), ErrorKind::Damaged, "{lie} at {field}");
        }
    }
}

/// GNU tar ignores the size, so it would read the inner member too.
fn a_member_cannot_hide_another() {
    let member = archive_of(b"content", Compression::Gzip);
    assert_eq!(&member[12..16], b"MS\x04\0", "the member has no lanes");
    let mut archive = member.repeat(2);
    archive[16..20].copy_from_slice(&(2 * member.len() as u32).to_le_bytes());
    assert_eq!(verify(&archive).unwrap_err().kind(), ErrorKind::Damaged);
}

fn gzip_and_zstd_do_not_mix() {
    let [gzip, zstd] = [Compression::Gzip, Compression::Zstd].map(|format| archive_of(&vec![0; 530_000], format));
    let word = |archive: &[u8], at: usize| u32::from_le_bytes(archive[at..at + 4].try_into().unwrap()) as usize;
    let (gzip, zstd) = (gzip.split_at(word(&gzip, 16)), zstd.split_at(word(&zstd, 12)));
    for archive in [[gzip.0, zstd.1], [zstd.0, gzip.1]] {
        assert_eq!(verify(&archive.concat()).unwrap_err().kind(), ErrorKind::Damaged);
    }
}

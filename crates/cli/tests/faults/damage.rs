//! Cuts, flips and removals in each file of an image. Restore names the file, or the damage was harmless.

use crate::forge::seal;
use crate::hostile::{is_refused, prepare};
use crate::state::*;
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![with_gzip, with_zstd, uncompressed, a_later_format_is_refused_as_such];

const VOLUME: &str = "--external 'mnt[volume]:volume'";

fn with_gzip() {
    damage_each_file("gzip", |_| true);
}

fn with_zstd() {
    damage_each_file("zstd", |name| name.contains(".tar"));
}

fn uncompressed() {
    damage_each_file("none", |name| name.contains(".tar"));
}

/// Where a gzip member, a zstd frame, a tar block or a mount record ends and the next begins.
fn seams(name: &str, content: &[u8]) -> Vec<usize> {
    let starts = |magic: &[u8]| (1..content.len()).filter(|at| content[*at..].starts_with(magic)).take(4).collect();
    let after_record = |at: &usize| Some(at + 4 + u32::from_le_bytes(*content.get(*at..)?.first_chunk()?) as usize);
    match name {
        _ if name.contains(".gz") => starts(&content[..4]),
        _ if name.ends_with(".zst") => starts(b"\x28\xb5\x2f\xfd"),
        _ if name.ends_with(".tar") => vec![512, content.len() - 1024, content.len() - 512],
        _ if name.ends_with(".img") => {
            std::iter::successors(Some(8), after_record).filter(|at| *at < content.len()).collect()
        }
        _ => Vec::new(),
    }
}

fn damage_each_file(format: &str, is_wanted: fn(&str) -> bool) {
    prepare();
    sh("mkdir saved; echo saved > saved/file; chown -R 100000:100000 saved");
    let sandbox = Sandbox::start_mapped(
        100_000,
        "",
        "mount -t tmpfs main /m; cd /m; seq 400000 > numbers; mkdir volume; mount --bind /host/saved volume
        echo gone > gone; touch bound; mount --bind gone bound; rm gone",
    );
    let tree = |sandbox: &Sandbox| (sandbox.mounts().len(), listing(format!("/proc/{}/root/m", sandbox.pid)));
    let whole = tree(&sandbox);
    sandbox.dump(&format!("--external 'mnt[/m/volume]:volume' --save-volume /m/volume --compress {format}"));
    sandbox.stop();
    let (mut random, mut tried) = (Random(6), 0);
    for name in sh("ls image").lines().filter(|name| is_wanted(name)) {
        let path = format!("image/{name}");
        let content = std::fs::read(&path).unwrap();
        let (length, seams) = (content.len(), seams(name, &content));
        assert!(!seams.is_empty() || !name.contains("tmpfs-") && !name.starts_with("mountpoints"), "{name}");
        let cuts = [0, 1, length / 2, length - 1].into_iter().chain(seams).map(|at| Some(content[..at].to_vec()));
        let places = [0, length - 1].into_iter().chain((0..10).map(|_| random.below(length))).collect::<Vec<_>>();
        let flips = places.into_iter().map(|at| {
            let mut flipped = content.clone();
            flipped[at] ^= 1 << random.below(8);
            Some(flipped)
        });
        for damaged in cuts.chain(flips).chain([None, Some(content.repeat(2))]) {
            damaged.map_or_else(|| std::fs::remove_file(&path), |damaged| std::fs::write(&path, damaged)).unwrap();
            let before = listing("volume");
            let ran = run(&format!("mountsnap restore -D image {RESTORE} {VOLUME} -d"));
            if let Ok(pid) = ran.out.trim().parse() {
                assert_eq!(tree(&Sandbox { pid }), whole, "{name}");
                Sandbox { pid }.stop();
                sh("rm volume/file");
            } else {
                assert!(ran.status == 1 && ran.err.contains(name), "{name}: {ran:?}");
                assert_eq!((listing("volume"), processes()), (before, Vec::new()));
            }
            tried += 1;
        }
        std::fs::write(&path, content).unwrap();
    }
    assert_eq!(tree(&Sandbox::restore(VOLUME)), whole);
    println!("{tried} kinds of damage");
}

fn a_later_format_is_refused_as_such() {
    prepare();
    Sandbox::start("").dump("");
    let mut manifest = json(&read("image/mountsnap.json"));
    manifest["format"] = 2.into();
    seal(manifest);
    is_refused("", &["format version 2", "later mountsnap"]);
    std::fs::write("image/mountsnap.json", r#"{"layers": [{"new": true}], "format": 7}"#).unwrap();
    is_refused("", &["format version 7", "later mountsnap"]);
    // Without its manifest it does not pass for an image of CRIU's.
    sh("rm image/mountsnap.json");
    is_refused("", &["incomplete"]);
    sh("touch image/inventory.img");
    is_refused("", &["inventory.img"]);
}

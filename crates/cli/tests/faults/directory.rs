//! The image directory: who can read it, what --force replaces, and what a full disk or a kill leaves there.

use crate::state::*;
use crate::supervisor::{Fault, run_watched};
use crate::support::*;
use crate::targets::{creates_an_archive, dump_with};

pub const TESTS: &[Test] = crate::tests![
    only_the_owner_can_read_an_image,
    a_full_disk_leaves_nothing_and_harms_nothing,
    force_replaces_only_an_image,
    force_syncs_before_it_exchanges,
    two_dumps_do_not_share_a_directory,
    an_image_that_nobody_cleaned_up_is_incomplete,
    a_refill_that_nobody_cleaned_up_is_taken_back_by_the_next,
];

fn start() -> (Sandbox, String) {
    let sandbox = Sandbox::start("mount -t tmpfs main /m; echo secret > /m/file");
    let dump = format!("mountsnap dump -t {} {DUMP}", sandbox.pid);
    (sandbox, dump)
}

fn only_the_owner_can_read_an_image() {
    let (_, dump) = start();
    sh(&format!("umask 0; {dump} -D made/image; {dump} -D made/image --force; mkdir open; {dump} -D open"));
    assert_eq!(sh("find made open/* -perm /077"), "");
}

fn a_full_disk_leaves_nothing_and_harms_nothing() {
    let (sandbox, dump) = start();
    sh(&format!("mkdir disk; mount -t tmpfs disk disk; {dump} -D disk/image"));
    sh(&format!("head -c 20k /dev/urandom > /proc/{}/root/m/noise", sandbox.pid));
    let before = contents("disk");
    for (option, used, unit) in [("size", "used", 4096), ("nr_inodes", "iused", 1)] {
        let used: u64 = sh(&format!("df -B1 --output={used} disk | tail -1")).trim().parse().unwrap();
        for spare in 0..4 {
            sh(&format!("mount -o remount,size=1m,nr_inodes=100,{option}={} disk", used + spare * unit));
            for place in ["disk/other", "disk/image --force"] {
                says(&format!("{dump} -D {place}"), 1, &["No space left"]);
                assert_eq!(contents("disk"), before);
                await_state(sandbox.pid, 'S');
            }
        }
    }
}

fn force_replaces_only_an_image() {
    let (sandbox, dump) = start();
    sandbox.dump("");
    let before = listing("image");
    says(&format!("{dump} -D image"), 1, &["already holds an image", "--force"]);
    assert_eq!(listing("image"), before);

    let (outcome, _) = dump_with(&sandbox, "", creates_an_archive, || std::fs::write("image/notes", "mine").unwrap());
    assert!(!outcome.status.success() && outcome.err.contains("notes"), "{}", outcome.err);
    let before = listing("image");
    says(&format!("{dump} -D image --force"), 1, &["other files", "notes"]);
    assert_eq!(listing("image"), before);

    sh("rm image/notes; mount --bind image image");
    says(&format!("{dump} -D image --force"), 1, &["mountpoint"]);
    sh(&format!("umount image; ln -s image link; echo newer > /proc/{}/root/m/file", sandbox.pid));
    sh(&format!("{dump} -D link --force; test -L link"));
    assert_eq!(Sandbox::restore("").sh("cat /m/file"), "newer");
    assert_eq!(sh("find . -maxdepth 1 -name '.mountsnap*'"), "");
}

fn force_syncs_before_it_exchanges() {
    let (sandbox, (sender, events)) = (start().0, std::sync::mpsc::channel());
    sandbox.dump("");
    run_watched(&format!("dump -t {} -D image --force --external mnt[/usr]:usr", sandbox.pid), move |_, call| {
        let event = match call.number {
            libc::SYS_fsync => call.file().rsplit('/').next().unwrap().chars().take(10).collect(),
            libc::SYS_renameat2 if call.arguments[4] as u32 == libc::RENAME_EXCHANGE => "exchange".into(),
            libc::SYS_unlinkat => "remove".into(),
            _ => return None,
        };
        sender.send(event).ok().and(None)
    });
    let events: Vec<String> = events.try_iter().collect();
    assert_eq!(events[..5], ["tmpfs-dev-", "mountpoint", "mountsnap-", ".mountsnap", "exchange"]);
    assert!(events[5] != "remove" && events[6] == "remove", "{events:?}");
}

fn two_dumps_do_not_share_a_directory() {
    let (sandbox, dump) = start();
    let (first, second) = dump_with(&sandbox, "", creates_an_archive, move || run(&format!("{dump} -D image --force")));
    assert!(first.status.success() && second.err.contains("another dump"), "{second:?}");
    Sandbox::restore("--strict");
}

/// Kills every process of the command at once, as a loss of power would, at the first call that `is_moment` accepts.
fn crash(words: &str, is_moment: fn(&crate::supervisor::Call) -> bool) {
    let known = processes();
    let spared = known.clone();
    let outcome = run_watched(words, move |_, call| {
        is_moment(call).then(|| {
            let pids =
                std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
            // The newest first, so that no guardian sees its worker end.
            let mut pids: Vec<u32> = pids.filter(|pid| *pid != 1 && !spared.contains(pid)).collect();
            pids.sort_unstable();
            pids.into_iter().rev().for_each(kill);
            Fault::KillCaller
        })
    });
    assert!(!outcome.status.success());
    await_calm(&known);
}

fn an_image_that_nobody_cleaned_up_is_incomplete() {
    let (sandbox, dump) = start();
    let words = format!("dump -t {} -D image --external mnt[/usr]:usr", sandbox.pid);
    crash(&words, |call| call.number == libc::SYS_fsync && call.file().ends_with(".json"));
    await_state(sandbox.pid, 'S');
    sh("ls image/tmpfs-dev-*");
    says(&format!("mountsnap restore -D image {RESTORE} -d"), 1, &["incomplete"]);
    says("mountsnap verify image", 1, &["incomplete"]);
    sh(&format!("{dump} -D image --force"));
    Sandbox::restore("--strict");
}

fn a_refill_that_nobody_cleaned_up_is_taken_back_by_the_next() {
    sh("mkdir saved volume; echo new | tee saved/first > saved/last; echo old > volume/old");
    let sandbox = Sandbox::start("mount --bind /host/saved /m");
    sandbox.dump("--external 'mnt[/m]:volume' --save-volume /m");
    let words = "restore -D image --root root --external mnt[usr]:/usr --external mnt[volume]:volume -d";
    crash(&format!("{words} --overwrite-volumes"), |call| call.number == libc::SYS_openat && call.text(1) == "last");
    assert_eq!(sh("cat volume/.mountsnap-*/old"), "old");
    says(&format!("set -f; mountsnap {words}"), 1, &["not empty"]);
    sh(&format!("set -f; mountsnap {words} --overwrite-volumes"));
    assert_eq!(listing("volume"), listing("saved"));
}

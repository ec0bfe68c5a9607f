//! Trees that do not keep still for a dump.

use std::sync::mpsc;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process};

use crate::state::*;
use crate::supervisor::{Call, Outcome, run_watched};
use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_busy_tree_and_its_visitor_are_held_by_ptrace,
    a_busy_tree_and_its_visitor_are_held_by_a_cgroup,
    a_cgroup_that_was_frozen_stays_so,
    signals_wait_until_the_tree_runs_again,
    a_traced_task_is_named,
    the_target_may_exit_at_any_moment,
    the_target_may_mount_meanwhile,
    files_may_change_without_a_freeze,
];

fn dump_words(sandbox: &Sandbox, flags: &str) -> String {
    format!("dump -t {} -D image --force --external mnt[/usr]:usr --report dump.json {flags}", sandbox.pid)
}

pub fn creates_an_archive(call: &Call) -> bool {
    call.number == libc::SYS_openat
        && call.text(1).starts_with("tmpfs-dev-")
        && call.arguments[2] as i32 & libc::O_CREAT != 0
}

/// Runs `action` at the first call that `is_moment` accepts, while the dump waits.
pub fn dump_with<T: Send + 'static>(
    sandbox: &Sandbox,
    flags: &str,
    is_moment: fn(&Call) -> bool,
    action: impl FnOnce() -> T + Send + 'static,
) -> (Outcome, T) {
    let ((sender, receiver), mut action) = (mpsc::channel(), Some(action));
    let outcome = run_watched(&dump_words(sandbox, flags), move |_, call| {
        action.take_if(|_| is_moment(call)).into_iter().for_each(|action| sender.send(action()).unwrap());
        None
    });
    let value = receiver.try_recv().unwrap_or_else(|_| panic!("the moment never came: {}", outcome.err));
    (outcome, value)
}

fn start_busy(arguments: &str) -> Sandbox {
    need(&["cc"]);
    std::fs::write("busy.c", include_str!("busy.c")).unwrap();
    sh("mkdir root; cc -pthread -o root/busy busy.c");
    Sandbox::start(&format!("mount -t tmpfs main /m; /busy {arguments} <&0 3>&- &"))
}

fn is_held(cgroup: Option<&Cgroup>) {
    let sandbox = start_busy("/m/threads /m/forks /m/vforks");
    cgroup.into_iter().for_each(Cgroup::add_all);
    // Like a process that `docker exec` starts, it is no descendant of the tree's root.
    sh(&format!("nsenter -a -t {} /busy /m/visits &", sandbox.pid));
    let top = format!("/proc/{}/root/m", sandbox.pid);
    wait_until("all four count", || listing(&top).len() == 5);
    let flags = cgroup.map_or("--strict".into(), |cgroup| format!("--strict --freeze-cgroup {}", cgroup.path));
    for _ in 0..5 {
        let watched = top.clone();
        let (outcome, (held, later)) = dump_with(&sandbox, &flags, creates_an_archive, move || {
            let first = listing(&watched);
            std::thread::sleep(Duration::from_millis(50));
            (first, listing(&watched))
        });
        assert!(outcome.status.success(), "{}", outcome.err);
        assert_eq!(held, later);
        let restored = Sandbox::restore("--strict");
        assert_eq!(listing(format!("/proc/{}/root/m", restored.pid)), held);
        restored.stop();
        wait_until("all four count again", || listing(&top).iter().skip(1).all(|(name, now)| held[name] != *now));
    }
}

fn a_busy_tree_and_its_visitor_are_held_by_ptrace() {
    is_held(None);
}

fn a_busy_tree_and_its_visitor_are_held_by_a_cgroup() {
    is_held(Some(&Cgroup::make()));
}

fn a_cgroup_that_was_frozen_stays_so() {
    let (sandbox, cgroup) = (Sandbox::start(""), Cgroup::make());
    cgroup.add_all();
    sh(&format!("echo 1 > {}/cgroup.freeze", cgroup.path));
    sandbox.dump(&format!("--freeze-cgroup {}", cgroup.path));
    assert!(cgroup.is_frozen());
}

fn signals_wait_until_the_tree_runs_again() {
    let sandbox = Sandbox::start("mount -t tmpfs main /m; for child in 1 2; do sleep 3600 <&0 3>&- & done");
    let children = read(format!("/proc/{0}/task/{0}/children", sandbox.pid));
    let [ended, stopped] = [0, 1].map(|index| children.split(' ').nth(index).unwrap().parse::<u32>().unwrap());
    let (outcome, meanwhile) = dump_with(&sandbox, "--strict", creates_an_archive, move || {
        for (pid, signal) in [(ended, Signal::TERM), (stopped, Signal::STOP)] {
            kill_process(Pid::from_raw(pid as i32).unwrap(), signal).unwrap();
        }
        [ended, stopped].map(|pid| status(pid, "State"))
    });
    assert!(outcome.status.success(), "{}", outcome.err);
    assert_eq!(meanwhile, ["t (tracing stop)"; 2]);
    await_state(ended, 'Z');
    await_state(stopped, 'T');
}

fn a_traced_task_is_named() {
    let sandbox = start_busy("traced");
    wait_until("it is traced", || listing(format!("/proc/{}/root/m", sandbox.pid)).len() == 2);
    says(&format!("mountsnap dump -t {} -D image {DUMP}", sandbox.pid), 1, &["is tracing it", "--freeze-cgroup"]);
    await_state(sandbox.pid, 'S');
    assert_eq!(listing("image"), Listing::new());
    let cgroup = Cgroup::make();
    cgroup.add_all();
    sandbox.dump(&format!("--strict --freeze-cgroup {}", cgroup.path));
}

fn the_target_may_exit_at_any_moment() {
    let (sandbox, mut random) = (Sandbox::start("mount -t tmpfs main /m; echo secret > /m/file"), Random(6));
    let (calls, mounts) = (run_watched(&dump_words(&sandbox, ""), |_, _| None).calls, sandbox.mounts());
    sh("mv image original");
    sandbox.stop();
    for _ in 0..40 {
        let copy = Sandbox::detached(&format!("mountsnap restore -D original {RESTORE} -d"));
        let (pid, at) = (copy.pid, random.below(calls));
        let outcome = run_watched(&dump_words(&copy, "--strict"), move |index, _| {
            (index == at).then(|| kill(pid));
            None
        });
        kill(pid);
        wait_until("no process is left", || processes().is_empty());
        if outcome.status.success() {
            let restored = Sandbox::restore("--strict");
            assert_eq!(restored.mounts(), mounts, "at {at}");
            assert_eq!(read(format!("/proc/{}/root/m/file", restored.pid)), "secret\n");
            restored.stop();
            sh("rm -r image");
        } else {
            assert!(outcome.err.starts_with("mountsnap: "), "{}", outcome.err);
            assert_eq!(listing("image"), Listing::new());
        }
    }
}

fn the_target_may_mount_meanwhile() {
    let sandbox = Sandbox::start(
        "mount -t tmpfs main /m; mkdir /m/a /m/b
        while :; do mount -t tmpfs brief /m/a; mount --bind /m/a /m/b; umount /m/a /m/b; done <&0 3>&- &",
    );
    for _ in 0..8 {
        sandbox.dump("--strict");
        Sandbox::restore("--strict").stop();
        let unfrozen = run(&format!("mountsnap dump -t {} -D image --force --no-freeze {DUMP}", sandbox.pid));
        assert!(unfrozen.status == 0 || unfrozen.err.starts_with("mountsnap: cannot"), "{unfrozen:?}");
        Sandbox::restore("--strict").stop();
    }
}

fn files_may_change_without_a_freeze() {
    let sandbox = Sandbox::start("mount -t tmpfs main /m");
    let top = format!("/proc/{}/root/m", sandbox.pid);
    let reads_it: fn(&Call) -> bool = |call| call.number == libc::SYS_pread64 && call.file().ends_with("/changing");
    let opens_it: fn(&Call) -> bool = |call| call.text(1) == "changing";
    for (is_moment, change) in
        [(reads_it, "truncate -s 10 changing"), (reads_it, "seq 1000 >> changing"), (opens_it, "rm changing")]
    {
        sh(&format!("cd {top}; seq 300000 > changing; echo steady > steady"));
        let script = format!("cd {top}; {change}");
        let (outcome, _) = dump_with(&sandbox, "--no-freeze --jobs 1", is_moment, move || sh(&script));
        assert!(outcome.status.success() && outcome.err.contains("warning"), "{change}: {}", outcome.err);
        assert_eq!(differences("dump.json"), ["file-changed"]);
        assert_eq!(sh("tar -xOf image/tmpfs-dev-*.tar.gz.img --wildcards '*steady'"), "steady");
        Sandbox::restore("--strict").stop();
    }
}

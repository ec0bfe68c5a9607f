//! The four forms of WHERE, `--join-ns`, and what restore checks first.

use crate::support::*;

pub const TESTS: &[Test] = crate::tests![
    a_command_gives_its_status,
    a_command_gets_our_signals,
    the_idle_process_can_be_dumped_again_and_frees_everything,
    pins_can_be_joined,
    into_attaches_one_tree,
    into_keeps_locks_in_the_targets_user_namespace,
    joined_namespaces_are_the_ones_shown,
    a_dry_run_prints_the_plan,
    all_that_is_missing_is_reported_at_once,
];

fn make_image() -> String {
    let sandbox = Sandbox::start("mount -t tmpfs m /m; echo kept > /m/file");
    sandbox.dump("");
    sandbox.stop();
    format!("mountsnap restore -D image {RESTORE}")
}

fn a_command_gives_its_status() {
    let restore = make_image();
    assert_eq!(
        sh(&format!("echo typed | {restore} -- cat /m/file - /proc/self/fd/5 5< <(echo passed)")),
        "kept\ntyped\npassed"
    );
    assert_eq!(sh(&format!("{restore} -- sh -c 'echo /proc/[0-9]*'")), "/proc/1 /proc/2");
    for (command, status) in
        [("sh -c 'exit 7'", 7), ("sh -c 'kill -TERM $$'", 143), ("/m/file", 126), ("/nowhere", 127)]
    {
        says(&format!("{restore} -- {command}"), status, &[]);
    }
    says(&format!("{restore} --report failed.json -- /nowhere"), 127, &[]);
    let report = json(&sh("cat failed.json"));
    assert_eq!((&report["mounts"], &report["errors"][0]["kind"]), (&json("4"), &json("\"command-not-found\"")));
    says("mountsnap restore -D image -d --namespace 5", 2, &["--namespace"]);
    says("mountsnap restore -D image -- true", 125, &["--root"]);
    says("mountsnap restore --nonsense -- true", 125, &["--nonsense"]);
    says("mountsnap restore -D image", 2, &["--pin"]);
    assert!(processes().is_empty());
}

fn a_command_gets_our_signals() {
    let restore = make_image();
    let command = "sh -c 'trap \"exit 9\" TERM; echo; while :; do sleep 0.05; done'";
    says(&format!("mkfifo ready; {restore} -- {command} > ready & read -r < ready; kill -TERM $!; wait $!"), 9, &[]);
    let hung_up = format!("nohup {restore} -- {command} > ready & read -r < ready; kill -HUP $!; sleep 0.2");
    says(&format!("{hung_up}; kill -TERM $!; wait $!"), 9, &[]);
}

fn the_idle_process_can_be_dumped_again_and_frees_everything() {
    let restore = make_image();
    let first = Sandbox::detached(&format!("{restore} -d --pidfile pid; cat pid"));
    assert_eq!(processes(), [first.pid]);
    assert_eq!(sh(&format!("ls /proc/{}/fd | wc -l", first.pid)), "1");
    first.sh("echo changed >> /m/file");
    let second = first.round_trip("", "");
    assert_eq!(second.sh("cat /m/file"), "kept\nchanged");
    sh(&format!("kill {}", second.pid));
    wait_until("it has ended", || processes().is_empty());
}

fn pins_can_be_joined() {
    let nested = "mount -t tmpfs m /m; mkfifo /m/ready; unshare -m sh -c 'umount -l /host; mount -t tmpfs nested /etc; echo > /m/ready; exec sleep 3600' <&- & read -r < /m/ready";
    let sandbox = Sandbox::start_mapped(100_000, "", nested);
    sandbox.dump("");
    let restore = format!("mountsnap restore -D image {RESTORE} --pin pins");
    says(&restore, 1, &["--join-ns pid:PID"]);
    for engine in ["v2", "v1"] {
        sh(&format!("{restore} --engine {engine} --join-ns pid:{0} --join-ns user:{0}", sandbox.pid));
        assert_eq!(
            sh(
                "nsenter --user=pins/user --mount=pins/mnt stat -c '%u %F' /m/ready; nsenter --mount=$(echo pins/mnt-*) stat -fc %T /etc"
            ),
            "0 fifo\ntmpfs"
        );
        says(&format!("{restore} --join-ns pid:{}", sandbox.pid), 1, &["is a pin already"]);
        sh("umount pins/*");
    }
}

fn into_attaches_one_tree() {
    let source =
        Sandbox::start("mount -t tmpfs m /m; echo kept > /m/file; mount --make-shared /m; mount --bind /m /etc");
    source.dump("--skip-mnt /proc");
    let target = Sandbox::start(
        "mount -t tmpfs m /m; mkdir /m/here /m/shared; mount -t tmpfs s /m/shared; mount --make-shared /m/shared",
    );
    let (restore, before) = (format!("mountsnap restore -D image {RESTORE} --into {}", target.pid), target.mounts());
    says(&format!("{restore} --at /m/shared"), 1, &["is shared"]);
    says(&format!("{restore} --at /m/nowhere"), 1, &["/m/nowhere"]);
    assert_eq!(target.mounts(), before);
    sh(&format!("{restore} --at /m/here"));
    assert_eq!(
        target.sh("cd /m/here; mkdir m/new; mount -t tmpfs new m/new; mountpoint -q etc/new; cat etc/file"),
        "kept"
    );
}

fn into_keeps_locks_in_the_targets_user_namespace() {
    Sandbox::start_mapped(100_000, "mount -t tmpfs mask root/etc", "mount -t tmpfs m /m; touch /m/file")
        .dump("--skip-mnt /proc");
    let target = Sandbox::start_mapped(200_000, "", "");
    sh(&format!("mountsnap restore -D image {RESTORE} --strict --into {} --at /m", target.pid));
    assert_eq!(target.sh("stat -c %u /m/m/file; umount /m/m"), "0");
    assert_eq!(run(&target.inside("umount /m/etc")).status, 32);
}

fn joined_namespaces_are_the_ones_shown() {
    let layout = "mount -t mqueue q /m; mount -t sysfs -o ro sysfs /sys";
    Sandbox::start_with("", "-n", layout).dump("");
    let other = Sandbox::start_with("", "-n", &format!("{layout}; touch /m/queue"));
    let look = "sh -c 'cat /proc/1/comm; ls /m; stat -c %d /sys'";
    let joins = format!("--join-ns pid:{0} --join-ns ipc:/proc/{0}/ns/ipc --join-ns net:{0}", other.pid);
    assert_eq!(sh(&format!("mountsnap restore -D image {RESTORE} {joins} -- {look}")), other.sh(look));
    let fresh = sh(&format!(
        "mountsnap restore -D image {RESTORE} -- sh -c 'cat /proc/1/comm; ls /m /sys/class/net; stat -c %d /sys'"
    ));
    assert!(
        fresh.starts_with("mountsnap\n/m:\n\n") && !fresh.ends_with(&format!("\n{}", sh("stat -c %d /sys"))),
        "{fresh}"
    );
}

fn a_dry_run_prints_the_plan() {
    let restore = make_image();
    let before = sh("cat /proc/self/mountinfo");
    let plan = sh(&format!("{restore} --dry-run"));
    let is_offline = json(&sh("mountsnap check --json"))["features"]["detached_assembly"] == true;
    assert!(
        plan.contains(if is_offline { "off-line" } else { "staging namespace" }) && plan.contains("attach \"/m\""),
        "{plan}"
    );
    assert_eq!((sh("cat /proc/self/mountinfo"), processes()), (before, vec![]));
}

fn all_that_is_missing_is_reported_at_once() {
    Sandbox::start("mount -t tmpfs m /m; mount -t tmpfs etc /etc").dump("");
    sh("mkdir bare; rm $(ls image/tmpfs-* | head -n 1)");
    says("mountsnap restore -D image -d", 1, &["--root DIR", "mnt[usr]:PATH", "tmpfs-dev-"]);
    says(
        "mountsnap restore -D image -d --root bare",
        1,
        &["bare/m", "bare/etc", "bare/usr", "--create-mountpoints", "mnt[usr]:PATH", "tmpfs-dev-"],
    );
}

//! A small container, and its state as the kernel reports it.

use std::collections::HashMap;

use super::{bash, sh, wait_until};

/// The flags that dump and restore need for every [`Sandbox`].
pub const DUMP: &str = "--external 'mnt[/usr]:usr'";
pub const RESTORE: &str = "--root root --external 'mnt[usr]:/usr'";
/// The end of a script for a sandbox that CRIU is to dump, which refuses descriptors that lead outside.
pub const CLOSE_ALL: &str = "exec <&- >&- 2>&-";

/// Makes a root directory whose programs are those of a `/usr` that is mounted in it.
pub fn make_root(path: &str) {
    sh(&format!(
        "mkdir -p {path}/{{usr,proc,sys,dev,etc,m,host,old}}
        for name in bin sbin lib lib64; do ln -sfn usr/$name {path}/$name; done"
    ));
}

pub struct Sandbox {
    pub pid: u32,
}

impl Sandbox {
    /// A container with its own mount, pid and ipc namespaces, the directory `root` as its root, the host's `/usr` and its
    /// own `/proc`. It runs `script` in `/`, with the scratch directory at `/host` meanwhile, and then sleeps.
    pub fn start(script: &str) -> Self {
        Self::start_with("", "", script)
    }

    /// The same in a user namespace that maps 65536 ids from `base`. It cannot unmount what `before` mounts, which the
    /// host's root runs in a namespace of its own.
    pub fn start_mapped(base: u32, before: &str, script: &str) -> Self {
        make_root("root");
        sh(&format!("chown -hR {base}:{base} root; chmod 777 ."));
        let user = format!(
            "{before}
            mkfifo -m 666 unshared mapped
            (read -r < unshared; echo '0 {base} 65536' | tee /proc/$$/uid_map > /proc/$$/gid_map; echo > mapped; rm unshared mapped) &
            exec unshare -U --keep-caps bash -c 'echo > unshared; read -r < mapped
                exec setpriv --reuid 0 --regid 0 --clear-groups \"$@\"' - \"$@\""
        );
        std::fs::write("as-user.sh", user).unwrap();
        Self::start_with("unshare -m --propagation unchanged bash -eu as-user.sh", "", script)
    }

    /// `wrapper` is a command that runs `unshare`, and `flags` are further flags for that.
    pub fn start_with(wrapper: &str, flags: &str, script: &str) -> Self {
        make_root("root");
        let init = format!(
            "read -r pid _ < /proc/self/stat
            exec 3> \"$HERE/started\"
            mount --make-private .
            mount --rbind . root/host
            mount --rbind root root
            mount --rbind -o ro /usr root/usr
            mount --make-rprivate root/usr
            mount -t proc proc root/proc
            cd root; pivot_root . old; cd /; mount --make-rprivate old; umount -l old
            {script}
            cd /; mount --make-rprivate /host; umount -l /host
            echo $pid >&3
            exec sleep 3600 3>&-"
        );
        std::fs::write("init.sh", init).unwrap();
        sh("rm -f started; install -m 666 /dev/null started");
        let launch = format!("exec {wrapper} unshare -m --propagation unchanged -pif {flags} bash -eu init.sh");
        let mut parent = bash(&launch).spawn().unwrap();
        let mut pid = None;
        wait_until("the sandbox has started", || {
            assert!(parent.try_wait().unwrap().is_none(), "the sandbox failed to start");
            pid = std::fs::read_to_string("started").unwrap().trim().parse::<u32>().ok();
            pid.is_some_and(|pid| std::fs::read(format!("/proc/{pid}/comm")).is_ok_and(|name| name == b"sleep\n"))
        });
        // `unshare` is in the namespace too, and is not needed any more.
        parent.kill().and_then(|()| parent.wait()).unwrap();
        Self { pid: pid.unwrap() }
    }

    /// Dumps it into `image`, with `dump.json` as the report.
    #[track_caller]
    pub fn dump(&self, flags: &str) {
        sh(&format!("mountsnap dump -t {} -D image --force --report dump.json {DUMP} {flags}", self.pid));
    }

    /// Restores `image`, with `restore.json` as the report.
    #[track_caller]
    pub fn restore(flags: &str) -> Self {
        Self::detached(&format!("mountsnap restore -D image -d --report restore.json {RESTORE} {flags}"))
    }

    /// The tree whose pid a script prints.
    #[track_caller]
    pub fn detached(script: &str) -> Self {
        Self { pid: sh(script).parse().unwrap() }
    }

    /// Dumps, stops and restores it, all strictly, and asserts that the kernel lists the same mounts.
    #[track_caller]
    pub fn round_trip(self, dump_flags: &str, restore_flags: &str) -> Self {
        let before = self.mounts();
        self.dump(&format!("--strict {dump_flags}"));
        assert_eq!(self.mounts(), before, "the dump changed its source");
        self.stop();
        let restored = Self::restore(&format!("--strict {restore_flags}"));
        assert_eq!(restored.mounts(), before);
        restored
    }

    /// A command line that runs `script` inside.
    pub fn inside(&self, script: &str) -> String {
        format!("nsenter -a -t {} bash -euc '{}'", self.pid, script.replace('\'', r"'\''"))
    }

    #[track_caller]
    pub fn sh(&self, script: &str) -> String {
        sh(&self.inside(script))
    }

    pub fn mounts(&self) -> Vec<String> {
        describe_mounts(&String::from_utf8_lossy(&std::fs::read(format!("/proc/{}/mountinfo", self.pid)).unwrap()))
    }

    pub fn stop(self) {
        let pid = rustix::process::Pid::from_raw(self.pid as i32).unwrap();
        rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
        wait_until("the sandbox has ended", || {
            let _ = rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::NOHANG);
            std::fs::read_link(format!("/proc/{pid}/ns/mnt")).is_err()
        });
    }
}

/// Mountinfo sorted by place, with each id replaced by the place where it first appears. Several namespaces may follow
/// one another.
pub fn describe_mounts(text: &str) -> Vec<String> {
    let lines: Vec<Vec<_>> = text.lines().map(|line| line.split(' ').collect()).collect();
    let by_id: HashMap<_, _> = lines.iter().map(|line| (line[0], line)).collect();
    let parent = |line: &Vec<&str>| by_id.get(line[1]).copied().filter(|parent| parent[0] != line[0]);
    let roots: Vec<_> = lines.iter().filter(|line| parent(line).is_none()).collect();
    let place = |line: &Vec<&str>| {
        let chain: Vec<_> = std::iter::successors(Some(by_id[line[0]]), |line| parent(line)).collect();
        let namespace = roots.iter().position(|root| root[0] == chain[chain.len() - 1][0]).unwrap();
        format!("{namespace} {}", chain.iter().rev().map(|line| line[4]).collect::<Vec<_>>().join(" > "))
    };
    let mut placed: Vec<_> = lines.iter().map(|line| (place(line), line)).collect();
    placed.sort();
    let mut first_seen = HashMap::new();
    let describe = |(place, line): (String, &Vec<&str>)| {
        let mut name = |id: String| first_seen.entry(id).or_insert(place.clone()).clone();
        let mut words = vec![format!("{place}: device of ({})", name(line[2].into())), line[3].into()];
        for word in line[5..].iter().filter(|word| !word.starts_with("propagate_from:")) {
            words.push(match word.split_once(':') {
                Some((tie @ ("shared" | "master"), group)) => format!("{tie} with ({})", name(group.into())),
                _ => word.to_string(),
            });
        }
        words.join(" ")
    };
    placed.into_iter().map(describe).collect()
}

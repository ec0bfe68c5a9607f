//! A runc container without a network namespace, whose bundle is the directory `bundle`.

use std::os::unix::net::UnixListener;

use serde_json::{Value, json};

use crate::support::{self, Sandbox, make_root, need, run, sh, wait_until};

const RUNC: &str = "runc --root \"$HERE/state\"";
/// The streams that CRIU can dump, and that keep no test waiting.
pub const QUIET: &str = "< /dev/null > /dev/null 2>&1";

pub struct Container {
    pub config: Value,
    /// Of the container and of its cgroups, which the whole machine shares.
    name: String,
}

impl Container {
    /// What `runc spec` gives, with the host's `/usr` and a process that sleeps.
    pub fn new() -> Self {
        need(&["runc"]);
        make_root("bundle/rootfs");
        let mut config = support::json(&sh("cd bundle; runc spec; cat config.json"));
        let name = format!("mountsnap-test-{}", sh("cat /proc/sys/kernel/random/uuid"));
        config["process"]["terminal"] = false.into();
        config["process"]["args"] = json!(["sleep", "3600"]);
        config["process"]["rlimits"] = json!([]);
        config["linux"]["cgroupsPath"] = format!("/{name}").into();
        config["linux"]["namespaces"].as_array_mut().unwrap().retain(|namespace| namespace["type"] != "network");
        let mut container = Self { config, name };
        container.bind("/usr", "/usr", "ro");
        container
    }

    /// One with what the kubelet adds: bound files, and the tmpfs volumes `shm`, `cache` and `secret`.
    pub fn pod() -> Self {
        let mut pod = Self::new();
        sh("mkdir -p shm cache secret bundle/rootfs/{var,run}; ln -s /run bundle/rootfs/var/run
            for volume in shm cache secret; do mount -t tmpfs $volume $volume; done
            echo token > secret/token; echo '::1 web' > bundle/hosts; touch bundle/log");
        pod.bind("../shm", "/dev/shm", "rw");
        pod.bind(&sh("echo $HERE/cache"), "/cache", "rw");
        pod.bind("../secret", "/var/run/secrets/", "ro");
        pod.bind("hosts", "/etc/hosts", "rw");
        pod.bind("log", "/dev/termination-log", "rw");
        pod.push(json!({"destination": "/tmp", "type": "tmpfs", "source": "tmpfs"}));
        pod
    }

    pub fn bind(&mut self, source: &str, destination: &str, access: &str) {
        self.push(json!({"destination": destination, "type": "bind", "source": source, "options": ["rbind", "rprivate", access]}));
    }

    /// Adds a mount, in place of any with the same destination.
    pub fn push(&mut self, mount: Value) {
        self.remove(mount["destination"].as_str().unwrap());
        self.config["mounts"].as_array_mut().unwrap().push(mount);
    }

    pub fn remove(&mut self, destination: &str) {
        self.config["mounts"].as_array_mut().unwrap().retain(|mount| mount["destination"] != destination);
    }

    pub fn add_namespace(&mut self, kind: &str) {
        let namespaces = self.config["linux"]["namespaces"].as_array_mut().unwrap();
        namespaces.retain(|namespace| namespace["type"] != kind);
        namespaces.push(json!({"type": kind}));
    }

    /// Gives it a user namespace, in which sysfs cannot be mounted without a network namespace.
    pub fn map_ids(&mut self, base: u32) {
        self.add_namespace("user");
        ["/sys", "/sys/fs/cgroup"].iter().for_each(|destination| self.remove(destination));
        for map in ["uidMappings", "gidMappings"] {
            self.config["linux"][map] = json!([{"containerID": 0, "hostID": base, "size": 65536}]);
        }
        sh(&format!("chown -hR {base}:{base} bundle/rootfs"));
    }

    /// Makes it run `counter.c`.
    pub fn count(&mut self) {
        need(&["cc"]);
        std::fs::write("counter.c", include_str!("counter.c")).unwrap();
        sh("cc -o bundle/rootfs/counter counter.c");
        self.config["process"]["args"] = json!(["/counter"]);
    }

    /// Has CRIU run `script` for it.
    pub fn use_script(&mut self, script: &str) {
        sh(&format!("ln -sf mountsnap bin/mountsnap-hook; echo \"action-script $HERE/{script}\" > criu.conf"));
        self.config["annotations"] = json!({"org.criu.config": sh("echo $HERE/criu.conf")});
    }

    pub fn write_config(&self) {
        std::fs::write("bundle/config.json", self.config.to_string()).unwrap();
    }

    pub fn runc(&self, arguments: &str) -> String {
        format!("{RUNC} {arguments} {}", self.name)
    }

    pub fn start(&self) -> Sandbox {
        self.write_config();
        sh(&format!("{} {QUIET} || {{ cat runc.log; false; }}", self.runc("--log runc.log run -d -b bundle")));
        self.process()
    }

    /// The terminal stays open as long as the socket does, which holds its other end unread.
    pub fn start_with_terminal(&mut self) -> (Sandbox, UnixListener) {
        let socket = UnixListener::bind("console").unwrap();
        self.config["process"]["terminal"] = true.into();
        self.write_config();
        sh(&self.runc("run -d -b bundle --console-socket $HERE/console"));
        (self.process(), socket)
    }

    /// Its first process, once that has left runc's code.
    pub fn process(&self) -> Sandbox {
        let pid = support::json(&sh(&self.runc("state")))["pid"].as_u64().unwrap() as u32;
        wait_until("the container runs", || !sh(&format!("cat /proc/{pid}/comm")).starts_with("runc"));
        Sandbox { pid }
    }

    /// A script that has CRIU dump it into `image`, and prints the end of CRIU's log if that fails.
    pub fn checkpoint(&self, flags: &str) -> String {
        need(&["criu"]);
        let command = self.runc(&format!("checkpoint --image-path image --work-path work {flags}"));
        // CRIU reads some files as the root of the container's user namespace, whom runc's own mode would keep out.
        sh("mkdir -p -m 755 image");
        format!("{command} || {{ grep -E -A2 'Error|mountsnap:' work/dump.log >&2; exit 1; }}")
    }

    /// The same for a restore.
    pub fn restore(&self) -> String {
        self.write_config();
        let command = self.runc("restore -d -b bundle --image-path $HERE/image --work-path $HERE/work");
        format!("{command} {QUIET} || {{ grep -E -A2 'Error|mountsnap:' work/restore.log >&2; exit 1; }}")
    }

    /// Ends its processes, and removes its cgroups.
    pub fn delete(&self) {
        // runc waits until the first process has been reaped, which is this test's job.
        let mut runc = support::bash(&format!("exec {} {QUIET}", self.runc("delete -f"))).spawn().unwrap();
        while runc.try_wait().is_ok_and(|status| status.is_none()) {
            let _ = rustix::process::wait(rustix::process::WaitOptions::NOHANG);
            std::thread::sleep(std::time::Duration::from_millis(5));
        }
        run(&format!("rmdir /sys/fs/cgroup/{0} /sys/fs/cgroup/*/{0}", self.name));
    }
}

impl Drop for Container {
    fn drop(&mut self) {
        self.delete();
    }
}

/// Puts a new, empty tmpfs in the place of each volume, as on another node.
pub fn empty_volumes(volumes: &str) {
    sh(&format!("for volume in {volumes}; do umount -l $volume; mount -t tmpfs $volume $volume; done"));
}

/// The count in `shm/counter`. The program must never have found another there than its own.
#[track_caller]
pub fn count() -> u64 {
    let bytes = std::fs::read("shm/counter").unwrap_or_default();
    let word = |at: usize| bytes.get(at..at + 8).map_or(0, |word| u64::from_ne_bytes(word.try_into().unwrap()));
    assert_eq!(word(8), 0, "the counter had a gap");
    word(0)
}

/// Waits until the program has counted on from `from`.
#[track_caller]
pub fn counts_on(from: u64) {
    wait_until("the counter has moved on", || count() > from + 10);
}

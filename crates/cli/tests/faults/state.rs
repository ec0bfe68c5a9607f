//! What the tests compare before and after a fault. It starts no process, so that thousands of looks are quick.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::support::{processes, wait_until};

/// Each file's type, mode, owner, mtime, user attribute and content, by its path below the top.
pub type Listing = BTreeMap<PathBuf, String>;

pub fn listing(top: impl AsRef<Path>) -> Listing {
    describe(top.as_ref(), true)
}

/// The same without mtimes.
pub fn contents(top: impl AsRef<Path>) -> Listing {
    describe(top.as_ref(), false)
}

fn describe(top: &Path, with_times: bool) -> Listing {
    let (mut listing, mut pending) = (Listing::new(), vec![top.to_owned()]);
    while let Some(path) = pending.pop() {
        let Ok(file) = path.symlink_metadata() else { continue };
        let content = match () {
            _ if file.is_file() => format!("{:08x}", crc32fast::hash(&std::fs::read(&path).unwrap_or_default())),
            _ if file.is_symlink() => format!("{:?}", path.read_link().unwrap()),
            _ => String::new(),
        };
        if file.is_dir() {
            pending.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        }
        let mut note = [0; 32];
        let length = rustix::fs::lgetxattr(&path, "user.note", &mut note).unwrap_or(0);
        let time = with_times.then(|| (file.mtime(), file.mtime_nsec()));
        let (mode, owner, note) = (file.mode(), (file.uid(), file.gid()), note[..length].escape_ascii());
        listing.insert(path.strip_prefix(top).unwrap().into(), format!("{mode:o} {owner:?} {time:?} {note} {content}"));
    }
    listing
}

pub fn read(path: impl AsRef<Path>) -> String {
    String::from_utf8_lossy(&std::fs::read(path).unwrap_or_default()).into()
}

pub fn mountinfo(pid: u32) -> String {
    read(format!("/proc/{pid}/mountinfo"))
}

/// A field of `/proc/PID/status`.
pub fn status(pid: u32, field: &str) -> String {
    let status = read(format!("/proc/{pid}/status"));
    status.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(":\t")).unwrap_or_default().into()
}

/// Waits until the process is in this state, and nobody traces it.
#[track_caller]
pub fn await_state(pid: u32, state: char) {
    wait_until(&format!("process {pid} is in state {state}"), || {
        status(pid, "State").starts_with(state) && status(pid, "TracerPid") == "0"
    });
}

/// The processes that are not among `known`.
pub fn newcomers(known: &[u32]) -> Vec<u32> {
    processes().into_iter().filter(|pid| !known.contains(pid)).collect()
}

/// Waits until every process that is not among `known` has ended, or is an idle one that a restore left on purpose.
#[track_caller]
pub fn await_calm(known: &[u32]) {
    let is_idle = |pid: &u32| {
        let files = std::fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
        let files: Vec<_> = files.map(|file| file.path().read_link().unwrap_or_default()).collect();
        files == [Path::new("anon_inode:[signalfd]")]
    };
    // One that a guardian has killed is gone before the guardian is.
    wait_until("the helpers have ended", || (0..2).all(|_| newcomers(known).iter().all(is_idle)));
}

pub fn kill(pid: u32) {
    let pid = rustix::process::Pid::from_raw(pid as i32).unwrap();
    let _ = rustix::process::kill_process(pid, rustix::process::Signal::KILL);
}

/// A seeded source of numbers: SplitMix64.
pub struct Random(pub u64);

impl Random {
    pub fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((mixed ^ mixed >> 31) % bound as u64) as usize
    }
}

/// A freezer cgroup of the test's own, below the one that it runs in. Dropping it ends all the test's processes.
pub struct Cgroup {
    pub path: String,
}

impl Cgroup {
    pub fn make() -> Self {
        let mounted = crate::support::run("findmnt -nfo TARGET -t cgroup2").out;
        let own = read("/proc/self/cgroup").lines().find_map(|line| line.strip_prefix("0::")).map(String::from);
        let parent = format!("{}{}", mounted.trim(), own.unwrap_or_default());
        let path = format!("{parent}/mountsnap-test-{}", std::fs::metadata("/proc/self/ns/pid").unwrap().ino());
        if mounted.is_empty() || std::fs::create_dir(&path).is_err() {
            crate::support::skip("needs a writable cgroup2 hierarchy");
        }
        Self { path }
    }

    /// Moves every process of the test in, but the test itself. One that ends meanwhile is no loss.
    pub fn add_all(&self) {
        for pid in processes() {
            let _ = std::fs::write(format!("{}/cgroup.procs", self.path), pid.to_string());
        }
    }

    pub fn is_frozen(&self) -> bool {
        read(format!("{}/cgroup.freeze", self.path)).trim() == "1"
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        wait_until("the cgroup is removed", || {
            processes().into_iter().for_each(kill);
            std::fs::remove_dir(&self.path).is_ok()
        });
    }
}

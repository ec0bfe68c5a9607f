//! The run of CRIU that fired the hook, and the runtime that started it.

use std::fs::OpenOptions;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use crate::capture::stat_fields;
use crate::kernel::procfs::Proc;
use crate::model::path;
use crate::text::{Text, number};

pub struct Criu {
    pid: u32,
    parent: u32,
    /// No other run has the same, on any host.
    pub run: String,
}

impl Criu {
    /// CRIU names its image directory as `/proc/PID/fd/N`.
    pub fn find(proc: &Proc, images: &Path) -> Option<Self> {
        let images = Text::from(images);
        let [b"proc", pid, b"fd", _] = path::components(&images).collect::<Vec<_>>()[..] else { return None };
        let pid: u32 = number(pid)?;
        let stat = proc.read(&format!("{pid}/stat")).ok()?;
        let fields: Vec<_> = stat_fields(&stat).collect();
        let (parent, started) = (number(fields.get(1)?)?, number::<u64>(fields.get(19)?)?);
        let boot = proc.read("sys/kernel/random/boot_id").ok()?;
        Some(Self { pid, parent, run: format!("{}-{pid}-{started}", Text::from(boot.trim_ascii())) })
    }

    /// `runc restore` works in the bundle, and starts CRIU as its worker. Any other caller may be working anywhere, even
    /// in the image, so a `config.json` there is not trusted.
    pub fn bundle(&self, proc: &Proc) -> Option<PathBuf> {
        let words = |pid| {
            let line = proc.read(&format!("{pid}/cmdline")).ok()?;
            Some(line.split(|&byte| byte == 0).map(Text::from).collect::<Vec<_>>())
        };
        let (worker, runtime) = (words(self.pid)?, words(self.parent)?);
        let is_runc = path::split_last(runtime.first()?).1.windows(4).any(|part| part == b"runc");
        (is_runc && runtime.contains(&"restore".into()) && worker.contains(&"swrk".into()))
            .then(|| format!("/proc/{}/cwd", self.parent).into())
    }

    /// It lies in the directory where CRIU runs its scripts and keeps its log, since the image may be read-only and the
    /// volumes must hold nothing of ours.
    fn refill_marker(&self) -> String {
        format!("mountsnap-refilled-{}", self.run)
    }

    pub fn has_refilled(&self) -> bool {
        Path::new(&self.refill_marker()).exists()
    }

    pub fn note_refill(&self) -> std::io::Result<()> {
        OpenOptions::new().write(true).create_new(true).mode(0o600).open(self.refill_marker()).map(drop)
    }

    pub fn forget_refill(&self) {
        // Most restores have none, and one that stays misleads no other run.
        let _ = std::fs::remove_file(self.refill_marker());
    }
}

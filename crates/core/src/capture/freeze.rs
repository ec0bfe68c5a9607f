//! Holds a process tree still, in a way that ends by itself if mountsnap is killed.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::Pid;

use super::tasks::{Members, Scanner, Thread, stat_fields};
use crate::error::{Cause, Context, Error, ErrorKind, Result};
use crate::guardian::{Guardian, Undo};
use crate::kernel::channel::Channel;
use crate::kernel::process::Child;
use crate::kernel::procfs::Proc;
use crate::kernel::ptrace::{self, State};
use crate::text::{Text, number};

/// How a dump holds the process tree still.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Freeze {
    /// Stops each thread with ptrace.
    #[default]
    Ptrace,
    /// Freezes this cgroup, of version 1 or 2, and stops with ptrace only the threads outside it.
    Cgroup(PathBuf),
    /// Lets the tree run. Files that change meanwhile are reported.
    None,
}

/// Dropping it lets the tree run again.
#[derive(Default)]
pub struct Hold {
    /// The kernel lets its tracees go when it dies.
    /// The channel closes first, which ends it even if this process has taken ids that may not kill it.
    tracer: Option<(Channel, Child)>,
    thawer: Option<Guardian>,
}

impl Hold {
    /// Lets the tree run again, and fails if it has not been held all along.
    pub fn release(self) -> Result<()> {
        if let Some((channel, _)) = &self.tracer {
            channel.send(&(), &[]).and_then(|()| channel.outcome::<()>()).cannot(|| "hold the tree still")?;
        }
        drop(self.tracer);
        self.thawer.iter().try_for_each(Guardian::finish).cannot(|| "thaw the cgroup")
    }
}

pub fn hold(proc: &Proc, mut scanner: Scanner, how: &Freeze, timeout: Duration) -> Result<(Members, Hold)> {
    // A first look, so that a wrong pid freezes nothing and the look at the frozen tree is short.
    let members = scanner.scan()?;
    let deadline = Instant::now() + timeout.min(Duration::from_secs(1 << 30));
    let (frozen, thawer) = match how {
        Freeze::None => return Ok((members, Hold::default())),
        Freeze::Ptrace => (HashSet::new(), None),
        Freeze::Cgroup(path) => {
            freeze_cgroup(proc, path, deadline).cannot(|| format!("freeze the cgroup {:?}", Text::from(&**path)))?
        }
    };
    let (tracer, channel) = Child::tied(|channel| {
        channel.answer(stop_all(proc, scanner, members, frozen, deadline).map(|members| (members, Vec::new())))?;
        channel.receive::<()>()?;
        channel.answer(Ok(((), Vec::new())))
    })?;
    Ok((channel.outcome()?.0, Hold { tracer: Some((channel, tracer)), thawer }))
}

/// Threads may fork or change namespace until they stop, so this looks again until it finds none that is new.
fn stop_all(
    proc: &Proc,
    mut scanner: Scanner,
    mut members: Members,
    mut held: HashSet<i32>,
    deadline: Instant,
) -> Result<Members> {
    let mut is_current = false;
    loop {
        let new: Vec<_> =
            members.tree.iter().chain(&members.visitors).filter(|thread| held.insert(thread.tid)).copied().collect();
        if new.is_empty() && is_current {
            return Ok(members);
        }
        let mut pending = Vec::new();
        for thread in new {
            pending.extend(seize(proc, thread)?.map(|tid| (thread, tid)));
        }
        wait_until(deadline, |slow| {
            let mut running = Vec::new();
            for (thread, tid) in pending.drain(..) {
                let state = ptrace::poll(tid).cannot(|| format!("wait for thread {tid}"))?;
                if state == State::Running && !(slow && cannot_run(proc, thread)) {
                    running.push((thread, tid));
                }
            }
            pending = running;
            Ok(pending
                .first()
                .map(|(thread, _)| format!("thread {} of process {} did not stop in time", thread.tid, thread.pid)))
        })?;
        (members, is_current) = (scanner.scan()?, true);
    }
}

/// `None` if the thread has ended.
fn seize(proc: &Proc, thread: Thread) -> Result<Option<Pid>> {
    let Some(tid) = Pid::from_raw(thread.tid) else { return Ok(None) };
    let errno = match ptrace::seize(tid) {
        Ok(()) => return Ok(Some(tid)),
        Err(Errno::SRCH) => return Ok(None),
        Err(Errno::PERM) if has_ended(proc, thread) => return Ok(None),
        Err(errno) => errno,
    };
    let status = proc.read(&format!("{}/status", thread.path())).unwrap_or_default();
    let tracer =
        status.split(|&byte| byte == b'\n').find_map(|line| number::<i32>(line.strip_prefix(b"TracerPid:\t")?));
    let error = errno.explain(format!("cannot stop thread {} of process {}", thread.tid, thread.pid));
    Err(match tracer {
        // A thread that we hold has called exec, and taken its leader's id.
        Some(tracer) if tracer == rustix::process::getpid().as_raw_pid() => return Ok(Some(tid)),
        Some(tracer @ 1..) => error.cause(format!("process {tracer} is tracing it")),
        _ => error,
    }
    .remedy("use --freeze-cgroup PATH, or --no-freeze"))
}

fn has_ended(proc: &Proc, thread: Thread) -> bool {
    match proc.read(&format!("{}/stat", thread.path())) {
        Ok(stat) => matches!(stat_fields(&stat).next(), Some(b"Z" | b"X")),
        Err(error) => matches!(Errno::from_io_error(&error), Some(Errno::NOENT | Errno::SRCH)),
    }
}

/// A zombie never reports a stop, and nor does the parent of a `vfork` whose child we hold.
fn cannot_run(proc: &Proc, thread: Thread) -> bool {
    let call = proc.read(&format!("{}/syscall", thread.path())).unwrap_or_default();
    let call = call.split(|&byte| byte == b' ').next().and_then(number::<libc::c_long>);
    #[cfg(target_arch = "x86_64")]
    let forks = [libc::SYS_clone, libc::SYS_clone3, libc::SYS_vfork];
    #[cfg(not(target_arch = "x86_64"))]
    let forks = [libc::SYS_clone, libc::SYS_clone3];
    let has_child =
        || proc.read(&format!("{}/children", thread.path())).ok().is_none_or(|children| !children.is_empty());
    has_ended(proc, thread) || call.is_some_and(|call| forks.contains(&call)) && has_child()
}

/// Polls until `obstacle` finds none. It is told once the wait is no longer short.
fn wait_until(deadline: Instant, mut obstacle: impl FnMut(bool) -> Result<Option<String>>) -> Result<()> {
    const LONGEST_PAUSE: Duration = Duration::from_millis(5);
    let mut pause = Duration::from_micros(20);
    while let Some(obstacle) = obstacle(pause == LONGEST_PAUSE)? {
        if Instant::now() > deadline {
            return Err(
                Error::new(ErrorKind::System, obstacle).remedy("allow more time with --timeout, or use --no-freeze")
            );
        }
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
    Ok(())
}

/// The files and words of one version of the cgroup freezer.
struct Freezer {
    control: &'static str,
    freeze: &'static str,
    thaw: &'static str,
    state: &'static str,
    frozen: &'static str,
    threads: &'static str,
}

const FREEZERS: [Freezer; 2] = [
    Freezer {
        control: "cgroup.freeze",
        freeze: "1",
        thaw: "0",
        state: "cgroup.events",
        frozen: "frozen 1",
        threads: "cgroup.threads",
    },
    Freezer {
        control: "freezer.state",
        freeze: "FROZEN",
        thaw: "THAWED",
        state: "freezer.state",
        frozen: "FROZEN",
        threads: "tasks",
    },
];

/// Returns the frozen threads. A cgroup that was frozen already stays so.
fn freeze_cgroup(proc: &Proc, cgroup: &Path, deadline: Instant) -> Result<(HashSet<i32>, Option<Guardian>)> {
    let unfit = |why| Error::new(ErrorKind::Argument, why).remedy("name the container's own cgroup directory");
    let freezer = FREEZERS.iter().find(|freezer| cgroup.join(freezer.control).exists());
    let freezer = freezer.ok_or_else(|| unfit("it has neither cgroup.freeze nor freezer.state"))?;
    let threads = || threads_below(cgroup, freezer.threads).cannot(|| "list its threads");
    if threads()?.contains(&rustix::process::getpid().as_raw_pid()) {
        return Err(unfit("mountsnap is in it"));
    }
    let read = |name| fs::read_to_string(cgroup.join(name)).cannot(|| format!("read {name}"));
    let mut thawer = None;
    if read(freezer.control)?.trim() == freezer.thaw {
        let control = File::options()
            .write(true)
            .open(cgroup.join(freezer.control))
            .cannot(|| format!("open {}", freezer.control))?;
        thawer.insert(Guardian::start(proc)?).remember(Undo::Write(freezer.thaw.into()), &control)?;
        control.write_all_at(freezer.freeze.as_bytes(), 0).cannot(|| format!("write {}", freezer.control))?;
    }
    wait_until(deadline, |_| {
        Ok((!read(freezer.state)?.contains(freezer.frozen)).then(|| "it did not freeze in time".into()))
    })?;
    Ok((threads()?, thawer))
}

fn threads_below(cgroup: &Path, list: &str) -> io::Result<HashSet<i32>> {
    let (mut threads, mut pending) = (HashSet::new(), vec![cgroup.to_owned()]);
    while let Some(cgroup) = pending.pop() {
        threads.extend(fs::read_to_string(cgroup.join(list))?.lines().filter_map(|tid| tid.parse::<i32>().ok()));
        for entry in fs::read_dir(cgroup)? {
            let entry = entry?;
            pending.extend(entry.file_type()?.is_dir().then(|| entry.path()));
        }
    }
    Ok(threads)
}

//! The child process in which a dump or restore runs, so that the caller's threads and namespaces are left alone.

use std::fmt;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::Pid;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::channel::{Channel, ended_early};
use crate::kernel::process::{self, Child};
use crate::kernel::signals;
use crate::report::Report;

/// How far the archives have come.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes done.
    pub done: u64,
    /// Bytes known of; a dump finds more as it goes.
    pub total: u64,
}

type Callback<T> = Option<Arc<dyn Fn(&T) + Send + Sync>>;

/// Watches and interrupts an operation. The callbacks run on the calling thread.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Monitor {
    /// Called a few times a second while archives are written or read.
    pub progress: Callback<Progress>,
    /// Called once a restore is complete, before its command starts.
    pub ready: Callback<Report>,
    /// Store a signal's number here, from a handler or another thread. A command that is running gets the signal; any
    /// other work is undone, and fails.
    pub signal: Option<Arc<AtomicUsize>>,
}

impl fmt::Debug for Monitor {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.debug_struct("Monitor").finish_non_exhaustive()
    }
}

#[derive(Serialize, Deserialize)]
enum Event<T> {
    Progress(Progress),
    /// The worker asks leave to make its work last.
    Committing,
    Ready {
        report: Box<Report>,
        pid: i32,
    },
    Done(Result<T>),
}

/// The worker's line to its caller.
pub(crate) struct Link {
    channel: Channel,
    meter: Option<Arc<Mutex<Meter>>>,
}

struct Meter {
    channel: Channel,
    progress: Progress,
    told: Instant,
}

/// Runs `work` in a child, and returns once that and all that cleans up after it have ended.
pub(crate) fn run<T: Serialize + DeserializeOwned>(
    monitor: &Monitor,
    work: impl FnOnce(&Link) -> Result<T>,
) -> Result<T> {
    let (child, channel) = Child::tied(|channel| {
        signals::obey_only_sigterm();
        let meter =
            |channel| Arc::new(Mutex::new(Meter { channel, progress: Progress::default(), told: Instant::now() }));
        let meter = monitor.progress.as_ref().and_then(|_| channel.try_clone().ok()).map(meter);
        let link = Link { channel, meter };
        let outcome = work(&link);
        link.channel.send(&Event::Done(outcome), &[])
    })?;
    let mut stage = Stage::Working;
    let trouble = match attend(monitor, &channel, child.pid(), &mut stage) {
        Ok(outcome) => {
            child.wait();
            return outcome;
        }
        Err(trouble) => trouble,
    };
    drop(child);
    channel.await_end();
    match stage {
        Stage::Interrupted => Err(Error::new(ErrorKind::Interrupted, "interrupted; nothing was left behind")),
        Stage::Committed => Err(trouble).cannot(|| "confirm the outcome: the work is either complete or undone"),
        Stage::Working | Stage::Running(_) => Err(trouble),
    }
}

/// How far the worker has come, which decides what becomes of a signal.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Working,
    Interrupted,
    /// It is too late to interrupt, so a signal waits for the command, if there is one.
    Committed,
    Running(Pid),
}

/// Serves the worker until it tells its outcome.
fn attend<T: DeserializeOwned>(
    monitor: &Monitor,
    channel: &Channel,
    worker: Pid,
    stage: &mut Stage,
) -> Result<Result<T>> {
    loop {
        let signals = monitor.signal.as_deref().filter(|_| *stage != Stage::Committed);
        if let Some(signal) = signals.and_then(|signal| wait_for(channel, signal)) {
            // It fails only if the process has just ended, which the channel will tell.
            let _ = match *stage {
                Stage::Running(command) => signals::send(command, signal),
                _ => {
                    *stage = Stage::Interrupted;
                    signals::send(worker, libc::SIGTERM)
                }
            };
            continue;
        }
        match channel.receive()?.ok_or_else(ended_early)?.0 {
            Event::Progress(progress) => monitor.progress.iter().for_each(|callback| callback(&progress)),
            Event::Committing if *stage == Stage::Interrupted => {}
            Event::Committing => {
                channel.send(&(), &[])?;
                *stage = Stage::Committed;
            }
            Event::Ready { report, pid } => {
                monitor.ready.iter().for_each(|callback| callback(&report));
                *stage = Stage::Running(Pid::from_raw(pid).ok_or_else(ended_early)?);
                channel.send(&(), &[])?;
            }
            Event::Done(outcome) => return Ok(outcome),
        }
    }
}

/// Waits until there is something to read, or returns the signal that came first.
fn wait_for(channel: &Channel, signal: &AtomicUsize) -> Option<i32> {
    const TICK: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
    loop {
        if let number @ 1.. = signal.swap(0, Ordering::Relaxed) {
            return Some(number as i32);
        }
        if !matches!(
            poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&TICK)),
            Ok(0) | Err(rustix::io::Errno::INTR)
        ) {
            return None;
        }
    }
}

impl Link {
    /// Whether anybody looks at progress.
    pub fn is_watched(&self) -> bool {
        self.meter.is_some()
    }

    /// Adds to the bytes that are to be done.
    pub fn expect(&self, bytes: u64) {
        if let Some(Ok(mut meter)) = self.meter.as_ref().map(|meter| meter.lock()) {
            meter.progress.total += bytes;
        }
    }

    pub fn archive_progress(&self) -> Option<mountsnap_archive::Progress> {
        let meter = self.meter.clone()?;
        Some(mountsnap_archive::Progress::new(move |bytes| {
            let Ok(mut meter) = meter.lock() else { return };
            meter.progress.done += bytes;
            if meter.told.elapsed() > Duration::from_millis(100) {
                meter.told = Instant::now();
                // If the caller is gone, this process is about to be killed.
                let _ = meter.channel.send(&Event::<()>::Progress(meter.progress), &[]);
            }
        }))
    }

    fn ask(&self, event: Event<()>) -> Result<()> {
        self.channel.send(&event, &[])?;
        self.channel.receive::<()>()?.map(drop).ok_or_else(ended_early)
    }

    /// From here on the work is finished whatever happens to the caller.
    pub fn commit(&self) -> Result<()> {
        self.ask(Event::Committing)?;
        signals::block_all();
        process::untie()
    }

    /// After [`Self::commit`]: tells the caller that the command is about to start below `init`, and waits until it has
    /// shown the report.
    pub fn announce(&self, report: &Report, init: Pid) -> Result<()> {
        self.ask(Event::Ready { report: Box::new(report.clone()), pid: init.as_raw_pid() })
    }
}

/// A process that holds this keeps the caller of a worker that was killed waiting, until it has cleaned up.
impl AsFd for Link {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }
}

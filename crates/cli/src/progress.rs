//! The progress bar, and the signals that interrupt an operation.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use indicatif::{ProgressBar, ProgressStyle};
use mountsnap_core::{Monitor, Progress};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2};

/// Draws on a terminal only, and only once the work has taken long enough to report progress.
#[derive(Clone)]
pub struct Bar(Option<ProgressBar>);

impl Bar {
    pub fn new(is_wanted: bool) -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {bytes}/{total_bytes} {bytes_per_sec}");
        Self(
            style
                .ok()
                .filter(|_| is_wanted && io::stderr().is_terminal())
                .map(|style| ProgressBar::new(0).with_style(style)),
        )
    }

    pub fn clear(&self) {
        self.0.iter().for_each(ProgressBar::finish_and_clear);
    }

    /// Feeds the bar, and turns signals into an interruption that cleans up before the command exits.
    pub fn monitor(&self) -> io::Result<Monitor> {
        let mut monitor = Monitor::default();
        if let Some(bar) = self.0.clone() {
            monitor.progress = Some(Arc::new(move |progress: &Progress| {
                bar.set_length(progress.total.max(progress.done));
                bar.set_position(progress.done);
            }));
        }
        let caught = monitor.signal.insert(Arc::new(AtomicUsize::new(0)));
        for signal in [SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2] {
            if signal == SIGHUP && is_ignored(signal) {
                continue;
            }
            signal_hook::flag::register_usize(signal, caught.clone(), signal as usize)?;
        }
        Ok(monitor)
    }
}

/// As `nohup` leaves SIGHUP.
#[allow(unsafe_code)]
fn is_ignored(signal: i32) -> bool {
    // SAFETY: zeroes are a valid action, and with no new one the call only reads.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action) == 0 && action.sa_sigaction == libc::SIG_IGN
    }
}

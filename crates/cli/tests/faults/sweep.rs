//! Tries a fault at each step of a command, and holds every outcome to one rule: whole, or undone.

use std::os::unix::process::ExitStatusExt;

use crate::state::{Random, await_calm, newcomers};
use crate::supervisor::{Fault, Outcome, run_watched, run_with};
use crate::support::{bash, processes, wait_until};

/// Set it to 1 to try every call. Otherwise each sweep strides through the calls, and tries all of the last few.
const STRIDE: &str = "MOUNTSNAP_FAULT_STRIDE";
const USUAL_STRIDE: usize = 13;
const LAST_FEW: usize = 20;

const SIGNALS: [Fault; 6] = [
    Fault::Signal(libc::SIGKILL),
    Fault::SignalGroup(libc::SIGKILL),
    Fault::Signal(libc::SIGINT),
    Fault::SignalGroup(libc::SIGINT),
    Fault::Signal(libc::SIGTERM),
    Fault::SignalGroup(libc::SIGTERM),
];

#[derive(Debug, PartialEq)]
pub enum Found {
    /// All is as it was before the command.
    Untouched,
    /// The result is complete and exact, and there is nothing else.
    Whole,
    Wrong(String),
}

impl Found {
    /// Compares one aspect with what it was before, and with what a success makes of it.
    pub fn of<T: PartialEq + std::fmt::Debug>(now: T, before: &T, after: &T) -> Self {
        match () {
            _ if now == *before => Self::Untouched,
            _ if now == *after => Self::Whole,
            _ => Self::Wrong(format!("{now:#?}\nis neither {before:#?}\nnor {after:#?}")),
        }
    }
}

/// `inspect` says what a run has left, and then puts all back for the next.
pub fn sweep(words: &str, inspect: impl FnMut(&Outcome) -> Found) {
    let mut sweep = Sweep { known: processes(), inspect, failures: Vec::new(), tried: 0 };
    let clean = run_watched(words, |_, _| None);
    assert!(clean.status.success(), "{}", clean.err);
    sweep.judge("no fault", &clean);
    assert_eq!(sweep.failures, [""; 0]);

    let stride = std::env::var(STRIDE).map_or(USUAL_STRIDE, |stride| stride.parse().unwrap());
    let (calls, mut random) = (clean.calls, Random(6));
    for (offset, fault) in [Fault::Fail, Fault::KillCaller].into_iter().enumerate() {
        for at in (0..calls).filter(|at| (at + offset) % stride == 0 || at + LAST_FEW >= calls) {
            sweep.judge(&format!("{fault:?} at {at} of {calls}"), &run_with(words, fault, at));
        }
    }
    for fault in SIGNALS {
        for first in [0, 0, 0, calls * 9 / 10, calls - LAST_FEW] {
            let at = first + random.below(calls - first);
            sweep.judge(&format!("{fault:?} at {at} of {calls}"), &run_with(words, fault, at));
        }
    }
    (5..).step_by(stride.min(2)).find(|files| sweep.run_within(&format!("-n {files}"), words));
    (1..).find(|step| sweep.run_within(&format!("-d {}", step * step * 200), words));
    let Sweep { failures, tried, .. } = sweep;
    assert!(failures.is_empty(), "{} of {tried} faults:\n{}", failures.len(), failures.join("\n"));
    println!("{calls} calls, {tried} faults");
}

struct Sweep<F> {
    known: Vec<u32>,
    inspect: F,
    failures: Vec<String>,
    tried: usize,
}

impl<F: FnMut(&Outcome) -> Found> Sweep<F> {
    /// Runs the command under a `ulimit`, and returns whether that was enough.
    fn run_within(&mut self, limit: &str, words: &str) -> bool {
        let script = format!("set -f; exec > stdout 2> stderr; ulimit {limit}; exec mountsnap {words}");
        let status = bash(&script).status().unwrap();
        let [out, err] = ["stdout", "stderr"].map(crate::state::read);
        // With too little the program is not even loaded.
        if status.code() != Some(127) {
            self.judge(&format!("ulimit {limit}"), &Outcome { status, out, err, calls: 0, hit: Some(limit.into()) });
        }
        status.success()
    }

    fn judge(&mut self, fault: &str, outcome: &Outcome) {
        let Outcome { status, err, hit, .. } = outcome;
        // A command that ends by itself has cleaned up by then.
        let was_killed = status.signal().is_some();
        if was_killed {
            await_calm(&self.known);
        }
        let found = (self.inspect)(outcome);
        wait_until(&format!("no process is left after {fault}: {hit:?} {found:?} {err}"), || {
            newcomers(&self.known).is_empty()
        });
        let is_explained = was_killed || status.code() > Some(128) || err.contains("mountsnap: ");
        let is_fine = match &found {
            Found::Whole => status.success() || was_killed || err.contains("either complete or undone"),
            Found::Untouched => !status.success() && is_explained,
            Found::Wrong(_) => false,
        };
        self.tried += usize::from(hit.is_some());
        if !is_fine || err.contains("panicked") {
            let found = if let Found::Wrong(why) = found { why } else { format!("{found:?}") };
            self.failures.push(format!("* {fault}, {hit:?}: {status}\n{err}{found}"));
        }
    }
}

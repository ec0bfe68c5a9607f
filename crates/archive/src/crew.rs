//! Threads that repeat one step until the work ends or any of them fails.

use crate::error::{Error, ErrorKind, Result};
use crate::sys;
use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};

/// Work of no more steps than this is not worth a thread.
const STEPS_ALONE: usize = 2;
/// Each worker takes up to 2 MiB, so these bound the memory, by default and at most.
const MAX_DEFAULT_WORKERS: usize = 16;
const MAX_WORKERS: usize = 24;
/// Descriptors that the chunks in flight may hold between them.
const OPEN_FILES: usize = 256;

/// Locks, poisoned or not: a panic stops the crew, and is passed on to the caller.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Workers that coordinate through a state `S`.
#[derive(Default)]
pub(crate) struct Crew<S> {
    state: Mutex<S>,
    changed: Condvar,
    stopped: AtomicBool,
    error: Mutex<Option<Error>>,
    helpers: AtomicUsize,
}

impl<S: Send> Crew<S> {
    /// Calls `step` until it returns false, on several threads if there is enough to do. Each has its own `W`.
    pub fn run<W: Default>(
        &self,
        jobs: Option<NonZeroUsize>,
        step: impl Fn(&mut W) -> Result<bool> + Sync,
    ) -> Result<()> {
        let mut own = W::default();
        for _ in 0..STEPS_ALONE {
            if !step(&mut own)? {
                return Ok(());
            }
        }
        let workers = match jobs {
            Some(jobs) => jobs.get().min(MAX_WORKERS),
            None => std::thread::available_parallelism().map_or(1, NonZeroUsize::get).min(MAX_DEFAULT_WORKERS),
        };
        self.helpers.store(workers - 1, Relaxed);
        sys::with_threads(workers - 1, &|| self.repeat(W::default(), &step), || self.repeat(own, &step));
        lock(&self.error).take().map_or(Ok(()), Err)
    }

    fn repeat<W>(&self, mut worker: W, step: impl Fn(&mut W) -> Result<bool>) {
        let stop_unless_done = Stop(self);
        while !self.stopped.load(Relaxed) {
            match step(&mut worker) {
                Ok(true) => {}
                Ok(false) => return std::mem::forget(stop_unless_done),
                Err(error) => {
                    lock(&self.error).get_or_insert(error);
                    return;
                }
            }
        }
    }

    /// How many descriptors one chunk may keep open.
    pub fn files_per_chunk(&self) -> usize {
        (OPEN_FILES / (self.helpers.load(Relaxed) + 1)).min(64)
    }

    /// Changes the state, and wakes those who wait for it.
    pub fn update<T>(&self, change: impl FnOnce(&mut S) -> T) -> T {
        let result = change(&mut lock(&self.state));
        if self.helpers.load(Relaxed) > 0 {
            self.changed.notify_all();
        }
        result
    }

    /// Waits for the state to be `ready`. Fails if another worker has failed, whose error is the one reported.
    pub fn wait_until(&self, ready: impl Fn(&S) -> bool) -> Result<MutexGuard<'_, S>> {
        let waiting = |state: &mut S| !ready(state) && !self.stopped.load(Relaxed);
        let state = self.changed.wait_while(lock(&self.state), waiting).unwrap_or_else(PoisonError::into_inner);
        if self.stopped.load(Relaxed) { Err(Error::new(ErrorKind::Io, "another worker failed")) } else { Ok(state) }
    }
}

/// Stops the crew when it is dropped, so that neither an error nor a panic leaves the others waiting.
struct Stop<'a, S: Send>(&'a Crew<S>);

impl<S: Send> Drop for Stop<'_, S> {
    fn drop(&mut self) {
        self.0.update(|_| self.0.stopped.store(true, Relaxed));
    }
}

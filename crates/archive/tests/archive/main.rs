//! The archiver against the kernel and GNU tar. Most tests mount their own tmpfs, in this process's private namespace.

mod damage;
mod hostile;
mod options;
mod round_trip;
mod support;

use libtest_mimic::{Arguments, Completion, Trial};
use rustix::mount::{MountPropagationFlags, mount_change};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{UnshareFlags, unshare_unsafe};

type Tests = &'static [(&'static str, fn())];

#[macro_export]
#[doc(hidden)]
macro_rules! tests {
    ($($test:ident),* $(,)?) => { pub const TESTS: $crate::Tests = &[$((stringify!($test), $test)),*]; };
}

#[allow(unsafe_code)]
fn enter_private_namespace() -> rustix::io::Result<()> {
    // SAFETY: only `UnshareFlags::FILES` can invalidate descriptors.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }?;
    mount_change("/", MountPropagationFlags::REC | MountPropagationFlags::PRIVATE)
}

fn main() {
    let namespace = enter_private_namespace();
    setrlimit(Resource::Nofile, Rlimit { current: Some(1024), maximum: Some(1024) }).unwrap();
    let groups = [
        (damage::TESTS, Ok(())),
        (hostile::TESTS, Ok(())),
        (options::TESTS, namespace),
        (round_trip::TESTS, namespace),
    ];
    let trials = groups.into_iter().flat_map(|(tests, needs)| {
        tests.iter().map(move |&(name, test)| {
            Trial::ignorable_test(name, move || {
                let Err(error) = needs else {
                    test();
                    return Ok(Completion::Completed);
                };
                let reason = format!("needs root, to mount a tmpfs: {error}");
                let in_ci = std::env::var("CI").is_ok_and(|value| value == "true");
                if in_ci { Err(reason.into()) } else { Ok(Completion::ignored_with(reason)) }
            })
        })
    });
    // Some tests change the umask or the limit on open files.
    libtest_mimic::run(&Arguments { test_threads: Some(1), ..Arguments::from_args() }, trials.collect()).exit();
}

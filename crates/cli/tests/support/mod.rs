//! Runs each test as the init of its own pid and mount namespaces, in an empty tmpfs. Whatever it mounts or starts ends
//! with it, and to mountsnap those namespaces are "the host".
#![allow(dead_code, reason = "each test program uses its own part of this")]

mod sandbox;

use std::process::{Command, Stdio};

use libtest_mimic::{Arguments, Completion, Failed, Trial};

#[allow(unused_imports)]
pub use self::sandbox::{CLOSE_ALL, DUMP, RESTORE, Sandbox, describe_mounts, make_root};

pub const MOUNTSNAP: &str = env!("CARGO_BIN_EXE_mountsnap");
/// Runs the rest of a command line as an ordinary user.
pub const AS_USER: &str = "setpriv --reuid 1234 --regid 1234 --clear-groups";
const CHOSEN: &str = "MOUNTSNAP_TEST";
const SKIPPED: i32 = 77;

pub type Test = (&'static str, fn());

/// The named functions, as a list of [`Test`].
#[macro_export]
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        &[$((concat!(module_path!(), "::", stringify!($test)), $test as fn())),*]
    };
}

pub fn main(groups: &[&[Test]]) {
    let tests = groups.concat().into_iter().map(|(name, test)| (name.split_once("::").unwrap().1, test));
    if let Ok(chosen) = std::env::var(CHOSEN) {
        return tests.filter(|(name, _)| *name == chosen).for_each(|(_, test)| run_inside(test));
    }
    let trials = tests.map(|(name, _)| Trial::ignorable_test(name, move || run_outside(name))).collect();
    libtest_mimic::run(&Arguments::from_args(), trials).exit()
}

fn run_outside(name: &str) -> Result<Completion, Failed> {
    let skipped = |reason: &str| match std::env::var("CI").as_deref() {
        Ok("true") => Err(format!("a skip fails in CI: {reason}").into()),
        _ => Ok(Completion::ignored_with(reason)),
    };
    if !rustix::process::geteuid().is_root() || !Command::new("unshare").args(["-m", "true"]).output()?.status.success()
    {
        return skipped("needs root with the privilege to mount");
    }
    let (scratch, log) = (tempfile::tempdir()?, tempfile::NamedTempFile::new()?);
    let status = Command::new("timeout")
        .args(["-s", "KILL", "600", "unshare", "-m", "--propagation", "private", "-p", "--kill-child", "--mount-proc"])
        .arg(std::env::current_exe()?)
        .env(CHOSEN, name)
        .current_dir(&scratch)
        .stdin(Stdio::null())
        .stdout(log.as_file().try_clone()?)
        .stderr(log.as_file().try_clone()?)
        .status()?;
    let said = String::from_utf8_lossy(&std::fs::read(&log)?).into_owned();
    match status.code() {
        Some(0) => {
            if Arguments::from_args().nocapture {
                said.lines().for_each(|line| println!("{name}: {line}"));
            }
            Ok(Completion::Completed)
        }
        Some(SKIPPED) => skipped(said.lines().last().unwrap_or_default()),
        _ => Err(format!("{status}\n{said}").into()),
    }
}

fn run_inside(test: fn()) {
    #[allow(unsafe_code)]
    // SAFETY: nothing of ours is open yet. A descriptor that was inherited would end up in the sandboxes.
    unsafe {
        libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0)
    };
    let scratch = std::env::current_dir().unwrap();
    sh("mount -t tmpfs -o mode=755 scratch \"$PWD\"");
    std::env::set_current_dir(scratch).unwrap();
    // Other users can run this copy, wherever the checkout is.
    sh(&format!("mkdir bin; cp '{MOUNTSNAP}' bin/mountsnap"));
    test();
}

/// Ends the test as skipped.
pub fn skip(reason: &str) -> ! {
    println!("{reason}");
    std::process::exit(SKIPPED)
}

/// Skips the test unless these programs are installed.
pub fn need(programs: &[&str]) {
    if let Some(program) = programs.iter().find(|program| run(&format!("command -v {program}")).status != 0) {
        skip(&format!("needs {program}"));
    }
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
}

/// A bash that stops at the first failure. `mountsnap` is in its PATH, and `$HERE` is the scratch directory.
pub fn bash(script: &str) -> Command {
    let here = std::env::current_dir().unwrap();
    let mut command = Command::new("bash");
    command.args(["-euo", "pipefail", "-c", script]).env("HERE", &here).env("LC_ALL", "C");
    command.env("PATH", format!("{}/bin:{}:/usr/sbin:/sbin", here.display(), std::env::var("PATH").unwrap()));
    command
}

/// Runs a script in the scratch directory. Its output goes through files, so what it leaves running does not hold us up.
pub fn run(script: &str) -> Ran {
    let [out, err] = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    let copy = |file: &tempfile::NamedTempFile| file.as_file().try_clone().unwrap();
    let status = bash(script).stdout(copy(&out)).stderr(copy(&err)).status().unwrap();
    let [out, err] = [out, err].map(|file| String::from_utf8_lossy(&std::fs::read(file).unwrap()).into_owned());
    let status = status.code().unwrap_or_else(|| 128 + std::os::unix::process::ExitStatusExt::signal(&status).unwrap());
    Ran { status, out, err }
}

/// The trimmed output of a script that must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    let ran = run(script);
    assert_eq!(ran.status, 0, "{script}\n{}{}", ran.out, ran.err);
    ran.out.trim_end().into()
}

/// Asserts that a script exits with `status`, and that its stderr has each of `words`. Returns that.
#[track_caller]
pub fn says(script: &str, status: i32, words: &[&str]) -> String {
    let ran = run(script);
    assert_eq!(ran.status, status, "{script}\n{}{}", ran.out, ran.err);
    for word in words {
        assert!(ran.err.contains(word), "{script}\ndid not say {word:?}:\n{}", ran.err);
    }
    ran.err
}

pub fn json(text: &str) -> serde_json::Value {
    serde_json::from_str(text).unwrap()
}

/// The codes of the differences in a file that `--report` wrote.
pub fn differences(report: &str) -> Vec<String> {
    let report = json(&std::fs::read_to_string(report).unwrap());
    report["differences"].as_array().unwrap().iter().map(|found| found["code"].as_str().unwrap().into()).collect()
}

/// Polls for up to 20 seconds.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..4000 {
        if holds() {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    panic!("gave up waiting until {what}");
}

/// The live processes of this test other than itself, after reaping orphans. Call it while no `Child` is to be waited for.
pub fn processes() -> Vec<u32> {
    while let Ok(Some(_)) = rustix::process::wait(rustix::process::WaitOptions::NOHANG) {}
    let pids =
        std::fs::read_dir("/proc").unwrap().filter_map(|entry| entry.unwrap().file_name().to_str()?.parse().ok());
    pids.filter(|pid| *pid != 1).collect()
}

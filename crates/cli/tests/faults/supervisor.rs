//! Runs the command under a seccomp supervisor, which counts the system calls of all its processes and sabotages one.
//! The product needs no hook for this, and can still use ptrace itself.
#![allow(unsafe_code, reason = "seccomp's user notification has no safe wrapper")]

use std::collections::HashSet;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitStatus};
use std::sync::atomic::{AtomicI32, AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};

/// The calls that cannot fail as mountsnap makes them, and those for memory, which a cap on memory covers.
const INFALLIBLE: &[libc::c_long] = &[
    libc::SYS_brk,
    libc::SYS_clock_gettime,
    libc::SYS_clock_nanosleep,
    libc::SYS_close,
    libc::SYS_exit,
    libc::SYS_exit_group,
    libc::SYS_futex,
    libc::SYS_getegid,
    libc::SYS_geteuid,
    libc::SYS_getpid,
    libc::SYS_getppid,
    libc::SYS_getrandom,
    libc::SYS_gettid,
    libc::SYS_kill,
    libc::SYS_madvise,
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_mremap,
    libc::SYS_munmap,
    libc::SYS_rseq,
    libc::SYS_rt_sigaction,
    libc::SYS_rt_sigprocmask,
    libc::SYS_rt_sigreturn,
    libc::SYS_rt_sigtimedwait,
    libc::SYS_sched_getaffinity,
    libc::SYS_sched_yield,
    libc::SYS_set_robust_list,
    libc::SYS_setfsgid,
    libc::SYS_setfsuid,
    libc::SYS_shutdown,
    libc::SYS_sigaltstack,
    libc::SYS_umask,
    libc::SYS_uname,
    libc::SYS_wait4,
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    /// The call fails with ENOMEM.
    Fail,
    /// The process that makes the call is killed, be it the command, the worker, a guardian or another helper.
    KillCaller,
    /// The command alone gets this signal.
    Signal(i32),
    /// Its whole process group does.
    SignalGroup(i32),
}

pub struct Call {
    pub number: libc::c_long,
    pub arguments: [u64; 6],
    pub thread: i32,
}

pub struct Outcome {
    pub status: ExitStatus,
    pub out: String,
    pub err: String,
    /// How many calls were counted.
    pub calls: usize,
    /// The call that met the fault, if the command came so far.
    pub hit: Option<String>,
}

/// Runs `mountsnap` with these words, and lets its call number `at` meet `fault`.
pub fn run_with(words: &str, fault: Fault, at: usize) -> Outcome {
    run_watched(words, move |index, _| (index == at).then_some(fault))
}

/// The same, but `decide` sees each call while its thread waits.
pub fn run_watched(words: &str, decide: impl FnMut(usize, &Call) -> Option<Fault> + Send + 'static) -> Outcome {
    let mut command = Command::new("bin/mountsnap");
    let [out, err] = ["stdout", "stderr"].map(|name| std::fs::File::create(name).unwrap());
    command.args(words.split_whitespace()).stdout(out).stderr(err).process_group(0);
    let shared = Arc::new(Shared::default());
    let (spawning, supervising) = (shared.clone(), shared.clone());
    // A filter stays with its thread, and goes to that thread's children.
    let spawner = std::thread::spawn(move || {
        spawning.spawner.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
        spawning.listener.set(install_filter()).unwrap();
        command.spawn().unwrap()
    });
    // It lives as long as any process under the filter, which may be longer than the command.
    std::thread::spawn(move || supervising.supervise(decide));
    let status = spawner.join().unwrap().wait().unwrap();
    let [out, err] = ["stdout", "stderr"].map(|name| String::from_utf8_lossy(&std::fs::read(name).unwrap()).into());
    Outcome { status, out, err, calls: shared.calls.load(SeqCst), hit: shared.hit.get().cloned() }
}

#[derive(Default)]
struct Shared {
    listener: OnceLock<OwnedFd>,
    spawner: AtomicI32,
    calls: AtomicUsize,
    hit: OnceLock<String>,
}

fn install_filter() -> OwnedFd {
    let instruction = |code: u32, jt: usize, k: u32| libc::sock_filter { code: code as u16, jt: jt as u8, jf: 0, k };
    let mut program = vec![instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for (index, number) in INFALLIBLE.iter().enumerate() {
        program.push(instruction(libc::BPF_JMP | libc::BPF_JEQ, INFALLIBLE.len() - index, *number as u32));
    }
    program.extend([libc::SECCOMP_RET_USER_NOTIF, libc::SECCOMP_RET_ALLOW].map(|k| instruction(libc::BPF_RET, 0, k)));
    let program = libc::sock_fprog { len: program.len() as u16, filter: program.as_mut_ptr() };
    let flags = libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
    // SAFETY: the kernel copies the program, and the descriptor that it returns is new.
    unsafe {
        let listener = libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program);
        assert!(listener >= 0, "seccomp: {}", std::io::Error::last_os_error());
        OwnedFd::from_raw_fd(listener as i32)
    }
}

impl Shared {
    fn supervise(&self, mut decide: impl FnMut(usize, &Call) -> Option<Fault>) {
        let (listener, mut command, mut strangers) = (self.listener.wait().as_raw_fd(), None, HashSet::new());
        const SET_FLAGS: libc::Ioctl = 0x4008_2104;
        const SYNC_WAKE_UP: u64 = 1;
        // SAFETY: the request takes a plain number. It only saves time, where the kernel has it.
        unsafe { libc::ioctl(listener, SET_FLAGS, SYNC_WAKE_UP) };
        while let Some((id, call)) = receive(listener) {
            // Until its first socket pair the command is only being loaded, and reading its arguments.
            if call.number == libc::SYS_socketpair && call.thread != self.spawner.load(SeqCst) {
                command.get_or_insert(call.thread);
            }
            let counts = |_: &i32| call.can_fail() && !strangers.contains(&call.thread);
            let mut error = 0;
            if let Some(command) = command.filter(counts) {
                strangers.extend((call.number == libc::SYS_execve).then_some(call.thread));
                if let Some(fault) = decide(self.calls.fetch_add(1, SeqCst), &call) {
                    let (number, arguments, process) = (call.number, call.arguments, call.thread - command);
                    let _ = self.hit.set(format!("call {number} {arguments:x?} of process +{process}"));
                    error = fault.inflict(command, call.thread);
                }
            }
            let flags = if error == 0 { libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32 } else { 0 };
            let response = libc::seccomp_notif_resp { id, val: 0, error, flags };
            // SAFETY: the request reads one response. It fails only if the caller has been killed or interrupted.
            unsafe { libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_SEND, &response) };
        }
    }
}

/// The next call, or `None` once no process has the filter.
fn receive(listener: i32) -> Option<(u64, Call)> {
    loop {
        let mut source = libc::pollfd { fd: listener, events: libc::POLLIN, revents: 0 };
        // SAFETY: zeroes are a valid notification, and each call writes only the one structure that it is given.
        let (notice, received) = unsafe {
            let mut notice: libc::seccomp_notif = std::mem::zeroed();
            libc::poll(&mut source, 1, -1);
            let is_ready = source.revents & libc::POLLIN != 0;
            let received = is_ready && libc::ioctl(listener, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notice) == 0;
            (notice, received)
        };
        if received {
            let call = Call { number: notice.data.nr.into(), arguments: notice.data.args, thread: notice.pid as i32 };
            return Some((notice.id, call));
        } else if source.revents & libc::POLLHUP != 0 {
            return None;
        }
    }
}

impl Call {
    /// What its first argument is open on.
    pub fn file(&self) -> String {
        let link = std::fs::read_link(format!("/proc/{}/fd/{}", self.thread, self.arguments[0] as i32));
        link.unwrap_or_default().to_string_lossy().into()
    }

    /// The start of the string that an argument points at, if it is one.
    pub fn text(&self, argument: usize) -> String {
        let (memory, mut text) = (std::fs::File::open(format!("/proc/{}/mem", self.thread)), [0; 64]);
        let _ = memory.and_then(|memory| memory.read_at(&mut text, self.arguments[argument]));
        String::from_utf8_lossy(text.split(|byte| *byte == 0).next().unwrap()).into()
    }

    fn can_fail(&self) -> bool {
        match self.number {
            libc::SYS_fcntl => self.arguments[1] as i32 != libc::F_GETFD,
            libc::SYS_prctl => self.arguments[0] as i32 != libc::PR_SET_PDEATHSIG,
            libc::SYS_prlimit64 => self.arguments[2] != 0,
            // This is the idle process at rest, after the restore.
            libc::SYS_read => !self.file().contains("signalfd"),
            _ => true,
        }
    }
}

impl Fault {
    /// Returns the result of the call, or 0 to let it go on.
    fn inflict(self, command: i32, caller: i32) -> i32 {
        let (target, signal) = match self {
            Self::Fail => return -libc::ENOMEM,
            Self::KillCaller => (caller, libc::SIGKILL),
            Self::Signal(signal) => (command, signal),
            Self::SignalGroup(signal) => (-command, signal),
        };
        // SAFETY: the call takes plain numbers.
        unsafe { libc::kill(target, signal) };
        // The signal may be slower than the call, which must not go on.
        if self == Self::KillCaller { -libc::EINTR } else { 0 }
    }
}

//! Finds the threads of a process tree, and all others in its mount namespaces.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use rustix::io::Errno;
use rustix::process::{Pid, getpid, getppid};
use serde::{Deserialize, Serialize};

use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::procfs::Proc;
use crate::text::number;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Thread {
    pub pid: i32,
    pub tid: i32,
    pub mount_namespace: u32,
}

impl Thread {
    /// Its directory below `/proc`.
    pub fn path(&self) -> String {
        format!("{}/task/{}", self.pid, self.tid)
    }
}

#[derive(Default, Serialize, Deserialize)]
pub struct Members {
    /// The threads of the tree, those of the root process first.
    pub tree: Vec<Thread>,
    /// For each namespace to dump, the first thread in it. The root task's comes first.
    pub residents: Vec<Thread>,
    /// Threads from outside the tree that are in one of those namespaces.
    pub visitors: Vec<Thread>,
}

struct Process {
    parent: i32,
    threads: Vec<Thread>,
}

/// Remembers what it has seen of unrelated processes, so that looking again while the tree is frozen is quick.
pub struct Scanner<'a> {
    proc: &'a Proc,
    root: i32,
    /// These are never members, and nor are the worker's children.
    caller: i32,
    worker: i32,
    host_namespaces: Vec<u32>,
    known: BTreeMap<i32, Process>,
}

/// A missing process has exited, and a hidden one is somebody else's.
pub fn unless_gone<T>(outcome: std::io::Result<T>) -> std::io::Result<Option<T>> {
    match outcome {
        Err(error)
            if matches!(
                Errno::from_io_error(&error),
                Some(Errno::NOENT | Errno::SRCH | Errno::ACCESS | Errno::PERM)
            ) =>
        {
            Ok(None)
        }
        other => other.map(Some),
    }
}

/// The fields of a `stat` file that follow the command's name, which may hold anything.
pub fn stat_fields(stat: &[u8]) -> impl Iterator<Item = &[u8]> {
    stat.rsplit(|&byte| byte == b')').next().unwrap_or_default().split(|&byte| byte == b' ').skip(1)
}

impl<'a> Scanner<'a> {
    /// Call it in the worker.
    pub fn new(proc: &'a Proc, root: u32, host_namespaces: Vec<u32>) -> Self {
        let (caller, worker) = (Pid::as_raw(getppid()), getpid().as_raw_pid());
        Self { proc, root: root as i32, caller, worker, host_namespaces, known: BTreeMap::new() }
    }

    fn read(&self, pid: i32) -> std::io::Result<Option<Process>> {
        const KERNEL_THREAD: u32 = 0x20_0000;
        let Some(stat) = unless_gone(self.proc.read(&format!("{pid}/stat")))? else { return Ok(None) };
        let fields: Vec<_> = stat_fields(&stat).collect();
        let field = |index: usize| fields.get(index).and_then(|digits| number::<u32>(digits)).unwrap_or(0);
        let tids = match field(17) {
            _ if field(6) & KERNEL_THREAD != 0 => Vec::new(),
            1 => vec![pid],
            _ => unless_gone(self.proc.numbers(&format!("{pid}/task")).map_err(Into::into))?.unwrap_or_default(),
        };
        let mut threads = Vec::new();
        for tid in tids {
            let namespace =
                unless_gone(self.proc.namespace_id(&format!("{pid}/task/{tid}"), "mnt").map_err(Into::into))?;
            threads.extend(namespace.map(|mount_namespace| Thread { pid, tid, mount_namespace }));
        }
        Ok(Some(Process { parent: field(1) as i32, threads }))
    }

    pub fn scan(&mut self) -> Result<Members> {
        let mut processes = BTreeMap::new();
        for pid in self.proc.numbers(".").cannot(|| "list processes")? {
            let process = match self.known.remove(&pid) {
                Some(known) => Some(known),
                None => self.read(pid).cannot(|| format!("examine process {pid}"))?,
            };
            processes.extend(process.map(|process| (pid, process)));
        }
        let mut children = HashMap::<_, Vec<_>>::new();
        for (&pid, process) in &processes {
            children.entry(process.parent).or_default().push(pid);
        }
        let mut take_subtree = |top: i32| {
            let (mut threads, mut pending) = (Vec::new(), VecDeque::from([top]));
            while let Some(pid) = pending.pop_front() {
                threads.extend(processes.remove(&pid).into_iter().flat_map(|process| process.threads));
                pending.extend(children.remove(&pid).into_iter().flatten());
            }
            threads
        };
        // mountsnap may have been started from within the tree.
        take_subtree(self.worker);
        let mut members = Members { tree: take_subtree(self.root), ..Members::default() };
        members.tree.retain(|thread| thread.pid != self.caller);
        let mut namespaces = HashSet::new();
        let is_new = |thread: &&Thread| {
            !self.host_namespaces.contains(&thread.mount_namespace) && namespaces.insert(thread.mount_namespace)
        };
        members.residents = members.tree.iter().filter(is_new).copied().collect();
        self.check_root(&members)?;
        processes.retain(|_, process| {
            let before = members.visitors.len();
            members
                .visitors
                .extend(process.threads.iter().filter(|thread| namespaces.contains(&thread.mount_namespace)));
            members.visitors.len() == before
        });
        self.known = processes;
        Ok(members)
    }

    fn check_root(&self, members: &Members) -> Result<()> {
        let root = self.root;
        match members.tree.first().filter(|thread| thread.pid == root) {
            Some(thread) if !self.host_namespaces.contains(&thread.mount_namespace) => return Ok(()),
            None if root != self.caller => {
                let error = Error::new(ErrorKind::Argument, format!("cannot dump process {root}"));
                return Err(match self.proc.namespace_id(&root.to_string(), "mnt") {
                    Err(Errno::ACCESS | Errno::PERM) => error.cause("it belongs to another user").remedy("run as root"),
                    _ => error.cause("there is no such process, or it has exited"),
                });
            }
            _ => {}
        }
        let error = Error::new(ErrorKind::Argument, format!("there is nothing to dump in process {root}"))
            .cause("it is in the host's mount namespace");
        let others: Vec<_> = members.residents.iter().map(|thread| thread.pid.to_string()).collect();
        Err(match others.is_empty() {
            true => error.remedy("name a process inside the container"),
            false => error.remedy(format!("name one of its descendants that have their own: {}", others.join(", "))),
        })
    }
}

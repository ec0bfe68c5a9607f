//! Entering, making and identifying namespaces. Only for use in forked children.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use rustix::fs::OFlags;
use rustix::io::{self, Errno};
use rustix::thread::{self, CpuSet, LinkNameSpaceType, UnshareFlags};

use super::channel::exactly;
use super::classic::{self, Propagation};
use super::process::{self, Child};
use super::procfs::Proc;
use super::{check, credentials, file};
use crate::error::{Context, Error, ErrorKind, Result};
use crate::model::{IdMap, IdMaps, ViewKind};

pub fn unshare(flags: UnshareFlags) -> io::Result<()> {
    // SAFETY: only unsharing the table of descriptors is hazardous, and that flag is removed.
    unsafe { thread::unshare_unsafe(flags - UnshareFlags::FILES) }
}

pub fn flag(kind: ViewKind) -> UnshareFlags {
    match kind {
        ViewKind::Pid => UnshareFlags::NEWPID,
        ViewKind::Ipc => UnshareFlags::NEWIPC,
        ViewKind::Net => UnshareFlags::NEWNET,
        ViewKind::Cgroup => UnshareFlags::NEWCGROUP,
    }
}

pub fn enter(namespace: impl AsFd, kind: ViewKind) -> Result<()> {
    let link = match kind {
        ViewKind::Pid => LinkNameSpaceType::ProcessID,
        ViewKind::Ipc => LinkNameSpaceType::InterProcessCommunication,
        ViewKind::Net => LinkNameSpaceType::Network,
        ViewKind::Cgroup => LinkNameSpaceType::ControlGroup,
    };
    thread::move_into_link_name_space(namespace.as_fd(), Some(link))
        .cannot(|| format!("join a {} namespace", kind.name()))
}

/// The root and the working directory become the top mount of its `/`.
pub fn enter_mounts(namespace: impl AsFd) -> Result<()> {
    // A thread that was joined a moment ago may still share our root and working directory.
    unshare(UnshareFlags::FS)
        .and_then(|()| thread::move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Mount)))
        .cannot(|| "join a mount namespace")
}

/// Joins a user namespace with all capabilities, and with ids that it can name.
pub fn enter_user(proc: &Proc, user: impl AsFd) -> Result<()> {
    if is_own_user(proc, &user)? {
        return Ok(());
    }
    let ours = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    thread::move_into_link_name_space(user.as_fd(), Some(LinkNameSpaceType::User))
        .cannot(|| "join a user namespace")?;
    credentials::take_mapped_ids(proc, ours)
}

pub fn change_root(root: impl AsFd) -> Result<()> {
    rustix::process::fchdir(root).and_then(|()| rustix::process::chroot(".")).cannot(|| "change the root directory")
}

/// Moves to a copy of the current mount namespace. Made from another user namespace, the copy has every mount locked.
pub fn copy_mounts() -> Result<()> {
    unshare(UnshareFlags::NEWNS).cannot(|| "make a mount namespace")
}

/// Moves to a copy from which no change reaches the original.
pub fn private_copy(proc: &Proc) -> Result<()> {
    copy_mounts().and_then(|()| make_all_private(proc))
}

pub fn make_all_private(proc: &Proc) -> Result<()> {
    file::open_path("/".as_ref())
        .and_then(|root| classic::propagate(proc, root, Propagation::Private, true))
        .cannot(|| "make the copy of a mount namespace private")
}

/// Moves to a copy that can be pinned in the namespace numbered `pinner`, which takes a higher number.
/// Some kernels hand out numbers in batches for each CPU, so a newer one can be lower.
pub fn copy_mounts_after(proc: &Proc, pinner: Option<u64>) -> Result<OwnedFd> {
    let allowed = pinner.map(|_| thread::sched_getaffinity(None)).transpose().cannot(|| "list the CPUs")?;
    let mut cpus = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_some_and(|allowed| allowed.is_set(*cpu)));
    loop {
        copy_mounts()?;
        let copy = proc.namespace("self", "mnt")?;
        let Some(cpu) = cpus.next().filter(|_| sequence_number(&copy) <= pinner) else { return Ok(copy) };
        let mut only = CpuSet::new();
        only.set(cpu);
        thread::sched_setaffinity(None, &only).cannot(|| "move to another CPU")?;
    }
}

/// The inode number, by which `/proc` names a namespace.
pub fn id(namespace: impl AsFd) -> Result<u32> {
    rustix::fs::fstat(namespace).map(|stat| stat.st_ino as u32).cannot(|| "identify a namespace")
}

/// The user namespace that owns a namespace, which for a user namespace is its parent.
/// `None` if that is this process's own or lies outside it.
pub fn owner(proc: &Proc, namespace: impl AsFd) -> Result<Option<OwnedFd>> {
    const NS_GET_USERNS: libc::Ioctl = 0xb701;
    // SAFETY: the request takes no argument.
    let owner = match check(unsafe { libc::ioctl(namespace.as_fd().as_raw_fd(), NS_GET_USERNS) }) {
        Err(Errno::PERM) => return Ok(None),
        other => other.cannot(|| "find the owner of a namespace")?,
    };
    // SAFETY: the descriptor is new, so nothing else owns it.
    let owner = unsafe { OwnedFd::from_raw_fd(owner as i32) };
    Ok((!is_own_user(proc, &owner)?).then_some(owner))
}

/// Whether this process is in that user namespace.
pub fn is_own_user(proc: &Proc, user: impl AsFd) -> Result<bool> {
    match proc.namespace_id("self", "user") {
        // A kernel without user namespaces has no such link.
        Err(Errno::NOENT) => Ok(true),
        ours => Ok(ours.cannot(|| "identify our user namespace")? == id(user)?),
    }
}

/// The number by which the kernel orders mount namespaces, where it tells.
pub fn sequence_number(namespace: impl AsFd) -> Option<u64> {
    const NS_GET_MNTNS_ID: rustix::ioctl::Opcode = rustix::ioctl::opcode::read::<u64>(0xb7, 5);
    // SAFETY: the request writes one u64.
    unsafe { rustix::ioctl::ioctl(namespace, rustix::ioctl::Getter::<NS_GET_MNTNS_ID, u64>::new()) }.ok()
}

/// Runs `body` with the `/proc` directory of a child that has done `prepare`.
fn with_resident<T>(
    proc: &Proc,
    prepare: impl FnOnce() -> Result<()>,
    body: impl FnOnce(&Proc, &Child) -> Result<T>,
) -> Result<T> {
    let (child, channel) = Child::tied(|channel| {
        let own_directory = || proc.file("self", OFlags::PATH).cannot(|| "open /proc/self");
        channel.answer(prepare().and_then(|()| Ok(((), vec![own_directory()?]))))?;
        channel.receive::<()>().map(drop)
    })?;
    let [directory] = exactly(channel.outcome::<()>()?.1)?;
    body(&Proc::at(directory), &child)
}

/// The maps of a user namespace, to this process's ids, and whether it allows `setgroups`.
pub fn describe_user(proc: &Proc, user: BorrowedFd) -> Result<(IdMaps, bool)> {
    let join =
        || thread::move_into_link_name_space(user, Some(LinkNameSpaceType::User)).cannot(|| "join a user namespace");
    with_resident(
        proc,
        || credentials::set_traceable(false).and_then(|()| join()),
        |resident, _| {
            let setgroups = resident.read("setgroups").cannot(|| "read the setgroups file")?;
            Ok((resident.id_maps(".")?, setgroups.starts_with(b"allow")))
        },
    )
}

/// Makes a user namespace below this process's own.
pub fn create_user(proc: &Proc, maps: &IdMaps, setgroups: bool) -> Result<OwnedFd> {
    let prepare = || {
        unshare(UnshareFlags::NEWUSER).cannot(|| "make a user namespace")?;
        credentials::set_traceable(true)
    };
    with_resident(proc, prepare, |resident, child| {
        let own_id_only = |map: &IdMap, id| matches!(map.0[..], [range] if (range.outside, range.count) == (id, 1));
        let direct = credentials::is_privileged()
            || own_id_only(&maps.uids, rustix::process::geteuid().as_raw())
                && own_id_only(&maps.gids, rustix::process::getegid().as_raw());
        if !setgroups || direct && !credentials::is_privileged() {
            resident.write("setgroups", b"deny").cannot(|| "deny setgroups")?;
        }
        for (map, file, tool) in [(&maps.uids, "uid_map", "newuidmap"), (&maps.gids, "gid_map", "newgidmap")] {
            let numbers = map.0.iter().map(|range| [range.inside, range.outside, range.count].map(|id| id.to_string()));
            if map.0.is_empty() {
                continue;
            } else if direct {
                let lines: String = numbers.map(|line| line.join(" ") + "\n").collect();
                resident.write(file, lines.as_bytes()).cannot(|| format!("write the {file} {map}"))?;
            } else {
                run(&[tool.into(), child.pid().to_string()].into_iter().chain(numbers.flatten()).collect::<Vec<_>>())?;
            }
        }
        resident.namespace(".", "user")
    })
}

fn run(command: &[String]) -> Result<()> {
    let words: Vec<_> = command.iter().filter_map(|word| std::ffi::CString::new(word.as_str()).ok()).collect();
    let child = Child::fork(|| if process::exec(&words) == Errno::NOENT { 127 } else { 126 })?;
    match child.wait().map(process::shell_status) {
        Some(0) => Ok(()),
        Some(127) => Err(Error::new(
            ErrorKind::System,
            format!("mapping other users' ids needs {}, which is not installed", command[0]),
        )),
        _ => Err(Error::new(ErrorKind::System, format!("{} failed", command.join(" ")))),
    }
}

/// Moves to a new user namespace in which this process is root.
pub fn become_own_root(proc: &Proc) -> Result<()> {
    let single = |id| IdMap(vec![crate::model::IdRange::new(0, id, 1)]);
    let maps =
        IdMaps { uids: single(rustix::process::geteuid().as_raw()), gids: single(rustix::process::getegid().as_raw()) };
    enter_user(proc, create_user(proc, &maps, false)?)
}

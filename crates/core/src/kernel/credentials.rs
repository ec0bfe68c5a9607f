//! Who this process is.

use rustix::io;
use rustix::process::{self, DumpableBehavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets, Gid, Uid};

use super::process::renew_tie;
use super::procfs::Proc;
use crate::error::{Context, Result};

/// Whether this process may mount in namespaces of its own user namespace.
pub fn is_privileged() -> bool {
    thread::capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::SYS_ADMIN))
}

/// After joining a user namespace: takes its lowest ids, unless `ours` have a name there already.
pub(super) fn take_mapped_ids(proc: &Proc, ours: (u32, u32)) -> Result<()> {
    let maps = proc.id_maps("self")?;
    let (uid, gid) = (process::geteuid().as_raw(), process::getegid().as_raw());
    // An unmapped id reads as the overflow id, which may itself be mapped, to somebody else.
    let is_ours = |map: &crate::model::IdMap, id, before| {
        map.outside(id).is_some_and(|outside| id != crate::model::OVERFLOW_ID || outside == before)
    };
    let switch = || -> io::Result<()> {
        if !is_ours(&maps.gids, gid, ours.1) {
            // This is refused where setgroups is denied, and the groups are then meant to stay.
            thread::set_thread_groups(&[])
                .or_else(|errno| if errno == io::Errno::PERM { Ok(()) } else { Err(errno) })?;
            let gid = Gid::from_raw(maps.gids.first_inside().ok_or(io::Errno::INVAL)?);
            thread::set_thread_res_gid(gid, gid, gid)?;
        }
        if !is_ours(&maps.uids, uid, ours.0) {
            let uid = Uid::from_raw(maps.uids.first_inside().ok_or(io::Errno::INVAL)?);
            thread::set_thread_res_uid(uid, uid, uid)?;
        }
        Ok(())
    };
    switch().cannot(|| format!("take an id in the user namespace with {maps}"))?;
    renew_tie();
    set_traceable(false)
}

/// A helper that holds the host's descriptors must not be traceable from a sandbox's user namespace.
pub fn set_traceable(traceable: bool) -> Result<()> {
    let behavior = if traceable { DumpableBehavior::Dumpable } else { DumpableBehavior::NotDumpable };
    process::set_dumpable_behavior(behavior).cannot(|| "set the dumpable attribute")
}

/// Runs `body` with other file system ids, keeping every capability.
///
/// A file system of a user namespace refuses to make files for ids that the namespace cannot name.
pub fn as_file_owner<T>(owner: Option<(u32, u32)>, body: impl FnOnce() -> Result<T>) -> Result<T> {
    let own = (process::geteuid().as_raw(), process::getegid().as_raw());
    let Some(owner) = owner.filter(|owner| *owner != own) else { return body() };
    let capabilities = thread::capabilities(None).cannot(|| "read capabilities")?;
    set_file_ids(owner, capabilities)?;
    let outcome = body();
    set_file_ids(own, capabilities).and(outcome)
}

fn set_file_ids((uid, gid): (u32, u32), capabilities: CapabilitySets) -> Result<()> {
    // SAFETY: the calls take plain numbers. They report no error, but return the id that was in force.
    let taken = unsafe {
        libc::setfsgid(gid);
        libc::setfsuid(uid);
        (libc::setfsuid(uid) as u32, libc::setfsgid(gid) as u32)
    };
    renew_tie();
    let outcome = if taken == (uid, gid) { thread::set_capabilities(None, capabilities) } else { Err(io::Errno::PERM) };
    outcome.cannot(|| format!("act as {uid}:{gid}"))
}

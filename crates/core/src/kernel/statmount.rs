//! The maps of idmapped mounts, which only `statmount` reports.

use std::collections::HashMap;

use rustix::fs::{self, AtFlags, StatxFlags};
use rustix::io;

use super::check;
use crate::model::{IdMap, IdMaps, Idmapping, Mount, MountId};

const SYS_STATMOUNT: libc::c_long = 457;
const SYS_LISTMOUNT: libc::c_long = 458;
const MNT_BASIC: u64 = 0x2;
const MNT_MAPS: u64 = 0x2000 | 0x4000;
const SUPPORTED_MASK: u64 = 0x1000;

/// Offsets in the kernel's `struct statmount`.
const AT_MASK: usize = 8;
const AT_OLD_ID: usize = 56;
const AT_SUPPORTED_MASK: usize = 144;
const AT_UID_MAP: usize = 152;
const AT_GID_MAP: usize = 160;
const AT_STRINGS: usize = 512;

/// The kernel's `struct mnt_id_req`.
#[repr(C)]
struct Request {
    size: u32,
    spare: u32,
    mount: u64,
    parameter: u64,
}

fn call<T>(number: libc::c_long, mount: u64, parameter: u64, buffer: &mut [T]) -> io::Result<usize> {
    let request = Request { size: size_of::<Request>() as u32, spare: 0, mount, parameter };
    // SAFETY: statmount is given bytes and listmount u64s, and each writes at most as many as it is told of.
    check(unsafe { libc::syscall(number, &request, buffer.as_mut_ptr(), buffer.len(), 0) }).map(|count| count as usize)
}

fn root_id() -> io::Result<u64> {
    const MNT_ID_UNIQUE: StatxFlags = StatxFlags::from_bits_retain(0x4000);
    Ok(fs::statx(fs::CWD, c"/", AtFlags::empty(), MNT_ID_UNIQUE)?.stx_mnt_id)
}

fn field<const N: usize>(answer: &[u8], at: usize) -> [u8; N] {
    std::array::from_fn(|index| answer[at + index])
}

pub fn reports_maps() -> bool {
    let mut answer = [0u8; AT_STRINGS];
    root_id().and_then(|root| call(SYS_STATMOUNT, root, SUPPORTED_MASK, &mut answer)).is_ok()
        && u64::from_ne_bytes(field(&answer, AT_SUPPORTED_MASK)) & MNT_MAPS == MNT_MAPS
}

/// Whether [`idmaps`] would tell more about these mounts than mountinfo has.
pub fn is_needed(mounts: &[Mount]) -> bool {
    mounts.iter().any(|mount| mount.extra.idmap.is_some()) && reports_maps()
}

/// Gives `mounts` their maps, in the ids inside `ids`. One that cannot be told in those stays unknown.
pub fn apply(maps: Vec<(MountId, IdMaps)>, mounts: &mut [Mount], ids: &IdMaps) {
    let mut maps: HashMap<_, _> = maps.into_iter().collect();
    for mount in mounts {
        if let Some(map) = maps.remove(&mount.id).and_then(|map| map.then(&ids.inverse())) {
            mount.extra.idmap = Some(Idmapping::Known(map.into()));
        }
    }
}

/// The map of each idmapped mount below this process's root, with this process's ids outside.
pub fn idmaps() -> io::Result<Vec<(MountId, IdMaps)>> {
    let root = root_id()?;
    let (mut mounts, mut batch, mut last) = (vec![root], [0u64; 1024], 0);
    while let count @ 1.. = call(SYS_LISTMOUNT, root, last, &mut batch)? {
        mounts.extend(&batch[..count]);
        last = batch[count - 1];
    }
    let (mut found, mut answer) = (Vec::new(), vec![0u8; 32 << 10]);
    for mount in mounts {
        call(SYS_STATMOUNT, mount, MNT_BASIC | MNT_MAPS, &mut answer)?;
        let word = |at| u32::from_ne_bytes(field(&answer, at));
        let map = |at| {
            let lines =
                answer.get(AT_STRINGS + word(at + 4) as usize..)?.split(|&byte| byte == 0).take(word(at) as usize);
            IdMap::parse(&lines.collect::<Vec<_>>().join(&b' ')).filter(|map| !map.0.is_empty())
        };
        if u64::from_ne_bytes(field(&answer, AT_MASK)) & MNT_MAPS == MNT_MAPS
            && let (Some(uids), Some(gids)) = (map(AT_UID_MAP), map(AT_GID_MAP))
        {
            found.push((MountId(word(AT_OLD_ID)), IdMaps { uids, gids }));
        }
    }
    Ok(found)
}

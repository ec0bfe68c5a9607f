//! The steps that write files: content, volumes, and deleted files that are the roots of mounts.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use mountsnap_archive::{self as archiver, ExtractOptions};
use rustix::fs::{self, AtFlags};
use rustix::io::{self, Errno};

use super::execute::{Bare, Executor, Room};
use super::open_supplied;
use crate::archive;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::credentials::as_file_owner;
use crate::kernel::file;
use crate::model::{Ghost, IdMap, Mount, OVERFLOW_ID, path};
use crate::plan::{Name, Place};
use crate::text::Text;
use crate::volume::Refill;

/// Where a file waits while a deleted one has its name.
const ASIDE: &[u8] = b".mountsnap-aside";

impl Executor<'_> {
    fn extract(
        &mut self,
        mount: &Mount,
        name: &Text,
        into: BorrowedFd,
        creator: Option<(u32, u32)>,
        allow_devices: bool,
    ) -> Result<()> {
        let (job, superblock) = (self.job, self.job.tree.superblock(mount));
        let (member, ids) = (job.image.member(name)?, job.identity.ids_for(superblock));
        let mut settings = ExtractOptions::default();
        (settings.uids, settings.gids) = (archive::id_map(&ids.uids), archive::id_map(&ids.gids));
        (settings.jobs, settings.limits) = (job.options.jobs, archive::limits(&job.options.limits));
        // The limits are on all archives together.
        settings.limits.max_bytes = settings.limits.max_bytes.saturating_sub(self.report.bytes);
        settings.limits.max_entries = settings.limits.max_entries.saturating_sub(self.report.files);
        settings.xattrs_include = archive::xattr_patterns(&job.options.xattrs_include, superblock);
        (settings.allow_devices, settings.progress) = (allow_devices, job.link.archive_progress());
        let summary = as_file_owner(creator, || {
            archiver::extract(member.input(), into, &settings).cannot(|| format!("unpack {name:?}"))
        })?;
        self.report.add_archive(mount, &summary);
        job.image.confirm(name, summary.checksum)
    }

    pub fn fill(&mut self, name: Name, mount: &Mount, creator: Option<(u32, u32)>, allow_devices: bool) -> Result<()> {
        let (top, superblock) = (self.get(name).bare()?, self.job.tree.superblock(mount));
        if let Some((mode, uid, gid)) = superblock.top {
            let (ids, now) = (self.job.identity.tree_ids(), file::access(&*top).bare()?);
            // An owner that the tree could not name was the host's, and is so again.
            let outside = |map: &IdMap, id, hosts| map.outside(id).or((id == OVERFLOW_ID).then_some(hosts));
            let (uid, gid) = outside(&ids.uids, uid, now.1).zip(outside(&ids.gids, gid, now.2)).ok_or_else(|| {
                Error::new(ErrorKind::Argument, format!("the owner {uid}:{gid} of its top directory is not mapped"))
                    .remedy("map it with --map-users and --map-groups")
            })?;
            if now != (mode, uid, gid) {
                file::set_access(&*top, (mode, uid, gid)).cannot(|| "set the mode and owner of its top directory")?;
            }
        }
        for archive in superblock.archive.iter().chain(&superblock.ghost_archive).filter(|_| superblock.top.is_none()) {
            self.extract(mount, archive, top.as_fd(), creator, allow_devices)?;
        }
        for (index, ghost) in superblock.ghosts.iter().enumerate() {
            let Some(other) = &ghost.link else { continue };
            let link = || {
                let (directory, other) = path::split_last(other);
                let directory = file::walk(&*top, directory)?;
                let lifted = file::lift_flags(&directory, other)?;
                fs::linkat(&directory, other, &*top, &*Ghost::temporary_name(index), AtFlags::empty())
                    .and(lifted.put_back())
            };
            as_file_owner(creator, || {
                file::unnoticed(top.as_fd(), link).cannot(|| format!("link the deleted {:?} to {other:?}", ghost.path))
            })?;
        }
        Ok(())
    }

    pub fn refill(&mut self, mount: &Mount, path: &Text, allow_devices: bool) -> Result<()> {
        let (job, archive) = (self.job, mount.extra.volume.clone().unwrap_or_default());
        let fill = |top: BorrowedFd| self.extract(mount, &archive, top, None, allow_devices);
        let refill =
            Refill::run(open_supplied(path).bare()?, path, job.options.overwrite_volumes, job.guardian()?, fill)?;
        self.outcome.refills.push(refill);
        Ok(())
    }

    pub fn stand_in(&mut self, source: Name, mount: &Mount, at: &Place, creator: Option<(u32, u32)>) -> Result<()> {
        let is_directory = self.open(at).and_then(file::is_directory).cannot(|| "open its mountpoint")?;
        let (top, name) = (self.get(source).bare()?, Ghost::temporary_name(mount.extra.ghost.unwrap_or_default()));
        as_file_owner(creator, || {
            file::unnoticed(top.as_fd(), || file::make(&*top, &name, is_directory)).map(drop).bare()
        })
    }

    /// A file that is a mountpoint cannot be renamed from a namespace where it is one.
    pub fn unlink_ghosts(&mut self, name: Name, mount: &Mount, creator: Option<(u32, u32)>) -> Result<()> {
        let top = self.get(name).bare()?;
        self.enter(Room::Outside)?;
        for (index, ghost) in self.job.tree.superblock(mount).ghosts.iter().enumerate() {
            let name = Ghost::temporary_name(index);
            // CRIU's ghosts are made for their mounts, which may have been supplied or left out.
            if !matches!(file::walk(&*top, &name), Err(Errno::NOENT)) {
                as_file_owner(creator, || {
                    file::unnoticed(top.as_fd(), || unlink_as(&top, &name, &ghost.path))
                        .cannot(|| format!("delete {:?}", ghost.path))
                })?;
            }
        }
        Ok(())
    }
}

/// Moves `name` from the top directory to `old_path` and deletes it there, leaving all else as it was. Its mounts follow.
fn unlink_as(top: &OwnedFd, name: &[u8], old_path: &[u8]) -> io::Result<()> {
    let names: Vec<_> = path::components(old_path).collect();
    let (mut base, mut rest) = (file::walk(top, b"")?, &names[..]);
    while let [first, more @ ..] = rest
        && !more.is_empty()
        && let Ok(next) = file::walk(&base, first)
        && file::is_directory(&next)?
    {
        (base, rest) = (next, more);
    }
    let ([first, ..], [missing @ .., last]) = (rest, rest) else { return Err(Errno::INVAL) };
    file::unnoticed(base.as_fd(), || {
        let occupant = match file::lift_flags(&base, first) {
            Err(Errno::NOENT) => None,
            lifted => Some(lifted?),
        };
        occupant.iter().try_for_each(|_| fs::renameat_with(&base, *first, &base, ASIDE, fs::RenameFlags::NOREPLACE))?;
        let parent =
            missing.iter().try_fold(file::walk(&base, b"")?, |reached, name| file::make(reached, name, true))?;
        let lifted = file::lift_flags(top, name)?;
        fs::renameat(top, name, &parent, *last)?;
        file::remove(&parent, last).and(lifted.put_back())?;
        file::remove_all(base.as_fd(), first)?;
        occupant.map_or(Ok(()), |lifted| fs::renameat(&base, ASIDE, &base, *first).and(lifted.put_back()))
    })
}

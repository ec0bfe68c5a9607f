//! Archives each file system once, and each volume.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::os::fd::{AsFd, OwnedFd};

use mountsnap_archive::{self as archiver, CreateOptions, Root, Summary};

use super::DumpOptions;
use super::live::Live;
use super::peel;
use crate::archive;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::image::{FileSum, Writer, names};
use crate::kernel::file;
use crate::kernel::procfs::Proc;
use crate::model::{Device, Ghost, IdMaps, Mount, MountId, Snapshot, Superblock, Tree};
use crate::report::Report;
use crate::text::Text;
use crate::worker::Link;

pub struct Saver<'a> {
    pub proc: &'a Proc,
    pub live: &'a Live,
    pub full: &'a Tree<'a>,
    pub options: &'a DumpOptions,
    pub link: &'a Link,
    pub writer: &'a mut Writer,
    pub kept: &'a mut Snapshot,
    pub report: &'a mut Report,
}

type View<'a> = (&'a Mount, OwnedFd);

impl<'a> Saver<'a> {
    pub fn save(mut self, views: &BTreeMap<Device, Vec<MountId>>, volumes: &HashSet<MountId>) -> Result<()> {
        let wanted: HashSet<_> = views.values().flatten().chain(volumes).copied().collect();
        let mut gathered = HashMap::<Device, Vec<View>>::new();
        let (mut ghosts, mut volume_files) = (HashMap::new(), HashMap::new());
        peel::each_view(self.proc, self.live, self.full, &wanted, |mount, view| {
            if volumes.contains(&mount.id) {
                volume_files.insert(mount.id, self.save_volume(mount, view)?);
                return Ok(());
            }
            let so_far = gathered.entry(mount.device).or_default();
            so_far.push((mount, view));
            if so_far.len() == views[&mount.device].len() {
                ghosts.extend(self.save_superblock(&gathered.remove(&mount.device).unwrap_or_default())?);
            }
            Ok(())
        })?;
        for mount in &mut self.kept.mounts {
            (mount.extra.ghost, mount.extra.volume) = (ghosts.remove(&mount.id), volume_files.remove(&mount.id));
        }
        Ok(())
    }

    fn save_volume(&mut self, mount: &Mount, view: OwnedFd) -> Result<Text> {
        if !file::is_directory(&view).cannot(|| format!("examine {mount}"))? {
            return Err(Error::new(ErrorKind::Argument, format!("cannot save {mount} as a volume"))
                .cause("it is not a directory"));
        }
        let name = names::volume(mount.id, self.options.compression);
        self.expect_bytes(&view);
        self.write(mount, &name, &[Root::new(view.as_fd(), "".as_ref())], Vec::new())?;
        Ok(name)
    }

    /// Returns which ghost each deleted mount shows.
    fn save_superblock(&mut self, views: &[View]) -> Result<Vec<(MountId, usize)>> {
        let (deleted, named): (Vec<_>, Vec<_>) = views.iter().partition(|(mount, _)| mount.deleted);
        let (first, view) = named.first().copied().unwrap_or(&views[0]);
        self.expect_bytes(view);
        let inode = |(mount, view): &&View| {
            rustix::fs::fstat(view).map(|stat| stat.st_ino).cannot(|| format!("examine {mount}"))
        };
        let inodes = deleted.iter().map(inode).collect::<Result<Vec<_>>>()?;
        let roots: Vec<_> = named
            .iter()
            .map(|(mount, view)| Root::new(view.as_fd(), mount.root.as_path().strip_prefix("/").unwrap_or("".as_ref())))
            .collect();
        let name = names::content(first.device, self.options.compression);
        let summary = self.write(first, &name, &roots, inodes.clone())?;
        self.superblock(first).archive = Some(name);

        // A deleted file may have other names still, and so may two deleted files be one.
        let mut other_names: HashMap<_, _> =
            summary.found_inodes.into_iter().map(|(inode, path)| (inode, Text::from(path))).collect();
        let (mut known, mut shown, mut ghosts, mut to_archive) = (HashMap::new(), Vec::new(), Vec::new(), Vec::new());
        for ((mount, view), inode) in deleted.into_iter().zip(inodes) {
            let index = *known.entry((&mount.root, inode)).or_insert_with(|| {
                let link = other_names.get(&inode).cloned();
                if link.is_none() {
                    other_names.insert(inode, Ghost::temporary_name(ghosts.len()));
                    to_archive.push((*mount, view, Ghost::temporary_name(ghosts.len())));
                }
                ghosts.push(Ghost { path: mount.root.clone(), link });
                ghosts.len() - 1
            });
            shown.push((mount.id, index));
        }
        if let Some((mount, ..)) = to_archive.first() {
            let name = names::ghosts(mount.device, self.options.compression);
            let roots: Vec<_> =
                to_archive.iter().map(|(_, view, name)| Root::new(view.as_fd(), name.as_path())).collect();
            self.write(mount, &name, &roots, Vec::new())?;
            self.superblock(first).ghost_archive = Some(name);
        }
        self.superblock(first).ghosts = ghosts;
        Ok(shown)
    }

    fn superblock(&mut self, mount: &Mount) -> &mut Superblock {
        self.kept.superblocks.entry(mount.device).or_default()
    }

    fn expect_bytes(&self, view: &OwnedFd) {
        if self.link.is_watched()
            && let Ok(usage) = rustix::fs::fstatvfs(view)
        {
            self.link.expect((usage.f_blocks - usage.f_bfree) * usage.f_frsize);
        }
    }

    fn write(&mut self, mount: &Mount, name: &Text, roots: &[Root], find_inodes: Vec<u64>) -> Result<Summary> {
        let (superblock, identity) = (self.kept.superblock(mount), IdMaps::identity());
        let ids = if superblock.host_ids { &identity } else { &self.live.ids };
        let mut settings = CreateOptions::default();
        (settings.compression, settings.level, settings.jobs) =
            (self.options.compression, self.options.level, self.options.jobs);
        (settings.uids, settings.gids) = (archive::id_map(&ids.uids), archive::id_map(&ids.gids));
        settings.xattrs_include = archive::xattr_patterns(&self.options.xattrs_include, superblock);
        (settings.find_inodes, settings.progress) = (find_inodes, self.link.archive_progress());
        let summary = archiver::create(roots, &self.writer.create(name)?, &settings)
            .cannot(|| format!("save {mount} as {name:?}"))?;
        self.writer.add(FileSum { name: name.clone(), size: summary.archive_bytes, crc32: summary.checksum });
        self.report.add_archive(mount, &summary);
        Ok(summary)
    }
}

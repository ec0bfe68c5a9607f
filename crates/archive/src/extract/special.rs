//! Creating symlinks, pipes, sockets and devices.

use super::Context;
use super::metadata::{Metadata, Target};
use crate::error::{During, Error, ErrorKind, Result};
use crate::stat::Stat;
use crate::{Entry, EntryKind};
use rustix::fs::{FileType, Mode, OFlags, makedev, mknodat, openat, symlinkat};
use rustix::io::Errno;
use std::os::fd::{AsFd, OwnedFd};

/// Overlayfs's whiteout, and the character devices that container runtimes give to everyone.
const HARMLESS_DEVICES: [(u32, u32); 8] = [(0, 0), (1, 3), (1, 5), (1, 7), (1, 8), (1, 9), (5, 0), (5, 2)];

pub fn create(directory: &OwnedFd, name: &[u8], entry: &Entry, metadata: &Metadata, context: &Context) -> Result<()> {
    let (file_type, device) = match entry.kind {
        EntryKind::Symlink(_) => (FileType::Symlink, None),
        EntryKind::CharDevice(major, minor) => (FileType::CharacterDevice, Some((major, minor))),
        EntryKind::BlockDevice(major, minor) => (FileType::BlockDevice, Some((major, minor))),
        EntryKind::Socket => (FileType::Socket, None),
        _ => (FileType::Fifo, None),
    };
    if let Some((major, minor)) = device {
        // The kernel would cut larger numbers down to another device's.
        if major >= 1 << 12 || minor >= 1 << 20 {
            return Err(Error::damaged("a device number is too large"));
        }
        let is_character = file_type == FileType::CharacterDevice;
        if !(context.options.allow_devices || is_character && HARMLESS_DEVICES.contains(&(major, minor))) {
            let class = if is_character { "character" } else { "block" };
            let refusal = format!("the {class} device {major}:{minor} is not allowed");
            if !context.options.best_effort {
                return Err(Error::new(ErrorKind::Device, refusal));
            }
            context.notes.add(crate::NoteKind::NotRestored, &entry.path, refusal);
            return Ok(());
        }
    }
    let number = device.map_or(0, |(major, minor)| makedev(major, minor));
    let created = match &entry.kind {
        EntryKind::Symlink(target) => symlinkat(target, directory, name),
        _ => mknodat(directory, name, file_type, metadata.first_mode(), number),
    };
    if created == Err(Errno::PERM) && device.is_some() && context.options.best_effort {
        context.not_restored(&entry.path, "create the device", Errno::PERM);
        return Ok(());
    }
    created.during("create it")?;
    let fd =
        openat(directory, name, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).during("open it")?;
    let target = Target::Special { fd: fd.as_fd(), directory: directory.as_fd(), name };
    metadata.apply(target, &Stat::of(&fd).during("stat it")?, &entry.path, context)?;
    if entry.flags != 0 {
        context.not_restored(&entry.path, "set its flags", Errno::NOTTY);
    }
    Ok(())
}

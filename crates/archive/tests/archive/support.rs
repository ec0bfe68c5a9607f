//! Scratch file systems, a view of a tree that does not use the archiver, and short forms of its calls.

use mountsnap_archive::*;
use rustix::fs::{self as raw, AtFlags, FileType, Mode, OFlags, SeekFrom};
use rustix::mount::{MountFlags, UnmountFlags, mount, unmount};
use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::process::{Command, Stdio};

pub struct Tmpfs(tempfile::TempDir);

impl Tmpfs {
    pub fn new() -> Self {
        Self::with(c"")
    }

    pub fn with(options: &CStr) -> Self {
        Self::of_type("tmpfs", options)
    }

    pub fn of_type(name: &str, options: &CStr) -> Self {
        let directory = tempfile::tempdir().unwrap();
        mount(name, directory.path(), name, MountFlags::empty(), options).unwrap();
        Self(directory)
    }
}

impl std::ops::Deref for Tmpfs {
    type Target = Path;

    fn deref(&self) -> &Path {
        self.0.path()
    }
}

impl Drop for Tmpfs {
    fn drop(&mut self) {
        unmount(self.0.path(), UnmountFlags::DETACH).unwrap();
    }
}

/// Default options, after a change.
pub fn with<T: Default>(change: impl FnOnce(&mut T)) -> T {
    let mut options = T::default();
    change(&mut options);
    options
}

pub fn locate(path: &Path) -> File {
    raw::open(path, OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC, Mode::empty()).unwrap().into()
}

pub fn file_with(bytes: &[u8]) -> File {
    let mut file = File::from(raw::memfd_create("archive", raw::MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file.rewind().unwrap();
    file
}

pub fn pack_roots(roots: &[Root], options: &CreateOptions) -> (Vec<u8>, Summary) {
    let (mut file, mut bytes) = (file_with(b""), Vec::new());
    let summary = create(roots, &file, options).unwrap();
    assert_eq!(file.stream_position().unwrap(), summary.archive_bytes);
    file.rewind().unwrap();
    file.read_to_end(&mut bytes).unwrap();
    (bytes, summary)
}

pub fn pack(top: &Path, options: &CreateOptions) -> (Vec<u8>, Summary) {
    pack_roots(&[Root::new(locate(top).as_fd(), Path::new(""))], options)
}

pub fn unpack(archive: &[u8], into: &Path, options: &ExtractOptions) -> Result<Summary, Error> {
    extract(Input::file(&file_with(archive)).unwrap(), locate(into).as_fd(), options)
}

pub fn verify(archive: &[u8]) -> Result<u32, Error> {
    Reader::new(Input::file(&file_with(archive)).unwrap(), &Limits::default()).finish()
}

pub fn notes(summary: &Summary) -> Vec<(NoteKind, u64)> {
    summary.notes.iter().map(|note| (note.kind, note.count)).collect()
}

/// Runs a shell script in `directory`, which must succeed and print no warning, and returns its output.
pub fn shell(directory: &Path, script: &str, input: &[u8]) -> Vec<u8> {
    let mut command = Command::new("sh");
    let output =
        command.args(["-ec", script]).current_dir(directory).stdin(Stdio::from(file_with(input))).output().unwrap();
    assert!(output.status.success() && output.stderr.is_empty(), "{script}: {}", output.stderr.escape_ascii());
    output.stdout
}

pub fn write(path: impl AsRef<Path>, bytes: impl AsRef<[u8]>) {
    fs::create_dir_all(path.as_ref().parent().unwrap()).unwrap();
    fs::write(path, bytes).unwrap();
}

pub fn set_xattr(path: impl AsRef<Path>, name: &str, value: &[u8]) {
    raw::lsetxattr(path.as_ref(), name, value, raw::XattrFlags::empty()).unwrap();
}

/// An ACL in the kernel's form that names one user and one group.
pub fn acl(user: u32, group: u32) -> Vec<u8> {
    let rules = [(1, 7, !0), (2, 5, user), (4, 5, !0), (8, 4, group), (16, 7, !0), (32, 0, !0)];
    let rules = rules.into_iter().flat_map(|(tag, permissions, id): (u32, u32, u32)| [tag | permissions << 16, id]);
    [2].into_iter().chain(rules).flat_map(u32::to_le_bytes).collect()
}

/// Bytes with `bits` of entropy each.
pub fn noise(len: usize, bits: u32, mut state: u64) -> Vec<u8> {
    let mut next = || {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state.unbounded_shr(64 - bits) as u8
    };
    (0..len).map(|_| next()).collect()
}

/// A line for each inode with all that an archive keeps.
pub fn snapshot(top: &Path) -> Vec<String> {
    let mut lines = Vec::new();
    describe(&locate(top), c".", &mut BTreeMap::new(), &mut lines);
    lines
}

fn describe(parent: &File, name: &CStr, first_lines: &mut BTreeMap<u64, usize>, lines: &mut Vec<String>) {
    let stat = raw::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW).unwrap();
    let raw::Stat { st_mode, st_uid, st_gid, st_nlink, st_size, st_blocks, st_rdev, st_mtime, st_mtime_nsec, .. } =
        stat;
    let first = *first_lines.entry(stat.st_ino).or_insert(lines.len());
    let mut line = format!("{name:?} #{first} {st_mode:o} {st_uid}:{st_gid} links={st_nlink} size={st_size}");
    line += &format!(" blocks={st_blocks} rdev={st_rdev} time={st_mtime}.{st_mtime_nsec}");
    let path = CString::new([format!("/proc/self/fd/{}/", parent.as_raw_fd()).as_bytes(), name.to_bytes()].concat());
    let (path, mut names, mut value) = (path.unwrap(), [0; 1024], [0; 8192]);
    let len = raw::llistxattr(&path, &mut names[..]).unwrap();
    let mut names: Vec<_> = names[..len].split(|&byte| byte == 0).filter(|name| !name.is_empty()).collect();
    names.sort();
    for name in names {
        let len = raw::lgetxattr(&path, name, &mut value[..]).unwrap();
        line += &format!(" {}={}", name.escape_ascii(), value[..len].escape_ascii());
    }
    let file_type = FileType::from_raw_mode(st_mode);
    if !matches!(file_type, FileType::RegularFile | FileType::Directory) {
        return lines.push(format!("{line} {:?}", raw::readlinkat(parent, name, Vec::new())));
    }
    let file = File::from(raw::openat(parent, name, OFlags::CLOEXEC, Mode::empty()).unwrap());
    line += &format!(" {:?}", raw::ioctl_getflags(&file));
    if file_type == FileType::Directory {
        lines.push(line);
        let mut names: Vec<_> =
            raw::Dir::read_from(&file).unwrap().map(|e| e.unwrap().file_name().to_owned()).collect();
        names.retain(|name| !matches!(name.to_bytes(), b"." | b".."));
        names.sort();
        names.iter().for_each(|name| describe(&file, name, first_lines, lines));
        return lines.push("end".into());
    }
    let mut end = 0;
    while let Ok(start) = raw::seek(&file, SeekFrom::Data(end)) {
        end = raw::seek(&file, SeekFrom::Hole(start)).unwrap();
        let mut data = vec![0; (end - start) as usize];
        file.read_exact_at(&mut data, start).unwrap();
        line += &format!(" {start}..{end}={:08x}", crc32fast::hash(&data));
    }
    lines.push(line);
}

#[track_caller]
pub fn assert_same(copy: &Path, original: &Path) {
    let (copy, original) = (snapshot(copy), snapshot(original));
    copy.iter().zip(&original).for_each(|(copy, original)| assert_eq!(copy, original));
    assert_eq!(copy.len(), original.len());
}

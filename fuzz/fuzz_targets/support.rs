//! What the targets for archives share.

use std::fs::File;
use std::io::Write;

use rustix::fs::{MemfdFlags, memfd_create};

pub const BLOCK: usize = 512;

pub fn in_memory(bytes: &[u8]) -> File {
    let mut file = File::from(memfd_create("archive", MemfdFlags::CLOEXEC).unwrap());
    file.write_all(bytes).unwrap();
    file
}

/// Gives a tar header its checksum.
pub fn seal(header: &mut [u8]) {
    header[148..156].fill(b' ');
    let sum: u32 = header.iter().map(|&byte| u32::from(byte)).sum();
    header[148..155].copy_from_slice(format!("{sum:06o}\0").as_bytes());
}

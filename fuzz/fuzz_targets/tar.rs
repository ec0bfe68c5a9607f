//! The input is a tar stream. Its headers get the right checksums, so that changes to them are read.
#![no_main]

mod support;

use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use mountsnap_archive::{Entry, EntryKind, Error, Input, Limits, Reader};
use support::{BLOCK, in_memory, seal};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut stream = input.to_vec();
    stream.chunks_exact_mut(BLOCK).filter(|block| block[257..].starts_with(b"ustar")).for_each(seal);
    if let Err(error) = read(&stream) {
        assert!(!error.to_string().contains(char::is_control), "{error:?}");
    }
});

fn read(stream: &[u8]) -> Result<(), Error> {
    let file = in_memory(stream);
    let mut reader = Reader::new(Input::file(&file).unwrap(), &Limits::default());
    let is_compressed = matches!(stream, [0x1f, 0x8b, ..] | [0x28, 0xb5, ..] | [_, 0x2a, 0x4d, 0x18, ..]);
    while let Some(entry) = reader.next_entry()? {
        check(&entry);
        let mut end = 0;
        while let Some((offset, data)) = reader.next_data()? {
            assert!(!data.is_empty() && offset >= end, "{entry:?} has data at {offset}, before {end}");
            if !entry.sparse && !is_compressed {
                assert!(offset == end && stream[(entry.data_offset + offset) as usize..].starts_with(data));
            }
            end = offset + data.len() as u64;
            assert!(end <= entry.size, "{entry:?} has data up to {end}");
        }
        assert!(entry.sparse || end == entry.size, "{entry:?} ends at {end}");
    }
    let checksum = reader.finish()?;
    assert!(is_compressed || checksum == crc32fast::hash(stream));
    Ok(())
}

/// What the documentation of `Entry` promises.
fn check(entry: &Entry) {
    assert!(stays_below(&entry.path), "{entry:?}");
    assert!(!matches!(&entry.kind, EntryKind::HardLink(first) if !stays_below(first)), "{entry:?}");
    assert!(entry.mode <= 0o7777 && entry.mtime.1 < 1_000_000_000, "{entry:?}");
    assert!(entry.flags & !(Entry::IMMUTABLE | Entry::APPEND) == 0, "{entry:?}");
    assert!(entry.kind == EntryKind::File || entry.size == 0, "{entry:?}");
}

fn stays_below(path: &Path) -> bool {
    let path = path.as_os_str().as_bytes();
    let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..") && !name.contains(&0);
    path.is_empty() || path.split(|&byte| byte == b'/').all(is_plain)
}

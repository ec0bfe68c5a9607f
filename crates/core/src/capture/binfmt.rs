//! Reads the entries of a binfmt_misc.

use std::fs::File;
use std::io::Read;
use std::os::fd::AsFd;

use rustix::fs::{self, Mode, OFlags};

use crate::kernel::file;
use crate::text::Text;

/// The writes that give a new binfmt_misc the same entries. The newest is listed, and tried, first.
pub fn settings(directory: impl AsFd) -> std::io::Result<Vec<(Text, Text)>> {
    let mut settings = Vec::new();
    for name in file::names(&directory)?.into_iter().rev().filter(|name| &**name != b"register") {
        let mut text = Vec::new();
        File::from(fs::openat(&directory, &*name, OFlags::RDONLY, Mode::empty())?).read_to_end(&mut text)?;
        let field =
            |prefix: &str| text.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(prefix.as_bytes()));
        let escaped = |hex: Option<&[u8]>| {
            hex.unwrap_or_default().chunks(2).flat_map(|pair| [b"\\x", pair].concat()).collect::<Vec<_>>()
        };
        if let Some(interpreter) = field("interpreter ") {
            let (kind, pattern) =
                field("extension .").map_or((b"M", escaped(field("magic "))), |extension| (b"E", extension.to_vec()));
            let (offset, flags) = (field("offset ").unwrap_or_default(), field("flags: ").unwrap_or_default());
            // The first byte is the separator, so it is one that names do not hold.
            let fields: [&[u8]; 8] = [b"", &name, kind, offset, &pattern, &escaped(field("mask ")), interpreter, flags];
            settings.push(("register".into(), fields.join(&1).into()));
        }
        if text.starts_with(b"disabled") {
            settings.push((name, "0".into()));
        }
    }
    Ok(settings)
}

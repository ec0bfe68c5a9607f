//! Rows as JSON. The nesting is written by hand, since serde would recurse once for each level.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::value::RawValue;

use super::columns::Column;
use super::rows::{DEEPEST_INDENT, Row};
use crate::output;

#[derive(Serialize)]
struct Document<'a> {
    filesystems: &'a RawValue,
}

pub fn write(out: &mut dyn Write, columns: &[&Column], rows: &[Row]) -> io::Result<()> {
    let indent = |depth: usize| " ".repeat(4 + 2 * depth.min(DEEPEST_INDENT));
    let mut text = Vec::from("[");
    for (index, row) in rows.iter().enumerate() {
        write!(text, "\n{}{{", indent(row.depth))?;
        for (place, column) in columns.iter().enumerate() {
            write!(text, "{}\"{}\": ", if place == 0 { "" } else { ", " }, column.name.to_lowercase())?;
            serde_json::to_writer(&mut text, &(column.value)(row.mount))?;
        }
        let next = rows.get(index + 1).map(|next| next.depth);
        if next > Some(row.depth) {
            text.extend(b", \"children\": [");
            continue;
        }
        text.push(b'}');
        for depth in (next.unwrap_or(0)..row.depth).rev() {
            write!(text, "\n{}]}}", indent(depth))?;
        }
        text.extend(next.map(|_| b','));
    }
    text.extend(b"\n  ]");
    output::write_json(out, &Document { filesystems: serde_json::from_slice(&text)? })
}

//! The tree and its peer groups in the language of Graphviz.

use std::collections::BTreeSet;
use std::io::{self, Write};

use super::columns::Column;
use super::rows::Row;

/// Graphviz refuses a very long string, and nobody could read it.
const LONGEST_LINE: usize = 120;

pub fn write(out: &mut dyn Write, columns: &[&Column], rows: &[Row]) -> io::Result<()> {
    writeln!(out, "digraph mounts {{\n  rankdir=LR;\n  node [shape=box];")?;
    for namespace in rows.chunk_by(|one, next| one.mount.namespace == next.mount.namespace) {
        let id = namespace[0].mount.namespace;
        writeln!(out, "  subgraph cluster_{id} {{\n    label=\"namespace {id}\";")?;
        for Row { mount, parent, .. } in namespace {
            let cells = columns.iter().map(|column| column.cell(mount)).filter(|cell| !cell.is_empty());
            let label = cells.map(|cell| quoted(&cell)).collect::<Vec<_>>().join(r"\n");
            writeln!(
                out,
                "    m{} [label=\"{label}\"{}];",
                mount.id,
                if mount.is_covered { ", style=dashed" } else { "" }
            )?;
            parent.iter().try_for_each(|parent| writeln!(out, "    m{parent} -> m{};", mount.id))?;
        }
        writeln!(out, "  }}")?;
    }
    let members: BTreeSet<_> = rows.iter().filter_map(|row| row.mount.shared).collect();
    for group in rows.iter().filter_map(|row| row.mount.master).chain(members.iter().copied()).collect::<BTreeSet<_>>()
    {
        let place = if members.contains(&group) { "" } else { r"\n(outside)" };
        writeln!(out, "  g{group} [label=\"peer group {group}{place}\", shape=ellipse, color=blue];")?;
    }
    for Row { mount, .. } in rows {
        if let Some(group) = mount.shared {
            writeln!(out, "  m{} -> g{group} [label=shared, dir=both, color=blue];", mount.id)?;
        }
        if let Some(group) = mount.master {
            writeln!(out, "  m{} -> g{group} [label=slave, dir=back, color=blue, style=dashed];", mount.id)?;
        }
    }
    writeln!(out, "}}")
}

fn quoted(cell: &str) -> String {
    let short: String = cell.chars().take(LONGEST_LINE).collect();
    let rest = if short.len() < cell.len() { "..." } else { "" };
    short.replace('\\', r"\\").replace('"', "\\\"").replace('&', "&amp;") + rest
}

//! Rows as text: aligned, with the branches of the tree, or raw.

use std::io::{self, Write};

use super::columns::{Column, Value};
use super::rows::{DEEPEST_INDENT, Row};

/// A branch, a last branch, and a line that passes by.
pub type Strokes = [&'static str; 3];
pub const LINES: Strokes = ["├─", "└─", "│ "];
pub const ASCII: Strokes = ["|-", "`-", "| "];

pub struct Table<'a> {
    pub columns: &'a [&'static Column],
    pub rows: &'a [Row<'a>],
    pub has_headings: bool,
    pub strokes: Strokes,
}

impl Table<'_> {
    pub fn write_raw(&self, out: &mut dyn Write) -> io::Result<()> {
        self.lines().try_for_each(|cells| {
            writeln!(out, "{}", cells.iter().map(|cell| cell.replace(' ', r"\x20")).collect::<Vec<_>>().join(" "))
        })
    }

    pub fn write_aligned(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut widths = vec![0; self.columns.len()];
        for cells in self.lines() {
            widths.iter_mut().zip(&cells).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
        }
        let is_number = |column: &&Column| {
            self.rows.first().is_some_and(|row| matches!((column.value)(row.mount), Value::Number(_)))
        };
        let to_the_right: Vec<_> = self.columns.iter().map(is_number).collect();
        for cells in self.lines() {
            let mut line = String::new();
            for ((cell, width), to_the_right) in cells.iter().zip(&widths).zip(&to_the_right) {
                let padding = " ".repeat(width - cell.chars().count());
                line.extend(if *to_the_right { [&*padding, cell, " "] } else { [cell, &*padding, " "] });
            }
            writeln!(out, "{}", line.trim_end_matches(' '))?;
        }
        Ok(())
    }

    fn lines(&self) -> impl Iterator<Item = Vec<String>> {
        let headings = self.has_headings.then(|| self.columns.iter().map(|column| column.name.into()).collect());
        // For each ancestor below the root, what passes by on the left.
        let mut passing = Vec::new();
        let [branch, last_branch, line] = self.strokes;
        headings.into_iter().chain(self.rows.iter().map(move |row| {
            let mut prefix = String::new();
            passing.truncate(row.depth.saturating_sub(1));
            if row.depth > 0 {
                prefix.extend(passing.iter().take(DEEPEST_INDENT).copied());
                prefix.push_str(if row.is_last { last_branch } else { branch });
                passing.push(if row.is_last { "  " } else { line });
            }
            let cell = |column: &&Column| match column.name {
                "TARGET" => prefix.clone() + &column.cell(row.mount),
                _ => column.cell(row.mount),
            };
            self.columns.iter().map(cell).collect()
        }))
    }
}

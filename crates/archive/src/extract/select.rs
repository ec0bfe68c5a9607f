//! Choosing and renaming members for `ExtractOptions::only`.

use crate::entry::{bytes_of, normal_path, path_of, split_last};
use crate::error::{Error, ErrorKind, Result};
use crate::{Entry, EntryKind};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

pub struct Selection {
    only: PathBuf,
    found: bool,
    /// Members outside the selection, each with the chosen names that are hard links to it.
    outside: BTreeMap<PathBuf, Vec<PathBuf>>,
    second_pass: bool,
    /// Links to the member that was just chosen.
    more_names: Vec<Entry>,
    pub deferred_bytes: u64,
}

impl Selection {
    pub fn new(only: &Path) -> Result<Self> {
        let only = normal_path(bytes_of(only.strip_prefix("/").unwrap_or(only)), usize::MAX)?;
        let (outside, more_names) = Default::default();
        Ok(Self { only, found: false, outside, second_pass: false, more_names, deferred_bytes: 0 })
    }

    /// The entry as it is to be extracted, if it is.
    pub fn choose(&mut self, mut entry: Entry) -> Option<Entry> {
        if self.second_pass {
            let mut names = self.outside.remove(&entry.path)?;
            entry.path = names.pop()?;
            let link = |path| Entry { path, kind: EntryKind::HardLink(entry.path.clone()), ..Entry::default() };
            self.more_names = names.into_iter().map(link).collect();
            return (!matches!(entry.kind, EntryKind::Directory | EntryKind::HardLink(_))).then_some(entry);
        }
        entry.path = self.rename(&entry.path, entry.kind == EntryKind::Directory)?;
        self.found = true;
        if let EntryKind::HardLink(target) = &mut entry.kind {
            let Some(renamed) = self.rename(target, false) else {
                self.deferred_bytes += (128 + bytes_of(target).len() + bytes_of(&entry.path).len()) as u64;
                self.outside.entry(std::mem::take(target)).or_default().push(entry.path);
                return None;
            };
            *target = renamed;
        }
        Some(entry)
    }

    fn rename(&self, path: &Path, is_directory: bool) -> Option<PathBuf> {
        let rest = path.strip_prefix(&self.only).ok()?;
        Some(if rest.as_os_str().is_empty() && !is_directory { path_of(split_last(path).1) } else { rest }.to_owned())
    }

    pub fn take_more_names(&mut self) -> Vec<Entry> {
        std::mem::take(&mut self.more_names)
    }

    /// Turns to the members that chosen names link to, and returns whether there are any.
    pub fn begin_second_pass(&mut self) -> bool {
        self.second_pass = true;
        !self.outside.is_empty()
    }

    pub fn finish(&self) -> Result<()> {
        match self.outside.values().flatten().next() {
            Some(link) => Err(Error::damaged("a hard link's target is missing").at(link)),
            None if self.found => Ok(()),
            None => Err(Error::new(ErrorKind::NotFound, "it is not in the archive").at(&self.only)),
        }
    }
}

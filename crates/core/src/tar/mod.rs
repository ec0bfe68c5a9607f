//! The two calls that CRIU makes to `tar`, served by our archiver.

mod next;

use std::ffi::OsString;
use std::fs::File;
use std::io::Seek;
use std::os::fd::AsFd;
use std::path::PathBuf;

use mountsnap_archive::{self as archiver, CreateOptions, ExtractOptions, Input, Root, Summary};

pub use self::next::next_tar;
use crate::error::{Context, Error, ErrorKind, Result};
use crate::kernel::file;
use crate::text::Text;

const CREATE: [&str; 9] = [
    "--create",
    "--gzip",
    "--no-unquote",
    "--no-wildcards",
    "--one-file-system",
    "--check-links",
    "--sparse",
    "--numeric-owner",
    ".",
];
const EXTRACT: [&str; 4] = ["--extract", "--gzip", "--no-unquote", "--no-wildcards"];
/// What these ask for is always done.
const OPTIONAL: [&str; 3] = ["--preserve-permissions", "--acls", "--xattrs"];
const STANDARD_INPUT: &str = "/proc/self/fd/0";

/// A command line of `tar` with which CRIU saves or fills a tmpfs.
///
/// Unlike GNU tar, it always keeps ACLs, `user.*` attributes, file capabilities and nanosecond times.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TarCall {
    /// Where to extract; `None` to create.
    destination: Option<PathBuf>,
    xattrs_include: Vec<OsString>,
}

impl TarCall {
    /// Reads the `arguments` that follow the program's name. `None` means that the call is for [`next_tar`]: the
    /// command line is not CRIU's, or the archive on the standard `input` is not a whole file, as CRIU's is.
    pub fn recognize(arguments: &[OsString], input: &File) -> Option<Self> {
        let is_whole_file = || Input::file(input).is_ok() && (&mut &*input).stream_position().is_ok_and(|at| at == 0);
        Self::parse(arguments).filter(|call| call.destination.is_none() || is_whole_file())
    }

    fn parse(arguments: &[OsString]) -> Option<Self> {
        let (mut words, mut directory, mut xattrs_include) = (Vec::new(), None, Vec::new());
        let mut rest = arguments.iter();
        while let Some(argument) = rest.next() {
            match argument.to_str()? {
                // To tar, a directory applies only to the names after it.
                "--directory" if directory.is_none() && !words.contains(&".") => directory = Some(rest.next()?),
                "--xattrs-include" => xattrs_include.push(rest.next()?.clone()),
                word => match word.strip_prefix("--xattrs-include=") {
                    Some(pattern) => xattrs_include.push(pattern.into()),
                    None => words.extend(Some(word).filter(|word| !OPTIONAL.contains(word))),
                },
            }
        }
        let are = |wanted: &[&str]| words.len() == wanted.len() && wanted.iter().all(|word| words.contains(word));
        match directory? {
            directory if directory == STANDARD_INPUT && are(&CREATE) => {
                Some(Self { destination: None, xattrs_include })
            }
            directory if are(&EXTRACT) => Some(Self { destination: Some(directory.into()), xattrs_include }),
            _ => None,
        }
    }

    /// Archives the directory `input` to `output`, or extracts the archive `input`. Sockets are skipped, because CRIU
    /// binds them itself, and devices are allowed.
    ///
    /// Returns a line for the log about each kind of thing that was left out.
    pub fn run(&self, input: &File, output: &File) -> Result<Vec<String>> {
        let summary = match &self.destination {
            None => self.create(input, output),
            Some(destination) => self.extract(input, destination),
        }?;
        let line = |note: &archiver::Note| {
            let others = if note.count > 1 { format!(" (and {} more like it)", note.count - 1) } else { String::new() };
            format!("{:?}: {}{others}", Text::from(&*note.path), note.detail)
        };
        Ok(summary.notes.iter().map(line).collect())
    }

    fn create(&self, directory: &File, archive: &File) -> Result<Summary> {
        let action = "archive the standard input";
        if !file::is_directory(directory).cannot(|| action)? {
            return Err(Error::new(ErrorKind::Argument, format!("cannot {action}")).cause("it is not a directory"));
        }
        let mut options = CreateOptions::default();
        (options.sockets, options.xattrs_include) = (false, self.xattrs_include.clone());
        archiver::create(&[Root::new(directory.as_fd(), "".as_ref())], archive, &options).cannot(|| action)
    }

    fn extract(&self, archive: &File, destination: &std::path::Path) -> Result<Summary> {
        let action = || format!("extract into {:?}", Text::from(destination));
        let mut options = ExtractOptions::default();
        (options.allow_devices, options.xattrs_include) = (true, self.xattrs_include.clone());
        let directory = file::open_path(destination).cannot(action)?;
        archiver::extract(Input::file(archive).cannot(action)?, directory.as_fd(), &options).cannot(action)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAVE: &str = "--create --gzip --no-unquote --no-wildcards --one-file-system --check-links \
                        --preserve-permissions --sparse --numeric-owner --directory /proc/self/fd/0 .";
    const FILL: &str = "--extract --gzip --no-unquote --no-wildcards --directory /d";

    fn parse(line: &str) -> Option<TarCall> {
        TarCall::parse(&line.split_whitespace().map(OsString::from).collect::<Vec<_>>())
    }

    #[test]
    fn the_optional_flags_may_come_or_not() {
        for (line, destination) in [(SAVE, None), (FILL, Some(PathBuf::from("/d")))] {
            let plain = TarCall { destination, xattrs_include: Vec::new() };
            assert_eq!(parse(line).as_ref(), Some(&plain));
            assert_eq!(parse(&line.replace("--preserve-permissions", "")).as_ref(), Some(&plain));
            assert_eq!(
                parse(&format!("--acls --xattrs --xattrs-include=a.* --xattrs-include * {line}")),
                Some(TarCall { xattrs_include: vec!["a.*".into(), "*".into()], ..plain })
            );
        }
    }

    #[test]
    fn any_other_line_is_not_ours() {
        for line in [
            format!("{FILL} member"),
            format!("{FILL} --strip-components=1"),
            format!("{FILL} --directory /e"),
            format!("{FILL} --xattrs-include"),
            FILL.replace("--gzip", ""),
            SAVE.replace("/proc/self/fd/0", "/d"),
            SAVE.replace("--directory /proc/self/fd/0 .", ". --directory /proc/self/fd/0"),
            String::new(),
        ] {
            assert_eq!(parse(&line), None, "{line}");
        }
    }
}

//! What the commands that examine a SOURCE have in common.

use mountsnap_core::examine::{Note, Options, Source};
use mountsnap_core::{NamespaceRef, Text};

use crate::output::say;
use crate::values::{self, LimitArgs, bytes};

/// Beyond these, notes and their paths are only counted.
const MOST_NOTES: usize = 20;
const MOST_PATHS: usize = 8;

pub const HELP: &str = "An image directory, a checkpoint archive, or a live tree as pid:PID";
pub const PATH_HELP: &str = "A path inside the container; or @ID or @ID/path, for any mount by its id";

pub fn parse(value: &[u8]) -> Result<Source, String> {
    let Some(digits) = value.strip_prefix(b"pid:") else {
        return Ok(Source::Image(Text::from(value).as_path().into()));
    };
    let pid = str::from_utf8(digits).ok().and_then(|digits| digits.parse::<i32>().ok()).filter(|pid| *pid > 0);
    pid.map(|pid| Source::Process(pid as u32)).ok_or("expected pid:PID; write a file of this name as ./pid:...".into())
}

#[derive(clap::Args)]
pub struct SourceArgs {
    /// The host's mount namespace, when mountsnap runs in a container
    #[arg(long, value_name = "PID|FILE", value_parser = bytes(values::namespace))]
    host_ns: Option<NamespaceRef>,
    #[command(flatten)]
    limits: LimitArgs,
}

impl SourceArgs {
    pub fn options(&self) -> Options {
        let mut options = Options::default();
        (options.host_namespace, options.limits) = (self.host_ns.clone(), self.limits.limits());
        options
    }
}

/// Prints each message once, with the paths that it is about.
pub fn tell(notes: &[Note]) {
    let (mut lines, mut unshown) = (Vec::<(&str, Vec<&Text>)>::new(), 0);
    for note in notes {
        match lines.iter().position(|(message, _)| *message == note.message) {
            Some(line) => lines[line].1.extend(&note.path),
            None if lines.len() < MOST_NOTES => lines.push((&note.message, note.path.iter().collect())),
            None => unshown += 1,
        }
    }
    for (message, mut paths) in lines {
        paths.sort();
        paths.dedup();
        let shown: Vec<_> = paths.iter().take(MOST_PATHS).map(|path| format!("{path:?}")).collect();
        let more =
            if paths.len() > MOST_PATHS { format!(" and {} more", paths.len() - MOST_PATHS) } else { String::new() };
        say(format_args!(
            "mountsnap: note: {message}{}{}{more}",
            if shown.is_empty() { "" } else { ": " },
            shown.join(", ")
        ));
    }
    if unshown > 0 {
        say(format_args!("mountsnap: note: {unshown} more like these"));
    }
}

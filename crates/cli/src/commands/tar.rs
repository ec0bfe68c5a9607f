//! `mountsnap tar`, and mountsnap under the name `tar`.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;

use mountsnap_core::{TarCall, Text, next_tar};

use crate::output::{Failure, Outcome, say};

/// Serve the two tar calls that CRIU makes, and pass any other to the next tar in PATH
///
/// mountsnap does the same when it is run under the name tar. With that link first in its PATH, CRIU saves and fills
/// each tmpfs in parallel, and keeps ACLs, user.* attributes, file capabilities and nanosecond times.
#[derive(clap::Args)]
#[command(after_help = "Example:
  PATH=/usr/libexec/mountsnap:$PATH runc checkpoint web

Exit status: 0, or 1 on failure. A call that is passed on has that tar's status, or 126 if it
cannot be executed and 127 if there is none.")]
pub struct Args {
    /// The arguments of tar
    #[arg(trailing_var_arg = true, allow_hyphen_values = true, value_name = "ARGUMENT")]
    pub arguments: Vec<OsString>,
}

impl Args {
    pub fn run(self) -> Outcome {
        let input = File::from(io::stdin().as_fd().try_clone_to_owned()?);
        let Some(call) = TarCall::recognize(&self.arguments, &input) else { return Ok(self.pass_on()) };
        let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        call.run(&input, &output)?.iter().for_each(|note| say(format_args!("mountsnap: warning: {note}")));
        Ok(0)
    }

    /// Returns only if that fails.
    fn pass_on(&self) -> u8 {
        match next_tar(&self.arguments) {
            Ok(mut tar) => {
                let cause = tar.exec();
                say(format_args!("mountsnap: cannot run {:?}\n  cause: {cause}", Text::from(tar.get_program())));
                126
            }
            Err(error) => Failure::from(error).exit(127),
        }
    }
}
